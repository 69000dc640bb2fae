"""From the shared options to corpora and a workload or profile."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import click

from preflight.errors import InputError
from preflight.units import parse_bytes

if TYPE_CHECKING:
    from preflight.corpus.corpus import Corpus
    from preflight.memory.profile import Profile
    from preflight.probing.workload import Workload

_PLAN_ONLY = ("world_size", "accumulation_steps", "effective_batch_size", "keep_broken_cuts")


@dataclass
class Job:
    manifests: tuple[str, ...]
    gpu: int | None
    cpu: bool
    profile: str | None
    model: str | None
    options: tuple[str, ...]
    memory: str | None
    dev: tuple[str, ...]
    tokenizer: str | None
    text_field: str | None
    duration_field: str | None
    world_size: int | None
    accumulation_steps: int | None
    speed_factors: tuple[float, ...] | None
    min_cut_seconds: float | None
    max_cut_seconds: float | None
    weights: tuple[float, ...] | None
    dask: str | None
    save_profile: str | None
    as_json: bool

    def __post_init__(self) -> None:
        self._meta = click.get_current_context().meta
        if not self.manifests:
            raise InputError("No manifest given. Name one, as in: preflight scan cuts.jsonl.gz")
        if (self.gpu is not None) + self.cpu + (self.profile is not None) > 1:
            raise InputError("Give only one of --gpu, --cpu and --profile.")
        if self.memory is not None:
            parse_bytes(self.memory)
        if not self.plans:
            self.require_plan({"--memory": self.memory, "--save-profile": self.save_profile})
            # A config file can serve runs with and without a device, so only what was typed counts here.
            source = click.get_current_context().get_parameter_source
            typed = [name for name in _PLAN_ONLY if source(name) == click.core.ParameterSource.COMMANDLINE]
            self.require_plan({f"--{name.replace('_', '-')}": True for name in typed})
        for_model = {"--option": self.options or self._meta.get("options"), "--": self._meta["recipe_flags"]}
        for_model |= {"--speed-factors": self.speed_factors, "--accumulation-steps": self.accumulation_steps}
        for flag, value in for_model.items():
            if value and self.device is None and self.model is None:
                raise InputError(f"{flag} changes what is measured, so it needs --model, --gpu or --cpu.")
        self.require_writable()

    @property
    def device(self) -> str | None:
        return "cpu" if self.cpu else None if self.gpu is None else f"cuda:{self.gpu}"

    @property
    def plans(self) -> bool:
        return self.device is not None or self.profile is not None

    def require_plan(self, given: dict[str, Any]) -> None:
        for flag, value in given.items():
            if value is not None and not self.plans:
                raise InputError(f"{flag} needs a memory profile. Add --gpu N, --cpu or --profile FILE.")

    def require_writable(self, *paths: str | None) -> None:
        """Checked now, not after minutes of calibration."""
        chosen = [path for path in (self.save_profile, *paths) if path is not None]
        for path in chosen:
            if os.path.isdir(path) or not os.access(os.path.dirname(os.path.abspath(path)), os.W_OK):
                raise InputError(f"{path}: cannot write here. Give a file in a folder that exists.")
            inputs = [*self.manifests, *self.dev, self.tokenizer, self.profile if path != self.save_profile else None]
            if os.path.realpath(path) in [os.path.realpath(other) for other in inputs if other]:
                raise InputError(f"{path}: this is one of the inputs. Choose another name for the output.")
        if len({os.path.realpath(path) for path in chosen}) < len(chosen):
            raise InputError("Two outputs have the same path. Give each its own.")

    @cached_property
    def workload(self) -> Workload | None:
        if self.device is None and self.model is None:
            return None
        import yaml

        from preflight.models import load_workload

        options = dict(self._meta.get("options", {}))
        for option in self.options:
            name, equals, value = option.partition("=")
            try:
                options[name.replace("-", "_")] = yaml.safe_load(value)
            except yaml.YAMLError:
                equals = ""
            if not equals:
                raise InputError(f"--option is {option!r}, expected NAME=VALUE, such as precision=bf16.")
        tokenizer = self.tokenizer or (self._saved.token_unit.path if self._saved else None)
        workload = load_workload(self.model, self.device or "cpu", tokenizer, options, self._meta["recipe_flags"])
        return replace(
            workload,
            limits=workload.limits.with_speed_factors(self.speed_factors) if self.speed_factors else workload.limits,
            accumulation_steps=self.accumulation_steps or workload.accumulation_steps,
        )

    @cached_property
    def _saved(self) -> Profile | None:
        from preflight.memory.profile import Profile

        return None if self.profile is None else Profile.from_file(self.profile)

    @cached_property
    def saved_profile(self) -> Profile | None:
        if self._saved is not None and self.workload is not None:
            from msgspec import structs

            from preflight.samplers.matching import require_workload

            require_workload(self._saved, self.workload)
            if self.workload.loaders != self._saved.model.loaders or self.workload.loaders.from_script:
                # A script's flags for sampling and ranks change no measurement, but they change the plan.
                model = structs.replace(self._saved.model, loaders=self.workload.loaders)
                return structs.replace(self._saved, model=model, setup=self.workload.setup)
        return self._saved

    def scan(self) -> tuple[Corpus, Corpus | None]:
        from preflight.corpus.scanner import scan
        from preflight.corpus.sources import open_inputs
        from preflight.corpus.tokenizers import tokenizer_for

        open_inputs([*self.manifests, *self.dev])  # a wrong path fails before a model is built
        tokenizer: Any = self.tokenizer
        if tokenizer is None and self.workload is not None:
            tokenizer = self.workload.tokenizer
        if self.saved_profile is not None:
            tokenizer = tokenizer_for(self.saved_profile.token_unit, tokenizer, "The profile")
        with self._executor() as executor:
            how = {"workload": self.workload, "tokenizer": tokenizer, "executor": executor}
            how |= {"text_field": self.text_field, "duration_field": self.duration_field}
            corpus = scan(self.manifests, weights=self.weights, **how)
            return corpus, scan(self.dev, **how) if self.dev else None

    @contextmanager
    def _executor(self) -> Iterator[Any]:
        if self.dask is None:
            yield None
            return
        try:
            from distributed import Client
        except ImportError:
            raise InputError('--dask needs Dask. Install it with: pip install "dask[distributed]"') from None
        try:
            client = Client(self.dask, timeout=10)
        except (OSError, ValueError) as error:
            raise InputError(f"--dask: no scheduler answers at {self.dask} ({error}). Check the address.") from None
        with client:
            yield client.get_executor(pure=False)


def print_json(document: object) -> None:
    click.echo(json.dumps(document, indent=1, allow_nan=False))
