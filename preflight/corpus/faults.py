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
    INCONSISTENT = 256  # its fields contradict each other, so lhotse's validate refuses it


_PAST_SOURCE, _INCONSISTENT = int(Flag.PAST_SOURCE), int(Flag.INCONSISTENT)  # looking a member up is slow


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
    """Runs for every cut of a scan, so the usual cut must get through it without a call.

    Its tests are the kind that Python runs quickest: each is a branch, and none is chained.
    """
    start, seconds, channel = cut.start, cut.duration, cut.channel
    recording, matrix = cut.recording, cut.features
    is_usual, source, end = True, None, start + seconds - 1e-6
    if matrix is not None and (stored := matrix.duration) is not None:
        source, begins = matrix.recording_id, matrix.start
        excess = stored / (matrix.frame_shift or 1.0) - (matrix.num_frames or 0)
        if (
            start < begins
            or begins < 0.0
            or end > begins + stored
            or excess * excess > 0.24
            or matrix.channels != channel
        ):
            is_usual = False
    if recording is not None and (name := recording.id) is not None:
        source, stored, channels = name, recording.duration, recording.channel_ids
        excess = stored * recording.sampling_rate - recording.num_samples
        if end > stored or excess * excess > 64.0 or (channels is not None and channel not in channels):
            is_usual = False
    if start < 0.0:
        is_usual = False
    if len(supervisions := cut.supervisions) == 1:
        only = supervisions[0]
        if (
            only.duration == seconds
            and only.start == 0.0
            and only.recording_id == source
            and only.channel == channel
            and (only.text or "") >= "!"
        ):
            return 0 if is_usual else _source_faults(cut)
    faults = _supervision_faults(cut) | _INCONSISTENT * _has_stray_supervision(cut)
    return faults if is_usual else faults | _source_faults(cut)


def mix_faults(cut: Cut) -> int:
    faults = _supervision_faults(cut)
    for track in cut.tracks:
        own = (mix_faults if track.cut.tracks else plain_faults)(track.cut) if not track.mute else 0
        faults |= own & (_PAST_SOURCE | _INCONSISTENT) | _INCONSISTENT * (track.offset < 0)
    return faults


def _source_faults(cut: Cut) -> int:
    return _PAST_SOURCE * _is_past_source(cut) | _INCONSISTENT * _has_odd_source(cut)


def _has_odd_source(cut: Cut) -> bool:
    """lhotse's ``validate_features`` and ``validate_recording``, and the cut's channel in each."""
    matrix, recording = cut.features, cut.recording
    has_features = matrix and matrix.duration is not None
    if has_features and (matrix.start < 0 or matrix.channels != cut.channel):
        return True
    if has_features and matrix.num_frames != _frames(cut, matrix.duration or 0):
        return True
    if not recording or recording.id is None:
        return False
    mismatch = abs(recording.num_samples / max(recording.sampling_rate, 1) - recording.duration)
    channels = recording.channel_ids
    return mismatch > audio_tolerance_seconds() or (channels is not None and not _holds(channels, cut.channel))


def _has_stray_supervision(cut: Cut) -> bool:
    """One of another recording or channel. lhotse asks this only of a MonoCut."""
    has_recording = cut.recording and cut.recording.id is not None
    if not (has_recording or (cut.features and cut.features.duration is not None)):
        return False
    if isinstance(cut, Cut) and cut.type == "MultiCut":
        return False
    source, channel = cut.recording.id if has_recording else cut.features.recording_id, cut.channel
    return any(
        one.recording_id != source
        or (one.channel != channel and not (_holds(one.channel, channel) and _holds(channel, one.channel)))
        for one in cut.supervisions
    )


def _holds(channels: object, others: object) -> bool:
    """Each is one channel or a list."""
    held = channels if isinstance(channels, list) else [channels]
    return all(one in held for one in (others if isinstance(others, list) else [others]))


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


def _is_past_source(cut: Cut) -> bool:
    if cut.start < 0 or (cut.recording and _is_past_audio(cut)):
        return True
    return bool(cut.features and cut.features.num_frames and _is_past_features(cut))


def _is_past_audio(cut: Cut) -> bool:
    available = cut.recording.duration - cut.start
    return available < cut.duration and (available <= 0 or available < cut.duration - audio_tolerance_seconds())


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
