"""Planning in one fresh process and training in another, as users do."""

import logging
import multiprocessing
import os
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict

GiB = 1 << 30


def models(arguments, built_in):
    """Pairs of a --model value and the recipe's flags."""
    found = [(built_in if arguments.device != "cpu" else "conformer-tiny", [])]
    if arguments.icefall:
        small = "--num-encoder-layers 1,1,1,1,1,1 --feedforward-dim 64,64,64,64,64,64".split()
        flags = small if arguments.device == "cpu" else ["--use-fp16", "1"]
        found.append((f"icefall:{arguments.icefall}/egs/librispeech/ASR/zipformer", flags))
    return [model for model in found if arguments.only in model[0]]


def card_bytes(arguments, model, gibibytes):
    return gibibytes * GiB if arguments.device != "cpu" else (48 << 20 if not model[1] else 900 << 20)


def in_fresh_process(function, *arguments, allocator="default"):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_allocator, allocator, function, *arguments).result()


def _with_allocator(allocator, function, *arguments):
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{allocator != 'default'}"
    logging.getLogger("preflight").setLevel(logging.ERROR)
    try:
        return function(*arguments)
    except Exception:  # the other runs are still worth having
        return {"error": traceback.format_exc()[-1500:]}


def make_plan(arguments, model, memory):
    import preflight
    from benchmarks import real_training

    workload = real_training.trainee(model[0], arguments.device, arguments.tokenizer, model[1]).workload
    plan = preflight.run(arguments.manifest, workload, arguments.device, memory, progress=False)
    path = os.path.join(tempfile.mkdtemp(), "plan.json")
    plan.to_file(path)
    return {
        "path": path,
        "confirmed": plan.confirmed,
        "probe_steps": plan.profile.steps,
        "probe_ooms": plan.profile.ooms,
        "noise": round(plan.profile.train.noise, 4),
        "notes": plan.profile.notes,
    }


def train_under(arguments, model, path, steps, fill=None):
    """``fill`` plans again with this share of the allocator's memory as the budget."""
    import torch
    from lhotse import CutSet

    import preflight
    from benchmarks import real_training
    from preflight.memory import budget

    plan = preflight.Plan.from_file(path)
    trainee = real_training.trainee(model[0], arguments.device, arguments.tokenizer, model[1])
    if fill is not None:
        budget.FRAGMENTATION.update(dict.fromkeys(budget.FRAGMENTATION, 1 - fill))
        plan = preflight.plan(preflight.scan(arguments.manifest, workload=trainee.workload), plan.profile)
    sampler = plan.sampler(CutSet.from_file(arguments.manifest), tokenizer=trainee.workload.tokenizer)
    batches = real_training.epochs(sampler)
    run = real_training.train(trainee, batches, arguments.device, plan.budget.card_bytes, steps, arguments.seconds)
    allocatable = plan.budget.card_bytes - plan.profile.device.context_bytes
    return {
        **{name: round(value) for name, value in asdict(run).items()},
        "peak_of_budget": round(run.peak_bytes / plan.budget.usable_bytes, 3),
        "peak_of_allocatable": round(run.peak_bytes / allocatable, 3),
        "forecast_step_seconds": round(plan.forecast.epoch_seconds / plan.forecast.steps_per_epoch, 3),
        "retries": torch.cuda.memory_stats().get("num_alloc_retries") if arguments.device != "cpu" else None,
    }
