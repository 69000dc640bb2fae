"""The two reasons for which there is no plan, with their numbers. They display themselves through ``report``."""

from dataclasses import astuple, dataclass

from preflight.corpus.findings import Finding
from preflight.errors import NothingFits
from preflight.memory.budget import Budget
from preflight.memory.profile import Model, Remedy


class NoCutKept(NothingFits):
    def __init__(self, dropped: tuple[Finding, ...]) -> None:
        self.dropped = dropped

    def __str__(self) -> str:
        from preflight.report.reasons import no_cut_kept

        return no_cut_kept(self)


@dataclass(eq=False)
class OverBudget(NothingFits):
    """The GPU cannot hold one step."""

    model: Model
    budget: Budget
    needed_bytes: float | None  # by the smallest step, if that is known
    in_validation: bool = False
    remedies: tuple[Remedy, ...] | None = None  # where they were measured...
    seconds: float | None = None  # ...on a cut this long, if a shorter one would cost less

    def __post_init__(self) -> None:
        self.args = astuple(self)  # so that it can be pickled

    def __str__(self) -> str:
        from preflight.report.reasons import over_budget

        return over_budget(self)
