"""Batch settings for speech training that never run out of memory.

Names are imported on first use, so that scanning and planning load neither torch nor lhotse.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from preflight.checking import check as check
    from preflight.corpus.corpus import Corpus as Corpus
    from preflight.corpus.scanner import scan as scan
    from preflight.errors import InputError as InputError
    from preflight.errors import NothingFits as NothingFits
    from preflight.errors import PreflightError as PreflightError
    from preflight.errors import ProfileMismatch as ProfileMismatch
    from preflight.errors import UnsafeSettings as UnsafeSettings
    from preflight.fixing import fix as fix
    from preflight.fixing import fix_dataset as fix_dataset
    from preflight.memory.limits import FrameRule as FrameRule
    from preflight.memory.limits import Limits as Limits
    from preflight.memory.profile import Profile as Profile
    from preflight.memory.shape import Shape as Shape
    from preflight.models import load_workload as load_workload
    from preflight.planning.faults import is_inconsistent as is_inconsistent
    from preflight.planning.faults import reaches_past_source as reaches_past_source
    from preflight.planning.plan import Plan as Plan
    from preflight.planning.planner import plan as plan
    from preflight.planning.settings import SamplerSettings as SamplerSettings
    from preflight.probing.calibration import calibrate as calibrate
    from preflight.probing.confirmation import confirm as confirm
    from preflight.probing.stages import run as run
    from preflight.probing.workload import Workload as Workload
    from preflight.samplers.prepare.loader import prepare as prepare

__version__ = "0.1.0"

_NAMES = {
    "checking": "check",
    "corpus.corpus": "Corpus",
    "corpus.scanner": "scan",
    "errors": "InputError NothingFits PreflightError ProfileMismatch UnsafeSettings",
    "fixing": "fix fix_dataset",
    "memory.limits": "FrameRule Limits",
    "memory.profile": "Profile",
    "memory.shape": "Shape",
    "models": "load_workload",
    "planning.faults": "is_inconsistent reaches_past_source",
    "planning.plan": "Plan",
    "planning.planner": "plan",
    "planning.settings": "SamplerSettings",
    "probing.calibration": "calibrate",
    "probing.confirmation": "confirm",
    "probing.stages": "run",
    "probing.workload": "Workload",
    "samplers.prepare.loader": "prepare",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}
_MODULES = ("icefall", "hf", "lightning", "plots")

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"preflight.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"preflight.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'preflight' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_HOMES, *_MODULES]
