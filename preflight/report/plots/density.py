"""The cuts against their limits, drawn so that those which don't fit stand out."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, zip_longest

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm

from preflight.corpus.columns import slices
from preflight.corpus.corpus import Corpus
from preflight.corpus.findings import Example, Finding
from preflight.memory.limits import Limits
from preflight.planning.plan import Plan
from preflight.report.plots.axes import (
    BLUE,
    GREY,
    PURPLE,
    RED,
    LogBins,
    WholeLogBins,
    blank,
    legend,
    log_scale,
    prepare,
)
from preflight.report.plots.cuts import REACH, ROWS, extremes, left_out, longest_alone, positive
from preflight.report.plots.labels import label_points
from preflight.units import format_seconds, plural

MOST_MARKS, MOST_LABELS = 3000, 3
FEW_CELLS = 30  # with no more, a cell could pass for a speck, so each gets a dot


def density(corpus: Corpus, plan: Plan | None = None, *, limits: Limits | None = None, ax: Axes | None = None) -> Axes:
    """Duration against tokens. The cuts that are left out are crosses, and the worst of them are named.

    >>> ax = preflight.plots.density(corpus, plan)

    :param limits: a model's, to draw without a plan.
    """
    unit = "characters" if corpus.token_unit.name == "characters" else "tokens"
    tokens, spoken = positive(corpus, "tokens")
    gone, dropped = left_out(corpus, plan, limits)
    count = int(gone.sum())
    title = f"{count:,} of {plural(len(corpus), 'cut')} left out" if count else "Every cut fits"
    ax = prepare(ax, title if plan or limits or count else "Length and text of the cuts", "seconds", unit)
    if not spoken.any():
        return blank(ax, "No text in the manifest")
    across = LogBins(*extremes(corpus.seconds, spoken | gone), 64)
    up = WholeLogBins(*extremes(tokens, spoken), 44)
    cells = _draw_kept(ax, corpus, spoken & ~gone, across, up, "kept" if plan or limits or count else "")
    rows = np.flatnonzero(gone)[:: count // MOST_MARKS + 1]
    floor = up.edges[0]  # where a cut without text is drawn
    marks = np.column_stack([corpus.seconds[rows], np.maximum(tokens[rows], floor), np.full(len(rows), 30.0)])
    if count:
        size = 7 if count < 50 else 4
        ax.plot(*marks.T[:2], "x", color=RED, markersize=size, markeredgewidth=size / 4, label="left out")

    across_range = across.edges[0] / 1.3, across.edges[-1] * 1.4
    up_range = floor / 1.3, up.edges[-1] * 1.6
    right = _draw_limits(ax, plan, limits, across_range, up_range)
    log_scale(ax, "x", across_range[0], right)
    log_scale(ax, "y", *up_range)
    legend(ax)
    worst = _worst(dropped or [found for found in corpus.findings if found.kind.startswith("text_too")])
    labels = [
        (cut.seconds, max(cut.tokens, floor), cut.id, f"{format_seconds(cut.seconds)}, {plural(cut.words, 'word')}")
        for cut in worst
        if cut.seconds
    ]
    named = np.array([(x, y, 1000.0) for x, y, *_ in labels]).reshape(-1, 3)
    if dropped:
        ax.plot(*named.T[:2], "x", color=RED, markersize=7, markeredgewidth=1.75)
    label_points(ax, labels, np.concatenate([cells, marks, named]), RED if dropped else GREY)
    return ax


def _draw_kept(ax: Axes, corpus: Corpus, kept: np.ndarray, across: LogBins, up: LogBins, label: str) -> np.ndarray:
    """Returns the middle of each cell that holds cuts, and a cost of 1 for hiding it."""
    counts = np.zeros(across.count * up.count)
    for rows in slices(len(corpus), ROWS):
        cell = up.of(corpus.tokens[rows]) * across.count + across.of(corpus.seconds[rows])
        counts += np.bincount(cell, kept[rows], len(counts))
    grid = counts.reshape(up.count, -1)
    colors = LinearSegmentedColormap.from_list("cuts", ["#9cc8e8", BLUE, "#04213a"])
    norm = LogNorm(1, max(counts.max(), 10))
    ax.pcolormesh(across.edges, up.edges, np.ma.masked_equal(grid, 0), cmap=colors, norm=norm, zorder=1.5)
    x, y = (np.sqrt(bins.edges[:-1] * bins.edges[1:])[at] for bins, at in zip((across, up), np.nonzero(grid.T)))
    dots = len(x) * (len(x) <= FEW_CELLS)
    ax.plot(x[:dots], y[:dots], "s", color=BLUE, markersize=5, label=f"{label or 'cuts'} (darker: more)")
    return np.column_stack([x, y, np.ones(len(x))])


def _draw_limits(
    ax: Axes, plan: Plan | None, limits: Limits | None, across: tuple[float, float], up: tuple[float, float]
) -> float:
    """Shades where no cut can be, and returns how far right the plot must reach to show that."""
    left, right = across
    far, heights = right * REACH, np.geomspace(up[0] / 1.1, up[1] * 1.1, 200)
    model = (limits or (plan.profile.limits if plan else Limits())).for_manifest()
    edges = longest_alone(plan, heights, far) if plan else np.full(len(heights), far)
    nearest = min(edges.min(), model.max_cut_seconds or far)
    if nearest < 0.99 * far:
        right = min(max(right, nearest * 1.5), far)
    if edges.min() < right:
        area = ax.fill_betweenx(heights, np.maximum(edges, left / 2), 2 * far, label="too large for the GPU")
        area.set(facecolor=f"{RED}26", edgecolor=RED)

    seconds = np.geomspace(left, far, 600)
    most = np.full(len(seconds), float(model.max_tokens or 2 * up[1]))
    if model.frames is not None:
        most = np.minimum(most, model.frames.frames(seconds))
    most[(seconds < model.min_cut_seconds) | (seconds > (model.max_cut_seconds or far))] = 0
    if (most[seconds < right] < up[1]).any():
        area = ax.fill_between(seconds, np.maximum(most, up[0] / 2), 2 * up[1], label="past the model's limits")
        area.set(facecolor=f"{PURPLE}26", edgecolor=PURPLE)
    asked = [edge for edge in (plan.request.min_cut_seconds, plan.request.max_cut_seconds) if edge] if plan else []
    for edge in asked:
        ax.axvline(edge, color=GREY, linestyle="--", linewidth=1.2, label="your limit" * (edge == asked[0]) or None)
    return right


def _worst(findings: Sequence[Finding]) -> list[Example]:
    """The worst of each kind before the second of any, and the longest first."""
    kinds = sorted((found.examples for found in findings if found.examples), key=lambda cuts: -(cuts[0].seconds or 0))
    return list(filter(None, chain.from_iterable(zip_longest(*kinds))))[:MOST_LABELS]
