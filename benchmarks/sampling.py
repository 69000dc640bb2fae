"""Speed where preflight meets lhotse 2's objects. Each row has its baseline in the same run.

    python -m benchmarks.sampling [indexed] [resume] [ranks] [check]

indexed  scans one CutSet plain, with an .idx, and through an .idxpack
resume   resumes at nine tenths of an epoch of 1,000,000 indexed cuts, from the bookmark and by replaying
ranks    scans a filtered CutSet in one process, and between two ranks
check    preflight.icefall.check, imports and its model's steps aside, against lhotse's find_pessimistic_batches

Times are CPU seconds of the process and its workers, unless they say otherwise.
"""

import argparse
import contextlib
import gzip
import logging
import os
import shutil
import tempfile
import time
from itertools import islice
from pathlib import Path

import lhotse
import sentencepiece
import torch
import torch.distributed as dist
from lhotse.dataset import DynamicBucketingSampler, find_pessimistic_batches

import preflight
import preflight.icefall
from benchmarks import corpora
from preflight.probing.prober import Prober
from preflight.probing.shared_scan import scan_once


def cpu_seconds():
    return sum(os.times()[:4])


def timed(work):
    start = cpu_seconds()
    work()
    return cpu_seconds() - start


def plain_manifest(cache, count):
    packed = corpora.cached(cache, count, "read")
    path = packed.with_suffix("")
    if not path.exists():
        with gzip.open(packed) as source, open(path, "wb") as target:
            shutil.copyfileobj(source, target)
    return path


def indexed(cache, count=200_000):
    from lhotse.index_pack import IndexPackCollectionSpec, write_index_pack
    from lhotse.packed_lazy import LazyPackedManifestIterator

    path = plain_manifest(cache, count)
    sources = {
        "plain": lhotse.CutSet.from_file(path, indexed=False),
        ".idx": lhotse.CutSet.from_file(path, indexed=True),
    }
    spec = IndexPackCollectionSpec("manifest", "jsonl", "cuts", (str(path),))
    pack = write_index_pack(path.with_suffix(".idxpack"), [spec], overwrite=True)
    sources[".idxpack"] = lhotse.CutSet(LazyPackedManifestIterator(pack, spec.key))
    times = {name: [] for name in sources}
    for _ in range(3):
        for name, cuts in sources.items():
            times[name].append(timed(lambda cuts=cuts: preflight.scan(cuts, progress=False)))
    best = {name: min(seconds) for name, seconds in times.items()}
    print("indexed:", ", ".join(f"{name} {value:.2f} s ({value / best['plain']:.2f}×)" for name, value in best.items()))


def resume(cache, count=1_000_000):
    path = plain_manifest(cache, count)
    workload = preflight.Workload(lambda shape: torch.empty(round(shape.cuts * shape.seconds * 5e4), dtype=torch.uint8))
    plan = preflight.run(path, workload, "cpu", "32MiB", progress=False)
    sampler = plan.sampler(lhotse.CutSet.from_file(path, indexed=True))
    for _ in islice(sampler, plan.forecast.steps_per_epoch * 9 // 10):
        pass
    state, expected = sampler.state_dict(), list(next(sampler).ids)

    def first_batch(saved):
        resumed = plan.sampler(lhotse.CutSet.from_file(path, indexed=True))
        resumed.load_state_dict(saved)
        assert list(next(iter(resumed)).ids) == expected

    quick = timed(lambda: first_batch(state))
    replay = timed(lambda: first_batch(state | {"position": state["position"] | {"bookmark": None}}))
    print(f"resume: {quick:.2f} s, against {replay:.1f} s for the replay: {quick / replay:.1%}")


def is_short(cut):
    return cut.duration <= 20


def scan_as_rank(rank, path, folder, world_size):
    dist.init_process_group("gloo", f"file://{folder}/store-{world_size}", rank=rank, world_size=world_size)
    cuts = lhotse.CutSet.from_file(path).filter(is_short)
    seconds = timed(lambda: scan_once(cuts, lambda: preflight.scan(cuts, progress=False)))
    Path(folder, f"seconds-{world_size}-{rank}").write_text(str(seconds))
    dist.destroy_process_group()


def ranks(cache, count=200_000):
    path, totals = corpora.cached(cache, count, "read"), []
    with tempfile.TemporaryDirectory() as folder:
        for world_size in (1, 2):
            torch.multiprocessing.spawn(scan_as_rank, (path, folder, world_size), world_size)
            totals.append(sum(float(file.read_text()) for file in Path(folder).glob(f"seconds-{world_size}-*")))
    print(f"ranks: one {totals[0]:.2f} s, two together {totals[1]:.2f} s: {totals[1] / totals[0]:.2f}×")


def compute_loss(params, model, sp, batch, is_training):
    return model(batch["inputs"]).mean(), {}


def check(cache, count=400_000):
    model_file = Path(cache, "bpe.model")
    if not model_file.exists():
        texts = (cut["supervisions"][0]["text"] for cut in corpora.cuts(5000, "read"))
        prefix = model_file.with_suffix("")
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=texts, model_prefix=prefix, vocab_size=500, minloglevel=2
        )
    sp = sentencepiece.SentencePieceProcessor(model_file=str(model_file))

    def usable(cut):  # the work that LibriSpeech's filter does
        return 1 <= cut.duration <= 20 and len(sp.encode(cut.supervisions[0].text, out_type=str)) <= cut.num_frames // 4

    cuts = lhotse.load_manifest_lazy(corpora.cached(cache, count, "read")).filter(usable)
    sampler = DynamicBucketingSampler(cuts, max_duration=600, shuffle=True, num_buckets=30, buffer_size=150_000)
    model, in_steps, run_step = torch.nn.Linear(80, 4), [], Prober._run_here
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def timed_step(*arguments, **named):
        start = cpu_seconds(), time.perf_counter()
        outcome = run_step(*arguments, **named)
        in_steps.append((cpu_seconds() - start[0], time.perf_counter() - start[1]))
        return outcome

    def ours():
        given = {"sp": sp, "params": {"feature_dim": 80}, "compute_loss": compute_loss, "memory": "64MiB"}
        with contextlib.suppress(preflight.UnsafeSettings):  # either verdict takes the same work
            preflight.icefall.check(model, sampler, optimizer, **given)

    def both_clocks(work):
        in_steps.clear()
        start, seconds = time.perf_counter(), timed(work)
        return seconds - sum(cpu for cpu, _ in in_steps), time.perf_counter() - start - sum(
            wall for _, wall in in_steps
        )

    Prober._run_here = timed_step
    mine, theirs = both_clocks(ours), both_clocks(lambda: find_pessimistic_batches(sampler))
    for clock, one, other in zip(("CPU", "elapsed"), mine, theirs):
        print(f"check, {clock}: {one:.2f} s, against {other:.1f} s for find_pessimistic_batches: {other / one:.1f}×")


def main():
    rows = {row.__name__: row for row in (indexed, resume, ranks, check)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=list(rows))
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir(), "preflight-corpora"))
    given = parser.parse_args()
    given.cache.mkdir(parents=True, exist_ok=True)
    logging.disable(logging.ERROR)
    for name in given.rows:
        rows[name](given.cache)


if __name__ == "__main__":
    main()
