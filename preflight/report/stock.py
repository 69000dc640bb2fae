"""The steps for training on lhotse's own samplers, which run without preflight."""

from __future__ import annotations

from dataclasses import dataclass

from preflight.corpus.lhotse_internals import CheckpointFault, checkpoint_fault
from preflight.memory.budget import Budget
from preflight.memory.profile import Profile
from preflight.planning.keep import KeepRule
from preflight.planning.plan import Plan
from preflight.planning.room import filter_for
from preflight.planning.settings import CLASS_NAMES, SamplerSettings
from preflight.report import paste
from preflight.report.recommendation import Step

CANNOT_CHECKPOINT = "With lhotse 2, lhotse's own sampler would crash at the first checkpoint on this data."
RESUME_WARNING = "Train with this, from the start of an epoch (a resume restores the old limit):"
USE_LHOTSE_1 = Step("Install lhotse 1, whose samplers can be checkpointed:", "pip install 'lhotse<2'", language="sh")


@dataclass(frozen=True, kw_only=True)
class StockRun:
    """Safe settings, and the filters that they need."""

    name: str  # "flags" if a script's flags can say it all, else "arguments"
    profile: Profile
    budget: Budget
    settings: SamplerSettings
    keep: KeepRule | None = None  # None where no filter is needed
    dev_settings: SamplerSettings | None = None
    dev_keep: KeepRule | None = None
    is_mix: bool = False
    current: SamplerSettings | None = None  # what the user has, if that was judged; their own filter then stays

    @staticmethod
    def of(plan: Plan, name: str) -> StockRun:
        safe, dev = getattr(plan, name), plan.validation
        dev_safe = dev and (getattr(dev, name) or dev.arguments)
        return StockRun(
            name=name,
            profile=plan.profile,
            budget=plan.budget,
            settings=safe.settings,
            keep=filter_for(plan, safe),
            dev_settings=dev_safe.settings if dev_safe else None,
            dev_keep=filter_for(dev, dev_safe) if dev and dev_safe else None,
            is_mix=plan.corpus is not None and plan.corpus.is_mix,
        )

    @property
    def holds_for(self) -> str:
        """lhotse estimates its buckets from the first cuts, so that flags depend on their order."""
        if self.current or self.settings.sampler != "bucketing" or self.settings.duration_bins is not None:
            return ""
        return " (safe for CutSet.mux with seed 0)" if self.is_mix else " (safe for this order of the manifest)"


def checkpoint_fault_of(plan: Plan) -> CheckpointFault | None:
    """A script that preflight has not read is taken to save its sampler."""
    loaders = plan.profile.model.loaders
    if plan.corpus is None or (loaders.from_script and not loaders.saves_sampler):
        return None
    return checkpoint_fault([source.name for source in plan.corpus.sources], loaders.sampler, plan.budget.world_size)


def allocator_steps(budget: Budget) -> list[Step]:
    setting = budget.allocator_setting
    text = "Set this where you train; without it these settings can run out of memory:"
    return [Step(text, f"export {setting}", "allocator", "sh")] if setting else []


def steps(run: StockRun) -> list[Step]:
    found, unit = allocator_steps(run.budget), run.profile.token_unit
    rules = {"cuts": run.keep, "dev_cuts": run.dev_keep}
    if filters := [paste.filter_code(variable, keep, unit) for variable, keep in rules.items() if keep]:
        where = "after" if run.current else "in place of"
        found.append(Step(f"Filter the cuts with this, {where} any filter of your own:", "\n".join(filters), "filter"))
    if run.name == "flags":
        flags = " ".join(f"{flag} {value}" for flag, value in paste.flag_values(run.settings).items())
        if run.current and run.dev_settings:
            found.append(Step("Give the validation sampler:", f"max_duration={run.dev_settings.max_duration}"))
        text = RESUME_WARNING if run.current else f"Train with these flags{run.holds_for}:"
        return [*found, Step(text, flags, "flags", "sh")] if run.settings != run.current else found
    used = {CLASS_NAMES[one.sampler] for one in (run.settings, run.dev_settings) if one}
    calls = [f"from lhotse.dataset import {', '.join(sorted(used))}", paste.sampler_call(run.settings)]
    if run.dev_settings is not None:
        calls.append(paste.sampler_call(run.dev_settings, "dev_cuts", "dev_sampler"))
    return [*found, Step(f"Use lhotse's sampler{run.holds_for}:", "\n".join(calls), "arguments")]
