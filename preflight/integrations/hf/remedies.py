"""When little or nothing fits: measuring what each change of setup would give."""

from __future__ import annotations

import importlib.util
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from msgspec import structs

from preflight.corpus.hf_tokenizers import first_line
from preflight.errors import NothingFits
from preflight.integrations.hf.setup import Remedy, ranking
from preflight.integrations.hf.workload import TrainerWorkload
from preflight.memory.budget import Budget, budget_for
from preflight.memory.shape import Shape
from preflight.planning.selection import nothing_fits
from preflight.probing.explorer import Explorer
from preflight.probing.meter import open_meter
from preflight.probing.prober import Prober, probing
from preflight.units import format_seconds

MOST_CLIPS = 256  # a remedy that gives this many has solved the problem


@dataclass(frozen=True)
class Card:
    """Where to measure, and for how many ranks."""

    memory: str | int | None
    world_size: int | None
    progress: bool

    def probing(self, workload: TrainerWorkload, title: str) -> Any:
        return probing(workload, open_meter(workload.subject.device, self.memory), title, self.progress)

    def budget(self, prober: Prober) -> Budget:
        return budget_for(prober.device(), prober.model(), world_size=self.world_size)


def largest_batch(workload: TrainerWorkload, clip: Shape, most: int, card: Card, title: str) -> Remedy:
    """How many clips of this size fit, up to ``most``."""
    with card.probing(workload, title) as prober:
        try:
            first = prober.warm_up(clip)
        except NothingFits:
            return Remedy(title, clip, 0)
        budget = card.budget(prober)
        usable, ranks = budget.usable_bytes, budget.world_size
        explorer = Explorer(prober, usable)
        explorer.measurements.append(first.measurement)
        if first.measurement.peak_bytes < usable:
            explorer.explore([clip], clip, most)
    curve, setup = explorer.curve(), workload.setup
    size = min(int(curve.capacity(clip.seconds, clip.tokens, usable)), most)
    if size > 1:  # less the clips that the Trainer fetches ahead, so that it compares with the plan's own size
        ahead = max((setup.effective_batch_size or 0) // ranks - size, 0) + size * (
            workload.subject.device.type == "cpu"
        )
        size = int(np.clip(curve.capacity(clip.seconds, clip.tokens, usable - ahead * setup.inputs.of(clip)), 1, size))
    fastest = max(run.shape.cuts / run.step_seconds for run in explorer.measurements)
    return Remedy(title, clip, size, fastest * bool(size))


def measure(workload: TrainerWorkload, clip: Shape, card: Card) -> tuple[Remedy, ...]:
    """Each remedy alone, and those that ran together; the largest batch first, and among equals the fastest."""

    def tried(name: str, changes: dict[str, Any]) -> Remedy:
        try:
            with workload.changed(**changes) as changed:
                return largest_batch(changed, clip, MOST_CLIPS, card, name)
        except Exception as error:  # one remedy that this model cannot take says nothing of the others
            return Remedy(name, clip, 0, failure=f"{type(error).__name__} ({first_line(error.__cause__ or error)})")

    candidates = _candidates(workload)
    remedies = [tried(name, changes) for name, changes in candidates.items()]
    working = [remedy.name for remedy in remedies if remedy.failure is None]
    if len(working) > 1:
        together = {field: value for name in working for field, value in candidates[name].items()}
        remedies.append(tried(" + ".join(working), together))
    return tuple(sorted(remedies, key=lambda remedy: (-remedy.batch_size, -remedy.clips_per_second)))


def explain_nothing_fits(workload: TrainerWorkload, clip: Shape, card: Card) -> NothingFits:
    if largest_batch(workload, clip, 1, card, "Measuring").batch_size:
        lighter = "fewer beams, or evaluating the loss alone" if workload.setup.beams else "shorter dev clips"
        return NothingFits(f"Nothing fits: one clip trains, but evaluating one does not. What would help: {lighter}.")
    with card.probing(workload, "Measuring") as prober:
        model, budget = prober.model(), card.budget(prober)
    if (workload.setup.optimizer or "").startswith("adamw_torch") and "bit" not in str(workload.setup.optimizer):
        model = structs.replace(model, optimizer_bytes=2 * model.gradient_bytes)  # it never got to allocate them
    remedies = measure(workload, clip, card)
    cause, _, advice = str(nothing_fits(model, budget, None)).partition(" What would help: ")
    others = [item for item in advice.split("; ") if item.startswith("freeing")]
    others += [] if any(remedy.batch_size for remedy in remedies) else ["a larger card", "a smaller model"]
    if not workload.limits.pads_to_seconds and not any(remedy.batch_size for remedy in remedies):
        others.append(f"clips shorter than {format_seconds(clip.seconds)}")
    rest = f" What would help: {'; '.join(others)}." if others else ""
    return NothingFits(f"{cause.replace('one short cut', 'one clip')} {ranking(remedies)}{rest}")


def _candidates(workload: TrainerWorkload) -> dict[str, dict[str, Any]]:
    setup, subject = workload.setup, workload.subject
    model, on_gpu = subject.architecture.model, subject.device.type == "cuda"
    found: dict[str, dict[str, Any]] = {}
    if not (setup.checkpointing or getattr(model, f"is_{setup.checkpointing_argument}", False)):
        found["gradient checkpointing"] = {"checkpointing": True}
    if setup.precision == "fp32":
        precision = "fp16" if on_gpu and torch.cuda.get_device_capability(subject.device) < (8, 0) else "bf16"
        found[precision] = {"precision": precision}
    if not setup.frozen:
        if hasattr(model, "freeze_feature_encoder"):
            if any(tensor.requires_grad for name, tensor in model.named_parameters() if ".conv_layers." in name):
                found["freeze_feature_encoder"] = {"frozen": "freeze_feature_encoder"}
        elif hasattr(model, "freeze_encoder") and any(t.requires_grad for t in model.get_encoder().parameters()):
            found["freeze_encoder"] = {"frozen": "freeze_encoder"}
    if subject.trainer.optimizer is None and setup.optimizer in ("adamw_torch", "adamw_torch_fused", "adamw_hf"):
        lighter = "adamw_bnb_8bit" if on_gpu and importlib.util.find_spec("bitsandbytes") else "adafactor"
        found[f"optimizer {lighter}"] = {"optimizer": lighter}
    return found
