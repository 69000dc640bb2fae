"""The account of a repair: cuts, seconds and words in, out and set aside."""

from __future__ import annotations

from collections import Counter
from dataclasses import InitVar, dataclass, field
from typing import Any

from msgspec import Struct

from preflight.corpus.findings import EXAMPLES
from preflight.errors import PreflightError
from preflight.planning.keep import KeepRule
from preflight.repair.entries import NOTE_KEY, Entry, Item, leaves, to_line, with_note
from preflight.repair.rules import REASONS, Fault

SECONDS_TOLERANCE = 1e-3  # for each cut made; lhotse rounds the tracks of a mix to samples
MAX_FIELD_NAMES = 20


class Unbalanced(PreflightError):
    """A repair would lose or double something."""

    exit_code = 1

    def __str__(self) -> str:
        return f"The ledger does not balance: {self.args[0]}. Nothing was written. Please report this as a bug."


class Tally(Struct, frozen=True):
    cuts: int = 0
    seconds: float = 0.0
    words: int = 0

    def __add__(self, other: Tally) -> Tally:
        return Tally(self.cuts + other.cuts, self.seconds + other.seconds, self.words + other.words)

    def __sub__(self, other: Tally) -> Tally:
        return Tally(self.cuts - other.cuts, self.seconds - other.seconds, self.words - other.words)


def tally(entry: Entry) -> Tally:
    return Tally(1, entry.seconds if entry.has_duration else 0.0, entry.words)


@dataclass
class Outcome:
    """What takes the place of one cut, or of several that were merged."""

    action: str  # split, merged, trimmed or set_aside
    parents: InitVar[list[Entry]]
    gap_seconds: float = 0.0  # between merged cuts
    copied_fields: set[str] = field(default_factory=set)
    sources: set[str] = field(default_factory=set)
    kept_lines: list[bytes] = field(default_factory=list)
    aside_lines: list[bytes] = field(default_factory=list)
    kept: Tally = Tally()
    aside: list[tuple[str, Fault, Tally]] = field(default_factory=list)

    def __post_init__(self, parents: list[Entry]) -> None:
        self.id = parents[0].id
        self.taken = sum(map(tally, parents), Tally())
        self._text_in = "".join(map(_characters, parents))
        self._text_out: list[str] = []
        self._has_order = all(a.end <= b.start for entry in parents for a, b in zip(entry.spoken, entry.spoken[1:]))

    def add_kept(self, entry: Entry, item: Item) -> None:
        self.kept_lines.append(to_line(item))
        self.kept += tally(entry)
        self._text_out.append(_characters(entry))

    def add_aside(self, entry: Entry, fault: Fault, **note: Any) -> None:
        self.aside_lines.append(to_line(with_note(entry.item, **note, reason=fault.reason, detail=fault.detail)))
        self.aside.append((entry.id, fault, tally(entry)))
        self._text_out.append(_characters(entry))

    def checked(self) -> Outcome:
        """Every character of the text is still there, once and in order, and so is every second."""
        made = sum([size for _, _, size in self.aside], self.kept)
        arrange: Any = str if self._has_order else sorted  # neither of two overlapping speakers comes first
        if arrange("".join(self._text_out)) != arrange(self._text_in) or made.words != self.taken.words:
            raise Unbalanced(f'the text of cut "{self.id}" would change')
        if abs(made.seconds - self.gap_seconds - self.taken.seconds) > SECONDS_TOLERANCE * made.cuts:
            raise Unbalanced(f'{self.taken.seconds} s of cut "{self.id}" would become {made.seconds} s')
        self._text_in, self._text_out = "", []
        return self


def _characters(entry: Entry) -> str:
    return "".join([word for segment in entry.spoken for word in segment.text.split()])


def set_aside(entry: Entry, fault: Fault) -> Outcome:
    outcome = Outcome("set_aside", [entry])
    outcome.add_aside(entry, fault)
    return outcome.checked()


