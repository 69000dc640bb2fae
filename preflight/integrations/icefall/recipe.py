"""Loading an unedited recipe: its own ``main`` parses the flags, and its own ``run`` builds the model.

``run`` is stopped where it turns to the data, and its variables are taken from there.
"""

import argparse
import inspect
import logging
import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, redirect_stderr
from dataclasses import replace
from io import StringIO
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any
from unittest import mock

import torch
from lhotse.dataset import CutConcatenate
from msgspec import structs

from preflight.corpus.tokenizers import SentencePiece, as_tokenizer
from preflight.errors import InputError
from preflight.integrations.icefall.command import Recipe
from preflight.integrations.icefall.data_module import read_loaders, saves_sampler, trims_batches
from preflight.integrations.icefall.steps import RecipeSteps, mismatch
from preflight.memory.profile import Setup
from preflight.probing.meter import DeviceName
from preflight.probing.workload import Workload
from preflight.scripts import import_file

SAMPLER_FLAGS = ("--max-duration", "--num-buckets", "--drop-last")


class _Stop(BaseException):
    pass


class LoadedRecipe(RecipeSteps):
    def __init__(
        self,
        script: Path,
        flags: Sequence[str],
        module: ModuleType,
        arguments: argparse.Namespace,
        values: dict[str, Any],
        frame_shift: float | None,
    ) -> None:
        classes = (value for name, value in vars(module).items() if name.lower().endswith("datamodule"))
        loaders, dataset = read_loaders(next(filter(inspect.isclass, classes), None), arguments)
        place = script.resolve().parts[-4:]
        name = "icefall:" + "/".join(place[:-1] if script.name == "train.py" else place)
        super().__init__(name, module.compute_loss, values, dataset, frame_shift)
        params = self.params
        if isinstance(self.tokenizer, SentencePiece) and os.path.isfile(params.get("bpe_model", "")):
            from_file = as_tokenizer(params["bpe_model"])  # records the path, so that a saved plan finds it again
            if from_file.unit.fingerprint == self.tokenizer.unit.fingerprint:
                self.tokenizer = from_file
        self._transforms = list(getattr(dataset, "cut_transforms", None) or ())
        if dataset is None and params.get("concatenate_cuts"):
            self._transforms.append(CutConcatenate(duration_factor=params.get("duration_factor", 1.0)))
        self._recipe = Recipe(
            script=str(script),
            flags=tuple(_without_sampler_flags(flags)),
            sampler_flags=tuple(flag for flag in SAMPLER_FLAGS if flag[2:].replace("-", "_") in params),
        )
        self._loaders = structs.replace(
            loaders,
            world_size=getattr(arguments, "world_size", 1),
            saves_sampler=saves_sampler(module.compute_loss),
            trims_batches=trims_batches(module.compute_loss),
        )

    def workload(self, transforms: Sequence[object] = ()) -> Workload:
        workload = super().workload([*self._transforms, *transforms])
        return replace(workload, loaders=self._loaders, setup=Setup.of("icefall", self._recipe))


def recipe_workload(
    place: str,
    recipe_flags: Sequence[str],
    device: DeviceName = "cpu",
    tokenizer: str | Path | None = None,
    frame_shift: float | None = None,
) -> Workload:
    return load_recipe(place, recipe_flags, device, tokenizer, frame_shift).workload()


def load_recipe(
    place: str,
    flags: Sequence[str],
    device: DeviceName = "cpu",
    tokenizer: str | Path | None = None,
    frame_shift: float | None = None,
) -> LoadedRecipe:
    """``place`` is a script, or the folder of a ``train.py``. ``tokenizer`` takes the place of ``--bpe-model``."""
    script = Path(place) if place.endswith(".py") else Path(place, "train.py")
    if not script.is_file():
        others = sorted(path for word in ("train", "finetune") for path in script.parent.glob(f"*{word}*.py"))
        example = others[0] if others else "egs/librispeech/ASR/zipformer"
        raise InputError(f"{script}: no such file. Name the recipe's folder or script, as in icefall:{example}")
    checkout = next(
        (folder for folder in script.absolute().parents if (folder / "icefall/__init__.py").is_file()), None
    )
    if checkout is not None:
        sys.path.append(str(checkout))
    with mock.patch.object(torch, "set_num_interop_threads"):  # it fails in a process that has already used torch
        module = import_file(script)
    missing = [name for name in ("main", "run", "compute_loss") if not callable(getattr(module, name, None))]
    if missing:
        raise mismatch(str(script), f"it has no function {' or '.join(missing)}")

    arguments = _parse(module, script, flags)
    _locate_inputs(arguments, script, tokenizer)
    with tempfile.TemporaryDirectory() as scratch, _no_logging_set_up():
        alone = {"world_size": 1, "tensorboard": False, "print_diagnostics": False, "exp_dir": Path(scratch)}
        values = _build(module, script, argparse.Namespace(**vars(arguments) | alone), torch.device(device))
        values["params"]["exp_dir"] = Path(tempfile.gettempdir())  # where it saves a batch whose loss is not finite
        return LoadedRecipe(script, flags, module, arguments, values, frame_shift)


