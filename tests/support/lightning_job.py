"""A Lightning module for the tests. As a script, it trains on two ranks and writes what each was served."""

import contextlib
import itertools
import json
import sys
from pathlib import Path

import lightning
import loops
import torch
from torch.utils.data import DataLoader

from preflight.lightning import Preflight


class Module(lightning.LightningModule):
    def __init__(self, automatic=True, scheduled=False):
        super().__init__()
        self.model, self.automatic_optimization, self.scheduled = loops.Model(), automatic, scheduled
        self.served, self.validated, self.calls = {}, {}, itertools.count()

    def on_fit_start(self):
        self.scale = 1.0

    def training_step(self, batch, number):
        next(self.calls)
        self.served.setdefault(self.current_epoch, []).append(batch)
        loss = self.scale * self.model(batch)
        self.log("loss", loss, batch_size=len(batch["ids"]), sync_dist=True)
        if not self.automatic_optimization:
            self.manual_backward(loss)
            self.optimizers().step(), self.optimizers().zero_grad(), self.lr_schedulers().step()
        return loss

    def validation_step(self, batch, number, dataloader_idx=0):
        if not self.trainer.sanity_checking:
            self.validated.setdefault(dataloader_idx, []).extend(batch["ids"])
        self.log("dev", self.model(batch), batch_size=len(batch["ids"]), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        if not self.scheduled:
            return optimizer
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Interruption(lightning.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *arguments):
        if trainer.global_step == self.step:
            raise InterruptedError


def loader_of(count=150, **options):
    return DataLoader(loops.rows(count), collate_fn=loops.collate, **options)


def trainer_with(folder, callbacks=(), planned=True, **options):
    callback = Preflight(memory=loops.MEMORY, progress=False)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    callbacks = [*[callback] * planned, *callbacks]
    return lightning.Trainer(
        accelerator="cpu", callbacks=callbacks, default_root_dir=folder, **quiet, **options
    ), callback


if __name__ == "__main__":
    folder, module = Path(sys.argv[1]), Module()
    checkpoint = None if "stop" in sys.argv else next(folder.glob("*.ckpt"))
    stopping = [lightning.pytorch.callbacks.ModelCheckpoint(folder, every_n_train_steps=2), Interruption(2)]
    options = {"max_epochs": 2, "devices": 2, "strategy": "ddp", "accumulate_grad_batches": 2}
    trainer, _ = trainer_with(folder, [] if checkpoint else stopping, **options)
    with contextlib.suppress(InterruptedError):
        trainer.fit(module, loader_of(), loader_of(40), ckpt_path=checkpoint)
    served = {epoch: [batch["ids"] for batch in batches] for epoch, batches in module.served.items()}
    result = {"served": served, "validated": module.validated.get(0), "weight": module.model.weight.item()}
    (folder / f"{trainer.global_rank}.json").write_text(json.dumps(result))
