"""Building the cuts that a long cut is split into."""

import copy
from bisect import bisect_left, bisect_right
from itertools import accumulate

from preflight.repair.cuts import (
    DIGITS,
    ROUNDING_SECONDS,
    Fault,
    Item,
    RawCut,
    Row,
    Turn,
    custom_fields,
    derived_id,
    leaves,
    with_fields,
    without,
)
from preflight.repair.fields import Choices, Divider, Extent, remeasure
from preflight.repair.partition import Point, Span
from preflight.repair.words import count_words

Share = tuple[Turn, Item]  # a supervision of the parent, and a piece's part of it


class Pieces:
    """Where the other text of a cut lets it be divided, and the cuts that dividing it gives."""

    def __init__(self, cut: RawCut, choices: Choices) -> None:
        self._cut, self._text = cut, " ".join([turn.text for turn in cut.spoken])
        self._dropped = choices.dropped
        self._own = Divider(custom_fields(cut.item), self._text, choices)
        self._turns = [Divider(custom_fields(turn.item), turn.text, choices) for turn in cut.spoken]
        # Text that has no transcript to follow, or that has one time for several words, stays in one piece.
        unspoken = [(turn.item, turn.start, turn.end) for turn in cut.turns if not turn.text]
        if not (cut.is_plain and cut.spoken):
            unspoken += [(leaf, offset, offset + leaf["duration"]) for leaf, offset in leaves(cut.item)]
        whole = [
            (start, end, name)
            for item, start, end in unspoken
            for name in Divider(custom_fields(item), "", choices).speech
        ]
        for turn in cut.spoken:
            for name, rows in turn.stored_tiers.items():
                symbols = "".join([row[0] for row in rows])
                if (" " in symbols or not symbols.isascii()) and turn.tier_offset is not None:
                    moved = turn.tiers(0.0)[name]
                    whole += [(row[1], row[1] + row[2], name) for row in moved if count_words(row[0]) > 1]
        self._is_free = not (whole or self._own.speech or any(divider.speech for divider in self._turns))
        self._starts = sorted([start for start, _, _ in whole])
        self._ends = list(accumulate([(end, name) for _, end, name in sorted(whole)], max))

    def obstacle(self, point: Point) -> str | None:
        """The field that cannot be divided here."""
        if self._is_free:
            return None
        begun = bisect_left(self._starts, point.time - ROUNDING_SECONDS)
        if begun and self._ends[begun - 1][0] > point.time + ROUNDING_SECONDS:
            return self._ends[begun - 1][1]
        if not 0 < point.position < len(self._text):
            return None
        number = bisect_right(self._cut.text_starts, point.position) - 1
        within = point.position - self._cut.text_starts[number]
        is_inside = 0 < within < len(self._cut.spoken[number].text)
        return self._own.obstacle(point.position) or (self._turns[number].obstacle(within) if is_inside else None)

    def blocks_all(self, number: int) -> str | None:
        """The field that leaves no place at which to split this supervision."""
        return self._turns[number].blocks_all() or self._own.blocks_all()

    def build(self, spans: list[Span]) -> list[Item]:
        """A cut for each span. It points at the parent's audio and features, which stay where they are."""
        cut = self._cut
        shares: list[list[Share]] = [[] for _ in spans]
        positions = [span.first.position for span in spans]
        times = [span.first.time for span in spans]
        for turn, divider, start in zip(cut.spoken, self._turns, cut.text_starts):
            parts = {}
            for number in range(bisect_right(positions, start) - 1, bisect_left(positions, start + len(turn.text))):
                begin, end = max(spans[number].first.position - start, 0), spans[number].last.position - start
                if text := turn.text[begin:end].strip():
                    parts[number] = text, divider.share(begin, end)
            if cut.overshoot_seconds(turn):  # clipping it would hide that its text is not all there
                number = next(iter(parts))
                shares[number].append((turn, {**turn.item, "start": round(turn.start - times[number], DIGITS)}))
            else:
                _share_out(turn, parts, spans, shares)
        for turn in [turn for turn in cut.turns if not turn.text]:
            if not (turn.start < turn.end and turn.start < cut.seconds and turn.end > 0):
                raise Fault("cannot_split", "stray_label")
            covered = range(max(bisect_right(times, turn.start) - 1, 0), bisect_left(times, turn.end))
            _share_out(
                turn, dict.fromkeys(covered, ("", without(custom_fields(turn.item), *self._dropped))), spans, shares
            )

        pieces = []
        for number, (first, last, _) in enumerate(spans):
            seconds = round(last.time - first.time, DIGITS)
            own = sorted(shares[number], key=lambda share: share[1]["start"])
            piece = (_clip if cut.is_plain else _clip_mix)(cut, first.time, seconds, own)
            if cut.is_plain and cut.item.get("custom"):
                old = Extent(cut.item.get("start", 0), cut.seconds, self._text)
                new = Extent(piece["start"], seconds, self._text[first.position : last.position].strip())
                fields = self._own.share(first.position, last.position)
                piece = with_fields(piece, remeasure(fields, old, new))
            pieces.append({**piece, "id": _part_id(cut.id, number, spans)})
        return pieces


