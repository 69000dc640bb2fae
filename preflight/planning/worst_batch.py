"""The real cuts that make a sampler's worst batch."""

import math

import numpy as np
from msgspec import Struct

from preflight.corpus.columns import largest_rows
from preflight.corpus.corpus import Corpus
from preflight.corpus.findings import MAX_IDS, Example, examples_of
from preflight.memory.shape import Shape
from preflight.planning.capacity import Capacity
from preflight.planning.envelope import Envelope
from preflight.planning.forecast import peak_bytes


class WorstBatch(Struct, frozen=True):
    shape: Shape
    peak_bytes: int
    fits: bool
    ids: tuple[str, ...]  # the longest cut first; MAX_IDS at most
    longest: Example
    most_tokens: Example
    is_merged_leftovers: bool = False


def worst_batch(
    corpus: Corpus,
    sampled: np.ndarray,
    envelope: Envelope,
    capacity: Capacity,
    corners: list[Shape],
    fits: list[bool],
) -> WorstBatch:
    peaks = peak_bytes(capacity, corners)
    place = int(np.lexsort((peaks, np.logical_not(fits) | (peaks > capacity.budget.usable_bytes)))[-1])
    shape, merged = corners[place], place == len(envelope.spans.first)
    shortest = 0.0 if merged else envelope.lengths.ordered[envelope.spans.first[place]]
    members = sampled & (corpus.seconds >= shortest) & (corpus.seconds <= shape.seconds)
    longest, wordiest = (largest_rows(column, members, 1) for column in (corpus.seconds, corpus.tokens))
    peak = float(peaks[place])
    if shape.cuts == 1:  # one real cut, not one's length with another's text
        alone = [Shape(1, float(corpus.seconds[row[0]]), int(corpus.tokens[row[0]])) for row in (longest, wordiest)]
        costs = peak_bytes(capacity, alone)
        shape, peak = alone[int(costs.argmax())], float(costs.max())
        longest = wordiest = (longest, wordiest)[int(costs.argmax())]
    fitting = bool(shape.cuts <= capacity.by_memory(shape.seconds, shape.tokens))
    members[longest] = False
    others = min(shape.cuts, MAX_IDS) - 1
    rows = np.concatenate([longest, largest_rows(corpus.seconds, members, others, sign=-1) if others else longest[:0]])
    first, most = examples_of(corpus, np.concatenate([longest, wordiest]))
    return WorstBatch(shape, math.ceil(peak), fitting, tuple(corpus.ids.take(rows)), first, most, merged)
