"""Distributions of a corpus, as plain values for reports."""

import numpy as np
from msgspec import Struct

from preflight.corpus.columns import largest_rows
from preflight.corpus.corpus import Corpus, Source
from preflight.corpus.findings import Example, examples_of
from preflight.token_unit import TokenUnit

PERCENTILES = (1, 25, 50, 75, 99, 99.9)
EXTREME_CUTS = 10
HISTOGRAM_BINS = 8


class Distribution(Struct, frozen=True):
    min: float
    mean: float
    max: float
    percentiles: dict[str, float]


class HistogramBin(Struct, frozen=True):
    """Cuts of more than ``from_seconds`` and at most ``to_seconds``."""

    from_seconds: float
    to_seconds: float
    cuts: int
    seconds: float


class Summary(Struct, frozen=True):
    cuts: int
    total_seconds: float
    min_seconds: float
    max_seconds: float
    sources: tuple[Source, ...]
    is_sample: bool
    token_unit: TokenUnit
    sampling_rates: dict[int, int]  # cuts at each rate
    seconds: Distribution | None
    frames: Distribution | None  # of the cuts that have features
    tokens: Distribution | None
    tokens_per_second: Distribution | None
    longest: tuple[Example, ...]
    shortest: tuple[Example, ...]
    histogram: tuple[HistogramBin, ...]


def summarize(corpus: Corpus) -> Summary:
    valid = corpus.valid
    spoken = valid & (corpus.words > 0)
    ordered = corpus.seconds[valid]
    seconds, histogram = _distribution(ordered), _histogram(ordered)
    del ordered
    has_features = any(features.num_features for features in corpus.formats)
    return Summary(
        cuts=len(corpus),
        total_seconds=corpus.total_seconds,
        min_seconds=seconds.min if seconds else 0.0,
        max_seconds=seconds.max if seconds else 0.0,
        sources=corpus.sources,
        is_sample=corpus.is_sample,
        token_unit=corpus.token_unit,
        sampling_rates=corpus.count_by(lambda features: features.sampling_rate),
        seconds=seconds,
        frames=_frames(corpus) if has_features else None,
        tokens=_distribution(corpus.tokens[spoken]),
        tokens_per_second=_distribution(corpus.tokens_per_second[spoken]),
        longest=examples_of(corpus, largest_rows(corpus.seconds, valid, EXTREME_CUTS)),
        shortest=examples_of(corpus, largest_rows(corpus.seconds, valid, EXTREME_CUTS, sign=-1)),
        histogram=histogram,
    )


def _frames(corpus: Corpus) -> Distribution | None:
    column = corpus.frames
    column[~corpus.valid] = -1
    column.sort()
    return _distribution(column[np.searchsorted(column, 0) :])


def _distribution(ordered: np.ndarray) -> Distribution | None:
    """Sorts the array in place."""
    if not len(ordered):
        return None
    ordered.sort()
    percentiles = {}
    for percent in PERCENTILES:  # as np.percentile gives them, without its copy
        place, fraction = divmod((len(ordered) - 1) * percent / 100, 1)
        pair = ordered[int(place) : int(place) + 2].tolist()
        percentiles[f"{percent:g}"] = float(pair[0] + fraction * (pair[-1] - pair[0]))
    return Distribution(float(ordered[0]), float(ordered.mean(dtype=np.float64)), float(ordered[-1]), percentiles)


def _histogram(ordered: np.ndarray) -> tuple[HistogramBin, ...]:
    """Round edges on a log scale, as many as fit, so that a lone long cut gets a row of its own."""
    if not len(ordered):
        return ()
    low, high = float(ordered[0]), float(ordered[-1])
    for steps in ((1, 1.5, 2, 3, 4, 5, 6, 8), (1, 2, 3, 5), (1, 2, 5), (1, 3), (1,)):
        inner = [edge for power in range(-2, 6) for step in steps if low < (edge := step * 10.0**power) < high]
        if len(inner) < HISTOGRAM_BINS + 1:
            break
    edges = [low, *(round(edge, 6) for edge in inner), high]
    stops = [0, *np.searchsorted(ordered, edges[1:], "right").tolist()]
    return tuple(
        HistogramBin(start, end, last - first, float(ordered[first:last].sum()))
        for start, end, first, last in zip(edges, edges[1:], stops, stops[1:])
    )
