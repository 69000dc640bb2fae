"""Joining short cuts with their neighbours, into one cut with one supervision."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

from preflight.repair.entries import DIGITS, NOTE_KEY, Entry, Item, derived_id, with_note
from preflight.repair.ledger import Outcome
from preflight.repair.rules import MERGEABLE_SECONDS, Rules
from preflight.repair.timings import tier_offset
from preflight.repair.words import join_texts

OVERLAP_SECONDS = 0.002  # through rounding; cuts that share more audio than this may share a word
MAX_MEMBERS = 32

# The features that lhotse can lay end to end, as it does when it mixes in noise.
JOINABLE_FEATURES = frozenset(
    {"fbank", "kaldi-fbank", "kaldifeat-fbank", "librosa-fbank", "whisper-fbank"}
    | {"spectrogram", "kaldi-spectrogram", "kaldi-log-spectrogram"}
)

# A short cut left alone is lost, so it costs more than any merge.
ALONE_COST, GOOD_CUT_COST, GAP_COST_PER_SECOND, SECOND_COST = 100.0, 1.0, 1.0, 0.01


class _Member:
    def __init__(self, row: int, entry: Entry, rules: Rules) -> None:
        self.row, self.entry = row, entry
        self.start = entry.item.get("start", 0)
        self.end = self.start + entry.seconds
        fault = rules.fault(entry)
        self.is_short = fault is not None
        usable = fault is None or (
            fault.reason in ("no_neighbour", "too_many_tokens")
            and rules.is_short(entry.seconds, *rules.size(entry.text))
            and not rules.mismatch(entry.spoken_seconds, entry.text)
        )
        self.can_merge = usable and entry.is_plain and len(entry.segments) <= 1 and _is_all_transcribed(entry)


def merge_all(
    links: dict[int, int], load: Callable[[int], Entry], rules: Rules, max_gap_seconds: float
) -> Iterator[tuple[list[int], Outcome]]:
    """The rows of each group worth merging, and the cut that replaces them."""
    seen: set[int] = set()
    for row in sorted(links.keys() - links.values()):
        run: list[_Member] = []
        next_row: int | None = row
        while next_row is not None and next_row not in seen:
            seen.add(next_row)
            member = _Member(next_row, load(next_row), rules)
            if run and not _can_follow(run[-1], member, max_gap_seconds):
                yield from _merge_run(run, rules)
                run = []
            run.append(member)
            next_row = links.get(next_row)
        yield from _merge_run(run, rules)


def _is_all_transcribed(entry: Entry) -> bool:
    """A full-span supervision must not claim audio that the cut's own supervision leaves out."""
    return all(entry.seconds - (s.end - s.start) <= MERGEABLE_SECONDS for s in entry.segments)


def _can_follow(first: _Member, second: _Member, max_gap_seconds: float) -> bool:
    if not (first.can_merge and second.can_merge and (first.is_short or second.is_short)):
        return False
    a, b = first.entry, second.entry
    if any(a.item.get(key) != b.item.get(key) for key in ("recording", "channel")):
        return False
    if len(a.segments) != len(b.segments) or len(a.spoken) != len(b.spoken):
        return False
    if not -OVERLAP_SECONDS <= second.start - first.end <= max_gap_seconds + 1e-6:
        return False
    owners = [(a.item, b.item)]
    for x, y in zip(a.segments, b.segments):
        if any(x.item.get(key) != y.item.get(key) for key in ("speaker", "language", "channel", "recording_id")):
            return False
        owners.append((x.item, y.item))
    for x_item, y_item in owners:
        ours, theirs = _custom(x_item), _custom(y_item)
        differing = [(ours.get(k), theirs.get(k)) for k in ours.keys() | theirs.keys() if ours.get(k) != theirs.get(k)]
        # Without text, custom fields are the labels. An array or a recording cannot be joined.
        if (differing and not a.spoken) or any(_is_manifest(value) for pair in differing for value in pair):
            return False
    ours, theirs = a.item.get("features") or {}, b.item.get("features") or {}
    if ours == theirs:
        return True
    same_format = all(ours.get(k) == theirs.get(k) for k in ("type", "num_features", "frame_shift", "sampling_rate"))
    return same_format and ours.get("type") in JOINABLE_FEATURES and not isinstance(a.item.get("channel"), list)


def _custom(item: Item) -> Item:
    return {name: value for name, value in (item.get("custom") or {}).items() if name != NOTE_KEY}


def _is_manifest(value: Any) -> bool:
    return isinstance(value, dict) and bool({"array", "storage_type", "sources"} & value.keys())


