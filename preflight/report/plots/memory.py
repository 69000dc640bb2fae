"""The memory model, the budget, and what a length limit gains."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter
from msgspec import structs

from preflight.memory.profile import Profile
from preflight.planning.plan import Plan, TighterLimits
from preflight.report.plots.axes import BLUE, GREEN, GREY, LEGEND_INCHES, ORANGE, PURPLE, RED, SKY, legend, prepare
from preflight.report.reasons import deduction_name
from preflight.units import GiB, MiB, format_bytes


def fit(profile: Profile | Plan, *, ax: Axes | None = None) -> Axes:
    """Each measured step against its prediction. The ticks above the points are the upper bound that plans use.

    >>> ax = preflight.plots.fit(profile)
    """
    plan, profile = (profile, profile.profile) if isinstance(profile, Plan) else (None, profile)
    largest = max(measurement.peak_bytes for measurement in profile.train.measurements)
    name, unit = ("GiB", GiB) if largest >= GiB else ("MiB", MiB)
    ax = prepare(ax, "Predicted against measured peak", f"measured, {name}", f"predicted, {name}")
    for label, curve, color in (("training", profile.train, BLUE), ("validation", profile.validation, ORANGE)):
        if curve is not None:
            sizes = np.array([structs.astuple(measurement.shape) for measurement in curve.measurements]).T
            measured = np.array([measurement.peak_bytes for measurement in curve.measurements]) / unit
            ax.plot(measured, curve.mean_bytes(*sizes) / unit, "o", color=color, markersize=4, alpha=0.7, label=label)
            bound = "upper bound" if curve is profile.train else None
            ax.plot(measured, curve.upper_bytes(*sizes) / unit, "_", color=GREY, markersize=6, label=bound)
    if plan is not None and plan.budget.usable_bytes < 3 * largest:
        ax.axvline(plan.budget.usable_bytes / unit, color=RED, linewidth=1.3, label="usable memory")
    ax.axline((0, 0), slope=1, color=GREY, linewidth=0.6)
    ax.set_xlim(left=0)
    ax.set_ylim(bottom=0)
    legend(ax)
    return ax


def breakdown(plan: Plan, *, ax: Axes | None = None) -> Axes:
    """Where the GPU's memory goes in the plan's largest batch.

    >>> ax = preflight.plots.breakdown(plan)
    """
    model, curve, budget, worst = plan.profile.model, plan.profile.train, plan.budget, plan.forecast.worst_batch
    mean = float(curve.mean_bytes(*structs.astuple(worst)))
    parts = [
        ("weights", model.weight_bytes, GREEN),
        ("optimizer state", model.optimizer_bytes, GREEN),
        ("other lasting tensors", curve.resident_bytes - model.weight_bytes - model.optimizer_bytes, GREEN),
        ("activations, gradients", mean - curve.resident_bytes, BLUE),
        ("room for error, noise", plan.forecast.peak_bytes - mean, SKY),
        ("unused", budget.usable_bytes - plan.forecast.peak_bytes, GREY),
        *((deduction_name(item), item.bytes, PURPLE) for item in budget.deductions),
    ]
    names, sizes, colors = zip(*(part for part in parts if part[1] >= 0.05 * MiB))
    shares = np.array(sizes) / budget.card_bytes
    ax = prepare(ax, "Where the memory goes", f"share of {format_bytes(budget.card_bytes)}, in a batch of {worst}", "")
    bars = ax.barh(range(len(names)), shares, color=colors, tick_label=names)
    ax.bar_label(bars, [format_bytes(size) for size in sizes], padding=3, fontsize=8.5)
    ax.set_xlim(0, shares.max() * 1.28)
    ax.set_xticks([tick for tick in ax.get_xticks() if tick <= min(1.001, shares.max() * 1.28)])
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    ax.xaxis.label.set_fontsize(8.5)
    ax.tick_params(axis="y", length=0, labelsize=9)
    ax.invert_yaxis()
    return ax


def priced_maxima(plan: Plan) -> list[TighterLimits]:
    return [price for price in plan.prices if price.min_cut_seconds == plan.min_cut_seconds]


def prices(plan: Plan, *, ax: Axes | None = None) -> Axes:
    """Each tighter length limit: the hours that it keeps against the audio a step that it gives.

    >>> ax = preflight.plots.prices(plan)
    """
    ax = prepare(
        ax, "What a length limit gains", "longest cut kept, and the share of the hours", "audio a batch, seconds"
    )
    tighter_limits = priced_maxima(plan)
    places = np.arange(len(tighter_limits) + 1)
    levels = [
        ("preflight's sampler", BLUE, plan.forecast, [price.sampler_audio_per_step_seconds for price in tighter_limits])
    ]
    if plan.flags is not None:
        levels.append(
            ("flags alone", ORANGE, plan.flags.forecast, [p.flags_audio_per_step_seconds or 0 for p in tighter_limits])
        )
    for name, color, now, tighter in levels:
        audio = [now.audio_per_step_seconds, *tighter]
        ax.plot(places, audio, "o-", color=color, label=name)
        for place, value in zip(places.tolist(), audio):
            offset = (0, 6 if color == BLUE else -13)
            ax.annotate(
                f"{value:,.0f}",
                (place, value),
                offset,
                textcoords="offset points",
                ha="center",
                fontsize=8.5,
                color=color,
            )
    limits = [plan.max_cut_seconds, *(price.max_cut_seconds for price in tighter_limits)]
    kept = [1.0, *(1 - price.lost_seconds / plan.kept_seconds for price in tighter_limits)]
    ax.set_xticks(places, [f"{limit:.4g} s\n{share:.1%}" for limit, share in zip(limits, kept)])
    ax.set(xlim=(-0.5, len(places) - 0.5), ylim=(0, ax.get_ylim()[1] * 1.1))
    legend(ax, LEGEND_INCHES + 0.15)
    return ax
