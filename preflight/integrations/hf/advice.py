"""The sentences and code that answer a ``Trainer`` user, in place of lhotse's flags."""

from __future__ import annotations

import math

from msgspec import structs

from preflight.corpus.summary import Summary
from preflight.integrations.hf.setup import ranking
from preflight.integrations.hf.sizing import setup_of, training_sizes
from preflight.planning.keep import Ceiling, KeepRule
from preflight.planning.plan import Plan
from preflight.units import format_audio, format_bytes, format_seconds, plural, printable

ID_WIDTH = 100


def answer_sentences(plan: Plan) -> str:
    setup, answer, model, device = setup_of(plan), plan.for_trainer(), plan.profile.model, plan.profile.device
    fixed = model.weight_bytes + model.gradient_bytes + model.optimizer_bytes
    size, steps = (answer.arguments[name] for name in ("per_device_train_batch_size", "gradient_accumulation_steps"))
    sentences = [
        f"The largest batch size is {answer.largest_batch_size} with {setup!r}.",
        f"The fixed cost is {format_bytes(fixed)}: weights {format_bytes(model.weight_bytes)}, gradients "
        f"{format_bytes(model.gradient_bytes)}, optimizer state {format_bytes(model.optimizer_bytes)}.",
    ]
    if window := plan.profile.limits.pads_to_seconds:
        sentences.append(f"Every clip is padded to {window:g} s, so only the batch size and the labels count.")
    if setup.effective_batch_size or steps != 1:
        ranks = f" × {plan.budget.world_size} GPUs" * (plan.budget.world_size > 1)
        near = setup.effective_batch_size not in (None, answer.effective_batch_size)
        sentences.append(
            f"{size} × {plural(int(steps), 'accumulation step')}{ranks} makes an effective batch of "
            f"{answer.effective_batch_size}{f', near the {setup.effective_batch_size} you asked for' * near}."
        )
    else:
        sentences.append("Accumulating gradients costs memory too: to plan for it, give --effective-batch-size.")
    if plan.profile.remedies is not None and plan.budget.card_bytes == (device.memory_bytes or device.total_bytes):
        sentences.append(ranking(plan.profile.remedies))
    return " ".join(sentences)


def evaluation_sentence(plan: Plan, dev: Summary | None) -> str:
    answer = plan.for_trainer()
    peak = f"peaks at {format_bytes(answer.eval_peak_bytes)} in batches of {answer.worst_eval_batch.cuts}"
    if plan.validation is None or dev is None or answer.stored_output_bytes is None:
        return f"Evaluation {peak}, if the dev set passes the same filter. To check it, give --dev."
    longest = dev.longest[0]
    fits = "fits" if longest.seconds == plan.validation.max_cut_seconds else "does not fit"
    name = f"{printable(longest.id, ID_WIDTH)} ({format_seconds(dev.max_seconds)})"
    text = f"Evaluation {peak}; the longest dev clip, {name}, {fits}."
    if setup_of(plan).beams:
        return text
    return (
        f"{text} With compute_metrics, the Trainer piles the logits of all {plural(plan.validation.kept_cuts, 'clip')} "
        f"on the card, up to {format_bytes(answer.stored_output_bytes)} at any batch size; "
        "eval_accumulation_steps=1 moves them to host memory."
    )


def level_row(plan: Plan) -> tuple[str, ...]:
    answer = plan.for_trainer()
    batches = math.ceil(plan.kept_cuts / answer.worst_batch.cuts)
    steps, audio = math.ceil(batches / plan.budget.world_size), plan.kept_seconds / batches
    return "TrainingArguments", format_bytes(answer.peak_bytes), "", f"{steps:,}", f"{audio:,.0f} s", "", "none"


