"""Reading a sampler's cuts in an order that every rank, and every resume, gets again."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter

import numpy as np
import torch
from lhotse import CutSet
from lhotse.cut import Cut

from preflight.corpus import lhotse_internals
from preflight.errors import InputError


class Weights:
    """Each epoch, ``num_samples`` different cuts, drawn as lhotse's ``WeightedSimpleCutSampler`` draws them."""

    def __init__(self, weights: Sequence[float] | None, num_samples: int | None) -> None:
        if weights is None or num_samples is None:
            raise InputError("weights and num_samples go together: a weight for each cut, and the cuts in an epoch.")
        self.values, self.num_samples = np.asarray(weights, np.float64), num_samples
        if self.values.ndim != 1 or not (np.isfinite(self.values) & (self.values >= 0)).all():
            raise InputError("weights must be a list with a number from 0 up for each cut.")
        if not 0 < num_samples <= (drawable := np.count_nonzero(self.values)):
            raise InputError(f"num_samples is {num_samples}, expected 1 to the {drawable} cuts with a weight above 0.")

    def drawn(self, cuts: Iterable[Cut], seed: int) -> Iterator[Cut]:
        with np.errstate(divide="ignore"):  # the first to arrive, each at the rate of its weight
            arrivals = np.random.default_rng(seed).exponential(size=len(self.values)) / self.values
        rows = np.argsort(arrivals)[: self.num_samples]
        if isinstance(cuts, list):
            self._require_one_each(len(cuts))
            yield from map(cuts.__getitem__, rows.tolist())
            return
        chosen, row = set(rows.tolist()), -1
        for row, cut in enumerate(cuts):
            if row in chosen:
                yield cut
            elif row == len(self.values):
                break
        self._require_one_each(row + 1)

    def _require_one_each(self, cuts: int) -> None:
        if cuts != len(self.values):
            found = "more" if cuts > len(self.values) else cuts
            raise InputError(f"There are {len(self.values)} weights and {found} cuts. Give one weight for each cut.")


def own_seeds(cuts: Iterable[Cut]) -> list[int]:
    """What makes this process's order differ from another's. Workers that each read everything rely on that."""
    return [*lhotse_internals.own_seeds(cuts), hash(random.getstate()[1]) % 2**31]


def in_order(cuts: Iterable[Cut], source_seeds: Sequence[int], turn: int, shuffle_seed: int | None) -> Iterable[Cut]:
    """With ``shuffle_seed``, cuts in memory get an order that does not depend on the one that they came in."""
    eager = None if shuffle_seed is None else partial(_reshuffled, shuffle_seed)
    return lhotse_internals.in_fixed_order(cuts, source_seeds, turn, eager)


def _reshuffled(seed: int, cuts: list[Cut]) -> list[Cut]:
    cuts = sorted(cuts, key=attrgetter("id"))
    random.Random(seed).shuffle(cuts)
    return cuts


@contextmanager
def global_generators_from(seed: int) -> Iterator[None]:
    """For the user's own filters, maps and iterators. Training's generators are left as they were."""
    python, numpy, tensors = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(tensors)


def require_one_cutset(sides: Sequence[object]) -> None:
    if len(sides) > 1 and isinstance(sides[1], CutSet):
        raise InputError(
            f"These are {len(sides)} CutSets, and a plan covers the lengths of only one. If they are paired, keep the "
            "second cut in a field of the first and use preflight.prepare; if not, join them with + or CutSet.mux."
        )
