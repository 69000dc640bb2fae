"""``fix``: a manifest and limits in; a manifest within those limits, and the rest with reasons, out."""

from __future__ import annotations

import copy
import math
import os
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from preflight.corpus.columns import SUPERVISION_TOLERANCE_SECONDS
from preflight.corpus.lines import BadLine
from preflight.corpus.tokenizers import Tokenizer, as_tokenizer, tokenizer_for
from preflight.corpus.workers import Task
from preflight.errors import InputError
from preflight.files import PathLike
from preflight.planning.keep import KeepRule
from preflight.repair import merging, neighbours
from preflight.repair.entries import DIGITS, Entry, with_note
from preflight.repair.ledger import FixResult, Ledger, Outcome, set_aside
from preflight.repair.reading import Block, Manifest, split_lines
from preflight.repair.rules import Rules, keep_rule, overshoot_seconds, planned_rule
from preflight.repair.splitting import Align, split
from preflight.repair.survey import Survey, run_pass, take_survey
from preflight.repair.writing import output_paths, write_both

if TYPE_CHECKING:
    from preflight.planning.plan import Plan

DEFAULT_MAX_GAP_SECONDS = 0.3
MAX_TRIM_SECONDS = 0.05  # a supervision that sticks out by less was only rounded differently


def fix(
    manifest: Any,
    output: PathLike,
    *,
    plan: Plan | PathLike | None = None,
    min_cut_seconds: float | None = None,
    max_cut_seconds: float | None = None,
    max_cut_tokens: int | None = None,
    tokenizer: Any = None,
    align: PathLike | bool | None = None,
    device: str = "cpu",
    max_gap_seconds: float = DEFAULT_MAX_GAP_SECONDS,
    progress: bool = True,
) -> FixResult:
    """Split the long cuts and merge the short ones. What cannot be repaired goes to ``NAME.set-aside.jsonl.gz``.

    :param manifest: a cut manifest's path, ``"-"`` for stdin, or a ``CutSet``.
    :param output: a path that ends in ``.jsonl`` or ``.jsonl.gz``.
    :param plan: a plan or its file. Its sampler serves every cut written; limits given beside it tighten it.
    :param tokenizer: what counts as a token, as for :func:`preflight.scan`. Default: the plan's, or characters.
    :param align: a Hugging Face CTC model's name or folder, or ``True`` for the default, to find the word times
        of long cuts that have none.
    :param device: where that model runs, such as ``"cuda:0"``.
    :param max_gap_seconds: cuts further apart are never merged, since speech could lie between them.
    """
    other_inputs = [os.fspath(path) for path in (plan, tokenizer) if isinstance(path, str | os.PathLike)]
    if isinstance(plan, str | os.PathLike):
        from preflight.planning.plan import Plan

        plan = Plan.from_file(plan)
    keep = keep_rule(planned_rule(plan) if plan else None, min_cut_seconds, max_cut_seconds, max_cut_tokens)
    rules = Rules(keep, tokenizer_for(plan.token_unit, tokenizer, "The plan") if plan else as_tokenizer(tokenizer))
    if not 0 <= max_gap_seconds < math.inf:
        raise InputError(f"--max-gap-seconds is {max_gap_seconds}, expected seconds from 0 up, such as 0.3.")
    aligner = None
    if align:
        from preflight.repair.aligner import DEFAULT_MODEL, Aligner

        aligner = Aligner(DEFAULT_MODEL if align is True else os.fspath(align), device, progress)

    with ExitStack() as stack:
        source = Manifest(manifest, stack)
        paths = output_paths(os.fspath(output), [*source.origins, *other_inputs])
        source.open()
        survey = take_survey(source, rules, progress)
        rules = replace(rules, median_rate=survey.median_rate)
        merges = _plan_merges(source, survey, rules, max_gap_seconds, progress)
        return _write(source, survey, rules, merges, aligner, paths, progress)


