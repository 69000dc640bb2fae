"""The report of ``preflight check``, as paragraphs that a terminal or a log can take."""

from collections.abc import Iterator

from preflight.planning.settings import CLASS_NAMES, SamplerSettings
from preflight.planning.verdict import Nearest, Replay, Verdict
from preflight.report import paste, reasons, wording
from preflight.units import format_bytes, plural, printable

RESUME_WARNING = (
    "Resuming with --start-batch restores the checkpoint's max_duration over the flag, without a word. Resume with "
    "--start-epoch, or see what would be restored with --checkpoint FILE."
)


def paragraphs(verdict: Verdict) -> Iterator[tuple[str, str]]:
    """For Screen.paragraphs."""
    if verdict.profile.model.is_stand_in:
        yield "Stand-in:", wording.stand_in_warning(verdict.profile)
    source = "" if verdict.confirmed else " Predicted from the profile; no batch was run."
    what = f"{describe_settings(verdict.settings)} for {wording.subject(verdict.profile, verdict.budget)}."
    yield "Safe:" if verdict.safe else "Unsafe:", what + source
    yield from (("", reasons.note_text(problem)) for problem in verdict.problems)
    yield from (("", sentence) for sentence in wording.budget_sentences(verdict.budget))
    yield "Worst batch:", _worst(verdict)
    if verdict.replay is not None:
        yield "Replay:", _replay(verdict.replay)
    for found in verdict.findings:
        yield wording.finding_sentences(found)
    lost = f" An epoch loses up to {wording.percent(verdict.lost_share)} of the rest." if verdict.lost_share else ""
    never = f"{plural(verdict.never_sampled_cuts, 'cut')} ({wording.percent(verdict.never_sampled_share)})."
    yield "Never sampled:", never + lost
    if verdict.validation is None:
        yield "Validation:", "unchecked; pass the dev set."
    else:
        yield "Validation:", f"{'safe' if verdict.validation.safe else 'unsafe'}. {_worst(verdict.validation)}"
        for found in verdict.validation.findings:
            what, rest = wording.finding_sentences(found)
            yield f"Dev: {what}", rest
    yield from (("", reasons.note_text(note)) for note in (*verdict.profile.notes, *verdict.notes))
    if not verdict.profile.model.is_stand_in:
        yield from _advice(verdict)


def describe_settings(settings: SamplerSettings) -> str:
    names = ["max_duration", "max_cuts", "quadratic_duration"]
    parts = [f"{name} {value:g}" for name in names if (value := getattr(settings, name)) is not None]
    if settings.sampler == "bucketing":
        parts.append(
            f"{settings.num_buckets if settings.duration_bins is None else len(settings.duration_bins) + 1} buckets"
        )
    return f"{CLASS_NAMES[settings.sampler]} with {', '.join(parts)}"


def _worst(verdict: Verdict) -> str:
    worst, limit = verdict.worst, verdict.settings.max_duration
    text = f"{worst.shape} needs up to {format_bytes(worst.peak_bytes)} of {format_bytes(verdict.budget.usable_bytes)}."
    text += f" It is {reasons.example_text(worst.longest, wording.ID_WIDTH)}"
    if len(worst.ids) > 1:
        text += f" with {_some(worst.ids[1:], worst.shape.cuts - 1)}"
    padded = worst.shape.cuts * worst.shape.seconds
    if worst.is_merged_leftovers:
        return text + ". With three or more ranks and no drop_last, lhotse merges the last batches unchecked."
    if limit is not None and padded > 1.05 * limit and worst.shape.cuts > 1:
        return text + f". That is {padded:,.0f} s padded: max_duration {limit:g} does not bound this batch."
    return text + "."


def _some(ids: tuple[str, ...], count: int) -> str:
    named = ", ".join(printable(cut_id, wording.ID_WIDTH) for cut_id in ids[:3])
    return named + (f" and {count - 3:,} more" if count > 3 else "")


def _replay(replay: Replay) -> str:
    if replay.failed_at is not None and replay.worst_shape is not None:
        return (
            f"lhotse's sampler meets a batch that does not fit in epoch {replay.failed_at[0] + 1}, step "
            f"{replay.failed_at[1] + 1:,}: {replay.worst_shape} ({_some(replay.failed_ids, replay.worst_shape.cuts)})."
        )
    extent = plural(replay.epochs, "epoch") if replay.epochs else "part of an epoch"
    return f"the first {replay.batches:,} batches ({extent}) all fit, so the failure would come later in training."


def _advice(verdict: Verdict) -> Iterator[tuple[str, str]]:
    nearest, current = verdict.nearest, verdict.settings.max_duration
    if nearest is None:
        yield "Nearest safe settings:", "none for this sampler. Run preflight scan for a plan."
    elif verdict.safe:
        if current and (most := nearest.settings.max_duration or 0) > 1.05 * current:
            yield "Room to spare:", f"max_duration can rise to {most}."
    else:
        yield "Nearest safe settings:", f"{describe_settings(nearest.settings)}."
        yield from _filter(verdict, nearest, "cuts")
        if verdict.validation is not None and verdict.validation.nearest is not None:
            yield from _filter(verdict, verdict.validation.nearest, "dev_cuts")
        if nearest.settings.max_duration != current:
            yield "code", f"--max-duration {nearest.settings.max_duration}"
            yield "", RESUME_WARNING
        yield "", "preflight scan gives fuller batches, and says how to keep long and short cuts with preflight fix."


def _filter(verdict: Verdict, nearest: Nearest, variable: str) -> Iterator[tuple[str, str]]:
    if nearest.needs_filter:
        yield "code", paste.filter_code(variable, nearest.keep, verdict.profile.token_unit)


def as_text(verdict: Verdict) -> str:
    return "\n".join(text if lead == "code" else f"{lead} {text}".strip() for lead, text in paragraphs(verdict))
