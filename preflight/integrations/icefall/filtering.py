"""Asking a recipe's filter only about the cuts that decide a verdict.

A filter needs lhotse's objects, which cost ten times the rest of a scan. But a dynamic sampler's worst batches depend
only on each bucket's shortest, longest and wordiest cuts. Taking the others to pass changes no worst batch.
"""

import numpy as np

from preflight.corpus.columns import largest_rows
from preflight.corpus.corpus import Corpus
from preflight.corpus.lazy import AnyOrder, LazyCuts
from preflight.corpus.scanner import scan
from preflight.planning.selection import Selection
from preflight.planning.settings import SamplerSettings
from preflight.probing.workload import Workload

MIN_STORED_BYTES = 4 << 20  # below this, asking about every cut is quick
MOST_ASKED_SHARE = 0.2  # past this, so is asking about every cut on all cores
SAMPLED_CUTS, LEAST_PASSING_SHARE = 300, 0.8  # with fewer, the share that an epoch skips would read too low


def scan_for_verdict(source: AnyOrder, workload: Workload, settings: SamplerSettings) -> Corpus:
    """A superset of the filtered cuts that has the same worst batches under these settings."""
    cuts = LazyCuts(source)
    if settings.is_strict or not cuts.only_filters_files or (cuts.stored_bytes or 0) < MIN_STORED_BYTES:
        return scan(source, workload=workload, progress=False)
    corpus = scan(cuts.paths, workload=workload, progress=False)
    bucket = np.searchsorted(settings.duration_bins or (), corpus.seconds)
    passes, asked = np.ones(len(corpus), bool), np.zeros(len(corpus), bool)
    wanted = ~Selection(corpus).for_model(workload.effective_limits).kept  # the model would fail on these
    spare = 64
    sample = np.linspace(0, len(corpus) - 1, SAMPLED_CUTS).astype(int)
    wanted[sample] = True
    # With blank lines, rows are not lines. Of two cuts with one id, the filter may keep either.
    while not corpus.refusals and not len(corpus.duplicate_rows):
        if asked[_deciding(corpus, bucket, passes, settings, 0)].all() and asked[wanted].all():
            return corpus if passes.all() else corpus.take(passes)
        wanted[_deciding(corpus, bucket, passes, settings, spare)] = True
        if wanted.mean() > MOST_ASKED_SHARE:
            break
        rows = np.flatnonzero(wanted & ~asked)
        passes[rows], asked[rows] = cuts.passes(rows, [part.cuts for part in corpus.sources]), True
        spare *= 8  # a filter that removed all of those is likely to remove many more
        if passes[sample].mean() < LEAST_PASSING_SHARE:
            break
    return scan(source, workload=workload, progress=False)


def _deciding(
    corpus: Corpus, bucket: np.ndarray, passes: np.ndarray, settings: SamplerSettings, spare: int
) -> np.ndarray:
    found = []
    for number in range(bucket.max() + 1):
        rows = np.flatnonzero((bucket == number) & passes & corpus.valid)
        if len(rows):
            seconds, every = corpus.seconds[rows], np.ones(len(rows), bool)
            batch = int(min((settings.max_duration or np.inf) / seconds.min(), settings.max_cuts or len(rows))) + 1
            found += [
                rows[largest_rows(seconds, every, batch + spare, sign=-1)],
                rows[largest_rows(seconds, every, 1 + spare)],
                rows[largest_rows(corpus.tokens[rows], every, 1 + spare)],
            ]
    return np.concatenate([np.empty(0, np.int64), *found])
