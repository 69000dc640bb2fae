"""A workload from a live ``Trainer``: its own model, loss, collator and optimizer."""

from __future__ import annotations

import copy
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from preflight.corpus.formats.datasets import is_stream
from preflight.corpus.tokenizers import Tokenizer, as_tokenizer
from preflight.errors import InputError
from preflight.integrations.hf.architecture import PADDED_SHARE, Architecture
from preflight.integrations.hf.setup import Arguments
from preflight.integrations.hf.steps import TrainerParts
from preflight.integrations.hf.tuning import TrainerWorkload, workload_for
from preflight.integrations.hf.workload import checkpointing_argument, describe_setup, grouping_arguments
from preflight.memory.shape import Shape
from preflight.probing.meter import resolve_device
from preflight.token_unit import TokenUnit

logger = logging.getLogger("preflight")


class LabelIds(Tokenizer):
    """For rows that hold their labels, whatever tokenizer made them."""

    def __init__(self, unit: TokenUnit | None = None) -> None:
        self.unit = unit or TokenUnit("labels", "the dataset's labels")

    def encode(self, text: str) -> Any:
        raise InputError("The dataset has text but no labels, so a tokenizer is needed. Pass processor=.")


def live_workload(trainer: Any, processor: Any = None) -> TrainerWorkload:
    _require_measurable(trainer)
    trainer = copy.copy(trainer)  # whatever its methods remember stays on the copy
    args, row = trainer.args, first_row(trainer.train_dataset)
    extractor, tokenizer = find_processor(trainer, processor)
    architecture = Architecture(trainer.model, extractor)
    if architecture.input_name in row:
        make_batch: Any = _CollatedBatches(trainer, architecture, row)
    else:
        logger.warning("Rows have no %s, so batches are made up without your collator.", architecture.input_name)
        make_batch = architecture.made_up_batch
    parts = TrainerParts(architecture, trainer, resolve_device(args.device), make_batch, is_live=True)
    beams = 0
    if getattr(args, "predict_with_generate", False):
        beams = args.generation_num_beams or trainer.model.generation_config.num_beams or 1
    is_named = trainer.optimizer is None and getattr(trainer, "optimizer_cls_and_kwargs", None) is None
    setup = describe_setup(
        parts,
        precision=_precision(trainer),
        checkpointing=bool(getattr(args, checkpointing_argument())),
        optimizer=getattr(args.optim, "value", args.optim) if is_named else None,
        beams=beams,
        streams=is_stream(trainer.train_dataset),
        sampling_arguments=_sampling(trainer, architecture, row),
    )
    counter = as_tokenizer(tokenizer) if tokenizer is not None else LabelIds()
    return workload_for(parts, setup, type(trainer.model).__name__, counter)


def first_row(dataset: Any) -> Mapping[str, Any]:
    row = next(iter(dataset), None) if is_stream(dataset) else dataset[0] if len(dataset) else None
    if not isinstance(row, Mapping):
        raise InputError("The dataset is empty, or its rows are not dictionaries of columns. Check the dataset.")
    return row


def find_processor(trainer: Any, processor: Any) -> tuple[Any, Any]:
    """The feature extractor and the tokenizer, or None, wherever recipes keep them."""
    collator = getattr(trainer, "data_collator", None)
    own = vars(trainer) if trainer is not None else {}
    holders = [processor, own.get("processing_class"), own.get("tokenizer"), getattr(collator, "processor", collator)]
    parts = [
        part
        for holder in holders
        for part in (getattr(holder, "feature_extractor", None), getattr(holder, "tokenizer", None), holder)
    ]
    extractor = next((part for part in parts if hasattr(part, "sampling_rate") and callable(part)), None)
    return extractor, next((part for part in parts if hasattr(part, "convert_tokens_to_ids")), None)


def _require_measurable(trainer: Any) -> None:
    if not hasattr(trainer, "compute_loss") or not hasattr(trainer, "args"):
        raise InputError(f"Expected a transformers.Trainer, got a {type(trainer).__name__}.")
    if trainer.train_dataset is None:
        raise InputError("The Trainer has no train_dataset. Give it the one that you will train on.")
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or trainer.is_model_parallel:
        raise InputError("preflight measures one whole model on each GPU, so not DeepSpeed, FSDP or a device_map.")
    if trainer.args.n_gpu > 1:
        raise InputError(
            f"The Trainer would spread each batch over {trainer.args.n_gpu} GPUs with DataParallel, which loads the "
            "first more than the rest. Launch with torchrun, or choose one GPU with CUDA_VISIBLE_DEVICES."
        )


def _precision(trainer: Any) -> str:
    """``accelerate launch`` can turn mixed precision on where the arguments do not."""
    if trainer.args.bf16 or trainer.args.fp16:
        return "bf16" if trainer.args.bf16 else "fp16"
    scaled = getattr(trainer.accelerator, "scaler", None) is not None
    return "fp16" if scaled else "bf16" if trainer.accelerator.native_amp else "fp32"


def _sampling(trainer: Any, architecture: Architecture, row: Mapping[str, Any]) -> Arguments:
    """Group by length where the Trainer can find the lengths; never leave it free to change the batch size."""
    own = vars(trainer)
    names = getattr(own.get("processing_class", own.get("tokenizer")), "model_input_names", None) or [None]
    finds_lengths = names[0] == architecture.input_name and names[0] in row
    if finds_lengths and not architecture.window_seconds and not is_stream(trainer.train_dataset):
        return grouping_arguments()
    rebalances = getattr(trainer.args, "train_sampling_strategy", None) == "batch_rebalance"
    return {"train_sampling_strategy": "random"} if rebalances else {}


class _CollatedBatches:
    """A real row, stretched to each shape and passed through the Trainer's collator, which may pad it further."""

    def __init__(self, trainer: Any, architecture: Architecture, row: Mapping[str, Any]) -> None:
        self._architecture, self._row = architecture, row
        self._collate = trainer._get_collator_with_removed_columns(trainer.data_collator, description="")

    def __call__(self, shape: Shape) -> Any:
        longest = self._stretched(shape.seconds, shape.tokens)
        shorter = self._stretched(shape.seconds * (1 - PADDED_SHARE), shape.tokens)
        pair = self._collate([longest, shorter])
        rows = [0] * max(shape.cuts - 1, 1) + [1] * (shape.cuts > 1)
        if all(torch.is_tensor(value) and value.shape[:1] == (2,) for value in pair.values()):
            return {key: value[rows] for key, value in pair.items()}  # far quicker than collating every row
        return self._collate([dict((longest, shorter)[place]) for place in rows])

    def _stretched(self, seconds: float, tokens: int) -> dict[str, Any]:
        row, architecture = dict(self._row), self._architecture
        inputs = architecture.features(seconds)
        if "attention_mask" not in inputs and not architecture.window_seconds:
            inputs["attention_mask"] = np.ones(len(inputs[architecture.input_name]), np.int32)
        if np.ndim(row.get("labels", 0)) == 1:
            inputs["labels"] = np.array(architecture.labels(tokens), np.int64)
            if architecture.is_seq2seq and len(row["labels"]):  # collators strip a start token that they find
                inputs["labels"][0] = int(row["labels"][0])
        return row | {key: _like(row[key], value) for key, value in inputs.items() if key in row}


def _like(example: Any, value: np.ndarray) -> Any:
    if torch.is_tensor(example):
        return torch.tensor(value, dtype=example.dtype)
    return value.astype(example.dtype) if isinstance(example, np.ndarray) else value.tolist()
