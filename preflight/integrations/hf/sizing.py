"""A plan in the ``Trainer``'s terms: one batch size, which must hold for the longest clip and the longest labels."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache

from msgspec import Struct, structs

from preflight.integrations.hf.setup import Arguments, setup_of
from preflight.memory.curve import Curve
from preflight.memory.profile import Profile, Setup
from preflight.memory.shape import Shape
from preflight.planning.capacity import Capacity
from preflight.planning.keep import Ceiling, KeepRule
from preflight.planning.plan import Plan

STEADY = 0.005  # with more noise than this, a run says too little of the next one


class TrainerAnswer(Struct, frozen=True, kw_only=True):
    arguments: Arguments
    largest_batch_size: int  # before it is rounded down to divide the effective batch
    effective_batch_size: int
    worst_batch: Shape
    peak_bytes: int  # upper bounds, with the batches that the Trainer fetches ahead
    worst_eval_batch: Shape
    eval_peak_bytes: int
    stored_output_bytes: int | None  # on the card without eval_accumulation_steps; None without a dev set
    keep: KeepRule
    eval_keep: KeepRule


def with_effective_batch_size(profile: Profile, size: int) -> Profile:
    return structs.replace(profile, setup=Setup.of("hf", structs.replace(setup_of(profile), effective_batch_size=size)))


def accumulation_bytes(plan: Plan) -> int:
    """What the gradients of earlier batches add, unless the measurements or the budget have them already."""
    setup, model = setup_of(plan.profile), plan.profile.model
    return 0 if model.accumulation_steps > 1 or setup.holds_gradients else model.gradient_bytes


def answer(plan: Plan) -> TrainerAnswer:
    setup, ranks = setup_of(plan.profile), plan.budget.world_size
    largest, size, steps = training_sizes(plan, plan.keep)
    worst = _worst(plan.keep, size)
    # Evaluation runs while a step's batches are alive, and each rank gathers the outputs of all.
    held = _batches_alive(plan, steps) * setup.inputs.of(worst)
    dev = plan.validation or plan
    evaluation = plan.profile.for_validation()

    def eval_peak(cuts: int) -> int:
        batch = _worst(dev.keep, cuts)
        queued = (_batches_alive(plan, 1) - 1) * setup.inputs.of(batch)
        # On a CPU, moving a batch's outputs to the host frees nothing.
        gathered = ((ranks > 1) * (ranks + 1) + (plan.profile.device.kind == "cpu")) * setup.outputs.of(batch)
        return _peak(evaluation.train, dev.keep, cuts) + held + queued + gathered

    most = _most_cuts(dev, evaluation, dev.keep, None)
    eval_size = _largest(lambda cuts: eval_peak(cuts) <= plan.budget.usable_bytes, most)
    arguments: Arguments = {
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": steps,
        "per_device_eval_batch_size": eval_size,
        "eval_accumulation_steps": 1,
        **setup.sampling_arguments,
    }
    arguments |= {"predict_with_generate": True} if setup.beams else {}
    arguments |= {"generation_num_beams": setup.beams} if setup.beams > 1 else {}
    arguments |= {setup.precision: True} if setup.precision != "fp32" else {}
    arguments |= {setup.checkpointing_argument: True} if setup.checkpointing else {}
    arguments |= {"optim": setup.optimizer} if setup.optimizer else {}
    return TrainerAnswer(
        arguments=arguments,
        largest_batch_size=largest,
        effective_batch_size=size * steps * ranks,
        worst_batch=worst,
        peak_bytes=_training_peak(plan, plan.keep, size, steps),
        worst_eval_batch=_worst(dev.keep, eval_size),
        eval_peak_bytes=eval_peak(eval_size),
        # Every append copies the whole store.
        stored_output_bytes=2 * setup.outputs.of(_worst(dev.keep, dev.kept_cuts)) if plan.validation else None,
        keep=_as_filter(plan),
        eval_keep=_as_filter(plan.validation) if plan.validation else structs.replace(_as_filter(plan), frames=None),
    )


def worst_batches(plan: Plan) -> tuple[Shape, ...]:
    return plan.keep.bound([_worst(plan.keep, training_sizes(plan, plan.keep)[0])])


def training_sizes(plan: Plan, keep: KeepRule) -> tuple[int, int, int]:
    """The largest batch size that fits, the one to use, and its accumulation steps."""
    wanted, ranks = setup_of(plan.profile).effective_batch_size, plan.budget.world_size
    most = _most_cuts(plan, plan.profile, keep, plan.request.max_batch_seconds)
    each = wanted and math.ceil(wanted / ranks)

    def steps_for(cuts: int) -> int:
        return math.ceil(each / cuts) if each else plan.profile.model.accumulation_steps

    def fits(cuts: int) -> bool:
        return _training_peak(plan, keep, cuts, steps_for(cuts)) <= plan.budget.usable_bytes

    # Accumulating costs memory, so a size that needs none can fit where a smaller one does not.
    largest = _largest(fits, most, each if each and each <= most and fits(each) else 1)
    if not each:
        return largest, largest, steps_for(largest)
    size = max(cuts for cuts in range(1, min(largest, each) + 1) if each % cuts == 0)
    if 2 * size <= min(largest, each):  # too much speed to give for the exact number
        size = math.ceil(each / steps_for(largest))
    return largest, size, steps_for(size)


def _training_peak(plan: Plan, keep: KeepRule, cuts: int, steps: int) -> int:
    queued = (_batches_alive(plan, steps) - 1) * setup_of(plan.profile).inputs.of(_worst(keep, cuts))
    return _peak(plan.profile.train, keep, cuts) + queued + (steps > 1) * accumulation_bytes(plan)


def _batches_alive(plan: Plan, steps: int) -> int:
    """The Trainer moves all the batches of an update to the card at once. Its loader holds one more on the host."""
    batches = steps + (plan.profile.device.kind == "cpu")
    # For a stream, accelerate sends the batches of all ranks to each, and keeps an epoch's first.
    return (batches + 1) * plan.budget.world_size if setup_of(plan.profile).streams else batches


def _peak(curve: Curve, keep: KeepRule, cuts: int) -> int:
    return max(_bound(curve, shape) for shape in keep.bound([_worst(keep, cuts)]))


@lru_cache(maxsize=256)
def _bound(curve: Curve, shape: Shape) -> int:
    """The fit's, or what the runs themselves prove where that is less: the fit must serve every shape, and the
    Trainer needs only one, at which runs were made."""
    from preflight.memory.fitting import MARGIN, ProvenBound  # scipy is slow to import

    bound, resident = float(curve.upper_bytes(shape.cuts, shape.seconds, shape.tokens)), curve.resident_bytes
    evidence = ProvenBound(curve.measurements, resident)

    def proved(batch: Shape) -> float:
        return resident + (evidence.most_bytes(batch) - resident) * (1 + MARGIN)

    # An OOM that the runs would have ruled out shows that they prove too little here.
    is_sound = curve.noise < STEADY and all(proved(run.shape) >= run.peak_bytes for run in curve.failures)
    return math.ceil(min(bound, proved(shape)) if is_sound else bound)


def _most_cuts(plan: Plan, profile: Profile, keep: KeepRule, max_batch_seconds: float | None) -> int:
    """The limits other than memory. Only in a mix or a sample can a batch hold more clips than were scanned."""
    unlimited = Capacity(profile, structs.replace(plan.budget, usable_bytes=2**62), max_batch_seconds)
    clips = max(plan.kept_cuts, *(bucket.batch_size for bucket in plan.buckets))
    return min(int(unlimited(keep.max_cut_seconds, keep.max_cut_tokens)), clips)


def _worst(keep: KeepRule, cuts: int) -> Shape:
    return Shape(cuts, keep.max_cut_seconds, keep.max_cut_tokens)


def _largest(fits: Callable[[int], bool], most: int, least: int = 1) -> int:
    while least < most:
        middle = (least + most + 1) // 2
        least, most = (middle, most) if fits(middle) else (least, middle - 1)
    return least


def _as_filter(plan: Plan) -> KeepRule:
    """The plan's rule, widened where that costs nothing, so that resampling cannot push a clip past a limit."""
    limits, request, keep = plan.profile.limits.for_manifest(), plan.request, plan.keep
    longest = min(limits.max_cut_seconds or math.inf, request.max_cut_seconds or math.inf)

    def widened(ceiling: Ceiling) -> Ceiling:
        seconds = max(math.ceil(ceiling.max_seconds * 1000 + 0.5) / 1000, limits.pads_to_seconds or 0)
        return Ceiling(min(seconds, longest), ceiling.max_tokens)

    shortest = max(limits.min_cut_seconds, request.min_cut_seconds or 0) or min(keep.min_cut_seconds, 0.001)
    return structs.replace(keep, min_cut_seconds=shortest, ceilings=tuple(map(widened, keep.ceilings)))
