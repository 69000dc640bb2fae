"""Small corpora, and models whose true cost is known."""

import gzip
import json
import random
from dataclasses import dataclass
from itertools import product

import numpy as np

import preflight
from preflight.memory.curve import Measurement
from preflight.memory.fitting import fit_curve
from preflight.memory.profile import Device, Model
from preflight.token_unit import CHARACTERS

MiB = 1 << 20
WORDS = "the quick brown fox jumps over a lazy dog while all seven good wizards vex him with loud music".split()
_TEXT = " ".join(random.Random(0).choices(WORDS, k=4000))


def sentence(characters, start=0):
    text = _TEXT[start % 1000 :][:characters]
    return f"a{text[1:-1]}z"[:characters]


def cut_dict(cut_id, seconds, text=None, features=True, rate=16000, **more):
    cut = {"id": cut_id, "start": 0, "duration": seconds, "channel": 0}
    supervision = {"id": cut_id, "recording_id": cut_id, "start": 0, "duration": seconds, "channel": 0}
    cut["supervisions"] = [supervision | ({} if text is None else {"text": text})]
    if features:
        sizes = {"num_frames": 10**6, "num_features": 80, "frame_shift": 0.01, "sampling_rate": rate}
        storage = {"storage_type": "lilcom_chunky", "storage_path": "feats.lca", "storage_key": "0,1"}
        cut["features"] = {"type": "kaldi-fbank", **sizes, "start": 0, "duration": 1e4, **storage}
        cut["features"] |= {"recording_id": cut_id, "channels": 0}
    return cut | {"type": "MonoCut"} | more


def spoken(durations, seed=0):
    """Cuts with about 14 characters a second."""
    rates = np.random.default_rng(seed).normal(14, 2.5, len(durations)).clip(6, 22)
    return [
        cut_dict(f"cut-{row}", float(seconds), sentence(max(int(seconds * rate), 1), row))
        for row, (seconds, rate) in enumerate(zip(durations, rates))
    ]


def heavy_tailed(count, seed=0, longest=120.0):
    generator = np.random.default_rng(seed)
    durations = generator.lognormal(np.log(5.4), 0.6, count)
    tail = generator.random(count) < 0.01
    durations[tail] = 15 * (1 + generator.pareto(1.5, tail.sum()))
    return durations.clip(0.3, longest).round(2)


def write(path, cuts):
    data = "".join(json.dumps(cut) + "\n" for cut in cuts).encode()
    path.write_bytes(gzip.compress(data, 1) if path.name.endswith(".gz") else data)
    return path


def cut_set(cuts):
    from lhotse import CutSet, MonoCut

    return CutSet.from_cuts(MonoCut.from_dict(json.loads(json.dumps(cut))) for cut in cuts)


def indexed(path):
    """The manifest's cuts, with the index that lhotse 2 needs to checkpoint its own samplers."""
    import lhotse

    return lhotse.CutSet.from_file(path, **({"indexed": True} if lhotse.__version__ >= "2" else {}))


def shape_of(batch):
    tokens = max(len(cut.supervisions[0].text or "") for cut in batch)
    return preflight.Shape(len(batch), max(cut.duration for cut in batch), tokens)


@dataclass
class Cost:
    """Bytes of a step, like a small transducer's: padded audio, attention, text and the loss lattice."""

    resident: int = 8 * MiB
    optimizer: int = 4 * MiB
    audio: float = 400_000
    attention: float = 4_000
    text: float = 1_000
    lattice: float = 150

    def __call__(self, shape):
        b, t, u = shape.cuts, shape.seconds, shape.tokens
        activations = b * (self.audio * t + self.attention * t * t + self.text * u + self.lattice * t * u)
        return self.resident + int(max(self.optimizer, activations))

    def profile(self, memory=256 * MiB, limits=None, device=None, unit=CHARACTERS, **model):
        """As a calibration would fit it, without torch."""
        grid = product((1, 8, 300, 20_000), (0.05, 2.0, 20.0, 400.0), (0, 50, 6000))
        measured = [Measurement(shape, self(shape), 0.01) for shape in (preflight.Shape(*sizes) for sizes in grid)]
        curve = fit_curve(measured, self.resident)
        step = (0, 0, self.audio, self.attention, 0, self.text, 0, self.lattice)
        pieces = ((float(self.optimizer), *[0.0] * 7), tuple(map(float, step)))
        from msgspec import structs

        return preflight.Profile(
            train=structs.replace(curve, pieces=pieces, upper_pieces=pieces, proven=()),
            limits=limits or preflight.Limits(),
            token_unit=unit,
            model=Model(**{"name": "formula", "weight_bytes": 2 * MiB, "gradient_bytes": 2 * MiB, **model}),
            device=device or Device(kind="cpu", name="CPU", total_bytes=memory),
        )

    def workload(self, scale=lambda shape: 1.0, **options):
        """Allocates that many bytes of real tensors; ``scale`` varies what a step adds."""
        import torch

        weights = torch.empty(self.resident, dtype=torch.uint8)

        def step(shape):
            weights.view(-1)
            torch.empty(int((self(shape) - self.resident) * scale(shape)), dtype=torch.uint8)

        return preflight.Workload(step, **options)


def stock_sampler(cuts, settings, rank=0, **changes):
    from lhotse.dataset import sampling

    names = ["max_duration", "max_cuts", "drop_last", "shuffle", "world_size"]
    arguments = {name: getattr(settings, name) for name in names} | {"rank": rank}
    if settings.is_strict:
        extra = {"concatenate_cuts": True} if settings.concatenate_cuts else {}
        return sampling.SimpleCutSampler(cuts, **arguments | extra | changes)
    arguments["quadratic_duration"] = settings.quadratic_duration
    if settings.sampler == "dynamic":
        return sampling.DynamicCutSampler(cuts, **arguments | changes)
    bins = settings.duration_bins and list(settings.duration_bins)
    arguments |= {"num_buckets": settings.num_buckets, "duration_bins": bins, "buffer_size": settings.buffer_size}
    return sampling.DynamicBucketingSampler(cuts, **arguments | changes)
