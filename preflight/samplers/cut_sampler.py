"""A plan's buckets as a lhotse sampler."""

from __future__ import annotations

import copy
import hashlib
import logging
import random
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal

from lhotse import CutSet
from lhotse.cut import Cut
from lhotse.dataset.dataloading import resolve_seed
from lhotse.dataset.sampling import DynamicBucketingSampler

from preflight.corpus import lhotse_internals
from preflight.corpus.cutsets import transcript
from preflight.corpus.tokenizers import Tokenizer, TokenizerLike, tokenizer_for
from preflight.errors import InputError
from preflight.planning.placement import Placement
from preflight.planning.plan import Plan
from preflight.probing import ranks, small_tensors
from preflight.samplers import prefetch, reading
from preflight.samplers.batching import STARTS_OVER
from preflight.samplers.epoch import Epoch, Layout, Position, Seeds, duplicate
from preflight.samplers.matching import capacity_here

logger = logging.getLogger("preflight")

MIN_BUFFER_CUTS = 20_000
LOGGED_SKIPS = 20  # in an epoch; the rest are only counted

Seed = int | Literal["randomized", "trng"]


class PlanSampler(DynamicBucketingSampler):
    """Made by :meth:`preflight.Plan.sampler`. ``filter``, ``map``, ``set_epoch`` and the diagnostics are lhotse's.

    It fills the buckets itself, since lhotse's bucketer knows no tokens and its last step can merge buckets unchecked.

    :param tokens: counts a cut's tokens, in place of the tokenizer and the transcript.
    """

    seed: Seed

    def __init__(
        self,
        plan: Plan,
        cuts: Iterable[Cut],
        shuffle: bool = True,
        seed: Seed = 0,
        world_size: int | None = None,
        rank: int | None = None,
        tokenizer: TokenizerLike | None = None,
        max_batch_seconds: float | None = None,
        weights: Sequence[float] | None = None,
        num_samples: int | None = None,
        tokens: Callable[[Cut], int] | None = None,
    ) -> None:
        super().__init__(max_cuts=1, duration_bins=[], shuffle=shuffle, seed=seed, world_size=world_size, rank=rank)
        reading.require_one_cutset(cuts if isinstance(cuts, list | tuple) else ())
        if plan.profile.model.loaders.trims_batches and max_batch_seconds is None:
            raise InputError(
                "The script that this plan is for drops cuts from any batch above its max_duration, so fuller batches "
                "would lose them. Remove that from the script and plan again, or pass max_batch_seconds=max_duration."
            )
        if self.world_size > 1:
            self._agree_with_other_ranks(cuts)
        self.plan, self.cuts, self._max_batch_seconds = plan, (cuts,), max_batch_seconds
        self.weights, self.num_samples = weights, num_samples
        self._weights = None if weights is None and num_samples is None else reading.Weights(weights, num_samples)
        # A sampler inside a dataloader worker is told of one rank, though the process still holds DDP's buffers.
        ranks_sharing = max(self.world_size, ranks.world_size(), plan.budget.world_size)
        self.placement = Placement(plan, capacity_here(plan, ranks_sharing, max_batch_seconds, self.world_size))
        self._count = tokens
        self.tokenizer = Tokenizer() if tokens else tokenizer_for(plan.token_unit, tokenizer, "The plan")
        self.duration_bins = sorted({bucket.max_seconds for bucket in plan.buckets})[:-1]
        self.num_buckets, self.max_cuts = len(plan.buckets), max(self.placement.sizes)
        # With room for a batch of every bucket, a full buffer always holds a full batch.
        self.buffer_size = max(2 * sum(self.placement.sizes), MIN_BUFFER_CUTS)
        self.skipped_cuts, self.skipped_seconds = 0, 0.0  # in the current epoch
        self._running: Epoch | None = None
        self._loaded: Position | None = None  # where the next batch is to come from
        self._loaded_is_over = False  # then a new pass follows, unless set_epoch asks for the rest of that one
        self._later_epoch: int | None = None  # set before a state was loaded, and taken up after that state's
        self._trained = self._passes = 0
        self._step: list[list[Cut]] = []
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
        small_tensors.before_epoch(self.plan.budget.card_bytes)
        has_ended = self._loaded_is_over or (self._running is not None and self._running.is_over)
        if has_ended:
            self._loaded, self._loaded_is_over, self._passes = None, False, self._passes + 1
            if self._later_epoch is not None:
                self.set_epoch(self._later_epoch)
        if self._loaded is None:
            self.diagnostics.reset_current_epoch()
        self._running = None
        return self

    def __next__(self) -> CutSet:
        small_tensors.before_step(self.plan.budget.card_bytes, self)
        # Started here, not in __iter__, so that a sampler that has not started can be pickled for a worker.
        epoch = self._running = self._running or self._started()
        given, was_over = epoch.steps, epoch.is_over
        self._step = epoch.next_step()[::-1]
        self._trained = prefetch.steps_trained(given, bool(self._step))
        epoch.forget_before(self._trained)
        self.skipped_cuts, self.skipped_seconds = epoch.skipped_cuts, epoch.skipped_seconds
        self.diagnostics.current_epoch_stats.discarded_cuts = epoch.filtered_cuts + epoch.skipped_cuts
        if self._step:
            return super().__next__()
        if self.skipped_cuts and self.rank == 0 and not was_over:
            message = "Epoch %d: skipped %d cuts (%.1f s) that are outside the plan's limits."
            logger.warning(message, self.epoch, self.skipped_cuts, self.skipped_seconds)
        raise StopIteration

    def _next_batch(self) -> CutSet:
        cuts = self._step.pop()
        firsts = {cut.id: place for place, cut in reversed(list(enumerate(cuts)))}
        if len(firsts) < len(cuts):  # lhotse's datasets refuse a batch that has an id twice
            cuts = [cut if firsts[cut.id] == place else duplicate(cut, place) for place, cut in enumerate(cuts)]
        return CutSet.from_cuts(cuts)

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self._running = self._loaded = None
        elif self._running is not None and self._running.is_over:  # a pass that one rank made alone must not count
            self._running = None
        self._later_epoch, self._loaded_is_over, self._passes = None, False, 0
        super().set_epoch(epoch)

    def allow_iter_to_reset_state(self) -> None:
        self._loaded = None

    def __getstate__(self) -> object:
        running, self._running = self._running, None  # a generator cannot be pickled
        try:
            return copy.copy(super().__getstate__())
        finally:
            self._running = running

    def state_dict(self, steps: int | None = None) -> dict[str, Any]:
        """Holds a position and no limit, so that it can be saved on one rank and loaded on all.

        :param steps: of this epoch. Default: those that have reached training, without any that workers hold.
        """
        position, is_over = self._loaded, self._loaded_is_over
        if (epoch := self._running) is not None:
            if steps is None:
                steps = epoch.steps if prefetch.is_torchdata_calling() else self._trained
            position, is_over = epoch.position(steps), epoch.is_over and steps >= epoch.steps
        return {
            "preflight": self._order_fingerprint(),
            "epoch": self.epoch,
            "passes": self._passes,
            "position": position,
            "is_over": is_over,
            "diagnostics": self.diagnostics.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        later = max(self.epoch, self._later_epoch or 0)
        self.set_epoch(state.get("epoch", 0))
        self._running = self._loaded = None
        if state.get("preflight") != self._order_fingerprint():
            self._start_over("is from other settings" if "preflight" in state else "is from a stock lhotse sampler")
            return
        self._loaded, self._passes = state["position"], state["passes"]
        self.diagnostics.load_state_dict(copy.deepcopy(state["diagnostics"]))
        self._loaded_is_over = state["is_over"]
        if later > self.epoch and prefetch.is_torchdata_calling():  # it loads after the loop has set its epoch
            self._later_epoch = later

    def _agree_with_other_ranks(self, cuts: Iterable[Cut]) -> None:
        """Each rank makes all batches and keeps its own, which loses cuts unless all make the same."""
        if lhotse_internals.splits_shards(cuts):
            raise InputError(
                "With split_for_dataloading=True each rank reads its own shards, and splitting those again between "
                f"{self.world_size} ranks would lose cuts. Give the sampler world_size=1 and rank=0."
            )
        if not isinstance(self.seed, int):
            logger.warning('The ranks must share a seed, or cuts are lost: using 0 in place of "%s".', self.seed)
            self.seed = 0

    def _started(self) -> Epoch:
        layout = Layout(
            cuts=self.cuts[0],
            weights=self._weights,
            keep=lhotse_internals.parts_of(self).keep,
            place=self._place,
            on_skip=self._log_skip,
            sizes=self.placement.sizes,
            buffer_size=self.buffer_size,
            shuffle=self.shuffle,
            world_size=self.world_size,
        )
        position, self._loaded, self._loaded_is_over = self._loaded, None, False
        if position is not None:
            if (epoch := Epoch.at(layout, position)) is not None:
                return epoch
            self._start_over("is of other cuts, or of cuts in another order")
        return Epoch(layout, self._new_seeds())

    def _new_seeds(self) -> Seeds:
        seed = resolve_seed(self.seed)
        return {
            "shuffle": random.Random(f"{seed} {self.epoch}").getrandbits(62),
            "source": [seed] if self.world_size > 1 else reading.own_seeds(self.cuts[0]),
            "turn": self.epoch + self._passes,
        }

    def _start_over(self, cause: str) -> None:
        logger.warning(STARTS_OVER, cause, self.epoch)
        self.diagnostics.reset_current_epoch()

    def _order_fingerprint(self) -> str:
        order = (self.placement.identity, self.buffer_size, self.shuffle, self.seed, self.world_size, self.num_samples)
        return hashlib.sha256(repr(order).encode()).hexdigest()[:16]

    def _tokens(self, cut: Cut) -> Sequence[Hashable]:
        return range(self._count(cut)) if self._count else self.tokenizer.encode(transcript(cut))

    def _place(self, cut: Cut) -> int | None:
        return self.placement.place_cut(cut, self._tokens(cut))

    def _log_skip(self, cut: Cut, number: int) -> None:
        if number <= LOGGED_SKIPS and self.rank == 0:
            message = "Skipping cut %r (%s s, %d tokens): outside the plan's limits."
            logger.warning(message, cut.id, cut.duration, len(self._tokens(cut)))
