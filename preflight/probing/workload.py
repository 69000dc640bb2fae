"""What preflight needs to know of a model: how to run one step of a given shape."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from preflight.corpus.corpus import Corpus
from preflight.corpus.tokenizers import TokenizerLike
from preflight.errors import InputError, NothingFits
from preflight.memory.limits import Limits
from preflight.memory.profile import Loaders, Setup
from preflight.memory.shape import Shape
from preflight.planning.nothing_fits import OverBudget
from preflight.planning.plan import Plan, Request
from preflight.probing.meter import DeviceName

Step = Callable[[Any], object]  # of a Shape, or of a batch where the workload has Batches


class Batches(Protocol):
    """Real data, which cannot make every shape."""

    def nearest(self, shape: Shape) -> Shape:
        """The shape that ``load`` gives for this one. No real batch within ``shape`` is larger."""

    def load(self, shape: Shape, shortened: bool) -> Sequence[object]:
        """Batches that between them hold the worst case, as long or as short as augmentation makes them."""


@runtime_checkable
class PaddingTest(Protocol):
    """Batches that need fewer steps once it is known that padding costs as much as audio and text do."""

    padding_is_free: bool | None  # None until it has been tested

    def mostly_padding(self, shape: Shape) -> Callable[[], Sequence[object]] | None:
        """What loads a batch of this shape whose other rows are short; None if the data cannot make one."""


@dataclass(frozen=True)
class Order:
    """What :func:`preflight.run` was asked to plan."""

    corpus: Corpus
    dev: Corpus | None
    device: DeviceName
    memory: str | int | None
    world_size: int | None
    request: Request
    progress: bool


@dataclass(frozen=True)
class Workload:
    """A model's training step, on a batch of any shape.

    >>> def step(shape):
    ...     model(torch.randn(shape.cuts, round(100 * shape.seconds), 80)).sum().backward()
    ...     optimizer.step(); optimizer.zero_grad()
    >>> workload = preflight.Workload(step, state=[model, optimizer])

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
    tokenizer: TokenizerLike | None = None
    limits: Limits = Limits()
    state: Sequence[object] = ()
    transforms: Sequence[object] = ()
    accumulation_steps: int = 1
    name: str = "your model"
    settings: Mapping[str, object] = field(default_factory=dict)
    is_stand_in: bool = False
    # For integrations:
    loaders: Loaders = Loaders()
    setup: Setup | None = None
    variant: str | None = None  # the setup's choices that change memory
    batches: Batches | None = None  # train_step then gets these in place of a shape
    eval_batches: Batches | None = None  # and eval_step these
    trains: bool = True  # or train_step is a validation step, which no optimizer follows
    planned_runs: int | None = None  # for the plan's own batches, where the framework's advice needs runs too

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

    # An integration overrides the rest, where its framework does not batch as lhotse does.

    def set_up_for(self, order: Order) -> AbstractContextManager[Workload]:
        """The workload to measure for this order."""
        return nullcontext(self)

    def corpora_to_probe(self, order: Order) -> tuple[Corpus, Corpus | None]:
        return order.corpus, order.dev

    def confirmed(
        self, plan: Plan, confirm_buckets: Callable[[Plan], Plan], device: DeviceName, progress: bool
    ) -> Plan:
        """A framework whose advice makes other batches than the plan's own runs those here too."""
        return confirm_buckets(plan)

    def with_remedies(self, plan: Plan, order: Order) -> Plan:
        return plan

    def explained(self, error: OverBudget, order: Order) -> NothingFits:
        return error
