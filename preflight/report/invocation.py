"""The command that the user ran, from which the next one is made."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

WIDTH = 74  # of a command's lines, which a report indents


@dataclass(frozen=True)
class Invocation:
    words: tuple[str, ...] = ()  # those after "preflight"; none for a call from Python

    def __bool__(self) -> bool:
        return bool(self.words)

    def value(self, flag: str) -> str | None:
        return value_of(self._parts[0], flag)

    def changed(self, values: Mapping[str, str | None]) -> str:
        """The same command with these options set, or taken out where the value is None."""
        return command_text(["preflight", *self.with_options(values).words])

    def with_options(self, values: Mapping[str, str | None]) -> Invocation:
        own, passed_on = self._parts
        return Invocation((*with_values(own, values), *passed_on))

    @property
    def _parts(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        end = self.words.index("--") if "--" in self.words else len(self.words)
        return self.words[:end], self.words[end:]


def value_of(words: tuple[str, ...], flag: str) -> str | None:
    """The last one given, as ``--flag value`` or ``--flag=value``."""
    found = None
    for before, word in pairwise(("", *words)):
        if before == flag or word.startswith(f"{flag}="):
            found = word if before == flag else word.partition("=")[2]
    return found


def with_values(words: tuple[str, ...], values: Mapping[str, str | None]) -> tuple[str, ...]:
    kept = (
        word
        for before, word in pairwise(("", *words))
        if word.partition("=")[0] not in values and (before not in values or word.startswith("--"))
    )
    return (*kept, *(word for flag, value in values.items() if value is not None for word in (flag, value)))


def command_text(words: list[str], before: str = "") -> str:
    """Quoted for a shell, and broken between options. ``before`` is shell code that starts it."""
    groups = [before] if before else []
    for number, (previous, word) in enumerate(pairwise(["", *words])):
        if number == 1 or (not word.startswith("-") and previous.startswith("-") and previous != "--"):
            groups[-1] += f" {shlex.quote(word)}"
        else:
            groups.append(shlex.quote(word))
    rows = groups[:1]
    for group in groups[1:]:
        if len(rows[-1]) + len(group) + 3 > WIDTH:
            rows.append(f"  {group}")
        else:
            rows[-1] += f" {group}"
    return " \\\n".join(rows)
