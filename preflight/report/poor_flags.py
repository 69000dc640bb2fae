"""Whether one ``max_duration`` can only give small batches, and why."""

from preflight.planning.plan import Plan, TighterLimits
from preflight.units import plural

# Flags are poor when preflight's sampler has this many times their audio in a batch.
POOR, POOR_FOR_A_TAIL = 3.0, 2.0
TAIL_SHARE, TAIL_GAIN = 0.12, 1.5  # a tail is this share of the hours at most, and costs flags this factor


def are_poor(plan: Plan) -> bool:
    return plan.forecast.audio_per_step_seconds >= _audio(plan) * (POOR_FOR_A_TAIL if long_tail(plan) else POOR)


def long_tail(plan: Plan) -> TighterLimits | None:
    """The limit that would rid the flags of a few long cuts, if those are what holds them down."""
    for price in sorted(plan.prices, key=lambda price: price.lost_seconds):
        audio = price.flags_audio_per_step_seconds or 0
        # On many GPUs a limit can gain that much and still leave the flags poor.
        helps = audio > TAIL_GAIN * _audio(plan) and POOR * audio > plan.forecast.audio_per_step_seconds
        is_small = price.lost_seconds < TAIL_SHARE * plan.kept_seconds
        if helps and is_small and price.min_cut_seconds == plan.min_cut_seconds:
            return price
    return None


def sentences(plan: Plan) -> list[str]:
    if not are_poor(plan):
        return []
    if plan.flags is None:
        return ["No value of max_duration is safe for these cuts."]
    if tail := long_tail(plan):
        long = f"{plural(tail.lost_cuts, 'cut')} over {tail.max_cut_seconds:g} s"
        why = f"lhotse can add a long cut to a batch that is nearly full ({long})"
    elif any(note.kind == "dev_limits_max_duration" for note in plan.notes):
        why = "validation uses the same max_duration, and needs a low one"
    elif plan.budget.world_size > 2:
        why = (
            f"on {plan.budget.world_size} GPUs lhotse merges an epoch's last batches without checking their size, and "
            "drop_last would lose too much of this corpus"
        )
    else:
        why = "one max_duration must suit both the shortest and the longest cuts"
    audio = f"{_audio(plan):,.0f} s of audio in each batch, against {plan.forecast.audio_per_step_seconds:,.0f} s"
    return [f"Flags alone would give {audio}: {why}."]


def _audio(plan: Plan) -> float:
    return plan.flags.forecast.audio_per_step_seconds if plan.flags else 0.0
