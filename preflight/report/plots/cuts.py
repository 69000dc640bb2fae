"""What the plots of a corpus ask of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal
from weakref import WeakKeyDictionary

import numpy as np

from preflight.corpus.columns import slices
from preflight.corpus.corpus import Corpus
from preflight.corpus.findings import Finding
from preflight.memory.limits import Limits
from preflight.planning.capacity import Capacity
from preflight.planning.faults import Traits
from preflight.planning.keep import KeepRule
from preflight.planning.plan import Plan
from preflight.planning.selection import Selection

Column = Literal["seconds", "frames", "tokens", "tokens_per_second"]
ROWS = 1 << 16  # binned at a time; this many stay in the processor's cache
REACH = 3  # a limit further than this factor from the data would only squeeze it
# Each plot of a report asks the same.
_last_asked: WeakKeyDictionary[Corpus, tuple[KeepRule, np.ndarray]] = WeakKeyDictionary()


def positive(corpus: Corpus, column: Column) -> tuple[np.ndarray, np.ndarray]:
    """A column, and the rows of it that a log scale can show."""
    values = getattr(corpus, column)
    return values, corpus.valid & (values > 0)


def extremes(values: np.ndarray, chosen: np.ndarray) -> tuple[float, float]:
    shown = values if chosen.all() else values[chosen]
    return float(shown.min()), float(shown.max())


def left_out(corpus: Corpus, plan: Plan | None, limits: Limits | None) -> tuple[np.ndarray, Sequence[Finding]]:
    """Which of the valid cuts cannot be trained on, and why."""
    if plan is not None and plan.corpus is corpus:
        return _outside(corpus, plan.keep) if plan.dropped else np.zeros(len(corpus), bool), plan.dropped
    if plan is not None:
        selection = Selection(corpus).within(plan.request.min_cut_seconds, plan.request.max_cut_seconds)
        selection.for_model(plan.profile.limits).for_card(Capacity(plan.profile, plan.budget))
    elif limits is not None:
        selection = Selection(corpus).for_model(limits)
    else:
        return np.zeros(len(corpus), bool), ()
    return corpus.valid & ~selection.kept, selection.dropped


def _outside(corpus: Corpus, keep: KeepRule) -> np.ndarray:
    if _last_asked.get(corpus, (None,))[0] != keep:
        with np.errstate(invalid="ignore", over="ignore"):
            kept = [keep.keeps(Traits.of(corpus, rows)) for rows in slices(len(corpus), ROWS)]
        _last_asked[corpus] = keep, corpus.valid & ~np.concatenate(kept)
    return _last_asked[corpus][1]


def longest_alone(plan: Plan, tokens: np.ndarray, up_to: float) -> np.ndarray:
    return Capacity(plan.profile, plan.budget).longest_alone(tokens, up_to)
