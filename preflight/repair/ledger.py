"""The account of a repair: cuts, seconds and words in, out and set aside."""

from collections import Counter
from collections.abc import Callable

from msgspec import Struct

from preflight.corpus.findings import EXAMPLES
from preflight.errors import PreflightError
from preflight.planning.keep import KeepRule
from preflight.repair.cuts import Fault, Item, RawCut, custom_fields, leaves, with_note
from preflight.repair.fields import PROSE_WORDS, is_manifest
from preflight.repair.words import count_words

SECONDS_TOLERANCE = 1e-3  # for each cut made; lhotse rounds the tracks of a mix to samples
MAX_FIELD_NAMES = 20
SPLIT_SOURCES = ("alignment", "word_times", "supervisions", "windows")  # a cut counts under the first that it needed


class Unbalanced(PreflightError):
    """A repair would lose or double something."""

    exit_code = 1

    def __str__(self) -> str:
        return f"The ledger does not balance: {self.args[0]}. Nothing was written. Please report this as a bug."


class Tally(Struct, frozen=True):
    cuts: int = 0
    seconds: float = 0.0
    words: int = 0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.cuts + other.cuts, self.seconds + other.seconds, self.words + other.words)

    def __sub__(self, other: "Tally") -> "Tally":
        return Tally(self.cuts - other.cuts, self.seconds - other.seconds, self.words - other.words)


def tally(*cuts: RawCut) -> Tally:
    return Tally(len(cuts), sum([c.seconds for c in cuts if c.has_duration], 0.0), sum([c.words for c in cuts]))


Made = list[tuple[RawCut, Item]]  # each cut with its note, which holds a fault if the cut is set aside


class Replacement:
    """What takes the place of one cut, or of several that were merged. ``action`` is a key of the ledger's changes."""

    def __init__(self, action: str, parents: list[RawCut], made: Made, gap: float = 0.0, resized: float = 0.0) -> None:
        _require_balance(parents, [cut for cut, _ in made], gap + resized)
        kept = [(cut, note) for cut, note in made if "fault" not in note]
        self.action, self.gap_seconds, self.resized_seconds = action, gap, resized
        self.taken, self.kept = tally(*parents), tally(*[cut for cut, _ in kept])
        self.kept_items = [with_note(cut.item, **note) for cut, note in kept]
        self.aside = [(cut, note) for cut, note in made if "fault" in note]
        self.sources = {note["split_by"] for _, note in kept if "split_by" in note}
        is_divided = action == "split" and kept and kept[0][0].text != parents[0].text
        self.copied_fields = {name for name, _ in _prose(parents[0]) & _prose(kept[0][0])} if is_divided else set()


def _require_balance(parents: list[RawCut], made: list[RawCut], gap_seconds: float) -> None:
    """Every character of the text is still there, once and in order, and so is every second."""
    before, after = tally(*parents), tally(*made)
    texts = ["".join("".join([turn.text for cut in cuts for turn in cut.spoken]).split()) for cuts in (parents, made)]
    has_order = all(a.end <= b.start for cut in parents for a, b in zip(cut.spoken, cut.spoken[1:]))
    # Neither of two overlapping speakers comes first.
    if before.words != after.words or (texts[0] != texts[1] if has_order else Counter(texts[0]) != Counter(texts[1])):
        raise Unbalanced(f'the text of cut "{parents[0].id}" would change')
    if abs(after.seconds - gap_seconds - before.seconds) > SECONDS_TOLERANCE * after.cuts:
        raise Unbalanced(f'{before.seconds} s of cut "{parents[0].id}" would become {after.seconds} s')


def set_aside(cut: RawCut, fault: Fault) -> Replacement:
    return Replacement("set_aside", [cut], [(cut, {"fault": fault})])


def _prose(cut: RawCut) -> set[tuple[str, str]]:
    """The custom fields that hold several words, each with its value."""
    owners = [*[leaf for leaf, _ in leaves(cut.item)], *[turn.item for turn in cut.turns]]
    fields = [field for owner in owners for field in custom_fields(owner).items() if not is_manifest(field[1])]
    return {(name, str(value)) for name, value in fields if count_words(str(value)) >= PROSE_WORDS}


