"""Every batch shape that a stock lhotse sampler can emit, in any epoch and with any seed.

The dynamic samplers add a cut and only then ask whether another would fit, so a bucket can emit its shortest cuts
followed by its longest, and ``max_duration`` does not bound the batch. docs/bound.md derives the rules here.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from preflight.memory.shape import Shape
from preflight.planning.capacity import Capacity
from preflight.planning.lengths import Lengths
from preflight.planning.settings import SamplerSettings

UNLIMITED = 1 << 40
_POWERS = np.linspace(0, 1, 40)


class Envelope:
    """One sampler's buckets over the kept cuts. The methods take settings that differ only in their limits."""

    def __init__(self, lengths: Lengths, capacity: Capacity, bins: Sequence[float], strict: bool = False) -> None:
        self.lengths = lengths
        self.spans = spans = lengths.spans(lengths.edges if strict else bins)
        self._shortest = lengths.ordered[spans.first]
        if strict:  # one span for each length that the longest cut can have; any shorter cut can join it
            self.spans = spans = replace(spans, first=0 * spans.first, tokens=np.maximum.accumulate(spans.tokens))
        self._available = np.full(len(spans.stop), UNLIMITED) if lengths.may_repeat else spans.stop - spans.first
        # Whether each cut fits alone is the selection's question.
        sizes = np.append(spans.seconds, spans.seconds[-1]), np.append(spans.tokens, spans.tokens.max())
        fitting = np.maximum(capacity.by_memory(*sizes), 1)
        self.fitting, self.fitting_anywhere = fitting[:-1], int(fitting[-1])

    def most_cuts(self, settings: SamplerSettings) -> np.ndarray:
        """The size of each span's largest batch."""
        low, high = np.ones_like(self._available), np.minimum(self._available, settings.max_cuts or UNLIMITED)
        if settings.max_duration is None:
            return high
        high = np.minimum(high, min(settings.max_duration / self.lengths.ordered[0] + 2, UNLIMITED)).astype(np.int64)
        while (low < high).any():
            middle = (low + high + 1) // 2
            reached = self._needed(np.maximum(middle, 2), settings) <= settings.max_duration
            low, high = np.where(reached, middle, low), np.where(reached, high, np.maximum(middle - 1, low))
        return low

    def corners(self, settings: SamplerSettings) -> list[Shape]:
        """The worst shape of each span, then that of the last step if it is made by merging leftovers."""
        spans, cuts = self.spans, self.most_cuts(settings)
        shapes = list(map(Shape, cuts.tolist(), spans.seconds.tolist(), spans.tokens.tolist()))
        if merges_leftovers(settings):
            ranks = settings.world_size
            leftover = min((ranks - 1) * int(cuts.max()), UNLIMITED if self.lengths.may_repeat else int(spans.stop[-1]))
            shapes.append(Shape(math.ceil(leftover / ranks), float(spans.seconds[-1]), int(spans.tokens.max())))
        return shapes

    def safe_max_duration(self, settings: SamplerSettings, otherwise: int | None = None) -> int:
        """The largest whole ``max_duration`` at which every corner fits, the other settings as given; 0 if none.

        Where any value is safe: ``otherwise``, or else the value past which no batch would change.
        """
        fitting, ranks = self.fitting, settings.world_size
        if merges_leftovers(settings) and (
            self.lengths.may_repeat or self.spans.stop[-1] > ranks * self.fitting_anywhere
        ):
            fitting = np.minimum(fitting, self.fitting_anywhere * ranks // (ranks - 1))
        reachable = np.minimum(self._available, settings.max_cuts or UNLIMITED)
        binding = fitting < reachable
        if not binding.any():
            return otherwise or math.ceil(((reachable + 1) * self._weigh(self.spans.seconds, settings)).max())
        return math.ceil(self._needed(fitting + 1, settings)[binding].min()) - 1

    def _needed(self, cuts: np.ndarray, settings: SamplerSettings) -> np.ndarray:
        """The least ``max_duration`` at which each span can emit this many cuts, two or more."""
        ordered = self.lengths.ordered
        if settings.concatenate_cuts:  # limits the sum: the shortest cuts can join the span's own
            totals = np.cumsum(ordered[: int(min(cuts.max(), len(ordered)))])
            joined = (
                (cuts - 1) * ordered[0] if self.lengths.may_repeat else totals[np.minimum(cuts, len(totals) + 1) - 2]
            )
            return (joined + self._shortest) * (1 - 1e-9)  # the sum's rounding depends on the order
        if settings.is_strict or self.lengths.may_repeat:
            return cuts * self._weigh(self._shortest, settings)
        return cuts * self._weigh(ordered[np.minimum(self.spans.first + cuts - 2, self.spans.stop - 1)], settings)

    @staticmethod
    def _weigh(seconds: np.ndarray, settings: SamplerSettings) -> np.ndarray:
        return seconds if settings.quadratic_duration is None else seconds + seconds**2 / settings.quadratic_duration

    def never_filled(self, settings: SamplerSettings) -> np.ndarray:
        """The buckets whose cuts together make less than one batch: with ``drop_last``, never trained on."""
        room = (self._available + 1) * self._weigh(self.spans.seconds, settings) <= (settings.max_duration or np.inf)
        return room & (self._available < (settings.max_cuts or UNLIMITED))

    def lost_share(self, settings: SamplerSettings) -> float:
        """The most audio that ``drop_last`` can discard in an epoch, given a buffer that is large enough."""
        if not settings.drop_last or self.lengths.may_repeat:
            return 0.0
        spans, budget = self.spans, settings.max_duration or np.inf
        batch = (settings.max_cuts or UNLIMITED) * spans.seconds
        partial = np.minimum(batch - spans.seconds, budget * self._shortest / self._weigh(self._shortest, settings))
        partial = partial[-1] if settings.is_strict else np.minimum(partial, spans.audio).sum()
        last_step = (settings.world_size - 1) * np.minimum(batch, budget + spans.seconds).max()
        return min(float((partial + last_step) / spans.audio.sum()), 1.0)

    def _cuts_of(self, seconds: np.ndarray, settings: SamplerSettings) -> np.ndarray:
        """The size of a batch whose cuts all have this length."""
        assert settings.max_duration is not None
        cuts = settings.max_duration // self._weigh(seconds, settings)
        return np.minimum(np.maximum(cuts, 1), settings.max_cuts or UNLIMITED)

    def fewest_batches(self, settings: SamplerSettings) -> float:
        """A bound that is far quicker than :meth:`mean_cuts`."""
        return float(np.maximum(self.spans.cuts / self._cuts_of(self._shortest, settings), 1).sum())

    def mean_cuts(self, settings: SamplerSettings) -> np.ndarray:
        """The mean batch size of each bucket of a dynamic sampler, when cuts come in random order."""
        assert settings.max_duration is not None
        spans, budget, quadratic = self.spans, settings.max_duration, settings.quadratic_duration
        low, high = (self._cuts_of(seconds, settings)[:, None] for seconds in (spans.seconds, self._shortest))
        # A batch outgrows n cuts when all n are short enough that one more would fit.
        sizes = np.minimum(low - 1 + np.round((high - low + 1) ** _POWERS), high)
        longest = budget / (sizes + 1)
        if quadratic is not None:
            longest = (np.sqrt(1 + 4 * longest / quadratic) - 1) * quadratic / 2
        short_enough = np.searchsorted(self.lengths.ordered, longest, "right") - spans.first[:, None]
        outgrows = np.clip(short_enough / (spans.stop - spans.first)[:, None], 0, 1) ** sizes
        steps, before, after = np.diff(sizes), outgrows[:, :-1], outgrows[:, 1:]
        return low[:, 0] + (steps * (before + after) / 2 + (steps > 0) * (before - after) / 2).sum(axis=1)


def merges_leftovers(settings: SamplerSettings) -> bool:
    """lhotse shares the last batches among the ranks unchecked. With two ranks that only halves one batch."""
    return settings.world_size > 2 and not settings.drop_last
