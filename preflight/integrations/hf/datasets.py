"""Applying a plan to a ``Trainer``'s datasets: its filter, and its batch sampler."""

from __future__ import annotations

import types
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Subset

from preflight.corpus.corpus import Corpus
from preflight.corpus.formats.datasets import SAMPLE_ROWS, DatasetRows, is_stream, is_table
from preflight.corpus.formats.layout import ModelInput
from preflight.corpus.scanner import scan
from preflight.corpus.tokenizers import Tokenizer, tokenizer_for
from preflight.errors import InputError
from preflight.integrations.hf.live import LabelIds, find_processor, first_row
from preflight.integrations.hf.setup import TrainerSetup, setup_of
from preflight.integrations.hf.sizing import accumulation_bytes
from preflight.memory.limits import Limits
from preflight.planning.plan import Plan
from preflight.samplers.batch_sampler import PlanBatchSampler


def rows_for(
    setup: TrainerSetup, limits: Limits, dataset: Any, name: str, sample_rows: int = SAMPLE_ROWS
) -> DatasetRows:
    model_input = ModelInput(setup.input_name, *setup.input_seconds, is_padded=bool(limits.pads_to_seconds))
    return DatasetRows(dataset, model_input, sample_rows, name)


def scan_for(plan: Plan, dataset: Any, processor: Any = None, trainer: Any = None) -> Corpus:
    """Measured as the plan's model will see the rows."""
    rows = rows_for(setup_of(plan.profile), plan.profile.limits, dataset, "the dataset")
    return scan(rows, tokenizer=_tokenizer(plan, dataset, trainer, processor))


def filter_dataset(dataset: Any, plan: Plan, evaluation: bool = False, processor: Any = None) -> Any:
    """The dataset without the rows that the plan cannot take. A stream is filtered as it is read.

    :param evaluation: apply the dev set's limits instead.
    :param processor: needed only if the rows have no labels and the plan's tokenizer cannot be loaded again.
    """
    answer = plan.for_trainer()
    keep = answer.eval_keep if evaluation else answer.keep
    rows, tokenizer = (
        rows_for(setup_of(plan.profile), plan.profile.limits, dataset, "the dataset"),
        _tokenizer(plan, dataset, None, processor),
    )
    if is_stream(dataset):
        if not hasattr(dataset, "filter"):
            raise InputError("This stream has no filter method. Test its rows with plan.for_trainer().keep.allows.")

        def allowed(row: Any) -> bool:
            columns = rows.chunk([row], 0, tokenizer).columns
            return bool(keep.allows(columns["seconds"], columns["tokens"], columns["repeats"])[0])

        return dataset.filter(allowed)
    corpus = scan(rows, tokenizer=tokenizer)
    with np.errstate(invalid="ignore"):
        kept = np.flatnonzero(keep.allows(corpus.seconds, corpus.tokens, corpus.repeats)).tolist()
    return dataset.select(kept) if is_table(dataset) else Subset(dataset, kept)


def use_batch_sampler(trainer: Any, plan: Plan, processor: Any = None) -> PlanBatchSampler:
    """Make the Trainer train on the plan's buckets, each with its own batch size, and skip rows outside its limits.

    ``per_device_train_batch_size`` and length grouping then have no effect. Evaluation is unchanged.
    """
    setup, args, dataset = setup_of(plan.profile), trainer.args, trainer.train_dataset
    if dataset is None or is_stream(dataset):
        raise InputError("A batch sampler needs a map-style train_dataset. For a stream, use a fixed batch size.")
    corpus = scan_for(plan, dataset, processor, trainer)
    steps = args.gradient_accumulation_steps
    # The batches of an update wait in host memory, which is the card's only in CPU training.
    waiting = (steps - 1) * max(setup.inputs.of(bucket.shape) for bucket in plan.buckets) * (args.device.type == "cpu")
    reserved = waiting + (steps > 1) * accumulation_bytes(plan)
    seed = args.seed if args.data_seed is None else args.data_seed
    sampler = PlanBatchSampler(plan, corpus, True, seed, args.world_size, args.process_index, reserved)

    def get_train_dataloader(self: Any) -> DataLoader:
        rows, collate = dataset, self.data_collator
        if is_table(rows):
            rows = self._remove_unused_columns(rows, description="training")
        else:
            collate = self._get_collator_with_removed_columns(collate, description="training")
        # Not through accelerate, which would shard the batches a second time.
        return _EpochLoader(
            rows,
            batch_sampler=sampler,
            collate_fn=collate,
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory,
            persistent_workers=args.dataloader_persistent_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
        )

    trainer.get_train_dataloader = types.MethodType(get_train_dataloader, trainer)
    return sampler


class _EpochLoader(DataLoader):
    def set_epoch(self, epoch: int) -> None:
        sampler: Any = self.batch_sampler
        sampler.set_epoch(epoch)


def _tokenizer(plan: Plan, dataset: Any, trainer: Any, processor: Any) -> Tokenizer:
    stored = is_table(dataset) and dataset.format["type"] != "custom"
    if "labels" in (dataset.column_names if stored else first_row(dataset)):
        return LabelIds(plan.token_unit)
    return tokenizer_for(plan.token_unit, find_processor(trainer, processor)[1], "The plan")
