"""The two kinds of DataLoader that can be planned: lhotse's, and those of a map-style dataset."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from lhotse.dataset.sampling.base import CutSampler
from torch.utils.data import DataLoader, IterableDataset

from preflight.corpus.corpus import Corpus
from preflight.corpus.lhotse_internals import parts_of
from preflight.corpus.scanner import scan
from preflight.corpus.tokenizers import Tokenizer, TokenizerLike, as_tokenizer
from preflight.errors import InputError
from preflight.memory.limits import Limits
from preflight.planning.plan import Plan, Request
from preflight.planning.selection import Selection
from preflight.probing import ranks
from preflight.probing.shared_scan import once, scan_once
from preflight.samplers import loaders
from preflight.samplers.prepare.counting import Counter, TokenCount, stored_tokens
from preflight.samplers.prepare.cut_pool import first_cuts, scan_cuts
from preflight.samplers.prepare.cuts import cut_batches, dataset_of
from preflight.samplers.prepare.reach import tokenizer_in
from preflight.samplers.prepare.row_order import OrderedBatches, RowOrder, Rows
from preflight.samplers.prepare.rows import require_same_order, row_batches, scan_rows
from preflight.samplers.prepare.worst import WorstBatches
from preflight.token_unit import CHARACTERS

WORKLOAD_INSTEAD = "Or describe the step with preflight.Workload, and use plan.sampler or plan.batch_sampler."


@dataclass(frozen=True)
class Reading:
    """How to read a loader's data: the keywords of :func:`preflight.prepare`."""

    tokenizer: TokenizerLike | None
    tokens: TokenCount | None
    seconds: Callable[[Any], float] | None
    corpus: object
    limits: Limits
    request: Request
    users: tuple[object, ...]  # the step and its state, which may hold the tokenizer
    splits: bool  # between the ranks, even if the loader's sampler does not
    trains: bool
    progress: bool

    def kept(self, corpus: Corpus) -> Selection:
        return (
            Selection(corpus).within(self.request.min_cut_seconds, self.request.max_cut_seconds).for_model(self.limits)
        )

    def counter(self, *holders: object) -> Tokenizer:
        if self.tokens is not None:
            return Counter(self.tokens)
        found = tokenizer_in(*holders, *self.users) if self.tokenizer is None else None
        return found or as_tokenizer(self.tokenizer)


class LoaderData(Protocol):
    corpus: Corpus
    batches: WorstBatches

    def serving(self, plan: Plan) -> DataLoader:
        """A copy of the loader with the plan's batches."""


def is_lhotse(loader: DataLoader) -> bool:
    return isinstance(loaders.sampler_of(loader), CutSampler)


def require_plannable(loader: object) -> None:
    if not isinstance(loader, DataLoader):
        raise InputError(
            f"prepare takes a torch DataLoader, and got a {type(loader).__name__}. Call it on each DataLoader, before "
            "anything wraps it. For a dataset, pass DataLoader(dataset, collate_fn=...)."
        )
    if is_lhotse(loader):
        if loader.batch_sampler is not None:
            raise InputError(
                "A lhotse sampler makes whole batches. Pass DataLoader(dataset, sampler=..., batch_size=None)."
            )
    elif isinstance(loader.dataset, IterableDataset) or not hasattr(loader.dataset, "__len__"):
        raise InputError(
            f"preflight cannot choose the rows of a {type(loader.dataset).__name__}, which is a stream. Pass a dataset "
            f"with __getitem__ and __len__, or lhotse's IterableDatasetWrapper. {WORKLOAD_INSTEAD}"
        )
    elif loader.batch_sampler is None:
        raise InputError(
            "With batch_size=None and no lhotse sampler, the dataset makes its own batches. Pass a loader whose "
            f"dataset gives one row at a time, with collate_fn= and any batch_size. {WORKLOAD_INSTEAD}"
        )
    elif not len(loader.dataset):  # type: ignore[arg-type]
        raise InputError("The loader's dataset has no rows. Check the step that made it.")


class CutData:
    def __init__(self, loader: DataLoader, reading: Reading) -> None:
        with ranks.together():
            if reading.seconds is not None or reading.corpus is not None:
                raise InputError("seconds= and corpus= are for map-style datasets. A lhotse sampler has both already.")
            self._loader, self._sampler, self._splits = loader, loaders.sampler_of(loader), reading.splits
            source = loaders.source_of(self._sampler)
            self._tokenizer = reading.counter(dataset_of(loader), loader.collate_fn)
            if reading.tokens is None and reading.tokenizer is None and any(map(stored_tokens, first_cuts(source))):
                self._tokenizer = Counter(stored_tokens)
        self.corpus, pool = scan_once(
            source, lambda: scan_cuts(source, self._tokenizer, lambda sizes: reading.kept(sizes).kept, reading.progress)
        )
        with ranks.together():
            kept = reading.kept(self.corpus).require_some().kept
            self.batches = cut_batches(loader, parts_of(self._sampler).transforms, self.corpus, kept, pool)

    def serving(self, plan: Plan) -> DataLoader:
        counter = self._tokenizer if isinstance(self._tokenizer, Counter) else None
        like = self._sampler
        if self._splits and like.world_size == 1 and not isinstance(self._loader.dataset, IterableDataset):
            like = object.__new__(type(like))  # copy.copy would share the attributes of a lhotse sampler
            vars(like).update(vars(self._sampler), world_size=ranks.world_size(), rank=ranks.rank())
        return loaders.with_sampler(self._loader, loaders.sampler_like(plan, like, self._tokenizer, counter))


class RowData:
    def __init__(self, loader: DataLoader, reading: Reading) -> None:
        self._loader, self._order = loader, RowOrder.of(loader, reading.splits)
        if reading.splits and reading.trains:  # as a DistributedSampler does
            self._order = replace(self._order, shuffle=True)
        dataset: Any = loader.dataset
        with ranks.together():
            if reading.corpus is not None and (reading.tokens or reading.seconds):
                raise InputError("corpus= gives each row's seconds and tokens. Leave out seconds= and tokens=.")
            tokenizer = reading.counter(dataset, loader.collate_fn)
        ranks.require_same(len(dataset), "datasets")

        def scanned() -> tuple[Corpus, list[np.ndarray]]:
            if reading.corpus is None:
                return scan_rows(loader, tokenizer, reading.seconds, reading.progress, tokenizer.unit == CHARACTERS)
            given: Any = reading.corpus
            corpus = given if isinstance(given, Corpus) else scan(given, tokenizer=tokenizer, progress=reading.progress)
            require_same_order(dataset, corpus)
            return corpus, []

        self._whole, other_texts = once(scanned, len(dataset))
        with ranks.together():
            rows = self._order.rows
            self.corpus = self._whole if len(rows) == len(dataset) else self._whole.take(rows)
            if self._order.replacement:
                self.corpus = replace(self.corpus, is_sample=True)  # a batch can hold a row many times
            kept = np.zeros(len(dataset), bool)
            kept[rows] = reading.kept(self.corpus).require_some().kept
            self.batches = row_batches(dataset, loader.collate_fn, self._whole, kept, other_texts)

    def serving(self, plan: Plan) -> DataLoader:
        batches, twin = OrderedBatches(plan, self._whole, self._order), copy.copy(self._loader)
        vars(twin).update(
            batch_sampler=batches, sampler=Rows(batches), batch_size=None, drop_last=False, _iterator=None
        )
        return twin
