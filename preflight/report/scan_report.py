"""Everything that one ``preflight scan`` has to say, before it is drawn as text, JSON or HTML."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from msgspec import structs

from preflight.corpus.corpus import Corpus
from preflight.corpus.findings import Finding
from preflight.corpus.sources import is_other_format
from preflight.corpus.summary import Summary, summarize
from preflight.memory.limits import Limits
from preflight.planning.plan import Plan
from preflight.planning.selection import Selection

_CONVERT = " For fix, first convert the data to lhotse cuts."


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
            found = self.plan.dropped
        else:
            found = () if self.limits is None else tuple(Selection(self.corpus).for_model(self.limits).dropped)
        if not found or self.holds_cuts:
            return found
        return tuple(
            structs.replace(one, advice=one.advice + _CONVERT * ("preflight fix" in one.advice)) for one in found
        )

    @cached_property
    def holds_cuts(self) -> bool:
        """Whether the inputs are lhotse cuts, which is all that ``preflight fix`` takes."""
        return not any(
            is_other_format(source.name) or source.name.endswith("_dataset") for source in self.corpus.sources
        )

    @property
    def findings(self) -> tuple[Finding, ...]:
        return (*self.dropped, *self.corpus.findings)

    @property
    def dev_findings(self) -> tuple[Finding, ...]:
        validation = self.plan and self.plan.validation
        return (*(validation.dropped if validation else ()), *(self.dev.findings if self.dev else ()))
