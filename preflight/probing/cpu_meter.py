"""Counts the bytes of live CPU tensors, and fails an allocation past the limit as a card would."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from preflight.memory.profile import Device
from preflight.probing.meter import Meter
from preflight.units import GiB, format_bytes

DEFAULT_BYTES = 1 * GiB  # filling all of the host's memory would take hours


class CpuMeter(Meter):
    """Sees every tensor that an operator reads or returns, but not the scratch memory inside an operator."""

    def __init__(self, memory_bytes: int | None) -> None:
        self.device = torch.device("cpu")
        self._limit = memory_bytes or DEFAULT_BYTES
        self._storages: dict[int, tuple[StorageWeakRef, int]] = {}
        self._bytes = 0  # includes storages freed since the last sweep
        self._failures = 0
        self._watching = False

    def describe(self) -> Device:
        return Device(kind="cpu", name="CPU", total_bytes=self._limit, torch_version=str(torch.__version__))

    @contextmanager
    def capped(self) -> Iterator[None]:
        yield

    @contextmanager
    def measuring(self) -> Iterator[None]:
        self.release()
        self.peak_bytes = self.live_bytes()
        self._watching = True
        with _Watcher(self):
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        watching, self._watching = self._watching, False
        try:
            yield
        finally:
            self._watching = watching

    def live_bytes(self) -> int:
        expired = torch.UntypedStorage._expired
        for address in [address for address in self._storages if expired(address)]:
            self._bytes -= self._storages.pop(address)[1]
        return self._bytes

    def release(self) -> None:
        with torch.enable_grad():  # a failed backward pass leaves its graph in the engine's queue until the next one
            (torch.ones((), requires_grad=True) * 1).backward()

    def failed_allocations(self) -> int:
        return self._failures

    def include(self, tensors: Iterable[Any]) -> None:
        for tensor in tensors:
            if isinstance(tensor, list | tuple):
                self.include(tensor)
            elif isinstance(tensor, torch.Tensor) and tensor.is_cpu:
                if tensor.layout == torch.strided:
                    self._count(tensor.untyped_storage())
                elif tensor.is_sparse:
                    self.include([tensor._indices(), tensor._values()])

    def _count(self, storage: torch.UntypedStorage) -> None:
        # The weak reference keeps the address from being reused.
        reference, before = self._storages.get(storage._cdata) or (StorageWeakRef(storage), 0)
        if (size := storage.nbytes()) != before or not before:
            self._storages[storage._cdata] = reference, size
            self._bytes += size - before

    def after_operator(self, values: Iterable[Any]) -> None:
        if not self._watching:
            return
        self.include(values)
        # Sweeping is the costly part, so a new peak is looked for only in steps of a thousandth.
        if self._bytes > min(self.peak_bytes + (self.peak_bytes >> 10), self._limit):
            live = self.live_bytes()
            if live > self._limit:
                self._failures += 1
                raise torch.cuda.OutOfMemoryError(
                    f"CPU out of memory: {format_bytes(live)} of tensors, and the limit is {format_bytes(self._limit)}"
                )
            self.peak_bytes = max(self.peak_bytes, live)


class _Watcher(TorchDispatchMode):
    def __init__(self, meter: CpuMeter) -> None:
        super().__init__()
        self._meter = meter

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._meter.after_operator((result, args))
        return result
