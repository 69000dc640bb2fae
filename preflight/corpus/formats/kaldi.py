"""Kaldi data folders. A command in ``wav.scp`` is never run."""

import os
import re
from collections.abc import Iterator
from functools import cache, cached_property

from preflight.corpus.faults import USUAL_FRAME_SHIFT
from preflight.corpus.fields import NO_TEXT
from preflight.corpus.formats.headers import Clip, clip_tasks, read_header, sampling_rate
from preflight.corpus.inputs import Input
from preflight.corpus.lines import BadLine, numbered_lines
from preflight.corpus.workers import Task
from preflight.errors import InputError

LENGTH_FILES = ("segments", "wav.scp", "utt2dur", "utt2num_samples", "utt2num_frames")
_UTTERANCE_LENGTHS = ("utt2dur", "reco2dur", "utt2num_samples", "utt2num_frames")
_ADVICE = "Run preflight where the paths hold, or write utt2dur with Kaldi's utils/data/get_utt2dur.sh."

Table = dict[str, tuple[int, str]]  # by key: its line, and the rest of it


def recognises(given: Input) -> bool:
    """A data folder, or one of its files."""
    is_part = given.is_folder or os.path.basename(given.path) in (*LENGTH_FILES, "text")
    return is_part and any(os.path.isfile(os.path.join(folder_of(given), name)) for name in LENGTH_FILES)


def tasks(given: Input) -> Iterator[Task]:
    return clip_tasks(folder_of(given), DataFolder(folder_of(given), given).clips(), _ADVICE)


def folder_of(given: Input) -> str:
    return given.path if given.is_folder else os.path.dirname(given.path) or "."


def rows(path: str) -> Iterator[tuple[int, str, str]]:
    """Each line's number, first word and remainder; nothing if there is no such file."""
    for number, line in numbered_lines(path) if os.path.isfile(path) else ():
        if parts := line.split(None, 1):
            yield number, parts[0], parts[1].rstrip(" \t") if len(parts) > 1 else ""


class DataFolder:
    """``--text-field`` and ``--duration-field`` name its files."""

    def __init__(self, folder: str, given: Input | None = None) -> None:
        self._folder, self._given = folder, given or Input(folder)
        self.table, self._header = cache(self._read_table), cache(read_header)
        self._chosen = chosen = self._given.fields.duration
        if chosen and not os.path.isfile(self._path(chosen)):
            raise InputError(f"{self._path(chosen)}: no such file. For Kaldi, --duration-field names a file.")

    def clips(self) -> Iterator[Clip]:
        text_file = self._text_file()
        texts = self.table(text_file) if text_file else {}
        if text_file and not texts:
            raise self._fault(text_file, 1, f"it is empty. Write it again, or add --text-field {NO_TEXT}.")
        listing = self._chosen or next(name for name in LENGTH_FILES if os.path.isfile(self._path(name)))
        path, used = self._path(listing), set()
        for line, key, rest in rows(path):
            length = self._segment(line, rest) if listing == "segments" else self._whole(key)
            used.add(key)
            origin = f"{path}, line {line}" if isinstance(length, str) else ""
            yield Clip(key, texts[key][1] if key in texts else None, length, origin)
        if stray := next((key for key in texts if key not in used), None):
            raise self._fault(text_file, texts[stray][0], f"{stray} is not in {listing}. Run utils/fix_data_dir.sh.")

    def _text_file(self) -> str:
        wanted = self._given.fields.text
        others = sorted(name for name in os.listdir(self._folder) if name.lower().startswith(("text", "transcri")))
        if wanted == NO_TEXT or not (wanted or others):
            return ""
        if not os.path.isfile(self._path(wanted or "text")):
            raise InputError(
                f"{self._path(wanted or 'text')}: no such file. Name the file of transcripts, as in --text-field "
                f"{others[0] if others else 'text'}, or add --text-field {NO_TEXT} if the model takes no text."
            )
        return wanted or "text"

    def _segment(self, line: int, rest: str) -> float:
        fields = rest.split()
        if len(fields) not in (3, 4):  # the fourth is a channel
            raise self._fault("segments", line, "expected utterance, recording, start and end. Repair the line.")
        start, end = self._number("segments", line, fields[1]), self._number("segments", line, fields[2])
        return round((self._recording(line, fields[0]) if end == -1 else end) - start, 8)

    def _recording(self, line: int, key: str) -> float:
        """For a segment that runs to the end."""
        if key in self.table("reco2dur"):
            return self._number("reco2dur", *self.table("reco2dur")[key])
        if key not in self.table("wav.scp"):
            raise self._fault("segments", line, f"it ends with {key}, which is in neither reco2dur nor wav.scp.")
        path = self._audio_path(key)
        try:
            return self._header(path)[0]
        except ValueError as error:
            raise self._fault("wav.scp", self.table("wav.scp")[key][0], f"{error}. Write reco2dur.") from None

    def _whole(self, key: str) -> float | str:
        for name in [self._chosen] if self._chosen else _UTTERANCE_LENGTHS:
            if name != "wav.scp" and key in self.table(name):
                value, per_second = self._number(name, *self.table(name)[key]), self._given.fields.per_second
                if name == "utt2num_samples" and not per_second:
                    stated = self.table("utt2fs").get(key)
                    per_second = (stated and self._number("utt2fs", *stated)) or self._sampling_rate
                elif name == "utt2num_frames" and not per_second:
                    return round(value * self.frame_shift, 8)
                return round(value / per_second, 8) if per_second else value
        if key not in self.table("wav.scp"):
            raise InputError(f"{self._folder}: {key} has no length. Run utils/fix_data_dir.sh.")
        return self._audio_path(key)

    def _audio_path(self, key: str) -> str:
        line, value = self.table("wav.scp")[key]
        if value.endswith("|") or re.search(r"\.ark:\d+$", value):
            what = "comes from a command, and preflight runs none" if value.endswith("|") else "is inside an archive"
            raise self._fault("wav.scp", line, f"{key} {what}. Write its length with utils/data/get_utt2dur.sh.")
        return value

    @cached_property
    def _sampling_rate(self) -> float:
        return sampling_rate(self._given, next((path for _, _, path in rows(self._path("wav.scp"))), ""))

    @cached_property
    def frame_shift(self) -> float:
        given = [self._number("frame_shift", line, key) for line, key, _ in rows(self._path("frame_shift"))]
        return given[0] if given else USUAL_FRAME_SHIFT

    def _read_table(self, name: str) -> Table:
        table: Table = {}
        for line, key, rest in rows(self._path(name)):
            if table.setdefault(key, (line, rest))[1] != rest:
                raise self._fault(name, line, f"{key} differs from line {table[key][0]}. Keep one of the two.")
        return table

    def _number(self, name: str, line: int, text: str) -> float:
        try:
            return float(text)
        except ValueError:
            raise self._fault(name, line, f'found "{text[:60]}", expected a number such as 1.25.') from None

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, name)

    def _fault(self, name: str, line: int, cause: str) -> InputError:
        return BadLine(line, cause).located(self._path(name))
