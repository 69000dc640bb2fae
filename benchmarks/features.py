"""Every feature through each of its interfaces: on a small input, at its usual size, and at ten times that.

    python -m benchmarks.features [--sizes small usual tenfold] [--write docs/benchmarks.md] [WORD...]

Only the rows that have all the words are run. Each cell is a new process, timed once on the clock. A command is timed
whole. In Python, making the input and importing torch are left out, and models do next to nothing.
"""

import argparse
import contextlib
import io
import logging
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import preflight
from benchmarks import corpora, speed

CACHE = Path(tempfile.gettempdir(), "preflight-corpora")
PROFILE = CACHE / "profile.json"
SMALL, SEED = 2_000, 7  # no other benchmark has this seed
TOO_LARGE = {"max_duration": 9000, "num_buckets": 3}


def manifest(count):
    return corpora.cached(CACHE, count, "heavy", seed=SEED)


def table(count):
    return corpora.cached_table(CACHE, count, "csv", "heavy", SEED)


def command(name, *options, source=manifest):
    return lambda count: partial(
        subprocess.run, [*speed.PREFLIGHT, name, source(count), *options], capture_output=True, cwd=CACHE
    )


def call(function, source=manifest):
    return lambda count: partial(function, source(count))


def scanned(path):
    return preflight.scan(path, progress=False)


def planned(path):
    return preflight.plan(scanned(path), preflight.Profile.from_file(PROFILE))


def checked(path):
    return preflight.check(path, preflight.Profile.from_file(PROFILE), preflight.SamplerSettings(**TOO_LARGE))


def step(batch):
    import torch

    torch.empty(2_000 * batch["frames"].numel() + 500 * batch["labels"].numel(), dtype=torch.uint8)


def collate(rows):
    import torch

    frames, tokens = max(row["duration"] for row in rows), max(len(row["text"]) for row in rows)
    return {"frames": torch.empty(len(rows), round(frames * 100)), "labels": torch.empty(len(rows), tokens)}


class Cuts:
    def __getitem__(self, cuts):
        return collate([{"duration": cut.duration, "text": cut.supervisions[0].text} for cut in cuts])


def rows_of(count):
    corpus = scanned(manifest(count))
    return [{"duration": t, "text": "a" * u} for t, u in zip(corpus.seconds.tolist(), corpus.tokens.tolist())]


def prepared(loader, **options):
    import torch._dynamo  # noqa: F401 - torch imports it at the first step

    return partial(preflight.prepare, loader, step, device="cpu", memory="256MiB", progress=False, **options)


def prepare_cuts(count, maps=False, **options):
    from lhotse import CutSet
    from lhotse.dataset import DynamicCutSampler
    from torch.utils.data import DataLoader

    cuts = CutSet.from_file(manifest(count))
    sampler = DynamicCutSampler(cuts.map(lambda cut: cut) if maps else cuts, max_cuts=50)
    return prepared(DataLoader(Cuts(), None, sampler=sampler), **options)


def prepare_rows(count):
    from torch.utils.data import DataLoader

    return prepared(DataLoader(rows_of(count), collate_fn=collate))


def one_pass(count):
    from lhotse import CutSet

    return lambda: sum(1 for _ in CutSet.from_file(manifest(count)))


def cut_epoch(count):
    from lhotse import CutSet

    sampler = planned(manifest(count)).sampler(CutSet.from_file(manifest(count)))
    return lambda: sum(map(len, sampler))


def row_epoch(count):
    import torch  # noqa: F401

    plan, rows = planned(manifest(count)), rows_of(count)
    return lambda: sum(map(len, plan.batch_sampler(rows)))


def prepare_trainer(count):
    """The clips are short, since the dataset holds their samples."""
    import datasets
    import numpy as np
    import pyarrow
    import transformers

    import preflight.hf

    ends = np.cumsum(np.append(0, np.random.default_rng(SEED).integers(4_000, 16_000, count)))
    audio = pyarrow.LargeListArray.from_arrays(ends, np.ones(ends[-1], np.float32))
    rows = datasets.Dataset(pyarrow.table({"input_values": audio, "labels": [[1, 2, 3]] * count}), fingerprint="made")
    small = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**small, conv_dim=[8] * 7))
    extractor = transformers.Wav2Vec2FeatureExtractor()
    arguments = transformers.TrainingArguments(str(CACHE / "trainer"), report_to=[], use_cpu=True)
    trainer = transformers.Trainer(
        model, arguments, partial(extractor.pad, return_tensors="pt"), rows, processing_class=extractor
    )
    return partial(preflight.hf.prepare, trainer, memory="64MiB")


