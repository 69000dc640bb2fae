"""Counting tokens in what the collator makes of a row, where nothing else says how it turns text into tokens."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from preflight.samplers.prepare.contents import Path, leaf_at, shape_of
from preflight.samplers.prepare.row_sizes import RowLayout
from preflight.token_unit import TokenUnit

COLLATED = TokenUnit("collated", "the tokens that the collator makes")

Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class CollatedTokens:
    """Bytes, phonemes, a prompt and padding to a multiple all show in the collator's integer arrays."""

    collate: Collate
    labels: tuple[Path, ...]
    typical_row: Any

    @classmethod
    def of(cls, collate: Collate, rows: Sequence[Any]) -> CollatedTokens | None:
        """``rows`` are samples, shortest first. None if they hold token ids, or no array of the collator's varies."""
        if RowLayout.of(rows, needs_audio=False).labels:
            return None
        trial = cls(collate, (), rows[len(rows) // 2])
        labels = RowLayout.of(list(map(trial._batch_of, rows)), needs_audio=False).labels
        return cls(collate, labels, trial.typical_row) if labels else None

    def counts(self, row: Any) -> list[int]:
        batch = self._batch_of(row)
        return [max(shape_of(leaf_at(batch, path)), default=0) for path in self.labels]

    def _batch_of(self, row: Any) -> Any:
        try:
            return collated(self.collate, [row])
        except Exception:  # such as a feature extractor's, on a row that is too short alone
            return collated(self.collate, [row, self.typical_row])


def collated(collate: Collate, rows: Sequence[Any]) -> Any:
    return collate([_own_copy(row) for row in rows])


def _own_copy(row: Any) -> Any:
    """Collators pop keys and extend lists. Copying a waveform that is a list, number by number, would be slow."""
    if isinstance(row, dict):
        row = copy.copy(row)
        row.update({key: _own_copy(value) for key, value in row.items()})
        return row
    if type(row) in (list, tuple):
        return (
            row[:] if type(row) is list and row and isinstance(row[0], float | int) else type(row)(map(_own_copy, row))
        )
    return row
