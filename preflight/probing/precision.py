"""Mixed precision, the same way in every supported torch."""

import torch

PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def grad_scaler(enabled: bool) -> "torch.amp.GradScaler":
    """Starts at scale 1, as icefall's does, so that the first steps are not skipped."""
    make = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler  # moved in torch 2.3
    return make(enabled=enabled, init_scale=1.0)
