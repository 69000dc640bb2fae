"""How a Hugging Face ``Trainer`` was set up when it was measured, as plain values."""

from __future__ import annotations

from msgspec import Struct

from preflight.errors import InputError
from preflight.memory.profile import Profile
from preflight.memory.shape import Amount, Count, PositiveCount, Shape

Arguments = dict[str, bool | int | str]


class ClipBytes(Struct, frozen=True, kw_only=True):
    """The size of a tensor that has a row for each clip."""

    fixed: Amount = 0.0
    per_second: Amount = 0.0
    per_token: Amount = 0.0

    def of(self, shape: Shape) -> int:
        return int(shape.cuts * (self.fixed + self.per_second * shape.seconds + self.per_token * shape.tokens))


class TrainerSetup(Struct, frozen=True, kw_only=True):
    precision: str = "fp32"
    checkpointing: bool = False
    optimizer: str | None = None  # the Trainer's name for it; None for one that the user built
    frozen: str | None = None  # the model's method that froze its encoder
    beams: Count = 0  # above 0, evaluation generates
    is_seq2seq: bool = False
    effective_batch_size: PositiveCount | None = None
    streams: bool = False  # the training set is iterable
    holds_gradients: bool = False  # steps were measured with an earlier batch's gradients alive
    input_name: str = "input_values"
    input_seconds: tuple[float, float] = (1 / 16_000, 0.0)  # a prepared row's: for each item of its input, and in all
    inputs: ClipBytes = ClipBytes()
    outputs: ClipBytes = ClipBytes()  # what evaluation stores for compute_metrics
    # In the words of the transformers that was measured.
    checkpointing_argument: str = "gradient_checkpointing"
    sampling_arguments: Arguments = {}
    transformers_version: str = ""

    def __repr__(self) -> str:
        """The choices that change a step's memory, and so a profile's fingerprint."""
        choices = [self.precision, self.optimizer or "your optimizer"]
        choices += ["gradient checkpointing"] * self.checkpointing
        choices += [self.frozen.replace("freeze", "frozen").replace("_", " ")] if self.frozen else []
        return ", ".join(choices + [f"{self.beams} beams"] * (self.beams > 1))


def setup_of(profile: Profile) -> TrainerSetup:
    if profile.setup is None or profile.setup.framework != "hf":
        raise InputError(f"The plan is for {profile.model.name}. TrainingArguments need a plan of an hf: model.")
    return profile.setup.read(TrainerSetup)
