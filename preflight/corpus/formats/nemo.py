"""NeMo manifests: JSON lines, usually named ``.json``."""

from collections.abc import Iterator
from functools import partial

from msgspec import Struct, field

from preflight.corpus.columns import Chunk, clip_chunk
from preflight.corpus.decoding import decode_records
from preflight.corpus.inputs import Input
from preflight.corpus.lines import Block
from preflight.corpus.manifests import block_tasks, file_tasks
from preflight.corpus.tokens import Tokenizer
from preflight.corpus.workers import Task


class NemoRow(Struct, gc=False):
    audio_filepath: str
    duration: float
    text: str | None = None
    text_filepath: str | None = None
    offset: float | None = None
    sampling_rate: int | None = None
    skip: object = field(default=False, name="_skipme")  # true, or the reason; NeMo leaves these out too

    def __post_init__(self) -> None:
        if self.text is None and self.text_filepath is not None:
            raise ValueError("its transcript is in another file, expected it under text")


def recognises(given: Input) -> bool:
    return given.start[0] == ".jsonl" and "audio_filepath" in given.start[1]


def tasks(given: Input) -> Iterator[Task]:
    return file_tasks(given, partial(block_tasks, decode=_decode), [given.path])


def _decode(block: Block, tokenizer: Tokenizer) -> list[Chunk]:
    listed, lines = decode_records(block, NemoRow)
    rows = [row for row in listed if not row.skip]
    ids = [f"{row.audio_filepath}@{row.offset}" if row.offset else row.audio_filepath for row in rows]
    rates = [row.sampling_rate or 0 for row in rows]
    chunk = clip_chunk(ids, [row.duration for row in rows], [row.text for row in rows], rates, tokenizer)
    return [chunk.of_block(block, lines, (not row.skip for row in listed))]
