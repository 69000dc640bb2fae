"""Words in any script: where they are in a transcript, and where it may be divided."""

import re
import unicodedata

# Thai and Lao, Tibetan, Myanmar, Khmer, Japanese and Chinese. Each of their characters counts as a word.
_UNSPACED = re.compile(
    "[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f"
    "\U00020000-\U000323af]"
)
_WORD = re.compile(r"um*|a[am]*(?:'a[am]*)*")
_NO_APOSTROPHES = str.maketrans("", "", "'’")
_LETTERS_APART = str.maketrans({"u": " u ", **dict.fromkeys("m'($.,")})

MAX_COMPARED_WORDS = 50_000  # comparing two spellings of a text takes quadratic time
SENTENCE_END, CLAUSE_END, NO_PUNCTUATION = range(3)


class _Kinds(dict[int, str]):
    """One sign for each kind of character, so that short patterns work in every script.

    ``a`` a letter or digit, ``u`` a letter of a script without spaces, ``m`` a combining mark, ``(`` an opening
    mark, ``$`` a symbol that is read aloud, ``.`` the end of a sentence, ``,`` other punctuation.
    """

    def __missing__(self, code: int) -> str:
        char = chr(code)
        category = unicodedata.category(char)
        if char.isspace():
            kind = " "
        elif category[0] in "LN":
            kind = "u" if _UNSPACED.match(char) else "a"
        elif category[0] == "M" or category == "Cf":
            kind = "m"
        elif char in "'’":
            kind = "'"
        elif category in ("Ps", "Pi") or char in "<¿¡":
            kind = "("
        elif char in ".!?…。！？｡؟۔।॥։።။។།":
            kind = "."
        else:
            kind = "$" if (category[0] == "S" and char != ">") or char in "&%#@§" else ","
        self[code] = kind
        return kind


_KINDS = _Kinds()


class Words:
    """The words of a text, without their punctuation. ``year-to-date`` is three, which cannot be parted."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._kinds = text.translate(_KINDS)
        self.spans = [match.span() for match in _WORD.finditer(self._kinds)]

    def __len__(self) -> int:
        return len(self.spans)

    def spellings(self) -> list[str]:
        return [self.text[start:end] for start, end in self.spans]

    def keys(self) -> list[str]:
        """Spellings that compare equal whatever their case, apostrophes and Unicode form."""
        if not self.spans:
            return []
        plain = "\n".join(self.spellings()).translate(_NO_APOSTROPHES)
        return unicodedata.normalize("NFKC", plain).casefold().split("\n")

    def division_after(self, index: int) -> tuple[int, int] | None:
        """Where the text divides between this word and the next, and the punctuation there."""
        (first, start), (end, _) = self.spans[index : index + 2]
        between = self._kinds[start:end]
        if between == " ":
            return end, NO_PUNCTUATION
        if " " in between:
            alone = between[between.index(" ") : between.rindex(" ")]
        elif "u" in (self._kinds[first], self._kinds[end]):
            alone = between
        else:
            return None
        if "$" in alone:  # a spoken symbol, which may be on either side
            return None
        if " (" in between:
            offset = between.index(" (")
        elif " " in between:
            offset = between.rindex(" ")
        else:
            offset = len(between.partition("(")[0])
        ending = between[:offset]
        return start + offset, SENTENCE_END if "." in ending else CLAUSE_END if "," in ending else NO_PUNCTUATION

    def touches_next(self, index: int) -> bool:
        return self.spans[index][1] == self.spans[index + 1][0]


def count_words(text: str) -> int:
    """What spaces separate, and each character of a script without spaces. Dividing a text keeps the sum."""
    if text.isascii() or not _UNSPACED.search(text):
        return len(text.split())
    return sum([len(part.translate(_LETTERS_APART).split()) or 1 for part in text.translate(_KINDS).split()])


def join_texts(texts: list[str]) -> str:
    """With a space between them, unless they are written without."""
    parts = [text.strip() for text in texts if text.strip()]
    kinds = [part.translate(_KINDS) for part in parts]
    unspaced = all("u" in kind and " " not in kind and "a" not in kind for kind in kinds)
    return ("" if unspaced else " ").join(parts)
