"""Reading a cut's audio for alignment, from local files only."""

import copy
import math
import os
from collections.abc import Callable
from typing import BinaryIO

import numpy as np

from preflight.repair.cuts import Fault, RawCut, leaves

MAX_MISSING_SECONDS = 0.1  # at the end of a file, through a rounded duration

Audio = Callable[[float, float, int], np.ndarray]  # one channel from a start to an end in the cut, at a sampling rate


def read_file(
    source: str | BinaryIO, offset: float, channel: int | None, start: float, end: float, sampling_rate: int
) -> np.ndarray:
    """The :data:`Audio` of a clip that begins ``offset`` seconds into a file."""
    import soundfile

    if isinstance(source, str) and not os.path.isfile(source):
        raise Fault("audio_unreadable", "missing_file", path=source)
    try:
        with soundfile.SoundFile(source) as file:
            file.seek(round((offset + start) * file.samplerate))
            samples = file.read(round((end - start) * file.samplerate), "float32", always_2d=True)
            if len(samples) < (end - start - MAX_MISSING_SECONDS) * file.samplerate:
                raise Fault("audio_unreadable", "other_length", seconds=file.frames / file.samplerate)
            chosen = samples.mean(axis=1) if channel is None else samples[:, channel]
            return _resample(chosen, file.samplerate, sampling_rate)
    except (RuntimeError, IndexError, TypeError) as error:
        raise _unreadable(error) from None


class CutAudio:
    def __init__(self, cut: RawCut) -> None:
        from lhotse.cut.set import deserialize_cut

        bare = copy.deepcopy(cut.item)
        for leaf, _ in leaves(bare):
            for key in ("supervisions", "features", "custom"):
                leaf.pop(key, None)
        _require_local_files(bare)
        try:
            self._cut = deserialize_cut(bare)
        except Exception as error:  # lhotse asserts, and its transforms import what they need
            raise _unreadable(error) from None
        if not self._cut.has_recording:
            raise Fault("audio_unreadable", "no_recording")

    def read(self, start: float, end: float, sampling_rate: int) -> np.ndarray:
        """One channel: the mean of the cut's."""
        from lhotse.audio.backend import LibsndfileBackend, get_current_audio_backend, set_current_audio_backend

        previous = get_current_audio_backend()
        set_current_audio_backend(LibsndfileBackend())  # lhotse's other backends pass the path through a shell
        try:
            samples = self._cut.truncate(offset=start, duration=end - start, preserve_id=True).load_audio().mean(axis=0)
        except Exception as error:
            raise _unreadable(error) from None
        finally:
            set_current_audio_backend(previous)
        return _resample(samples, self._cut.sampling_rate, sampling_rate)


def _resample(samples: np.ndarray, old_rate: int, new_rate: int) -> np.ndarray:
    from scipy.signal import resample_poly

    common = math.gcd(old_rate, new_rate)
    return resample_poly(samples, new_rate // common, old_rate // common).astype(np.float32)


def _require_local_files(value: object) -> None:
    """Wherever they are: a transform can hold a recording too, such as a room's impulse response."""
    sources = value.get("sources", []) if isinstance(value, dict) else []
    for source in sources if isinstance(sources, list) else [None]:
        kind, path = (source.get("type"), source.get("source")) if isinstance(source, dict) else (None, None)
        if kind != "file" or not isinstance(path, str):
            raise Fault("audio_unreadable", "not_a_file", source_type=repr(kind))
        # lhotse would hand an archive's name to a reader that takes pipes and URLs.
        if ".tar/" in path or not os.path.isfile(path):
            raise Fault("audio_unreadable", "in_archive" if ".tar/" in path else "missing_file", path=path)
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _require_local_files(inner)


def _unreadable(error: Exception) -> Fault:
    return Fault("audio_unreadable", "error", error=str(error).strip().partition("\n")[0][:200] or type(error).__name__)
