"""Stopping before training on a plan that leaves out much more than the user asked it to."""

import math

from preflight.errors import InputError, UnsafeSettings
from preflight.planning.plan import Plan
from preflight.planning.verdict import ASKED_FOR

MAX_LOSS = 0.02


def require_small_loss(plan: Plan, max_loss: float = MAX_LOSS, stage: str = "Training") -> None:
    """``max_loss`` is a share of the hours that the user's own filter and limits leave."""
    if not 0 <= max_loss <= 1:
        raise InputError(f"max_loss is {max_loss}, expected a share of the hours from 0 to 1, such as 0.05.")
    unasked = sorted((found for found in plan.dropped if found.kind not in ASKED_FOR), key=lambda f: -f.seconds)
    lost = sum(found.seconds for found in unasked)
    if (share := lost / (lost + plan.kept_seconds)) <= max_loss:
        return
    causes = "".join(
        f"\n  {found.kind.replace('_', ' ')}: {found.count:,} cuts, {found.seconds / 3600:,.2f} hours"
        + (f", such as {found.ids[0]!r}" if found.ids else "")
        for found in unasked
    )
    raise UnsafeSettings(
        f"{stage} would leave out {share:.1%} of the hours, and the limit is {max_loss:.1%}:{causes}\n"
        "To keep what can be repaired, run preflight fix on the manifest; preflight scan prints the command. "
        f"To go on without these cuts, filter them out yourself, or pass max_loss={math.ceil(100 * share) / 100:g}."
    )
