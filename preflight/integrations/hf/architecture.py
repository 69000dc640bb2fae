"""What a speech model takes and gives: its limits, and the sizes of its inputs and outputs."""

from __future__ import annotations

import inspect
import math
import warnings
from bisect import bisect_left
from typing import Any

import numpy as np
import torch

from preflight.errors import InputError
from preflight.integrations.hf.setup import ClipBytes
from preflight.memory.limits import FrameRule, Limits
from preflight.memory.shape import Shape

USUAL_RATE = 16_000
PADDED_SHARE = 0.05  # of one clip in each batch: without padding, attention drops its mask and costs less


class Architecture:
    """``extractor`` is the model's feature extractor; a model of raw samples can do without."""

    def __init__(self, model: Any, extractor: Any) -> None:
        self.model, self.extractor, self.config = model, extractor, model.config
        self.input_name = getattr(model, "main_input_name", "input_values")
        if extractor is None and self.input_name != "input_values":
            raise InputError(
                f"{type(model).__name__} takes {self.input_name}, so its feature extractor is needed. "
                "Pass processor=, or give the Trainer processing_class=."
            )
        self.rate = getattr(extractor, "sampling_rate", USUAL_RATE)
        self.is_ctc = any(type(module).__name__.endswith("ForCTC") for module in model.modules())
        self.is_seq2seq = bool(getattr(self.config, "is_encoder_decoder", False))
        self.decoder_config = getattr(self.config, "decoder", self.config)
        is_whisper = self.config.model_type == "whisper"
        self.window_seconds = self.config.max_source_positions / 50 if is_whisper else None

    def features(self, seconds: float) -> dict[str, np.ndarray]:
        """The model's inputs for one clip of noise."""
        samples = max(math.ceil(seconds * self.rate - 1e-6), 1)
        audio = np.random.default_rng(0).standard_normal(samples, np.float32) / 10
        if self.extractor is None:
            return {self.input_name: audio}
        return {
            key: rows[0] for key, rows in self.extractor(audio, sampling_rate=self.rate, return_tensors="np").items()
        }

    def labels(self, tokens: int) -> list[int]:
        """Never the blank and never twice in a row, so that CTC can align them."""
        blank, size = getattr(self.decoder_config, "pad_token_id", None) or 0, self.decoder_config.vocab_size
        return [(blank + 1 + place % 2) % size for place in range(max(tokens, 1))]

    def made_up_batch(self, shape: Shape) -> dict[str, torch.Tensor]:
        clip = {**self.features(shape.seconds), "labels": np.array(self.labels(shape.tokens), np.int64)}
        batch = {key: torch.tensor(row).repeat(shape.cuts, *[1] * row.ndim) for key, row in clip.items()}
        if (mask := batch.get("attention_mask")) is not None:
            mask[-1, math.ceil(mask.shape[1] * (1 - PADDED_SHARE)) :] = 0
        return batch

    def limits(self) -> Limits:
        config = self.decoder_config
        most = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
        masks = getattr(self.config, "apply_spec_augment", True) and getattr(self.config, "mask_time_prob", 0) > 0
        return Limits(
            min_cut_seconds=self.seconds_for(self.config.mask_time_length if masks else 1),
            min_eval_seconds=self.seconds_for(1),  # evaluation masks no frames
            max_cut_seconds=self.window_seconds,
            resamples=True,
            pads_to_seconds=self.window_seconds,
            max_tokens=most if self.is_seq2seq else None,
            frames=self._frame_rule() if self.is_ctc and self._counts_frames else None,
        )

    def seconds_for(self, frames: int) -> float:
        """The shortest clip that gives the encoder this many frames; 0 where the model does not say."""
        return self._samples_for(frames, adapter=False) / self.rate if self._counts_frames else 0.0

    def input_seconds(self) -> tuple[float, float]:
        """The seconds that each item of an input stands for, and those that its edges add."""
        if self.window_seconds:
            return 0.0, self.window_seconds
        short, long = (len(self.features(seconds)[self.input_name]) for seconds in (1, 2))
        return 1 / (long - short), 1 - short / (long - short)

    def input_bytes(self) -> ClipBytes:
        short, long = (sum(row.nbytes for row in self.features(seconds).values()) for seconds in (1, 2))
        return ClipBytes(fixed=max(2 * short - long, 0), per_second=long - short, per_token=8)

    def output_bytes(self, generates: bool) -> ClipBytes:
        """Of what evaluation keeps for ``compute_metrics``, which is float32 under any precision."""
        if generates:
            return ClipBytes(fixed=16 * (self.limits().max_tokens or 0))  # predicted ids and labels
        logits = 4 * getattr(self.decoder_config, "vocab_size", 0)
        if self.is_seq2seq:
            encoded = 4 * self.config.max_source_positions * self.config.d_model if self.window_seconds else 0
            return ClipBytes(fixed=encoded, per_token=logits + 8)
        frames = self.limits().frames
        return ClipBytes(per_second=logits * frames.rate / frames.stride if frames else 0, per_token=8)

    @property
    def _counts_frames(self) -> bool:
        return not self.is_seq2seq and hasattr(self.model, "_get_feat_extract_output_lengths")

    def _frames(self, samples: int, adapter: bool) -> int:
        length = samples
        if self.input_name != "input_values":
            try:
                clip = self.features(samples / self.rate)
            except ValueError:  # shorter than one analysis window
                return 0
            length = int(clip["attention_mask"].sum()) if "attention_mask" in clip else len(clip[self.input_name])
        count = self.model._get_feat_extract_output_lengths
        how = {"add_adapter": False} if not adapter and "add_adapter" in inspect.signature(count).parameters else {}
        return int(count(torch.tensor(length), **how))

    def _samples_for(self, frames: int, adapter: bool) -> int:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # normalising a clip of one frame
            return bisect_left(range(4 * self.rate), frames, key=lambda samples: self._frames(samples, adapter))

    def _frame_rule(self) -> FrameRule:
        """Read off the model's own count, at the lengths where it steps up."""
        first, second = self._samples_for(5, adapter=True), self._samples_for(6, adapter=True)
        stride = max(second - first, 1)
        return FrameRule(rate=self.rate, offset=first - 5 * stride, stride=stride, count_repeats=True)