# The usual size, and a function from a size to the work that is timed.
MILLION, LARGE = 1_000_000, 100_000
FEATURES = {
    "Scan, command": (MILLION, command("scan")),
    "Scan, Python": (MILLION, call(lambda path: scanned(path).findings)),
    "Scan, notebook": (MILLION, call(lambda path: scanned(path)._repr_html_())),
    "Scan a CSV table, command": (MILLION, command("scan", source=table)),
    "Scan a CSV table, Python": (MILLION, call(lambda path: scanned(path).findings, table)),
    "Plan, command": (MILLION, command("scan", "--profile", PROFILE)),
    "Plan, command with JSON, HTML and NeMo output": (
        MILLION,
        command("scan", "--profile", PROFILE, "--json", "--html", "report.html", "--save-nemo", "nemo.yaml"),
    ),
    "Plan, Python": (MILLION, call(planned)),
    "Plan, notebook": (MILLION, call(lambda path: planned(path)._repr_html_())),
    "Check safe settings, command": (MILLION, command("check", "--profile", PROFILE, "--max-duration", "50")),
    "Check unsafe settings, command": (
        MILLION,
        command("check", "--profile", PROFILE, "--max-duration=9000", "--num-buckets=3"),
    ),
    "Check unsafe settings, notebook": (MILLION, call(lambda path: checked(path)._repr_html_())),
    "`prepare`, lhotse manifest": (LARGE, prepare_cuts),
    "`prepare`, with a `map`": (LARGE, partial(prepare_cuts, maps=True)),
    "`prepare`, with `tokens=`": (LARGE, partial(prepare_cuts, tokens=lambda cut: cut.supervisions[0].text)),
    "`prepare`, map-style": (LARGE, prepare_rows),
    "`hf.prepare`": (10_000, prepare_trainer),
    "An epoch of `plan.sampler`": (LARGE, cut_epoch),
    "An epoch of `plan.batch_sampler`": (LARGE, row_epoch),
    "One pass with lhotse, for comparison": (LARGE, one_pass),
}


def time_here(name, count):
    logging.disable(logging.WARNING)
    with contextlib.redirect_stdout(io.StringIO()):
        work, start = FEATURES[name][1](count), time.perf_counter()
        result = work()
    if isinstance(result, subprocess.CompletedProcess) and result.returncode != ("unsafe" in name):
        sys.exit(result.stdout.decode() + result.stderr.decode())
    print(time.perf_counter() - start)


def cell(name, count):
    done = subprocess.run([sys.executable, "-m", __spec__.name, "--inside", name, str(count)], capture_output=True)
    if done.returncode:
        sys.exit(f"{name}, {count:,} cuts: {done.stderr.decode()[-2000:]}")
    return f"{float(done.stdout):.1f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--sizes", nargs="+", default=["small", "usual", "tenfold"])
    parser.add_argument("--write", type=Path, help="update the table between this page's features markers")
    parser.add_argument("--inside", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.inside:
        return time_here(given.inside[0], int(given.inside[1]))
    os.makedirs(CACHE, exist_ok=True)
    speed.made_up_profile(scanned(manifest(SMALL)).token_unit).to_file(PROFILE)
    lines = []
    for name, (usual, _) in FEATURES.items():
        if all(word in name for word in given.words):
            counts = {"small": SMALL, "usual": usual, "tenfold": 10 * usual}
            cells = [cell(name, count) if size in given.sizes else "" for size, count in counts.items()]
            lines.append(f"| {' | '.join([name, f'{usual:,}', *cells])} |")
            print(lines[-1], flush=True)
    return speed.update_table(given.write, "features", lines) if given.write else None


if __name__ == "__main__":
    main()
