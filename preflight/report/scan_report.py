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


@dataclass(frozen=True)
class ScanReport:
    corpus: Corpus
    plan: Plan | None = None
    dev: Corpus | None = None
    limits: Limits | None = None  # of a model that was named but not calibrated
    plan_path: str | None = None  # where the plan was saved
    failure: str | None = None  # why there is no plan, though one was asked for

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

    @property
    def findings(self) -> tuple[Finding, ...]:
        return (*self.dropped, *self.corpus.findings)

    @property
    def dev_findings(self) -> tuple[Finding, ...]:
        validation = self.plan and self.plan.validation
        return (*(validation.dropped if validation else ()), *(self.dev.findings if self.dev else ()))
