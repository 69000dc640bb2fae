"""The sentences that the terminal, the HTML report and the logs share."""

from __future__ import annotations

from preflight.corpus.findings import Finding
from preflight.corpus.summary import Summary
from preflight.memory.budget import Budget
from preflight.memory.profile import Profile
from preflight.planning.forecast import Forecast
from preflight.planning.plan import Plan
from preflight.report import reasons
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
    if plan.confirmed:
        return "Confirmed plan", f"{what}. Its worst batches ran ({plural(plan.profile.steps, 'step')} in all)."
    reach = " It reaches past the probed range." if plan.extrapolates else ""
    return "Plan, not confirmed", f"{what}, predicted from the profile alone.{reach}"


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
    taken = ", ".join(f"{format_bytes(item.bytes)} {reasons.deduction_name(item)}" for item in budget.deductions)
    lines = [f"Budget {format_bytes(budget.usable_bytes)}, after {taken}."]
    if budget.holders:
        names = ", ".join(f"{held.name} (pid {held.pid}, {format_bytes(held.bytes)})" for held in budget.holders[:5])
        lines.append(f"Other processes hold the card: {names}. The plan is for what they leave free.")
    elif budget.is_shared:
        lines.append("The driver does not name the other processes here; nvidia-smi on the host does.")
    return lines


def level_row(name: str, outlook: Forecast | None) -> tuple[str, ...]:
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
    summary, advice = reasons.finding_summary(found), reasons.finding_advice(found)
    if not found.ids:
        return f"{summary}.", advice
    named = ", ".join(reasons.example_text(example, ID_WIDTH) for example in found.examples[:examples])
    more = ", …" if found.count > examples else "."
    audio = f", {format_audio(found.seconds)}" if found.seconds else ""
    return f"{plural(found.count, 'cut')}{audio}: {summary}.", f"{named}{more} {advice}"


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"
