"""The plots of a report, as images to embed. They are drawn without pyplot, so no window or backend is involved."""

from __future__ import annotations

import base64
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from io import BytesIO

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from preflight.corpus.corpus import Corpus
from preflight.memory.limits import Limits
from preflight.planning.plan import Plan
from preflight.report.advice import Advice
from preflight.report.plots import memory
from preflight.report.plots.axes import FIGURE_INCHES
from preflight.report.plots.cuts import extremes
from preflight.report.plots.density import density
from preflight.report.plots.histogram import histogram

DOTS_PER_INCH = 150


@dataclass(frozen=True)
class Image:
    description: str
    source: str


def render(draw: Callable[..., object], description: str) -> Image:
    figure = Figure(FIGURE_INCHES, DOTS_PER_INCH, facecolor="white")
    # Fixed margins, since a layout engine would draw everything twice.
    left = 0.29 if getattr(draw, "func", None) is memory.breakdown else 0.15
    figure.subplots_adjust(left=left, right=0.96, bottom=0.22, top=0.92)
    draw(ax=figure.subplots())
    file = BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")  # an id in a script that the font lacks
        FigureCanvasAgg(figure).print_png(file, metadata={"Software": None}, pil_kwargs={"compress_level": 3})
    return Image(description, "data:image/png;base64," + base64.b64encode(file.getvalue()).decode())


def corpus_images(corpus: Corpus, dev: Corpus | None, plan: Plan | None, limits: Limits | None) -> Iterator[Image]:
    """The one that shows what is left out first, and only those that the corpus has the data for."""
    both = partial(histogram, corpus if dev is None else {"train": corpus, "dev": dev}, plan=plan, limits=limits)
    if corpus.tokens.any():
        yield render(partial(density, corpus, plan, limits=limits), "Duration against tokens, with the limits")
    yield render(both, "Histogram of durations")
    if corpus.valid.any() and len(set(extremes(corpus.seconds, corpus.valid))) > 1:
        yield render(partial(both, by="hours"), "Hours of audio by duration")
    if corpus.tokens.any():
        yield render(partial(both, "tokens_per_second"), "Histogram of speaking rates")


def plan_images(advice: Advice) -> Iterator[Image]:
    plan = advice.plan
    if memory.priced_maxima(plan) and advice.draws_prices:
        yield render(partial(memory.prices, plan), "Audio a step and hours kept at tighter length limits")
    yield render(partial(memory.breakdown, plan), "Where the memory goes in the worst batch")
    yield render(partial(memory.fit, plan), "Predicted against measured peak memory")
