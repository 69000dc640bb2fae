"""The recommendation when there are no settings to give: a scan alone, a stand-in model, or nothing fits."""

from __future__ import annotations

import os
from collections.abc import Sequence

from preflight.corpus.findings import Finding
from preflight.corpus.summary import Summary
from preflight.errors import NothingFits
from preflight.planning.nothing_fits import OverBudget
from preflight.planning.plan import Plan
from preflight.report import left_out, reasons, wording
from preflight.report.invocation import Invocation
from preflight.report.recommendation import LeftOut, Recommendation, Step
from preflight.units import format_seconds, plural

OWN_MODEL = "my_model.py:workload"


def next_command(invocation: Invocation, nearby_model: str | None, has_model: bool = False) -> tuple[Step, ...]:
    """The user's command, with the device and the model that it lacked."""
    if not invocation:
        return ()
    values: dict[str, str | None] = {"--profile": None}
    if "--cpu" not in invocation.words and invocation.value("--gpu") is None:
        values["--gpu"] = "0"
    if has_model:
        return (Step("For batch settings, measure your model:", invocation.changed(values), "next", "sh"),)
    values |= {"--option": None, "--model": nearby_model or OWN_MODEL}  # options were the stand-in's
    if nearby_model:
        text = "For batch settings, measure this recipe. Add -- and the flags that you train with:"
    elif os.path.exists(OWN_MODEL.partition(":")[0]):
        text = "For batch settings, measure your model:"
    else:
        text = (
            "For batch settings, name your model: icefall:RECIPE_DIR, hf:NAME, nemo:CONFIG.yaml, or a function that "
            "runs one training step (docs/models.md), as here:"
        )
    return (Step(text, invocation.changed(values), "next", "sh"),)


def scanned(
    summary: Summary, findings: Sequence[Finding], steps: tuple[Step, ...], lost: LeftOut | None
) -> Recommendation:
    lengths = " to ".join(dict.fromkeys(map(format_seconds, (summary.min_seconds, summary.max_seconds))))
    found = f"{plural(len(findings), 'kind')} of problem, listed below" if findings else "no problem"
    found = found if findings or not (lost and lost.reasons) else "some that cannot be trained on as asked"
    verdict = f"Scanned {plural(summary.cuts, 'cut')} of {lengths}, and found {found}. No model was run."
    return Recommendation(state="scanned", verdict=verdict, steps=steps, left_out=lost)


def stand_in(plan: Plan, steps: tuple[Step, ...]) -> Recommendation:
    audio = f"Its batches hold {plan.forecast.audio_per_step_seconds:,.0f} s of audio."
    lost = left_out.of_plan(plan, None)
    return Recommendation(
        state="stand_in",
        verdict=wording.stand_in_warning(plan.profile),
        causes=(*wording.sharing_sentences(plan.budget), f"{wording.plan_verdict(plan)} {audio}"),
        steps=steps,
        left_out=LeftOut(lost.summary.replace("This", "Its plan", 1), lost.reasons),
    )


def nothing_fits(error: NothingFits, next_steps: tuple[Step, ...]) -> Recommendation:
    if not isinstance(error, OverBudget):
        return Recommendation(state="nothing_fits", verdict=str(error))
    verdict, *causes = reasons.over_budget_causes(error)
    if error.model.is_stand_in:
        causes.insert(0, f"This is for a stand-in, the built-in {error.model.name}, not for your model.")
        return Recommendation(state="nothing_fits", verdict=verdict, causes=tuple(causes), steps=next_steps)
    helps = reasons.over_budget_helps(error)
    steps = (Step(f"What would help: {'; '.join(helps)}."),) if helps else ()
    return Recommendation(state="nothing_fits", verdict=verdict, causes=tuple(causes), steps=steps)
