"""From a ``--model`` value to a workload."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from preflight.corpus.tokenizers import TokenizerLike
from preflight.errors import InputError, NothingFits
from preflight.integrations import FRAMEWORKS, supplied
from preflight.probing.conformer import SIZES, ConformerTrainer
from preflight.probing.meter import DeviceName, resolve_device
from preflight.probing.workload import Workload
from preflight.scripts import import_file

STAND_INS = {"cpu": "conformer-tiny", "cuda": "conformer-medium"}


def load_workload(
    spec: str | None,
    device: DeviceName = "cpu",
    tokenizer: TokenizerLike | None = None,
    options: Mapping[str, object] | None = None,
    recipe_flags: Sequence[str] = (),
) -> Workload:
    """``spec`` is as for ``--model``; None gives the stand-in. ``options`` are keyword arguments for its builder.

    >>> workload = preflight.load_workload("conformer-tiny", "cpu", options={"precision": "fp32"})
    """
    device = resolve_device(device)
    if device.type == "cuda":
        torch.cuda.set_device(device)  # so that a bare .cuda() means this card
    name = spec or STAND_INS[device.type]
    kind, _, rest = name.partition(":")
    build: Callable[..., object]
    if name in SIZES:
        build = partial(ConformerTrainer, name)
    elif kind in FRAMEWORKS:
        build = partial(supplied(kind, "workload"), rest)
    else:
        build = _user_function(name)
    if recipe_flags and "recipe_flags" not in inspect.signature(build).parameters:
        raise InputError(f"The flags after -- are for an icefall recipe, and the model is {name}. Use --option for it.")
    try:
        workload = _call(
            build, name, {"device": device, "tokenizer": tokenizer, "recipe_flags": recipe_flags}, options or {}
        )
    except torch.cuda.OutOfMemoryError:
        raise NothingFits(
            f"Nothing fits: the weights of {name} alone fill {device}. Free the card, or use a larger."
        ) from None
    if isinstance(workload, ConformerTrainer):
        return workload.workload(is_stand_in=spec is None)
    if not isinstance(workload, Workload):
        raise InputError(f"{name} returned a {type(workload).__name__}. Return preflight.Workload(train_step=...).")
    return replace(workload, name=name) if workload.name == Workload.name else workload


def _call(build: Callable[..., object], name: str, offered: dict[str, object], options: Mapping[str, object]) -> object:
    signature = inspect.signature(build)
    arguments = {key: value for key, value in offered.items() if key in signature.parameters} | dict(options)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        known = ", ".join(key for key in signature.parameters if key not in offered) or "none"
        raise InputError(f"{name}: {error}. Its options, given as --option NAME=VALUE, are: {known}.") from None
    return build(**arguments)


def _user_function(spec: str) -> Callable[..., object]:
    where, _, name = spec.rpartition(":")
    if not where or not name.isidentifier():
        raise InputError(
            f"--model is {spec!r}, expected file.py:function, module:function, icefall:RECIPE_DIR, hf:NAME, "
            f"or one of {', '.join(SIZES)}."
        )
    if where.endswith(".py"):
        module = import_file(Path(where))
    else:
        sys.path.insert(0, "")  # as python -m would
        try:
            module = importlib.import_module(where)
        except ModuleNotFoundError as error:
            if not f"{where}.".startswith(f"{error.name}."):
                raise
            raise InputError(f"--model: there is no module {where}. For a file, write {where}.py:{name}.") from None
    function = getattr(module, name, None)
    if not callable(function):
        raise InputError(f"{where} has no function {name}. Define one that returns a preflight.Workload.")
    return function
