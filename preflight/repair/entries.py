"""A cut as its manifest holds it. Repairs edit these plain values, so every field they do not know survives."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from preflight.corpus.columns import is_valid
from preflight.corpus.decoding import parse_line, to_cut
from preflight.corpus.lines import BadLine
from preflight.repair.words import count_words

Item = dict[str, Any]

NOTE_KEY = "preflight"  # in a cut's custom fields
DIGITS = 8  # of a time, as lhotse rounds them


class _Timed(msgspec.Struct):
    symbol: str
    start: float
    duration: float
    score: Any = None


class _Supervision(msgspec.Struct):
    custom: Item | None = None
    alignment: dict[str, list[Any]] | None = None


class _Leaf(msgspec.Struct):
    """The fields that a repair relies on and a scan does not check."""

    start: float = 0.0
    channel: int | list[int] | None = None
    supervisions: list[_Supervision] | None = None
    custom: Item | None = None


@dataclass
class Segment:
    """A supervision, with its times counted from the start of the whole cut."""

    item: Item
    start: float
    end: float
    text: str  # empty where there are no words
    leaf: int  # which of the cut's tracks holds it
    recording_offset: float  # add this to a time in the cut to get the time in the recording

    def tiers(self) -> dict[str, list[list[Any]]]:
        """Each alignment as rows of symbol, start, duration and score. Old manifests hold objects instead."""
        return {
            name: [list(row.values()) if isinstance(row, dict) else row for row in rows]
            for name, rows in (self.item.get("alignment") or {}).items()
        }


class Entry:
    """One cut of any type."""

    def __init__(self, item: Item, line: int = 0) -> None:
        record = to_cut(item, line, set())
        self.item = item
        self.id = record.id
        self.seconds = record.duration
        self.is_plain = record.type not in ("MixedCut", "PaddingCut")
        self.sampling_rate = record.features.sampling_rate or record.recording.sampling_rate
        self.frame_shift = record.features.frame_shift
        self.segments: list[Segment] = []
        for number, (leaf, offset) in enumerate(leaves(item)):
            for supervision in leaf.get("supervisions") or ():
                start, text = round(offset + supervision["start"], DIGITS), supervision.get("text") or ""
                end = round(start + supervision["duration"], DIGITS)
                text = text if text.strip() else ""
                self.segments.append(Segment(supervision, start, end, text, number, leaf.get("start", 0) - offset))
        self.text = " ".join([supervision.text for supervision in record.supervisions if supervision.text])
        self.spoken = sorted([segment for segment in self.segments if segment.text], key=lambda s: (s.start, s.end))

    @classmethod
    def from_line(cls, line: bytes, number: int) -> Entry:
        item = parse_line(line, number)
        try:
            for leaf, _ in leaves(item):
                _check(leaf)
        except (msgspec.ValidationError, TypeError) as error:
            cause = str(error).replace("`", "").replace("$.", "")
            raise BadLine(number, f"{cause}. Repair or remove the line.", str(item.get("id"))) from None
        return cls(item, number)

    @property
    def has_duration(self) -> bool:
        return is_valid(self.seconds)

    @property
    def words(self) -> int:
        return count_words(self.text)

    @property
    def spoken_seconds(self) -> float:
        """How long the supervisions that have text last."""
        return min(sum([segment.end - segment.start for segment in self.spoken]), self.seconds)


def _check(leaf: Item) -> None:
    for supervision in msgspec.convert(leaf, _Leaf).supervisions or ():
        for name, rows in (supervision.alignment or {}).items():
            try:
                if rows and isinstance(rows[0], dict):
                    msgspec.convert(rows, list[_Timed])
                else:
                    msgspec.convert([row[:3] for row in rows], list[tuple[str, float, float]])
            except (msgspec.ValidationError, TypeError, KeyError):
                raise TypeError(f"alignment {name!r} is not a list of [symbol, start, duration]") from None


def leaves(item: Item, offset: float = 0.0) -> Iterator[tuple[Item, float]]:
    """The cut itself, or the audible tracks of a mix, each with the time at which it starts."""
    if not item.get("tracks"):
        yield item, offset
        return
    for track in [track for track in item["tracks"] if not track.get("mute")] or item["tracks"]:
        yield from leaves(track["cut"], offset + track.get("offset", 0.0))


def with_note(item: Item, **note: Any) -> Item:
    """A copy that says what was done to it. lhotse looks for the custom fields of a mix in its tracks."""
    if tracks := item.get("tracks"):
        chosen = next((track for track in tracks if track["type"] != "PaddingCut"), tracks[0])
        noted = [{**track, "cut": with_note(track["cut"], **note)} if track is chosen else track for track in tracks]
        return {**item, "tracks": noted}
    return {**item, "custom": {**(item.get("custom") or {}), NOTE_KEY: note}}


def derived_id(parent_id: Any, label: str, *identity: Any) -> str:
    """Starts with the parent's id. The digest keeps it apart from any id that the manifest already has."""
    return f"{parent_id}-{label}-{hashlib.sha256(ascii(identity).encode()).hexdigest()[:6]}"


def to_line(item: Item) -> bytes:
    present = {key: value for key, value in item.items() if value is not None}  # lhotse refuses "features": null
    return json.dumps(present, ensure_ascii=False).encode("utf-8", "backslashreplace")
