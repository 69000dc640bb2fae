"""The export in NeMo's real loader, merged into real recipes: every kept cut is served, and no batch is too large.

    python -m checks.nemo_export NEMO_CHECKOUT

Memory is a known formula here, so that every batch of every case can be judged. It needs no GPU.
"""

import itertools
import json
import sys
import tempfile
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import soundfile
from nemo.collections.common.data.lhotse import get_lhotse_dataloader_from_config
from nemo.collections.common.tokenizers import SentencePieceTokenizer
from nemo.utils import logging
from omegaconf import OmegaConf

import preflight
from checks.nemo_recipes import RECIPES, recipe, write_tokenizer
from preflight.corpus.tokenizers import as_tokenizer
from preflight.integrations.nemo.export import nemo_yaml
from tests.support.builders import Cost, heavy_tailed, sentence

COST = Cost(text=30_000, lattice=1500)
LEFT_IN_THE_RECIPE = {
    "max_tps": {"max_tps": 4.0, "min_tps": 1, "drop_last": True, "concatenate_samples": True},
    "old bins": {
        "use_bucketing": True,
        "num_buckets": 2,
        "bucket_duration_bins": [[5.0, 20], [10.0, 40]],
        "bucket_batch_size": [4000, 2000],
        "max_tps": [9.0, 8.0],
        "batch_duration": 3600,
    },
}


class Cuts:
    def __getitem__(self, cuts):
        return list(cuts)


def write_corpus(folder, count, rounded=False):
    """Rounded: a file for each cut, whose true length differs from the manifest's, at another sampling rate."""
    generator, rows = np.random.default_rng(count), []
    for number, seconds in enumerate(heavy_tailed(count, longest=40).tolist()):
        row = {"audio_filepath": str(folder / f"{number * rounded}.wav"), "duration": seconds, "number": number}
        row["text"] = sentence(max(int(seconds * generator.uniform(6, 22)), 2), number)
        if rounded:
            samples = round((seconds + generator.uniform(-0.005, 0.005)) * 22_050)
            soundfile.write(row["audio_filepath"], np.zeros(samples), 22_050)
        rows.append(row if rounded else row | {"sampling_rate": 16_000})
    for name in ("train.json", "dev.json"):
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def faults(config, section, plan, pieces, count_tokens, ranks):
    """What is wrong with one epoch."""
    settings, tokenizer = config.model[section], SentencePieceTokenizer(pieces)
    OmegaConf.resolve(settings)
    served, found, steps = Counter(), [], set()
    for rank in range(ranks):
        batches = list(get_lhotse_dataloader_from_config(settings, rank, ranks, Cuts(), tokenizer))
        steps.add(len(batches))
        for batch in batches:
            served.update(cut.number for cut in batch)
            tokens = max(len(count_tokens(cut.supervisions[0].text)) for cut in batch)
            shape = preflight.Shape(len(batch), max(cut.duration for cut in batch), tokens)
            if COST(shape) > plan.budget.usable_bytes:
                found.append(f"{shape} is over the budget")
    copies = 3 if settings.get("perturb_speed") else 1
    if missed := plan.kept_cuts - sum(times >= copies for times in served.values()):
        found.append(f"{missed} of {plan.kept_cuts} kept cuts are not served")
    return found[-3:] + ["the ranks have different numbers of steps"] * (len(steps) > 1)


def check(checkout, folder, pieces, name="ctc", two_d=True, speed=False, left=None, ranks=1):
    tokenizer = as_tokenizer(pieces if two_d else None)
    corpus = preflight.scan(folder / "train.json", tokenizer=tokenizer, progress=False)
    limits = preflight.Limits().with_speed_factors((0.9, 1.1) if speed else ())
    slower = limits.longest_factor  # a profile is in the manifest's seconds
    cost = replace(COST, audio=COST.audio * slower, attention=COST.attention * slower**2, lattice=COST.lattice * slower)
    profile = cost.profile(limits=limits, unit=tokenizer.unit)
    plan = preflight.plan(corpus, profile, dev=corpus, world_size=ranks)
    config = recipe(checkout, name, folder)
    config.model.train_ds.merge_with({"perturb_speed": speed})
    for section in ("train_ds", "validation_ds"):
        config.model[section].merge_with(LEFT_IN_THE_RECIPE.get(left, {}))
    config = OmegaConf.merge(config, OmegaConf.create(nemo_yaml(plan)))
    parts = (("train_ds", plan), ("validation_ds", plan.validation))
    return [
        f"{part}: {fault}"
        for part, own in parts
        for fault in faults(config, part, own, pieces, tokenizer.encode, ranks)
    ]


def cases():
    for count, two_d in itertools.product((1, 2, 9, 150, 1500), (True, False)):
        yield count, False, {"two_d": two_d}
    for name in RECIPES:
        yield 150, False, {"name": name}
    for count, two_d in itertools.product((9, 1500), (True, False)):
        yield count, False, {"two_d": two_d, "speed": True}
    for left, two_d in itertools.product(LEFT_IN_THE_RECIPE, (True, False)):
        yield 150, False, {"two_d": two_d, "left": left}
    for speed, two_d in itertools.product((True, False), (True, False)):
        yield 150, True, {"two_d": two_d, "speed": speed}
    for count, ranks in ((9, 2), (1500, 2), (400, 4)):
        yield count, False, {"ranks": ranks, "left": "old bins"}


def main(checkout):
    logging.setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    failed = total = 0
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_corpus(folder, 300)
        pieces = write_tokenizer(folder, 60)
        for count, rounded, options in cases():
            write_corpus(folder, count, rounded)
            found = check(checkout, folder, pieces, **options)
            failed, total = failed + bool(found), total + 1
            print(f"{count} cuts{', rounded lengths' * rounded}, {options}: {'; '.join(found) or 'ok'}", flush=True)
    print(f"{total - failed} of {total} cases pass.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
