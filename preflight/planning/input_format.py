"""Whether a manifest holds the features or audio that a workload's step imitates."""

import math

from preflight.corpus.corpus import Corpus
from preflight.errors import InputError
from preflight.memory.limits import Limits

LEAST_SAMPLING_RATE = 1000  # a frame rule with a lower rate counts feature frames


def stored_features(corpus: Corpus) -> list[tuple[int, float]]:
    """Each feature size and frame shift that the manifest states, the most common first."""
    counts = corpus.count_by(lambda one: (one.num_features, one.frame_shift) if one.num_features else ())
    return sorted(counts, key=lambda key: -counts[key])  # type: ignore[arg-type]


def require_format(corpus: Corpus, limits: Limits) -> None:
    """A step measured on other input says nothing of this input's memory."""
    if limits.resamples:
        return
    name, rule = corpus.sources[0].name, limits.frames
    # A low rate without a stride counts output frames, which say nothing of the input.
    rate = rule.rate if rule is not None and (rule.stride > 1 or rule.rate >= 100) else 0
    if stored := stored_features(corpus):
        count, shift = stored[0]  # cuts with other features are dropped
        wanted_count = limits.num_features or count
        wanted_shift = limits.frame_shift or (1 / rate if 0 < rate < LEAST_SAMPLING_RATE else shift)
        if count != wanted_count or (shift and not math.isclose(shift, wanted_shift, rel_tol=0.005)):
            raise InputError(
                f"{name} has {count} features every {shift * 1000:g} ms, but the model was set up for {wanted_count} "
                f"every {wanted_shift * 1000:g} ms, so its memory would be wrong. Extract the features as the model "
                "takes them, or give the model these sizes."
            )
        return
    wanted = limits.sampling_rate or (rate if rate >= LEAST_SAMPLING_RATE else 0)
    others = sorted(corpus.count_by(lambda one: one.sampling_rate).keys() - {wanted})
    if wanted and others:
        raise InputError(
            f"{name} has audio at {', '.join(map(str, others[:4]))} Hz, but the model was set up for {wanted:g} Hz, so "
            f"its memory would be wrong. Use cuts.resample({wanted:g}). If your loader resamples the audio, say so "
            "with preflight.Limits(resamples=True)."
        )
