"""The batches that confirm a plan.

Memory never falls as a batch gains cuts, seconds or tokens, but it can jump. So a plan is confirmed only when each of
its worst shapes is at or below one that ran, and it must be made with few enough of them.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from preflight.memory.shape import Shape
from preflight.planning.capacity import Capacity

STEP_ALLOWANCE = 100  # for calibration and confirmation together
SPARE_RUNS = 14  # for warming up, and for batches that fail
FEWEST_RUNS = 14  # a plan gets these even where calibration was costly
DEV_RUNS = 8


def planned_runs(calibration_steps: int, steps_per_run: float) -> int:
    return max(int((STEP_ALLOWANCE - calibration_steps) / steps_per_run) - SPARE_RUNS, FEWEST_RUNS)


def runs_allowed(capacity: Capacity, is_dev: bool) -> tuple[int, int]:
    """For a plan's buckets, and for all of its advice."""
    profile = capacity.profile
    runs = profile.planned_runs
    for_dev = min(DEV_RUNS, runs // 4)
    runs = for_dev if is_dev else runs - for_dev * (profile.validation is not None)
    return runs - min(runs // 4, 2 if profile.buckets_only else runs), runs


def passed_cuts(capacity: Capacity, seconds: ArrayLike, tokens: ArrayLike) -> np.ndarray:
    """The most cuts of this size that are within a batch which has passed already."""
    cuts = np.zeros(np.broadcast(seconds, tokens).shape, np.int64)
    for shape in capacity.profile.train.passed:
        within = np.less_equal(seconds, shape.seconds) & np.less_equal(tokens, shape.tokens)
        cuts = np.maximum(cuts, shape.cuts * within)
    return cuts


def runs_for(
    corners: Iterable[Shape], capacity: Capacity, ran: Sequence[Shape] = (), most: float = np.inf
) -> list[Shape]:
    """Few shapes that fit and that, with those that ran, have every corner at or below one of them; longest first.

    The search stops once there are more than ``most``.
    """
    padded = capacity.profile.limits.pads_to_seconds or 0
    sizes = _columns(corners)
    sizes[:, 1] = np.maximum(sizes[:, 1], padded)
    sizes = sizes[np.lexsort((-sizes[:, 0], -sizes[:, 2], -sizes[:, 1]))]
    within = np.asarray((sizes[:, None] <= _columns([*capacity.profile.train.passed, *ran])).all(axis=2))
    waiting = sizes[~within.any(axis=1)]
    runs: list[Shape] = []
    while len(waiting) and len(runs) <= most:
        # The longest takes in all that it can. More tokens often cost nothing, and cover the advice that follows.
        wordiest = [1, waiting[0, 1], sizes[sizes[:, 1] <= waiting[0, 1], 2].max()]
        others = np.maximum(np.vstack([waiting, wordiest]), waiting[0])
        most_cuts = capacity.by_memory(waiting[0, 1], others[:, 2])
        fits = others[:, 0] <= most_cuts
        joined = np.maximum.accumulate(np.vstack([waiting[0], others[fits]]))
        together = np.count_nonzero(joined[1:, 0] <= np.minimum.accumulate(most_cuts[fits]))
        cuts, seconds, tokens = largest = joined[together]
        runs.append(Shape(int(cuts), float(seconds), int(tokens)))
        waiting = waiting[~(waiting <= largest).all(axis=1)]
    return runs


def _columns(shapes: Iterable[Shape]) -> np.ndarray:
    return np.array([(shape.cuts, shape.seconds, shape.tokens) for shape in shapes], float).reshape(-1, 3)
