"""The one answer to "can this cut be trained on?": it can if it has none of these faults.

The planner and ``check`` put them to a corpus, and the samplers to each cut. A ``KeepRule`` is generated from the
result, for ``fix`` and for printed filters.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from msgspec import Struct

from preflight.corpus.corpus import Corpus
from preflight.corpus.faults import Flag, faults_of
from preflight.errors import InputError
from preflight.memory.limits import Limits, Supervisions
from preflight.notes import Facts
from preflight.planning.capacity import Capacity
from preflight.planning.input_format import stored_features

if TYPE_CHECKING:
    from lhotse.cut import Cut

_ASR = Flag.PAST_SOURCE | Flag.STICKS_OUT | Flag.NO_SUPERVISION | Flag.NULL_TEXT | Flag.INCONSISTENT
REFUSED_FLAGS: dict[Supervisions, int] = {
    "any": int(Flag.PAST_SOURCE),
    "inside": _ASR,
    "one": _ASR | Flag.NO_TEXT | Flag.SEVERAL_SUPERVISIONS,
    "one_whole": _ASR | Flag.NO_TEXT | Flag.SEVERAL_SUPERVISIONS | Flag.SHORT_SUPERVISION,
}
FLAG_FAULTS = {
    "past_source": int(Flag.PAST_SOURCE),
    "inconsistent": int(Flag.INCONSISTENT),
    "no_supervision": int(Flag.NO_SUPERVISION),
    "no_text": Flag.NO_TEXT | Flag.NULL_TEXT,
    "supervision_outside_cut": int(Flag.STICKS_OUT),
    "several_supervisions": int(Flag.SEVERAL_SUPERVISIONS),
    "short_supervision": int(Flag.SHORT_SUPERVISION),
}
NORMAL_SHARE = 0.5  # a corpus with a fault in this many of its cuts was made for a loader and model that take it


class Traits(NamedTuple):
    """What the faults ask about: numbers for one cut, or columns."""

    seconds: Any
    tokens: Any
    repeats: Any = 0  # tokens equal to the one before
    flags: Any = 0
    largest_label: Any = -1
    num_features: Any = 0  # 0 without stored features
    frame_shift: Any = 0.0

    @staticmethod
    def of(corpus: Corpus, rows: slice | np.ndarray = slice(None)) -> Traits:
        index = corpus.format_index[rows] if len(corpus.formats) > 1 else 0
        sizes, shifts = np.array([(one.num_features or 0, one.frame_shift or 0) for one in corpus.formats]).T
        columns = corpus.seconds, corpus.tokens, corpus.repeats, corpus.flags, corpus.largest_label
        return Traits(*(column[rows] for column in columns), sizes[index], shifts[index])  # type: ignore[call-arg]


class Fault(NamedTuple):
    kind: str
    facts: Facts
    found_in: Callable[[Traits], Any]


class Refusals(Struct, frozen=True, kw_only=True):
    """The faults that were settled by looking at the corpus, and so are saved with a plan."""

    flags: int = 0
    vocabulary: int | None = None
    features: tuple[int, float] | None = None  # the size and frame shift that all cuts must share
    needs_features: bool = False  # a cut without any is refused too
    little_text: tuple[float, float] | None = None  # longer than these seconds, at under these tokens a second
    much_text: tuple[int, float] | None = None  # from these tokens up, at over these tokens a second

    @staticmethod
    def of(corpus: Corpus, limits: Limits) -> Refusals:
        stored = [] if limits.resamples else stored_features(corpus)
        lacking = bool(stored and limits.num_features) and not all(one.num_features for one in corpus.formats)
        features = stored[0] if len(stored) > 1 or lacking else None
        return Refusals(
            flags=refused_flags(corpus, limits.supervisions),
            vocabulary=limits.vocabulary,
            features=features,
            needs_features=lacking,
        )

    def faults(self) -> Iterator[Fault]:
        for kind, flags in FLAG_FAULTS.items():
            if flags & self.flags:
                yield _flagged(kind, flags & self.flags)
        if size := self.vocabulary:
            yield Fault("label_past_vocabulary", {"limit": size}, lambda cut: cut.largest_label >= size)
        if self.features:
            (count, shift), fewest = self.features, 0 if self.needs_features else 1
            yield Fault(
                "other_features",
                {"num_features": count, "frame_shift": shift},
                lambda cut: (cut.num_features >= fewest) & ((cut.num_features != count) | (cut.frame_shift != shift)),
            )
        if self.little_text:
            longest, slowest = self.little_text
            yield Fault(
                "long_with_little_text",
                {"seconds": longest, "limit": slowest},
                lambda cut: (cut.seconds > longest) & (cut.tokens < slowest * cut.seconds),
            )
        if self.much_text:
            fewest_tokens, fastest = self.much_text
            yield Fault(
                "short_with_much_text",
                {"tokens": fewest_tokens, "limit": fastest},
                lambda cut: (cut.tokens >= fewest_tokens) & (cut.tokens > fastest * cut.seconds),
            )


def refused_flags(corpus: Corpus, supervisions: Supervisions) -> int:
    def normal(flag: Flag) -> int:
        return flag if np.count_nonzero(corpus.flags & int(flag)) > NORMAL_SHARE * len(corpus) else 0

    if supervisions == "auto" and corpus.is_transcribed:
        return REFUSED_FLAGS["one_whole"] & ~int(normal(Flag.SHORT_SUPERVISION) | normal(Flag.INCONSISTENT))
    if supervisions == "inside":
        return REFUSED_FLAGS["inside"] & ~int(normal(Flag.INCONSISTENT))
    return REFUSED_FLAGS["any" if supervisions == "auto" else supervisions]


def reaches_past_source(cut: Cut) -> bool:
    """Whether lhotse would fail to load a cut, since it reaches outside its recording or features.

    >>> cuts = cuts.filter(lambda cut: not preflight.reaches_past_source(cut))
    """
    return bool(faults_of(cut) & Flag.PAST_SOURCE)


def is_inconsistent(cut: Cut) -> bool:
    """Whether a cut's fields contradict each other, so that lhotse's ``validate`` would stop training at it.

    >>> cuts = cuts.filter(lambda cut: not preflight.is_inconsistent(cut))
    """
    return bool(faults_of(cut) & Flag.INCONSISTENT)


def _flagged(kind: str, flags: int) -> Fault:
    return Fault(kind, {"flags": flags}, lambda cut: (cut.flags & flags) > 0)


def outside_request(min_cut_seconds: float | None, max_cut_seconds: float | None) -> Iterator[Fault]:
    low, high = min_cut_seconds or 0.0, math.inf if max_cut_seconds is None else max_cut_seconds
    if not 0 <= low <= high:
        raise InputError(f"The cut limits are {low:g} to {high:g} s, expected 0 <= minimum <= maximum.")
    if low:
        yield Fault("below_min_cut_seconds", {"limit": low}, lambda cut: cut.seconds < low)
    if high < math.inf:
        yield Fault("above_max_cut_seconds", {"limit": high}, lambda cut: cut.seconds > high)


def outside_model(model_limits: Limits) -> Iterator[Fault]:
    limits = model_limits.for_manifest()
    if low := limits.min_cut_seconds:
        yield Fault("too_short_for_model", {"seconds": low}, lambda cut: cut.seconds < low)
    if high := limits.max_cut_seconds:
        yield Fault("too_long_for_model", {"seconds": high}, lambda cut: cut.seconds > high)
    if most := limits.max_tokens:
        yield Fault("too_many_tokens", {"limit": most}, lambda cut: cut.tokens > most)
    if (frames := limits.frames) is not None:
        yield Fault("too_few_frames", {}, lambda cut: frames.allows(cut.seconds, cut.tokens, cut.repeats) ^ True)


def over_budget(capacity: Capacity) -> Fault:
    return Fault("cannot_fit", {}, lambda cut: capacity.by_memory(cut.seconds, cut.tokens) == 0)


def past_length_limit(seconds: float) -> Fault:
    return Fault("past_length_limit", {"seconds": seconds}, lambda cut: cut.seconds >= seconds)
