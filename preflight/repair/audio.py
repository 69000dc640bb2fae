"""Reading a cut's audio for alignment, from local files only."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from preflight.repair.entries import Entry, leaves


class Unreadable(Exception):
    """The audio of one cut cannot, or must not, be read."""


class CutAudio:
    def __init__(self, entry: Entry) -> None:
        from lhotse.cut.set import deserialize_cut

        bare = copy.deepcopy(entry.item)
        for leaf, _ in leaves(bare):
            for key in ("supervisions", "features", "custom"):
                leaf.pop(key, None)
        for sources in _source_lists(bare):
            for source in sources:
                _require_local_file(source)
        try:
            self._cut = deserialize_cut(bare)
        except Exception as error:  # lhotse asserts, and its transforms import what they need
            raise Unreadable(_summary(error)) from None
        if not self._cut.has_recording:
            raise Unreadable("the cut has features but no recording")

    def read(self, start: float, end: float, sampling_rate: int) -> np.ndarray:
        """One channel: the mean of the cut's."""
        from lhotse.audio.backend import LibsndfileBackend, get_current_audio_backend, set_current_audio_backend
        from scipy.signal import resample_poly

        previous = get_current_audio_backend()
        set_current_audio_backend(LibsndfileBackend())  # lhotse's other backends pass the path through a shell
        try:
            samples = self._cut.truncate(offset=start, duration=end - start, preserve_id=True).load_audio().mean(axis=0)
        except Exception as error:
            raise Unreadable(_summary(error)) from None
        finally:
            set_current_audio_backend(previous)
        common = math.gcd(sampling_rate, self._cut.sampling_rate)
        return resample_poly(samples, sampling_rate // common, self._cut.sampling_rate // common).astype(np.float32)


def _source_lists(value: Any) -> Iterator[Any]:
    """Wherever they are: a transform can hold a recording too, such as a room's impulse response."""
    if isinstance(value, dict) and "sources" in value:
        yield value["sources"] if isinstance(value["sources"], list) else [None]
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _source_lists(inner)


def _require_local_file(source: Any) -> None:
    kind, path = (source.get("type"), source.get("source")) if isinstance(source, dict) else (None, None)
    if kind != "file" or not isinstance(path, str):
        raise Unreadable(f"its source is of type {kind!r}, and preflight runs no command and opens no URL")
    if ".tar/" in path:  # lhotse would hand the archive's name to a reader that takes pipes and URLs
        raise Unreadable(f"{path}: preflight reads no audio from inside archives")
    if not os.path.isfile(path):
        raise Unreadable(f"{path}: no such file")


def _summary(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
