"""Training loops that each gain one line, trained for two epochs on a GPU. Prints the figures of docs/benchmarks.md.

    python -m benchmarks.loops MANIFEST [plain prompt tts lightning]

The manifest gives the lengths and transcripts. The lightning loop needs two GPUs (PAPER_GPU_COUNT=2); it is stopped
within its first epoch and resumed.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import soundfile
import torch
from lhotse import CutSet
from lhotse.dataset import AudioSamples, DynamicBucketingSampler, K2SpeechRecognitionDataset
from torch import nn
from torch.nn.functional import cross_entropy, pad
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import preflight
from benchmarks.recordings import RATE, Steps, print_row, summary, write_speech
from preflight.probing.conformer import ConformerCtc, Size

HOP, EPOCHS, STOP_AFTER_STEPS = 160, 2, 10
PROMPT = list(b"<|user|>Write down exactly what is said in this recording.<|assistant|>")


class Clips(torch.utils.data.Dataset):
    def __init__(self, manifest):
        self.rows = [json.loads(line) for line in Path(manifest).read_text().splitlines()]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, number):
        row = self.rows[number]
        start, samples = round(row["offset"] * RATE), round(row["duration"] * RATE)
        audio, _ = soundfile.read(row["audio_filepath"], samples, start, dtype="float32")
        return {"audio": torch.from_numpy(audio), "text": row["text"], "number": row["number"]}


def collate(rows, prompt=(), samples_multiple=1, tokens_multiple=1):
    labels = [torch.tensor([*prompt, *row["text"].encode()]) for row in rows]
    audio, padded = pad_sequence([row["audio"] for row in rows], True), pad_sequence(labels, True)
    return {
        "audio": pad(audio, (0, -audio.shape[1] % samples_multiple)),
        "samples": torch.tensor([len(row["audio"]) for row in rows]),
        "labels": pad(padded, (0, -padded.shape[1] % tokens_multiple)),
        "tokens": torch.tensor([len(label) for label in labels]),
        "numbers": [row["number"] for row in rows],
    }


def transformer(width, layers):
    return nn.Sequential(*(nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True) for _ in range(layers)))


class Recognizer(nn.Module):
    def __init__(self, width=1024, layers=6):
        super().__init__()
        self.front, self.conformer = nn.Linear(HOP, 80), ConformerCtc(Size(width, layers, 8, 256), 256, 2)

    def forward(self, batch):
        features = self.front(batch["audio"].cuda().unfold(1, HOP, HOP))
        return self.conformer(features, batch["samples"].cpu() // HOP, batch["labels"].cuda(), batch["tokens"].cpu())


class AudioLanguageModel(nn.Module):
    """Audio frames, the prompt and the transcript are one sequence."""

    def __init__(self):
        super().__init__()
        self.front, self.embed = nn.Linear(4 * HOP, 1536), nn.Embedding(256, 1536)
        self.layers, self.head = transformer(1536, 5), nn.Linear(1536, 32_000)

    def forward(self, batch):
        labels = batch["labels"].cuda()
        frames = self.front(batch["audio"].cuda().unfold(1, 4 * HOP, 4 * HOP))
        hidden = self.layers(torch.cat([frames, self.embed(labels)], 1))[:, -labels.shape[1] :]
        return cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten())


class Synthesizer(nn.Module):
    """Each character becomes four frames, so its memory follows the text and hardly the audio."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(256, 1024), nn.Linear(1024, HOP)
        self.encoder, self.decoder = transformer(1024, 2), transformer(1024, 4)

    def forward(self, batch):
        hidden = self.encoder(self.embed(batch["labels"].cuda()))
        wave = self.head(self.decoder(hidden[:, :, None].expand(-1, -1, 4, -1).flatten(1, 2))).flatten(1)
        target = batch["audio"].cuda()
        return (wave - pad(target, (0, wave.shape[1] - target.shape[1]))).abs().mean()