def _plan_merges(
    source: Manifest, survey: Survey, rules: Rules, max_gap_seconds: float, progress: bool
) -> dict[int, Outcome | None]:
    """By row: the merged cut for the first row of each group, and None for its other rows."""
    if not survey.short_places:
        return {}
    short_cuts = neighbours.ShortCuts(np.concatenate(survey.short_places), max_gap_seconds)
    found = []
    nearby: dict[int, tuple[bytes, str, int]] = {}
    for number, block, places in run_pass(
        "Finding neighbours", source, lambda _, b: Task(_locate, b.data), rules.tokenizer, progress, survey.parts
    ):
        near = np.unique(places["line"][short_cuts.near(places)])
        if len(near):
            part, lines = survey.parts[number], split_lines(block.data)
            nearby.update({part.first_row + n: (lines[n], block.name, part.first_line + n + 1) for n in near.tolist()})
            places = places[np.isin(places["line"], near)]
            places["line"] += part.first_row
            found.append(places)

    def load(row: int) -> Entry:
        line, name, number = nearby.pop(row)
        try:
            return Entry.from_line(line, number)
        except BadLine as fault:
            raise fault.located(name) from None

    merges: dict[int, Outcome | None] = {}
    links = neighbours.links(np.concatenate(found), max_gap_seconds, merging.OVERLAP_SECONDS) if found else {}
    for rows, outcome in merging.merge_all(links, load, rules, max_gap_seconds):
        merges.update(dict.fromkeys(rows))
        merges[min(rows)] = outcome
    return merges


def _locate(data: bytes | memoryview, tokenizer: Tokenizer) -> np.ndarray:
    lines = split_lines(data)
    return neighbours.locate(lines, range(len(lines)))


def _write(
    source: Manifest,
    survey: Survey,
    rules: Rules,
    merges: dict[int, Outcome | None],
    align: Align | None,
    paths: tuple[str, str],
    progress: bool,
) -> FixResult:
    function = partial(_repair_lines, rules.keep, rules.median_rate, align)
    merged_rows = np.array(sorted(merges), np.int64)
    waiting: dict[int, list[bytes]] = {}

    def task_for(number: int, block: Block) -> Task:
        source.require_unchanged()
        part = survey.parts[number]
        waiting[number] = lines = split_lines(block.data)
        suspects = [(n, lines[n]) for n in part.suspects.tolist() if part.first_row + n not in merges]
        return Task(function, suspects, run_here=not suspects)

    ledger = Ledger(survey.size)
    with write_both(*paths) as (kept, aside):
        for number, _, outcomes in run_pass(
            "Fixing", source, task_for, rules.tokenizer, progress, survey.parts, parallel=align is None
        ):
            part, lines = survey.parts[number], waiting.pop(number)
            first, last = np.searchsorted(merged_rows, [part.first_row, part.first_row + part.lines])
            outcomes.update({row - part.first_row: merges[row] for row in merged_rows[first:last].tolist()})
            output, done = [], 0
            for place, outcome in sorted(outcomes.items()):
                output += lines[done:place]
                done = place + 1
                if outcome:
                    ledger.record(outcome)
                    output += outcome.kept_lines
                    aside.write(outcome.aside_lines)
            output += lines[done:]
            kept.write(output if part.lines == part.size.cuts else [line for line in output if line.strip()])
        return ledger.close(rules.keep, paths, (kept.lines, aside.lines))


def _repair_lines(
    keep: KeepRule, median_rate: float | None, align: Align | None, lines: list[tuple[int, bytes]], tokenizer: Tokenizer
) -> dict[int, Outcome]:
    rules = Rules(keep, tokenizer, median_rate)
    outcomes = {number: _repair(Entry.from_line(line, number + 1), rules, align) for number, line in lines}
    return {number: outcome for number, outcome in outcomes.items() if outcome}


def _repair(entry: Entry, rules: Rules, align: Align | None) -> Outcome | None:
    """None for a cut that turns out to need nothing."""
    original = entry
    if entry.has_duration and SUPERVISION_TOLERANCE_SECONDS < overshoot_seconds(entry) <= MAX_TRIM_SECONDS:
        entry = _trimmed(entry)
    fault = rules.fault(entry)
    if fault is None and entry is original:
        return None
    if fault is None:
        outcome = Outcome("trimmed", [original])
        outcome.add_kept(entry, with_note(entry.item, trimmed_seconds=overshoot_seconds(original)))
        return outcome.checked()
    # One of several supervisions can be set aside without the others.
    mismatched_part = fault.reason == "text_too_short" and len(entry.spoken) > 1
    if fault.reason == "no_evidence" or (mismatched_part and not rules.allows(entry.seconds, entry.text)):
        return split(entry, rules, align)
    return set_aside(original, fault)


def _trimmed(entry: Entry) -> Entry:
    item = copy.deepcopy(entry.item)
    for segment in Entry(item).spoken:
        start, end = max(segment.start, 0.0), min(segment.end, entry.seconds)
        if end > start:
            segment.item["start"] = round(segment.item["start"] + start - segment.start, DIGITS)
            segment.item["duration"] = round(end - start, DIGITS)
    return Entry(item)
