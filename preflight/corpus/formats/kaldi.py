"""Kaldi data folders. A command in ``wav.scp`` is never run."""

import os
import re
from collections.abc import Iterator
from functools import cached_property

from preflight.corpus.decoding import decode_text
from preflight.corpus.formats.headers import Clip, clip_tasks, read_header
from preflight.corpus.lines import BadLine, LineFile
from preflight.corpus.workers import Task
from preflight.errors import InputError

LENGTH_FILES = ("segments", "wav.scp", "utt2dur", "utt2num_frames")
USUAL_FRAME_SHIFT = 0.01
_ADVICE = "Run preflight where the paths hold, or write utt2dur with Kaldi's utils/data/get_utt2dur.sh."

Table = dict[str, tuple[int, str]]  # by key: its line, and the rest of it


def folder_of(path: str) -> str | None:
    """The data folder that this is, or is one of the files of."""
    if os.path.isdir(path):
        return path if any(os.path.isfile(os.path.join(path, name)) for name in LENGTH_FILES) else None
    is_part = os.path.isfile(path) and os.path.basename(path) in (*LENGTH_FILES, "text")
    return folder_of(os.path.dirname(path) or ".") if is_part else None


def tasks(folder: str) -> Iterator[Task]:
    return clip_tasks(folder, _DataFolder(folder).clips(), _ADVICE)


def rows(path: str) -> Iterator[tuple[int, str, str]]:
    """Each line's number, first word and remainder; nothing if there is no such file."""
    if not os.path.isfile(path):
        return
    number = 0
    with LineFile(path) as file:
        try:
            for block in file:
                decode_text(block)
                for line in block.splitlines():  # as bytes, for which only CR and LF end a line
                    number += 1
                    if fields := line.split(None, 1):
                        yield number, fields[0].decode(), fields[1].rstrip().decode() if fields[1:] else ""
        except BadLine as fault:
            raise fault.located(path, number) from None


class _DataFolder:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._recording_seconds: dict[str, float] = {}

    def clips(self) -> Iterator[Clip]:
        texts = self._table("text")
        listing = next(name for name in LENGTH_FILES if os.path.isfile(self._path(name)))
        path, used = self._path(listing), set()
        for line, key, rest in rows(path):
            length = self._segment(line, rest) if listing == "segments" else self._whole(key)
            used.add(key)
            origin = f"{path}, line {line}" if isinstance(length, str) else ""
            yield Clip(key, texts[key][1] if key in texts else None, length, origin)
        if stray := next((key for key in texts if key not in used), None):
            raise self._fault("text", texts[stray][0], f"{stray} is not in {listing}. Run utils/fix_data_dir.sh.")

    def _segment(self, line: int, rest: str) -> float:
        fields = rest.split()
        if len(fields) not in (3, 4):  # the fourth is a channel
            raise self._fault("segments", line, "expected utterance, recording, start and end. Repair the line.")
        start, end = self._number("segments", line, fields[1]), self._number("segments", line, fields[2])
        return round((self._recording(line, fields[0]) if end == -1 else end) - start, 8)

    def _recording(self, line: int, key: str) -> float:
        """For a segment that runs to the end."""
        if key in self._recordings:
            return self._number("reco2dur", *self._recordings[key])
        if key not in self._audio:
            raise self._fault("segments", line, f"it ends with {key}, which is in neither reco2dur nor wav.scp.")
        if key not in self._recording_seconds:
            path = self._audio_path(key)
            try:
                self._recording_seconds[key] = read_header(path)[0]
            except ValueError as error:
                raise self._fault("wav.scp", self._audio[key][0], f"{error}. Write reco2dur.") from None
        return self._recording_seconds[key]

    def _whole(self, key: str) -> float | str:
        if key in self._utterances:
            return self._number("utt2dur", *self._utterances[key])
        if key in self._recordings:
            return self._number("reco2dur", *self._recordings[key])
        if key in self._frames:
            return round(self._number("utt2num_frames", *self._frames[key]) * self._frame_shift, 8)
        return self._audio_path(key)

    def _audio_path(self, key: str) -> str:
        line, value = self._audio[key]
        if value.endswith("|") or re.search(r"\.ark:\d+$", value):
            what = "comes from a command, and preflight runs none" if value.endswith("|") else "is inside an archive"
            raise self._fault("wav.scp", line, f"{key} {what}. Write its length with utils/data/get_utt2dur.sh.")
        return value

    @cached_property
    def _audio(self) -> Table:
        return self._table("wav.scp")

    @cached_property
    def _utterances(self) -> Table:
        return self._table("utt2dur")

    @cached_property
    def _recordings(self) -> Table:
        return self._table("reco2dur")

    @cached_property
    def _frames(self) -> Table:
        return self._table("utt2num_frames")

    @cached_property
    def _frame_shift(self) -> float:
        given = [self._number("frame_shift", line, key) for line, key, _ in rows(self._path("frame_shift"))]
        return given[0] if given else USUAL_FRAME_SHIFT

    def _table(self, name: str) -> Table:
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
