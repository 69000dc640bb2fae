"""A cut as its manifest holds it. Repairs edit these plain values, so every field they do not know survives."""

import hashlib
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, TypeVar

import msgspec

from preflight.corpus.columns import is_valid
from preflight.corpus.decoding import parse_line, to_cut
from preflight.corpus.faults import SUPERVISION_TOLERANCE_SECONDS, faults_of
from preflight.corpus.lines import BadLine
from preflight.repair.words import count_words

Item = dict[str, Any]  # a JSON object
Row = list[Any]  # of an alignment: symbol, start, duration and perhaps a score
Record = TypeVar("Record")

NOTE_KEY = "preflight"  # in a cut's custom fields
DIGITS = 8  # of a time, as lhotse rounds them
ROUNDING_SECONDS = 0.021  # neighbours overlap by this much through rounding alone
STRAY_SECONDS = 0.5  # word times that reach further outside their supervision belong to other audio


class _Supervision(msgspec.Struct):
    custom: Item | None = None
    alignment: dict[str, list[Row | Item]] | None = None


class _Leaf(msgspec.Struct):
    """The fields that a repair relies on and a scan does not check."""

    start: float = 0.0
    channel: float | list[float] | None = None
    supervisions: list[_Supervision] | None = None
    custom: Item | None = None


class Fault(Exception):
    """Why a cut is set aside: a documented reason, the kind of evidence for it, and that evidence's numbers."""

    def __init__(self, reason: str, kind: str = "", **facts: float | str) -> None:
        self.reason, self.kind, self.facts = reason, kind, facts


@dataclass
class Turn:
    """A supervision, with its times counted from the start of the whole cut."""

    item: Item
    start: float
    end: float
    text: str  # empty where there are no words
    leaf: int  # which of the cut's tracks holds it
    recording_offset: float  # add this to a time in the cut to get the time in the recording

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @cached_property
    def stored_tiers(self) -> dict[str, list[Row]]:
        return _tiers(self.item)

    def tiers(self, origin: float) -> dict[str, list[Row]]:
        """Each alignment, moved so that the cut starts at ``origin``."""
        shift = round(origin - (self.recording_offset if self.tier_offset is None else self.tier_offset), DIGITS)
        return {
            name: [[row[0], round(row[1] + shift, DIGITS), *row[2:]] for row in rows] if shift else rows
            for name, rows in self.stored_tiers.items()
        }

    @cached_property
    def tier_offset(self) -> float | None:
        """What to subtract from the alignments' times to count from the cut; None if they fit nowhere.

        lhotse counts them from the start of the recording. Some tools count from the cut or from the supervision.
        """
        rows = [row for tier in self.stored_tiers.values() for row in tier]
        ends = [row[1] + row[2] for row in rows]
        if not rows or not math.isfinite(sum(ends)):
            return None
        first, last = min([row[1] for row in rows]), max(ends)

        def stray(offset: float) -> float:
            return max(self.start + offset - first, last - offset - self.end, ROUNDING_SECONDS)

        best = min((self.recording_offset, 0.0, -self.start), key=stray)
        if best != self.recording_offset and self.start > ROUNDING_SECONDS and stray(0.0) == stray(-self.start):
            return None
        return best if stray(best) <= STRAY_SECONDS else None


