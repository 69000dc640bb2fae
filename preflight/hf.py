"""For Hugging Face ``Trainer`` users: ``plan = preflight.hf.run(trainer)``, then ``plan.for_trainer().arguments``."""

from dataclasses import replace
from typing import Any

import torch

from preflight.corpus.formats.datasets import SAMPLE_ROWS
from preflight.corpus.scanner import scan
from preflight.errors import InputError
from preflight.integrations.hf.advice import TrainerAdvice
from preflight.integrations.hf.datasets import filter_dataset, rows_for, use_batch_sampler
from preflight.integrations.hf.live import live_workload
from preflight.integrations.hf.workload import hf_workload as workload
from preflight.planning.plan import Plan
from preflight.probing import ranks, stages
from preflight.probing.snapshot import Snapshot
from preflight.report.scan_report import ScanReport
from preflight.report.terminal import print_scan

__all__ = ["filter_dataset", "run", "show", "use_batch_sampler", "workload"]


def run(
    trainer: Any,
    memory: str | int | None = None,
    *,
    effective_batch_size: int | None = None,
    processor: Any = None,
    sample_rows: int = SAMPLE_ROWS,
    measure_remedies: bool | None = None,
    progress: bool = True,
    **plan_options: Any,
) -> Plan:
    """Scan the Trainer's datasets, measure its model, plan and confirm. Under ``torchrun``, call it on every rank.

    The Trainer, its model and every random generator are as before afterwards.

    :param memory: act as if the card had this size, such as ``"16GiB"``.
    :param effective_batch_size: clips in one update, over all ranks. Default: what the Trainer's arguments make.
    :param processor: default: the Trainer's ``processing_class``, or its collator's ``processor``.
    :param sample_rows: how much of a streaming dataset to read.
    :param measure_remedies: default: only when little or nothing fits.
    :param plan_options: as for :func:`preflight.plan`, such as ``max_cut_seconds``.
    """
    generators = Snapshot(torch.device("cpu"))  # reading a row may draw random numbers
    try:
        with ranks.together():
            live, args = live_workload(trainer, processor), trainer.args
            dev_sets = (
                trainer.eval_dataset
                if isinstance(trainer.eval_dataset, dict)
                else {"eval_dataset": trainer.eval_dataset}
            )
            dev_rows = [
                rows_for(live.chosen, live.limits, rows, name, sample_rows)
                for name, rows in dev_sets.items()
                if rows is not None
            ]
            train_rows = rows_for(live.chosen, live.limits, trainer.train_dataset, "train_dataset", sample_rows)
            corpus = scan(train_rows, workload=live, progress=progress)
            dev = scan(dev_rows, workload=live, progress=progress) if dev_rows else None
        if effective_batch_size is None:
            world_size = plan_options.get("world_size") or args.world_size
            effective_batch_size = args.per_device_train_batch_size * args.gradient_accumulation_steps * world_size
        live = replace(live, effective_batch_size=effective_batch_size, measure_remedies=measure_remedies)
        return stages.run(corpus, live, live.parts.device, memory, dev=dev, progress=progress, **plan_options)
    finally:
        generators.restore()


def show(plan: Plan) -> None:
    """Print the report that ``preflight scan`` would, for a plan made in this process."""
    if plan.corpus is None:
        raise InputError("A plan read from a file has no data to report on. Use plan.for_trainer().")
    print_scan(ScanReport(plan.corpus, TrainerAdvice(plan), plan.validation.corpus if plan.validation else None))
