"""Holding, while a validation step is measured, the memory that training will hold while it validates."""

from collections.abc import Callable, Iterable
from weakref import WeakKeyDictionary

import torch

from preflight.memory.profile import Profile
from preflight.probing.inventory import size_in_bytes

ADAM_COPIES = 2

# What each model's training holds beside its weights. The optimizer has no state until its first real step.
_measured: WeakKeyDictionary[torch.nn.Module, int] = WeakKeyDictionary()


class Watched:
    """A step that notes the modules which run in its first call."""

    def __init__(self, step: Callable[[object], object], state: Iterable[object]) -> None:
        self._step = step
        self.modules = {item: None for item in state if isinstance(item, torch.nn.Module)}
        self._has_run = False

    def __call__(self, batch: object) -> None:
        if self._has_run:
            self._step(batch)
            return
        self._has_run = True
        hook = torch.nn.modules.module.register_module_forward_pre_hook(
            lambda module, _: self.modules.setdefault(module)
        )
        try:
            self._step(batch)
        finally:
            hook.remove()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        pass

    def remember(self, profile: Profile) -> None:
        held = profile.train.resident_bytes + profile.model.gradient_bytes
        for module in self.modules:
            if next(module.parameters(), None) is not None:
                _measured[module] = held


class BesideTraining(Watched):
    """A validation step. From its second call on, a spare tensor stands for the gradients and optimizer state."""

    def __init__(self, step: Callable[[object], object], state: Iterable[object], device: torch.device) -> None:
        super().__init__(step, state)
        self._device = device
        self._optimizers = [item for item in state if isinstance(item, torch.optim.Optimizer)]
        self._spare: torch.Tensor | None = None

    def __call__(self, batch: object) -> None:
        if self._has_run and self._spare is None:
            self._spare = torch.empty(max(self._missing_bytes(), 0), dtype=torch.uint8, device=self._device)
        if self._spare is not None:
            self._spare.view(-1)  # the CPU meter counts a tensor once an operator has touched it
        super().__call__(batch)

    def __exit__(self, *exception: object) -> None:
        self._spare = None

    def _missing_bytes(self) -> int:
        weights: list[torch.Tensor] = list({tensor: None for module in self.modules for tensor in module.parameters()})
        if held := max((_measured.get(module, 0) for module in self.modules), default=0):
            is_cuda = self._device.type == "cuda"
            return held - (
                torch.cuda.memory_allocated(self._device) if is_cuda else size_in_bytes(weights, self._device)
            )
        trained = [tensor for tensor in weights if tensor.requires_grad]
        gradients = size_in_bytes([tensor for tensor in trained if tensor.grad is None], self._device)
        has_state = any(optimizer.state for optimizer in self._optimizers)
        return gradients + (0 if has_state else ADAM_COPIES * size_in_bytes(trained, self._device))
