"""Training and evaluation steps that allocate as the ``Trainer``'s do.

No ``TrainingArguments`` or ``Accelerator`` is made here: making one resets the state of every Trainer in the process.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from preflight.corpus.hf_tokenizers import first_line
from preflight.errors import InputError
from preflight.extras import import_extra
from preflight.integrations.hf.architecture import Architecture
from preflight.integrations.hf.batches import Batch, made_up_batch
from preflight.integrations.hf.setup import TrainerSetup
from preflight.memory.shape import Shape
from preflight.probing.precision import PRECISIONS, grad_scaler

transformers = import_extra("transformers", "transformers", "A Hugging Face model")
accelerate = import_extra("accelerate", "transformers", "A Hugging Face model")

if TYPE_CHECKING:
    from transformers import Trainer

USUAL_NEW_TOKENS = 256  # where neither the model nor the arguments say how far generation goes


@dataclass(frozen=True)
class TrainerParts:
    """What is measured, whatever the setup."""

    architecture: Architecture
    trainer: Trainer  # a copy of the user's, or a bare one that holds only a model and arguments
    device: torch.device
    is_live: bool = False


class Steps:
    """Make one after :func:`configure`, since the optimizer takes only the parameters that are not frozen.

    A step takes a batch, or a shape for which it makes one up.
    """

    def __init__(self, parts: TrainerParts, setup: TrainerSetup) -> None:
        self.parts, self.setup, self.model = parts, setup, parts.architecture.model
        self.optimizer = _optimizer(parts.trainer, setup.optimizer)
        own = parts.trainer.accelerator.scaler if parts.is_live else None
        self.scaler = own or grad_scaler(setup.precision == "fp16" and not parts.is_live)

    def train(self, batch: Batch | Shape) -> None:
        self.update(batch, self.setup.holds_gradients)

    def update(self, batch: Batch | Shape, holds_gradients: bool) -> None:
        """The last batch of an update, and the optimizer's step."""
        model, optimizer, scaler = self.model, self.optimizer, self.scaler
        model.train()
        getattr(optimizer, "train", lambda: None)()  # schedule-free optimizers have modes
        if holds_gradients:
            for tensor in model.parameters():
                tensor.grad = torch.zeros_like(tensor) if tensor.requires_grad else None
        inputs, trainer = self.on_device(batch), self.parts.trainer
        with self._as_prepared():
            if self.parts.is_live:
                trainer.training_step(model, inputs, _label_count(trainer, inputs))
            else:
                scaler.scale(model(**inputs).loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        model.zero_grad(set_to_none=True)

    def evaluate(self, batch: Batch | Shape) -> object:
        """Returns what the Trainer would keep for ``compute_metrics``, unless that is generated text."""
        self.model.eval()
        inputs, trainer = self.on_device(batch), self.parts.trainer
        with torch.no_grad(), self._as_prepared():
            if self.setup.beams:
                self._generate(inputs)
            loss_only = bool(self.setup.beams) or not self.setup.stores_outputs
            if not self.parts.is_live:
                outputs = self.model(**inputs)
                return None if loss_only else (outputs.logits, outputs.get("encoder_last_hidden_state"))
            _, logits, labels = trainer.prediction_step(self.model, inputs, loss_only)
            if logits is not None and trainer.preprocess_logits_for_metrics is not None:
                logits = trainer.preprocess_logits_for_metrics(logits, labels)
            return logits

    def on_device(self, batch: Batch | Shape) -> Batch:
        if isinstance(batch, Shape):
            batch = made_up_batch(self.parts.architecture, batch)
        return accelerate.utils.send_to_device(dict(batch), self.parts.device)

    def _generate(self, batch: Batch) -> None:
        """The last and largest moment of decoding, reached in two passes instead of hundreds."""
        model, architecture = self.model, self.parts.architecture
        inputs, prompt = (self._encoder_decoder_inputs if architecture.is_seq2seq else self._decoder_inputs)(batch)
        windows = 2 if architecture.window_seconds else 0  # Whisper copies its input for each segment
        copies = [inputs[architecture.input_name].clone() for _ in range(windows)]
        names = ("decoder_start_token_id", "pad_token_id", "eos_token_id")
        tokens = {name: getattr(model.generation_config, name) or getattr(model.config, name, None) for name in names}
        settings = transformers.GenerationConfig(
            max_length=prompt + 2, min_length=prompt + 2, num_beams=self.setup.beams, use_cache=True, **tokens
        )
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        with inner.get_output_embeddings().register_forward_pre_hook(lambda _, given: (given[0][:, -1:],)):
            transformers.GenerationMixin.generate(inner, **inputs, generation_config=settings)
        del copies

    def _encoder_decoder_inputs(self, batch: Batch) -> tuple[dict[str, torch.Tensor], int]:
        architecture = self.parts.architecture
        inputs = {key: batch[key] for key in (architecture.input_name, "attention_mask") if key in batch}
        features = inputs[architecture.input_name]
        if architecture.window_seconds:  # ignored, but generate warns without one
            inputs.setdefault("attention_mask", torch.ones_like(features[:, 0], dtype=torch.bool))
        length = architecture.limits().max_tokens or max(2 * batch["labels"].shape[1], self._new_tokens)
        prompt = torch.tensor(architecture.labels(length - 2), device=features.device).repeat(len(features), 1)
        prompt[:, 0] = self.model.config.decoder_start_token_id
        return inputs | {"decoder_input_ids": prompt}, length - 2

    def _decoder_inputs(self, batch: Batch) -> tuple[dict[str, torch.Tensor], int]:
        inputs = {key: value for key, value in batch.items() if key != "labels"}
        for key in inputs.keys() & {"input_ids", "attention_mask"}:
            inputs[key] = torch.nn.functional.pad(inputs[key], (0, self._new_tokens), value=1)
        return inputs, inputs["input_ids"].shape[1]

    @property
    def _new_tokens(self) -> int:
        config = self.model.generation_config
        asked = getattr(self.parts.trainer.args, "generation_max_length", None)
        return max(filter(None, (config.max_new_tokens, config.max_length, asked)), default=USUAL_NEW_TOKENS)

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


def _label_count(trainer: Trainer, batch: Batch) -> torch.Tensor | None:
    """What the Trainer passes as ``num_items_in_batch``, without asking the other ranks."""
    is_counted = trainer.model_accepts_loss_kwargs or trainer.compute_loss_func is not None
    return batch["labels"].ne(-100).sum() if is_counted and torch.is_tensor(batch.get("labels")) else None


def _set(stack: ExitStack, owner: object, name: str, value: object) -> None:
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
    attributes = [(vars(owner), dict(vars(owner))) for owner in (*model.modules(), parts.architecture.config)]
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


def _optimizer(trainer: Trainer, name: str | None) -> torch.optim.Optimizer:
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
