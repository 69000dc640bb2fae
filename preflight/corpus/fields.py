"""Which column or key holds a clip's length, and which its transcript."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from preflight.errors import InputError

# In order of preference, as plain_name writes them.
SECONDS_COLUMNS = tuple(
    "duration audio_duration duration_seconds seconds duration_s duration_sec duration_secs dur length_seconds "
    "length_s duration_ms length_ms".split()
)
TEXT_COLUMNS = tuple("text sentence transcription transcript normalized_text raw_text wrd words tgt_text".split())
AUDIO_COLUMNS = tuple(
    "audio speech wav audio_filepath audio_path audio_file wav_path wav_filename file_name filename file path".split()
)
ID_COLUMNS = ("id", "audio_id", "utterance_id", "segment_id", "utt_id")
# Seconds in some recipes, samples or frames in others.
UNITLESS_COLUMNS = tuple("length input_length n_frames num_frames frames n_samples num_samples samples".split())
NO_TEXT = "none"

_TEXT_NAME = re.compile(r"text|transcri|sentence|answer|caption|translat|phonem|lyric|utterance")
_OTHER_NAME = re.compile(
    r"(^|_)(id|ids|path|filepath|file|url|lang|language|locale|speaker|spk|accents?|labels?|class|classes|category|genre"
    r"|emotion|title|name|source|license|date|time|skipme)(_|$)"
)


@dataclass(frozen=True)
class Fields:
    """What the user named with ``text_field`` and ``duration_field``."""

    text: str | None = None
    duration: str | None = None
    per_second: float | None = None  # units of the duration field

    @staticmethod
    def parse(text_field: str | None, duration_field: str | None) -> Fields:
        name, slash, number = (duration_field or "").rpartition("/")
        if not slash:
            return Fields(text_field, duration_field)
        if not (name and re.fullmatch(r"\d+(\.\d+)?", number) and 0 < float(number) < math.inf):
            raise InputError(
                f"--duration-field is {duration_field!r}, expected a name, or a name and its units a second, as in "
                "n_samples/16000."
            )
        return Fields(text_field, name, float(number))

    def length_column(self, owner: str, names: Collection[str]) -> tuple[str, float] | None:
        """The column with each clip's length as a number, and the seconds in one of its units."""
        name = _named(owner, "--duration-field", self.duration, names) or first_of(SECONDS_COLUMNS, names)
        if name is None:
            return None
        if self.per_second:
            return name, 1 / self.per_second
        if plain_name(name) in UNITLESS_COLUMNS:
            raise InputError(f"{owner}: {unit_advice(name)}.")
        return name, 0.001 if plain_name(name).endswith("_ms") else 1.0

    def text_column(self, owner: str, names: Collection[str], sample: Sequence[Mapping[str, object]]) -> str | None:
        """Refuses to leave unread what ``sample``, a few rows, shows to be the transcripts."""
        if self.text == NO_TEXT and NO_TEXT not in names:
            return None
        name = _named(owner, "--text-field", self.text, names) or first_of(TEXT_COLUMNS, names)
        if self.text or (name and not all(isinstance(v := row.get(name), str | None) and not v for row in sample)):
            return name
        if likely := [other for other in names if _holds_text(other, [row.get(other) for row in sample])]:
            raise InputError(
                f"{owner}: {f'{name} is empty' if name else 'nothing is named text'}, and {' or '.join(likely[:4])} "
                f"may hold the transcripts. Add --text-field {shlex.quote(likely[0])}, or --text-field {NO_TEXT} if "
                "the model takes no text."
            )
        return name

    def require_unused(self, owner: str, kind: str) -> None:
        if self.text not in (None, "text") or self.duration not in (None, "duration") or self.per_second:
            raise InputError(f"{owner}: --text-field and --duration-field do not apply to {kind}. Leave them out.")


def plain_name(name: str) -> str:
    """``Duration (ms)`` and ``duration[ms]`` are both ``duration_ms``."""
    return re.sub(r"[\W_]+", "_", str(name).lower()).strip("_")


def first_of(wanted: Iterable[str], columns: Iterable[str]) -> str | None:
    """The column with the first of the wanted names, in any spelling."""
    named = {plain_name(name): name for name in reversed(list(columns))}
    return next((named[name] for name in wanted if name in named), None)


def unit_advice(name: str) -> str:
    return (
        f"{name} could be in seconds, samples or frames. Say how many make a second: --duration-field "
        f"{shlex.quote(f'{name}/16000')} for samples at 16 kHz, /100 for frames of 10 ms, /1 for seconds"
    )


def names_text(name: str) -> bool:
    return bool(_TEXT_NAME.search(plain_name(name))) and not _OTHER_NAME.search(plain_name(name))


def _named(owner: str, option: str, given: str | None, names: Collection[str]) -> str | None:
    if given is None or given in names:
        return given
    if name := first_of([plain_name(given)], names):
        return name
    raise InputError(
        f"{owner}: {option} is {given!r}, but it has only {', '.join(map(str, names))}. Name one of those."
    )


def _holds_text(name: str, values: list[object]) -> bool:
    """By its name, or because it is mostly phrases, or in a script that may have no spaces."""
    texts = [value for value in values if isinstance(value, str) and value.strip()]
    if not texts or _OTHER_NAME.search(plain_name(name)):
        return False
    phrases = sum(" " in text.strip() or not text.isascii() for text in texts)
    return names_text(name) or 2 * phrases >= len(texts)
