"""A row with one stretch of audio and one transcript, as a cut and back. NeMo, Kaldi and datasets hold such rows."""

from collections.abc import Collection
from typing import Any

from preflight.repair.cuts import DIGITS, NOTE_KEY, Item, RawCut, Row, custom_fields, without
from preflight.repair.fields import name_parts

ID_KEYS = ("id", "utt_id", "utterance_id", "segment_id", "uniq_id")
_VOICE_WORDS = frozenset("speaker spk client channel microphone".split())  # rows that differ here are never merged
_SYMBOL_KEYS = ("word", "char", "segment", "text", "symbol")
_FRAME_KEYS = ("start_offset", "end_offset")  # NeMo's timestamps again, in frames from the start of the parent


def clip_cut(
    row: Item, cut_id: str, recording: Item, start: float, seconds: float, text_key: str, own_keys: Collection[str]
) -> RawCut:
    """``own_keys`` are those that the format writes itself. The others become word times and custom fields."""
    fields = without(row, text_key, NOTE_KEY, *own_keys)
    tiers = {name: rows for name, value in fields.items() if (rows := _timed_rows(value))}
    voice = [value for name, value in sorted(fields.items()) if _VOICE_WORDS.intersection(name_parts(name))]
    supervision = {"id": cut_id, "start": 0.0, "duration": seconds, "text": row.get(text_key), "speaker": repr(voice)}
    supervision |= {"custom": without(fields, *tiers), "alignment": tiers}
    item = {"id": cut_id, "type": "MonoCut", "start": start, "duration": seconds, "supervisions": [supervision]}
    cut = RawCut(item | {"recording": {"sampling_rate": 0, **recording}})
    # Every piece inherits these, and a merged cut has those of its first member.
    cut.item |= {"row": row, "row_id": cut_id, "row_span": (start, seconds)}
    cut.item["times_in_file"] = bool(start and tiers) and cut.turns[0].tier_offset == start
    return cut


def is_whole(item: Item) -> bool:
    """Whether this is the row as it was read."""
    return item["id"] == item["row_id"] and repr(item["row_span"]) == repr((item["start"], item["duration"]))


def clip_fields(item: Item, text_key: str) -> Item:
    """The text, the word times and the custom fields of a cut that was made from such rows."""
    supervision = item["supervisions"][0] if item["supervisions"] else {}
    fields = custom_fields(supervision)
    if text_key in item["row"]:
        fields[text_key] = supervision.get("text", "")
    for name, rows in (supervision.get("alignment") or {}).items():
        fields[name] = [_retimed(row, 0.0 if item["times_in_file"] else item["start"]) for row in rows]
    return fields


def note_of(item: Item) -> Item:
    return item["custom"][NOTE_KEY]


def _timed_rows(value: Any) -> list[Row] | None:
    """A list of timed words as NeMo, Whisper and Hugging Face's pipeline write them. Each row keeps its entry."""
    if not isinstance(value, list) or not value or {*map(type, value)} != {dict}:
        return None
    rows = []
    try:
        key = next(key for key in _SYMBOL_KEYS if key in value[0])
        for entry in value:
            start, end = entry["timestamp"] if "timestamp" in entry else (entry.get("start"), entry.get("end"))
            if start is not None:  # aligners leave out the times of numerals
                seconds = entry["duration"] if "duration" in entry else end - start
                rows.append(["".join(entry[key]), float(start), float(seconds), entry])
    except (StopIteration, KeyError, TypeError, ValueError):
        return None
    return rows


def _retimed(row: Row, origin: float) -> Item:
    entry, start, end = row[3].copy(), round(row[1] - origin, DIGITS), round(row[1] + row[2] - origin, DIGITS)
    if "timestamp" in entry:
        entry["timestamp"] = [start, end]
    else:
        entry["start"] = start
        if "end" in entry:
            entry["end"] = end
    return without(entry, *_FRAME_KEYS) if _FRAME_KEYS[0] in entry else entry
