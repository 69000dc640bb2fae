"""Scanning a lazy CutSet through its own filters and maps, a block of its files at a time, on several cores."""

from __future__ import annotations

import logging
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain, count, takewhile
from typing import TYPE_CHECKING, TypeVar

import msgspec
import numpy as np

from preflight.corpus import cutsets, lhotse_internals
from preflight.corpus.columns import Chunk, to_chunk
from preflight.corpus.decoding import parse_line
from preflight.corpus.lhotse_internals import Branch, Stage
from preflight.corpus.lines import BadLine, Block, LineFile
from preflight.corpus.manifests import Place, manifest_tasks, record_tasks
from preflight.corpus.tokenizers import Tokenizer
from preflight.corpus.workers import PARALLEL_BYTES, Task, run_in_order

if TYPE_CHECKING:
    from lhotse.cut import Cut

SIGNED_FILES, SIGNED_CUTS = 4, 200

Value = TypeVar("Value")

# Filters are closures, which cannot be pickled; forked workers inherit them here.
_stages: dict[int, tuple[Stage, ...]] = {}
_keys = count()


@dataclass(frozen=True)
class AnyOrder:
    """A CutSet whose order does not matter, so that shuffles, muxes and repeats can be looked through."""

    cuts: Iterable[Cut]
    keep: Callable[[Cut], bool] | None = None


class LazyCuts:
    """Make this before the scan's workers start."""

    def __init__(self, source: Iterable[Cut] | AnyOrder) -> None:
        self._branches: dict[int, Branch] = {}
        cuts, keep = (source.cuts, source.keep) if isinstance(source, AnyOrder) else (source, None)
        last = Branch("", () if keep is None else (partial(filter, keep),))
        for branch in lhotse_internals.branches(cuts, isinstance(source, AnyOrder), last):
            lhotse_internals.require_finite(branch.origin)
            _stages[key := next(_keys)] = branch.stages
            self._branches[key] = branch
        self.repeats = any(branch.repeats for branch in self._branches.values())
        self.paths = [branch.origin for branch in self._branches.values() if isinstance(branch.origin, str)]

    def __del__(self) -> None:
        for key in self._branches:
            del _stages[key]

    @property
    def stored_bytes(self) -> int | None:
        return sum(map(os.path.getsize, self.paths)) if len(self.paths) == len(self._branches) else None

    @property
    def only_filters_files(self) -> bool:
        return self.stored_bytes is not None and not any(b.maps or b.repeats for b in self._branches.values())

    def asker(self, rows: np.ndarray, cuts_per_file: list[int]) -> Callable[[np.ndarray], list[bool]]:
        """A function that says whether the filters keep any of these lines, of the files laid end to end.

        The files are read once, here; a line becomes a cut only when it is asked about.
        """
        lines: dict[int, tuple[int, bytes, int]] = {}
        for path, key, start, cuts in zip(self.paths, self._branches, accumulate([0, *cuts_per_file]), cuts_per_file):
            for row, line in _lines_at(path, rows[(rows >= start) & (rows < start + cuts)] - start):
                lines[start + row] = key, line, row + 1

        def passes(asked: np.ndarray) -> list[bool]:
            with _quietly():
                found = map(lines.__getitem__, asked.tolist())
                return [bool(list(_through(key, iter([_deserialize(line, number)])))) for key, line, number in found]

        return passes

    def tasks(self) -> Iterator[Task]:
        for key, branch in self._branches.items():
            if not isinstance(branch.origin, str):
                yield from record_tasks("CutSet", cutsets.records(_through(key, iter(branch.origin))))
            elif not branch.stages:
                yield from manifest_tasks(branch.origin)
            else:
                yield from _block_tasks(branch.origin, partial(_filter_block, key))


