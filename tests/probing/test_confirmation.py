import math

import numpy as np
import pytest
import torch
from builders import Cost, MiB, cut_dict, cut_set, heavy_tailed, shape_of, spoken, stock_sampler
from msgspec import structs

import preflight
from benchmarks import jumps
from preflight.probing.fragmentation import needed_bytes

COST = Cost()
CUTS = cut_set(spoken(heavy_tailed(3000, longest=40)))
CORPUS = preflight.scan(CUTS)


def run(workload, corpus=CORPUS, **options):
    return preflight.run(corpus, workload, "cpu", 256 * MiB, progress=False, **options)


def recording(ran, scale=lambda shape: 1):
    return COST.workload(lambda shape: ran.append(shape) or scale(shape))


def padded(shape):
    return preflight.Shape(shape.cuts, 3 * math.ceil(shape.seconds / 3), 64 * math.ceil(shape.tokens / 64))


def padding_costs(shape):
    return (COST(padded(shape)) - COST.resident) / (COST(shape) - COST.resident)


@pytest.mark.parametrize("seed", range(8))
def test_no_batch_is_over_the_budget_whatever_the_jumps(seed, tmp_path):
    trial = jumps.trial(seed, tmp_path)
    assert trial.plan.confirmed and not trial.over_budget() and not trial.unproven()
    assert trial.plan.profile.steps <= 100 and trial.median_fill() > 0.5


def test_a_cut_that_ran_is_not_dropped_for_a_jump_just_above_it(tmp_path):
    trial = jumps.trial(96, tmp_path)  # pads to 16 cuts, 3 s and 128 tokens: nothing over 6 s fits
    assert trial.plan.confirmed and 5.8 < trial.plan.max_cut_seconds <= 6 and not trial.over_budget()


def test_lhotses_own_batches_are_below_one_that_ran():
    ran = []
    plan = run(recording(ran, padding_costs))
    fitted = [shape for shape in ran if COST(padded(shape)) <= 256 * MiB]
    kept = CUTS.filter(lambda cut: bool(plan.keep.allows(cut.duration, len(cut.supervisions[0].text)))).to_eager()
    for sampler in (plan.sampler(CUTS), *(stock_sampler(kept, s.settings) for s in (plan.flags, plan.arguments))):
        assert all(any(map(shape_of(batch).is_within, fitted)) for batch in sampler)


@pytest.mark.parametrize("sampler", ["bucketing", "simple"])
def test_a_verdict_is_confirmed_in_the_same_way(sampler):
    settings = preflight.SamplerSettings(sampler=sampler, max_duration=330)
    workload = COST.workload(padding_costs)
    verdict = preflight.check(CORPUS, workload, settings, "cpu", 256 * MiB, replay_epochs=0, progress=False)
    assert verdict.confirmed and not verdict.safe
    assert max(COST(padded(shape)) for shape in verdict.nearest.corners) <= 256 * MiB


def test_confirming_again_runs_everything_again_and_changes_nothing():
    ran = []
    workload = recording(ran)
    first = plan = run(workload)
    for _ in range(3):
        ran.clear()
        plan = preflight.confirm(plan, workload, progress=False)
        assert all(any(map(corner.is_within, ran)) for corner in plan.corners)
        assert (plan.buckets, plan.profile.steps) == (first.buckets, first.profile.steps)


def test_few_runs_cost_little_audio():
    corpus = preflight.scan(cut_set(spoken(heavy_tailed(20_000))))
    free, limited, few = (
        preflight.plan(corpus, structs.replace(COST.profile(), planned_runs=runs)) for runs in (1000, 32, 12)
    )
    assert len(few.buckets) <= 9 < len(limited.buckets) <= 24 < len(free.buckets)
    assert limited.forecast.audio_per_step_seconds > 0.97 * free.forecast.audio_per_step_seconds


@pytest.mark.parametrize(
    "message",
    [
        "cuFFT error: CUFFT_INTERNAL_ERROR",
        "Unable to find a valid cuDNN algorithm to run convolution",
        "GET was unable to find an engine to execute this computation",
        'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "../c10/cuda/CUDACachingAllocator.cpp":830',
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
def test_an_oom_under_another_name(message):
    def scale(shape):
        if COST(shape) > 200 * MiB:
            raise RuntimeError(message)
        return 1

    plan = run(COST.workload(scale), preflight.scan(CUTS.subset(first=600)))
    assert plan.confirmed and plan.profile.ooms and 140 * MiB < max(map(COST, plan.corners)) <= 200 * MiB


def test_a_broken_installation_is_not_an_oom():
    def step(shape):
        raise RuntimeError("GET was unable to find an engine to execute this computation")

    with pytest.raises(RuntimeError, match="engine"):
        run(preflight.Workload(step))


@pytest.mark.parametrize("error", [ImportError("no module"), OSError("disk"), KeyError("text"), NotImplementedError()])
def test_an_error_that_no_length_explains_drops_no_cut(error):
    def scale(shape):
        if shape.seconds < 1:
            raise error
        return 1

    with pytest.raises(type(error)):
        run(COST.workload(scale))


def test_an_error_that_does_not_repeat_is_no_limit():
    errors = [RuntimeError("a hiccup")]

    def scale(shape):
        if shape.seconds < 1 and errors:
            raise errors.pop()
        return 1

    with pytest.raises(RuntimeError, match="hiccup"):
        run(COST.workload(scale))


@pytest.mark.parametrize("in_dev", [False, True])
def test_the_most_tokens_are_found(in_dev):
    positions = torch.nn.Embedding(700 if in_dev else 300, 2)
    workload = COST.workload(lambda shape: positions(torch.arange(shape.tokens)) is None or 1)
    dev = preflight.scan(cut_set([*spoken(np.linspace(2, 9, 40)), cut_dict("wordy", 39.0, "ab" * 400)]))
    plan = run(workload, dev=dev if in_dev else None)
    assert plan.confirmed and plan.profile.limits.max_tokens == positions.num_embeddings
    found = next(found for found in (plan.validation or plan).dropped if found.kind == "too_many_tokens")
    assert found.count == ((dev if in_dev else CORPUS).tokens > positions.num_embeddings).sum()
    assert "IndexError" in plan.profile.notes[-1].facts["cause"]


def test_tokens_that_need_frames_are_not_taken_for_a_fixed_limit():
    def scale(shape):
        assert shape.tokens <= 16 * shape.seconds + 3, "too few frames"
        return 1

    with pytest.raises(preflight.InputError, match=r"Cut 'cut-\d+'.*FrameRule"):
        run(COST.workload(scale))


def test_the_allocator_needs_its_segments_in_use_and_the_new_one():
    segments = [
        {"address": 0, "total_size": 100, "blocks": [{"state": "active_allocated"}, {"state": "inactive"}]},
        {"address": 500, "total_size": 80, "blocks": [{"state": "inactive"}]},
    ]
    steps = [("segment_alloc", 200, 90), ("alloc", 200, 90), ("alloc", 510, 1), ("free_completed", 200, 90)]
    steps += [("segment_free", 200, 90), ("segment_alloc", 900, 300)]
    events = [dict(zip(("action", "addr", "size"), step)) for step in steps]
    assert list(needed_bytes(segments, events)) == [100 + 90, 100 + 80 + 300]
