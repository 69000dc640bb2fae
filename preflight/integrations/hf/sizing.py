"""A plan in the ``Trainer``'s terms: one batch size, which must hold for the longest clip and the longest labels.

The fit proposes the sizes here; ``trial.py`` runs them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from msgspec import Struct, structs

from preflight.corpus.corpus import Corpus
from preflight.errors import NothingFits
from preflight.integrations.hf.reach import Reach, furthest
from preflight.integrations.hf.setup import Arguments, Batching, TrainerSetup, setup_of, with_setup
from preflight.memory.curve import Curve
from preflight.memory.profile import Profile
from preflight.memory.shape import Shape
from preflight.planning import planner
from preflight.planning.capacity import Capacity
from preflight.planning.keep import KeepRule
from preflight.planning.plan import Plan
from preflight.units import format_bytes, format_seconds

SIZE, STEPS = "per_device_train_batch_size", "gradient_accumulation_steps"
EVAL_SIZE, EVAL_STEPS = "per_device_eval_batch_size", "eval_accumulation_steps"
MOST_GIVEN_UP = 0.02  # of the audio, to make room for the batches that wait
_COUNTED_HERE = ("waiting_batches", "accumulated_gradients")


class TrainerAnswer(Struct, frozen=True, kw_only=True):
    arguments: Arguments  # all that decides memory
    changes: Arguments  # those of them that the user has to set
    confirmed: bool  # a whole update and an evaluation batch were run with them
    largest_batch_size: int  # before it is rounded down to divide the effective batch
    effective_batch_size: int
    worst_batch: Shape
    peak_bytes: int  # upper bounds, with the batches that the Trainer fetches ahead
    worst_eval_batch: Shape
    eval_peak_bytes: int
    stored_output_bytes: int | None  # on the GPU without eval_accumulation_steps; None without a dev set
    keep: KeepRule
    eval_keep: KeepRule


@dataclass(frozen=True)
class Sizing:
    """What the Trainer holds on the GPU beside a step, and which batch sizes it can use."""

    plan: Plan

    @cached_property
    def setup(self) -> TrainerSetup:
        return setup_of(self.plan.profile)

    @cached_property
    def training(self) -> Reach:
        return Reach.of_training(self.plan)

    @cached_property
    def evaluation(self) -> Reach:
        return Reach.of_evaluation(self.plan)

    @property
    def room(self) -> int:
        budget = self.plan.budget
        return budget.usable_bytes + sum(item.bytes for item in budget.deductions if item.kind in _COUNTED_HERE)

    @property
    def clips_an_update(self) -> int | None:
        """On each GPU."""
        wanted = self.setup.effective_batch_size
        return wanted and math.ceil(wanted / self.plan.budget.world_size)

    def steps_for(self, size: int) -> int:
        each = self.clips_an_update
        return math.ceil(each / size) if each else self.plan.profile.model.accumulation_steps

    def usable_size(self, largest: int) -> int:
        """The size to train with, if none above this one fits."""
        if not (each := self.clips_an_update) or largest < 1:
            return largest
        size = max(cuts for cuts in range(1, min(largest, each) + 1) if each % cuts == 0)
        if 2 * size <= min(largest, each) and not self.setup.given:  # too much speed to give for the exact number
            return math.ceil(each / self.steps_for(largest))
        return size

    @cached_property
    def most_size(self) -> int:
        most = _most_cuts(self.plan, self.plan.profile, self.plan.request.max_batch_seconds)
        return min(most, self.setup.most_batch_size or most)

    @cached_property
    def most_eval_size(self) -> int:
        """A Trainer's own is never raised: without an attention mask, the batch size changes the WER."""
        given = int(self.setup.given.get(EVAL_SIZE, 0))
        return given or _most_cuts(self.plan.validation or self.plan, self.plan.profile.for_validation(), None)

    def batches_alive(self, steps: int, streams: bool) -> int:
        """The Trainer moves all the batches of an update to the GPU at once. Its loader holds one more on the host."""
        batches = steps + (self.plan.profile.device.kind == "cpu")
        # For a stream, accelerate sends the batches of all ranks to each, and keeps an epoch's first.
        return (batches + 1) * self.plan.budget.world_size if streams else batches

    @property
    def output_copies(self) -> int:
        """Each rank gathers the outputs of all. On a CPU, moving them to the host frees nothing."""
        ranks = self.plan.budget.world_size
        return self.setup.stores_outputs * ((ranks > 1) * (ranks + 1) + (self.plan.profile.device.kind == "cpu"))

    def beside_training(self, batch: Shape) -> int:
        steps, setup = self.steps_for(batch.cuts), self.setup
        gradients = (steps > 1 and not setup.holds_gradients) * self.plan.profile.model.gradient_bytes
        return (self.batches_alive(steps, setup.streams) - 1) * setup.inputs.of(batch) + gradients

    def beside_evaluation(self, batch: Shape, train: Shape) -> int:
        """It runs while the batches of the last update are alive."""
        setup = self.setup
        held = self.batches_alive(self.steps_for(train.cuts), setup.streams) * setup.inputs.of(train)
        queued = (self.batches_alive(1, setup.dev_streams) - 1) * setup.inputs.of(batch)
        return held + queued + self.output_copies * setup.outputs.of(batch)

    def training_peak(self, batch: Shape) -> int:
        """While the Trainer fetches an update it still has the last, which can be more than a step needs."""
        curve = self.plan.profile.train
        fetching = curve.resident_bytes + (self.steps_for(batch.cuts) + 1) * self.setup.inputs.of(batch)
        return max(_peak(curve, self.training.shapes(batch)), fetching) + self.beside_training(batch)

    def eval_peak(self, batch: Shape, train: Shape) -> int:
        curve = self.plan.profile.for_validation().train
        return _peak(curve, self.evaluation.shapes(batch)) + self.beside_evaluation(batch, train)

    def largest_size(self, clip: Shape | None = None) -> int:
        """By the fit; 1 even if that does not fit."""
        largest, each = clip or self.training.batch(1, self.training.wanted), self.clips_an_update

        def fits(cuts: int) -> bool:
            return self.training_peak(structs.replace(largest, cuts=cuts)) <= self.room

        # Accumulating costs memory, so a size that needs none can fit where a smaller one does not.
        return _largest(fits, self.most_size, each if each and each <= self.most_size and fits(each) else 1)

    def training_growth(self, size: int) -> float:
        reach = self.training
        return furthest(lambda growth: self.training_peak(reach.batch(size, growth)) <= self.room, reach.most)

    def eval_size_and_growth(self, train: Shape) -> tuple[int, float]:
        reach = self.evaluation

        def fits(cuts: int, growth: float) -> bool:
            return self.eval_peak(reach.batch(cuts, growth), train) <= self.room

        size = _largest(lambda cuts: fits(cuts, reach.wanted), self.most_eval_size)
        return size, furthest(lambda growth: fits(size, growth), reach.most)

    @cached_property
    def predicted(self) -> Batching:
        largest = self.largest_size()
        size = self.usable_size(largest)
        train = self.training.batch(size, self.training_growth(size))
        evaluation = self.evaluation.batch(*self.eval_size_and_growth(train))
        return Batching(
            train=train,
            accumulation_steps=self.steps_for(size),
            peak_bytes=self.training_peak(train),
            largest_batch_size=largest,
            evaluation=evaluation,
            eval_peak_bytes=self.eval_peak(evaluation, train),
        )

    @property
    def batching(self) -> Batching:
        return (self.setup.ran if self.plan.confirmed else None) or self.predicted

    @property
    def fits(self) -> bool:
        return max(self.batching.peak_bytes, self.batching.eval_peak_bytes) <= self.room

    def refusal(self) -> NothingFits:
        """For a plan whose longest clip fits alone, but not with what the Trainer holds beside it."""
        batching, seconds = self.batching, self.fitting_clip().seconds
        in_evaluation = batching.peak_bytes <= self.room < batching.eval_peak_bytes
        clip, needed = (
            (batching.evaluation, batching.eval_peak_bytes) if in_evaluation else (batching.train, batching.peak_bytes)
        )
        helps = ["a smaller effective batch (--effective-batch-size)"] * (batching.accumulation_steps > 1)
        if seconds < batching.train.seconds and not self.plan.profile.limits.pads_to_seconds:
            helps.append(f"leaving out clips over {seconds:g} s (--max-cut-seconds {seconds:g})")
        stage = "evaluation" if in_evaluation else "training"
        over = f"needs {format_bytes(needed)}" if needed > self.room else "runs out of memory"
        waits = f"The Trainer keeps all {batching.accumulation_steps} batches of an update on the GPU. "
        return NothingFits(
            f"Nothing fits: one clip of {format_seconds(clip.seconds)} {over} in {stage}, "
            f"and {format_bytes(self.room)} are free. {waits * (batching.accumulation_steps > 1)}"
            f"What would help: {'; '.join([*helps, 'a larger GPU'])}."
        )

    def fitting_clip(self) -> Shape:
        """The longest clip that trains alone, with what waits beside it."""
        seen = self.training.growth.seen

        def clip(hundredths: int) -> Shape:
            return Shape(1, hundredths / 100, math.ceil(seen.tokens * hundredths / 100 / seen.seconds))

        if self.training_peak(seen) <= self.room:
            return seen
        return clip(_largest(lambda count: self.training_peak(clip(count)) <= self.room, int(seen.seconds * 100)))


