"""Naming points on log axes, each label where it hides least."""

import textwrap
from collections.abc import Iterable
from itertools import product

import numpy as np
from matplotlib.axes import Axes

from preflight.report.plots.axes import as_label

FONT_POINTS = 8.5
LINE_CHARACTERS, MOST_LINES = 26, 4
GAPS = (0.03, 0.1, 0.18, 0.28)  # from the point, as shares of the axes


def label_points(ax: Axes, labels: Iterable[tuple[float, float, str, str]], drawn: np.ndarray, color: str) -> None:
    """Each label has its point, a name and a line of sizes. ``drawn`` has rows of x, y and the cost of hiding that."""
    to_axes = (ax.transData + ax.transAxes.inverted()).transform
    places, costs = to_axes(drawn[:, :2]), drawn[:, 2]
    points_wide, points_high = np.array(ax.bbox.size) * 72 / ax.figure.dpi
    taken: list[tuple[np.ndarray, np.ndarray]] = []
    for x, y, name, sizes in labels:
        rows = [*textwrap.wrap(name, LINE_CHARACTERS, max_lines=MOST_LINES, placeholder="…"), sizes]
        size = FONT_POINTS * np.array([0.64 * max(map(len, rows)) / points_wide, 1.3 * len(rows) / points_high])
        point, options = to_axes((x, y)), []
        for gap, *way in product(GAPS, (-1, 0, 1), (-1, 0, 1)):
            low = np.clip(point + np.array(way) * (gap + size / 2) - size / 2, 0.01, 0.99 - size)
            high = low + size
            hidden = costs[((places > low - 0.015) & (places < high + 0.015)).all(axis=1)].sum()
            overlaps = sum(bool(((low < top) & (high > bottom)).all()) for bottom, top in taken)
            options.append((1e6 * overlaps + hidden + 150 * np.hypot(*((low + high) / 2 - point)), low))
        low = min(options, key=lambda option: option[0])[1]
        taken.append((low - 0.01, low + size + 0.01))
        ax.annotate(
            "\n".join(map(as_label, rows)),
            (x, y),
            tuple(low + size / 2),
            textcoords="axes fraction",
            ha="center",
            va="center",
            fontsize=FONT_POINTS,
            color=color,
            bbox={"boxstyle": "round,pad=0.15", "facecolor": "white", "edgecolor": "none", "alpha": 0.8},
            arrowprops={"arrowstyle": "-", "color": color, "linewidth": 0.7, "shrinkA": 0, "shrinkB": 3},
        )
