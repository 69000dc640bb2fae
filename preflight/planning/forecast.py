"""What an epoch will look like under one level of a plan."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from preflight.memory.shape import Shape
from preflight.planning.capacity import Capacity


class Forecast(Struct, frozen=True, kw_only=True):
    peak_bytes: int  # the upper bound of the worst batch
    worst_batch: Shape
    steps_per_epoch: int  # on each rank
    audio_per_step_seconds: float  # on each rank, padding aside
    padding_share: float
    lost_share: float  # of the kept audio in an epoch, at most
    epoch_seconds: float  # of model time, without loading data


def forecast(
    capacity: Capacity,
    corners: Sequence[Shape],
    batches: np.ndarray,
    cuts: np.ndarray,
    audio: np.ndarray,
    padded_seconds: np.ndarray,
    tokens: np.ndarray,
    lost_share: float = 0.0,
) -> Forecast:
    """The arrays have an entry for each bucket; ``padded_seconds`` is the mean length of a batch's longest cut."""
    curve, ranks = capacity.profile.train, capacity.budget.world_size
    peaks = peak_bytes(capacity, corners)
    padded_seconds = np.maximum(padded_seconds, capacity.profile.limits.pads_to_seconds or 0)
    busy = batches * curve.step_seconds(cuts / batches, padded_seconds, tokens)
    return Forecast(
        peak_bytes=math.ceil(peaks.max()),
        worst_batch=corners[int(peaks.argmax())],
        steps_per_epoch=math.ceil(batches.sum() / ranks - 1e-9),
        audio_per_step_seconds=float(audio.sum() / batches.sum()),
        padding_share=max(float(1 - audio.sum() / (cuts * padded_seconds).sum()), 0.0),
        lost_share=lost_share,
        epoch_seconds=float(busy.sum() / ranks),
    )


def peak_bytes(capacity: Capacity, shapes: Sequence[Shape]) -> np.ndarray:
    cuts, seconds, tokens = np.array([(shape.cuts, shape.seconds, shape.tokens) for shape in shapes]).T
    return capacity.profile.train.upper_bytes(cuts, seconds, tokens)
