"""lhotse recordings with their supervisions: a cut for each supervision, as ``trim_to_supervisions`` makes them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, islice
from pathlib import PurePath
from typing import Any, TypeVar

from msgspec import Struct

from preflight.corpus import decoding
from preflight.corpus.columns import Chunk, to_chunk
from preflight.corpus.formats import json_lines
from preflight.corpus.lines import SNIFF_BYTES, BadLine, LineFile, whole_lines
from preflight.corpus.manifests import RECORDS_PER_CHUNK, Place, read_whole
from preflight.corpus.records import utterance
from preflight.corpus.tokenizers import Tokenizer
from preflight.corpus.workers import Task

Record = TypeVar("Record")
_SETS = {"RecordingSet": "recordings", "SupervisionSet": "supervisions"}


class Recording(Struct, gc=False):
    id: str | int
    sampling_rate: int
    duration: float


class Segment(Struct, gc=False):
    id: str | int
    recording_id: str | int
    start: float
    duration: float
    text: str | None = None


def kind_of(source: Any) -> str | None:
    """ "recordings", "supervisions" or neither, for a lhotse object or a file that can be read twice."""
    if not isinstance(source, str | os.PathLike):
        return _SETS.get(type(source).__name__)
    if not os.path.isfile(source):
        return None
    with LineFile(os.fspath(source)) as file:
        try:
            start = next(file.pieces(SNIFF_BYTES))
            layout = _layout(source, start)
            if layout == "lines":
                item = json_lines.first_object(start)
            else:  # the first item alone: the rest may be cut off here
                text = start.decode(errors="replace")
                item = next(_items(layout, text if layout == "array" else text.partition("\n- ")[0]), (1, {}))[1]
        except BadLine:  # the reader of cut manifests says what is wrong
            return None
    if not isinstance(item, dict) or "type" in item:
        return None
    return "recordings" if "sources" in item else "supervisions" if "recording_id" in item else None


class Recordings:
    """All the recordings given to one scan; any of its supervisions may refer to any of them."""

    def __init__(self, sources: list[Any]) -> None:
        self._sources = sources

    @cached_property
    def _by_id(self) -> dict[str | int, Recording]:
        records = chain.from_iterable(_records(source, Recording) for source in self._sources)
        return {recording.id: recording for recording in records}

    def tasks(self, name: str, supervisions: Any) -> Iterator[Task]:
        segments = iter(_records(supervisions, Segment))
        while batch := list(islice(segments, RECORDS_PER_CHUNK)):
            yield Task(_convert, (batch, self._by_id), Place(name), run_here=True)


def _convert(data: tuple[list[Segment], dict[str | int, Recording]], tokenizer: Tokenizer) -> list[Chunk]:
    segments, recordings = data
    cuts, refusals = [], set()
    for segment in segments:
        recording = recordings.get(segment.recording_id)
        cut = utterance(str(segment.id), segment.duration, segment.text, recording.sampling_rate if recording else 0)
        if recording is None:
            refusals.add("supervisions whose recording is not listed")
        elif segment.start + segment.duration > recording.duration + 0.5 / max(recording.sampling_rate, 1):
            cut.duration = round(recording.duration - segment.start, 8)  # the cut ends where the audio does
        cuts.append(cut)
    chunk = to_chunk(cuts, tokenizer)
    chunk.refusals = refusals
    return [chunk]


def _records(source: Any, kind: type[Record]) -> Iterable[Record]:
    return _read(os.fspath(source), kind) if isinstance(source, str | os.PathLike) else _copied(source, kind)


def _copied(objects: Iterable[Any], kind: Any) -> Iterator[Any]:
    for item in objects:
        yield kind(*(getattr(item, name) for name in kind.__struct_fields__))


def _read(path: str, kind: type[Record]) -> Iterator[Record]:
    lines = 0
    with LineFile(path) as file:
        try:
            pieces = file.pieces()
            start = next(pieces)
            pieces, layout = chain([start], pieces), _layout(path, start)
            if layout != "lines":
                for line, item in _items(layout, decoding.decode_text(read_whole(pieces))):
                    yield json_lines.convert(item, kind, line)
                return
            for block in whole_lines(pieces):
                records, count = json_lines.decode_block(block, kind)
                lines += count
                yield from records
        except BadLine as fault:
            raise fault.located(path, lines) from None


def _layout(path: Any, start: bytes) -> str:
    if start.lstrip().startswith(b"["):
        return "array"
    return "yaml" if {".yaml", ".yml"} & set(PurePath(path).suffixes[-2:]) else "lines"


def _items(layout: str, text: str) -> Iterator[tuple[int, Any]]:
    return decoding.json_array_items(text) if layout == "array" else decoding.yaml_items(text)
