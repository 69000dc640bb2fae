"""CUDA's allocator as a plain value, and the environment variables that choose it."""

import os
import re
from typing import Literal

Allocator = Literal["default", "expandable_segments"]

# torch reads the first of these that is set. Every supported release knows the first.
VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
EXPANDABLE_SETTING = f"{VARIABLES[0]}=expandable_segments:True"


def environment_settings() -> str:
    return next((os.environ[name] for name in VARIABLES if name in os.environ), "")


def expandable_choice(settings: str) -> bool | None:
    """Whether these settings turn expandable segments on or off; None if they do not say."""
    choices = re.findall(r"expandable_segments:(True|False)", settings.replace(" ", ""))
    return choices[-1] == "True" if choices else None


def requested_allocator() -> Allocator:
    """The one that a process started from here would ask for."""
    return "expandable_segments" if expandable_choice(environment_settings()) else "default"


def has_expandable_segments(torch_version: str) -> bool:
    return not re.match(r"1\.|2\.0\b", torch_version)
