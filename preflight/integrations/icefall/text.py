"""A recipe's tokenizer, and text that it turns into a wanted number of tokens."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, reduce
from itertools import chain, cycle, islice
from operator import iadd
from typing import Any, Protocol

from preflight.corpus.tokenizers import FunctionTokenizer, SentencePiece, Tokenizer, as_tokenizer
from preflight.errors import InputError

Piece = int | str


def recipe_tokenizer(arguments: Mapping[str, Any]) -> tuple[Tokenizer | None, list[str]]:
    """From the arguments of ``compute_loss``: the tokenizer, None for a recipe without text, and its symbols."""
    for key in ("sp", "graph_compiler", "tokenizer", "sentencepiece_processor"):
        source = arguments.get(key)
        if source is not None and hasattr(source, "texts_to_ids"):
            table = getattr(source, "token_table", None)
            symbols = list(table.symbols) if table is not None else _pieces(getattr(source, "sp", None))
            return FunctionTokenizer(_Compiled(source)), symbols
        if source is not None:
            return as_tokenizer(source), _pieces(source)
    return None, []


class GraphCompiler(Protocol):
    def texts_to_ids(self, texts: list[str]) -> list[list[int]]: ...


class _Compiled:
    def __init__(self, graph_compiler: GraphCompiler) -> None:
        self._compiler = graph_compiler
        self.__qualname__ = type(graph_compiler).__name__

    def __call__(self, text: str) -> list[int]:
        return self._compiler.texts_to_ids([text])[0]


def _pieces(processor: Any) -> list[str]:
    if not hasattr(processor, "id_to_piece"):
        return []
    return [processor.id_to_piece(number) for number in range(processor.get_piece_size())]


class TextMaker:
    def __init__(self, tokenizer: Tokenizer | None, symbols: Iterable[str]) -> None:
        self._tokenizer = tokenizer or Tokenizer()
        plain = (word for symbol in symbols if (word := symbol.lstrip("▁")).isalpha())
        words = list(islice(dict.fromkeys(chain(plain, "ABab")), 500))
        single = [word for word in words if len(self._tokenizer.encode(word)) == 1]
        letters = [word for word in words if len(word) == 1]
        self._choices = [
            (single[:7], " "),
            (single[:7], ""),
            (letters[:7], ""),
            ([letter for letter in letters if not letter.isascii()][:7], ""),
        ]
        self._made: dict[int, str] = {}

    def give_up_choice(self) -> None:
        """Make texts another way from now on."""
        self._choices, self._made = self._choices[1:], {}

    def of_length(self, tokens: int) -> str:
        """Neighbours differ, so that CTC needs no more frames than there are tokens."""
        if tokens not in self._made:
            texts = (
                joiner.join(islice(cycle(words), count))
                for words, joiner in self._choices
                for count in (tokens, tokens - 1, tokens + 1)  # a model of characters adds a mark at the start
            )
            found = next(
                (text for text in texts if tokens <= len(self._tokenizer.encode(text)) <= max(tokens, 2)), None
            )
            if found is None:
                raise InputError(
                    f"Cannot make a text of {tokens} tokens for this tokenizer. Write a Workload; see docs/models.md."
                )
            self._made[tokens] = found
        return self._made[tokens]


class _Pieces(dict[str, list[Piece]]):
    def __init__(self, encode: Callable[[str], list[Piece]]) -> None:
        self._encode = encode

    def __missing__(self, word: str) -> list[Piece]:
        pieces = self._encode(word)
        if len(self) < 200_000:
            self[word] = pieces
        return pieces


@contextmanager
def caching_words(tokenizer: Tokenizer | None, processor: Any) -> Iterator[None]:
    """While scanning, make the ``sp.encode`` in a recipe's filter look words up: it is most of the filter's time."""
    if not (isinstance(tokenizer, SentencePiece) and tokenizer.by_word) or "encode" in vars(processor):
        yield
        return
    encode = processor.encode
    by_word: dict[object, _Pieces] = {kind: _Pieces(partial(encode, out_type=kind)) for kind in (int, str)}

    def cached(*arguments: object, **options: object) -> object:
        lookup = by_word.get(options.get("out_type")) if len(arguments) == len(options) == 1 else None
        if lookup is not None and type(arguments[0]) is str:
            return reduce(iadd, map(lookup.__getitem__, arguments[0].split(" ")), [])
        return encode(*arguments, **options)

    processor.encode = cached
    try:
        yield
    finally:
        del processor.encode
