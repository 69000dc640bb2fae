"""What is wrong or suspicious in a corpus, with counts, hours and ids."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np
from msgspec import Struct

from preflight.corpus.columns import largest_rows
from preflight.corpus.faults import Flag
from preflight.corpus.records import Features
from preflight.notes import Facts

if TYPE_CHECKING:
    from preflight.corpus.corpus import Corpus

MAX_IDS = 1000
EXAMPLES = 3

# Speaking rates are judged against the corpus's own median, since tokens a second vary tenfold between scripts
# and tokenizers. The absolute bounds catch a corpus that is small or wrong throughout.
SLOW_FACTOR, SLOWEST_TOKENS_PER_SECOND, SLOW_MIN_SECONDS = 6, 0.3, 5.0
FAST_FACTOR, FASTEST_TOKENS_PER_SECOND, FAST_MIN_TOKENS = 4, 100.0, 8
SPOKEN_WORDS_PER_SECOND, TOKENS_IN_A_WORD = 5, 12  # at most; people do speak so, whatever the median
# A rate that this many of an input's cuts share is its nature, as with commands in clips of a fixed length.
COMMON_SHARE, COMMON_CUTS, LONGEST_COMMAND_SECONDS = 0.05, 10, 15.0

FLAG_KINDS = {
    "supervision_outside_cut": Flag.STICKS_OUT,
    "no_supervision": Flag.NO_SUPERVISION,
    "several_supervisions": Flag.SEVERAL_SUPERVISIONS,
    "unknown_pieces": Flag.UNKNOWN_PIECES,
    "no_text": Flag.NO_TEXT | Flag.NULL_TEXT,
    "short_supervision": Flag.SHORT_SUPERVISION,
    "past_source": Flag.PAST_SOURCE,
    "inconsistent": Flag.INCONSISTENT,
}


class Example(Struct, frozen=True):
    id: str
    seconds: float | None  # None where the duration is NaN or infinite
    tokens: int
    words: int


class Finding(Struct, frozen=True):
    kind: str
    count: int
    seconds: float
    ids: tuple[str, ...]  # worst first, MAX_IDS at most
    examples: tuple[Example, ...]  # the first few ids, with their sizes
    facts: Facts = {}


def examples_of(corpus: Corpus, rows: np.ndarray) -> tuple[Example, ...]:
    return tuple(
        Example(cut_id, float(seconds) if np.isfinite(seconds) else None, int(tokens), int(words))
        for cut_id, seconds, tokens, words in zip(
            corpus.ids.take(rows), corpus.seconds[rows], corpus.tokens[rows], corpus.words[rows]
        )
    )


def finding(
    corpus: Corpus, kind: str, chosen: np.ndarray, facts: Facts, score: np.ndarray | None = None, sign: int = 1
) -> list[Finding]:
    """A finding about the chosen cuts (longest first, unless scored otherwise), or nothing if there are none."""
    count = int(np.count_nonzero(chosen))
    if not count:
        return []
    rows = largest_rows(corpus.seconds if score is None else score, chosen, MAX_IDS, sign)
    seconds = float(corpus.seconds.sum(where=chosen & corpus.valid))
    ids = tuple(corpus.ids.take(rows))
    return [Finding(kind, count, seconds, ids, examples_of(corpus, rows[:EXAMPLES]), facts)]


def find_faults(corpus: Corpus) -> tuple[Finding, ...]:
    found = finding(corpus, "invalid_duration", ~corpus.valid, {"place": next(iter(corpus.invalid_places), None)})
    found += _speaking_rates(corpus)
    found += _flagged(corpus)
    duplicates = np.zeros(len(corpus), bool)
    duplicates[corpus.duplicate_rows] = True
    found += finding(corpus, "duplicate_id", duplicates, {})
    found += _odd_formats(corpus, "mixed_sampling_rates", lambda f: f"{f.sampling_rate} Hz" if f.sampling_rate else "")
    found += _odd_formats(
        corpus,
        "mixed_feature_sizes",
        lambda f: f"{f.num_features} features every {f.frame_shift * 1000:g} ms" if f.num_features else "",
    )
    for source in corpus.sources:
        if source.assumed_rate:
            field = "utt2num_samples" if source.format == "kaldi" else "samples"
            facts: Facts = {"name": source.name, "rate": source.assumed_rate, "field": field}
            found.append(Finding("assumed_rate", source.cuts, 0.0, (), (), facts))
    if corpus.refusals:
        found.append(
            Finding("lhotse_refuses", len(corpus.refusals), 0.0, (), (), {"what": "; ".join(corpus.refusals[:5])})
        )
    return tuple(found)


def plausible_rates(median_tokens_per_second: float) -> tuple[float, float]:
    """The range of tokens a second outside which a transcript probably does not match its audio."""
    return (
        max(median_tokens_per_second / SLOW_FACTOR, SLOWEST_TOKENS_PER_SECOND),
        min(median_tokens_per_second * FAST_FACTOR, FASTEST_TOKENS_PER_SECOND),
    )


def mismatched_text(corpus: Corpus) -> tuple[np.ndarray, np.ndarray, float]:
    """Which cuts have too little text for their audio, which too much, and the median tokens a second."""
    spoken = corpus.valid & (corpus.words > 0)
    rates = corpus.tokens_per_second
    median = corpus.median_tokens_per_second
    slowest, fastest = plausible_rates(median)
    slow = spoken & (rates < slowest) & (corpus.seconds >= SLOW_MIN_SECONDS)
    slow &= (rates < median / SLOW_FACTOR) | (corpus.seconds > LONGEST_COMMAND_SECONDS)
    fast = spoken & (rates > fastest) & (corpus.tokens >= FAST_MIN_TOKENS)
    rows = np.flatnonzero(fast)
    words = corpus.words[rows].astype(np.int64)
    is_speech = words <= SPOKEN_WORDS_PER_SECOND * corpus.seconds[rows]
    fast[rows[is_speech & (corpus.tokens[rows] <= TOKENS_IN_A_WORD * words)]] = False
    stop = 0
    for source in corpus.sources:
        own = slice(stop, stop := stop + source.cuts)
        if _are_common(slow[own], spoken[own]):
            slow[own] &= corpus.seconds[own] > LONGEST_COMMAND_SECONDS
        if _are_common(fast[own], spoken[own]):
            fast[own] &= rates[own] > FASTEST_TOKENS_PER_SECOND
    return slow, fast, median


def _are_common(odd: np.ndarray, spoken: np.ndarray) -> bool:
    count, total = int(np.count_nonzero(odd)), int(np.count_nonzero(spoken))
    return 2 * count > total or count >= max(COMMON_CUTS, COMMON_SHARE * total)


def _speaking_rates(corpus: Corpus) -> list[Finding]:
    slow, fast, median = mismatched_text(corpus)
    slowest, fastest = plausible_rates(median)
    rates = corpus.tokens_per_second
    return [
        *finding(corpus, "text_too_short", slow, {"limit": slowest, "median": median}, rates, sign=-1),
        *finding(corpus, "text_too_long", fast, {"limit": fastest, "median": median}, rates),
    ]


def _flagged(corpus: Corpus) -> Iterator[Finding]:
    expects_text = corpus.has_text or any(source.columns and source.columns.text for source in corpus.sources)
    normal = {"no_text": not expects_text, "short_supervision": not corpus.is_transcribed}  # for other tasks
    present = int(np.bitwise_or.reduce(corpus.flags))
    for kind, flag in FLAG_KINDS.items():
        if flag & present and not normal.get(kind):
            yield from finding(corpus, kind, ((corpus.flags & int(flag)) > 0) & corpus.valid, {})


def _odd_formats(corpus: Corpus, kind: str, label_of: Callable[[Features], str]) -> list[Finding]:
    labels = [label_of(features) for features in corpus.formats]
    counts = corpus.count_by(label_of) if len(set(labels)) > 1 else {}
    if len(counts) < 2:
        return []
    usual, *others = sorted(counts, key=lambda label: -counts[label])
    odd = np.array([label in others for label in labels])[corpus.format_index]
    return finding(corpus, kind, odd, {"odd": ", ".join(others[:4]), "usual": usual})
