"""CTM files: a line for each word, with its key, channel, start, duration, spelling and perhaps more."""

import math
import sys
from collections.abc import Container

from preflight.corpus.formats.kaldi import rows
from preflight.corpus.lines import BadLine
from preflight.repair.cuts import Row


def timed_words(path: str, keys: Container[str] | None = None) -> dict[str, list[Row]]:
    """Rows of word, start, duration, channel and the rest, for all keys or those given. Nothing without the file."""
    words: dict[str, list[Row]] = {}
    for line, key, rest in rows(path):
        if key.startswith(";;") or (keys is not None and key not in keys):
            continue
        try:
            channel, start, seconds, word, *more = rest.split(None, 4)
            row = [word, float(start), float(seconds), channel, sys.intern("".join(more))]
            if not math.isfinite(float(start) + float(seconds)):
                raise ValueError
        except ValueError:
            cause = "expected a key, a channel, a start, a duration and a word. Repair or remove the line."
            raise BadLine(line, cause).located(path) from None
        words.setdefault(key, []).append(row)
    return words
