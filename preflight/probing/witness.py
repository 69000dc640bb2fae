"""The runs of one confirmation, for one kind of step: which batches have passed, and what to try when one fails."""

from collections.abc import Callable

from msgspec import structs

from preflight.memory.curve import Curve
from preflight.memory.fitting import SURE_RUNS, randomness
from preflight.memory.shape import Shape
from preflight.probing.explorer import Explorer
from preflight.probing.prober import Prober, StepResult

RETREATS = (1.0, 0.92, 0.8, 0.6, 0.4, 0.2)  # at most this share of a failed batch, on each further try


class Witness:
    """``surprised`` is set when a run contradicts ``curve``, which is then fitted again."""

    def __init__(self, prober: Prober, curve: Curve, usable_bytes: int, validation: bool) -> None:
        self.explorer = Explorer(prober, usable_bytes, validation, curve)
        self.curve, self.surprised = curve, False
        self._peaks: dict[Shape, list[int]] = {}  # by the shape asked for; real data can fall short of it
        self._failed: list[Shape] = []

    def passed(self) -> tuple[Shape, ...]:
        """The shapes that ran, and would still fit if the widest spread seen between runs came on top."""
        resident, usable = self.curve.resident_bytes, self.explorer.usable_bytes
        jump = randomness(self.explorer.measurements, resident)[1]
        return tuple(
            shape
            for shape, peaks in self._peaks.items()
            if max(*peaks, resident + (min(peaks) - resident) * (1 + jump)) <= usable
            and not any(failed.is_within(shape) for failed in self._failed)
        )

    def settle(self, shape: Shape, has_spare_runs: Callable[[], bool], must_stop: Callable[[], bool]) -> None:
        """Run the shape, or fewer cuts of its size, until a batch passes."""
        for retreat in RETREATS:
            cuts = min(max(int(shape.cuts * retreat), 1), self._fitting(shape))
            batch = structs.replace(shape, cuts=cuts)
            if not cuts or any(map(batch.is_within, self.passed())) or must_stop() or self.explorer.fragmented:
                return
            # Where earlier runs say little, a batch that is sure to fit tests the fit first, without risking an OOM.
            safer = self.explorer.stepping_stone(batch) if retreat == 1 and has_spare_runs() else None
            if safer is not None and not self.test(safer, has_spare_runs):
                batch = structs.replace(batch, cuts=max(min(cuts, self._fitting(batch)), 1))
            if self.test(batch, has_spare_runs) or batch in self.passed() or batch.cuts == 1:
                return

    def test(self, shape: Shape, has_spare_runs: Callable[[], bool]) -> bool:
        """If it fails, more runs tell a random peak, which can come at any shape, from a jump at this one."""
        result = self._run(shape)
        if self._as_predicted(result):
            while shape not in self.passed() and len(self._peaks[shape]) < SURE_RUNS and result.ok:
                result = self._run(shape)
            if self._as_predicted(result) and shape in self.passed():
                return True
        elif result.ok:
            if has_spare_runs():
                self._run(shape)
        elif not self.explorer.fragmented:
            # A failure gives no reading, so take one nearby; only if that is as predicted can the failure be chance.
            smaller = Shape(shape.cuts * 3 // 5, shape.seconds, shape.tokens)
            if not smaller.cuts:
                self._run(Shape(1, shape.seconds * 0.85, round(shape.tokens * 0.85)))
            elif self._as_predicted(self._run(smaller)) and len(self._failed) == 1:
                self._run(shape)
        self.curve, self.surprised = self.explorer.curve(), True
        return False

    def _fitting(self, shape: Shape) -> int:
        return int(self.curve.capacity(shape.seconds, shape.tokens, self.explorer.usable_bytes))

    def _run(self, shape: Shape) -> StepResult:
        result = self.explorer.run(shape)
        if result.ok:
            self._peaks.setdefault(shape, []).append(result.measurement.peak_bytes)
        elif not self.explorer.fragmented:
            self._failed.append(shape)
        return result

    def _as_predicted(self, result: StepResult) -> bool:
        peak, curve = result.measurement.peak_bytes, self.curve
        headroom = curve.noise * (peak - curve.resident_bytes)
        return result.ok and peak + headroom <= float(curve.upper_bytes(*structs.astuple(result.measurement.shape)))
