"""What a plan leaves out, why, and the command that would keep it."""

from __future__ import annotations

from collections.abc import Sequence

from preflight.corpus.corpus import Corpus
from preflight.corpus.findings import Finding
from preflight.planning.plan import Plan
from preflight.report import paste, wording
from preflight.report.invocation import Invocation
from preflight.report.recommendation import LeftOut, Step
from preflight.units import format_audio, format_seconds, plural, printable


def of_plan(
    plan: Plan,
    plan_path: str | None,
    noun: str = "cut",
    corpus: Corpus | None = None,
    invocation: Invocation | None = None,
) -> LeftOut:
    corpus = corpus or plan.corpus
    if corpus is None:  # it was read from a file
        lost = sum(found.count for found in plan.dropped), sum(found.seconds for found in plan.dropped)
        totals = plan.kept_cuts + lost[0], plan.kept_seconds + lost[1]
        return LeftOut(summary(*lost, *totals, noun), reasons(plan.dropped, noun))
    remedy = None
    if plan.repairable_seconds and (command := paste.fix_command(corpus, plan, plan_path, invocation or Invocation())):
        remedy = fix_step(plan.repairable_seconds, command, noun)
    return of_findings(corpus, plan.dropped, remedy, noun)


def of_findings(corpus: Corpus, dropped: Sequence[Finding], remedy: Step | None = None, noun: str = "cut") -> LeftOut:
    dropped = [*dropped, *(found for found in corpus.findings if found.kind == "invalid_duration")]
    lost = sum(found.count for found in dropped), sum(found.seconds for found in dropped)
    return LeftOut(summary(*lost, len(corpus), corpus.total_seconds, noun), reasons(dropped, noun), remedy)


def summary(lost_cuts: int, lost_seconds: float, cuts: int, seconds: float, noun: str) -> str:
    if not lost_cuts:
        return f"This keeps every {noun}."
    share = wording.percent(lost_seconds / seconds if seconds else 0)
    audio = f"{format_audio(lost_seconds)} of {format_audio(seconds)}, {share}"
    return f"This leaves out {lost_cuts:,} of {plural(cuts, noun)} ({audio}):"


def reasons(dropped: Sequence[Finding], noun: str) -> tuple[str, ...]:
    return tuple(wording.finding_line(found, noun) for found in dropped)


def fix_step(repairable_seconds: float, command: str, noun: str = "cut") -> Step:
    text = f"To keep up to {format_audio(repairable_seconds)} of that, repair the {noun}s and scan the result"
    align = f" (add --align if long {noun}s have no word times)" * ("--align" not in command)
    return Step(f"{text}{align}:", command, "fix", "sh")


def broken_sentences(plan: Plan, noun: str = "cut") -> list[str]:
    """About the longest of the broken cuts that would have decided every batch, had they been kept."""
    wordless = next((f.ids for f in plan.corpus.findings if f.kind == "text_too_short"), ()) if plan.corpus else ()
    broken = [
        found
        for found in plan.dropped
        if found.kind in ("long_with_little_text", "short_with_much_text")
        or (found.kind == "cannot_fit" and found.ids[:1] and found.ids[0] in wordless)
    ]
    if (found := max(broken, key=lambda found: found.examples[0].seconds or 0, default=None)) is None:
        return []
    worst, is_long = found.examples[0], found.kind != "short_with_much_text"
    length, words = format_seconds(worst.seconds or 0), plural(worst.words, "word")
    sizes = f"{length} long but has only {words}" if is_long else f"only {length} long but has {words}"
    keeping = "Keeping it" + f" and {found.count - 1:,} more like it" * (found.count > 1)
    if found.kind == "cannot_fit":
        cost = "It does not fit even alone."
    elif noun == "cut" and (limit := found.facts.get("max_duration_if_kept")):
        cost = "max_duration does not bound a batch that holds it. " * is_long
        cost += f"{keeping} would mean a max_duration of only {limit}."
    else:
        cost = f"{keeping} would make every batch smaller."
    return [f"{printable(worst.id)} is {sizes}. {cost}"]
