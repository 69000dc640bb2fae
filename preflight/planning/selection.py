"""The keep rule applied to a corpus: the cuts that stay, and a finding for each kind that does not."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from preflight.corpus.columns import slices
from preflight.corpus.corpus import Corpus
from preflight.corpus.findings import Finding, finding, mismatched_text
from preflight.memory.limits import Limits
from preflight.notes import Facts
from preflight.planning import faults
from preflight.planning.capacity import Capacity
from preflight.planning.faults import Fault, Refusals, Traits
from preflight.planning.input_format import require_format
from preflight.planning.keep import Ceiling, KeepRule
from preflight.planning.nothing_fits import NoCutKept

PLAIN_LIMIT_COST = 0.005  # of the corpus's hours
# What preflight fix can do about each kind of dropped cut.
RESIZED = {"below_min_cut_seconds", "above_max_cut_seconds", "too_short_for_model", "too_long_for_model"}
RESIZED |= {"too_many_tokens", "cannot_fit", "past_length_limit"}
MENDED = {"past_source", "supervision_outside_cut", "several_supervisions", "short_supervision"}


class Selection:
    """Starts from the valid cuts; each method removes some, with a finding."""

    def __init__(self, corpus: Corpus) -> None:
        self.corpus = corpus
        self.kept = corpus.valid.copy()
        self.dropped: list[Finding] = []
        self.refusals = Refusals()
        self.repairable_seconds = 0.0  # of dropped cuts that splitting or merging could keep

    def within(self, min_cut_seconds: float | None, max_cut_seconds: float | None) -> "Selection":
        """The limits that the user asked for."""
        return self._without(faults.outside_request(min_cut_seconds, max_cut_seconds))

    def for_model(self, limits: Limits) -> "Selection":
        require_format(self.corpus, limits)
        return self.refusing(Refusals.of(self.corpus, limits))._without(faults.outside_model(limits))

    def refusing(self, refusals: Refusals) -> "Selection":
        self.refusals = refusals
        return self._without(refusals.faults())

    def copy(self) -> "Selection":
        other = copy.copy(self)
        other.kept, other.dropped = self.kept.copy(), list(self.dropped)
        return other

    def for_card(self, capacity: Capacity) -> "Selection":
        corpus, kept = self.corpus, self.kept
        longest, most = corpus.seconds.max(where=kept, initial=0), corpus.tokens.max(where=kept, initial=0)
        if not kept.any() or capacity.by_memory(longest, most) > 0:
            return self
        # Asking the curve about every cut would be slow, so it is asked about those near or past the limit.
        counts = _Frontier.of(corpus, kept).tokens
        limit, fault = capacity.longest_alone(counts, longest), faults.over_budget(capacity)
        too_large = np.zeros(len(corpus), bool)
        for rows in slices(len(corpus)):
            place = np.minimum(np.searchsorted(counts, corpus.tokens[rows]), len(counts) - 1)
            near = np.flatnonzero(kept[rows] & (corpus.seconds[rows] > 0.999 * limit[place])) + rows.start
            too_large[near] = fault.found_in(Traits.of(corpus, near))
        if not too_large.any():
            return self
        plain_limit = self._plain_limit(too_large)
        self._drop(
            fault.kind, too_large, {"seconds": float(limit[np.searchsorted(counts, corpus.tokens[too_large])].max())}
        )
        return self._without([faults.past_length_limit(plain_limit)])

    def _plain_limit(self, too_large: np.ndarray) -> float:
        """Where to end the kept lengths so that a filter on duration alone is safe.

        A cut with little text can fit where a shorter one does not. It is given up only while that costs little;
        otherwise the shorter one is a freak, and a limit on tokens removes it.
        """
        seconds = self.corpus.seconds
        unfit = np.sort(seconds[too_large])
        fitting = np.sort(seconds[self.kept & ~too_large & (seconds >= unfit[0])])
        given_up = np.append(np.cumsum(fitting[::-1])[::-1], 0)[np.searchsorted(fitting, unfit)]
        cheap = given_up <= PLAIN_LIMIT_COST * self.corpus.total_seconds
        return float(unfit[cheap][0]) if cheap.any() else np.inf

    def rule(self, capacity: Capacity) -> KeepRule:
        """The tightest rule that keeps exactly the kept cuts. Call after :meth:`for_card`."""
        corpus, kept = self.corpus, self.kept
        ceilings = tuple(_Frontier.of(corpus, kept).ceilings(capacity))
        shortest = float(corpus.seconds.min(where=kept, initial=np.inf))
        frames = capacity.profile.limits.for_manifest().frames
        slipping = (corpus.seconds >= shortest) & (corpus.seconds <= ceilings[-1].max_seconds) & ~kept
        cuts, also_drops = Traits.of(corpus, np.flatnonzero(slipping)), []
        unexplained = np.ones(len(cuts.seconds), bool)
        for fault in self.refusals.faults():
            if (found := unexplained & fault.found_in(cuts)).any():
                also_drops.append(fault.kind)
                unexplained &= ~found
        starved = unexplained & (frames is not None and ~frames.allows(*cuts[:3]))
        return KeepRule(
            min_cut_seconds=shortest,
            ceilings=ceilings,
            frames=frames,
            drops_by_frames=frames is not None and (corpus.is_sample or bool(starved.any())),
            drops_by_tokens=corpus.is_sample or bool((unexplained & ~starved).any()),
            refusals=self.refusals,
            also_drops=tuple(also_drops),
            gives_up_longer=any(found.kind == "past_length_limit" for found in self.dropped),
        )

    def require_some(self) -> "Selection":
        if not self.kept.any():
            raise NoCutKept(tuple(self.dropped))
        return self

    def _without(self, unwanted: Iterable[Fault]) -> "Selection":
        for fault in unwanted:
            chosen = self.kept.copy()
            with np.errstate(invalid="ignore", over="ignore"):
                for rows in slices(len(chosen)):
                    chosen[rows] &= fault.found_in(Traits.of(self.corpus, rows))
            if chosen.any():
                self._drop(fault.kind, chosen, fault.facts)
        return self

    def _drop(self, kind: str, chosen: np.ndarray, facts: Facts) -> None:
        if kind in RESIZED | MENDED:
            slow, fast, _ = mismatched_text(self.corpus)
            sound = chosen & ~slow & ~fast
            seconds = float(self.corpus.seconds.sum(where=sound))
            self.repairable_seconds += seconds
            facts = facts | ({"sound_cuts": int(sound.sum()), "sound_seconds": seconds} if kind in RESIZED else {})
        wordiest_first = self.corpus.tokens_per_second if kind in ("too_few_frames", "short_with_much_text") else None
        self.dropped += finding(self.corpus, kind, chosen, facts, wordiest_first)
        self.kept &= ~chosen


@dataclass
class _Frontier:
    """Each token count that occurs, rising, and the longest cut that has it."""

    tokens: np.ndarray
    seconds: np.ndarray

    @classmethod
    def of(cls, corpus: Corpus, kept: np.ndarray) -> "_Frontier":
        longest = np.zeros(int(corpus.tokens.max(where=kept, initial=0)) + 1)
        for rows in slices(len(corpus)):
            np.maximum.at(longest, corpus.tokens[rows][kept[rows]], corpus.seconds[rows][kept[rows]])
        tokens = np.flatnonzero(longest)
        return cls(tokens, longest[tokens])

    def ceilings(self, capacity: Capacity) -> Iterator[Ceiling]:
        """As few ceilings as cover every cut while each fits as a batch of one."""
        tokens, seconds = self.tokens[::-1], np.maximum.accumulate(self.seconds[::-1])
        start = 0
        while start < len(tokens):
            reach = max(int(np.count_nonzero(capacity.by_memory(seconds[start:], tokens[start]))), 1)
            yield Ceiling(float(seconds[start + reach - 1]), int(tokens[start]))
            start = int(np.searchsorted(seconds, seconds[start + reach - 1], "right"))
