"""icefall issue 1751, replayed: the recipe as it was runs out of memory, and the recommendation trains an epoch.

    PAPER_GPU_GIB=47.54 PAPER_GPU_CONTEXT_GIB=2.04 .venv/paper-gpu/python -m checks.tamil_case ICEFALL [--keep DIR]

It needs a GPU of about 48 GiB, real or paper, and whatever GigaSpeech's Zipformer imports. The corpus is generated:
Tamil syllables at 8 kHz, and one cut of 162.26 s with 18 words, which comes last in a batch as it did in the report.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path

import msgspec
import numpy as np
import sentencepiece
from lhotse import CutSet
from lhotse.dataset import DynamicBucketingSampler

from benchmarks import corpora
from preflight.integrations.icefall.saved import SavedFile
from preflight.report import text
from preflight.report.recommendation import Recommendation

TRAIN, DEV = "data/fbank/gigaspeech_cuts_L.jsonl.gz", "data/fbank/gigaspeech_cuts_DEV.jsonl.gz"
FLAGS = "--subset L --use-fp16 1 --enable-musan 0 --num-epochs 1 --max-duration 150".split()
SYLLABLES = [consonant + vowel for consonant in "கசடதபறமனலவயர" for vowel in ("", "ா", "ி", "ு", "ெ", "ை")]
LONG_SECONDS, USUAL_SECONDS = 162.26, 24
BUCKETS, FIRST_CUTS = 15, 10_000  # the recipe's default, and the cuts that lhotse estimates its buckets from


def make_cut(name, seconds, words):
    """Every cut reads its features from one of two files."""
    stored = LONG_SECONDS if seconds > USUAL_SECONDS else USUAL_SECONDS
    features = {"type": "kaldi-fbank", "num_frames": round(stored * 100), "num_features": 80, "frame_shift": 0.01}
    features |= {"sampling_rate": 8000, "start": 0, "duration": stored, "recording_id": name, "channels": 0}
    features |= {"storage_type": "numpy_files", "storage_path": "data/fbank", "storage_key": f"{stored}.npy"}
    span = {"id": name, "start": 0, "duration": seconds, "channel": 0}
    supervision = span | {"recording_id": name, "text": " ".join(words)}
    return span | {"supervisions": [supervision], "features": features, "type": "MonoCut"}


def make_data(count):
    generator = np.random.default_rng(0)
    vocabulary = ["".join(generator.choice(SYLLABLES, size)) for size in generator.integers(2, 6, 5000)]

    def words(number):
        return [vocabulary[rank % len(vocabulary)] for rank in generator.zipf(1.2, number)]

    lengths = generator.lognormal(np.log(5.4), 0.65, 2 * count).round(2)
    lengths = lengths[(lengths >= 0.5) & (lengths <= USUAL_SECONDS)][: count + 300].tolist()
    cuts = [make_cut(f"sent_{row + 100}", s, words(max(round(1.7 * s), 1))) for row, s in enumerate(lengths)]
    cuts, dev = cuts[:count], cuts[count:]
    for folder in ("data/fbank", "data/lang_bpe_500"):
        Path(folder).mkdir(parents=True)
    for seconds in (LONG_SECONDS, USUAL_SECONDS):
        np.save(f"data/fbank/{seconds}.npy", generator.normal(size=(round(seconds * 100), 80)).astype(np.float32))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(cut["supervisions"][0]["text"] for cut in cuts[:5000]),
        model_prefix="data/lang_bpe_500/bpe",
        vocab_size=500,
        user_defined_symbols=["<blk>", "<sos/eos>"],
        unk_id=2,
        bos_id=-1,
        eos_id=-1,
        minloglevel=2,
    )
    corpora.write(Path(DEV), dev)
    corpora.write(Path(TRAIN), cuts)
    cuts[row_that_ends_a_long_batch()] = make_cut("sent_97", LONG_SECONDS, words(18))
    corpora.write(Path(TRAIN), cuts)


def row_that_ends_a_long_batch():
    """In the report it took four epochs for the long cut to come seventh. Here it does so in the first."""
    options = {"max_duration": 150, "num_buckets": BUCKETS, "buffer_size": BUCKETS * 5000}
    sampler = DynamicBucketingSampler(CutSet.from_jsonl_lazy(TRAIN), shuffle=True, drop_last=True, **options)
    for batch in map(list, islice(sampler, 1000)):
        row = int(batch[-1].id.removeprefix("sent_")) - 100
        if len(batch) == 7 and batch[-1].duration > sampler.duration_bins[-1] and row >= FIRST_CUTS:
            return row
    raise SystemExit(f"No batch of seven long cuts ends past cut {FIRST_CUTS}. Give more --cuts.")


def shell(command):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.run(["bash", "-c", command], capture_output=True, text=True, env=environment)


def as_it_was():
    log = shell(shlex.join(["python", "zipformer/train.py", *FLAGS, "--exp-dir", "before"])).stderr
    shape = re.search(r"features shape: torch.Size\((.*)\)", log)
    if "CUDA out of memory" not in log:
        raise SystemExit(f"The recipe did not run out of memory:\n{log[-3000:]}")
    # With lhotse 2 the recipe fails again while it saves its state, before it logs the batch.
    print(f"As it was: out of memory{f' on a batch of {shape[1]}' if shape else ''}.", flush=True)


def recommended():
    """Prints what the terminal would open with, from --json, which has the edits in a form that can be applied."""
    scan = ["python", "-m", "preflight", "scan", TRAIN, "--dev", DEV, "--gpu", "0", "--model", "icefall:zipformer"]
    result = shell(shlex.join([*scan, "--json", "--", *FLAGS]))
    if result.returncode:
        raise SystemExit(result.stdout + result.stderr)
    Path("scan.log").write_text(result.stderr)
    recommendation = msgspec.convert(json.loads(result.stdout)["recommendation"], Recommendation)
    print("", *(line.text for line in text.lines(recommendation, 79, brief=True)), "", sep="\n", flush=True)
    return recommendation.steps


def follow(steps):
    *edits, train = steps
    for step in edits:
        if (edit := step.edit) is None:
            raise SystemExit(f"This step cannot be followed by a program: {step.text}")
        lines = Path(edit.path).read_text().split("\n")
        lines[edit.first_line - 1 : edit.first_line - 1 + edit.lines] = step.code.splitlines()
        Path(edit.path).write_text("\n".join(lines))
    log = shell(train.code).stderr
    Path("train.log").write_text(log)
    if "Done!" not in log or "out of memory" in log:
        raise SystemExit(f"The recommendation did not train an epoch:\n{log[-3000:]}")
    count = SavedFile.read("zipformer/exp/epoch-1.pt").content["batch_idx_train"]
    print(f"As recommended: one epoch in {count} training steps, and no out-of-memory error.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("icefall", type=Path)
    parser.add_argument("--cuts", type=int, default=30_000)
    parser.add_argument("--keep", type=Path, help="work in this new folder, and leave it there")
    arguments = parser.parse_args()
    icefall, root = arguments.icefall.resolve(), Path(__file__).resolve().parents[1]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH"), str(icefall)]))
    with tempfile.TemporaryDirectory() as scratch:
        home = (arguments.keep or Path(scratch)).resolve() / "egs/tamil/ASR"
        shutil.copytree(icefall / "egs/gigaspeech/ASR/zipformer", home / "zipformer")
        os.chdir(home)
        make_data(arguments.cuts)
        as_it_was()
        follow(recommended())
        os.chdir(root)


if __name__ == "__main__":
    main()
