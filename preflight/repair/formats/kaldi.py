"""A Kaldi data folder as cuts. A piece is a line of ``segments``, and a range of its parent's features."""

import math
import os
import re
import sys
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from preflight.corpus.formats.kaldi import DataFolder, rows
from preflight.corpus.lines import BadLine, LineFile
from preflight.corpus.scanner import scan
from preflight.corpus.tokenizers import Tokenizer
from preflight.errors import InputError
from preflight.repair.audio import Audio, read_file
from preflight.repair.cuts import Fault, Item, RawCut, Row
from preflight.repair.fields import Undividable
from preflight.repair.formats.clips import clip_cut
from preflight.repair.formats.ctm import timed_words
from preflight.repair.neighbours import places_of
from preflight.repair.reading import split_lines
from preflight.repair.survey import Measures

MATRICES = ("feats.scp", "vad.scp")  # a row for each frame
MATRIX = re.compile(r"(?P<place>.*?)(?:\[(?:(?P<first>\d+):(?P<last>\d+)|:)?(?P<columns>,[\d:]*)?\])?")
PARENTS, REASONS = "utt2parents", "utt2reason"
OWN_FILES = ("segments", "utt2spk", "utt2dur", "utt2num_frames", *MATRICES, PARENTS, REASONS)
_DATA = (".ark", ".wav", ".flac", ".mp3", ".ogg", ".opus", ".sph")  # which the tables point at, where they are
_OF_UTTERANCES = ("utterance", "several_lines")
_KINDS = {
    "utterance": r"segments|text(?![a-z]).*|utt2.+|feats\.scp|vad\.scp",
    "recording": r"wav\.scp|reco2.+",
    "speaker": r"spk2.+|cmvn\.scp",
    "other": r"stm|glm|rttm|frame_shift|feats_type",
}


