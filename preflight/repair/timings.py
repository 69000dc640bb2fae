"""Where a transcript can be split, going by the word times in its manifest."""

from bisect import bisect_right
from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import accumulate
from typing import NamedTuple

from preflight.repair.cuts import ROUNDING_SECONDS, Row, Turn
from preflight.repair.words import MAX_COMPARED_WORDS, SENTENCE_END, Words

WORD_TIERS = "word words word_timestamps ctm char chars character characters chunks timestamps segment segments".split()
SILENCES = frozenset({"", "<eps>", "<sil>", "[sil]", "!sil", "sil", "sp", "<blank>"})
NO_ROOM_SECONDS = 0.1  # no word fits in a shorter gap


class Pause(NamedTuple):
    """Time between two words, and the character at which the text divides there."""

    start: float
    end: float
    position: int
    punctuation: int


class Boundaries(NamedTuple):
    """Where one supervision may be split. Times count from the start of the cut."""

    source: str = ""
    pauses: Sequence[Pause] = ()
    doubtful: Sequence[tuple[float, float]] = ()  # where text and audio disagree


def from_timings(turn: Turn) -> Boundaries:
    """The pauses between two timed words that are also neighbours in the text."""
    if (offset := turn.tier_offset) is None:
        return Boundaries()
    tiers = {name.lower(): rows for name, rows in turn.tiers(offset).items() if rows}
    words = Words(turn.text)
    keys = words.keys()
    silences = SILENCES.difference(keys)
    rows = next((tiers[name] for name in WORD_TIERS if name in tiers), [])
    rows = [row for row in rows if row[0].strip().lower() not in silences]
    symbols, owners = _symbols(rows)
    if not symbols:
        return Boundaries()
    # Times that run backwards leave no pause, since a split must have all earlier words before it.
    ends = list(accumulate([rows[owner][1] + rows[owner][2] - offset for owner in owners], max))
    starts = list(accumulate([rows[owner][1] - offset for owner in reversed(owners)], min))[::-1]
    places = _places(symbols, keys)

    pauses = [Pause(turn.start, starts[0], 0, SENTENCE_END)] if places[0] == (0, 0) else []
    for number, (start, end) in enumerate(zip(ends, starts[1:])):
        if owners[number] != owners[number + 1] and end >= start - ROUNDING_SECONDS:
            index = _pair_index(places[number], places[number + 1], keys, end - start)
            if index is not None and (division := words.division_after(index)):
                pauses.append(Pause(start, end, *division))
    if places[-1] == (len(keys) - 1, len(keys) - 1):
        pauses.append(Pause(ends[-1], turn.end, len(turn.text), SENTENCE_END))
    return Boundaries("word_times", pauses)


def _symbols(rows: list[Row]) -> tuple[list[str], list[int]]:
    """The words in the rows' symbols, each with the number of its row."""
    words = Words(" ".join([row[0] for row in rows]))
    row_ends = list(accumulate([len(row[0]) + 1 for row in rows]))
    return words.keys(), [bisect_right(row_ends, start) for start, _ in words.spans]


def _places(symbols: list[str], keys: list[str]) -> list[tuple[int, int] | None]:
    """The first and the last word of the text that each symbol could be; None for one that is not in the text."""
    if symbols == keys:
        return [(index, index) for index in range(len(keys))]
    places: list[tuple[int, int] | None] = [None] * len(symbols)
    found: Sequence[int] = range(len(symbols))
    if _earliest(symbols, keys) is None:
        if len(symbols) + len(keys) > 2 * MAX_COMPARED_WORDS:
            return places
        blocks = SequenceMatcher(None, symbols, keys, autojunk=len(keys) > 2000).get_matching_blocks()
        found = [number for block in blocks for number in range(block.a, block.a + block.size)]
        if len(found) < len(symbols) / 2:  # the times of some other text
            return places
    matched = [symbols[number] for number in found]
    firsts, lasts = _earliest(matched, keys) or [], _earliest(matched[::-1], keys[::-1]) or []
    for number, first, from_end in zip(found, firsts, reversed(lasts)):
        places[number] = first, len(keys) - 1 - from_end
    return places


def _earliest(symbols: list[str], keys: list[str]) -> list[int] | None:
    try:
        return list(accumulate(symbols, lambda index, symbol: keys.index(symbol, index + 1), initial=-1))[1:]
    except ValueError:
        return None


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
