import random

import torch
from torch import nn


class Encoder(nn.Module):
    """Subsamples as Zipformer does, and like it draws from Python's generator and keeps a count."""

    def __init__(self, width):
        super().__init__()
        self.batch_count, self.calls = None, 0
        self.layers = nn.Sequential(nn.Conv1d(80, width, 9, 4), nn.BatchNorm1d(width), nn.Dropout(0.1))
        self.sometimes = nn.Linear(width, width)

    def forward(self, x, lengths):
        self.calls += 1
        x = self.layers(x.transpose(1, 2)).transpose(1, 2) * (1 + self.calls / 1000)
        x = (x @ x.transpose(1, 2)).softmax(-1) @ x * (1 + random.random() / 100)
        return self.sometimes(x) if self.calls % 2 == 0 else x, ((lengths - 7) // 2 + 1) // 2


class ToyModel(nn.Module):
    def __init__(self, width, vocabulary):
        super().__init__()
        self.encoder, self.decoder = Encoder(width), nn.Embedding(vocabulary, width)

    def forward(self, features, lengths, tokens):
        assert len(features) == len(tokens) and features.size(1) == lengths.max()  # as Zipformer does
        encoded, _ = self.encoder(features, lengths)
        targets = nn.utils.rnn.pad_sequence(
            [torch.as_tensor(row, dtype=torch.long) for row in tokens], batch_first=True
        )
        return (encoded @ self.decoder(targets).transpose(1, 2)).tanh().mean()
