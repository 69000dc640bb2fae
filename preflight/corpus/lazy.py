"""Scanning a lazy CutSet through its own filters and maps, a block of its files at a time, on several cores."""

from __future__ import annotations

import copy
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import msgspec
import numpy as np

from preflight.corpus import cutsets
from preflight.corpus.columns import Chunk, to_chunk
from preflight.corpus.decoding import parse_line
from preflight.corpus.lines import BadLine, LineFile
from preflight.corpus.manifests import Place, manifest_tasks, record_tasks
from preflight.corpus.tokenizers import Tokenizer
from preflight.corpus.workers import Task

Stage = Callable[[Iterator[Any]], Iterator[Any]]

# Filters are closures, which cannot be pickled; forked workers inherit them here.
_stages: dict[int, tuple[Stage, ...]] = {}
_keys = count()


@dataclass(frozen=True)
class AnyOrder:
    """A CutSet whose order does not matter, so that shuffles, muxes and repeats can be looked through."""

    cuts: Any
    keep: Callable[[Any], bool] | None = None


class LazyCuts:
    """Make this before the scan's workers start."""

    def __init__(self, source: Any) -> None:
        self._any_order = isinstance(source, AnyOrder)
        self.repeats = self._maps = False
        self._branches: list[tuple[Any, int]] = []
        if not self._any_order:
            self._follow(source, ())
        else:
            self._follow(source.cuts, () if source.keep is None else (partial(filter, source.keep),))

    def __del__(self) -> None:
        for _, key in self._branches:
            del _stages[key]

    @property
    def paths(self) -> list[str]:
        return [origin for origin, _ in self._branches if isinstance(origin, str)]

    @property
    def stored_bytes(self) -> int | None:
        return sum(map(os.path.getsize, self.paths)) if len(self.paths) == len(self._branches) else None

    @property
    def only_filters_files(self) -> bool:
        return self.stored_bytes is not None and not self._maps and not self.repeats

    def passes(self, rows: np.ndarray, cuts_per_file: list[int]) -> list[bool]:
        """Whether the filters keep these lines, in rising order, of the files laid end to end."""
        found, start = [], 0
        for (path, key), cuts in zip(self._branches, cuts_per_file):
            own = rows[(rows >= start) & (rows < start + cuts)] - start
            start, first = start + cuts, 0
            with LineFile(path) as file, _quietly():
                for block in file if len(own) else ():
                    lines = block.splitlines()
                    for row in own[slice(*np.searchsorted(own, [first, first + len(lines)]))].tolist():
                        found.append(bool(list(_through(key, iter([_deserialize(lines[row - first], row + 1)])))))
                    first += len(lines)
        return found

    def _follow(self, cuts: Any, stages: tuple[Stage, ...]) -> None:
        kind, loose = type(cuts).__name__, self._any_order
        if kind == "CutSet":
            self._follow(cuts.data, stages)
        elif kind == "LazyFilter":
            self._follow(cuts.iterator, (partial(filter, cuts.predicate), *stages))
        elif kind == "LazyMapper":
            self._maps = True
            self._follow(cuts.iterator, (partial(map, partial(_mapped, cuts.fn, cuts.apply_fn)), *stages))
        elif loose and kind in ("LazyShuffler", "LazyRepeater"):
            self.repeats |= kind == "LazyRepeater"
            self._follow(cuts.iterator, stages)
        elif (kind == "LazyIteratorChain" and (loose or not cuts.shuffle_iters)) or (loose and "Multiplexer" in kind):
            self.repeats |= "Infinite" in kind
            for part in cuts.iterators:
                self._follow(part, stages)
        else:
            cutsets.require_finite(cuts)
            paths = cutsets.backing_files(cuts)
            # Iterating can advance a lazy set's own generator, which would change the user's first epoch.
            origin = paths[0] if paths else copy.deepcopy(cuts) if kind.startswith("Lazy") else cuts
            _stages[key := next(_keys)] = stages
            self._branches.append((origin, key))

    def tasks(self) -> Iterator[Task]:
        for origin, key in self._branches:
            if not isinstance(origin, str):
                items = iter(origin.values() if isinstance(origin, dict) else origin)
                yield from record_tasks("CutSet", cutsets.records(_through(key, items)))
            elif not _stages[key]:
                yield from manifest_tasks(origin)
            else:
                yield from _block_tasks(origin, key)


def _mapped(function: Callable[[Any], Any], applies: Callable[[Any], bool] | None, item: Any) -> Any:
    return function(item) if applies is None or applies(item) else item


def _through(key: int, items: Iterator[Any]) -> Iterator[Any]:
    for stage in _stages[key]:
        items = stage(items)
    return items


def _block_tasks(path: str, key: int) -> Iterator[Task]:
    with LineFile(path) as file:
        position = 0
        try:
            for number, block in enumerate(file):
                place = Place(path, number == 0, file.position - position)
                yield Task(partial(_filter_block, key), block, place, needs_fork=True)
                position = file.position
        except BadLine as fault:
            raise fault.located(path) from None


def _filter_block(key: int, block: bytes | memoryview, tokenizer: Tokenizer) -> list[Chunk]:
    lines = bytes(block).splitlines()
    with _quietly():
        items = (_deserialize(line, number) for number, line in enumerate(lines, 1))
        chunk = to_chunk(list(cutsets.records(_through(key, items))), tokenizer)
    chunk.lines = len(lines)
    return [chunk]


def _deserialize(line: bytes, number: int) -> Any:
    from lhotse.serialization import deserialize_item  # loaded already: the caller gave a CutSet

    try:
        return deserialize_item(msgspec.json.decode(line))
    except (msgspec.DecodeError, UnicodeDecodeError):  # NaN, or an error to explain
        return deserialize_item(parse_line(line, number))


@contextmanager
def _quietly() -> Iterator[None]:
    """Recipes log each cut that they filter out, and will again in training."""
    logged = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logged)
