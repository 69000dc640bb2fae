"""Whether a plan, perhaps saved long ago, holds in the process that is about to train with it."""

import logging

import torch
from msgspec import structs

from preflight.errors import InputError, ProfileMismatch
from preflight.memory.allocator import EXPANDABLE_SETTING, Allocator
from preflight.memory.budget import budget_for
from preflight.memory.profile import Profile
from preflight.planning.capacity import Capacity
from preflight.planning.plan import Plan
from preflight.probing import inventory, ranks
from preflight.probing.allocator import busiest_gpu, prefer_expandable_segments
from preflight.probing.snapshot import Snapshot
from preflight.probing.workload import Workload
from preflight.units import format_bytes

logger = logging.getLogger("preflight")


def capacity_here(
    plan: Plan, world_size: int, max_batch_seconds: float | None, ranks_served: int | None = None
) -> Capacity:
    """The plan's capacity with this many ranks and this process's allocator. It is the same on every rank.

    Expandable segments are switched on where they can be.

    :param ranks_served: how many ranks share the sampler's batches, if not ``world_size``.
    """
    if max_batch_seconds is not None and not max_batch_seconds > 0:
        raise InputError(f"max_batch_seconds is {max_batch_seconds}, expected seconds above 0.")
    profile, allocator = plan.profile, None
    if profile.device.kind == "cpu" and torch.cuda.is_initialized() and torch.cuda.memory_allocated():
        profile.require_device("cuda", torch.__version__)
    if profile.device.kind == "cuda" and torch.cuda.is_available():
        profile.require_device("cuda", torch.__version__)
        allocator = _shared_allocator(plan, world_size if ranks_served is None else ranks_served)
        if torch.cuda.is_initialized():  # asking earlier would start CUDA, which breaks forked workers
            _require_card(plan)
    budget = budget_for(profile.device, profile.model, plan.budget.card_bytes, world_size, allocator)
    if budget.usable_bytes >= plan.budget.usable_bytes:
        return Capacity(profile, structs.replace(budget, usable_bytes=plan.budget.usable_bytes), max_batch_seconds)

    capacity = Capacity(profile, budget, max_batch_seconds)
    if _needs_more_room(plan, budget.allocator):
        if not all(capacity.by_memory(bucket.max_seconds, bucket.max_tokens) for bucket in plan.buckets):
            raise _other_allocator("its longest cuts would not fit")
        logger.warning(
            "This run has CUDA's default allocator, for which the plan has too little room. Batches shrink to fit %s, "
            "from %s. Planning again here, with this allocator, gives larger ones.",
            *map(format_bytes, (budget.usable_bytes, plan.budget.usable_bytes)),
        )
    else:
        logger.info(
            "Batches are re-sized for %s: this run has %d ranks.", format_bytes(budget.usable_bytes), world_size
        )
    return capacity


def _shared_allocator(plan: Plan, ranks_served: int) -> Allocator:
    """Ranks that sized their batches differently would serve some cuts twice and others never."""
    own = prefer_expandable_segments()
    if ranks_served == 1:
        return own
    if ranks.world_size() > 1 and torch.utils.data.get_worker_info() is None:
        return "default" if "default" in ranks.published("allocator", own) else own
    if _needs_more_room(plan, own):
        raise _other_allocator("outside a process group the ranks cannot agree on smaller batches")
    return own


def _needs_more_room(plan: Plan, allocator: Allocator) -> bool:
    device = plan.profile.device
    is_measured = plan.budget.allocator == "default" and device.fragmentation is not None
    return device.kind == "cuda" and allocator == "default" and not is_measured


def _other_allocator(cause: str) -> ProfileMismatch:
    return ProfileMismatch(
        f"The plan leaves too little room for CUDA's default allocator, which this run has, and {cause}. Allow "
        f"expandable segments ({EXPANDABLE_SETTING}), or calibrate and plan again as the run is set up."
    )


def require_workload(profile: Profile, workload: Workload) -> None:
    """Refuse a profile of another model, as far as that shows without running a step."""
    snapshot = Snapshot(torch.device("cpu"))
    for item in workload.state:
        snapshot.add(item)
    model = inventory.describe_model(workload, snapshot, torch.device("cpu"))
    if snapshot.modules and snapshot.optimizers:
        profile.require_model(model.fingerprint, model.name)
    elif model.name != profile.model.name:  # its parameters are found only by running it
        profile.require_model("", model.name)


def _require_card(plan: Plan) -> None:
    card = torch.cuda.get_device_properties(busiest_gpu())
    if card.total_memory < 0.98 * plan.budget.card_bytes:
        raise ProfileMismatch(
            f"The plan is for a card of {format_bytes(plan.budget.card_bytes)}, and this {card.name} has "
            f"{format_bytes(card.total_memory)}. Plan again with that memory."
        )
