"""What a model can take, whatever the card."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal, TypeVar, get_args

import numpy as np
from msgspec import Struct, structs

from preflight.errors import InputError
from preflight.memory.shape import Amount, PositiveAmount, PositiveCount

ROUND_HALF_UP = 0.500001  # as lhotse counts frames, though 1.005 * 100 is a little under 100.5
Seconds = TypeVar("Seconds", float, np.ndarray)  # of one cut, or a column

# What a cut's supervisions must be: anything; inside the cut, with a text; also exactly one; also as long as the cut.
# With "auto", the corpus decides.
Supervisions = Literal["auto", "any", "inside", "one", "one_whole"]


class FrameRule(Struct, frozen=True, kw_only=True):
    """A cut needs an output frame for each token, and has ``(input frames - offset) // stride`` of them.

    Any stack of convolutions reduces to this form. Zipformer's is rate 100, offset 13 and stride 4; wav2vec2's is
    rate 16000, offset 80 and stride 320.
    """

    rate: PositiveAmount = 100  # input frames, or samples, a second
    offset: int = 0
    stride: PositiveCount = 1
    count_repeats: bool = False  # CTC needs one more frame between equal neighbours

    def frames(self, seconds: Seconds) -> Seconds:
        return ((seconds * self.rate + ROUND_HALF_UP) // 1 - self.offset) // self.stride

    def allows(self, seconds: Seconds, tokens: int | np.ndarray, repeats: int | np.ndarray) -> Any:
        return (tokens + repeats if self.count_repeats else tokens) <= self.frames(seconds)


class Limits(Struct, frozen=True, kw_only=True):
    """Limits of the model, and what happens to a cut between the sampler and the model. All are inclusive.

    >>> whisper = preflight.Limits(max_cut_seconds=30, pads_to_seconds=30, max_tokens=448)
    """

    min_cut_seconds: Amount = 0.0
    max_cut_seconds: PositiveAmount | None = None
    max_tokens: PositiveCount | None = None
    max_cuts: PositiveCount | None = None  # in one batch
    frames: FrameRule | None = None
    pads_to_seconds: PositiveAmount | None = None  # every cut is padded to this, so its length costs nothing
    longest_factor: PositiveAmount = 1.0  # transforms can multiply a cut's length by this much...
    shortest_factor: PositiveAmount = 1.0  # ...or by this little...
    extra_seconds: Amount = 0.0  # ...and then add this
    min_eval_seconds: Amount | None = None  # where validation takes shorter cuts than training
    vocabulary: PositiveCount | None = None  # every label must be below this
    supervisions: Supervisions = "auto"
    # What the step was written for. A manifest that says otherwise is refused.
    num_features: PositiveCount | None = None
    frame_shift: PositiveAmount | None = None
    sampling_rate: PositiveCount | None = None
    resamples: bool = False  # the loader makes the model's input from any audio, so those three do not matter

    def __post_init__(self) -> None:
        if not 0 < self.shortest_factor <= 1 <= self.longest_factor < 1e6 or not self.extra_seconds >= 0:
            raise InputError("Limits need 0 < shortest_factor <= 1 <= longest_factor, and extra_seconds >= 0.")
        if self.max_cut_seconds is not None and not self.min_cut_seconds <= self.max_cut_seconds:
            raise InputError(f"min_cut_seconds is {self.min_cut_seconds}, above max_cut_seconds. Swap or change them.")
        if self.supervisions not in get_args(Supervisions):
            raise InputError(f"supervisions is {self.supervisions!r}, expected one of {get_args(Supervisions)}.")

    def longest(self, seconds: float) -> float:
        """The most seconds that the model can receive for a cut of this length."""
        return seconds * self.longest_factor + self.extra_seconds

    def for_manifest(self) -> Limits:
        """The same limits in terms of the lengths in the manifest, before any transform."""
        longest, frames = self.max_cut_seconds, self.frames
        return structs.replace(
            self,
            min_cut_seconds=self.min_cut_seconds / self.shortest_factor,
            max_cut_seconds=longest and max(longest - self.extra_seconds, 1e-9) / self.longest_factor,
            frames=frames and structs.replace(frames, rate=frames.rate * self.shortest_factor),
        )

    def for_validation(self, has_own_step: bool = True) -> Limits:
        """Too few frames for a transcript spoil a loss but crash nothing, so they never shrink a dev set."""
        limits = structs.replace(self, frames=None)
        if self.min_eval_seconds is None or not has_own_step:
            return limits
        return structs.replace(limits, min_cut_seconds=self.min_eval_seconds)

    def with_speed_factors(self, factors: Iterable[float]) -> Limits:
        """Allow for speed or tempo perturbation after sampling: at 0.9, a cut lasts 11% longer."""
        speeds = [1.0, *factors]
        if not min(speeds) > 0:
            raise InputError(f"Speed factors are {speeds[1:]}, expected numbers near 1, such as 0.9 and 1.1.")
        return structs.replace(
            self,
            longest_factor=self.longest_factor / min(speeds),
            shortest_factor=self.shortest_factor / max(speeds),
            extra_seconds=self.extra_seconds / min(speeds),
        )

    def with_transforms(
        self, transforms: Iterable[Any], frame_shift: float = 0.01, sampling_rate: int = 8000
    ) -> Limits:
        """Allow for lhotse's cut transforms, as given to a dataset's ``cut_transforms``.

        ``frame_shift`` and ``sampling_rate`` convert padding given in frames or samples; the default rate errs
        on the long side.
        """
        limits = self
        for transform in transforms:
            kinds = {kind.__name__ for kind in type(transform).__mro__}
            if kinds & {"PerturbSpeed", "PerturbTempo"}:
                limits = limits.with_speed_factors(transform.factors)
            elif "ExtraPadding" in kinds:
                extra = (transform.extra_frames or 0) * frame_shift + (transform.extra_samples or 0) / sampling_rate
                extra += transform.extra_seconds or 0
                limits = structs.replace(limits, extra_seconds=limits.extra_seconds + extra)
            elif "CutConcatenate" in kinds:
                factor = max(transform.duration_factor, 1.0)
                extra = limits.extra_seconds * factor + (getattr(transform, "max_duration", None) or 0)
                limits = structs.replace(limits, longest_factor=limits.longest_factor * factor, extra_seconds=extra)
        return limits
