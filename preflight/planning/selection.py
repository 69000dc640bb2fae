"""Which cuts can be trained on, and why each of the others cannot."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from preflight.corpus.corpus import Corpus, slices
from preflight.corpus.findings import Finding, finding, mismatched_text
from preflight.errors import InputError, NothingFits
from preflight.memory.budget import Budget
from preflight.memory.limits import Limits
from preflight.memory.profile import Model
from preflight.planning.capacity import Capacity
from preflight.planning.keep import Ceiling, KeepRule
from preflight.units import format_audio, format_bytes, format_seconds, plural

PLAIN_LIMIT_COST = 0.005  # of the corpus's hours
_SET_ASIDE = "Drop them, or let preflight fix set them aside."


class Selection:
    """Starts from the valid cuts; each method removes some, with a finding."""

    def __init__(self, corpus: Corpus) -> None:
        self.corpus = corpus
        self.kept = corpus.valid.copy()
        self.dropped: list[Finding] = []
        self.repairable_seconds = 0.0  # of dropped cuts that splitting or merging could keep

    def within(self, min_cut_seconds: float | None, max_cut_seconds: float | None) -> "Selection":
        """The limits that the user asked for."""
        low, high = min_cut_seconds or 0.0, np.inf if max_cut_seconds is None else max_cut_seconds
        if not 0 <= low <= high:
            raise InputError(f"The cut limits are {low:g} to {high:g} s, expected 0 <= minimum <= maximum.")
        seconds = self.corpus.seconds
        self._drop_for_length("below_min_cut_seconds", seconds < low, f"shorter than your {low:g} s", "Merge")
        self._drop_for_length("above_max_cut_seconds", seconds > high, f"longer than your {high:g} s", "Chunk")
        return self

    def for_model(self, model_limits: Limits) -> "Selection":
        corpus, limits = self.corpus, model_limits.for_manifest()
        shortest = f"shorter than the {format_seconds(limits.min_cut_seconds)} that the model needs"
        self._drop_for_length("too_short_for_model", corpus.seconds < limits.min_cut_seconds, shortest, "Merge")
        if limits.max_cut_seconds is not None:
            longest = f"longer than the {format_seconds(limits.max_cut_seconds)} that the model takes"
            self._drop_for_length("too_long_for_model", corpus.seconds > limits.max_cut_seconds, longest, "Chunk")
        if limits.max_tokens is not None:
            most = f"more than the {limits.max_tokens} tokens that the model takes"
            self._drop_for_length("too_many_tokens", corpus.tokens > limits.max_tokens, most, "Chunk")
        if limits.frames is not None:
            starved = np.zeros(len(corpus), bool)
            with np.errstate(invalid="ignore", over="ignore"):
                for rows in slices(len(corpus)):
                    starved[rows] = ~limits.frames.allows(
                        corpus.seconds[rows], corpus.tokens[rows], corpus.repeats[rows]
                    )
            summary = "more tokens than the model has frames for, so the loss is infinite"
            self._drop("too_few_frames", starved & self.kept, summary, _SET_ASIDE)
        return self

    def for_card(self, capacity: Capacity) -> "Selection":
        corpus, kept = self.corpus, self.kept
        longest, most = corpus.seconds.max(where=kept, initial=0), corpus.tokens.max(where=kept, initial=0)
        if not kept.any() or capacity.by_memory(longest, most) > 0:
            return self
        counts = _Frontier.of(corpus, kept).tokens
        limit = capacity.longest_alone(counts, longest)
        too_large = np.zeros(len(corpus), bool)
        for rows in slices(len(corpus)):
            place = np.minimum(np.searchsorted(counts, corpus.tokens[rows]), len(counts) - 1)
            too_large[rows] = kept[rows] & (corpus.seconds[rows] > limit[place])
        if not too_large.any():
            return self
        plain_limit = self._plain_limit(too_large)
        card_limit = limit[np.searchsorted(counts, corpus.tokens[too_large])].max()
        reach = f" (the limit on this card is {format_seconds(card_limit)})" if card_limit else ""
        self._drop_for_length("cannot_fit", too_large, "cannot fit even alone" + reach, "Chunk")
        summary = f"at least as long as a cut that cannot fit ({format_seconds(plain_limit)})"
        self._drop_for_length("past_length_limit", corpus.seconds >= plain_limit, summary, "Chunk")
        return self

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
        sizes = corpus.seconds[slipping], corpus.tokens[slipping], corpus.repeats[slipping]
        starved = np.zeros(len(sizes[0]), bool) if frames is None else ~frames.allows(*sizes)
        return KeepRule(
            min_cut_seconds=shortest,
            ceilings=ceilings,
            frames=frames,
            drops_by_frames=frames is not None and (corpus.is_sample or bool(starved.any())),
            drops_by_tokens=corpus.is_sample or not starved.all(),
        )

    def require_some(self) -> "Selection":
        if not self.kept.any():
            reasons = [f"{plural(found.count, 'cut')} {found.summary}" for found in self.dropped]
            raise NothingFits(f"No cut can be trained on: {'; '.join(reasons) or 'no duration is valid'}.")
        return self

    def _drop_for_length(self, kind: str, chosen: np.ndarray, summary: str, repair: str) -> None:
        chosen = chosen & self.kept
        if not chosen.any():
            return
        slow, fast, _ = mismatched_text(self.corpus)
        sound = chosen & ~slow & ~fast
        seconds = float(self.corpus.seconds.sum(where=sound))
        self.repairable_seconds += seconds
        good, bad = int(sound.sum()), int(chosen.sum() - sound.sum())
        advice = [f"{repair} {plural(good, 'cut')} with preflight fix to keep {format_audio(seconds)}."] * (good > 0)
        advice += [f"Drop {plural(bad, 'cut')} whose text does not match the audio."] * (bad > 0)
        self._drop(kind, chosen, summary, " ".join(advice))

    def _drop(self, kind: str, chosen: np.ndarray, summary: str, advice: str) -> None:
        self.dropped += finding(self.corpus, kind, chosen, summary, advice)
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


def nothing_fits(model: Model, budget: Budget, needed_bytes: float | None) -> NothingFits:
    """The error for a card that cannot hold one step. ``needed_bytes`` is the smallest step's, if it is known."""
    has_state = needed_bytes is not None or model.optimizer_bytes > 0.1 * model.gradient_bytes
    optimizer = f"optimizer state {format_bytes(model.optimizer_bytes)}"
    parts = [
        f"weights {format_bytes(model.weight_bytes)}",
        f"gradients {format_bytes(model.gradient_bytes)}",
        optimizer if has_state else "optimizer state that did not fit (Adam's is twice the gradients)",
    ]
    fixed = model.weight_bytes + model.gradient_bytes + model.optimizer_bytes
    need = f"needs {format_bytes(needed_bytes)}" if needed_bytes else "runs out of memory"
    taken = "".join(f" - {format_bytes(item.bytes)} {item.name}" for item in budget.deductions)
    remedies = ["a larger card", "a smaller model or frozen layers", "an optimizer with less state"]
    if fixed + (0 if has_state else 2 * model.gradient_bytes) < 0.7 * budget.usable_bytes:
        remedies = ["mixed precision", "gradient checkpointing", "shorter cuts (preflight fix)", *remedies[:2]]
    if any(item.name == "other processes" for item in budget.deductions):
        holders = ", ".join(
            f"{holder.name} (pid {holder.pid}, {format_bytes(holder.bytes)})" for holder in budget.holders
        )
        remedies.insert(0, f"freeing the card of {holders or 'its other processes'}")
    usable = format_bytes(max(budget.usable_bytes, 0)) + (
        f" ({format_bytes(budget.card_bytes)}{taken})" if taken else ""
    )
    return NothingFits(
        f"Nothing fits: one short cut {need}, and the budget is {usable}. The fixed cost of {model.name} is "
        f"{format_bytes(fixed)}: {', '.join(parts)}. What would help: {'; '.join(remedies)}."
    )
