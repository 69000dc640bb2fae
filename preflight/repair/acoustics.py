"""A Hugging Face CTC model, run over audio of any length a window at a time."""

import logging
import math
import os
import re
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from preflight.errors import InputError
from preflight.progress import ProgressBar
from preflight.repair.audio import Audio
from preflight.repair.spelling import Speller
from preflight.units import printable

Result = TypeVar("Result")

DEFAULT_MODEL, DEFAULT_LICENCE = "MahmoudAshraf/mms-300m-1130-forced-aligner", "cc-by-nc-4.0"
WINDOW_SECONDS, CONTEXT_SECONDS = 20.0, 1.5
FLOOR = -20.0  # no single frame rules a path out


class AcousticModel:
    def __init__(self, name: str, device: str) -> None:
        import torch
        from transformers import AutoFeatureExtractor, AutoModelForCTC, AutoTokenizer
        from transformers import logging as their_logging

        _name_licence(name)
        verbosity = their_logging.get_verbosity()
        their_logging.set_verbosity_error()  # it warns of weights that only training uses
        try:
            self._extractor = AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            model, report = AutoModelForCTC.from_pretrained(name, trust_remote_code=False, output_loading_info=True)
            if any("head" in key for key in report["missing_keys"]):
                raise ValueError("it has no trained output layer")
        except (OSError, ValueError, KeyError, TypeError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise InputError(
                f"{name}: cannot load it as a CTC model ({cause}). Give --align the name or folder of one, "
                "such as facebook/wav2vec2-base-960h."
            ) from None
        finally:
            their_logging.set_verbosity(verbosity)
        self._name, self._device = name, torch.device(device)
        self.sampling_rate: int = self._extractor.sampling_rate
        vocabulary = {token: n for token, n in tokenizer.get_vocab().items() if n < model.config.vocab_size}
        # Models converted from fairseq keep a blank of their own beside the padding token.
        blank = vocabulary.get("<blank>", tokenizer.pad_token_id)
        separator = vocabulary.pop(getattr(tokenizer, "word_delimiter_token", None) or "|", None)
        self._silent = [blank] if separator is None else [blank, separator]
        self.speller = Speller(vocabulary)
        pieces = sum([len(token) > 1 and token[0] not in "<[" for token in vocabulary])
        if blank is None or not self.speller.has_letters or pieces > len(vocabulary) / 2:
            raise InputError(f"{name}: its outputs are not letters. Give --align a CTC model that spells its words.")
        self._model = self._guarded(lambda: model.float().eval().to(self._device))

    def scores(
        self, read: Audio, start: float, end: float, ids: list[int], progress: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """The time of each frame, and its scores: first for silence, then for ``ids``.

        A score is a log-probability less that of the frame's best output, so 0 is the model's own choice.
        """
        edges = np.linspace(start, end, math.ceil((end - start) / WINDOW_SECONDS) + 1).tolist()
        times, scores = [], []
        with ProgressBar("Aligning", total=len(edges) - 1, unit=" windows", show=progress) as bar:
            for low, high in zip(edges, edges[1:]):
                first, last = max(low - CONTEXT_SECONDS, start), min(high + CONTEXT_SECONDS, end)
                window = self._guarded(self._window, read(first, last, self.sampling_rate), ids)
                centres = first + (np.arange(len(window)) + 0.5) * (last - first) / len(window)
                own = (centres >= low) & (centres < high)
                times.append(centres[own])
                scores.append(window[own])
                bar.update()
        return np.concatenate(times), np.concatenate(scores)

    def _window(self, samples: np.ndarray, ids: list[int]) -> np.ndarray:
        import torch

        inputs = self._extractor(samples, sampling_rate=self.sampling_rate, return_tensors="pt").to(self._device)
        with torch.inference_mode():
            logits = self._model(**inputs).logits[0]
            logits = logits - logits.max(dim=1, keepdim=True).values
            chosen = torch.cat([logits[:, self._silent].max(dim=1, keepdim=True).values, logits[:, ids]], dim=1)
            return chosen.nan_to_num(FLOOR).clamp(min=FLOOR).half().cpu().numpy()

    def _guarded(self, function: Callable[..., Result], *arguments: object) -> Result:
        import torch

        try:
            return function(*arguments)
        except torch.cuda.OutOfMemoryError:
            raise InputError(f"{self._device} has no room for {self._name}. Free it, or leave out --gpu.") from None


def _name_licence(name: str) -> None:
    """Before any weights are downloaded. A model's card is a small file of its own."""
    from huggingface_hub import ModelCard

    if os.path.exists(name):
        return
    licence = DEFAULT_LICENCE
    try:
        if name != DEFAULT_MODEL:
            card = ModelCard.load(name).data
            licence = str(card.get("license_name") or card.get("license"))
    except Exception:  # no card, or no network; if the model is missing too, loading it says so
        return
    if re.search(r"(?i)\bnc\b|non.?commercial|research", licence):
        logging.getLogger("preflight").warning(
            "The alignment model %s has the licence %s, which forbids commercial use. If that rules it out, press "
            "Ctrl-C and name another, such as --align facebook/wav2vec2-base-960h (English, Apache 2.0).",
            name,
            printable(licence.upper(), 80),
        )
