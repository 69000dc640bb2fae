"""Small real training loops: WAV files, datasets, collators and a model whose true memory is a known formula."""

import random

import numpy as np
import soundfile
import torch
from builders import MiB, sentence
from lhotse import CutSet, MonoCut, Recording, SupervisionSegment
from torch.nn.utils.rnn import pad_sequence

RATE = 8000
MEMORY = 64 * MiB


def sizes(count, seed=0):
    """Seconds and characters, only loosely related."""
    generator = np.random.default_rng(seed)
    seconds = generator.lognormal(0.3, 0.5, count).clip(0.55, 5).round(2)
    return list(zip(seconds.tolist(), (seconds * generator.uniform(4, 20, count) + 2).astype(int).tolist()))


def rows(count=150, seed=0):
    return [
        {"id": number, "audio": torch.zeros(round(seconds * RATE)), "rate": RATE, "text": sentence(characters, number)}
        for number, (seconds, characters) in enumerate(sizes(count, seed))
    ]


def cuts(folder, count=150, seed=0):
    soundfile.write(folder / "audio.wav", np.random.default_rng(0).normal(0, 0.1, 6 * RATE), RATE)
    recording = Recording.from_file(folder / "audio.wav")
    return CutSet.from_cuts(
        MonoCut(
            f"{seed}-{number}",
            0,
            seconds,
            0,
            [SupervisionSegment(str(number), "audio", 0, seconds, text=sentence(characters, number))],
            recording=recording,
        )
        for number, (seconds, characters) in enumerate(sizes(count, seed))
    )


def collate(batch, prompt=0, audio_multiple=1, text_multiple=1):
    audio = pad_sequence([row["audio"] for row in batch], batch_first=True)
    tokens = prompt + max(len(row["text"]) for row in batch)
    return {
        "ids": [row["id"] for row in batch],
        "audio": torch.nn.functional.pad(audio, (0, -audio.shape[1] % audio_multiple)),
        "labels": torch.zeros(len(batch), tokens + -tokens % text_multiple, dtype=torch.long),
    }


class CutDataset:
    def __init__(self, transforms=()):
        self.cut_transforms = transforms

    def __getitem__(self, batch):
        for transform in self.cut_transforms:
            batch = transform(batch)
        return collate(
            [{"id": cut.id, "audio": torch.zeros(cut.num_samples), "text": cut.supervisions[0].text} for cut in batch]
        )


class Perturbed:
    """Rows whose audio is slower or faster at random."""

    def __init__(self, items, generator=random):
        self.items, self.generator = items, generator

    def __len__(self):
        return len(self.items)

    def __getitem__(self, number):
        row, speed = self.items[number], self.generator.choice([0.8, 1.0, 1.0, 1.2])
        return row | {"audio": torch.zeros(round(len(row["audio"]) / speed))}


class Model(torch.nn.Module):
    """Allocates ``bytes_for(batch)``, and really learns one weight."""

    def __init__(self, per_sample=150, per_token=40_000, weights=1):
        super().__init__()
        self.per_sample, self.per_token = per_sample, per_token
        self.weight = torch.nn.Parameter(torch.ones(weights))

    def bytes_for(self, batch):
        return self.per_sample * batch["audio"].numel() + self.per_token * batch["labels"].numel()

    def forward(self, batch):
        torch.empty(self.bytes_for(batch), dtype=torch.uint8)
        return self.weight[0] ** 2 * (1 + torch.rand(()))


def training(model):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def step(batch):
        model(batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def ids_of(batches):
    return sorted(name for batch in batches for name in batch["ids"])


def fills(model, batches, loader):
    return [model.bytes_for(batch) / loader.plan.budget.usable_bytes for batch in batches]
