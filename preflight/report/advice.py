"""A plan as advice for lhotse's own samplers. An integration overrides what differs in its framework."""

from __future__ import annotations

from dataclasses import dataclass

from preflight.corpus.summary import Summary
from preflight.planning.plan import Plan
from preflight.planning.settings import SamplerSettings
from preflight.report import paste, reasons, wording
from preflight.report.paste import Snippet
from preflight.token_unit import CHARACTERS
from preflight.units import format_audio, format_bytes, format_seconds, printable


@dataclass(frozen=True)
class Advice:
    plan: Plan
    plan_path: str | None = None  # where the plan was saved

    cuts_variable = "cuts"
    draws_prices = True

    def answer(self) -> str:
        """What follows the headline's first sentence."""
        return ""

    def json_fields(self) -> dict[str, object]:
        return {}

    def headline(self) -> tuple[str, str]:
        state, sentence = wording.plan_headline(self.plan)
        return state, f"{sentence} {self.answer()}".rstrip()

    def details(self, dev: Summary | None) -> list[str]:
        plan, corpus = self.plan, self.plan.corpus
        lines = wording.budget_sentences(plan.budget)
        if corpus is not None:
            lines = [
                wording.kept_sentence(plan, len(corpus), corpus.total_seconds),
                *lines,
                self.validation_sentence(dev),
            ]
        return [*lines, *map(reasons.note_text, (*plan.profile.notes, *plan.notes))]

    def validation_sentence(self, dev: Summary | None) -> str:
        plan = self.plan
        if plan.validation is None or dev is None:
            return "Validation is unchecked: recipes run it with the same max_duration, so pass --dev."
        level, longest = plan.validation.flags, dev.longest[0]
        fits = "fits" if longest.seconds == plan.validation.max_cut_seconds else "does not fit"
        peak = f" peaks at {format_bytes(level.forecast.peak_bytes)} under level 1;" if level else ":"
        name = printable(longest.id, wording.ID_WIDTH)
        return f"Validation{peak} its longest cut, {name} ({format_seconds(dev.max_seconds)}), {fits}."

    def level_rows(self) -> list[tuple[str, ...]]:
        return [
            wording.level_row("1 flags", self.plan.flags.forecast if self.plan.flags else None),
            wording.level_row("2 lhotse arguments", self.plan.arguments.forecast),
            wording.level_row("3 plan.sampler", self.plan.forecast),
        ]

    def price_sentence(self) -> str | None:
        """The tighter limits that gain something, or else the cheapest."""
        plan = self.plan
        flags = plan.flags.forecast.audio_per_step_seconds if plan.flags else 0.0
        sampler = plan.forecast.audio_per_step_seconds
        offers = []
        by_loss = sorted(plan.prices, key=lambda price: price.lost_seconds)
        for price in by_loss:
            gains = price.flags_audio_per_step_seconds or 0.0, price.sampler_audio_per_step_seconds
            if (gains[0] > 1.1 * flags or gains[1] > 1.03 * sampler) and price.lost_seconds < 0.12 * plan.kept_seconds:
                offers.append(price)
                flags, sampler = gains
        texts = [
            f"{price.min_cut_seconds:.4g}–{price.max_cut_seconds:.4g} s loses {format_audio(price.lost_seconds)} "
            f"({wording.percent(price.lost_seconds / plan.kept_seconds)}) and gives "
            f"{price.flags_audio_per_step_seconds or 0:,.0f} / {price.sampler_audio_per_step_seconds:,.0f} s"
            for price in offers[:3] or by_loss[:1]
        ]
        return f"Tighter cut limits, with audio a step at level 1 / 3: {'; '.join(texts)}." if texts else None

    def snippets(self) -> list[Snippet]:
        """Nothing for a stand-in: settings for the wrong model cause the very OOM that preflight prevents."""
        if self.plan.profile.model.is_stand_in:
            return []
        setting = "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
        allocator = Snippet("allocator", "The allocator that this was measured with:", setting)
        return [allocator] * (self.plan.budget.allocator == "expandable_segments") + self.settings()

    def settings(self) -> list[Snippet]:
        plan, dev, cuts = self.plan, self.plan.validation, self.cuts_variable
        code = paste.filter_code(cuts, plan.keep, plan.token_unit)
        if dev is not None and dev.corpus is not None and dev.kept_cuts < len(dev.corpus):
            code += "\n" + paste.filter_code("dev_cuts", dev.keep, plan.token_unit)
        found = [Snippet("filter", "For levels 1 and 2, in place of the recipe's own filter:", code)]
        if plan.flags is not None:
            order = "CutSet.mux with seed 0" if plan.corpus and plan.corpus.is_mix else "this manifest order"
            found.append(Snippet("flags", f"Level 1 (holds for {order}):", self.flags(plan.flags.settings)))
        found.append(Snippet("arguments", "Level 2:", paste.sampler_call(plan.arguments.settings, cuts)))
        needs_tokenizer = plan.token_unit != CHARACTERS and plan.token_unit.path is None
        sampler = f"sampler = plan.sampler({cuts}{', tokenizer=tokenizer' * needs_tokenizer})"
        return [*found, self.with_saved_plan("Level 3", sampler)]

    def flags(self, settings: SamplerSettings) -> str:
        return " ".join(f"{flag} {value}" for flag, value in paste.flag_values(settings).items())

    def with_saved_plan(self, title: str, code: str) -> Snippet:
        saved = "" if self.plan_path else " (run again with --save-plan plan.json)"
        load = f"plan = preflight.Plan.from_file({self.plan_path or 'plan.json'!r})"
        return Snippet("sampler", f"{title}{saved}:", f"{load}\n{code}")
