"""A Lightning module, planned by one callback. Run it with: python examples/lightning_module.py"""

import tempfile

import lightning
import torch
from torch.utils.data import DataLoader
from toy_speech import Clips, Recognizer, collate

import preflight.lightning

MEMORY = None if torch.cuda.is_available() else "24MiB"  # without a GPU, pretend to have a small one


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Recognizer()

    def training_step(self, batch):
        return self.model(**batch)

    def validation_step(self, batch):
        self.log("dev_loss", self.model(**batch), batch_size=len(batch["audio"]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def main(folder):
    trainer = lightning.Trainer(
        callbacks=[preflight.lightning.Preflight(memory=MEMORY)], max_epochs=2, devices=1, default_root_dir=folder
    )
    training = DataLoader(Clips(folder, 300), shuffle=True, collate_fn=collate)
    trainer.fit(Module(), training, DataLoader(Clips(folder, 60), collate_fn=collate))
    print(f"{trainer.global_step} steps, dev loss {trainer.callback_metrics['dev_loss']:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
