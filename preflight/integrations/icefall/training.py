"""The calls for a recipe's ``train.py``. Under DDP, make them on every rank."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from preflight import checking
from preflight.corpus.corpus import Corpus
from preflight.corpus.lazy import AnyOrder
from preflight.corpus.lhotse_internals import parts_of
from preflight.corpus.scanner import scan
from preflight.errors import InputError, ProfileMismatch, UnsafeSettings
from preflight.integrations.icefall import samplers
from preflight.integrations.icefall.advice import RecipeAdvice
from preflight.integrations.icefall.filtering import scan_for_verdict
from preflight.integrations.icefall.steps import RecipeSteps
from preflight.integrations.icefall.text import caching_words
from preflight.planning.plan import Plan
from preflight.planning.settings import SamplerSettings
from preflight.planning.verdict import Verdict, judge
from preflight.probing import ranks
from preflight.probing.confirmation import confirm
from preflight.probing.snapshot import Snapshot
from preflight.probing.stages import run
from preflight.probing.workload import Workload
from preflight.report import verdict_text
from preflight.report.log_text import plan_in_use
from preflight.samplers import loaders
from preflight.samplers.cut_sampler import PlanSampler
from preflight.units import parse_bytes

logger = logging.getLogger("preflight")

PLAN_FILE = "preflight-plan.json"


def check(
    model: Any,
    train_dl: Any,
    optimizer: Any,
    sp: Any = None,
    params: Any = None,
    spec_augment: Any = None,
    *,
    compute_loss: Callable[..., Any],
    valid_dl: Any = None,
    memory: str | int | None = None,
    **others: Any,
) -> Verdict:
    """In place of ``scan_pessimistic_batches_for_oom``: raise UnsafeSettings if any epoch can run out of memory.

    :param valid_dl: judge validation too.
    :param memory: act as if the card had this size.
    :param others: further arguments of ``compute_loss``, such as ``graph_compiler``.
    """
    values = {
        "model": model,
        "optimizer": optimizer,
        "sp": sp,
        "params": params,
        "spec_augment": spec_augment,
        **others,
    }
    with ranks.together():
        if isinstance(loaders.sampler_of(train_dl), PlanSampler):
            raise InputError(
                "This is preflight's own sampler, whose plan is confirmed when it is made. Drop the check."
            )
        settings, dev_settings = (
            None if loader is None else samplers.settings_of(loaders.sampler_of(loader), ranks.world_size())
            for loader in (train_dl, valid_dl)
        )
        steps, workload, corpus, dev = _prepare(compute_loss, values, train_dl, None, valid_dl, settings)
    assert settings is not None
    verdict = checking.check(
        corpus,
        workload,
        settings,
        steps.device,
        memory,
        dev=dev,
        dev_settings=dev_settings,
        replay_epochs=0,
        progress=False,
    )
    flag = params.get("max_duration")
    if flag is not None and settings.max_duration not in (None, flag):
        message = "The sampler's max_duration is %s, not the %s of --max-duration: a resume restores the checkpoint's."
        logger.warning(message, settings.max_duration, flag)
    text = verdict_text.as_text(verdict, RecipeAdvice)
    if not verdict.safe:
        logger.error("%s", text)
        raise UnsafeSettings(text)
    logger.info("%s", text)
    return verdict


def sampler(
    model: Any,
    train_dl: Any = None,
    optimizer: Any = None,
    sp: Any = None,
    params: Any = None,
    spec_augment: Any = None,
    *,
    compute_loss: Callable[..., Any],
    cuts: Any = None,
    valid_dl: Any = None,
    state: dict[str, Any] | None = None,
    memory: str | int | None = None,
    max_batch_seconds: float | None = None,
    **others: Any,
) -> PlanSampler:
    """Plan for this model and card, and return the plan's sampler over the cuts of ``train_dl``.

    The plan is saved in ``params.exp_dir``, and a resume confirms and reuses it, so that it continues exactly.

    :param cuts: the CutSet, if there is no ``train_dl`` yet. Transforms that lengthen cuts are then unknown.
    :param valid_dl: its sampler's ``max_duration`` is lowered if it is unsafe.
    :param state: the checkpoint's sampler state, when resuming.
    :param max_batch_seconds: a cap on padded audio a batch, to keep a learning-rate schedule.
    """
    values = {
        "model": model,
        "optimizer": optimizer,
        "sp": sp,
        "params": params,
        "spec_augment": spec_augment,
        **others,
    }
    with ranks.together():
        if (train_dl is None) == (cuts is None):
            raise InputError("Give either train_dl, or the CutSet as cuts=.")
        stock = None if train_dl is None else loaders.sampler_of(train_dl)
        steps, workload, corpus, dev = _prepare(compute_loss, values, train_dl, cuts, valid_dl)
        path = Path(params["exp_dir"], PLAN_FILE) if "exp_dir" in params else None
        saved = Plan.from_file(path) if state and "preflight" in state and path and path.is_file() else None

    plan = _confirmed_again(ranks.gather(saved)[0], workload, corpus, dev, memory, max_batch_seconds) or run(
        corpus, workload, steps.device, memory, dev=dev, max_batch_seconds=max_batch_seconds, progress=False
    )
    with ranks.together():
        if dev is not None:
            _make_validation_safe(plan, dev, loaders.sampler_of(valid_dl))
        if stock is None:
            result = plan.sampler(cuts, shuffle=bool(params.get("shuffle", True)), tokenizer=workload.tokenizer)
        else:
            result = loaders.sampler_like(plan, stock, workload.tokenizer)
        if state is not None:
            result.load_state_dict(state)
        if path is not None and ranks.rank() == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
            plan.to_file(path)
    _log_plan(plan, corpus, result)
    return result


def _prepare(
    compute_loss: Callable[..., Any],
    values: dict[str, Any],
    train_dl: Any,
    cuts: Any,
    valid_dl: Any,
    judged: SamplerSettings | None = None,
) -> tuple[RecipeSteps, Workload, Corpus, Corpus | None]:
    steps = RecipeSteps("this recipe", compute_loss, values)
    workload = steps.workload([] if train_dl is None else loaders.transforms_of(train_dl))
    source = AnyOrder(cuts) if train_dl is None else loaders.source_of(loaders.sampler_of(train_dl))
    with _random_state_kept(steps), caching_words(steps.tokenizer, values["sp"]):
        if judged is None:
            corpus = scan(source, workload=workload, progress=False)
        else:
            corpus = scan_for_verdict(source, workload, judged)
        if valid_dl is None:
            return steps, workload, corpus, None
        dev_source = loaders.source_of(loaders.sampler_of(valid_dl))
        return steps, workload, corpus, scan(dev_source, workload=workload, progress=False)


@contextmanager
def _random_state_kept(steps: RecipeSteps) -> Iterator[None]:
    snapshot = Snapshot(steps.device)  # a filter or a lazy shuffle may draw from the global generators
    try:
        yield
    finally:
        snapshot.restore()


def _confirmed_again(
    plan: Plan | None,
    workload: Workload,
    corpus: Corpus,
    dev: Corpus | None,
    memory: str | int | None,
    max_batch_seconds: float | None,
) -> Plan | None:
    """The saved plan, if it is for this request and still matches the model and the card."""
    if plan is None or plan.request.max_batch_seconds != max_batch_seconds:
        return None
    same_memory = memory is None or parse_bytes(memory) == plan.budget.card_bytes
    if same_memory and plan.budget.world_size == ranks.world_size() and (dev is None) == (plan.validation is None):
        with suppress(ProfileMismatch):
            return confirm(plan, workload, corpus=corpus, dev=dev, progress=False)
    return None


def _make_validation_safe(plan: Plan, dev: Corpus, stock: Any) -> None:
    settings = samplers.settings_of(stock, ranks.world_size())
    verdict = judge(dev, plan.profile.for_validation(), settings, plan.budget.card_bytes)
    if verdict.safe:
        return
    nearest = verdict.nearest
    if nearest is None or nearest.needs_filter:
        raise UnsafeSettings(f"Validation can run out of memory.\n{verdict_text.as_text(verdict)}")
    limits = parts_of(stock).limits
    limits.max_duration, limits.max_cuts = nearest.settings.max_duration, nearest.settings.max_cuts
    logger.warning(
        "Validation could run out of memory, and now uses %s.", verdict_text.describe_settings(nearest.settings)
    )


def _log_plan(plan: Plan, corpus: Corpus, result: PlanSampler) -> None:
    schedules = f"Schedules should count each as max_duration {result.equivalent_max_duration}."
    logger.log(logging.WARNING if plan.dropped else logging.INFO, "%s", plan_in_use(plan, corpus, [schedules]))
