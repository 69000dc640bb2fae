"""The first pass: how much there is, and which lines need a closer look."""

import re
from functools import partial
from typing import NamedTuple

import numpy as np

from preflight.corpus.columns import is_valid, to_chunk
from preflight.corpus.decoding import decode_lines
from preflight.corpus.faults import Flag
from preflight.corpus.lines import BadLine
from preflight.corpus.records import Cut
from preflight.corpus.tokenizers import Tokenizer
from preflight.corpus.workers import Task
from preflight.errors import InputError
from preflight.repair.ledger import Tally
from preflight.repair.neighbours import locate
from preflight.repair.reading import SHAR_REFUSAL, Manifest, split_lines
from preflight.repair.rules import Rules, is_impossibly_fast, is_sparse
from preflight.repair.words import count_words

_SHAR = re.compile(rb'"shar"(?:(?<=type": "shar")|(?<=type":"shar"))')
_RATE_SHIFT = 15  # of a float32's bits: what is left sorts rates into bins 0.4% wide


class Survey(NamedTuple):
    size: Tally
    suspects: np.ndarray  # rows, which count blank lines too
    short_places: np.ndarray
    median_rate: float | None = None


def take_survey(manifest: Manifest, rules: Rules) -> Survey:
    size, suspects, shorts, median = Tally(), [], [], None
    histogram = np.zeros(1 << (31 - _RATE_SHIFT), np.int64)
    function = partial(_survey_block, rules.for_workers())
    for block, (part, rate_bins) in manifest.map("Reading", lambda block: Task(function, block.data)):
        size += part.size
        suspects.append(part.suspects + block.first_row)
        shorts.append(part.short_places)
        np.add.at(histogram, rate_bins, 1)
    if not size.cuts:
        raise InputError(f"{manifest.name}, line 1: it holds no cuts. Check the step that wrote it.")
    if total := int(histogram.sum()):
        middle = np.searchsorted(np.cumsum(histogram), [(total + 1) // 2, total // 2 + 1])
        median = float((middle << _RATE_SHIFT).astype(np.uint32).view(np.float32).mean())
    return Survey(size, np.concatenate(suspects), np.concatenate(shorts), median)


def _survey_block(rules: Rules, data: bytes | memoryview, tokenizer: Tokenizer) -> tuple[Survey, np.ndarray]:
    if shar := _SHAR.search(data):
        raise BadLine(bytes(data[: shar.start()]).count(b"\n") + 1, SHAR_REFUSAL)
    cuts, line_count = decode_lines(data, set())
    columns = to_chunk(cuts, tokenizer).columns
    seconds, tokens, repeats = columns["seconds"], columns["tokens"], columns["repeats"]
    words = _count_words(cuts, columns["words"])
    valid = is_valid(seconds)
    with np.errstate(invalid="ignore", over="ignore"):
        fine = valid & rules.keep.allows(seconds, tokens, repeats) & (columns["flags"] & Flag.STICKS_OUT == 0)
        fine &= ~is_impossibly_fast(seconds, tokens) & ~is_sparse(seconds, words)
        short = rules.is_short(seconds, tokens, repeats)
        spoken = valid & (words > 0)
        rates = (tokens[spoken] / seconds[spoken]).astype(np.float32)

    numbers, shorts = np.arange(len(cuts)), locate([])
    if len(cuts) < line_count or np.any(short):
        lines = split_lines(data)
        numbers = np.array([number for number, line in enumerate(lines) if line.strip()], np.int64)
        if len(numbers) != len(cuts):
            raise BadLine(1, "a line at or after this one holds several cuts. Write one cut a line.")
        shorts = locate((number, lines[number]) for number in numbers[short].tolist())
    size = Tally(len(cuts), float(seconds.sum(where=valid)), int(words.sum()))
    return Survey(size, numbers[~fine], shorts), rates.view(np.uint32) >> _RATE_SHIFT


def _count_words(cuts: list[Cut], scanned: np.ndarray) -> np.ndarray:
    """A scan's counts are exact for plain ASCII, up to the largest number that their column holds."""
    text = "".join([supervision.text or "" for cut in cuts for supervision in cut.supervisions])
    if text.isascii() and text.isprintable() and scanned.max(initial=0) < np.iinfo(scanned.dtype).max:
        return scanned.astype(np.int64)
    return np.fromiter([sum([count_words(s.text or "") for s in cut.supervisions]) for cut in cuts], np.int64)
