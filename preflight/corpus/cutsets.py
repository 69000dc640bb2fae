"""lhotse objects as cut records. They are recognised by their attributes, so that lhotse need not be imported."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import TYPE_CHECKING, cast

from preflight.corpus import lhotse_internals
from preflight.corpus.lhotse_internals import require_finite as require_finite
from preflight.corpus.records import Cut, CutType, Matrix, Recording, Supervision, Track
from preflight.errors import InputError

if TYPE_CHECKING:
    import lhotse

_matrix_fields = attrgetter(*(name for name in Matrix.__struct_fields__ if name != "padding_frames"))
_recording_fields = attrgetter(*Recording.__struct_fields__)


def is_cut(item: object) -> bool:
    return hasattr(item, "supervisions") and hasattr(item, "has_features")


def backing_files(cuts: object) -> list[str] | None:
    """The local files that a lazy CutSet reads unchanged and in order; None if it does anything more."""
    found = list(lhotse_internals.branches(cuts, any_order=False))
    paths = [b.origin for b in found if isinstance(b.origin, str) and not (b.stages or b.is_shar)]
    return paths if len(paths) == len(found) else None


def records(cuts: Iterable[lhotse.cut.Cut]) -> Iterator[Cut]:
    for cut in cuts:
        if type(cut).__name__ != "MonoCut" and not is_cut(cut):
            raise InputError(f"Expected cuts, found a {type(cut).__name__}. Make cuts with CutSet.from_manifests.")
        yield _record(cut)


def _record(cut: lhotse.MonoCut) -> Cut:
    seconds, kind = math.nan if cut.duration is None else cut.duration, type(cut).__name__
    if isinstance(seconds, str):
        raise InputError(f'CutSet (cut "{cut.id}"): duration is {seconds!r}, expected seconds as a number.')
    supervisions = tuple(
        [
            Supervision(s.start, s.duration, s.text, recording_id=s.recording_id, channel=s.channel)
            for s in cut.supervisions
        ]
    )
    record = Cut(str(cut.id), duration=seconds, supervisions=supervisions, type=cast(CutType, kind))
    if kind not in ("MixedCut", "PaddingCut"):  # the usual cut, without lhotse's slow properties
        record.start, record.channel = cut.start, cut.channel
        if cut.features:
            record.features = Matrix(*_matrix_fields(cut.features))
        if cut.recording:
            record.recording = Recording(*_recording_fields(cut.recording))
        return record
    rate = cut.sampling_rate if cut.has_features or cut.has_recording else 0
    record.recording = Recording(rate)
    if cut.has_features:
        frames = cut.num_frames if kind == "PaddingCut" else None
        record.features = Matrix(cut.num_features or 0, cut.frame_shift or 0.0, rate, padding_frames=frames)
    if kind == "MixedCut":
        record.tracks = tuple([Track(_record(t.cut), t.type, t.offset, getattr(t, "mute", False)) for t in cut.tracks])
    return record


def transcript(cut: lhotse.MonoCut) -> str:
    """The text that a scan counts for a lhotse cut."""
    return " ".join([supervision.text for supervision in cut.supervisions if supervision.text])
