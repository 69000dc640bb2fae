"""Whether a plan, perhaps saved long ago, holds in the process that is about to train with it."""

import logging

import torch
from msgspec import structs

from preflight.errors import InputError, ProfileMismatch
from preflight.memory.budget import budget_for
from preflight.memory.profile import Profile
from preflight.planning.capacity import Capacity
from preflight.planning.plan import Plan
from preflight.probing import inventory
from preflight.probing.cuda_meter import allocator_in_use
from preflight.probing.snapshot import Snapshot
from preflight.probing.workload import Workload
from preflight.units import format_bytes

logger = logging.getLogger("preflight")


def capacity_here(plan: Plan, world_size: int, max_batch_seconds: float | None) -> Capacity:
    """The plan's capacity with this many ranks and this process's allocator. It is the same on every rank."""
    if max_batch_seconds is not None and not max_batch_seconds > 0:
        raise InputError(f"max_batch_seconds is {max_batch_seconds}, expected seconds above 0.")
    profile, allocator = plan.profile, plan.budget.allocator
    if profile.device.kind == "cpu" and torch.cuda.is_initialized() and torch.cuda.memory_allocated():
        profile.require_device("cuda", torch.__version__)
    if profile.device.kind == "cuda" and torch.cuda.is_available():
        profile.require_device("cuda", torch.__version__)
        allocator = allocator_in_use()
        if torch.cuda.is_initialized():  # asking earlier would start CUDA, which breaks forked workers
            _require_card(plan)
    budget = budget_for(profile.device, profile.model, plan.budget.card_bytes, world_size, allocator)
    if budget.usable_bytes < plan.budget.usable_bytes:
        message = "Batches are re-sized for %s: this run has %d ranks and the %s allocator."
        logger.info(message, format_bytes(budget.usable_bytes), world_size, allocator)
    usable = min(budget.usable_bytes, plan.budget.usable_bytes)
    return Capacity(profile, structs.replace(budget, usable_bytes=usable), max_batch_seconds)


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
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    if card.total_memory < 0.98 * plan.budget.card_bytes:
        raise ProfileMismatch(
            f"The plan is for a card of {format_bytes(plan.budget.card_bytes)}, and this {card.name} has "
            f"{format_bytes(card.total_memory)}. Plan again with that memory."
        )
