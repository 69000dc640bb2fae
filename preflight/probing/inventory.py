"""What a workload's state consists of."""

import hashlib
from collections.abc import Iterator

import torch

from preflight.memory.profile import Model
from preflight.probing.snapshot import Snapshot
from preflight.probing.workload import Workload

# Saved profiles hold a hash of a text with these, so the list and the text's form are part of their format.
_HASHED_LIMITS = """min_cut_seconds max_cut_seconds max_tokens max_cuts frames pads_to_seconds longest_factor
shortest_factor extra_seconds"""


def parameters(snapshot: Snapshot) -> list[torch.Tensor]:
    of_modules = (tensor for module in snapshot.modules for tensor in module.parameters(recurse=False))
    of_optimizers = (
        t for optimizer in snapshot.optimizers for group in optimizer.param_groups for t in group["params"]
    )
    unique = {id(tensor): tensor for tensor in (*of_modules, *of_optimizers)}
    return [tensor for tensor in unique.values() if not torch.nn.parameter.is_lazy(tensor)]


def weights(snapshot: Snapshot) -> list[torch.Tensor]:
    buffers = (tensor for module in snapshot.modules for tensor in module.buffers(recurse=False))
    return [*parameters(snapshot), *(tensor for tensor in buffers if not torch.nn.parameter.is_lazy(tensor))]


def optimizer_state(snapshot: Snapshot) -> list[torch.Tensor]:
    unique = {id(tensor): tensor for optimizer in snapshot.optimizers for tensor in _tensors(optimizer.state)}
    return list(unique.values())


def _tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def size_in_bytes(tensors: list[torch.Tensor], device: torch.device) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors if tensor.device == device)


def describe_model(workload: Workload, snapshot: Snapshot, device: torch.device) -> Model:
    """Call after a step, which finds the modules and optimizers that ``workload.state`` does not list."""
    tensors = parameters(snapshot)
    identity = (
        sorted((tuple(tensor.shape), str(tensor.dtype), tensor.requires_grad) for tensor in tensors),
        sorted({type(optimizer).__name__ for optimizer in snapshot.optimizers}),
        sorted((name, repr(value)) for name, value in workload.settings.items()),
        workload.accumulation_steps,
    )
    limits = ", ".join(f"{name}={getattr(workload.effective_limits, name)!r}" for name in _HASHED_LIMITS.split())
    text = f"{repr(identity)[:-1]}, Limits({limits}, trainer={workload.variant}))"
    wrapped = any(isinstance(module, torch.nn.parallel.DistributedDataParallel) for module in snapshot.modules)
    return Model(
        name=workload.name,
        fingerprint=hashlib.sha256(text.encode()).hexdigest()[:16],
        parameters=sum(tensor.numel() for tensor in tensors),
        weight_bytes=size_in_bytes(weights(snapshot), device),
        gradient_bytes=size_in_bytes([tensor for tensor in tensors if tensor.requires_grad], device),
        optimizer_bytes=size_in_bytes(optimizer_state(snapshot), device),
        accumulation_steps=workload.accumulation_steps,
        buckets_measured=wrapped and device.type == "cuda",  # the CPU meter does not see DDP's buckets
        is_stand_in=workload.is_stand_in,
        loaders=workload.loaders,
    )
