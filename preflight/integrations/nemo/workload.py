"""``--model nemo:``: a NeMo model's own training and validation steps, on made-up audio."""

from __future__ import annotations

import os
from typing import Any

import torch

from preflight.errors import InputError
from preflight.integrations.nemo.loading import Config, build_model, read_config, require_nemo
from preflight.memory.limits import Limits
from preflight.memory.profile import Loaders, Setup
from preflight.memory.shape import Shape
from preflight.probing.precision import PRECISIONS, grad_scaler
from preflight.probing.workload import Workload

SPEED_FACTORS = (0.9, 1.1)  # of perturb_speed
# Lightning's names, as the type that autocast computes in and the type of the weights.
MODES = {
    **dict.fromkeys(("32", "32-true", "fp32"), ("fp32", "fp32")),
    **dict.fromkeys(("16", "16-mixed", "fp16"), ("fp16", "fp32")),
    **dict.fromkeys(("bf16", "bf16-mixed"), ("bf16", "fp32")),
    "bf16-true": ("bf16", "bf16"),
}


def nemo_workload(
    path: str,
    device: torch.device,
    tokenizer: object = None,
    precision: str | int | None = None,
    model_class: str | None = None,
    **changes: object,
) -> Workload:
    """``precision`` is as for Lightning; default: the configuration's ``trainer.precision``, or else 32."""
    if not os.path.isfile(path):
        raise InputError(f"{path}: no such file. After nemo:, give a YAML configuration or a .nemo file.")
    require_nemo()
    from lightning.pytorch import Trainer
    from omegaconf import OmegaConf

    config = read_config(path, changes)

    def setting(key: str, default: Any = None) -> Any:
        return OmegaConf.select(config, key, default=default) or default

    mode = str(precision or setting("trainer.precision", 32))
    if mode not in MODES:
        raise InputError(f"precision is {mode!r}, expected one of {', '.join(MODES)}.")
    trainer = Trainer(barebones=True, accelerator="cpu")
    trainer.log_every_n_steps = 10**9  # or each step would decode its batch to log an error rate
    model = build_model(path, config, model_class, tokenizer, trainer).to(device, PRECISIONS[MODES[mode][1]])
    steps = _Steps(model, config, PRECISIONS[MODES[mode][0]], keeps_average=setting("exp_manager.ema.enable", False))
    devices, limits = setting("trainer.devices", 1), Limits(supervisions="any")
    if setting("model.train_ds.perturb_speed"):
        limits = limits.with_speed_factors(SPEED_FACTORS)
    per_node = devices if isinstance(devices, int) else 0 if isinstance(devices, str) else len(devices)
    visible = torch.cuda.device_count() if device.type == "cuda" else 1
    return Workload(
        steps.train,
        steps.validate,
        tokenizer=getattr(getattr(model, "tokenizer", None), "tokenizer", None),
        limits=limits,
        state=[model, steps.optimizer, steps.scaler],
        accumulation_steps=setting("trainer.accumulate_grad_batches", 1),
        name=setting("name", os.path.basename(path)),
        settings={"precision": MODES[mode], "average": bool(steps.average)},
        loaders=Loaders(world_size=(per_node if per_node > 0 else visible) * setting("trainer.num_nodes", 1)),
        setup=Setup("nemo", {"precision": mode}),
    )


class _Steps:
    def __init__(self, model: Any, config: Config, dtype: torch.dtype, keeps_average: bool) -> None:
        self._model, self._dtype = model, dtype
        self._rate = config.model.get("sample_rate") or config.model.preprocessor.sample_rate
        model.log = lambda *arguments, **keywords: None
        for part in model.modules():
            if hasattr(part, "log_prediction"):
                part.log_prediction = False
        chosen = {key: value for key, value in (config.model.get("optim") or {}).items() if key != "sched"}
        self.optimizer, _ = model.setup_optimization(chosen or {"name": "adamw", "lr": 1e-4})
        self.scaler = grad_scaler(dtype == torch.float16 and model.device.type == "cuda")
        self.average = [tensor.detach().clone() for tensor in model.parameters()] if keeps_average else []

    def train(self, shape: Shape) -> None:
        self._model.train()
        self._model.on_train_epoch_start()
        with self._autocast():
            loss = self._model.training_step(self._batch(shape), 0)["loss"]
        self.optimizer.zero_grad()  # after the forward pass, as Lightning does
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        for average, tensor in zip(self.average, self._model.parameters()):
            average.lerp_(tensor.detach(), 0.001)

    def validate(self, shape: Shape) -> None:
        self._model.eval()
        with torch.no_grad(), self._autocast():
            self._model.validation_step(self._batch(shape), 0)
        self._model.validation_step_outputs.clear()

    def _autocast(self) -> torch.autocast:
        is_mixed = self._dtype != next(self._model.parameters()).dtype
        return torch.autocast(self._model.device.type, self._dtype if is_mixed else None, enabled=is_mixed)

    def _batch(self, shape: Shape) -> tuple[torch.Tensor, ...]:
        weights, samples, tokens = next(self._model.parameters()), round(shape.seconds * self._rate), shape.tokens
        lengths = torch.ones(shape.cuts, dtype=torch.long, device=weights.device)
        labels = (torch.arange(max(tokens, 1), device=weights.device) % 2 + 1).repeat(shape.cuts, 1)
        audio = torch.randn(shape.cuts, samples, device=weights.device, dtype=weights.dtype)
        return audio, lengths * samples, labels, lengths * max(tokens, 1)
