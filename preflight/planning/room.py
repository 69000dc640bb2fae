"""The filter to print beside a stock sampler's settings: none if it can be done without, else one with room.

A plan's own rule ends at the shortest and the longest cut scanned. Pasted as it is, it would drop a cut of 10.01 s
from next month's data without a word.
"""

import math

import numpy as np
from msgspec import structs

from preflight.planning.capacity import Capacity
from preflight.planning.keep import Ceiling, KeepRule
from preflight.planning.lhotse_settings import SafeSettings
from preflight.planning.plan import Plan

REACH = 2  # the most that a limit moves, as a factor
ROUND_SECONDS = np.unique([step * count for step in (0.01, 0.1, 1, 10, 100) for count in range(1, 101)]).round(2)


def filter_for(plan: Plan, safe: SafeSettings) -> KeepRule | None:
    """A rule that keeps the same scanned cuts as the plan's, and as many others as these settings can take."""
    corpus, keep = plan.corpus, plan.keep
    if corpus is None:
        return keep
    if plan.kept_cuts == len(corpus) and not corpus.is_sample:
        return None
    seconds, limits, request = corpus.seconds, plan.profile.limits.for_manifest(), plan.request
    low, high = keep.min_cut_seconds, keep.max_cut_seconds
    shorter = ROUND_SECONDS[
        (low > ROUND_SECONDS)
        & (max(low / REACH, limits.min_cut_seconds, request.min_cut_seconds or 0) <= ROUND_SECONDS)
        & (seconds.max(where=seconds < low, initial=0) < ROUND_SECONDS)
    ]
    longer = ROUND_SECONDS[
        (high < ROUND_SECONDS)
        & (min(high * REACH, limits.max_cut_seconds or math.inf, request.max_cut_seconds or math.inf) >= ROUND_SECONDS)
        & (seconds.min(where=seconds > high, initial=math.inf) > ROUND_SECONDS)
    ]
    capacity = Capacity(plan.profile, plan.budget)
    low = min(shorter[_takes_shorter(safe, capacity, shorter, low)].tolist(), default=low)
    high = max(longer[_takes_longer(safe, capacity, longer, keep)].tolist(), default=high)
    ceilings = (*keep.ceilings[:-1], Ceiling(high, keep.ceilings[-1].max_tokens))
    return structs.replace(keep, min_cut_seconds=low, ceilings=ceilings)


def _takes_shorter(safe: SafeSettings, capacity: Capacity, limits: np.ndarray, low: float) -> np.ndarray:
    """Shorter cuts put more in a batch. In the first bucket, one cut of each batch can be as long as its edge."""
    settings, first = safe.settings, min(safe.corners, key=lambda shape: shape.seconds)
    quadratic = limits**2 / (settings.quadratic_duration or math.inf)
    cuts = np.minimum((settings.max_duration or math.inf) / (limits + quadratic), settings.max_cuts or math.inf)
    padded = np.maximum(limits, low) if settings.is_strict else np.full(len(limits), first.seconds)
    fits = cuts <= capacity.by_memory(padded, first.tokens)
    if not settings.is_strict and settings.world_size > 2 and not settings.drop_last:  # last batches are merged
        fits &= cuts <= first.cuts
    return np.logical_and.accumulate(fits[::-1])[::-1]


def _takes_longer(safe: SafeSettings, capacity: Capacity, limits: np.ndarray, keep: KeepRule) -> np.ndarray:
    """A longer cut joins the last bucket's fullest batch, and has more text in proportion."""
    longest = max(shape.seconds for shape in safe.corners)
    fits = np.ones(len(limits), bool)
    for shape in (shape for shape in safe.corners if shape.seconds == longest):
        tokens = shape.tokens * (np.ones(len(limits)) if keep.drops_by_tokens else limits / longest)
        fits &= shape.cuts <= capacity.by_memory(limits, np.ceil(tokens))
    return np.logical_and.accumulate(fits)
