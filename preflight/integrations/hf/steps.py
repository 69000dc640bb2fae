"""Training and evaluation steps that allocate as the ``Trainer``'s do.

No ``TrainingArguments`` or ``Accelerator`` is made here: making one resets the state of every Trainer in the process.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from preflight.corpus.hf_tokenizers import first_line
from preflight.errors import InputError
from preflight.extras import import_extra
from preflight.integrations.hf.architecture import Architecture
from preflight.integrations.hf.setup import TrainerSetup
from preflight.memory.shape import Shape
from preflight.probing.precision import PRECISIONS, grad_scaler

transformers = import_extra("transformers", "transformers", "A Hugging Face model")
accelerate = import_extra("accelerate", "transformers", "A Hugging Face model")

MakeBatch = Callable[[Shape], Any]


@dataclass(frozen=True)
class TrainerParts:
    """What is measured, whatever the setup."""

    architecture: Architecture
    trainer: Any  # the user's, or a bare one that holds only a model and arguments
    device: torch.device
    make_batch: MakeBatch
    is_live: bool = False


class Steps:
    """Make one after :func:`configure`, since the optimizer takes only the parameters that are not frozen."""

    def __init__(self, parts: TrainerParts, setup: TrainerSetup) -> None:
        self.parts, self.setup, self.model = parts, setup, parts.architecture.model
        self.optimizer = _optimizer(parts.trainer, setup.optimizer)
        self.scaler = grad_scaler(setup.precision == "fp16")

    def train(self, shape: Shape) -> None:
        model, optimizer, scaler = self.model, self.optimizer, self.scaler
        model.train()
        getattr(optimizer, "train", lambda: None)()  # schedule-free optimizers have modes
        if self.setup.holds_gradients:
            for tensor in model.parameters():
                tensor.grad = torch.zeros_like(tensor) if tensor.requires_grad else None
        batch = self._batch(shape)
        with self._as_prepared():
            scaler.scale(self._loss(batch)[0]).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        model.zero_grad(set_to_none=True)

    def evaluate(self, shape: Shape) -> None:
        self.model.eval()
        batch = self._batch(shape)
        with torch.no_grad(), self._as_prepared():
            if self.setup.beams:
                self._generate(batch)
            outputs = self._loss(batch)[1]
            if (preprocess := getattr(self.parts.trainer, "preprocess_logits_for_metrics", None)) is not None:
                ignored = ["loss", *getattr(self.model.config, "keys_to_ignore_at_inference", ())]
                kept = tuple(value for key, value in outputs.items() if key not in ignored)
                preprocess(outputs.logits if len(kept) == 1 or self.setup.beams else kept, batch["labels"])

    def _batch(self, shape: Shape) -> dict[str, Any]:
        device = self.parts.device
        batch = self.parts.make_batch(shape)
        return {key: value.to(device) if torch.is_tensor(value) else value for key, value in batch.items()}

    def _loss(self, batch: dict[str, Any]) -> tuple[torch.Tensor, Any]:
        """The outputs too while evaluating; in training the Trainer lets them go before the backward pass."""
        if not self.parts.is_live:
            outputs = self.model(**batch)
            return outputs.loss, None if self.model.training else outputs
        if self.model.training:
            return self.parts.trainer.compute_loss(self.model, dict(batch)), None
        return self.parts.trainer.compute_loss(self.model, dict(batch), return_outputs=True)

    def _generate(self, batch: dict[str, Any]) -> None:
        """The last and largest moment of decoding, reached in two passes instead of hundreds."""
        model, architecture = self.model, self.parts.architecture
        inputs = {key: batch[key] for key in (architecture.input_name, "attention_mask") if key in batch}
        features = inputs[architecture.input_name]
        copies = [features.clone() for _ in range(2 if architecture.window_seconds else 0)]  # Whisper's segments
        if architecture.window_seconds:  # ignored, but generate warns without one
            inputs.setdefault("attention_mask", torch.ones_like(features[:, 0], dtype=torch.bool))
        length = architecture.limits().max_tokens or max(2 * batch["labels"].shape[1], 256)
        prompt = torch.tensor(architecture.labels(length - 2), device=features.device).repeat(len(features), 1)
        prompt[:, 0] = start = model.config.decoder_start_token_id
        settings = transformers.GenerationConfig(
            max_length=length,
            min_length=length,
            num_beams=self.setup.beams,
            use_cache=True,
            decoder_start_token_id=start,
            pad_token_id=model.config.pad_token_id,
            eos_token_id=model.config.eos_token_id,
        )
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        with inner.get_output_embeddings().register_forward_pre_hook(lambda _, given: (given[0][:, -1:],)):
            transformers.GenerationMixin.generate(inner, **inputs, decoder_input_ids=prompt, generation_config=settings)
        del copies

    @contextmanager
    def _as_prepared(self) -> Iterator[None]:
        """As accelerate leaves a model: ``forward`` alone under autocast, and its outputs copied to float32."""
        model = self.model
        with ExitStack() as stack:
            if self.parts.architecture.is_ctc:  # a made-up batch that cannot be aligned must not spoil the weights
                _set(stack, model.config, "ctc_zero_infinity", True)
            if self.setup.precision != "fp32":
                forward = vars(model).get("_original_forward", model.forward)
                autocast = torch.autocast(self.parts.device.type, PRECISIONS[self.setup.precision])
                _set(stack, model, "forward", accelerate.utils.convert_outputs_to_fp32(autocast(forward)))
            yield


def _set(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    own = vars(owner)
    if name in own:
        stack.callback(own.__setitem__, name, own[name])
    else:
        stack.callback(own.pop, name)
    own[name] = value


def configure(parts: TrainerParts, setup: TrainerSetup) -> None:
    """Turn on what the setup asks of the model itself."""
    model = parts.architecture.model
    if setup.frozen:
        getattr(model, setup.frozen)()
    if not setup.checkpointing:
        return
    name = setup.checkpointing_argument
    try:
        options = dict(getattr(parts.trainer.args, f"{name}_kwargs", None) or {})
        layers = {key: options.pop(key) for key in ("every_n_layers", "offload") if key in options}
        getattr(model, f"{name}_enable")(options or None, **layers)
    except (TypeError, AttributeError, ValueError) as error:
        raise InputError(
            f"Gradient checkpointing cannot be turned on for {type(model).__name__}: {type(error).__name__}: "
            f"{first_line(error)}. This is not an out-of-memory error: the model's code does not match transformers "
            f"{transformers.__version__}. Use the version that it was written for, or turn checkpointing off."
        ) from error


@contextmanager
def configured(parts: TrainerParts, setup: TrainerSetup) -> Iterator[None]:
    """:func:`configure`, undone afterwards."""
    model = parts.architecture.model
    attributes = [(vars(owner), dict(vars(owner))) for owner in (*model.modules(), model.config)]
    hooks = [(module._forward_hooks, dict(module._forward_hooks)) for module in model.modules()]
    trains = [(tensor, tensor.requires_grad) for tensor in model.parameters()]
    try:
        configure(parts, setup)
        yield
    finally:
        for current, saved in (*attributes, *hooks):
            current.clear()
            current.update(saved)
        for tensor, requires_grad in trains:
            tensor.requires_grad = requires_grad


def _optimizer(trainer: Any, name: str | None) -> Any:
    """The Trainer's own if it has one; otherwise what it would make, made on a copy of it."""
    if (existing := trainer.optimizer) is not None:
        while hasattr(existing, "optimizer"):  # accelerate's wrapper would step its own gradient scaler
            existing = existing.optimizer
        return existing
    maker = copy.copy(trainer)
    if name is not None:
        names = transformers.training_args.OptimizerNames
        known = [option.value for option in names]
        if name not in known:
            raise InputError(f"optimizer is {name!r}, expected one that the Trainer names: {', '.join(known)}.")
        if name.endswith(("lomo", "layerwise")):
            raise InputError(f"{name} updates weights during the backward pass, which preflight cannot measure.")
        maker.args = copy.copy(trainer.args)
        maker.args.optim = names(name)
    try:
        maker.create_optimizer()
    except (ImportError, ValueError) as error:
        raise InputError(f"The Trainer cannot make the optimizer {name}: {first_line(error)}") from None
    return maker.optimizer
