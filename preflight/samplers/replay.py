"""Running lhotse's own sampler over a corpus's lengths, to see whether the first epochs meet a bad batch."""

import warnings
from collections.abc import Iterator

import numpy as np
from lhotse import CutSet, MonoCut
from lhotse.dataset import sampling

from preflight.corpus.columns import slices
from preflight.corpus.corpus import Corpus
from preflight.corpus.findings import MAX_IDS
from preflight.corpus.lhotse_internals import batches_of_all_ranks
from preflight.memory.shape import Shape
from preflight.planning.capacity import Capacity
from preflight.planning.settings import SamplerSettings
from preflight.planning.verdict import Replay

MAX_REPLAYED_CUTS = 200_000  # lhotse samples some tens of thousands a second


class _BareCuts:
    """Cuts that have only a duration, and their row as id."""

    def __init__(self, corpus: Corpus, sampled: np.ndarray) -> None:
        self._corpus, self._sampled = corpus, sampled

    def __iter__(self) -> Iterator[MonoCut]:
        for part in slices(len(self._corpus), 4096):
            rows = np.flatnonzero(self._sampled[part]) + part.start
            for row, seconds in zip(rows.tolist(), self._corpus.seconds[rows].tolist()):
                yield MonoCut(str(row), 0.0, seconds, 0)

    def __len__(self) -> int:
        return int(self._sampled.sum())


def replay(corpus: Corpus, sampled: np.ndarray, settings: SamplerSettings, capacity: Capacity, epochs: int) -> Replay:
    """Stops at the first batch that does not fit, or after MAX_REPLAYED_CUTS cuts."""
    curve, ranks = capacity.profile.train, settings.world_size
    worst, worst_peak, batches, served, unsampled = None, 0, 0, 0, None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        sampler = _stock_sampler(CutSet(_BareCuts(corpus, sampled)), settings)
        for epoch in range(epochs):
            sampler.set_epoch(epoch)
            seen = np.zeros(len(corpus), bool)
            for number, batch in enumerate(batches_of_all_ranks(sampler)):
                rows = np.array([int(cut.id.partition("_")[0]) for cut in batch])
                rows = rows[np.argsort(-corpus.seconds[rows], kind="stable")]
                shape = Shape(len(rows), float(corpus.seconds[rows[0]]), int(corpus.tokens[rows].max()))
                peak = int(curve.upper_bytes(shape.cuts, shape.seconds, shape.tokens))
                batches, served, seen[rows] = batches + 1, served + len(rows), True
                if shape.cuts > capacity.by_memory(shape.seconds, shape.tokens):
                    ids = tuple(corpus.ids.take(rows[:MAX_IDS]))
                    return Replay(epoch, batches, shape, peak, (epoch, number // ranks), ids, unsampled)
                if peak > worst_peak:
                    worst, worst_peak = shape, peak
                if served >= MAX_REPLAYED_CUTS:
                    return Replay(epoch, batches, worst, worst_peak, None, (), unsampled)
            unsampled = max(unsampled or 0.0, float(1 - seen.sum() / sampled.sum()))
    return Replay(epochs, batches, worst, worst_peak, None, (), unsampled)


def _stock_sampler(cuts: CutSet, settings: SamplerSettings) -> sampling.base.CutSampler:
    names = ["max_duration", "max_cuts", "shuffle", "drop_last", "world_size", "seed"]
    names += ["concatenate_cuts"] if settings.concatenate_cuts else []
    names += [] if settings.is_strict else ["quadratic_duration"]
    arguments = {name: getattr(settings, name) for name in names} | {"rank": 0}
    if settings.is_strict:  # without its weights, a weighted sampler is replayed as a plain one
        return sampling.SimpleCutSampler(cuts, **arguments)
    if settings.sampler == "dynamic":
        return sampling.DynamicCutSampler(cuts, **arguments)
    bins = None if settings.duration_bins is None else list(settings.duration_bins)
    return sampling.DynamicBucketingSampler(
        cuts,
        duration_bins=bins,
        num_buckets=settings.num_buckets if bins is None else len(bins) + 1,
        num_cuts_for_bins_estimate=settings.num_cuts_for_bins_estimate,
        buffer_size=settings.buffer_size,
        **arguments,
    )
