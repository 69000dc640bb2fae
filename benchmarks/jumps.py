"""Random memory laws that jump with cuts, seconds and tokens: can a confirmed plan make a batch that is too large?

    python -m benchmarks.jumps [--laws 1000] [--first 0]

Each law gets a random corpus, a third of them a dev set too, and is planned for in 256 MiB of CPU tensors.
"""

import argparse
import gc
import json
import logging
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import preflight
from preflight.planning.capacity import Capacity
from preflight.planning.faults import Traits
from preflight.planning.placement import Placement

BUDGET_BYTES = 256 << 20


def random_rounding(generator, multiples):
    """How a collator pads one of the three sizes."""
    kind, multiple = generator.choice(["none", "multiple", "power"], p=[0.35, 0.45, 0.2]), generator.choice(multiples)
    if kind == "multiple":
        return lambda size: math.ceil(size / multiple) * multiple
    return (lambda size: 2.0 ** math.ceil(math.log2(size)) if size else 0) if kind == "power" else (lambda size: size)


class Law:
    """Bytes of a step: padded sizes in a random polynomial, and up to two kernels that take over past some size."""

    def __init__(self, generator):
        self.roundings = [random_rounding(generator, m) for m in ([2, 4, 8, 16], [0.32, 1, 3, 5], [8, 16, 64, 128])]
        self.fixed = generator.uniform(0.01, 0.4) * BUDGET_BYTES
        self.audio = BUDGET_BYTES / 10 ** generator.uniform(2.2, 3.3)
        used = generator.random(3) < 0.6
        self.others = self.audio * used * generator.uniform(0, [0.04, 0.05, 0.002])
        self.switches = [
            (axis, generator.uniform(*[(2, 80), (2, 30), (20, 400)][axis]), generator.uniform(1.03, 1.5))
            for axis in generator.integers(0, 3, generator.integers(0, 3))
        ]

    def __call__(self, shape):
        sizes = (shape.cuts, shape.seconds, shape.tokens)
        cuts, seconds, tokens = (rounded(size) for rounded, size in zip(self.roundings, sizes))
        each = self.audio * seconds + self.others @ [seconds**2, tokens, seconds * tokens]
        factor = math.prod(factor for axis, start, factor in self.switches if sizes[axis] > start)
        return int(self.fixed + cuts * each * factor)


def random_manifest(generator, path, count):
    longest = generator.uniform(10, 90)
    if generator.random() < 0.5:
        seconds = generator.lognormal(np.log(generator.uniform(2, 9)), generator.uniform(0.3, 0.8), count)
    else:
        seconds = generator.uniform(generator.uniform(0.3, 5), min(longest, 30), count)
    seconds = seconds.clip(0.3, longest).round(2)
    tokens = (seconds * generator.normal(14, 3, count).clip(5, 24)).astype(int)
    rows = (
        {"audio_filepath": f"{row}.wav", "duration": length, "text": "ab"[: size % 2] + "ab" * (size // 2)}
        for row, (length, size) in enumerate(zip(seconds.tolist(), tokens.tolist()))
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return preflight.scan(str(path), progress=False)


@dataclass
class Trial:
    plan: preflight.Plan
    law: Law
    dev_law: Law | None
    ran: list  # the training shapes that confirmation ran and that fitted

    def possible_batches(self, plan):
        """The worst of all the plan's advice, and any cut that its sampler would serve outside its buckets."""
        placement, corpus = Placement(plan, Capacity(plan.profile, plan.budget)), plan.corpus
        others = ~plan.keep.allows(corpus.seconds, corpus.tokens)
        sizes = zip(corpus.seconds[others].tolist(), corpus.tokens[others].tolist())
        return [*plan.corners, *(preflight.Shape(1, *s) for s in sizes if placement.place(Traits(*s)) is not None)]

    def over_budget(self):
        parts = [(self.plan, self.law), (self.plan.validation, self.dev_law)]
        return [s for plan, law in parts if plan for s in self.possible_batches(plan) if law(s) > BUDGET_BYTES]

    def unproven(self):
        return [s for s in self.possible_batches(self.plan) if not any(map(s.is_within, self.ran))]

    def median_fill(self):
        return float(np.median([self.law(bucket.shape) for bucket in self.plan.buckets])) / BUDGET_BYTES


def trial(seed, folder):
    generator, ran = np.random.default_rng(seed), []
    law, dev_law = Law(generator), Law(generator) if seed % 3 == 0 else None
    corpus = random_manifest(generator, Path(folder, "train.json"), int(10 ** generator.uniform(2.5, 4.2)))
    dev = dev_law and random_manifest(generator, Path(folder, "dev.json"), 500)

    def step(shape):
        torch.empty(law(shape), dtype=torch.uint8)
        ran.append(shape)

    workload = preflight.Workload(step, dev_law and (lambda shape: torch.empty(dev_law(shape), dtype=torch.uint8)))
    profile = preflight.calibrate(workload, corpus, "cpu", BUDGET_BYTES, dev=dev, progress=False)
    ran.clear()
    return Trial(
        preflight.confirm(preflight.plan(corpus, profile, dev=dev), workload, progress=False), law, dev_law, ran
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--laws", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--each", action="store_true", help="print a line for each law")
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(given.first, given.first + given.laws):
            gc.freeze()  # every OOM is followed by a collection
            try:
                result = trial(seed, folder)
            except preflight.NothingFits:
                print(f"law {seed}: nothing fits", flush=True)
                continue
            profile = result.plan.profile
            counts = len(result.over_budget()), len(result.unproven()), profile.calibration_steps, profile.steps
            rows.append((result.plan.confirmed, *counts, profile.ooms, round(result.median_fill(), 3)))
            if given.each:
                print(seed, *rows[-1], flush=True)
    confirmed, over, unproven, calibration, steps, ooms, fill = np.array(rows).T
    print(f"{confirmed.sum():.0f} of {given.laws} laws gave a confirmed plan")
    print(f"batches of those over the budget: {over @ confirmed:.0f}; above every run: {unproven @ confirmed:.0f}")
    print(f"steps: median {np.median(steps):.0f}, most {steps.max():.0f}; over 100 in {(steps > 100).sum()} laws")
    print(f"of which calibration: most {calibration.max():.0f}")
    print(f"OOMs: median {np.median(ooms):.0f}; median fill of a bucket: {np.median(fill):.0%}")


if __name__ == "__main__":
    main()
