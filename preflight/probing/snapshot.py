"""Putting everything that probing touches back as it was, in place and from host memory."""

import random
import signal
import threading
import types
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

_NOT_STATE = (type, types.ModuleType, types.FunctionType, types.MethodType, partial, DataLoader, Dataset, Sampler)


class Snapshot:
    """A ``state_dict`` would miss gradients, modes, counters and the absence of optimizer state, so this walks the
    objects themselves: modules, optimizers, containers, and the plain objects that those hold directly."""

    def __init__(self, device: torch.device) -> None:
        self._seen: dict[int, Any] = {}  # holds each object, so that its id is not reused
        self._undo: list[Callable[[], Any]] = [
            partial(random.setstate, random.getstate()),
            partial(np.random.set_state, np.random.get_state()),
            partial(torch.set_rng_state, torch.get_rng_state()),
            partial(torch.set_grad_enabled, torch.is_grad_enabled()),
        ]
        if device.type == "cuda":
            self._undo.append(partial(torch.cuda.set_rng_state, torch.cuda.get_rng_state(device), device))
        self.modules: list[torch.nn.Module] = []
        self.optimizers: list[torch.optim.Optimizer] = []

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._seen

    def add(self, value: Any, depth: int = 2) -> None:
        """``depth`` is how many plain objects deep to go; it keeps the walk out of loggers and data loaders."""
        if value is None or isinstance(value, (str, int, float, *_NOT_STATE)) or value in self:
            return
        if isinstance(value, torch.nn.Module | torch.optim.Optimizer):
            (self.modules if isinstance(value, torch.nn.Module) else self.optimizers).append(value)  # type: ignore[arg-type]
            depth = 2
        elif not depth and not isinstance(value, torch.Tensor | dict | list | tuple | set | deque | torch.Generator):
            return
        self._seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            self._add_tensor(value)
        elif isinstance(value, torch.Generator):
            self._undo.append(partial(value.set_state, value.get_state()))
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            self._undo.append(partial(value.setstate, value.getstate()))
        elif isinstance(value, np.random.RandomState):
            self._undo.append(partial(value.set_state, value.get_state()))
        elif isinstance(value, np.random.Generator):
            self._undo.append(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif isinstance(value, dict | list | set | deque | tuple):
            self._add_container(value, depth)
        elif isinstance(getattr(value, "__dict__", None), dict):
            self._add_container(vars(value), depth - 1)

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Change an attribute until the snapshot is restored."""
        self._undo.append(partial(setattr, owner, name, getattr(owner, name)))
        setattr(owner, name, value)

    def _add_container(self, container: Any, depth: int) -> None:
        items = list(container.items() if isinstance(container, dict) else container)
        if not isinstance(container, tuple):
            self._undo.append(partial(_refill, container, items))
        for item in items:
            self.add(item[1] if isinstance(container, dict) else item, depth)

    def _add_tensor(self, tensor: torch.Tensor) -> None:
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_inference():
            return
        original = tensor.detach()  # the same memory, even if the step points the tensor elsewhere
        self._undo.append(partial(_restore_tensor, tensor, original, original.to("cpu", copy=True)))
        if tensor.is_leaf and tensor.requires_grad:
            self._undo.append(partial(setattr, tensor, "grad", tensor.grad))
            self.add(tensor.grad)

    def restore(self) -> None:
        with _interrupts_deferred():
            while self._undo:
                self._undo.pop()()
        self._seen.clear()


def _refill(container: Any, items: list[Any]) -> None:
    current = container.items() if isinstance(container, dict) else ((item, item) for item in container)
    wanted = items if isinstance(container, dict) else [(item, item) for item in items]
    if len(container) == len(items) and all(a is c and b is d for (a, b), (c, d) in zip(current, wanted)):
        return
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(items)


def _restore_tensor(tensor: torch.Tensor, original: torch.Tensor, saved: torch.Tensor) -> None:
    if original.layout == torch.strided:
        # An expanded view cannot be written to, so a step has not changed it.
        if all(stride or size <= 1 for stride, size in zip(original.stride(), original.shape)):
            original.data.copy_(saved)
        if (tensor.data_ptr(), tensor.shape) != (original.data_ptr(), original.shape):
            tensor.data = original
    else:
        tensor.data = saved.to(original.device)


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """A second Ctrl-C must not leave the weights half restored."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield
        return
    received = []
    previous = signal.signal(signal.SIGINT, lambda *_: received.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if received:
        signal.raise_signal(signal.SIGINT)
