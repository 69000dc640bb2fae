"""Lazy CutSets of every kind scan as lhotse iterates them, and are left where they were."""

import random
from itertools import islice

import lhotse
import pytest
from builders import heavy_tailed, indexed, spoken, write
from lhotse import CutSet
from lhotse.dataset import DynamicBucketingSampler, SimpleCutSampler

import preflight
from preflight.corpus import lhotse_internals
from preflight.corpus.lazy import AnyOrder, signature_of

needs_indexes = pytest.mark.skipif(lhotse.__version__ < "2", reason="indexes came with lhotse 2")


class LazyEverySecond:
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return islice(self.source, 0, None, 2)


def is_long(cut):
    return cut.duration > 4


@pytest.fixture
def paths(tmp_path):
    cuts = spoken(heavy_tailed(120, longest=20))
    return [write(tmp_path / f"cuts.{number:06}.jsonl", cuts[number::2]) for number in range(2)]


CHANGES = {
    "filter": lambda a, b: (a + b).filter(is_long),
    "map": lambda a, b: a.map(lambda cut: cut.truncate(duration=0.3, preserve_id=True)),
    "shuffle": lambda a, b: (a + b).shuffle(random.Random(1), buffer_size=20),
    "mux": lambda a, b: CutSet.mux(a.filter(is_long), b, weights=[1, 3], seed=4),
    "mux that stops": lambda a, b: CutSet.mux(a.repeat(), b, stop_early=True),
    "repeat": lambda a, b: a.repeat(2),
    "pieces": lambda a, b: a.cut_into_windows(3.0).filter(lambda cut: cut.duration > 1),
    "unknown": lambda a, b: CutSet(LazyEverySecond(a.shuffle(random.Random(2)))).filter(is_long),
}


@pytest.mark.parametrize("load", [CutSet.from_file, indexed], ids=["plain", "indexed"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_scan_sees_the_first_epoch_and_leaves_it(paths, load, change):
    scanned, fresh = (CHANGES[change](*map(load, paths)) for _ in range(2))
    corpus, expected = preflight.scan(scanned), [(cut.id, cut.duration) for cut in fresh]
    assert list(zip(corpus.ids, corpus.seconds.tolist())) == expected == [(cut.id, cut.duration) for cut in scanned]


def test_unseeded_shuffles_scan_and_draw_nothing(paths):
    shuffled = [CutSet.from_file(paths[0]).shuffle(), CutSet.from_files(paths, shuffle_iters=True)]
    before = random.getstate()
    assert [len(preflight.scan(cuts)) for cuts in shuffled] == [60, 120] and random.getstate() == before


@pytest.mark.parametrize(
    "endless",
    [lambda a, b: a.repeat() + b, CutSet.infinite_mux, lambda a, b: CutSet.mux(a, b.repeat()).shuffle()],
)
def test_an_endless_cutset_is_refused_and_a_sampler_reads_each_cut_of_it_once(paths, endless):
    cuts = endless(*map(CutSet.from_file, paths))
    with pytest.raises(preflight.InputError, match="repeats for ever"):
        preflight.scan(cuts)
    assert len(preflight.scan(AnyOrder(cuts))) == 120
    with pytest.raises(preflight.InputError, match="repeats for ever"):
        preflight.scan(CutSet(LazyEverySecond(cuts)))


def test_shar_scans_from_its_manifests_on_every_rank(paths, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    for shuffle in (False, True):
        cuts = CutSet.from_shar(fields={"cuts": paths}, shuffle_shards=shuffle, split_for_dataloading=True)
        assert len(preflight.scan(cuts)) == 120


@needs_indexes
def test_an_index_pack_scans_as_its_manifests(paths, tmp_path):
    from lhotse.index_pack import IndexPackCollectionSpec, write_index_pack
    from lhotse.packed_lazy import LazyPackedManifestIterator

    expected = [cut.id for path in paths for cut in indexed(path)]
    spec = IndexPackCollectionSpec("manifest", "jsonl", "cuts", paths)
    pack = write_index_pack(tmp_path / "all.idxpack", [spec])
    cuts = CutSet(LazyPackedManifestIterator(pack, spec.key))
    assert lhotse_internals.manifests_under(cuts) == list(map(str, paths))
    assert list(preflight.scan(pack).ids) == list(preflight.scan(cuts).ids) == expected
    (tmp_path / "half.idxpack").write_bytes(pack.read_bytes()[:300])
    with pytest.raises(preflight.InputError, match="not a whole index pack"):
        preflight.scan(tmp_path / "half.idxpack")


@needs_indexes
def test_an_index_of_an_earlier_manifest_is_refused(paths):
    indexed(paths[0])
    paths[0].write_text(paths[0].read_text() + paths[1].read_text())
    assert len(CutSet.from_file(paths[0])) == 60
    with pytest.raises(preflight.InputError, match="lhotse index jsonl"):
        preflight.scan(CutSet.from_file(paths[0]))


@pytest.mark.parametrize("kind", ["bucketing", "simple"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
@pytest.mark.parametrize("load", [CutSet.from_file, indexed], ids=["plain", "indexed"])
def test_the_checkpoint_fault_is_what_lhotse_does(tmp_path, kind, name, load):
    cuts = load(path := write(tmp_path / name, spoken(heavy_tailed(50))))
    stock = {"bucketing": DynamicBucketingSampler, "simple": SimpleCutSampler}[kind]
    first, second = (stock(cuts, max_duration=50, world_size=2, rank=rank) for rank in range(2))
    found = "sampler_kind" if kind == "simple" else "not_indexed"
    try:
        state = first.state_dict()
        found = "one_rank_only"
        second.load_state_dict(state)
        found = None
    except RuntimeError:
        pass
    assert [lhotse_internals.checkpoint_fault(source, kind, 2) for source in (path, cuts)] == [found, found]


@needs_indexes
def test_a_stock_sampler_over_a_chain_is_known_to_skip_files(paths):
    def stock():
        cuts = indexed(paths[0]) + indexed(paths[1])
        return DynamicBucketingSampler(cuts, max_cuts=2, duration_bins=[5.0], buffer_size=9)

    first, second = stock(), stock()
    list(first)
    before = list(islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert sum(map(len, [*before, *second])) == 60
    assert lhotse_internals.checkpoint_fault(first.cuts[0]) == "skips_files"
    assert lhotse_internals.checkpoint_fault(indexed(paths[0])) is None


def test_ranks_share_a_scan_only_of_the_same_cuts(paths):
    a, b = map(CutSet.from_file, paths)
    same = [a.filter(is_long), a.shuffle().filter(lambda cut: cut.duration > 4)]
    others = [a, b.filter(is_long), a.filter(lambda cut: not is_long(cut)), a.to_eager(), b.to_eager(), paths]
    assert signature_of(same[0]) == signature_of(same[1]) not in map(signature_of, others)
    assert len({repr(signature_of(source)) for source in others}) == len(others)
    assert signature_of(CutSet(LazyEverySecond(a))) is None and signature_of("-") is None
