"""The corpus against its limits."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.ticker import FuncFormatter, NullLocator

from preflight.corpus.columns import slices
from preflight.corpus.corpus import Corpus
from preflight.errors import InputError
from preflight.memory.limits import Limits
from preflight.planning.capacity import Capacity
from preflight.planning.plan import Plan
from preflight.report.plots.axes import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    RED,
    SERIES,
    LogBins,
    WholeLogBins,
    legend,
    log_scale,
    prepare,
    short_number,
)
from preflight.units import format_seconds, printable

Column = Literal["seconds", "frames", "tokens", "tokens_per_second"]
TITLES = {
    "seconds": "Duration",
    "frames": "Frames",
    "tokens": "Transcript length",
    "tokens_per_second": "Speaking rate",
}
ROWS = 1 << 16  # binned at a time; this many stay in the processor's cache
REACH = 3  # a limit further than this factor from the data would only squeeze it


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

    :param corpus: or several by name, such as ``{"train": corpus, "dev": dev}``, or before and after ``fix``.
    :param plan: draw its limits, the model's and the card's. ``limits`` draws a model's without a plan.
    """
    if column not in TITLES or by not in ("cuts", "hours"):
        raise InputError(f'Expected a column among {", ".join(TITLES)}, by "cuts" or "hours"; got {column!r}, {by!r}.')
    corpora = dict(corpus) if isinstance(corpus, Mapping) else {"": corpus}
    unit = "characters" if next(iter(corpora.values())).token_unit.name == "characters" else "tokens"
    ax = prepare(
        ax, TITLES[column] + ", by hours" * (by == "hours"), column.replace("_", " ").replace("tokens", unit), by
    )
    columns = {name: _positive(one, column) for name, one in corpora.items()}
    ranges = [(_least(*pair), _most(*pair)) for pair in columns.values() if pair[1].any()]
    if not ranges:
        return _blank(ax, "No features in the manifest" if column == "frames" else "No text in the manifest")
    low, high = min(pair[0] for pair in ranges), max(pair[1] for pair in ranges)
    bins = (WholeLogBins if column in ("tokens", "frames") else LogBins)(low, high, 60)

    heights = {name: _totals(corpora[name], *columns[name], bins, by) for name in corpora}
    floor = min(totals[totals > 0].min(initial=np.inf) for totals in heights.values()) / 3
    for number, (name, totals) in enumerate(heights.items()):
        style: dict[str, Any] = {"fill": True, "alpha": 0.75} if number == 0 else {"linewidth": 1.6}
        label = printable(name).replace("$", r"\$") or None
        ax.stairs(np.maximum(totals, floor), bins.edges, baseline=floor, color=SERIES[number % 4], label=label, **style)
    top = max(totals.max() for totals in heights.values())
    log_scale(ax, "y", floor, top * max(top / floor, 10) ** 0.3)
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
    legend(ax, loc="upper left", ncol=2)
    return ax


def density(corpus: Corpus, plan: Plan | None = None, *, limits: Limits | None = None, ax: Axes | None = None) -> Axes:
    """Duration against tokens, with the plan's buckets, the model's limits, and where a cut stops fitting alone."""
    unit = "characters" if corpus.token_unit.name == "characters" else "tokens"
    ax = prepare(ax, "Cuts against the limits", "seconds", unit)
    tokens, chosen = _positive(corpus, "tokens")
    if not chosen.any():
        return _blank(ax, "No text in the manifest")
    across = LogBins(_least(corpus.seconds, chosen), _most(corpus.seconds, chosen), 56)
    up = WholeLogBins(_least(tokens, chosen), _most(tokens, chosen), 40)
    counts = np.zeros(across.count * up.count)
    for rows in slices(len(corpus), ROWS):
        counts += np.bincount(
            up.of(tokens[rows]) * across.count + across.of(corpus.seconds[rows]), chosen[rows], len(counts)
        )
    colors = LinearSegmentedColormap.from_list("cuts", ["#74b2de", BLUE, "#04213a"])  # a lone cut is not faint
    cells = np.ma.masked_equal(counts.reshape(up.count, -1), 0)
    mesh = ax.pcolormesh(across.edges, up.edges, cells, cmap=colors, norm=LogNorm(1, max(counts.max(), 10)))
    # With few cuts the cells are small, and one must not pass for a speck.
    rows_of, columns_of = np.nonzero(cells.filled(0) * (cells.count() < 30))
    middles = [np.sqrt(bins.edges[:-1] * bins.edges[1:]) for bins in (across, up)]
    ax.plot(middles[0][columns_of], middles[1][rows_of], "o", color=BLUE, markersize=5)
    bar = ax.figure.colorbar(mesh, ax=ax, fraction=0.04, pad=0.02, format=FuncFormatter(lambda n, _: short_number(n)))
    bar.ax.yaxis.set_minor_locator(NullLocator())
    bar.ax.set_title("cuts", fontsize=8.5, y=1.0)

    left, right = across.edges[0] / 1.2, across.edges[-1] * 1.2
    bottom, top = up.edges[0] / 1.2, up.edges[-1] * max(up.edges[-1] / up.edges[0], 20) ** 0.3  # the legend's room
    if plan is not None:
        ax.add_collection(_bucket_outlines(plan, left, bottom))
        heights = np.geomspace(max(bottom, 1), top, 60)
        boundary = Capacity(plan.profile, plan.budget).longest_alone(heights, right * REACH)
        if boundary.min() < 0.99 * right * REACH:
            right = max(right, min(boundary.min() * 1.5, right * REACH))
            ax.fill_betweenx(heights, np.maximum(boundary, left), right * REACH, color=RED, alpha=0.12, linewidth=0)
            ax.plot(np.maximum(boundary, left), heights, color=RED, linewidth=1.5, label="does not fit alone")
    model = (limits or (plan.profile.limits if plan else Limits())).for_manifest()
    if model.frames is not None:
        seconds = np.geomspace(left, right, 200)
        most = np.maximum(model.frames.frames(seconds), bottom / 2)
        ax.plot(seconds, most, color=GREEN, linestyle="--", linewidth=1.3, label="too few frames above")
    if model.max_tokens is not None:
        ax.axhline(model.max_tokens, color=GREEN, linewidth=1.3, label=f"model: {model.max_tokens} tokens")
    for edge in (model.min_cut_seconds, model.max_cut_seconds):
        if edge and left < edge < right:
            ax.axvline(edge, color=GREEN, linestyle=":", linewidth=1.5, label=f"model: {format_seconds(edge)}")
    log_scale(ax, "x", left, right)
    log_scale(ax, "y", bottom, top)
    legend(ax, loc="upper left", ncol=2, columnspacing=1, handlelength=1.5)
    return ax


