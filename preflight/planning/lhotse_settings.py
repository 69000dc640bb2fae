"""The best safe settings for lhotse's own DynamicBucketingSampler."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from msgspec import Struct, structs

from preflight.memory.shape import Shape
from preflight.planning.capacity import Capacity
from preflight.planning.envelope import UNLIMITED, Envelope
from preflight.planning.forecast import Forecast, forecast
from preflight.planning.keep import KeepRule
from preflight.planning.lengths import Lengths, estimate_bins
from preflight.planning.settings import SamplerSettings
from preflight.planning.trials import runs_for

MAX_LOST_SHARE = 0.02
LEAST_SHARE_FOR_FEW_RUNS = 0.5  # of the largest safe max_duration
BUCKET_COUNTS = (2, 3, 5, 8, 12, 20, 30, 40, 50)
FIRST_CUTS = 10_000  # lhotse's num_cuts_for_bins_estimate
RECIPE_BUFFER_PER_BUCKET = 2_000  # the least that icefall's recipes give, and 10,000 in all

Bins = tuple[float, ...]


class SafeSettings(Struct, frozen=True):
    settings: SamplerSettings
    forecast: Forecast
    corners: tuple[Shape, ...]


def estimated_bins(first: np.ndarray) -> dict[int, Bins]:
    """The bins that lhotse would estimate, for each ``num_buckets`` worth trying."""
    return {count: estimate_bins(first, count) for count in BUCKET_COUNTS if count <= len(first)}


def geometric_bins(first: np.ndarray, keep: KeepRule) -> list[Bins]:
    """Edges at a fixed ratio bound a batch's overshoot by that ratio, in the long tail too."""
    starts = {keep.min_cut_seconds, *np.quantile(first, [0.02, 0.2]).tolist()}
    found = {
        tuple(sorted({float(f"{edge:.3g}") for edge in np.geomspace(start, keep.max_cut_seconds, count + 1)[1:-1]}))
        for start in starts
        for count in (2, 5, 10, 20, 40)
    }
    return sorted(found, key=lambda bins: (len(bins), bins))


def best_flags(
    lengths: Lengths, capacity: Capacity, keep: KeepRule, bins: dict[int, Bins], most_duration: float
) -> SafeSettings | None:
    """The flags. None when not even ``max_duration`` 1 is safe, or lhotse cannot bucket so few cuts."""
    base = SamplerSettings(max_duration=1, world_size=capacity.budget.world_size)
    trials = (
        (
            Envelope(lengths, capacity, edges),
            structs.replace(base, num_buckets=count, buffer_size=min(RECIPE_BUFFER_PER_BUCKET * count, FIRST_CUTS)),
        )
        for count, edges in bins.items()
    )
    return _best(trials, capacity, keep, most_duration)


def strict_flags(lengths: Lengths, capacity: Capacity, keep: KeepRule, most_duration: float) -> SafeSettings | None:
    """The flags for a recipe whose flags choose SimpleCutSampler. Few pass it ``drop_last``, so none is assumed."""
    settings = SamplerSettings(sampler="simple", max_duration=1, world_size=capacity.budget.world_size)
    envelope = Envelope(lengths, capacity, (), strict=True)
    duration = int(min(envelope.safe_max_duration(settings), most_duration, capacity.max_batch_seconds or np.inf))
    if duration < 1:
        return None
    settings = structs.replace(settings, max_duration=duration)
    # Its batches are on average those of one bucket.
    return _level(Envelope(lengths, capacity, ()), settings, capacity, keep, envelope.corners(settings))


def safe_for_validation(lengths: Lengths, capacity: Capacity, bins: Bins) -> int:
    """The largest ``max_duration`` for a recipe's validation sampler, which never drops its last batches."""
    settings = SamplerSettings(max_duration=1, world_size=capacity.budget.world_size)
    return Envelope(lengths, capacity, bins).safe_max_duration(settings, otherwise=UNLIMITED)


def validation_flags(
    lengths: Lengths, capacity: Capacity, keep: KeepRule, bins: dict[int, Bins], max_duration: float
) -> SafeSettings | None:
    """What a recipe's validation sampler does at training's ``max_duration``."""
    if not bins or not max_duration:
        return None
    ((count, edges),) = bins.items()
    ranks = capacity.budget.world_size
    settings = SamplerSettings(max_duration=max_duration, num_buckets=count, shuffle=False, world_size=ranks)
    return _level(Envelope(lengths, capacity, edges), settings, capacity, keep)


