"""Joining short cuts with their neighbours, into one cut with one supervision."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate

from preflight.repair import edges, fields
from preflight.repair.cuts import DIGITS, Item, RawCut, Row, custom_fields, derived_id, with_fields, without
from preflight.repair.ledger import Made, Replacement
from preflight.repair.rules import MERGEABLE_SECONDS, Rules
from preflight.repair.words import join_texts

MAX_MEMBERS = 32

# The features that lhotse can lay end to end, as it does when it mixes in noise.
JOINABLE_FEATURES = frozenset(
    {"fbank", "kaldi-fbank", "kaldifeat-fbank", "librosa-fbank", "whisper-fbank"}
    | {"spectrogram", "kaldi-spectrogram", "kaldi-log-spectrogram"}
)

# A short cut left alone is lost, so it costs more than any merge.
ALONE_COST, GOOD_CUT_COST, GAP_COST_PER_SECOND, SECOND_COST = 100.0, 1.0, 1.0, 0.01


class _Member:
    def __init__(self, row: int, cut: RawCut, rules: Rules) -> None:
        fitted = edges.fit(cut, rules)
        cut = fitted if fitted.seconds == cut.seconds else cut
        self.row, self.cut = row, cut
        self.start = cut.item.get("start", 0)
        self.end = self.start + cut.seconds
        fault = rules.fault(cut)
        fault = None if fault and fault.reason == "short_supervision" else fault  # a merged one spans its cut
        self.is_short = fault is not None
        usable = fault is None or (
            fault.reason in ("no_neighbour", "too_many_tokens")
            and rules.is_short(rules.traits(cut))
            and not rules.mismatch(cut.spoken_seconds, cut.text)
        )
        # A full-span supervision must not claim audio that the cut's own supervision leaves out.
        is_covered = all(cut.seconds - turn.seconds <= MERGEABLE_SECONDS for turn in cut.turns)
        self.can_merge = usable and cut.is_plain and not cut.obstacle and len(cut.turns) <= 1 and is_covered


_Merged = tuple[list[_Member], RawCut, Item]  # the members, the cut made of them, and its note


def merge_all(
    links: dict[int, int], load: Callable[[int], RawCut], rules: Rules
) -> Iterator[tuple[list[int], Replacement]]:
    """The rows of each group worth merging, and the cut that replaces them."""
    for group, merged, note in _merge_linked(links, load, rules):
        gaps = sum([b.start - a.end for a, b in zip(group, group[1:])]) if merged.is_plain else 0.0
        yield [m.row for m in group], Replacement("merged", [m.cut for m in group], [(merged, note)], gaps)


def merge_pieces(pieces: Made, rules: Rules) -> Made:
    """The consecutive pieces of one cut, with those that are too short merged again."""
    result = dict(enumerate(pieces))
    for group, merged, note in _merge_linked({n - 1: n for n in range(1, len(pieces))}, lambda n: pieces[n][0], rules):
        result[group[0].row] = merged, {**without(note, "parents"), "split_by": "supervisions"}
        for member in group[1:]:
            del result[member.row]
    return list(result.values())


def _merge_linked(links: dict[int, int], load: Callable[[int], RawCut], rules: Rules) -> Iterator[_Merged]:
    seen: set[int] = set()
    for row in sorted(links.keys() - links.values()):
        run: list[_Member] = []
        next_row: int | None = row
        while next_row is not None and next_row not in seen:
            seen.add(next_row)
            member = _Member(next_row, load(next_row), rules)
            if run and not _can_follow(run[-1], member, rules):
                yield from _merge_run(run, rules)
                run = []
            run.append(member)
            next_row = links.get(next_row)
        yield from _merge_run(run, rules)


def _can_follow(first: _Member, second: _Member, rules: Rules) -> bool:
    if not (first.can_merge and second.can_merge and (first.is_short or second.is_short)):
        return False
    a, b = first.cut, second.cut
    if any(a.item.get(key) != b.item.get(key) for key in ("recording", "channel")):
        return False
    if len(a.turns) != len(b.turns) or len(a.spoken) != len(b.spoken):
        return False
    for x, y in zip(a.turns, b.turns):
        if any(x.item.get(key) != y.item.get(key) for key in ("speaker", "language", "channel", "recording_id")):
            return False
    try:
        for owners in [(a.item, b.item), *[(x.item, y.item) for x, y in zip(a.turns, b.turns)]]:
            _join_fields(owners, [first, second], rules)
    except fields.Unjoinable:
        return False
    ours, theirs = a.item.get("features") or {}, b.item.get("features") or {}
    if ours == theirs:
        return True
    same_format = all(ours.get(k) == theirs.get(k) for k in ("type", "num_features", "frame_shift", "sampling_rate"))
    return same_format and ours.get("type") in JOINABLE_FEATURES and not isinstance(a.item.get("channel"), list)


def _merge_run(run: list[_Member], rules: Rules) -> Iterator[_Merged]:
    """Divide a run of neighbours so as to save the most short cuts, and then to touch the fewest good ones."""
    enough = 3 * max(rules.keep.min_cut_seconds, MERGEABLE_SECONDS if rules.keep.frames else 0)
    best: list[tuple[float, int]] = [(0.0, 0)]  # for the first n members: the cost, and where the last group starts
    for end in range(1, len(run) + 1):
        last = run[end - 1]
        choice = best[-1][0] + last.is_short * (ALONE_COST + last.cut.seconds), end - 1
        for start in range(end - 2, max(end - MAX_MEMBERS, 0) - 1, -1):
            group = run[start:end]
            good = sum([not member.is_short for member in group])
            if good > 1 or sum([member.cut.seconds for member in group if member.is_short]) > enough:
                break
            span = last.end - group[0].start
            gaps = span - sum([member.cut.seconds for member in group])
            cost = best[start][0] + GOOD_CUT_COST * good + GAP_COST_PER_SECOND * gaps + SECOND_COST * span
            if cost < choice[0] and rules.allows(_seconds(group), join_texts([m.cut.text for m in group])):
                choice = cost, start
        best.append(choice)
    end = len(run)
    while end:
        start = best[end][1]
        with suppress(fields.Unjoinable):  # each pair could be joined, but not all of them at once
            if end - start > 1 and (merged := _merge(run[start:end], rules)):
                yield merged
        end = start


def _shares_features(group: list[_Member]) -> bool:
    return all(member.cut.item.get("features") == group[0].cut.item.get("features") for member in group)


def _seconds(group: list[_Member]) -> float:
    if _shares_features(group):
        return round(group[-1].end - group[0].start, DIGITS)
    return round(math.fsum([member.cut.seconds for member in group]), DIGITS)


def _merge(group: list[_Member], rules: Rules) -> _Merged | None:
    cuts = [member.cut for member in group]
    first, seconds, ids = cuts[0].item, _seconds(group), [cut.id for cut in cuts]
    label = f"merged{len(group)}"
    note: Item = {"parents": ids}

    def with_joined_fields(target: Item, owners: list[Item], name: str) -> Item:
        joined, own = _join_fields(owners, group, rules)
        note.update({name: own} if any(own) else {})
        return with_fields(target, joined)

    head = with_joined_fields({**first, "supervisions": []}, [cut.item for cut in cuts], "cut_custom")
    offsets = [0.0, *accumulate([cut.seconds for cut in cuts[:-1]])]
    if spans_gaps := _shares_features(group):
        offsets = [member.start - group[0].start for member in group]
    if cuts[0].turns:
        parts = [cut.turns[0].item for cut in cuts]
        supervision = {**parts[0], "id": derived_id(parts[0].get("id"), label, ids), "start": 0.0, "duration": seconds}
        if cuts[0].spoken:
            supervision["text"] = join_texts([cut.text for cut in cuts])
        supervision.pop("alignment", None)
        if tiers := _join_tiers(cuts, [group[0].start + offset for offset in offsets]):
            supervision["alignment"] = tiers
        head["supervisions"] = [with_joined_fields(supervision, parts, "supervision_custom")]

    merged_id = derived_id(ids[0], label, ids)
    if spans_gaps:
        item = {**head, "id": merged_id, "duration": seconds}
    else:  # each cut has a feature matrix of its own, and none covers the gaps
        rest = [without(cut.item, "supervisions", "custom") for cut in cuts[1:]]
        tracks = [
            {"cut": {k: v for k, v in cut.items() if v is not None}, "type": "MonoCut", "offset": round(offset, DIGITS)}
            for cut, offset in zip([head, *rest], offsets)
        ]
        item = {"id": merged_id, "tracks": tracks, "type": "MixedCut"}
    merged = RawCut(item)
    return None if rules.fault(merged) else (group, merged, note)


def _join_fields(owners: Sequence[Item], group: list[_Member], rules: Rules) -> tuple[Item, list[Item]]:
    extents = [fields.Extent(member.start, member.cut.seconds, member.cut.text) for member in group]
    merged = fields.Extent(group[0].start, _seconds(group), join_texts([extent.text for extent in extents]))
    return fields.join(list(map(custom_fields, owners)), extents, merged, rules.choices)


def _join_tiers(cuts: list[RawCut], starts: list[float]) -> dict[str, list[Row]]:
    """The members' alignments, each moved to where its cut starts in the merged cut's recording."""
    tiers: dict[str, list[Row]] = {}
    for cut, start in zip(cuts, starts):
        for name, rows in cut.turns[0].tiers(start).items():
            tiers.setdefault(name, []).extend(rows)
    return tiers
