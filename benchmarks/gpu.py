"""Plans on a CUDA device, real or paper: the first tables of docs/benchmarks.md.

    python -m benchmarks.gpu MANIFEST [CASE...] [--icefall DIR --bpe-model FILE] [--other-manifest FILE]

Each case plans with the command, as a user would, and trains in a new process with no allocator variable set. It prints
one line of JSON. A real GPU is capped at each case's size, so --jobs can run several on a large one; times then mean
nothing. Cases that change the driver or have two ranks need the paper GPU, and Zipformer needs --icefall.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
import threading
import warnings
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import repeat
from pathlib import Path

VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
TURNED_OFF = {VARIABLES[0]: "expandable_segments:False"}
NO_MAPPING = {"PAPER_GPU_NO_MAPPING": "1"}
XLS_R_300M = {
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "intermediate_size": 4096,
    "feat_extract_norm": "layer",
    "conv_bias": True,
    "do_stable_layer_norm": True,
    "mask_time_prob": 0.075,
}


@dataclass(frozen=True)
class Case:
    model: str
    steps: int
    method: str = "sampler"  # or flags, arguments, oomptimizer
    planning: dict = field(default_factory=dict)  # environment variables
    training: dict | None = None  # by default the same
    ranks: int = 1
    gibibytes: int = 24
    layerdrop: float = 0.0  # with none, every step is as large as its batch allows


WAV2VEC2, ZIPFORMER = Case("wav2vec2", 400), Case("zipformer", 150)
CASES = {
    "wav2vec2": replace(WAV2VEC2, steps=2000),
    "zipformer": replace(ZIPFORMER, steps=600),
    "wav2vec2-oomptimizer": replace(WAV2VEC2, method="oomptimizer"),
    "zipformer-oomptimizer": replace(ZIPFORMER, method="oomptimizer"),
    "whisper": Case("whisper", 400),
    "built-in": Case("conformer-medium", 80),
    "wav2vec2-no-mapping": replace(WAV2VEC2, steps=2000, planning=NO_MAPPING),
    "zipformer-no-mapping": replace(ZIPFORMER, planning=NO_MAPPING),
    "wav2vec2-turned-off": replace(WAV2VEC2, planning=TURNED_OFF),
    "zipformer-turned-off": replace(ZIPFORMER, planning=TURNED_OFF),
    "wav2vec2-layerdrop": replace(WAV2VEC2, layerdrop=0.1),
    "wav2vec2-flags": replace(WAV2VEC2, method="flags", steps=700),
    "wav2vec2-arguments": replace(WAV2VEC2, method="arguments"),
    "zipformer-flags": replace(ZIPFORMER, method="flags", steps=250),
    "wav2vec2-to-default": replace(WAV2VEC2, training=TURNED_OFF),
    "wav2vec2-to-expandable": replace(WAV2VEC2, planning=NO_MAPPING, training={}),
    "wav2vec2-16gib": replace(WAV2VEC2, gibibytes=16),
    "wav2vec2-80gib": replace(WAV2VEC2, gibibytes=80, steps=200),
    "wav2vec2-workspace": replace(WAV2VEC2, planning={"PAPER_GPU_CONV_WORKSPACE": "1"}),
    "wav2vec2-two-ranks": replace(WAV2VEC2, planning={"PAPER_GPU_COUNT": "2"}, ranks=2, steps=100),
    "xls-r": Case("xls-r", 300),
}
PLANNING = defaultdict(threading.Lock)  # cases that share a plan wait for the one that makes it


def model_of(case, given):
    """The --model value, its tokenizer, its options and its recipe's flags."""
    if case.model == "zipformer":
        return f"icefall:{given.icefall}/egs/librispeech/ASR/zipformer", given.bpe_model, {}, ["--use-fp16", "1"]
    if case.model == "whisper":
        return "hf:openai/whisper-small", None, {"precision": "fp16"}, []
    if case.model in ("wav2vec2", "xls-r"):
        name = "facebook/wav2vec2-base-960h" if case.model == "wav2vec2" else given.work / "xls-r-300m"
        return f"hf:{name}", None, {"precision": "fp16", "vocabulary": 64}, []
    return case.model, None, {}, []


