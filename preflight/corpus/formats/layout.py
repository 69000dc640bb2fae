"""Which columns of a dataset give each row's length and tokens, and the chunk that their values make."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from numbers import Real
from typing import Any, BinaryIO, Literal, cast

import numpy as np

from preflight.corpus.columns import Chunk, TableColumns, clip_chunk, count_per_row
from preflight.corpus.faults import USUAL_RATE, Flag
from preflight.corpus.fields import AUDIO_COLUMNS, ID_COLUMNS, UNITLESS_COLUMNS, Fields, first_of, unit_advice
from preflight.corpus.formats.headers import read_header
from preflight.corpus.lines import BadLine
from preflight.corpus.tokens import Tokenizer
from preflight.errors import InputError

WHISPER_BANDS, WHISPER_FRAMES, WHISPER_FRAME_SECONDS = (80, 128), 3000, 0.01
SPEECH_BANDS = (4, 12, 28)  # enough of the features to see where the padding starts

Kind = Literal["seconds", "input", "padded", "audio"]


@dataclass(frozen=True)
class ModelInput:
    """How the length of a prepared row's input converts to seconds."""

    name: str
    seconds_each: float
    extra_seconds: float = 0.0
    is_padded: bool = False  # to one length, which then says nothing of the clip


@dataclass(frozen=True)
class Layout:
    name: str  # of the dataset
    names: tuple[str, ...]  # of all its columns
    text: str | None
    labels: str | None
    id: str | None
    prefers_labels: bool
    folder: str  # what a relative audio path may start from
    length: str
    kind: Kind
    scale: float
    extra_seconds: float
    ids_may_repeat: bool = False

    @classmethod
    def of(
        cls,
        name: str,
        lists: Mapping[str, bool],
        model_input: ModelInput | None,
        folder: str = "",
        fields: Fields = Fields(),  # noqa: B008
        sample: Sequence[Mapping[str, object]] = (),
    ) -> Layout:
        """``lists`` says of each column whether its values are lists. ``sample`` is a few rows."""
        seconds, audio = fields.length_column(name, lists), first_of(AUDIO_COLUMNS, lists)
        given = model_input or ModelInput("input_values", 1 / USUAL_RATE)
        is_prepared = lists.get(given.name, False)
        how: tuple[str, Kind, float, float]
        # A column of paths is often left over, and its files long gone.
        has_length = seconds or (audio and audio.lower() not in ("file", "path"))
        if lists.get("input_features") and not has_length and (model_input is None or given.is_padded):
            how = "input_features", "padded", WHISPER_FRAME_SECONDS, 0.0
        elif is_prepared and not fields.duration and ((model_input and not given.is_padded) or not has_length):
            how = given.name, "input", given.seconds_each, given.extra_seconds
        elif seconds:
            how = seconds[0], "seconds", seconds[1], 0.0
        elif audio:
            how = audio, "audio", 1.0, 0.0
        elif unitless := first_of(UNITLESS_COLUMNS, lists):
            raise InputError(f"{name}: {unit_advice(unitless)}.")
        else:
            raise InputError(
                f"{name}: no column gives the length of the audio (it has {', '.join(lists) or 'none'}). "
                "Name it with --duration-field, or rename the audio column to audio."
            )
        labels = "labels" if lists.get("labels") and not fields.text else None
        text, row_id = fields.text_column(name, lists, () if labels else sample), first_of(ID_COLUMNS, lists)
        return cls(name, tuple(lists), text, labels, row_id, model_input is not None or text is None, folder, *how)

    @property
    def columns(self) -> list[str]:
        return [name for name in dict.fromkeys((self.length, self.text, self.labels, self.id)) if name]

    def chunk(self, values: Mapping[str, Sequence[Any]], first_row: int, tokenizer: Tokenizer) -> Chunk:
        """``values`` has each of :attr:`columns`; the values of an input column are already their lengths."""
        rows = range(first_row, first_row + len(values[self.length]))
        ids = list(map(str, values[self.id])) if self.id else [f"row {row}" for row in rows]
        try:
            return self.read(values, ids, tokenizer)
        except BadLine as fault:
            raise InputError(f"{self.name}, row {first_row + fault.line}: {fault.cause}") from None

    def read(self, values: Mapping[str, Sequence[Any]], ids: list[str], tokenizer: Tokenizer) -> Chunk:
        """A :class:`BadLine` counts rows, from 0."""
        lengths = values[self.length]
        texts, rates = values[self.text] if self.text else [None] * len(lengths), [0] * len(lengths)
        if (
            self.kind in ("seconds", "input")
            and {*map(type, lengths)} <= {float, int}
            and {*map(type, texts)} <= {str, type(None)}
        ):
            with np.errstate(over="ignore", invalid="ignore"):
                seconds = np.round(np.array(lengths, np.float64) * self.scale + self.extra_seconds, 8)
        else:
            seconds, texts = np.empty(len(lengths)), list(texts)
            for place, value in enumerate(lengths):
                try:
                    (seconds[place], rates[place]), texts[place] = self._measure(value), self._text(texts[place])
                except ValueError as error:
                    advice = "Repair or remove the row" + ", or add a duration column" * (self.kind == "audio")
                    raise BadLine(place, f"{error}. {advice}.") from None
        # Labels are what the model will get, but they count as the scan's tokens only if its tokenizer made them.
        labels = self.labels if self.prefers_labels or tokenizer.unit.fingerprint.startswith("hf:") else None
        chunk = clip_chunk(ids, seconds, texts, rates, Tokenizer() if labels else tokenizer)
        chunk.ids_may_repeat = self.ids_may_repeat or not self.id
        how = self.length, self.kind, self.scale, self.extra_seconds
        chunk.read_from = TableColumns(self.names, *how, self.text, labels)
        return _with_labels(chunk, values[labels], tokenizer, self.text is not None) if labels else chunk

    def _text(self, value: object) -> str | None:
        if isinstance(value, list | tuple) and all(isinstance(word, str) for word in value):
            return " ".join(value)
        if not isinstance(value, str | None):
            raise ValueError(f"{self.text} is a {type(value).__name__}, expected text")
        return value

    def _measure(self, value: object) -> tuple[float, int]:
        if value is None:
            return math.nan, 0
        if self.kind == "audio":
            return self._measure_audio(value)
        if self.kind == "padded":
            value = _frames_before_padding(cast(Sequence[Sequence[float]], value))
        number = value.item() if hasattr(value, "item") else value
        if not isinstance(number, Real) or isinstance(number, bool):
            raise ValueError(f"{self.length} is {str(value)[:60]!r}, expected a number")
        return round(float(number) * self.scale + self.extra_seconds, 8), 0

    def _measure_audio(self, audio: object) -> tuple[float, int]:
        if hasattr(audio, "get_all_samples") and hasattr(audio, "metadata"):  # torchcodec's, which has read no more
            return audio.metadata.duration_seconds_from_header, audio.metadata.sample_rate
        if isinstance(audio, Mapping):
            if audio.get("array") is not None and (rate := audio.get("sampling_rate")):
                samples = audio["array"]
                return (samples if isinstance(samples, int) else max(np.shape(samples))) / rate, rate
            audio = audio.get("bytes") or audio.get("path")
        if isinstance(audio, str):
            return read_header(audio if os.path.exists(audio) or "://" in audio else os.path.join(self.folder, audio))
        if isinstance(audio, bytes) or hasattr(audio, "seek"):
            return read_header(io.BytesIO(audio) if isinstance(audio, bytes) else cast(BinaryIO, audio))
        raise ValueError(f"{self.length} holds no file, path, or array with its sampling_rate")


