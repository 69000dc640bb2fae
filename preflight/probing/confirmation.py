"""``confirm``: a fit proposes, a run confirms."""

from __future__ import annotations

import random
from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Generic, TypeVar

import torch
from msgspec import structs

from preflight.corpus.corpus import Corpus
from preflight.errors import InputError
from preflight.memory.budget import budget_for
from preflight.memory.curve import Curve
from preflight.memory.fitting import MARGIN, NOISY
from preflight.memory.profile import Profile
from preflight.memory.shape import Shape
from preflight.notes import Note
from preflight.planning.capacity import Capacity
from preflight.planning.plan import Plan, PlannedData
from preflight.planning.planner import replan
from preflight.planning.trials import SPARE_RUNS, runs_for
from preflight.planning.verdict import Verdict
from preflight.probing import ranks
from preflight.probing.fragmentation import measure_fragmentation
from preflight.probing.meter import DeviceName
from preflight.probing.prober import Prober, open_meter, probing
from preflight.probing.witness import Witness
from preflight.probing.workload import Workload

MAX_ROUNDS = 10
USUAL_RUNS = 30  # a plan with fewer worst batches has its largest run again
LAST_RUNS = 6  # of the allowance, kept for cuts that no batch has covered when the rest is spent
AFTER_FRAGMENTING = 0.85  # of the room for a step is left after an OOM that its tensors do not explain

Proposal = TypeVar("Proposal", Plan, Verdict)


def confirm(
    plan: Plan,
    workload: Workload,
    *,
    corpus: Corpus | None = None,
    dev: Corpus | None = None,
    device: DeviceName | None = None,
    progress: bool = True,
) -> Plan:
    """Run batches until every one that the plan can make is at or below one that ran; shrink it where one fails.

    >>> preflight.confirm(preflight.plan(corpus, profile), workload).confirmed
    True

    :param corpus: and ``dev``; needed only to shrink a plan that was read from a file.
    :param device: default: where the workload's model is.
    """
    corpus = corpus or plan.corpus
    dev = dev or (plan.validation.corpus if plan.validation else None)

    def shrink(old: Plan, profile: Profile) -> Plan:
        if corpus is None or (plan.validation is not None and dev is None):
            raise InputError(
                "The plan does not hold here, and a plan read from a file needs its data to shrink. "
                "Pass corpus=preflight.scan(...), and dev= if it has a validation plan."
            )
        return replan(old, profile, corpus, dev)

    def confirm_buckets(proposal: Plan) -> Plan:
        return confirm_proposal(proposal, partial(shrink, proposal), workload, device, progress)

    validation = plan.validation and structs.replace(plan.validation, data=PlannedData(dev))
    with_data = structs.replace(plan, validation=validation, data=PlannedData(corpus))
    return workload.confirmed(with_data, confirm_buckets, device or _device_of(workload, plan.profile), progress)


def confirm_proposal(
    proposal: Proposal,
    propose: Callable[[Profile], Proposal],
    workload: Workload,
    device: DeviceName | None,
    progress: bool,
) -> Proposal:
    """``propose`` makes a new plan or verdict whenever a run contradicts the profile.

    A verdict is about the run as it is, so the allocator is left alone for one.
    """
    with ranks.together():
        meter = open_meter(device or _device_of(workload, proposal.profile), proposal.budget.card_bytes)
        proposal.profile.require_device(meter.device.type, torch.__version__)

    with probing(workload, meter, "Confirming", progress, keep_allocator=isinstance(proposal, Verdict)) as prober:
        ranks.require_same(proposal.corners, "plans")
        prober.warm_up(proposal.profile.train.measurements[0].shape)
        proposal.profile.require_model(prober.model().fingerprint, workload.name)
        return _Confirmation(prober, proposal, propose).finish()


