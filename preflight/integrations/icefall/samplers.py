"""The settings of a recipe's stock lhotse sampler."""

from lhotse.dataset import sampling
from lhotse.dataset.sampling.base import CutSampler, TimeConstraint

from preflight.corpus.lhotse_internals import parts_of
from preflight.errors import InputError
from preflight.planning.settings import SamplerKind, SamplerSettings
from preflight.samplers.reading import require_one_cutset


def settings_of(sampler: CutSampler, world_size: int) -> SamplerSettings:
    """As they are now: ``load_state_dict`` has already replaced the limits that the flags gave."""
    parts = parts_of(sampler)
    require_one_cutset(parts.sides)
    kind, limits = _kind_of(sampler), parts.limits
    if limits is not sampler and not isinstance(limits, TimeConstraint):
        raise InputError(f"Cannot judge a sampler with a {type(limits).__name__}. Use preflight.icefall.sampler.")
    bins = tuple(map(float, sampler.duration_bins)) if kind == "bucketing" else None
    buckets = {} if bins is None else {"num_buckets": len(bins) + 1, "buffer_size": sampler.buffer_size}
    return SamplerSettings(
        sampler=kind,
        max_duration=limits.max_duration,
        max_cuts=limits.max_cuts,
        duration_bins=bins,
        quadratic_duration=limits.quadratic_duration,
        concatenate_cuts=bool(getattr(limits, "concatenate_cuts", False)),
        drop_last=bool(sampler.drop_last),
        shuffle=bool(sampler.shuffle),
        num_samples=parts.num_samples,
        world_size=max(sampler.world_size, world_size),
        seed=sampler.seed if isinstance(sampler.seed, int) else 0,
        **buckets,
    )


def _kind_of(sampler: CutSampler) -> SamplerKind:
    if isinstance(sampler, sampling.DynamicBucketingSampler):
        return "bucketing"
    if isinstance(sampler, sampling.DynamicCutSampler):
        return "dynamic"
    if isinstance(sampler, sampling.SimpleCutSampler):
        return "simple" if parts_of(sampler).weights is None else "weighted"
    raise InputError(
        f"Cannot judge a {type(sampler).__name__}; preflight knows lhotse's DynamicBucketing, DynamicCut, SimpleCut "
        "and WeightedSimpleCut samplers. Use preflight.icefall.sampler."
    )
