"""Building the cuts that a long cut is split into."""

import copy
from bisect import bisect_left, bisect_right

from preflight.repair.cuts import DIGITS, Fault, Item, RawCut, Row, Turn, derived_id, leaves, without
from preflight.repair.partition import Span

Share = tuple[Turn, Item]  # a supervision of the parent, and a piece's part of it


def build_pieces(cut: RawCut, spans: list[Span]) -> list[Item]:
    """A cut for each span. It points at the parent's audio and features, which stay where they are."""
    shares: list[list[Share]] = [[] for _ in spans]
    positions = [span.first.position for span in spans]
    times = [span.first.time for span in spans]
    for turn, start in zip(cut.spoken, cut.text_starts):
        texts = {}
        for number in range(bisect_right(positions, start) - 1, bisect_left(positions, start + len(turn.text))):
            first, last, _ = spans[number]
            if text := turn.text[max(first.position - start, 0) : last.position - start].strip():
                texts[number] = text
        _share_out(turn, texts, spans, shares)
    for turn in cut.turns:
        if not turn.text:
            if not (turn.start < turn.end and turn.start < cut.seconds and turn.end > 0):
                raise Fault("cannot_split", "stray_label")
            covered = range(max(bisect_right(times, turn.start) - 1, 0), bisect_left(times, turn.end))
            _share_out(turn, dict.fromkeys(covered, ""), spans, shares)

    pieces = []
    for number, (first, last, _) in enumerate(spans):
        seconds = round(last.time - first.time, DIGITS)
        own = sorted(shares[number], key=lambda share: share[1]["start"])
        piece = (_clip if cut.is_plain else _clip_mix)(cut, first.time, seconds, own)
        pieces.append({**piece, "id": _part_id(cut.id, number, spans)})
    return pieces


def _part_id(parent_id: object, number: int, spans: list[Span]) -> str:
    label = f"part{number + 1:0{len(str(len(spans)))}}"
    return derived_id(parent_id, label, spans[number].first.time, spans[number].last.time)


def _share_out(turn: Turn, texts: dict[int, str], spans: list[Span], shares: list[list[Share]]) -> None:
    """Give each of the numbered spans its part of one supervision."""
    tiers = _divide_tiers(turn, [spans[number].first.time for number in texts][1:])
    for place, (number, text) in enumerate(texts.items()):
        first, last, _ = spans[number]
        start, end = max(turn.start, first.time), min(turn.end, last.time)
        part = {**turn.item, "start": round(start - first.time, DIGITS), "duration": round(end - start, DIGITS)}
        if part["duration"] <= 0:
            if text:
                raise Fault("cannot_split", "instant_text")
            continue
        if len(texts) > 1:
            part |= {"id": _part_id(part.get("id"), number, spans), **({"text": text} if text else {})}
        shares[number].append(
            (turn, {**part, "alignment": tiers[place]} if tiers[place] else without(part, "alignment"))
        )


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
