"""Levels 1 and 2 against lhotse's own samplers."""

from bisect import bisect_left

import numpy as np
import pytest
from builders import Cost, MiB, cut_dict, cut_set, heavy_tailed, sentence, shape_of, spoken, stock_sampler, write
from hypothesis import given, settings
from hypothesis import strategies as st
from lhotse import CutSet
from lhotse.dataset.sampling.dynamic_bucketing import estimate_duration_buckets
from msgspec import structs

import preflight
from preflight.memory.profile import Device
from preflight.planning.lengths import estimate_bins
from preflight.report.paste import filter_code, sampler_call

COST = Cost()


def pasted_filter(plan, cuts):
    scope = {"cuts": cuts}
    exec(filter_code("cuts", plan.keep, plan.token_unit), scope)
    return scope["cuts"]


@pytest.fixture(scope="module")
def tailed():
    cuts = cut_set(spoken(heavy_tailed(2500)))
    return cuts, preflight.scan(cuts)


@pytest.mark.parametrize("level", ["flags", "arguments"])
@pytest.mark.parametrize(("ranks", "epochs"), [(1, 20), (2, 3), (4, 5)])
def test_stock_samplers_stay_in_budget_and_serve_the_hours(tailed, level, ranks, epochs):
    cuts, corpus = tailed
    plan = preflight.plan(corpus, COST.profile(), world_size=ranks)
    kept, chosen = pasted_filter(plan, cuts), getattr(plan, level)
    samplers = [stock_sampler(kept, chosen.settings, rank) for rank in range(ranks)]
    for epoch in range(epochs):
        batches = [batch for sampler in samplers for batch in sampler.set_epoch(epoch) or sampler]
        assert max(COST(shape_of(batch)) for batch in batches) <= chosen.forecast.peak_bytes <= plan.budget.usable_bytes
        served = sum(cut.duration for batch in batches for cut in batch)
        assert served >= (1 - chosen.forecast.lost_share - 1e-9) * plan.kept_seconds >= 0.9799 * plan.kept_seconds
    padded = sum(len(batch) * shape_of(batch).seconds for batch in batches)
    assert chosen.forecast.steps_per_epoch == pytest.approx(len(batches) / ranks, rel=0.08)
    assert chosen.forecast.padding_share == pytest.approx(1 - served / padded, abs=0.04)


def corner_order(kept, bins, corners):
    """Each bucket's shortest cuts, then its longest, then the rest."""
    buckets = {}
    for cut in sorted(kept, key=lambda cut: cut.duration):
        buckets.setdefault(bisect_left(bins, cut.duration), []).append(cut)
    sizes = {shape.seconds: shape.cuts for shape in corners}
    order = []
    for bucket in buckets.values():
        before = sizes.get(bucket[-1].duration, 1) - 1
        order += [*bucket[:before], bucket[-1], *bucket[before:-1]]
    return CutSet.from_cuts(order)


@pytest.mark.parametrize("level", ["flags", "arguments"])
def test_an_order_built_for_the_corner_reaches_it_and_fits(tailed, level):
    cuts, corpus = tailed
    plan = preflight.plan(corpus, COST.profile())
    kept, chosen = pasted_filter(plan, cuts), getattr(plan, level)
    bins = [float(edge) for edge in stock_sampler(kept, chosen.settings).duration_bins]
    order = corner_order(kept, bins, chosen.corners)
    shapes = [shape_of(batch) for batch in stock_sampler(order, chosen.settings, shuffle=False, duration_bins=bins)]
    assert {(s.cuts, s.seconds) for s in chosen.corners if s.cuts > 1} <= {(s.cuts, s.seconds) for s in shapes}
    assert max(map(COST, shapes)) <= plan.budget.usable_bytes


def test_one_more_second_of_max_duration_is_unsafe(tailed):
    plan = preflight.plan(tailed[1], COST.profile(2000 * MiB))
    more = structs.replace(plan.flags.settings, max_duration=plan.max_duration + 1)
    verdicts = [preflight.check(tailed[1], plan.profile, s, replay_epochs=0).safe for s in (plan.flags.settings, more)]
    assert verdicts == [True, False]


