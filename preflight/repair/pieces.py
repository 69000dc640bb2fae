"""Building the cuts that a long cut is split into."""

from __future__ import annotations

import copy
from bisect import bisect_left, bisect_right
from typing import Any

from preflight.repair.entries import DIGITS, Entry, Item, Segment, derived_id, leaves
from preflight.repair.partition import Span
from preflight.repair.timings import tier_offset

Share = tuple[Segment, Item]  # a supervision of the parent, and a piece's part of it


class Unsplittable(Exception):
    """lhotse has no way to express these pieces."""


def text_starts(entry: Entry) -> list[int]:
    """Where each of ``entry.spoken`` starts in their texts joined by spaces, and where the next would."""
    starts = [0]
    for segment in entry.spoken:
        starts.append(starts[-1] + len(segment.text) + 1)
    return starts


def build_pieces(entry: Entry, spans: list[Span]) -> list[Item]:
    """A cut for each span. It points at the parent's audio and features, which stay where they are."""
    shares: list[list[Share]] = [[] for _ in spans]
    positions = [span.first.position for span in spans]
    times = [span.first.time for span in spans]
    for segment, start in zip(entry.spoken, text_starts(entry)):
        texts = {}
        for number in range(bisect_right(positions, start) - 1, bisect_left(positions, start + len(segment.text))):
            first, last, _ = spans[number]
            if text := segment.text[max(first.position - start, 0) : last.position - start].strip():
                texts[number] = text
        _share_out(segment, texts, spans, shares)
    for segment in entry.segments:
        if not segment.text:
            if not (segment.start < segment.end and segment.start < entry.seconds and segment.end > 0):
                raise Unsplittable("a supervision has no duration or lies outside the cut, so no piece would hold it")
            covered = range(max(bisect_right(times, segment.start) - 1, 0), bisect_left(times, segment.end))
            _share_out(segment, dict.fromkeys(covered, ""), spans, shares)

    pieces = []
    for number, (first, last, _) in enumerate(spans):
        seconds = round(last.time - first.time, DIGITS)
        own = sorted(shares[number], key=lambda share: share[1]["start"])
        piece = (_clip if entry.is_plain else _clip_mix)(entry, first.time, seconds, own)
        pieces.append({**piece, "id": _part_id(entry.id, number, spans)})
    return pieces


def _part_id(parent_id: Any, number: int, spans: list[Span]) -> str:
    label = f"part{number + 1:0{len(str(len(spans)))}}"
    return derived_id(parent_id, label, spans[number].first.time, spans[number].last.time)


def _share_out(segment: Segment, texts: dict[int, str], spans: list[Span], shares: list[list[Share]]) -> None:
    """Give each of the numbered spans its part of one supervision."""
    tiers = _divide_tiers(segment, [spans[number].first.time for number in texts][1:]) if len(texts) > 1 else None
    for place, (number, text) in enumerate(texts.items()):
        first, last, _ = spans[number]
        start, end = max(segment.start, first.time), min(segment.end, last.time)
        part = {**segment.item, "start": round(start - first.time, DIGITS), "duration": round(end - start, DIGITS)}
        if part["duration"] <= 0:
            if text:
                raise Unsplittable("a supervision with text has no duration")
            continue
        if tiers is not None:
            part["id"] = _part_id(part.get("id"), number, spans)
            if text:
                part["text"] = text
            part.pop("alignment", None)
            if tiers[place]:
                part["alignment"] = tiers[place]
        elif first.time and segment.item.get("alignment") and (whole := _divide_tiers(segment, [])[0]):
            part["alignment"] = whole
        shares[number].append((segment, part))


def _divide_tiers(segment: Segment, boundaries: list[float]) -> list[dict[str, list[Any]]]:
    """The alignments on each side of the boundaries, counted from the recording's start as lhotse expects."""
    parts: list[dict[str, list[Any]]] = [{} for _ in range(len(boundaries) + 1)]
    offset = tier_offset(segment)
    offset = segment.recording_offset if offset is None else offset
    shift = segment.recording_offset - offset
    for name, rows in segment.tiers().items():
        for part in parts:
            part[name] = []
        for row in rows:
            moved = [row[0], round(row[1] + shift, DIGITS), *row[2:]] if shift else row
            parts[bisect_right(boundaries, row[1] + row[2] / 2 - offset)][name].append(moved)
    return parts


def _clip(entry: Entry, start: float, seconds: float, shares: list[Share]) -> Item:
    start = round(entry.item.get("start", 0) + start, DIGITS)
    return {**entry.item, "start": start, "duration": seconds, "supervisions": [part for _, part in shares]}


def _clip_mix(entry: Entry, start: float, seconds: float, shares: list[Share]) -> Item:
    """lhotse clips the tracks, and each supervision returns to the track that it came from."""
    from lhotse.cut.set import deserialize_cut

    if not entry.item.get("tracks"):
        raise Unsplittable("it is only padding")
    bare = copy.deepcopy(entry.item)
    ids = {}
    for number, (leaf, _) in enumerate(leaves(bare)):
        ids[f"track {number}"], leaf["id"] = leaf["id"], f"track {number}"
        leaf.pop("supervisions", None)
    try:
        clipped = deserialize_cut(bare).truncate(offset=start, duration=seconds, preserve_id=True)
    except Exception as error:  # lhotse asserts, and its transforms import what they need
        raise Unsplittable(f"lhotse cannot clip this mix: {error}") from None
    piece: Item = clipped.to_dict()
    placed = 0
    for leaf, offset in leaves(piece):
        own = [part for segment, part in shares if f"track {segment.leaf}" == leaf["id"]]
        if own:
            leaf["supervisions"] = [{**part, "start": round(part["start"] - offset, DIGITS)} for part in own]
        leaf["id"] = ids.get(leaf["id"], leaf["id"])
        placed += len(own)
    if placed < len(shares) or abs(clipped.duration - seconds) > 1e-3:
        raise Unsplittable("a piece of this mix would start or end between its tracks")
    if piece["type"] == "PaddingCut":  # lhotse reads none at the top level of JSON lines
        return {"tracks": [{"cut": piece, "type": "PaddingCut", "offset": 0.0}], "type": "MixedCut"}
    return piece
