"""A workload from a live ``Trainer``: its own model, training step, collator and optimizer, on its own rows."""

from __future__ import annotations

import copy
import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import structs
from torch.utils.data import ConcatDataset, Dataset

from preflight.corpus.corpus import Corpus
from preflight.corpus.formats.datasets import is_stream, is_table
from preflight.corpus.scanner import scan
from preflight.corpus.tokenizers import Tokenizer, as_tokenizer
from preflight.errors import InputError
from preflight.integrations.hf import reading
from preflight.integrations.hf.architecture import Architecture
from preflight.integrations.hf.batches import Collate, Row, Stretched
from preflight.integrations.hf.reach import dev_is_open, dev_limits
from preflight.integrations.hf.setup import Arguments, TrainerSetup, setup_of
from preflight.integrations.hf.sizing import EVAL_SIZE, EVAL_STEPS, SIZE, STEPS
from preflight.integrations.hf.steps import TrainerParts
from preflight.integrations.hf.tuning import TrainerWorkload, workload_for
from preflight.integrations.hf.workload import checkpointing_argument, describe_setup, grouping_arguments
from preflight.memory.limits import Limits
from preflight.planning.plan import Plan, Request
from preflight.planning.selection import Selection
from preflight.probing import ranks
from preflight.probing.meter import resolve_device
from preflight.probing.workload import Batches, Order
from preflight.samplers.prepare.keeping import confirmed_plan
from preflight.samplers.prepare.luck import randomness_restored
from preflight.samplers.prepare.reach import generators_in
from preflight.samplers.prepare.rows import row_batches

if TYPE_CHECKING:
    from transformers import Trainer

logger = logging.getLogger("preflight")

UNUSED_BUCKET_RUNS = 8


@dataclass(frozen=True)
class Live:
    workload: TrainerWorkload
    corpus: Corpus
    dev: Corpus | None  # the evaluation sets, one after another
    options: Mapping[str, Any]  # the plan's
    progress: bool

    def up_to_an_update(self, uses_buckets: bool) -> Live:
        """No larger batch would be used, and a real collator makes large ones slowly. Nor would a remedy be."""
        workload = self.workload
        each = math.ceil((workload.effective_batch_size or 1) / (self.options.get("world_size") or ranks.world_size()))
        limits = structs.replace(workload.limits, max_cuts=max(each, int(workload.chosen.given[EVAL_SIZE])))
        runs = None if uses_buckets else UNUSED_BUCKET_RUNS
        return replace(self, workload=replace(workload, limits=limits, little=0, planned_runs=runs))

    def plan(self, memory: str | int | None, measure_remedies: bool | None = None, saved: Plan | None = None) -> Plan:
        workload, options = replace(self.workload, measure_remedies=measure_remedies), dict(self.options)
        if saved is not None and not self._has_arguments_of(saved):
            logger.warning("Measuring again, since the Trainer's arguments changed after the plan was saved.")
            saved = None
        world_size, device = options.pop("world_size", None), workload.parts.device
        order = Order(self.corpus, self.dev, device, memory, world_size, Request(**options), self.progress)
        return confirmed_plan(workload, order, saved)

    def _has_arguments_of(self, saved: Plan) -> bool:
        if saved.profile.framework != "hf":
            return False
        old, new = setup_of(saved.profile), self.workload.chosen
        same_update = old.effective_batch_size == self.workload.effective_batch_size
        return same_update and (old.given, old.stores_outputs, old.beams) == (new.given, new.stores_outputs, new.beams)


@contextmanager
def open_trainer(
    trainer: Trainer,
    processor: object,
    sample_rows: int,
    effective_batch_size: int | None,
    options: Mapping[str, Any],
    progress: bool,
) -> Iterator[Live]:
    """Reading a row may draw random numbers, so the generators are restored at the end."""
    with ranks.together():
        require_measurable(trainer)
    with randomness_restored(generators_in(trainer.train_dataset, trainer.eval_dataset, trainer.data_collator)):
        with ranks.together():
            workload, corpus, dev = _read(trainer, processor, sample_rows, progress)
        args = trainer.args
        own = args.per_device_train_batch_size * args.gradient_accumulation_steps
        if effective_batch_size is None:
            effective_batch_size = own * (options.get("world_size") or args.world_size)
        yield Live(replace(workload, effective_batch_size=effective_batch_size), corpus, dev, options, progress)


