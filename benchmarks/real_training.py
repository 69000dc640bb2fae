"""Real training steps on a sampler's batches, for the benchmarks and the GPU checks.

The lengths and transcripts are the manifest's. The audio is random, since memory and time do not depend on it.
"""

import statistics
import time
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, islice

import torch

from preflight.corpus.cutsets import transcript
from preflight.probing.conformer import FEATURES, SIZES, ConformerTrainer
from preflight.probing.precision import grad_scaler
from preflight.probing.prober import open_meter

WARM_UP_STEPS = 5  # left out of the timings


class ConformerTrainee:
    def __init__(self, name, device, tokenizer):
        self.trainer = ConformerTrainer(name, device, tokenizer)
        self.workload = self.trainer.workload()
        self.tokenizer, self.optimizer = self.trainer.tokenizer, self.trainer.optimizer
        self.scaler = self.trainer.scaler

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

    def train_at(self, shape):
        self.workload.train_step(shape)


class RecipeTrainee:
    def __init__(self, recipe_dir, flags, device, tokenizer):
        from preflight.integrations.icefall.recipe import load_recipe

        self.steps = load_recipe(recipe_dir, flags, device, tokenizer)
        self.tokenizer, self.optimizer = self.steps.tokenizer, self.steps.optimizer
        self.scaler = self.steps.scaler
        for group in self.optimizer.param_groups:
            group["lr"] = 1e-3  # there is no warm-up here
        self._batch_counts = count(0, 25)  # 1,000 steps pass through all of Zipformer's schedules

    @cached_property
    def workload(self):
        return self.steps.workload()

    def train_on(self, cuts):
        self.steps.set_batch_count(next(self._batch_counts))
        frames = [round(cut.duration * 100) for cut in cuts]
        self.steps.train_on(self.steps.batch_of(frames, [transcript(cut) for cut in cuts]))

    def train_at(self, shape):
        self.workload.train_step(shape)


class TransformersTrainee:
    """A plain fp16 loop around a Hugging Face model. It shares no code with the step that preflight measures."""

    def __init__(self, name, device, vocabulary=None, layerdrop=None):
        import transformers

        from preflight.corpus import hf_tokenizers
        from preflight.corpus.tokenizers import as_tokenizer

        folder = hf_tokenizers.local_folder(name)
        config = transformers.AutoConfig.from_pretrained(folder)
        self.is_whisper = config.model_type == "whisper"
        config.use_cache, config.vocab_size = False, vocabulary or config.vocab_size
        if layerdrop is not None:
            config.layerdrop = layerdrop
        self.masks = transformers.AutoFeatureExtractor.from_pretrained(folder).return_attention_mask
        family = transformers.AutoModelForSpeechSeq2Seq if self.is_whisper else transformers.AutoModelForCTC
        with torch.device(device):
            self.model = self.inner = family.from_config(config).to(device).train()
        self.device, self.tokenizer = device, as_tokenizer(hf_tokenizers.load(name))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-6, fused=True)
        self.scaler = grad_scaler(True)

    def train_on(self, cuts):
        self._step([cut.duration for cut in cuts], [len(self.tokenizer.encode(transcript(cut))) for cut in cuts])

    def train_at(self, shape):
        self._step([shape.seconds] * shape.cuts, [shape.tokens] * shape.cuts)

    def _step(self, seconds, tokens):
        tokens = torch.tensor(tokens).clamp(min=1)
        places = torch.arange(int(tokens.max()))
        batch = {"labels": torch.where(places < tokens[:, None], 1 + places % 2, -100).to(self.device)}
        if self.is_whisper:
            batch["input_features"] = torch.randn(len(tokens), self.inner.config.num_mel_bins, 3000, device=self.device)
        else:
            samples = torch.tensor([round(length * 16000) for length in seconds])
            batch["input_values"] = torch.randn(len(samples), int(samples.max()), device=self.device)
            if self.masks:
                batch["attention_mask"] = (torch.arange(int(samples.max())) < samples[:, None]).int().to(self.device)
        with torch.autocast("cuda", torch.float16):
            loss = self.model(**batch).loss
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()


def trainee(model, device, tokenizer=None, flags=(), **options):
    if model in SIZES:
        return ConformerTrainee(model, device, tokenizer)
    if model.startswith("hf:"):
        return TransformersTrainee(model.removeprefix("hf:"), device, **options)
    return RecipeTrainee(model.removeprefix("icefall:"), flags, device, tokenizer)


@dataclass
class Run:
    steps: int = 0
    ooms: int = 0
    retried_steps: int = 0  # in which the allocator had to free its cache
    peaks: list = field(default_factory=list)
    timed: list = field(default_factory=list)  # each step's audio, time, and whether it had a retry

    @property
    def audio_seconds(self):
        return sum(step[0] for step in self.timed)

    @property
    def step_seconds(self):
        return sum(step[1] for step in self.timed)

    @property
    def peak_bytes(self):
        return max(self.peaks, default=0)

    def summary(self, allocatable_bytes):
        """Fill is a step's peak over the memory beside the CUDA context."""
        return {
            "steps": self.steps,
            "ooms": self.ooms,
            "retried_steps": self.retried_steps,
            "median_fill": round(statistics.median(self.peaks or [0]) / allocatable_bytes, 3),
            "highest_fill": round(self.peak_bytes / allocatable_bytes, 3),
            "audio_per_second": self._audio_per_second(False, True),
            "audio_per_second_with_retry": self._audio_per_second(True),
            "audio_per_second_without": self._audio_per_second(False),
        }

    def _audio_per_second(self, *retried):
        steps = [step for step in self.timed[WARM_UP_STEPS:] if step[2] in retried]
        return round(sum(step[0] for step in steps) / sum(step[1] for step in steps)) if steps else None


def epochs(sampler):
    for epoch in count():
        sampler.set_epoch(epoch)
        yield from sampler


def train(model, batches, device, memory, steps, max_seconds=float("inf")):
    """Train under a cap of ``memory``. An OOM, even one that the model swallows, is counted and training goes on."""
    meter, run, start = open_meter(device, memory), Run(), time.monotonic()

    def retries():
        return torch.cuda.memory_stats(device).get("num_alloc_retries", 0) if meter.device.type == "cuda" else 0

    with meter.capped():
        for cuts in islice(batches, steps):
            failures, retried, began = meter.failed_allocations(), retries(), time.perf_counter()
            try:
                with meter.measuring():
                    model.train_on(cuts)
            except torch.cuda.OutOfMemoryError:
                recover(model)
            run.steps += 1
            run.retried_steps += retries() > retried
            if meter.failed_allocations() > failures:
                run.ooms += 1
            else:
                run.timed.append((sum(cut.duration for cut in cuts), time.perf_counter() - began, retries() > retried))
                run.peaks.append(meter.peak_bytes)
            if time.monotonic() - start > max_seconds:
                break
    return run


def recover(model):
    """After an OOM, which can come between the scaler's unscale and its update."""
    model.optimizer.zero_grad()
    getattr(model.scaler, "_per_optimizer_states", {}).clear()
