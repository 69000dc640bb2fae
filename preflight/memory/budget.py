"""From the size of the card to the bytes that a step may use."""

from msgspec import Struct, structs

from preflight.errors import InputError
from preflight.memory.allocator import EXPANDABLE_SETTING, Allocator
from preflight.memory.profile import Device, Holder, Model, Profile
from preflight.memory.shape import Count, PositiveCount
from preflight.units import GiB, parse_bytes

# docs/bound.md has the runs behind these two.
LEAST_FRAGMENTATION = 0.07  # of the memory left to the allocator
UNMEASURED_FRAGMENTATION = 0.5  # under the default allocator, of the memory beside the weights and optimizer state
NCCL_BYTES = 1 * GiB  # allowed for when calibration ran outside a process group


class Deduction(Struct, frozen=True):
    kind: str
    bytes: Count


class Budget(Struct, frozen=True, kw_only=True):
    card_bytes: PositiveCount
    deductions: tuple[Deduction, ...]
    usable_bytes: int  # for all the tensors of a step, weights and optimizer state included
    world_size: PositiveCount
    allocator: Allocator
    holders: tuple[Holder, ...] = ()

    @property
    def allocator_setting(self) -> str | None:
        """The environment variable that training needs, where none of preflight's samplers is there to set it."""
        return EXPANDABLE_SETTING if self.allocator == "expandable_segments" else None

    @property
    def fragmentation_bytes(self) -> int:
        return sum(item.bytes for item in self.deductions if item.kind == "fragmentation")

    @property
    def is_shared(self) -> bool:
        """Whether other processes hold a part of the GPU."""
        return any(item.kind == "other_processes" for item in self.deductions)


def under_allocator(profile: Profile, allocator: Allocator) -> Profile:
    """The same measurements, for a run that has this allocator."""
    device = profile.device
    if device.kind != "cuda" or allocator == device.allocator:
        return profile
    return structs.replace(profile, device=structs.replace(device, allocator=allocator, fragmentation=None))


def budget_for(
    device: Device,
    model: Model,
    memory: str | int | None = None,
    world_size: int | None = None,
    allocator: Allocator | None = None,
) -> Budget:
    card = parse_bytes(memory) if memory is not None else device.memory_bytes or device.total_bytes
    if world_size is None:
        world_size = max(device.world_size, model.loaders.world_size)
    if world_size < 1:
        raise InputError(f"world_size is {world_size}, expected the number of GPUs that train together.")
    allocator = allocator or device.planned_allocator
    taken: dict[str, int] = {}
    if device.kind == "cuda":
        if card <= device.total_bytes:  # a larger size means another card, which those processes are not on
            taken["other_processes"] = card - (device.total_bytes - device.others_bytes)
        taken["cuda_context" + "_and_nccl" * (device.world_size > 1)] = device.context_bytes
        if world_size > 1 and device.world_size == 1:
            taken["nccl"] = NCCL_BYTES
        left = card - sum(max(size, 0) for size in taken.values())
        share = device.fragmentation if allocator == device.allocator else None
        if share is None:
            share = UNMEASURED_FRAGMENTATION if allocator == "default" else 0.0
        room = left - model.weight_bytes - model.optimizer_bytes
        taken["fragmentation"] = int(max(left * LEAST_FRAGMENTATION, room * share))
    if world_size > 1 and not model.buckets_measured:
        taken["ddp_buckets"] = model.gradient_bytes
    if model.accumulation_steps > 1:
        taken["accumulated_gradients"] = model.gradient_bytes
    taken["waiting_batches"] = model.waiting_bytes
    deductions = tuple(Deduction(kind, size) for kind, size in taken.items() if size > 0)
    return Budget(
        card_bytes=card,
        deductions=deductions,
        usable_bytes=card - sum(deduction.bytes for deduction in deductions),
        world_size=world_size,
        allocator=allocator,
        holders=device.holders if taken.get("other_processes", 0) > 0 else (),
    )