def map_blocks(branches: list[Branch], function: Callable[[list[Cut]], Value]) -> Iterator[Value]:
    """``function`` of the cuts that come of each block of the branches' files, in order. It may run in forks."""
    keys, paths = [next(_keys) for _ in branches], [str(branch.origin) for branch in branches]
    for key, branch in zip(keys, branches):
        _stages[key] = (*branch.stages, lambda cuts: iter([function(list(cuts))]))
    tasks = chain.from_iterable(_block_tasks(path, partial(_map_block, key)) for key, path in zip(keys, paths))
    results, lines = run_in_order(tasks, Tokenizer(), None, sum(map(os.path.getsize, paths)) > PARALLEL_BYTES), 0
    try:
        for place, future in results:
            lines = 0 if place.starts_file else lines
            try:
                value, added = future.result()
            except BadLine as fault:
                raise fault.located(place.name, lines) from None
            lines += added
            yield value
    finally:
        results.close()
        for key in keys:
            del _stages[key]


def signature_of(source: object) -> object:
    """Equal in two processes that were given the same data, and far quicker than a scan; None where it cannot tell.

    It holds the names and sizes of the files, and the first cuts that each one's filters and maps let through.
    """
    if isinstance(source, str | os.PathLike):
        path = os.path.abspath(source)
        return (path, os.path.getsize(path)) if os.path.isfile(path) or os.path.isdir(path) else None
    if isinstance(source, list | tuple) and source and not cutsets.is_cut(source[0]):
        parts = [signature_of(part) for part in takewhile(lambda part: not isinstance(part, dict), source)]
        return parts if parts and None not in parts else None
    cuts, keep = (source.cuts, source.keep) if isinstance(source, AnyOrder) else (source, None)
    if not lhotse_internals.is_cutset(cuts):
        return None
    found = list(lhotse_internals.branches(cuts, True, Branch("", () if keep is None else (partial(filter, keep),))))
    if not all(isinstance(branch.origin, str | list) for branch in found):
        return None
    signature: list[object] = []
    for number, branch in enumerate(found):
        origin = branch.origin
        signature.append(signature_of(origin) if isinstance(origin, str) else _checksum(origin))
        if branch.stages and number < SIGNED_FILES:
            with _quietly():
                signature.append(_checksum(branch.cuts(first=SIGNED_CUTS)))
    return signature


def _lines_at(path: str, rows: np.ndarray) -> Iterator[tuple[int, bytes]]:
    """``rows`` must rise."""
    first = 0
    with LineFile(path) as file:
        for block in file:
            if not len(rows) or first > rows[-1]:
                return
            if b"\r" in block or not block.endswith(b"\n"):
                block = b"\n".join([*block.splitlines(), b""])
            starts = np.append(0, np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")) + 1)
            for row in rows[slice(*np.searchsorted(rows, [first, first + len(starts) - 1]))].tolist():
                yield row, block[starts[row - first] : starts[row - first + 1]]
            first += len(starts) - 1


def _checksum(cuts: Iterable[Cut]) -> int:
    return sum(zlib.crc32(ascii(cut.id).encode()) for cut in cuts)


def _through(key: int, items: Iterator[Cut]) -> Iterator[Cut]:
    for stage in _stages[key]:
        items = stage(items)
    return items


def _block_tasks(path: str, read: Callable[[Block, Tokenizer], object]) -> Iterator[Task]:
    with LineFile(path) as file:
        position = 0
        try:
            for number, block in enumerate(file):
                place = Place(path, number == 0, file.position - position)
                yield Task(read, block, place, needs_fork=True)
                position = file.position
        except BadLine as fault:
            raise fault.located(path) from None


def _filter_block(key: int, block: Block, tokenizer: Tokenizer) -> list[Chunk]:
    lines = bytes(block).splitlines()
    with _quietly():
        chunk = to_chunk(list(cutsets.records(_through(key, map(_deserialize, lines, count(1))))), tokenizer)
    chunk.lines = len(lines)
    return [chunk]


def _map_block(key: int, block: Block, tokenizer: Tokenizer) -> tuple[object, int]:
    lines = bytes(block).splitlines()
    with _quietly():
        return next(_through(key, map(_deserialize, lines, count(1)))), len(lines)


def _deserialize(line: bytes, number: int) -> Cut:
    try:
        return lhotse_internals.parse_cut(msgspec.json.decode(line))
    except (msgspec.DecodeError, UnicodeDecodeError):  # NaN, or an error to explain
        return lhotse_internals.parse_cut(parse_line(line, number))


@contextmanager
def _quietly() -> Iterator[None]:
    """Recipes log each cut that they filter out, and will again in training."""
    logged = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logged)
