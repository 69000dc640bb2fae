"""What a resume from an icefall checkpoint would put into the sampler."""

from typing import Any

import msgspec

from preflight.errors import InputError
from preflight.integrations.icefall.saved import SavedFile
from preflight.planning.settings import SamplerSettings

# lhotse's load_state_dict replaces these, and keeps the bins that the new run estimated.
_RESTORED = (
    "max_duration",
    "max_cuts",
    "quadratic_duration",
    "buffer_size",
    "drop_last",
    "shuffle",
    "concatenate_cuts",
)


def restored_settings(path: str) -> dict[str, Any]:
    """Arguments for SamplerSettings; empty if the checkpoint's sampler state holds no limits, or it has none."""
    content = SavedFile.read(path).content
    if not isinstance(content, dict) or not {"sampler", "model"} & set(content):
        raise InputError(f"{path}: not an icefall checkpoint. Give exp/checkpoint-N.pt; for batch-….pt use explain.")
    state = content.get("sampler")
    if not isinstance(state, dict) or "preflight" in state:
        return {}
    constraint = state.get("time_constraint")
    if isinstance(constraint, dict):
        found = {**state, **constraint, "sampler": "weighted" if "weights" in state else "simple"}
    else:
        found = {**state, "sampler": "bucketing" if "buffer_size" in state else "dynamic"}
    settings = {name: found[name] for name in ("sampler", *_RESTORED, "world_size", "num_samples") if name in found}
    settings |= {
        name: bool(settings[name]) for name in ("drop_last", "shuffle", "concatenate_cuts") if name in settings
    }
    try:
        msgspec.convert(settings, SamplerSettings)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: its sampler state is not that of a sampler which preflight knows: {error}") from None
    return settings


def overrides(restored: dict[str, Any], flags: dict[str, Any]) -> list[str]:
    """A sentence for each flag that the checkpoint would replace."""
    return [
        f"--{name.replace('_', '-')} {flags[name]:g} has no effect on a resume with --start-batch: the checkpoint "
        f"restores {name} {'None' if restored[name] is None else format(restored[name], 'g')}."
        for name in _RESTORED
        if name in flags and name in restored and flags[name] != restored[name]
    ]
