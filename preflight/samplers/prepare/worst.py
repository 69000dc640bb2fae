"""The worst batches that real cuts or rows can make within a shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import filterfalse
from typing import Any, Protocol

import numpy as np

from preflight.corpus.corpus import Corpus
from preflight.memory.shape import Shape
from preflight.samplers.prepare.contents import size_of

NEARLY = 0.98
RUNNERS_UP = 12  # wordy rows in each batch, in case the model's tokens rank them otherwise than the scan's


class Maker(Protocol):
    """Makes what the loader would yield for these rows of the corpus."""

    def batch(self, rows: Sequence[int], shortened: bool) -> Any: ...

    def is_skipped(self, row: int) -> bool:
        """Whether the dataset silently leaves this row out of a batch."""


class SizeIndex:
    """The kept rows in order of tokens, then seconds."""

    def __init__(self, corpus: Corpus, kept: np.ndarray) -> None:
        self.corpus = corpus
        rows = np.flatnonzero(kept)
        self._span = 2 * float(corpus.seconds[rows].max())
        keys = corpus.tokens[rows] + corpus.seconds[rows] / self._span
        order = np.argsort(keys)
        self.rows, self._keys = rows[order], keys[order]
        self._counts = np.flatnonzero(np.bincount(corpus.tokens[rows]))

    def longest_of_each_count(self, seconds: float, tokens: float) -> np.ndarray:
        """For each token count up to ``tokens``, falling, its longest row up to ``seconds``."""
        counts = self._counts[self._counts <= tokens][::-1]
        places = np.searchsorted(self._keys, counts + min(seconds / self._span, 0.75), "right") - 1
        return self.rows[places[(places >= 0) & (self._keys[places] >= counts)]]

    def remove(self, row: int) -> None:
        others = self.rows != row
        self.rows, self._keys = self.rows[others], self._keys[others]


class WorstBatches:
    """The ``batches`` of a :class:`preflight.Workload` that runs on real data.

    A batch holds every row that no other row within the shape beats in both seconds and tokens. So it is the worst
    whether audio and text are padded apart or joined into one sequence. Copies of the longest fill it up.
    Unless padding is known to cost as much as real rows, each of the largest rows also gets a batch of its copies.

    :param other_texts: the length of each further text of each row; the longest of each joins the batch too.
    """

    def __init__(self, index: SizeIndex, maker: Maker, other_texts: Sequence[np.ndarray] = ()) -> None:
        self._index, self._maker, self._other_texts = index, maker, other_texts
        self._seconds, self._tokens = index.corpus.seconds, index.corpus.tokens
        self.last_ids: list[str] = []
        self.padding_is_free: bool | None = None

    def nearest(self, shape: Shape) -> Shape:
        front = self._front(shape)
        return Shape(shape.cuts, float(self._seconds[front[-1]]), int(self._tokens[front[0]]))

    def load(self, shape: Shape, shortened: bool = False) -> list[Any]:
        """Usually one batch; more if the rows that matter do not fit in one."""
        groups = self._groups(shape)
        self.last_ids = self._index.corpus.ids.take(list(dict.fromkeys(groups[0]))[:3])
        return [self._maker.batch(rows, shortened) for rows in groups]

    def mostly_padding(self, shape: Shape) -> Callable[[], list[Any]] | None:
        front, short = self._front(shape), self._front(Shape(2, shape.seconds / 2, shape.tokens // 2))[-1]
        padding = [*front, *self._longest_other_texts(shape)]
        is_short = self._seconds[short] <= 0.6 * self._seconds[front[-1]]
        if shape.cuts < 2 * len(padding) or not is_short or self._tokens[short] > 0.6 * self._tokens[front[0]]:
            return None
        return lambda: [self._maker.batch(padding + [short] * (shape.cuts - len(padding)), False)]

    def _front(self, shape: Shape) -> list[int]:
        """Tokens fall and seconds rise along it."""
        while True:
            rows = self._candidates(shape)
            seconds = self._seconds[rows]
            front = rows[seconds > np.append(0, np.maximum.accumulate(seconds)[:-1])].tolist()
            skipped = [row for row in front if self._maker.is_skipped(row)]
            if not skipped or len(self._index.rows) <= len(skipped):
                return front
            for row in skipped:
                self._index.remove(row)

    def _candidates(self, shape: Shape) -> np.ndarray:
        asks_length_alone = shape.cuts == 1 and shape.tokens <= 1  # as the search for the shortest input does
        rows = self._index.longest_of_each_count(shape.seconds, shape.tokens)
        if len(rows) and not asks_length_alone:
            return rows
        rows = self._index.longest_of_each_count(shape.seconds, np.inf)[::-1]
        if not len(rows):
            return self._index.rows[[self._seconds[self._index.rows].argmin()]]
        return rows[[self._seconds[rows].argmax() if asks_length_alone else 0]]

    def _groups(self, shape: Shape) -> list[list[int]]:
        front, size = self._front(shape), shape.cuts
        longest, wordiest = front[-1], front[0]
        filler = next(row for row in front if self._seconds[row] >= NEARLY * self._seconds[longest])
        padding = list(dict.fromkeys([longest, wordiest, *self._longest_other_texts(shape)]))
        members = list(dict.fromkeys([*padding, *front]))
        if len(members) > size:
            members = list(dict.fromkeys([*padding, *self._hull(front)]))
        if len(members) > 1 and self._crops_to_shortest:
            return [[row] * size for row in dict.fromkeys(padding)]
        if len(members) <= size:
            wordy = self._candidates(shape)[: min(RUNNERS_UP, size // 4)].tolist() * (not self._crops_to_shortest)
            members = list(dict.fromkeys([*members, *filterfalse(self._maker.is_skipped, wordy)]))[:size]
        groups = [members[start : start + size] for start in range(0, len(members), size)]
        groups = [group + [filler] * (size - len(group)) for group in groups]
        if self.padding_is_free is not False:
            for row in reversed(self._hull(front)):
                if not any(self._holds_as_much(group, row) for group in groups):
                    groups.append([row] * size)
        return groups

    def _holds_as_much(self, group: list[int], row: int) -> bool:
        """As a batch of copies of the row, without counting padding."""
        return all(sizes[group].mean() >= NEARLY * sizes[row] for sizes in (self._seconds, self._tokens))

    def _longest_other_texts(self, shape: Shape) -> list[int]:
        if not self._other_texts:
            return []
        rows = self._index.rows
        rows = rows[(self._seconds[rows] <= shape.seconds) & (self._tokens[rows] <= shape.tokens)]
        return [int(rows[lengths[rows].argmax()]) for lengths in self._other_texts if len(rows)]

    def _hull(self, front: list[int]) -> list[int]:
        """Those that are the largest in some weighted sum of seconds and tokens."""
        hull: list[int] = []
        for row in front:
            while len(hull) > 1:
                three = [hull[-2], hull[-1], row]
                (t0, t1, t2), (u0, u1, u2) = self._seconds[three].tolist(), self._tokens[three].tolist()
                if (u1 - u0) * (t2 - t0) > (u2 - u0) * (t1 - t0):
                    break
                hull.pop()
            hull.append(row)
        return hull

    @cached_property
    def _crops_to_shortest(self) -> bool:
        """Self-supervised collators cut a batch down to its shortest row, which a wordy short one would then set."""
        short, long = (self._front(Shape(1, seconds, 0))[0] for seconds in typical_seconds(self._index))
        if self._seconds[long] < 1.1 * self._seconds[short]:
            return False
        sizes = [size_of(self._maker.batch(rows, False)) for rows in ([short] * 2, [long, short], [long] * 2)]
        return sizes[2] > 1.05 * sizes[0] and sizes[1] < 0.75 * sizes[0] + 0.25 * sizes[2]


def typical_seconds(index: SizeIndex) -> list[float]:
    """A short and a long length, neither of them extreme."""
    sample = index.rows[:: max(len(index.rows) // 10_000, 1)]
    return np.quantile(index.corpus.seconds[sample], [0.3, 0.9], method="lower").tolist()


def typical_rows(index: SizeIndex, maker: Maker) -> list[int]:
    """Rows of those lengths that the dataset can load."""
    sample = index.rows[:: max(len(index.rows) // 10_000, 1)]
    chosen = []
    for seconds in typical_seconds(index):
        near = sample[np.argsort(np.abs(index.corpus.seconds[sample] - seconds), kind="stable")].tolist()
        chosen.append(next((row for row in near if not maker.is_skipped(row)), near[0]))
    return chosen
