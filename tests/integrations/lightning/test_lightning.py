"""``Preflight()`` in a real Lightning Trainer."""

import json
import subprocess
import sys

import lightning
import loops
import pytest
import torch
from lhotse.dataset import DynamicCutSampler
from lightning_job import Interruption, Module, loader_of, trainer_with
from loops import MEMORY, ids_of
from torch.utils.data import DataLoader

import preflight
from preflight.lightning import Preflight

pytestmark = pytest.mark.filterwarnings("ignore::lightning.pytorch.utilities.warnings.PossibleUserWarning")

EVERY_ID = list(range(150))


def test_training_and_every_validation_loader_are_planned(tmp_path):
    module = Module()
    trainer, callback = trainer_with(tmp_path, max_epochs=2, accumulate_grad_batches=2)
    trainer.fit(module, loader_of(shuffle=True), [loader_of(40), loader_of(30)])
    first, second = module.served[0], module.served[1]
    assert ids_of(first) == ids_of(second) == EVERY_ID and first[0]["ids"] != second[0]["ids"]
    assert 0.85 < max(map(module.model.bytes_for, first + second)) / callback.plan.budget.usable_bytes <= 1
    assert callback.plan.profile.model.accumulation_steps == 2 and trainer.global_step == 2 * -(-len(first) // 2)
    assert [plan.kept_cuts for plan in callback.plans.values()] == [150, 40, 30]
    assert sorted(module.validated[1]) == sorted([*range(30)] * 2)
    assert set(trainer.callback_metrics) == {"loss", "dev/dataloader_idx_0", "dev/dataloader_idx_1"}


@pytest.mark.parametrize("automatic", [True, False])
def test_training_is_as_if_nothing_had_been_measured(tmp_path, automatic):
    """The second run has the planned loader and no callback. Its schedule depends on the number of batches."""

    class Counting(lightning.Callback):
        calls = 0

        def on_before_optimizer_step(self, *arguments):
            self.calls += 1

    def trained(loader, **options):
        torch.manual_seed(0)
        module, counting = Module(automatic, scheduled=True), Counting()
        trainer, _ = trainer_with(tmp_path, [counting], max_epochs=1, precision="bf16-mixed", **options)
        trainer.fit(module, loader)
        rate = trainer.optimizers[0].param_groups[0]["lr"]
        return trainer.train_dataloader, (module.model.weight.item(), rate, counting.calls, trainer.global_step)

    planned, measured = trained(loader_of(generator=torch.Generator()))
    assert measured == trained(planned, planned=False)[1]


@pytest.mark.parametrize(
    ("kind", "stop"), [("rows", "within"), ("cuts", "within"), ("rows", "epoch"), ("cuts", "epoch"), ("rows", "steps")]
)
def test_a_resumed_run_serves_each_cut_once_an_epoch_and_does_not_calibrate(tmp_path, kind, stop):
    cuts = loops.cuts(tmp_path)

    def loader():
        if kind == "rows":
            return loader_of(shuffle=True, num_workers=1)
        return DataLoader(
            loops.CutDataset(), None, sampler=DynamicCutSampler(cuts, max_cuts=2, shuffle=True), num_workers=1
        )

    first, second = Module(), Module()
    saving = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, every_n_train_steps=4 if stop == "within" else None)
    if stop == "within":
        with pytest.raises(InterruptedError):
            trainer_with(tmp_path, [saving, Interruption(4)], max_epochs=2)[0].fit(first, loader())
    else:
        limit = {"max_epochs": 1} if stop == "epoch" else {"max_steps": 4}
        trainer_with(tmp_path, [saving], **limit)[0].fit(first, loader())
    torch.seed()
    trainer, _ = trainer_with(tmp_path, **({"max_steps": 30} if stop == "steps" else {"max_epochs": 2}))
    trainer.fit(second, loader(), ckpt_path=saving.best_model_path)
    batches = [batch for module in (first, second) for epoch in module.served.values() for batch in epoch]
    served = [name for batch in batches for name in batch["ids"]]
    assert len(set(served[:150])) == 150 and served[:150] != served[150:300]
    assert stop == "steps" or len(set(served[150:])) == len(served) - 150 == 150
    assert next(second.calls) - sum(map(len, second.served.values())) < 0.7 * (next(first.calls) - 4)


def test_reloaded_loaders_are_planned_for_their_new_data(tmp_path):
    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return loader_of(60 + 30 * self.trainer.current_epoch)

    module = Module()
    trainer_with(tmp_path, max_epochs=2, reload_dataloaders_every_n_epochs=1)[0].fit(module, Data())
    assert [ids_of(batches) for batches in module.served.values()] == [list(range(60)), list(range(90))]


def on_two_ranks(folder, *arguments):
    command = [sys.executable, "-m", "lightning_job", folder, *arguments]
    job = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert job.returncode == 0, job.stderr
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_two_ranks_share_the_rows_and_resume(tmp_path):
    before, ranks = on_two_ranks(tmp_path, "stop"), on_two_ranks(tmp_path)
    assert all(len(rank["served"]["0"]) == 4 for rank in before)
    for epoch in "01":
        batches = [batch for rank in before + ranks for batch in rank["served"].get(epoch, ())]
        assert sorted(name for batch in batches for name in batch) == EVERY_ID
    assert sorted(name for rank in ranks for name in rank["validated"]) == sorted([*range(40)] * 2)
    assert ranks[0]["weight"] == ranks[1]["weight"] != 1


def test_the_other_package_name_works_too(tmp_path):
    old = pytest.importorskip("pytorch_lightning")

    class Old(old.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = loops.Model()

        def training_step(self, batch):
            return self.model(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    callback = Preflight(memory=MEMORY, progress=False)
    trainer = old.Trainer(callbacks=[callback], max_epochs=1, logger=False, default_root_dir=tmp_path)
    trainer.fit(Old(), loader_of(40))
    assert callback.plan.confirmed and trainer.global_step < 15


def test_what_cannot_be_planned_says_what_to_do(tmp_path):
    with pytest.raises(preflight.InputError, match="no option max_duration.*max_cut_seconds"):
        Preflight(max_duration=100)
    with pytest.raises(preflight.InputError, match="ConcatDataset"):
        trainer_with(tmp_path, max_epochs=1)[0].fit(Module(), {"a": loader_of(), "b": loader_of()})
