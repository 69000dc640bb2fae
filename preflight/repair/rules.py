"""What a cut must satisfy to be written out, and the reasons for which it is set aside."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from preflight.corpus import findings
from preflight.corpus.columns import SUPERVISION_TOLERANCE_SECONDS, count_repeats
from preflight.corpus.tokenizers import Tokenizer
from preflight.errors import InputError
from preflight.planning.keep import Ceiling, KeepRule
from preflight.planning.plan import Plan
from preflight.repair.entries import Entry
from preflight.units import format_seconds, plural

NO_SECONDS_LIMIT, NO_TOKEN_LIMIT = 1e30, 2**62
SHORT_PIECE_SECONDS = 1.0
MERGEABLE_SECONDS = 1.0  # a cut this short that lacks frames for its tokens can borrow them from a neighbour

# A cut within the limits is judged by bounds that hold in any language, not against the corpus's median. So a
# minority language stays, and a second run, which sees another median, changes nothing.
SPARSE_MIN_SECONDS, SPARSE_WORDS_PER_SECOND = 30.0, 0.2

REASONS = {
    "text_too_short": "text too short for its audio",
    "text_too_long": "text too long for its audio",
    "too_many_tokens": "more tokens than the model has frames for",
    "no_evidence": "too long, and no word times show where to split",
    "poor_alignment": "too long, and the text does not align with the audio",
    "audio_unreadable": "too long, and the audio could not be read for alignment",
    "no_neighbour": "too short, and no neighbour to merge with",
    "no_text": "a stretch without words, too long to stay in a piece",
    "supervision_outside_cut": "a supervision lies outside the cut",
    "invalid_duration": "duration is zero, negative, NaN or infinite",
    "cannot_split": "too long, and cannot be divided into pieces within the limits",
}


class Fault(NamedTuple):
    reason: str  # a key of REASONS
    detail: str = ""


@dataclass(frozen=True)
class Rules:
    keep: KeepRule
    tokenizer: Tokenizer
    median_rate: float | None = None  # the corpus's tokens a second

    def count(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Each text's tokens, and how many of them repeat the one before."""
        ids, tokens = self.tokenizer.encode_all(texts)
        matters = self.keep.frames is not None and self.keep.frames.count_repeats
        return tokens, count_repeats(ids, tokens) if matters else 0 * tokens

    def size(self, text: str) -> tuple[int, int]:
        tokens, repeats = self.count([text])
        return int(tokens[0]), int(repeats[0])

    def allows(self, seconds: float, text: str) -> bool:
        return bool(self.keep.allows(seconds, *self.size(text)))

    def is_long(self, seconds: float, tokens: int) -> bool:
        return not any(seconds <= top.max_seconds and tokens <= top.max_tokens for top in self.keep.ceilings)

    def is_short(self, seconds: Any, tokens: Any, repeats: Any) -> Any:
        """Whether merging could help. For one cut, or for columns."""
        short = seconds < self.keep.min_cut_seconds
        if self.keep.frames:
            short = short | ((seconds < MERGEABLE_SECONDS) & (self.keep.frames.allows(seconds, tokens, repeats) == 0))
        return short & (seconds > 0)

    def fault(self, entry: Entry) -> Fault | None:
        """Why this cut cannot be written out as it is."""
        seconds = entry.seconds
        if not entry.has_duration:
            return Fault("invalid_duration", f"duration is {seconds}")
        if (overshoot := overshoot_seconds(entry)) > SUPERVISION_TOLERANCE_SECONDS:
            return Fault("supervision_outside_cut", f"by {format_seconds(overshoot)}")
        tokens, repeats = self.size(entry.text)
        if entry.spoken and is_impossibly_fast(seconds, tokens):
            return Fault("text_too_long", _describe(entry.words, seconds))
        if entry.spoken and is_sparse(entry.spoken_seconds, entry.words):
            return Fault("text_too_short", _describe(entry.words, entry.spoken_seconds))
        if self.keep.allows(seconds, tokens, repeats):
            return None
        size = f"{format_seconds(seconds)}, {plural(tokens, 'token')}"
        if self.is_long(seconds, tokens):
            return Fault("no_evidence", size)
        if seconds < self.keep.min_cut_seconds:
            return self.mismatch(entry.spoken_seconds, entry.text) or Fault("no_neighbour", size)
        return Fault("too_many_tokens", size)

    def mismatch(self, seconds: float, text: str) -> Fault | None:
        """A scan's test of the speaking rate, for text that is about to be split or merged."""
        if self.median_rate is None or not text.strip() or not seconds > 0:
            return None
        slowest, fastest = findings.plausible_rates(self.median_rate)
        tokens = self.size(text)[0]
        detail = (
            f"{plural(tokens, 'token')} in {format_seconds(seconds)}; the median is {self.median_rate:.3g} a second"
        )
        if tokens < slowest * seconds and seconds >= findings.SLOW_MIN_SECONDS:
            return Fault("text_too_short", detail)
        if tokens > fastest * seconds and tokens >= findings.FAST_MIN_TOKENS:
            return Fault("text_too_long", detail)
        return None


