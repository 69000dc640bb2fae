"""A plan's buckets as a plain PyTorch batch sampler, for map-style datasets."""

from __future__ import annotations

import hashlib
import logging
import math
import random
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch.distributed as dist
from msgspec import structs

from preflight.corpus.corpus import Corpus
from preflight.errors import InputError, NothingFits
from preflight.planning.placement import Placement
from preflight.planning.plan import Plan
from preflight.probing import ranks, small_tensors
from preflight.samplers import prefetch
from preflight.samplers.batching import STARTS_OVER, Buckets, same_for_all_ranks
from preflight.samplers.matching import capacity_here

logger = logging.getLogger("preflight")


@dataclass
class _Position:
    epoch: int
    given: int = 0  # steps
    trained: int = 0  # of those, the ones that no loader still holds
    is_over: bool = False


class PlanBatchSampler:
    """Made by :meth:`preflight.Plan.batch_sampler`. Yields lists of row numbers.

    Every rank gets the same number of batches, and together they get every row that the plan can train on. Unless
    ``set_epoch`` is called, each pass is a new epoch.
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
        self._card_bytes = plan.budget.card_bytes
        capacity = capacity_here(plan, sharing, None, self.world_size)
        budget = structs.replace(capacity.budget, usable_bytes=capacity.budget.usable_bytes - reserved_bytes)
        placement = Placement(plan, replace(capacity, budget=budget))
        self.sizes = placement.sizes
        self._buckets = placement.place_all(corpus)
        self._rows_checksum = zlib.crc32(corpus.seconds.tobytes(), zlib.crc32(self._buckets.tobytes()))
        self._at = _Position(0)
        self._loaded: _Position | None = None
        self._asked_epoch: int | None = None
        self.skipped_rows = np.flatnonzero(self._buckets < 0)
        if len(self.skipped_rows) == len(corpus):
            raise NothingFits("No row of the dataset is within the plan's limits. Plan again with this dataset.")
        if len(self.skipped_rows) and self.rank == 0:
            named = ", ".join(map(repr, corpus.ids.take(self.skipped_rows[:5])))
            logger.warning("Skipping %d rows that are outside the plan's limits: %s", len(self.skipped_rows), named)

    @property
    def sampler(self) -> PlanBatchSampler:
        """Where Lightning and Accelerate look for ``set_epoch``."""
        return self

    def rows_of_epoch(self) -> np.ndarray:
        """The rows to serve in ``self.epoch``; a subclass may leave some out or repeat some."""
        return np.arange(len(self._buckets))

    def __len__(self) -> int:
        buckets = self._buckets[self.rows_of_epoch()]
        counts = np.bincount(buckets[buckets >= 0], minlength=len(self.sizes))
        return math.ceil(np.ceil(counts / self.sizes).sum() / self.world_size)

    def __iter__(self) -> Iterator[list[int]]:
        small_tensors.before_epoch(self._card_bytes)
        return _Pass(self)

    def set_epoch(self, epoch: int) -> None:
        if self._loaded is not None:
            self._loaded = replace(self._loaded, is_over=False) if epoch == self._loaded.epoch else None
        self.epoch = self._asked_epoch = epoch

    def state_dict(self, steps: int | None = None) -> dict[str, Any]:
        """As :meth:`PlanSampler.state_dict`."""
        at = self._loaded or self._at
        if self._loaded is None and self._asked_epoch not in (None, at.epoch):
            at = _Position(self.epoch)
        elif steps is None:
            steps = at.given if prefetch.is_torchdata_calling() else at.trained
        steps = min(steps or 0, at.given)
        is_over = at.is_over and steps == at.given
        return {"preflight": self._order_fingerprint(), "epoch": at.epoch, "steps": steps, "is_over": is_over}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.epoch, steps, is_over = state.get("epoch", 0), state.get("steps", 0), state.get("is_over", False)
        if state.get("preflight") != self._order_fingerprint() and not is_over:
            logger.warning(STARTS_OVER, "is from other settings", self.epoch)
            steps = 0
        self._loaded = _Position(self.epoch, steps, steps, is_over)

    def _begin(self) -> tuple[_Position, int, Iterator[list[int]]]:
        """The position of a new pass, its steps, and this rank's batches from there on."""
        loaded, self._loaded = self._loaded, None
        if loaded is not None and loaded.is_over:
            self.epoch, loaded = max(loaded.epoch + 1, self._asked_epoch or 0), None
        elif loaded is None and self._asked_epoch is not None:
            self.epoch = self._asked_epoch
        elif loaded is None and self._at.trained > 1:  # broken off, but more than a look at one batch
            self._leave(self._at)
        start = loaded.trained if loaded else 0
        self._at = _Position(self.epoch, start, start)
        rows = self.rows_of_epoch()
        rows = rows[self._buckets[rows] >= 0]
        generator, world = random.Random(f"{self.seed} {self.epoch}"), self.world_size
        buckets = Buckets[int](self.sizes, len(rows) + sum(self.sizes), generator, self.shuffle, world)
        batches = buckets.batches(zip(self._buckets[rows].tolist(), rows.tolist()))
        shared = same_for_all_ranks(batches, world, lambda row, _: row)
        return self._at, len(self), islice(shared, start * world + self.rank, None, world)

    def _leave(self, at: _Position) -> None:
        if self._asked_epoch is None:
            self.epoch = at.epoch + 1

    def _order_fingerprint(self) -> str:
        order = (self._rows_checksum, self.sizes, self.shuffle, self.seed, self.world_size)
        return hashlib.sha256(repr(order).encode()).hexdigest()[:16]


class _Pass(Iterator[list[int]]):
    """No generator: a DataLoader asks again after the end each time that it hands on a batch, and that is counted."""

    def __init__(self, sampler: PlanBatchSampler) -> None:
        self._sampler = sampler
        self._begun: tuple[_Position, int, Iterator[list[int]]] | None = None

    def __next__(self) -> list[int]:
        small_tensors.before_step(self._sampler._card_bytes, self._sampler)
        at, steps, batches = self._begun = self._begun or self._sampler._begin()
        batch = next(batches, None)
        at.trained = prefetch.steps_trained(at.given, batch is not None)
        at.given, at.is_over = at.given + (batch is not None), batch is None
        if at.given >= steps:  # a loop that counts its steps asks for no more
            self._sampler._leave(at)
        if batch is None:
            raise StopIteration
        return batch