def _merge_run(run: list[_Member], rules: Rules) -> Iterator[tuple[list[int], Outcome]]:
    """Divide a run of neighbours so as to save the most short cuts, and then to touch the fewest good ones."""
    enough = 3 * max(rules.keep.min_cut_seconds, MERGEABLE_SECONDS if rules.keep.frames else 0)
    best: list[tuple[float, int]] = [(0.0, 0)]  # for the first n members: the cost, and where the last group starts
    for end in range(1, len(run) + 1):
        last = run[end - 1]
        choice = best[-1][0] + last.is_short * (ALONE_COST + last.entry.seconds), end - 1
        for start in range(end - 2, max(end - MAX_MEMBERS, 0) - 1, -1):
            group = run[start:end]
            good = sum([not member.is_short for member in group])
            if good > 1 or sum([member.entry.seconds for member in group if member.is_short]) > enough:
                break
            span = last.end - group[0].start
            gaps = span - sum([member.entry.seconds for member in group])
            cost = best[start][0] + GOOD_CUT_COST * good + GAP_COST_PER_SECOND * gaps + SECOND_COST * span
            if cost < choice[0] and rules.allows(_seconds(group), join_texts([m.entry.text for m in group])):
                choice = cost, start
        best.append(choice)
    end = len(run)
    while end:
        start = best[end][1]
        if end - start > 1 and (outcome := _merge(run[start:end], rules)):
            yield [member.row for member in run[start:end]], outcome
        end = start


def _shares_features(group: list[_Member]) -> bool:
    return all(member.entry.item.get("features") == group[0].entry.item.get("features") for member in group)


def _seconds(group: list[_Member]) -> float:
    if _shares_features(group):
        return round(group[-1].end - group[0].start, DIGITS)
    return round(math.fsum([member.entry.seconds for member in group]), DIGITS)


def _merge(group: list[_Member], rules: Rules) -> Outcome | None:
    entries = [member.entry for member in group]
    first, seconds, ids = entries[0].item, _seconds(group), [entry.id for entry in entries]
    label = f"merged{len(group)}"
    note: Item = {"parents": ids}
    head = {**first, "supervisions": []}
    _share_custom(head, [entry.item for entry in entries], note, "cut_custom")
    offsets = [0.0, *accumulate([entry.seconds for entry in entries[:-1]])]
    if spans_gaps := _shares_features(group):
        offsets = [member.start - group[0].start for member in group]
    if entries[0].segments:
        parts = [entry.segments[0].item for entry in entries]
        supervision = {**parts[0], "id": derived_id(parts[0].get("id"), label, ids), "start": 0.0, "duration": seconds}
        if entries[0].spoken:
            supervision["text"] = join_texts([entry.text for entry in entries])
        supervision.pop("alignment", None)
        if tiers := _join_tiers(entries, [group[0].start + offset for offset in offsets]):
            supervision["alignment"] = tiers
        _share_custom(supervision, parts, note, "supervision_custom")
        head["supervisions"] = [supervision]

    merged_id = derived_id(ids[0], label, ids)
    if spans_gaps:
        item = {**head, "id": merged_id, "duration": seconds}
    else:  # each cut has a feature matrix of its own, and none covers the gaps
        rest = [{k: v for k, v in entry.item.items() if k not in ("supervisions", "custom")} for entry in entries[1:]]
        tracks = [
            {"cut": {k: v for k, v in cut.items() if v is not None}, "type": "MonoCut", "offset": round(offset, DIGITS)}
            for cut, offset in zip([head, *rest], offsets)
        ]
        item = {"id": merged_id, "tracks": tracks, "type": "MixedCut"}
    merged = Entry(item)
    if rules.fault(merged):
        return None
    gaps = sum([second.start - first.end for first, second in zip(group, group[1:])]) if spans_gaps else 0.0
    outcome = Outcome("merged", entries, gap_seconds=gaps)
    outcome.add_kept(merged, with_note(item, **note))
    return outcome.checked()


def _share_custom(target: Item, members: list[Item], note: Item, name: str) -> None:
    """Custom fields on which the members agree stay. The others, true of one member only, move to the note."""
    customs = list(map(_custom, members))
    common = {key: value for key, value in customs[0].items() if all(key in c and c[key] == value for c in customs)}
    target.pop("custom", None)
    if common:
        target["custom"] = common
    own = [{key: value for key, value in custom.items() if key not in common} for custom in customs]
    if any(own):
        note[name] = own


def _join_tiers(entries: list[Entry], starts: list[float]) -> dict[str, list[Any]]:
    """The members' alignments, each moved to where its cut starts in the merged cut's recording."""
    tiers: dict[str, list[Any]] = {}
    for entry, start in zip(entries, starts):
        segment = entry.segments[0]
        offset = tier_offset(segment)
        shift = round(start - (segment.recording_offset if offset is None else offset), DIGITS)
        for name, rows in segment.tiers().items():
            tiers.setdefault(name, []).extend([[row[0], round(row[1] + shift, DIGITS), *row[2:]] for row in rows])
    return tiers
