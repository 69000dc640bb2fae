"""The sentences that the terminal, the HTML report and the logs share."""

from __future__ import annotations

from preflight.corpus.findings import Finding
from preflight.corpus.summary import Summary
from preflight.integrations.hf import advice as hf
from preflight.memory.budget import Budget
from preflight.memory.profile import Profile
from preflight.planning.forecast import Forecast
from preflight.planning.plan import Plan
from preflight.report import paste
from preflight.report.scan_report import ScanReport
from preflight.units import format_audio, format_bytes, format_seconds, plural, printable

ID_WIDTH = 100
DISTRIBUTION_COLUMNS = ("", "min", "1%", "median", "99%", "99.9%", "max")
LEVEL_COLUMNS = ("Level", "Peak", "Padding", "Steps", "Audio/step", "Epoch", "Lost")


def stand_in_warning(profile: Profile) -> str:
    return (
        f"These figures are for a stand-in, the built-in {profile.model.name}, not for your model. Name yours with "
        "--model file.py:function, icefall:RECIPE_DIR or hf:NAME to get settings to paste."
    )


def subject(profile: Profile, budget: Budget) -> str:
    ranks = f" × {budget.world_size}" if budget.world_size > 1 else ""
    same_card = profile.device.kind == "cpu" or budget.card_bytes <= profile.device.total_bytes
    card = profile.device.name if same_card else f"a card measured as {profile.device.name}"
    return f"{profile.model.name} in {format_bytes(budget.card_bytes)} on {card}{ranks}"


def plan_headline(plan: Plan) -> tuple[str, str]:
    """A word or two for the state, and the sentence that follows it."""
    what = subject(plan.profile, plan.budget)
    answer = f" {hf.answer_sentences(plan)}" if plan.profile.limits.trainer else ""
    if plan.confirmed:
        return "Confirmed plan", f"{what}. Its worst batches ran ({plural(plan.profile.steps, 'step')} in all).{answer}"
    reach = " It reaches past the probed range." if plan.extrapolates else ""
    return "Plan, not confirmed", f"{what}, predicted from the profile alone.{reach}{answer}"


def plan_details(plan: Plan, report: ScanReport | None) -> list[str]:
    """What follows the headline. A plan that was read from a file has no report."""
    lines = budget_sentences(plan.budget)
    if report is not None:
        kept = kept_sentence(plan, len(report.corpus), report.corpus.total_seconds)
        lines = [kept, *lines, validation_sentence(plan, report.dev_summary)]
    return [*lines, *plan.profile.notes, *plan.notes]


def kept_sentence(plan: Plan, cuts: int, total_seconds: float) -> str:
    lengths = " to ".join(dict.fromkeys(map(format_seconds, (plan.min_cut_seconds, plan.max_cut_seconds))))
    if plan.kept_cuts == cuts:
        return f"Keeps every cut: {lengths}."
    lost = max(total_seconds - plan.kept_seconds, 0)
    return (
        f"Keeps {plan.kept_cuts:,} of {plural(cuts, 'cut')}: {lengths}. "
        f"Drops {format_audio(lost)} ({percent(lost / total_seconds)})."
    )


def budget_sentences(budget: Budget) -> list[str]:
    if not budget.deductions:
        return []
    taken = ", ".join(f"{format_bytes(item.bytes)} {item.name}" for item in budget.deductions)
    lines = [f"Budget {format_bytes(budget.usable_bytes)}, after {taken}."]
    if budget.holders:
        names = ", ".join(f"{held.name} (pid {held.pid}, {format_bytes(held.bytes)})" for held in budget.holders[:5])
        lines.append(f"Other processes hold the card: {names}. The plan is for what they leave free.")
    elif any(item.name == "other processes" for item in budget.deductions):
        lines.append("The driver does not name the other processes here; nvidia-smi on the host does.")
    return lines


def validation_sentence(plan: Plan, dev: Summary | None) -> str:
    if plan.profile.limits.trainer:
        return hf.evaluation_sentence(plan, dev)
    if plan.validation is None or dev is None:
        return "Validation is unchecked: recipes run it with the same max_duration, so pass --dev."
    level, longest = plan.validation.flags, dev.longest[0]
    fits = "fits" if longest.seconds == plan.validation.max_cut_seconds else "does not fit"
    peak = f" peaks at {format_bytes(level.forecast.peak_bytes)} under level 1;" if level else ":"
    name = printable(longest.id, ID_WIDTH)
    return f"Validation{peak} its longest cut, {name} ({format_seconds(dev.max_seconds)}), {fits}."


