"""Repairing a file of JSON lines in passes, without holding it: survey it, plan the merges, and write it again."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from preflight.corpus.lines import BadLine
from preflight.corpus.tokenizers import Tokenizer
from preflight.corpus.workers import Task
from preflight.errors import InputError
from preflight.repair import merging, neighbours
from preflight.repair.aligner import Aligner
from preflight.repair.cuts import Fault, RawCut
from preflight.repair.formats.cuts import CutLines
from preflight.repair.ledger import FixResult, Ledger, Replacement, Tally
from preflight.repair.mending import repair_cut
from preflight.repair.reading import Block, Manifest, split_lines
from preflight.repair.rules import Rules
from preflight.repair.splitting import Align
from preflight.repair.survey import Rates, judge
from preflight.repair.writing import write_both


def repair_lines(
    source: Manifest,
    codec: CutLines,
    rules: Rules,
    aligner: Aligner | None,
    paths: tuple[str, str],
    describe: Callable[[Fault], str],
) -> FixResult:
    size, suspects, short_places, median_rate = _survey(source, codec, rules)
    rules = replace(rules, median_rate=median_rate)
    merges = _plan_merges(source, codec, short_places, rules) if len(short_places) else {}
    changed = np.union1d(suspects, np.array(list(merges), np.int64))
    function = partial(
        _repair_lines, codec, rules.for_workers(), partial(aligner, codec.open_audio) if aligner else None
    )

    def rows_in(block: Block) -> list[int]:
        return changed[slice(*np.searchsorted(changed, [block.first_row, block.first_row + block.line_count]))].tolist()

    def task_for(block: Block) -> Task:
        places = [row - block.first_row for row in rows_in(block) if row not in merges]
        return Task(function, [(place, block.lines[place]) for place in places], run_here=not places)

    ledger = Ledger(size, describe)
    with write_both(*paths) as (kept, aside):
        for block, replacements in source.map("Fixing", task_for, parallel=aligner is None):
            replacements |= {row - block.first_row: merges[row] for row in rows_in(block) if row in merges}
            output: list[bytes] = []
            rest: list[bytes] = []
            done = 0
            for place, replacement in sorted(replacements.items()):
                output += block.lines[done:place]
                done = place + 1
                if replacement:
                    output += map(codec.write, replacement.kept_items)
                    rest += map(codec.write, ledger.record(replacement))
            kept.write(codec.moved([line for line in output + block.lines[done:] if line and not line.isspace()]))
            aside.write(codec.moved(rest))
        return ledger.close(rules.keep, paths, (kept.lines, aside.lines))


def _survey(source: Manifest, codec: CutLines, rules: Rules) -> tuple[Tally, np.ndarray, np.ndarray, float | None]:
    """The size, the suspect rows (blank lines count as rows), where the short cuts lie, and the median rate."""
    size, suspects, shorts, rates = Tally(), [], [], Rates()
    function = partial(_survey_block, codec, rules.for_workers())
    for block, (part, numbers, places, bins) in source.map("Reading", lambda block: Task(function, block.data)):
        size += part
        suspects.append(numbers + block.first_row)
        shorts.append(places)
        rates.add(bins)
    if not size.cuts:
        raise InputError(f"{source.name}, line 1: it holds no cuts. Check the step that wrote it.")
    return size, np.concatenate(suspects), np.concatenate(shorts), rates.median()


def _survey_block(
    codec: CutLines, rules: Rules, data: bytes | memoryview, tokenizer: Tokenizer
) -> tuple[Tally, np.ndarray, np.ndarray, np.ndarray]:
    measures, line_count = codec.measure(data, tokenizer)
    size, is_suspect, is_short, bins = judge(measures, rules)
    numbers, lines = np.arange(size.cuts), split_lines(data) if size.cuts != line_count or is_short.any() else []
    if size.cuts != line_count:
        numbers = np.array([number for number, line in enumerate(lines) if line.strip()], np.int64)
        if len(numbers) != size.cuts:
            raise BadLine(1, "a line at or after this one holds several cuts. Write one cut a line.")
    return size, numbers[is_suspect], codec.locate((n, lines[n]) for n in numbers[is_short].tolist()), bins


def _plan_merges(source: Manifest, codec: CutLines, shorts: np.ndarray, rules: Rules) -> dict[int, Replacement | None]:
    """By row: the merged cut for the first row of each group, and None for its other rows."""
    short_cuts = neighbours.ShortCuts(shorts, rules.max_gap_seconds)
    found = []
    nearby: dict[int, tuple[bytes, str, int]] = {}
    for block, places in source.map("Finding neighbours", lambda block: Task(partial(_locate, codec), block.data)):
        near = np.unique(places["line"][short_cuts.near(places)])
        nearby |= {block.first_row + n: (block.lines[n], block.name, block.first_line + n + 1) for n in near.tolist()}
        found.append(places[np.isin(places["line"], near)])
        found[-1]["line"] += block.first_row

    def load(row: int) -> RawCut:
        line, name, number = nearby.pop(row)
        try:
            return codec.read(line, number)
        except BadLine as fault:
            raise fault.located(name) from None

    links = neighbours.links(np.concatenate(found), rules.max_gap_seconds, rules.keep.max_cut_seconds)
    groups = merging.merge_all(links, load, rules)
    return {row: replacement if row == min(rows) else None for rows, replacement in groups for row in rows}


def _locate(codec: CutLines, data: bytes | memoryview, tokenizer: Tokenizer) -> np.ndarray:
    return codec.locate(enumerate(split_lines(data)))


def _repair_lines(
    codec: CutLines, rules: Rules, align: Align | None, lines: list[tuple[int, bytes]], tokenizer: Tokenizer
) -> dict[int, Replacement]:
    rules = replace(rules, tokenizer=tokenizer)
    return {place: made for place, line in lines if (made := repair_cut(codec.read(line, place + 1), rules, align))}
