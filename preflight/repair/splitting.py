"""Splitting one long cut by the best evidence that it has."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from itertools import accumulate

from preflight.errors import InputError
from preflight.repair.entries import DIGITS, Entry, Segment, with_note
from preflight.repair.ledger import Outcome, custom_names, set_aside
from preflight.repair.partition import Point, Span, partition
from preflight.repair.pieces import Unsplittable, build_pieces, text_starts
from preflight.repair.rules import Fault, Rules
from preflight.repair.timings import OVERLAP_SECONDS, Evidence, from_timings
from preflight.units import format_seconds

Align = Callable[[Entry, Segment], Evidence | Fault]

MARGIN_SECONDS = 0.25  # of a long pause stay with the speech beside it
PAUSE_SECONDS = 0.15  # a pause this long halves the cost of splitting
PUNCTUATION_COSTS = (0.0, 0.35, 0.7)
OFF_CENTRE_COST, TIGHT_COST = 0.2, 1.0
MAX_WINDOWS = 1_000_000

# A supervision is split whole or set aside whole, unless a short passage would cost a long recording.
SALVAGE_MIN_PIECES, SALVAGE_MAX_LOSS = 4, 0.25


def split(entry: Entry, rules: Rules, align: Align | None) -> Outcome:
    try:
        if not entry.spoken:
            remainder = Fault("cannot_split", "what is left after the last window is too short")
            return _outcome(entry, _windows(entry, rules), rules, lambda _: "windows", lambda _: remainder)
        return _Splitter(entry, rules).run(align)
    except Unsplittable as cause:
        return set_aside(entry, Fault("cannot_split", str(cause)))


class _Splitter:
    def __init__(self, entry: Entry, rules: Rules) -> None:
        self.entry, self.rules = entry, rules
        self.text = " ".join([segment.text for segment in entry.spoken])
        self.starts = text_starts(entry)
        self.evidence: dict[int, Evidence] = {}
        self.faults: dict[int, Fault] = {}
        tokens, _ = rules.count([segment.text for segment in entry.spoken])
        self.long = {
            number for number, s in enumerate(entry.spoken) if rules.is_long(s.end - s.start, int(tokens[number]))
        }

    def run(self, align: Align | None) -> Outcome:
        spoken = self.entry.spoken
        for number in self.long:
            segment = spoken[number]
            if mismatch := self.rules.mismatch(segment.end - segment.start, segment.text):
                self.faults[number] = mismatch
            if not mismatch or mismatch.reason == "text_too_long":  # word times prove that fast speech is real
                self.evidence[number] = from_timings(segment)
        spans = self._choose()
        if align and (troubled := sorted(self.long & self._lost_seconds(spans).keys())):
            for number in troubled:
                found = align(self.entry, spoken[number])
                if isinstance(found, Fault):
                    self.faults[number] = found
                else:
                    self.evidence[number] = found
                    self.faults[number] = Fault("poor_alignment", "no reliable word boundary in a passage")
            spans = self._choose()
        while hopeless := [
            number for number, lost in self._lost_seconds(spans).items() if self._gives_up(number, lost)
        ]:
            for number in hopeless:
                self.evidence[number] = Evidence("")
            spans = self._choose()
        return _outcome(self.entry, spans, self.rules, self._source, self._fault)

    def _gives_up(self, number: int, lost_seconds: float) -> bool:
        segment = self.entry.spoken[number]
        seconds = segment.end - segment.start
        worth_it = seconds > SALVAGE_MIN_PIECES * self.rules.keep.max_cut_seconds
        has_evidence = number in self.evidence and bool(self.evidence[number].pauses)
        return has_evidence and not (worth_it and lost_seconds <= SALVAGE_MAX_LOSS * seconds)

    def _choose(self) -> list[Span]:
        spans = self._partition(tight=False)
        if self._lost_seconds(spans):
            for number, segment in enumerate(self.entry.spoken):
                if number not in self.long and number not in self.evidence:
                    self.evidence[number] = from_timings(segment)
            spans = self._partition(tight=True)
        return spans

    def _partition(self, tight: bool) -> list[Span]:
        points = [Point(0.0, 0)]
        for point in sorted(self._points(tight)):
            if points[-1].time < point.time < self.entry.seconds - 1e-4 and point.position >= points[-1].position:
                points.append(point)
        points.append(Point(self.entry.seconds, len(self.text)))
        doubtful = [passage for evidence in self.evidence.values() for passage in evidence.doubtful]
        for spare_tokens in (0, 1, 2, 4, 8, 16):  # the path's token counts are estimates
            spans = partition(points, self.text, doubtful, self.rules, spare_tokens)
            sizes = [(round(s.last.time - s.first.time, DIGITS), self._text(s)) for s in spans if s.kept]
            if all(self.rules.allows(*size) for size in sizes):
                break
        return spans

    def _points(self, tight: bool) -> Iterator[Point]:
        spoken = self.entry.spoken
        ends = [0.0, *accumulate([segment.end for segment in spoken], max)]
        starts = [*[segment.start for segment in spoken], self.entry.seconds]
        for number, (start, end) in enumerate(zip(ends, starts)):
            if end >= start - OVERLAP_SECONDS:
                is_edge = number in (0, len(spoken))
                for time, cost in self._times(start, end, tight, is_edge):
                    on_frame = self._on_grid(time, self.entry.frame_shift)
                    time = on_frame if start <= on_frame <= end else self._on_grid(time, 0.0)
                    yield Point(time, min(self.starts[number], len(self.text)), cost)
        for number, evidence in self.evidence.items():
            segment = spoken[number]
            # Where speakers overlap, a pause of one is no pause.
            earliest, latest = max(segment.start, ends[number]), min(segment.end, starts[number + 1])
            for start, end, position, punctuation in evidence.pauses:
                base = PUNCTUATION_COSTS[punctuation] + PAUSE_SECONDS / (PAUSE_SECONDS + max(end - start, 0.0))
                for time, cost in self._times(start, end, tight, position in (0, len(segment.text))):
                    time = self._on_grid(time, self.entry.frame_shift)
                    if earliest < time < latest:
                        yield Point(time, self.starts[number] + position, base + cost, True)

    def _times(self, start: float, end: float, tight: bool, is_edge: bool) -> list[tuple[float, float]]:
        """Moments in a pause at which to split, each with its cost."""
        times = [] if is_edge else [((start + end) / 2, 0.0)]
        if end - start > 4 * MARGIN_SECONDS:
            times += [(start + MARGIN_SECONDS, OFF_CENTRE_COST), (end - MARGIN_SECONDS, OFF_CENTRE_COST)]
        if tight and end > start:
            shortest = self.rules.keep.min_cut_seconds
            reaches = [reach for reach in (0.0, shortest / 2, shortest) if reach < end - start]
            times += [(time, TIGHT_COST) for reach in reaches for time in (start + reach, end - reach)]
        return times

    def _on_grid(self, time: float, step: float) -> float:
        step = step or 1 / (self.entry.sampling_rate or 16000)
        return round(round(time / step) * step, DIGITS)

    def _text(self, span: Span) -> str:
        return self.text[span.first.position : span.last.position].strip()

    def _numbers(self, span: Span) -> list[int]:
        """The supervisions that have words in a span."""
        first, last = span.first.position, span.last.position
        numbers = range(bisect_right(self.starts, first) - 1, bisect_left(self.starts, last))
        return [n for n in numbers if self.text[max(first, self.starts[n]) : min(last, self.starts[n + 1])].strip()]

    def _lost_seconds(self, spans: list[Span]) -> dict[int, float]:
        lost: dict[int, float] = {}
        for span in spans:
            for number in () if span.kept else self._numbers(span):
                segment = self.entry.spoken[number]
                seconds = min(segment.end, span.last.time) - max(segment.start, span.first.time)
                lost[number] = lost.get(number, 0.0) + seconds
        return lost

    def _source(self, span: Span) -> str:
        ends = [point for point in (span.first, span.last) if point.inside]
        return self.evidence[bisect_right(self.starts, ends[0].position) - 1].source if ends else "supervisions"

    def _fault(self, span: Span) -> Fault | None:
        numbers = self._numbers(span)
        if not numbers:
            return Fault("no_text", format_seconds(span.last.time - span.first.time))
        if known := [self.faults[number] for number in numbers if number in self.faults]:
            return known[0]
        seconds, (tokens, repeats) = span.last.time - span.first.time, self.rules.size(self._text(span))
        if self.rules.keep.frames and not self.rules.keep.frames.allows(seconds, tokens, repeats):
            return Fault("too_many_tokens", f"{format_seconds(seconds)}, {tokens:,} tokens")
        if self.long.isdisjoint(numbers) and self.rules.is_long(seconds, tokens):  # word times would not help
            return Fault("cannot_split", "its supervisions overlap, or are too short to stand alone")
        return None


def _windows(entry: Entry, rules: Rules) -> list[Span]:
    """Equal windows, on the grid of the features. If those would be too short, full ones and a remainder."""
    keep = rules.keep
    step = entry.frame_shift or 1 / (entry.sampling_rate or 16000)
    longest = max(math.floor(keep.max_cut_seconds / step + 1e-6), 1)
    total = entry.seconds / step
    count = math.ceil(total / longest - 1e-9)
    if count > MAX_WINDOWS:
        raise InputError(
            f'Cut "{entry.id}" lasts {format_seconds(entry.seconds)}, over the limit of {MAX_WINDOWS:,} windows '
            "for one cut. Check that its duration is in seconds."
        )
    even = math.floor(total / count) * step >= keep.min_cut_seconds
    marks = [math.ceil(total * number / count - 1e-6) if even else longest * number for number in range(count)]
    points = [*[Point(round(mark * step, DIGITS), 0) for mark in marks], Point(entry.seconds, 0)]
    return [Span(a, b, rules.allows(round(b.time - a.time, DIGITS), "")) for a, b in zip(points, points[1:])]


def _outcome(
    entry: Entry,
    spans: list[Span],
    rules: Rules,
    source_of: Callable[[Span], str],
    fault_of: Callable[[Span], Fault | None],
) -> Outcome:
    unsplit = Fault("cannot_split")
    if not any(span.kept for span in spans):
        return set_aside(entry, fault_of(spans[0]) or rules.fault(entry) or unsplit)
    outcome = Outcome("split", [entry], copied_fields=custom_names(entry))
    for span, item in zip(spans, build_pieces(entry, spans)):
        piece = Entry(item)
        fault = rules.fault(piece) if span.kept else fault_of(span) or rules.fault(piece) or unsplit
        if fault:
            outcome.add_aside(piece, fault, parents=[entry.id])
        else:
            source = source_of(span)
            outcome.add_kept(piece, with_note(item, parents=[entry.id], split_by=source))
            outcome.sources.add(source)
    return outcome.checked()
