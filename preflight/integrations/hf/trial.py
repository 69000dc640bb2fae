"""Running the Trainer's own worst moments: the last batch of an update, and an evaluation right after it.

Both run beside everything that the Trainer holds at that moment, so what fits here is what the advice recommends.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import torch
from msgspec import structs

from preflight.integrations.hf.batches import Batch
from preflight.integrations.hf.reach import Reach
from preflight.integrations.hf.setup import Batching, ClipBytes, with_setup
from preflight.integrations.hf.sizing import Sizing
from preflight.integrations.hf.steps import Steps
from preflight.memory.curve import Curve
from preflight.memory.fitting import NOISY, randomness
from preflight.memory.shape import Shape
from preflight.planning.plan import Plan
from preflight.probing.meter import DeviceName
from preflight.probing.prober import Prober, open_meter, probing
from preflight.probing.workload import Workload
from preflight.samplers.prepare.contents import leaves

RUNS, NOISY_RUNS = 2, 6  # of each shape
STEADY_SPREAD = 0.005  # the allocator rounds differently as its cache changes
AFTER_FAILURE = 0.8
MOST_GROWTHS = 4


@dataclass
class Shortfall(Exception):
    """Not even one clip of the plan's largest fits."""

    bytes: int


def tried(plan: Plan, workload: Workload, steps: Steps, device: DeviceName, progress: bool) -> Plan:
    """The plan with the largest batches that ran. Raises :class:`Shortfall`."""
    sizing = Sizing(plan)
    moments = _Moments(steps, sizing)
    whole = replace(workload, train_step=moments.update, eval_step=moments.evaluate)
    with probing(whole, open_meter(device, plan.budget.card_bytes), "Confirming the Trainer", progress) as prober:
        prober.warm_up(plan.profile.train.measurements[0].shape)
        batching = _run(prober, moments, sizing)
    setup = sizing.setup
    profile = with_setup(
        plan.profile,
        ran=batching,
        # Of a model whose inputs and outputs cannot be worked out.
        inputs=setup.inputs if setup.inputs != ClipBytes() else moments.inputs_of(batching.train),
        outputs=setup.outputs if setup.outputs != ClipBytes() else moments.outputs_of(batching.evaluation),
    )
    counts = {"steps": profile.steps + prober.steps, "ooms": profile.ooms + prober.ooms}
    return structs.replace(plan, profile=structs.replace(profile, **counts))


def _run(prober: Prober, moments: _Moments, sizing: Sizing) -> Batching:
    profile, predicted, each = sizing.plan.profile, sizing.predicted, sizing.clips_an_update
    start = predicted.train.cuts
    if each and each <= sizing.most_size:  # the fit counts gradients that an update of one batch does not hold
        at_once = sizing.training_peak(sizing.training.batch(each, sizing.training.wanted))
        start = each if at_once - profile.model.gradient_bytes <= sizing.room else start
    training = _Search(prober, moments, sizing.training, profile.train, sizing.room)
    train = training.largest(start, sizing.training_growth(start), sizing.most_size, sizing.usable_size)

    moments.last_update = train
    evaluation = _Search(prober, moments, sizing.evaluation, profile.for_validation().train, sizing.room, True)
    dev = evaluation.largest(*sizing.eval_size_and_growth(train), sizing.most_eval_size, lambda size: size)
    return Batching(
        train=train,
        accumulation_steps=sizing.steps_for(train.cuts),
        peak_bytes=int(training.peak(train)),
        largest_batch_size=max(train.cuts, min(predicted.largest_batch_size, training.most) if each else 1),
        evaluation=dev,
        eval_peak_bytes=int(evaluation.peak(dev)),
    )


