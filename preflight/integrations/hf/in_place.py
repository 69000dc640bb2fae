"""Setting a ``Trainer`` up for a plan that was made from it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from msgspec import structs

from preflight.corpus.formats.datasets import is_stream
from preflight.integrations.hf import filtering, sampling
from preflight.integrations.hf.live import evaluation_sets
from preflight.integrations.hf.setup import Arguments
from preflight.integrations.hf.sizing import STEPS, Sizing
from preflight.planning.plan import Plan

if TYPE_CHECKING:
    from transformers import Trainer


def set_up(trainer: Trainer, plan: Plan, vary_batch_size: bool, processor: object) -> tuple[Arguments, float | None]:
    """Returns the arguments that it changed and, where batch sizes vary, their mean."""
    answer, corpus, mean_size = plan.for_trainer(), plan.corpus, None
    assert corpus is not None
    changes = dict(answer.changes)
    if vary_batch_size:
        steps, mean_size = _use_varying_batches(trainer, plan)
        changes[STEPS] = steps
    elif is_stream(trainer.train_dataset):
        trainer.train_dataset = filtering.filtered_stream(trainer.train_dataset, plan, False, trainer, processor)
    else:
        trainer.train_dataset = filtering.selected(trainer.train_dataset, filtering.kept_rows(answer.keep, corpus))
    _filter_evaluation(trainer, plan, processor)
    changes = {name: value for name, value in changes.items() if getattr(trainer.args, name) != value}
    for name, value in changes.items():
        setattr(trainer.args, name, value)
    trainer._train_batch_size = trainer.args.train_batch_size  # which the Trainer copied when it was made
    return changes, mean_size


def _use_varying_batches(trainer: Trainer, plan: Plan) -> tuple[int, float]:
    """No batch is larger than an update, and the mean update is as near to the effective batch as steps allow."""
    assert plan.corpus is not None
    each, profile = Sizing(plan).clips_an_update or 1, plan.profile
    capped = structs.replace(
        plan, profile=structs.replace(profile, limits=structs.replace(profile.limits, max_cuts=each))
    )
    kept, steps = plan.corpus.take(filtering.kept_rows(plan.keep, plan.corpus)), 1
    for _ in range(2):  # on a CPU, the batches that wait make the sizes depend on the steps
        sampler = sampling.sampler_for(trainer, capped, kept, steps)
        mean_size = len(kept) / (len(sampler) * sampler.world_size)
        steps = max(round(each / mean_size), 1)
    sampling.train_on(trainer, sampling.sampler_for(trainer, capped, plan.corpus, steps))
    return steps, mean_size


def _filter_evaluation(trainer: Trainer, plan: Plan, processor: object) -> None:
    sets, keep = evaluation_sets(trainer), plan.for_trainer().eval_keep
    if plan.validation is None or (dev := plan.validation.corpus) is None:
        return
    if len(dev.sources) == len(sets):
        counts = [source.cuts for source in dev.sources]
    else:  # they were scanned as one
        counts = [len(dataset) for dataset in sets.values()]  # type: ignore[arg-type]
    for (name, dataset), kept in zip(sets.items(), np.split(filtering.kept_rows(keep, dev), np.cumsum(counts))):
        if is_stream(dataset):
            sets[name] = filtering.filtered_stream(dataset, plan, True, trainer, processor)
        else:
            sets[name] = filtering.selected(dataset, kept)
    trainer.eval_dataset = sets if isinstance(trainer.eval_dataset, dict) else sets["eval_dataset"]
    vars(trainer).pop("_eval_dataloaders", None)  # persistent workers of an earlier evaluation
