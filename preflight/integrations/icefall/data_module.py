"""What a recipe does with its cuts before the model: read from its data module, which is run without any data."""

from __future__ import annotations

import argparse
import copy
import inspect
import linecache
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from unittest import mock

from lhotse.dataset import sampling
from msgspec import structs

from preflight.memory.profile import Loaders
from preflight.planning.settings import CLASS_NAMES, SamplerKind

_SETTINGS = ("max_duration", "max_cuts", "num_buckets", "quadratic_duration", "buffer_size", "num_samples")
_SWITCHES = ("drop_last", "shuffle", "concatenate_cuts")


@dataclass(frozen=True)
class Loading:
    """A call that builds a sampler, and the dataset that was built for it."""

    sampler: SamplerKind
    arguments: dict[str, Any]
    dataset: object


class _Built(BaseException):
    pass


def saves_sampler(compute_loss: Callable[..., object]) -> bool:
    """Whether the script that holds this function puts its sampler into checkpoints."""
    script = "".join(linecache.getlines(inspect.unwrap(compute_loss).__code__.co_filename))
    return bool(re.search(r"^[^#\n]*(sampler=\w+\.sampler\b|\.sampler\.state_dict\()", script, re.MULTILINE))


def trims_batches(compute_loss: Callable[..., object]) -> bool:
    return "filter_uneven_sized_batch" in inspect.unwrap(compute_loss).__code__.co_names


def read_loaders(data_module: type | None, flags: argparse.Namespace) -> tuple[Loaders, object]:
    """How the recipe samples with these flags, and its training dataset; the usual, where it cannot be read."""
    training = _loading(data_module, "train_dataloaders", flags)
    if training is None:
        given = {name: getattr(flags, name) for name in (*_SETTINGS, "drop_last", "shuffle") if hasattr(flags, name)}
        kind: SamplerKind = "bucketing" if getattr(flags, "bucketing_sampler", True) else "simple"
        return Loaders(sampler=kind, defaults=_settings(given)), None
    loaders = Loaders(sampler=training.sampler, defaults=_settings(training.arguments))
    # Validation follows a flag if another value of the flag comes through.
    marked = argparse.Namespace(**vars(flags) | {"max_duration": 98_765, "num_buckets": 987})
    dev = _loading(data_module, "valid_dataloaders", marked) or _loading(data_module, "dev_dataloaders", marked)
    if dev is not None:
        buckets, seconds = dev.arguments.get("num_buckets", 10), dev.arguments.get("max_duration")
        loaders = structs.replace(
            loaders,
            from_script=True,
            dev_buckets=None if buckets == marked.num_buckets else buckets,
            dev_max_duration=None if seconds == marked.max_duration else seconds,
        )
    return loaders, training.dataset


def _settings(arguments: Mapping[str, Any]) -> dict[str, bool | int | float | None]:
    numbers = {name: arguments[name] for name in _SETTINGS if isinstance(arguments.get(name), int | float)}
    return numbers | {name: bool(arguments[name]) for name in _SWITCHES if name in arguments}


def _loading(data_module: type | None, method: str, flags: argparse.Namespace) -> Loading | None:
    if data_module is None or not hasattr(data_module, method):
        return None

    def recorder(kind: SamplerKind) -> Callable[..., None]:
        def record(*given: object, **named: object) -> None:
            call = inspect.signature(getattr(sampling, CLASS_NAMES[kind])).bind(*given, **named)
            call.apply_defaults()
            variables = sys._getframe(1).f_locals.values()
            dataset = next((value for value in variables if type(value).__name__.endswith("Dataset")), None)
            raise _Built(Loading(kind, dict(call.arguments), dataset))

        return record

    function = inspect.unwrap(getattr(data_module, method))
    replaced: dict[str, object] = {name: recorder(kind) for kind, name in CLASS_NAMES.items()}
    replaced |= {name: mock.MagicMock() for name in ("load_manifest", "load_manifest_lazy", "CutMix")}  # for noise
    try:
        with ExitStack() as stack:
            stack.enter_context(mock.patch.dict(function.__globals__, replaced))
            for name in dir(data_module):
                if name.endswith("weights"):  # they are in a file
                    stack.enter_context(mock.patch.object(data_module, name, mock.MagicMock()))
            function(data_module(copy.copy(flags)), mock.MagicMock())
    except _Built as built:
        return built.args[0]
    except Exception:  # it needs its data, or builds a sampler of its own
        return None
    return None
