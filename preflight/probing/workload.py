"""What preflight needs to know of a model: how to run one step of a given shape."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from preflight.errors import InputError
from preflight.memory.limits import Limits
from preflight.memory.profile import Recipe
from preflight.memory.shape import Shape

Step = Callable[[Shape], Any]


@dataclass(frozen=True)
class Workload:
    """
    :param train_step: runs forward, backward and the optimizer on a made-up batch of ``shape.cuts`` cuts, each of
        ``shape.seconds`` seconds and ``shape.tokens`` tokens.
    :param eval_step: the same for validation, as training runs it (with or without autocast, say).
    :param tokenizer: what ``shape.tokens`` counts; see :func:`preflight.scan`. Default: characters.
    :param limits: what the model cannot take on any card.
    :param state: what a step changes, such as ``[model, optimizer, scheduler, scaler]``. It is copied to host memory
        and restored afterwards. Modules and optimizers that the step uses are found and restored even if not listed.
    :param transforms: lhotse cut transforms that run after sampling; those that lengthen cuts are allowed for.
    :param accumulation_steps: above 1, room is left for the gradients of earlier batches, which ``train_step``
        need not imitate.
    :param settings: whatever else decides memory, such as precision. A profile is refused once these differ.
    :param is_stand_in: not the user's model, so that the report offers nothing to paste.
    """

    train_step: Step
    eval_step: Step | None = None
    tokenizer: Any = None
    limits: Limits = Limits()
    state: Sequence[Any] = ()
    transforms: Sequence[Any] = ()
    accumulation_steps: int = 1
    name: str = "your model"
    settings: Mapping[str, Any] = field(default_factory=dict)
    is_stand_in: bool = False
    recipe: Recipe | None = None  # set for icefall recipes

    def __post_init__(self) -> None:
        if not callable(self.train_step) or not (self.eval_step is None or callable(self.eval_step)):
            raise InputError("train_step and eval_step must be functions of one argument, the batch's shape.")
        if not isinstance(self.state, list | tuple):
            raise InputError("state must be a list, such as state=[model, optimizer].")
        if not isinstance(self.limits, Limits):
            raise InputError("limits must be a preflight.Limits, such as Limits(max_tokens=448).")
        if self.accumulation_steps < 1:
            raise InputError(f"accumulation_steps is {self.accumulation_steps}, expected 1 or more.")

    @property
    def effective_limits(self) -> Limits:
        return self.limits.with_transforms(self.transforms)
