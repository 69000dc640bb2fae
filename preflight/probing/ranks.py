"""Keeping the ranks of a process group in step, so that the tightest decides and a failure stops them all."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
import torch.distributed as dist

from preflight.errors import InputError, PreflightError

Value = TypeVar("Value")


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def gather(value: Value) -> list[Value]:
    """Every rank's value, on every rank."""
    values = [value] * world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def published(name: str, value: str) -> list[str]:
    """Every rank's value of a fact that does not change. It is no collective, so one rank may ask again alone."""
    store = dist.distributed_c10d._get_default_store()
    store.set(f"preflight/{name}/{rank()}", value)
    return [store.get(f"preflight/{name}/{number}").decode() for number in range(world_size())]


def require_same(value: object, what: str) -> None:
    if any(other != value for other in gather(value)):
        raise InputError(f"The ranks were given different {what}. Give each the whole corpus; the sampler splits it.")


@contextmanager
def together() -> Iterator[None]:
    """For work without collectives: if it fails on one rank, the others raise too instead of waiting for ever."""
    try:
        yield
    except Exception as error:
        gather(f"{type(error).__name__}: {error}")
        raise
    for number, failure in enumerate(gather("")):
        if failure:
            raise PreflightError(f"Rank {number} failed with {failure}")


def connect(device: torch.device) -> None:
    """NCCL allocates its buffers on first use, and they must be there when free memory is read."""
    if world_size() > 1 and device.type == "cuda" and "nccl" in dist.get_backend():
        dist.all_reduce(torch.zeros(1 << 23, device=device))
