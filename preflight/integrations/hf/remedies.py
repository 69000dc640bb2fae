"""The changes of setup that are worth measuring when little or nothing fits."""

import importlib.util

import torch

from preflight.integrations.hf.setup import TrainerSetup
from preflight.integrations.hf.steps import TrainerParts


def candidates(parts: TrainerParts, setup: TrainerSetup) -> dict[str, dict[str, object]]:
    """By name, the fields of the setup that each changes."""
    model, on_gpu = parts.architecture.model, parts.device.type == "cuda"
    found: dict[str, dict[str, object]] = {}
    if not (setup.checkpointing or getattr(model, f"is_{setup.checkpointing_argument}", False)):
        found["gradient checkpointing"] = {"checkpointing": True}
    if setup.precision == "fp32":
        precision = "fp16" if on_gpu and torch.cuda.get_device_capability(parts.device) < (8, 0) else "bf16"
        found[precision] = {"precision": precision}
    if not setup.frozen:
        if hasattr(model, "freeze_feature_encoder"):
            if any(tensor.requires_grad for name, tensor in model.named_parameters() if ".conv_layers." in name):
                found["freeze_feature_encoder"] = {"frozen": "freeze_feature_encoder"}
        elif hasattr(model, "freeze_encoder") and any(t.requires_grad for t in model.get_encoder().parameters()):
            found["freeze_encoder"] = {"frozen": "freeze_encoder"}
    if parts.trainer.optimizer is None and setup.optimizer in ("adamw_torch", "adamw_torch_fused", "adamw_hf"):
        lighter = "adamw_bnb_8bit" if on_gpu and importlib.util.find_spec("bitsandbytes") else "adafactor"
        found[f"optimizer {lighter}"] = {"optimizer": lighter}
    return found