def price_sentence(plan: Plan) -> str | None:
    """The tighter limits that allow a larger batch. None for a model that pads every clip."""
    if plan.profile.limits.pads_to_seconds:
        return None
    offers, best = [], plan.for_trainer().largest_batch_size
    for price in sorted(plan.prices, key=lambda price: price.lost_seconds):
        if price.min_cut_seconds > plan.min_cut_seconds or price.max_cut_seconds >= plan.max_cut_seconds:
            continue  # short clips never set the batch size
        edge = min(bucket.max_seconds for bucket in plan.buckets if bucket.max_seconds >= price.max_cut_seconds)
        tokens = max(bucket.max_tokens for bucket in plan.buckets if bucket.max_seconds <= edge)
        size = training_sizes(plan, structs.replace(plan.keep, ceilings=(Ceiling(price.max_cut_seconds, tokens),)))[0]
        if size > best and price.lost_seconds < 0.12 * plan.kept_seconds:
            lost = f"{format_audio(price.lost_seconds)} ({price.lost_seconds / plan.kept_seconds:.1%})"
            offers.append(f"{price.max_cut_seconds:g} s loses {lost} and gives {size}")
            best = size
    return f"Tighter --max-cut-seconds, and the batch size: {'; '.join(offers[:3])}." if offers else None


def arguments_code(plan: Plan) -> str:
    setup = setup_of(plan)
    lines = [f"model.{setup.frozen}()"] if setup.frozen in ("freeze_encoder", "freeze_feature_encoder") else []
    lines += [f"args = {'Seq2Seq' * setup.is_seq2seq}TrainingArguments(", "    output_dir='out',"]
    for name, value in plan.for_trainer().arguments.items():
        groups = "group_by_length" in (name, value)
        lines.append(f"    {name}={value!r}," + "  # give the Trainer the feature extractor too" * groups)
    return "\n".join([*lines, ")"])


def filter_code(variable: str, keep: KeepRule) -> str:
    """Plain Python that keeps exactly what the rule keeps."""
    name = f"keep_{variable.removesuffix('_dataset')}"
    lines = [f"def {name}(seconds, labels):"]
    under = [f"seconds <= {top.max_seconds!r} and len(labels) <= {top.max_tokens}" for top in keep.ceilings]
    either = "\n             or ".join(under)
    conditions = (
        [f"{keep.min_cut_seconds!r} <= " + either]
        if len(under) == 1
        else [f"{keep.min_cut_seconds!r} <= seconds", f"({either})"]
    )
    if rule := keep.frames:
        lines.append("    repeats = sum(a == b for a, b in zip(labels, labels[1:]))")
        conditions.append(f"len(labels) + repeats <= (round(seconds * {rule.rate:g}) - {rule.offset}) // {rule.stride}")
    test = "\n        and ".join(conditions)
    lines.append(f"    return ({test})" if len(conditions) > 1 else f"    return {test}")
    return "\n".join([*lines, f"{variable} = {variable}.filter({name}, input_columns=['duration', 'labels'])"])


def snippets(plan: Plan, plan_path: str | None) -> list[tuple[str, str, str]]:
    """The name, title and code of each."""
    answer = plan.for_trainer()
    filters = filter_code("train_dataset", answer.keep)
    if plan.validation is None or plan.validation.dropped or plan.validation.keep.drops_by_tokens:
        filters += "\n" + filter_code("eval_dataset", answer.eval_keep)
    found = [
        ("training_arguments", f"For transformers {setup_of(plan).transformers_version}:", arguments_code(plan)),
        ("filter", "The dataset filter (duration is in seconds, labels are token ids):", filters),
    ]
    if len({bucket.batch_size for bucket in plan.buckets}) > 1:
        saved = "" if plan_path else " (run again with --save-plan plan.json)"
        load = f"plan = preflight.Plan.from_file({plan_path or 'plan.json'!r})"
        code = f"{load}\npreflight.hf.use_batch_sampler(trainer, plan)"
        found.append(("sampler", f"For a batch size that follows the clips' sizes{saved}:", code))
    return found
