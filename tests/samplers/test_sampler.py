import io
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from builders import Cost, MiB, cut_dict, cut_set, heavy_tailed, indexed, sentence, shape_of, spoken, write
from hypothesis import given, settings
from hypothesis import strategies as st
from lhotse import CutSet
from lhotse.dataset import DynamicBucketingSampler, IterableDatasetWrapper
from msgspec import structs

import preflight
from preflight.samplers import cut_sampler as sampler_module

COST = Cost()


def ids(batches):
    return [[cut.id for cut in batch] for batch in batches]


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    path = write(tmp_path_factory.mktemp("cuts") / "c.jsonl.gz", spoken(heavy_tailed(2000)))
    return CutSet.from_file(path), preflight.plan(preflight.scan(path), COST.profile())


@settings(max_examples=40)
@given(
    seed=st.integers(0, 999),
    count=st.sampled_from([1, 3, 40, 400]),
    ranks=st.integers(1, 8),
    mebibytes=st.sampled_from([30, 100, 2000]),
    order=st.sampled_from([1, -1, 0]),
    shuffle=st.booleans(),
)
def test_no_batch_over_budget_no_cut_lost_and_exact_resume(seed, count, ranks, mebibytes, order, shuffle):
    durations = heavy_tailed(count, seed)
    cuts = cut_set(spoken(np.sort(durations)[::order] if order else durations, seed))
    plan = preflight.plan(preflight.scan(cuts), COST.profile(mebibytes * MiB))
    budget = plan.budget.usable_bytes - (ranks > 1) * plan.profile.model.gradient_bytes

    def make(rank):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sampler_module, "MIN_BUFFER_CUTS", 1)  # so that the buffer is refilled
            return plan.sampler(cuts, shuffle=shuffle, seed=seed, world_size=ranks, rank=rank)

    samplers = [make(rank) for rank in range(ranks)]
    epoch = [list(sampler.set_epoch(2) or sampler) for sampler in samplers]
    assert len(set(map(len, epoch))) == 1
    assert max(COST(shape_of(batch)) for batches in epoch for batch in batches) <= budget
    served = Counter(cut.id for batches in epoch for batch in batches for cut in batch)
    trainable = {cut.id for cut in cuts if COST(shape_of([cut])) <= budget}
    assert {name for name in served if "_dup" not in name} == trainable
    assert set(served.values()) == {1} and len(served) < len(trainable) + ranks

    saver, done = iter(samplers[0]), seed % (len(epoch[0]) + 1)
    for _ in range(done):
        next(saver)
    state = saver.state_dict()
    for rank in range(ranks):
        resumed = make(rank)
        resumed.load_state_dict(state)
        resumed.set_epoch(2)  # as icefall does
        assert ids(resumed) == ids(epoch[rank][done:])
        assert ids(resumed.set_epoch(3) or resumed) == ids(samplers[rank].set_epoch(3) or samplers[rank])


def test_the_forecast_is_what_it_does(planned):
    cuts, plan = planned
    sampler = plan.sampler(cuts)
    batches = list(sampler)
    padded = sum(len(batch) * shape_of(batch).seconds for batch in batches)
    assert isinstance(sampler, DynamicBucketingSampler)
    assert len(batches) == plan.forecast.steps_per_epoch
    assert plan.forecast.padding_share == pytest.approx(1 - plan.kept_seconds / padded, abs=0.02)
    assert sampler.equivalent_max_duration == pytest.approx(padded / len(batches), rel=0.03)
    assert ids(batches) == ids(sampler) != ids(sampler.set_epoch(1) or sampler)


def test_it_streams(planned):
    from itertools import count

    read = count()
    endless = planned[0].repeat().filter(lambda cut: next(read) >= 0)
    sampler = planned[1].sampler(endless)
    next(iter(sampler))
    assert next(read) == sampler.buffer_size


def test_a_state_saved_twice_and_through_torch_resumes(planned):
    cuts, plan = planned
    whole, first, second, third = list(plan.sampler(cuts)), *(plan.sampler(cuts) for _ in range(3))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    next(iter(second))
    file = io.BytesIO()
    torch.save(second.state_dict(), file)
    third.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert ids(pickle.loads(pickle.dumps(third))) == ids(third) == ids(whole[2:])


