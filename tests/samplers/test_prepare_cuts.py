"""``prepare`` on lhotse's loaders."""

import random
from collections import Counter

import loops
import numpy as np
import pytest
import torch
from lhotse import CutSet
from lhotse import dataset as parts
from lhotse.dataset.collation import collate_audio
from loops import MEMORY, CutDataset, Model, collate, fills, ids_of, training
from torch.utils.data import DataLoader

import preflight
from preflight.corpus.lazy import AnyOrder
from preflight.corpus.tokenizers import Tokenizer
from preflight.samplers.prepare import cut_pool


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("speech")


@pytest.fixture(scope="module")
def cuts(folder):
    made = loops.cuts(folder)
    made.to_file(folder / "cuts.jsonl.gz")
    return made


def lazy(folder):
    return CutSet.from_file(folder / "cuts.jsonl.gz")


def bucketing(cuts, **options):
    return parts.DynamicBucketingSampler(cuts, max_duration=5, num_buckets=2, shuffle=True, **options)


def prepared(sampler, model, dataset=None, **options):
    loader = DataLoader(dataset or CutDataset(), batch_size=None, sampler=sampler)
    return preflight.prepare(loader, training(model), memory=MEMORY, progress=False, **options)


def epochs(loader, count):
    return [batch for epoch in range(count) for _ in [loader.sampler.set_epoch(epoch)] for batch in loader]


@pytest.mark.parametrize("kind", ["eager", "file", "filtered", "mapped", "muxed"])
def test_every_cut_is_served_within_the_budget(cuts, folder, kind):
    source = {
        "eager": cuts,
        "file": lazy(folder),
        "filtered": lazy(folder).filter(lambda cut: cut.duration < 3),
        "mapped": lazy(folder).perturb_speed(0.8),
        "muxed": CutSet.mux(lazy(folder), loops.cuts(folder, 40, seed=1), weights=[1, 3]),
    }[kind]
    model = Model()
    loader = prepared(bucketing(source), model)
    assert ids_of(loader) == sorted(cut.id for cut in source) and loader.plan.confirmed
    assert 0.85 < max(fills(model, epochs(loader, 3), loader)) <= 1


def test_lhotses_own_dataset_reads_real_audio_through_workers(cuts):
    class Dataset(parts.K2SpeechRecognitionDataset):
        def __getitem__(self, batch):
            made = super().__getitem__(batch)
            rows = zip(made["inputs"], made["supervisions"]["cut"])
            return collate([{"id": cut.id, "audio": audio, "text": cut.supervisions[0].text} for audio, cut in rows])

    model, dataset = Model(), Dataset(return_cuts=True, input_strategy=parts.AudioSamples())
    original = DataLoader(dataset, None, sampler=bucketing(cuts), num_workers=1, prefetch_factor=3)
    loader = preflight.prepare(original, training(model), memory=MEMORY, progress=False)
    batches = list(loader)
    assert ids_of(batches) == sorted(cuts.ids) and 0.85 < max(fills(model, batches, loader)) <= 1
    assert (loader.num_workers, loader.prefetch_factor, original.sampler.max_duration) == (1, 3, 5)


@pytest.mark.parametrize("where", ["dataset", "sampler"])
def test_rare_speed_perturbation_is_measured_and_its_generator_restored(cuts, where):
    generator = random.Random(5)
    before, slower = generator.getstate(), parts.PerturbSpeed([0.7, 1.1], p=0.3, randgen=generator)
    model, sampler = Model(per_token=0, per_sample=600), bucketing(cuts)
    loader = prepared(
        sampler.map(slower) if where == "sampler" else sampler, model, CutDataset([slower] * (where == "dataset"))
    )
    assert generator.getstate() == before
    assert 0.85 < max(fills(model, epochs(loader, 6), loader)) <= 1


def test_tokens_counts_a_translation_and_stored_tokens_count_by_themselves(cuts):
    class Translating:
        def __getitem__(self, batch):
            return collate([{"id": c.id, "audio": torch.zeros(c.num_samples), "text": c.tokens} for c in batch])

    generator, model = random.Random(0), Model()
    translated = CutSet.from_cuts(cut.with_custom("tokens", "x" * generator.randint(1, 200)) for cut in cuts)
    for options in ({"tokens": lambda cut: len(cut.tokens)}, {}):
        loader = prepared(bucketing(translated), model, Translating(), **options)
        assert ids_of(loader) == sorted(cuts.ids) and 0.85 < max(fills(model, epochs(loader, 3), loader)) <= 1


def test_weights_and_endless_muxes_keep_their_mix(cuts, folder):
    model, other = Model(), loops.cuts(folder, 40, seed=1)
    endless = CutSet.mux(lazy(folder).repeat(preserve_id=True), other.repeat(preserve_id=True), weights=[1, 4])
    weighted = parts.WeightedSimpleCutSampler(
        CutSet([*cuts, *other]), [1] * 150 + [10**6] * 40, num_samples=50, max_duration=5
    )
    loader = prepared(bucketing(endless), model)
    batches = [batch for batch, _ in zip(loader, range(150))]
    assert 0.7 < np.mean([name.startswith("1-") for name in ids_of(batches)]) < 0.9
    assert max(fills(model, batches, loader)) <= 1
    assert Counter(name[0] for name in ids_of(prepared(weighted, model))) == {"1": 40, "0": 10}


