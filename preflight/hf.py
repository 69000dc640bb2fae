"""For Hugging Face ``Trainer`` users: ``preflight.hf.prepare(trainer)``, just before ``trainer.train()``."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

from preflight.corpus.formats.datasets import SAMPLE_ROWS
from preflight.errors import InputError
from preflight.files import PathLike
from preflight.integrations.hf import in_place
from preflight.integrations.hf.advice import TrainerAdvice
from preflight.integrations.hf.filtering import filter_dataset
from preflight.integrations.hf.live import open_trainer, require_measurable
from preflight.integrations.hf.reading import seconds_of
from preflight.integrations.hf.sampling import require_map_style, use_batch_sampler
from preflight.integrations.hf.workload import hf_workload as workload
from preflight.planning.plan import Plan
from preflight.probing import ranks
from preflight.report.scan_report import ScanReport
from preflight.report.terminal import print_scan
from preflight.report.text import as_text
from preflight.samplers.losses import MAX_LOSS, require_small_loss
from preflight.samplers.prepare.keeping import saved_plan

if TYPE_CHECKING:
    from transformers import ProcessorMixin, Trainer

__all__ = ["filter_dataset", "prepare", "run", "seconds_of", "show", "use_batch_sampler", "workload"]

PLAN_FILE = "preflight-plan.json"


def prepare(
    trainer: Trainer,
    memory: str | int | None = None,
    *,
    vary_batch_size: bool = False,
    max_loss: float = MAX_LOSS,
    plan_file: PathLike | None = None,
    effective_batch_size: int | None = None,
    processor: ProcessorMixin | None = None,
    sample_rows: int = SAMPLE_ROWS,
    progress: bool = True,
    **plan_options: float | None,
) -> Plan:
    """Measure the Trainer on its own worst batches, and set it up so that it never runs out of memory.

    >>> plan = preflight.hf.prepare(trainer, "64MiB", progress=False)
    >>> plan.confirmed
    True

    It sets the batch sizes and the accumulation steps, keeps the effective batch and the other arguments, and leaves
    out the clips that the model or the GPU cannot take. Under ``torchrun``, call it on every rank.

    :param vary_batch_size: put more short clips than long ones in a batch. The effective batch is then kept on
        average, as nearly as whole accumulation steps allow.
    :param max_loss: stop if more than this share of the training audio would be left out unasked.
    :param plan_file: where the plan is kept. A restart confirms it, and measures again only if something changed.
        With varying batch sizes a resume needs the same batches, so the default is then a file in ``output_dir``.

    The other keywords are those of :func:`run`.
    """
    if vary_batch_size:
        require_measurable(trainer)
        require_map_style(trainer)
        os.makedirs(trainer.args.output_dir, exist_ok=True)
        plan_file = plan_file or os.path.join(trainer.args.output_dir, PLAN_FILE)
    with ranks.together():
        saved = saved_plan(plan_file) if ranks.rank() == 0 else None
    saved = ranks.gather(saved)[0]
    with open_trainer(trainer, processor, sample_rows, effective_batch_size, plan_options, progress) as live:
        plan = live.up_to_an_update(vary_batch_size).plan(memory, saved=saved)
    require_small_loss(plan, max_loss)
    if plan_file is not None and ranks.rank() == 0:
        plan.to_file(plan_file)
    changes, mean_batch_size = in_place.set_up(trainer, plan, vary_batch_size, processor)
    has_lost = plan.dropped or (plan.validation and plan.validation.dropped)
    if ranks.rank() == 0 and (progress or has_lost):
        print(as_text(TrainerAdvice(plan).in_use(changes, mean_batch_size)), file=sys.stderr)
    return plan


def run(
    trainer: Trainer,
    memory: str | int | None = None,
    *,
    effective_batch_size: int | None = None,
    processor: ProcessorMixin | None = None,
    sample_rows: int = SAMPLE_ROWS,
    measure_remedies: bool | None = None,
    progress: bool = True,
    **plan_options: float | None,
) -> Plan:
    """Scan the Trainer's datasets, measure its model, plan and confirm. Under ``torchrun``, call it on every rank.

    >>> preflight.hf.run(trainer, "64MiB", progress=False).for_trainer().effective_batch_size
    8

    The Trainer, its model and every random generator are as before afterwards.

    :param memory: act as if the GPU had this size, such as ``"16GiB"``.
    :param effective_batch_size: clips in one update, over all ranks. Default: what the Trainer's arguments make.
    :param processor: default: the Trainer's ``processing_class``, or the one that its collator uses.
    :param sample_rows: how much of a streaming dataset to read.
    :param measure_remedies: default: only when little or nothing fits.
    :param plan_options: as for :func:`preflight.plan`, such as ``max_cut_seconds``.
    """
    with open_trainer(trainer, processor, sample_rows, effective_batch_size, plan_options, progress) as live:
        return live.plan(memory, measure_remedies)


def show(plan: Plan) -> None:
    """Print the report that ``preflight scan`` would, for a plan made in this process.

    >>> preflight.hf.show(plan)  # doctest: +ELLIPSIS
    Plan for ...
    """
    if plan.corpus is None:
        raise InputError("A plan read from a file has no data to report on. Use plan.for_trainer().")
    print_scan(ScanReport(plan.corpus, TrainerAdvice(plan), plan.validation.corpus if plan.validation else None))