def _part_id(parent_id: object, number: int, spans: list[Span]) -> str:
    label = f"part{number + 1:0{len(str(len(spans)))}}"
    return derived_id(parent_id, label, spans[number].first.time, spans[number].last.time)


def _share_out(turn: Turn, parts: dict[int, tuple[str, Item]], spans: list[Span], shares: list[list[Share]]) -> None:
    """Give each of the numbered spans its part of one supervision."""
    tiers = _divide_tiers(turn, [spans[number].first.time for number in parts][1:])
    for place, (number, (text, fields)) in enumerate(parts.items()):
        first, last, _ = spans[number]
        start, end = max(turn.start, first.time), min(turn.end, last.time)
        part = {**turn.item, "start": round(start - first.time, DIGITS), "duration": round(end - start, DIGITS)}
        if part["duration"] <= 0:
            if text:
                raise Fault("cannot_split", "instant_text")
            continue
        if len(parts) > 1:
            part |= {"id": _part_id(part.get("id"), number, spans), **({"text": text} if text else {})}
        old = Extent(turn.recording_offset + turn.start, turn.seconds, turn.text)
        part = with_fields(part, remeasure(fields, old, Extent(turn.recording_offset + start, end - start, text)))
        part = {**part, "alignment": tiers[place]} if tiers[place] else without(part, "alignment")
        shares[number].append((turn, part))


def _divide_tiers(turn: Turn, boundaries: list[float]) -> list[dict[str, list[Row]]]:
    """The alignments on each side of the boundaries, counted from the recording's start as lhotse expects."""
    tiers = turn.tiers(turn.recording_offset)
    parts: list[dict[str, list[Row]]] = [{name: [] for name in tiers} for _ in range(len(boundaries) + 1)]
    for name, rows in tiers.items():
        for row in rows:
            parts[bisect_right(boundaries, row[1] + row[2] / 2 - turn.recording_offset)][name].append(row)
    return parts


def _clip(cut: RawCut, start: float, seconds: float, shares: list[Share]) -> Item:
    start = round(cut.item.get("start", 0) + start, DIGITS)
    return {**cut.item, "start": start, "duration": seconds, "supervisions": [part for _, part in shares]}


def _clip_mix(cut: RawCut, start: float, seconds: float, shares: list[Share]) -> Item:
    """lhotse clips the tracks, and each supervision returns to the track that it came from."""
    from lhotse.cut.set import deserialize_cut

    if not cut.item.get("tracks"):
        raise Fault("cannot_split", "only_padding")
    bare = copy.deepcopy(cut.item)
    ids = {}
    for number, (leaf, _) in enumerate(leaves(bare)):
        ids[f"track {number}"], leaf["id"] = leaf["id"], f"track {number}"
        leaf.pop("supervisions", None)
    try:
        clipped = deserialize_cut(bare).truncate(offset=start, duration=seconds, preserve_id=True)
    except Exception as error:  # lhotse asserts, and its transforms import what they need
        raise Fault("cannot_split", "unclippable_mix", error=str(error)) from None
    piece: Item = clipped.to_dict()
    placed = 0
    for leaf, offset in leaves(piece):
        own = [part for turn, part in shares if f"track {turn.leaf}" == leaf["id"]]
        if own:
            leaf["supervisions"] = [{**part, "start": round(part["start"] - offset, DIGITS)} for part in own]
        leaf["id"] = ids.get(leaf["id"], leaf["id"])
        placed += len(own)
    if placed < len(shares) or abs(clipped.duration - seconds) > 1e-3:
        raise Fault("cannot_split", "between_tracks")
    if piece["type"] == "PaddingCut":  # lhotse reads none at the top level of JSON lines
        return {"tracks": [{"cut": piece, "type": "PaddingCut", "offset": 0.0}], "type": "MixedCut"}
    return piece
