"""The unit of token counts, which corpora, profiles and plans all record."""

from __future__ import annotations

from msgspec import Struct

from preflight.errors import InputError


class TokenUnit(Struct, frozen=True):
    """Which tokenizer counted. Token counts in different units must never be compared."""

    fingerprint: str
    name: str
    path: str | None = None  # where the tokenizer can be loaded from again

    def require(self, other: TokenUnit, mine: str, theirs: str) -> None:
        if self.fingerprint != other.fingerprint:
            raise InputError(
                f"{mine} counts tokens as {self.name} ({self.fingerprint}), but {theirs} as {other.name} "
                f"({other.fingerprint}). Use the same tokenizer for both (--tokenizer, or tokenizer= in Python)."
            )


CHARACTERS = TokenUnit("characters", "characters")
