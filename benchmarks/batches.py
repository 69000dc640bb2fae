"""Four ways to choose batches, on the same model, corpus and budget. On a real GPU it also times them.

    python -m benchmarks.batches [MANIFEST...] [--device cuda:0 --model conformer-small --memory 16GiB]

Without a manifest it generates two heavy-tailed corpora of 200,000 cuts. Audio a step is counted over a whole epoch of
lhotse's real samplers. Then --steps real training steps are run under the cap: the epoch's five largest batches, and
the rest drawn at random from it.
"""

import argparse
import json
import logging
import random
import tempfile
import warnings
from pathlib import Path

import numpy as np
from lhotse import CutSet, MonoCut, SupervisionSegment
from lhotse.dataset import DynamicBucketingSampler, find_pessimistic_batches
from lhotse.dataset.sampling.dynamic_bucketing import FixedBucketBatchSizeConstraint

import preflight
from benchmarks import corpora, oomptimizer, real_training
from preflight.corpus.cutsets import transcript
from preflight.units import parse_bytes

WORST_BATCHES = 5


def kept_cuts(manifest, corpus, plan):
    """In memory, and without the fields that sampling does not read."""
    kept = plan.keep.allows(corpus.seconds, corpus.tokens, corpus.repeats)
    cuts = [
        MonoCut(cut.id, 0, cut.duration, 0, [SupervisionSegment(cut.id, "r", 0, cut.duration, text=transcript(cut))])
        for cut, keep in zip(CutSet.from_file(manifest), kept)
        if keep
    ]
    return cuts, corpus.seconds[kept], corpus.tokens[kept]


def unpadded_audio_per_step(plan, seconds, tokens):
    """If batches had no padding and the measured (mean) peak of each were exactly the budget."""
    curve, budget = plan.profile.train, plan.budget.usable_bytes
    sizes = np.maximum(curve.capacity(seconds, tokens, budget), 1)
    share = (curve.mean_bytes(sizes, seconds, tokens) - curve.resident_bytes) / (budget - curve.resident_bytes) / sizes
    return float(seconds.sum() / share.sum())


def compare(manifest, model, device, memory, steps, tokenizer=None, flags=(), max_seconds=float("inf")):
    trainee = real_training.trainee(model, device, tokenizer, flags)
    corpus = preflight.scan(manifest, workload=trainee.workload, progress=False)
    plan = preflight.run(corpus, trainee.workload, device, memory, progress=False)
    cuts, seconds, tokens = kept_cuts(manifest, corpus, plan)
    tokens_of = {cut.id: count for cut, count in zip(cuts, tokens.tolist())}

    # On a GPU both leave room for fragmentation, each by its own rule. The CPU meter has none, so both get it all.
    context = plan.profile.device.context_bytes
    cap = parse_bytes(memory) if device == "cpu" else int(0.9 * (parse_bytes(memory) - context)) + context
    edges, sizes, their_steps, their_ooms = oomptimizer.search(seconds, tokens, trainee, device, cap)
    constraint = FixedBucketBatchSizeConstraint(edges, sizes)

    def stock(given=cuts, **arguments):
        return DynamicBucketingSampler(given, shuffle=True, **arguments)

    usual = [cut for cut in cuts if 1 <= cut.duration <= 20]
    defaults = stock(usual, max_duration=200, num_buckets=30, drop_last=True)
    pessimistic = list(find_pessimistic_batches(defaults)[0].values())
    checked = real_training.train(trainee, pessimistic, device, memory, len(pessimistic))
    ours = plan.profile.steps, plan.profile.ooms
    methods = {
        "icefall's defaults (200 s, cuts of 1–20 s)": (defaults, checked.steps, checked.ooms),
        "best safe max_duration": (stock(max_duration=plan.max_duration, num_buckets=plan.num_buckets), *ours),
        "OOMptimizer's method": (stock(constraint=constraint, duration_bins=edges[:-1]), their_steps, their_ooms),
        "plan.sampler": (plan.sampler(cuts, tokenizer=trainee.workload.tokenizer), *ours),
    }
    rows = []
    for name, (sampler, probe_steps, probe_ooms) in methods.items():
        batches = list(sampler)
        shapes = [(len(b), max(c.duration for c in b), max(tokens_of[c.id] for c in b)) for b in batches]
        worst = np.argsort(-plan.profile.train.mean_bytes(*np.array(shapes).T))[:WORST_BATCHES]
        hardest = real_training.train(trainee, [batches[n] for n in worst], device, memory, WORST_BATCHES)
        drawn = random.Random(0).sample(batches, min(steps - WORST_BATCHES, len(batches)))
        run = real_training.train(trainee, drawn, device, memory, steps, max_seconds)
        audio = sum(cut.duration for batch in batches for cut in batch)
        rows.append(
            {
                "method": name,
                "probe steps": probe_steps,
                "OOMs provoked": probe_ooms,
                "OOMs in training": f"{hardest.ooms + run.ooms} of {hardest.steps + run.steps}",
                "hours served": f"{audio / corpus.total_seconds:.1%}",
                "audio a step": round(audio / len(batches), 1),
                "audio a second": round(run.audio_seconds / run.step_seconds)
                if device != "cpu" and run.step_seconds
                else "",
            }
        )
    ideal = {
        "method": "no padding, always full",
        "audio a step": round(unpadded_audio_per_step(plan, seconds, tokens), 1),
    }
    return {
        "cuts": len(corpus),
        "rows": [*rows, ideal],
    }


def markdown(rows):
    columns = list(rows[0])
    lines = [columns, ["---"] * len(columns), *([str(row.get(column, "")) for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("manifests", nargs="*")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--model", default="conformer-tiny")
    parser.add_argument("--memory", default="256MiB")
    parser.add_argument("--tokenizer")
    parser.add_argument("--flags", default="", help="for an icefall: model")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--cache", default=Path(tempfile.gettempdir()) / "preflight-corpora")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("preflight").setLevel(logging.ERROR)
    for manifest in given.manifests or [corpora.cached(given.cache, 200_000, seed=seed) for seed in (1, 2)]:
        result = compare(
            manifest, given.model, given.device, given.memory, given.steps, given.tokenizer, given.flags.split()
        )
        title = f"{Path(manifest).name}, {result['cuts']:,} cuts, {given.model}, {given.memory} on {given.device}"
        print(json.dumps(result) if given.json else f"\n{title}\n\n{markdown(result['rows'])}", flush=True)


if __name__ == "__main__":
    main()