def manifest_of(case, given):
    return given.other_manifest or given.manifest if case.model == "xls-r" else given.manifest


def plan_path(case, given):
    return given.work / "-".join([case.model, *map("=".join, case.planning.items()), f"{case.gibibytes}.json"])


def environment(case, variables):
    inherited = {name: value for name, value in os.environ.items() if name not in VARIABLES}
    return inherited | {"PAPER_GPU_GIB": str(case.gibibytes)} | variables


def make_plan(case, given):
    if case.model == "xls-r":
        import transformers

        transformers.Wav2Vec2Config(**XLS_R_300M).save_pretrained(given.work / "xls-r-300m")
        transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True).save_pretrained(given.work / "xls-r-300m")
    model, tokenizer, options, flags = model_of(case, given)
    command = [sys.executable, "-m", "preflight", "scan", manifest_of(case, given), "--gpu", "0", "--model", model]
    command += ["--save-plan", plan_path(case, given), *["--world-size", str(case.ranks)] * (case.ranks > 1)]
    command += ["--memory", f"{case.gibibytes}GiB"]
    command += [f"--option={name}={value}" for name, value in options.items()]
    command += ["--tokenizer", tokenizer] * bool(tokenizer) + ["--", *flags] * bool(flags)
    done = subprocess.run(command, env=environment(case, case.planning), capture_output=True, text=True)
    plan_path(case, given).with_suffix(".txt").write_text(done.stdout + done.stderr)
    if done.returncode:
        raise RuntimeError(done.stderr[-3000:])


def measure(name, given):
    import preflight

    case = CASES[name]
    with PLANNING[plan_path(case, given)]:
        if not plan_path(case, given).exists():
            make_plan(case, given)
    plan = preflight.Plan.from_file(plan_path(case, given))
    variables = case.planning if case.training is None else case.training
    if case.method != "sampler" and plan.budget.allocator_setting:  # as the report says, and as NeMo does by itself
        variables = variables | dict([plan.budget.allocator_setting.split("=")])
    command = [sys.executable, "-m", "benchmarks.gpu", *sys.argv[1:], "--work", given.work, "--train", name]
    (given.work / "store").unlink(missing_ok=True)
    with tempfile.TemporaryFile() as errors:  # a full pipe would stop one rank, and with it the other
        ranks = [
            subprocess.Popen(
                [*command, "--rank", str(rank)], env=environment(case, variables), stdout=subprocess.PIPE, stderr=errors
            )
            for rank in range(case.ranks)
        ]
        printed = [process.communicate()[0] for process in ranks]
        if any(process.returncode for process in ranks):
            errors.seek(0)
            raise RuntimeError(errors.read().decode()[-3000:])
    results = [json.loads(text.splitlines()[-1]) for text in printed]
    profile = plan.profile
    planned = {"confirmed": plan.confirmed, "probe_steps": profile.steps, "probe_ooms": profile.ooms}
    return {
        "case": name,
        **planned,
        "fragmentation": profile.device.fragmentation,
        "planned_context_mib": profile.device.context_bytes >> 20,
        **max(results, key=lambda r: r["ooms"]),
    }


