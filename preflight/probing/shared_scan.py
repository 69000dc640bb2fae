"""One scan between the ranks of a process group. Call these on every rank, outside ``ranks.together``."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar, cast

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
    signatures, keys = zip(*ranks.gather((signature, f"preflight/scanned/{uuid.uuid4()}")))
    if len(signatures) == 1 or any(other is None or other != signature for other in signatures):
        with ranks.together():
            return work()
    # In a collective, NCCL would wait at full CPU and give up after ten minutes.
    store = dist.distributed_c10d._get_default_store()
    message: list[tuple[Value | None, str]] = [(None, "")]
    if ranks.rank() == 0:
        try:
            message[0] = (work(), "")
        except BaseException as error:
            message[0] = (None, f"{type(error).__name__}: {error}")
            raise
        finally:
            store.set(keys[0], "done")
            dist.broadcast_object_list(message, 0)
    else:
        store.wait([keys[0]], LONGEST_SCAN)
        dist.broadcast_object_list(message, 0)
    result, failure = message[0]
    if failure:
        raise PreflightError(f"Rank 0 failed with {failure}")
    return cast(Value, result)
