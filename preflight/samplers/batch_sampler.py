"""A plan's buckets as a plain PyTorch batch sampler, for map-style datasets."""

from __future__ import annotations

import logging
import math
import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
import torch.distributed as dist
from msgspec import structs

from preflight.corpus.corpus import Corpus
from preflight.errors import InputError, NothingFits
from preflight.planning.faults import Traits
from preflight.planning.placement import Placement
from preflight.planning.plan import Plan
from preflight.probing import ranks
from preflight.samplers.batching import draw_batches, same_for_all_ranks
from preflight.samplers.matching import capacity_here

logger = logging.getLogger("preflight")


class PlanBatchSampler:
    """Made by :meth:`preflight.Plan.batch_sampler`. Yields lists of row numbers; call ``set_epoch`` for each epoch.

    Every rank gets the same number of batches, and together they get every row that the plan can train on.
    """

    def __init__(
        self,
        plan: Plan,
        corpus: Corpus,
        shuffle: bool = True,
        seed: int = 0,
        world_size: int | None = None,
        rank: int | None = None,
        reserved_bytes: int = 0,
    ) -> None:
        plan.token_unit.require(corpus.token_unit, "The plan", "the dataset's scan")
        if corpus.is_sample or corpus.is_mix:
            raise InputError("A batch sampler needs every row, in order. Scan a map-style dataset, without weights.")
        self.shuffle, self.seed, self.epoch = shuffle, seed, 0
        self.world_size = ranks.world_size() if world_size is None else world_size
        self.rank = rank if rank is not None else dist.get_rank() if min(self.world_size, ranks.world_size()) > 1 else 0
        if not 0 <= self.rank < self.world_size:
            raise InputError(f"rank is {self.rank} and world_size {self.world_size}, expected 0 <= rank < world_size.")
        sharing = max(self.world_size, ranks.world_size(), plan.budget.world_size)
        capacity = capacity_here(plan, sharing, None)
        budget = structs.replace(capacity.budget, usable_bytes=capacity.budget.usable_bytes - reserved_bytes)
        placement = Placement(plan, replace(capacity, budget=budget))
        self.sizes = placement.sizes
        self._buckets = _bucket_of_each(corpus, placement)
        self.skipped_rows = np.flatnonzero(self._buckets < 0)
        if len(self.skipped_rows) == len(corpus):
            raise NothingFits("No row of the dataset is within the plan's limits. Plan again with this dataset.")
        if len(self.skipped_rows) and self.rank == 0:
            named = ", ".join(map(repr, corpus.ids.take(self.skipped_rows[:5])))
            logger.warning("Skipping %d rows that are outside the plan's limits: %s", len(self.skipped_rows), named)

    def __len__(self) -> int:
        counts = np.bincount(self._buckets[self._buckets >= 0], minlength=len(self.sizes))
        return math.ceil(np.ceil(counts / self.sizes).sum() / self.world_size)

    def __iter__(self) -> Iterator[list[int]]:
        rows = np.flatnonzero(self._buckets >= 0)
        placed = zip(self._buckets[rows].tolist(), rows.tolist())
        generator, world = random.Random(f"{self.seed} {self.epoch}"), self.world_size
        batches = draw_batches(placed, self.sizes, len(rows) + sum(self.sizes), generator, self.shuffle, world)
        return islice(same_for_all_ranks(batches, world, lambda row, _: row), self.rank, None, world)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch


def _bucket_of_each(corpus: Corpus, placement: Placement) -> np.ndarray:
    """-1 for a row that cannot be trained on."""
    cuts = map(Traits, *(column.tolist() for column in np.broadcast_arrays(*Traits.of(corpus))))
    return np.array([-1 if number is None else number for number in map(placement.place, cuts)], np.int32)
