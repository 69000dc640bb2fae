"""What counts as a token when the data is at hand."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Sized
from numbers import Real
from typing import Any

import numpy as np

from preflight.corpus.columns import Chunk
from preflight.corpus.tokenizers import Tokenizer
from preflight.errors import InputError
from preflight.token_unit import TokenUnit

TokenCount = Callable[[Any], Any]  # of a cut or row: a number, or the tokens themselves


class Counter(Tokenizer):
    """Counts the tokens of a whole cut or row, where a tokenizer sees only its transcript."""

    def __init__(self, function: TokenCount) -> None:
        self._function = function
        name = getattr(function, "__name__", type(function).__name__)
        self.unit = TokenUnit(f"count:{name}", f"the count of {name}")

    def __call__(self, item: Any) -> int:
        count = self._function(item)
        if isinstance(count, Sized) and getattr(count, "ndim", None) != 0:
            return len(count)
        count = count.item() if hasattr(count, "item") else count
        if not isinstance(count, Real) or not 0 <= count < 2**31:  # type: ignore[operator]
            raise InputError(f"tokens= returned {count!r}, expected a count of 0 or more, or a list of tokens.")
        return int(np.ceil(float(count)))


def stored_tokens(cut: Any) -> int:
    """The tokens that NeMo's loader, or a TTS recipe's preparation, has put on a cut."""
    custom = getattr(cut, "custom", None) or {}
    for name in ("input_ids", "tokens"):
        if custom.get(name) is not None:
            return len(custom[name])
    return sum(len((supervision.custom or {}).get("tokens", ())) for supervision in cut.supervisions)


def with_counts(chunk: Chunk, tokens: Sequence[float] | np.ndarray) -> Chunk:
    """The chunk with these token counts in place of those of its transcripts."""
    counts = np.asarray(tokens, np.int64)
    chunk.set_columns(tokens=counts, repeats=np.zeros(len(counts)))
    return chunk
