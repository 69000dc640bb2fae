"""Buckets of duration and tokens, each with its own batch size, chosen to minimise steps."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from msgspec import Struct, structs

from preflight.memory.shape import Count, PositiveAmount, PositiveCount, Shape
from preflight.planning.capacity import Capacity
from preflight.planning.forecast import Forecast, forecast
from preflight.planning.lengths import Lengths
from preflight.planning.trials import passed_cuts, runs_allowed

# A bucket must save this share of the steps: each one adds to the sampler's buffer and makes batches less random.
BUCKET_COST = 0.0002
RANGES_AT_ONCE = 1024  # so that the tables stay in the processor's cache
PROHIBITIVE_COST = 1e9  # yet less than that of a bucket in which nothing fits


class Bucket(Struct, frozen=True):
    """A cut goes to the first bucket whose two limits it is within."""

    max_seconds: PositiveAmount
    max_tokens: Count
    batch_size: PositiveCount

    @property
    def shape(self) -> Shape:
        return Shape(self.batch_size, self.max_seconds, self.max_tokens)


class BucketSearch:
    """Dynamic programming over duration edges and, inside each range of durations, over token edges.

    A bucket costs its batches, the part-filled last one included, so a small corpus gets few buckets. It also costs
    a run to confirm, unless it keeps within a batch that has passed; that price rises until the runs are few enough.
    """

    def __init__(self, lengths: Lengths, capacity: Capacity, is_dev: bool = False) -> None:
        self._lengths, self._capacity = lengths, capacity
        self._cells = np.append(lengths.first_cells(lengths.grid_seconds), len(lengths.edges))
        counts = np.add.reduceat(lengths.cuts, self._cells[:-1])
        self._below = np.pad(counts.cumsum(axis=0).cumsum(axis=1), ((1, 0), (1, 0)))
        self._sizes = capacity(lengths.grid_seconds[:, None], lengths.grid_tokens)
        self._bucket_cost = BUCKET_COST * (counts / np.maximum(self._sizes, 1)).sum() + 1e-3
        # A run had a bucket's real tokens, which are often fewer than the grid's next edge.
        tokens = np.maximum.accumulate(np.maximum.accumulate(lengths.tokens), axis=1)[self._cells[1:] - 1]
        self._passed = np.minimum(passed_cuts(capacity, lengths.grid_seconds[:, None], tokens), self._sizes)

        allowed = runs_allowed(capacity, is_dev)[0]
        self._run_cost = 0.0 if allowed else PROHIBITIVE_COST
        while True:
            self._search()
            sizes, seconds, tokens = np.array([structs.astuple(bucket.shape) for bucket in self.best()[0]]).T
            runs = np.count_nonzero(sizes > passed_cuts(capacity, seconds, tokens))
            if runs <= allowed or self._run_cost >= PROHIBITIVE_COST:
                break
            # What one more bucket saves falls with the square of their number.
            self._run_cost = (self._run_cost + self._bucket_cost) * max(
                runs / allowed, 1.1
            ) ** 2 * 1.1 - self._bucket_cost

    def _search(self) -> None:
        rows = len(self._sizes)
        starts, stops = np.triu_indices(rows + 1, 1)
        cost = np.full((rows + 1, rows + 1), np.inf)
        for first in range(0, len(starts), RANGES_AT_ONCE):
            ranges = starts[first : first + RANGES_AT_ONCE], stops[first : first + RANGES_AT_ONCE]
            cost[ranges] = self._split_tokens(*ranges)[-1]
        total, self._previous = np.zeros(rows + 1), np.zeros(rows + 1, int)
        for stop in range(1, rows + 1):
            options = total[:stop] + cost[:stop, stop]
            self._previous[stop], total[stop] = options.argmin(), options.min()

    def _split_tokens(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """For each range of durations, the least cost of its first token classes: none, one, two, ..."""
        below = (self._below[stops] - self._below[starts]).T.copy()
        sizes, passed = self._sizes[stops - 1].T.copy(), self._passed[stops - 1].T.copy()
        best = np.zeros_like(below)
        for top in range(1, len(below)):
            best[top] = (best[:top] + self._cost(below[top] - below[:top], sizes[top - 1], passed[top - 1])).min(axis=0)
        return best

    def _cost(self, cuts: np.ndarray, size: np.ndarray, passed: np.ndarray) -> np.ndarray:
        cost = _batches(cuts, size)
        cost += self._bucket_cost + self._run_cost
        if self._capacity.profile.train.passed:
            np.minimum(cost, _batches(cuts, passed) + self._bucket_cost, out=cost)
        cost *= cuts > 1e-6
        return cost

    def best(self, max_cut_seconds: float = np.inf) -> tuple[tuple[Bucket, ...], Forecast]:
        lengths = self._lengths
        edges = [int(np.searchsorted(lengths.grid_seconds, max_cut_seconds, "right"))]
        while edges[0]:
            edges.insert(0, self._previous[edges[0]])
        most = np.inf if lengths.may_repeat else len(lengths.ordered)
        totals = []
        for (start, stop), token_edges in zip(pairwise(edges), self._token_edges(edges)):
            cells = slice(self._cells[start], self._cells[stop])
            run = lengths.stops[cells.start - 1] if start else 0, lengths.stops[cells.stop - 1]
            for low, high in pairwise(token_edges):
                if count := lengths.cuts[cells, low:high].sum():
                    limits = lengths.grid_seconds[stop - 1], lengths.tokens[cells, low:high].max()
                    totals.append((*run, count, lengths.audio[cells, low:high].sum(), *limits))
        first, last, cuts, audio, seconds, tokens_of = np.array(totals).T
        sizes = np.minimum(self._capacity(seconds, tokens_of), most)
        passed = np.minimum(passed_cuts(self._capacity, seconds, tokens_of), sizes)
        sizes = np.where(
            (passed > 0) & (_batches(cuts, passed) <= _batches(cuts, sizes) + self._run_cost), passed, sizes
        )
        buckets = list(map(Bucket, seconds.tolist(), tokens_of.astype(int).tolist(), sizes.astype(int).tolist()))
        batches = np.maximum(np.ceil(cuts / [bucket.batch_size for bucket in buckets] - 1e-9), 1)
        padded = lengths.expected_longest(first, last, cuts / batches)
        shapes = [bucket.shape for bucket in buckets]
        return tuple(buckets), forecast(self._capacity, shapes, batches, cuts, audio, padded, tokens_of)

    def _token_edges(self, edges: list[int]) -> Iterator[list[int]]:
        """For each range between these duration edges."""
        starts, stops = np.array(edges[:-1]), np.array(edges[1:])
        for start, stop, best in zip(starts, stops, self._split_tokens(starts, stops).T):
            below, sizes, passed = self._below[stop] - self._below[start], self._sizes[stop - 1], self._passed[stop - 1]
            found = [len(best) - 1]
            while top := found[0]:
                cost = self._cost(below[top] - below[:top], sizes[top - 1], passed[top - 1])
                found.insert(0, int((best[:top] + cost).argmin()))
            yield found


def _batches(cuts: np.ndarray, size: np.ndarray) -> np.ndarray:
    """A size of 0 makes any cut cost more than all other choices together."""
    batches = cuts * (1 / np.maximum(size, 1e-18))
    batches -= 1e-6
    return np.ceil(batches, out=batches)
