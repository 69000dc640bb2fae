import contextlib
import copy
import os

import pytest
import torch
from builders import Cost, cut_set, spoken
from cuda_jobs import GiB, Job, cuts

import preflight
from preflight.memory.profile import Device, Holder
from preflight.probing.prober import open_meter


def allocate(size):
    return torch.empty(int(size), dtype=torch.uint8, device="cuda")


def peak_and_cap():
    meter = open_meter("cuda:0", 3 * GiB)
    room = 3 * GiB - meter.describe().context_bytes
    with meter.capped():
        with meter.measuring():
            allocate(0.9 * room)
        assert meter.peak_bytes == pytest.approx(0.9 * room, rel=0.01)
        with pytest.raises(torch.cuda.OutOfMemoryError), meter.measuring():
            allocate(1.05 * room)
        assert meter.failed_allocations() == 1 and meter.wanted_bytes() == pytest.approx(1.05 * room, rel=0.01)
    return allocate(1.05 * room).numel() > room


def test_the_cap_leaves_room_for_the_context_and_is_lifted(fresh):
    assert fresh(peak_and_cap)


def sizes():
    total = torch.cuda.mem_get_info()[1]
    with pytest.raises(preflight.InputError, match="larger"):
        open_meter("cuda:0", int(1.2 * total))
    as_sold = open_meter("cuda:0", int(1.03 * total)).describe().memory_bytes
    torch.cuda.set_per_process_memory_fraction(0.25)
    return as_sold / total, open_meter("cuda:0", None).describe().memory_bytes / total


def test_the_size_on_the_box_and_the_users_own_cap(fresh):
    assert fresh(sizes) == pytest.approx((1, 0.25))


def described():
    return open_meter("cuda:0", None).describe(), os.getpid()


def test_this_process_is_not_among_the_others(fresh):
    device, pid = fresh(described)
    assert pid not in [holder.pid for holder in device.holders] and 0 < device.context_bytes < 2 * GiB


def test_another_process_is_named(fresh, paper):
    device, _ = fresh(described, PAPER_GPU_OTHERS_GIB="3", PAPER_GPU_CONTEXT_GIB="0.75")
    assert device.holders == (Holder(4194000, "other-job", 3 * GiB),)
    assert (device.others_bytes, device.context_bytes) == (3 * GiB, 0.75 * GiB)


def refuse(changes, message):
    held, few = allocate(1), cut_set(spoken([2.0, 3.0]))
    device = Device(**{"kind": "cuda", "name": "GPU", "total_bytes": 2 * GiB} | changes)
    with pytest.raises(preflight.ProfileMismatch, match=message):
        preflight.plan(preflight.scan(few), Cost().profile(device=device)).sampler(few)
    return held.is_cuda


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"total_bytes": 999 * GiB}, "of 999"),
        ({"torch_version": "1.9.0"}, "torch 1.9.0"),
        ({"kind": "cpu"}, "on CPU"),
    ],
)
def test_a_sampler_refuses_a_plan_for_something_else(fresh, changes, message):
    assert fresh(refuse, changes, message)


def swallowing_plan():
    def step(shape):
        allocate(shape.cuts * shape.seconds * 2**20)
        if shape.cuts * shape.seconds > 1000:
            with contextlib.suppress(Exception):
                allocate(8 * GiB)

    return preflight.run(cuts(), preflight.Workload(step), "cuda:0", 3 * GiB, progress=False)


def test_an_oom_that_the_model_swallows_counts(fresh):
    plan = fresh(swallowing_plan)
    assert plan.confirmed and 600 < max(shape.cuts * shape.seconds for shape in plan.corners) <= 1000


def state_around_a_run():
    job = Job()
    job.step(preflight.Shape(2, 3.0))

    def state():
        # The paper GPU keeps the values of small tensors only.
        small = [tensor.detach() for tensor in job.model.parameters() if tensor.numel() <= 4096]
        moments = [entry["exp_avg"] for entry in job.optimizer.state.values() if entry["exp_avg"].numel() <= 4096]
        return copy.deepcopy((small, moments, torch.cuda.get_rng_state(), torch.cuda.memory_allocated() >> 26))

    before = state()
    preflight.calibrate(job.workload, preflight.scan(cuts()), "cuda:0", 3 * GiB, progress=False)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    return len(before[1])


def test_state_is_as_before(fresh):
    assert fresh(state_around_a_run) > 0
