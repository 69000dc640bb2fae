"""Room for small tensors in CUDA's cache, apart from the activations.

Gradients and optimizer state are made in the middle of a step. Among the activations they split the free memory into
pieces too small for the largest tensors, and the allocator has to free its cache and retry in step after step. It takes
the smallest free block that fits, so small blocks elsewhere draw them away.
"""

import gc
import weakref
from contextlib import suppress
from dataclasses import dataclass, field

import torch

from preflight.probing.allocator import asks_for_expandable_segments, busiest_gpu, plain_segments
from preflight.units import MiB

# torch's own sizes: a tensor between these two shares a segment with others, and a larger one gets its own.
SMALLEST_BYTES, SHARING_BYTES, SEGMENT_BYTES = 1 * MiB, 10 * MiB, 20 * MiB
WALL_BYTES = SMALLEST_BYTES + 512
LARGEST_GRADIENT_BYTES = 64 * MiB
BLOCKS_FOR_A_WEIGHT = 2  # its gradient, and a passing copy

# Shares of the GPU. The allocator takes free segments back when it needs the memory, but not gaps between walls.
FIRST_SEGMENTS_SHARE, LATER_SEGMENTS_SHARE, FITTED_SEGMENTS_SHARE = 0.11, 0.03, 0.08
GAPS_SHARE = 0.02  # with their walls; part of the budget's room for fragmentation


@dataclass
class _History:
    """Of this process, whose samplers for training and validation share one cache."""

    retries: int = 0
    renewals: int = 0
    steps: int = 0  # since the last renewal
    walls: list[torch.Tensor] = field(default_factory=list)

    def forget(self) -> None:
        self.renewals, self.walls = 0, []


_history = _History()


def before_epoch(card_bytes: int) -> None:
    """Like :func:`before_step`, it does nothing unless this process has started CUDA with expandable segments."""
    if not asks_for_expandable_segments() or _history.renewals:
        return
    device = busiest_gpu()
    plain = (s for s in torch.cuda.memory_snapshot() if s["device"] == device.index and not s.get("is_expandable"))
    if sum(s["total_size"] for s in plain if not s["allocated_size"]) < FIRST_SEGMENTS_SHARE * card_bytes / 2:
        torch.cuda.empty_cache()
        _leave_free(_segments(FIRST_SEGMENTS_SHARE * card_bytes), device)
    _history.retries = _retries(device)


def before_step(card_bytes: int, owner: object) -> None:
    """After a retry, leaves blocks of just the gradients' sizes, which no hole between activations can beat.

    :param owner: the walls between those blocks last as long as it does.
    """
    if not asks_for_expandable_segments():
        return
    device = busiest_gpu()
    _history.steps += 1
    if _history.renewals and _history.steps == 1:  # filling the emptied cache can itself cause a retry
        _history.retries = _retries(device)
    # Where nothing helps, renewing after every retry would double their cost, so it gets rarer.
    if _retries(device) <= _history.retries or _history.steps < _history.renewals:
        return
    reserved_bytes = torch.cuda.memory_reserved(device)
    torch.cuda.empty_cache()
    sizes = _gradient_sizes(device)
    sharing = [] if _history.walls else [size for size in sizes if size < SHARING_BYTES]
    fitted = _within([size for size in sizes if size >= SHARING_BYTES], FITTED_SEGMENTS_SHARE * card_bytes)
    gaps = _within(sharing, GAPS_SHARE * card_bytes, WALL_BYTES)
    _history.walls += _leave_free([*gaps, *fitted, *_segments(LATER_SEGMENTS_SHARE * card_bytes)], device)
    with suppress(torch.cuda.OutOfMemoryError):  # the rest goes back into the cache, as one block
        torch.empty(max(reserved_bytes - torch.cuda.memory_reserved(device), 0), dtype=torch.uint8, device=device)
    if not _history.renewals:
        weakref.finalize(owner, _history.forget)
    _history.retries, _history.renewals, _history.steps = _retries(device), _history.renewals + 1, 0


def _retries(device: torch.device) -> int:
    return int(torch.cuda.memory_stats_as_nested_dict(device)["num_alloc_retries"])


def _gradient_sizes(device: torch.device) -> list[int]:
    """A sampler is not given the model."""
    weights = (item for item in gc.get_objects() if type(item) is torch.nn.Parameter)
    sizes = (one.numel() * one.element_size() for one in weights if one.requires_grad and one.device == device)
    return sorted(size for size in sizes if SMALLEST_BYTES < size <= LARGEST_GRADIENT_BYTES)


def _within(sizes: list[int], room_bytes: float, extra_bytes: int = 0) -> list[int]:
    """Blocks for weights of these sizes; the same share of each size, if the room is not enough for all."""
    needed = sum(sizes) + len(sizes) * extra_bytes
    count = int(len(sizes) * min(BLOCKS_FOR_A_WEIGHT, room_bytes / max(needed, 1)))
    return [sizes[number * len(sizes) // count] for number in range(count)]


def _segments(room_bytes: float) -> list[int]:
    return [SEGMENT_BYTES] * int(room_bytes / SEGMENT_BYTES)


def _leave_free(sizes: list[int], device: torch.device) -> list[torch.Tensor]:
    """Returns the walls: the tensors that keep blocks in a shared segment from merging."""
    blocks, walls = [], []
    with plain_segments(), suppress(torch.cuda.OutOfMemoryError):
        for size in sizes:
            blocks.append(torch.empty(size, dtype=torch.uint8, device=device))
            if size < SHARING_BYTES:
                walls.append(torch.empty(WALL_BYTES, dtype=torch.uint8, device=device))
    return walls
