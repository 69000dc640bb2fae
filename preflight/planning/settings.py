"""The arguments of a stock lhotse sampler that decide which batches it can emit."""

import math
import operator
from typing import Literal

from msgspec import Struct

from preflight.errors import InputError

SamplerKind = Literal["bucketing", "dynamic", "simple", "weighted"]

CLASS_NAMES: dict[SamplerKind, str] = {
    "bucketing": "DynamicBucketingSampler",
    "dynamic": "DynamicCutSampler",
    "simple": "SimpleCutSampler",
    "weighted": "WeightedSimpleCutSampler",
}


class SamplerSettings(Struct, frozen=True, kw_only=True):
    """Each field means what lhotse's argument of that name means."""

    sampler: SamplerKind = "bucketing"
    max_duration: int | float | None = None
    max_cuts: int | None = None
    num_buckets: int = 10
    duration_bins: tuple[float, ...] | None = None
    quadratic_duration: float | None = None
    drop_last: bool = False
    shuffle: bool = True
    buffer_size: int = 20_000
    num_cuts_for_bins_estimate: int = 10_000
    concatenate_cuts: bool = False
    num_samples: int | None = None
    world_size: int = 1
    seed: int = 0

    def __post_init__(self) -> None:
        if self.sampler not in CLASS_NAMES:
            raise InputError(f"sampler is {self.sampler!r}, expected one of {', '.join(CLASS_NAMES)}.")
        if self.max_duration is None and self.max_cuts is None:
            raise InputError("The sampler needs max_duration or max_cuts. Give the value that you train with.")
        for name in ("max_duration", "max_cuts", "quadratic_duration", "buffer_size", "num_samples", "world_size"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"{name} is {value}, expected a number above 0.")
        bins = self.duration_bins
        if bins is not None and not all(map(operator.le, (0.0, *bins), bins)):
            raise InputError(f"duration_bins are {list(bins)}, expected rising seconds.")
        if self.sampler == "bucketing" and bins is None and self.num_buckets < 2:
            raise InputError(f"num_buckets is {self.num_buckets}, and lhotse needs at least 2.")
        if self.is_strict and self.quadratic_duration is not None:
            raise InputError(f"{CLASS_NAMES[self.sampler]} has no quadratic_duration. Leave it out.")

    @property
    def is_strict(self) -> bool:
        """Whether a cut that would overfill a batch waits for the next one, instead of being added unchecked."""
        return self.sampler in ("simple", "weighted")