class KaldiFolder:
    def __init__(self, folder: str, text_field: str | None, tokenizer: Tokenizer, progress: bool) -> None:
        self.name, self._data, self.text_file = folder, DataFolder(folder), text_field or "text"
        self.stamp = self.current_stamp()
        corpus = scan(folder, tokenizer=tokenizer, text_field=text_field, progress=progress)
        self.keys, self.seconds = list(corpus.ids), corpus.seconds
        for row in corpus.duplicate_rows[:1].tolist():
            raise InputError(f"{folder}: the utterance {self.keys[row]} is listed twice. Run utils/fix_data_dir.sh.")
        self._channels: dict[int, str] = {}
        self._starts, self.recordings = np.zeros(len(self.keys)), self.keys
        if self.has("segments"):  # which the scan has checked, and read in this order
            self.recordings, starts = [], []
            for row, fields in enumerate(map(bytes.split, read_lines(self.path("segments")))):
                self.recordings.append(sys.intern(fields[1].decode()))
                starts.append(float(fields[2]))
                if len(fields) > 4:
                    self._channels[row] = fields[4].decode()
            self._starts = np.array(starts)
        texts = {key: text for _, key, text in rows(self.path(self.text_file))}
        self.measures = Measures.of(corpus, [texts.get(key, "") for key in self.keys])
        self.frame_shift = self._data.frame_shift
        self.kinds = {name: self._kind(name) for name in sorted(self.stamp) if not name.lower().endswith(_DATA)}

    def path(self, name: str) -> str:
        return os.path.join(self.name, name)

    def has(self, name: str) -> bool:
        return name in self.stamp

    def current_stamp(self) -> dict[str, tuple[int, int]]:
        files = [entry for entry in os.scandir(self.name) if entry.is_file() and not entry.name.startswith(".")]
        return {entry.name: (entry.stat().st_size, entry.stat().st_mtime_ns) for entry in files}

    def places(self) -> np.ndarray:
        tracks = [(name, self._channels.get(row)) for row, name in enumerate(self.recordings)]
        return places_of(range(len(tracks)), tracks, self._starts, self.seconds)

    def cuts(self, wanted: Sequence[int]) -> Iterator[RawCut]:
        values: dict[bytes, Item] = {self.keys[row].encode(): {} for row in wanted}
        for name in [name for name, kind in self.kinds.items() if kind in _OF_UTTERANCES and name != "ctm" and values]:
            for key, *rest in (line.split(None, 1) for line in read_lines(self.path(name))):
                if key in values:
                    text = b"".join(rest).rstrip().decode(errors="surrogateescape")
                    values[key][name] = _field(name, text) if self.kinds[name] == "utterance" else Undividable(text)
        ctm_keys = self.keys if self.kinds.get("ctm") == "utterance" else self.recordings
        words = timed_words(self.path("ctm"), {ctm_keys[row] for row in wanted}) if values else {}
        for timed in words.values():
            timed.sort(key=_middle)
        for row in wanted:
            yield self._cut(row, values[self.keys[row].encode()], words.get(ctm_keys[row], []))

    def open_audio(self, cut: RawCut) -> Audio:
        _, path = self._data.table("wav.scp").get(cut.item["recording"]["id"], (0, ""))
        if not path or path.endswith("|"):
            raise Fault("audio_unreadable", "not_a_file" if path else "no_recording", source_type="'command'")
        return partial(read_file, path, cut.item["start"], cut.item["channel"])

    def _cut(self, row: int, values: Item, words: list[Row]) -> RawCut:
        key, start, seconds = self.keys[row], float(self._starts[row]), float(self.seconds[row])
        if self.kinds.get("ctm") == "utterance":
            words = [[word, at + start, *rest] for word, at, *rest in words]
        else:
            words = words[bisect_left(words, start, key=_middle) : bisect_left(words, start + seconds, key=_middle)]
        cut = clip_cut(values, key, {"id": self.recordings[row]}, start, seconds, self.text_file, OWN_FILES)
        cut.item["channel"] = int(channel) if (channel := self._channels.get(row, "")).isdigit() else None
        cut.turns[0].item["alignment"] = {"ctm": words} if words else {}
        if (speaker := values.get("utt2spk")) != key:  # without speakers, Kaldi names each after its utterance
            cut.turns[0].item["speaker"] = speaker
        if matrices := [values[name] for name in MATRICES if name in values]:
            # Each utterance has a matrix of its own, and only a command could join two.
            features = {"num_features": 0, "frame_shift": self.frame_shift, "sampling_rate": 0, "storage_key": matrices}
            return RawCut(cut.item | {"features": features})
        return cut

    def _kind(self, name: str) -> str:
        """What the file's lines start with. Its name says so, or else its first line."""
        if kind := next((kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, name)), None):
            return kind
        try:
            with LineFile(self.path(name)) as file:
                heads = [line.split(None, 1)[0] for line in file.head.splitlines()[:100] if line.strip()]
        except InputError:
            return "other"
        key = next((head.decode(errors="replace") for head in heads if not head.startswith(b";;")), "")
        if key not in self.keys or file.is_gzip:
            return "other"
        if len(set(heads)) == len(heads) and name != "ctm":
            return "utterance"
        return "other" if key in self.recordings else "utterance" if name == "ctm" else "several_lines"


def read_lines(path: str) -> Iterator[bytes]:
    with LineFile(path) as file:
        try:
            for block in file:
                yield from filter(bytes.strip, split_lines(block))
        except BadLine as fault:
            raise fault.located(path) from None


def _field(name: str, text: str) -> object:
    if name.endswith(".scp") and name not in MATRICES and "vector" not in name:  # an alignment, or more audio
        return Undividable(text)
    if name == "utt2num_samples" and text.isdigit():
        return int(text)
    return text


def _middle(word: Row) -> float:
    return word[1] + word[2] / 2


def frame_range(item: Item, frame_shift: float) -> tuple[int, int]:
    """A piece's first frame within its parent, and one past its last."""
    parent_start, parent_seconds = item["row_span"]
    stored = item["row"].get("utt2num_frames", "")
    if rows_read := MATRIX.fullmatch(item["row"].get("feats.scp", "")):
        stored = str(int(rows_read["last"]) - int(rows_read["first"]) + 1) if rows_read["first"] else stored
    # Kaldi makes no frame whose 25 ms window would pass the end.
    total = int(stored) if stored.isdigit() else math.floor((parent_seconds - 0.025) / frame_shift + 1e-6) + 1
    first = round((item["start"] - parent_start) / frame_shift)
    end = round((item["start"] + item["duration"] - parent_start) / frame_shift)
    if not any(name in item["row"] for name in MATRICES):
        return first, end
    is_last = item["start"] + item["duration"] >= parent_start + parent_seconds - 1e-6
    end = total if is_last and stored.isdigit() else min(end, total)
    return min(first, end - 1), end
