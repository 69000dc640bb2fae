"""One training or validation step as the Trainer's own loops run it, without leaving a trace in them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch

from preflight.errors import InputError
from preflight.integrations.lightning.packages import is_a, package_of

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def require_supported(trainer: Trainer) -> None:
    strategy, step = trainer.strategy, trainer.lightning_module.training_step
    if not is_a(strategy, "SingleDeviceStrategy", "DDPStrategy") or is_a(strategy, "DeepSpeedStrategy"):
        raise InputError(
            f"Preflight() measures one GPU or DDP, and the strategy is {type(strategy).__name__}, whose ranks wait for "
            'each other inside a step. Use strategy="ddp", or remove the callback.'
        )
    if package_of(trainer, "utilities.signature_utils").is_param_in_hook_signature(step, "dataloader_iter", True):
        raise InputError("Preflight() needs a training_step that takes a batch, and this one takes dataloader_iter.")


def accumulation_steps(trainer: Trainer) -> int:
    schedules = (each.scheduling for each in trainer.callbacks if is_a(each, "GradientAccumulationScheduler"))  # type: ignore[attr-defined]
    return max([trainer.accumulate_grad_batches, *(steps for schedule in schedules for steps in schedule.values())])


def state_of(trainer: Trainer) -> list[object]:
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    held = [trainer.strategy.model, *trainer.optimizers, *schedulers, getattr(trainer.precision_plugin, "scaler", None)]
    return [item for item in held if item is not None]


class Steps:
    """Call them inside :func:`rehearsal`."""

    def __init__(self, trainer: Trainer, number: int | None = None) -> None:
        self._trainer, self._number = trainer, number  # of the validation loader, if there are several

    def train(self, batch: object) -> None:
        trainer, loop = self._trainer, self._trainer.fit_loop.epoch_loop
        arguments = loop._build_kwargs({}, self._on_device(batch), 0)  # type: ignore[arg-type]
        if trainer.lightning_module.automatic_optimization:
            loop.automatic_optimization.run(trainer.optimizers[0], 0, arguments)
        else:
            loop.manual_optimization.run(arguments)

    def validate(self, batch: object) -> None:
        trainer, loop = self._trainer, self._trainer.fit_loop.epoch_loop.val_loop
        trainer.lightning_module.eval()
        with torch.no_grad():
            named = loop._build_kwargs(self._on_device(batch), 0, self._number)
            trainer.strategy.validation_step(*loop._build_step_args_from_hook_kwargs(named, "validation_step"))

    def _on_device(self, batch: object) -> object:
        trainer, number = self._trainer, self._number or 0
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=number)
        return trainer.strategy.batch_to_device(batch, dataloader_idx=number)


@contextmanager
def rehearsal(trainer: Trainer, training: bool) -> Iterator[None]:
    """Every step updates the weights, logs nothing, calls no callback and waits for no other rank."""
    module, loop = trainer.lightning_module, trainer.fit_loop.epoch_loop
    stages = package_of(trainer, "trainer.states").RunningStage
    changes: list[tuple[object, str, Any]] = [
        (trainer, "callbacks", []),
        (trainer, "accumulate_grad_batches", 1),
        (trainer, "_loggers", [package_of(trainer, "loggers.logger").DummyLogger()] * bool(trainer.loggers)),
        (trainer.state, "stage", stages.TRAINING if training else stages.VALIDATING),
        (trainer.strategy, "_model", module),
        (module, "log", lambda *arguments, **keywords: None),
    ]
    for metric in (part for part in module.modules() if is_a(part, "Metric")):  # torchmetrics'
        changes += [(metric, name, False) for name in ("sync_on_compute", "_to_sync", "dist_sync_on_step")]
    with ExitStack() as stack:
        for counter in (loop.automatic_optimization.optim_progress, loop.manual_optimization.optim_step_progress):
            stack.callback(counter.load_state_dict, counter.state_dict())
        for owner, name, value in changes:
            stack.enter_context(replaced(owner, name, value))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        yield


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(before)
