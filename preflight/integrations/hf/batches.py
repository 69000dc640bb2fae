"""Batches of any shape, for sizes that no scanned row has: a manifest's, a stream's, or the model's own limits."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from preflight.corpus.fields import AUDIO_COLUMNS, TEXT_COLUMNS, first_of
from preflight.corpus.tokenizers import Tokenizer
from preflight.integrations.hf.architecture import Architecture
from preflight.memory.shape import Shape

PADDED_SHARE = 0.05  # of one clip in each batch: without padding, attention drops its mask and costs less
MOST_LETTERS_A_TOKEN = 32

Row = Mapping[str, Any]
Batch = Mapping[str, torch.Tensor]
Collate = Callable[[list[Row]], Batch]


def made_up_batch(architecture: Architecture, shape: Shape) -> Batch:
    """Noise through the feature extractor, padded as the usual collator would."""
    clip = {**architecture.features(shape.seconds), "labels": np.array(architecture.labels(shape.tokens), np.int64)}
    batch = {key: torch.tensor(row).repeat(shape.cuts, *[1] * row.ndim) for key, row in clip.items()}
    if (mask := batch.get("attention_mask")) is not None:
        mask[-1, math.ceil(mask.shape[1] * (1 - PADDED_SHARE)) :] = 0
    return batch


class Stretched:
    """One real row, with its audio and text stretched to each shape, through the collator that may pad it further."""

    def __init__(self, architecture: Architecture, collate: Collate, row: Row, tokenizer: Tokenizer) -> None:
        self._architecture, self._collate, self._row, self._tokenizer = architecture, collate, row, tokenizer
        self._is_prepared = architecture.has_plain_input and architecture.input_name in row
        self._audio, self._text = first_of(AUDIO_COLUMNS, row), first_of(TEXT_COLUMNS, row)

    @property
    def is_possible(self) -> bool:
        """Not where the audio is still in a file, nor where a language model's ids already stand for it."""
        audio = self._row.get(self._audio or "")
        is_decoded = hasattr(audio, "get_all_samples") or np.ndim(_samples_of(audio)) == 1
        return "input_ids" not in self._row and (self._is_prepared or is_decoded)

    def nearest(self, shape: Shape) -> Shape:
        return shape

    def load(self, shape: Shape, shortened: bool = False) -> Sequence[Batch]:
        longest = self._stretched(shape.seconds, shape.tokens)
        shorter = self._stretched(shape.seconds * (1 - PADDED_SHARE), shape.tokens)
        rows = [longest] * max(shape.cuts - 1, 1) + [shorter] * (shape.cuts > 1)
        return [self._collate([dict(row) for row in rows])]

    def _stretched(self, seconds: float, tokens: int) -> Row:
        row, changed = self._row, self._inputs(seconds) if self._is_prepared else self._waveform(seconds)
        if np.ndim(row.get("labels", 0)) == 1 and self._architecture.transcribes:
            # Collators strip a start token that they find, and then need one more.
            start = [int(label) for label in row["labels"][: self._architecture.is_seq2seq]]
            labels = start + self._architecture.labels(tokens - len(start))
            changed["labels"] = _like(row["labels"], np.array(labels, np.int64))
        elif self._text and isinstance(row[self._text], str):
            changed[self._text] = self._repeated(row[self._text].strip() or "a", tokens)
        return {**row, **changed}

    def _inputs(self, seconds: float) -> dict[str, object]:
        architecture = self._architecture
        inputs = architecture.features(seconds)
        if "attention_mask" not in inputs:
            length = inputs[architecture.input_name].shape[-1 if architecture.window_seconds else 0]
            inputs["attention_mask"] = np.ones(length, np.int32)
        return {key: _like(self._row[key], value) for key, value in inputs.items() if key in self._row}

    def _waveform(self, seconds: float) -> dict[str, object]:
        assert self._audio is not None
        audio = self._row[self._audio]
        if hasattr(audio, "get_all_samples"):  # torchcodec's decoder, which collators read as they do a dictionary
            audio = {key: audio[key] for key in ("array", "sampling_rate")}
        rate = (audio if isinstance(audio, Mapping) else self._row).get("sampling_rate", self._architecture.rate)
        samples = _samples_of(audio)
        longer = _like(samples, np.resize(np.asarray(samples), math.ceil(seconds * int(rate) - 1e-6)))
        return {self._audio: {**audio, "array": longer} if isinstance(audio, Mapping) else longer}

    def _repeated(self, text: str, tokens: int) -> str:
        letters = MOST_LETTERS_A_TOKEN * max(tokens, 1)
        long = f"{text} " * (letters // len(text) + 1)
        end = bisect_right(range(letters), tokens, key=lambda end: len(self._tokenizer.encode(long[:end])))
        return long[: max(end - 1, 1)]


def _samples_of(audio: object) -> Any:
    return audio.get("array") if isinstance(audio, Mapping) else audio


def _like(example: object, value: np.ndarray) -> object:
    if isinstance(example, torch.Tensor):
        return torch.tensor(value, dtype=example.dtype)
    return value.astype(example.dtype) if isinstance(example, np.ndarray) else value.tolist()
