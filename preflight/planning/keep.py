"""The cuts that a plan trains on, as the tightest rule that agrees with ``faults.py`` on the planned corpus."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from preflight.memory.limits import FrameRule, Seconds
from preflight.memory.shape import Amount, Count, PositiveAmount, Shape
from preflight.planning.faults import Fault, Refusals, Traits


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
    refusals: Refusals = Refusals()
    also_drops: tuple[str, ...] = ()  # the kinds of refusal that a filter must test for
    gives_up_longer: bool = False  # longer cuts are left out even where they would fit

    @property
    def max_cut_seconds(self) -> float:
        return self.ceilings[-1].max_seconds

    @property
    def max_cut_tokens(self) -> int:
        return self.ceilings[0].max_tokens

    @property
    def needs_only_duration(self) -> bool:
        return not (self.drops_by_tokens or self.drops_by_frames or self.also_drops)

    def keeps(self, cut: Traits) -> Any:
        """For one cut, or for columns."""
        kept: Any = False
        for ceiling in self.ceilings:
            kept = kept | ((cut.seconds <= ceiling.max_seconds) & (cut.tokens <= ceiling.max_tokens))
        kept = kept & (cut.seconds >= self.min_cut_seconds)
        for fault in _faults(self.refusals):
            kept = kept & (fault.found_in(cut) ^ True)
        return kept & self.frames.allows(cut.seconds, cut.tokens, cut.repeats) if self.frames else kept

    def allows(self, seconds: Seconds, tokens: int | np.ndarray, repeats: int | np.ndarray = 0) -> Any:
        """As :meth:`keeps`, for a cut of which only the sizes are known."""
        return self.keeps(Traits(seconds, tokens, repeats, num_features=-1))

    def bound(self, corners: Iterable[Shape]) -> tuple[Shape, ...]:
        """A batch of one holds a real cut, not one cut's length with another's text."""
        shapes: list[Shape] = []
        for shape in corners:
            alone = (
                Shape(1, min(shape.seconds, c.max_seconds), min(shape.tokens, c.max_tokens)) for c in self.ceilings
            )
            shapes += alone if shape.cuts == 1 else [shape]
        return tuple(dict.fromkeys(shapes))


@lru_cache(maxsize=16)
def _faults(refusals: Refusals) -> tuple[Fault, ...]:
    return tuple(refusals.faults())
