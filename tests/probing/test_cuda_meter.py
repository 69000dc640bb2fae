"""The CUDA meter's own arithmetic, against made-up driver readings. scripts/gpu_checks.py tests it on a card."""

import os
from types import SimpleNamespace

import pynvml
import pytest
import torch
from builders import Cost, MiB, cut_set, spoken

import preflight
from preflight.memory.profile import Device, Holder
from preflight.probing import cuda_meter

GiB = 1024 * MiB
CARD = torch.device("cuda:0")


@pytest.fixture
def driver(monkeypatch):
    """A 32 GiB card on which this process has a context of 1 GiB and nothing else."""
    state = SimpleNamespace(fraction=1.0)
    readings = {
        "mem_get_info": (31 * GiB, 32 * GiB),
        "memory_reserved": 0,
        "get_device_name": "card",
        "get_allocator_backend": "native",
        "get_device_properties": SimpleNamespace(uuid="0", name="card", total_memory=32 * GiB),
        "current_device": 0,
        "memory_snapshot": [],
        "device": torch.no_grad(),
    }
    for name, value in readings.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: state.fraction, raising=False)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda f, _: setattr(state, "fraction", f))
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", lambda uuid: uuid)
    state.processes = [SimpleNamespace(pid=os.getpid(), usedGpuMemory=GiB)]
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda _: state.processes)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetGraphicsRunningProcesses", lambda _: [])
    monkeypatch.setattr(pynvml, "nvmlSystemGetProcessName", lambda pid: b"/usr/bin/Xorg")
    return state


def test_the_cap_leaves_room_for_the_context_and_is_lifted(driver):
    with cuda_meter.CudaMeter(CARD, 17 * GiB).capped():
        assert driver.fraction == 0.5
    assert driver.fraction == 1.0


def test_the_users_own_cap_is_the_cards_size(driver):
    driver.fraction = 0.25
    assert cuda_meter.CudaMeter(CARD, None).describe().memory_bytes == 8 * GiB


def test_a_size_from_the_box_is_accepted_and_a_larger_one_refused(driver):
    assert cuda_meter.CudaMeter(CARD, 33 * GiB).describe().memory_bytes == 32 * GiB
    with pytest.raises(preflight.InputError, match="larger card"):
        cuda_meter.CudaMeter(CARD, 40 * GiB)


def test_holders_are_named(driver):
    driver.processes = [
        SimpleNamespace(pid=os.getpid(), usedGpuMemory=600 * MiB),
        SimpleNamespace(pid=1, usedGpuMemory=None),
    ]
    device = cuda_meter.CudaMeter(CARD, None).describe()
    assert (device.holders, device.context_bytes, device.others_bytes) == (
        (Holder(1, "Xorg", 0),),
        600 * MiB,
        424 * MiB,
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"total_bytes": 80 * GiB}, "this card has 32"),
        ({"torch_version": "1.9.0"}, "torch 1.9.0"),
        ({"kind": "cpu"}, "on CPU"),
    ],
)
def test_a_sampler_refuses_a_plan_for_something_else(driver, monkeypatch, changes, message):
    for name in ("is_available", "is_initialized", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda: True)
    cuts = cut_set(spoken([2.0, 3.0]))
    device = Device(**{"kind": "cuda", "name": "card", "total_bytes": 32 * GiB} | changes)
    with pytest.raises(preflight.ProfileMismatch, match=message):
        preflight.plan(preflight.scan(cuts), Cost().profile(device=device)).sampler(cuts)