def test_shar_in_an_iterable_dataset(cuts, tmp_path):
    class Reading:
        def __getitem__(self, batch):
            rows = zip(batch, collate_audio(batch)[0])
            return collate([{"id": cut.id, "audio": audio, "text": cut.supervisions[0].text} for cut, audio in rows])

    some = cuts.subset(first=60)
    some.to_shar(tmp_path, fields={"recording": "wav"}, shard_size=25)
    wrapper = parts.IterableDatasetWrapper(Reading(), bucketing(CutSet.from_shar(in_dir=tmp_path)))
    model = Model()
    loader = preflight.prepare(DataLoader(wrapper, None), training(model), memory=MEMORY, progress=False)
    batches = list(loader)
    assert ids_of(batches) == sorted(some.ids) and 0.7 < max(fills(model, batches, loader)) <= 1


def test_a_cut_that_a_forgiving_dataset_drops_is_not_what_is_measured(cuts):
    class Forgiving:
        def __init__(self):
            self.read = parts.AudioSamples(fault_tolerant=True)

        def __getitem__(self, batch):
            audio, _, batch = self.read(batch)
            return collate([{"id": cut.id, "audio": row, "text": "a"} for cut, row in zip(batch, audio)])

    broken = CutSet.from_dicts(cut.to_dict() for cut in cuts).to_eager()
    for cut in sorted(broken, key=lambda cut: -cut.duration)[1::3]:
        cut.recording.sources[0].source += ".lost"
    model = Model(per_token=0, per_sample=600)
    loader = prepared(bucketing(broken), model, Forgiving())
    assert len(ids_of(loader)) == 100
    assert all(600 * b.batch_size * b.max_seconds * loops.RATE < 1.1 * MEMORY for b in loader.plan.buckets)


def test_a_dataset_that_looks_labels_up_by_id_gets_no_new_ids(cuts):
    texts = {cut.id: cut.supervisions[0].text for cut in cuts}

    class ById:
        def __getitem__(self, batch):
            return collate([{"id": c.id, "audio": torch.zeros(c.num_samples), "text": texts[c.id]} for c in batch])

    assert ids_of(prepared(bucketing(cuts), Model(), ById())) == sorted(texts)


@pytest.mark.parametrize(("mapped", "in_workers"), [(False, False), (True, False), (True, True)])
def test_the_pool_holds_a_stand_in_for_every_cut_and_few_cuts(folder, monkeypatch, mapped, in_workers):
    import pickle

    if in_workers:
        monkeypatch.setattr("preflight.corpus.lazy.PARALLEL_BYTES", 0)
        monkeypatch.setattr("preflight.corpus.lines.BLOCK_BYTES", 20_000)
    generator, template = np.random.default_rng(0), loops.cuts(folder, 1)[0]
    made = [
        template.truncate(duration=seconds).with_id(str(n)) for n, seconds in enumerate(generator.uniform(1, 1.1, 900))
    ]
    CutSet.from_cuts(made).to_file(folder / "close.jsonl")
    source = CutSet.from_file(folder / "close.jsonl")
    source = source.map(lambda cut: cut) if mapped else source
    corpus, pool = cut_pool.scan_cuts(AnyOrder(source), Tokenizer(), lambda sizes: sizes.valid, progress=False)
    sizes = list(zip(corpus.seconds.tolist(), corpus.tokens.tolist()))
    assert len(sizes) == 900 and len({pool.stored(*size) for size in sizes}) < 30
    for seconds, tokens in sizes[::9]:
        longer, shorter = (pickle.loads(pool.stored(seconds, tokens, short)).duration for short in (False, True))
        assert seconds / 1.0051 < shorter <= seconds <= longer < 1.0051 * seconds


def test_what_cannot_be_planned_says_what_to_pass(cuts):
    zipped = parts.ZipSampler(bucketing(cuts), bucketing(cuts))
    with pytest.raises(preflight.InputError, match="CutSet.mux"):
        prepared(zipped, Model())
    with pytest.raises(preflight.InputError, match="batch_size=None"):
        preflight.prepare(DataLoader(CutDataset(), sampler=bucketing(cuts)), print)
    with pytest.raises(preflight.InputError, match="for map-style datasets"):
        prepared(bucketing(cuts), Model(), seconds=len)


def test_a_step_that_trims_its_batches_is_refused(cuts):
    def filter_uneven_sized_batch(batch):
        return batch

    def compute_loss(batch):
        return filter_uneven_sized_batch(batch)

    loader = DataLoader(CutDataset(), batch_size=None, sampler=bucketing(cuts))
    with pytest.raises(preflight.InputError, match="would drop cuts"):
        preflight.prepare(loader, lambda batch: compute_loss(batch))
