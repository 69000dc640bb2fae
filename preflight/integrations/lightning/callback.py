"""The callback: it hands each of the Trainer's loaders to ``prepare``, with the module's own steps."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from preflight import files
from preflight.errors import InputError
from preflight.integrations.lightning import position, steps
from preflight.integrations.lightning.packages import callback_classes, is_a, package_of
from preflight.planning.plan import Plan
from preflight.samplers.prepare.loader import prepare

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

TRAINING = "train"
KNOWN_TO_THE_TRAINER = ("loader", "step", "training", "device", "plan", "accumulation_steps", "split_between_ranks")
FOR_TRAINING_ONLY = ("corpus", "min_cut_seconds", "max_cut_seconds", "max_batch_seconds")


class Preflight(*callback_classes()):  # type: ignore[misc]
    """Gives the training and validation loaders the largest batches that fit, before ``trainer.fit`` uses them.

    >>> import lightning, preflight.lightning
    >>> trainer = lightning.Trainer(callbacks=[preflight.lightning.Preflight(max_cut_seconds=30)], logger=False)

    Checkpoints hold the plans, and the position in the epoch.

    :param validation: False leaves the validation loaders as they are.
    :param options: keywords of :func:`preflight.prepare`. The cut and batch limits are for training only.
    """

    def __init__(self, *, validation: bool = True, **options: Any) -> None:
        known = [name for name in inspect.signature(prepare).parameters if name not in KNOWN_TO_THE_TRAINER]
        if unknown := [name for name in options if name not in known]:
            raise InputError(
                f"Preflight() has no option {unknown[0]}. Its options are: validation, {', '.join(known)}."
            )
        self._plans_validation, self._options = validation, options
        self.plans: dict[str, Plan] = {}  # "train", "val0", "val1", ...
        self._loaders: dict[str, tuple[object, DataLoader]] = {}  # the user's, and the planned one
        self._ready: dict[str, object] = {}
        self._position: position.Position | None = None
        self._is_measuring = False
        self._changes = ExitStack()

    @property
    def plan(self) -> Plan | None:
        """That of the training loader, once ``fit`` has started."""
        return self.plans.get(TRAINING)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        steps.require_supported(trainer)
        own_start = pl_module.on_fit_start

        def start() -> None:  # after the module's own hook, which may make what its steps need
            once.close()
            own_start()
            self._take_over(trainer)

        once = ExitStack()
        once.enter_context(steps.replaced(pl_module, "on_fit_start", start))

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._position = None
        self._ready.clear()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._changes.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._changes.close()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if TRAINING in self._loaders:
            checkpoint["preflight"] = {
                "plans": {name: files.dumps("plan", plan) for name, plan in self.plans.items()},
                "position": self._position or position.position_of(trainer, self._loaders[TRAINING][1]),
            }

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get("preflight", {"plans": {}, "position": None})
        self.plans = {name: files.loads(text, "plan", Plan, "The checkpoint") for name, text in saved["plans"].items()}
        self._position = saved["position"]
        if self._position is not None:
            position.count_last_batch(checkpoint, trainer)

    def _take_over(self, trainer: Trainer) -> None:
        fit_loop, connector = trainer.fit_loop, trainer._data_connector
        has_counted_batches = fit_loop._combined_loader is not None  # as estimated_stepping_batches does
        self._loaders.clear()
        sources = [(fit_loop, self._training_loader)]
        if self._plans_validation and trainer.enable_validation:
            sources.append((fit_loop.epoch_loop.val_loop, self._validation_loaders))  # type: ignore[arg-type]
        for loop, planned in sources:
            source = loop._data_source
            request = partial(self._requested, source.name, source.dataloader, partial(planned, trainer))
            self._changes.enter_context(steps.replaced(source, "dataloader", request))
            self._ready[source.name] = request()
        would_split = connector._requires_distributed_sampler
        self._changes.enter_context(
            steps.replaced(
                connector, "_requires_distributed_sampler", lambda it: not hasattr(it, "plan") and would_split(it)
            )
        )
        fit_loop._combined_loader = fit_loop.epoch_loop.val_loop._combined_loader = None
        if has_counted_batches and not trainer.global_step:  # its schedule was made for the old number of batches
            trainer.strategy.setup_optimizers(trainer)
            fit_loop._combined_loader = None

    def _requested(self, name: str, users: Callable[[], object], planned: Callable[[object], object]) -> object:
        """Lightning asks again when ``reload_dataloaders_every_n_epochs`` is set."""
        if self._is_measuring:
            return users()
        if name not in self._ready:
            return planned(users())
        if name == "train_dataloader" and self._position is not None:
            position.move_to(self._position, self._loaders[TRAINING][1])
        return self._ready[name]

    def _training_loader(self, trainer: Trainer, given: object) -> object:
        combined = _combined(trainer, given)
        if len(combined.flattened) != 1:
            raise InputError(
                f"Preflight() plans one training loader, and train_dataloader gives {len(combined.flattened)}, whose "
                "batches would share a step. Join their data with ConcatDataset or CutSet.mux."
            )
        if combined.flattened[0] is not given:
            raise InputError("Preflight() needs train_dataloader to return its DataLoader, not a collection of one.")
        loader = self._planned(trainer, TRAINING, given, steps.Steps(trainer).train)
        if self._position is None:
            position.move_to({"epoch": trainer.current_epoch}, loader)
        return loader

    def _validation_loaders(self, trainer: Trainer, given: object) -> object:
        combined = _combined(trainer, given)
        if combined._mode != "sequential":
            raise InputError(
                "These validation loaders share each step, so Preflight() cannot plan them. Return them as a list, or "
                "pass Preflight(validation=False)."
            )
        loaders = combined.flattened
        combined.flattened = [
            self._planned(trainer, f"val{n}", loader, steps.Steps(trainer, n if len(loaders) > 1 else None).validate)
            for n, loader in enumerate(loaders)
        ]
        return combined if combined is given else combined.iterables

    def _planned(self, trainer: Trainer, name: str, loader: Any, step: Callable[[object], None]) -> DataLoader:
        if name in self._loaders and any(loader is known for known in self._loaders[name]):
            return self._loaders[name][1]
        training = name == TRAINING
        options = {key: value for key, value in self._options.items() if training or key not in FOR_TRAINING_ONLY}
        options["state"] = [*steps.state_of(trainer), *options.get("state", ())]
        if options.get("plan_file") is not None and not training:
            path = Path(options["plan_file"])
            options["plan_file"] = path.with_name(f"{path.stem}.{name}{path.suffix}")
        connector, accumulation = trainer._accelerator_connector, steps.accumulation_steps(trainer)
        self._is_measuring = True
        try:
            with steps.rehearsal(trainer, training):
                planned = prepare(
                    loader,
                    step,
                    training=training,
                    device=trainer.strategy.root_device,
                    plan=self.plans.get(name),
                    accumulation_steps=accumulation,
                    split_between_ranks=connector.use_distributed_sampler and trainer.world_size > 1,
                    **options,
                )
        finally:
            self._is_measuring = False
        self.plans[name], self._loaders[name] = planned.plan, (loader, planned)
        return planned


def _combined(trainer: Trainer, loaders: object) -> Any:
    if is_a(loaders, "CombinedLoader"):
        return loaders
    return package_of(trainer, "utilities.combined_loader").CombinedLoader(loaders, "sequential")
