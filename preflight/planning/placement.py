"""Which of a plan's buckets a cut goes to, including a cut that the plan never saw."""

import math
import operator
from bisect import bisect_left
from collections.abc import Hashable, Sequence

from preflight.corpus.columns import MAX_VALID_SECONDS
from preflight.errors import NothingFits
from preflight.planning.capacity import Capacity
from preflight.planning.plan import Plan
from preflight.units import format_bytes


class Placement:
    """The plan's buckets, re-sized where ``capacity`` is less than the plan assumed, and a last one for cuts that
    are in none of them but fit alone."""

    def __init__(self, plan: Plan, capacity: Capacity) -> None:
        self._capacity = capacity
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
        limits, request = plan.profile.limits.for_manifest(), plan.request
        self._frames = limits.frames
        self._shortest = max(limits.min_cut_seconds, request.min_cut_seconds or 0, math.ulp(0))
        longest = (limits.max_cut_seconds, request.max_cut_seconds, math.nextafter(MAX_VALID_SECONDS, 0))
        self._longest = min(limit for limit in longest if limit is not None)
        self._most_tokens = limits.max_tokens or math.inf
        self.identity = (self._seconds, self._tokens, self.sizes, self._usable, self._shortest, self._longest, limits)

    def place(self, seconds: float, tokens: Sequence[Hashable]) -> int | None:
        """The bucket's number, or None for a cut that cannot be trained on."""
        count, frames = len(tokens), self._frames
        if frames is not None and 0 < seconds < MAX_VALID_SECONDS and not frames.allows(seconds, count, count):
            repeats = sum(map(operator.eq, tokens, tokens[1:]))  # counted only where they can matter
            if not frames.allows(seconds, count, repeats):
                return None
        return self.place_size(seconds, count)

    def place_size(self, seconds: float, tokens: int) -> int | None:
        """As :meth:`place`, for a cut that is known to have the frames for its tokens."""
        if not self._shortest <= seconds <= self._longest or tokens > self._most_tokens:
            return None
        for number in range(bisect_left(self._seconds, seconds), len(self._seconds)):
            if tokens <= self._tokens[number] and self._usable[number]:
                return number
        return len(self._seconds) if self._capacity.by_memory(seconds, tokens) else None
