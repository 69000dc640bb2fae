"""The sentences and code that answer a ``Trainer`` user, in place of lhotse's flags."""

from __future__ import annotations

from msgspec import structs

from preflight.corpus.summary import summarize
from preflight.integrations.hf import sizing
from preflight.integrations.hf.setup import setup_of
from preflight.planning.keep import Ceiling, KeepRule
from preflight.planning.plan import Plan
from preflight.report import paste, reasons, wording
from preflight.report.advice import Advice
from preflight.report.recommendation import Option, Step
from preflight.units import format_audio, format_bytes, format_seconds, plural, printable


class TrainerAdvice(Advice):
    noun = "clip"
    draws_prices = False

    def json_fields(self) -> dict[str, object]:
        return {"trainer": self.plan.for_trainer()}

    def causes(self) -> list[str]:
        plan = self.plan
        setup, answer, model, device = (
            setup_of(plan.profile),
            plan.for_trainer(),
            plan.profile.model,
            plan.profile.device,
        )
        fixed = model.weight_bytes + model.gradient_bytes + model.optimizer_bytes
        size, steps = (
            answer.arguments[name] for name in ("per_device_train_batch_size", "gradient_accumulation_steps")
        )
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
            sentences.append(reasons.ranking(plan.profile.remedies))
        return [*super().causes(), " ".join(sentences)]

    def validation_sentence(self) -> str:
        plan = self.plan
        dev = plan.validation and plan.validation.corpus and summarize(plan.validation.corpus)
        answer = plan.for_trainer()
        peak = f"peaks at {format_bytes(answer.eval_peak_bytes)} in batches of {answer.worst_eval_batch.cuts}"
        if plan.validation is None or not dev or answer.stored_output_bytes is None:
            return f"Evaluation {peak}, if the dev set passes the same filter. To check it, give --dev."
        longest = dev.longest[0]
        fits = "fits" if longest.seconds == plan.validation.max_cut_seconds else "does not fit"
        name = f"{printable(longest.id, wording.ID_WIDTH)} ({format_seconds(dev.max_seconds)})"
        text = f"Evaluation {peak}; the longest dev clip, {name}, {fits}."
        if setup_of(plan.profile).beams:
            return text
        return (
            f"{text} With compute_metrics, the Trainer piles the logits of all {plan.validation.kept_cuts:,} clips "
            f"on the card, up to {format_bytes(answer.stored_output_bytes)} at any batch size; "
            "eval_accumulation_steps=1 moves them to host memory."
        )

    def price_sentence(self) -> str | None:
        """The tighter limits that allow a larger batch. None for a model that pads every clip."""
        plan = self.plan
        if plan.profile.limits.pads_to_seconds:
            return None
        offers, best = [], plan.for_trainer().largest_batch_size
        for price in sorted(plan.prices, key=lambda price: price.lost_seconds):
            if price.min_cut_seconds > plan.min_cut_seconds or price.max_cut_seconds >= plan.max_cut_seconds:
                continue  # short clips never set the batch size
            edge = min(bucket.max_seconds for bucket in plan.buckets if bucket.max_seconds >= price.max_cut_seconds)
            tokens = max(bucket.max_tokens for bucket in plan.buckets if bucket.max_seconds <= edge)
            size = sizing.training_sizes(
                plan, structs.replace(plan.keep, ceilings=(Ceiling(price.max_cut_seconds, tokens),))
            )[0]
            if size > best and price.lost_seconds < 0.12 * plan.kept_seconds:
                lost = f"{format_audio(price.lost_seconds)} ({price.lost_seconds / plan.kept_seconds:.1%})"
                offers.append(f"{price.max_cut_seconds:g} s loses {lost} and gives {size}")
                best = size
        return f"Tighter --max-cut-seconds, and the batch size: {'; '.join(offers[:3])}." if offers else None

    def options(self) -> list[Option]:
        plan, answer = self.plan, self.plan.for_trainer()
        filters = filter_code("train_dataset", answer.keep)
        if plan.validation is None or plan.validation.dropped or plan.validation.keep.drops_by_tokens:
            filters += "\n" + filter_code("eval_dataset", answer.eval_keep)
        version = setup_of(plan.profile).transformers_version
        steps = (
            *self.allocator_steps(),
            Step(f"For transformers {version}:", arguments_code(plan), "training_arguments"),
            Step("The dataset filter (duration is in seconds, labels are token ids):", filters, "filter"),
        )
        found = [Option("arguments", "TrainingArguments", steps)]
        if len({bucket.batch_size for bucket in plan.buckets}) > 1:
            steps = self.with_plan("Before trainer.train():", "preflight.hf.use_batch_sampler(trainer, plan)")
            summary = "For a batch size that follows the clips' sizes, let preflight choose the batches."
            found.append(Option("sampler", "preflight's sampler", steps, plan.forecast, summary))
        return found

    @property
    def reads_cuts(self) -> bool:
        return False


def arguments_code(plan: Plan) -> str:
    setup = setup_of(plan.profile)
    lines = [f"model.{setup.frozen}()"] if setup.frozen in ("freeze_encoder", "freeze_feature_encoder") else []
    lines += [f"args = {'Seq2Seq' * setup.is_seq2seq}TrainingArguments(", "    output_dir='out',"]
    for name, value in plan.for_trainer().arguments.items():
        groups = "group_by_length" in (name, value)
        lines.append(f"    {name}={value!r}," + "  # give the Trainer the feature extractor too" * groups)
    return "\n".join([*lines, ")"])


def filter_code(variable: str, keep: KeepRule) -> str:
    name = f"keep_{variable.removesuffix('_dataset')}"
    whole = structs.replace(keep, drops_by_tokens=True, drops_by_frames=True)
    apply = f"{variable} = {variable}.filter({name}, input_columns=['duration', 'labels'])"
    return "\n".join([f"def {name}(seconds, labels):", *paste.keep_lines(whole, "seconds", "labels"), apply])
