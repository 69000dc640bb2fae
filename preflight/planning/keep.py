"""The one answer to "can this cut be trained on?".

A cut is kept if it has none of the faults listed here. The planner and ``check`` put them to a corpus, and the
samplers to each cut. A :class:`KeepRule` is generated from the result, for ``fix`` and for printed filters.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta, Struct

from preflight.errors import InputError
from preflight.memory.limits import FrameRule, Limits, Seconds
from preflight.memory.shape import Amount, Count, PositiveAmount, Shape
from preflight.notes import Facts
from preflight.planning.capacity import Capacity


class Sizes(NamedTuple):
    """Of one cut, or columns."""

    seconds: Any
    tokens: Any
    repeats: Any = 0  # tokens equal to the one before


class Fault(NamedTuple):
    kind: str
    facts: Facts
    found_in: Callable[[Sizes], Any]


def outside_request(min_cut_seconds: float | None, max_cut_seconds: float | None) -> Iterator[Fault]:
    low, high = min_cut_seconds or 0.0, math.inf if max_cut_seconds is None else max_cut_seconds
    if not 0 <= low <= high:
        raise InputError(f"The cut limits are {low:g} to {high:g} s, expected 0 <= minimum <= maximum.")
    if low:
        yield Fault("below_min_cut_seconds", {"limit": low}, lambda cut: cut.seconds < low)
    if high < math.inf:
        yield Fault("above_max_cut_seconds", {"limit": high}, lambda cut: cut.seconds > high)


def outside_model(model_limits: Limits) -> Iterator[Fault]:
    limits = model_limits.for_manifest()
    if low := limits.min_cut_seconds:
        yield Fault("too_short_for_model", {"seconds": low}, lambda cut: cut.seconds < low)
    if high := limits.max_cut_seconds:
        yield Fault("too_long_for_model", {"seconds": high}, lambda cut: cut.seconds > high)
    if most := limits.max_tokens:
        yield Fault("too_many_tokens", {"limit": most}, lambda cut: cut.tokens > most)
    if (frames := limits.frames) is not None:
        yield Fault("too_few_frames", {}, lambda cut: frames.allows(cut.seconds, cut.tokens, cut.repeats) ^ True)


def over_budget(capacity: Capacity) -> Fault:
    return Fault("cannot_fit", {}, lambda cut: capacity.by_memory(cut.seconds, cut.tokens) == 0)


def past_length_limit(seconds: float) -> Fault:
    return Fault("past_length_limit", {"seconds": seconds}, lambda cut: cut.seconds >= seconds)


class Ceiling(Struct, frozen=True):
    max_seconds: PositiveAmount
    max_tokens: Count


class KeepRule(Struct, frozen=True, kw_only=True):
    """A cut is kept if it is long enough, has the frames for its tokens, and is under one of the ceilings.

    There is one ceiling unless the longest cut and the longest transcript each fit alone, but not together.
    """

    min_cut_seconds: Amount
    ceilings: Annotated[tuple[Ceiling, ...], Meta(min_length=1)]  # seconds rise, tokens fall
    frames: FrameRule | None = None
    # Whether the corpus has cuts that only these parts of the rule remove; if not, a filter on duration is enough.
    drops_by_tokens: bool = False
    drops_by_frames: bool = False
    gives_up_longer: bool = False  # longer cuts are left out even where they would fit

    @property
    def max_cut_seconds(self) -> float:
        return self.ceilings[-1].max_seconds

    @property
    def max_cut_tokens(self) -> int:
        return self.ceilings[0].max_tokens

    def allows(self, seconds: Seconds, tokens: int | np.ndarray, repeats: int | np.ndarray = 0) -> Any:
        """For one cut, or for columns."""
        under: Any = False
        for ceiling in self.ceilings:
            under = under | ((seconds <= ceiling.max_seconds) & (tokens <= ceiling.max_tokens))
        kept = under & (seconds >= self.min_cut_seconds)
        return kept & self.frames.allows(seconds, tokens, repeats) if self.frames else kept

    def bound(self, corners: Iterable[Shape]) -> tuple[Shape, ...]:
        """A batch of one holds a real cut, not one cut's length with another's text."""
        shapes: list[Shape] = []
        for shape in corners:
            alone = (
                Shape(1, min(shape.seconds, c.max_seconds), min(shape.tokens, c.max_tokens)) for c in self.ceilings
            )
            shapes += alone if shape.cuts == 1 else [shape]
        return tuple(dict.fromkeys(shapes))
