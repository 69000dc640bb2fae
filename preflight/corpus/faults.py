"""What in a cut's structure can stop training. The scan and the samplers ask the same function."""

from __future__ import annotations

import enum
import math
from typing import TYPE_CHECKING

from preflight.corpus import cutsets
from preflight.corpus.lhotse_internals import audio_tolerance_seconds
from preflight.corpus.records import Cut

if TYPE_CHECKING:
    import lhotse

SUPERVISION_TOLERANCE_SECONDS = 0.002  # lhotse's validate_for_asr
FEATURE_START_TOLERANCE_SECONDS = 0.001  # lhotse's Features.load
USUAL_FRAME_SHIFT, USUAL_RATE = 0.01, 16_000  # for cuts whose features are computed in training


class Flag(enum.IntEnum):
    NO_SUPERVISION = 1
    SEVERAL_SUPERVISIONS = 2
    STICKS_OUT = 4  # a supervision starts before the cut, ends after it, or has no length
    NO_TEXT = 8  # no words
    UNKNOWN_PIECES = 16  # needs a tokenizer, so only a scan sets it
    SHORT_SUPERVISION = 32  # the only one has fewer frames than the cut, and recipes take its length for the input's
    PAST_SOURCE = 64  # the cut reaches outside its recording or features, by more than lhotse forgives
    NULL_TEXT = 128  # a text is None, which breaks collation where "" does not


def faults_of(cut: lhotse.cut.Cut | Cut) -> int:
    """The bits of :class:`Flag` for a lhotse cut, or a flattened record.

    >>> from lhotse import MonoCut
    >>> Flag(faults_of(MonoCut("silence", start=0, duration=2.0, channel=0))).name
    'NO_SUPERVISION'
    """
    if type(cut).__name__ == "MonoCut":  # it has the attributes of a record
        return plain_faults(cut)
    record = cut if isinstance(cut, Cut) else next(cutsets.records([cut]))
    return mix_faults(record) if record.tracks else plain_faults(record)


def plain_faults(cut: Cut) -> int:
    """Runs for every cut of a scan, so the usual cut must get through it without a call."""
    start, seconds, supervisions = cut.start, cut.duration, cut.supervisions
    is_usual = (
        len(supervisions) == 1
        and (only := supervisions[0]).duration == seconds
        and only.start == 0.0
        and (only.text or "") >= "!"
    )
    faults = 0 if is_usual else _supervision_faults(cut)
    recording, matrix = cut.recording, cut.features
    if start < 0.0 or (recording and start + seconds > recording.duration and _is_past_audio(cut)):
        return faults | Flag.PAST_SOURCE
    if matrix and (frames := matrix.num_frames):
        offset = start - matrix.start
        if (offset < 0.0 or offset + seconds > (frames + 0.5) * matrix.frame_shift) and _is_past_features(cut):
            return faults | Flag.PAST_SOURCE
    return faults


def mix_faults(cut: Cut) -> int:
    faults = _supervision_faults(cut)
    for track in cut.tracks:
        if not track.mute:
            faults |= (mix_faults if track.cut.tracks else plain_faults)(track.cut) & Flag.PAST_SOURCE
    return faults


def _supervision_faults(cut: Cut) -> int:
    supervisions = cut.supervisions
    if not supervisions:
        return Flag.NO_SUPERVISION
    faults, has_words = 0, False
    for one in supervisions:
        ends_inside = round(one.start + one.duration, 8) <= cut.duration + SUPERVISION_TOLERANCE_SECONDS
        if not (one.start >= -SUPERVISION_TOLERANCE_SECONDS and one.duration > 0 and ends_inside):
            faults |= Flag.STICKS_OUT
        if (text := one.text) is None:
            faults |= Flag.NULL_TEXT
        elif text >= "!" or max(text, default="") >= "!":  # as a scan counts words
            has_words = True
    if len(supervisions) > 1:
        faults |= Flag.SEVERAL_SUPERVISIONS
    elif not faults & Flag.STICKS_OUT and (one.start or one.duration < cut.duration):
        is_short = _frames(cut, one.start) > 0 or _frames(cut, one.duration) < _frames(cut, cut.duration)
        faults |= Flag.SHORT_SUPERVISION * is_short
    return faults if has_words else faults | Flag.NO_TEXT


def _is_past_audio(cut: Cut) -> bool:
    available = cut.recording.duration - cut.start
    return available <= 0 or available < cut.duration - audio_tolerance_seconds()


def _is_past_features(cut: Cut) -> bool:
    """lhotse repeats one missing frame."""
    offset = cut.start - cut.features.start
    missing = _frames(cut, max(offset, 0)) + _frames(cut, cut.duration) - (cut.features.num_frames or 0)
    return offset < -FEATURE_START_TOLERANCE_SECONDS or missing > 1


def _frames(cut: Cut, seconds: float) -> float:
    """lhotse's ``compute_num_frames``."""
    shift = (cut.features and cut.features.frame_shift) or USUAL_FRAME_SHIFT
    rate = (cut.features and cut.features.sampling_rate) or (cut.recording and cut.recording.sampling_rate)
    samples, hop = seconds * (rate or USUAL_RATE), shift * (rate or USUAL_RATE)
    return (round(samples) + round(hop) // 2) // max(round(hop), 1) if math.isfinite(samples + hop) else math.nan
