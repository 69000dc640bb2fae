"""Scanning a map-style dataset, and making its worst batches through its own collator."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from statistics import correlation
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from preflight.corpus.columns import Chunk, clip_chunk
from preflight.corpus.corpus import Corpus
from preflight.corpus.formats.datasets import is_table
from preflight.corpus.formats.measured import Measured
from preflight.corpus.scanner import scan
from preflight.corpus.tokenizers import Tokenizer
from preflight.errors import InputError
from preflight.samplers.prepare.collated import COLLATED, CollatedTokens, collated
from preflight.samplers.prepare.contents import size_of
from preflight.samplers.prepare.counting import Counter, with_counts
from preflight.samplers.prepare.luck import Luck, randomness_restored
from preflight.samplers.prepare.reach import generators_in
from preflight.samplers.prepare.row_sizes import RowLayout
from preflight.samplers.prepare.worst import SizeIndex, WorstBatches, typical_rows

logger = logging.getLogger("preflight")

SAMPLED_ROWS = 12
ROWS_PER_TASK = 256


def row_batches(
    dataset: Any,
    collate: Callable[[list[Any]], Any],
    corpus: Corpus,
    kept: np.ndarray | None = None,
    other_texts: Sequence[np.ndarray] = (),
) -> WorstBatches:
    """For ``Workload(step, batches=...)``, whose step then gets ``collate([dataset[row], ...])`` and not a shape.

    :param corpus: has the dataset's rows, in its order.
    :param kept: which rows the model can take. Default: all with a valid length.
    """
    index = SizeIndex(corpus, corpus.valid if kept is None else kept)
    return WorstBatches(index, _RowMaker(dataset, collate, index), other_texts)


class _RowMaker:
    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any], index: SizeIndex) -> None:
        self._dataset, self._collate = dataset, collate
        self._row_luck = Luck(generators_in(dataset))
        self.is_skipped = cache(lambda row: self._row(row, False) is None)  # a collator that filters out None
        short, long = typical_rows(index, self)
        self._row_luck = row_luck(dataset, [short, long])
        samples = [[self._row(long, False)], [self._row(short, False)] * 3]
        self._collate_luck = Luck.of(
            generators_in(collate), [partial(collated, self._collate, rows) for rows in samples]
        )

    def batch(self, rows: Sequence[int], shortened: bool) -> Any:
        loaded = {row: self._row(row, shortened) for row in set(rows)}
        return self._collate_luck.worst(partial(collated, self._collate, [loaded[row] for row in rows]), shortened)

    def _row(self, row: int, shortened: bool) -> Any:
        return self._row_luck.worst(lambda: self._dataset[row], shortened)


def row_luck(dataset: Any, rows: Sequence[int]) -> Luck:
    return Luck.of(generators_in(dataset), [partial(dataset.__getitem__, row) for row in rows])


def require_same_order(dataset: Any, corpus: Corpus) -> None:
    """A manifest in another order would have short rows measured in place of long ones."""
    if len(corpus) != len(dataset):
        raise InputError(
            f"corpus= has {len(corpus):,} rows and the dataset {len(dataset):,}. Give the same rows in the same "
            "order, or leave corpus= out."
        )
    ordered = np.flatnonzero(corpus.valid)[:: max(len(corpus) // 10_000, 1)]
    ordered = ordered[np.argsort(corpus.seconds[ordered])]
    rows = ordered[np.linspace(0, len(ordered) - 1, SAMPLED_ROWS).astype(int)]
    with randomness_restored(generators_in(dataset)):
        loaded = {row: dataset[row] for row in rows.tolist()}
    sizes = np.array([(corpus.seconds[row], size_of(item)) for row, item in loaded.items() if item is not None]).T
    if sizes.size and (sizes.max(axis=1) > 2 * sizes.min(axis=1)).all():
        places = sizes.argsort(axis=1, kind="stable").argsort(axis=1)
        if correlation(*places.tolist()) < 0.7:
            raise InputError(
                "The lengths in corpus= do not match the dataset's rows. Give the rows in the dataset's order, or "
                "leave corpus= out."
            )


@dataclass
class _Sizes:
    """A dataset of each row's seconds and counts, so that the loader's workers can measure the rows."""

    dataset: Any
    layout: RowLayout
    luck: Luck
    tokenizer: Tokenizer
    seconds: Callable[[Any], float] | None
    collator: CollatedTokens | None

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, number: int) -> list[float]:
        try:
            row = self.luck.worst(lambda: self.dataset[number]) if self.luck.matters else self.dataset[number]
            made = self.collator.counts(row) if self.collator and row is not None else []
        except Exception as error:
            raise InputError(
                f"Row {number} of the dataset fails with {type(error).__name__}: {error}. Repair or remove the row."
            ) from error
        if row is None:
            columns = isinstance(self.tokenizer, Counter) + len(self.collator.labels if self.collator else ())
            return [math.nan] + [0] * (columns + len(self.layout.texts))
        try:
            seconds = self.layout.seconds(row) if self.seconds is None else float(self.seconds(row))
        except ValueError as error:
            raise InputError(f"The dataset, row {number}: {error}. Repair or remove the row.") from None
        counted = [self.tokenizer(row)] if isinstance(self.tokenizer, Counter) else []
        return [seconds, *counted, *made, *self.layout.counts(row, self.tokenizer.encode)]


def scan_rows(
    loader: DataLoader,
    tokenizer: Tokenizer,
    seconds: Callable[[Any], float] | None,
    progress: bool,
    asks_collator: bool = False,
) -> tuple[Corpus, list[np.ndarray]]:
    """Load every row once, with the loader's workers. Also returns the lengths of the rows' further texts.

    :param asks_collator: where rows hold text and no token ids, count the tokens that the collator makes of them.
    """
    dataset: Any = loader.dataset
    with randomness_restored(generators_in(dataset, loader.collate_fn)):
        collator = CollatedTokens.of(loader.collate_fn, list(_samples(dataset).values())) if asks_collator else None
        if is_table(dataset) and seconds is None and collator is None and not isinstance(tokenizer, Counter):
            dataset = _cheap_view(dataset)
        samples = _samples(dataset)
        layout = RowLayout.of(list(samples.values()), seconds is None)
        luck = row_luck(dataset, [list(samples)[len(samples) // 2], list(samples)[-1]])
        if len(luck.largest) > 1:
            message = "The rows' lengths are random, so each row is loaded %d times. Pass corpus= to skip this."
            logger.warning(message, len(luck.largest))
        sizes: Any = _Sizes(dataset, layout, luck, tokenizer, seconds, collator)
        reader = DataLoader(
            sizes,
            batch_size=ROWS_PER_TASK,
            collate_fn=partial(np.array, dtype=float),
            num_workers=loader.num_workers,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
            generator=torch.Generator(),
        )
        others: list[np.ndarray] = []

        def chunks() -> Iterator[Chunk]:
            for number, table in enumerate(reader):
                ids = [f"row {number * ROWS_PER_TASK + place}" for place in range(len(table))]
                others.append(table[:, 2:].astype(np.int32))
                chunk = clip_chunk(ids, table[:, 0].tolist(), [None] * len(ids), [0] * len(ids), Tokenizer())
                chunk.set_columns(flags=np.zeros(len(ids)))
                yield with_counts(chunk, table[:, 1:2].sum(axis=1))

        corpus = scan(Measured("the dataset", chunks()), tokenizer=tokenizer, progress=progress)
    return replace(corpus, token_unit=COLLATED) if collator else corpus, list(np.concatenate(others).T)


def _samples(dataset: Any) -> dict[int, Any]:
    """Some rows by their numbers, smallest first."""
    spread = np.unique(np.linspace(0, len(dataset) - 1, SAMPLED_ROWS).astype(int)).tolist()
    samples = {number: row for number in spread if (row := dataset[number]) is not None}
    if not samples:
        raise InputError(f"The dataset gives None for rows {spread}. Check that its audio can be read.")
    return dict(sorted(samples.items(), key=lambda item: size_of(item[1])))


def _cheap_view(table: Any) -> Any:
    """A Hugging Face dataset whose audio stays encoded and whose lists stay arrays, unless a transform needs them."""
    if table.format["type"] == "custom":
        return table
    for name, feature in table.features.items():
        if type(feature).__name__ == "Audio":
            table = table.cast_column(name, type(feature)(decode=False))
    return table.with_format("numpy")