def _frames_before_padding(features: Sequence[Sequence[float]]) -> int:
    """Whisper's extractor pads with silence, which has one value in every frame."""
    if len(features) not in WHISPER_BANDS or len(features[SPEECH_BANDS[0]]) != WHISPER_FRAMES:
        raise ValueError("input_features are not Whisper's, and there is no duration column")
    bands = np.array([np.asarray(features[band]) for band in SPEECH_BANDS])
    frames = int(np.flatnonzero((bands != bands[:, -1:]).any(axis=0)).max(initial=0)) + 1
    return WHISPER_FRAMES if frames == WHISPER_FRAMES - 1 else max(frames - 2, 1)  # two overlap the clip's end


def _with_labels(chunk: Chunk, rows: Sequence[Any], tokenizer: Tokenizer, has_text: bool) -> Chunk:
    is_null = np.array([row is None for row in rows], bool)
    rows = [() if row is None else row.tolist() if hasattr(row, "tolist") else row for row in rows]
    tokens = np.fromiter(map(len, rows), np.int64, len(rows))
    ids = np.fromiter(chain.from_iterable(rows), np.int64)
    chunk.set_columns(flags=(tokens == 0) * Flag.NO_TEXT + is_null * Flag.NULL_TEXT)
    # Padding to -100 takes memory, but no frames, so it must not count as a repeat.
    chunk.set_tokens(np.where(ids >= 0, ids, -1 - np.arange(len(ids))), tokens, True, tokenizer.unknown_id)
    if not has_text and (starts := getattr(tokenizer, "word_starts", None)) is not None:
        chunk.set_columns(words=count_per_row(np.isin(ids, starts), tokens) + (tokens > 0))
    return chunk
