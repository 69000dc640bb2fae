"""The sentences that the terminal, the HTML report and the logs share."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import structs

from preflight.corpus.findings import Finding
from preflight.corpus.summary import Summary
from preflight.memory.budget import Budget
from preflight.memory.profile import Profile
from preflight.planning.plan import Plan
from preflight.report import reasons
from preflight.report.recommendation import Option
from preflight.units import format_audio, format_bytes, format_seconds, plural, printable

ID_WIDTH = 1000  # far past any real id, which is shown whole
DISTRIBUTION_COLUMNS = ("", "min", "1%", "median", "99%", "99.9%", "max")
OPTION_COLUMNS = ("", "audio a batch", "padding", "steps an epoch", "peak memory")


def stand_in_warning(profile: Profile) -> str:
    return f"These figures are for a stand-in, the built-in {profile.model.name}, not for your model."


def subject(profile: Profile, budget: Budget) -> str:
    ranks = f"{budget.world_size} × " if budget.world_size > 1 else ""
    same_size = profile.device.kind == "cpu" or budget.card_bytes <= profile.device.total_bytes
    device = profile.device.name if same_size else f"a GPU like {profile.device.name}"
    return f"{profile.model.name} on {ranks}{device} ({format_bytes(budget.card_bytes)})"


def plan_verdict(plan: Plan) -> str:
    what = f"Plan for {subject(plan.profile, plan.budget)}"
    if plan.confirmed:
        return f"{what}: every largest batch was run, and fits."
    reach = " Some batches are larger than any that was measured." if plan.extrapolates else ""
    return f"{what}: predicted from the profile, not confirmed by a run.{reach}"


def sharing_sentences(budget: Budget) -> list[str]:
    held = sum(item.bytes for item in budget.deductions if item.kind == "other_processes")
    if not held:
        return []
    names = ", ".join(f"{one.name} (pid {one.pid}, {format_bytes(one.bytes)})" for one in budget.holders[:5])
    who = f": {names}" if names else "; nvidia-smi on the host names them"
    return [f"Other processes hold {format_bytes(held)} of this GPU{who}. Stop them for larger batches."]


def budget_sentences(budget: Budget) -> list[str]:
    if not budget.deductions:
        return []
    taken = ", ".join(f"{format_bytes(item.bytes)} {reasons.deduction_name(item)}" for item in budget.deductions)
    return [f"A training step may use {format_bytes(budget.usable_bytes)}. The rest is for: {taken}."]


def calibration_sentence(profile: Profile) -> str:
    return f"Measured in {plural(profile.steps, 'step')}, of which {profile.ooms} ran out of memory."


def validation_sentence(plan: Plan, noun: str = "cut") -> str:
    dev = plan.validation
    if dev is None:
        return "Validation can run out of memory too. To check it, give a dev set (--dev)."
    if not dev.dropped:
        return f"Validation fits too, up to the longest dev {noun} ({format_seconds(dev.max_cut_seconds)})."
    lost = " ".join(finding_line(found, noun) for found in dev.dropped)
    return f"Validation fits once it leaves out {lost}"


def audio_against(option: Option, other: Option) -> str:
    first, second = (one.forecast.audio_per_step_seconds if one.forecast else 0 for one in (option, other))
    if round(first) == round(second):
        return "as much audio in each batch"
    return f"{first:,.0f} s of audio in each batch, against {second:,.0f} s"


def option_rows(options: Sequence[Option]) -> list[tuple[str, ...]]:
    return [
        (
            option.title,
            f"{outlook.audio_per_step_seconds:,.0f} s",
            f"{outlook.padding_share:.1%}",
            f"{outlook.steps_per_epoch:,}",
            format_bytes(outlook.peak_bytes),
        )
        for option in options
        if (outlook := option.forecast) is not None
    ]


def corpus_sentence(summary: Summary, noun: str = "cut") -> str:
    rates = "/".join(f"{rate / 1000:g}" for rate in sorted(summary.sampling_rates)[:4])
    has_labels = summary.token_unit.fingerprint == "labels"  # a Trainer's rows, without their text
    parts = [plural(summary.cuts, noun) + " sampled" * summary.is_sample, format_audio(summary.total_seconds)]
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


def finding_sentences(found: Finding, examples: int = 2, noun: str = "cut") -> tuple[str, str]:
    """What was found, and the rest: which cuts, and what to do."""
    return _what(found, noun), f"{_named(found, examples)} {reasons.finding_advice(found)}".strip()


def finding_line(found: Finding, noun: str = "cut") -> str:
    """What was found, and its worst cuts. The GPU's limit is left out: a filter beside it can end at another."""
    if found.kind == "cannot_fit":
        found = structs.replace(found, facts=found.facts | {"seconds": None})
    return f"{_what(found, noun)} {_named(found, 2 if found.count == 2 else 1)}".strip()


def _what(found: Finding, noun: str) -> str:
    summary = reasons.finding_summary(found)
    audio = f", {format_audio(found.seconds)}" if found.seconds and found.count > 1 else ""
    return f"{plural(found.count, noun)}{audio}: {summary}." if found.ids else f"{summary}."


def _named(found: Finding, examples: int) -> str:
    named = ", ".join(reasons.example_text(example, ID_WIDTH) for example in found.examples[:examples])
    return named and named + (", …" if found.count > examples else ".")


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"