def best_arguments(lengths: Lengths, capacity: Capacity, keep: KeepRule, bin_sets: Iterable[Bins]) -> SafeSettings:
    """lhotse's arguments. ``max_cuts`` 1 is always safe, so there always is one."""

    def trials() -> Iterator[tuple[Envelope, SamplerSettings]]:
        for bins in bin_sets:
            envelope = Envelope(lengths, capacity, bins)
            sizes, seconds = envelope.fitting, envelope.spans.seconds
            bins = tuple(edge for edge in bins if edge >= keep.min_cut_seconds) or (keep.max_cut_seconds,)
            base = SamplerSettings(
                max_duration=1,
                duration_bins=bins,
                num_buckets=len(bins) + 1,
                buffer_size=max(int(np.ceil(2 * np.minimum(sizes, envelope.spans.cuts).sum() / 1e4)), 2) * 10_000,
                world_size=capacity.budget.world_size,
            )
            caps = [None, *sorted({int(sizes[0]), int(sizes[len(sizes) // 4]), int(sizes.min()), 1}, reverse=True)]
            for quadratic in (None, *(float(f"{seconds[-1] * ratio:.2g}") for ratio in (8, 3, 1.2, 0.5, 0.2, 0.05))):
                for cap in caps if quadratic is None else caps[:3]:
                    yield envelope, structs.replace(base, quadratic_duration=quadratic, max_cuts=cap)

    level = _best(trials(), capacity, keep, np.inf)
    assert level is not None
    return level


def with_few_runs(
    level: SafeSettings,
    lengths: Lengths,
    capacity: Capacity,
    keep: KeepRule,
    bins: Bins,
    ran: Sequence[Shape],
    most: int,
) -> SafeSettings:
    """``max_duration`` is lowered until ``most`` runs, with those of the shapes in ``ran``, confirm the settings.

    ``bins`` are the sampler's, whether given or estimated.
    """
    settings = level.settings
    if len(runs_for(level.corners, capacity, ran, most)) <= most:
        return level
    envelope = Envelope(lengths, capacity, bins, settings.is_strict)

    def corners(duration: int) -> list[Shape]:
        return envelope.corners(structs.replace(settings, max_duration=duration))

    def runs(duration: int, limit: float) -> int:
        return len(runs_for(keep.bound(corners(duration)), capacity, ran, limit))

    # Steps are cheaper than halved batches.
    high = int(settings.max_duration or 1)
    low = max(int(LEAST_SHARE_FOR_FEW_RUNS * high), 1)
    most = max(most, runs(low, np.inf))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if runs(middle, most) <= most else (low, middle - 1)
    typical = Envelope(lengths, capacity, ()) if settings.is_strict else envelope
    return _level(typical, structs.replace(settings, max_duration=low), capacity, keep, corners(low))


def _best(
    trials: Iterable[tuple[Envelope, SamplerSettings]], capacity: Capacity, keep: KeepRule, most_duration: float
) -> SafeSettings | None:
    most_duration = min(most_duration, max(capacity.max_batch_seconds or np.inf, 1))
    best, fewest = None, np.inf
    for envelope, trial in trials:
        for drop_last in (False, True)[: 1 + (trial.world_size > 2)]:
            settings = structs.replace(trial, drop_last=True) if drop_last else trial
            duration = int(min(envelope.safe_max_duration(settings), most_duration))
            if duration < 1 or envelope.spans.audio.sum() / (duration + envelope.spans.seconds[-1]) > fewest:
                continue
            if drop_last and not (duration := _losing_little(envelope, settings, duration)):
                continue
            settings = structs.replace(settings, max_duration=duration)
            to_beat = 0.99 * fewest  # simpler settings come first, and keep a near tie
            if (
                envelope.fewest_batches(settings) < to_beat
                and (batches := _batches(envelope, settings).sum()) < to_beat
            ):
                best, fewest = (envelope, settings), batches
    return None if best is None else _level(*best, capacity, keep)


def _losing_little(envelope: Envelope, settings: SamplerSettings, most: int) -> int:
    """The largest ``max_duration`` up to ``most`` at which ``drop_last`` loses little, and never a whole bucket."""

    def acceptable(duration: int) -> bool:
        trial = structs.replace(settings, max_duration=duration)
        if envelope.lost_share(trial) > MAX_LOST_SHARE or envelope.never_filled(trial).any():
            return False
        # A full buffer with no full bucket would end the epoch early.
        shortest = envelope.lengths.ordered[envelope.spans.first]
        waiting = np.minimum(duration / shortest, np.minimum(envelope.spans.cuts, trial.max_cuts or np.inf))
        return bool(waiting.sum() < trial.buffer_size)

    low, high, middle = 0, most, most
    while low < high:
        low, high = (middle, high) if acceptable(middle) else (low, middle - 1)
        middle = (low + high + 1) // 2
    return low


def _batches(envelope: Envelope, settings: SamplerSettings) -> np.ndarray:
    sizes = envelope.mean_cuts(settings)
    last_batch = 0 if settings.drop_last else (1 - 1 / sizes) / 2
    return np.maximum(envelope.spans.cuts / sizes + last_batch, 1)


def _level(
    envelope: Envelope, settings: SamplerSettings, capacity: Capacity, keep: KeepRule, worst: Iterable[Shape] = ()
) -> SafeSettings:
    spans, batches = envelope.spans, _batches(envelope, settings)
    corners = keep.bound(worst or envelope.corners(settings))
    padded = envelope.lengths.expected_longest(spans.first, spans.stop, spans.cuts / batches)
    lost = envelope.lost_share(settings)
    outlook = forecast(capacity, corners, batches, spans.cuts, spans.audio, padded, spans.tokens, lost)
    return SafeSettings(settings, outlook, corners)
