"""The interface that the CUDA and CPU meters share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from preflight.errors import InputError
from preflight.memory.profile import Device

DeviceName = str | int | torch.device
NO_GPU = "Use --cpu to calibrate CPU training, or --profile FILE to plan from a profile that was saved on a GPU."


class Meter(ABC):
    device: torch.device
    peak_bytes = 0  # of the last measured block

    @abstractmethod
    def describe(self) -> Device: ...

    @abstractmethod
    def capped(self) -> AbstractContextManager[None]:
        """Hold the process to the memory that the user gave."""

    @abstractmethod
    def measuring(self) -> AbstractContextManager[None]:
        """Set ``peak_bytes`` to the most that was alive during the block."""

    @abstractmethod
    def live_bytes(self) -> int: ...

    @abstractmethod
    def failed_allocations(self) -> int:
        """A count that rises with each out-of-memory error, even one that the model catches."""

    def wanted_bytes(self) -> int | None:
        """If the last measured block failed in an allocator that fragments: its tensors then, and the one refused."""
        return None

    def include(self, tensors: Iterable[torch.Tensor]) -> None:  # noqa: B027
        """Count tensors that a step holds but may not touch."""

    def release(self) -> None:  # noqa: B027
        """Return cached memory to the device."""

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For preflight's own host copies, made in the middle of a step."""
        yield


def resolve_device(device: DeviceName) -> torch.device:
    try:
        chosen = torch.device(f"cuda:{device}" if isinstance(device, int) else device)
    except RuntimeError:
        chosen = torch.device("meta")
    if chosen.type == "cpu":
        return chosen
    if chosen.type != "cuda":
        raise InputError(f'device is {device!r}, expected "cpu" or a GPU such as "cuda:0".')
    if not torch.cuda.is_available():
        why = "this torch build has no CUDA" if torch.version.cuda is None else "torch sees no CUDA device"
        raise InputError(f"No GPU is available: {why}. {NO_GPU}")
    index = torch.cuda.current_device() if chosen.index is None else chosen.index
    if index >= torch.cuda.device_count():
        raise InputError(f"There is no GPU {index}: torch sees {torch.cuda.device_count()}, numbered from 0.")
    return torch.device("cuda", index)
