"""lhotse recordings with their supervisions: a cut for each supervision, as ``trim_to_supervisions`` makes them."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import NamedTuple, TypeVar, cast

from msgspec import Struct

from preflight.corpus import decoding
from preflight.corpus.columns import Chunk, to_chunk
from preflight.corpus.inputs import Input
from preflight.corpus.manifests import Place, batched
from preflight.corpus.records import Cut, Recording, Supervision
from preflight.corpus.tokens import Tokenizer
from preflight.corpus.workers import Task

Record = TypeVar("Record", bound=Struct)


class RecordingRow(Struct, gc=False):
    id: str | int
    sampling_rate: int
    duration: float


class SupervisionRow(Struct, gc=False):
    id: str | int
    recording_id: str | int
    start: float
    duration: float | None
    text: str | None = None


class _Paired(NamedTuple):
    supervisions: Input
    recordings: Callable[[], dict[str | int, RecordingRow]]


def pair(inputs: list[Input]) -> list[Input]:
    """Gives each set of supervisions all the recordings, which are then no inputs of their own."""
    recordings = [given for given in inputs if len(inputs) > 1 and _holds(given, "RecordingSet", "sources")]
    supervisions = {given for given in inputs if recordings and _holds(given, "SupervisionSet", "recording_id")}
    by_id = cache(lambda: {row.id: row for given in recordings for row in _rows(given, RecordingRow)})
    for given in supervisions:
        given.source = _Paired(Input(given.source), by_id)
    return [given for given in inputs if not (supervisions and given in recordings)]


def _holds(given: Input, set_name: str, key: str) -> bool:
    item = {} if given.is_pipe else given.start[1]
    return type(given.source).__name__ == set_name or (key in item and "type" not in item)


def recognises(given: Input) -> bool:
    return isinstance(given.source, _Paired)


def tasks(given: Input) -> Iterator[Task]:
    given.fields.require_unused(given.name, "lhotse supervisions")
    supervisions, recordings = cast(_Paired, given.source)
    for batch in batched(_rows(supervisions, SupervisionRow)):
        yield Task(partial(_convert, recordings()), batch, Place(given.name), run_here=True)


def _convert(
    recordings: dict[str | int, RecordingRow], rows: list[SupervisionRow], tokenizer: Tokenizer
) -> list[Chunk]:
    cuts, refusals = [], set()
    for row in rows:
        seconds = math.nan if row.duration is None else row.duration
        cut = Cut(str(row.id), duration=seconds, supervisions=(Supervision(0.0, seconds, row.text),))
        cuts.append(cut)
        if (recording := recordings.get(row.recording_id)) is None:
            refusals.add("supervisions whose recording is not listed")
            continue
        cut.recording = Recording(recording.sampling_rate)
        if row.start + seconds > recording.duration + 0.5 / max(recording.sampling_rate, 1):
            cut.duration = round(recording.duration - row.start, 8)  # the cut ends where the audio does
    chunk = to_chunk(cuts, tokenizer)
    chunk.refusals = refusals
    return [chunk]


def _rows(given: Input, kind: type[Record]) -> Iterable[Record]:
    if given.path:
        return decoding.file_records(given.path, kind)
    objects = cast(Iterable[object], given.source)
    return (kind(*(getattr(item, name) for name in kind.__struct_fields__)) for item in objects)
