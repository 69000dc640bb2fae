"""Splitting one long cut by the best evidence that it has."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from itertools import accumulate

from preflight.corpus.faults import Flag
from preflight.errors import InputError
from preflight.repair import edges
from preflight.repair.cuts import DIGITS, ROUNDING_SECONDS, Fault, RawCut, Turn
from preflight.repair.ledger import Made
from preflight.repair.partition import Point, Span, partition
from preflight.repair.pieces import Pieces
from preflight.repair.rules import Rules
from preflight.repair.timings import WORD_TIERS, Boundaries, from_timings
from preflight.units import format_seconds

Align = Callable[[RawCut, Turn], Boundaries]  # or it raises a Fault

MARGIN_SECONDS = 0.25  # of a long pause stay with the speech beside it
PAUSE_SECONDS = 0.15  # a pause this long halves the cost of splitting
PUNCTUATION_COSTS = (0.0, 0.35, 0.7)
OFF_CENTRE_COST, TIGHT_COST = 0.2, 1.0
MAX_WINDOWS = 1_000_000

# A supervision is split whole or set aside whole, unless a short passage would cost a long recording.
SALVAGE_MIN_PIECES, SALVAGE_MAX_LOSS = 4, 0.25


def split(cut: RawCut, rules: Rules, align: Align | None) -> Made:
    try:
        return _Splitter(cut, rules).run(align)
    except Fault as fault:
        return [(cut, {"fault": fault})]


class _Splitter:
    def __init__(self, cut: RawCut, rules: Rules) -> None:
        self.cut, self.rules, self.starts = cut, rules, cut.text_starts
        self.text = " ".join([turn.text for turn in cut.spoken])
        self.boundaries: dict[int, Boundaries] = {}
        self.faults: dict[int, Fault] = {}
        self.pieces = Pieces(cut, rules.choices)
        self.obstacles: dict[Point, str] = {}
        self.long = {n for n, turn in enumerate(cut.spoken) if rules.is_long(turn.seconds, rules.size(turn.text)[0])}

    def run(self, align: Align | None) -> Made:
        spans = self._spans(align) if self.cut.spoken else _windows(self.cut, self.rules)
        for span in () if self.cut.spoken else spans[1:]:
            if name := self.pieces.obstacle(span.first):
                raise Fault("undividable_text", "field", name=name)
        if not any(span.kept for span in spans):
            raise self._fault(spans[0], self.cut)
        made: Made = []
        for span, piece in zip(spans, map(RawCut, self.pieces.build(spans))):
            piece = edges.fit(piece, self.rules) if span.kept and not piece.flags & Flag.PAST_SOURCE else piece
            fault = self.rules.fault(piece) if span.kept else self._fault(span, piece)
            made.append((piece, {"fault": fault} if fault else {"split_by": self._source(span)}))
        return made

    def _spans(self, align: Align | None) -> list[Span]:
        blocked = {number: name for number in self.long if (name := self.pieces.blocks_all(number))}
        self.faults |= {number: Fault("undividable_text", "field", name=name) for number, name in blocked.items()}
        for number in self.long.difference(blocked):
            turn = self.cut.spoken[number]
            if mismatch := self.rules.mismatch(turn.seconds, turn.text):
                self.faults[number] = mismatch
            if not mismatch or mismatch.reason == "text_too_long":  # word times prove that fast speech is real
                self.boundaries[number] = from_timings(turn)
        spans = self._choose()
        if align and (troubled := sorted(self.long.difference(blocked) & self._lost_seconds(spans).keys())):
            for number in troubled:
                try:
                    self.boundaries[number] = align(self.cut, self.cut.spoken[number])
                    self.faults[number] = Fault("poor_alignment", "unreliable_passage")
                except Fault as fault:
                    self.faults[number] = fault
            spans = self._choose()
        while hopeless := [n for n, lost in self._lost_seconds(spans).items() if self._gives_up(n, lost)]:
            self.boundaries |= dict.fromkeys(hopeless, Boundaries())
            spans = self._choose()
        return spans

    def _gives_up(self, number: int, lost_seconds: float) -> bool:
        seconds = self.cut.spoken[number].seconds
        worth_it = seconds > SALVAGE_MIN_PIECES * self.rules.keep.max_cut_seconds
        has_pauses = number in self.boundaries and bool(self.boundaries[number].pauses)
        return has_pauses and not (worth_it and lost_seconds <= SALVAGE_MAX_LOSS * seconds)

    def _choose(self) -> list[Span]:
        spans = self._partition(tight=False)
        if self._lost_seconds(spans):
            for number, turn in enumerate(self.cut.spoken):
                if number not in self.long and number not in self.boundaries:
                    self.boundaries[number] = from_timings(turn)
            spans = self._partition(tight=True)
        return spans

    def _partition(self, tight: bool) -> list[Span]:
        points = [Point(0.0, 0)]
        for point in sorted(self._points(tight)):
            if name := self.pieces.obstacle(point):
                self.obstacles[point] = name
            elif points[-1].time < point.time < self.cut.seconds - 1e-4 and point.position >= points[-1].position:
                points.append(point)
        points.append(Point(self.cut.seconds, len(self.text)))
        doubtful = [passage for found in self.boundaries.values() for passage in found.doubtful]
        for spare_tokens in (0, 1, 2, 4, 8, 16):  # the path's token counts are estimates
            spans = partition(points, self.text, doubtful, self.rules, spare_tokens)
            sizes = [(round(s.last.time - s.first.time, DIGITS), self._text(s)) for s in spans if s.kept]
            if all(self.rules.allows(*size) for size in sizes):
                break
        return spans

    def _points(self, tight: bool) -> Iterator[Point]:
        spoken = self.cut.spoken
        ends = [0.0, *accumulate([turn.end for turn in spoken], max)]
        starts = [*[turn.start for turn in spoken], self.cut.seconds]
        for number, (start, end) in enumerate(zip(ends, starts)):
            if end >= start - ROUNDING_SECONDS:
                is_edge = number in (0, len(spoken))
                for time, cost in self._times(start, end, tight, is_edge):
                    on_frame = _on_grid(time, self.cut.step)
                    time = on_frame if start <= on_frame <= end else _on_grid(time, self.cut.sample_step)
                    yield Point(time, min(self.starts[number], len(self.text)), cost)
        for number, found in self.boundaries.items():
            turn = spoken[number]
            # Where speakers overlap, a pause of one is no pause.
            earliest, latest = max(turn.start, ends[number]), min(turn.end, starts[number + 1])
            for start, end, position, punctuation in found.pauses:
                base = PUNCTUATION_COSTS[punctuation] + PAUSE_SECONDS / (PAUSE_SECONDS + max(end - start, 0.0))
                for time, cost in self._times(start, end, tight, position in (0, len(turn.text))):
                    time = _on_grid(time, self.cut.step)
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
                turn = self.cut.spoken[number]
                seconds = min(turn.end, span.last.time) - max(turn.start, span.first.time)
                lost[number] = lost.get(number, 0.0) + seconds
        return lost

    def _source(self, span: Span) -> str:
        ends = [point for point in (span.first, span.last) if point.inside]
        between = "supervisions" if self.cut.spoken else "windows"
        return self.boundaries[bisect_right(self.starts, ends[0].position) - 1].source if ends else between

    def _fault(self, span: Span, piece: RawCut) -> Fault:
        if not self.cut.spoken:
            return Fault("cannot_split", "remainder")
        seconds, (tokens, repeats) = span.last.time - span.first.time, self.rules.size(self._text(span))
        if not (numbers := self._numbers(span)):
            return Fault("no_text", "length", seconds=seconds)
        if known := [self.faults[number] for number in numbers if number in self.faults]:
            return known[0]
        inside = [name for point, name in self.obstacles.items() if span.first.time < point.time < span.last.time]
        if inside and set(inside).isdisjoint(WORD_TIERS):
            return Fault("undividable_text", "field", name=inside[0])
        if self.rules.keep.frames and not self.rules.keep.frames.allows(seconds, tokens, repeats):
            return Fault("too_many_tokens", "size", seconds=seconds, tokens=tokens)
        if self.long.isdisjoint(numbers) and self.rules.is_long(seconds, tokens):  # word times would not help
            return Fault("cannot_split", "overlap")
        return self.rules.fault(piece) or Fault("cannot_split")


def _on_grid(time: float, step: float) -> float:
    return round(round(time / step) * step, DIGITS)


def _windows(cut: RawCut, rules: Rules) -> list[Span]:
    """Equal windows, on the grid of the features. If those would be too short, full ones and a remainder."""
    keep, step = rules.keep, cut.step
    longest = max(math.floor(keep.max_cut_seconds / step + 1e-6), 1)
    total = cut.seconds / step
    count = math.ceil(total / longest - 1e-9)
    if count > MAX_WINDOWS:
        raise InputError(
            f'Cut "{cut.id}" lasts {format_seconds(cut.seconds)}, over the limit of {MAX_WINDOWS:,} windows '
            "for one cut. Check that its duration is in seconds."
        )
    even = math.floor(total / count) * step >= keep.min_cut_seconds
    marks = [math.ceil(total * number / count - 1e-6) if even else longest * number for number in range(count)]
    points = [*[Point(round(mark * step, DIGITS), 0) for mark in marks], Point(cut.seconds, 0)]
    return [Span(a, b, rules.allows(round(b.time - a.time, DIGITS), "")) for a, b in zip(points, points[1:])]
