"""Scanning a ``Trainer``'s dataset as its model will see the rows."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, Dataset

from preflight.corpus.corpus import Corpus
from preflight.corpus.fields import AUDIO_COLUMNS, NO_TEXT, TEXT_COLUMNS, Fields, first_of
from preflight.corpus.formats.datasets import SAMPLE_ROWS, DatasetRows, is_stream, is_table
from preflight.corpus.formats.layout import WHISPER_FRAME_SECONDS, ModelInput
from preflight.corpus.scanner import scan
from preflight.corpus.tokenizers import Tokenizer, tokenizer_for
from preflight.errors import InputError
from preflight.integrations.hf.architecture import Architecture
from preflight.integrations.hf.batches import Row
from preflight.integrations.hf.setup import TrainerSetup, setup_of
from preflight.memory.limits import Limits
from preflight.planning.plan import Plan
from preflight.samplers.prepare.reach import reachable
from preflight.samplers.prepare.rows import scan_rows
from preflight.token_unit import TokenUnit

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, SequenceFeatureExtractor, Trainer

FEATURE_MASK = "feature_attention_mask"  # Qwen2-Audio's, over features that are padded as Whisper's


class LabelIds(Tokenizer):
    """For rows that hold their labels, whatever tokenizer made them."""

    def __init__(self, unit: TokenUnit | None = None) -> None:
        self.unit = unit or TokenUnit("labels", "the dataset's labels")

    def encode(self, text: str) -> Sequence[Hashable]:
        raise InputError("The dataset has text but no labels, so a tokenizer is needed. Pass processor=.")


class NoText(Tokenizer):
    """For a classifier, whose dataset may have transcripts that it never sees."""

    unit = TokenUnit("none", "not used")

    def encode(self, text: str) -> Sequence[Hashable]:
        return ()


class Scanned(NamedTuple):
    corpus: Corpus
    other_texts: Sequence[np.ndarray] = ()


def first_row(dataset: Dataset) -> Row:
    row = next(iter(dataset), None) if is_stream(dataset) else dataset[0] if len(dataset) else None  # type: ignore[arg-type]
    if row is None:
        raise InputError("The dataset is empty, or its first row is None. Check the step that made it.")
    return row


def has_usual_columns(architecture: Architecture, row: Row) -> bool:
    """Then a scan needs only those columns, and sees each label. Otherwise it loads every row."""
    if not isinstance(row, Mapping) or not architecture.has_plain_input:
        return False
    has_text = np.ndim(row.get("labels", 0)) == 1 or first_of(TEXT_COLUMNS, row) is not None
    has_audio = architecture.input_name in row or first_of(AUDIO_COLUMNS, row) is not None
    return has_audio and (has_text or not architecture.transcribes)


def rows_for(
    setup: TrainerSetup, limits: Limits, dataset: object, name: str = "the dataset", sample_rows: int = SAMPLE_ROWS
) -> DatasetRows:
    model_input = ModelInput(setup.input_name, *setup.input_seconds, is_padded=bool(limits.pads_to_seconds))
    return DatasetRows(dataset, model_input, sample_rows, name, Fields(None if setup.reads_text else NO_TEXT))


def seconds_of(audio: object) -> float:
    """The length of a dataset's audio: decoded, encoded or a path. Of a file, only the header is read.

    >>> preflight.hf.seconds_of({"array": [0.0] * 8000, "sampling_rate": 16000})
    0.5
    """
    return float(DatasetRows(None).chunk([{"audio": audio}], 0, Tokenizer()).columns["seconds"][0])


def scan_loaded(dataset: Dataset, tokenizer: Tokenizer, workers: int = 0, progress: bool = True) -> Scanned:
    row = first_row(dataset)
    seconds = _masked_seconds if isinstance(row, Mapping) and FEATURE_MASK in row else None
    rows = dataset.with_format("numpy") if seconds and _is_stored(dataset) else dataset  # type: ignore[attr-defined]
    return Scanned(*scan_rows(DataLoader(rows, num_workers=workers), tokenizer, seconds, progress))


def _masked_seconds(row: Row) -> float:
    """Of the longest clip, where a row has several."""
    return float(np.asarray(row[FEATURE_MASK]).sum(axis=-1).max()) * WHISPER_FRAME_SECONDS


def scan_for(plan: Plan, dataset: Dataset, processor: object = None, trainer: Trainer | None = None) -> Corpus:
    """Measured as the plan's model will see the rows."""
    setup, tokenizer = setup_of(plan.profile), tokenizer_of(plan, dataset, trainer, processor)
    if not setup.reads_columns:
        return scan_loaded(dataset, tokenizer).corpus
    return scan(rows_for(setup, plan.profile.limits, dataset), tokenizer=tokenizer)


def tokenizer_of(plan: Plan, dataset: Dataset, trainer: Trainer | None, processor: object) -> Tokenizer:
    if not setup_of(plan.profile).reads_text:
        return NoText()
    load = partial(tokenizer_for, plan.token_unit, find_processor(trainer, processor)[1], "The plan")
    if not setup_of(plan.profile).reads_columns:
        return load()
    columns = dataset.column_names if _is_stored(dataset) else first_row(dataset)  # type: ignore[attr-defined]
    return LabelIds(plan.token_unit) if "labels" in columns else load()


def find_processor(
    trainer: Trainer | None, processor: object
) -> tuple[SequenceFeatureExtractor | None, PreTrainedTokenizerBase | None]:
    """The feature extractor and the tokenizer, wherever scripts keep them, even in a collator's variable."""
    own = vars(trainer) if trainer is not None else {}
    holders = [processor, own.get("processing_class"), own.get("tokenizer"), own.get("data_collator")]
    parts = [part for holder in holders for part in reachable([holder], 2)]
    extractors = (part for part in parts if hasattr(type(part), "pad") and hasattr(part, "sampling_rate"))
    return next(extractors, None), next((part for part in parts if hasattr(type(part), "convert_tokens_to_ids")), None)


def _is_stored(dataset: object) -> bool:
    return is_table(dataset) and dataset.format["type"] != "custom"  # type: ignore[attr-defined]
