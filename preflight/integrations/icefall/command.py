"""The command that trains a recipe, as it must be typed in the current folder."""

from __future__ import annotations

import os
import re
import shlex
from importlib import metadata
from pathlib import Path

from msgspec import Struct

from preflight.errors import InputError
from preflight.integrations.icefall.saved import SavedFile
from preflight.integrations.icefall.script import Script
from preflight.memory.budget import Budget
from preflight.report import paste
from preflight.report.invocation import Invocation, command_text, value_of, with_values


class Recipe(Struct, frozen=True, kw_only=True):
    """The values of an icefall profile's setup."""

    script: str
    flags: tuple[str, ...] = ()  # the user's, without those that the plan sets
    sampler_flags: tuple[str, ...] = ()  # which of the plan's flags the recipe has


class TrainCommand:
    def __init__(self, recipe: Recipe, budget: Budget, invocation: Invocation) -> None:
        self._recipe, self._budget, self._invocation = recipe, budget, invocation
        self._script = Path(os.path.abspath(recipe.script))
        self._home = self._script.parent.parent  # the recipe's default paths start here
        self._moves = self._script.is_file() and self._home != Path.cwd()
        self.start_batch = value_of(recipe.flags, "--start-batch") not in (None, "0")

    def text(self, values: dict[str, str | None], with_allocator: bool) -> str:
        """``values`` are the flags to set, or to take out."""
        budget, flags = self._budget, self._recipe.flags
        if budget.world_size != int(value_of(flags, "--world-size") or 1):
            values = {"--world-size": str(budget.world_size)} | values
        if (tokenizer := self._invocation.value("--tokenizer")) and Script(str(self._script)).default("--bpe-model"):
            values = {"--bpe-model": tokenizer} | values
        words = with_values(flags, values)
        if not self._moves:
            script = paste.as_path(os.path.normpath(self._recipe.script))
            return command_text(["python", script, *words], self._environment(with_allocator))
        start = f"(cd {shlex.quote(paste.as_path(os.path.relpath(self._home)))} && {self._environment(with_allocator)}"
        script = paste.as_path(str(self._script.relative_to(self._home)))
        return command_text(["python", script, *map(_from_anywhere, words)], start.rstrip()) + ")"

    def next_epoch(self) -> int | None:
        """The ``--start-epoch`` that resumes the epoch in which ``--start-batch``'s checkpoint was saved."""
        flags = self._recipe.flags
        given = value_of(flags, "--exp-dir")
        folder = Path(given or Script(str(self._script)).default("--exp-dir") or "exp")
        folder = folder if given and folder.exists() else self._home / folder
        try:
            content = SavedFile.read(str(folder / f"checkpoint-{value_of(flags, '--start-batch')}.pt")).content
        except InputError:
            content = None
        if isinstance(content, dict) and isinstance(content.get("cur_epoch"), int):
            return content["cur_epoch"]
        finished = [int(found[1]) for path in folder.glob("*.pt") if (found := re.fullmatch(r"epoch-(\d+)", path.stem))]
        stated = value_of(flags, "--start-epoch")
        return max(finished) + 1 if finished else int(stated) if stated and stated.isdigit() else None

    def _environment(self, with_allocator: bool) -> str:
        settings = [self._budget.allocator_setting if with_allocator else None]
        gpu = int(self._invocation.value("--gpu") or 0)
        if gpu and self._budget.world_size == 1:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            settings.append(f"CUDA_VISIBLE_DEVICES={shlex.quote(visible.split(',')[gpu]) if visible else gpu}")
        checkout = next((up for up in self._script.parents if (up / "icefall/__init__.py").is_file()), None)
        if checkout is not None and not _is_importable(checkout):
            settings.append(f"PYTHONPATH={shlex.quote(os.path.relpath(checkout, self._home))}:$PYTHONPATH")
        return " ".join(filter(None, settings))


def _is_importable(checkout: Path) -> bool:
    """preflight finds icefall above the recipe, and train.py does not."""
    listed = [Path(folder) for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if os.path.isabs(folder)]
    return checkout.resolve() in map(Path.resolve, listed) or any(metadata.distributions(name="icefall"))


def _from_anywhere(word: str) -> str:
    """A path that was given from the current folder."""
    flag, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
    is_path = ("/" in value and os.path.exists(os.path.dirname(value))) or os.path.exists(value)
    return flag + equals + os.path.abspath(value) if is_path and not value.isdigit() else word
