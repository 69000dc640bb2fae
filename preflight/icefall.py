"""For icefall's ``train.py``; docs/icefall.md has the diffs."""

from preflight.integrations.icefall.training import check, sampler
from preflight.samplers.loaders import with_sampler

__all__ = ["check", "sampler", "with_sampler"]
