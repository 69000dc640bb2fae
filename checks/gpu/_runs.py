"""Planning in one fresh process and training in another, as users do."""

import logging
import multiprocessing
import os
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor

GiB = 1 << 30


def models(arguments, built_in):
    """Pairs of a --model value and the recipe's flags."""
    found = [(arguments.model or (built_in if arguments.device != "cpu" else "conformer-tiny"), [])]
    if arguments.icefall:
        small = "--num-encoder-layers 1,1,1,1,1,1 --feedforward-dim 64,64,64,64,64,64".split()
        flags = small if arguments.device == "cpu" else ["--use-fp16", "1"]
        found.append((f"icefall:{arguments.icefall}/egs/librispeech/ASR/zipformer", flags))
    return [model for model in found if arguments.only in model[0]]


def is_emulated():
    import torch

    return "Paper GPU" in torch.cuda.get_device_name()


def card_bytes(arguments, model, gibibytes):
    return gibibytes * GiB if arguments.device != "cpu" else (48 << 20 if not model[1] else 900 << 20)


def in_fresh_process(function, *arguments, allocator=None):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_allocator, allocator, function, *arguments).result()


def _with_allocator(allocator, function, *arguments):
    if allocator is not None:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{allocator != 'default'}"
    logging.getLogger("preflight").setLevel(logging.ERROR)
    try:
        return function(*arguments)
    except Exception:  # the other runs are still worth having
        return {"error": traceback.format_exc()[-1500:]}


def make_plan(arguments, model, memory):
    import preflight

    options = {"precision": "fp16"} if model[0].startswith("hf:") else {}
    workload = preflight.load_workload(model[0], arguments.device, arguments.tokenizer, options, model[1])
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
    """``fill`` plans again, so that the largest batches take this share of the allocator's memory."""
    from lhotse import CutSet
    from msgspec import structs

    import preflight
    from benchmarks import real_training
    from preflight.memory import budget

    plan = preflight.Plan.from_file(path)
    trainee = real_training.trainee(model[0], arguments.device, arguments.tokenizer, model[1])
    if fill is not None:
        budget.LEAST_FRAGMENTATION = 1 - fill
        device = structs.replace(plan.profile.device, allocator="default", cannot_expand=True, fragmentation=0.0)
        curve = structs.replace(plan.profile.train, upper_pieces=plan.profile.train.pieces)
        corpus = preflight.scan(arguments.manifest, tokenizer=trainee.tokenizer, progress=False)
        plan = preflight.plan(corpus, structs.replace(plan.profile, device=device, train=curve))
    sampler = plan.sampler(CutSet.from_file(arguments.manifest), tokenizer=trainee.tokenizer)
    batches = real_training.epochs(sampler)
    run = real_training.train(trainee, batches, arguments.device, plan.budget.card_bytes, steps, arguments.seconds)
    return {
        **run.summary(plan.budget.card_bytes - plan.profile.device.context_bytes),
        "audio_per_step": round(run.audio_seconds / max(run.steps - run.ooms, 1)),
        "step_seconds": round(run.step_seconds / max(run.steps - run.ooms, 1), 3),
        "forecast_step_seconds": round(plan.forecast.epoch_seconds / plan.forecast.steps_per_epoch, 3),
    }
