"""A Trainer with a small audio language model, without and with ``preflight.hf.prepare``: two epochs on audio files.

    python benchmarks/trainer.py cuts.jsonl.gz --mode plain|fixed|vary [--memory 8GiB] [--clips 600]

The clips have the lengths and transcripts of a random part of the manifest, with the longest and the wordiest cut that
the model takes, and one that is too long. Their audio is noise. It needs a GPU. Fill is a batch's peak over the memory
beside CUDA's context.
"""

import argparse
import gzip
import json
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import datasets
import numpy as np
import soundfile
import torch
import transformers

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import preflight.hf  # noqa: E402
from benchmarks import audio_language_model as model_parts  # noqa: E402
from preflight.probing.prober import open_meter  # noqa: E402


def write_clips(manifest, count, folder):
    with gzip.open(manifest, "rt", encoding="utf-8") as file:
        cuts = [(cut["duration"], cut["supervisions"][0]["text"]) for cut in map(json.loads, file)]
    usable = [cut for cut in cuts if cut[0] <= model_parts.WINDOW_SECONDS]
    chosen = [*random.Random(0).sample(usable, count), max(usable), max(usable, key=lambda cut: len(cut[1]))]
    chosen += sorted(cut for cut in cuts if cut[0] > model_parts.WINDOW_SECONDS)[:1]
    generator, rows = np.random.default_rng(0), []
    for number, (seconds, text) in enumerate(chosen):
        soundfile.write(path := f"{folder}/{number}.wav", generator.standard_normal(int(seconds * 16_000)) / 10, 16_000)
        rows.append({"path": path, "text": text})
    return rows


class Peaks(transformers.TrainerCallback):
    def __init__(self):
        self.training, self.evaluation = [], []

    def note(self, peaks):
        peaks.append(torch.cuda.max_memory_allocated())
        torch.cuda.reset_peak_memory_stats()

    def on_substep_end(self, *arguments, **more):
        self.note(self.training)

    on_step_end = on_substep_end

    def on_prediction_step(self, *arguments, **more):
        self.note(self.evaluation)


def main(arguments, folder):
    rows = write_clips(arguments.manifest, arguments.clips + arguments.dev_clips, folder)
    dev, train = rows[: arguments.dev_clips], rows[arguments.dev_clips :]
    processor = model_parts.processor_for([row["text"] for row in rows], 4000)
    collator, peaks = model_parts.Collator(processor, arguments.multiple), Peaks()
    with torch.device("cuda"):
        model = model_parts.build_model(vocabulary=50_000, audio_width=256, audio_layers=2, width=1024, layers=6)
    args = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=arguments.batch_size,
        per_device_eval_batch_size=arguments.batch_size,
        num_train_epochs=2,
        eval_strategy="epoch",
        bf16=True,
        remove_unused_columns=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    sets = {"train_dataset": datasets.Dataset.from_list(train), "eval_dataset": datasets.Dataset.from_list(dev)}
    trainer = transformers.Trainer(model, args, collator, **sets, processing_class=processor, callbacks=[peaks])

    result, left_out, start = {"mode": arguments.mode}, 0, time.process_time()
    if arguments.mode != "plain":
        plan = preflight.hf.prepare(trainer, arguments.memory, vary_batch_size=arguments.mode == "vary")
        left_out = sum(found.count for found in plan.dropped)
        result |= {"confirmed": plan.confirmed, "probes": plan.profile.steps, "probe_ooms": plan.profile.ooms}
        result["prepare_cpu_seconds"] = round(time.process_time() - start)
    collator.served.clear()
    meter = open_meter("cuda:0", arguments.memory)
    with meter.capped():
        failures = meter.failed_allocations()
        torch.cuda.reset_peak_memory_stats()
        with suppress(torch.cuda.OutOfMemoryError):
            trainer.train()
        device = meter.describe()
        result["ooms"] = meter.failed_allocations() - failures

    paths = {row["path"] for row in train}
    batches = [batch for batch in collator.served if batch[0] in paths]
    times = Counter(path for batch in batches for path in batch)
    result |= {
        "epochs": round(trainer.state.epoch or 0, 2),
        "clips": len(train),
        "left_out": left_out,
        "served_twice": sum(count == 2 for count in times.values()),
        "accumulation_steps": args.gradient_accumulation_steps,
        "batch_sizes": [min(map(len, batches)), round(statistics.mean(map(len, batches)), 1), max(map(len, batches))],
        "eval_batch_size": args.per_device_eval_batch_size,
    }
    if arguments.mode != "plain":
        highest, room = max(peaks.training + peaks.evaluation), (device.memory_bytes or device.total_bytes)
        result["median_fill"] = round(statistics.median(peaks.training) / (room - device.context_bytes), 3)
        result["highest_of_budget"] = round(highest / plan.budget.usable_bytes, 3)
    print(json.dumps(result))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("manifest")
    parser.add_argument("--mode", choices=["plain", "fixed", "vary"], default="fixed")
    parser.add_argument("--memory", default="8GiB")
    parser.add_argument("--clips", type=int, default=600)
    parser.add_argument("--dev-clips", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=64, help="what the script asks for: the effective batch")
    parser.add_argument("--multiple", type=int, default=16, help="the collator pads the tokens to a multiple of this")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), scratch)
