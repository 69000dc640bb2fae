"""``fix --align`` on a GPU: the same pieces as on the CPU, and the memory that an hour of audio takes.

The model is untrained and the audio is noise, so the transcript is whatever the model hears. That exercises every
step without a network; checks/alignment.py measures accuracy.
"""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile
import torch
from lhotse import CutSet, Recording, SupervisionSegment

import preflight
from preflight.repair.acoustics import WINDOW_SECONDS, AcousticModel
from preflight.repair.ledger import FixResult

sys.path.insert(0, str(Path(__file__).parents[2] / "tests/support"))
from fix_models import save_random_model  # noqa: E402

RATE, LAYERS = 16000, 4
LETTERS = list(range(6, 32))  # A to Z
SILENT_SHARE = 0.75  # of the frames, as in speech


def check() -> dict:
    return measure("cuda:0", 3600)


def measure(device: str, long_seconds: int) -> dict:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Every window holds the same audio, so three windows give the transcript of any length.
        period = np.random.default_rng(0).normal(0, 0.1, int(WINDOW_SECONDS) * RATE).astype(np.float32)
        period = (period * 32768).astype(np.int16)
        samples = np.tile(period, 3) / np.float32(32768)

        def listen(model: str, where: str) -> tuple[np.ndarray, np.ndarray]:
            def read(start: float, end: float, rate: int) -> np.ndarray:
                return samples[round(start * rate) : round(end * rate)]

            return AcousticModel(model, where).scores(read, 0.0, 3 * WINDOW_SECONDS, LETTERS, progress=False)

        def save(blank_bias: float) -> str:
            return save_random_model(folder / f"model{blank_bias}", blank_bias, num_hidden_layers=LAYERS)

        model = save(-float(np.quantile(listen(save(0.0), device)[1][:, 0], 1 - SILENT_SHARE)))
        (times, on_cpu), (_, on_device) = listen(model, "cpu"), listen(model, device)
        first, middle, last = (_words(on_cpu[times // WINDOW_SECONDS == window]) for window in range(3))

        def fix(windows: int, where: str) -> tuple[FixResult, list]:
            soundfile.write(folder / "noise.wav", np.tile(period, windows), RATE)
            cut = Recording.from_file(folder / "noise.wav").to_cut()
            text = " ".join(first + middle * (windows - 2) + last)
            cut.supervisions = [SupervisionSegment("noise", "noise", 0, cut.duration, text=text)]
            output = folder / "fixed.jsonl"
            result = preflight.fix(
                CutSet.from_cuts([cut]), output, max_cut_seconds=15, align=model, device=where, progress=False
            )
            pieces = map(json.loads, output.read_text().splitlines())
            return result, [(piece["start"], piece["supervisions"][0]["text"]) for piece in pieces]

        def peak_mib() -> int | None:
            if device == "cpu":
                return None
            peak = torch.cuda.max_memory_allocated(device)
            torch.cuda.reset_peak_memory_stats(device)
            return peak >> 20

        cpu_pieces = fix(3, "cpu")[1]
        peak_mib()
        device_pieces = fix(3, device)[1]
        minute_peak = peak_mib()
        began = time.perf_counter()
        result, _ = fix(long_seconds // int(WINDOW_SECONDS), device)
        return {
            "device": torch.cuda.get_device_name(device) if device != "cpu" else "cpu",
            "model": f"untrained wav2vec2-base with {LAYERS} layers",
            "largest_score_difference": float(np.abs(on_cpu - on_device).max()),
            "pieces_of_a_minute": len(device_pieces),
            "same_pieces_as_cpu": cpu_pieces == device_pieces,
            "minute_gpu_peak_mib": minute_peak,
            "long_audio_seconds": result.read.seconds,
            "long_wall_seconds": round(time.perf_counter() - began, 1),
            "long_gpu_peak_mib": peak_mib(),
            "long_words_kept": f"{result.written.words} of {result.read.words}",
            "host_peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10,
        }


def _words(scores: np.ndarray) -> list[str]:
    """What the model hears, in words of five letters."""
    best = scores.argmax(axis=1)
    heard = best[(best > 0) & (best != np.roll(best, 1))]
    letters = "".join(chr(ord("A") + column - 1) for column in heard)
    return [letters[start : start + 5] for start in range(0, len(letters), 5)]
