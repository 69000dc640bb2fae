"""For Lightning and NeMo: ``Trainer(callbacks=[preflight.lightning.Preflight()])``. docs/loops.md has more."""

from preflight.integrations.lightning.callback import Preflight

__all__ = ["Preflight"]
