"""How a Hugging Face ``Trainer`` was set up when it was measured, as plain values."""

from __future__ import annotations

from msgspec import Struct, structs

from preflight.errors import InputError
from preflight.memory.profile import Profile, Setup
from preflight.memory.shape import Amount, Count, PositiveCount, Shape

Arguments = dict[str, bool | int | str]


class ClipBytes(Struct, frozen=True, kw_only=True):
    """The size of a tensor that has a row for each clip."""

    fixed: Amount = 0.0
    per_second: Amount = 0.0
    per_token: Amount = 0.0

    def of(self, shape: Shape) -> int:
        return int(shape.cuts * (self.fixed + self.per_second * shape.seconds + self.per_token * shape.tokens))


class Batching(Struct, frozen=True, kw_only=True):
    """The largest batches of a Trainer's run, and their peaks with everything that it holds beside them."""

    train: Shape
    accumulation_steps: PositiveCount
    peak_bytes: Count
    largest_batch_size: PositiveCount  # before it is rounded down to divide the effective batch
    evaluation: Shape
    eval_peak_bytes: Count


class TrainerSetup(Struct, frozen=True, kw_only=True):
    precision: str = "fp32"
    checkpointing: bool = False
    optimizer: str | None = None  # the Trainer's name for it; None for one that the user built
    frozen: str | None = None  # the model's method that froze its encoder
    beams: Count = 0  # above 0, evaluation generates
    is_seq2seq: bool = False
    effective_batch_size: PositiveCount | None = None
    most_batch_size: PositiveCount | None = None  # the size being judged; no larger one is tried
    given: Arguments = {}  # what the user's Trainer had; empty where only a model was named
    stores_outputs: bool = True  # for compute_metrics
    resamples: bool = False  # the user has said that the dataset does
    streams: bool = False  # the training set is iterable
    dev_streams: bool = False
    reads_columns: bool = True  # or a row's sizes were found by loading it
    reads_text: bool = True
    evaluates_any_shape: bool = True  # or only real rows could be run
    holds_gradients: bool = False  # steps were measured with an earlier batch's gradients alive
    input_name: str = "input_values"
    input_seconds: tuple[float, float] = (1 / 16_000, 0.0)  # a prepared row's: for each item of its input, and in all
    inputs: ClipBytes = ClipBytes()
    outputs: ClipBytes = ClipBytes()  # what evaluation stores for compute_metrics
    ran: Batching | None = None  # counts only in a plan that is confirmed
    # In the words of the transformers that was measured.
    checkpointing_argument: str = "gradient_checkpointing"
    default_optimizer: str | None = None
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


def with_setup(profile: Profile, **changes: object) -> Profile:
    return structs.replace(profile, setup=Setup.of("hf", structs.replace(setup_of(profile), **changes)))
