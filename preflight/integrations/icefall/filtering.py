"""Asking a recipe's filter only about the cuts that decide a verdict.

A filter needs lhotse's objects, which cost ten times the rest of a scan. But a dynamic sampler's worst batches depend
only on each bucket's shortest, longest and wordiest cuts. Taking the others to pass changes no worst batch.
"""

import numpy as np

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
    # With blank lines, rows are not lines. Of two cuts with one id, the filter may keep either.
    if not corpus.refusals and not len(corpus.duplicate_rows):
        passes = _passing(cuts, corpus, workload, settings)
        if passes is not None:
            return corpus if passes.all() else corpus.take(passes)
    return scan(source, workload=workload, progress=False)


def _passing(cuts: LazyCuts, corpus: Corpus, workload: Workload, settings: SamplerSettings) -> np.ndarray | None:
    """False for the cuts that were asked about and removed; None where the filter removes too many for this to pay."""
    bucket = np.searchsorted(settings.duration_bins or (), corpus.seconds)
    members = [np.flatnonzero((bucket == number) & corpus.valid) for number in range(bucket.max() + 1)]
    passes, asked, read = np.ones(len(corpus), bool), np.zeros(len(corpus), bool), np.zeros(len(corpus), bool)
    wanted = ~Selection(corpus).for_model(workload.effective_limits).kept  # the model would fail on these
    sample = np.linspace(0, len(corpus) - 1, SAMPLED_CUTS).astype(int)
    wanted[sample], spare = True, 0
    while True:
        unsettled = [rows for rows in members if not asked[_deciding(corpus, rows[passes[rows]], settings, 0)].all()]
        if not unsettled and asked[wanted].all():
            return passes
        for rows in unsettled:
            wanted[_deciding(corpus, rows[passes[rows]], settings, spare)] = True
        if wanted.mean() > MOST_ASKED_SHARE:
            return None
        if not read[wanted & ~asked].all():
            read = wanted & ~asked
            for rows in unsettled:
                read[_deciding(corpus, rows[passes[rows]], settings, 8 * max(spare, 64))] = True
            ask = cuts.asker(np.flatnonzero(read), [part.cuts for part in corpus.sources])
        rows = np.flatnonzero(wanted & ~asked)
        passes[rows], asked[rows] = ask(rows), True
        if passes[sample].mean() < LEAST_PASSING_SHARE:
            return None
        spare = 8 * max(spare, 1)  # where the filter removed some, it is likely to remove more


def _deciding(corpus: Corpus, rows: np.ndarray, settings: SamplerSettings, spare: int) -> np.ndarray:
    """Of a bucket's rows: a batch of the shortest, the longest and the wordiest, each with ``spare`` runners-up."""
    if not len(rows):
        return rows
    seconds = corpus.seconds[rows]
    batch = int(min((settings.max_duration or np.inf) / seconds.min(), settings.max_cuts or len(rows))) + 1
    counts = ((seconds, batch + spare), (-seconds, 1 + spare), (-corpus.tokens[rows], 1 + spare))
    return np.concatenate([rows[_lowest(scores, count)] for scores, count in counts])


def _lowest(scores: np.ndarray, count: int) -> np.ndarray:
    """Earlier places win ties."""
    limit = np.partition(scores, min(count, len(scores)) - 1)[min(count, len(scores)) - 1]
    return np.concatenate([np.flatnonzero(scores < limit), np.flatnonzero(scores == limit)])[:count]
