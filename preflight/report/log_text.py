"""What a training script logs. It begins as the report of ``preflight scan`` does."""

from collections.abc import Sequence

from preflight.corpus.corpus import Corpus
from preflight.planning.plan import Plan
from preflight.report import left_out, reasons, text, wording
from preflight.report.recommendation import Recommendation


def plan_in_use(plan: Plan, corpus: Corpus | None = None, notes: Sequence[str] = (), noun: str = "cut") -> str:
    """For a run that already takes its batches from the plan, so that there are no steps left.

    ``corpus`` is needed only for a plan that was read from a file.
    """
    corpus, outlook = corpus or plan.corpus, plan.forecast
    batches = (
        f"An epoch has {outlook.steps_per_epoch:,} training steps, with {outlook.audio_per_step_seconds:,.0f} s of "
        "audio in each batch."
    )
    gone = {cut_id for found in plan.dropped for cut_id in found.ids}
    others = [found for found in (corpus.findings if corpus else ()) if not (found.ids and gone.issuperset(found.ids))]
    recommendation = Recommendation(
        state="confirmed" if plan.confirmed else "predicted",
        verdict=wording.plan_verdict(plan),
        causes=(*wording.sharing_sentences(plan.budget), *left_out.broken_sentences(plan, noun), batches, *notes),
        left_out=left_out.of_plan(plan, None, noun, corpus),
        notes=(
            *([wording.validation_sentence(plan, noun)] if plan.validation else []),
            *map(reasons.note_text, plan.profile.notes),
            *(" ".join(wording.finding_sentences(found, 1, noun)) for found in others),
        ),
    )
    return text.as_text(recommendation)
