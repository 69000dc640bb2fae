"""Reads PyTorch's CUDA allocator, and finds out who else holds the card."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property

import torch

from preflight.errors import InputError
from preflight.memory.profile import Device, Holder
from preflight.probing.allocator import allocator_in_use
from preflight.probing.meter import Meter
from preflight.units import GiB, format_bytes

# Where the driver does not say which process is this one, as in a container, this much counts as our own context.
USUAL_CONTEXT_BYTES = 1 * GiB


# What each GPU's tensors came to at its last failed allocation, that one included.
_wanted_bytes: dict[int, int] = {}


@cache  # an observer cannot be removed
def _watch_failures() -> None:
    def note(index: int, size: int, *_: int) -> None:
        _wanted_bytes[index] = max(_wanted_bytes.get(index, 0), torch.cuda.memory_allocated(index) + size)

    torch._C._cuda_attach_out_of_memory_observer(note)  # type: ignore[attr-defined]


class CudaMeter(Meter):
    def __init__(self, device: torch.device, memory_bytes: int | None) -> None:
        self.device, self._memory = device, memory_bytes
        total = torch.cuda.mem_get_info(device)[1]
        # A card sold as 24 GiB offers a few percent less.
        if memory_bytes is not None and total < memory_bytes <= 1.07 * total:
            self._memory = total
        if self._memory is not None and self._memory > total:
            raise InputError(
                f"memory is {format_bytes(self._memory)}, but {device} has {format_bytes(total)}. To plan for a "
                "larger card, calibrate without it, save the profile, and plan from that with the larger size."
            )
        if (fraction := _memory_fraction(device)) < 1:  # the user has capped the process already
            self._memory = min(self._memory or total, int(fraction * total))
        if torch.cuda.get_allocator_backend() != "native":
            raise InputError(
                "preflight measures PyTorch's native allocator. Remove backend: from PYTORCH_CUDA_ALLOC_CONF."
            )

    @cached_property
    def _is_default(self) -> bool:
        return allocator_in_use(self.device) == "default"

    def describe(self) -> Device:
        allocator = allocator_in_use(self.device)
        free, total = torch.cuda.mem_get_info(self.device)
        reserved = torch.cuda.memory_reserved(self.device)
        outside = max(total - free - reserved, 0)
        processes = _processes(self.device)
        own = next((process for process in processes if process.pid == os.getpid()), None)
        if own is None and processes:  # in another pid namespace: ours is the entry just above our size
            near = [process for process in processes if 0 < process.bytes - reserved < 4 * USUAL_CONTEXT_BYTES]
            own = near[-1] if near else None
        holders = tuple(process for process in processes if process is not own)
        context = own.bytes - reserved if own and 0 < own.bytes - reserved <= outside else USUAL_CONTEXT_BYTES
        if not holders and outside - context < USUAL_CONTEXT_BYTES // 2:  # the driver's own, not another process
            context = outside
        context = min(context, outside)
        return Device(
            kind="cuda",
            name=torch.cuda.get_device_name(self.device),
            index=self.device.index,
            total_bytes=total,
            memory_bytes=self._memory,
            others_bytes=outside - context,
            holders=holders,
            context_bytes=context,
            allocator=allocator,
            torch_version=str(torch.__version__),
        )

    @contextmanager
    def capped(self) -> Iterator[None]:
        with torch.cuda.device(self.device):
            if self._memory is None:
                yield
                return
            device = self.describe()
            before = _memory_fraction(self.device)
            self.release()  # the cap is checked only when the allocator asks the driver for more
            fraction = max(self._memory - device.context_bytes, 1) / device.total_bytes
            torch.cuda.set_per_process_memory_fraction(min(fraction, before), self.device)
            try:
                yield
            finally:
                torch.cuda.set_per_process_memory_fraction(before, self.device)

    @contextmanager
    def measuring(self) -> Iterator[None]:
        torch.cuda.synchronize(self.device)
        torch.cuda.reset_peak_memory_stats(self.device)
        _watch_failures()
        _wanted_bytes.pop(self.device.index, None)
        yield
        torch.cuda.synchronize(self.device)
        # What the default allocator adds to a tensor depends on its cache, and is counted as fragmentation.
        statistics = torch.cuda.memory_stats(self.device)
        allocated = statistics["allocated_bytes.all.peak"]
        self.peak_bytes = statistics.get("requested_bytes.all.peak", allocated) if self._is_default else allocated

    def live_bytes(self) -> int:
        return torch.cuda.memory_allocated(self.device)

    def failed_allocations(self) -> int:
        return torch.cuda.memory_stats(self.device).get("num_ooms", 0)

    def wanted_bytes(self) -> int | None:
        return _wanted_bytes.get(self.device.index)

    def release(self) -> None:
        with suppress(RuntimeError):  # after a device-side assert, the step's own error is the one to show
            torch.cuda.empty_cache()


def _memory_fraction(device: torch.device) -> float:
    read = getattr(torch.cuda, "get_per_process_memory_fraction", None)  # since torch 2.6
    return float(read(device)) if read else 1.0


def _processes(device: torch.device) -> list[Holder]:
    """Those that the driver lists on this card, largest first; none where it cannot be asked."""
    import pynvml

    try:
        pynvml.nvmlInit()
        uuid = getattr(torch.cuda.get_device_properties(device), "uuid", None)
        if uuid is not None:
            handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        else:
            handle = pynvml.nvmlDeviceGetHandleByIndex(torch.cuda._get_nvml_device_index(device))
        listed = pynvml.nvmlDeviceGetComputeRunningProcesses(handle) + pynvml.nvmlDeviceGetGraphicsRunningProcesses(
            handle
        )
    except (pynvml.NVMLError, AttributeError):
        return []
    found = {}
    for process in listed:
        name = "unknown"
        with suppress(pynvml.NVMLError):
            name = os.path.basename(os.fsdecode(pynvml.nvmlSystemGetProcessName(process.pid)))
        found[process.pid] = Holder(process.pid, name, process.usedGpuMemory or 0)
    return sorted(found.values(), key=lambda holder: -holder.bytes)
