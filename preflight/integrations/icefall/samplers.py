"""Reading a live lhotse sampler without moving it."""

from typing import Any

from lhotse import CutSet
from lhotse.dataset import sampling
from lhotse.dataset.sampling.base import TimeConstraint, _filter_nothing

from preflight.corpus.lazy import AnyOrder
from preflight.errors import InputError
from preflight.planning.settings import SamplerSettings


def sampler_of(loader: Any) -> Any:
    """A DataLoader's lhotse sampler, which an iterable dataset holds itself."""
    return getattr(loader.dataset, "sampler", None) or loader.sampler if hasattr(loader, "dataset") else loader


def transforms_of(loader: Any) -> list[Any]:
    dataset = getattr(loader, "dataset", None)
    dataset = getattr(dataset, "dataset", dataset)
    return [*getattr(sampler_of(loader), "_transforms", ()), *(getattr(dataset, "cut_transforms", None) or ())]


def cuts_of(sampler: Any) -> AnyOrder:
    """The cuts that the sampler draws from, after the CutSet's filters and its own."""
    _require_known(sampler)
    cuts = sampler.data_source._orig_items if isinstance(sampler, sampling.SimpleCutSampler) else sampler.cuts[0]
    keep = sampler._filter_fn
    return AnyOrder(cuts, None if isinstance(keep, _filter_nothing) else keep)


def filtered_cuts(sampler: Any) -> CutSet:
    source = cuts_of(sampler)
    return source.cuts if source.keep is None else source.cuts.filter(source.keep)


def settings_of(sampler: Any, world_size: int) -> SamplerSettings:
    """As they are now: ``load_state_dict`` has already replaced the limits that the flags gave."""
    _require_known(sampler)
    limits = getattr(sampler, "time_constraint", None) or getattr(sampler, "constraint", None) or sampler
    if limits is not sampler and not isinstance(limits, TimeConstraint):
        raise InputError(f"Cannot judge a sampler with a {type(limits).__name__}. Use preflight.icefall.sampler.")
    named: dict[str, Any] = {"sampler": "dynamic"}
    if isinstance(sampler, sampling.DynamicBucketingSampler):
        bins = tuple(map(float, sampler.duration_bins))
        named = {"duration_bins": bins, "num_buckets": len(bins) + 1, "buffer_size": sampler.buffer_size}
    elif isinstance(sampler, sampling.SimpleCutSampler):
        draws = getattr(sampler, "num_samples", None)
        named = {"sampler": "weighted" if draws else "simple", "num_samples": draws}
    return SamplerSettings(
        **named,
        max_duration=limits.max_duration,
        max_cuts=limits.max_cuts,
        quadratic_duration=limits.quadratic_duration,
        concatenate_cuts=bool(getattr(limits, "concatenate_cuts", False)),
        drop_last=bool(sampler.drop_last),
        shuffle=bool(sampler.shuffle),
        world_size=max(sampler.world_size, world_size),
        seed=sampler.seed if isinstance(sampler.seed, int) else 0,
    )


def _require_known(sampler: Any) -> None:
    known = (sampling.DynamicBucketingSampler, sampling.DynamicCutSampler, sampling.SimpleCutSampler)
    if not isinstance(sampler, known):
        raise InputError(
            f"Cannot read a {type(sampler).__name__}; preflight knows lhotse's DynamicBucketing, DynamicCut, SimpleCut "
            "and WeightedSimpleCut samplers. Pass the CutSet to preflight.icefall.sampler as cuts=."
        )
