"""How large the clips are that one batch size must hold for, and the filter that goes with it.

Of a scanned dataset, these are its largest clips. Of a stream or a dev set that was not given, any clip can come:
the batch size then holds for the model's own limits or, where it has none, the filter ends where the GPU does.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from msgspec import structs

from preflight.corpus.columns import MAX_VALID_SECONDS
from preflight.integrations.hf.setup import TrainerSetup, setup_of
from preflight.memory.limits import Limits
from preflight.memory.shape import Shape
from preflight.planning.capacity import Capacity
from preflight.planning.faults import Refusals
from preflight.planning.keep import Ceiling, KeepRule
from preflight.planning.plan import Plan

STREAM_ROOM = 2  # a stream's batch size holds for clips this many times the longest of its sample
LONGEST_TRIED_SECONDS = 300.0  # far past any utterance
ANY_SECONDS, ANY_TOKENS = float(MAX_VALID_SECONDS), 2**31 - 1  # in a filter's ceiling, no limit
OVER_BUDGET = ("cannot_fit", "past_length_limit")


@dataclass(frozen=True)
class Growth:
    """Clips from the largest seen, at a growth of 1, up to the limits."""

    seen: Shape
    limits: Limits  # with the longest clip that the user asked for

    def clip(self, growth: float) -> Shape:
        if growth <= 1:
            return self.seen
        limits = self.limits
        seconds = limits.pads_to_seconds or math.floor(self.seen.seconds * growth * 100 + 1e-6) / 100
        seconds = max(min(seconds, self._longest), self.seen.seconds)
        # Twice as fast as the audio, since speaking rates differ more than the sample shows.
        tokens = min(math.ceil(self.seen.tokens * (2 * growth - 1)), limits.max_tokens or ANY_TOKENS)
        frames = int(limits.frames.frames(seconds)) if limits.frames else ANY_TOKENS
        return Shape(1, seconds, max(min(tokens, frames), self.seen.tokens))

    @property
    def most(self) -> float:
        by_tokens = ((self.limits.max_tokens or 0) / max(self.seen.tokens, 1) + 1) / 2
        return max(self._longest / self.seen.seconds, by_tokens, 1.001)

    @property
    def for_stream(self) -> float:
        return self.most if self.limits.max_cut_seconds else min(STREAM_ROOM, self.most)

    @property
    def _longest(self) -> float:
        return self.limits.max_cut_seconds or max(LONGEST_TRIED_SECONDS, self.seen.seconds)


@dataclass(frozen=True)
class Reach:
    """Of the training set, or of the dev set."""

    keep: KeepRule
    growth: Growth
    is_open: bool = False  # rows can come that were not scanned
    wanted: float = 1.0  # the growth that the batch size is chosen for
    most: float = 1.0  # and how far the filter may then go
    alone: float | None = None  # the growth that a batch of one takes, where a scanned clip is past it

    @staticmethod
    def of_training(plan: Plan) -> Reach:
        limits = asked_limits(plan.profile.limits, plan.request.min_cut_seconds, plan.request.max_cut_seconds)
        reach = _scanned(plan, limits)
        return reach.opened(reach.growth.for_stream) if setup_of(plan.profile).streams else reach

    @staticmethod
    def of_evaluation(plan: Plan) -> Reach:
        limits, keep = plan.profile.for_validation().limits.for_manifest(), plan.keep
        if plan.validation is None:
            crashing = Refusals(flags=keep.refusals.flags, vocabulary=keep.refusals.vocabulary)
            rule = KeepRule(min_cut_seconds=0.0, ceilings=keep.ceilings, refusals=crashing)
            reach = Reach(rule, Growth(_largest(keep), limits))
        else:
            reach = _scanned(plan.validation, limits)
        is_open = dev_is_open(setup_of(plan.profile), limits, plan.validation is not None)
        return reach.opened(reach.growth.most) if is_open else reach

    def opened(self, wanted: float) -> Reach:
        most = min(self.growth.most, self.alone or math.inf)
        return Reach(self.keep, self.growth, True, min(wanted, most), most, self.alone)

    def batch(self, cuts: int, growth: float) -> Shape:
        return structs.replace(self.growth.clip(growth), cuts=cuts)

    def shapes(self, batch: Shape) -> tuple[Shape, ...]:
        """What has to fit for this batch to."""
        return self.keep.bound([batch]) if self._is_seen(batch) else (batch,)

    def rule(self, batch: Shape) -> KeepRule:
        """Keeps the scanned clips that the plan keeps. No limit in it is merely the largest size seen."""
        limits = self.growth.limits
        if self.is_open:
            clip = batch
        elif self.alone is not None:
            clip = self.growth.clip(self.alone)
        else:
            clip = Shape(1, limits.max_cut_seconds or ANY_SECONDS, limits.max_tokens or ANY_TOKENS)
        ceilings = self.keep.ceilings if self._is_seen(clip) else (Ceiling(clip.seconds, clip.tokens),)
        return structs.replace(self.keep, min_cut_seconds=limits.min_cut_seconds, ceilings=ceilings)

    def _is_seen(self, batch: Shape) -> bool:
        return structs.replace(batch, cuts=1) == self.growth.seen


def asked_limits(limits: Limits, min_cut_seconds: float | None, max_cut_seconds: float | None) -> Limits:
    limits = limits.for_manifest()
    longest = min(filter(None, (limits.max_cut_seconds, max_cut_seconds)), default=None)
    shortest = max(limits.min_cut_seconds, min_cut_seconds or 0)
    return structs.replace(limits, min_cut_seconds=shortest, max_cut_seconds=longest)


def dev_limits(limits: Limits) -> Limits:
    """Too few frames spoil a loss but crash nothing, and evaluation masks no frames."""
    return structs.replace(limits, frames=None, min_cut_seconds=limits.min_eval_seconds or 0.0)


def dev_is_open(setup: TrainerSetup, limits: Limits, is_given: bool) -> bool:
    """A model that limits both sizes is planned for those, so that its test set is covered too."""
    is_bounded = bool(limits.max_cut_seconds and limits.max_tokens)
    return setup.evaluates_any_shape and (is_bounded or setup.dev_streams or not is_given)


def furthest(holds: Callable[[float], bool], most: float) -> float:
    """The largest growth up to ``most`` that holds; 1 if none does."""
    if most <= 1 or holds(most):
        return most
    low, high = 1.0, most
    for _ in range(16):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low


def _largest(keep: KeepRule) -> Shape:
    return Shape(1, keep.max_cut_seconds, keep.max_cut_tokens)


def _scanned(plan: Plan, limits: Limits) -> Reach:
    growth = Growth(_largest(plan.keep), limits)
    if not (too_large := [found for found in plan.dropped if found.kind in OVER_BUDGET]):
        return Reach(plan.keep, growth)
    capacity = Capacity(plan.profile, plan.budget)
    given_up = float(too_large[-1].facts.get("seconds") or 0) if plan.keep.gives_up_longer else math.inf

    def fits(factor: float) -> bool:
        clip = growth.clip(factor)
        return clip.seconds < given_up and bool(capacity.by_memory(clip.seconds, clip.tokens))

    return Reach(plan.keep, growth, alone=furthest(fits, growth.most))