def _read(
    trainer: Trainer, processor: object, sample_rows: int, progress: bool
) -> tuple[TrainerWorkload, Corpus, Corpus | None]:
    extractor, tokenizer = reading.find_processor(trainer, processor)
    architecture, row = Architecture(trainer.model, extractor), reading.first_row(trainer.train_dataset)
    parts = TrainerParts(architecture, _private_copy(trainer), resolve_device(trainer.args.device), is_live=True)
    setup, limits = _describe(trainer, parts, row), architecture.limits()
    data = _Data(parts, setup, _counter(tokenizer, setup), sample_rows, progress)

    train_sets, dev_sets = {"train_dataset": trainer.train_dataset}, evaluation_sets(trainer)
    train, dev = data.scanned(train_sets), data.scanned(dev_sets) if dev_sets else None
    batches = data.any_shape(train_sets) if setup.streams else data.real(train_sets, train, limits)
    eval_batches: Batches | None = data.any_shape(dev_sets or train_sets)
    setup = structs.replace(setup, evaluates_any_shape=eval_batches is not None)
    if batches is None or (setup.dev_streams and eval_batches is None):
        raise InputError(
            "Later rows of a stream can be longer than its first, and preflight cannot make longer ones from these "
            f"columns ({', '.join(row)}). Give the stream decoded audio and its text, or use a map-style dataset."
        )
    if eval_batches is None or not dev_is_open(setup, limits, dev is not None):
        eval_batches = data.real(dev_sets, dev, dev_limits(limits)) if dev else batches
    workload = workload_for(parts, setup, type(trainer.model).__name__, data.tokenizer, batches, eval_batches)
    return workload, train.corpus, dev.corpus if dev else None


def evaluation_sets(trainer: Trainer) -> dict[str, Dataset]:
    given = trainer.eval_dataset
    return dict(given) if isinstance(given, dict) else {} if given is None else {"eval_dataset": given}


def as_loaded(trainer: Trainer, dataset: Dataset) -> tuple[Dataset, Collate]:
    """The rows and the collator of the Trainer's loader, which hides the columns that the model does not take."""
    if is_table(dataset):
        return trainer._remove_unused_columns(dataset, description="training"), trainer.data_collator
    return dataset, trainer._get_collator_with_removed_columns(trainer.data_collator, description="training")


class _Data(NamedTuple):
    parts: TrainerParts
    setup: TrainerSetup
    tokenizer: Tokenizer
    sample_rows: int
    progress: bool

    def scanned(self, sets: Mapping[str, Dataset]) -> reading.Scanned:
        if not self.setup.reads_columns and not any(map(is_stream, sets.values())):
            workers = self.parts.trainer.args.dataloader_num_workers
            return reading.scan_loaded(_joined(list(sets.values())), self.tokenizer, workers, self.progress)
        limits = self.parts.architecture.limits()
        rows = [reading.rows_for(self.setup, limits, dataset, name, self.sample_rows) for name, dataset in sets.items()]
        return reading.Scanned(scan(rows, tokenizer=self.tokenizer, progress=self.progress))

    def real(self, sets: Mapping[str, Dataset], scanned: reading.Scanned, limits: Limits) -> Batches:
        loaded = {is_table(dataset): as_loaded(self.parts.trainer, dataset)[1] for dataset in sets.values()}
        rows = _joined([as_loaded(self.parts.trainer, dataset)[0] for dataset in sets.values()])
        kept = Selection(scanned.corpus).for_model(limits).require_some().kept
        return row_batches(rows, loaded[min(loaded)], scanned.corpus, kept, scanned.other_texts)

    def any_shape(self, sets: Mapping[str, Dataset]) -> Batches | None:
        rows, collate = as_loaded(self.parts.trainer, next(iter(sets.values())))
        if not isinstance(row := reading.first_row(rows), Mapping):
            return None
        stretched = Stretched(self.parts.architecture, collate, row, self.tokenizer)
        return stretched if stretched.is_possible else None