def _bucket_outlines(plan: Plan, left: float, bottom: float) -> LineCollection:
    lines, start, end = [], left, left
    for bucket in plan.buckets:
        if bucket.max_seconds > end:
            start, end = end, bucket.max_seconds
        height = max(bucket.max_tokens, bottom)
        lines.append([(start, bottom), (start, height), (end, height), (end, bottom)])
    return LineCollection(lines, colors=ORANGE, linewidths=0.7, alpha=0.8, zorder=0, label="buckets")


def _limits(
    column: Column, plan: Plan | None, limits: Limits | None, corpus: Corpus
) -> Iterator[tuple[float, str, str, str]]:
    model = (limits or (plan.profile.limits if plan else Limits())).for_manifest()
    if column in ("seconds", "frames"):
        shifts = [features.frame_shift for features in corpus.formats if features.frame_shift > 0]
        scale = 1 / shifts[0] if column == "frames" and shifts else 1.0
        for name, edge in (("min", model.min_cut_seconds), ("max", model.max_cut_seconds)):
            if edge:
                yield edge * scale, f"model's {name}: {format_seconds(edge)}", GREEN, ":"
        if plan is not None:
            for name, edge in (("min", plan.request.min_cut_seconds), ("max", plan.request.max_cut_seconds)):
                if edge:
                    yield edge * scale, f"your {name}: {format_seconds(edge)}", GREY, "--"
            tokens = np.array([plan.keep.ceilings[-1].max_tokens])
            card = float(Capacity(plan.profile, plan.budget).longest_alone(tokens, 1e6)[0])
            if card <= 1.25 * plan.profile.train.probed.max_seconds or any(
                f.kind == "cannot_fit" for f in plan.dropped
            ):
                yield card * scale, f"fits alone up to {format_seconds(card)}", RED, "-"
    elif column == "tokens" and model.max_tokens is not None:
        yield model.max_tokens, f"model's max: {model.max_tokens}", GREEN, ":"
    elif column == "tokens_per_second" and model.frames is not None:
        rate = model.frames.rate / model.frames.stride
        yield rate, f"model's frames: {rate:.3g} a second", GREEN, ":"


def _positive(corpus: Corpus, column: Column) -> tuple[np.ndarray, np.ndarray]:
    values = getattr(corpus, column)
    return values, corpus.valid & (values > 0)


def _least(values: np.ndarray, chosen: np.ndarray) -> float:
    return float(values.min() if chosen.all() else values[chosen].min())


def _most(values: np.ndarray, chosen: np.ndarray) -> float:
    return float(values.max() if chosen.all() else values[chosen].max())


def _totals(corpus: Corpus, values: np.ndarray, chosen: np.ndarray, bins: LogBins, by: str) -> np.ndarray:
    totals = np.zeros(bins.count)
    for rows in slices(len(corpus), ROWS):
        weights = chosen[rows] if by == "cuts" else np.where(chosen[rows], corpus.seconds[rows], 0) / 3600
        totals += np.bincount(bins.of(values[rows]), weights, bins.count)
    return totals


def _blank(ax: Axes, reason: str) -> Axes:
    ax.text(0.5, 0.5, reason, ha="center", va="center", color=GREY, transform=ax.transAxes)
    ax.set(xticks=[], yticks=[])
    return ax
