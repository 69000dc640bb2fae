"""Giving a ``Trainer`` the plan's batches, whose size follows that of their clips."""

from __future__ import annotations

import types
from typing import TYPE_CHECKING

from torch.utils.data import DataLoader

from preflight.corpus.corpus import Corpus
from preflight.corpus.formats.datasets import is_stream
from preflight.errors import InputError
from preflight.integrations.hf.live import as_loaded
from preflight.integrations.hf.reading import scan_for
from preflight.integrations.hf.setup import setup_of
from preflight.planning.plan import Plan
from preflight.samplers.batch_sampler import PlanBatchSampler

if TYPE_CHECKING:
    from transformers import Trainer


def use_batch_sampler(trainer: Trainer, plan: Plan, processor: object = None) -> PlanBatchSampler:
    """Make the Trainer train on the plan's buckets, each with its own batch size, and skip rows outside its limits.

    >>> sampler = preflight.hf.use_batch_sampler(trainer, plan)

    ``per_device_train_batch_size`` and length grouping then have no effect. Evaluation is unchanged.
    """
    require_map_style(trainer)
    corpus = scan_for(plan, trainer.train_dataset, processor, trainer)
    sampler = sampler_for(trainer, plan, corpus, trainer.args.gradient_accumulation_steps)
    train_on(trainer, sampler)
    return sampler


def require_map_style(trainer: Trainer) -> None:
    if trainer.train_dataset is None or is_stream(trainer.train_dataset):
        raise InputError("Batch sizes can vary only with a map-style train_dataset. For a stream, use one batch size.")


def sampler_for(trainer: Trainer, plan: Plan, corpus: Corpus, steps: int) -> PlanBatchSampler:
    setup, model, args = setup_of(plan.profile), plan.profile.model, trainer.args
    # The batches of an update wait in host memory, which is the GPU's only in CPU training.
    waiting = (steps - 1) * max(setup.inputs.of(bucket.shape) for bucket in plan.buckets) * (args.device.type == "cpu")
    is_unmeasured = steps > 1 and not setup.holds_gradients and model.accumulation_steps == 1
    reserved = max(waiting - model.waiting_bytes, 0) + is_unmeasured * model.gradient_bytes
    seed = args.seed if args.data_seed is None else args.data_seed
    return PlanBatchSampler(plan, corpus, True, seed, args.world_size, args.process_index, reserved)


def train_on(trainer: Trainer, sampler: PlanBatchSampler) -> None:
    dataset = trainer.train_dataset

    def get_train_dataloader(self: Trainer) -> DataLoader:
        args, (rows, collate) = self.args, as_loaded(self, dataset)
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


class _EpochLoader(DataLoader):
    batch_sampler: PlanBatchSampler

    def set_epoch(self, epoch: int) -> None:
        self.batch_sampler.set_epoch(epoch)