def custom_names(entry: Entry) -> set[str]:
    """The custom fields that hold text or lists, which may describe the whole cut and no piece of it."""
    owners = [*[leaf for leaf, _ in leaves(entry.item)], *[segment.item for segment in entry.segments]]
    return {
        name
        for owner in owners
        for name, value in (owner.get("custom") or {}).items()
        if name != NOTE_KEY and (isinstance(value, list) or (isinstance(value, str) and len(value) > 30))
    }


class Change(Struct, frozen=True):
    before: Tally = Tally()
    after: Tally = Tally()  # in the output; parts that were set aside count under their reasons


class Reason(Struct, frozen=True):
    reason: str
    summary: str
    size: Tally
    examples: tuple[tuple[str, str], ...]  # the first few ids, each with its detail


class FixResult(Struct, frozen=True, kw_only=True):
    """What :func:`preflight.fix` did. ``read`` plus ``gap_seconds`` equals ``written`` plus ``set_aside``."""

    output_path: str
    set_aside_path: str
    keep: KeepRule
    read: Tally
    written: Tally
    set_aside: Tally
    gap_seconds: float  # the pauses between merged cuts, which no input cut held
    unchanged: Tally
    split: Change
    merged: Change
    trimmed: Change
    split_by: dict[str, int]  # cuts split, by evidence: supervisions, word_times, alignment or windows
    reasons: tuple[Reason, ...]  # most audio first
    copied_fields: tuple[str, ...]  # custom text and lists that each piece of a cut repeats in full


class Ledger:
    def __init__(self, read: Tally) -> None:
        self._read = read
        self._changes = {action: Change() for action in ("split", "merged", "trimmed", "set_aside")}
        self._reasons: dict[str, Reason] = {}
        self._sources: Counter[str] = Counter()
        self._copied: set[str] = set()
        self._gap_seconds = 0.0

    def record(self, outcome: Outcome) -> None:
        change = self._changes[outcome.action]
        self._changes[outcome.action] = Change(change.before + outcome.taken, change.after + outcome.kept)
        self._gap_seconds += outcome.gap_seconds
        if outcome.sources:  # a cut counts once, under the finest evidence that it needed
            self._sources[min(outcome.sources, key=["alignment", "word_times", "supervisions", "windows"].index)] += 1
        if len(self._copied) < MAX_FIELD_NAMES:
            self._copied |= outcome.copied_fields
        for cut_id, (name, detail), size in outcome.aside:
            known = self._reasons.get(name) or Reason(name, REASONS[name], Tally(), ())
            examples = (*known.examples, (cut_id, detail))[:EXAMPLES]
            self._reasons[name] = Reason(name, known.summary, known.size + size, examples)

    def close(self, keep: KeepRule, paths: tuple[str, str], lines: tuple[int, int]) -> FixResult:
        """The result, if the account agrees with itself and with the number of lines in each file."""
        changes = self._changes
        unchanged = self._read - sum([change.before for change in changes.values()], Tally())
        rounding = unchanged.seconds if not unchanged.cuts else 0.0
        unchanged -= Tally(0, rounding, 0)
        written = sum([change.after for change in changes.values()], unchanged)
        aside = sum([reason.size for reason in self._reasons.values()], Tally())
        lost = self._read - written - aside
        if (written.cuts, aside.cuts) != lines:
            raise Unbalanced(f"it has {written.cuts} cuts out and {aside.cuts} set aside, and the files have {lines}")
        made = written.cuts - unchanged.cuts + aside.cuts
        if lost.words or abs(lost.seconds + self._gap_seconds) > SECONDS_TOLERANCE * (made + 1):
            raise Unbalanced(f"{lost.words} words and {lost.seconds + self._gap_seconds:.3f} s are unaccounted for")
        return FixResult(
            output_path=paths[0],
            set_aside_path=paths[1],
            keep=keep,
            read=self._read,
            written=written,
            set_aside=aside,
            gap_seconds=self._gap_seconds,
            unchanged=unchanged,
            split=changes["split"],
            merged=changes["merged"],
            trimmed=changes["trimmed"],
            split_by=dict(self._sources),
            reasons=tuple(sorted(self._reasons.values(), key=lambda reason: -reason.size.seconds)),
            copied_fields=tuple(sorted(self._copied)),
        )
