"""What a cut must satisfy to be written out, and the reasons for which it is set aside."""

import math
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from preflight.corpus import findings
from preflight.corpus.columns import count_repeats
from preflight.corpus.faults import Flag
from preflight.corpus.tokenizers import Tokenizer
from preflight.errors import InputError
from preflight.planning.faults import REFUSED_FLAGS, Traits
from preflight.planning.keep import Ceiling, KeepRule
from preflight.planning.plan import Plan
from preflight.repair.cuts import Fault, RawCut
from preflight.repair.fields import Choices

Numbers = float | np.ndarray  # of one cut, or a column
Truths = bool | np.ndarray

NO_SECONDS_LIMIT, NO_TOKEN_LIMIT = 1e30, 2**62
SHORT_PIECE_SECONDS = 1.0
MERGEABLE_SECONDS = 1.0  # a cut this short that lacks frames for its tokens can borrow them from a neighbour

# Without a plan, a cut within the limits is judged by bounds that hold in any language, not against the corpus's
# median. So a minority language stays, and a second run, which sees another median, changes nothing.
SPARSE_MIN_SECONDS, SPARSE_WORDS_PER_SECOND = 30.0, 0.2

_REASONS = {
    "no_supervision": "no_text",
    "long_with_little_text": "text_too_short",
    "short_with_much_text": "text_too_long",
}


@dataclass(frozen=True)
class Rules:
    """The keep rule decides which cuts may be written. This adds only why one may not, which says how to repair it."""

    keep: KeepRule
    has_plan: bool
    tokenizer: Tokenizer
    max_gap_seconds: float  # cuts further apart are never merged
    choices: Choices
    median_rate: float | None = None  # the corpus's tokens a second

    def __post_init__(self) -> None:
        if not 0 <= self.max_gap_seconds < math.inf:
            raise InputError(f"--max-gap-seconds is {self.max_gap_seconds}, expected seconds from 0 up, such as 0.3.")

    def for_workers(self) -> "Rules":
        """Without the tokenizer, which they inherit and which may not pickle."""
        return replace(self, tokenizer=Tokenizer())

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

    def is_fine(self, cuts: Traits, words: np.ndarray) -> np.ndarray:
        """For columns: which cuts need no closer look."""
        if self.has_plan:
            return self.keep.keeps(cuts)
        is_odd = is_impossibly_fast(cuts.seconds, cuts.tokens) | is_sparse(cuts.seconds, words)
        return self.keep.keeps(cuts) & ~is_odd & (cuts.flags & int(Flag.STICKS_OUT | Flag.SHORT_SUPERVISION) == 0)

    def refused(self, cut: RawCut) -> int:
        """Those of the cut's flags that stop training. Without a plan, text outside a cut does; a label may not."""
        is_outside = not self.has_plan and any(cut.overshoot_seconds(t) or not t.seconds > 0 for t in cut.spoken)
        return cut.flags & (self.keep.refusals.flags | Flag.STICKS_OUT * is_outside)

    def is_long(self, seconds: float, tokens: int) -> bool:
        return not any(seconds <= top.max_seconds and tokens <= top.max_tokens for top in self.keep.ceilings)

    def is_short(self, cuts: Traits) -> Truths:
        """Whether merging could help. For one cut, or for columns."""
        short = cuts.seconds < self.keep.min_cut_seconds
        if self.keep.frames:
            short = short | ((cuts.seconds < MERGEABLE_SECONDS) & (self.keep.frames.allows(*cuts[:3]) == 0))
        return short & (cuts.seconds > 0)

    def traits(self, cut: RawCut) -> Traits:
        has_labels = self.keep.refusals.vocabulary and self.tokenizer.gives_ids
        largest = int(self.tokenizer.encode_all([cut.text])[0].max(initial=0)) if has_labels and cut.text else -1
        matrix = cut.record.features
        return Traits(cut.seconds, *self.size(cut.text), cut.flags, largest, matrix.num_features, matrix.frame_shift)

    def fault(self, cut: RawCut) -> Fault | None:
        """Why this cut cannot be written out as it is. Of several reasons, the one to deal with first."""
        seconds = cut.seconds
        if not cut.has_duration:
            return Fault("invalid_duration", "duration", duration=seconds)
        traits, refused = self.traits(cut), self.refused(cut)
        if (is_kept := self.keep.keeps(traits)) and self.has_plan:
            return None
        if refused & Flag.PAST_SOURCE:
            return Fault("past_source")
        if refused & Flag.INCONSISTENT:
            return Fault("inconsistent")
        if refused & Flag.STICKS_OUT or any(map(cut.overshoot_seconds, cut.spoken)):
            overshoot = max(map(cut.overshoot_seconds, cut.turns))
            return Fault("supervision_outside_cut", "excess" if overshoot else "instant", seconds=overshoot)
        if cut.spoken and is_impossibly_fast(seconds, traits.tokens):
            return Fault("text_too_long", "words", words=cut.words, seconds=seconds)
        if cut.spoken and is_sparse(cut.spoken_seconds, cut.words):
            return Fault("text_too_short", "words", words=cut.words, seconds=cut.spoken_seconds)
        if is_kept:
            return None
        size = {"seconds": seconds, "tokens": traits.tokens}
        refusals = [_REASONS.get(one.kind, one.kind) for one in self.keep.refusals.faults() if one.found_in(traits)]
        if "no_text" in refusals and not cut.spoken:
            return Fault("no_text", "length", seconds=seconds)
        if self.is_long(seconds, traits.tokens):
            return Fault("no_evidence", "size", **size)
        if seconds < self.keep.min_cut_seconds:
            return self.mismatch(cut.spoken_seconds, cut.text) or Fault("no_neighbour", "size", **size)
        return Fault(refusals[-1] if refusals else "too_many_tokens", "size", **size)

    def mismatch(self, seconds: float, text: str) -> Fault | None:
        """A scan's test of the speaking rate, for text that is about to be split or merged."""
        if self.median_rate is None or not text.strip() or not seconds > 0:
            return None
        slowest, fastest = findings.plausible_rates(self.median_rate)
        tokens = self.size(text)[0]
        if tokens < slowest * seconds and seconds >= findings.SLOW_MIN_SECONDS:
            return Fault("text_too_short", "rate", tokens=tokens, seconds=seconds, median=self.median_rate)
        if tokens > fastest * seconds and tokens >= findings.FAST_MIN_TOKENS:
            return Fault("text_too_long", "rate", tokens=tokens, seconds=seconds, median=self.median_rate)
        return None


