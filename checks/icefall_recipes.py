"""Checks against a real icefall checkout, in which k2 must be importable. The checkout is not changed.

    python -m checks.icefall_recipes ICEFALL [recipes] [plans] [training] [faults] [speed]

recipes   tries to load each egs/*/*/zipformer and to run a step of it; prints the list in docs/icefall.md
plans     runs preflight scan, unedited, on four recipes and on the variants of LibriSpeech's Zipformer
training  applies the diffs in docs/icefall.md to copies of train.py; trains on generated audio, saves and resumes
faults    gives a small Zipformer random corpora with faulty cuts; those that check calls safe must train an epoch
speed     times preflight.icefall.check against find_pessimistic_batches on 400,000 cuts
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import corpora

ROOT = Path(__file__).resolve().parents[1]
SIX = ",".join(["{0}"] * 6)
SMALL = [
    *("--num-encoder-layers", SIX.format(1), "--feedforward-dim", SIX.format(64), "--encoder-dim", SIX.format(48)),
    *("--encoder-unmasked-dim", SIX.format(32)),
]
LOAD = """
import sys, preflight
from preflight.integrations.icefall.recipe import load_recipe
workload = load_recipe(sys.argv[1], sys.argv[3:], "cpu", sys.argv[2]).workload()
for step in (workload.train_step, workload.eval_step):
    step(preflight.Shape(2, 2.0, 9))
"""
# Without a GPU the calls probe up to 1 GiB of CPU tensors, which would take minutes each.
TRAIN = """
import os, runpy, sys
from preflight.probing import cpu_meter
cpu_meter.DEFAULT_BYTES = 320 << 20
del sys.argv[0]
sys.path[0] = os.path.dirname(sys.argv[0])
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run(*command, **options):
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONWARNINGS": "ignore"} | options.pop("env", {})
    return subprocess.run(
        [sys.executable, *map(str, command)], capture_output=True, text=True, env=environment, **options
    )


def make_lang(folder):
    """A SentencePiece model, and a table of characters for the recipes that take a --lang-dir."""
    import sentencepiece
    import torch

    folder.mkdir()
    texts = [cut["supervisions"][0]["text"] for cut in corpora.cuts(5000, "read")]
    texts += [" ".join("你好世界今天很高兴见到大家")] * 500  # some recipes keep nothing else
    options = {
        "vocab_size": 500,
        "user_defined_symbols": ["<blk>", "<sos/eos>"],
        "unk_id": 2,
        "bos_id": -1,
        "eos_id": -1,
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_prefix=folder / "bpe", minloglevel=2, **options
    )
    symbols = ["<blk>", "<sos/eos>", "<unk>", *map(chr, range(0x4E00, 0x4F00))]
    for name in ("tokens.txt", "words.txt"):
        (folder / name).write_text("".join(f"{symbol} {number}\n" for number, symbol in enumerate(symbols)), "utf-8")
    (folder / "lang_type").write_text("bpe")
    torch.save({}, folder / "Linv.pt")
    return folder / "bpe.model"


def recipes(icefall, work, bpe):
    for folder in sorted(icefall.glob("egs/*/*/zipformer")):
        script = folder / "train.py"
        sources = script.read_text("utf-8") if script.is_file() else ""
        flags = ["--lang-dir", bpe.parent] if '"--lang-dir"' in sources else []
        flags += ["--lang", bpe.parent] if "Tokenizer.add_arguments" in sources else []
        result = run("-c", LOAD, folder, bpe, *flags, *SMALL)
        errors = re.findall(r"^[\w.]*(?:Error|Exception).*", result.stderr, re.MULTILINE) or ["?"]
        cause = errors[-1].replace(f"{icefall}/", "").replace("preflight.errors.InputError: ", "")[:150]
        print(f"{folder.relative_to(icefall / 'egs')}: {cause if result.returncode else 'loads'}", flush=True)


