"""Checks against a real icefall checkout, in which k2 must be importable. The checkout is not changed.

    python -m checks.icefall_recipes ICEFALL [recipes] [plans] [training] [prepared] [faults]

recipes   tries to load each egs/*/*/zipformer and to run a step of it; prints the list in docs/icefall.md
plans     runs preflight scan, unedited, on four recipes and on the variants of LibriSpeech's Zipformer
training  applies the diffs in docs/icefall.md to copies of train.py; trains on generated audio, saves and resumes
prepared  applies the page's preflight.prepare diff to a Whisper, an SSL and a TTS recipe; needs openai-whisper and
          torchmetrics. Whisper is a tiny random one, and DeepSpeed and numba are mocked
faults    gives a small Zipformer random corpora with faulty cuts; those that check calls safe must train an epoch
"""

import argparse
import importlib
import json
import logging
import multiprocessing
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks import corpora

ROOT = Path(__file__).resolve().parents[1]
SMALL = """--num-encoder-layers 1 --downsampling-factor 1 --num-heads 2 --cnn-module-kernel 15 --feedforward-dim 64
--encoder-dim 48 --encoder-unmasked-dim 32""".split()
LOAD = """
import sys, preflight
from preflight.integrations.icefall.recipe import load_recipe
workload = load_recipe(sys.argv[1], sys.argv[3:], "cpu", sys.argv[2]).workload()
for step in (workload.train_step, workload.eval_step):
    step(preflight.Shape(2, 2.0, 9))
"""
CPU_BYTES = 64 << 20  # without a GPU the calls probe up to 1 GiB of CPU tensors, which would take minutes each


def tiny_whisper():
    for name in ("deepspeed", "deepspeed.utils", "deepspeed.utils.zero_to_fp32", "numba"):
        sys.modules[name] = mock.MagicMock()
    sys.modules["deepspeed"].add_config_arguments = lambda parser: parser.set_defaults(deepspeed=False) or parser
    import torch
    import whisper

    model = whisper.model.Whisper(whisper.model.ModelDimensions(80, 1500, 16, 2, 1, 51865, 448, 16, 2, 1))
    torch.nn.init.normal_(model.decoder.positional_embedding)
    whisper.load_model = lambda *given: model


def train(icefall, script, flags):
    """The script's log. It runs in a fork, since importing torch again would take longer than it does."""
    from preflight.probing import cpu_meter

    def as_main():
        os.dup2(log.fileno(), 2)
        cpu_meter.DEFAULT_BYTES = CPU_BYTES * (3 if script.parent.name == "whisper" else 1)
        sys.argv, sys.path[:0] = list(map(str, [script, *flags])), [str(script.parent), str(icefall)]
        if script.parent.name == "whisper":
            tiny_whisper()
        if script.parent.name == "valle":  # so that a stand-in for k2 is enough
            importlib.import_module("k2").SymbolTable = mock.Mock(from_file=lambda path: mock.Mock(symbols=["a"]))
        runpy.run_path(str(script), run_name="__main__")

    with tempfile.TemporaryFile("w+") as log:
        process = multiprocessing.get_context("fork").Process(target=as_main)
        process.start()
        process.join()
        log.seek(0)
        return log.read()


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


