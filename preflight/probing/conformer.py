"""The built-in model: a Conformer with a CTC head, in plain torch."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from preflight.corpus.tokenizers import as_tokenizer
from preflight.errors import InputError
from preflight.memory.limits import FrameRule, Limits
from preflight.memory.shape import Shape
from preflight.probing.precision import PRECISIONS, grad_scaler
from preflight.probing.workload import Workload

FEATURES, FRAMES_PER_SECOND = 80, 100


@dataclass(frozen=True)
class Size:
    width: int
    layers: int
    heads: int
    channels: int  # of the subsampling convolutions
    kernel: int = 31


SIZES = {
    "conformer-tiny": Size(width=48, layers=2, heads=2, channels=8, kernel=7),
    "conformer-small": Size(width=176, layers=16, heads=4, channels=64),
    "conformer-medium": Size(width=256, layers=18, heads=4, channels=128),
    "conformer-large": Size(width=512, layers=18, heads=8, channels=256),
}


def _feed_forward(width: int) -> nn.Module:
    return nn.Sequential(
        nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width), nn.Dropout(0.1)
    )


class Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        width, self.heads = size.width, size.heads
        self.before, self.after = _feed_forward(width), _feed_forward(width)
        self.attention_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.attention_out = nn.Linear(width, width)
        self.convolution_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GLU())
        self.depthwise = nn.Conv1d(width, width, size.kernel, padding=size.kernel // 2, groups=width)
        self.convolution_out = nn.Sequential(nn.LayerNorm(width), nn.SiLU(), nn.Linear(width, width))
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        x = x + 0.5 * self.before(x)
        query, key, value = self.attention_in(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, real[:, None, None])
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        gated = self.convolution_in(x) * real[..., None]
        x = x + self.convolution_out(self.depthwise(gated.transpose(1, 2)).transpose(1, 2))
        return self.norm(x + 0.5 * self.after(x))


class ConformerCtc(nn.Module):
    """Subsamples by 4. ``outputs_per_frame`` is 2 for characters, which outnumber 25 frames a second."""

    def __init__(self, size: Size, vocabulary: int, outputs_per_frame: int) -> None:
        super().__init__()
        self.vocabulary, self.outputs_per_frame = vocabulary, outputs_per_frame
        self.subsample = nn.Sequential(
            nn.Conv2d(1, size.channels, 3, 2),
            nn.ReLU(True),
            nn.Conv2d(size.channels, size.channels, 3, 2),
            nn.ReLU(True),
        )
        self.project = nn.Linear(size.channels * ((FEATURES - 3) // 4), size.width)
        self.blocks = nn.ModuleList(Block(size) for _ in range(size.layers))
        self.head = nn.Linear(size.width, vocabulary * outputs_per_frame)

    def forward(self, features: Tensor, frames: Tensor, targets: Tensor, tokens: Tensor) -> Tensor:
        x = self.project(self.subsample(features[:, None]).transpose(1, 2).flatten(2))
        frames = (frames - 3) // 4
        places = torch.arange(x.shape[1], device=x.device)
        angles = places[:, None] * 1e4 ** -torch.linspace(0, 1, x.shape[2] // 2, device=x.device)
        x = x + torch.cat([angles.sin(), angles.cos()], dim=1)
        real = places < frames.to(x.device)[:, None]
        for block in self.blocks:
            x = block(x, real)
        scores = self.head(x).reshape(len(x), -1, self.vocabulary).float().log_softmax(-1).transpose(0, 1)
        return functional.ctc_loss(scores, targets, frames * self.outputs_per_frame, tokens, zero_infinity=True)


class ConformerTrainer:
    """The model with its optimizer. ``train_on`` takes real batches; the workload's steps make theirs up."""

    def __init__(
        self,
        name: str,
        device: str | torch.device = "cpu",
        tokenizer: Any = None,
        precision: str | None = None,
        vocabulary: int | None = None,
    ) -> None:
        self.name, self.device, self.tokenizer = name, torch.device(device), as_tokenizer(tokenizer)
        self._asked_precision = precision or "the device's usual"
        self.precision = precision or ("fp16" if self.device.type == "cuda" else "fp32")
        if self.precision not in PRECISIONS:
            raise InputError(f"precision is {precision!r}, expected one of {', '.join(PRECISIONS)}.")
        if vocabulary is not None and not (isinstance(vocabulary, int) and vocabulary > 2):
            raise InputError(f"vocabulary is {vocabulary!r}, expected the number of output symbols, above 2.")
        pieces = self.tokenizer.vocabulary_size
        self.model = ConformerCtc(SIZES[name], vocabulary or pieces or 128, 1 if pieces else 2).to(self.device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)
        scaled = self.precision == "fp16" and self.device.type == "cuda"
        self.scaler = grad_scaler(scaled)

    def loss(self, features: Tensor, frames: Tensor, targets: Tensor, tokens: Tensor) -> Tensor:
        dtype = PRECISIONS[self.precision]
        with torch.autocast(self.device.type, dtype) if dtype != torch.float32 else nullcontext():
            return self.model(features.to(self.device), frames, targets.to(self.device), tokens)

    def train_on(self, *batch: Tensor) -> Tensor:
        self.model.train()
        loss = self.loss(*batch)
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return loss.detach()

    def evaluate_on(self, *batch: Tensor) -> Tensor:
        self.model.eval()
        with torch.no_grad():
            return self.loss(*batch)

    def made_up_batch(self, shape: Shape) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        frames = math.ceil(shape.seconds * FRAMES_PER_SECOND)
        return (
            torch.rand(shape.cuts, frames, FEATURES, device=self.device),
            torch.full((shape.cuts,), frames),
            torch.randint(1, self.model.vocabulary, (shape.cuts, shape.tokens), device=self.device),
            torch.full((shape.cuts,), shape.tokens),
        )

    def workload(self, is_stand_in: bool = False) -> Workload:
        if self.model.outputs_per_frame == 1:
            frames = FrameRule(offset=3, stride=4, count_repeats=True)
        else:
            frames = FrameRule(offset=6, stride=2, count_repeats=True)  # never above 2 * ((frames - 3) // 4)
        return Workload(
            train_step=lambda shape: self.train_on(*self.made_up_batch(shape)),
            eval_step=lambda shape: self.evaluate_on(*self.made_up_batch(shape)),
            tokenizer=self.tokenizer,
            limits=Limits(min_cut_seconds=0.07, frames=frames, num_features=FEATURES, resamples=is_stand_in),
            state=[self.model, self.optimizer, self.scaler],
            name=self.name,
            settings={"precision": self._asked_precision},
            is_stand_in=is_stand_in,
        )
