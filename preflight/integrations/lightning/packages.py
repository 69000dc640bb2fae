"""Lightning is published twice, as ``lightning`` and as ``pytorch_lightning``, with the same code in each."""

import importlib
from importlib.util import find_spec
from types import ModuleType

from preflight.extras import import_extra

NAMES = ("lightning.pytorch", "pytorch_lightning")


def callback_classes() -> tuple[type, ...]:
    """A Trainer takes only its own package's callbacks, so ours derives from that of each one installed."""
    installed = [name for name in NAMES if find_spec(name.partition(".")[0])]
    return tuple(import_extra(name, "lightning", "preflight.lightning").Callback for name in installed or NAMES[:1])


def package_of(trainer: object, module: str) -> ModuleType:
    homes = [kind.__module__ for kind in type(trainer).__mro__]
    return importlib.import_module(f"{next(n for n in NAMES if any(h.startswith(f'{n}.') for h in homes))}.{module}")


def is_a(value: object, *class_names: str) -> bool:
    return any(kind.__name__ in class_names for kind in type(value).__mro__)
