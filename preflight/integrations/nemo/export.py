"""A plan as the settings of NeMo's lhotse dataloader. NeMo itself is not imported."""

from __future__ import annotations

from typing import Any

from preflight.errors import InputError
from preflight.files import PathLike, write_atomically
from preflight.planning.capacity import Capacity
from preflight.planning.plan import Plan
from preflight.token_unit import CHARACTERS
from preflight.units import plural, printable


def nemo_settings(plan: Plan) -> dict[str, Any]:
    """To merge into a NeMo configuration.

    The buckets are 2D when a tokenizer counted the tokens, since NeMo then counts the same. Characters mean nothing
    to it, so each duration gets the batch size of its longest text.
    """
    if plan.profile.model.is_stand_in:
        raise InputError("This plan is for a stand-in, and says nothing of your model. Name yours with --model.")
    training = _dataset_settings(plan)
    model = {"train_ds": training}
    if plan.validation is not None:
        model["validation_ds"] = (
            _dataset_settings(plan.validation) if plan.budget.world_size < 3 else _one_size(plan.validation)
        )
    return {"model": model, "trainer": {"use_distributed_sampler": False}}


def save_nemo_yaml(plan: Plan, path: PathLike) -> None:
    import yaml

    comments = [
        f"Planned by preflight for {printable(plan.profile.model.name)}.",
        "In NeMo, min_duration and max_duration filter single utterances; the batch sizes are bucket_batch_size.",
    ]
    if slipping := unfiltered_cuts(plan):
        comments.append(f"These settings cannot filter out {plural(slipping, 'cut')} that the plan drops for the text.")
    if plan.budget.world_size > 2:
        left = sum(bucket.batch_size - 1 for bucket in plan.buckets)
        left += (plan.budget.world_size - 1) * max(bucket.batch_size for bucket in plan.buckets)
        comments.append(f"drop_last keeps the last step safe, and leaves out up to {plural(left, 'cut')} an epoch.")
    body = yaml.safe_dump(nemo_settings(plan), sort_keys=False, default_flow_style=None, width=110)
    with write_atomically(path) as file:
        file.write(("".join(f"# {comment}\n" for comment in comments) + body).encode())


def unfiltered_cuts(plan: Plan) -> int:
    """At most this many cuts pass NeMo's filters though they have too few frames for their tokens."""
    return sum(found.count for found in plan.dropped if found.kind == "too_few_frames") * plan.keep.drops_by_frames


def _dataset_settings(plan: Plan) -> dict[str, Any]:
    is_2d = plan.token_unit != CHARACTERS and plan.keep.max_cut_tokens > 0
    if is_2d:
        sizes: dict[Any, int] = {(bucket.max_seconds, bucket.max_tokens): bucket.batch_size for bucket in plan.buckets}
    else:
        sizes = _sizes_by_duration(plan)
    edges = sorted(sizes)
    settings = {
        "use_lhotse": True,
        "use_bucketing": True,
        "num_buckets": len(edges),
        "bucket_duration_bins": [list(edge) for edge in edges] if is_2d else edges,
        "bucket_batch_size": [sizes[edge] for edge in edges],
        "bucket_buffer_size": max(2 * sum(sizes.values()), 20_000),
        # The buckets replace these; a recipe's own values would only mislead.
        "batch_size": None,
        "batch_duration": None,
        "quadratic_duration": None,
        "min_duration": plan.min_cut_seconds,
        "max_duration": plan.max_cut_seconds,
    }
    settings |= {"pretokenize": True} if is_2d else {}
    # With three ranks or more, lhotse merges an epoch's last batches across buckets unchecked.
    return settings | ({"drop_last": True} if plan.budget.world_size > 2 else {})


def _one_size(plan: Plan) -> dict[str, Any]:
    """For a dev set on three ranks or more: merged last batches then fit too, so no cut need be dropped."""
    size = Capacity(plan.profile, plan.budget)(plan.max_cut_seconds, plan.keep.max_cut_tokens)
    return {
        "use_lhotse": True,
        "use_bucketing": False,
        "batch_size": min(max(int(size), 1), plan.kept_cuts),
        "batch_duration": None,
        "max_duration": plan.max_cut_seconds,
    }


def _sizes_by_duration(plan: Plan) -> dict[float, int]:
    if plan.keep.drops_by_tokens and any(found.kind in ("too_many_tokens", "cannot_fit") for found in plan.dropped):
        raise InputError(
            "The plan drops cuts for their text, which NeMo can filter only in its own tokens. Plan with the model's "
            "--tokenizer, or set those cuts aside with preflight fix."
        )
    sizes: dict[float, int] = {}
    for bucket in plan.buckets:
        sizes[bucket.max_seconds] = min(bucket.batch_size, sizes.get(bucket.max_seconds, bucket.batch_size))
    return sizes
