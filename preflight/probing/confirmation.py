"""``confirm``: a fit proposes, a run confirms."""

from __future__ import annotations

import heapq
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle
from typing import TypeVar

import torch
from msgspec import structs

from preflight.corpus.corpus import Corpus
from preflight.errors import InputError
from preflight.memory.budget import Budget, budget_for
from preflight.memory.curve import Curve, Measurement
from preflight.memory.fitting import NOISY
from preflight.memory.profile import Profile
from preflight.memory.shape import Shape
from preflight.notes import Note
from preflight.planning.plan import Plan, PlannedData
from preflight.planning.planner import replan
from preflight.planning.verdict import Verdict
from preflight.probing import ranks
from preflight.probing.explorer import Explorer
from preflight.probing.meter import DeviceName
from preflight.probing.prober import Prober, StepResult, open_meter, probing
from preflight.probing.workload import Workload

STEP_ALLOWANCE = 100  # for calibration and confirmation together, unless a failure calls for more
MOST_RUNS, FEWEST_RUNS = 32, 6
SECOND_ROUND_STEPS = 12  # kept back from the allowance
VALIDATION_EVERY = 5
MAX_ROUNDS = 10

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
    """Run the plan's worst batches in mixed order with a warm cache, and shrink it where one fails.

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
    """``propose`` makes a new plan or verdict whenever a run contradicts the profile."""
    profile: Profile = proposal.profile

    with ranks.together():
        meter = open_meter(device or _device_of(workload, profile), proposal.budget.card_bytes)
        profile.require_device(meter.device.type, torch.__version__)

    with probing(workload, meter, "Confirming", progress) as opened:
        prober: Prober = opened
        ranks.require_same(proposal.corners, "plans")
        prober.warm_up(profile.train.measurements[0].shape)
        profile.require_model(prober.model().fingerprint, workload.name)
        if _has_less_room(prober, proposal.budget):
            profile = structs.replace(profile, device=prober.device(), model=prober.model())
            proposal = propose(profile)

        usable = proposal.budget.usable_bytes
        train = Explorer(prober, usable, known=profile.train)
        validation = Explorer(prober, usable, True, profile.validation) if profile.validation else train
        last_step = STEP_ALLOWANCE - profile.steps - SECOND_ROUND_STEPS
        passed, held, refitted = 0, False, False
        for _ in range(MAX_ROUNDS):
            runs = max(MOST_RUNS - passed, FEWEST_RUNS)
            streak = _run_worst(proposal, proposal.corners, train, validation, runs, lambda: prober.steps >= last_step)
            passed += streak
            held = streak == runs
            # With random peaks, the runs so far have doubled what is known of their spread.
            if held and (proposal.confirmed or refitted or profile.train.noise <= NOISY):
                break
            curve, refitted = train.curve(), held or passed > MOST_RUNS // 2
            if held and all(curve.upper_bytes(*structs.astuple(shape)) <= usable for shape in proposal.corners):
                break
            held = False
            profile = structs.replace(profile, train=curve, validation=profile.validation and validation.curve())
            proposal = propose(profile)

        profile = structs.replace(
            profile,
            train=structs.replace(profile.train, measurements=_merged(profile.train, train)),
            validation=profile.validation
            and structs.replace(profile.validation, measurements=_merged(profile.validation, validation)),
            steps=profile.steps + prober.steps,
            ooms=profile.ooms + prober.ooms,
            notes=tuple(dict.fromkeys([*profile.notes, *prober.notes])),
        )
    notes: list[Note] = [] if held else [Note("never_held", {"rounds": MAX_ROUNDS})]
    dev_part = proposal.validation and structs.replace(proposal.validation, confirmed=held)
    return structs.replace(
        proposal, profile=profile, validation=dev_part, confirmed=held, notes=(*proposal.notes, *notes)
    )


def _device_of(workload: Workload, profile: Profile) -> DeviceName:
    modules = (item for item in workload.state if isinstance(item, torch.nn.Module))
    devices = [parameter.device for module in modules for parameter in module.parameters()]
    if devices:
        return next((device for device in devices if device.type == profile.device.kind), devices[0])
    if profile.device.kind == "cuda" and ranks.world_size() == 1 and profile.device.index < torch.cuda.device_count():
        return f"cuda:{profile.device.index}"
    return profile.device.kind


def _has_less_room(prober: Prober, budget: Budget) -> bool:
    """Whether another process or allocator has come since. The context grows a little with every new kernel."""
    now = budget_for(prober.device(), prober.model(), budget.card_bytes, budget.world_size)
    return now.usable_bytes < 0.99 * budget.usable_bytes


def _merged(curve: Curve, explorer: Explorer) -> tuple[Measurement, ...]:
    return tuple(dict.fromkeys([*curve.measurements, *explorer.measurements]))


def _run_worst(
    proposal: Plan | Verdict,
    corners: Sequence[Shape],
    train: Explorer,
    validation: Explorer,
    runs: int,
    is_spent: Callable[[], bool],
) -> int:
    """How many batches in a row stayed within their upper bound."""
    queues = [(train, proposal.profile.train, _least_certain_first(train, proposal, corners))]
    if proposal.validation is not None:
        curve = proposal.validation.profile.train
        queues.append(
            (validation, curve, _least_certain_first(validation, proposal.validation, proposal.validation.corners))
        )
    for count in range(runs):
        if count >= FEWEST_RUNS and is_spent():
            break
        explorer, curve, shapes = queues[-1] if count % VALIDATION_EVERY == 1 else queues[0]
        shape = next(shapes, None)
        if shape is None:
            continue
        # Where earlier runs say little, a batch that is sure to fit tests the fit first, without risking an OOM.
        safer = explorer.stepping_stone(shape)
        if (safer is not None and not _holds(explorer, curve, safer)) or not _holds(explorer, curve, shape):
            return count
    return runs


def _holds(explorer: Explorer, curve: Curve, shape: Shape) -> bool:
    """Where it does not, more runs tell a random peak, which can come at any shape, from a poor fit at this one."""

    def as_predicted(outcome: StepResult) -> bool:
        peak = outcome.measurement.peak_bytes
        headroom = curve.noise * (peak - curve.resident_bytes)
        return outcome.ok and peak + headroom <= float(curve.upper_bytes(*structs.astuple(outcome.measurement.shape)))

    outcome = explorer.run(shape)
    if as_predicted(outcome):
        return True
    # A failure gives no reading, so take one nearby; only if that is as predicted can the failure have been chance.
    smaller = structs.replace(shape, cuts=shape.cuts * 3 // 5)
    if outcome.ok or not smaller.cuts or as_predicted(explorer.run(smaller)):
        explorer.run(shape)
    return False


def _least_certain_first(explorer: Explorer, proposal: Plan | Verdict, corners: Sequence[Shape]) -> Iterator[Shape]:
    """The corner that the runs so far say least about; once all are accounted for, the largest, again and again."""
    curve = proposal.profile.train
    peaks = {shape: float(curve.upper_bytes(*structs.astuple(shape))) for shape in corners}
    fitting = [shape for shape in corners if peaks[shape] <= proposal.budget.usable_bytes]
    evidence = explorer.evidence()
    queue = sorted((-evidence.most_bytes(shape), shape) for shape in fitting)
    while queue and -queue[0][0] > proposal.budget.usable_bytes:
        # A bound only falls as runs are added, so only the top of the queue needs another look.
        shape = heapq.heappop(queue)[1]
        bound = evidence.most_bytes(shape)
        if bound <= proposal.budget.usable_bytes:
            continue
        if queue and bound < -queue[0][0]:
            heapq.heappush(queue, (-bound, shape))
        else:
            yield shape
            evidence = explorer.evidence()
    largest = sorted(fitting, key=lambda shape: -peaks[shape])[: max(len(fitting) // 2, 1)]
    random.Random(0).shuffle(largest)
    yield from cycle(largest)
