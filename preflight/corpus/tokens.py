"""The interface of every tokenizer, and the default one, which counts characters."""

import hashlib
from collections.abc import Hashable, Sequence
from itertools import chain

import numpy as np

from preflight.token_unit import CHARACTERS

# Tokenized to tell one function from another, since code has no stable fingerprint.
SAMPLE = "The quick brown fox, aged 42, JUMPS OVER THE LAZY DOG. él está aquí 你好 தமிழ் привет"


class Tokenizer:
    """Counts characters. Subclasses count other tokens by overriding :meth:`encode`."""

    unit = CHARACTERS
    gives_ids = False  # its tokens are the model's label ids
    unknown_id: int | None = None
    vocabulary_size: int | None = None

    def encode(self, text: str) -> Sequence[Hashable]:
        return text

    def encode_rows(self, texts: list[str]) -> Sequence[Sequence[Hashable]]:
        return [self.encode(text) for text in texts]

    def encode_all(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """The token ids of all texts end to end, and how many belong to each."""
        rows = texts if type(self) is Tokenizer else self.encode_rows(texts)
        # An id hashes to itself.
        ids = code_points(texts) if rows is texts else np.fromiter(map(hash, chain.from_iterable(rows)), np.int64)
        return ids, np.fromiter(map(len, rows), np.int64, len(rows))


def code_points(texts: list[str]) -> np.ndarray:
    joined = "".join(texts)
    if joined.isascii():
        return np.frombuffer(joined.encode("ascii"), np.uint8)
    return np.frombuffer(joined.encode("utf-32-le", "surrogatepass"), np.uint32)


def fingerprint(kind: str, content: bytes) -> str:
    return f"{kind}:{hashlib.sha256(content).hexdigest()[:12]}"