def plans(icefall, work, bpe):
    speech = corpora.write(work / "speech.jsonl.gz", corpora.cuts(2000))
    clips = [corpora.mono_cut(row, 10.0, []) for row in range(2000)]
    tagged = corpora.write(work / "clips.jsonl.gz", clips)
    zipformer = "librispeech/ASR/zipformer"
    attention = "--use-attention-decoder 1 --use-ctc 1 --use-transducer 0"
    attention += " --ctc-loss-scale 0.1 --attention-decoder-loss-scale 0.9"
    attention += " --attention-decoder-num-layers 1 --attention-decoder-feedforward-dim 64"
    jobs = [
        (zipformer, "--use-fp16 1 --causal 1"),
        ("gigaspeech/ASR/zipformer", ""),
        ("audioset/AT/zipformer", "--bucketing-sampler 0 --weighted-sampler 1"),
        (
            "librispeech/ASR/pruned_transducer_stateless5",
            "--num-encoder-layers 2 --dim-feedforward 64 --encoder-dim 64",
        ),
        (zipformer, "--use-ctc 1 --use-transducer 0 --use-bf16 1"),
        (zipformer, "--use-cr-ctc 1 --use-ctc 1 --use-transducer 0 --enable-spec-aug 0"),
        (zipformer, attention),
    ]
    for recipe, flags in jobs:
        manifest = tagged if "audioset" in recipe else speech
        given = [
            *flags.split(),
            *(SMALL if "zipformer" in recipe else []),
            *([] if manifest == tagged else ["--bpe-model", bpe]),
        ]
        model = ["--model", f"icefall:{icefall}/egs/{recipe}"]
        result = run(
            "-m",
            "preflight",
            "scan",
            manifest,
            "--dev",
            manifest,
            "--cpu",
            "--memory",
            "256MiB",
            *model,
            "--json",
            "--",
            *given,
        )
        assert result.returncode == 0, (recipe, flags, result.stdout[-500:], result.stderr[-3000:])
        plan = json.loads(result.stdout)["plan"]
        assert plan["confirmed"], (recipe, flags)
        profile = plan["profile"]
        print(
            f"{recipe} {flags[:45]}: confirmed, {profile['steps']} steps, {profile['ooms']} OOMs",
            flush=True,
        )


