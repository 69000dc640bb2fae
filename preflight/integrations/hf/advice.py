"""The sentences and code that answer a ``Trainer`` user, in place of lhotse's flags."""

from __future__ import annotations

import math
import textwrap
from functools import cached_property

import numpy as np
from msgspec import structs

from preflight.integrations.hf import filter_code
from preflight.integrations.hf.setup import Arguments, TrainerSetup
from preflight.integrations.hf.sizing import EVAL_STEPS, SIZE, STEPS, Sizing, TrainerAnswer
from preflight.memory.shape import Shape
from preflight.planning.forecast import Forecast
from preflight.planning.plan import Plan
from preflight.report import paste, reasons, wording
from preflight.report.advice import WORTHWHILE_GAIN, Advice, gain
from preflight.report.recommendation import LeftOut, Option, Recommendation, Step
from preflight.units import format_audio, format_bytes, format_seconds, plural, printable


class TrainerAdvice(Advice):
    noun = "clip"
    draws_prices = False

    @cached_property
    def sizing(self) -> Sizing:
        return Sizing(self.plan)

    @cached_property
    def answer(self) -> TrainerAnswer:
        return self.plan.for_trainer()

    @property
    def setup(self) -> TrainerSetup:
        return self.sizing.setup

    @property
    def reads_cuts(self) -> bool:
        return False

    def recommendation(self) -> Recommendation:
        if not self.sizing.fits:
            return Recommendation(state="nothing_fits", verdict=str(self.sizing.refusal()))
        return structs.replace(super().recommendation(), state="confirmed" if self.answer.confirmed else "predicted")

    def verdict(self) -> str:
        return wording.plan_verdict(structs.replace(self.plan, confirmed=self.answer.confirmed))

    def json_fields(self) -> dict[str, object]:
        return {"trainer": self.answer} if self.sizing.fits else {}

    def causes(self) -> list[str]:
        return [*super().causes(), " ".join(self._evaluation_causes() or self._training_causes())]

    def notes(self) -> list[str]:
        plan, device = self.plan, self.plan.profile.device
        same_memory = plan.budget.card_bytes == (device.memory_bytes or device.total_bytes)
        notes = [" ".join(self._training_causes())] * bool(self._evaluation_causes())
        if plan.profile.remedies is not None and same_memory:
            notes.append(reasons.ranking(plan.profile.remedies))
        if not self.setup.effective_batch_size and self.answer.arguments[STEPS] == 1:
            notes.append("Accumulating gradients costs memory too: to plan for it, give --effective-batch-size.")
        if self.setup.streams:
            notes.append(f"Of the stream's later clips, this keeps all up to {_limits(self.answer.worst_batch)}.")
        return [*notes, *super().notes()]

    def _training_causes(self) -> list[str]:
        plan, answer, model = self.plan, self.answer, self.plan.profile.model
        fixed = model.weight_bytes + model.gradient_bytes + model.optimizer_bytes
        sentences = [
            f"The fixed cost is {format_bytes(fixed)}: weights {format_bytes(model.weight_bytes)}, gradients "
            f"{format_bytes(model.gradient_bytes)}, optimizer state {format_bytes(model.optimizer_bytes)}."
        ]
        if window := plan.profile.limits.pads_to_seconds:
            sentences.append(f"Every clip is padded to {window:g} s.")
        if answer.largest_batch_size < self.sizing.most_size:
            sentences.append(f"The largest batch size is {answer.largest_batch_size} with {self.setup!r}.")
        else:
            sentences.append(f"A batch size of {answer.largest_batch_size} fits with {self.setup!r}.")
        if (steps := int(answer.arguments[STEPS])) > 1 or plan.budget.world_size > 1:
            ranks = f" × {plan.budget.world_size} GPUs" * (plan.budget.world_size > 1)
            asked = self.setup.effective_batch_size
            near = f", near the {asked} you asked for" * (asked not in (None, answer.effective_batch_size))
            sentences.append(
                f"{answer.arguments[SIZE]} × {plural(steps, 'accumulation step')}{ranks} makes an effective batch of "
                f"{answer.effective_batch_size}{near}."
            )
        return sentences

    def _evaluation_causes(self) -> list[str]:
        """What would run evaluation out of memory at any batch size."""
        dev = self.plan.validation
        too_large = dev is not None and any(found.kind == "cannot_fit" for found in dev.dropped)
        return ([self._longest_dev_clip()] if too_large else []) + [self._stored_outputs()] * self._outputs_overflow

    @property
    def _outputs_overflow(self) -> bool:
        answer, sizing = self.answer, self.sizing
        if EVAL_STEPS not in answer.changes or answer.stored_output_bytes is None:
            return False
        alone = sizing.eval_peak(sizing.evaluation.batch(1, 1.0), answer.worst_batch)
        return alone + answer.stored_output_bytes > sizing.room

    def _longest_dev_clip(self) -> str:
        dev = self.plan.validation
        assert dev is not None
        if dev.corpus is None:
            return f"Dev clips of up to {format_seconds(dev.max_cut_seconds)} fit."
        row = int(np.where(dev.corpus.valid, dev.corpus.seconds, 0).argmax())
        seconds, name = float(dev.corpus.seconds[row]), printable(dev.corpus.ids.take([row])[0], wording.ID_WIDTH)
        fits = "fits" if seconds == dev.max_cut_seconds else "does not fit"
        return f"The longest dev clip, {name} ({format_seconds(seconds)}), {fits}."

    def _stored_outputs(self) -> str:
        clips = self.plan.validation.kept_cuts if self.plan.validation else 0
        return (
            f"With compute_metrics, the Trainer keeps the logits of all {clips:,} dev clips on the GPU: up to "
            f"{format_bytes(self.answer.stored_output_bytes or 0)} at any batch size. {EVAL_STEPS}=1 moves them off it."
        )

    def validation_sentence(self) -> str:
        answer, dev = self.answer, self.plan.validation
        peak = f"Evaluation needs {format_bytes(answer.eval_peak_bytes)} in batches of {answer.worst_eval_batch.cuts}"
        if dev is None:
            return f"{peak}, for clips of up to {_limits(answer.worst_eval_batch)}. No dev set was given to check."
        sentences, said = [f"{peak}.", self._longest_dev_clip()], self._evaluation_causes()
        if EVAL_STEPS in answer.changes and not self.setup.beams:
            sentences.append(self._stored_outputs())
        if lost := sum(found.count for found in dev.dropped):
            lines = " ".join(wording.finding_line(found, self.noun) for found in dev.dropped)
            sentences.append(f"Its metrics leave out {lost:,} of {lost + dev.kept_cuts:,} dev clips. {lines}")
        return " ".join(sentence for sentence in sentences if sentence not in said)

    def left_out(self) -> LeftOut | None:
        found = super().left_out()
        summary = found and found.summary.replace("every clip", "every training clip")
        return found and structs.replace(found, summary=summary)

    def options(self) -> list[Option]:
        if not self.sizing.fits:
            return [Option("arguments", "TrainingArguments", ())]
        steps = (*self.argument_steps(), *self.resampling_steps(), *self.filter_steps(), *self.allocator_steps())
        fixed = Option("arguments", "TrainingArguments", steps, self._forecast())
        varying = Option("sampler", "varying batch sizes", (), self.plan.forecast)
        if not self.setup.streams and (ratio := gain(varying, fixed)) >= WORTHWHILE_GAIN and self._can_vary:
            summary = f"For up to {ratio:.1f} times as much audio in each batch, let the batch size vary."
            step = Step("Before trainer.train():", _prepare_code("vary_batch_size=True"), "sampler")
            return [fixed, structs.replace(varying, steps=(step,), summary=summary)]
        summary = "One line does all this from your own Trainer, and counts your collator and adapters too."
        step = Step("Before trainer.train():", _prepare_code(), "prepare")
        return [fixed, Option("prepare", "preflight.hf.prepare", (step,), summary=summary)]

    @property
    def _can_vary(self) -> bool:
        """No batch can be larger than an update."""
        return self.answer.arguments[STEPS] != 1 or not self.setup.effective_batch_size

    def argument_steps(self) -> list[Step]:
        setup, changes = self.setup, self.answer.changes
        kind = "Seq2Seq" * setup.is_seq2seq + "TrainingArguments"
        code = textwrap.fill(f"{keywords(changes)},", paste.WIDTH)
        steps = [Step(f"Set these in your {kind}:", code, "changes") if changes else Step(f"Keep your {kind}.")]
        if setup.frozen in ("freeze_encoder", "freeze_feature_encoder"):
            steps.append(Step("Keep the model frozen as it was measured:", f"model.{setup.frozen}()", "freeze"))
        return steps

    def resampling_steps(self) -> list[Step]:
        rate, found = self.plan.profile.limits.sampling_rate, other_rates(self.plan)
        if not found:
            return []
        columns = filter_code.columns_of(self.plan)
        name = columns.length if columns and columns.kind == "audio" else "audio"
        text = f"The audio is at {', '.join(map(str, found[:3]))} Hz. These settings hold once it is at {rate} Hz:"
        casts = (
            f"{variable} = {variable}.cast_column({name!r}, datasets.Audio({rate}))"
            for variable in ("train_dataset", "eval_dataset")[: 1 + bool(self.plan.validation)]
        )
        return [Step(text, "\n".join(["import datasets", *casts]), "resample")]

    def filter_steps(self) -> list[Step]:
        plan, dev, setup = self.plan, self.plan.validation, self.setup
        sets = {"train_dataset": (plan, self.answer.keep, setup.streams)}
        sets |= {"eval_dataset": (dev, self.answer.eval_keep, setup.dev_streams)} if dev else {}
        pasted, counted = [], []
        for variable, (part, rule, streams) in sets.items():
            columns = None if streams else filter_code.columns_of(part)
            if not (streams or part.dropped or (part.corpus and not part.corpus.valid.all())):
                continue
            if columns is not None:
                pasted.append(filter_code.filter_code(variable, part, rule, columns))
            else:
                more = ", evaluation=True" * (part is dev)
                counted.append(f"{variable} = preflight.hf.filter_dataset({variable}, plan{more})")
        code, text = "\n".join([*pasted, *counted]), "Filter out the clips that cannot be used"
        text += ", with your tokenizer:" if filter_code.needs_tokenizer(code) else ":"
        if not counted:
            return [Step(text, code, "filter")] if pasted else []
        *saving, use = self.with_plan(text, code)
        return [*saving, structs.replace(use, name="filter", code=use.code.replace("preflight\n", "preflight.hf\n", 1))]

    def paste(self) -> dict[str, str]:
        if not self.sizing.fits:
            return {}
        named = {step.name: step.code for option in self.ranked for step in option.steps if step.name}
        whole = keywords({"output_dir": "out", **self.answer.arguments})
        call = f"args = {'Seq2Seq' * self.setup.is_seq2seq}TrainingArguments({whole})"
        return {"filter": "", "training_arguments": f"{named.get('freeze', '')}\n{call}".lstrip(), **named}

    def _forecast(self) -> Forecast:
        plan, answer = self.plan, self.answer
        size, window = answer.worst_batch.cuts, plan.profile.limits.pads_to_seconds
        batches, longest = math.ceil(plan.kept_cuts / size), window or plan.max_cut_seconds
        if not window and (corpus := plan.corpus) is not None:  # of a batch drawn at random
            kept = corpus.seconds[(corpus.seconds >= plan.min_cut_seconds) & (corpus.seconds <= plan.max_cut_seconds)]
            longest = float(np.random.default_rng(0).choice(kept, (200, size)).max(axis=1).mean())
        steps = math.ceil(batches / plan.budget.world_size)
        return Forecast(
            peak_bytes=answer.peak_bytes,
            worst_batch=answer.worst_batch,
            steps_per_epoch=steps,
            audio_per_step_seconds=plan.kept_seconds / batches,
            padding_share=max(1 - plan.kept_seconds / (plan.kept_cuts * longest), 0.0),
            lost_share=0.0,
            epoch_seconds=steps * float(plan.profile.train.step_seconds(size, longest, answer.worst_batch.tokens)),
        )

    def price_sentence(self) -> str | None:
        """The tighter limits that allow a larger batch. None for a model that pads every clip."""
        plan = self.plan
        if plan.profile.limits.pads_to_seconds or not self.sizing.fits:
            return None
        offers, best = [], self.answer.largest_batch_size
        for price in sorted(plan.prices, key=lambda price: price.lost_seconds):
            if price.min_cut_seconds > plan.min_cut_seconds or price.max_cut_seconds >= plan.max_cut_seconds:
                continue  # short clips never set the batch size
            edge = min(bucket.max_seconds for bucket in plan.buckets if bucket.max_seconds >= price.max_cut_seconds)
            tokens = max(bucket.max_tokens for bucket in plan.buckets if bucket.max_seconds <= edge)
            size = self.sizing.largest_size(Shape(1, price.max_cut_seconds, tokens))
            if size > best and price.lost_seconds < 0.12 * plan.kept_seconds:
                lost = f"{format_audio(price.lost_seconds)} ({price.lost_seconds / plan.kept_seconds:.1%})"
                offers.append(f"{price.max_cut_seconds:g} s loses {lost} and gives {size}")
                best = size
        return f"Tighter --max-cut-seconds, and the batch size: {'; '.join(offers[:3])}." if offers else None

    def in_use(self, changes: Arguments, mean_batch_size: float | None) -> Recommendation:
        """What ``prepare`` says, having taken the steps itself."""
        done = f"preflight has set {keywords(changes)}." if changes else "Your arguments fit as they are."
        causes = [*self.causes(), done]
        if mean_batch_size is not None:
            steps = int(changes.get(STEPS, self.setup.given[STEPS]))
            varying = (
                f"Batch sizes vary with the clips' lengths, and are {mean_batch_size:.3g} on average. The mean "
                f"effective batch is {mean_batch_size * steps * self.plan.budget.world_size:.0f}, where you had "
                f"{self.setup.effective_batch_size}."
            )
            causes = [*super().causes(), *self._evaluation_causes(), varying, done]
        return structs.replace(self.recommendation(), causes=tuple(causes), steps=(), alternative=None)


def keywords(arguments: Arguments) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items())


def other_rates(plan: Plan) -> list[int]:
    """Those of the scanned audio that nothing is known to bring to the model's."""
    rate = plan.profile.limits.sampling_rate
    if rate is None or Sizing(plan).setup.resamples:
        return []
    corpora = [part.corpus for part in (plan, plan.validation) if part and part.corpus]
    return sorted({found for corpus in corpora for found in corpus.count_by(lambda one: one.sampling_rate)} - {rate})


def _limits(clip: Shape) -> str:
    return format_seconds(clip.seconds) + f" and {clip.tokens:,} labels" * bool(clip.tokens)


def _prepare_code(more: str = "") -> str:
    return f"import preflight.hf\npreflight.hf.prepare({', '.join(filter(None, ('trainer', more)))})"
