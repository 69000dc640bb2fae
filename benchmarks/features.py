"""CPU time of ``prepare`` outside the step, beside one plain pass over the same data.

    python -m benchmarks.prepare_speed [COUNT...]

The dataset and the step do next to nothing, so that what is left is preflight's own work.
"""

import argparse
import resource
import tempfile
from pathlib import Path

import torch
from lhotse import CutSet
from lhotse.dataset import DynamicCutSampler
from torch.utils.data import DataLoader

import preflight
from benchmarks import corpora


def cpu_seconds():
    return sum(sum(resource.getrusage(whose)[:2]) for whose in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def step(batch):
    torch.empty(20_000 * batch["frames"].numel() + 5_000 * batch["labels"].numel(), dtype=torch.uint8)


def collate(rows):
    frames, tokens = max(row["duration"] for row in rows), max(len(row["text"]) for row in rows)
    return {"frames": torch.empty(len(rows), round(frames * 100)), "labels": torch.empty(len(rows), tokens)}


class Cuts:
    def __getitem__(self, cuts):
        return collate([{"duration": cut.duration, "text": cut.supervisions[0].text} for cut in cuts])


def cases(path):
    cuts, corpus = CutSet.from_file(path), preflight.scan(path, progress=False)
    rows = [{"duration": t, "text": "a" * u} for t, u in zip(corpus.seconds.tolist(), corpus.tokens.tolist())]
    for name, source in (("lhotse manifest", cuts), ("lhotse manifest with a map", cuts.map(lambda cut: cut))):
        yield name, DataLoader(Cuts(), None, sampler=DynamicCutSampler(source, max_cuts=50)), {}
    yield "map-style", DataLoader(rows, collate_fn=collate), {}
    yield "map-style with corpus=", DataLoader(rows, collate_fn=collate), {"corpus": path}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[2_000, 1_000_000])
    parser.add_argument("--cache", default=Path(tempfile.gettempdir(), "preflight-corpora"))
    arguments = parser.parse_args()
    for count in arguments.counts:
        path, start = corpora.cached(arguments.cache, count, "read"), cpu_seconds()
        sum(1 for _ in CutSet.from_file(path))
        print(f"{count:,} cuts, one pass with lhotse: {cpu_seconds() - start:.1f} s", flush=True)
        for name, loader, options in cases(path):
            start = cpu_seconds()
            preflight.prepare(loader, step, device="cpu", memory="1GiB", progress=False, **options)
            print(f"{count:,} cuts, {name}: {cpu_seconds() - start:.1f} s", flush=True)


if __name__ == "__main__":
    main()
