"""The rule that says which cuts a plan trains on."""

from collections.abc import Iterable
from typing import Annotated, Any

from msgspec import Meta, Struct

from preflight.memory.limits import FrameRule
from preflight.memory.shape import Amount, Count, PositiveAmount, Shape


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

    @property
    def max_cut_seconds(self) -> float:
        return self.ceilings[-1].max_seconds

    @property
    def max_cut_tokens(self) -> int:
        return self.ceilings[0].max_tokens

    def allows(self, seconds: Any, tokens: Any, repeats: Any = 0) -> Any:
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
