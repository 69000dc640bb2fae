"""Importing a user's script."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from preflight.errors import InputError


def import_file(path: Path) -> ModuleType:
    """Import a script as running it would, beside its neighbours, but without its ``__main__`` part."""
    if not path.is_file():
        raise InputError(f"{path}: no such file. Check the path in --model.")
    sys.path.insert(0, str(path.absolute().parent))
    name = f"_preflight_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path.absolute())
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