def train(case, given):
    """Runs in a process of its own."""
    import torch
    from lhotse import CutSet

    import preflight
    from benchmarks import real_training
    from preflight.probing.prober import open_meter

    plan, device = preflight.Plan.from_file(plan_path(case, given)), f"cuda:{given.rank}"
    model, tokenizer, options, flags = model_of(case, given)
    torch.cuda.set_device(device)
    options = {"vocabulary": options["vocabulary"], "layerdrop": case.layerdrop} if "vocabulary" in options else {}
    trainee = real_training.trainee(model, device, tokenizer, flags, **options)
    if case.ranks > 1:
        torch.distributed.init_process_group("gloo", f"file://{given.work}/store", world_size=2, rank=given.rank)
        trainee.model = torch.nn.parallel.DistributedDataParallel(trainee.model, find_unused_parameters=True)
    cuts, result = CutSet.from_file(manifest_of(case, given)), {}
    if case.method == "sampler":
        sampler = plan.sampler(cuts, tokenizer=trainee.tokenizer)
    else:
        sampler, result = stock_sampler(case, given, plan, trainee, device)
    epoch = [sum(cut.duration for cut in batch) for batch in sampler]
    steps = max(round(case.steps * given.share), 1)
    cap = plan.budget.card_bytes if plan.budget.card_bytes < plan.profile.device.total_bytes else None
    run = real_training.train(trainee, real_training.epochs(sampler), device, cap, steps, given.seconds)
    allocatable = plan.budget.card_bytes - plan.profile.device.context_bytes
    return result | {
        "audio_per_step": round(sum(epoch) / len(epoch), 1),
        **run.summary(allocatable),
        "context_mib": open_meter(device, None).describe().context_bytes >> 20,
    }


def stock_sampler(case, given, plan, trainee, device):
    """Over the cuts that the plan keeps."""
    from lhotse import CutSet
    from lhotse.dataset import DynamicBucketingSampler
    from lhotse.dataset.sampling.dynamic_bucketing import FixedBucketBatchSizeConstraint

    import preflight
    from benchmarks import oomptimizer

    corpus = preflight.scan(given.manifest, tokenizer=trainee.tokenizer, progress=False)
    kept = plan.keep.allows(corpus.seconds, corpus.tokens, corpus.repeats)
    cuts = CutSet.from_cuts(cut for cut, keep in zip(CutSet.from_file(given.manifest), kept) if keep)
    if case.method == "oomptimizer":
        cap = int(0.9 * plan.budget.card_bytes) + plan.profile.device.context_bytes
        edges, sizes, steps, ooms = oomptimizer.search(corpus.seconds[kept], corpus.tokens[kept], trainee, device, cap)
        constraint = FixedBucketBatchSizeConstraint(edges, sizes)
        sampler = DynamicBucketingSampler(cuts, constraint=constraint, duration_bins=edges[:-1], shuffle=True)
        return sampler, {"confirmed": None, "probe_steps": steps, "probe_ooms": ooms}
    settings = getattr(plan, case.method).settings
    names = ("max_duration", "max_cuts", "num_buckets", "quadratic_duration", "drop_last", "buffer_size")
    arguments = {name: getattr(settings, name) for name in names}
    bins = settings.duration_bins and list(settings.duration_bins)
    return DynamicBucketingSampler(cuts, duration_bins=bins, shuffle=True, **arguments), {}


def report(name, given):
    """Whether the case ran. The others are still worth having if it did not."""
    try:
        result = measure(name, given)
    except RuntimeError as error:
        result = {"case": name, "error": str(error)}
    print(json.dumps(result), flush=True)
    return "error" not in result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("manifest")
    parser.add_argument("cases", nargs="*", help=f"default: {' '.join(CASES)}")
    parser.add_argument("--icefall", help="a checkout, with k2 importable")
    parser.add_argument("--bpe-model", help="Zipformer's SentencePiece model")
    parser.add_argument("--other-manifest", help="the cuts for XLS-R")
    parser.add_argument("--share", type=float, default=1, help="of each case's training steps")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop each training run after this long")
    parser.add_argument("--jobs", type=int, default=1, help="cases to run side by side")
    parser.add_argument("--work", type=Path, help="keeps the plans, for the next call")
    parser.add_argument("--train", help=argparse.SUPPRESS)
    parser.add_argument("--rank", type=int, default=0, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.train:
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        return print(json.dumps(train(CASES[given.train], given)))
    with tempfile.TemporaryDirectory() as scratch:
        given.work = (given.work or Path(scratch)).absolute()
        given.work.mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(given.jobs) as pool:
            names = given.cases or [name for name in CASES if given.icefall or "zipformer" not in name]
            return not all(list(pool.map(report, names, repeat(given))))


if __name__ == "__main__":
    sys.exit(main())
