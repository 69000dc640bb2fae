"""Running single steps of a workload under a meter, and leaving no trace of them."""

from __future__ import annotations

import gc
import logging
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import torch
from msgspec import structs
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from preflight.errors import InputError, PreflightError
from preflight.memory.budget import Budget, budget_for
from preflight.memory.curve import Measurement
from preflight.memory.profile import Device, Model
from preflight.memory.shape import Shape
from preflight.notes import Note
from preflight.planning.nothing_fits import OverBudget
from preflight.probing import failures, inventory, ranks
from preflight.probing.allocator import prefer_expandable_segments
from preflight.probing.cpu_meter import CpuMeter
from preflight.probing.cuda_meter import CudaMeter
from preflight.probing.meter import DeviceName, Meter, resolve_device
from preflight.probing.snapshot import Snapshot
from preflight.probing.workload import PaddingTest, Workload
from preflight.progress import ProgressBar
from preflight.units import parse_bytes

logger = logging.getLogger("preflight")

COLD_FRAGMENTATION = 0.25
PADDING_TOLERANCE = 0.01
MAX_WARM_UP_STEPS = 40  # a gradient scaler skips the optimizer until its scale has come down
Status = Literal["ok", "oom", "ceiling", "error"]
_SEVERITY = ("ok", "oom", "ceiling", "error")


@dataclass
class StepResult:
    status: Status
    measurement: Measurement
    error: BaseException | None = None  # this rank's own, or one that names the rank that failed
    wanted_bytes: int | None = None  # of an OOM, as Meter.wanted_bytes
    validation: bool = False

    @property
    def ok(self) -> bool:
        return self.status == "ok"


def open_meter(device: DeviceName, memory: str | int | None) -> Meter:
    chosen, size = resolve_device(device), None if memory is None else parse_bytes(memory)
    return CpuMeter(size) if chosen.type == "cpu" else CudaMeter(chosen, size)


@contextmanager
def probing(
    workload: Workload, meter: Meter, title: str, progress: bool, keep_allocator: bool = False
) -> Iterator[Prober]:
    """Expandable segments stay on afterwards, since training needs them too."""
    if wants_expandable := meter.device.type == "cuda" and not keep_allocator:
        prefer_expandable_segments(meter.device)
    with ExitStack() as stack:
        stack.enter_context(meter.capped())
        stack.callback(meter.release)
        snapshot = Snapshot(meter.device)
        stack.callback(snapshot.restore)
        ranks.connect(meter.device)
        bar = stack.enter_context(ProgressBar(title, unit=" steps", show=progress))
        prober = Prober(workload, meter, snapshot, bar, wants_expandable)
        stack.callback(register_optimizer_step_pre_hook(prober.on_optimizer_step).remove)
        with ranks.together():
            for item in workload.state:
                prober.adopt(item)
        yield prober
        prober.finish()


def isolate(snapshot: Snapshot, modules: list[torch.nn.Module]) -> None:
    """Until the snapshot is restored, the modules skip no layer at random and wait for no other rank."""
    for module in modules:
        if isinstance(module, DistributedDataParallel):
            # Without collectives in a step, a rank that runs out of memory leaves no other waiting.
            snapshot.set(module, "require_backward_grad_sync", False)
            snapshot.set(module, "require_forward_param_sync", False)
        if isinstance(module, torch.nn.SyncBatchNorm):
            snapshot.set(module, "forward", partial(_BatchNorm.forward, module))
        for owner in (module, getattr(module, "config", None)):
            for name in ("layerdrop", "layer_drop"):
                if isinstance(getattr(owner, name, None), float):
                    snapshot.set(owner, name, 0.0)


