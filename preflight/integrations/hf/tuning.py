"""The ``Trainer``'s part in the pipeline: setting it up, confirming its arguments, and measuring remedies."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import numpy as np
from msgspec import structs

from preflight.corpus.corpus import Corpus
from preflight.corpus.hf_tokenizers import first_line
from preflight.corpus.tokenizers import Tokenizer
from preflight.errors import InputError, NothingFits
from preflight.integrations.hf import remedies, sizing, trial
from preflight.integrations.hf.reach import Growth, asked_limits, dev_is_open, dev_limits
from preflight.integrations.hf.setup import TrainerSetup, with_setup
from preflight.integrations.hf.steps import Steps, TrainerParts, configured
from preflight.memory.limits import Limits
from preflight.memory.profile import Remedy, Setup
from preflight.memory.shape import Shape
from preflight.planning.nothing_fits import OverBudget
from preflight.planning.plan import Plan
from preflight.planning.selection import Selection
from preflight.probing import ranks
from preflight.probing.explorer import Explorer
from preflight.probing.meter import DeviceName
from preflight.probing.prober import Prober, open_meter, probing
from preflight.probing.workload import Batches, Order, Workload

LITTLE = 4  # clips a batch; with fewer, the remedies are measured
BUCKET_RUNS = 38  # enough for plan.sampler to lose nothing, with steps left for the Trainer's own batches
USUAL_SHARE = 0.99  # of the clips; where nothing fits, one freak should not make every remedy look useless
MOST_TRIALS = 4
MOST_CLIPS = 256  # a remedy that gives this many has solved the problem


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainerWorkload(Workload):
    steps: Steps
    planned_runs: int | None = BUCKET_RUNS
    effective_batch_size: int | None = None
    measure_remedies: bool | None = None  # default: only where the largest batch size is below...
    little: int = LITTLE  # ...this, or nothing fits

    @property
    def parts(self) -> TrainerParts:
        return self.steps.parts

    @property
    def chosen(self) -> TrainerSetup:
        return self.steps.setup

    def with_steps(self, steps: Steps) -> TrainerWorkload:
        return dataclasses.replace(
            self,
            steps=steps,
            train_step=steps.train,
            eval_step=steps.evaluate,
            state=[steps.model, steps.optimizer, steps.scaler],
            setup=Setup.of("hf", steps.setup),
            variant=repr(steps.setup),
        )

    @contextmanager
    def changed(self, **changes: object) -> Iterator[TrainerWorkload]:
        """The same model with other fields of :class:`TrainerSetup`, for the length of the block."""
        setup = structs.replace(self.chosen, **changes)
        with configured(self.parts, setup):
            yield self.with_steps(Steps(self.parts, setup))

    def set_up_for(self, order: Order) -> AbstractContextManager[Workload]:
        size = self.effective_batch_size
        if size is not None and not (isinstance(size, int) and size > 0):
            raise InputError(f"effective_batch_size is {size!r}, expected the clips in one update.")
        changes: dict[str, object] = {"effective_batch_size": size}
        if order.corpus.is_sample:  # the Trainer cannot group a stream
            changes |= {"streams": True, "sampling_arguments": {}}
        if order.dev is not None and order.dev.is_sample:
            changes["dev_streams"] = True
        # Accumulating keeps gradients alive through the forward pass. The trial finds out if it can be done without.
        accumulates = (size or 1) > (order.world_size or ranks.world_size())
        return self.changed(**changes, holds_gradients=accumulates and self.accumulation_steps == 1)

    def corpora_to_probe(self, order: Order) -> tuple[Corpus, Corpus | None]:
        """The probes end at the longest clip that is kept, or that can come from rows which were not scanned."""
        kept, request = self._kept(order), order.request
        train = dataclasses.replace(order.corpus, seconds=np.where(kept, order.corpus.seconds, np.nan))
        dev, limits = order.dev or train, dev_limits(self.limits)
        if limits.max_cut_seconds and dev_is_open(self.chosen, limits, order.dev is not None):
            dev = _with_grown_clip(dev, Selection(dev).for_model(limits).require_some().kept, limits)
        if self.chosen.streams:
            train = _with_grown_clip(train, kept, asked_limits(self.limits, None, request.max_cut_seconds))
        return train, dev

    def confirmed(
        self, plan: Plan, confirm_buckets: Callable[[Plan], Plan], device: DeviceName, progress: bool
    ) -> Plan:
        shortfall = 0
        for _ in range(MOST_TRIALS):
            plan = structs.replace(plan, profile=with_setup(plan.profile, ran=None))
            with suppress(*[NothingFits] * (not shortfall)):  # the fit alone refuses nothing: a run may find room
                plan = sizing.with_room_to_wait(plan, shortfall)
            plan = confirm_buckets(plan)
            try:
                return trial.tried(plan, self, self.steps, device, progress)
            except trial.Shortfall as over:
                shortfall = max(over.bytes, 1)
        raise NothingFits(
            "Nothing fits: even one clip runs out of memory beside the other batches of its update. What would help: "
            "a smaller effective batch; shorter clips (max_cut_seconds); a larger GPU."
        )

    def with_remedies(self, plan: Plan, order: Order) -> Plan:
        answer = sizing.answer(plan)
        little = answer.largest_batch_size < min(self.little, sizing.Sizing(plan).most_size)
        if not (little if self.measure_remedies is None else self.measure_remedies):
            return plan
        measured = self._remedies(structs.replace(answer.worst_batch, cuts=1), order)
        return structs.replace(plan, profile=structs.replace(plan.profile, remedies=measured))

    def explained(self, error: OverBudget, order: Order) -> NothingFits:
        if self.measure_remedies is False or error.in_validation:
            return error
        clip, model, optimizer = self._largest_clip(order, USUAL_SHARE), error.model, self.chosen.optimizer or ""
        if self._largest_batch(clip, 1, order, "Measuring").batch_size:
            lighter = "fewer beams, or evaluating the loss alone" if self.chosen.beams else "shorter dev clips"
            return NothingFits(
                f"Nothing fits: one clip trains, but evaluating one does not. What would help: {lighter}."
            )
        if optimizer.startswith("adamw_torch") and "bit" not in optimizer:
            model = structs.replace(model, optimizer_bytes=2 * model.gradient_bytes)  # it never got to allocate them
        seconds = None if self.limits.pads_to_seconds else clip.seconds
        return OverBudget(model, error.budget, None, remedies=self._remedies(clip, order), seconds=seconds)

    def _kept(self, order: Order) -> np.ndarray:
        selection = Selection(order.corpus).within(order.request.min_cut_seconds, order.request.max_cut_seconds)
        return selection.for_model(self.effective_limits).require_some().kept

    def _largest_clip(self, order: Order, share: float = 1.0) -> Shape:
        seconds, kept = order.corpus.seconds, self._kept(order)
        kept &= seconds <= np.quantile(seconds[kept], share)
        return Shape(1, self.limits.pads_to_seconds or float(seconds[kept].max()), int(order.corpus.tokens[kept].max()))

    def _largest_batch(self, clip: Shape, most: int, order: Order, title: str) -> Remedy:
        """How many clips of this size fit, up to ``most``."""
        prober: Prober
        with probing(self, open_meter(self.parts.device, order.memory), title, order.progress) as prober:
            try:
                first = prober.warm_up(clip)
            except NothingFits:
                return Remedy(title, clip, 0)
            budget = prober.budget(order.world_size)
            explorer = Explorer(prober, usable := budget.usable_bytes)
            explorer.measurements.append(first.measurement)
            if first.measurement.peak_bytes < usable:
                explorer.explore([clip], clip, most)
        curve, setup = explorer.curve(), self.chosen
        size = min(int(curve.capacity(clip.seconds, clip.tokens, usable)), most)
        if size > 1:  # less the clips that the Trainer fetches ahead, so that it compares with the plan's own size
            ahead = max((setup.effective_batch_size or 0) // budget.world_size - size, 0)
            usable -= (ahead + size * (self.parts.device.type == "cpu")) * setup.inputs.of(clip)
            size = int(np.clip(curve.capacity(clip.seconds, clip.tokens, usable), 1, size))
        fastest = max(run.shape.cuts / run.step_seconds for run in explorer.measurements)
        return Remedy(title, clip, size, fastest * bool(size))

    def _remedies(self, clip: Shape, order: Order) -> tuple[Remedy, ...]:
        """Each remedy alone, and those that ran together; the largest batch first, and among equals the fastest."""

        def tried(name: str, changes: dict[str, object]) -> Remedy:
            try:
                with self.changed(**changes) as changed:
                    return changed._largest_batch(clip, MOST_CLIPS, order, name)
            except Exception as error:  # one remedy that this model cannot take says nothing of the others
                return Remedy(name, clip, 0, failure=f"{type(error).__name__} ({first_line(error.__cause__ or error)})")

        candidates = remedies.candidates(self.parts, self.chosen)
        found = [tried(name, changes) for name, changes in candidates.items()]
        working = [remedy.name for remedy in found if remedy.failure is None]
        if len(working) > 1:
            together = {field: value for name in working for field, value in candidates[name].items()}
            found.append(tried(" + ".join(working), together))
        return tuple(sorted(found, key=lambda remedy: (-remedy.batch_size, -remedy.clips_per_second)))


def workload_for(
    parts: TrainerParts,
    setup: TrainerSetup,
    name: str,
    tokenizer: Tokenizer,
    batches: Batches | None = None,
    eval_batches: Batches | None = None,
) -> TrainerWorkload:
    steps = Steps(parts, setup)
    workload = TrainerWorkload(
        steps.train,
        name=name,
        tokenizer=tokenizer,
        limits=parts.architecture.limits(),
        batches=batches,
        eval_batches=eval_batches,
        steps=steps,
    )
    return workload.with_steps(steps)


def _with_grown_clip(corpus: Corpus, kept: np.ndarray, limits: Limits) -> Corpus:
    seconds, tokens, repeats = corpus.seconds.copy(), corpus.tokens.copy(), corpus.repeats.copy()
    growth = Growth(Shape(1, float(seconds[kept].max()), int(tokens[kept].max())), limits)
    clip, row = growth.clip(growth.for_stream), np.flatnonzero(kept)[seconds[kept].argmax()]
    seconds[row], tokens[row], repeats[row] = clip.seconds, clip.tokens, 0
    return dataclasses.replace(corpus, seconds=seconds, tokens=tokens, repeats=repeats)
