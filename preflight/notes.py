"""Reasons as values. ``report/reasons.py`` has the English for each kind."""

from msgspec import Struct

Facts = dict[str, str | int | float | None]


class Note(Struct, frozen=True):
    kind: str
    facts: Facts = {}

    def __hash__(self) -> int:
        return hash(self.kind)
