"""The first pass: how much there is, and which lines need a closer look."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from preflight.corpus.columns import Flag, is_valid, to_chunk
from preflight.corpus.decoding import decode_lines
from preflight.corpus.lines import BadLine
from preflight.corpus.records import Cut
from preflight.corpus.scanner import PARALLEL_BYTES
from preflight.corpus.tokenizers import Tokenizer
from preflight.corpus.workers import Task, run_in_order
from preflight.errors import InputError
from preflight.planning.keep import KeepRule
from preflight.progress import ProgressBar
from preflight.repair.ledger import Tally
from preflight.repair.neighbours import locate
from preflight.repair.reading import SHAR_REFUSAL, Block, Manifest, split_lines
from preflight.repair.rules import Rules, is_impossibly_fast, is_sparse
from preflight.repair.words import count_words

_SHAR = re.compile(rb'"shar"(?:(?<=type": "shar")|(?<=type":"shar"))')
_RATE_SHIFT = 15  # of a float32's bits: what is left sorts rates into bins 0.4% wide


@dataclass
class Part:
    """What the survey keeps of one block. Lines count from 0 within it."""

    lines: int
    size: Tally
    suspects: np.ndarray
    first_line: int = 0  # in its file
    first_row: int = 0  # in the whole input


@dataclass
class Survey:
    parts: list[Part] = field(default_factory=list)
    size: Tally = Tally()
    median_rate: float | None = None
    short_places: list[np.ndarray] = field(default_factory=list)


def run_pass(
    description: str,
    manifest: Manifest,
    task_for: Callable[[int, Block], Task],
    tokenizer: Tokenizer,
    progress: bool,
    parts: list[Part],
    parallel: bool = True,
) -> Iterator[tuple[int, Block, Any]]:
    """Run a task for each block, on several cores, and yield the results in order."""

    def tasks() -> Iterator[Task]:
        for number, block in enumerate(manifest.blocks()):
            task = task_for(number, block)
            task.tag = number, block
            yield task

    results: Any = run_in_order(tasks(), tokenizer, None, parallel and manifest.stored_bytes > PARALLEL_BYTES)
    with closing(results), ProgressBar(description, total=manifest.stored_bytes, unit="B", show=progress) as bar:
        for (number, block), future in results:
            try:
                result = future.result()
            except BadLine as fault:
                raise fault.located(block.name, _first_line(parts, number, block)) from None
            yield number, block, result
            bar.update(block.stored_bytes)


def _first_line(parts: list[Part], number: int, block: Block) -> int:
    return 0 if block.starts_file else parts[number - 1].first_line + parts[number - 1].lines


def take_survey(manifest: Manifest, rules: Rules, progress: bool) -> Survey:
    survey = Survey()
    histogram = np.zeros(1 << (31 - _RATE_SHIFT), np.int64)
    function = partial(_survey_block, rules.keep)
    rows = 0
    for number, block, (part, (bins, counts), shorts) in run_pass(
        "Reading", manifest, lambda _, block: Task(function, block.data), rules.tokenizer, progress, survey.parts
    ):
        part.first_line, part.first_row = _first_line(survey.parts, number, block), rows
        rows += part.lines
        survey.parts.append(part)
        survey.size += part.size
        histogram[bins] += counts
        if len(shorts):
            survey.short_places.append(shorts)
    if not survey.size.cuts:
        raise InputError(f"{manifest.name}, line 1: it holds no cuts. Check the step that wrote it.")
    if total := int(histogram.sum()):
        middle = np.searchsorted(np.cumsum(histogram), [(total + 1) // 2, total // 2 + 1])
        survey.median_rate = float((middle << _RATE_SHIFT).astype(np.uint32).view(np.float32).mean())
    return survey


def _survey_block(keep: KeepRule, data: bytes | memoryview, tokenizer: Tokenizer) -> tuple[Part, Any, np.ndarray]:
    if shar := _SHAR.search(data):
        raise BadLine(bytes(data[: shar.start()]).count(b"\n") + 1, SHAR_REFUSAL)
    cuts, line_count = decode_lines(data, set())
    columns = to_chunk(cuts, tokenizer).columns
    seconds, tokens, repeats = columns["seconds"], columns["tokens"], columns["repeats"]
    words = _count_words(cuts, columns["words"])
    valid = is_valid(seconds)
    with np.errstate(invalid="ignore", over="ignore"):
        fine = valid & keep.allows(seconds, tokens, repeats) & (columns["flags"] & Flag.STICKS_OUT == 0)
        fine &= ~is_impossibly_fast(seconds, tokens) & ~is_sparse(seconds, words)
        short = Rules(keep, tokenizer).is_short(seconds, tokens, repeats)
        spoken = valid & (words > 0)
        rates = (tokens[spoken] / seconds[spoken]).astype(np.float32)

    numbers, shorts = np.arange(len(cuts)), locate([], [])
    if len(cuts) < line_count or short.any():
        lines = split_lines(data)
        numbers = np.array([number for number, line in enumerate(lines) if line.strip()], np.int64)
        if len(numbers) != len(cuts):
            raise BadLine(1, "a line at or after this one holds several cuts. Write one cut a line.")
        shorts = locate([lines[number] for number in numbers[short]], numbers[short].tolist())
    part = Part(line_count, Tally(len(cuts), float(seconds.sum(where=valid)), int(words.sum())), numbers[~fine])
    return part, np.unique(rates.view(np.uint32) >> _RATE_SHIFT, return_counts=True), shorts


def _count_words(cuts: list[Cut], scanned: np.ndarray) -> np.ndarray:
    """A scan's counts are exact for plain ASCII, up to the largest number that their column holds."""
    text = "".join([supervision.text or "" for cut in cuts for supervision in cut.supervisions])
    if text.isascii() and text.isprintable() and scanned.max(initial=0) < np.iinfo(scanned.dtype).max:
        return scanned.astype(np.int64)
    return np.fromiter([sum([count_words(s.text or "") for s in cut.supervisions]) for cut in cuts], np.int64)