def patched(icefall, work, recipe, diff):
    """A copy of the recipe with a documented diff applied. Each hunk's old lines must occur exactly once."""
    copy = shutil.copytree(icefall / "egs" / recipe / "ASR/zipformer", Path(tempfile.mkdtemp(dir=work)) / "zipformer")
    text = (copy / "train.py").read_text("utf-8")
    assert sum(line[0] in "+-" for line in diff.splitlines() if line) <= 10
    for hunk in diff.split("@@\n")[1:]:
        old, new = ("".join(line[1:] or "\n" for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-")
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    (copy / "train.py").write_text(text, "utf-8")
    return copy / "train.py"


def make_audio(folder):
    import soundfile
    from lhotse import CutSet, Fbank, NumpyFilesWriter, Recording, SupervisionSegment

    folder.mkdir()
    cuts = []
    for cut in corpora.cuts(48, seed=3):
        seconds, path = min(cut["duration"], 5.0), folder / f"{cut['id']}.wav"
        soundfile.write(path, np.random.default_rng(len(cuts)).normal(0, 0.1, round(seconds * 16000)), 16000)
        made = Recording.from_file(path).to_cut()
        made.supervisions = [
            SupervisionSegment(
                made.id, made.recording_id, 0, made.duration, text=cut["supervisions"][0]["text"][: round(seconds * 12)]
            )
        ]
        cuts.append(made)
    stored = CutSet.from_cuts(cuts).compute_and_store_features(
        Fbank(), folder / "feats", storage_type=NumpyFilesWriter, progress_bar=False
    )
    stored = stored.to_eager()
    for name in ("librispeech_cuts_train-clean-100", "gigaspeech_cuts_XS"):
        stored.to_file(folder / f"{name}.jsonl.gz")
    for number, name in enumerate(("librispeech_cuts_dev-clean", "librispeech_cuts_dev-other", "gigaspeech_cuts_DEV")):
        CutSet.from_cuts(list(stored)[12 * number : 12 * number + 12]).to_file(folder / f"{name}.jsonl.gz")


def add_indexes(folder):
    """lhotse 2 saves its own samplers only over indexed manifests."""
    from lhotse.indexing import create_jsonl_index

    for path in folder.glob("*.jsonl.gz"):
        create_jsonl_index(path)


def training(icefall, work, bpe):
    import lhotse

    make_audio(work / "fbank")
    page = (ROOT / "docs/icefall.md").read_text("utf-8")
    for recipe, call, diff in re.findall(r"<!-- (\w+) (check|sampler) -->\n```diff\n(.*?)```", page, re.DOTALL):
        script = patched(icefall, work, recipe, diff)
        data = shutil.copytree(work / "fbank", script.parent / "fbank")
        flags = [*SMALL, "--bpe-model", bpe, "--manifest-dir", data, "--exp-dir", script.parent / "exp"]
        flags += "--num-epochs 1 --enable-musan 0 --num-workers 1 --tensorboard 0 --max-duration 4".split()
        flags += "--save-every-n 2 --average-period 1 --keep-last-k 100 --num-buckets 4 --drop-last 0".split()
        flags += ["--full-libri", 0] if recipe == "librispeech" else ["--subset", "XS"]
        environment = {"PYTHONPATH": f"{icefall}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"}
        if call == "check" and lhotse.__version__ >= "2":
            refused = run("-c", TRAIN, script, *flags, env=environment)
            assert "UnsafeSettings" in refused.stderr and "lhotse index" in refused.stderr, refused.stderr[-4000:]
            add_indexes(data)
        for resume in ([], ["--start-batch", 2]):
            result = run("-c", TRAIN, script, *flags, *resume, env=environment)
            assert result.returncode == 0 and "Done!" in result.stderr, result.stderr[-4000:]
        assert "Loading checkpoint" in result.stderr and "starts over" not in result.stderr, result.stderr[-4000:]
        print(f"lhotse {lhotse.__version__}, {recipe} with icefall.{call}: trained, saved and resumed", flush=True)


def faults(icefall, work, bpe):
    from checks.faulty_corpora import outcomes
    from preflight.integrations.icefall.recipe import load_recipe

    for flags in ([], ["--use-ctc", "1", "--use-transducer", "0"]):
        recipe = load_recipe(str(icefall / "egs/librispeech/ASR/zipformer"), [*SMALL, *flags], "cpu", bpe)
        print(" ".join(flags) or "transducer", dict(outcomes(recipe, work, range(60), "256MiB")), flush=True)


def speed(icefall, work, bpe):
    import lhotse
    import sentencepiece
    from lhotse.dataset import DynamicBucketingSampler, find_pessimistic_batches

    import preflight
    from preflight.integrations.icefall.recipe import load_recipe
    from preflight.integrations.icefall.steps import RecipeSteps
    from preflight.probing.prober import Prober

    recipe = load_recipe(str(icefall / "egs/librispeech/ASR/zipformer"), SMALL, "cpu", bpe)
    sp = sentencepiece.SentencePieceProcessor(model_file=str(bpe))

    def usable(cut):  # the work that the recipe's filter does
        return 1 <= cut.duration <= 20 and len(sp.encode(cut.supervisions[0].text, out_type=str)) <= cut.num_frames // 4

    cuts = lhotse.load_manifest_lazy(corpora.write(work / "large.jsonl.gz", corpora.cuts(400_000, "read"))).filter(
        usable
    )
    sampler = DynamicBucketingSampler(
        cuts, max_duration=20, shuffle=True, num_buckets=30, buffer_size=150_000, drop_last=True
    )
    in_steps = []

    def timed(step):
        def timed_step(*arguments, **named):
            start = time.perf_counter()
            outcome = step(*arguments, **named)
            in_steps.append(time.perf_counter() - start)
            return outcome

        return timed_step

    Prober._run_here, RecipeSteps._run_until = timed(Prober._run_here), timed(RecipeSteps._run_until)
    start = time.perf_counter()
    given = {"sp": sp, "params": recipe.params, "compute_loss": recipe.compute_loss, "memory": "400MiB"}
    with contextlib.suppress(preflight.UnsafeSettings):  # either verdict takes the same work
        preflight.icefall.check(recipe.model, sampler, recipe.optimizer, **given)
    ours = time.perf_counter() - start - sum(in_steps)
    sampler.max_duration, start = 600, time.perf_counter()  # a usual value, and far quicker for lhotse than 20
    find_pessimistic_batches(sampler)
    theirs = time.perf_counter() - start
    print(f"check, model steps aside, {ours:.1f} s; find_pessimistic_batches {theirs:.1f} s: {theirs / ours:.1f}×")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("icefall", type=lambda path: Path(path).resolve())
    parser.add_argument("checks", nargs="*", default=["recipes", "plans", "training", "faults", "speed"])
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        bpe = make_lang(Path(work, "lang"))
        for name in given.checks:
            {"recipes": recipes, "plans": plans, "training": training, "faults": faults, "speed": speed}[name](
                given.icefall, Path(work), bpe
            )


if __name__ == "__main__":
    main()
