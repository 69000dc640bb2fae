"""Building a NeMo speech recognition model from its configuration or its ``.nemo`` file, without its data."""

from __future__ import annotations

import os
import tarfile
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from preflight.errors import InputError
from preflight.files import read_text

USE_THE_CALLBACK = "Add preflight.lightning.Preflight() to its Trainer's callbacks, which measures any model."
DATA_SECTIONS = ("train_ds", "validation_ds", "test_ds")

Config = Any  # omegaconf's, which comes with NeMo


def require_nemo() -> None:

    if find_spec("nemo") is None:
        raise InputError('--model nemo: needs NeMo. Run it where you train, or: pip install "nemo_toolkit[asr]"')


def read_config(path: str, changes: Mapping[str, object]) -> Config:
    """The whole recipe. ``changes`` have dotted keys, as on NeMo's command line."""
    import yaml
    from nemo.collections.asr.models import ASRModel
    from omegaconf import DictConfig, OmegaConf

    try:
        config = (
            ASRModel.restore_from(path, return_config=True) if _is_saved(path) else OmegaConf.create(read_text(path))
        )
    except (yaml.YAMLError, tarfile.TarError, FileNotFoundError) as error:
        raise InputError(f"{path}: not a NeMo configuration or .nemo file ({error}). Check the path.") from None
    if isinstance(config, DictConfig) and "model" not in config:
        config = OmegaConf.create({"model": config})
    if not isinstance(config, DictConfig) or not isinstance(config.model, DictConfig) or "encoder" not in config.model:
        raise InputError(f"{path}: it has no model.encoder. Give the YAML file that you train with, or a .nemo file.")
    OmegaConf.set_struct(config, False)
    for key, value in changes.items():
        if "." not in key:
            raise InputError(
                f"nemo: has no option {key}. Give precision, model_class, or a key such as model.optim.name."
            )
        OmegaConf.update(config, key, value, force_add=True)
    return config


def build_model(path: str, config: Config, model_class: str | None, tokenizer: object, trainer: object) -> Any:
    from nemo.collections.asr import models
    from omegaconf import OmegaConf

    config = config.copy()
    for section in DATA_SECTIONS:
        config.model[section] = None
    if OmegaConf.select(config, "model.tokenizer.type") == "agg" or "prompt_format" in config.model.keys():  # noqa: SIM118
        raise InputError(f"{path}: its tokens depend on each cut's language or prompt. {USE_THE_CALLBACK}")
    name = (model_class or config.model.get("target") or _class_name(config.model)).rpartition(".")[2]
    kind = getattr(models, name, None)
    if not (isinstance(kind, type) and issubclass(kind, models.EncDecCTCModel | models.EncDecRNNTModel)):
        raise InputError(f"{path}: --model nemo: builds CTC and transducer models, not a {name}. {USE_THE_CALLBACK}")
    if (
        "tokenizer" in config.model
        and OmegaConf.is_missing(config.model.tokenizer, "dir")
        and isinstance(tokenizer, str)
    ):
        config.model.tokenizer.dir = os.path.dirname(os.path.abspath(tokenizer))
    if missing := sorted(OmegaConf.missing_keys(config.model)):
        raise InputError(f"{path}: {missing[0]} has no value. Give it as --option {missing[0]}=VALUE.")
    own = OmegaConf.create(OmegaConf.to_container(config.model, resolve=True))
    if _is_saved(path):
        return kind.restore_from(path, override_config_path=own, map_location="cpu", trainer=trainer)  # type: ignore[attr-defined]
    return kind(cfg=own, trainer=trainer)


def _is_saved(path: str) -> bool:
    return path.endswith(".nemo")


def _class_name(model: Config) -> str:
    """A recipe's script names the class; its configuration only implies it."""
    if "joint" not in model:
        return "EncDecCTCModelBPE" if "tokenizer" in model else "EncDecCTCModel"
    return f"EncDec{'HybridRNNTCTC' if 'aux_ctc' in model else 'RNNT'}{'BPE' * ('tokenizer' in model)}Model"
