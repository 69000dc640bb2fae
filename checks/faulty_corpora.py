"""Random corpora with faulty cuts: what preflight calls safe, or serves, must get through an epoch of a recipe."""

import copy
import json
import random
import warnings
from collections import Counter

import lhotse
import numpy as np
from lhotse.dataset import DynamicBucketingSampler, K2SpeechRecognitionDataset

import preflight

STORED_FRAMES = 300
WORDS = "the quick brown fox jumps over a lazy dog".split()


def _spoken(**changes):
    def fault(cut, amount):
        spoken = cut["supervisions"][0]
        spoken |= {key: value(spoken, amount) if callable(value) else value for key, value in changes.items()}

    return fault


def _lasting(seconds):
    def fault(cut, amount):
        cut["duration"] = cut["supervisions"][0]["duration"] = seconds(amount)
        cut["supervisions"][0]["text"] = "a"

    return fault


# Each takes a cut and seconds, which are on either side of what lhotse forgives.
FAULTS = {
    "sticks out": _spoken(duration=lambda spoken, amount: spoken["duration"] + amount),
    "starts early": _spoken(start=lambda _, amount: -amount),
    "starts late": _spoken(start=lambda _, amount: amount, duration=lambda spoken, amount: spoken["duration"] - amount),
    "ends early": _spoken(duration=lambda spoken, amount: spoken["duration"] - amount),
    "no text": _spoken(text=None),
    "empty text": _spoken(text=""),
    "much text": _spoken(text=lambda spoken, amount: " ".join(WORDS * round(1 + 30 * amount))),
    "no supervision": lambda cut, _: cut.update(supervisions=[]),
    "two supervisions": lambda cut, _: cut["supervisions"].append(cut["supervisions"][0] | {"id": "other"}),
    "very short": _lasting(lambda amount: 0.07 + 4 * amount),
    "no length": _lasting(lambda _: 0.0),
    "past its features": lambda cut, amount: cut.update(start=round(STORED_FRAMES / 100 - cut["duration"] + amount, 3)),
    "no features": lambda cut, _: cut.pop("features"),
    "other features": lambda cut, _: cut["features"].update(num_features=40, storage_key="40.npy"),
    "other recording": _spoken(recording_id="other"),
    "other channel": _spoken(channel=1),
    "wrong frame count": lambda cut, amount: cut["features"].update(duration=STORED_FRAMES / 100 + amount),
    "same id": lambda cut, _: cut.update(id="cut-0"),
}
BY_DEGREE = ["sticks out", "starts early", "starts late", "ends early", "much text", "past its features"]


def write_corpus(folder, seed, faults=None):
    draw = random.Random(seed)
    for size in (40, 80):
        np.save(folder / f"{size}.npy", np.random.default_rng(0).normal(size=(STORED_FRAMES, size)).astype("f4"))
    cuts = []
    for row in range(16):
        name, seconds = f"cut-{row}", round(draw.uniform(0.8, 2.0), 3)
        text = " ".join(draw.choices(WORDS, k=2))
        features = {"type": "fbank", "num_frames": STORED_FRAMES, "num_features": 80, "frame_shift": 0.01}
        features |= {"sampling_rate": 16000, "start": 0, "duration": STORED_FRAMES / 100, "channels": 0}
        features |= {"storage_type": "numpy_files", "storage_path": str(folder), "storage_key": "80.npy"}
        spoken = {"id": name, "recording_id": name, "start": 0, "duration": seconds, "channel": 0, "text": text}
        cut = {"id": name, "start": 0, "duration": seconds, "channel": 0, "supervisions": [spoken]}
        cuts.append(cut | {"features": features | {"recording_id": name}, "type": "MonoCut"})
    chosen = draw.sample(draw.choice([sorted(FAULTS), BY_DEGREE]), draw.choice([1, 1, 2])) if faults is None else faults
    for name, cut in zip(chosen, draw.sample(cuts[1:], len(chosen))):
        FAULTS[name](cut, draw.choice([0.001, 0.001, 0.002, 0.002, 0.003, 0.004, 0.006, 0.012, 0.03, 0.4]))
    path = folder / f"cuts-{seed}.jsonl"
    path.write_text("".join(json.dumps(cut) + "\n" for cut in cuts))
    indexed = {"indexed": True} if lhotse.__version__ >= "2" else {}
    return lhotse.CutSet.from_file(path, **indexed), chosen


def outcomes(recipe, folder, seeds, memory):
    """How many corpora were safe, and how many unsafe ones did crash. Raises where a safe one or a plan crashes."""
    workload, dataset, counts = recipe.workload(), K2SpeechRecognitionDataset(), Counter()
    clean = preflight.scan(write_corpus(folder, "clean", [])[0], workload=workload, progress=False)
    profile = preflight.calibrate(workload, clean, "cpu", memory, progress=False)

    weights = copy.deepcopy(recipe.model.state_dict())

    def epoch(sampler):
        recipe.model.load_state_dict(weights)  # an infinite loss in an earlier epoch may have ruined them
        recipe.optimizer.state.clear()
        recipe.optimizer.zero_grad()
        for batch in sampler:
            recipe.train_on(dataset[batch])
        assert all(weight.isfinite().all() for weight in recipe.model.parameters())

    for seed in seeds:
        cuts, faults = write_corpus(folder, seed)
        corpus = preflight.scan(cuts, workload=workload, progress=False)
        longest = random.Random(seed).choice([1, 4])  # a cut alone meets faults that its neighbours would hide
        settings = preflight.SamplerSettings(max_duration=longest, num_buckets=2)
        safe = preflight.check(corpus, profile, settings, replay_epochs=0, progress=False).safe
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                epoch(DynamicBucketingSampler(cuts, max_duration=longest, num_buckets=2, shuffle=True))
            counts["safe" if safe else "unsafe, and got through"] += 1
        except Exception as error:
            assert not safe, f"seed {seed} with {faults} was called safe: {error!r}"
            counts["unsafe, and crashed"] += 1
        try:
            epoch(preflight.plan(corpus, profile, max_batch_seconds=4).sampler(cuts, tokenizer=workload.tokenizer))
        except Exception as error:
            raise AssertionError(f"seed {seed} with {faults} failed under its plan: {error!r}") from error
    return counts
