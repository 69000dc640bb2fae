"""What the plots share: colours, scales and binning."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FixedLocator, FuncFormatter, NullLocator
from matplotlib.transforms import ScaledTranslation

from preflight.units import printable

FIGURE_INCHES = (5.6, 4.2)
LEGEND_INCHES = 0.42  # below the axes: past the ticks and their label
# Told apart with any colour vision.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY, GREY = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#d55e00",
    "#cc79a7",
    "#56b4e9",
    "#6b6b6b",
)
SERIES = (BLUE, ORANGE, GREEN, PURPLE)


def prepare(ax: Axes | None, title: str, xlabel: str, ylabel: str) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=FIGURE_INCHES, constrained_layout=True)[1]
    ax.set_title(title, loc="left", fontsize=11, fontweight="bold", y=1.0)
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def legend(ax: Axes, inches_below: float = LEGEND_INCHES) -> None:
    """Under the axes, where it covers nothing."""
    if labels := ax.get_legend_handles_labels()[1]:
        below = ax.transAxes + ScaledTranslation(0, -inches_below, ax.figure.dpi_scale_trans)
        columns = len(labels) if sum(map(len, labels)) < 56 else (len(labels) + 1) // 2
        ax.legend(
            loc="upper center",
            bbox_to_anchor=(0.47, 0),
            bbox_transform=below,
            ncol=columns,
            fontsize=8.5,
            frameon=False,
            columnspacing=1.2,
            handletextpad=0.5,
        )


def blank(ax: Axes, reason: str) -> Axes:
    ax.text(0.5, 0.5, reason, ha="center", va="center", color=GREY, transform=ax.transAxes)
    ax.set(xticks=[], yticks=[])
    return ax


def as_label(text: str) -> str:
    """Users' text, which matplotlib must not read as a formula."""
    return printable(text).replace("$", r"\$")


def log_scale(ax: Axes, which: str, low: float, high: float) -> None:
    """With plain numbers at round values, however narrow or wide the range."""
    ax.set(**{f"{which}scale": "log", f"{which}lim": (low, high)})
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for steps in ((1, 1.5, 2, 3, 4, 5, 6, 8), (1, 2, 3, 5), (1, 2, 5), (1, 3), (1,)):
        ticks = [tick for power in powers for step in steps if low <= (tick := step * 10.0**power) <= high]
        if len(ticks) <= 9:
            break
    axis = getattr(ax, f"{which}axis")
    axis.set_major_locator(FixedLocator(ticks[:: math.ceil(len(ticks) / 9) or 1]))
    axis.set_major_formatter(FuncFormatter(lambda value, _: short_number(value)))
    axis.set_minor_locator(NullLocator())


def short_number(value: float) -> str:
    if value >= 1e4 or (value >= 1e3 and value % 100 == 0):
        return f"{value / 1e6:.3g}M" if value >= 1e6 else f"{value / 1e3:.3g}k"
    return f"{value:.4g}"


class LogBins:
    """Equal ratios, found by arithmetic: searching edges for ten million cuts would take seconds."""

    def __init__(self, low: float, high: float, count: int) -> None:
        if high < 3 * low:  # so that a corpus of one length is a narrow bar in a wider range
            middle = math.sqrt(low * high)
            low, high, count = middle / 1.8, middle * 1.8, count | 1
        self.count, self.edges = count, np.geomspace(low, high, count + 1)
        self._start, self._per_log = math.log(low), count / math.log(high / low)

    def of(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            places = (np.log(values.astype(np.float32)) - np.float32(self._start)) * np.float32(self._per_log)
        return np.fmin(np.fmax(places, 0), self.count - 1).astype(np.intp)


class WholeLogBins(LogBins):
    """For counts: low bins are a whole number wide, so that none is empty for holding no whole number."""

    def __init__(self, low: float, high: float, count: int) -> None:
        super().__init__(low, high, count)
        self.edges = np.unique(np.append(np.ceil(self.edges[:-1] - 1e-9), math.floor(self.edges[-1]) + 1)) - 0.5
        self.count = len(self.edges) - 1
        self._bins = (np.searchsorted(self.edges, np.arange(min(high, 1e7) + 1)) - 1).clip(0, self.count - 1)

    def of(self, values: np.ndarray) -> np.ndarray:
        return self._bins.take(values, mode="clip")
