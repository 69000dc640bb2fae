"""Manifest files as scanner tasks. Each task returns a list of chunks."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import PurePath
from typing import NoReturn, TypeVar

from preflight.corpus import decoding
from preflight.corpus.columns import Chunk, is_valid, to_chunk
from preflight.corpus.inputs import Input
from preflight.corpus.lines import BadLine, Block, LineFile
from preflight.corpus.records import Cut
from preflight.corpus.tokens import Tokenizer
from preflight.corpus.workers import Task
from preflight.units import MiB

RECORDS_PER_CHUNK = 4096
WHOLE_FILE_BYTES = 32 * MiB  # a larger shard is split into blocks instead

Item = TypeVar("Item")
Decoder = Callable[[Block, Tokenizer], list[Chunk]]
FileReader = Callable[[LineFile], Iterator[Task]]


@dataclass
class Place:
    """Where a task's data comes from."""

    name: str
    starts_file: bool = True
    stored_bytes: int = 0  # for the progress bar


def batched(items: Iterable[Item], size: int = RECORDS_PER_CHUNK) -> Iterator[list[Item]]:
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])


def file_tasks(given: Input, read: FileReader, paths: list[str]) -> Iterator[Task]:
    """Of many small files, each is one task, so that they are also inflated in parallel."""

    def tasks(path: str) -> Iterator[Task]:
        if not given.is_pipe and given.among * len(paths) >= 8 and os.path.getsize(path) <= WHOLE_FILE_BYTES:
            yield Task(partial(_read_file, read), os.path.abspath(path), Place(path, True, os.path.getsize(path)))
            return
        with given.open() if given.is_pipe else LineFile(path) as file:
            yield from read(file)

    given.stored_bytes = None if given.is_pipe else sum(map(os.path.getsize, paths))
    return chain.from_iterable(map(tasks, paths))


def _read_file(read: FileReader, path: str, tokenizer: Tokenizer) -> list[Chunk]:
    chunks: list[Chunk] = []
    with LineFile(path) as file:
        try:
            for task in read(file):
                chunks += task.function(task.data, tokenizer)
        except BadLine as fault:
            raise fault.located(path, sum(chunk.lines for chunk in chunks)) from None
    return chunks


def block_tasks(file: LineFile, decode: Decoder, blocks: Iterable[bytes] | None = None) -> Iterator[Task]:
    """A task for each block of lines."""
    position, is_first = 0, True
    try:
        for block in file if blocks is None else blocks:
            yield Task(decode, block, Place(file.name, is_first, file.position - position))
            position, is_first = file.position, False
    except BadLine as fault:
        # Raised in its turn, when the lines before it have been counted.
        yield Task(_raise, fault, Place(file.name, is_first), run_here=True)


def _raise(fault: BadLine, tokenizer: Tokenizer) -> NoReturn:
    raise fault


def manifest_tasks(path: str) -> Iterator[Task]:
    with LineFile(path) as file:
        yield from cut_tasks(file)


def cut_tasks(file: LineFile) -> Iterator[Task]:
    if file.syntax == ".jsonl":
        yield from block_tasks(file, partial(_decode_block, _name_refusals(file)))
    else:
        yield Task(_decode_document, file, Place(file.name, True, file.stored_bytes), run_here=True)


def record_tasks(name: str, cuts: Iterable[Cut]) -> Iterator[Task]:
    """Tasks for flattened records that a reader makes in this process."""
    for batch in batched(cuts):
        yield Task(lambda cuts, tokenizer: [to_chunk(cuts, tokenizer)], batch, Place(name), run_here=True)


def _decode_block(known: frozenset[str], block: Block, tokenizer: Tokenizer) -> list[Chunk]:
    refusals = set(known)
    cuts, lines = decoding.decode_lines(block, refusals)
    chunk = to_chunk(cuts, tokenizer).of_block(block, lines)
    chunk.refusals = refusals
    return [chunk]


def _decode_document(file: LineFile, tokenizer: Tokenizer) -> list[Chunk]:
    refusals, chunks = set(_name_refusals(file)), []
    for batch in batched((line, decoding.to_cut(item, line, refusals)) for line, item in decoding.items(file)):
        chunks.append(chunk := to_chunk([cut for _, cut in batch], tokenizer))
        chunk.refusals = refusals
        chunk.invalid_line = next((line for line, cut in batch if not is_valid(cut.duration)), None)
    return chunks


def _name_refusals(file: LineFile) -> frozenset[str]:
    """lhotse goes by the file's name, case-sensitively, where preflight goes by its content."""
    refusals = {"a byte order mark"} if file.has_bom and file.syntax != ".yaml" else set()
    named = next((suffix for suffix in (".jsonl", ".json", ".yaml") if suffix in PurePath(file.name).suffixes), None)
    if os.path.isfile(file.name) and (named != file.syntax or file.name.endswith(".gz") != file.is_gzip):
        refusals.add(f"its name, which must end in {file.syntax}{'.gz' * file.is_gzip}")
    return frozenset(refusals)
