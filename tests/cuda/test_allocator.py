import gc
import logging
import os
from pathlib import Path

import pytest
import torch
from builders import shape_of
from cuda_jobs import MEMORY, OFF, Job, cuts, is_expandable, make_plan, train
from msgspec import structs

import preflight
from preflight.probing.allocator import prefer_expandable_segments

VARIABLE = "PYTORCH_CUDA_ALLOC_CONF"
VERSION_1 = Path(__file__).parents[1] / "saved/plan-v1-gpu.json"


@pytest.fixture(scope="module")
def plans(fresh, tmp_path_factory):
    paths = {name: tmp_path_factory.mktemp("plans") / "plan.json" for name in ("expandable_segments", "default")}
    fresh(make_plan, paths["expandable_segments"])
    fresh(make_plan, paths["default"], **OFF)
    return paths


def planned_sizes(path):
    return [bucket.batch_size for bucket in preflight.Plan.from_file(path).buckets] + [1]


def switch(start_cuda):
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("preflight").addHandler(handler)
    logging.getLogger("preflight").setLevel(logging.INFO)
    held = torch.ones(9, device="cuda") if start_cuda else None
    allocator = prefer_expandable_segments()
    assert torch.cuda.is_initialized() == (held is not None)
    return allocator, is_expandable(), " ".join(messages), os.environ.get(VARIABLE)


@pytest.mark.parametrize("start_cuda", [True, False])
def test_expandable_segments_are_switched_on_and_other_settings_stay(fresh, start_cuda):
    allocator, works, log, variable = fresh(switch, start_cuda, **{VARIABLE: "max_split_size_mb:512"})
    assert allocator == "expandable_segments" and works and "Switched on" in log
    assert variable == "max_split_size_mb:512,expandable_segments:True"


@pytest.mark.parametrize("variable", [VARIABLE, "PYTORCH_ALLOC_CONF"])
def test_the_user_can_keep_them_off(fresh, variable):
    assert fresh(switch, True, **{variable: "expandable_segments:False"})[:3] == ("default", False, "")


@pytest.mark.parametrize("start_cuda", [True, False])
def test_a_failed_try_is_undone(fresh, paper, start_cuda):
    allocator, works, log, variable = fresh(switch, start_cuda, PAPER_GPU_NO_MAPPING="1")
    assert (allocator, works, variable) == ("default", False, None) and "do not work here" in log


def test_a_plan_fills_the_gpu_in_a_new_process(fresh, plans):
    plan = preflight.Plan.from_file(plans["expandable_segments"])
    assert plan.confirmed and plan.profile.steps <= 100 and plan.profile.ooms <= 1
    assert plan.budget.allocator_setting == f"{VARIABLE}=expandable_segments:True"
    sizes, fill = fresh(train, plans["expandable_segments"])
    assert sizes == planned_sizes(plans["expandable_segments"]) and 0.88 < fill <= 0.93


def test_fragmentation_is_measured_apart_from_the_tensors(fresh, plans):
    plan, other = (preflight.Plan.from_file(plans[name]) for name in ("default", "expandable_segments"))
    assert plan.confirmed and plan.profile.steps <= 100 and plan.budget.allocator_setting is None
    assert 0.16 < plan.profile.device.fragmentation < 0.5 and plan.profile.train.noise < 0.001
    assert plan.profile.train.mean_bytes(8, 5.0, 70) == pytest.approx(other.profile.train.mean_bytes(8, 5.0, 70), 0.02)
    sizes, fill = fresh(train, plans["default"], **OFF)
    assert sizes == planned_sizes(plans["default"]) and fill > 0.5


def test_a_plan_shrinks_for_the_default_allocator_and_stays_for_the_other(fresh, plans):
    assert 0.4 < fresh(train, plans["expandable_segments"], **OFF)[1] < 0.55
    assert fresh(train, plans["default"])[0] == planned_sizes(plans["default"])


