"""A scanned corpus: one row a cut, in manifest order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from msgspec import Struct, structs

from preflight.corpus.columns import COLUMN_TYPES, TableColumns, is_valid, pack_ids, slices
from preflight.corpus.faults import Flag
from preflight.corpus.findings import Finding, find_faults
from preflight.corpus.ids import IdStore
from preflight.corpus.records import Features, count_frames
from preflight.token_unit import TokenUnit

if TYPE_CHECKING:
    import pandas

Value = TypeVar("Value")


class Source(Struct, frozen=True):
    """One input of a scan, and its share of the mix when the inputs are weighted."""

    name: str
    cuts: int
    weight: float | None = None
    format: str = "cuts"  # an entry of formats.FORMATS
    columns: TableColumns | None = None  # of a dataset or table
    assumed_rate: int | None = None  # its lengths are samples at a rate that it does not state


@dataclass(frozen=True, eq=False, repr=False)
class Corpus:
    """What :func:`preflight.scan` returns. The columns are read-only numpy arrays.

    >>> corpus = preflight.scan([{"duration": 1.5, "text": "good morning"}, {"duration": 40.0, "text": "yes"}])
    >>> list(corpus.take(corpus.seconds > 20).ids)
    ['row 1']
    """

    seconds: np.ndarray
    tokens: np.ndarray
    repeats: np.ndarray  # tokens equal to the one before
    words: np.ndarray
    flags: np.ndarray  # bits of faults.Flag
    largest_label: np.ndarray  # -1 where the tokens are not label ids
    formats: tuple[Features, ...]
    format_index: np.ndarray
    ids: IdStore
    duplicate_rows: np.ndarray  # cuts whose id an earlier cut has
    token_unit: TokenUnit
    sources: tuple[Source, ...]
    refusals: tuple[str, ...] = ()  # why lhotse would refuse a file
    invalid_places: tuple[str, ...] = ()  # file and line of the first few invalid durations
    is_sample: bool = False  # the data holds more cuts than were scanned

    def __post_init__(self) -> None:
        for name in COLUMN_TYPES:
            getattr(self, name).flags.writeable = False

    def __len__(self) -> int:
        return len(self.seconds)

    def __repr__(self) -> str:
        return f"Corpus({len(self):,} cuts, {self.total_seconds / 3600:,.1f} h, tokens are {self.token_unit.name})"

    def _repr_html_(self) -> str:
        from preflight.report.html import corpus_html

        return corpus_html(self)

    @cached_property
    def valid(self) -> np.ndarray:
        """Which cuts have a usable duration. The others are a finding, and in no figure or plan."""
        return is_valid(self.seconds)

    @cached_property
    def total_seconds(self) -> float:
        return float(self.seconds.sum(where=self.valid))

    @property
    def frames(self) -> np.ndarray:
        """lhotse's ``num_frames`` of each cut; -1 where that is None, for want of features."""
        frames = np.empty(len(self), np.int64)
        for rows in slices(len(self)):
            index = self.format_index[rows]
            for number in np.flatnonzero(np.bincount(index)):
                chosen = index == number if len(self.formats) > 1 else slice(None)
                frames[rows][chosen] = count_frames(self.seconds[rows][chosen], self.formats[number])
        return frames

    @property
    def sampling_rates(self) -> np.ndarray:
        """Of each cut; 0 where the input does not say."""
        return np.array([features.sampling_rate for features in self.formats])[self.format_index]

    @property
    def tokens_per_second(self) -> np.ndarray:
        """NaN where the duration is invalid."""
        rates = np.full(len(self), np.nan, np.float32)
        with np.errstate(over="ignore"):
            return np.divide(self.tokens, self.seconds, out=rates, where=self.valid, casting="unsafe")

    @cached_property
    def median_tokens_per_second(self) -> float:
        """Of the cuts that have words; 0 if none has."""
        rates = self.tokens_per_second[self.valid & (self.words > 0)]
        rates.sort()  # several times faster than np.median's partition
        return float(rates[[(len(rates) - 1) // 2, len(rates) // 2]].mean()) if len(rates) else 0.0

    def count_by(self, value_of: Callable[[Features], Value]) -> dict[Value, int]:
        """How many cuts have each value of their format. Those that do not state it are left out."""
        counts: Counter[Value] = Counter()
        for rows in slices(len(self)):
            for features, count in zip(self.formats, np.bincount(self.format_index[rows]).tolist()):
                counts[value_of(features)] += count
        return {value: count for value, count in counts.items() if value and count}

    @cached_property
    def has_text(self) -> bool:
        return bool(self.words.any())

    @cached_property
    def is_transcribed(self) -> bool:
        """Whether it is data for speech recognition. Data for tagging has no text; for diarization, most of its cuts
        with text have several supervisions. In both, what would be a fault here is normal."""
        spoken = self.flags[self.flags & (Flag.NO_TEXT | Flag.NO_SUPERVISION) == 0]
        return len(spoken) > 0 and 2 * int(np.count_nonzero(spoken & int(Flag.SEVERAL_SUPERVISIONS))) <= len(spoken)

    @property
    def is_mix(self) -> bool:
        return self.sources[0].weight is not None

    @cached_property
    def findings(self) -> tuple[Finding, ...]:
        return find_faults(self)

    def to_pandas(self) -> pandas.DataFrame:
        """A frame with a row for each cut. It needs pandas, and holds every id in memory."""
        import pandas

        names = ("seconds", "frames", "tokens", "words", "tokens_per_second")
        columns = {name: getattr(self, name) for name in names}
        return pandas.DataFrame({"id": list(self.ids), **columns, "sampling_rate": self.sampling_rates})

    def by_source(self) -> list[Corpus]:
        """A corpus for each input. An id counts as repeated only within one."""
        ends = np.cumsum([source.cuts for source in self.sources])
        parts = [self.take(np.arange(end - source.cuts, end)) for source, end in zip(self.sources, ends)]
        return [replace(part, duplicate_rows=_repeated(part)) if len(part.duplicate_rows) else part for part in parts]

    def take(self, rows: Sequence[int] | np.ndarray) -> Corpus:
        """The corpus of the given rows (indexes, or a mask), in that order."""
        rows = np.asarray(rows)
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows.astype(np.int64)
        names = ", ".join(source.name for source in self.sources)
        parts = (rows[part] for part in slices(len(rows), 20_000))
        return replace(
            self,
            **{name: getattr(self, name)[rows] for name in (*COLUMN_TYPES, "format_index")},
            ids=IdStore([(pack_ids(self.ids.take(part)), len(part)) for part in parts]),
            duplicate_rows=np.flatnonzero(np.isin(rows, self.duplicate_rows)),
            sources=(structs.replace(self.sources[0], name=names, cuts=len(rows), weight=None),),
        )


def _repeated(corpus: Corpus) -> np.ndarray:
    firsts: dict[str, int] = {}
    return np.array([row for row, name in enumerate(corpus.ids) if firsts.setdefault(name, row) != row], np.int64)
