"""A running recipe: the workload of its model, and the cuts of its loaders."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeAlias

from lhotse.cut import Cut
from lhotse.dataset import PrecomputedFeatures
from lhotse.dataset.sampling.base import CutSampler
from msgspec import structs
from torch.utils.data import DataLoader

from preflight.corpus import lhotse_internals
from preflight.corpus.corpus import Corpus
from preflight.corpus.lazy import AnyOrder
from preflight.corpus.scanner import scan
from preflight.errors import InputError
from preflight.integrations.icefall.data_module import saves_sampler
from preflight.integrations.icefall.filtering import scan_for_verdict
from preflight.integrations.icefall.steps import RecipeSteps
from preflight.integrations.icefall.text import caching_words
from preflight.memory.profile import Loaders
from preflight.planning.input_format import stored_features
from preflight.planning.settings import SamplerSettings
from preflight.probing.shared_scan import scan_once
from preflight.probing.snapshot import Snapshot
from preflight.samplers import loaders

Loader: TypeAlias = DataLoader | CutSampler
ValidLoaders: TypeAlias = Loader | Sequence[Loader] | Mapping[str, Loader] | None


class LiveRecipe:
    """Make it inside ``ranks.together``, and scan outside."""

    def __init__(
        self,
        compute_loss: Callable[..., Sequence[Any]],
        values: Mapping[str, object],
        train_dl: Loader | None,
        cuts: Iterable[Cut] | None,
        valid_dl: ValidLoaders,
    ) -> None:
        self.stock = None if train_dl is None else loaders.sampler_of(train_dl)
        self.source = AnyOrder(() if cuts is None else cuts) if self.stock is None else loaders.source_of(self.stock)
        self.valid_dls = _listed(valid_dl)
        self._dev_sources = [loaders.source_of(loaders.sampler_of(loader)) for loader in self.valid_dls]
        self._datasets = [getattr(loader, "dataset", None) for loader in (train_dl, *self.valid_dls)]
        self._processor = values["sp"]
        self.steps = RecipeSteps("this recipe", compute_loss, values, self._datasets[0], _frame_shift(self.source))
        workload = self.steps.workload([] if train_dl is None else loaders.transforms_of(train_dl))
        self.workload = replace(workload, loaders=Loaders(saves_sampler=saves_sampler(compute_loss)))

    def scan(self, judged: SamplerSettings | None = None) -> tuple[Corpus, Corpus | None]:
        """The training cuts, or as many as decide a verdict on ``judged``; and those of all validation loaders."""
        with self._random_state_kept(), caching_words(self.steps.tokenizer, self._processor):
            return scan_once([self.source, *self._dev_sources], lambda: self._scanned(judged))

    def _scanned(self, judged: SamplerSettings | None) -> tuple[Corpus, Corpus | None]:
        workload = self.workload
        if judged is None:
            corpus = scan(self.source, workload=workload, progress=False)
        else:
            corpus = scan_for_verdict(self.source, workload, judged)
        dev = scan(self._dev_sources, workload=workload, progress=False) if self._dev_sources else None
        for dataset, part in zip(self._datasets, [corpus, *(dev.by_source() if dev else ())]):
            _require_features(dataset, part)
        return replace(corpus, sources=(structs.replace(corpus.sources[0], name="CutSet", cuts=len(corpus)),)), dev

    @contextmanager
    def _random_state_kept(self) -> Iterator[None]:
        snapshot = Snapshot(self.steps.device)  # a filter or a map may draw from the global generators
        try:
            yield
        finally:
            snapshot.restore()


def _listed(valid_dl: ValidLoaders) -> list[Loader]:
    if isinstance(valid_dl, Mapping):
        return list(valid_dl.values())
    return list(valid_dl) if isinstance(valid_dl, Sequence) else [] if valid_dl is None else [valid_dl]


def _frame_shift(source: AnyOrder) -> float | None:
    """Of the first cut; the scan then checks all the others."""
    branch = next(lhotse_internals.branches(source.cuts, any_order=True))
    is_repeatable = isinstance(branch.origin, str | list)
    return getattr(next(replace(branch, stages=()).cuts(), None), "frame_shift", None) if is_repeatable else None


def _require_features(dataset: object, corpus: Corpus) -> None:
    """The keep rule drops the odd cut without them, and lets a plan be made before any are computed."""
    if isinstance(getattr(dataset, "input_strategy", None), PrecomputedFeatures) and not stored_features(corpus):
        raise InputError(
            "The cuts have no features for the recipe's dataset to load. Compute them, or train with "
            "--on-the-fly-feats 1."
        )