def version_1_room():
    from preflight.samplers.matching import capacity_here

    plan = preflight.Plan.from_file(VERSION_1)
    device = structs.replace(plan.profile.device, allocator="default", torch_version=str(torch.__version__))
    budget = structs.replace(plan.budget, allocator="default")
    plan = structs.replace(plan, profile=structs.replace(plan.profile, device=device), budget=budget)
    return capacity_here(plan, 1, None).budget.usable_bytes / budget.usable_bytes, is_expandable()


def test_a_version_1_plan_had_too_little_room_for_the_default_allocator(fresh, paper):
    assert fresh(version_1_room) == (1, True)
    assert 0.5 < fresh(version_1_room, **OFF)[0] < 0.62


def refusal(path, longest_cut):
    plan = preflight.Plan.from_file(path)
    if longest_cut:
        alone = structs.replace(plan.buckets[-1], max_seconds=0.9 * plan.buckets[-1].shape.cuts * 40.0, batch_size=1)
        plan = structs.replace(plan, buckets=(*plan.buckets, alone))
    with pytest.raises(preflight.ProfileMismatch) as caught:
        plan.sampler(cuts(), world_size=1 if longest_cut else 2, rank=0)
    return str(caught.value)


@pytest.mark.parametrize(("longest_cut", "cause"), [(True, "longest cuts"), (False, "ranks cannot agree")])
def test_a_plan_that_cannot_shrink_safely_is_refused(fresh, plans, longest_cut, cause):
    assert cause in fresh(refusal, plans["expandable_segments"], longest_cut, **OFF)


def served_on_rank(path, store, rank):
    torch.zeros(1, device="cuda")
    torch.distributed.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    plan = preflight.Plan.from_file(path)
    sampler = plan.sampler(cuts())
    if rank == 0:  # as for validation on one rank
        plan.sampler(cuts())
    served = [cut.id for batch in sampler for cut in batch]
    torch.distributed.barrier()
    return sampler.placement.sizes, served


def test_ranks_with_different_allocators_shrink_alike(processes, plans, tmp_path):
    path, store = plans["expandable_segments"], tmp_path / "store"
    first, second = processes((served_on_rank, path, store, 0, {}), (served_on_rank, path, store, 1, OFF))
    assert first[0] == second[0] and first[0][0] < 0.6 * planned_sizes(path)[0]
    assert len(set(first[1] + second[1])) == len(first[1] + second[1]) == preflight.Plan.from_file(path).kept_cuts


def checked(path, live):
    plan = preflight.Plan.from_file(path)
    model = Job().workload if live else plan.profile
    verdict = preflight.check(cuts(), model, plan.arguments.settings, "cuda:0", MEMORY, replay_epochs=0, progress=False)
    return verdict.worst.fits, verdict.budget.allocator, [note.kind for note in verdict.notes], is_expandable()


@pytest.mark.parametrize("live", [True, False])
def test_check_judges_the_allocator_as_it_is_and_offers_the_other(fresh, plans, live):
    fits, allocator, notes, switched = fresh(checked, plans["expandable_segments"], live)
    assert (fits, allocator, switched) == (False, "default", False) and notes[0].endswith("with_expandable_segments")
    if not live:
        on = {VARIABLE: "expandable_segments:True"}
        assert fresh(checked, plans["expandable_segments"], live, **on)[:2] == (True, "expandable_segments")


def confirmed_beside_holes(path):
    """Small tensors keep large segments alive, whose free parts are too small for the step's largest tensors."""
    job, plan, pins = Job(), preflight.Plan.from_file(path), []
    blocks = [torch.empty(64 << 20, dtype=torch.uint8, device="cuda") for _ in range(30)]
    while blocks:
        blocks.pop()
        pins.append(torch.empty(2 << 20, dtype=torch.uint8, device="cuda"))
        pins.append(torch.empty(62 << 20, dtype=torch.uint8, device="cuda"))
    pins = pins[::2]
    return preflight.confirm(plan, job.workload, corpus=preflight.scan(cuts()), progress=False)


