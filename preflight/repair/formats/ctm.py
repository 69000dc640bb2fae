"""CTM files: a line for each word, with its key, channel, start, duration, spelling and perhaps more."""

import math
from collections.abc import Container

from preflight.corpus.formats.kaldi import rows
from preflight.corpus.lines import BadLine
from preflight.repair.cuts import Item


def timed_words(path: str, keys: Container[str] | None = None) -> dict[str, list[Item]]:
    """By key, of all keys or of those given. Nothing if there is no such file."""
    words: dict[str, list[Item]] = {}
    for line, key, rest in rows(path):
        if key.startswith(";;") or (keys is not None and key not in keys):
            continue
        try:
            channel, start, seconds, word, *more = rest.split()
            entry: Item = {"word": word, "start": float(start), "duration": float(seconds)}
            if not math.isfinite(entry["start"] + entry["duration"]):
                raise ValueError
        except ValueError:
            cause = "expected a key, a channel, a start, a duration and a word. Repair or remove the line."
            raise BadLine(line, cause).located(path) from None
        words.setdefault(key, []).append(entry if keys is None else entry | {"channel": channel, "more": more})
    return words