def _joined(datasets: list[Dataset]) -> Dataset:
    return datasets[0] if len(datasets) == 1 else ConcatDataset(datasets)


def _private_copy(trainer: Trainer) -> Trainer:
    """Whatever its methods remember stays on the copy, and none of them waits for another rank."""
    trainer = copy.copy(trainer)
    trainer.args = copy.copy(trainer.args)
    vars(trainer.args).update(average_tokens_across_devices=False, predict_with_generate=False)
    trainer.current_gradient_accumulation_steps = 1
    return trainer


def _counter(tokenizer: object, setup: TrainerSetup) -> Tokenizer:
    if not setup.reads_text:
        return reading.NoText()
    is_named = tokenizer is not None or not setup.reads_columns
    return as_tokenizer(tokenizer) if is_named else reading.LabelIds()  # type: ignore[arg-type]


def _describe(trainer: Trainer, parts: TrainerParts, row: Row) -> TrainerSetup:
    args, architecture, beams = trainer.args, parts.architecture, 0
    if getattr(args, "predict_with_generate", False):
        beams = args.generation_num_beams or trainer.model.generation_config.num_beams or 1
    is_named = trainer.optimizer is None and getattr(trainer, "optimizer_cls_and_kwargs", None) is None
    given = {
        name: getattr(args, name, None) for name in (SIZE, STEPS, EVAL_SIZE, EVAL_STEPS, "train_sampling_strategy")
    }
    streams = is_stream(trainer.train_dataset)
    return describe_setup(
        parts,
        precision=_precision(trainer),
        checkpointing=bool(getattr(args, checkpointing_argument())),
        optimizer=getattr(args.optim, "value", args.optim) if is_named else None,
        beams=beams,
        given={name: value for name, value in given.items() if value is not None},
        stores_outputs=trainer.compute_metrics is not None and not args.prediction_loss_only,
        resamples=True,
        reads_text=architecture.transcribes or not architecture.has_plain_input,
        streams=streams,
        dev_streams=any(map(is_stream, evaluation_sets(trainer).values())),
        reads_columns=streams or reading.has_usual_columns(architecture, row),
        sampling_arguments=_sampling(trainer, architecture, row),
    )


def require_measurable(trainer: Trainer) -> None:
    if not hasattr(trainer, "compute_loss") or not hasattr(trainer, "args"):
        raise InputError(f"Expected a transformers.Trainer, got a {type(trainer).__name__}.")
    if trainer.train_dataset is None:
        raise InputError("The Trainer has no train_dataset. Give it the one that you will train on.")
    if isinstance(trainer.train_dataset, dict):
        raise InputError("The Trainer's train_dataset holds several splits. Give it one, such as dataset['train'].")
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or trainer.is_model_parallel:
        raise InputError("preflight measures one whole model on each GPU, so not DeepSpeed, FSDP or a device_map.")
    if trainer.args.n_gpu > 1:
        raise InputError(
            f"The Trainer would spread each batch over {trainer.args.n_gpu} GPUs with DataParallel, which loads the "
            "first more than the rest. Launch with torchrun, or choose one GPU with CUDA_VISIBLE_DEVICES."
        )


def _precision(trainer: Trainer) -> str:
    """``accelerate launch`` can turn mixed precision on where the arguments do not."""
    if trainer.args.bf16 or trainer.args.fp16:
        return "bf16" if trainer.args.bf16 else "fp16"
    scaled = getattr(trainer.accelerator, "scaler", None) is not None
    return "fp16" if scaled else "bf16" if trainer.accelerator.native_amp else "fp32"


def _sampling(trainer: Trainer, architecture: Architecture, row: Row) -> Arguments:
    """Group by length where the Trainer can find the lengths; never leave it free to change the batch size."""
    own = vars(trainer)
    names = getattr(own.get("processing_class", own.get("tokenizer")), "model_input_names", None) or [None]
    finds_lengths = isinstance(row, Mapping) and names[0] == architecture.input_name and names[0] in row
    if finds_lengths and not architecture.window_seconds and not is_stream(trainer.train_dataset):
        return grouping_arguments()
    rebalances = getattr(trainer.args, "train_sampling_strategy", None) == "batch_rebalance"
    return {"train_sampling_strategy": "random"} if rebalances else {}
