"""Finding what a step or a dataset uses: models, optimizers, tokenizers and random generators."""

import random
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from preflight.corpus.tokenizers import Tokenizer, as_tokenizer

MOST_PARTS = 64  # a longer container is data, not configuration
MOST_RECORDS = 10_000  # in a list or dict that a step appends to

Generator = random.Random | np.random.RandomState | np.random.Generator | torch.Generator


def reachable(roots: Iterable[object], depth: int) -> list[Any]:
    """The roots and what they hold, ``depth`` attributes deep. A function holds the variables that it names."""
    seen: dict[int, object] = {}
    waiting = deque((root, depth) for root in roots)
    while waiting:
        value, left = waiting.popleft()
        if value is None or isinstance(value, str | int | float | type | types.ModuleType) or id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, dict | list | tuple):
            items = value.values() if isinstance(value, dict) else value
            waiting.extend((item, left) for item in (items if len(value) <= MOST_PARTS else ()))
        elif isinstance(value, partial):
            waiting.extend((part, left) for part in (value.func, value.args, value.keywords))
        elif isinstance(value, types.MethodType):
            waiting.extend([(value.__func__, left), (value.__self__, left)])
        elif left and isinstance(value, types.FunctionType):
            named = [read() for read, _ in _variables(value)]
            waiting.extend((part, left - 1) for part in (*named, value.__defaults__, value.__kwdefaults__))
        elif left and isinstance(attributes := getattr(value, "__dict__", None), dict):
            waiting.extend((part, left - 1) for part in attributes.values())
    return list(seen.values())


def _variables(function: types.FunctionType) -> Iterator[tuple[Callable[[], object], Callable[[object], None]]]:
    """A reader and a writer for each variable that the function takes from outside itself."""
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            cell.cell_contents  # noqa: B018
            yield partial(getattr, cell, "cell_contents"), partial(setattr, cell, "cell_contents")
    for name in _names(function.__code__) & function.__globals__.keys():
        yield partial(function.__globals__.get, name), partial(function.__globals__.__setitem__, name)


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*inner)


def state_of(step: Callable[..., object]) -> list[object]:
    """What the step names that has a ``state_dict``, such as a scheduler or a scaler, and the lists it may fill."""
    stateful = [
        value
        for value in reachable([step], 2)
        if callable(getattr(type(value), "state_dict", None)) and not isinstance(value, DataLoader | Dataset | Sampler)
    ]
    named = [read() for function in reachable([step], 0) for read, _ in _own_variables(function)]
    return stateful + [value for value in named if type(value) in (list, dict, deque) and len(value) <= MOST_RECORDS]  # type: ignore[arg-type]


def _own_variables(value: object) -> list[tuple[Callable[[], object], Callable[[object], None]]]:
    return list(_variables(value)) if isinstance(value, types.FunctionType) else []


@contextmanager
def variables_restored(step: Callable[..., object]) -> Iterator[None]:
    """A counter that the step keeps in a global or nonlocal variable has its old value afterwards."""
    saved = [(write, read()) for function in reachable([step], 0) for read, write in _own_variables(function)]
    try:
        yield
    finally:
        for write, value in saved:
            write(value)


def generators_in(*owners: object) -> list[Generator]:
    found = [value for value in reachable(owners, 4) if isinstance(value, Generator)]
    return [generator for generator in found if not isinstance(generator, random.SystemRandom)]


def tokenizer_in(*owners: object) -> Tokenizer | None:
    """The SentencePiece or Hugging Face tokenizer that they hold, if they hold exactly one."""
    marks = ("serialized_model_proto", "convert_tokens_to_ids")
    held = [as_tokenizer(value) for value in reachable(owners, 3) if any(hasattr(type(value), m) for m in marks)]
    return held[0] if len({tokenizer.unit.fingerprint for tokenizer in held}) == 1 else None
