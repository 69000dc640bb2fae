"""What becomes of custom fields when a cut is split or merged.

A field is a label, true of every piece; a measure, such as a count of samples, which is taken again; or it follows
the speech, as a translation does, and must be divided and joined with the transcript.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

from preflight.repair.cuts import DIGITS, Item, without
from preflight.repair.words import MAX_COMPARED_WORDS, Words, count_words, join_texts

PROSE_WORDS = 4  # a value this long follows the speech, unless its name says otherwise
MIN_LIKENESS = 0.6  # of words in common, for a text to be another spelling of the transcript

# By the last word of a field's name. Those that identify a cut differ between any two, and do not stop a merge.
IDENTIFIERS = frozenset("id key uuid uid uniq hash path filepath file filename url uri link".split())
LABELS = IDENTIFIERS | frozenset(
    "lang language locale type task taskname format name title speaker accent accents dialect gender license licence "
    "category genre book chapter author prompt question context instruction description embedding embeddings "
    "xvector ivector".split()
)
_TEXT_NAME = re.compile(
    r"\b(text|transl|transcri|sentence|answer|caption|subtitle|summary|token|phone|word|pinyin|ipa\b|norm|target|tgt|hyp)"
)
_LENGTHS = frozenset("duration dur seconds secs ms samples frames length len".split())
_OF_THE_SOURCE = frozenset("recording total orig original source file".split())
_UNITS = (1, 25, 50, 100, 1000, 8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000, 96000)  # in a second


class Undividable(NamedTuple):
    """Wraps a value that a format knows to follow the speech, such as the path of an alignment."""

    value: object


class Choices(NamedTuple):
    """The user's word on fields that seem to follow the speech."""

    copied: frozenset[str] = frozenset()  # true of every piece
    dropped: frozenset[str] = frozenset()  # new cuts do without them


class Extent(NamedTuple):
    start: float  # in the recording
    seconds: float
    text: str


@lru_cache(4096)
def name_parts(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W_]+", re.sub("^utt2|(?<=[a-z])(?=[A-Z])", " ", name).lower())) or ("",)


def is_manifest(value: object) -> bool:
    """An array or a recording, which lhotse itself clips to the cut."""
    return isinstance(value, dict) and bool({"array", "storage_type", "sources"} & value.keys())


def _is_named_text(name: str, in_text: bool) -> bool | None:
    """Whether the name says that the field follows the speech; None if it does not say."""
    parts = name_parts(name)
    is_indonesian = name.endswith(".id") or (in_text and name == "id")
    if parts[-1] in LABELS and not is_indonesian:
        return False
    return True if in_text or _TEXT_NAME.search(" ".join(parts)) else None


def _map_speech(name: str, value: Any, transcript: str, change: Callable[[Any], object], in_text: bool = False) -> Any:
    """The value, with ``change`` applied to each part of it that follows the speech."""
    if isinstance(value, Undividable | bytes):
        return change(value)
    if not value or not isinstance(value, str | list | dict) or is_manifest(value):
        return value
    if (is_text := _is_named_text(name, in_text)) is False:  # yet a prompt may be what the speaker read aloud
        return change(value) if value == transcript and name_parts(name)[-1] not in IDENTIFIERS else value
    if isinstance(value, dict):
        return {key: _map_speech(str(key), inner, transcript, change, bool(is_text)) for key, inner in value.items()}
    is_prose = count_words(value if isinstance(value, str) else " ".join(map(str, value))) >= PROSE_WORDS
    return change(value) if is_text or is_prose or value == transcript else value


def speech_parts(name: str, value: object, transcript: str, in_text: bool = False) -> list[object]:
    found: list[object] = []
    _map_speech(name, value, transcript, found.append, in_text)
    return found