def level_rows(plan: Plan) -> list[tuple[str, ...]]:
    def row(name: str, outlook: Forecast | None) -> tuple[str, ...]:
        if outlook is None:
            return (name, "not safe", *[""] * 5)
        return (
            name,
            format_bytes(outlook.peak_bytes),
            f"{outlook.padding_share:.1%}",
            f"{outlook.steps_per_epoch:,}",
            f"{outlook.audio_per_step_seconds:,.0f} s",
            format_audio(outlook.epoch_seconds) if outlook.epoch_seconds > 0.05 else "",
            f"≤{outlook.lost_share:.1%}" if outlook.lost_share else "none",
        )

    if plan.profile.limits.trainer:
        return [hf.level_row(plan), row("batch sampler", plan.forecast)]
    return [
        row("1 flags", plan.flags.forecast if plan.flags else None),
        row("2 lhotse arguments", plan.arguments.forecast),
        row("3 plan.sampler", plan.forecast),
    ]


def corpus_sentence(summary: Summary) -> str:
    rates = "/".join(f"{rate / 1000:g}" for rate in sorted(summary.sampling_rates)[:4])
    has_labels = summary.token_unit.fingerprint == "labels"  # a Trainer's rows, without their text
    parts = [plural(summary.cuts, "cut") + " sampled" * summary.is_sample, format_audio(summary.total_seconds)]
    parts += [f"{rates} kHz"] if rates else []
    parts += [f"tokens are {summary.token_unit.name}" if summary.tokens or has_labels else "no text"]
    return ", ".join(parts)


def distribution_rows(summary: Summary) -> list[tuple[str, ...]]:
    columns = {"seconds": summary.seconds, "frames": summary.frames, "tokens": summary.tokens}
    rows = []
    for name, spread in (columns | {"tokens/s": summary.tokens_per_second}).items():
        if spread is not None:
            values = (spread.min, *(spread.percentiles[key] for key in ("1", "50", "99", "99.9")), spread.max)
            digits = 3 if name == "tokens/s" else 4
            whole = name in ("frames", "tokens")
            rows.append((name, *(f"{v:,.0f}" if whole or v >= 1000 else f"{v:.{digits}g}" for v in values)))
    return rows


def extreme_cuts(summary: Summary) -> list[tuple[str, str]]:
    if summary.min_seconds == summary.max_seconds:
        return []
    shown = min(3, max(summary.cuts // 2, 1))
    return [
        (
            title,
            ", ".join(f"{printable(cut.id, ID_WIDTH)} ({format_seconds(cut.seconds or 0)})" for cut in cuts[:shown]),
        )
        for title, cuts in (("Longest:", summary.longest), ("Shortest:", summary.shortest))
    ]


def finding_sentences(found: Finding, examples: int = 2) -> tuple[str, str]:
    """What was found, and the rest: which cuts, and what to do."""
    if not found.ids:
        return f"{found.summary}.", found.advice
    named = ", ".join(example.describe(printable(example.id, ID_WIDTH)) for example in found.examples[:examples])
    more = ", …" if found.count > examples else "."
    audio = f", {format_audio(found.seconds)}" if found.seconds else ""
    return f"{plural(found.count, 'cut')}{audio}: {found.summary}.", f"{named}{more} {found.advice}"


def price_sentence(plan: Plan) -> str | None:
    """The tighter limits that gain something, or else the cheapest."""
    if plan.profile.limits.trainer:
        return hf.price_sentence(plan)
    flags = plan.flags.forecast.audio_per_step_seconds if plan.flags else 0.0
    sampler = plan.forecast.audio_per_step_seconds
    offers = []
    by_loss = sorted(plan.prices, key=lambda price: price.lost_seconds)
    for price in by_loss:
        gains = price.flags_audio_per_step_seconds or 0.0, price.sampler_audio_per_step_seconds
        if (gains[0] > 1.1 * flags or gains[1] > 1.03 * sampler) and price.lost_seconds < 0.12 * plan.kept_seconds:
            offers.append(price)
            flags, sampler = gains
    texts = [
        f"{price.min_cut_seconds:.4g}–{price.max_cut_seconds:.4g} s loses {format_audio(price.lost_seconds)} "
        f"({percent(price.lost_seconds / plan.kept_seconds)}) and gives "
        f"{price.flags_audio_per_step_seconds or 0:,.0f} / {price.sampler_audio_per_step_seconds:,.0f} s"
        for price in offers[:3] or by_loss[:1]
    ]
    return f"Tighter cut limits, with audio a step at level 1 / 3: {'; '.join(texts)}." if texts else None


def fix_advice(report: ScanReport) -> tuple[str, str] | None:
    """Why to run ``preflight fix``, and the command."""
    plan = report.plan
    if plan is None or plan.profile.model.is_stand_in or not plan.dropped or not report.holds_cuts:
        return None
    if plan.repairable_seconds:
        reason = f"To keep up to {format_audio(plan.repairable_seconds)} of the dropped audio, chunked or merged"
        reason += " (add --align if long cuts have text but no word times):"
    elif any(found.kind == "cannot_fit" for found in plan.dropped):
        reason = "To set the dropped cuts aside, each with its reason:"
    else:
        return None
    return reason, paste.fix_command(report, plan)


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"
