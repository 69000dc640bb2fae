"""A transcript's words in the letters of an acoustic model."""

import string
import unicodedata
from collections.abc import Callable
from functools import cache, lru_cache

from preflight.extras import import_extra

MIN_LETTERS = 10


class Speller:
    def __init__(self, vocabulary: dict[str, int]) -> None:
        self._ids = {token: number for token, number in vocabulary.items() if len(token) == 1}
        self._is_latin = all(self._id(letter) is not None for letter in string.ascii_lowercase[:9])
        self.spell = lru_cache(200_000)(self._spell)

    @property
    def has_letters(self) -> bool:
        return sum(map(str.isalpha, self._ids)) >= MIN_LETTERS

    def _spell(self, word: str) -> tuple[int, ...]:
        """The model's ids. None at all for a word that is not written as it is spoken, such as a numeral."""
        word = unicodedata.normalize("NFKC", word).replace("’", "'")
        if any(map(str.isdigit, word)):
            return ()
        if self._is_latin and not word.isascii() and any(self._id(char) is None for char in word):
            word = _romanizer()(word)
            if any(map(str.isdigit, word)):  # the romanizer writes 三 as 3
                return ()
        ids = [number for number in map(self._id, word) if number is not None]
        return tuple(ids) if 2 * len(ids) >= len(word) else ()

    def _id(self, char: str) -> int | None:
        return next((self._ids[form] for form in (char, char.lower(), char.upper()) if form in self._ids), None)


@cache
def _romanizer() -> Callable[[str], str]:
    return import_extra("uroman", "align", "Aligning text in letters that the model lacks").Uroman().romanize_string