def _is_per_word(name: str, value: object, transcript: str) -> bool:
    """A list of the words, or of a tag or score for each. Times are not, since they would have to move."""
    if not isinstance(value, list) or len(value) != len(transcript.split()):
        return False
    if all(isinstance(entry, str) for entry in value):
        return all(len(entry.split()) <= 1 for entry in value) and name_parts(name)[-1] != "texts"
    is_score = re.search("conf|score|prob|tag", name) is not None
    return is_score and all(isinstance(entry, int | float) for entry in value)


class Divider:
    """Divides the custom fields of one cut or supervision at places in its transcript."""

    def __init__(self, fields: Item, transcript: str, choices: Choices) -> None:
        self._fields, self._transcript = without(fields, *choices.dropped), transcript
        judged = without(self._fields, *choices.copied)
        found = {name: speech_parts(name, value, transcript) for name, value in judged.items()}
        self.speech = {name: parts for name, parts in found.items() if parts}
        self._per_word = {id(p) for name, parts in found.items() for p in parts if _is_per_word(name, p, transcript)}
        self._marks = cache(self._find_marks)

    def obstacle(self, position: int) -> str | None:
        """The field that cannot be divided where the transcript has this many characters behind it."""
        for name, parts in self.speech.items():
            if not all(self._can_divide(part, position) for part in parts):
                return name
        return None

    def blocks_all(self) -> str | None:
        """The field to blame, if the transcript can be divided nowhere."""
        inner = [start for start, _ in self._words.spans[1:]] if self.speech else []
        return self.obstacle(inner[0]) if inner and all(map(self.obstacle, inner)) else None

    def share(self, first: int, last: int) -> Item:
        """The fields of the piece that has this part of the transcript."""

        def part_of(value: Any) -> object:
            if id(value) in self._per_word:
                return value[len(self._transcript[:first].split()) : len(self._transcript[:last].split())]
            if isinstance(value, list):
                return [part_of(entry) for entry in value]
            marks = self._marks(value)
            return value[marks[self._words_before(first)] : marks[self._words_before(last)]].strip()

        if last <= first or (first <= 0 and last >= len(self._transcript)):  # it has all of the words, or none
            return {name: value for name, value in self._fields.items() if last > first or name not in self.speech}
        fields, text = self._fields, self._transcript
        return fields | {name: _map_speech(name, fields[name], text, part_of) for name in self.speech}

    def _can_divide(self, value: object, position: int) -> bool:
        if id(value) in self._per_word:
            return any(map(str.isspace, self._transcript[position - 1 : position + 1]))
        texts = value if isinstance(value, list) else [value]
        return all(isinstance(text, str) and self._words_before(position) in self._marks(text) for text in texts)

    @cached_property
    def _words(self) -> Words:
        return Words(self._transcript)

    def _words_before(self, position: int) -> int:
        return bisect_left(self._words.spans, (position,))

    def _find_marks(self, text: str) -> dict[int, int]:
        """Where another spelling of the transcript divides: wherever both have the same word on each side."""
        other = Words(text)
        ours, theirs = self._words.keys(), other.keys()
        blocks = [(0, 0, len(ours))] if ours == theirs else []
        if not blocks and len(ours) + len(theirs) <= 2 * MAX_COMPARED_WORDS:
            blocks = list(SequenceMatcher(None, ours, theirs, autojunk=len(theirs) > 2000).get_matching_blocks())
        if not ours or sum([size for _, _, size in blocks]) < MIN_LIKENESS * max(len(ours), len(theirs)):
            return {}
        pairs = [(a + n + 1, other.division_after(b + n)) for a, b, size in blocks for n in range(size - 1)]
        return {0: 0, len(ours): len(text)} | {index: division[0] for index, division in pairs if division}


class Unjoinable(Exception):
    """The cuts disagree on a label, or one has text that the other lacks."""


