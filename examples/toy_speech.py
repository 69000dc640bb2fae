"""Audio files and a small CTC model for the examples, so that they run anywhere. Use your own in their place."""

import random
from pathlib import Path

import numpy as np
import soundfile
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

RATE, HOP = 16_000, 320
WORDS = "the quick brown fox jumps over a lazy dog".split()


class Clips(torch.utils.data.Dataset):
    """Writes ``count`` clips of noise, of 1 to 12 seconds, and reads them back with their transcripts."""

    def __init__(self, folder, count):
        generator, self.clips = random.Random(count), []
        for number in range(count):
            seconds, path = min(1 + generator.expovariate(1 / 3), 12), Path(folder, f"{count}-{number}.wav")
            soundfile.write(path, np.random.default_rng(number).normal(0, 0.1, int(seconds * RATE)), RATE)
            self.clips.append((path, " ".join(generator.choices(WORDS, k=int(2 * seconds)))))

    def __len__(self):
        return len(self.clips)

    def __getitem__(self, number):
        path, text = self.clips[number]
        return {"audio": torch.from_numpy(soundfile.read(path, dtype="float32")[0]), "text": text}


def collate(rows):
    labels = [torch.tensor(list(row["text"].encode())) for row in rows]
    return {
        "audio": pad_sequence([row["audio"] for row in rows], batch_first=True),
        "frames": torch.tensor([len(row["audio"]) // HOP for row in rows]),
        "labels": pad_sequence(labels, batch_first=True),
        "tokens": torch.tensor([len(label) for label in labels]),
    }


class Recognizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(HOP, 64), nn.GELU(), nn.Linear(64, 128), nn.LogSoftmax(-1))

    def forward(self, audio, frames, labels, tokens):
        scores = self.layers(audio.unfold(1, HOP, HOP)).transpose(0, 1)
        return nn.functional.ctc_loss(scores, labels, frames, tokens, zero_infinity=True)
