"""What a speech model takes and gives: its limits, and the sizes of its inputs and outputs."""

from __future__ import annotations

import inspect
import math
import warnings
from bisect import bisect_left
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np
import torch

from preflight.integrations.hf.setup import ClipBytes
from preflight.memory.limits import FrameRule, Limits

if TYPE_CHECKING:
    from transformers import PreTrainedModel, SequenceFeatureExtractor

AUDIO_INPUTS = ("input_values", "input_features")
WINDOW_FRAMES_A_SECOND = 50  # of Whisper's encoder, which Qwen2-Audio has too
USUAL_RATE = 16_000


class Architecture:
    """``extractor`` is the model's feature extractor; a model of raw samples can do without.

    Where the audio is not the main input, as in a language model, only real rows show what a batch holds.
    """

    def __init__(self, model: PreTrainedModel, extractor: SequenceFeatureExtractor | None) -> None:
        self.model, self.extractor = model, extractor
        self.config = config = getattr(model, "config", None) or SimpleNamespace()
        self.input_name = getattr(model, "main_input_name", "")
        self.rate = getattr(extractor, "sampling_rate", USUAL_RATE)
        self.is_ctc = any(type(module).__name__.endswith("ForCTC") for module in model.modules())
        self.is_seq2seq = bool(getattr(config, "is_encoder_decoder", False)) and model.can_generate()
        self.decoder_config = getattr(config, "decoder", config)
        kind = getattr(config, "model_type", "")
        encoder = config if kind == "whisper" else config.audio_config if kind == "qwen2_audio" else None
        self.max_seconds = encoder.max_source_positions / WINDOW_FRAMES_A_SECOND if encoder else None
        self.window_seconds = self.max_seconds if kind == "whisper" else None

    @cached_property
    def has_plain_input(self) -> bool:
        """Whether the model's input can be made from a waveform alone, and a clip's length be read from it."""
        if self.input_name not in AUDIO_INPUTS or (self.extractor is None and self.input_name != "input_values"):
            return False
        return bool(self.window_seconds) or self._input_length(1) < self._input_length(2)

    @property
    def transcribes(self) -> bool:
        return self.input_name in AUDIO_INPUTS and (self.is_ctc or self.is_seq2seq)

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

    def limits(self) -> Limits:
        config = self.decoder_config
        most = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
        masks = getattr(self.config, "apply_spec_augment", True) and getattr(self.config, "mask_time_prob", 0) > 0
        return Limits(
            min_cut_seconds=self.seconds_for(self.config.mask_time_length if masks else 1),
            min_eval_seconds=self.seconds_for(1),  # evaluation masks no frames
            max_cut_seconds=self.max_seconds,
            pads_to_seconds=self.window_seconds,
            max_tokens=most if self.is_seq2seq and self.transcribes else None,
            frames=self._frame_rule() if self.is_ctc and self._counts_frames else None,
            vocabulary=config.vocab_size if self.transcribes else None,
            supervisions="inside" if self.transcribes else "any",
            sampling_rate=self.rate,
            resamples=True,  # real rows are measured as they come; for a manifest, resampling is a step of the advice
        )

    def seconds_for(self, frames: int) -> float:
        """The shortest clip that gives the encoder this many frames; 0 where the model does not say."""
        return self._samples_for(frames, adapter=False) / self.rate if self._counts_frames else 0.0

    def input_seconds(self) -> tuple[float, float]:
        """The seconds that each item of an input stands for, and those that its edges add."""
        if self.window_seconds or not self.has_plain_input:
            return 0.0, self.window_seconds or 0.0
        short, long = self._input_length(1), self._input_length(2)
        return 1 / (long - short), 1 - short / (long - short)

    def input_bytes(self) -> ClipBytes:
        if not self.has_plain_input:
            return ClipBytes()
        short, long = (sum(row.nbytes for row in self.features(seconds).values()) for seconds in (1, 2))
        return ClipBytes(fixed=max(2 * short - long, 0), per_second=long - short, per_token=8)

    def output_bytes(self, generates: bool) -> ClipBytes:
        """Of what evaluation keeps for ``compute_metrics``, which is float32 under any precision."""
        if not self.transcribes:
            return ClipBytes()
        if generates:
            return ClipBytes(fixed=16 * (self.limits().max_tokens or 0))  # predicted ids and labels
        logits = 4 * getattr(self.decoder_config, "vocab_size", 0)
        if self.is_seq2seq:
            encoded = 4 * self.config.max_source_positions * self.config.d_model if self.window_seconds else 0
            return ClipBytes(fixed=encoded, per_token=logits + 8)
        frames = self.limits().frames
        return ClipBytes(per_second=logits * frames.rate / frames.stride if frames else 0, per_token=8)

    def _input_length(self, seconds: float) -> int:
        return len(self.features(seconds)[self.input_name])

    @property
    def _counts_frames(self) -> bool:
        is_encoder = self.has_plain_input and not (self.is_seq2seq or self.window_seconds)
        return is_encoder and hasattr(self.model, "_get_feat_extract_output_lengths")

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
