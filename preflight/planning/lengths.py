"""The kept cuts, reduced in one pass to what planning needs: sorted durations and token counts by cell."""

from __future__ import annotations

import copy
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from preflight.corpus.columns import slices
from preflight.corpus.corpus import Corpus

GRID_SECONDS, GRID_TOKENS = 128, 48


@dataclass(frozen=True)
class Spans:
    """Runs ``first:stop`` of the sorted durations, none empty."""

    first: np.ndarray
    stop: np.ndarray
    seconds: np.ndarray  # of the longest cut
    tokens: np.ndarray  # of the longest transcript
    cuts: np.ndarray  # served in an epoch; not stop - first in a weighted mix
    audio: np.ndarray


class Lengths:
    """Exact for buckets whose edges are among ``edges``, and on a coarser grid of seconds and tokens."""

    def __init__(
        self,
        corpus: Corpus,
        kept: np.ndarray,
        edges: Iterable[float] = (),
        grid_seconds: Iterable[float] = (),
        grid_tokens: Iterable[int] = (),
    ) -> None:
        self.ordered = corpus.seconds[kept]
        self.ordered.sort()
        self.may_repeat = corpus.is_mix or corpus.is_sample  # so a batch can hold many copies of the shortest cut
        self.grid_seconds = self._snap([*_spread(self.ordered, GRID_SECONDS), *grid_seconds])
        self.edges = self._snap([*edges, *self.grid_seconds])
        self.stops = np.searchsorted(self.ordered, self.edges, "right")
        step = max(len(corpus) // 200_000, 1)
        most = corpus.tokens.max(where=kept, initial=0)
        sample = np.sort(np.append(corpus.tokens[::step][kept[::step]], most))
        self.grid_tokens = np.unique(np.ceil([*_spread(sample, GRID_TOKENS), *grid_tokens]).astype(np.int64))

        # By cell and token class.
        size = len(self.edges) * len(self.grid_tokens)
        cuts, audio, tokens = np.zeros(size), np.zeros(size), np.zeros(size, corpus.tokens.dtype)
        token_class = np.searchsorted(self.grid_tokens, np.arange(most + 1))
        cell_of = _quick_search(self.edges)
        for rows, weight in _weighted_slices(corpus):
            seconds, counts = corpus.seconds[rows][kept[rows]], corpus.tokens[rows][kept[rows]]
            cell = cell_of(seconds) * len(self.grid_tokens) + token_class[counts]
            cuts += weight * np.bincount(cell, minlength=size)
            audio += weight * np.bincount(cell, seconds, minlength=size)
            np.maximum.at(tokens, cell, counts)
        self.cuts, self.audio, self.tokens = (table.reshape(len(self.edges), -1) for table in (cuts, audio, tokens))
        self._totals = self.tokens.max(axis=1), self.cuts.sum(axis=1), self.audio.sum(axis=1)

    def _snap(self, edges: Iterable[float]) -> np.ndarray:
        """Move each edge down to the longest cut at or below it, so that no cell is empty."""
        stops = np.searchsorted(self.ordered, [*edges, np.inf], "right")
        return np.unique(self.ordered[stops[stops > 0] - 1])

    def within(self, min_cut_seconds: float, max_cut_seconds: float) -> Lengths:
        """Without the other cuts. The maximum, and the number just below the minimum, must be among the edges."""
        cells = slice(
            np.searchsorted(self.edges, min_cut_seconds), np.searchsorted(self.edges, max_cut_seconds, "right")
        )
        skipped = self.stops[cells.start - 1] if cells.start else 0
        part = copy.copy(self)
        part.ordered, part.stops = self.ordered[skipped : self.stops[cells.stop - 1]], self.stops[cells] - skipped
        for name in ("edges", "cuts", "audio", "tokens"):
            setattr(part, name, getattr(self, name)[cells])
        part._totals = self._totals[0][cells], self._totals[1][cells], self._totals[2][cells]
        return part

    def first_cells(self, edges: Iterable[float]) -> np.ndarray:
        """The first cell of each bucket (lo, hi] that holds a cut."""
        starts = np.unique(np.searchsorted(self.edges, [0.0, *edges], "right"))
        return starts[starts < len(self.edges)]

    def spans(self, edges: Iterable[float]) -> Spans:
        starts = self.first_cells(edges)
        stop = self.stops[np.append(starts[1:], len(self.edges)) - 1]
        tokens, cuts, audio = self._totals
        return Spans(
            np.append(0, stop[:-1]),
            stop,
            self.ordered[stop - 1],
            np.maximum.reduceat(tokens, starts),
            np.add.reduceat(cuts, starts),
            np.add.reduceat(audio, starts),
        )

    def expected_longest(self, first: np.ndarray, stop: np.ndarray, cuts: np.ndarray) -> np.ndarray:
        """The mean padded length of batches of ``cuts`` drawn at random from each run."""
        levels = ((np.arange(32) + 0.5) / 32) ** (1 / np.maximum(cuts, 1)[:, None])
        places = np.minimum(first[:, None] + levels * (stop - first)[:, None], stop[:, None] - 1)
        return self.ordered[places.astype(np.int64)].mean(axis=1)


def _quick_search(edges: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """``edges.searchsorted`` for values above 0 and up to the last edge, several times as fast on unsorted ones.

    A float's leading bits rise with it, so a table by those gives the answer, unless an edge has the same bits.
    """

    def leading_bits(values: np.ndarray) -> np.ndarray:
        return values.view(np.int64) >> 40

    lowest, highest = leading_bits(edges[[0, -1]])
    table = leading_bits(edges).searchsorted(np.arange(lowest, highest + 1))

    def search(values: np.ndarray) -> np.ndarray:
        cells = table.take(leading_bits(values) - lowest, mode="clip")
        later = np.flatnonzero(values > edges[cells])
        cells[later] = edges.searchsorted(values[later])
        return cells

    return search


def _spread(ordered: np.ndarray, count: int) -> list[float]:
    """Half the points at equal ratios, for the tails; half at equal shares of the total, for the bulk."""
    sample = ordered[:: max(len(ordered) // 100_000, 1)]
    mass = np.cumsum(sample, dtype=np.float64)
    bulk = sample[np.searchsorted(mass, np.linspace(0, mass[-1], count // 2, endpoint=False))]
    if not ordered[-1]:
        return [0.0]
    tails = np.geomspace(max(ordered[0], ordered[-1] / 1000), ordered[-1], count // 2)
    return [*bulk.tolist(), *tails[:-1].tolist(), float(ordered[-1])]


def _weighted_slices(corpus: Corpus) -> Iterator[tuple[slice, float]]:
    """Each cut's share of an epoch that is as long as the corpus."""
    if not corpus.is_mix:
        yield from ((rows, 1.0) for rows in slices(len(corpus)))
        return
    total, start = sum(source.weight or 0 for source in corpus.sources), 0
    for source in corpus.sources:
        weight = (source.weight or 0) / total * len(corpus) / source.cuts
        yield from ((slice(start + rows.start, start + rows.stop), weight) for rows in slices(source.cuts))
        start += source.cuts


def first_seconds(corpus: Corpus, kept: np.ndarray, count: int, low: float = 0, high: float = np.inf) -> np.ndarray:
    """The durations of the first kept cuts, from which lhotse estimates its bins."""
    if corpus.is_mix:
        rows = (row for row in _mixed_rows(corpus) if kept[row] and low <= corpus.seconds[row] <= high)
        return corpus.seconds[list(islice(rows, count))]
    found = np.empty(0)
    for part in slices(len(corpus), 1 << 15):
        seconds = corpus.seconds[part]
        found = np.append(found, seconds[kept[part] & (seconds >= low) & (seconds <= high)])
        if len(found) >= count:
            break
    return found[:count]


def _mixed_rows(corpus: Corpus) -> Iterator[int]:
    """The order of ``CutSet.mux(*(cuts.repeat() for ...), weights=...)`` with its default seed."""
    sizes = [source.cuts for source in corpus.sources]
    starts, drawn = np.cumsum([0, *sizes]).tolist(), [0] * len(sizes)
    weights = [source.weight or 0 for source in corpus.sources]
    generator = random.Random(0)
    for _ in range(1_000_000):  # ends even if the filter keeps next to nothing
        source = generator.choices(range(len(sizes)), weights)[0]
        yield starts[source] + drawn[source] % sizes[source]
        drawn[source] += 1


def estimate_bins(first: np.ndarray, num_buckets: int) -> tuple[float, ...]:
    """lhotse's ``estimate_duration_buckets``, to the last bit."""
    ordered = np.sort(first)
    share = ordered.sum() / num_buckets
    bins: list[float] = []
    start = 0
    while True:
        reach = start + int(share / max(ordered[start], share / len(ordered))) + 2  # no later cut is shorter
        start += int(ordered[start:reach].cumsum().searchsorted(share, "right")) + 1
        if start >= len(ordered):
            return tuple(bins)
        bins.append(float(ordered[start]))