class _Confirmation(Generic[Proposal]):
    """Only its own runs count, so that confirming again proves as much as the first time."""

    def __init__(self, prober: Prober, proposal: Proposal, propose: Callable[[Profile], Proposal]) -> None:
        self.prober: Prober = prober
        self.first: Profile = proposal.profile
        self._propose: Callable[[Profile], Proposal] = propose
        self.proposal: Proposal = self._for_this_device(proposal)
        profile, usable = self.proposal.profile, self.proposal.budget.usable_bytes
        self.train = Witness(prober, profile.train, usable, validation=False)
        self.validation = Witness(prober, profile.validation, usable, True) if profile.validation else self.train
        self.last_run = max(profile.planned_runs, len(self._waiting())) + SPARE_RUNS

    def finish(self) -> Proposal:
        held = False
        for number in range(MAX_ROUNDS):
            self._run_waiting(can_stop_early=number < 2 and isinstance(self.proposal, Plan))
            if number == 0 or not self._is_surprised():
                self._repeat_largest()
            if held := not self._is_surprised() and not self._waiting():
                break
            if self._is_surprised():
                # One more round may try new batches. After that, the plan keeps to those that have passed.
                self._propose_again(self._runs_left() - SPARE_RUNS if number == 0 else 0)

        first: Profile = self.first
        prober: Prober = self.prober
        proposal: Proposal = self.proposal
        calibration_steps = first.calibration_steps or first.steps
        profile = structs.replace(
            proposal.profile,
            train=_with_runs(proposal.profile.train, self.train),
            validation=proposal.profile.validation and _with_runs(proposal.profile.validation, self.validation),
            steps=calibration_steps + prober.steps,
            calibration_steps=calibration_steps,
            planned_runs=first.planned_runs,
            ooms=first.ooms + prober.ooms,
            notes=tuple(dict.fromkeys([*first.notes, *prober.notes])),
        )
        notes: list[Note] = [] if held else [Note("never_held", {"rounds": MAX_ROUNDS})]
        dev = proposal.validation
        dev = dev and structs.replace(dev, profile=profile.for_validation(), confirmed=held)
        return structs.replace(
            proposal, profile=profile, validation=dev, confirmed=held, notes=(*proposal.notes, *notes)
        )

    def _for_this_device(self, proposal: Proposal) -> Proposal:
        """Another process or allocator may have come since. The context grows a little with every new kernel."""
        profile, budget, device = proposal.profile, proposal.budget, self.prober.device()
        model = structs.replace(self.prober.model(), waiting_bytes=profile.model.waiting_bytes)
        if device.allocator == profile.device.allocator:
            device = structs.replace(device, fragmentation=profile.device.fragmentation)
        if device.kind == "cuda" and device.allocator == "default" and device.fragmentation is None:
            device = structs.replace(device, fragmentation=measure_fragmentation(self.prober, profile.train))
        now = budget_for(device, model, budget.card_bytes, budget.world_size, device.allocator)
        needs_other_advice = now.allocator == "default" != budget.allocator
        if now.usable_bytes >= 0.99 * budget.usable_bytes and not needs_other_advice:
            return proposal
        return self._propose(structs.replace(profile, device=device, model=model))

    def _waiting(self) -> list[tuple[Witness, Shape]]:
        """The batches still to run: the longest and the wordiest, under which all else falls, then in mixed order."""
        waiting: list[tuple[Witness, Shape]] = []
        for part, witness in ((self.proposal, self.train), (self.proposal.validation, self.validation)):
            if part is None:
                continue
            curve = structs.replace(part.profile.train, passed=witness.passed())
            capacity = Capacity(structs.replace(part.profile, train=curve), part.budget)
            shapes = [shape for owner, shape in waiting if owner is witness]
            known = len(shapes)
            for corners in _corner_groups(part):
                shapes += runs_for(corners, capacity, shapes)
            # A verdict can hold a cut that does not fit even alone, and says so.
            waiting += [(witness, s) for s in shapes[known:] if capacity.by_memory(s.seconds, s.tokens) > 0]
        random.Random(0).shuffle(waiting)
        for witness in (self.validation, self.train):
            for size in ("tokens", "seconds"):
                if own := [entry for entry in waiting if entry[0] is witness]:
                    top = max(own, key=lambda entry: getattr(entry[1], size))
                    waiting.insert(0, waiting.pop(waiting.index(top)))
        return waiting

    def _run_waiting(self, can_stop_early: bool) -> None:
        waiting = self._waiting()

        def has_spare_runs() -> bool:
            return self._runs_left() > len(waiting) + LAST_RUNS

        def must_stop() -> bool:
            return can_stop_early and self._is_surprised() and self._runs_left() <= LAST_RUNS + 2

        while waiting and not self._is_fragmented():
            witness, shape = waiting.pop(0)
            witness.settle(shape, has_spare_runs, must_stop)

    def _repeat_largest(self) -> None:
        """A random peak shows only in many runs. Their spread then counts, if the plan has not been in use yet."""
        train, first = self.train, self.first
        earlier = (first.steps - first.calibration_steps) * self.prober.runs // self.prober.steps
        wanted = min(max(USUAL_RUNS, earlier * bool(first.calibration_steps)), self.last_run - LAST_RUNS)
        largest = sorted(train.passed(), key=lambda shape: -float(train.curve.upper_bytes(*structs.astuple(shape))))
        for shape in cycle(largest[: max(len(largest) // 2, 1)]):
            if self.prober.runs >= wanted or self._is_surprised():
                break
            train.test(shape, lambda: True)
        if train.curve.noise > NOISY and not self.proposal.confirmed and not self._is_surprised():
            # A second fit always differs a little, and every batch has passed with room for the spread.
            curve, usable = train.explorer.curve(), (1 + MARGIN) * self.proposal.budget.usable_bytes
            if any(curve.upper_bytes(*structs.astuple(shape)) > usable for shape in self.proposal.corners):
                train.curve, train.surprised = curve, True

    def _propose_again(self, runs: int) -> None:
        profile, budget = self.proposal.profile, self.proposal.budget
        device = profile.device
        if self._is_fragmented():
            room = budget.usable_bytes + budget.fragmentation_bytes - profile.train.resident_bytes
            share = 1 - AFTER_FRAGMENTING * (1 - budget.fragmentation_bytes / room)
            device = structs.replace(device, allocator=budget.allocator, fragmentation=share)
        usable = budget_for(device, profile.model, budget.card_bytes, budget.world_size, budget.allocator).usable_bytes
        curves = {}
        for witness in (self.train, self.validation):
            witness.explorer.usable_bytes = min(usable, budget.usable_bytes)
            witness.surprised = witness.explorer.fragmented = False
            curves[witness] = structs.replace(witness.curve, passed=witness.passed())
        self.proposal = self._propose(
            structs.replace(
                profile,
                train=curves[self.train],
                validation=profile.validation and curves[self.validation],
                device=device,
                planned_runs=max(runs, 0),
            )
        )

    def _runs_left(self) -> int:
        return self.last_run - self.prober.runs

    def _is_surprised(self) -> bool:
        return self.train.surprised or self.validation.surprised

    def _is_fragmented(self) -> bool:
        return self.train.explorer.fragmented or self.validation.explorer.fragmented


def _corner_groups(part: Plan | Verdict) -> list[tuple[Shape, ...]]:
    """In the order in which the planner fitted each under the runs of those before."""
    if isinstance(part, Verdict):
        return [part.corners]
    advice = [level.corners for level in (part.flags, part.arguments) if level]
    return [tuple(bucket.shape for bucket in part.buckets), *advice, part.corners]


def _with_runs(curve: Curve, witness: Witness) -> Curve:
    runs = tuple(dict.fromkeys([*curve.measurements, *witness.explorer.measurements]))
    return structs.replace(curve, measurements=runs, passed=())


def _device_of(workload: Workload, profile: Profile) -> DeviceName:
    modules = (item for item in workload.state if isinstance(item, torch.nn.Module))
    devices = [parameter.device for module in modules for parameter in module.parameters()]
    if devices:
        return next((device for device in devices if device.type == profile.device.kind), devices[0])
    if profile.device.kind == "cuda" and ranks.world_size() == 1 and profile.device.index < torch.cuda.device_count():
        return f"cuda:{profile.device.index}"
    return profile.device.kind