class Prober:
    """In a process group, every rank runs the same shapes and gets the same outcomes."""

    def __init__(
        self, workload: Workload, meter: Meter, snapshot: Snapshot, bar: ProgressBar, wants_expandable: bool
    ) -> None:
        self.workload, self.meter = workload, meter
        self.limits = workload.effective_limits
        self.steps = self.runs = self.ooms = 0  # a run is one shape, and can take several steps
        self.resident_bytes = 0
        self.notes: list[Note] = []
        self._snapshot, self._bar, self._wants_expandable = snapshot, bar, wants_expandable
        self._calls_per_step = 1
        self._lowest_peaks: dict[bool, int] = {}  # of training, and of validation
        self._small: Shape | None = None  # the first shape that ran
        self._optimizer_calls: list[int] = []  # the calls in which an optimizer stepped
        self._searched: set[bool] = set()  # whether training, and validation, were watched for unlisted modules

    def adopt(self, value: object) -> None:
        """Save an object before a step changes it, and make its modules show their worst case."""
        if value in self._snapshot:
            return
        known = len(self._snapshot.modules)
        with self.meter.paused():
            self._snapshot.add(value)
        isolate(self._snapshot, self._snapshot.modules[known:])

    def on_optimizer_step(self, optimizer: torch.optim.Optimizer, *arguments: object) -> None:
        self.adopt(optimizer)
        if self.steps not in self._optimizer_calls:
            self._optimizer_calls.append(self.steps)

    def model(self) -> Model:
        return ranks.gather(inventory.describe_model(self.workload, self._snapshot, self.meter.device))[0]

    def device(self) -> Device:
        """That of the rank with the least memory."""
        own = self.meter.describe()
        tightest = min(
            ranks.gather(own),
            key=lambda device: budget_for(device, Model(name=""), allocator="expandable_segments").usable_bytes,
        )
        if "default" in ranks.gather(own.allocator):
            tightest = structs.replace(tightest, allocator="default", cannot_expand=self._wants_expandable)
        return structs.replace(tightest, index=own.index, world_size=ranks.world_size())

    def budget(self, world_size: int | None = None) -> Budget:
        """For probes that each start with an empty cache, and so fragment less than training does."""
        device = self.device()
        if device.kind == "cuda" and device.allocator == "default":
            device = structs.replace(device, fragmentation=COLD_FRAGMENTATION)
        return budget_for(device, self.model(), world_size=world_size, allocator=device.allocator)

    def warm_up(self, shape: Shape) -> StepResult:
        """Step until the optimizer has its state. Returns the last step, which is a valid measurement."""
        calls = self._optimizer_calls
        for count in range(1, MAX_WARM_UP_STEPS + 1):
            outcome = self.run(shape)
            if outcome.status == "oom":
                raise OverBudget(self.model(), self.budget(), None)
            self.raise_failure(outcome)
            gaps = [later - earlier for earlier, later in pairwise(calls)]
            trains = any(tensor.grad is not None for tensor in inventory.parameters(self._snapshot))
            settled = 1 in gaps or len(gaps) > 1 or (count > 1 and not trains and not self._snapshot.optimizers)
            if all(ranks.gather(settled or (count > 1 and not self.workload.trains))):
                break
        with ranks.together():
            self._require_real_step()
        self._calls_per_step = max(ranks.gather(min(gaps, default=1)))  # the step accumulates gradients itself
        self.meter.include(inventory.weights(self._snapshot) + inventory.optimizer_state(self._snapshot))
        gradients = [tensor.grad for tensor in inventory.parameters(self._snapshot) if tensor.grad is not None]
        resident = self.meter.live_bytes() - inventory.size_in_bytes(gradients, self.meter.device)
        del gradients
        self.resident_bytes = max(0, *ranks.gather(resident))
        return outcome if self._calls_per_step == 1 else self.run(shape)

    def finish(self) -> None:
        """DDP remembers which parameters unsynchronised steps used, and fails in the next step that leaves one of
        them out. A synchronised backward pass over all of them clears that."""
        for module in self._snapshot.modules:
            if isinstance(module, DistributedDataParallel) and module.find_unused_parameters:
                with torch.enable_grad():
                    total: Any = sum(tensor.sum() for tensor in module.parameters() if tensor.requires_grad)
                    module.reducer.prepare_for_backward([total])
                    total.backward()

    def _require_real_step(self) -> None:
        tensors, device = inventory.parameters(self._snapshot), self.meter.device
        if tensors and not any(tensor.device == device for tensor in tensors):
            raise InputError(
                f"The model is on {tensors[0].device}, but {device} is being measured. Move the model and its batches "
                "there; a --model function is passed the device if it has a parameter named device."
            )
        if not self.meter.peak_bytes:
            raise InputError(f"train_step made no tensor on {device}. It must run the model on a batch of the shape.")
        if not self.workload.trains:
            return
        if not self._optimizer_calls and self._snapshot.optimizers:
            raise InputError(
                f"The optimizer did not step in {MAX_WARM_UP_STEPS} calls of train_step, so its state cannot be "
                "measured. Call optimizer.step(); with a gradient scaler, check that the loss is finite."
            )
        if not self._optimizer_calls and tensors:
            self.notes.append(Note("no_optimizer_step"))

    def run(self, shape: Shape, validation: bool = False, shortened: bool = False) -> StepResult:
        """One step. ``shape`` is in the manifest's seconds; the model gets the longest that transforms can make it,
        or with ``shortened`` the shortest."""
        validation = validation and self.workload.eval_step is not None
        shape = self._padded(shape)
        if batches := self.workload.eval_batches if validation else self.workload.batches:
            own = self._run_here(self.nearest(shape, validation), partial(batches.load, shape, shortened), validation)
        else:
            seconds = shape.seconds * self.limits.shortest_factor if shortened else self.limits.longest(shape.seconds)
            own = self._run_here(shape, lambda: [structs.replace(shape, seconds=seconds)], validation)
        results = ranks.gather(
            (own.status, own.measurement, f"{type(own.error).__name__}: {own.error}", own.wanted_bytes)
        )
        rank = max(range(len(results)), key=lambda number: _SEVERITY.index(results[number][0]))
        status, _, cause, _ = results[rank]
        measurement = max((result[1] for result in results), key=lambda measured: measured.peak_bytes)
        self.runs, self.ooms = self.runs + 1, self.ooms + (status == "oom")
        if status == "ok" and self._small is None:
            self._small = measurement.shape
        if status == "ok" and isinstance(batches, PaddingTest) and batches.padding_is_free is None:
            self._test_padding(batches, shape, measurement.peak_bytes, validation)
        wanted = [result[3] for result in results if result[0] == "oom"]
        logger.debug(
            "%s %s: %s, %d bytes", "validation" if validation else "train", shape, status, measurement.peak_bytes
        )
        error = own.error if own.status == status else PreflightError(f"Rank {rank} failed on {shape} with {cause}")
        wanted_bytes = None if None in wanted else max(filter(None, wanted), default=None)
        return StepResult(status, measurement, error, wanted_bytes, validation)

    def nearest(self, shape: Shape, validation: bool) -> Shape:
        """What a run of this shape is recorded as."""
        is_eval = validation and self.workload.eval_step is not None
        batches = self.workload.eval_batches if is_eval else self.workload.batches
        return self._padded(batches.nearest(self._padded(shape)) if batches else shape)

    def _test_padding(self, batches: PaddingTest, shape: Shape, peak_bytes: int, validation: bool) -> None:
        """Once a batch shows clearly above the fixed cost, run one of its shape that is mostly padding."""
        floor = self._lowest_peaks[validation] = min(self._lowest_peaks.get(validation, peak_bytes), peak_bytes)
        if peak_bytes > 1.25 * floor and (load := batches.mostly_padding(shape)) is not None:
            own = self._run_here(shape, load, validation)
            lowest = min(ranks.gather(own.measurement.peak_bytes if own.ok else 0))
            batches.padding_is_free = peak_bytes - lowest > PADDING_TOLERANCE * (peak_bytes - floor)

    def _padded(self, shape: Shape) -> Shape:
        """Recorded as padded, so that no fit can credit a short cut with costing less."""
        return structs.replace(shape, seconds=max(shape.seconds, self.limits.pads_to_seconds or 0))

    def raise_failure(self, outcome: StepResult, more: str = "") -> None:
        """A failure that is not an OOM goes on as itself."""
        if outcome.status in ("error", "ceiling") and outcome.error is not None:
            note = f"preflight was running a batch of {outcome.measurement.shape}. This is not an out-of-memory error."
            if hasattr(outcome.error, "add_note"):
                outcome.error.add_note(note + more)
            else:
                logger.error("%s", note + more)
            raise outcome.error

    def _run_here(self, shape: Shape, load: Callable[[], Sequence[object]], validation: bool) -> StepResult:
        step: Any = self.workload.eval_step if validation else self.workload.train_step
        calls = 1 if validation else self._calls_per_step
        failed_before, start = self.meter.failed_allocations(), time.perf_counter()
        error = None
        given: list[object] = []
        try:
            given = [batch for _ in range(calls) for batch in load()]  # neither timed nor measured
            calls, start = len(given), time.perf_counter()
            with self._finding_modules(validation), self.meter.measuring():
                while given:
                    self.steps += 1
                    step(given.pop(0))
        except Exception as raised:
            error = raised
            given.clear()
        measurement = Measurement(shape, self.meter.peak_bytes, (time.perf_counter() - start) / calls)
        self._bar.update()
        status: Status = "ok"
        is_large = self._small is not None and not shape.is_within(self._small)
        if self.meter.failed_allocations() > failed_before or failures.is_out_of_memory(error, is_large):
            status, error = "oom", None
        elif error is not None:
            status = "ceiling" if failures.is_ceiling(error) else "error"
            traceback.clear_frames(error.__traceback__)  # frees the step's tensors, and keeps the traceback
        if status != "ok":
            self._recover()
        return StepResult(status, measurement, error, self.meter.wanted_bytes())

    @contextmanager
    def _finding_modules(self, validation: bool) -> Iterator[None]:
        with ExitStack() as stack:
            if validation not in self._searched:
                self._searched.add(validation)
                hook = torch.nn.modules.module.register_module_forward_pre_hook(lambda module, _: self.adopt(module))
                stack.callback(hook.remove)
            yield

    def _recover(self) -> None:
        for tensor in inventory.parameters(self._snapshot):
            tensor.grad = None
        for item in self.workload.state:  # a gradient scaler that was stopped between unscale and update
            getattr(item, "_per_optimizer_states", {}).clear()
        gc.collect()
        self.meter.release()
