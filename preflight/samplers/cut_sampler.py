"""A plan's buckets as a lhotse sampler."""

from __future__ import annotations

import copy
import hashlib
import logging
import math
import random
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from lhotse import CutSet
from lhotse.dataset.dataloading import resolve_seed
from lhotse.dataset.sampling import DynamicBucketingSampler

from preflight.corpus.cutsets import transcript
from preflight.corpus.tokenizers import tokenizer_for
from preflight.errors import InputError
from preflight.planning.placement import Placement
from preflight.planning.plan import Plan
from preflight.probing import ranks
from preflight.samplers.batching import draw_batches, same_for_all_ranks
from preflight.samplers.matching import capacity_here

logger = logging.getLogger("preflight")

MIN_BUFFER_CUTS = 20_000
LOGGED_SKIPS = 20  # in an epoch; the rest are only counted


class PlanSampler(DynamicBucketingSampler):
    """Made by :meth:`preflight.Plan.sampler`. ``filter``, ``map``, ``set_epoch`` and the diagnostics are lhotse's.

    It fills the buckets itself, since lhotse's bucketer knows no tokens and its last step can merge buckets unchecked.
    """

    def __init__(
        self,
        plan: Plan,
        cuts: Iterable[Any],
        shuffle: bool,
        seed: Any,
        world_size: int | None,
        rank: int | None,
        tokenizer: Any,
        max_batch_seconds: float | None,
    ) -> None:
        super().__init__(max_cuts=1, duration_bins=[], shuffle=shuffle, seed=seed, world_size=world_size, rank=rank)
        if self.world_size > 1 and seed == "trng":
            raise InputError('seed="trng" would give each rank other batches to choose from. Use a number.')
        self.plan, self.cuts, self._max_batch_seconds = plan, (cuts,), max_batch_seconds
        # A sampler inside a dataloader worker is told of one rank, though the process still holds DDP's buffers.
        ranks_sharing = max(self.world_size, ranks.world_size(), plan.budget.world_size)
        self.placement = Placement(plan, capacity_here(plan, ranks_sharing, max_batch_seconds))
        self.tokenizer = tokenizer_for(plan.token_unit, tokenizer, "The plan")
        self.duration_bins = sorted({bucket.max_seconds for bucket in plan.buckets})[:-1]
        self.num_buckets, self.max_cuts = len(plan.buckets), max(self.placement.sizes)
        # With room for a batch of every bucket, a full buffer always holds a full batch.
        self.buffer_size = max(2 * sum(self.placement.sizes), MIN_BUFFER_CUTS)
        self.skipped_cuts, self.skipped_seconds = 0, 0.0  # in the current epoch
        self._steps = 0
        self._next_steps: Iterator[list[Any]] | None = None
        if plan.profile.model.is_stand_in:
            logger.warning(
                "This plan is for %s, a stand-in. It says nothing of another model.", plan.profile.model.name
            )

    @property
    def equivalent_max_duration(self) -> int:
        """The mean padded seconds of a batch: the value for schedules that count ``max_duration`` a step."""
        outlook = self.plan.forecast
        planned = outlook.audio_per_step_seconds / (1 - outlook.padding_share)
        return max(round(min(planned, self._max_batch_seconds or planned)), 1)

    def __iter__(self) -> PlanSampler:
        done = self._steps if self._just_restored_state else 0
        if not done:
            self.diagnostics.reset_current_epoch()
        self._steps, self._next_steps = done, None
        return self

    def __next__(self) -> CutSet:
        if self._next_steps is None:
            # Built here, not in __iter__, so that a sampler that has not started can be pickled for a worker.
            self._next_steps = self._resumed(self._steps)
        batch = super().__next__()
        self._steps += 1
        return batch

    def _next_batch(self) -> Any:
        assert self._next_steps is not None
        return CutSet.from_cuts(next(self._next_steps))

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self._steps, self._next_steps = 0, None
        super().set_epoch(epoch)

    def __getstate__(self) -> Any:
        running, self._next_steps = self._next_steps, None  # a generator cannot be pickled
        try:
            return copy.copy(super().__getstate__())
        finally:
            self._next_steps = running

    def state_dict(self) -> dict[str, Any]:
        """Holds a position and no limit, so that it can be saved on one rank and loaded on all."""
        return {
            "preflight": self._order_fingerprint(),
            "epoch": self.epoch,
            "steps": self._steps,
            "diagnostics": self.diagnostics.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.set_epoch(state.get("epoch", 0))
        self._next_steps = None
        if state.get("preflight") == self._order_fingerprint():
            self._steps = state["steps"]
            self.diagnostics.load_state_dict(copy.deepcopy(state["diagnostics"]))
        else:
            self._steps = 0
            origin = "other settings" if "preflight" in state else "a stock lhotse sampler"
            logger.warning(
                "The sampler state is from %s. The plan's limits stay; epoch %d starts over.", origin, self.epoch
            )
        self._just_restored_state = True

    def _order_fingerprint(self) -> str:
        order = (self.placement.identity, self.buffer_size, self.shuffle, self.seed, self.world_size)
        return hashlib.sha256(repr(order).encode()).hexdigest()[:16]

    def _resumed(self, steps: int) -> Iterator[list[Any]]:
        self.diagnostics.current_epoch_stats.discarded_cuts = 0  # counted again on the way back to the saved position
        generator = random.Random(f"{resolve_seed(self.seed)} {self.epoch}")
        sizes, world = self.placement.sizes, self.world_size
        batches = draw_batches(self._placed(), sizes, self.buffer_size, generator, self.shuffle, world)
        return islice(same_for_all_ranks(batches, world, _duplicate), steps * world, None)

    def _placed(self) -> Iterator[tuple[int, Any]]:
        self.skipped_cuts, self.skipped_seconds = 0, 0.0
        encode, place, wanted = self.tokenizer.encode, self.placement.place_cut, self._filter_fn
        for cut in self.cuts[0]:
            if not wanted(cut):
                self.diagnostics.discard_single(cut)
            elif (number := place(cut, encode(transcript(cut)))) is not None:
                yield number, cut
            else:
                self._skip(cut)
        if self.skipped_cuts and self.rank == 0:
            message = "Epoch %d: skipped %d cuts (%.1f s) that are outside the plan's limits."
            logger.warning(message, self.epoch, self.skipped_cuts, self.skipped_seconds)

    def _skip(self, cut: Any) -> None:
        self.diagnostics.discard_single(cut)
        self.skipped_cuts += 1
        self.skipped_seconds += cut.duration if 0 < cut.duration < math.inf else 0.0
        if self.skipped_cuts <= LOGGED_SKIPS and self.rank == 0:
            tokens = len(self.tokenizer.encode(transcript(cut)))
            logger.warning(
                "Skipping cut %r (%s s, %d tokens): outside the plan's limits.", cut.id, cut.duration, tokens
            )


def _duplicate(cut: Any, number: int) -> Any:
    return cut.with_id(f"{cut.id}_dup{number}")  # as lhotse names them
