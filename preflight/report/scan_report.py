"""Everything that one ``preflight scan`` has to say, before it is drawn as text, JSON or HTML."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from preflight.corpus.corpus import Corpus
from preflight.corpus.findings import Finding
from preflight.corpus.summary import Summary, summarize
from preflight.memory.limits import Limits
from preflight.planning.plan import Plan
from preflight.planning.selection import Selection
from preflight.report import paste
from preflight.report.advice import Advice
from preflight.units import format_audio


@dataclass(frozen=True)
class ScanReport:
    corpus: Corpus
    advice: Advice | None = None
    dev: Corpus | None = None
    limits: Limits | None = None  # of a model that was named but not calibrated
    failure: str | None = None  # why there is no plan, though one was asked for

    @property
    def plan(self) -> Plan | None:
        return self.advice.plan if self.advice else None

    @cached_property
    def summary(self) -> Summary:
        return summarize(self.corpus)

    @cached_property
    def dev_summary(self) -> Summary | None:
        return None if self.dev is None else summarize(self.dev)

    @cached_property
    def dropped(self) -> tuple[Finding, ...]:
        if self.plan is not None:
            return self.plan.dropped
        return () if self.limits is None else tuple(Selection(self.corpus).for_model(self.limits).dropped)

    @cached_property
    def holds_cuts(self) -> bool:
        """Whether the inputs are lhotse cuts, which is all that ``preflight fix`` takes."""
        return all(source.format == "cuts" for source in self.corpus.sources)

    @property
    def findings(self) -> tuple[Finding, ...]:
        return (*self.dropped, *self.corpus.findings)

    @property
    def dev_findings(self) -> tuple[Finding, ...]:
        validation = self.plan and self.plan.validation
        return (*(validation.dropped if validation else ()), *(self.dev.findings if self.dev else ()))

    def fix_advice(self) -> tuple[str, str] | None:
        """Why to run ``preflight fix``, and the command."""
        if self.advice is None or (plan := self.advice.plan).profile.model.is_stand_in:
            return None
        if plan.repairable_seconds:
            reason = f"To keep up to {format_audio(plan.repairable_seconds)} of the dropped audio, chunked or merged"
            reason += " (add --align if long cuts have text but no word times):"
        elif any(found.kind == "cannot_fit" for found in plan.dropped):
            reason = "To set the dropped cuts aside, each with its reason:"
        else:
            return None
        return (reason, paste.fix_command(self.corpus, plan, self.advice.plan_path)) if self.holds_cuts else None
