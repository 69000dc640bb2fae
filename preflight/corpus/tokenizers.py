"""What counts as a token: characters, SentencePiece pieces, Hugging Face labels, or whatever a function returns."""

from __future__ import annotations

import os
from array import array
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np

from preflight.corpus import hf_tokenizers
from preflight.corpus.tokens import SAMPLE, Tokenizer, fingerprint
from preflight.corpus.word_table import WordTable
from preflight.errors import InputError
from preflight.token_unit import TokenUnit


class Encoder(Protocol):
    def encode(self, text: str, /) -> Sequence[Hashable]: ...


class Processor(Protocol):
    @property
    def tokenizer(self) -> Encoder: ...


TokenizerLike = str | os.PathLike[str] | Encoder | Processor | Callable[[str], Sequence[Hashable]]


class _PieceCache(dict[str, bytes]):
    """Packed ids by word. Words repeat, and looking one up is many times cheaper than segmenting it."""

    def __init__(self, encode: Callable[[bytes], list[int]]) -> None:
        self._encode = encode

    def __missing__(self, word: str) -> bytes:
        packed = array("I", self._encode(word.encode("utf-8", "replace"))).tobytes()
        if len(word) <= 32 and len(self) < 200_000:
            self[word] = packed
        return packed


class SentencePiece(Tokenizer):
    gives_ids = True

    def __init__(self, model: bytes, path: str | None = None) -> None:
        import sentencepiece

        self._model = model
        self.processor = processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.vocabulary_size = size = processor.get_piece_size()
        self.unknown_id = processor.unk_id()
        self.unit = TokenUnit(fingerprint("sentencepiece", model), f"SentencePiece pieces of {size}", path)
        self._cache = _PieceCache(processor.encode)
        spaced = f" {SAMPLE}  a "
        self.by_word = not any("▁" in piece[1:] for piece in processor.id_to_piece(list(range(size)))) and (
            processor.encode(spaced) == [piece for word in spaced.split(" ") for piece in processor.encode(word)]
        )

    def __reduce__(self) -> tuple[object, ...]:
        return SentencePiece, (self._model, self.unit.path)

    @cached_property
    def _table(self) -> WordTable:
        return WordTable(self._cache.__getitem__)

    def _packed(self, text: str) -> bytes:
        return b"".join(map(self._cache.__getitem__, text.split(" "))) if self.by_word else self._cache[text]

    def encode(self, text: str) -> Sequence[int]:
        return array("I", self._packed(text))

    def encode_all(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        if self.by_word and (found := self._table.encode_all(texts)) is not None:
            return found
        rows = list(map(self._packed, texts))
        return np.frombuffer(b"".join(rows), np.uint32), np.fromiter(map(len, rows), np.int64, len(rows)) // 4


class FunctionTokenizer(Tokenizer):
    def __init__(self, function: Callable[[str], Sequence[Hashable]]) -> None:
        self._function = function
        sampled: list[list[Hashable]] = []
        for text in (SAMPLE, *SAMPLE.split()):
            try:
                sampled.append(list(function(text)))
            except (KeyError, ValueError):  # a closed vocabulary; what it rejects identifies it too
                sampled.append([])
        tokens = [list(map(str, row)) for row in sampled]
        self.gives_ids = any(sampled) and all(isinstance(token, int | np.integer) for row in sampled for token in row)
        name = getattr(function, "__qualname__", type(function).__name__)
        self.unit = TokenUnit(fingerprint("function", repr(tokens).encode()), f"tokens of {name}")

    def encode(self, text: str) -> Sequence[Hashable]:
        return self._function(text)


def as_tokenizer(source: TokenizerLike | None) -> Tokenizer:
    """``None`` for characters, a SentencePiece file or processor, a Hugging Face tokenizer (its name, folder or
    object, or a processor that holds one), or a function from text to a list of tokens."""
    if source is None:
        return Tokenizer()
    if isinstance(source, Tokenizer):
        return source
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        if not (os.path.isdir(name) or name.endswith(".json") or hf_tokenizers.is_hub_name(name)):
            return _load(Path(source))
        if name.endswith(".json") and not os.path.exists(name):
            raise InputError(f"{name}: no such file. Check the path.")
        if (loaded := hf_tokenizers.load(name)) is None:
            raise InputError(f"{name}: it holds no Hugging Face tokenizer. For SentencePiece, name the .model file.")
        return loaded
    if hasattr(inner := getattr(source, "tokenizer", source), "convert_tokens_to_ids"):
        return hf_tokenizers.from_object(inner)
    if hasattr(source, "serialized_model_proto"):
        return SentencePiece(source.serialized_model_proto())
    function = getattr(source, "encode", source)
    if callable(function):
        return FunctionTokenizer(function)
    raise InputError(f"tokenizer is a {type(source).__name__}, expected a SentencePiece model or a function of text.")


def tokenizer_for(unit: TokenUnit, given: TokenizerLike | None, owner: str) -> Tokenizer:
    """The tokenizer that ``owner`` was made with: the one given, or else the one at the recorded path."""
    on_hub = unit.fingerprint.startswith("hf:") and not os.path.isabs(unit.path or "")
    tokenizer = as_tokenizer(
        unit.path if given is None and unit.path and (on_hub or os.path.exists(unit.path)) else given
    )
    unit.require(tokenizer.unit, owner, "this run")
    return tokenizer


def _load(path: Path) -> Tokenizer:
    try:
        model = path.read_bytes()
        if model:
            return SentencePiece(model, str(path.resolve()))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give the path of a SentencePiece model.") from None
    except RuntimeError:
        pass
    raise InputError(f"{path}: not a SentencePiece model. Give the recipe's bpe.model, not its tokens.txt.")
