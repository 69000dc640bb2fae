"""A model's memory on one device: what calibration measured, and on what."""

from __future__ import annotations

from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct, structs

from preflight import files
from preflight.errors import InputError, ProfileMismatch
from preflight.memory.allocator import Allocator, has_expandable_segments
from preflight.memory.curve import Curve
from preflight.memory.limits import Limits
from preflight.memory.shape import Amount, Count, PositiveAmount, PositiveCount, Shape, Share
from preflight.notes import Note
from preflight.token_unit import TokenUnit

Values = TypeVar("Values")


class Holder(Struct, frozen=True):
    """Another process with memory on the card."""

    pid: int
    name: str
    bytes: Count


class Device(Struct, frozen=True, kw_only=True):
    kind: Literal["cuda", "cpu"]
    name: str
    index: Count = 0
    total_bytes: PositiveCount
    memory_bytes: PositiveCount | None = None  # the size that the user gave
    others_bytes: Count = 0
    holders: tuple[Holder, ...] = ()
    context_bytes: Count = 0  # this process's memory outside the allocator
    allocator: Allocator = "default"
    fragmentation: Share | None = None  # measured under it, of the memory beside the weights and optimizer state
    cannot_expand: bool = False  # expandable segments were wanted, but the user or the platform had them off
    torch_version: str = ""
    world_size: PositiveCount = 1  # of the process group that it was measured in

    @property
    def planned_allocator(self) -> Allocator:
        """Tensors are the same size under both, so the default is planned for only where there is no choice."""
        can_switch = self.kind == "cuda" and not self.cannot_expand and has_expandable_segments(self.torch_version)
        return "expandable_segments" if can_switch else self.allocator


class Loaders(Struct, frozen=True, kw_only=True):
    """How the training script samples, as far as the workload knows."""

    world_size: PositiveCount = 1
    sampler: Literal["bucketing", "dynamic", "simple", "weighted"] = "bucketing"
    from_script: bool = False  # the rest was read from the script, not assumed
    defaults: dict[str, bool | int | float | None] = {}  # the other SamplerSettings that it trains with
    dev_buckets: PositiveCount | None = 10  # None: as many as training has
    dev_max_duration: PositiveAmount | None = None  # None: training's
    saves_sampler: bool = False  # in its checkpoints
    trims_batches: bool = False  # to a little over max_duration, losing the rest

    def dev_bucket_counts(self, num_buckets: int) -> tuple[int, ...]:
        """Those that validation may use beside training's ``num_buckets``. An unknown script may use either."""
        own = self.dev_buckets or num_buckets
        return (own,) if self.from_script or own == num_buckets else (own, num_buckets)


class Setup(Struct, frozen=True):
    """What a framework keeps with a profile, to give its own advice. Only its integration reads ``values``."""

    framework: str
    values: dict[str, Any]

    def read(self, kind: type[Values]) -> Values:
        try:
            return msgspec.convert(self.values, kind)
        except msgspec.ValidationError as error:
            raise InputError(f"The profile's {self.framework} setup is damaged: {error}. Calibrate again.") from None

    @staticmethod
    def of(framework: str, values: Struct) -> Setup:
        return Setup(framework, msgspec.json.decode(msgspec.json.encode(values)))


class Remedy(Struct, frozen=True):
    """A change of setup, and the largest batch that was found to fit with it."""

    name: str
    clip: Shape
    batch_size: Count
    clips_per_second: Amount = 0.0
    failure: str | None = None  # why it could not be measured


class Model(Struct, frozen=True, kw_only=True):
    name: str
    fingerprint: str = ""  # of its parameters' shapes, its optimizers and the workload's settings
    parameters: Count = 0
    weight_bytes: Count = 0
    gradient_bytes: Count = 0
    optimizer_bytes: Count = 0
    accumulation_steps: PositiveCount = 1
    waiting_bytes: Count = 0  # kept free for the batches that the training loop moves to the device ahead of time
    buckets_measured: bool = False  # DDP's gradient buckets are part of the measurements
    is_stand_in: bool = False  # the user named no model
    loaders: Loaders = Loaders()


class Profile(Struct, frozen=True, kw_only=True):
    """What :func:`preflight.calibrate` returns."""

    train: Curve
    validation: Curve | None = None
    limits: Limits = Limits()
    token_unit: TokenUnit
    model: Model
    device: Device
    steps: Count = 0  # run to measure it
    calibration_steps: Count = 0  # the part of them before the latest confirmation
    planned_runs: Count = 48  # how many different batches a plan may ask confirmation to run
    buckets_only: bool = False  # the loop takes the plan's own batches, so lhotse's settings get few of those runs
    ooms: Count = 0  # provoked on the way
    notes: tuple[Note, ...] = ()
    setup: Setup | None = None
    remedies: tuple[Remedy, ...] | None = None  # measured when little fits

    def __repr__(self) -> str:
        return f"Profile({self.model.name} on {self.device.name}, {self.steps} steps)"

    def _repr_html_(self) -> str:
        from preflight.report.html import profile_html

        return profile_html(self)

    @property
    def framework(self) -> str | None:
        return self.setup.framework if self.setup else None

    def for_validation(self) -> Profile:
        """The profile of a validation step; a training step stands in for it where none was measured."""
        limits = self.limits.for_validation(has_own_step=self.validation is not None)
        return structs.replace(self, train=self.validation or self.train, validation=None, limits=limits)

    def require_model(self, fingerprint: str, name: str) -> None:
        if fingerprint != self.model.fingerprint:
            other = f"not {name}" if name != self.model.name else "whose parameters, optimizer or settings have changed"
            raise ProfileMismatch(f"The profile was measured on {self.model.name}, {other}. Calibrate again.")

    def require_device(self, kind: str, torch_version: str) -> None:
        """Another card of the same kind is accepted, since a plan can be made for any size."""
        device = self.device
        if kind != device.kind:
            raise ProfileMismatch(
                f"The profile was measured on {device.kind.upper()} and says nothing about {kind.upper()}, where "
                "attention and convolution allocate differently. Calibrate again on this device."
            )
        if device.torch_version and torch_version.split(".")[:2] != device.torch_version.split(".")[:2]:
            raise ProfileMismatch(
                f"The profile was measured with torch {device.torch_version}, and this is {torch_version}, whose "
                "kernels may allocate differently. Calibrate again."
            )

    def to_file(self, path: files.PathLike) -> None:
        files.save(path, "profile", self)

    @staticmethod
    def from_file(path: files.PathLike) -> Profile:
        return files.load(path, "profile", Profile)
