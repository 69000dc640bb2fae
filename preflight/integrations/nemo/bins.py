"""A plan's buckets as NeMo's ``bucket_duration_bins`` and ``bucket_batch_size``."""

import numpy as np

from preflight.errors import InputError
from preflight.planning.capacity import Capacity
from preflight.planning.plan import Plan
from preflight.token_unit import CHARACTERS

SLOWEST_SPEED = 0.9  # of NeMo's perturb_speed
ROUNDING_SECONDS = 0.01  # manifests round lengths, and NeMo reads the exact ones from the audio files
SPARE_SHARE = 0.9  # of what fits, for the bin that takes those slightly longer cuts
DIGITS = 8  # as lhotse rounds lengths

Bin = tuple[float, int]  # seconds and tokens


def is_2d(plan: Plan) -> bool:
    """NeMo counts the tokenizer's tokens. Characters mean nothing to it."""
    return plan.token_unit != CHARACTERS and plan.keep.max_cut_tokens > 0


def stretch(plan: Plan) -> float:
    """NeMo changes the speed before it buckets, so its bins are in the seconds that the model gets."""
    limits = plan.profile.limits
    return min(limits.longest_factor, 1 / SLOWEST_SPEED) if limits.shortest_factor < 1 else 1.0


def length_limits(plan: Plan) -> tuple[float, float]:
    """NeMo's ``min_duration`` and ``max_duration``. They leave room for rounding, unless that lets a dropped cut in."""
    low, high = plan.min_cut_seconds, plan.max_cut_seconds
    limits, request = plan.profile.limits.for_manifest(), plan.request
    low = max(low - ROUNDING_SECONDS, limits.min_cut_seconds, request.min_cut_seconds or 0)
    high = min(high + ROUNDING_SECONDS, limits.max_cut_seconds or np.inf, request.max_cut_seconds or np.inf)
    return round(low * limits.shortest_factor, DIGITS), round(high * stretch(plan), DIGITS)


def batch_sizes(plan: Plan) -> dict[Bin, int]:
    """In NeMo's order. A cut goes to the first bin that it is within."""
    sizes = {(bucket.max_seconds, bucket.max_tokens): bucket.batch_size for bucket in plan.buckets}
    capacity, longest = Capacity(plan.profile, plan.budget, plan.request.max_batch_seconds), length_limits(plan)[1]
    if not is_2d(plan):
        sizes = _by_duration(plan, sizes)
    bins = {(round(seconds * stretch(plan), DIGITS), tokens): size for (seconds, tokens), size in sizes.items()}
    for ceiling in plan.keep.ceilings if is_2d(plan) else plan.keep.ceilings[-1:]:
        seconds = min(round((ceiling.max_seconds + ROUNDING_SECONDS) * stretch(plan), DIGITS), longest)
        tokens = ceiling.max_tokens if is_2d(plan) else plan.keep.max_cut_tokens
        size = min(int(SPARE_SHARE * capacity(seconds / stretch(plan), tokens)), plan.kept_cuts)
        bins.setdefault((seconds, tokens), max(size, 1))
    return dict(sorted(bins.items()))


def _by_duration(plan: Plan, sizes: dict[Bin, int]) -> dict[Bin, int]:
    """Each length gets the smallest batch of any cut that can have that length."""
    if plan.keep.drops_by_tokens and any(found.kind in ("too_many_tokens", "cannot_fit") for found in plan.dropped):
        raise InputError(
            "The plan drops cuts for their text, which NeMo can filter only in its own tokens. Plan with the model's "
            "--tokenizer, or set those cuts aside with preflight fix."
        )
    edges = sorted({seconds for seconds, _ in sizes})
    lower = dict(zip(edges, [0.0, *edges]))
    faster = plan.profile.limits.shortest_factor / stretch(plan)
    return {
        (edge, plan.keep.max_cut_tokens): min(
            size for (seconds, _), size in sizes.items() if lower[seconds] * faster < edge <= seconds
        )
        for edge in edges
    }