def answer(plan: Plan) -> TrainerAnswer:
    sizing = Sizing(plan)
    if not sizing.fits:
        raise sizing.refusal()
    setup, batching, dev = sizing.setup, sizing.batching, plan.validation
    sizes: Arguments = {
        SIZE: batching.train.cuts,
        STEPS: batching.accumulation_steps,
        EVAL_SIZE: batching.evaluation.cuts,
        EVAL_STEPS: 1,
    }
    measured: Arguments = {"predict_with_generate": True} if setup.beams else {}
    measured |= {"generation_num_beams": setup.beams} if setup.beams > 1 else {}
    measured |= {setup.precision: True} if setup.precision != "fp32" else {}
    measured |= {setup.checkpointing_argument: True} if setup.checkpointing else {}
    optimizer: Arguments = {"optim": setup.optimizer} if setup.optimizer else {}
    whole_dev = dev and Shape(dev.kept_cuts, dev.max_cut_seconds, dev.keep.max_cut_tokens)
    return TrainerAnswer(
        arguments=sizes | setup.sampling_arguments | measured | optimizer,
        changes=_changes(setup, sizes, measured | (optimizer if setup.optimizer != setup.default_optimizer else {})),
        confirmed=plan.confirmed and setup.ran is not None,
        largest_batch_size=batching.largest_batch_size,
        effective_batch_size=batching.train.cuts * batching.accumulation_steps * plan.budget.world_size,
        worst_batch=batching.train,
        peak_bytes=batching.peak_bytes,
        worst_eval_batch=batching.evaluation,
        eval_peak_bytes=batching.eval_peak_bytes,
        stored_output_bytes=2 * setup.outputs.of(whole_dev) if whole_dev else None,  # each append copies the store
        keep=sizing.training.rule(batching.train),
        eval_keep=sizing.evaluation.rule(batching.evaluation),
    )