class _Moments:
    """Steps that first allocate what the Trainer would be holding."""

    def __init__(self, steps: Steps, sizing: Sizing) -> None:
        self._steps, self._sizing = steps, sizing
        self.asked = self.last_update = Shape(1, 1.0)
        self._output_bytes: dict[Shape, int] = {}
        self._batch_bytes: dict[Shape, int] = {}  # real rows can take several batches to show one shape

    def inputs_of(self, batch: Shape) -> ClipBytes:
        return ClipBytes(fixed=self._batch_bytes[batch] / batch.cuts)

    def outputs_of(self, batch: Shape) -> ClipBytes:
        return ClipBytes(fixed=self._output_bytes[batch] / batch.cuts)

    def update(self, given: Batch | Shape) -> None:
        batch = self._steps.on_device(given)
        size = self._batch_bytes[self.asked] = max(self._batch_bytes.get(self.asked, 0), _bytes_of(batch))
        steps = self._sizing.steps_for(self.asked.cuts)
        waiting = self._held(self._sizing.batches_alive(steps, self._sizing.setup.streams) - 1, size)
        self._held(steps, size)  # for a moment, while the Trainer fetches an update and still has the last
        self._steps.update(batch, holds_gradients=steps > 1)
        del waiting

    def evaluate(self, given: Batch | Shape) -> None:
        batch, sizing, setup = self._steps.on_device(given), self._sizing, self._sizing.setup
        alive = sizing.batches_alive(sizing.steps_for(self.last_update.cuts), setup.streams)
        held = self._held(alive, self._batch_bytes[self.last_update])
        held += self._held(sizing.batches_alive(1, setup.dev_streams) - 1, _bytes_of(batch))
        held += self._held(sizing.output_copies, self._output_bytes.get(self.asked, 0))  # known from the second run on
        size = _bytes_of(self._steps.evaluate(batch))
        self._output_bytes[self.asked] = max(self._output_bytes.get(self.asked, 0), size)

    def _held(self, count: int, size: int) -> list[torch.Tensor]:
        return [torch.empty(size, dtype=torch.uint8, device=self._steps.parts.device) for _ in range(count)]


class _Search:
    """From the fit's proposal, down where a run fails and up as far as the runs prove that there is room."""

    def __init__(
        self, prober: Prober, moments: _Moments, reach: Reach, curve: Curve, room: int, validation: bool = False
    ) -> None:
        self._prober, self._moments, self._reach, self._curve = prober, moments, reach, curve
        self._room, self._validation = room, validation
        self._spread = max(randomness(curve.measurements, curve.resident_bytes)[1], STEADY_SPREAD)
        self.most = 0  # no larger batch size can fit
        self.peak = cache(self._peak)

    def largest(self, size: int, growth: float, most: int, usable_size: Callable[[int], int]) -> Shape:
        reach, self.most, best = self._reach, most, 0
        sized_for = min(growth, reach.wanted) if size == 1 else reach.wanted
        while size > best:
            batch = reach.batch(size, sized_for)
            if self.peak(batch) <= self._room:
                best = size
                size = usable_size(min(int(size * self._spare(batch)), self.most)) if sized_for == reach.wanted else 0
            elif size > 1:
                self.most = size - 1
                size = usable_size(max(min(int(size * (self._spare(batch) or AFTER_FAILURE)), self.most), 1))
            elif sized_for > 1:
                sized_for = math.sqrt(sized_for) if sized_for > 1.1 else 1.0
            else:
                over = self.peak(batch) - self._room
                raise Shortfall(int(over if over < math.inf else (self._room - self._curve.resident_bytes) / 10))
        return self._grown(best, sized_for, growth)

    def _grown(self, size: int, growth: float, proposed: float) -> Shape:
        """For clips that were not scanned. No cost grows faster than the square of the sizes."""
        reach = self._reach
        for _ in range(MOST_GROWTHS):
            proven = (growth - 0.5) * math.sqrt(self._spare(reach.batch(size, growth))) + 0.5
            further = min(max(proven, proposed), reach.most)
            if further < min(1.02 * growth, reach.most) or further <= growth:
                break
            if self.peak(reach.batch(size, further)) <= self._room:
                growth = further
            elif proposed <= proven:
                break
            proposed = 1.0
        return reach.batch(size, growth)

    def _spare(self, batch: Shape) -> float:
        """How many times what this batch adds would fit; 0 if it ran out of memory."""
        resident = self._curve.resident_bytes
        return (self._room - resident) / max(self.peak(batch) - resident, 1)

    def _peak(self, batch: Shape) -> float:
        """With room for the spread between runs; infinite for a batch that failed."""
        curve, highest = self._curve, 0.0
        self._moments.asked = batch
        for shape in self._reach.shapes(batch) * (NOISY_RUNS if curve.noise > NOISY else RUNS):
            outcome = self._prober.run(shape, self._validation)
            if outcome.status in ("oom", "ceiling") and (outcome.status == "oom" or batch.cuts > 1):
                return math.inf
            self._prober.raise_failure(outcome)
            added = outcome.measurement.peak_bytes - curve.resident_bytes
            highest = max(highest, curve.resident_bytes + added * (1 + self._spread))
            if highest > self._room:
                break
        return highest


def _bytes_of(value: object) -> int:
    return sum(leaf.untyped_storage().nbytes() for _, leaf in leaves(value) if isinstance(leaf, torch.Tensor))