@settings(max_examples=25)
@given(st.integers(0, 999), st.integers(2, 300), st.integers(1, 8), st.sampled_from([24, 60, 256, 4000]), st.booleans())
def test_any_small_corpus_and_world_size(seed, count, ranks, mebibytes, ascending):
    durations = heavy_tailed(count, seed)
    cuts = cut_set(spoken(np.sort(durations) if ascending else durations, seed))
    plan = preflight.plan(preflight.scan(cuts), COST.profile(mebibytes * MiB), world_size=ranks)
    kept = pasted_filter(plan, cuts)
    assert len(kept) == plan.kept_cuts == count - sum(finding.count for finding in plan.dropped)
    for level in filter(None, (plan.flags, plan.arguments)):
        batches = [batch for rank in range(ranks) for batch in stock_sampler(kept, level.settings, rank, seed=seed)]
        assert max(COST(shape_of(batch)) for batch in batches) <= plan.budget.usable_bytes
        served = {cut.id.split("_dup")[0]: cut.duration for batch in batches for cut in batch}
        assert sum(served.values()) >= 0.9799 * plan.kept_seconds


@given(st.lists(st.floats(0.1, 99) | st.sampled_from([1.0, 10.0]), min_size=2, max_size=200), st.integers(2, 50))
def test_bins_equal_lhotse(durations, count):
    from types import SimpleNamespace

    count = min(count, len(durations))
    theirs = estimate_duration_buckets([SimpleNamespace(duration=seconds) for seconds in durations], count)
    assert list(estimate_bins(np.array(durations), count)) == theirs


def test_level_1_follows_a_sorted_manifest(tmp_path):
    path = write(tmp_path / "c.jsonl", spoken(np.sort(heavy_tailed(14_000, longest=30))))
    plan = preflight.plan(preflight.scan(path), COST.profile(1000 * MiB))
    sampler = stock_sampler(CutSet.from_file(path), plan.flags.settings)
    assert [shape.seconds for shape in plan.flags.corners[:-1]] == list(dict.fromkeys(sampler.duration_bins))


def test_the_pasted_sampler_runs(tailed):
    from lhotse.dataset import DynamicBucketingSampler

    plan = preflight.plan(tailed[1], COST.profile())
    scope = {"cuts": pasted_filter(plan, tailed[0]), "DynamicBucketingSampler": DynamicBucketingSampler}
    exec(sampler_call(plan.arguments.settings), scope)
    assert sum(map(len, scope["sampler"])) == plan.kept_cuts


def test_each_level_beats_the_one_before_and_nothing_is_dropped_by_habit(tailed):
    plan = preflight.plan(tailed[1], COST.profile(1000 * MiB))
    audio = [
        outlook.audio_per_step_seconds for outlook in (plan.flags.forecast, plan.arguments.forecast, plan.forecast)
    ]
    assert audio == sorted(audio) and plan.kept_cuts == 2500 and plan.max_cut_seconds > 60


@pytest.mark.parametrize("low", [None, 1.0])
def test_a_price_is_what_the_tighter_plan_gives(tailed, low):
    corpus = tailed[1]
    plan = preflight.plan(corpus, COST.profile(1000 * MiB))
    (price,) = (p for p in plan.prices if (p.min_cut_seconds, p.max_cut_seconds) == (low or plan.min_cut_seconds, 20))
    tight = preflight.plan(corpus, COST.profile(1000 * MiB), min_cut_seconds=low, max_cut_seconds=20)
    assert (price.lost_cuts, price.lost_seconds) == pytest.approx(
        (2500 - tight.kept_cuts, plan.kept_seconds - tight.kept_seconds)
    )
    assert price.flags_audio_per_step_seconds == pytest.approx(tight.flags.forecast.audio_per_step_seconds)
    assert price.sampler_audio_per_step_seconds == pytest.approx(tight.forecast.audio_per_step_seconds, rel=0.05)


def test_model_limits_drop_the_right_cuts_and_the_filter_agrees():
    odd = {
        "blip": (0.1, "a"),
        "speech": (40.0, sentence(300)),
        "wordy": (25.0, sentence(460)),
        "stutter": (1.0, "a" * 14),
    }
    cuts = cut_set([*spoken([2.0, 5.0, 28.0]), *(cut_dict(name, *sizes) for name, sizes in odd.items())])
    frames = preflight.FrameRule(offset=3, stride=4, count_repeats=True)
    limits = preflight.Limits(min_cut_seconds=0.2, max_cut_seconds=30, max_tokens=448, frames=frames, max_cuts=2)
    plan = preflight.plan(preflight.scan(cuts), COST.profile(limits=limits))
    assert {finding.kind: finding.ids for finding in plan.dropped} == {
        "too_short_for_model": ("blip",),
        "too_long_for_model": ("speech",),
        "too_many_tokens": ("wordy",),
        "too_few_frames": ("stutter",),
    }
    assert list(pasted_filter(plan, cuts).ids) == ["cut-0", "cut-1", "cut-2"]
    assert max(shape.cuts for shape in plan.corners) <= 2


