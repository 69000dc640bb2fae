"""--model nemo: on each kind of recipe and on a .nemo file, and the callback on NeMo's other loaders.

    python -m checks.nemo_models NEMO_CHECKOUT

The models are shrunk and run on the CPU, so it needs no GPU.
"""

import json
import sys
import tarfile
import tempfile
from collections import Counter
from pathlib import Path

import lightning
import numpy as np
import soundfile
from nemo.collections.asr.models import EncDecCTCModelBPE
from nemo.utils import logging
from omegaconf import OmegaConf

import preflight
from checks.nemo_recipes import recipe, recipe_path, write_tokenizer
from tests.support.builders import sentence

CUTS, MEMORY = 40, "16MiB"
SMALL = {"model.encoder.n_layers": 1, "model.encoder.d_model": 16, "model.encoder.subsampling_conv_channels": 4}


def write_corpus(folder):
    rows = []
    with tarfile.open(folder / "audio_0.tar", "w") as tarred:
        for number, seconds in enumerate(np.random.default_rng(0).uniform(0.5, 2.5, CUTS).round(2).tolist()):
            soundfile.write(
                folder / f"{number}.wav", np.random.default_rng(0).normal(0, 0.1, int(seconds * 16_000)), 16_000
            )
            tarred.add(folder / f"{number}.wav", f"{number}.wav")
            text = sentence(int(seconds * 8), 7 * number)
            rows.append({"audio_filepath": f"{number}.wav", "duration": seconds, "text": text, "shard_id": 0})
    for name in ("train.json", "dev.json"):
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def small_recipe(checkout, folder):
    config = recipe(checkout, "ctc", folder)
    for key, value in SMALL.items():
        OmegaConf.update(config, key, value)
    return config


def check_loading(checkout, folder, pieces):
    EncDecCTCModelBPE(small_recipe(checkout, folder).model).save_to(str(folder / "model.nemo"))
    joint = {"model.model_defaults.pred_hidden": 16, "model.model_defaults.joint_hidden": 16}
    recipes = [(recipe_path(checkout, name), SMALL | joint) for name in ("ctc", "transducer", "hybrid")]
    for path, options in [*recipes, (folder / "model.nemo", {})]:
        workload = preflight.load_workload(f"nemo:{path}", "cpu", pieces, options)
        before = [tensor.clone() for tensor in workload.state[0].parameters()]
        workload.train_step(preflight.Shape(2, 1.0, 4))
        workload.eval_step(preflight.Shape(2, 1.0, 4))
        assert any((old != new).any() for old, new in zip(before, workload.state[0].parameters()))
        print(f"{path.name}: {type(workload.state[0]).__name__} trains and validates", flush=True)
    plan = preflight.run(folder / "train.json", workload, "cpu", MEMORY, progress=False)
    assert plan.confirmed and len(plan.for_nemo()["model"]["train_ds"]["bucket_duration_bins"][0]) == 2
    for name, tokenizer, message in [("canary", pieces, "Preflight()"), ("ctc", None, "--option model.tokenizer.dir=")]:
        try:
            preflight.load_workload(f"nemo:{recipe_path(checkout, name)}", "cpu", tokenizer)
        except preflight.InputError as error:
            assert message in str(error), error
        else:
            raise AssertionError(f"{name} was not refused")


def check_callback(checkout, folder):
    class Counting(lightning.Callback):
        def on_train_batch_start(self, trainer, model, batch, number):
            lengths.update(batch[1].tolist())

    loaders = {
        "NeMo's own dataset": ({"use_lhotse": False}, 1),
        "speed perturbation": ({"perturb_speed": True}, 3),
        "tarred audio": ({"is_tarred": True, "tarred_audio_filepaths": str(folder / "audio_0.tar")}, 2),
    }
    for name, (settings, passes) in loaders.items():
        config, lengths = small_recipe(checkout, folder), Counter()
        config.model.train_ds.merge_with(settings)
        callback = preflight.lightning.Preflight(memory=MEMORY, validation=False, progress=False)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}
        quiet |= {"enable_model_summary": False, "limit_train_batches": 40}
        trainer = lightning.Trainer(
            accelerator="cpu", callbacks=[callback, Counting()], max_epochs=1, max_steps=40, **quiet
        )
        trainer.fit(EncDecCTCModelBPE(config.model, trainer))
        served = sum(lengths.values())
        assert callback.plan.confirmed and (served > passes * CUTS if "tarred" in name else served == passes * CUTS)
        print(f"{name}: {served} cuts in {trainer.global_step} steps", flush=True)


if __name__ == "__main__":
    logging.setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as temporary:
        write_corpus(Path(temporary))
        check_loading(sys.argv[1], Path(temporary), write_tokenizer(Path(temporary), 40))
        check_callback(sys.argv[1], Path(temporary))
