"""The calls for a recipe's ``train.py``. Under DDP, make them on every rank."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lhotse.cut import Cut
from lhotse.dataset.dataloading import resolve_seed
from lhotse.dataset.sampling.base import CutSampler
from torch.utils.data import DataLoader

from preflight import checking
from preflight.corpus.corpus import Corpus
from preflight.errors import InputError, ProfileMismatch, UnsafeSettings
from preflight.integrations.icefall.advice import RecipeAdvice
from preflight.integrations.icefall.data_module import trims_batches
from preflight.integrations.icefall.live import LiveRecipe, Loader, ValidLoaders
from preflight.integrations.icefall.samplers import settings_of
from preflight.integrations.icefall.steps import NO_TRIMMING
from preflight.planning.plan import Plan
from preflight.planning.verdict import Verdict, with_checkpoint_fault
from preflight.probing import ranks
from preflight.probing.confirmation import confirm
from preflight.probing.stages import run
from preflight.probing.workload import Workload
from preflight.report import verdict_text
from preflight.report.log_text import plan_in_use
from preflight.samplers import loaders
from preflight.samplers.cut_sampler import PlanSampler
from preflight.samplers.losses import MAX_LOSS, require_small_loss
from preflight.units import parse_bytes

logger = logging.getLogger("preflight")

PLAN_FILE = "preflight-plan.json"

Params = MutableMapping[str, Any]  # the recipe's AttributeDict
ComputeLoss = Callable[..., Sequence[Any]]  # the loss comes first


def check(
    model: torch.nn.Module,
    train_dl: Loader,
    optimizer: torch.optim.Optimizer,
    sp: object = None,
    params: Params | None = None,
    spec_augment: torch.nn.Module | None = None,
    *,
    compute_loss: ComputeLoss,
    valid_dl: ValidLoaders = None,
    memory: str | int | None = None,
    **others: object,
) -> Verdict:
    """In place of ``scan_pessimistic_batches_for_oom``: raise UnsafeSettings if any epoch can crash or skip much data.

    >>> preflight.icefall.check(model, train_dl, optimizer, sp, params, compute_loss=compute_loss).safe
    True

    :param valid_dl: judge validation too: one loader, or a list or dict of them.
    :param memory: act as if the GPU had this size.
    :param others: further arguments of ``compute_loss``, such as ``graph_compiler``.
    """
    values = {"model": model, "optimizer": optimizer, "sp": sp, "params": params, "spec_augment": spec_augment}
    with ranks.together():
        if isinstance(loaders.sampler_of(train_dl), PlanSampler):
            raise InputError(
                "This is preflight's own sampler, whose plan is confirmed when it is made. Drop the check."
            )
        recipe = LiveRecipe(compute_loss, values | others, train_dl, None, valid_dl)
        settings, *dev_settings = (
            settings_of(loaders.sampler_of(loader), ranks.world_size()) for loader in (train_dl, *recipe.valid_dls)
        )
    _require_one_seed(loaders.sampler_of(train_dl))
    corpus, dev = recipe.scan(settings)
    verdict = checking.check(
        corpus,
        recipe.workload,
        settings,
        recipe.steps.device,
        memory,
        dev=dev,
        dev_settings=dev_settings or None,
        replay_epochs=0,
        progress=False,
    )
    verdict = with_checkpoint_fault(verdict, [recipe.source.cuts])
    flag = (params or {}).get("max_duration")
    if flag is not None and settings.max_duration not in (None, flag):
        message = "The sampler's max_duration is %s, not the %s of --max-duration: a resume restores the checkpoint's."
        logger.warning(message, settings.max_duration, flag)
    text = verdict_text.as_text(verdict, RecipeAdvice)
    if not verdict.safe:
        logger.error("%s", text)
        raise UnsafeSettings(text)
    logger.log(logging.WARNING if verdict.notes else logging.INFO, "%s", text)
    return verdict


def sampler(
    model: torch.nn.Module,
    train_dl: Loader | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    sp: object = None,
    params: Params | None = None,
    spec_augment: torch.nn.Module | None = None,
    *,
    compute_loss: ComputeLoss,
    cuts: Iterable[Cut] | None = None,
    valid_dl: ValidLoaders = None,
    state: Mapping[str, Any] | None = None,
    memory: str | int | None = None,
    max_batch_seconds: float | None = None,
    max_loss: float = MAX_LOSS,
    **others: object,
) -> PlanSampler:
    """Plan for this model and GPU, and return the plan's sampler over the cuts and weights of ``train_dl``.

    >>> sampler = preflight.icefall.sampler(model, train_dl, optimizer, sp, params, compute_loss=compute_loss)
    >>> train_dl = preflight.icefall.with_sampler(train_dl, sampler)

    The plan is saved in ``params.exp_dir``, and a resume confirms and reuses it, so that it continues exactly.

    :param cuts: the CutSet, if there is no ``train_dl`` yet. Transforms that lengthen cuts are then unknown.
    :param valid_dl: one DataLoader, or a list or dict of them. Each is given planned batches, in place.
    :param state: the checkpoint's sampler state, when resuming.
    :param max_batch_seconds: a cap on padded audio a batch, to keep a learning-rate schedule.
    :param max_loss: raise UnsafeSettings if the plan leaves out more than this share of the hours.
    """
    values = {"model": model, "optimizer": optimizer, "sp": sp, "params": params, "spec_augment": spec_augment}
    with ranks.together():
        if (train_dl is None) == (cuts is None):
            raise InputError("Give either train_dl, or the CutSet as cuts=.")
        recipe = LiveRecipe(compute_loss, values | others, train_dl, cuts, valid_dl)
        assert params is not None  # the recipe's steps need them
        if not all(isinstance(loader, DataLoader) for loader in recipe.valid_dls):
            raise InputError("valid_dl must be the DataLoader, not its sampler: it is given planned batches.")
        if trims_batches(compute_loss):
            _stop_trimming(params)
        path = Path(params["exp_dir"], PLAN_FILE) if "exp_dir" in params else None
        saved = Plan.from_file(path) if state and "preflight" in state and path and path.is_file() else None
    corpus, dev = recipe.scan()
    workload, stock = recipe.workload, recipe.stock
    saved, seed = ranks.gather((saved, getattr(stock, "seed", 0)))[0]
    plan = _confirmed_again(saved, workload, corpus, dev, memory, max_batch_seconds) or run(
        corpus, workload, recipe.steps.device, memory, dev=dev, max_batch_seconds=max_batch_seconds, progress=False
    )
    with ranks.together():
        require_small_loss(plan, max_loss)
        if plan.validation is not None:
            require_small_loss(plan.validation, max_loss, "Validation")
            for loader in recipe.valid_dls:
                planned = loaders.sampler_like(plan.validation, loaders.sampler_of(loader), workload.tokenizer)
                loader.__dict__.update(vars(loaders.with_sampler(loader, planned)))
        if stock is None:
            result = plan.sampler(recipe.source.cuts, bool(params.get("shuffle", True)), tokenizer=workload.tokenizer)
        else:
            result = loaders.sampler_like(plan, stock, workload.tokenizer)
        if result.world_size > 1 and isinstance(seed, int):
            result.seed = seed  # rank 0's, since ranks with seeds of their own would lose cuts
        if state is not None:
            result.load_state_dict(state)
        if path is not None and ranks.rank() == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
            plan.to_file(path)
    _log_plan(plan, corpus, result)
    return result


def _require_one_seed(stock: CutSampler) -> None:
    """Each rank makes all batches and keeps its own, so with different seeds many cuts are in nobody's."""
    if len(set(ranks.gather(resolve_seed(stock.seed)))) > 1 and stock.world_size > 1:
        raise UnsafeSettings(
            f"The sampler's seed, {stock.seed!r} here, differs between the ranks, so each epoch would skip a quarter "
            "of the cuts or more. Give every rank the same number as seed."
        )


