"""What becomes of one faulty cut: its edges are moved, its supervisions parted, and what is still long is split."""

from itertools import groupby

from preflight.corpus.faults import Flag
from preflight.repair import edges, merging
from preflight.repair.cuts import DIGITS, ROUNDING_SECONDS, Fault, Item, RawCut, Turn
from preflight.repair.ledger import Made, Replacement, set_aside
from preflight.repair.partition import Point, Span
from preflight.repair.pieces import Pieces
from preflight.repair.rules import Rules
from preflight.repair.splitting import Align, split


def repair_cut(original: RawCut, rules: Rules, align: Align | None) -> Replacement | None:
    """None for a cut that turns out to need nothing."""
    cut = edges.fit(original, rules)
    resized = round(cut.seconds - original.seconds, DIGITS)
    if (fault := rules.fault(cut)) is None:
        note = {"trimmed_seconds": max(map(original.overshoot_seconds, original.turns), default=0.0)}
        return None if cut is original else Replacement("trimmed", [original], [(cut, note)], resized=resized)
    if original.obstacle:
        return set_aside(original, original.obstacle if fault.reason == "no_evidence" else fault)
    try:
        if _needs_parting(cut, fault, rules):
            parts = [made for part in _parted(cut, rules) for made in _within_limits(*part, rules, align)]
            made = merging.merge_pieces(parts, rules)
        else:
            made = _within_limits(cut, {}, rules, align)
    except Fault as obstacle:
        return set_aside(original, obstacle)
    if all("fault" in note for _, note in made):
        return set_aside(original, max(made, key=lambda pair: pair[0].words)[1]["fault"])
    return Replacement("split", [original], [(c, {"parents": [cut.id], **note}) for c, note in made], resized=resized)


def _within_limits(cut: RawCut, note: Item, rules: Rules, align: Align | None) -> Made:
    if (fault := rules.fault(cut)) is None:
        return [(cut, note)]
    # One of several supervisions can be set aside without the others.
    mismatched_part = fault.reason == "text_too_short" and len(cut.spoken) > 1
    if fault.reason == "no_evidence" or (mismatched_part and not rules.allows(cut.seconds, cut.text)):
        return split(cut, rules, align)
    return [(cut, {"fault": fault})]


def _needs_parting(cut: RawCut, fault: Fault, rules: Rules) -> bool:
    if not cut.spoken or fault.reason in ("invalid_duration", "past_source", "inconsistent"):
        return False
    if fault.reason == "supervision_outside_cut":  # the others need not go with it
        return not all(map(cut.overshoot_seconds, cut.spoken))
    return bool(rules.refused(cut) & (Flag.SEVERAL_SUPERVISIONS | Flag.SHORT_SUPERVISION))


def _parted(cut: RawCut, rules: Rules) -> Made:
    """Apart wherever the model needs them apart. Supervisions that overlap stay together, and so are set aside."""
    refused, length = rules.keep.refusals.flags, cut.text_starts[-1] - 1
    fills, reach = bool(refused & Flag.SHORT_SUPERVISION), max(rules.max_gap_seconds, edges.ROUNDED_SECONDS)
    clusters: list[list[Turn]] = []
    ends = [0.0]
    for turn in sorted(cut.turns, key=lambda turn: (turn.start, turn.end)):
        if not clusters or turn.start >= ends[-1] - ROUNDING_SECONDS:
            clusters.append([])
            ends.append(turn.end)
        clusters[-1].append(turn)
        ends[-1] = max(ends[-1], turn.end)
    if not refused & Flag.SEVERAL_SUPERVISIONS:
        runs = groupby(clusters, lambda turns: any(map(cut.overshoot_seconds, turns)))
        clusters = [[turn for turns in run for turn in turns] for _, run in runs]

    points, before, spoken = [Point(0.0, 0)], 0.0, 0
    for number, turns in enumerate([*clusters, []]):
        after, position = turns[0].start if turns else cut.seconds, min(cut.text_starts[spoken], length)
        if fills and after - before > reach:  # there is room for a word that no supervision has
            times = [before] * bool(number) + [after] * bool(turns)
        else:
            times = [(before + after) / 2] if number and turns else []
        for time in [round(round(time / cut.step) * cut.step, DIGITS) for time in times]:
            points += [Point(time, position)] if points[-1].time < time < cut.seconds - 1e-4 else []
        before, spoken = max([turn.end for turn in turns], default=0.0), spoken + sum([bool(t.text) for t in turns])

    pieces = Pieces(cut, rules.choices)
    if name := next(filter(None, map(pieces.obstacle, points[1:])), None):
        raise Fault("undividable_text", "field", name=name)
    spans = [Span(first, last, True) for first, last in zip(points, [*points[1:], Point(cut.seconds, length)])]
    made: Made = []
    for piece in map(RawCut, pieces.build(spans)):
        is_sound = len(piece.turns) == len(piece.spoken) == 1 and not piece.flags & Flag.STICKS_OUT
        made.append((edges.filled(piece) if fills and is_sound else piece, {"split_by": "supervisions"}))
    return made
