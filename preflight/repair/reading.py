"""The input as JSON lines that can be read several times."""

import codecs
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from preflight.corpus import cutsets, decoding
from preflight.corpus.formats.cuts import manifest_paths
from preflight.corpus.inputs import Input
from preflight.corpus.lhotse_internals import manifests_under
from preflight.corpus.lines import STDIN, BadLine, LineFile
from preflight.corpus.scanner import PARALLEL_BYTES
from preflight.corpus.tokenizers import Tokenizer
from preflight.corpus.workers import Task, run_in_order
from preflight.errors import InputError
from preflight.progress import ProgressBar
from preflight.repair.cuts import Item, to_line
from preflight.repair.formats.cuts import refuse_shar


@dataclass
class Block:
    """About a megabyte of lines. Every pass over a manifest meets the same blocks."""

    name: str
    data: bytes
    first_line: int  # in its file, from 0
    first_row: int  # in the whole input
    stored_bytes: int

    @cached_property
    def lines(self) -> list[bytes]:
        return split_lines(self.data)

    @cached_property
    def line_count(self) -> int:
        is_plain = self.data.endswith(b"\n") and b"\r" not in self.data
        return int(np.count_nonzero(np.frombuffer(self.data, np.uint8) == 10)) if is_plain else len(self.lines)


class Manifest:
    """Files of JSON lines are read in place. Anything else is first copied to a temporary file as such."""

    def __init__(self, given: Input, stack: ExitStack, tokenizer: Tokenizer, progress: bool) -> None:
        self._given, self._stack, self._tokenizer, self._progress = given, stack, tokenizer, progress
        self.name = given.name
        named = [path for part in given.parts or [given] if part.path for path in manifest_paths(part.path)]
        self._paths = named or cutsets.backing_files(given.source) or []
        self.origins = self._paths or manifests_under(given.source)  # never to be overwritten
        for path in self._paths:
            refuse_shar(Path(path))

    def open(self) -> None:
        self._files = [self._as_lines(path) for path in self._paths] or [
            self._copy("CutSet", _cut_lines(self._given.source))
        ]
        self._stamps = self._stamp()

    def map(self, title: str, task_for: Callable[[Block], Task], parallel: bool = True) -> Iterator[tuple[Block, Any]]:
        """Run a task for each block, on several cores, and yield the results in order."""
        tasks = (replace(task_for(block), tag=block) for block in self._blocks())
        total = sum([size for size, _ in self._stamps])
        results: Any = run_in_order(tasks, self._tokenizer, None, parallel and total > PARALLEL_BYTES)
        with closing(results), ProgressBar(title, total=total, unit="B", show=self._progress) as bar:
            for block, future in results:
                if isinstance(fault := future.exception(), BadLine):
                    raise fault.located(block.name, block.first_line) from None
                yield block, future.result()
                bar.update(block.stored_bytes)

    def _blocks(self) -> Iterator[Block]:
        row = 0
        for name, path in self._files:
            with LineFile(path) as file:
                position = line = 0
                try:
                    for data in file:
                        if self._stamp() != self._stamps:
                            raise InputError(f"{name}: it changed while being read. Run again once it is complete.")
                        yield (block := Block(name, data, line, row, file.position - position))
                        position, line, row = file.position, line + block.line_count, row + block.line_count
                except BadLine as fault:
                    raise fault.located(name, line) from None

    def _stamp(self) -> list[tuple[int, int]]:
        return [(status.st_size, status.st_mtime_ns) for status in (os.stat(path) for _, path in self._files)]

    def _as_lines(self, path: str) -> tuple[str, str]:
        """A name for messages, and a path."""
        with self._given.open() if path == self._given.path else LineFile(path) as file:
            try:
                if file.syntax != ".jsonl":
                    return self._copy(file.name, _item_lines(decoding.items(file)))
                is_file = path != STDIN and os.path.isfile(path)
                return (path, path) if is_file else self._copy(file.name, file)
            except BadLine as fault:
                raise fault.located(file.name) from None

    def _copy(self, name: str, lines: Iterable[bytes]) -> tuple[str, str]:
        path = os.path.join(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="preflight-")), "cuts.jsonl")
        try:
            with open(path, "wb") as file:
                file.writelines(lines)
        except OSError as error:
            raise InputError(f"{path}: cannot copy {name} here: {error.strerror}. Free space, or set TMPDIR.") from None
        return name, path


def split_lines(data: bytes | memoryview) -> list[bytes]:
    """Blank lines included, so that a place in the list is a line number. Joined files may hold several BOMs."""
    data = bytes(data)
    lines = data.splitlines() if b"\r" in data else data.split(b"\n")  # the same, and several times faster
    if data.endswith(b"\n") and b"\r" not in data:
        lines.pop()
    return [line.removeprefix(codecs.BOM_UTF8) for line in lines] if codecs.BOM_UTF8[:1] in data else lines


def _item_lines(items: Iterable[tuple[int, Item]]) -> Iterator[bytes]:
    """Blank lines keep each cut at the line number that it had, for messages."""
    written = 0
    for line, item in items:
        decoding.to_cut(item, line, set())
        padding = max(line - 1 - written, 0)
        written += padding + 1
        try:
            yield b"\n" * padding + to_line(item) + b"\n"
        except TypeError as error:
            raise BadLine(line, f"{error}. Quote the value.", str(item["id"])) from None


def _cut_lines(cuts: object) -> Iterator[bytes]:
    if not isinstance(cuts, Iterable):
        raise InputError(f"Cannot fix a {type(cuts).__name__}. Pass a manifest's path or a CutSet.")
    cutsets.require_finite(cuts)
    for cut in cuts:
        if not cutsets.is_cut(cut):
            raise InputError(f"Expected cuts, found a {type(cut).__name__}. Pass one manifest's path or a CutSet.")
        try:
            yield to_line(cut.to_dict()) + b"\n"
        except TypeError:
            raise InputError(
                f'CutSet (cut "{cut.id}"): it holds data in memory, as Shar cuts do, which a manifest cannot. '
                "Fix the manifest that it came from."
            ) from None
