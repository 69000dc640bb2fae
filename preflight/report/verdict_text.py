"""From a verdict to its recommendation: the report of ``preflight check``, and the log of a script that checks."""

from __future__ import annotations

from collections.abc import Iterator

from msgspec import structs

from preflight.planning.settings import CLASS_NAMES, SamplerSettings
from preflight.planning.verdict import Replay, Verdict
from preflight.report import reasons, stock, text, wording
from preflight.report.advice import Advice
from preflight.report.invocation import Invocation
from preflight.report.recommendation import LeftOut, Option, Recommendation, Step
from preflight.report.stock import StockRun
from preflight.units import format_bytes, plural, printable

CHECKPOINT_FAULTS = ("checkpoint_not_indexed", "checkpoint_sampler_kind")
ROOM_WORTH_TELLING = 1.05


def as_text(verdict: Verdict, advice: type[Advice] = Advice) -> str:
    return text.as_text(recommendation(verdict, advice))


def recommendation(verdict: Verdict, advice: type[Advice] = Advice, scan: Invocation | None = None) -> Recommendation:
    """``scan`` is the command that would plan the same job."""
    is_stand_in, scan = verdict.profile.model.is_stand_in, scan or Invocation()
    what = f"{describe_settings(verdict.settings)}, for {wording.subject(verdict.profile, verdict.budget)}."
    source = "" if verdict.confirmed else " Predicted from the profile; no batch was run."
    steps, alternative = ((), None) if is_stand_in else _advice(verdict, advice, scan)
    return Recommendation(
        state="safe" if verdict.safe else "unsafe",
        verdict=f"{'Safe' if verdict.safe else 'Unsafe'}: {what}{source}",
        causes=(*[wording.stand_in_warning(verdict.profile)] * is_stand_in, *_causes(verdict)),
        steps=steps,
        left_out=_left_out(verdict),
        alternative=alternative,
        notes=tuple(note for note in _notes(verdict) if not alternative or note != alternative.summary),
    )


def describe_settings(settings: SamplerSettings) -> str:
    names = ["max_duration", "max_cuts", "quadratic_duration"]
    parts = [f"{name} {value:g}" for name in names if (value := getattr(settings, name)) is not None]
    if settings.sampler == "bucketing":
        bins = settings.duration_bins
        parts.append(f"{settings.num_buckets if bins is None else len(bins) + 1} buckets")
    return f"{CLASS_NAMES[settings.sampler]} with {', '.join(parts)}"


def _causes(verdict: Verdict) -> Iterator[str]:
    yield from (reasons.note_text(note) for note in verdict.notes if note.kind == "text")  # what a resume overrides
    yield from wording.sharing_sentences(verdict.budget)
    if verdict.safe:
        yield _worst(verdict)
    for part, lead in ((verdict, ""), (verdict.validation, "In validation: ")):
        for problem in part.problems if part else ():
            yield lead + (_worst(part) if part and problem.kind == "over_budget" else reasons.note_text(problem))


def _notes(verdict: Verdict) -> Iterator[str]:
    if verdict.replay is not None:
        yield _replay(verdict.replay)
    if (dev := verdict.validation) is None:
        yield "Validation can run out of memory too. To check it, give a dev set (--dev)."
    else:
        yield from [f"Validation is safe. {_worst(dev)}"] * dev.safe
        yield from (f"Dev: {wording.finding_line(found)}" for found in dev.findings)
    told = ("text", *CHECKPOINT_FAULTS * (not verdict.safe and verdict.nearest is not None))  # before or in the steps
    own = (note for note in verdict.notes if note.kind not in told)
    yield from map(reasons.note_text, (*verdict.profile.notes, *own))


def _left_out(verdict: Verdict) -> LeftOut:
    never = f"{verdict.never_sampled_cuts:,} of {plural(verdict.cuts, 'cut')}"
    summary = f"Your settings never sample {never} ({wording.percent(verdict.never_sampled_share)})."
    summary = summary if verdict.never_sampled_cuts else "Your settings can sample every cut."
    summary += f" An epoch skips up to {wording.percent(verdict.lost_share)} of the rest." * bool(verdict.lost_share)
    summary += " These cuts are to be left out:" * bool(verdict.findings)
    return LeftOut(summary, tuple(map(wording.finding_line, verdict.findings)))