@pytest.mark.parametrize("origin", ["stock", "larger card"])
def test_a_foreign_state_never_brings_its_limit(planned, caplog, origin, tmp_path):
    planned[0].to_file(tmp_path / "cuts.jsonl")
    cuts, plan = indexed(tmp_path / "cuts.jsonl"), planned[1]
    larger = preflight.plan(preflight.scan(cuts), plan.profile, "4GiB")
    other = DynamicBucketingSampler(cuts, max_duration=5000) if origin == "stock" else larger.sampler(cuts)
    other.set_epoch(4)
    next(iter(other))
    sampler = plan.sampler(cuts)
    sampler.load_state_dict(other.state_dict())
    batches = list(sampler)
    assert sampler.epoch == 4 and "starts over" in caplog.text
    assert max(COST(shape_of(batch)) for batch in batches) <= plan.budget.usable_bytes
    assert sum(map(len, batches)) == plan.kept_cuts


def test_unseen_cuts_are_served_if_they_fit_and_else_counted_and_logged(planned, caplog):
    cuts, plan = planned
    unseen = [
        ("long", 140.0, 900),
        ("huge", 900.0, 9000),
        ("wordy", 2.0, 900),
        ("nan", float("nan"), 5),
        ("blip", 0.1, 1),
    ]
    sampler = plan.sampler(cuts + cut_set(cut_dict(name, seconds, sentence(size)) for name, seconds, size in unseen))
    batches = list(sampler)
    assert {"long", "wordy", "blip"} <= {cut.id for batch in batches for cut in batch}
    assert max(COST(shape_of(batch)) for batch in batches) <= plan.budget.usable_bytes
    assert (sampler.skipped_cuts, sampler.skipped_seconds, sampler.diagnostics.discarded_cuts) == (2, 900.0, 2)
    assert "'huge'" in caplog.text and "skipped 2 cuts" in caplog.text


def test_one_long_transcript_does_not_shrink_its_bucket():
    cuts = spoken(np.linspace(4, 6, 3000))
    plain, spoiled = (
        preflight.plan(preflight.scan(cut_set(cuts + more)), COST.profile()).forecast.steps_per_epoch
        for more in ([], [cut_dict("essay", 5.0, sentence(3000))])
    )
    assert spoiled <= plain + 1


def test_batches_are_nearly_as_full_as_unpadded_ones(tmp_path):
    cuts = spoken(heavy_tailed(60_000))
    corpus = preflight.scan(write(tmp_path / "c.jsonl", cuts))
    plan = preflight.plan(corpus, structs.replace(COST.profile(), planned_runs=1000))  # as many buckets as pay
    seconds, tokens = corpus.seconds, corpus.tokens
    own = COST.audio * seconds + COST.attention * seconds**2 + (COST.text + COST.lattice * seconds) * tokens
    assert own.sum() / (256 * MiB - COST.resident) >= 0.9 * plan.forecast.steps_per_epoch
    assert len(preflight.plan(corpus.take(np.arange(300)), COST.profile()).buckets) <= 12 < len(plan.buckets)


def test_a_cap_on_audio(planned):
    cuts, plan = planned
    replanned = preflight.plan(preflight.scan(cuts), plan.profile, max_batch_seconds=150)
    for sampler in (plan.sampler(cuts, max_batch_seconds=150), replanned.sampler(cuts)):
        shapes = [shape_of(batch) for batch in sampler]
        assert 140 < max(shape.cuts * shape.seconds for shape in shapes) <= 150
        assert sum(shape.cuts for shape in shapes) == plan.kept_cuts


def test_filter_and_map_work_as_in_lhotse(planned):
    sampler = (
        planned[1].sampler(planned[0]).filter(lambda cut: cut.duration < 3).map(lambda batch: batch.pad(duration=3))
    )
    assert {cut.duration for batch in sampler for cut in batch} == {3}
    assert sampler.skipped_cuts == 0


class Ids(torch.utils.data.Dataset):
    def __getitem__(self, cuts):
        return [cut.id for cut in cuts]


def test_in_a_dataloader_and_inside_a_worker(planned):
    cuts, plan = planned
    expected = ids(plan.sampler(cuts))
    outside = torch.utils.data.DataLoader(Ids(), sampler=plan.sampler(cuts), batch_size=None, num_workers=1)
    inside = torch.utils.data.DataLoader(
        IterableDatasetWrapper(Ids(), plan.sampler(cuts)), batch_size=None, num_workers=1
    )
    assert list(outside) == list(inside) == expected


def test_it_finds_its_tokenizer_or_says_so(planned, bpe_model):
    corpus = preflight.scan(planned[0], tokenizer=bpe_model)
    plan = preflight.plan(corpus, COST.profile(unit=corpus.token_unit))
    assert len(list(plan.sampler(planned[0]))) == plan.forecast.steps_per_epoch
    with pytest.raises(preflight.InputError, match="same tokenizer"):
        plan.sampler(planned[0], tokenizer=str.split)