def join(
    members: Sequence[Item], extents: Sequence[Extent], merged: Extent, choices: Choices
) -> tuple[Item, list[Item]]:
    """The fields of a merged cut, and those of each member that are true of it alone: its numbers and its names."""
    measured = dict(_measures(members[0], extents[0], merged))
    joined: Item = {}
    for name in dict.fromkeys(name for member in members for name in member if name not in choices.dropped):
        values = [member.get(name) for member in members]
        if name in measured:
            joined[name] = measured[name]
        elif all(value in (None, "", []) for value in values) or (
            name in choices.copied and all(value == values[0] for value in values)
        ):
            joined[name] = values[0]
        elif (value := _join(name, values, [extent.text for extent in extents])) is not None:
            joined[name] = value
    return joined, [{name: value for name, value in member.items() if name not in joined} for member in members]


def _join(name: str, values: list[Any], transcripts: list[str], in_text: bool = False) -> object:
    """None for a field that the merged cut does without."""
    kinds, is_text = set(map(type, values)), bool(_is_named_text(name, in_text))
    is_speech = any(speech_parts(name, *pair, in_text) for pair in zip(values, transcripts))
    if not is_speech and all(value == values[0] for value in values):
        return values[0]
    if not (is_speech or all(transcripts)) or any(map(is_manifest, values)):  # without text, fields are the labels
        raise Unjoinable
    if kinds == {dict} and all(value.keys() == values[0].keys() for value in values):
        return {key: _join(str(key), [value[key] for value in values], transcripts, is_text) for key in values[0]}
    if kinds == {list} and all(_is_per_word(name, *pair) for pair in zip(values, transcripts)):
        return [entry for value in values for entry in value]
    if is_speech and kinds == {list} and len(set(map(len, values))) == 1 and isinstance(values[0][0], str):
        return [_join("texts", list(versions), transcripts) for versions in zip(*values)]
    if is_speech and kinds == {str} and all(values):
        repeats_a_label = not is_text and len(set(values)) == 1 and values != transcripts
        return values[0] if repeats_a_label else join_texts(values)
    if not is_speech and (name_parts(name)[-1] in IDENTIFIERS or kinds <= {int, float, type(None)}):
        return None
    raise Unjoinable


def remeasure(fields: Item, old: Extent, new: Extent) -> Item:
    return fields | dict(_measures(fields, old, new))


def _measures(fields: Item, old: Extent, new: Extent) -> Iterator[tuple[str, float]]:
    """The fields whose name and value both show that they measure the cut, with their new values."""
    numbers = {name_parts(name): (name, value) for name, value in fields.items() if type(value) in (int, float)}

    def like(value: float, exact: float) -> float:
        return round(exact) if isinstance(value, int) else round(exact, DIGITS)

    def unit_of(value: float) -> int | None:
        tolerance = max(0.01 * old.seconds, 0.04)
        return min(
            (unit for unit in _UNITS if abs(value / unit - old.seconds) <= tolerance),
            key=lambda unit: abs(value / unit - old.seconds),
            default=None,
        )

    for parts, (name, value) in numbers.items():
        if _OF_THE_SOURCE.intersection(parts) and not {"start", "begin", "end", "stop"}.intersection(parts):
            continue
        if {"word", "words"}.intersection(parts) and value == count_words(old.text):
            yield name, count_words(new.text)
        elif {"char", "chars", "characters", "text"}.intersection(parts) and value == len(old.text):
            yield name, len(new.text)
        elif end := {"end", "stop"}.intersection(parts):
            starts = [tuple(word if part in end else part for part in parts) for word in ("start", "begin")]
            first_name, first = next((numbers[start] for start in starts if start in numbers), ("", old.start))
            if unit := unit_of(value - first):
                yield name, like(value, first + unit * (new.start + new.seconds - old.start))
                if first_name:
                    yield first_name, like(first, first + unit * (new.start - old.start))
        elif _LENGTHS.intersection(parts) and not {"start", "begin"}.intersection(parts) and (unit := unit_of(value)):
            yield name, like(value, unit * new.seconds)
