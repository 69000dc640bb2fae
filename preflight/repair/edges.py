"""Moving the edges of a cut and of its supervisions until they agree with each other and with the audio."""

import copy
import math

from preflight.corpus.faults import SUPERVISION_TOLERANCE_SECONDS, Flag
from preflight.repair.cuts import DIGITS, RawCut, Turn, custom_fields
from preflight.repair.fields import is_manifest
from preflight.repair.rules import Rules

ROUNDED_SECONDS = 0.05  # edges that differ by less were only rounded differently


def fit(cut: RawCut, rules: Rules) -> RawCut:
    """The cut with the faults at its edges mended, as far as no word can be lost or gained; itself if it has none."""
    if not cut.has_duration or cut.obstacle:
        return cut
    if rules.refused(cut) & Flag.PAST_SOURCE and cut.is_plain:
        cut = _within_source(cut, rules.max_gap_seconds)
    if cut.flags & Flag.STICKS_OUT and (fault := rules.fault(cut)) and fault.reason == "supervision_outside_cut":
        cut = _around_supervisions(cut)
    if cut.flags & Flag.SHORT_SUPERVISION and cut.spoken:
        is_refused = rules.refused(cut) & Flag.SHORT_SUPERVISION
        reach = max(rules.max_gap_seconds, ROUNDED_SECONDS) if is_refused else 0 if rules.has_plan else ROUNDED_SECONDS
        if max(cut.turns[0].start, cut.seconds - cut.turns[0].end) <= reach:
            cut = filled(cut)
    return cut


def filled(cut: RawCut) -> RawCut:
    """With its one supervision as long as itself."""
    return _moved(cut, 0.0, cut.seconds, [(0.0, cut.seconds)])


def _within_source(cut: RawCut, max_gap_seconds: float) -> RawCut:
    """Ends where its audio or features do, if what lies past them is too short for a word, or is known to have none."""
    first, last = _source_span(cut)
    start, end = max(first, 0.0), min(last, cut.seconds)

    def is_whole(turn: Turn) -> bool:
        words = turn.tiers(0.0).get("word", []) if turn.tier_offset is not None else []
        is_timed = bool(words) and len(words) == len(turn.text.split())
        low, high = (words[0][1], words[-1][1] + words[-1][2]) if is_timed else (turn.start, turn.end)
        return max(start - low, high - end) <= max_gap_seconds

    if not (end > start and all(map(is_whole, cut.spoken)) and all(t.start < end and t.end > start for t in cut.turns)):
        return cut
    return _moved(cut, start, end, [(max(turn.start, start), min(turn.end, end)) for turn in cut.turns])


def _around_supervisions(cut: RawCut) -> RawCut:
    """A supervision that only just sticks out is trimmed. For one that lies mostly inside, the cut grows.

    After ``cut_into_windows``, several cuts have the same supervision, and only one of them can have most of it.
    """
    origin = cut.item.get("start", 0.0)
    if len(cut.turns) == 1 and origin > ROUNDED_SECONDS:  # its start was counted from that of the recording
        only = cut.turns[0]
        if (
            abs(only.start - origin) <= SUPERVISION_TOLERANCE_SECONDS
            and abs(only.seconds - cut.seconds) <= ROUNDED_SECONDS
        ):
            return filled(cut)
    first, last = _source_span(cut)
    has_arrays = any(map(is_manifest, custom_fields(cut.item).values()))
    may_count_from_recording = origin > 0 and all(
        origin <= t.start and t.end <= origin + cut.seconds for t in cut.turns
    )
    can_grow = cut.is_plain and math.isfinite(last) and not (has_arrays or may_count_from_recording)
    spans, start, end = [], 0.0, cut.seconds
    for turn in cut.turns:
        low, high = max(turn.start, 0.0), min(turn.end, cut.seconds)
        if high > low and (not turn.text or cut.overshoot_seconds(turn) <= ROUNDED_SECONDS):
            spans.append((low, high))
        elif (
            can_grow
            and 2 * (high - low) > turn.seconds > 0
            and max(first - turn.start, turn.end - last) <= ROUNDED_SECONDS
        ):
            spans.append((max(turn.start, first), min(turn.end, last)))
            start, end = min(start, spans[-1][0]), max(end, spans[-1][1])
        else:
            spans.append((turn.start, turn.end))
    is_same = (start, end) == (0.0, cut.seconds) and spans == [(turn.start, turn.end) for turn in cut.turns]
    return cut if is_same else _moved(cut, start, end, spans)


def _source_span(cut: RawCut) -> tuple[float, float]:
    """What both the recording and the features cover, counted from the start of the cut."""
    first, last, matrix = 0.0, cut.record.recording.duration, cut.record.features
    if matrix.num_frames:
        first, last = max(first, matrix.start), min(last, matrix.start + matrix.num_frames * matrix.frame_shift)
    return first - cut.record.start, last - cut.record.start


def _moved(cut: RawCut, start: float, end: float, spans: list[tuple[float, float]]) -> RawCut:
    """A copy with these edges, and those for its supervisions. All count from its old start."""
    item = copy.deepcopy(cut.item)
    for turn, (low, high) in zip(RawCut(item).turns, spans):
        if turn.tier_offset is not None and (start or low != turn.start):
            turn.item["alignment"] = turn.tiers(turn.recording_offset)
        turn.item["start"] = round(turn.item["start"] + low - turn.start - start, DIGITS)
        turn.item["duration"] = round(high - low, DIGITS)
    if (start, end) != (0.0, cut.seconds):
        item |= {"start": round(item.get("start", 0) + start, DIGITS), "duration": round(end - start, DIGITS)}
    return RawCut(item)
