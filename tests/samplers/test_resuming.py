"""No resume skips a cut, whatever the source, the loader and the number of ranks."""

import io
import random
from collections import Counter
from itertools import islice, repeat

import pytest
import torch
from builders import Cost, cut_set, heavy_tailed, indexed, spoken, write
from hypothesis import given, settings
from hypothesis import strategies as st
from lhotse import CutSet
from lhotse.dataset import IterableDatasetWrapper
from torch.utils.data import DataLoader

import preflight
from preflight.corpus.lhotse_internals import is_indexed
from preflight.samplers import cut_sampler
from preflight.samplers.loaders import with_sampler

CUTS = 600
NAMES = sorted(f"cut-{row}" for row in range(CUTS))


class Ids(torch.utils.data.Dataset):
    def __getitem__(self, cuts):
        return [cut.supervisions[0].id for cut in cuts]


class ShufflesItself:
    def __init__(self, cuts, generator=random):
        self.cuts, self.generator = list(cuts), generator

    def __iter__(self):
        return iter(self.generator.sample(self.cuts, len(self.cuts)))


def shards(folder, load=CutSet.from_file):
    return [load(path) for path in sorted(folder.glob("shar/cuts.*.jsonl.gz"))]


def in_index(folder):
    return [indexed(folder / f"part-{number}.jsonl") for number in range(3)]