def _stop_trimming(params: Params) -> None:
    if "allowed_excess_duration_ratio" not in params:
        raise InputError(
            "compute_loss calls filter_uneven_sized_batch, which would drop cuts from the plan's batches. "
            "They all fit, so remove that call."
        )
    params["allowed_excess_duration_ratio"] = NO_TRIMMING
    logger.info("filter_uneven_sized_batch is switched off: every planned batch fits, and it would drop cuts.")


def _confirmed_again(
    plan: Plan | None,
    workload: Workload,
    corpus: Corpus,
    dev: Corpus | None,
    memory: str | int | None,
    max_batch_seconds: float | None,
) -> Plan | None:
    """The saved plan, if it is for these cuts and this request, and still matches the model and the GPU."""
    if plan is None or plan.request.max_batch_seconds != max_batch_seconds:
        return None
    if plan.kept_cuts + sum(found.count for found in plan.dropped) != corpus.valid.sum():
        return None
    same_memory = memory is None or parse_bytes(memory) == plan.budget.card_bytes
    if same_memory and plan.budget.world_size == ranks.world_size() and (dev is None) == (plan.validation is None):
        with suppress(ProfileMismatch):
            return confirm(plan, workload, corpus=corpus, dev=dev, progress=False)
    return None


def _log_plan(plan: Plan, corpus: Corpus, result: PlanSampler) -> None:
    notes = [f"Schedules should count each as max_duration {result.equivalent_max_duration}."]
    if result.num_samples:
        notes.append(f"The sampler's weights are kept, so an epoch draws only {result.num_samples:,} of these cuts.")
    logger.log(logging.WARNING if plan.dropped else logging.INFO, "%s", plan_in_use(plan, corpus, notes))
