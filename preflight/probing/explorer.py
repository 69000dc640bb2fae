"""Choosing probes: growing towards the budget by what earlier probes prove, instead of provoking OOM."""

from collections.abc import Callable
from itertools import cycle, islice

import numpy as np
from msgspec import structs

from preflight.memory.curve import Curve, Measurement, cuts_under_caps
from preflight.memory.fitting import LARGE_SHARE, MARGIN, NOISY, ProvenBound, fit_curve, randomness
from preflight.memory.shape import GROWS_WITH_CUTS, TERMS, Shape
from preflight.notes import Note
from preflight.probing.prober import Prober, StepResult

MAX_OOMS = 2  # after these, only probes that provably fit are run
FIRST_REPEATS, NOISY_REPEATS = 3, 20
THRIFTY_STEPS = 44  # after these, a corner gets one probe, so that enough steps are left for confirmation
UNCAPPED = 1e30


class TokensSuspected(Exception):
    """A step failed with more tokens than any that had run."""

    def __init__(self, result: StepResult) -> None:
        self.result = result


class Explorer:
    """The probes of one kind of step, training or validation, and the curve through them."""

    def __init__(self, prober: Prober, usable_bytes: int, validation: bool = False, known: Curve | None = None) -> None:
        self._prober, self.usable_bytes, self._validation = prober, usable_bytes, validation
        self.resident_bytes = known.resident_bytes if known else prober.resident_bytes
        self.measurements: list[Measurement] = list(known.measurements) if known else []
        self._known_caps = np.array((known and known.term_caps) or [UNCAPPED] * len(TERMS))
        self.failures: list[Measurement] = list(known.failures) if known else []
        self.empties_cache = False  # before each probe
        self.fragmented = False  # whether a probe failed though its tensors were within the budget
        self.suspects_tokens = False  # then an error past the most tokens that ran raises TokensSuspected
        self.explored: list[Shape] = []
        self._ceilings: list[Shape] = []

    def run(self, shape: Shape) -> StepResult:
        if self.empties_cache:
            self._prober.meter.release()
        outcome = self._prober.run(shape, self._validation)
        if outcome.ok:
            self.measurements.append(outcome.measurement)
        elif outcome.status == "oom" and outcome.wanted_bytes is not None and outcome.wanted_bytes <= self.usable_bytes:
            self.fragmented = True  # which says nothing of the tensors' size
        elif outcome.status == "oom":
            # Each failure counts for more than the last, so that a plan which keeps failing shrinks ever faster.
            excess = (1 + 0.02 * len(self.failures)) * (self.usable_bytes - self.resident_bytes)
            self.failures.append(Measurement(outcome.measurement.shape, int(self.resident_bytes + excess)))
        elif outcome.status == "ceiling" and self.measurements and self._suspects(shape).any():
            if not self._ceilings:
                cause = str(outcome.error).partition("\n")[0][:200]
                self._prober.notes.append(Note("batch_ceiling", {"shape": str(shape), "cause": cause}))
            self._ceilings.append(shape)
        elif self.suspects_tokens and outcome.measurement.shape.tokens > self.most_tokens():
            raise TokensSuspected(outcome)
        else:
            self._prober.raise_failure(outcome)
        return outcome

    def explore(self, corners: list[Shape], wordiest: Shape, most_cuts: int) -> None:
        """Run each corner in a batch that nearly fills the budget, and again to see how much peaks vary."""
        tops: list[Shape] = []
        for corner in corners:
            top = self._fill(self._reach(corner), most_cuts, first=not tops)
            self.explored.append(corner)
            if top is not None and top not in tops:
                # Confirmation runs many more large batches, so a model that seems steady needs few repeats here.
                is_steady = self._validation or randomness(self.measurements, self.resident_bytes)[0] <= NOISY
                if len(tops) < (1 if self._validation else FIRST_REPEATS) or not is_steady:
                    self.run(top)
                tops.append(top)
        if wordiest.tokens > self.most_tokens():
            self._reach(wordiest)  # the longest corner, which has its tokens, did not fit
        if self._validation or not tops:
            return
        self._repeat_outliers()
        if randomness(self.measurements, self.resident_bytes)[0] > NOISY:
            repeats = len(self.measurements) - len({measurement.shape for measurement in self.measurements})
            for shape in islice(cycle(tops), max(NOISY_REPEATS - repeats, 0)):
                self.run(shape)

    def most_tokens(self) -> int:
        return max((measurement.shape.tokens for measurement in self.measurements), default=0)

    def curve(self) -> Curve:
        caps = self._caps()
        term_caps = None if (caps == UNCAPPED).all() else caps.tolist()
        return fit_curve(self.measurements, self.resident_bytes, term_caps, self.failures)

    def stepping_stone(self, shape: Shape) -> Shape | None:
        """A smaller batch that provably fits, if this one could be far over the budget for all that is known."""
        cuts = self._likely().most_cuts(shape.seconds, shape.tokens, self.usable_bytes)
        return structs.replace(shape, cuts=cuts) if 0 < cuts < 0.75 * shape.cuts else None

    def _likely(self) -> ProvenBound:
        """Without the one term that no batch shares out: it is small, and ruling it out would take many probes."""
        return ProvenBound(self.measurements, self.resident_bytes, ignored=["T²"])

    def _floor(self) -> int:
        """What even the smallest step costs; often the optimizer's peak, which hides small batches."""
        return min(measurement.peak_bytes for measurement in self.measurements)

    def _goal(self, share: float) -> float:
        noise, jump = randomness(self.measurements, self.resident_bytes)
        caution = (
            1 + jump + 3 * noise + 0.15 * len(self.failures) * (noise > NOISY or self._floor() < self.usable_bytes / 2)
        )
        return self._floor() + share * (self.usable_bytes - self._floor()) / caution

    def _reach(self, corner: Shape) -> Shape:
        """The corner, or the nearest to it that fits as a batch of one."""
        if self._likely().most_bytes(corner) <= self._goal(0.98):
            return corner
        known = max(
            min(m.shape.seconds / corner.seconds, m.shape.tokens / corner.tokens if corner.tokens else 1.0, 1.0)
            for m in self.measurements
        )
        known = max(known, min(self.measurements[0].shape.seconds / corner.seconds, 1.0) / 4)
        end = known**-2

        def shape_at(growth: float) -> Shape:
            """The corner scaled down, so that no term is over ``growth`` times that of a shape already run."""
            scale = known * growth**0.5
            return corner if growth >= end else Shape(1, corner.seconds * scale, round(corner.tokens * scale))

        def provable(goal: float) -> float:
            evidence, low, high = self._likely(), 1.0, 2 * end
            for _ in range(10):
                middle = (low * high) ** 0.5
                low, high = (middle, high) if evidence.most_bytes(shape_at(middle)) <= goal else (low, middle)
            return low

        reached = self._climb(shape_at, provable, end, share=0.98, enough=0.96)
        return reached or shape_at(1)

    def _fill(self, corner: Shape, most_cuts: int, first: bool) -> Shape | None:
        def shape_at(cuts: float) -> Shape:
            return structs.replace(corner, cuts=int(cuts))

        def provable(goal: float) -> float:
            return self._likely().most_cuts(corner.seconds, corner.tokens, goal)

        end = min(most_cuts, self._likely_ceiling(corner))
        enough = 0.9 if self._prober.steps < THRIFTY_STEPS else 0.05
        # Nothing is known yet of how much the first corner's peaks vary.
        return self._climb(shape_at, provable, max(end, 1), share=0.8 if first else 0.9, enough=enough)

    def _climb(
        self,
        shape_at: Callable[[float], Shape],
        provable: Callable[[float], float],
        end: float,
        share: float,
        enough: float,
    ) -> Shape | None:
        """Grow a size from 1 towards ``end``, until a step adds ``enough`` of the goal. Returns the largest run."""
        floor = self._floor()
        sizes, peaks = [0.0], [float(floor)]
        failed, bisections = np.inf, 0
        for _ in range(16):
            goal = self._goal(share)
            if (len(sizes) > 1 and peaks[-1] - floor >= enough * (goal - floor)) or sizes[-1] >= end:
                break
            size = max(provable(goal), 1)
            can_guess = len(sizes) > 2 or peaks[-1] - floor < 0.1 * (goal - floor)
            if size < 1.3 * sizes[-1] and can_guess and self._prober.ooms < MAX_OOMS:
                # A high floor leaves little provable. Double until a batch shows above it; then go by its bytes.
                emerged = max(m.peak_bytes for m in self.measurements) - floor > 0.1 * (goal - floor)
                slope = (peaks[-1] - peaks[-2]) / (sizes[-1] - sizes[-2]) if len(sizes) > 2 else 0.0
                guess = min(2 * sizes[-1], sizes[-1] + (goal - peaks[-1]) / max(slope, 1e-9))
                hidden = len(sizes) < 3 or peaks[-2] - floor < 0.02 * (goal - floor)
                size = max(size, min(guess, 1.2 * sizes[-1] + 0.8) if emerged and hidden else guess)
            if failed < np.inf:  # what seemed provable was not, so memory jumps here
                middle = (max(sizes[-1], 1) * failed) ** 0.5
                size, bisections = min(size, middle) if size < failed else middle, bisections + 1
            size = min(size, end)
            if size < max(1.02 * sizes[-1], 1) or (len(sizes) > 1 and shape_at(size) == shape_at(sizes[-1])):
                break
            if bisections > (6 if self._ceilings else 1):
                break
            nearest = self._prober.nearest(shape_at(size), self._validation)
            seen = [m.peak_bytes for m in self.measurements if m.shape == nearest]
            has_failed = any(failure.shape.is_within(nearest) for failure in self.failures)
            if seen or (not has_failed and self.run(shape_at(size)).ok):
                sizes.append(size)
                peaks.append(max(seen) if seen else self.measurements[-1].peak_bytes)
            else:
                failed = size
        return shape_at(sizes[-1]) if len(sizes) > 1 else None

    def _repeat_outliers(self) -> None:
        """A shape far from the fit was run once: a second run tells a random peak from a poor fit."""
        curve, shapes = self.curve(), [measurement.shape for measurement in self.measurements]
        large = LARGE_SHARE * (max(m.peak_bytes for m in self.measurements) - self.resident_bytes)
        surprise = {
            m.shape: (m.peak_bytes - curve.mean_bytes(*structs.astuple(m.shape))) / (m.peak_bytes - self.resident_bytes)
            for m in self.measurements
            if shapes.count(m.shape) == 1 and m.peak_bytes - self.resident_bytes > max(large, 0)
        }
        for shape in sorted(surprise, key=lambda shape: -surprise[shape])[:3]:
            if surprise[shape] > MARGIN:
                self.run(shape)

    def _largest_run(self) -> np.ndarray:
        return np.max([measurement.shape.terms for measurement in self.measurements], axis=0)

    def _suspects(self, failed: Shape) -> np.ndarray:
        """The terms that can explain a failure: those in which it is larger than every step that worked."""
        return failed.terms > self._largest_run()

    def _caps(self) -> np.ndarray:
        suspected = np.any([self._suspects(shape) for shape in self._ceilings], axis=0)
        return np.minimum(np.where(suspected, self._largest_run(), UNCAPPED), self._known_caps)

    def _likely_ceiling(self, corner: Shape) -> float:
        """The batch size to try at a new corner, if one term explains all the failures so far."""
        common = np.all([GROWS_WITH_CUTS & self._suspects(shape) for shape in self._ceilings], axis=0)
        if not self._ceilings or not common.any():
            return np.inf
        single_caps = np.where(np.eye(len(TERMS), dtype=bool)[common], self._largest_run(), UNCAPPED)
        return max(float(cuts_under_caps(caps, corner.seconds, corner.tokens)) for caps in single_caps)
