"""Leaving out the rows that a plan cannot take, and counting them."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from msgspec import structs
from torch.utils.data import Dataset, IterableDataset, Subset

from preflight.corpus.corpus import Corpus
from preflight.corpus.formats.datasets import DatasetRows, is_stream, is_table
from preflight.corpus.tokenizers import Tokenizer
from preflight.errors import InputError
from preflight.integrations.hf import reading, sizing
from preflight.integrations.hf.batches import Row
from preflight.integrations.hf.setup import setup_of
from preflight.memory.shape import Shape
from preflight.planning.faults import Traits
from preflight.planning.keep import KeepRule
from preflight.planning.plan import Plan
from preflight.units import format_audio, format_seconds, plural

if TYPE_CHECKING:
    from transformers import Trainer

logger = logging.getLogger("preflight")

ALL_LOGGED, THEN_EVERY = 20, 100  # rows that a stream leaves out


def filter_dataset(dataset: Dataset, plan: Plan, evaluation: bool = False, processor: object = None) -> Dataset:
    """The dataset without the rows that the model or the GPU cannot take. It logs how many go.

    >>> train_dataset = preflight.hf.filter_dataset(train_dataset, plan)

    A stream is filtered as it is read.

    :param evaluation: apply the limits of evaluation instead.
    :param processor: needed only if the rows have no labels and the plan's tokenizer cannot be loaded again.
    """
    if is_stream(dataset):
        return filtered_stream(dataset, plan, evaluation, None, processor)
    answer, corpus = plan.for_trainer(), reading.scan_for(plan, dataset, processor)
    kept = kept_rows(answer.eval_keep if evaluation else answer.keep, corpus)
    if kept.any():
        _require_planned_for(plan, Shape(1, corpus.seconds[kept].max(), corpus.tokens[kept].max()), evaluation)
    if not kept.all():
        logger.warning(
            "Leaving out %s of %d (%s) that the model or the GPU cannot take%s, such as %s.",
            plural(int((~kept).sum()), "clip"),
            len(corpus),
            format_audio(corpus.seconds.sum(where=~kept & corpus.valid)),
            " in evaluation" * evaluation,
            ", ".join(map(repr, corpus.ids.take(np.flatnonzero(~kept)[:3]))),
        )
    return selected(dataset, kept)


def kept_rows(keep: KeepRule, corpus: Corpus) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return corpus.valid & keep.keeps(Traits.of(corpus))


def selected(dataset: Dataset, kept: np.ndarray) -> Dataset:
    if kept.all():
        return dataset
    rows = np.flatnonzero(kept).tolist()
    return dataset.select(rows) if is_table(dataset) else Subset(dataset, rows)  # type: ignore[attr-defined]


def _require_planned_for(plan: Plan, clip: Shape, evaluation: bool) -> None:
    """A dataset other than the planned one can have clips that fit, but not in batches of the planned size."""
    sizes, batching = sizing.Sizing(plan), sizing.Sizing(plan).batching
    planned = batching.evaluation if evaluation else batching.train
    longest = max(planned.seconds, plan.profile.limits.pads_to_seconds or 0)
    if clip.seconds <= longest + 0.001 and clip.tokens <= planned.tokens:
        return
    batch = structs.replace(clip, cuts=planned.cuts)
    if (sizes.eval_peak(batch, batching.train) if evaluation else sizes.training_peak(batch)) > sizes.room:
        raise InputError(
            f"This dataset has clips of up to {format_seconds(clip.seconds)} and {clip.tokens} labels, and the batch "
            f"size holds for {format_seconds(longest)} and {planned.tokens}. Leaving them out would lose clips that "
            f"can fit, so plan again with this dataset{' as the dev set' * evaluation}."
        )


def filtered_stream(
    stream: Dataset, plan: Plan, evaluation: bool, trainer: Trainer | None, processor: object
) -> Dataset:
    rows = reading.rows_for(setup_of(plan.profile), plan.profile.limits, None)
    tokenizer = reading.tokenizer_of(plan, stream, trainer, processor)
    name = "evaluation" if evaluation else "training"
    test = _CountingFilter(sizing.stream_rule(plan, evaluation), rows, tokenizer, name)
    return stream.filter(test) if hasattr(stream, "filter") else _FilteredStream(stream, test)


class _CountingFilter:
    """Each worker of a loader has its own count."""

    def __init__(self, keep: KeepRule, rows: DatasetRows, tokenizer: Tokenizer, name: str) -> None:
        self._keep, self._rows, self._tokenizer, self._name = keep, rows, tokenizer, name
        self._read = self._left_out = 0

    def __call__(self, row: Row) -> bool:
        columns = self._rows.chunk([row], self._read, self._tokenizer).columns
        clip = Traits(*(columns[name][0] for name in ("seconds", "tokens", "repeats", "flags", "largest_label")))
        self._read += 1
        if clip.seconds > 0 and self._keep.keeps(clip):
            return True
        self._left_out += 1
        if self._left_out <= ALL_LOGGED or self._left_out % THEN_EVERY == 0:
            logger.warning(
                "The %s stream has left out %d of %d clips so far. The last, of %g s and %d labels, is more than the "
                "model or the GPU can take.",
                *(self._name, self._left_out, self._read, clip.seconds, clip.tokens),
            )
        return False


class _FilteredStream(IterableDataset):
    def __init__(self, stream: Dataset, test: _CountingFilter) -> None:
        self._stream, self._test = stream, test

    def __iter__(self) -> Iterator[Row]:
        return filter(self._test, self._stream)  # type: ignore[call-overload]

    def set_epoch(self, epoch: int) -> None:
        getattr(self._stream, "set_epoch", lambda _: None)(epoch)
