"""Everything that one ``preflight scan`` has to say, before it is drawn as text, JSON or HTML."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

from preflight.corpus.corpus import Corpus
from preflight.corpus.findings import Finding
from preflight.corpus.summary import Summary, summarize
from preflight.errors import NothingFits
from preflight.memory.limits import Limits
from preflight.planning.plan import Plan, Request
from preflight.planning.selection import Selection
from preflight.report import left_out, no_plan, paste
from preflight.report.advice import Advice
from preflight.report.invocation import Invocation
from preflight.report.recommendation import LeftOut, Option, Recommendation, Step


@dataclass(frozen=True)
class ScanReport:
    corpus: Corpus
    advice: Advice | None = None
    dev: Corpus | None = None
    limits: Limits | None = None  # of a model that was named but not calibrated
    failure: NothingFits | None = None  # why there is no plan, though one was asked for
    request: Request = Request()  # noqa: RUF009 - it is frozen
    invocation: Invocation = field(default_factory=Invocation)
    nearby_model: str | None = None  # a value for --model, found from the current folder

    @property
    def plan(self) -> Plan | None:
        return self.advice.plan if self.advice else None

    @cached_property
    def recommendation(self) -> Recommendation:
        if self.failure is not None:
            return no_plan.nothing_fits(self.failure, no_plan.next_command(self.invocation, self.nearby_model))
        if self.advice is None:
            step = no_plan.next_command(self.invocation, self.nearby_model, has_model=self.limits is not None)
            return no_plan.scanned(self.summary, self.other_findings, step, self._left_out_unplanned())
        if self.advice.plan.profile.model.is_stand_in:
            return no_plan.stand_in(self.advice.plan, no_plan.next_command(self.invocation, self.nearby_model))
        return self.advice.recommendation()

    @property
    def options(self) -> list[Option]:
        """None for a stand-in: settings for the wrong model cause the very OOM that preflight prevents."""
        return self.advice.ranked if self.advice and self.recommendation.state != "stand_in" else []

    @property
    def further_options(self) -> list[Option]:
        """Those whose steps the recommendation does not hold."""
        other = self.recommendation.alternative
        return [option for option in self.options[1:] if other is None or option.name != other.name]

    @property
    def details(self) -> list[str]:
        return list(filter(None, [*self.advice.details(), self.advice.price_sentence()])) if self.advice else []

    @property
    def fix(self) -> Step | None:
        return self.recommendation.left_out.remedy if self.recommendation.left_out else None

    @property
    def noun(self) -> str:
        return self.advice.noun if self.advice else "cut"

    @cached_property
    def summary(self) -> Summary:
        return summarize(self.corpus)

    @cached_property
    def dev_summary(self) -> Summary | None:
        return None if self.dev is None else summarize(self.dev)

    @cached_property
    def dropped(self) -> tuple[Finding, ...]:
        return self.plan.dropped if self.plan else tuple(self._selection.dropped)

    @cached_property
    def dev_dropped(self) -> tuple[Finding, ...]:
        if self.plan is not None and self.plan.validation is not None:
            return self.plan.validation.dropped
        if self.dev is None:
            return ()
        return tuple(Selection(self.dev).for_model((self.limits or Limits()).for_validation()).dropped)

    @property
    def findings(self) -> tuple[Finding, ...]:
        return _each_kind_once(self.dropped, self.corpus.findings)

    @property
    def dev_findings(self) -> tuple[Finding, ...]:
        return _each_kind_once(self.dev_dropped, self.dev.findings if self.dev else ())

    @cached_property
    def other_findings(self) -> tuple[Finding, ...]:
        """Those that are not only about cuts which are left out anyway."""
        gone = {cut_id for found in self.dropped for cut_id in found.ids}
        return tuple(
            found
            for found in self.findings[len(self.dropped) :]
            if not (found.ids and gone.issuperset(found.ids)) and not (self.plan and found.kind == "invalid_duration")
        )

    @cached_property
    def _selection(self) -> Selection:
        selection = Selection(self.corpus).within(self.request.min_cut_seconds, self.request.max_cut_seconds)
        return selection if self.limits is None else selection.for_model(self.limits)

    def _left_out_unplanned(self) -> LeftOut | None:
        low, high = self.request.min_cut_seconds, self.request.max_cut_seconds
        if not self.dropped and low is None and high is None:
            return None
        limits = (self.limits or Limits()).for_manifest()
        low = max(low or 0, limits.min_cut_seconds)
        high = min(filter(None, (high, limits.max_cut_seconds)), default=None)
        values = {"--min-cut-seconds": low, "--max-cut-seconds": high, "--max-cut-tokens": limits.max_tokens}
        words = [word for flag, value in values.items() if value for word in (flag, repr(value))]
        words += ["--tokenizer", self.corpus.token_unit.path] if self.corpus.token_unit.path else []
        seconds, command = self._selection.repairable_seconds, paste.fix_with(self.corpus, words, self.invocation)
        remedy = left_out.fix_step(seconds, command) if seconds and command else None
        return left_out.of_findings(self.corpus, self.dropped, remedy)


def _each_kind_once(dropped: tuple[Finding, ...], found: tuple[Finding, ...]) -> tuple[Finding, ...]:
    said = {(one.kind, one.count) for one in dropped}
    return (*dropped, *(one for one in found if (one.kind, one.count) not in said))
