"""Which allocator this process has, and switching it to expandable segments.

On changing shapes the default allocator can fail with half of the GPU reserved and unused.
"""

import logging
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from preflight.memory.allocator import (
    VARIABLES,
    Allocator,
    environment_settings,
    expandable_choice,
    has_expandable_segments,
    requested_allocator,
)

logger = logging.getLogger("preflight")

_TRIAL_BYTES = 2 << 20
_TRIAL_ELSEWHERE = f"""
import sys, torch
held = torch.empty({_TRIAL_BYTES}, dtype=torch.uint8, device=f"cuda:{{sys.argv[1]}}")
sys.exit(not any(segment.get("is_expandable") for segment in torch.cuda.memory_snapshot()))
"""


def allocator_in_use(device: torch.device) -> Allocator:
    """Changes no setting. Asking for expandable segments is not enough: some platforms ignore the request."""
    return "expandable_segments" if expandable_choice(_settings()) and _maps_segments(device) else "default"


def prefer_expandable_segments(device: torch.device | None = None) -> Allocator:
    """Switch them on, unless the user has turned them off or they do not work here. Returns the allocator in use.

    >>> allocator = prefer_expandable_segments() if torch.cuda.is_available() else "default"

    :param device: default: the GPU on which this process holds the most. CUDA is then not started, if it has not been.
    """
    if torch.utils.data.get_worker_info() is not None:  # the memory is the parent's, and so is the choice
        return requested_allocator()
    before = _settings()
    if False in (expandable_choice(before), expandable_choice(environment_settings())):
        return allocator_in_use(device or busiest_gpu()) if torch.cuda.is_initialized() else "default"
    if not has_expandable_segments(torch.__version__) or torch.cuda.get_allocator_backend() != "native":
        return "default"

    # A setting that is left out goes back to its default, so the user's others are given again.
    wanted = _with_expandable(before, True)
    if device is not None or torch.cuda.is_initialized():
        _apply(wanted)
        works = _maps_segments(device or busiest_gpu())
    else:
        works = _works_in_another_process()
    _apply(wanted if works else _with_expandable(before, False))
    if not works:
        logger.warning("Expandable segments do not work here, so batches must leave more room for fragmentation.")
        return "default"
    if not expandable_choice(before):
        logger.info(
            "Switched on CUDA's expandable segments. To keep them off: %s=expandable_segments:False", VARIABLES[0]
        )
    os.environ[VARIABLES[0]] = wanted  # for a training process that this one starts
    return "expandable_segments"


def asks_for_expandable_segments() -> bool:
    """Whether this process has started CUDA, and has them switched on. Cheap enough for every step."""
    return torch.cuda.is_initialized() and bool(expandable_choice(_settings()))


@contextmanager
def plain_segments() -> Iterator[None]:
    """New segments are not expandable inside this block."""
    settings = _settings()
    _apply(_with_expandable(settings, False))
    try:
        yield
    finally:
        _apply(settings)


def busiest_gpu() -> torch.device:
    """A script can put its model on a GPU without making that the current one."""
    current = torch.cuda.current_device()

    def weight(index: int) -> tuple[int, bool]:  # memory_reserved takes many times longer
        return torch.cuda.memory_stats_as_nested_dict(index)["reserved_bytes"]["all"]["current"], index == current

    return torch.device("cuda", max(range(torch.cuda.device_count()), key=weight))


def _settings() -> str:
    read = getattr(torch._C, "_accelerator_getAllocatorSettings", None)  # also knows what was set at run time
    return read() if read else _applied[-1] if _applied else environment_settings()


_applied: list[str] = []


def _apply(settings: str) -> None:
    (getattr(torch._C, "_accelerator_setAllocatorSettings", None) or torch.cuda.memory._set_allocator_settings)(
        settings
    )
    _applied[:] = [settings]


def _with_expandable(settings: str, chosen: bool) -> str:
    others = re.sub(r"expandable_segments:\w+,?", "", settings.replace(" ", "")).strip(",")
    return ",".join(filter(None, [others, f"expandable_segments:{chosen}"]))


def _maps_segments(device: torch.device) -> bool:
    def found() -> bool:
        return any(segment.get("is_expandable") for segment in torch.cuda.memory_snapshot())

    if torch.cuda.is_initialized() and found():
        return True
    try:
        with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device)):  # a stream has its own segments
            torch.cuda.empty_cache()
            torch.empty(_TRIAL_BYTES, dtype=torch.uint8, device=device)
            return found()
    except RuntimeError:
        return False
    finally:
        torch.cuda.empty_cache()


@cache
def _works_in_another_process() -> bool:
    """Starting CUDA here would break a later fork, and could put every rank's context on the first GPU."""
    index = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
    environment = os.environ | {VARIABLES[0]: "expandable_segments:True"}
    command = [sys.executable, "-c", _TRIAL_ELSEWHERE, str(index)]
    return subprocess.run(command, env=environment, capture_output=True).returncode == 0
