"""``preflight check --batch-size``: whether a ``Trainer``'s own settings hold."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, cast

from msgspec import Struct, structs

from preflight.corpus.corpus import Corpus
from preflight.errors import InputError
from preflight.integrations.hf.advice import TrainerAdvice, other_rates
from preflight.integrations.hf.setup import Arguments, setup_of, with_setup
from preflight.integrations.hf.sizing import EVAL_SIZE, EVAL_STEPS, SIZE, STEPS, Sizing, from_profile
from preflight.memory.profile import Profile
from preflight.memory.shape import Shape
from preflight.planning.plan import Plan, Request
from preflight.planning.verdict import ASKED_FOR
from preflight.report import wording
from preflight.report.invocation import Invocation
from preflight.report.recommendation import Recommendation
from preflight.units import format_bytes, format_seconds, plural

if TYPE_CHECKING:
    from preflight.integrations.hf.tuning import TrainerWorkload
    from preflight.probing.workload import Workload


class TrainerSettings(Struct, frozen=True, kw_only=True):
    batch_size: int
    accumulation_steps: int | None = None
    eval_batch_size: int = 8  # the Trainer's default
    eval_accumulation_steps: int | None = None
    filtered: bool = False  # the datasets have been through the filter that scan prints


class TrainerVerdict(Struct, frozen=True, kw_only=True):
    settings: TrainerSettings
    problems: tuple[str, ...]  # kinds
    plan: Plan  # the nearest that holds

    @property
    def safe(self) -> bool:
        return not self.problems

    @property
    def profile(self) -> Profile:
        """Without what was being judged, so that it can be saved and planned from."""
        return with_setup(self.plan.profile, given={}, most_batch_size=None, effective_batch_size=None, ran=None)


def require_trainer(model: Workload | Profile | None) -> TrainerWorkload | Profile:
    if model is None or model.setup is None or model.setup.framework != "hf":
        raise InputError("--batch-size is for a Trainer. Add --model hf:NAME, or judge a sampler with --max-cuts N.")
    return cast("TrainerWorkload | Profile", model)


def judge(
    corpus: Corpus,
    dev: Corpus | None,
    model: TrainerWorkload | Profile,
    settings: TrainerSettings,
    request: Request,
    device: str,
    memory: str | None,
    world_size: int | None,
) -> TrainerVerdict:
    own_steps = model.model.accumulation_steps if isinstance(model, Profile) else model.accumulation_steps
    size, steps = settings.batch_size, settings.accumulation_steps or own_steps
    given: Arguments = {SIZE: size, STEPS: steps, EVAL_SIZE: settings.eval_batch_size}
    given |= {EVAL_STEPS: settings.eval_accumulation_steps} if settings.eval_accumulation_steps else {}
    world_size = world_size or 1
    asked = {"given": given, "most_batch_size": size}
    request = structs.replace(request, keep_broken_cuts=not settings.filtered)
    options = {"dev": dev, "world_size": world_size, **structs.asdict(request)}
    if isinstance(model, Profile):
        plan = from_profile(corpus, with_setup(model, **asked), memory, size * steps * world_size, **options)
    else:
        from preflight.probing.stages import run

        with model.changed(**asked) as judged:
            judged = replace(judged, effective_batch_size=size * steps * world_size, measure_remedies=False)
            plan = run(corpus, judged, device, memory, **options)
    return TrainerVerdict(settings=settings, problems=_problems(plan, settings), plan=plan)


def _problems(plan: Plan, settings: TrainerSettings) -> tuple[str, ...]:
    answer, dev = plan.for_trainer(), plan.validation

    def needs_filter(part: Plan | None) -> bool:
        if part is None or part.corpus is None or settings.filtered:
            return False
        return any(found.kind not in ASKED_FOR for found in part.dropped) or not part.corpus.valid.all()

    found = {
        "batch_too_large": answer.worst_batch.cuts < settings.batch_size,
        "clips_fail": needs_filter(plan) or setup_of(plan.profile).streams and not settings.filtered,
        "dev_clips_fail": needs_filter(dev),
        "eval_batch_too_large": dev is not None and answer.worst_eval_batch.cuts < settings.eval_batch_size,
        "outputs_pile_up": dev is not None
        and _piled_bytes(plan, settings) + answer.eval_peak_bytes > Sizing(plan).room,
        "other_sampling_rate": bool(other_rates(plan)),
    }
    return tuple(kind for kind, is_found in found.items() if is_found)


def _piled_bytes(plan: Plan, settings: TrainerSettings) -> int:
    dev = plan.validation
    if dev is None or settings.eval_accumulation_steps == 1:
        return 0
    clips = (settings.eval_accumulation_steps or dev.kept_cuts) * settings.eval_batch_size * plan.budget.world_size
    stored = Shape(min(clips, dev.kept_cuts), dev.max_cut_seconds, dev.keep.max_cut_tokens)
    return 2 * setup_of(plan.profile).outputs.of(stored)


def recommendation(verdict: TrainerVerdict, invocation: Invocation) -> Recommendation:
    """``invocation`` is the scan of the same data and model."""
    plan, settings = verdict.plan, verdict.settings
    effective = {"--effective-batch-size": str(setup_of(plan.profile).effective_batch_size)}
    advice = TrainerAdvice(plan, None, invocation.with_options({**effective, "--accumulation-steps": None}))
    answer, steps = advice.answer, int(advice.setup.given[STEPS])
    what = f"batch size {settings.batch_size}" + f" with {plural(steps, 'accumulation step')}" * (steps > 1)
    source = "" if answer.confirmed else " Predicted from the profile; no batch was run."
    text = f"{'Safe' if verdict.safe else 'Unsafe'}: {what}, for {wording.subject(plan.profile, plan.budget)}.{source}"
    room, clip = format_bytes(advice.sizing.room), answer.worst_batch
    causes = {
        "batch_too_large": f"{settings.batch_size} clips of {format_seconds(clip.seconds)} and {clip.tokens} labels do "
        f"not fit in {room}. Such a batch can come at any step.",
        "clips_fail": "Some clips are more than the model or the GPU can take. Once you filter them, add --filtered.",
        "dev_clips_fail": "Some dev clips are more than the model or the GPU can take.",
        "eval_batch_too_large": f"Evaluation does not fit in batches of {settings.eval_batch_size}.",
        "outputs_pile_up": f"With compute_metrics, evaluation keeps up to {format_bytes(_piled_bytes(plan, settings))} "
        "of logits on the GPU.",
        "other_sampling_rate": "The audio is not at the model's rate. If you resample it, add --option resamples=true.",
    }
    sharing = wording.sharing_sentences(plan.budget)
    evaluation = (
        advice.validation_sentence() if plan.validation else "Evaluation is unchecked. To check it, give --dev."
    )
    if verdict.safe:
        peak = f"The worst batch, {clip}, needs up to {format_bytes(answer.peak_bytes)} of {room}."
        return Recommendation(
            state="safe",
            verdict=text,
            causes=(*sharing, peak),
            steps=tuple(advice.allocator_steps()),
            notes=(evaluation,),
        )
    return Recommendation(
        state="unsafe",
        verdict=text,
        causes=(*sharing, *(causes[kind] for kind in verdict.problems)),
        steps=advice.ranked[0].steps,
        left_out=advice.left_out(),
        notes=(evaluation,),
    )