def _no_logging_set_up() -> AbstractContextManager[object]:
    """Without a handler, the recipe's first ``logging.info`` would set logging up for the whole process."""
    return mock.patch.object(logging.root, "handlers", logging.root.handlers or [logging.NullHandler()])


def _parse(module: ModuleType, script: Path, flags: Sequence[str]) -> argparse.Namespace:
    def stop(*given: object, **named: object) -> None:
        values = [*given, *named.values(), *(spawned if isinstance(spawned := named.get("args"), tuple) else ())]
        raise _Stop(next((value for value in values if isinstance(value, argparse.Namespace)), None))

    complaint = StringIO()
    try:
        with (
            mock.patch.object(sys, "argv", [str(script), *flags]),
            mock.patch.object(module, "run", stop),
            mock.patch.object(torch.multiprocessing, "spawn", stop),
            redirect_stderr(complaint),
        ):
            module.main()
    except _Stop as stopped:
        if stopped.args[0] is not None:
            return stopped.args[0]
    except SystemExit as exit_:
        if not exit_.code:  # --help
            raise
        cause = complaint.getvalue().strip().rpartition("error: ")[2]
        raise InputError(f"{script}: {cause}. See its flags with: preflight scan ... -- --help") from None
    raise mismatch(str(script), "its main does not call run(rank, world_size, args)")


def _locate_inputs(arguments: argparse.Namespace, script: Path, tokenizer: str | Path | None) -> None:
    """A recipe's default paths start from the folder above it, wherever preflight was started."""
    home = script.absolute().parent.parent
    for name, value in vars(arguments).items():
        is_path = isinstance(value, Path) or (isinstance(value, str) and "/" in value)
        if is_path and not os.path.exists(value) and (home / value).exists():
            setattr(arguments, name, type(value)(home / value))
    if isinstance(tokenizer, str | Path) and hasattr(arguments, "bpe_model"):
        arguments.bpe_model = str(tokenizer)
    model = getattr(arguments, "bpe_model", None)
    if model is not None and not os.path.exists(model) and not hasattr(arguments, "lang_dir"):
        raise InputError(f"{model}: no such file. Give the recipe's SentencePiece model: -- --bpe-model FILE")


def _build(module: ModuleType, script: Path, arguments: argparse.Namespace, device: torch.device) -> dict[str, Any]:
    def variables_of_run() -> dict[str, Any]:
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_code is not module.run.__code__:
            frame = frame.f_back
        return dict(frame.f_locals) if frame is not None else {}

    def stop(*given: object, **named: object) -> None:
        raise _Stop(variables_of_run())

    def data_module(*given: object, **named: object) -> object:
        if "optimizer" in variables_of_run():
            stop()
        return mock.MagicMock()  # this recipe turns to its data first

    replaced: dict[str, object] = {"train_one_epoch": stop, "scan_pessimistic_batches_for_oom": stop}
    replaced |= dict.fromkeys(
        ["setup_logger", "load_checkpoint_if_available", "load_model_params"], lambda *given, **named: None
    )
    replaced["get_env_info"] = dict  # for the log only; it runs git and looks up the host's address
    replaced |= {name: data_module for name in vars(module) if name.lower().endswith("datamodule")}
    with ExitStack() as stack:
        for name, replacement in replaced.items():
            if callable(getattr(module, name, None)):
                stack.enter_context(mock.patch.object(module, name, replacement))
        if device.type == "cpu":
            stack.enter_context(mock.patch.object(torch.cuda, "is_available", lambda: False))
            stack.enter_context(mock.patch.object(torch.cuda, "is_bf16_supported", lambda *given: True))
        if not callable(getattr(module, "train_one_epoch", None)):
            raise mismatch(str(script), "it has no function train_one_epoch")
        try:
            module.run(device.index or 0, 1, arguments)
        except _Stop as stopped:
            if "params" in stopped.args[0]:
                return stopped.args[0]
    raise mismatch(str(script), "its run does not build params, model and optimizer before it trains")


def _without_sampler_flags(flags: Sequence[str]) -> list[str]:
    """The plan's values take their place."""
    return [
        flag
        for before, flag in zip(["", *flags], flags)
        if flag.partition("=")[0] not in SAMPLER_FLAGS and before not in SAMPLER_FLAGS
    ]