def test_a_freak_transcript_is_dropped_without_the_longer_cuts():
    cuts = cut_set([*spoken(np.linspace(1, 20, 200)), cut_dict("freak", 8.0, "ab " * 9000)])
    plan = preflight.plan(preflight.scan(cuts), COST.profile(48 * MiB))
    assert [(finding.kind, finding.ids) for finding in plan.dropped] == [("cannot_fit", ("freak",))]
    assert len(pasted_filter(plan, cuts)) == 200


def test_a_limit_on_duration_alone_removes_cuts_that_are_too_long(tailed):
    plan = preflight.plan(tailed[1], COST.profile(40 * MiB))
    assert plan.dropped[0].kind == "cannot_fit" and plan.dropped[0].facts["sound_cuts"]
    assert (tailed[1].seconds <= plan.max_cut_seconds).sum() == plan.kept_cuts


@pytest.mark.parametrize("ranks", [1, 4])
def test_the_flags_hold_for_the_recipes_validation(ranks):
    from lhotse.dataset import DynamicBucketingSampler

    corpus, dev = (
        preflight.scan(cut_set(spoken(np.linspace(2, 10, 900)))),
        cut_set(spoken([*heavy_tailed(399, 3), 70.0])),
    )
    alone = preflight.plan(corpus, COST.profile(), world_size=ranks)
    plan = preflight.plan(corpus, COST.profile(), dev=preflight.scan(dev), world_size=ranks)
    assert plan.max_duration < alone.max_duration and plan.validation.kept_cuts == 400
    for rank in range(ranks):
        sampler = DynamicBucketingSampler(dev, max_duration=plan.max_duration, world_size=ranks, rank=rank)
        assert max(COST(shape_of(batch)) for batch in sampler) <= plan.validation.flags.forecast.peak_bytes <= 256 * MiB


def test_a_weighted_mix_is_planned_as_the_mix(tmp_path):
    from itertools import islice

    paths = [
        write(tmp_path / f"{n}.jsonl", spoken(d))
        for n, d in enumerate([np.linspace(1, 4, 900), np.linspace(9, 30, 100)])
    ]
    plan = preflight.plan(preflight.scan(paths, weights=[0.2, 0.8]), COST.profile())
    mix = CutSet.mux(*(CutSet.from_file(path).repeat() for path in paths), weights=[0.2, 0.8])
    sampler = stock_sampler(mix, plan.flags.settings)
    assert {shape.seconds for shape in plan.flags.corners} - {30.0} == set(sampler.duration_bins) - {30.0}
    assert max(COST(shape_of(batch)) for batch in islice(sampler, 300)) <= 256 * MiB
    audio = np.mean([sum(cut.duration for cut in batch) for batch in islice(plan.sampler(mix), 1000)])
    assert plan.forecast.audio_per_step_seconds == pytest.approx(audio, rel=0.15)


def test_every_deduction_is_shown(tailed):
    from preflight.memory.budget import LEAST_FRAGMENTATION

    card = Device(kind="cuda", name="card", total_bytes=8000 * MiB, others_bytes=1000 * MiB, context_bytes=500 * MiB)
    budget = preflight.plan(tailed[1], COST.profile(device=card, accumulation_steps=4), world_size=2).budget
    assert {item.kind: item.bytes for item in budget.deductions} == {
        "other_processes": 1000 * MiB,
        "cuda_context": 500 * MiB,
        "nccl": 1024 * MiB,
        "fragmentation": int(5476 * MiB * LEAST_FRAGMENTATION),
        "ddp_buckets": 2 * MiB,
        "accumulated_gradients": 2 * MiB,
    }
    assert budget.usable_bytes + sum(item.bytes for item in budget.deductions) == 8000 * MiB


def test_nothing_fits_says_the_fixed_cost(tailed):
    with pytest.raises(
        preflight.NothingFits, match=r"needs 12 MiB, and 10 MiB can be used.*weights 2.0 MiB.*would help"
    ):
        preflight.plan(tailed[1], COST.profile(), "10MiB")


def test_token_units_cannot_be_mixed(tailed, bpe_model):
    with pytest.raises(preflight.InputError, match="counts tokens as characters.*SentencePiece"):
        preflight.plan(preflight.scan(tailed[0], tokenizer=bpe_model), COST.profile())
