"""A cut or NeMo manifest file as scanner tasks. Each task returns a list of chunks."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import PurePath
from typing import Any

from preflight.corpus import decoding
from preflight.corpus.columns import Chunk, Flag, is_valid, to_chunk
from preflight.corpus.formats import nemo
from preflight.corpus.lines import BadLine, LineFile, whole_lines
from preflight.corpus.records import Cut
from preflight.corpus.tokenizers import Tokenizer
from preflight.corpus.workers import Task
from preflight.units import GiB

RECORDS_PER_CHUNK = 4096
MAX_DOCUMENT_BYTES = 2 * GiB  # a JSON array or YAML list is read whole

_JSON_ARRAY = re.compile(rb"\s*\[")


@dataclass
class Place:
    """Where a task's data comes from."""

    name: str
    starts_file: bool = True
    stored_bytes: int = 0  # for the progress bar


def manifest_tasks(path: str) -> Iterator[Task]:
    """A task for each block of JSON lines; one for a JSON array or YAML list."""
    with LineFile(path) as file:
        suffixes = [suffix.lower() for suffix in PurePath(path).suffixes]
        position = count = 0
        try:
            pieces = file.pieces()
            first = next(pieces)
            pieces = chain([first], pieces)
            if _JSON_ARRAY.match(first):
                layout = ".json"
            else:
                layout = ".yaml" if {".yaml", ".yml"} & set(suffixes[-2:]) else ".jsonl"
            is_nemo = layout == ".jsonl" and nemo.is_manifest(first)
            refusals = set() if is_nemo else _name_refusals(file, path, layout)
            yield Task(_refusals, refusals, Place(file.name), run_here=True)
            if layout != ".jsonl":
                document = (layout, read_whole(pieces))
                yield Task(_decode_document, document, Place(file.name, False, file.position), run_here=True)
                return
            for block in whole_lines(pieces):
                decode = nemo.decode_block if is_nemo else _decode_block
                yield Task(decode, block, Place(file.name, False, file.position - position))
                position, count = file.position, count + 1
        except BadLine as fault:
            # Raised in its turn, when the lines before it have been counted.
            yield Task(_raise, fault, Place(file.name, count == 0), run_here=True)


def read_manifest(path: str, tokenizer: Tokenizer) -> list[Chunk]:
    """A whole file as one task, so that many shards are also inflated in parallel."""
    chunks: list[Chunk] = []
    for task in manifest_tasks(path):
        try:
            chunks += task.function(task.data, tokenizer)
        except BadLine as fault:
            raise fault.located(task.tag.name, sum(chunk.lines for chunk in chunks)) from None
    return chunks


def record_tasks(name: str, cuts: Iterable[Cut]) -> Iterator[Task]:
    """Tasks for flattened records that a reader makes in this process."""
    cuts = iter(cuts)
    yield Task(_refusals, set(), Place(name), run_here=True)
    while batch := list(islice(cuts, RECORDS_PER_CHUNK)):
        yield Task(_convert_records, batch, Place(name, False), run_here=True)


def _convert_records(cuts: list[Cut], tokenizer: Tokenizer) -> list[Chunk]:
    return [to_chunk(cuts, tokenizer)]


def _decode_block(block: bytes | memoryview, tokenizer: Tokenizer) -> list[Chunk]:
    refusals: decoding.Refusals = set()
    cuts, lines = decoding.decode_lines(block, refusals)
    chunk = to_chunk(cuts, tokenizer)
    chunk.lines, chunk.refusals = lines, refusals
    if not (valid := is_valid(chunk.columns["seconds"])).all():
        numbers = [number for number, line in enumerate(bytes(block).splitlines(), 1) if line.strip()]
        chunk.invalid_line = numbers[valid.argmin()]
    if (chunk.columns["flags"] & Flag.NO_SUPERVISION).any() and any(cut.type == "PaddingCut" for cut in cuts):
        refusals.add("a PaddingCut at the top level of JSON lines")
    return [chunk]


def _decode_document(document: tuple[str, bytearray], tokenizer: Tokenizer) -> list[Chunk]:
    layout, content = document
    text = decoding.decode_text(content)
    content.clear()
    items = decoding.json_array_items(text) if layout == ".json" else decoding.yaml_items(text)
    refusals: decoding.Refusals = set()
    last = _refusals(refusals, tokenizer)[0]

    def records() -> Iterator[Cut]:
        for line, item in items:
            cut = decoding.to_cut(item, line, refusals)
            if last.invalid_line is None and not is_valid(cut.duration):
                last.invalid_line = line
            yield cut

    cuts = records()
    chunks = [to_chunk(batch, tokenizer) for batch in iter(lambda: list(islice(cuts, RECORDS_PER_CHUNK)), [])]
    return [*chunks, last]


def read_whole(pieces: Iterable[bytes]) -> bytearray:
    content = bytearray()
    try:
        for piece in pieces:
            content += piece
            if len(content) > MAX_DOCUMENT_BYTES:
                raise BadLine(1, f"over the limit of {MAX_DOCUMENT_BYTES // GiB} GiB for one list. Use JSON lines.")
    except BadLine as fault:
        raise BadLine(content.count(b"\n") + 1, fault.cause) from None
    return content


def _name_refusals(file: LineFile, path: str, layout: str) -> set[str]:
    """lhotse goes by the file's name, case-sensitively, where preflight goes by its content."""
    refusals = {"a byte order mark"} if file.has_bom and layout != ".yaml" else set()
    suffixes = PurePath(path).suffixes
    named = next((suffix for suffix in (".jsonl", ".json", ".yaml") if suffix in suffixes), None)
    if os.path.isfile(path) and (named != layout or path.endswith(".gz") != file.is_gzip):
        refusals.add(f"its name, which must end in {layout}{'.gz' * file.is_gzip}")
    return refusals


def _refusals(refusals: set[str], tokenizer: Tokenizer) -> list[Chunk]:
    chunk = to_chunk([], tokenizer)
    chunk.refusals = refusals
    return [chunk]


def _raise(fault: Exception, tokenizer: Tokenizer) -> Any:
    raise fault
