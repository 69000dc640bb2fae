"""Plots of corpora, profiles and plans. Each takes ``ax=`` and returns the matplotlib axes."""

from preflight.report.plots.data import density, histogram
from preflight.report.plots.memory import breakdown, fit, prices

__all__ = ["breakdown", "density", "fit", "histogram", "prices"]