def is_impossibly_fast(seconds: Any, tokens: Any) -> Any:
    return (tokens > findings.FASTEST_TOKENS_PER_SECOND * seconds) & (tokens >= findings.FAST_MIN_TOKENS)


def is_sparse(seconds: Any, words: Any) -> Any:
    return (seconds >= SPARSE_MIN_SECONDS) & (words > 0) & (words < SPARSE_WORDS_PER_SECOND * seconds)


def overshoot_seconds(entry: Entry) -> float:
    """How far text reaches outside the cut. Labels without text may: diarization data has them."""
    reaches = [reach for segment in entry.spoken for reach in (-segment.start, segment.end - entry.seconds)]
    return math.inf if any(map(math.isnan, reaches)) else round(max(reaches, default=0.0), 8)


def _describe(words: int, seconds: float) -> str:
    return f"{plural(words, 'word')} in {format_seconds(seconds)}"


def planned_rule(plan: Plan) -> KeepRule:
    """The plan's minimum is only its shortest cut. Where that is long, shorter pieces train just as well."""
    needed = max(plan.profile.limits.for_manifest().min_cut_seconds, plan.request.min_cut_seconds or 0)
    return structs.replace(plan.keep, min_cut_seconds=min(plan.min_cut_seconds, max(needed, SHORT_PIECE_SECONDS)))


def keep_rule(
    planned: KeepRule | None, min_seconds: float | None, max_seconds: float | None, max_tokens: int | None
) -> KeepRule:
    """The plan's rule, tightened by any limits given beside it."""
    if planned is None and min_seconds is None and max_seconds is None and max_tokens is None:
        raise InputError("No limits given. Pass --plan FILE, or limits such as --max-cut-seconds 20.")
    if min_seconds is not None and not 0 <= min_seconds < math.inf:
        raise InputError(f"--min-cut-seconds is {min_seconds}, expected seconds from 0 up, such as 1.")
    if max_seconds is not None and not max_seconds >= 0.01:
        raise InputError(f"--max-cut-seconds is {max_seconds}, expected seconds from 0.01 up, such as 20.")
    if max_tokens is not None and not max_tokens >= 1:
        raise InputError(f"--max-cut-tokens is {max_tokens}, expected a count from 1 up, such as 448.")
    base = planned or KeepRule(min_cut_seconds=0.0, ceilings=(Ceiling(NO_SECONDS_LIMIT, NO_TOKEN_LIMIT),))
    keep = structs.replace(
        base,
        min_cut_seconds=max(base.min_cut_seconds, float(min_seconds or 0)),
        ceilings=tuple(
            Ceiling(min(top.max_seconds, max_seconds or math.inf), min(top.max_tokens, max_tokens or NO_TOKEN_LIMIT))
            for top in base.ceilings
        ),
    )
    if keep.min_cut_seconds > keep.max_cut_seconds:
        raise InputError(
            f"The shortest cut would be {keep.min_cut_seconds:g} s and the longest {keep.max_cut_seconds:g} s. "
            "Lower --min-cut-seconds or raise --max-cut-seconds."
        )
    return keep
