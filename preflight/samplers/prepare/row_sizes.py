"""The seconds and tokens of a loaded row, whatever its layout."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from numbers import Integral, Real
from typing import Any

from preflight.corpus.cutsets import is_cut, transcript
from preflight.corpus.fields import SECONDS_COLUMNS, TEXT_COLUMNS
from preflight.corpus.formats.headers import read_header
from preflight.errors import InputError
from preflight.samplers.prepare.contents import USUAL_RATE, Path, leaf_at, leaves, shape_of

FRAME_RATE = 100
SAMPLING_RATES = (8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000)
FEWEST_SAMPLES, MOST_CHANNELS = 4000, 8  # tell a waveform from features

Leaves = dict[Path, Any]


@dataclass(frozen=True)
class RowLayout:
    """Where rows keep their audio and their texts. The first text is the one that the plan counts."""

    audio: Path | None
    axis: int  # of time, if the audio is an array
    rate: float
    texts: tuple[Path, ...]
    labels: tuple[Path, ...]  # the texts that are token ids, and differ in length

    @classmethod
    def of(cls, rows: Sequence[Any], needs_audio: bool) -> RowLayout:
        samples = [dict(leaves(row)) for row in rows]
        values: dict[Path, list[Any]] = {}
        for path, value in chain.from_iterable(sample.items() for sample in samples):
            if value is not None and not (isinstance(value, list) and not value):
                values.setdefault(path, []).append(value)
        shapes = {path: [shape_of(value) for value in column] for path, column in values.items()}
        arrays = [path for path in values if all(shapes[path]) and _is_numeric(values[path][0])]
        arrays.sort(key=lambda path: -sum(map(math.prod, shapes[path])))
        varying = [path for path in arrays if len(set(shapes[path])) > 1]
        floats = [path for path in arrays if _is_signal(values[path][0])]
        choices = [
            *(path for path in floats if path in varying),
            *(path for path in values if _name(path) in SECONDS_COLUMNS and isinstance(values[path][0], Real)),
            *(path for path in values if _holds_audio(values[path][0])),
            *floats,
            *(arrays if needs_audio else ()),
        ]
        if not choices and needs_audio:
            raise InputError(
                f"preflight finds no audio, features or duration in the dataset's rows (a {type(rows[0]).__name__}). "
                "Pass seconds=, a function from a row to the length of its audio, or corpus=, the rows' manifest."
            )
        audio = choices[0] if choices else None
        axis, rate = 0, 1000.0 if audio and _name(audio).endswith("_ms") else 1.0
        if audio in arrays:
            axis, rate = _time_axis(shapes[audio], samples[0])
        labels = [path for path in arrays if path not in floats and path != audio and "mask" not in _name(path)]
        strings = [path for path in values if any(_is_text(value, _name(path)) for value in values[path])]
        strings.sort(key=lambda path: (_name(path) not in TEXT_COLUMNS, -sum(_length(v) for v in values[path])))
        telling = tuple(path for path in labels if path in varying)
        return cls(audio, axis, rate, tuple(dict.fromkeys([*telling, *strings, *labels])), telling)

    def seconds(self, row: Any) -> float:
        value = None if self.audio is None else leaf_at(row, self.audio)
        if shape := shape_of(value):
            return shape[self.axis] / self.rate
        if isinstance(value, Real):
            return float(value) / self.rate
        return math.nan if value is None or isinstance(value, list) else _audio_seconds(value)

    def counts(self, row: Any, encode: Callable[[str], Sequence[Any]]) -> list[int]:
        found = (leaf_at(row, path) for path in self.texts)
        texts = (transcript(value) if is_cut(value) else value for value in found)
        return [len(encode(str(text))) if isinstance(text, str) else _length(text) for text in texts]


def _name(path: Path) -> str:
    return str(path[-1]).lower() if path else ""


def _length(value: Any) -> int:
    return len(value) if isinstance(value, str) else max(shape_of(value), default=0)


def _first_number(array: Any) -> Any:
    return _first_number(array[0]) if isinstance(array, list) else array


def _is_numeric(array: Any) -> bool:
    return getattr(getattr(array, "dtype", None), "kind", "f") in "fciub"


def _is_signal(array: Any) -> bool:
    number = _first_number(array)
    kind = str(getattr(number, "dtype", type(number).__name__))
    return "float" in kind or "complex" in kind or kind in ("int16", "torch.int16")


def _time_axis(shapes: list[tuple[int, ...]], sample: Leaves) -> tuple[int, float]:
    """Counted from the end, so that a row with an axis for channels reads as one without."""
    axes = range(-min(map(len, shapes)), 0)
    axis = max(axes, key=lambda axis: (len({shape[axis] for shape in shapes}) > 1, shapes[0][axis]))
    longest = max(shapes, key=lambda shape: shape[axis])
    if longest[axis] < FEWEST_SAMPLES or math.prod(longest) > MOST_CHANNELS * longest[axis]:
        return axis, FRAME_RATE
    stated = (float(value) for value in sample.values() if isinstance(value, Integral) and value in SAMPLING_RATES)
    return axis, next(stated, USUAL_RATE)


def _holds_audio(value: Any) -> bool:
    if is_cut(value) or hasattr(value, "get_all_samples"):
        return True
    try:
        return isinstance(value, str | bytes | os.PathLike) and _audio_seconds(value) > 0
    except ValueError:
        return False


def _audio_seconds(value: Any) -> float:
    if is_cut(value):
        return value.duration
    if hasattr(value, "get_all_samples"):  # torchcodec's decoder, which has read only the header so far
        return value.metadata.duration_seconds_from_header
    return read_header(io.BytesIO(value) if isinstance(value, bytes) else str(value))[0]


def _is_text(value: Any, name: str) -> bool:
    """Ids and paths are strings too, but have no spaces and are plain ASCII."""
    if not isinstance(value, str):
        return is_cut(value)
    return name in TEXT_COLUMNS or ((" " in value or not value.isascii()) and not os.path.exists(value))
