"""Optional dependencies, named with their install command when they are missing."""

import importlib
from typing import Any

from preflight.errors import InputError


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        install = f'pip install ".[{extra}]" in a clone of preflight'
        raise InputError(f"{purpose} needs {module.partition('.')[0]}. Install it with: {install}") from None