class RawCut:
    """One cut of any type."""

    def __init__(self, item: Item, line: int = 0) -> None:
        record = to_cut(item, line, set())
        self.record, self.flags = record, faults_of(record)
        self.item, self.id, self.seconds = item, record.id, record.duration
        self.has_duration = bool(is_valid(self.seconds))
        self.is_plain = record.type not in ("MixedCut", "PaddingCut")
        # Why it can be written only as it is. A format may know of more.
        self.obstacle = None if math.isfinite(record.start) else Fault("cannot_split", "start", start=record.start)
        self.sample_step = 1 / (record.features.sampling_rate or record.recording.sampling_rate or 100)
        self.step = record.features.frame_shift or self.sample_step  # the grid on which it is best split
        self.turns: list[Turn] = []
        for number, (leaf, offset) in enumerate(leaves(item)):
            for supervision in leaf.get("supervisions") or ():
                start, text = round(offset + supervision["start"], DIGITS), supervision.get("text") or ""
                end = math.nan if supervision["duration"] is None else round(start + supervision["duration"], DIGITS)
                text = text if text.strip() else ""
                self.turns.append(Turn(supervision, start, end, text, number, leaf.get("start", 0) - offset))
        self.text = " ".join([supervision.text for supervision in record.supervisions if supervision.text])
        self.words = count_words(self.text)
        self.spoken = sorted([turn for turn in self.turns if turn.text], key=lambda turn: (turn.start, turn.end))
        self.spoken_seconds = min(sum([turn.seconds for turn in self.spoken]), self.seconds)
        # Where each of those starts in their texts joined by spaces, and where the next would.
        self.text_starts = [0, *accumulate([len(turn.text) + 1 for turn in self.spoken])]

    def overshoot_seconds(self, turn: Turn) -> float:
        """How far a supervision reaches outside the cut; 0 for as little as lhotse forgives."""
        reach = math.inf if math.isnan(turn.seconds) else round(max(-turn.start, turn.end - self.seconds), DIGITS)
        return reach if reach > SUPERVISION_TOLERANCE_SECONDS else 0.0


def read_cut(line: bytes, number: int) -> RawCut:
    item = parse_line(line, number)
    for leaf, _ in leaves(item):
        convert(leaf, _Leaf, number, item)
        for supervision in leaf.get("supervisions") or ():
            for name, rows in _tiers(supervision).items():
                cause = f"alignment {name!r} is not a list of [symbol, start, duration]"
                convert([row[:3] for row in rows], list[tuple[str, float, float]], number, item, cause)
    return RawCut(item, number)


def convert(value: object, kind: type[Record], line: int, cut: Item, cause: str = "") -> Record:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        cause = cause or str(error).replace("`", "").replace("$.", "")
        raise BadLine(line, f"{cause}. Repair or remove the line.", str(cut["id"]) if "id" in cut else None) from None


def _tiers(supervision: Item) -> dict[str, list[Row]]:
    """Old manifests hold objects in place of rows."""
    tiers = (supervision.get("alignment") or {}).items()
    return {
        name: [list(row.values()) if isinstance(row, dict) else row for row in rows]
        if dict in map(type, rows)
        else rows
        for name, rows in tiers
    }


def leaves(item: Item, offset: float = 0.0) -> Iterator[tuple[Item, float]]:
    """The cut itself, or the audible tracks of a mix, each with the time at which it starts."""
    if not (tracks := item.get("tracks")):
        yield item, offset
        return
    for track in [track for track in tracks if not track.get("mute")] or tracks:
        yield from leaves(track["cut"], offset + track.get("offset", 0.0))


def with_note(item: Item, **note: object) -> Item:
    """A copy that says what was done to it. lhotse looks for the custom fields of a mix in its tracks."""
    if tracks := item.get("tracks"):
        chosen = next((track for track in tracks if track["type"] != "PaddingCut"), tracks[0])
        noted = [{**track, "cut": with_note(track["cut"], **note)} if track is chosen else track for track in tracks]
        return {**item, "tracks": noted}
    return {**item, "custom": {**(item.get("custom") or {}), NOTE_KEY: note}}


def custom_fields(item: Item) -> Item:
    return without(item.get("custom") or {}, NOTE_KEY)


def with_fields(item: Item, fields: Item) -> Item:
    return {**item, "custom": fields} if fields else without(item, "custom")


def without(item: Item, *keys: str) -> Item:
    return {key: value for key, value in item.items() if key not in keys}


def derived_id(parent_id: object, label: str, *identity: object) -> str:
    """Starts with the parent's id. The digest keeps it apart from any id that the manifest already has."""
    return f"{parent_id}-{label}-{hashlib.sha256(ascii(identity).encode()).hexdigest()[:6]}"


def to_line(item: Item) -> bytes:
    """lhotse refuses ``"features": null``. A null duration is the reason why its cut is set aside."""
    return to_json({key: value for key, value in item.items() if value is not None or key == "duration"})


def to_json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode("utf-8", "backslashreplace")
