"""NeMo manifests: JSON lines, usually named ``.json``."""

import math
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import msgspec

from preflight.corpus.columns import Chunk, clip_chunk
from preflight.corpus.decoding import decode_records
from preflight.corpus.inputs import Input
from preflight.corpus.lines import BadLine, Block, filled_lines
from preflight.corpus.manifests import block_tasks, file_tasks
from preflight.corpus.tokens import Tokenizer
from preflight.corpus.workers import Task


class _Row(msgspec.Struct, gc=False, kw_only=True):
    audio_filepath: str
    text_filepath: str | None = None
    offset: float | None = None
    sampling_rate: int | None = None
    sample_rate: int | None = None
    skip: object = msgspec.field(default=False, name="_skipme")  # true, or the reason; NeMo leaves these out too


def recognises(given: Input) -> bool:
    """One without durations is read as a table, from the audio's headers."""
    table = given.table
    if table is None or table.delimited or table.is_document or "audio_filepath" not in table.names:
        return False
    return given.fields.length_column(given.name, table.names) is not None


def text_key(given: Input) -> str | None:
    """The key of a NeMo manifest's transcripts. None if the user said that it has none."""
    assert given.table is not None
    key = given.fields.text_column(given.name, given.table.names, given.table.sample)
    return key or (None if given.fields.text else "text")  # later rows may have one


def tasks(given: Input) -> Iterator[Task]:
    length = given.fields.length_column(given.name, given.table.names if given.table else ())
    assert length is not None
    return file_tasks(given, partial(block_tasks, decode=partial(_decode, text_key(given), *length)), [given.path])


@cache
def _row_type(text: str | None, length: str) -> type[Any]:
    members = [
        ("length", float | None, msgspec.field(name=length)),
        ("text", str | None, msgspec.field(default=None, name=text or "no text")),
    ]
    return msgspec.defstruct("Row", members, bases=(_Row,), kw_only=True, gc=False)


def _decode(text: str | None, length: str, scale: float, block: Block, tokenizer: Tokenizer) -> list[Chunk]:
    listed, lines = decode_records(block, _row_type(text, length))
    rows = [row for row in listed if not row.skip]
    texts = [row.text for row in rows]
    if text and None in texts:
        for line, row in zip(filled_lines(block), listed):
            if row.text is None and row.text_filepath is not None and not row.skip:
                raise BadLine(line, f"its transcript is in another file. Put it under {text}.")
    ids = [f"{row.audio_filepath}@{row.offset}" if row.offset else row.audio_filepath for row in rows]
    seconds = [math.nan if row.length is None else row.length * scale for row in rows]
    chunk = clip_chunk(ids, seconds, texts, [row.sampling_rate or row.sample_rate or 0 for row in rows], tokenizer)
    return [chunk.of_block(block, lines, (not row.skip for row in listed))]
