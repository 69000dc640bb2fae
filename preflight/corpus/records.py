"""The fields of a lhotse cut that decide its shape, and lhotse's rules for deriving the rest.

``Raw`` fields are named only so that a key which lhotse would refuse stands out. ``Any`` fields are only compared.
"""

from __future__ import annotations

import math
from typing import Annotated, Any, Literal, cast

import numpy as np
from msgspec import UNSET, Meta, Raw, Struct

CutType = Literal["MonoCut", "Cut", "MultiCut", "MixedCut", "PaddingCut"]

Size = Annotated[int, Meta(ge=0, le=2**40)]

_SKIPPED = Raw()
NO_DURATION = cast(float, UNSET)


class Supervision(Struct, gc=False, forbid_unknown_fields=True):
    start: float
    duration: float
    text: str | None = None
    id: Raw = _SKIPPED
    recording_id: Any = None
    channel: Any = 0
    language: Raw = _SKIPPED
    speaker: Raw = _SKIPPED
    gender: Raw = _SKIPPED
    custom: Raw = _SKIPPED
    alignment: Raw = _SKIPPED


class Recording(Struct, gc=False, frozen=True):
    sampling_rate: Size
    duration: float = math.inf
    id: Any = None  # None where this only gives a rate
    num_samples: float = math.nan
    channel_ids: list[Any] | None = None


class Matrix(Struct, gc=False, frozen=True):
    """A cut's stored features, which may cover more than the cut."""

    num_features: Size
    frame_shift: float
    sampling_rate: Size
    start: float = 0.0
    num_frames: Size | None = None
    duration: float | None = None  # None where this only gives sizes
    recording_id: Any = None
    channels: Any = None
    padding_frames: Size | None = None  # a PaddingCut's frame count is stored, not derived


class Features(Struct, gc=False, frozen=True):
    """What many cuts have in common. Cuts with only a recording get its rate and no frame shift."""

    num_features: int
    frame_shift: float
    sampling_rate: int
    padding_frames: int | None = None


NO_RECORDING = Recording(0)
NO_FEATURES = Matrix(0, 0.0, 0)


class Track(Struct, gc=False):
    cut: Cut
    type: CutType
    offset: float = 0.0
    mute: bool = False


class Cut(Struct, gc=False, forbid_unknown_fields=True):
    id: str
    start: float = 0.0
    duration: float = NO_DURATION
    channel: Any = 0
    supervisions: tuple[Supervision, ...] = ()
    features: Matrix = NO_FEATURES
    recording: Recording = NO_RECORDING
    custom: Raw = _SKIPPED
    type: CutType | None = None  # the cut inside a track may have none
    tracks: tuple[Track, ...] = ()
    transforms: Raw = _SKIPPED
    snr_reference: Track | None = None
    sampling_rate: Size = 0
    feat_value: Raw = _SKIPPED
    num_frames: Size | None = None
    num_features: Size | None = None
    frame_shift: float | None = None
    num_samples: Raw = _SKIPPED
    video: Raw = _SKIPPED


def flatten(cut: Cut, kind: CutType | None) -> None:
    """Give a cut of any type the duration, supervisions and features that lhotse derives for it."""
    cut.type = kind
    if kind == "MixedCut":
        _flatten_mix(cut)
    elif kind is None:
        raise ValueError('it has no "type", expected MonoCut, MultiCut, MixedCut or PaddingCut')
    elif cut.duration is NO_DURATION:
        raise ValueError("duration is missing, expected seconds as a number")
    elif kind == "PaddingCut":
        cut.recording = Recording(cut.sampling_rate)
        if cut.num_frames is not None:
            size, shift = cut.num_features or 0, cut.frame_shift or 0.0
            cut.features = Matrix(size, shift, cut.sampling_rate, padding_frames=cut.num_frames)


def _flatten_mix(cut: Cut) -> None:
    if not cut.tracks:
        raise ValueError("a MixedCut needs at least one track")
    audible = [track for track in cut.tracks if not track.mute]
    if not audible:
        audible = [*cut.tracks, cut.snr_reference] if cut.snr_reference else [*cut.tracks]
    supervisions: list[Supervision] = []
    ends = []
    lead = None
    for track in audible:
        inner = track.cut
        flatten(inner, track.type)
        ends.append(track.offset + inner.duration)
        if track.offset:
            for supervision in inner.supervisions:
                supervision.start += track.offset
        supervisions += inner.supervisions
        if lead is None and track.type != "PaddingCut":
            lead = inner
    lead = lead or audible[0].cut
    cut.duration = round(max(ends), 8)
    cut.supervisions = tuple(supervisions)
    cut.recording = lead.recording
    cut.features = features = lead.features
    if features.padding_frames is not None:
        cut.features = Matrix(features.num_features, features.frame_shift, features.sampling_rate)


def count_frames(seconds: np.ndarray, features: Features) -> np.ndarray:
    """lhotse's ``compute_num_frames``; -1 without features or without a usable duration."""
    if features.padding_frames is not None:
        return np.full(len(seconds), features.padding_frames)
    hop = np.rint(features.frame_shift * features.sampling_rate)
    if not hop >= 1:
        return np.full(len(seconds), -1)
    with np.errstate(invalid="ignore", over="ignore"):
        frames = np.floor((np.rint(seconds * features.sampling_rate) + hop // 2) / hop)  # far faster than //
        return np.where((frames >= 0) & (frames < 2**53), frames, -1).astype(np.int64)
