"""Peak bytes of one step as a function of the padded shape."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct, structs
from numpy.typing import ArrayLike

from preflight.memory.shape import GROWS_WITH_CUTS, TERMS, Amount, Count, PositiveAmount, PositiveCount, Shape, terms

MAX_CUTS = 1 << 20  # in a batch, for a step whose memory does not grow with them

Coefficients = Annotated[tuple[Amount, ...], Meta(min_length=len(TERMS), max_length=len(TERMS))]


class Measurement(Struct, frozen=True):
    shape: Shape
    peak_bytes: Count
    step_seconds: Amount = 0.0


class ProbedRange(Struct, frozen=True):
    max_cuts: PositiveCount
    min_seconds: PositiveAmount
    max_seconds: PositiveAmount
    min_tokens: Count
    max_tokens: Count


class Curve(Struct, frozen=True, kw_only=True, dict=True):
    """``resident_bytes`` plus the largest of several non-negative sums of TERMS, with an upper bound beside it.

    The methods take numbers or arrays. Outside the probed range the fit is not trusted: a smaller shape costs what
    the smallest probe did, and a larger one grows as fast as any term could.
    """

    resident_bytes: Count  # alive between steps: weights and optimizer state
    pieces: Annotated[tuple[Coefficients, ...], Meta(min_length=1)]
    upper_pieces: Annotated[tuple[Coefficients, ...], Meta(min_length=1)]
    noise: Amount  # standard deviation between runs of one shape, as a share of what the step adds
    probed: ProbedRange
    timing: Coefficients  # seconds a step
    measurements: Annotated[tuple[Measurement, ...], Meta(min_length=1)]
    failures: tuple[Measurement, ...] = ()  # ran out of memory, and need at least their bytes
    term_caps: Coefficients | None = None  # where steps fail for a reason other than memory
    proven: tuple[Measurement, ...] = ()  # the most that a batch at or below each of these needs, whatever the fit
    passed: tuple[Shape, ...] = ()  # set only while a plan is being confirmed: these need no further run

    def mean_bytes(self, cuts: ArrayLike, seconds: ArrayLike, tokens: ArrayLike) -> np.ndarray:
        return self.resident_bytes + self._step_bytes(self.pieces, cuts, seconds, tokens)

    def upper_bytes(self, cuts: ArrayLike, seconds: ArrayLike, tokens: ArrayLike) -> np.ndarray:
        fitted = self.resident_bytes + self._step_bytes(self.upper_pieces, cuts, seconds, tokens)
        covers, run_cuts, run_bytes = self._covering_runs(seconds, tokens)
        covers = covers & (np.asarray(cuts)[..., None] <= run_cuts)
        return np.minimum(fitted, np.where(covers, run_bytes, np.inf).min(axis=-1, initial=np.inf))

    def step_seconds(self, cuts: ArrayLike, seconds: ArrayLike, tokens: ArrayLike) -> np.ndarray:
        return terms(cuts, seconds, tokens) @ np.array(self.timing)

    def capacity(self, seconds: ArrayLike, tokens: ArrayLike, budget_bytes: float) -> np.ndarray:
        """The most cuts of this size whose upper bound is within the budget; 0 if not even one is."""
        fixed, per_cut, growth = self._linear_in_cuts(self.upper_pieces, seconds, tokens)
        room = (budget_bytes - self.resident_bytes) / growth
        room = room * (1 - 1e-12)  # so that rounding never puts the answer a byte over
        known = self.probed.max_cuts
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            spare = room[..., None] - fixed
            cuts = np.where(spare < 0, 0, np.where(per_cut > 0, spare / per_cut, np.inf)).min(axis=-1)
            past = np.minimum(cuts, known * room / (fixed + known * per_cut).max(axis=-1))
            cuts = np.where(cuts > known, np.fmax(past, known), cuts)
        covers, run_cuts, run_bytes = self._covering_runs(seconds, tokens)
        cuts = np.maximum(cuts, (covers * np.where(run_bytes <= budget_bytes, run_cuts, 0)).max(axis=-1, initial=0))
        if self.term_caps is not None:
            cuts = np.minimum(cuts, cuts_under_caps(np.array(self.term_caps), seconds, tokens))
        return np.clip(cuts, 0, MAX_CUTS).astype(np.int64)

    def covers(self, shapes: Sequence[Shape]) -> bool:
        """Whether the shapes are within a quarter of what was run: in each size, and in bytes."""
        run = np.max([(*structs.astuple(m.shape), m.peak_bytes - self.resident_bytes) for m in self.measurements], 0)
        sizes = np.array([structs.astuple(shape) for shape in shapes]).T
        return bool((1.25 * run >= np.array([*sizes, self._step_bytes(self.pieces, *sizes)]).T).all())

    def term_bytes(self, shape: Shape) -> dict[str, float]:
        """What each term adds to the mean, in the piece that is largest at this shape."""
        parts = np.array(self.pieces) * shape.terms
        return dict(zip(TERMS, parts[parts.sum(axis=1).argmax()].tolist()))

    @cached_property
    def _proven_columns(self) -> np.ndarray:
        rows = [(*structs.astuple(run.shape), run.peak_bytes) for run in self.proven]
        return np.array(rows, float).reshape(-1, 4).T.copy()

    def _covering_runs(self, seconds: ArrayLike, tokens: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Along a new last axis, which proven runs were at least this size; and the cuts and bytes of each."""
        run_cuts, run_seconds, run_tokens, run_bytes = self._proven_columns
        covers = (np.asarray(seconds)[..., None] <= run_seconds) & (np.asarray(tokens)[..., None] <= run_tokens)
        return covers, run_cuts, run_bytes

    def _step_bytes(
        self, pieces: Sequence[Coefficients], cuts: ArrayLike, seconds: ArrayLike, tokens: ArrayLike
    ) -> np.ndarray:
        fixed, per_cut, growth = self._linear_in_cuts(pieces, seconds, tokens)
        known = np.minimum(cuts, self.probed.max_cuts)
        return (fixed + known[..., None] * per_cut).max(axis=-1) * growth * np.divide(cuts, known)

    def _linear_in_cuts(
        self, pieces: Sequence[Coefficients], seconds: ArrayLike, tokens: ArrayLike
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        probed = self.probed
        # Text where no probe had any is scaled as if the probes had one token.
        beyond = np.maximum(np.divide(seconds, probed.max_seconds), np.divide(tokens, max(probed.max_tokens, 1)))
        one = terms(
            1,
            np.clip(seconds, probed.min_seconds, probed.max_seconds),
            np.clip(tokens, probed.min_tokens, probed.max_tokens),
        )
        fixed, per_cut = one @ (pieces * ~GROWS_WITH_CUTS).T, one @ (pieces * GROWS_WITH_CUTS).T
        return fixed, per_cut, np.asarray(np.maximum(beyond, 1) ** 2)


def cuts_under_caps(caps: np.ndarray, seconds: ArrayLike, tokens: ArrayLike) -> np.ndarray:
    """The most cuts for which no term passes its cap."""
    one = terms(1, seconds, tokens)
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = np.where(one > 0, caps / one, np.inf) * (1 + 1e-12)
    return np.where(GROWS_WITH_CUTS | (ratio < 1), ratio, np.inf).min(axis=-1)
