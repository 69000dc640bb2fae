"""The method of NeMo's OOMptimizer, written from its description, to compare against.

Thirty bins of equal total duration; from the longest down, a search for the largest batch that does not run out of
memory, with the process capped at 90% of the card. Two things are changed so that it is as safe as preflight: each bin
is probed with its real longest transcript, not 12 tokens a second, and a caller may lower the cap further.
"""

import numpy as np
import torch

from benchmarks import real_training
from preflight import Shape
from preflight.planning.lengths import estimate_bins
from preflight.probing.prober import open_meter

BINS, START, GAP = 30, 32, 0.05


def search(seconds, tokens, trainee, device, cap_bytes):
    """Returns the bins' upper edges, their batch sizes, and the steps and OOMs that finding them took."""
    edges = sorted({*estimate_bins(seconds, BINS), float(seconds.max())})
    bin_of = np.searchsorted(edges, seconds)
    meter, sizes, steps, ooms = open_meter(device, cap_bytes), [], 0, 0

    def fits(shape):
        failures = meter.failed_allocations()
        try:
            with meter.measuring():
                trainee.train_at(shape)
        except torch.cuda.OutOfMemoryError:
            real_training.recover(trainee)
        return meter.failed_allocations() == failures

    with meter.capped():
        for number in reversed(range(len(edges))):
            most_tokens = int(tokens[bin_of == number].max())
            size, good, bad = max(2 * sizes[0], 1) if sizes else START, 0, None
            while bad is None or (bad - good > 1 and (bad - good) / bad > GAP):
                steps += 1
                if fits(Shape(size, edges[number], most_tokens)):
                    good = size
                else:
                    bad, ooms = size, ooms + 1
                size = 2 * good if bad is None else (good + bad) // 2
            sizes.insert(0, max(good, 1))
    return edges, sizes, steps, ooms