def patched(script, work, diff):
    """A copy of the script's folder with a documented diff applied. Each hunk's old lines must occur exactly once."""
    copy = shutil.copytree(script.parent, Path(tempfile.mkdtemp(dir=work)) / script.parent.name) / script.name
    text = copy.read_text("utf-8")
    for hunk in diff.split("@@\n")[1:]:
        old, new = ("".join(line[1:] or "\n" for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-")
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    copy.write_text(text, "utf-8")
    return copy


def make_audio(folder):
    import soundfile
    from lhotse import CutSet, Fbank, NumpyFilesWriter, Recording, SupervisionSegment

    if folder.exists():
        return
    folder.mkdir()
    cuts = []
    for cut in corpora.cuts(24, seed=3):
        seconds, path = round(1.05 + cut["duration"] % 0.9, 2), folder / f"{cut['id']}.wav"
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
        CutSet.from_cuts(list(stored)[8 * number : 8 * number + 8]).to_file(folder / f"{name}.jsonl.gz")


def add_indexes(folder):
    """lhotse 2 saves its own samplers only over indexed manifests."""
    from lhotse.indexing import create_jsonl_index

    for path in folder.glob("*.jsonl.gz"):
        create_jsonl_index(path)


def training(icefall, work, bpe):
    import lhotse
    import torch._dynamo  # noqa: F401  (the optimizers import it, in every fork)

    make_audio(work / "fbank")
    page = (ROOT / "docs/icefall.md").read_text("utf-8")
    for recipe, call, diff in re.findall(r"<!-- (\w+) (check|sampler) -->\n```diff\n(.*?)```", page, re.DOTALL):
        script = patched(icefall / f"egs/{recipe}/ASR/zipformer/train.py", work, diff)
        data = shutil.copytree(work / "fbank", script.parent / "fbank")
        flags = [*SMALL, "--bpe-model", bpe, "--manifest-dir", data, "--exp-dir", script.parent / "exp"]
        flags += "--num-epochs 1 --enable-musan 0 --num-workers 1 --tensorboard 0 --max-duration 3".split()
        flags += "--save-every-n 2 --average-period 1 --keep-last-k 100 --num-buckets 4 --drop-last 0".split()
        flags += ["--full-libri", 0] if recipe == "librispeech" else ["--subset", "XS"]
        if call == "check" and lhotse.__version__ >= "2":
            log = train(icefall, script, flags)
            assert "UnsafeSettings" in log and "lhotse index" in log, log[-4000:]
            add_indexes(data)
            module = script.with_name("asr_datamodule.py")
            module.write_text(module.read_text("utf-8").replace("from_jsonl_lazy", "from_file"), "utf-8")
        for resume in ([], ["--start-batch", 2]):
            log = train(icefall, script, [*flags, *resume])
            assert "Done!" in log, log[-4000:]
        assert "Loading checkpoint" in log and "starts over" not in log, log[-4000:]
        print(f"lhotse {lhotse.__version__}, {recipe} with icefall.{call}: trained, saved and resumed", flush=True)


def prepared(icefall, work, bpe):
    import lhotse

    make_audio(work / "fbank")
    data = Path(tempfile.mkdtemp(dir=work))
    cuts = lhotse.CutSet.from_file(work / "fbank/gigaspeech_cuts_XS.jsonl.gz").to_eager()
    for name in ("aishell_cuts_train", "aishell_cuts_dev"):
        cuts.to_file(data / f"{name}.jsonl.gz")
    cuts.drop_supervisions().to_file(data / "musan_cuts.jsonl.gz")
    for cut in cuts:
        cut.custom = {"kmeans": " ".join(str(n % 500) for n in range(round(50 * cut.duration)))}
    for name in ("train-clean-100", "dev-clean"):
        cuts.to_file(data / f"librispeech_cuts_{name}.jsonl.gz")
    with lhotse.NumpyFilesWriter(data / "codes") as writer:
        for cut in cuts:
            key = writer.write(cut.id, np.random.default_rng(0).integers(0, 1024, (cut.num_frames, 8)).astype("f4"))
            cut.features = lhotse.utils.fastcopy(
                cut.features, num_features=8, storage_path=writer.storage_path, storage_key=key
            )
            cut.custom = {"tokens": ["a"] * len(cut.supervisions[0].text)}
            cut.supervisions[0].custom = {"normalized_text": cut.supervisions[0].text}
    for name in ("train", "dev"):
        cuts.to_file(data / f"cuts_{name}.jsonl.gz")

    page = (ROOT / "docs/icefall.md").read_text("utf-8")
    (diff,) = re.findall(r"<!-- aishell prepare -->\n```diff\n(.*?)```", page, re.DOTALL)
    trimming = "-    batch = filter_uneven_sized_batch(batch, allowed_max_frames)\n"
    ssl = {
        trimming: "-        sampler_state_dict=sampler_state_dict,\n",
        "params, tokenizer, model": "params, model",
        "step, plan_file": "step, accumulation_steps=params.accum_grad, plan_file",
    }
    tts = {
        " import optim\n": " import torch\n",
        trimming: "-        train_cuts, sampler_state_dict=sampler_state_dict\n+        train_cuts\n",
        "params, tokenizer, model": "params, model, tokenizer",
        "loss, _ =": "_, loss, _ =",
        ", enabled=params.use_fp16": ', enabled=params.dtype != "float32"',
    }
    ssl_flags = [*SMALL, "--conv-feature-layers", "[(32,10,5)]+[(32,3,2)]*4+[(32,2,2)]*2", "--full-libri", 0]
    tts_flags = ["--decoder-dim", 16, "--nhead", 2, "--num-decoder-layers", 1]
    for place, changes, flags in (
        ("aishell/ASR/whisper/train.py", {}, ["--use-fp16", 0]),
        ("librispeech/SSL/zipformer/pretrain.py", ssl, [*ssl_flags, "--min-keep-size", 16000]),
        ("wenetspeech4tts/TTS/valle/train.py", tts, tts_flags),
    ):
        own = diff
        for old, new in changes.items():
            own = own.replace(old, new)
        script = patched(icefall / "egs" / place, work, own)
        flags += ["--manifest-dir", data, "--exp-dir", script.parent / "exp", "--num-epochs", 1, "--tensorboard", 0]
        log = train(icefall, script, [*flags, "--num-workers", 1, "--num-buckets", 4])
        assert "Done!" in log, log[-4000:]
        assert json.loads((script.parent / "exp/plan.json").read_text("utf-8"))
        print(f"{place} with preflight.prepare: trained and saved", flush=True)


def faults(icefall, work, bpe):
    logging.disable(logging.WARNING)
    from checks.faulty_corpora import outcomes
    from preflight.integrations.icefall.recipe import load_recipe

    for flags in ([], ["--use-ctc", "1", "--use-transducer", "0"]):
        recipe = load_recipe(str(icefall / "egs/librispeech/ASR/zipformer"), [*SMALL, *flags], "cpu", bpe)
        print(" ".join(flags) or "transducer", dict(outcomes(recipe, work, range(40), CPU_BYTES)), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("icefall", type=lambda path: Path(path).resolve())
    parser.add_argument("checks", nargs="*", default=["recipes", "plans", "training", "prepared", "faults"])
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        bpe = make_lang(Path(work, "lang"))
        for name in given.checks:
            {"recipes": recipes, "plans": plans, "training": training, "prepared": prepared, "faults": faults}[name](
                given.icefall, Path(work), bpe
            )


if __name__ == "__main__":
    main()