class Change(Struct, frozen=True):
    before: Tally = Tally()
    after: Tally = Tally()  # in the output; parts that were set aside count under their reasons


class Reason(Struct, frozen=True):
    reason: str
    size: Tally
    examples: tuple[tuple[str, str], ...]  # the first few ids, each with its detail


class FixResult(Struct, frozen=True, kw_only=True):
    """What :func:`preflight.fix` did. ``read`` plus the seconds added equals ``written`` plus ``set_aside``."""

    output_path: str
    set_aside_path: str
    keep: KeepRule
    read: Tally
    written: Tally
    set_aside: Tally
    gap_seconds: float  # the pauses between merged cuts, which no input cut held
    resized_seconds: float  # by which cuts grew to hold their supervisions, less what lay past their audio
    unchanged: Tally
    split: Change
    merged: Change
    trimmed: Change
    split_by: dict[str, int]  # cuts split, by evidence: supervisions, word_times, alignment or windows
    reasons: tuple[Reason, ...]  # most audio first
    copied_fields: tuple[str, ...]  # custom text and lists that each piece of a cut repeats in full


class Ledger:
    def __init__(self, read: Tally, describe: Callable[[Fault], str]) -> None:
        self._read, self._describe = read, describe
        self._changes = {action: Change() for action in ("split", "merged", "trimmed", "set_aside")}
        self._reasons: dict[str, Reason] = {}
        self._sources: Counter[str] = Counter()
        self._copied: set[str] = set()
        self._gap_seconds = self._resized_seconds = 0.0

    def record(self, replacement: Replacement) -> list[Item]:
        """Enter a replacement, and return the cuts that it sets aside."""
        change = self._changes[replacement.action]
        self._changes[replacement.action] = Change(change.before + replacement.taken, change.after + replacement.kept)
        self._gap_seconds += replacement.gap_seconds
        self._resized_seconds += replacement.resized_seconds
        if source := next((name for name in SPLIT_SOURCES if name in replacement.sources), None):
            self._sources[source] += 1
        if len(self._copied) < MAX_FIELD_NAMES:
            self._copied |= replacement.copied_fields
        items = []
        for cut, note in replacement.aside:
            name, detail = note["fault"].reason, self._describe(note.pop("fault"))
            known = self._reasons.get(name) or Reason(name, Tally(), ())
            self._reasons[name] = Reason(name, known.size + tally(cut), (*known.examples, (cut.id, detail))[:EXAMPLES])
            items.append(with_note(cut.item, **note, reason=name, detail=detail))
        return items

    def close(self, keep: KeepRule, paths: tuple[str, str], lines: tuple[int, int]) -> FixResult:
        """The result, if the account agrees with itself and with the number of lines in each file."""
        changes = self._changes
        unchanged = self._read - sum([change.before for change in changes.values()], Tally())
        unchanged = unchanged if unchanged.cuts else Tally(words=unchanged.words)  # no seconds left over from rounding
        written = sum([change.after for change in changes.values()], unchanged)
        aside = sum([reason.size for reason in self._reasons.values()], Tally())
        lost = self._read + Tally(seconds=self._gap_seconds + self._resized_seconds) - written - aside
        if (written.cuts, aside.cuts) != lines:
            raise Unbalanced(f"it has {written.cuts} cuts out and {aside.cuts} set aside, and the files have {lines}")
        made = written.cuts - unchanged.cuts + aside.cuts
        if lost.words or abs(lost.seconds) > SECONDS_TOLERANCE * (made + 1):
            raise Unbalanced(f"{lost.words} words and {lost.seconds:.3f} s are unaccounted for")
        return FixResult(
            output_path=paths[0],
            set_aside_path=paths[1],
            keep=keep,
            read=self._read,
            written=written,
            set_aside=aside,
            gap_seconds=self._gap_seconds,
            resized_seconds=self._resized_seconds,
            unchanged=unchanged,
            split=changes["split"],
            merged=changes["merged"],
            trimmed=changes["trimmed"],
            split_by=dict(self._sources),
            reasons=tuple(sorted(self._reasons.values(), key=lambda reason: -reason.size.seconds)),
            copied_fields=tuple(sorted(self._copied)),
        )
