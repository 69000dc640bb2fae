"""Real training steps on a sampler's batches, for the benchmarks and the GPU checks.

The lengths and transcripts are the manifest's. The features are random, since memory and time do not depend on them.
"""

import time
from dataclasses import dataclass
from itertools import count, islice

import torch

from preflight.corpus.cutsets import transcript
from preflight.probing.conformer import FEATURES, SIZES, ConformerTrainer
from preflight.probing.prober import open_meter


class ConformerTrainee:
    def __init__(self, name, device, tokenizer):
        self.trainer = ConformerTrainer(name, device, tokenizer)
        self.workload = self.trainer.workload()
        self.optimizer = self.trainer.optimizer

    def train_on(self, cuts):
        trainer = self.trainer
        frames = torch.tensor([round(cut.duration * 100) for cut in cuts])
        ids, tokens = trainer.tokenizer.encode_all([transcript(cut) for cut in cuts])
        tokens = torch.tensor(tokens)
        targets = torch.ones(len(frames), int(tokens.max()), dtype=torch.long)
        labels = torch.tensor(ids.astype("int64")) % (trainer.model.vocabulary - 1) + 1
        targets[torch.arange(targets.shape[1]) < tokens[:, None]] = labels
        features = torch.rand(len(frames), int(frames.max()), FEATURES, device=trainer.device)
        trainer.train_on(features, frames, targets, tokens)


class RecipeTrainee:
    def __init__(self, recipe_dir, flags, device, tokenizer):
        from preflight.integrations.icefall.recipe import load_recipe

        self.steps = load_recipe(recipe_dir, flags, device, tokenizer)
        self.workload = self.steps.workload()
        self.optimizer = self.steps.optimizer
        for group in self.optimizer.param_groups:
            group["lr"] = 1e-3  # there is no warm-up here
        self._batch_counts = count(0, 25)  # 1,000 steps pass through all of Zipformer's schedules

    def train_on(self, cuts):
        self.steps.set_batch_count(next(self._batch_counts))
        frames = [round(cut.duration * 100) for cut in cuts]
        self.steps.train_on(self.steps.batch_of(frames, [transcript(cut) for cut in cuts]))


def trainee(model, device, tokenizer=None, flags=()):
    if model in SIZES:
        return ConformerTrainee(model, device, tokenizer)
    return RecipeTrainee(model.removeprefix("icefall:"), flags, device, tokenizer)


@dataclass
class Run:
    steps: int = 0
    ooms: int = 0
    peak_bytes: int = 0
    audio_seconds: float = 0.0
    step_seconds: float = 0.0


def epochs(sampler):
    for epoch in count():
        sampler.set_epoch(epoch)
        yield from sampler


def train(model, batches, device, memory, steps, max_seconds=float("inf")):
    """Train under a cap of ``memory``. An OOM, even one that the model swallows, is counted and training goes on."""
    meter, run, start = open_meter(device, memory), Run(), time.monotonic()
    with meter.capped():
        for cuts in islice(batches, steps):
            failures, began = meter.failed_allocations(), time.perf_counter()
            try:
                with meter.measuring():
                    model.train_on(cuts)
            except torch.cuda.OutOfMemoryError:
                model.optimizer.zero_grad()
            run.steps += 1
            if meter.failed_allocations() > failures:
                run.ooms += 1
            else:
                run.step_seconds += time.perf_counter() - began
                run.audio_seconds += sum(cut.duration for cut in cuts)
                run.peak_bytes = max(run.peak_bytes, meter.peak_bytes)
            if time.monotonic() - start > max_seconds:
                break
    return run
