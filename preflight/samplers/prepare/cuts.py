"""A lhotse loader's batches, made from chosen cuts by its own transforms, dataset and collator."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from lhotse import CutSet
from torch.utils.data import DataLoader

from preflight.corpus.corpus import Corpus
from preflight.samplers.prepare.cut_pool import CutPool
from preflight.samplers.prepare.luck import Luck, randomness_restored
from preflight.samplers.prepare.reach import generators_in, reachable
from preflight.samplers.prepare.worst import SizeIndex, WorstBatches, typical_rows

if TYPE_CHECKING:
    from lhotse.cut import Cut

Transform = Callable[[CutSet], CutSet]


def cut_batches(
    loader: DataLoader, transforms: Sequence[Transform], corpus: Corpus, kept: np.ndarray, pool: CutPool
) -> WorstBatches:
    """``transforms`` are those that the sampler applies to each batch."""
    index = SizeIndex(corpus, kept)
    return WorstBatches(index, _CutMaker(loader, transforms, index, pool))


def dataset_of(loader: DataLoader) -> Any:
    """The one that takes a CutSet."""
    is_wrapped = hasattr(loader.dataset, "sampler") and hasattr(loader.dataset, "dataset")
    return loader.dataset.dataset if is_wrapped else loader.dataset  # type: ignore[attr-defined]


class _CutMaker:
    def __init__(self, loader: DataLoader, transforms: Sequence[Transform], index: SizeIndex, pool: CutPool) -> None:
        self._dataset, self._collate, self._transforms = dataset_of(loader), loader.collate_fn, transforms
        self._corpus, self._pool = index.corpus, pool
        self._forgives = any(
            getattr(part, "__dict__", {}).get("fault_tolerant") for part in reachable([self._dataset], 2)
        )
        self._generators = generators_in(self._dataset, self._collate, *transforms)
        self._stored = cache(self._readable)
        short, long = typical_rows(index, self)
        self._renames = True
        with randomness_restored(self._generators):
            try:
                self._load([short] * 2)
            except KeyError:  # it looks each cut's labels up by id
                self._renames = False
        self._luck = Luck.of(self._generators, [partial(self._load, rows) for rows in ([long], [short] * 3)])

    def batch(self, rows: Sequence[int], shortened: bool) -> Any:
        return self._luck.worst(partial(self._load, rows, shortened), shortened)

    def is_skipped(self, row: int) -> bool:
        return self._stored(row, False) is None

    def _readable(self, row: int, shortest: bool) -> bytes | None:
        stored = self._pool.stored(self._corpus.seconds[row], int(self._corpus.tokens[row]), shortest)
        try:
            if stored and self._forgives and (cut := pickle.loads(stored)).has_recording:
                cut.load_audio()
        except Exception:  # the dataset would drop it, and a batch of its copies would measure nothing
            return None
        return stored

    def _load(self, rows: Sequence[int], shortest: bool = False) -> Any:
        stored = {row: self._stored(row, shortest) or self._stored(row, False) or b"" for row in set(rows)}
        cuts: list[Cut] = [pickle.loads(stored[row]) for row in rows]
        seen = set()
        for number, cut in enumerate(cuts):
            if cut.id in seen and self._renames:
                cut.id = f"{cut.id}_dup{number}"  # as lhotse names them; its datasets refuse an id twice
            seen.add(cut.id)
        batch = CutSet.from_cuts(cuts)
        for transform in self._transforms:
            batch = transform(batch)
        for cut in batch:
            cut.dataloading_info = {"rank": 0, "world_size": 1, "worker_id": None}  # as a sampler attaches it
        return self._collate(self._dataset[batch])
