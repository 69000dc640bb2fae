"""Which of a plan's buckets a cut goes to, including a cut that the plan never saw."""

from __future__ import annotations

import math
import operator
from bisect import bisect_left
from collections.abc import Hashable, Sequence
from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np

from preflight.corpus.columns import MAX_VALID_SECONDS
from preflight.corpus.corpus import Corpus
from preflight.corpus.faults import faults_of
from preflight.errors import NothingFits
from preflight.planning import faults
from preflight.planning.capacity import Capacity
from preflight.planning.plan import Plan
from preflight.units import format_bytes

if TYPE_CHECKING:
    from lhotse.cut import Cut


class Placement:
    """The plan's buckets, re-sized where ``capacity`` is less than the plan assumed, and a last one for cuts that
    are in none of them but fit alone."""

    def __init__(self, plan: Plan, capacity: Capacity) -> None:
        self._made_from = plan, capacity
        self._seconds = [bucket.max_seconds for bucket in plan.buckets]
        self._tokens = [bucket.max_tokens for bucket in plan.buckets]
        fitting = capacity(self._seconds, self._tokens).tolist()
        self._usable = [size > 0 for size in fitting]
        self.sizes = [*(max(min(size, bucket.batch_size), 1) for size, bucket in zip(fitting, plan.buckets)), 1]
        if not any(self._usable):
            budget = capacity.budget
            raise NothingFits(
                f"No bucket of the plan fits in the {format_bytes(budget.usable_bytes)} left here with "
                f"{budget.world_size} ranks. Plan again with world_size={budget.world_size}."
            )
        request, rule = plan.request, plan.keep
        self._faults = [
            *faults.outside_request(request.min_cut_seconds, request.max_cut_seconds),
            *rule.refusals.faults(),
            *faults.outside_model(plan.profile.limits),
            *[faults.past_length_limit(math.nextafter(rule.max_cut_seconds, math.inf))] * rule.gives_up_longer,
        ]
        self._over_budget = faults.over_budget(capacity)
        self._refusals = rule.refusals
        self._counts_repeats = rule.frames is not None and rule.frames.count_repeats
        limits = [(fault.kind, *(float(fact or 0) for fact in fault.facts.values())) for fault in self._faults]
        self.identity = (self._seconds, self._tokens, self.sizes, self._usable, limits)

    def __reduce__(self) -> tuple[type, tuple[Plan, Capacity]]:
        return Placement, self._made_from  # its faults hold functions

    def place_cut(self, cut: Cut, tokens: Sequence[Hashable]) -> int | None:
        """The bucket's number, or None for a cut that cannot be trained on. Only what can matter is looked up."""
        refusals = self._refusals
        repeats = sum(map(operator.eq, tokens, tokens[1:])) if self._counts_repeats else 0
        flags = faults_of(cut) if refusals.flags else 0
        label = max(tokens) if refusals.vocabulary and len(tokens) and isinstance(tokens[0], Integral) else -1  # type: ignore[type-var]
        features = (cut.num_features or 0, cut.frame_shift) if refusals.features else (0, 0.0)
        return self.place(faults.Traits(cut.duration, len(tokens), repeats, flags, label, *features))

    def place(self, cut: faults.Traits) -> int | None:
        if not 0 < cut.seconds < MAX_VALID_SECONDS or any(fault.found_in(cut) for fault in self._faults):
            return None
        for number in range(bisect_left(self._seconds, cut.seconds), len(self._seconds)):
            if cut.tokens <= self._tokens[number] and self._usable[number]:
                return number
        return None if self._over_budget.found_in(cut) else len(self._seconds)

    def place_all(self, corpus: Corpus) -> np.ndarray:
        """:meth:`place` for each row, with -1 for None."""
        cuts, waiting = faults.Traits.of(corpus), corpus.valid.copy()
        with np.errstate(invalid="ignore", over="ignore"):
            for fault in self._faults:
                waiting &= np.logical_not(fault.found_in(cuts))
        numbers = np.full(len(corpus), -1, np.int32)
        for number in np.flatnonzero(self._usable):
            chosen = waiting & (cuts.seconds <= self._seconds[number]) & (cuts.tokens <= self._tokens[number])
            numbers[chosen], waiting = number, waiting ^ chosen
        if len(rest := np.flatnonzero(waiting)):
            numbers[rest[~self._over_budget.found_in(faults.Traits.of(corpus, rest))]] = len(self._seconds)
        return numbers
