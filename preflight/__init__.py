"""Batch settings for speech training that never run out of memory.

Names are imported on first use, so that scanning and planning load neither torch nor lhotse.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from preflight.checking import check
    from preflight.corpus.corpus import Corpus
    from preflight.corpus.scanner import scan
    from preflight.errors import InputError, NothingFits, PreflightError, ProfileMismatch, UnsafeSettings
    from preflight.fixing import fix
    from preflight.memory.limits import FrameRule
    from preflight.memory.limits import Limits
    from preflight.memory.profile import Profile
    from preflight.memory.shape import Shape
    from preflight.models import load_workload
    from preflight.planning.plan import Plan
    from preflight.planning.planner import plan
    from preflight.planning.settings import SamplerSettings
    from preflight.probing.calibration import calibrate
    from preflight.probing.confirmation import confirm
    from preflight.probing.stages import run
    from preflight.probing.workload import Workload

__version__ = "0.1.0"

_NAMES = {
    "checking": "check",
    "corpus.corpus": "Corpus",
    "corpus.scanner": "scan",
    "errors": "InputError NothingFits PreflightError ProfileMismatch UnsafeSettings",
    "fixing": "fix",
    "memory.limits": "FrameRule Limits",
    "memory.profile": "Profile",
    "memory.shape": "Shape",
    "models": "load_workload",
    "planning.plan": "Plan",
    "planning.planner": "plan",
    "planning.settings": "SamplerSettings",
    "probing.calibration": "calibrate",
    "probing.confirmation": "confirm",
    "probing.stages": "run",
    "probing.workload": "Workload",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}
_MODULES = ("icefall", "hf", "plots")

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"preflight.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"preflight.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'preflight' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_HOMES, *_MODULES]
