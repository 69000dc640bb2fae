"""Where a transcript can be split, going by the word times in its manifest."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import accumulate
from typing import Any, NamedTuple

from preflight.repair.entries import Segment
from preflight.repair.words import SENTENCE_END, Words

WORD_TIERS = ("word", "words", "char", "chars", "character", "characters")
SILENCES = frozenset({"", "<eps>", "<sil>", "[sil]", "!sil", "sil", "sp", "<blank>"})
OVERLAP_SECONDS = 0.021  # neighbours overlap by this much through rounding alone
STRAY_SECONDS = 0.5  # word times that reach further outside their supervision belong to other audio
NO_ROOM_SECONDS = 0.1  # no word fits in a shorter gap
MAX_COMPARED_WORDS = 50_000  # comparing symbols with a text that spells them differently takes quadratic time


class Pause(NamedTuple):
    """Time between two words, and the character at which the text divides there."""

    start: float
    end: float
    position: int
    punctuation: int


@dataclass
class Evidence:
    """What is known about one supervision. Times count from the start of the cut."""

    source: str
    pauses: list[Pause] = field(default_factory=list)
    doubtful: list[tuple[float, float]] = field(default_factory=list)  # where text and audio disagree


def tier_offset(segment: Segment) -> float | None:
    """What to subtract from the segment's alignment times to count from the cut; None if they fit nowhere.

    lhotse counts them from the start of the recording. Some tools count from the cut or from the supervision.
    """
    rows = [row for tier in segment.tiers().values() for row in tier]
    starts, ends = [row[1] for row in rows], [row[1] + row[2] for row in rows]
    if not rows or not math.isfinite(sum(ends)):
        return None
    first, last = min(starts), max(ends)

    def stray(offset: float) -> float:
        return max(segment.start + offset - first, last - offset - segment.end, OVERLAP_SECONDS)

    recording, cut, supervision = segment.recording_offset, 0.0, -segment.start
    best = min((recording, cut, supervision), key=stray)
    if best != recording and segment.start > OVERLAP_SECONDS and stray(cut) == stray(supervision):
        return None
    return best if stray(best) <= STRAY_SECONDS else None


def from_timings(segment: Segment) -> Evidence:
    """The pauses between two timed words that are also neighbours in the text."""
    evidence = Evidence("word_times")
    tiers = {name.lower(): rows for name, rows in segment.tiers().items() if rows}
    rows = next((tiers[name] for name in WORD_TIERS if name in tiers), None)
    if rows is None or (offset := tier_offset(segment)) is None:
        return evidence
    words = Words(segment.text)
    keys = words.keys()
    silences = SILENCES.difference(keys)
    rows = [row for row in rows if row[0].strip().lower() not in silences]
    symbols, owners = _symbols(rows)
    if not symbols:
        return evidence
    # Times that run backwards leave no pause, since a split must have all earlier words before it.
    ends = list(accumulate([rows[owner][1] + rows[owner][2] - offset for owner in owners], max))
    starts = list(accumulate([rows[owner][1] - offset for owner in reversed(owners)], min))[::-1]
    places = _places(symbols, keys)

    for number in range(len(symbols) - 1):
        start, end = ends[number], starts[number + 1]
        if owners[number] == owners[number + 1] or end < start - OVERLAP_SECONDS:
            continue
        index = _pair_index(places[number], places[number + 1], keys, end - start)
        if index is not None and (division := words.division_after(index)):
            evidence.pauses.append(Pause(start, end, *division))
    if places[0] == (0, 0):
        evidence.pauses.insert(0, Pause(segment.start, starts[0], 0, SENTENCE_END))
    if places[-1] == (len(keys) - 1, len(keys) - 1):
        evidence.pauses.append(Pause(ends[-1], segment.end, len(segment.text), SENTENCE_END))
    return evidence


def _symbols(rows: list[list[Any]]) -> tuple[list[str], list[int]]:
    """The words in the rows' symbols, each with the number of its row."""
    words = Words(" ".join([row[0] for row in rows]))
    row_ends = list(accumulate([len(row[0]) + 1 for row in rows]))
    owners, owner = [], 0
    for start, _ in words.spans:
        while start >= row_ends[owner]:
            owner += 1
        owners.append(owner)
    return words.keys(), owners


def _places(symbols: list[str], keys: list[str]) -> list[tuple[int, int] | None]:
    """The first and the last word of the text that each symbol could be; None for one that is not in the text."""
    if symbols == keys:
        return [(index, index) for index in range(len(keys))]
    found: Any = range(len(symbols))
    if _earliest(symbols, keys) is None:
        if len(symbols) + len(keys) > 2 * MAX_COMPARED_WORDS:
            return [None] * len(symbols)
        blocks = SequenceMatcher(None, symbols, keys, autojunk=len(keys) > 2000).get_matching_blocks()
        found = [number for block in blocks for number in range(block.a, block.a + block.size)]
        if len(found) < len(symbols) / 2:  # the times of some other text
            return [None] * len(symbols)
    matched = [symbols[number] for number in found]
    firsts, lasts = _earliest(matched, keys) or [], _earliest(matched[::-1], keys[::-1]) or []
    places: list[tuple[int, int] | None] = [None] * len(symbols)
    for number, first, from_end in zip(found, firsts, reversed(lasts)):
        places[number] = first, len(keys) - 1 - from_end
    return places


def _earliest(symbols: list[str], keys: list[str]) -> list[int] | None:
    indexes, index = [], -1
    try:
        for symbol in symbols:
            index = keys.index(symbol, index + 1)
            indexes.append(index)
    except ValueError:
        return None
    return indexes


def _pair_index(left: tuple[int, int] | None, right: tuple[int, int] | None, keys: list[str], gap: float) -> int | None:
    """The word of the text that ``left`` is, if that is certain and ``right`` is the next."""
    if left is None or right is None:
        return None
    if left[0] + 1 == right[1]:
        return left[0]
    if gap >= NO_ROOM_SECONDS:
        return None
    # A word that occurs twice could be either, but two words with no time between them are neighbours.
    pair = [keys[left[0]], keys[right[0]]]
    fits = (index for index in range(left[0], min(left[1] + 1, right[1])) if keys[index : index + 2] == pair)
    index = next(fits, None)
    return index if next(fits, None) is None else None
