"""How much memory the default allocator holds beyond a model's tensors, when shapes change.

It can give a segment back only when all of it is free. So a step fails when the segments in use, plus a new one for a
tensor that fits in none of them, are more than the GPU has.
"""

import random
from bisect import bisect_right, insort
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from msgspec import structs

from preflight.memory.budget import UNMEASURED_FRAGMENTATION
from preflight.memory.curve import Curve
from preflight.memory.shape import Shape
from preflight.probing import ranks
from preflight.probing.allocator import allocator_in_use
from preflight.probing.prober import Prober

STEPS = 12
FIRST_FILL, LAST_FILL = 0.42, 0.56  # batches a little larger than every cached segment are the worst case
# A few steps can be lucky, so the largest tensor counts too: its segments are the ones that small tensors keep alive.
# docs/benchmarks.md has the runs at rising fill behind these.
LEAST_SHARE, WASTE_WEIGHT, LARGEST_TENSOR_WEIGHT = 0.15, 0.6, 1.5
_MOST_EVENTS = 2_000_000


def measure_fragmentation(prober: Prober, curve: Curve) -> float:
    """The share to leave free of the memory beside the weights and the optimizer's state."""
    budget = prober.budget()
    room_bytes = budget.usable_bytes + budget.fragmentation_bytes - curve.resident_bytes
    sizes = sorted({(run.shape.seconds, run.shape.tokens) for run in curve.measurements if run.shape.cuts > 1})
    sizes = sizes or [(run.shape.seconds, run.shape.tokens) for run in curve.measurements]
    most_cuts, device = curve.probed.max_cuts, prober.meter.device
    is_default, generator, waste, largest = allocator_in_use(device) == "default", random.Random(0), 0.0, 0.0
    for step in range(STEPS):
        seconds, tokens = generator.choice(sizes)
        fill = FIRST_FILL + (LAST_FILL - FIRST_FILL) * step / (STEPS - 1)
        cuts = int(curve.capacity(seconds, tokens, curve.resident_bytes + fill * room_bytes))
        shape = Shape(min(max(cuts, 1), most_cuts), seconds, tokens)
        with _recording(device) as trace:
            result = prober.run(shape)
        prober.raise_failure(result)
        peak = result.measurement.peak_bytes if result.ok else float(curve.mean_bytes(*structs.astuple(shape)))
        if is_default:  # another rank may have expandable segments
            tensors = max(peak - curve.resident_bytes, FIRST_FILL * room_bytes / 2)
            waste = max(waste, 1 - tensors / max(trace.needed_bytes - curve.resident_bytes, 1))
            largest = max(largest, trace.largest_tensor_bytes / tensors)
    by_largest = min(LEAST_SHARE + LARGEST_TENSOR_WEIGHT * largest, UNMEASURED_FRAGMENTATION)
    return max(ranks.gather(max(LEAST_SHARE + WASTE_WEIGHT * waste, by_largest)))


@dataclass
class _Trace:
    needed_bytes: int = 0
    largest_tensor_bytes: int = 0


@contextmanager
def _recording(device: torch.device) -> Iterator[_Trace]:
    """The trace is filled after the block."""
    memory = torch.cuda.memory
    segments = [segment for segment in torch.cuda.memory_snapshot() if segment["device"] == device.index]
    trace = _Trace()
    memory._record_memory_history(True, record_context=False, trace_alloc_max_entries=_MOST_EVENTS)  # type: ignore[arg-type]
    try:
        yield trace
        events = memory._snapshot()["device_traces"][device.index]
        trace.needed_bytes = max(needed_bytes(segments, events), default=0)
        trace.largest_tensor_bytes = max((event["size"] for event in events if event["action"] == "alloc"), default=0)
    finally:
        memory._record_memory_history(False)  # type: ignore[arg-type]


def needed_bytes(segments: Iterable[Mapping[str, Any]], events: Iterable[Mapping[str, Any]]) -> Iterator[int]:
    """Each time the allocator asked the driver for memory: the segments that were in use, and the new one."""
    sizes, blocks = {}, {}
    for segment in segments:
        sizes[segment["address"]] = segment["total_size"]
        blocks[segment["address"]] = sum(block["state"] != "inactive" for block in segment["blocks"])
    starts = sorted(sizes)
    in_use = sum(sizes[start] for start in starts if blocks[start])
    for event in events:
        action = event["action"]
        if action in ("segment_alloc", "oom"):
            yield in_use + event["size"]
        if action == "segment_alloc":
            sizes[event["addr"]], blocks[event["addr"]] = event["size"], 0
            insort(starts, event["addr"])
        elif action == "segment_free":
            starts.remove(event["addr"])
        elif action in ("alloc", "free_completed") and starts:
            start = starts[bisect_right(starts, event["addr"]) - 1]
            was_used = blocks[start] > 0
            blocks[start] += 1 if action == "alloc" else -1
            in_use += sizes[start] * ((blocks[start] > 0) - was_used)
