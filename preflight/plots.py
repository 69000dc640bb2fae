"""Plots of corpora, profiles and plans. Each takes ``ax=`` and returns the matplotlib axes."""

from preflight.report.plots.density import density
from preflight.report.plots.histogram import histogram
from preflight.report.plots.memory import breakdown, fit, prices

__all__ = ["breakdown", "density", "fit", "histogram", "prices"]