class Recognition(K2SpeechRecognitionDataset):
    def __getitem__(self, cuts):
        batch = super().__getitem__(cuts)
        parts = zip(batch["inputs"], batch["supervisions"]["num_samples"], batch["supervisions"]["cut"])
        return collate([{"audio": a[:n], "text": c.supervisions[0].text, "number": c.id} for a, n, c in parts])


def own_loop(name, folder):
    model = {"plain": Recognizer, "prompt": AudioLanguageModel, "tts": Synthesizer}[name]().cuda()
    optimizer = torch.optim.AdamW(model.parameters())

    def step(batch):
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    if name == "plain":
        sampler = DynamicBucketingSampler(CutSet.from_file(folder / "cuts.jsonl.gz"), max_duration=100, shuffle=True)
        loader = DataLoader(Recognition(return_cuts=True, input_strategy=AudioSamples()), None, sampler=sampler)
    else:
        padding = (PROMPT, RATE, 32) if name == "prompt" else ()
        loader = DataLoader(Clips(folder / "train.json"), 8, True, collate_fn=lambda rows: collate(rows, *padding))
    loader = preflight.prepare(loader, step, plan_file=folder / f"{name}.plan.json")

    steps = Steps()
    for epoch in range(EPOCHS):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            step(batch)
            steps.after_step(epoch, batch["numbers"], batch["samples"].sum() / RATE)
    (folder / f"{name}.0.record").write_text(json.dumps(steps.record()))


def lightning_loop(folder):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.strategies import DDPStrategy

    checkpoint = next(folder.glob("*.ckpt"), None)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Recognizer(width=512, layers=3)

        def training_step(self, batch):
            return self.model(batch)

        def validation_step(self, batch):
            self.log("dev_loss", self.model(batch), batch_size=len(batch["audio"]), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

        def on_train_start(self):
            self.steps = Steps()

        def on_train_batch_end(self, outputs, batch, number):
            self.steps.after_step(self.current_epoch, batch["numbers"], batch["samples"].sum() / RATE)

    class Interruption(lightning.Callback):
        def on_train_batch_start(self, trainer, *arguments):
            if checkpoint is None and trainer.global_step == STOP_AFTER_STEPS:
                raise InterruptedError

    saving = [ModelCheckpoint(folder, every_n_train_steps=STOP_AFTER_STEPS)] * (checkpoint is None)
    trainer = lightning.Trainer(
        callbacks=[preflight.lightning.Preflight(plan_file=folder / "lightning.plan.json"), Interruption(), *saving],
        strategy=DDPStrategy(process_group_backend="gloo"),
        devices=2,
        precision="16-mixed",
        accumulate_grad_batches=2,
        max_epochs=EPOCHS,
        logger=False,
        enable_checkpointing=bool(saving),
        enable_progress_bar=False,
    )
    module, loaders = Module(), [DataLoader(Clips(folder / f"{n}.json"), collate_fn=collate) for n in ("train", "dev")]
    with contextlib.suppress(InterruptedError):
        trainer.fit(module, *loaders, ckpt_path=checkpoint)
    record = folder / f"lightning.{trainer.global_rank}{'resumed' * bool(checkpoint)}.record"
    record.write_text(json.dumps(module.steps.record()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest")
    parser.add_argument("loops", nargs="*", default=["plain", "prompt", "tts", "lightning"])
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        (name,) = arguments.loops
        return lightning_loop(arguments.inside) if name == "lightning" else own_loop(name, arguments.inside)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_speech(arguments.manifest, folder)
        for name in arguments.loops:  # each in a process of its own, with a fresh allocator
            command = [sys.executable, "-m", "benchmarks.loops", arguments.manifest, name, "--inside", temporary]
            subprocess.run(command, check=True)
            plan = preflight.Plan.from_file(folder / f"{name}.plan.json")
            if name == "lightning":
                subprocess.run(command, check=True)
            records = [json.loads(path.read_text()) for path in folder.glob(f"{name}.*.record")]
            print_row(name, summary(records, plan, len(Clips(folder / "train.json"))))
    return None


if __name__ == "__main__":
    main()
