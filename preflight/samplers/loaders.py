"""Reading a live DataLoader and its lhotse sampler without moving them, and putting a plan's sampler in its place."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, TypeVar

from lhotse.cut import Cut
from lhotse.dataset import IterableDatasetWrapper
from lhotse.dataset.sampling.base import CutSampler
from torch.utils.data import DataLoader, IterableDataset

from preflight.corpus.lazy import AnyOrder
from preflight.corpus.lhotse_internals import SamplerParts, parts_of
from preflight.corpus.tokenizers import TokenizerLike
from preflight.errors import InputError
from preflight.planning.plan import Plan
from preflight.samplers.cut_sampler import PlanSampler
from preflight.samplers.reading import require_one_cutset

Loader = TypeVar("Loader", bound=DataLoader)


def sampler_of(loader: DataLoader | CutSampler) -> CutSampler:
    """A DataLoader's sampler, which an iterable dataset holds itself."""
    if not isinstance(loader, DataLoader):
        return loader
    return getattr(loader.dataset, "sampler", loader.sampler)


def transforms_of(loader: DataLoader | CutSampler) -> list[object]:
    """What changes the cuts between the sampler and the model."""
    dataset = getattr(loader, "dataset", None)
    dataset = getattr(dataset, "dataset", dataset)
    return [*parts_of(sampler_of(loader)).transforms, *(getattr(dataset, "cut_transforms", None) or ())]


def source_of(sampler: CutSampler) -> AnyOrder:
    """The cuts that the sampler draws from, after the CutSet's filters and its own."""
    parts = _readable_parts(sampler)
    return AnyOrder(parts.sides[0], parts.keep)


def sampler_like(
    plan: Plan, stock: CutSampler, tokenizer: TokenizerLike | None = None, tokens: Callable[[Cut], int] | None = None
) -> PlanSampler:
    """The plan's sampler with the cuts, weights, filter, maps, seed, epoch and ranks of another."""
    parts = _readable_parts(stock)
    sampler = PlanSampler(
        plan,
        parts.sides[0],
        shuffle=bool(stock.shuffle) or parts.weights is not None,
        seed=stock.seed,
        world_size=stock.world_size,
        rank=stock.rank,
        tokenizer=tokenizer,
        weights=parts.weights,
        num_samples=parts.num_samples,
        tokens=tokens,
    )
    if parts.keep is not None:
        sampler.filter(parts.keep)
    for transform in parts.transforms:
        sampler.map(transform)
    sampler.set_epoch(stock.epoch)
    return sampler


def with_sampler(loader: Loader, new_sampler: CutSampler) -> Loader:
    """The same DataLoader with another sampler; torch does not let one be assigned.

    >>> from torch.utils.data import DataLoader
    >>> list(preflight.icefall.with_sampler(DataLoader("abc", batch_size=None), [2, 0]))
    ['c', 'a']
    """
    replaced: dict[str, object] = {"sampler": new_sampler}
    if isinstance(loader.dataset, IterableDataset):
        replaced = {"dataset": (dataset := copy.copy(loader.dataset))}
        if type(dataset) is IterableDatasetWrapper and not hasattr(dataset, "state_dict"):
            dataset.__class__ = _WrapperWithState
        vars(dataset).update(sampler=new_sampler, _sampler_iter=None)
    twin = copy.copy(loader)
    vars(twin).update(replaced, _iterator=None)
    return twin


class _WrapperWithState(IterableDatasetWrapper):
    """For lhotse 1, where ``StatefulDataLoader`` would count batches and trust that the order is the same."""

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "sampler_state": self.sampler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch = state["epoch"]
        self.sampler.load_state_dict(state["sampler_state"])
        self._sampler_iter = iter(self.sampler)


def _readable_parts(sampler: CutSampler) -> SamplerParts:
    parts = parts_of(sampler)
    require_one_cutset(parts.sides)
    if not parts.sides:
        raise InputError(
            f"Cannot find the cuts of a {type(sampler).__name__}. Join its CutSets with + or CutSet.mux, and give them "
            "to one DynamicBucketingSampler."
        )
    return parts
