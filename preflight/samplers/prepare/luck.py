"""Making random augmentation show its worst: the same seed gives every cut the same draw."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch

from preflight.probing.snapshot import Snapshot
from preflight.samplers.prepare.contents import size_of
from preflight.samplers.prepare.reach import Generator

TRIED_SEEDS = 48
MORE_SEEDS = 300  # where the size is drawn from a range, whose very top a few tries would miss
BLIND_DRAWS = 24  # where no seed decides the size, every load is the worst of this many
AS_GOOD = 0.01

Loaded = TypeVar("Loaded")


@dataclass(frozen=True)
class Luck:
    """The seeds under which a dataset or collator gives its largest and its smallest output."""

    generators: Sequence[Generator] = ()
    largest: tuple[int, ...] = (0,)
    smallest: tuple[int, ...] = (0,)

    @classmethod
    def of(cls, generators: Sequence[Generator], samples: Sequence[Callable[[], object]]) -> Luck:
        """``samples`` load different things, so that a seed which is the worst for only one of them shows."""
        plain = cls(generators)

        def sizes(seed: int) -> list[int]:
            return [size_of(plain._under(seed, sample)) for sample in samples]

        first, again = sizes(0), [sizes(0) for _ in range(7)]
        blind = tuple(range(BLIND_DRAWS))
        if any(other != first for other in again):
            return cls(generators, blind, blind)
        table = np.array([first, *map(sizes, range(1, TRIED_SEEDS))], float)
        if len(np.unique(table, axis=0)) > TRIED_SEEDS / 4:
            table = np.vstack([table, *map(sizes, range(TRIED_SEEDS, MORE_SEEDS))])
        shortfall = (1 - table / np.maximum(table.max(axis=0), 1)).max(axis=1)
        excess = (table / np.maximum(table.min(axis=0), 1) - 1).max(axis=1)

        def best(misses: np.ndarray) -> tuple[int, ...]:
            seed = int(misses.argmin())
            return (seed,) if misses[seed] <= AS_GOOD and sizes(seed) == table[seed].tolist() else blind

        return cls(generators, best(shortfall), best(excess))

    @property
    def matters(self) -> bool:
        return self.largest != self.smallest or len(self.largest) > 1

    def worst(self, load: Callable[[], Loaded], smallest: bool = False) -> Loaded:
        seeds = self.smallest if smallest else self.largest
        if len(seeds) == 1:
            return self._under(seeds[0], load)
        return (min if smallest else max)((self._under(seed, load) for seed in seeds), key=size_of)

    def _under(self, seed: int, load: Callable[[], Loaded]) -> Loaded:
        with randomness_restored(self.generators):  # or every step after a load would draw the same numbers
            for generator in (random, np.random, torch.default_generator, *self.generators):
                if isinstance(generator, torch.Generator):
                    generator.manual_seed(seed)
                elif isinstance(generator, np.random.Generator):
                    generator.bit_generator.state = type(generator.bit_generator)(seed).state
                else:
                    generator.seed(seed)
            return load()


@contextmanager
def randomness_restored(generators: Sequence[Generator]) -> Iterator[None]:
    """Python's, numpy's and torch's own generators, and these."""
    snapshot = Snapshot(torch.device("cpu"))
    for generator in generators:
        snapshot.add(generator)
    try:
        yield
    finally:
        snapshot.restore()
