"""The lengths and token counts at which a corpus is worth probing."""

import math

import numpy as np

from preflight.corpus.columns import largest_rows
from preflight.corpus.corpus import Corpus
from preflight.memory.limits import Limits
from preflight.memory.shape import Shape


def corpus_corners(corpus: Corpus, kept: np.ndarray, limits: Limits, most: int) -> list[Shape]:
    """Single cuts, shortest first: at each of several lengths the most tokens, and at some of them few tokens too,
    which tells the cost of text from that of audio."""
    step = max(len(corpus) // 100_000, 1)
    sample = np.append(np.flatnonzero(kept[::step]) * step, largest_rows(corpus.seconds, kept, 1))
    longest = max(float(corpus.seconds[sample[-1]]), limits.pads_to_seconds or 0)
    shortest = float(np.quantile(corpus.seconds[sample], 0.002, method="lower"))
    count = 1 if limits.pads_to_seconds else min(math.ceil(math.log(longest / shortest, 1.7) - 0.1) + 1, most)
    lengths = [*np.geomspace(shortest, longest, count)[:-1].tolist(), longest]
    typical_rate = float(np.quantile(corpus.tokens[sample] / corpus.seconds[sample], 0.25))
    corners = []
    for place, seconds in enumerate(lengths):
        most_tokens = int(corpus.tokens.max(where=kept & (corpus.seconds <= seconds), initial=0))
        few = math.ceil(min(typical_rate * seconds, most_tokens / 2))
        counts = {most_tokens}
        if count == 1:
            counts |= {few, math.ceil(few / 4)}
        elif most > 4 and (count - place) % 2:
            counts.add(few)
        corners += [Shape(1, seconds, tokens) for tokens in sorted(counts)]
    return corners


def cut_shape(corpus: Corpus, row: int) -> Shape:
    return Shape(1, float(corpus.seconds[row]), int(corpus.tokens[row]))


def wordiest_cut(corpus: Corpus, kept: np.ndarray) -> Shape:
    return cut_shape(corpus, largest_rows(corpus.tokens, kept, 1)[0])


def warm_up_shape(corpus: Corpus, kept: np.ndarray) -> Shape:
    """A real cut that is short, yet not among the shortest, which the model may refuse."""
    step = max(len(corpus) // 100_000, 1)
    rows = np.append(np.flatnonzero(kept[::step]) * step, kept.argmax())
    seconds = corpus.seconds[rows]
    wanted = min(max(np.quantile(seconds, 0.1), 2.0), 5.0)
    near = rows[np.argsort(np.abs(seconds - wanted), kind="stable")[:9]]
    near = near[np.abs(corpus.seconds[near] - corpus.seconds[near[0]]) <= 0.2 * wanted]
    return cut_shape(corpus, near[np.argsort(corpus.tokens[near], kind="stable")[len(near) // 2]])
