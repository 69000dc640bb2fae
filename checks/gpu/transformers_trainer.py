"""A real ``Trainer`` with the recommended arguments: whisper-small under 16 GiB and XLS-R 300M under 32 GiB.

PREFLIGHT_HF_MODELS names a folder that holds whisper-small/ and wav2vec2-xls-r-300m/, each with a configuration and
a processor; without it they come from the Hub. Weights and audio are random, and the clips' sizes are the manifest's.
"""

import gc
import json
import os
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from checks.gpu import _runs

MODELS = {
    "openai/whisper-small": (16, {"precision": "fp16", "gradient_checkpointing": True}),
    "facebook/wav2vec2-xls-r-300m": (32, {"precision": "fp16", "freeze_feature_encoder": True, "vocabulary": 64}),
}
EFFECTIVE_BATCH_SIZE = 120  # has many divisors, and needs accumulation
REHEARSAL_BYTES = 192 << 20
REHEARSAL_SIZES = {
    "whisper": {"d_model": 24, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
    | {"encoder_attention_heads": 1, "decoder_attention_heads": 1},
    "wav2vec2": {"hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 64, "num_attention_heads": 1}
    | {"conv_dim": [16] * 7},
}


def check(arguments):
    names = [name for name in MODELS if arguments.only in name]
    with ThreadPoolExecutor() as pool:
        return dict(zip(names, pool.map(lambda name: _plan_and_train(arguments, name), names)))


def _plan_and_train(arguments, name):
    result = {}
    with tempfile.TemporaryDirectory() as scratch:
        for stage in (_plan, _train):
            start = time.monotonic()
            try:
                result |= _runs.in_fresh_process(
                    stage, arguments, name, Path(scratch), allocator=result.get("allocator")
                )
            except Exception as error:  # its process died; the other model's result is still worth having
                result["error"] = repr(error)
            result[f"{stage.__name__[1:]}_seconds"] = round(time.monotonic() - start)
            print(name, json.dumps(result), flush=True)  # in case the time runs out
            if "error" in result:
                break
    return result


def _folder(arguments, name, scratch):
    from preflight.corpus.hf_tokenizers import local_folder

    carried = Path(os.environ.get("PREFLIGHT_HF_MODELS", "."), name.partition("/")[2])
    source, folder = carried if carried.is_dir() else local_folder(name), scratch / "model"
    if not folder.exists():
        folder.mkdir()
        for file in source.iterdir():
            if file.name != "config.json":
                (folder / file.name).symlink_to(file.resolve())
        config = json.loads((source / "config.json").read_text())
        config |= {"layerdrop": 0.0} if "layerdrop" in config else {}  # so that a short run meets the full model
        config |= REHEARSAL_SIZES[config["model_type"]] if arguments.device == "cpu" else {}
        (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def _plan(arguments, name, scratch):
    import numpy as np

    import preflight
    from preflight.models import load_workload

    gibibytes, options = MODELS[name]
    memory = gibibytes * _runs.GiB
    if arguments.device == "cpu":  # which has no fp16
        memory, options = REHEARSAL_BYTES, options | {"precision": "bf16"}
    workload = load_workload(f"hf:{_folder(arguments, name, scratch)}", arguments.device, None, options)
    workload = replace(workload, measure_remedies=False, effective_batch_size=EFFECTIVE_BATCH_SIZE)
    corpus = preflight.scan(arguments.manifest, workload=workload, progress=False)
    plan = preflight.run(corpus, workload, arguments.device, memory, max_cut_seconds=30, progress=False)
    plan.to_file(scratch / "plan.json")
    answer = plan.for_trainer()
    kept = answer.keep.allows(corpus.seconds, corpus.tokens, corpus.repeats)
    np.save(scratch / "clips.npy", np.stack([corpus.seconds[kept], corpus.tokens[kept]], axis=1))
    return {
        "arguments": answer.arguments,
        "worst_batch": str(answer.worst_batch),
        "allocator": plan.budget.allocator,
        "largest_batch_size": answer.largest_batch_size,
        "worst_eval_batch": str(answer.worst_eval_batch),
        "confirmed": answer.confirmed,
        "probe_steps": plan.profile.steps,
        "probe_ooms": plan.profile.ooms,
        "budget_bytes": plan.budget.usable_bytes,
        "deductions": {item.kind: item.bytes for item in plan.budget.deductions},
        "bound_bytes": answer.peak_bytes,
        "eval_bound_bytes": answer.eval_peak_bytes,
    }


def _train(arguments, name, scratch):
    import numpy as np
    import torch

    import preflight
    from preflight.probing.prober import open_meter

    plan = preflight.Plan.from_file(scratch / "plan.json")
    answer = plan.for_trainer()
    steps, dev = (arguments.steps or 2) * answer.arguments["gradient_accumulation_steps"], answer.worst_eval_batch
    size, worst = answer.worst_batch.cuts, (answer.worst_batch.seconds, answer.worst_batch.tokens)
    real = np.load(scratch / "clips.npy").tolist()
    clips = random.Random(0).choices(real, k=size * steps // 2) + [worst] * (size * steps // 2)
    trainer = _trainer(arguments, name, scratch, answer, clips, _worst_batch((dev.seconds, dev.tokens), dev.cuts))
    meter, result = open_meter(arguments.device, plan.budget.card_bytes), {}
    meter.include(list(trainer.model.parameters()))
    with meter.capped():
        for prefix, run, bound in (
            ("", trainer.train, answer.peak_bytes),
            ("eval_", trainer.evaluate, answer.eval_peak_bytes),
        ):
            failures = meter.failed_allocations()
            try:
                with meter.measuring():
                    run()
                result[f"{prefix}peak_bytes"] = meter.peak_bytes
                result[f"{prefix}peak_of_bound"] = round(meter.peak_bytes / bound, 4)
            except torch.cuda.OutOfMemoryError:
                pass
            except Exception as error:
                result[f"{prefix}error"] = repr(error)[:500]
            result[f"{prefix}ooms"] = meter.failed_allocations() - failures
        print(name, json.dumps(result), flush=True)
        largest = _largest_surviving(trainer, meter, worst, answer.largest_batch_size)
    return result | {
        "steps": trainer.state.global_step,
        "largest_surviving": largest,
        "largest_of_surviving": round(answer.largest_batch_size / max(largest, 1), 3),
    }


def _worst_batch(worst, size):
    """The last clip is shorter, since padding makes attention use a mask."""
    return [worst] * max(size - 1, 1) + [(worst[0] * 0.9, worst[1] // 2)] * (size > 1)


class _Clips:
    def __init__(self, clips, extractor):
        self.clips, self.extractor, self.name = clips, extractor, extractor.model_input_names[0]

    def __len__(self):
        return len(self.clips)

    def __getitem__(self, row):
        import numpy as np

        seconds, tokens = self.clips[row]
        shape = (80, 3000) if self.name == "input_features" else int(seconds * 16_000)
        labels = [5 + place % 20 for place in range(int(tokens))]
        return {self.name: np.random.default_rng(row).random(shape, np.float32) - 0.5, "labels": labels}

    def collate(self, rows):
        import torch

        batch = self.extractor.pad([{self.name: row[self.name]} for row in rows], return_tensors="pt")
        labels = [torch.tensor(row["labels"], dtype=torch.long) for row in rows]
        return {**batch, "labels": torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-100)}


def _trainer(arguments, name, scratch, answer, clips, dev_clips):
    import torch
    import transformers

    folder, options = _folder(arguments, name, scratch), MODELS[name][1]
    config = transformers.AutoConfig.from_pretrained(folder)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    with torch.device(arguments.device):
        if config.is_encoder_decoder:
            model = transformers.AutoModelForSpeechSeq2Seq.from_config(config)
            model.generation_config = settings = transformers.GenerationConfig.from_pretrained(folder)
            # Random weights must neither stop early nor start on timestamps.
            settings.suppress_tokens = list(range(config.eos_token_id, config.vocab_size))
            settings.language, settings.task, settings.forced_decoder_ids = "en", "transcribe", None
        else:
            config.vocab_size, config.ctc_zero_infinity = options["vocabulary"], True
            model = transformers.AutoModelForCTC.from_config(config)
            model.freeze_feature_encoder()
    prefix, train = "Seq2Seq" * config.is_encoder_decoder, _Clips(clips, extractor)
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": arguments.device == "cpu"}
    args = getattr(transformers, f"{prefix}TrainingArguments")(
        str(scratch / "out"), num_train_epochs=1, **quiet, **answer.arguments
    )
    trainer = getattr(transformers, f"{prefix}Trainer")(
        model=model,
        args=args,
        train_dataset=train,
        eval_dataset=_Clips(dev_clips, extractor),
        data_collator=train.collate,
        processing_class=extractor,
        compute_metrics=lambda predicted: {},
    )
    if trainer.accelerator.scaler is not None:  # or a run this short would skip the optimizer in most of its steps
        trainer.accelerator.scaler._init_scale = 1.0
    return trainer


def _largest_surviving(trainer, meter, worst, start):
    """The most worst clips that the Trainer's own step takes twice running, from an empty cache."""
    import torch

    def survives(size):
        clips = _Clips(_worst_batch(worst, size), trainer.processing_class)
        batch, failures = clips.collate([clips[row] for row in range(size)]), meter.failed_allocations()
        trainer.model.zero_grad()
        gc.collect()
        meter.release()
        try:
            with meter.measuring():
                for _ in range(2):
                    trainer.training_step(trainer.model, dict(batch))
                    trainer.accelerator.clip_grad_norm_(trainer.model.parameters(), 1.0)
                    trainer.optimizer.step()
                    trainer.model.zero_grad()
        except torch.cuda.OutOfMemoryError:
            getattr(trainer.accelerator.scaler, "_per_optimizer_states", {}).clear()
        return meter.failed_allocations() == failures

    low, high = (start, start * 3 // 2 + 2) if survives(start) else (0, start)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if survives(middle) else (low, middle)
    return low
