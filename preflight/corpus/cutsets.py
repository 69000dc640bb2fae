"""lhotse objects as cut records. They are recognised by their attributes, so that lhotse need not be imported."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from preflight.corpus import lhotse_internals
from preflight.corpus.lhotse_internals import require_finite as require_finite
from preflight.corpus.records import NO_FEATURES, Cut, Features, Recording, StoredFrames, Supervision
from preflight.errors import InputError

if TYPE_CHECKING:
    import lhotse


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
    seconds = cut.duration
    if isinstance(seconds, str | None):
        raise InputError(f'CutSet (cut "{cut.id}"): duration is {seconds!r}, expected seconds as a number.')
    kind, features = type(cut).__name__, NO_FEATURES
    stored = cut.features if kind == "MonoCut" else None  # the usual cut, without lhotse's slow properties
    rate = stored.sampling_rate if stored else cut.sampling_rate if cut.has_features or cut.has_recording else 0
    if stored:
        features = Features(stored.num_features, stored.frame_shift, rate)
    elif cut.has_features and kind == "PaddingCut":
        features = StoredFrames(cut.num_features or 0, cut.frame_shift or 0.0, rate, cut.num_frames)
    elif cut.has_features:
        features = Features(cut.num_features, cut.frame_shift, rate)
    supervisions = tuple([Supervision(s.start, s.duration, s.text) for s in cut.supervisions])
    return Cut(str(cut.id), duration=seconds, supervisions=supervisions, features=features, recording=Recording(rate))


def transcript(cut: lhotse.MonoCut) -> str:
    """The text that a scan counts for a lhotse cut."""
    return " ".join([supervision.text for supervision in cut.supervisions if supervision.text])