SOURCES = {
    "file": lambda folder: CutSet.from_file(folder / "all.jsonl"),
    "shuffled": lambda folder: CutSet.from_file(folder / "all.jsonl").shuffle(buffer_size=50),
    "own generator": lambda folder: CutSet.from_file(folder / "all.jsonl").shuffle(random.Random(), 50),
    "eager, shuffled": lambda folder: CutSet.from_file(folder / "all.jsonl").to_eager().shuffle(),
    "shuffled files": lambda folder: CutSet.from_files(sorted(folder.glob("shar/*.gz")), shuffle_iters=True),
    "shar": lambda folder: CutSet.from_shar(in_dir=folder / "shar", shuffle_shards=True, seed="trng"),
    "mux": lambda folder: CutSet.mux(*shards(folder), weights=[1, 2, 3], seed="randomized"),
    "filters, chained": lambda folder: sum((p.filter(bool) for p in shards(folder)[1:]), shards(folder)[0]),
    "random ids": lambda folder: SOURCES["shuffled"](folder).map(lambda cut: cut.pad(cut.duration + 0.05)),
    "own iterable": lambda folder: CutSet(ShufflesItself(CutSet.from_file(folder / "all.jsonl"))),
    "indexed": lambda folder: sum(in_index(folder)[1:], in_index(folder)[0]).filter(bool),
    "indexed mux": lambda folder: CutSet.mux(*in_index(folder), seed="trng").shuffle(buffer_size=50).repeat(1),
    "indexed files": lambda folder: CutSet.from_files(sorted(folder.glob("part-*.jsonl")), shuffle_iters=True),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, cuts = tmp_path_factory.mktemp("cuts"), spoken(heavy_tailed(CUTS, longest=20))
    write(folder / "all.jsonl", cuts)
    (folder / "shar").mkdir()
    for number in range(3):
        write(folder / f"shar/cuts.{number:06}.jsonl.gz", cuts[number::3])
        indexed(write(folder / f"part-{number}.jsonl", cuts[number::3]))
    return folder


@pytest.fixture(scope="module")
def plan(folder):
    limits = preflight.Limits(supervisions="any")
    return preflight.plan(preflight.scan(folder / "all.jsonl"), Cost().profile(limits=limits), "32MiB")


@pytest.fixture(autouse=True)
def small_buffer(monkeypatch):
    monkeypatch.setattr(cut_sampler, "MIN_BUFFER_CUTS", 1)


def through_torch(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def names(batches):
    return sorted(name for batch in batches for name in batch)


@pytest.mark.parametrize("source", SOURCES)
@settings(max_examples=3)
@given(seed=st.integers(0, 9999))
def test_killed_at_random_steps_every_cut_is_trained_on_once(folder, plan, source, seed):
    """As icefall does it: rank 0's state is saved in the loop, and all ranks of a new run load it."""
    draw = random.Random(f"{source} {seed}")
    world_size, workers = draw.randint(1, 4), draw.choice([0, 1, 2])
    trained, state = [], None
    for steps in (draw.randint(1, 12), draw.randint(1, 12), None):
        for rank in reversed(range(world_size)):
            random.seed(draw.random())  # no two processes share a generator
            sampler = plan.sampler(SOURCES[source](folder), world_size=world_size, rank=rank)
            if state is not None:
                sampler.load_state_dict(state)
            sampler.set_epoch(3)
            loader = DataLoader(Ids(), sampler=sampler, batch_size=None, num_workers=workers * (rank == 0))
            trained += islice(loader, steps)
        state = through_torch(sampler.state_dict())
    assert names(trained) == NAMES


def test_a_source_whose_order_cannot_be_had_again_is_served_again_aloud(folder, plan, caplog):
    first, second = (plan.sampler(ShufflesItself(SOURCES["file"](folder), random.Random(run))) for run in range(2))
    list(islice(first, 20))
    second.load_state_dict(first.state_dict())
    assert names(batch.ids for batch in second) == NAMES and "serves some again" in caplog.text


@pytest.mark.parametrize("source", [name for name in SOURCES if name.startswith("indexed")])
@pytest.mark.parametrize("world_size", [1, 3])
def test_an_indexed_source_resumes_without_reading_the_epoch_again(folder, plan, source, world_size):
    read = []

    def make():
        cuts = SOURCES[source](folder).repeat(5).filter(lambda cut: read.append(cut.id) is None)
        return plan.sampler(cuts, world_size=world_size, rank=0)

    if not is_indexed(SOURCES[source](folder)):
        pytest.skip("indexes came with lhotse 2")
    first, second = make(), make()
    list(islice(first, 4 * plan.forecast.steps_per_epoch // world_size))
    second.load_state_dict(through_torch(first.state_dict()))
    rest = [list(batch.ids) for batch in map(next, repeat(first))]
    read.clear()
    assert [list(batch.ids) for batch in second] == rest and len(read) < 2.2 * CUTS


def random_tree(draw, folder, depth=0):
    def below():
        return random_tree(draw, folder, depth + 1)

    kind = draw.choice(["file", "files"] if depth == 3 else ["chain", "mux", "repeat", "shuffle", "filter", "file"])
    if kind == "file":
        return draw.choice(in_index(folder))
    if kind == "files":
        return SOURCES["indexed files"](folder)
    if kind == "mux":
        return CutSet.mux(below(), below(), weights=[1, draw.choice([1, 300])], stop_early=draw.random() < 0.3)
    if kind == "chain":
        return below() + below()
    cuts = below()
    return {"repeat": cuts.repeat(2), "shuffle": cuts.shuffle(buffer_size=30), "filter": cuts.filter(bool)}[kind]


@settings(max_examples=12)
@given(st.integers(0, 9999))
def test_any_indexed_tree_goes_on_as_it_would_have(folder, plan, seed):
    draw = random.Random(seed)
    cuts = random_tree(draw, folder).repeat(2)
    sampler = plan.sampler(cuts, world_size=draw.randint(1, 2), rank=0)
    steps = [(list(batch.ids), sampler.state_dict()) for batch in sampler]
    for done in draw.sample(range(len(steps)), 3):
        sampler.load_state_dict(steps[done][1])
        assert [list(batch.ids) for batch in sampler] == [ids for ids, _ in steps[done + 1 :]]


def loader_of(kind, plan, folder, workers, loader_class):
    if kind == "rows":
        rows = [{"id": cut.id, "duration": cut.duration, "text": "a"} for cut in SOURCES["file"](folder)]
        sampler, options = plan.batch_sampler(rows), {"num_workers": workers, "collate_fn": list}
        return loader_class([row["id"] for row in rows], batch_sampler=sampler, **options), sampler
    sampler = plan.sampler(SOURCES["shuffled"](folder))
    if kind == "inside":
        dataset = IterableDatasetWrapper(Ids(), sampler)
        return with_sampler(loader_class(dataset, batch_size=None, num_workers=min(workers, 1)), sampler), sampler
    return with_sampler(loader_class(Ids(), sampler=[], batch_size=None, num_workers=workers), sampler), sampler


@pytest.mark.parametrize("kind", ["outside", "inside", "rows"])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("steps", [7, None], ids=["within", "after"])
def test_torchdata_resumes_within_an_epoch_and_after_one(folder, plan, kind, workers, steps):
    StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    first, _ = loader_of(kind, plan, folder, workers, StatefulDataLoader)
    trained = list(islice(first, steps))
    second, sampler = loader_of(kind, plan, folder, workers, StatefulDataLoader)
    second.load_state_dict(first.state_dict())
    if steps:
        assert names([*trained, *second]) == NAMES
    sampler.set_epoch(1)
    following = list(second)
    assert names(following) == NAMES and following[:7] != trained[:7] and sampler.epoch == 1


@pytest.mark.parametrize("steps", [1, 9, 10_000])
def test_the_batch_sampler_resumes_behind_workers(folder, plan, steps):
    (first, saver), (second, loaded) = (loader_of("rows", plan, folder, 2, DataLoader) for _ in range(2))
    trained = list(islice(first, steps))
    loaded.load_state_dict(saver.state_dict())
    loaded.set_epoch(0)
    assert names([*trained, *second]) == NAMES


def test_accelerate_reads_one_batch_ahead(folder, plan):
    from accelerate.data_loader import DataLoaderShard

    first, second = (plan.sampler(SOURCES["file"](folder)) for _ in range(2))
    trained = list(islice(DataLoaderShard(Ids(), sampler=first, batch_size=None), 5))
    second.load_state_dict(first.state_dict())
    assert names([*trained, *(batch.ids for batch in second)]) == NAMES


def test_a_plan_read_from_its_file_resumes_exactly(folder, tmp_path):
    plan = preflight.plan(preflight.scan(folder / "all.jsonl"), Cost().profile(), "32MiB", max_cut_seconds=20)
    plan.to_file(tmp_path / "plan.json")
    first, second = (p.sampler(SOURCES["file"](folder)) for p in (plan, plan.from_file(tmp_path / "plan.json")))
    trained = list(islice(first, 9))
    second.load_state_dict(first.state_dict())
    assert names(batch.ids for batch in [*trained, *second]) == NAMES


@pytest.mark.parametrize("seed", ["randomized", "trng"])
def test_ranks_share_a_seed(folder, plan, seed, caplog):
    served = []
    for rank in range(2):
        random.seed(rank)
        served += plan.sampler(SOURCES["file"](folder), seed=seed, world_size=2, rank=rank)
    assert names(batch.ids for batch in served) == NAMES and "must share a seed" in caplog.text


def test_a_pass_that_one_rank_made_alone_does_not_part_the_ranks(folder, plan):
    samplers = [plan.sampler(SOURCES["shuffled"](folder), world_size=2, rank=rank) for rank in range(2)]
    assert sum(1 for _ in samplers[0]) > 10  # as scripts count their steps
    assert names(batch.ids for sampler in samplers for batch in sampler.set_epoch(0) or sampler) == NAMES


def test_sampling_moves_no_global_generator_and_shuffled_sources_differ_by_pass(folder, plan):
    sampler, before = plan.sampler(SOURCES["own iterable"](folder), shuffle=False), random.getstate()
    assert [list(batch.ids) for batch in sampler] != [list(batch.ids) for batch in sampler]
    assert random.getstate() == before


def test_sources_that_would_lose_cuts_are_refused(folder, plan):
    with pytest.raises(preflight.InputError, match="world_size=1"):
        plan.sampler(CutSet.from_shar(in_dir=folder / "shar", split_for_dataloading=True), world_size=2, rank=0)
    with pytest.raises(preflight.InputError, match="paired"):
        plan.sampler(shards(folder)[:2])


@pytest.mark.parametrize("lazy", [False, True])
def test_weights_draw_as_lhotse_does_on_every_rank_and_resume(folder, plan, lazy):
    from lhotse.dataset import WeightedSimpleCutSampler

    eager, weights = cut_set(spoken(heavy_tailed(CUTS, longest=20))), [0, 1, 9] * (CUTS // 3)
    stock, ours, theirs = WeightedSimpleCutSampler(eager, weights, 150, max_cuts=50), Counter(), Counter()

    def make(rank, epoch):
        cuts = SOURCES["file"](folder) if lazy else eager
        sampler = plan.sampler(cuts, world_size=2, rank=rank, weights=weights, num_samples=150)
        return sampler.set_epoch(epoch) or sampler

    for epoch in range(12):
        drawn = names(batch.ids for rank in range(2) for batch in make(rank, epoch))
        assert len(set(drawn)) == len(drawn) == 150
        ours.update(int(name[4:]) % 3 for name in drawn)
        theirs.update(int(cut.id[4:]) % 3 for batch in stock for cut in batch)
    assert ours[0] == 0 and ours[1] == pytest.approx(theirs[1], abs=90)
    first, second = make(1, 5), make(1, 0)
    trained = list(islice(first, 4))
    second.load_state_dict(first.state_dict())
    assert [list(batch.ids) for batch in [*trained, *second]] == [list(batch.ids) for batch in make(1, 5)]
    with pytest.raises(preflight.InputError, match="one weight for each cut"):
        list(plan.sampler(SOURCES["file"](folder) if lazy else eager, weights=weights[1:], num_samples=9))
