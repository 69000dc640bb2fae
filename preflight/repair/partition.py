"""Choosing among the points at which a cut can be split: a shortest path, with a piece for each step."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from preflight.repair.cuts import DIGITS
from preflight.repair.rules import NO_TOKEN_LIMIT, Rules

# In units of one more piece.
UNEVEN_COST = 0.5
SLIVER_COST, SLIVER_SHARE = 4.0, 0.25  # for a piece under this share of the longest
SILENCE_COST, SILENCE_COST_PER_SECOND = 3.0, 0.1  # for setting aside audio without words
TEXT_COST, TEXT_COST_PER_SECOND = 50.0, 100.0  # for setting aside words

SHORTEST_SLICE_SECONDS = 1.0  # of a sentence, even where the limits allow less
_COLUMNS = 128


class Point(NamedTuple):
    time: float
    position: int  # in the text
    cost: float = 0.0
    inside: bool = False  # between two words of one supervision


class Span(NamedTuple):
    first: Point
    last: Point
    kept: bool


@dataclass
class _Steps:
    """Running totals at each point, from which the size of any piece follows by subtraction."""

    times: np.ndarray
    inside: np.ndarray
    texts: np.ndarray  # steps that have text
    doubts: np.ndarray  # steps in which text and audio disagree
    tokens: np.ndarray
    repeats: np.ndarray
    extra_tokens: float  # what a piece has beyond the sum of its steps


def partition(
    points: list[Point], text: str, doubtful: list[tuple[float, float]], rules: Rules, spare_tokens: int = 0
) -> list[Span]:
    """Spans from the first point to the last. Those not kept are as few and as short as the limits allow."""
    steps = _measure(points, text, doubtful, rules)
    steps.extra_tokens += spare_tokens
    times, count = steps.times, len(points)
    point_costs = np.array([point.cost for point in points])
    seconds, has_text = np.diff(times), np.diff(steps.texts) > 0
    skip_costs = np.where(
        has_text, TEXT_COST + TEXT_COST_PER_SECOND * seconds, SILENCE_COST + SILENCE_COST_PER_SECOND * seconds
    )
    best = np.full(count, np.inf)
    best[0] = 0.0
    previous, kept = np.zeros(count, np.int64), np.zeros(count, bool)
    for low in range(1, count, _COLUMNS):
        high = min(low + _COLUMNS, count)
        reach = max(
            np.searchsorted(times, times[low] - rules.keep.max_cut_seconds - 1e-6),
            np.searchsorted(steps.tokens, steps.tokens[low] + steps.extra_tokens - rules.keep.max_cut_tokens - 1),
        )
        first = min(int(reach), low - 1)
        costs = _piece_costs(steps, slice(first, high), slice(low, high), rules)
        columns = np.arange(high - low)
        neighbours = (columns + low - 1 - first, columns)
        can_keep = np.isfinite(costs[neighbours])
        costs[neighbours] = np.where(can_keep, costs[neighbours], skip_costs[low - 1 : high - 1])
        costs += point_costs[low:high]
        while True:  # each round lets a path take one more step among these points
            totals = best[first:high, None] + costs
            lowest = totals.min(axis=0)
            if (lowest == best[low:high]).all():
                break
            best[low:high] = lowest
        previous[low:high] = totals.argmin(axis=0) + first
        kept[low:high] = can_keep | (previous[low:high] < columns + low - 1)

    spans: list[Span] = []
    index = count - 1
    while index:
        span = Span(points[previous[index]], points[index], bool(kept[index]))
        if spans and not span.kept and not spans[-1].kept:
            span = span._replace(last=spans.pop().last)
        spans.append(span)
        index = previous[index]
    return spans[::-1]


def _measure(points: list[Point], text: str, doubtful: list[tuple[float, float]], rules: Rules) -> _Steps:
    parts = [text[first.position : last.position].strip() for first, last in zip(points, points[1:])]
    has_text = np.array([bool(part) for part in parts])
    times = np.array([point.time for point in points])
    doubts = np.zeros(len(parts), bool)
    for start, end in doubtful:
        doubts |= (times[:-1] < end) & (times[1:] > start)
    tokens = repeats = np.zeros(len(parts))
    extra = 0.0
    if rules.keep.frames or rules.keep.max_cut_tokens < NO_TOKEN_LIMIT or len(rules.keep.ceilings) > 1:
        # Joining two parts adds a space, or saves the tokenizer's special tokens. The whole text shows how much.
        counts, repeated = rules.count([*parts, text.strip()])
        joint = (counts[-1] - counts[:-1][has_text].sum()) / max(has_text.sum() - 1, 1)
        tokens, repeats, extra = np.maximum(counts[:-1] + joint, 0) * has_text, repeated[:-1], -float(joint)
    totals = np.zeros((4, len(points)))
    np.cumsum([has_text, doubts, tokens, repeats], axis=1, out=totals[:, 1:])
    texts, doubts, tokens, repeats = totals
    return _Steps(times, np.array([point.inside for point in points]), texts, doubts, tokens, repeats, extra)


def _piece_costs(steps: _Steps, rows: slice, columns: slice, rules: Rules) -> np.ndarray:
    """Of the piece from each row's point to each column's; infinite where it cannot be kept."""

    def between(totals: np.ndarray) -> np.ndarray:
        return totals[columns] - totals[rows, None]

    longest = min(rules.keep.max_cut_seconds, steps.times[-1])
    seconds = between(steps.times).round(DIGITS)
    tokens = between(steps.tokens) + (steps.extra_tokens - 1e-6)
    allowed = rules.keep.allows(seconds, tokens, between(steps.repeats))
    allowed &= (between(steps.texts) > 0) & (between(steps.doubts) == 0)
    whole = ~(steps.inside[columns] | steps.inside[rows, None])
    allowed &= whole | (seconds >= min(SHORTEST_SLICE_SECONDS, SLIVER_SHARE * longest))
    share = seconds / longest
    costs = 1 + UNEVEN_COST * share * share + SLIVER_COST * np.maximum(1 - share / SLIVER_SHARE, 0)
    return np.where(allowed, costs, np.inf)
