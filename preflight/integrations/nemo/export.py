"""A plan as the settings of NeMo's lhotse dataloader. NeMo itself is not imported."""

from __future__ import annotations

import math
from typing import Any

from preflight.errors import InputError
from preflight.files import PathLike, write_atomically
from preflight.integrations.nemo import bins
from preflight.planning.capacity import Capacity
from preflight.planning.plan import Plan
from preflight.units import plural, printable

MIN_BUFFER_CUTS = 20_000

# A recipe's own values for these would drop kept cuts, stop NeMo, or change the batches after they were sized.
OVERRULED = {
    "batch_size": None,
    "batch_duration": None,
    "quadratic_duration": None,
    "min_tps": -1,
    "max_tps": math.inf,
    "drop_last": False,
    "concatenate_samples": False,
    "use_multimodal_sampling": False,
}
# For several GPUs. Where they share out batches, NeMo's true-random seed and its bucketing thread give each rank other
# batches to share, which loses cuts; and from three on, lhotse merges an epoch's last batches across buckets unchecked.
EACH_READS_ALL = {"force_iterable_dataset": True, "force_map_dataset": False, "shard_seed": "trng", "shuffle": True}


def nemo_settings(plan: Plan) -> dict[str, Any]:
    """To merge into a NeMo configuration."""
    if plan.profile.model.is_stand_in:
        raise InputError("This plan is for a stand-in, and says nothing of your model. Name yours with --model.")
    model = {"train_ds": _bucketed(plan) | (EACH_READS_ALL if plan.budget.world_size > 1 else {})}
    if plan.validation is not None:
        model["validation_ds"] = (_one_size if plan.budget.world_size > 1 else _bucketed)(plan.validation)
    return {"model": model, "trainer": {"use_distributed_sampler": False}}


def nemo_yaml(plan: Plan) -> str:
    import yaml

    comments = [
        f"Planned by preflight for {printable(plan.profile.model.name)}.",
        "In NeMo, min_duration and max_duration filter single utterances; the batch sizes are bucket_batch_size.",
        *caveats(plan),
    ]
    body = yaml.safe_dump(nemo_settings(plan), sort_keys=False, default_flow_style=None, width=110)
    return "".join(f"# {comment}\n" for comment in comments) + body


def save_nemo_yaml(plan: Plan, path: PathLike) -> None:
    text = nemo_yaml(plan)
    with write_atomically(path) as file:
        file.write(text.encode())


def caveats(plan: Plan) -> list[str]:
    found = []
    if bins.stretch(plan) == 1 and plan.profile.framework != "nemo":
        found.append("For perturb_speed: true, plan with --speed-factors 0.9,1.1, or the slowest copies are left out.")
    if slipping := unfiltered_cuts(plan):
        found.append(
            f"These settings cannot filter out {plural(slipping, 'cut')} that the plan drops; use preflight fix."
        )
    if plan.budget.world_size > 1:
        found.append(
            f"With {plan.budget.world_size} GPUs, each GPU and worker reads the whole corpus in its own order, as with "
            "tarred data. An epoch is that many passes, "
            "so count trainer.max_steps and val_check_interval in steps."
        )
    return found


def unfiltered_cuts(plan: Plan) -> int:
    """At most this many cuts pass NeMo's filters though the plan drops them."""
    kinds = [*plan.keep.also_drops, *["too_few_frames"] * plan.keep.drops_by_frames]
    return sum(found.count for found in plan.dropped if found.kind in kinds)


def _filtered(plan: Plan) -> dict[str, Any]:
    low, high = bins.length_limits(plan)
    return {"use_lhotse": True, "min_duration": low, "max_duration": high, **OVERRULED}


def _bucketed(plan: Plan) -> dict[str, Any]:
    sizes = bins.batch_sizes(plan)
    settings = _filtered(plan) | {
        "use_bucketing": True,
        "num_buckets": len(sizes),
        "bucket_duration_bins": [list(edge) if bins.is_2d(plan) else edge[0] for edge in sizes],
        "bucket_batch_size": list(sizes.values()),
        "bucket_buffer_size": max(2 * sum(sizes.values()), MIN_BUFFER_CUTS),
    }
    # Strictly, NeMo drops a cut with more tokens than the bins of its own length, as a faster copy can have.
    return settings | ({"pretokenize": True, "bucketing_2d_strict_mode": False} if bins.is_2d(plan) else {})


def _one_size(plan: Plan) -> dict[str, Any]:
    """For a dev set on several GPUs: merged last batches then fit too, and every cut is scored."""
    size = Capacity(plan.profile, plan.budget)(plan.max_cut_seconds + bins.ROUNDING_SECONDS, plan.keep.max_cut_tokens)
    unbucketed = {"use_bucketing": False, "bucket_duration_bins": None, "bucket_batch_size": None}
    return _filtered(plan) | unbucketed | {"shuffle": False, "batch_size": min(max(int(size), 1), plan.kept_cuts)}
