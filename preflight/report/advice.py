"""From a plan to its recommendation, for a training loop of the user's own.

An integration overrides :meth:`Advice.options`, and whichever other methods its framework needs.
"""

from __future__ import annotations

import textwrap
from dataclasses import dataclass, field
from functools import cached_property

from msgspec import structs

from preflight.notes import Note
from preflight.planning.plan import Plan
from preflight.report import left_out, paste, poor_flags, reasons, stock, wording
from preflight.report.invocation import Invocation
from preflight.report.recommendation import LeftOut, Option, Recommendation, Step
from preflight.report.stock import StockRun
from preflight.token_unit import CHARACTERS
from preflight.units import format_audio

WORTHWHILE_GAIN = 1.1  # in audio a batch
DEFAULT_PLAN_PATH = "plan.json"


@dataclass(frozen=True)
class Advice:
    plan: Plan
    plan_path: str | None = None  # where the plan was saved
    invocation: Invocation = field(default_factory=Invocation)

    noun = "cut"  # the framework's word for one
    cuts_variable = "cuts"
    draws_prices = True

    def recommendation(self) -> Recommendation:
        plan = self.plan
        return Recommendation(
            state="confirmed" if plan.confirmed else "predicted",
            verdict=self.verdict(),
            causes=tuple(self.causes()),
            steps=self.ranked[0].steps,
            left_out=self.left_out(),
            alternative=self.alternative(),
            notes=tuple(self.notes()),
        )

    @cached_property
    def ranked(self) -> list[Option]:
        """:meth:`options`, made once."""
        return self.options()

    def verdict(self) -> str:
        return wording.plan_verdict(self.plan)

    def causes(self) -> list[str]:
        """What shaped the answer. They stand before the steps, so keep them few and short."""
        causes = [*wording.sharing_sentences(self.plan.budget), *left_out.broken_sentences(self.plan, self.noun)]
        if not self.reads_cuts or self.ranked[0].name != "sampler":
            return causes
        return causes + poor_flags.sentences(self.plan) + [stock.CANNOT_CHECKPOINT] * self.cannot_checkpoint

    def options(self) -> list[Option]:
        """Every safe way to train, the recommended one first."""
        plan, sampler = self.plan, self.sampler_option()
        if not self.reads_cuts:
            return [sampler]
        arguments = self.stock_option("arguments", "lhotse's sampler")
        assert arguments is not None
        is_close = gain(sampler, arguments) < WORTHWHILE_GAIN
        first = [arguments, sampler] if is_close and not self.cannot_checkpoint else [sampler, arguments]
        flags = self.stock_option("flags", "flags alone") if plan.profile.framework is None else None
        return first + ([flags] if flags else [])

    def alternative(self) -> Option | None:
        """The next option, if it is worth its effort, with the sentence that says why."""
        best, *others = self.ranked
        if not others:
            return None
        other, ratio = others[0], gain(others[0], best)
        if other.summary:
            return other
        if other.name != "sampler":
            summary = f"To train without preflight, use {other.title}: {wording.audio_against(other, best)}."
            return structs.replace(other, summary=summary)
        summary = f"For {ratio:.1f} times as much audio in each batch, let preflight choose the batches."
        return structs.replace(other, summary=summary) if ratio >= WORTHWHILE_GAIN else None

    def left_out(self) -> LeftOut | None:
        return left_out.of_plan(self.plan, self.plan_path, self.noun, invocation=self.invocation)

    def notes(self) -> list[str]:
        """Worth knowing, and not a step."""
        notes = [*self.plan.profile.notes, *self.plan.notes]
        if self.reads_cuts and self.ranked[0].name != "sampler" and (fault := stock.checkpoint_fault_of(self.plan)):
            notes.append(Note(f"checkpoint_{fault}"))  # it can save, but not resume in the middle of an epoch
        return [self.validation_sentence(), *map(reasons.note_text, notes)]

    def validation_sentence(self) -> str:
        return wording.validation_sentence(self.plan, self.noun)

    def details(self) -> list[str]:
        """Sentences for --details and the page."""
        return [*wording.budget_sentences(self.plan.budget), wording.calibration_sentence(self.plan.profile)]

    def price_sentence(self) -> str | None:
        """The tighter limits on length that gain something."""
        plan = self.plan
        flags = plan.flags.forecast.audio_per_step_seconds if plan.flags else 0.0
        sampler = plan.forecast.audio_per_step_seconds
        offers = []
        for price in sorted(plan.prices, key=lambda price: price.lost_seconds):
            gains = price.flags_audio_per_step_seconds or 0.0, price.sampler_audio_per_step_seconds
            if (gains[0] > 1.1 * flags or gains[1] > 1.03 * sampler) and price.lost_seconds < 0.12 * plan.kept_seconds:
                flags, sampler = gains
                offers.append(
                    f"{price.min_cut_seconds:.4g} to {price.max_cut_seconds:.4g} s loses "
                    f"{format_audio(price.lost_seconds)} ({wording.percent(price.lost_seconds / plan.kept_seconds)}) "
                    f"and gives {flags:,.0f} s or {sampler:,.0f} s"
                )
        if not offers:
            return None
        return f"Audio a batch with flags or with preflight's sampler, if you keep less: {'; '.join(offers[:3])}."

    def json_fields(self) -> dict[str, object]:
        return {}

    def paste(self) -> dict[str, str]:
        """The code of every named step, and the filter even where it removes nothing."""
        plan, steps = self.plan, [step for option in reversed(self.ranked) for step in option.steps]
        always = {"filter": paste.filter_code(self.cuts_variable, plan.keep, plan.token_unit)}
        named = {step.name: textwrap.dedent(step.code) for step in (*self.allocator_steps(), *steps) if step.name}
        dev_filter, found = named.pop("dev_filter", ""), always | named
        return found | {"filter": f"{found['filter']}\n{dev_filter}".rstrip()}

    @property
    def reads_cuts(self) -> bool:
        corpus = self.plan.corpus
        return corpus is None or all(source.format in ("cuts", "supervisions") for source in corpus.sources)

    @cached_property
    def cannot_checkpoint(self) -> bool:
        return self.reads_cuts and stock.checkpoint_fault_of(self.plan) in ("not_indexed", "sampler_kind")

    def allocator_steps(self) -> list[Step]:
        """Every option that runs without preflight starts with these."""
        return stock.allocator_steps(self.plan.budget)

    def stock_option(self, name: str, title: str) -> Option | None:
        """``name`` is the plan's field, flags or arguments."""
        safe = self.plan.flags if name == "flags" else self.plan.arguments
        if safe is None:
            return None
        steps = self.stock_steps(StockRun.of(self.plan, name), self.invocation)
        return Option(name, title, (*[stock.USE_LHOTSE_1] * self.cannot_checkpoint, *steps), safe.forecast)

    @classmethod
    def stock_steps(cls, run: StockRun, invocation: Invocation) -> list[Step]:
        """How to train on lhotse's own sampler. ``preflight check`` gives these too."""
        return stock.steps(run)

    @classmethod
    def planning_step(cls, scan: Invocation) -> Step:
        """From settings that were checked to a plan."""
        if not scan:
            return Step("Plan with preflight.run, and train with the plan's sampler:", "sampler = plan.sampler(cuts)")
        return Step(
            "Get the steps for preflight's sampler:", scan.changed({"--save-plan": DEFAULT_PLAN_PATH}), "", "sh"
        )

    def sampler_option(self) -> Option:
        plan = self.plan
        needs_tokenizer = plan.token_unit != CHARACTERS and plan.token_unit.path is None
        more = ", tokenizer=tokenizer" * needs_tokenizer
        if self.reads_cuts:
            text, code = "Use this sampler, on the cuts as they are:", f"sampler = plan.sampler(cuts{more})"
            code += f"\ndev_sampler = plan.validation.sampler(dev_cuts, shuffle=False{more})" * bool(plan.validation)
        else:
            text = f"Give this to your DataLoader as batch_sampler, with the {self.noun}s in the order scanned:"
            code = f"batch_sampler = plan.batch_sampler({paste.sources_code(plan, self.invocation)}{more})"
            if plan.validation:
                dev = paste.sources_code(plan.validation, self.invocation)
                code += f"\ndev_batch_sampler = plan.validation.batch_sampler({dev}, shuffle=False{more})"
        return Option("sampler", "preflight's sampler", self.with_plan(text, code), plan.forecast)

    def with_plan(self, text: str, code: str) -> tuple[Step, ...]:
        """A step whose code uses ``plan``, after what it takes to have that."""
        if self.plan_path is None and not self.invocation:
            return (Step(text, code, "sampler"),)
        load = f"import preflight\nplan = preflight.Plan.from_file({self.plan_path or DEFAULT_PLAN_PATH!r})"
        use = Step(text, f"{load}\n{code}", "sampler")
        if self.plan_path is not None:
            return (use,)
        return Step("Save the plan:", self.invocation.changed({"--save-plan": DEFAULT_PLAN_PATH}), language="sh"), use


def gain(option: Option, other: Option) -> float:
    """How many times the other's audio a batch it has."""
    if option.forecast is None or other.forecast is None:
        return 1.0
    return option.forecast.audio_per_step_seconds / other.forecast.audio_per_step_seconds
