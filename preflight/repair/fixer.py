"""The passes over a manifest: survey it, plan the merges, and write it with each faulty cut replaced."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from preflight.corpus.faults import SUPERVISION_TOLERANCE_SECONDS
from preflight.corpus.lines import BadLine
from preflight.corpus.tokenizers import Tokenizer
from preflight.corpus.workers import Task
from preflight.repair import merging, neighbours
from preflight.repair.cuts import DIGITS, Fault, RawCut, read_cut
from preflight.repair.ledger import FixResult, Ledger, Replacement, set_aside
from preflight.repair.reading import Block, Manifest, split_lines
from preflight.repair.rules import Rules, overshoot_seconds
from preflight.repair.splitting import Align, split
from preflight.repair.survey import take_survey
from preflight.repair.writing import write_both

MAX_TRIM_SECONDS = 0.05  # a supervision that sticks out by less was only rounded differently


def repair(
    source: Manifest, rules: Rules, align: Align | None, paths: tuple[str, str], describe: Callable[[Fault], str]
) -> FixResult:
    survey = take_survey(source, rules)
    rules = replace(rules, median_rate=survey.median_rate)
    merges = _plan_merges(source, survey.short_places, rules) if len(survey.short_places) else {}
    changed = np.union1d(survey.suspects, np.array(list(merges), np.int64))
    function = partial(_repair_lines, rules.for_workers(), align)

    def rows_in(block: Block) -> list[int]:
        return changed[slice(*np.searchsorted(changed, [block.first_row, block.first_row + block.line_count]))].tolist()

    def task_for(block: Block) -> Task:
        places = [row - block.first_row for row in rows_in(block) if row not in merges]
        return Task(function, [(place, block.lines[place]) for place in places], run_here=not places)

    ledger = Ledger(survey.size, describe)
    with write_both(*paths) as (kept, aside):
        for block, replacements in source.map("Fixing", task_for, parallel=align is None):
            replacements |= {row - block.first_row: merges[row] for row in rows_in(block) if row in merges}
            output, done = [], 0
            for place, replacement in sorted(replacements.items()):
                output += block.lines[done:place]
                done = place + 1
                if replacement:
                    output += replacement.kept_lines
                    aside.write(ledger.record(replacement))
            kept.write([line for line in output + block.lines[done:] if line and not line.isspace()])
        return ledger.close(rules.keep, paths, (kept.lines, aside.lines))


def _plan_merges(source: Manifest, short_places: np.ndarray, rules: Rules) -> dict[int, Replacement | None]:
    """By row: the merged cut for the first row of each group, and None for its other rows."""
    short_cuts = neighbours.ShortCuts(short_places, rules.max_gap_seconds)
    found = []
    nearby: dict[int, tuple[bytes, str, int]] = {}
    for block, places in source.map("Finding neighbours", lambda block: Task(_locate, block.data)):
        near = np.unique(places["line"][short_cuts.near(places)])
        nearby |= {block.first_row + n: (block.lines[n], block.name, block.first_line + n + 1) for n in near.tolist()}
        found.append(places[np.isin(places["line"], near)])
        found[-1]["line"] += block.first_row

    def load(row: int) -> RawCut:
        line, name, number = nearby.pop(row)
        try:
            return read_cut(line, number)
        except BadLine as fault:
            raise fault.located(name) from None

    links = neighbours.links(np.concatenate(found), rules.max_gap_seconds)
    groups = merging.merge_all(links, load, rules)
    return {row: replacement if row == min(rows) else None for rows, replacement in groups for row in rows}


def _locate(data: bytes | memoryview, tokenizer: Tokenizer) -> np.ndarray:
    return neighbours.locate(enumerate(split_lines(data)))


def _repair_lines(
    rules: Rules, align: Align | None, lines: list[tuple[int, bytes]], tokenizer: Tokenizer
) -> dict[int, Replacement]:
    rules = replace(rules, tokenizer=tokenizer)
    return {place: made for place, line in lines if (made := _repair(read_cut(line, place + 1), rules, align))}


def _repair(original: RawCut, rules: Rules, align: Align | None) -> Replacement | None:
    """None for a cut that turns out to need nothing."""
    overshoot = overshoot_seconds(original)
    can_trim = original.has_duration and SUPERVISION_TOLERANCE_SECONDS < overshoot <= MAX_TRIM_SECONDS
    cut = _trimmed(original) if can_trim else original
    if (fault := rules.fault(cut)) is None:
        return Replacement("trimmed", [original], [(cut, {"trimmed_seconds": overshoot})]) if can_trim else None
    # One of several supervisions can be set aside without the others.
    mismatched_part = fault.reason == "text_too_short" and len(cut.spoken) > 1
    if fault.reason == "no_evidence" or (mismatched_part and not rules.allows(cut.seconds, cut.text)):
        return split(cut, rules, align)
    return set_aside(original, fault)


def _trimmed(cut: RawCut) -> RawCut:
    item = copy.deepcopy(cut.item)
    for turn in RawCut(item).spoken:
        start, end = max(turn.start, 0.0), min(turn.end, cut.seconds)
        if end > start:
            turn.item["start"] = round(turn.item["start"] + start - turn.start, DIGITS)
            turn.item["duration"] = round(end - start, DIGITS)
    return RawCut(item)