def _worst(verdict: Verdict) -> str:
    worst, limit = verdict.worst, verdict.settings.max_duration
    sizes = f"needs up to {format_bytes(worst.peak_bytes)}, and {format_bytes(verdict.budget.usable_bytes)} can be used"
    sentence = f"The largest batch, {worst.shape}, {sizes}."
    if verdict.safe:
        return sentence
    sentence += f" It is {reasons.example_text(worst.longest, wording.ID_WIDTH)}"
    sentence += f" with {plural(worst.shape.cuts - 1, 'other cut')}." if worst.shape.cuts > 1 else " alone."
    padded = worst.shape.cuts * worst.shape.seconds
    if worst.is_merged_leftovers:
        return f"{sentence} With three or more GPUs and no drop_last, lhotse merges the last batches unchecked."
    if limit is not None and padded > 1.05 * limit and worst.shape.cuts > 1:
        return f"{sentence} That is {padded:,.0f} s padded: max_duration {limit:g} does not bound this batch."
    return sentence


def _replay(replay: Replay) -> str:
    if replay.failed_at is None or replay.worst_shape is None:
        extent = plural(replay.epochs, "epoch") if replay.epochs else "part of an epoch"
        return f"The first {replay.batches:,} batches ({extent}) all fit, so the failure would come later in training."
    count, (epoch, step) = replay.worst_shape.cuts, replay.failed_at
    named = ", ".join(printable(cut_id, wording.ID_WIDTH) for cut_id in replay.failed_ids[:3])
    return (
        f"lhotse's sampler meets a batch that does not fit in epoch {epoch + 1}, step {step + 1:,}: "
        f"{replay.worst_shape} ({named}{f' and {count - 3:,} more' * (count > 3)})."
    )


def _advice(verdict: Verdict, advice: type[Advice], scan: Invocation) -> tuple[tuple[Step, ...], Option | None]:
    nearest, current = verdict.nearest, verdict.settings.max_duration
    if verdict.safe:
        most = (nearest and nearest.settings.max_duration) or 0
        if not current or most <= ROOM_WORTH_TELLING * current:
            return (), None
        return (), Option("flags", "flags", (), summary=f"There is room to spare: max_duration can rise to {most}.")
    planning, changes = advice.planning_step(scan), _changes(verdict, advice, scan)
    if any(problem.kind in CHECKPOINT_FAULTS for problem in verdict.problems):
        steps = (stock.USE_LHOTSE_1, *changes)
        return (planning,), Option("flags", "lhotse's sampler", steps, summary="Or keep lhotse's sampler:")
    if not changes:
        return (planning,), None
    if any(note.kind in CHECKPOINT_FAULTS for note in verdict.notes):
        warning = "If your script checkpoints its sampler, lhotse 2 would crash there. Run:"
        changes.insert(-1, structs.replace(stock.USE_LHOTSE_1, text=warning))
    if note := next((note for note in verdict.notes if note.kind == "fits_with_expandable_segments"), None):
        return tuple(changes), Option("allocator", "expandable segments", (), summary=reasons.note_text(note))
    summary = "For fuller batches that keep long and short cuts, let preflight choose the batches."
    return tuple(changes), Option("sampler", "preflight's sampler", (planning,), summary=summary)


def _changes(verdict: Verdict, advice: type[Advice], scan: Invocation) -> list[Step]:
    """The steps to the nearest safe settings; none if no settings of this sampler are safe."""
    nearest, dev = verdict.nearest, verdict.validation
    if nearest is None or any(problem.kind == "duplicate_ids" for problem in verdict.problems):
        return []
    dev_nearest = dev.nearest if dev and not dev.safe else None
    shares_limit = dev is not None and dev.settings.max_duration == verdict.settings.max_duration
    # A limit that only could rise is left alone.
    limit = min(filter(None, (nearest.settings.max_duration, verdict.settings.max_duration)), default=None)
    settings = structs.replace(nearest.settings, max_duration=limit)
    run = StockRun(
        name="flags" if settings.max_cuts == verdict.settings.max_cuts and limit else "arguments",
        profile=verdict.profile,
        budget=verdict.budget,
        settings=settings,
        keep=nearest.keep if nearest.needs_filter else None,
        dev_settings=dev_nearest.settings if dev_nearest and not shares_limit else None,
        dev_keep=dev_nearest.keep if dev_nearest and dev_nearest.needs_filter else None,
        current=verdict.settings,
    )
    return advice.stock_steps(run, scan)
