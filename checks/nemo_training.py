"""NeMo's FastConformer trained three ways on a GPU. Prints the figures of docs/benchmarks.md.

    python -m checks.nemo_training NEMO_CHECKOUT MANIFEST [callback export oomptimizer]

- callback: with preflight.lightning.Preflight(), for two epochs.
- export: with the settings from preflight scan --model nemo:, for one epoch.
- oomptimizer: with the settings from NeMo's own script, for one epoch.

The manifest, of lhotse cuts, gives the lengths and transcripts.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from lhotse import CutSet
from lhotse.dataset.sampling.dynamic_bucketing import estimate_duration_buckets
from omegaconf import OmegaConf

import preflight
from benchmarks.recordings import RATE, Steps, print_row, summary, write_speech
from checks.nemo_recipes import recipe, write_tokenizer

CLASS = "nemo.collections.asr.models.EncDecCTCModelBPE"


def train(way, folder):
    import lightning
    from nemo.collections.asr.models import EncDecCTCModelBPE

    class Recorded(EncDecCTCModelBPE):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            self.numbers = [cut.number for cut in batch[4]] if len(batch) > 4 else None
            return batch[:4]

        def on_train_start(self):
            super().on_train_start()
            self.steps = Steps()

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.steps.after_step(self.current_epoch, self.numbers, batch[1].sum() / RATE)

    config, callbacks = OmegaConf.load(folder / "recipe.yaml"), []
    if way == "callback":
        callbacks.append(preflight.lightning.Preflight(plan_file=folder / "callback.plan.json"))
    else:
        config = OmegaConf.merge(config, OmegaConf.load(folder / f"{way}.yaml"))
    settings = {"strategy": "auto", "max_epochs": 1 + len(callbacks), "enable_progress_bar": False}
    trainer = lightning.Trainer(**{**config.trainer, **settings}, callbacks=callbacks)
    model = Recorded(config.model, trainer)
    model.train_dataloader().dataset.return_cuts = True
    trainer.fit(model)
    (folder / f"{way}.record").write_text(json.dumps(model.steps.record()))


def export(folder):
    data = [folder / "train.json", "--dev", folder / "dev.json", "--keep-broken-cuts"]
    saved = ["--save-nemo", folder / "export.yaml", "--save-plan", folder / "export.plan.json"]
    model = ["--gpu", "0", "--model", f"nemo:{folder / 'recipe.yaml'}"]
    subprocess.run([sys.executable, "-m", "preflight", "scan", *data, *model, *saved], check=True, stdout=sys.stderr)


def oomptimizer(checkout, folder):
    """With its defaults, on 30 bins of equal hours, but without the second model that it keeps to imitate DDP."""
    cuts = CutSet.from_file(folder / "cuts.jsonl.gz").to_eager()
    bins = [*map(float, estimate_duration_buckets(cuts, 30)), max(cut.duration for cut in cuts)]
    script = Path(checkout, "scripts/speech_recognition/oomptimizer.py")
    command = [sys.executable, script, "-m", CLASS, "-c", folder / "recipe.yaml", "-b", str(bins), "--no-ddp"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    found = {key: json.loads(value) for key, value in re.findall(r"(bucket_\w+)=(\[.*\])", output)}
    print(found, file=sys.stderr)
    found |= {"use_bucketing": True, "num_buckets": len(found["bucket_batch_size"]), "batch_size": None}
    OmegaConf.save({"model": {"train_ds": found}}, folder / "oomptimizer.yaml")
    return {"probes": output.count("[BEGIN step]"), "probe OOMs": output.count("OOM!")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout")
    parser.add_argument("manifest")
    parser.add_argument("ways", nargs="*", default=["callback", "export", "oomptimizer"])
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        return train(arguments.ways[0], arguments.inside)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_speech(arguments.manifest, folder)
        write_tokenizer(folder, 1024)
        config = recipe(arguments.checkout, "ctc", folder)
        config.trainer.merge_with({"devices": 1, "precision": "bf16-mixed", "max_steps": 100_000})
        config.model.train_ds.max_duration = None  # the recipe leaves out cuts over 16.7 s
        OmegaConf.save(config, folder / "recipe.yaml")
        cuts = len((folder / "train.json").read_text().splitlines())
        for way in arguments.ways:  # each in a process of its own, with a fresh allocator
            probes = oomptimizer(arguments.checkout, folder) if way == "oomptimizer" else {}
            if way == "export":
                export(folder)
            command = [sys.executable, "-m", "checks.nemo_training", *sys.argv[1:3], way, "--inside", temporary]
            subprocess.run(command, check=True, stdout=sys.stderr)
            plan = None if probes else preflight.Plan.from_file(folder / f"{way}.plan.json")
            print_row(way, probes | summary([json.loads((folder / f"{way}.record").read_text())], plan, cuts))
    return None


if __name__ == "__main__":
    main()
