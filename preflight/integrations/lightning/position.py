"""Where in its epoch the training loader is, since Lightning would start the epoch's data over on a resume."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, IterableDataset

from preflight.samplers.loaders import sampler_of

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

Position = dict[str, Any]


def position_of(trainer: Trainer, loader: DataLoader) -> Position | None:
    """None where the loader saves itself, or where each worker has a sampler of its own."""
    if hasattr(loader, "state_dict") or isinstance(loader.dataset, IterableDataset):
        return None
    sampler, progress = _sampler(loader), trainer.fit_loop.epoch_loop.batch_progress
    if progress.is_last_batch or progress.current.processed >= trainer.num_training_batches:
        return {"epoch": max(sampler.epoch + 1, trainer.current_epoch)}
    if not progress.current.processed:
        return {"epoch": trainer.current_epoch}
    return {"sampler": sampler.state_dict(steps=progress.current.processed)}


def move_to(position: Position, loader: DataLoader) -> None:
    """Call before Lightning iterates, which it does before it sets the epoch."""
    if "epoch" in position:
        _sampler(loader).set_epoch(position["epoch"])
        return
    _sampler(loader).load_state_dict(position["sampler"])
    # A run that max_steps ended counts its unfinished epoch as done, so Lightning's first number can be one too high.
    attributes = vars(loader.sampler)
    attributes["set_epoch"] = lambda epoch: attributes.pop("set_epoch")


def count_last_batch(checkpoint: dict[str, Any], trainer: Trainer) -> None:
    """Before 2.5, Lightning forgets the batch after which a checkpoint was saved, and would end the epoch one short."""
    progress = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.batch_progress")
    is_old = not hasattr(trainer.fit_loop.epoch_loop, "restarted_on_train_batch_end")
    if is_old and progress and not progress["is_last_batch"]:
        for span in ("current", "total"):
            progress[span]["completed"] = progress[span]["processed"]


def _sampler(loader: DataLoader) -> Any:
    return sampler_of(loader) if loader.batch_sampler is None else loader.batch_sampler