def is_impossibly_fast(seconds: Numbers, tokens: Numbers) -> Truths:
    return (tokens > findings.FASTEST_TOKENS_PER_SECOND * seconds) & (tokens >= findings.FAST_MIN_TOKENS)


def is_sparse(seconds: Numbers, words: Numbers) -> Truths:
    return (seconds >= SPARSE_MIN_SECONDS) & (words > 0) & (words < SPARSE_WORDS_PER_SECOND * seconds)


def keep_rule(
    plan: Plan | None,
    min_seconds: float | None,
    max_seconds: float | None,
    max_tokens: int | None,
    one_supervision: bool,
) -> KeepRule:
    """The plan's rule, tightened by any limits given beside it."""
    if plan is None and min_seconds is None and max_seconds is None and max_tokens is None and not one_supervision:
        raise InputError("No limits given. Pass --plan FILE, or limits such as --max-cut-seconds 20.")
    if min_seconds is not None and not 0 <= min_seconds < math.inf:
        raise InputError(f"--min-cut-seconds is {min_seconds}, expected seconds from 0 up, such as 1.")
    if max_seconds is not None and not max_seconds >= 0.01:
        raise InputError(f"--max-cut-seconds is {max_seconds}, expected seconds from 0.01 up, such as 20.")
    if max_tokens is not None and not max_tokens >= 1:
        raise InputError(f"--max-cut-tokens is {max_tokens}, expected a count from 1 up, such as 448.")
    base = plan.keep if plan else KeepRule(min_cut_seconds=0.0, ceilings=(Ceiling(NO_SECONDS_LIMIT, NO_TOKEN_LIMIT),))
    shortest = float(min_seconds or 0)
    if plan:  # its minimum is only its shortest cut; where that is long, shorter pieces train just as well
        needed = max(plan.profile.limits.for_manifest().min_cut_seconds, plan.request.min_cut_seconds or 0)
        shortest = max(shortest, min(plan.min_cut_seconds, max(needed, SHORT_PIECE_SECONDS)))
    seconds, tokens = max_seconds or math.inf, max_tokens or NO_TOKEN_LIMIT
    ceilings = tuple(Ceiling(min(top.max_seconds, seconds), min(top.max_tokens, tokens)) for top in base.ceilings)
    flags = (base.refusals.flags if plan else REFUSED_FLAGS["any"]) | REFUSED_FLAGS["one_whole"] * one_supervision
    refusals = structs.replace(base.refusals, flags=flags)
    keep = structs.replace(base, min_cut_seconds=shortest, ceilings=ceilings, refusals=refusals)
    if keep.min_cut_seconds > keep.max_cut_seconds:
        raise InputError(
            f"The shortest cut would be {keep.min_cut_seconds:g} s and the longest {keep.max_cut_seconds:g} s. "
            "Lower --min-cut-seconds or raise --max-cut-seconds."
        )
    return keep
