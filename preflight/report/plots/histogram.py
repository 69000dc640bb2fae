"""One column of a corpus, with the limits on it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Literal

import numpy as np
from matplotlib.axes import Axes

from preflight.corpus.columns import slices
from preflight.corpus.corpus import Corpus
from preflight.errors import InputError
from preflight.memory.limits import Limits
from preflight.planning.plan import Plan
from preflight.report.plots.axes import (
    GREY,
    PURPLE,
    RED,
    SERIES,
    LogBins,
    WholeLogBins,
    as_label,
    blank,
    legend,
    log_scale,
    prepare,
    short_number,
)
from preflight.report.plots.cuts import REACH, ROWS, Column, extremes, left_out, longest_alone, positive
from preflight.units import format_seconds

TITLES = {
    "seconds": "Duration",
    "frames": "Frames",
    "tokens": "Transcript length",
    "tokens_per_second": "Speaking rate",
}


def histogram(
    corpus: Corpus | Mapping[str, Corpus],
    column: Column = "seconds",
    by: Literal["cuts", "hours"] = "cuts",
    *,
    plan: Plan | None = None,
    limits: Limits | None = None,
    ax: Axes | None = None,
) -> Axes:
    """On log scales, so that one long cut among millions shows.

    >>> ax = preflight.plots.histogram(corpus, "seconds", by="hours", plan=plan)

    :param corpus: or several by name, such as ``{"train": corpus, "dev": dev}``, or before and after ``fix``.
    :param plan: draw its limits, the model's and the GPU's, and mark the cuts that it leaves out.
    :param limits: a model's, to draw without a plan.
    """
    if column not in TITLES or by not in ("cuts", "hours"):
        raise InputError(f'Expected a column among {", ".join(TITLES)}, by "cuts" or "hours"; got {column!r}, {by!r}.')
    corpora = dict(corpus) if isinstance(corpus, Mapping) else {"": corpus}
    unit = "characters" if next(iter(corpora.values())).token_unit.name == "characters" else "tokens"
    ax = prepare(
        ax, TITLES[column] + ", by hours" * (by == "hours"), column.replace("_", " ").replace("tokens", unit), by
    )
    columns = {name: positive(one, column) for name, one in corpora.items()}
    ranges = [extremes(*pair) for pair in columns.values() if pair[1].any()]
    if not ranges:
        return blank(ax, "No features in the manifest" if column == "frames" else "No text in the manifest")
    low, high = min(pair[0] for pair in ranges), max(pair[1] for pair in ranges)
    bins = (WholeLogBins if column in ("tokens", "frames") else LogBins)(low, high, 60)

    heights = {name: _totals(corpora[name], *columns[name], bins, by) for name in corpora}
    floor = min(totals[totals > 0].min(initial=np.inf) for totals in heights.values()) / 3
    floor = min(floor, 1 / 3) if by == "cuts" else floor
    for number, (name, totals) in enumerate(heights.items()):
        label = as_label(name) or None
        ax.stairs(
            np.maximum(totals, floor),
            bins.edges,
            baseline=floor,
            color=SERIES[number % 4],
            label=label,
            fill=number == 0,
            linewidth=1.6 * (number > 0),
            zorder=1 + (number > 0),
        )
    name, first = next(iter(corpora.items()))
    gone = np.flatnonzero(left_out(first, plan, limits)[0] & columns[name][1])
    weights = first.seconds[gone] / 3600 if by == "hours" else None
    lost = np.bincount(bins.of(columns[name][0][gone]), weights, bins.count)
    if (mostly := lost > heights[name] / 2).any():  # a part of a bar would look far too large on a log scale
        totals = np.where(mostly, heights[name], floor)
        ax.stairs(totals, bins.edges, baseline=floor, color=RED, label="mostly left out", fill=True, zorder=1.5)
    top = max(totals.max() for totals in heights.values())
    log_scale(ax, "y", floor, top * 2)
    if by == "cuts":
        ax.set_yticks([tick for tick in ax.get_yticks() if tick >= 1 and tick == round(tick)])

    drawn = [bins.edges[0], bins.edges[-1]]
    for value, label, color, dashes in _limits(column, plan, limits, next(iter(corpora.values()))):
        if low / REACH <= value <= high * REACH:
            ax.axvline(value, color=color, linestyle=dashes, linewidth=1.5, label=label)
            drawn.append(value)
    log_scale(ax, "x", min(drawn) / 1.15, max(drawn) * 1.15)
    longest = format_seconds(high) if column == "seconds" else short_number(float(f"{high:.4g}"))
    ax.set_title(f"max {longest}", loc="right", fontsize=9, color=GREY, y=1.0)
    legend(ax)
    return ax


def _limits(
    column: Column, plan: Plan | None, limits: Limits | None, corpus: Corpus
) -> Iterator[tuple[float, str, str, str]]:
    model = (limits or (plan.profile.limits if plan else Limits())).for_manifest()
    if column in ("seconds", "frames"):
        shifts = [features.frame_shift for features in corpus.formats if features.frame_shift > 0]
        scale = 1 / shifts[0] if column == "frames" and shifts else 1.0
        for name, edge in (("min", model.min_cut_seconds), ("max", model.max_cut_seconds)):
            if edge:
                yield edge * scale, f"model's {name}: {format_seconds(edge)}", PURPLE, ":"
        if plan is not None:
            for name, edge in (("min", plan.request.min_cut_seconds), ("max", plan.request.max_cut_seconds)):
                if edge:
                    yield edge * scale, f"your {name}: {format_seconds(edge)}", GREY, "--"
            tokens = np.array([plan.keep.ceilings[-1].max_tokens])
            told = next((found.facts.get("seconds") for found in plan.dropped if found.kind == "cannot_fit"), None)
            alone = float(told or 0) or float(longest_alone(plan, tokens, 1e6)[0])
            if told or alone <= 1.25 * plan.profile.train.probed.max_seconds:
                yield alone * scale, f"fits alone up to {format_seconds(alone)}", RED, "-"
    elif column == "tokens" and model.max_tokens is not None:
        yield model.max_tokens, f"model's max: {model.max_tokens}", PURPLE, ":"
    elif column == "tokens_per_second" and model.frames is not None:
        rate = model.frames.rate / model.frames.stride
        yield rate, f"model's frames: {rate:.3g} a second", PURPLE, ":"


def _totals(corpus: Corpus, values: np.ndarray, chosen: np.ndarray, bins: LogBins, by: str) -> np.ndarray:
    totals = np.zeros(bins.count)
    for rows in slices(len(corpus), ROWS):
        weights = chosen[rows] if by == "cuts" else np.where(chosen[rows], corpus.seconds[rows], 0) / 3600
        totals += np.bincount(bins.of(values[rows]), weights, bins.count)
    return totals
