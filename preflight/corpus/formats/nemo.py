"""NeMo manifests: JSON lines, usually named ``.json``."""

from typing import Any

from msgspec import Struct, field

from preflight.corpus.columns import Chunk, is_valid, to_chunk
from preflight.corpus.formats import json_lines
from preflight.corpus.records import utterance
from preflight.corpus.tokenizers import Tokenizer


class Entry(Struct, gc=False):
    audio_filepath: str
    duration: float
    text: str | None = None
    text_filepath: str | None = None
    offset: float | None = None
    sampling_rate: int | None = None
    skip: Any = field(default=False, name="_skipme")  # true, or the reason; NeMo leaves these out too

    def __post_init__(self) -> None:
        if self.text is None and self.text_filepath is not None:
            raise ValueError("its transcript is in another file, expected it under text")


def is_manifest(start: bytes) -> bool:
    return "audio_filepath" in json_lines.first_object(start)


def decode_block(block: bytes | memoryview, tokenizer: Tokenizer) -> list[Chunk]:
    entries, lines = json_lines.decode_block(block, Entry)
    cuts = [
        utterance(
            f"{entry.audio_filepath}@{entry.offset}" if entry.offset else entry.audio_filepath,
            entry.duration,
            entry.text,
            entry.sampling_rate or 0,
        )
        for entry in entries
        if not entry.skip
    ]
    chunk = to_chunk(cuts, tokenizer)
    chunk.lines = lines
    if not (valid := is_valid(chunk.columns["seconds"])).all():
        numbers = [number for number, line in enumerate(bytes(block).splitlines(), 1) if line.strip()]
        chunk.invalid_line = [number for number, entry in zip(numbers, entries) if not entry.skip][valid.argmin()]
    return [chunk]