def test_an_oom_with_much_unused_is_not_blamed_on_the_tensors(fresh, plans):
    before, after = preflight.Plan.from_file(plans["default"]), fresh(confirmed_beside_holes, plans["default"], **OFF)
    assert after.confirmed and after.profile.ooms > before.profile.ooms
    assert after.profile.device.fragmentation > before.profile.device.fragmentation
    assert not after.profile.train.failures and after.profile.train.noise < 0.03


def gradients_among_activations(path):
    job, sampler = Job(), preflight.Plan.from_file(path).sampler(cuts())
    for _ in range(2):
        job.step(shape_of(next(iter(sampler))))
    job.model(torch.randn(20, 1, 80_000, device="cuda")).mean().backward()
    plain = [segment for segment in torch.cuda.memory_snapshot() if not segment["is_expandable"]]
    large = [tensor.grad for tensor in job.model.parameters() if tensor.nbytes > 1 << 20]
    apart = [any(0 <= t.data_ptr() - s["address"] < s["total_size"] for s in plain) for t in large]
    return sum(apart) / len(apart), sum(segment["total_size"] for segment in plain) / MEMORY, is_expandable()


def test_a_sampler_keeps_gradients_apart_from_activations(fresh, plans):
    share_apart, share_of_gpu, expandable = fresh(gradients_among_activations, plans["expandable_segments"])
    assert share_apart > 0.9 and 0.09 < share_of_gpu < 0.12 and expandable


def steps_that_retry(path, as_rows):
    """In backward, each gradient lands in a hole between activations. Then one tensor needs all of their room."""
    from preflight.probing.prober import open_meter

    def block(megabytes):
        return torch.empty(megabytes << 20, dtype=torch.uint8, device="cuda")

    weights = [torch.nn.Parameter(torch.empty(3 << 18, device="cuda")) for _ in range(8)]
    plan, held, retried = preflight.Plan.from_file(path), torch.cuda.memory_allocated(), []
    sampler = plan.batch_sampler(preflight.scan(cuts())) if as_rows else plan.sampler(cuts())
    with open_meter("cuda:0", MEMORY).capped():
        for _ in zip(range(12), sampler):
            before = torch.cuda.memory_stats()["num_alloc_retries"]
            activations = []
            for _ in weights:
                activations += [block(200), block(64), block(40)]
                activations[-2] = None
                activations.append(block(60))
            gradients = [torch.empty_like(weight) for weight in weights]
            del activations
            block(2200)
            del gradients
            retried.append(torch.cuda.memory_stats()["num_alloc_retries"] > before)
    walls = torch.cuda.memory_allocated() - held
    del sampler
    gc.collect()
    return retried, walls / MEMORY, torch.cuda.memory_allocated() - held


def renewals_when_each_causes_a_retry(path):
    from preflight.probing.prober import open_meter

    sampler, emptied, empty_cache = preflight.Plan.from_file(path).sampler(cuts()), [], torch.cuda.empty_cache
    torch.zeros(1, device="cuda")
    with open_meter("cuda:0", MEMORY).capped():
        batches = iter(sampler)
        torch.cuda.empty_cache = lambda: emptied.append(step) or empty_cache()
        for step in range(20):
            next(batches)
            if step == 0 or step in emptied:
                with pytest.raises(torch.cuda.OutOfMemoryError):  # which comes after a retry
                    torch.empty(MEMORY, dtype=torch.uint8, device="cuda")
    return emptied


def test_a_retry_that_a_renewal_caused_starts_no_other(fresh, plans):
    assert fresh(renewals_when_each_causes_a_retry, plans["expandable_segments"]) == [1]


@pytest.mark.parametrize("as_rows", [False, True])
def test_after_a_retry_gradients_get_blocks_of_their_own(fresh, plans, as_rows):
    retried, walls_share, left_bytes = fresh(steps_that_retry, plans["expandable_segments"], as_rows)
    assert retried == [True] + [False] * 11
    assert 0 < walls_share < 0.01 and left_bytes == 0
