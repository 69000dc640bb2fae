"""What a map-style loader's sampler does, so that planned batches can do the same."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.utils import data

from preflight.corpus.corpus import Corpus
from preflight.corpus.formats.datasets import is_dataset
from preflight.errors import InputError
from preflight.planning.plan import Plan
from preflight.probing import ranks
from preflight.samplers.batch_sampler import PlanBatchSampler
from preflight.samplers.prepare.luck import randomness_restored
from preflight.samplers.prepare.reach import generators_in, reachable

NEARLY_ALL = 0.9  # what drop_last leaves of the rows


@dataclass(frozen=True)
class RowOrder:
    rows: np.ndarray  # those that can be drawn
    shuffle: bool
    seed: int
    world_size: int = 1
    rank: int = 0
    draws: int | None = None  # in an epoch, over all ranks, if not each row once
    weights: np.ndarray | None = None
    replacement: bool = False

    @classmethod
    def of(cls, loader: data.DataLoader, splits: bool) -> RowOrder:
        """With ``splits``, the ranks share the rows even if the sampler does not. Call it on every rank."""
        batcher: Any = loader.batch_sampler
        sampler: Any = batcher.sampler if type(batcher) is data.BatchSampler else batcher
        every_row, kind = np.arange(len(loader.dataset)), type(sampler)  # type: ignore[arg-type]
        if kind is data.DistributedSampler:
            return cls(every_row, sampler.shuffle, sampler.seed, sampler.num_replicas, sampler.rank)
        found: dict[str, Any] = {"rows": every_row, "shuffle": kind is not data.SequentialSampler}
        if kind is data.WeightedRandomSampler or (kind is data.RandomSampler and _draws_some(sampler)):
            weights = sampler.weights.numpy() if kind is data.WeightedRandomSampler else np.ones(len(every_row))
            rows = np.flatnonzero(weights)
            # Ranks that drew apart would get different numbers of batches, and the first to finish would hang.
            draws = sampler.num_samples * (ranks.world_size() if sampler.replacement and not splits else 1)
            found |= {"rows": rows, "weights": weights[rows], "draws": draws, "replacement": sampler.replacement}
            splits = True
        elif kind not in (data.SequentialSampler, data.RandomSampler):
            found["rows"], found["shuffle"], is_split = _observed(sampler, sampler is batcher, len(every_row))
            splits |= is_split
        generator = getattr(sampler, "generator", None) or loader.generator
        seed = (generator if isinstance(generator, torch.Generator) else torch).initial_seed()
        if splits:
            return cls(**found, seed=ranks.gather(seed)[0], world_size=ranks.world_size(), rank=ranks.rank())
        return cls(**found, seed=seed)


def _draws_some(sampler: data.RandomSampler) -> bool:
    return sampler.replacement or sampler.num_samples != len(sampler.data_source)


def _observed(sampler: Any, is_batched: bool, length: int) -> tuple[np.ndarray, bool, bool]:
    """Run an unknown sampler for two epochs: its rows, whether it shuffles, and whether the ranks share them."""
    refusal = (
        f"preflight cannot tell how a {type(sampler).__name__} chooses rows, since it repeats some or leaves others "
        "out at random. Pass a loader with shuffle=True, a DistributedSampler or a WeightedRandomSampler."
    )
    epochs = []
    with ranks.together(), randomness_restored(generators_in(sampler)):
        twin = copy.deepcopy(sampler, {id(part): part for part in _datasets_in(sampler)})
        for epoch in range(2):
            for part in (twin, getattr(twin, "sampler", None)):
                getattr(part, "set_epoch", int)(epoch)
            drawn = chain.from_iterable(twin) if is_batched else iter(twin)
            epochs.append(np.array([int(row) for _, row in zip(range(2 * length + 1), drawn)], np.int64))
            if len(np.unique(epochs[-1])) < NEARLY_ALL * len(epochs[-1]) or not len(epochs[-1]):
                raise InputError(refusal)
    of_ranks = ranks.gather(epochs)
    first, second = (np.unique(np.concatenate([own[epoch] for own in of_ranks])) for epoch in range(2))
    if not np.array_equal(first, second):
        if len(first) < NEARLY_ALL * length:
            raise InputError(refusal)
        first = np.arange(length)
    is_split = len(of_ranks) > 1 and max(len(own[0]) for own in of_ranks) < 0.75 * len(second)
    if max(getattr(sampler, name, None) or 1 for name in ("num_replicas", "world_size")) > ranks.world_size():
        raise InputError("The sampler is for several ranks. Call prepare after init_process_group, on every rank.")
    return first, any(not np.array_equal(own[0], own[1]) for own in of_ranks), is_split


def _datasets_in(sampler: Any) -> list[Any]:
    return [part for part in reachable([sampler], 2) if isinstance(part, data.Dataset) or is_dataset(part)]


class OrderedBatches(PlanBatchSampler):
    """A plan's batches of the rows that the loader's own sampler would have drawn."""

    def __init__(self, plan: Plan, corpus: Corpus, order: RowOrder) -> None:
        self._order = order
        super().__init__(plan, corpus, order.shuffle, order.seed, order.world_size, order.rank)

    def state_dict(self, steps: int | None = None) -> dict[str, Any]:
        return super().state_dict(steps) | {"seed": self.seed}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.world_size == ranks.world_size():  # an unseeded script has another seed on each run
            self.seed = state.get("seed", self.seed)
        super().load_state_dict(state)

    def rows_of_epoch(self) -> np.ndarray:
        order = self._order
        if order.weights is None:
            return order.rows
        generator = np.random.default_rng([self.seed, self.epoch])
        draws = order.draws or 0 if order.replacement else min(order.draws or 0, len(order.rows))
        return generator.choice(order.rows, draws, order.replacement, order.weights / order.weights.sum())


class Rows:
    """Stands in ``loader.sampler``, where loops and Lightning call ``set_epoch``."""

    def __init__(self, batches: OrderedBatches) -> None:
        self._batches = batches

    def set_epoch(self, epoch: int) -> None:
        self._batches.set_epoch(epoch)

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(copy.copy(self._batches))

    def __len__(self) -> int:
        return math.ceil(len(self._batches.rows_of_epoch()) / self._batches.world_size)
