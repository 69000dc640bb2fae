"""The padded shape of a batch, and the terms that memory grows with."""

from typing import Annotated, TypeVar

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import ArrayLike

from preflight.units import format_seconds

Count = Annotated[int, Meta(ge=0, le=2**62)]
PositiveCount = Annotated[int, Meta(ge=1, le=2**62)]
Amount = Annotated[float, Meta(ge=0, le=1e30)]
PositiveAmount = Annotated[float, Meta(gt=0, le=1e30)]
Share = Annotated[float, Meta(ge=0, lt=1)]
_Size = TypeVar("_Size", float, np.ndarray)

# B cuts, T seconds of the longest, U tokens of the longest.
TERMS = ("1", "B", "BT", "BT²", "T²", "BU", "BU²", "BTU")
GROWS_WITH_CUTS = np.array(["B" in term for term in TERMS])


class Shape(Struct, frozen=True, order=True):
    """A batch of ``cuts`` cuts, each padded to ``seconds`` of audio and ``tokens`` tokens."""

    cuts: PositiveCount
    seconds: PositiveAmount
    tokens: Count = 0

    def __str__(self) -> str:
        text = f" × {self.tokens:,} tokens" if self.tokens else ""
        return f"{self.cuts:,} × {format_seconds(self.seconds)}{text}"

    def is_within(self, other: "Shape") -> bool:
        """Then it needs no more memory than the other."""
        return self.cuts <= other.cuts and self.seconds <= other.seconds and self.tokens <= other.tokens

    @property
    def terms(self) -> np.ndarray:
        return np.array(_products(float(self.cuts), float(self.seconds), float(self.tokens), 1.0))


def terms(cuts: ArrayLike, seconds: ArrayLike, tokens: ArrayLike) -> np.ndarray:
    """The value of each of TERMS, along a new last axis."""
    b, t, u = (np.asarray(value, np.float64) for value in (cuts, seconds, tokens))
    values = np.empty((*np.broadcast(b, t, u).shape, len(TERMS)))
    for place, product in enumerate(_products(b, t, u, np.ones(()))):
        values[..., place] = product
    return values


def _products(b: _Size, t: _Size, u: _Size, one: _Size) -> list[_Size]:
    return [one, b, b * t, b * t * t, t * t, b * u, b * u * u, b * t * u]
