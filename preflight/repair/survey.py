"""The first look at all cuts, as columns: how much there is, and which need a closer look."""

from typing import NamedTuple

import numpy as np

from preflight.corpus.columns import Chunk, is_valid
from preflight.corpus.corpus import Corpus
from preflight.planning.faults import Traits
from preflight.repair.ledger import Tally
from preflight.repair.rules import Rules
from preflight.repair.words import count_words

_RATE_SHIFT = 15  # of a float32's bits: what is left sorts rates into bins 0.4% wide


class Measures(NamedTuple):
    traits: Traits
    words: np.ndarray  # as a scan counts them
    texts: list[str]
    is_frozen: np.ndarray | bool = False  # the user has marked the cut as one that training skips

    @classmethod
    def of(cls, scanned: Corpus | Chunk, texts: list[str]) -> "Measures":
        if isinstance(scanned, Corpus):
            return cls(Traits.of(scanned), scanned.words, texts)
        formats = np.array([(one.num_features, one.frame_shift) for one in scanned.formats]).reshape(-1, 2)
        columns = [scanned.columns[name] for name in Traits._fields[:5]]
        return cls(Traits(*columns, *formats[scanned.format_index].T), scanned.columns["words"], texts)


class Rates:
    """Finds the median of the cuts' tokens a second, in memory that does not grow with their number."""

    def __init__(self) -> None:
        self._counts = np.zeros(1 << (31 - _RATE_SHIFT), np.int64)

    def add(self, bins: np.ndarray) -> "Rates":
        self._counts += np.bincount(bins, minlength=len(self._counts))
        return self

    def median(self) -> float | None:
        total = int(self._counts.sum())
        middle = np.searchsorted(np.cumsum(self._counts), [(total + 1) // 2, total // 2 + 1])
        return float((middle << _RATE_SHIFT).astype(np.uint32).view(np.float32).mean()) if total else None


def judge(measures: Measures, rules: Rules) -> tuple[Tally, np.ndarray, np.ndarray, np.ndarray]:
    """Their size, which may need repair, which a merge could help, and their bins for :class:`Rates`."""
    seconds, tokens = measures.traits.seconds, measures.traits.tokens
    words, valid = _count_words(measures.texts, measures.words), is_valid(seconds)
    is_open = np.logical_not(measures.is_frozen)
    with np.errstate(invalid="ignore", over="ignore"):
        fine, short = valid & rules.is_fine(measures.traits, words), rules.is_short(measures.traits)
        spoken = valid & (words > 0)
        bins = (tokens[spoken] / seconds[spoken]).astype(np.float32).view(np.uint32) >> _RATE_SHIFT
    return (
        Tally(len(seconds), float(seconds.sum(where=valid)), int(words.sum())),
        ~fine & is_open,
        short & is_open,
        bins,
    )


def _count_words(texts: list[str], scanned: np.ndarray) -> np.ndarray:
    """A scan's counts are exact for plain ASCII, up to the largest number that their column holds."""
    text = "".join(texts)
    if text.isascii() and text.isprintable() and scanned.max(initial=0) < np.iinfo(scanned.dtype).max:
        return scanned.astype(np.int64)
    return np.fromiter(map(count_words, texts), np.int64, len(texts))