def _changes(setup: TrainerSetup, sizes: Arguments, measured: Arguments) -> Arguments:
    if not setup.given:
        return sizes | measured
    changes = {name: value for name, value in sizes.items() if setup.given.get(name) != value}
    if not setup.stores_outputs:
        changes.pop(EVAL_STEPS, None)
    rebalances = setup.given.get("train_sampling_strategy") == "batch_rebalance"  # which makes batches of any size
    return changes | (setup.sampling_arguments if rebalances else {})


def stream_rule(plan: Plan, evaluation: bool) -> KeepRule:
    """For rows that may not be the planned ones: it ends where the planned batch size stops fitting."""
    sizing = Sizing(plan)
    reach, batching = sizing.evaluation if evaluation else sizing.training, sizing.batching
    batch = batching.evaluation if evaluation else batching.train
    if reach.is_open:
        return reach.rule(batch)

    def fits(growth: float) -> bool:
        grown = reach.batch(batch.cuts, growth)
        return (sizing.eval_peak(grown, batching.train) if evaluation else sizing.training_peak(grown)) <= sizing.room

    opened = reach.opened(1.0)
    return opened.rule(opened.batch(batch.cuts, furthest(fits, opened.most)))


def from_profile(
    corpus: Corpus, profile: Profile, memory: str | None, effective_batch_size: int | None, **plan_options: Any
) -> Plan:
    """:func:`preflight.plan`, with room for the batches that wait."""
    size = effective_batch_size or setup_of(profile).effective_batch_size
    profile = structs.replace(profile, model=structs.replace(profile.model, waiting_bytes=0))
    return with_room_to_wait(
        planner.plan(corpus, with_setup(profile, effective_batch_size=size), memory, **plan_options)
    )


def with_room_to_wait(plan: Plan, shortfall: int = 0) -> Plan:
    """The plan without the clips that fit alone, but not beside the rest of their update.

    :param shortfall: by how much a run has found the longest clip to be over.
    """
    first, whole = Sizing(plan), plan.kept_seconds
    for _ in range(8):
        sizing, model = Sizing(plan), plan.profile.model
        if sizing.fits and not shortfall:
            return plan
        if plan.corpus is None:
            break
        clip = sizing.fitting_clip()
        unfitted = sizing.training_peak(clip) - _peak(plan.profile.train, (clip,))
        beside = max(unfitted, sizing.beside_evaluation(sizing.evaluation.growth.seen, clip))
        waiting = max(beside, model.waiting_bytes + (shortfall or sizing.room // 100))
        profile = structs.replace(plan.profile, model=structs.replace(model, waiting_bytes=waiting))
        try:
            plan = planner.replan(plan, profile, plan.corpus, plan.validation.corpus if plan.validation else None)
        except NothingFits:
            break
        shortfall = 0
        if whole - plan.kept_seconds > MOST_GIVEN_UP * whole:
            break
    raise first.refusal()


def _peak(curve: Curve, shapes: tuple[Shape, ...]) -> int:
    return math.ceil(max(float(curve.upper_bytes(shape.cuts, shape.seconds, shape.tokens)) for shape in shapes))


def _most_cuts(plan: Plan, profile: Profile, max_batch_seconds: float | None) -> int:
    """The limits other than memory. Only in a mix or a sample can a batch hold more clips than were scanned."""
    unlimited = Capacity(profile, structs.replace(plan.budget, usable_bytes=2**62), max_batch_seconds)
    setup = setup_of(profile)
    asked = setup.most_batch_size or int(setup.given.get(SIZE, 0))
    clips = max(plan.kept_cuts, asked, *(bucket.batch_size for bucket in plan.buckets))
    return min(int(unlimited(plan.max_cut_seconds, plan.keep.max_cut_tokens)), clips)


def _largest(fits: Callable[[int], bool], most: int, least: int = 1) -> int:
    while least < most:
        middle = (least + most + 1) // 2
        least, most = (middle, most) if fits(middle) else (least, middle - 1)
    return least
