"""lhotse objects as cut records. They are recognised by their attributes, so that lhotse need not be imported."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

from preflight.corpus.records import NO_FEATURES, Cut, Features, Recording, StoredFrames, Supervision
from preflight.errors import InputError


def is_cut(item: Any) -> bool:
    return hasattr(item, "supervisions") and hasattr(item, "has_features")


def backing_files(cuts: Any) -> list[str] | None:
    """The local files that a lazy CutSet reads unchanged and in order; None if it does anything more."""
    kind = type(cuts).__name__
    if kind == "CutSet":
        return backing_files(cuts.data)
    if kind == "LazyManifestIterator" and os.path.isfile(cuts.path):
        return [os.fspath(cuts.path)]
    if kind == "LazyIteratorChain" and not cuts.shuffle_iters and hasattr(cuts, "iterators"):
        parts = [backing_files(part) for part in cuts.iterators]
        return [path for part in parts for path in part or ()] if all(parts) else None
    return None


def require_finite(cuts: Any) -> None:
    if _never_ends(cuts):
        raise InputError("The CutSet repeats for ever. Scan it before repeat() or infinite_mux(), with weights=.")


def records(cuts: Iterable[Any]) -> Iterator[Cut]:
    for cut in cuts:
        if type(cut).__name__ != "MonoCut" and not is_cut(cut):
            raise InputError(f"Expected cuts, found a {type(cut).__name__}. Make cuts with CutSet.from_manifests.")
        yield _record(cut)


def _never_ends(cuts: Any) -> bool:
    kind = type(cuts).__name__
    if kind == "LazyInfiniteApproximateMultiplexer" or (kind == "LazyRepeater" and cuts.times is None):
        return True
    if kind != "CutSet" and not kind.startswith("Lazy"):
        return False
    inner = [getattr(cuts, name, None) for name in ("data", "iterator", "source")]
    endless = [_never_ends(part) for part in getattr(cuts, "iterators", ())]
    return any(map(_never_ends, inner)) or (all(endless) if getattr(cuts, "stop_early", False) else any(endless))


def _record(cut: Any) -> Cut:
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


def transcript(cut: Any) -> str:
    """The text that a scan counts for a lhotse cut."""
    return " ".join([supervision.text for supervision in cut.supervisions if supervision.text])
