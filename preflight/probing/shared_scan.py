"""One scan between the ranks of a process group. Call these on every rank, outside ``ranks.together``."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar, cast

import torch
import torch.distributed as dist

from preflight.corpus.lazy import signature_of
from preflight.errors import PreflightError
from preflight.probing import ranks

Value = TypeVar("Value")

LONGEST_SCAN = timedelta(hours=24)


def scan_once(source: object, scan: Callable[[], Value]) -> Value:
    """``scan()``, from rank 0 alone where every rank was given the same ``source``."""
    if ranks.world_size() == 1:
        return scan()
    with ranks.together():
        signature = signature_of(source)
    return once(scan, signature)


def once(work: Callable[[], Value], signature: object) -> Value:
    """Rank 0's result on every rank if their signatures are equal and not None; otherwise each rank's own."""
    signatures = ranks.gather(signature)
    if len(signatures) == 1 or any(other is None or other != signature for other in signatures):
        with ranks.together():
            return work()
    # NCCL would wait at full CPU, give up after ten minutes, and pass the result through the GPU.
    group = dist.new_group(backend="gloo", timeout=LONGEST_SCAN)
    message: list[tuple[Value | None, str]] = [(None, "")]
    try:
        if ranks.rank() == 0:
            try:
                message[0] = (work(), "")
            except BaseException as error:
                message[0] = (None, f"{type(error).__name__}: {error}")
                raise
    finally:
        dist.broadcast_object_list(message, 0, group, torch.device("cpu"))
        dist.destroy_process_group(group)
    result, failure = message[0]
    if failure:
        raise PreflightError(f"Rank 0 failed with {failure}")
    return cast(Value, result)
