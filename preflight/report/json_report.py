"""What ``--json`` prints: the values, with the English beside each reason."""

from msgspec import Struct, structs

from preflight.corpus.findings import Finding
from preflight.files import Unsaved
from preflight.memory.budget import Deduction
from preflight.notes import Note
from preflight.planning.plan import Plan
from preflight.planning.verdict import Verdict
from preflight.report import reasons
from preflight.report.recommendation import Recommendation
from preflight.report.scan_report import ScanReport

_PLAN_PROPERTIES = ("min_cut_seconds", "max_cut_seconds", "max_duration", "num_buckets", "drop_last", "extrapolates")


def scan_json(report: ScanReport) -> object:
    advice = report.advice
    document = {
        "recommendation": report.recommendation,
        "corpus": report.summary,
        "findings": report.findings,
        "dev": report.dev and {"corpus": report.dev_summary, "findings": report.dev_findings},
        "plan": report.plan,
        "trainer": None,
        "failure": report.failure and str(report.failure),
        "paste": advice.paste() if advice and report.options else {},
        "fix": report.fix and report.fix.code,
    }
    return as_json(document | (advice.json_fields() if advice else {}))


def check_json(verdict: Verdict, recommendation: Recommendation) -> object:
    return as_json({"recommendation": recommendation} | _derived(verdict) | structs.asdict(verdict))


def as_json(value: object) -> object:
    if isinstance(value, Note):
        return reasons.note_text(value)
    if isinstance(value, Struct):
        value = _derived(value) | structs.asdict(value)
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items() if not isinstance(item, Unsaved)}
    return list(map(as_json, value)) if isinstance(value, tuple | list) else value


def _derived(value: Struct) -> dict[str, object]:
    if isinstance(value, Plan):
        return {name: getattr(value, name) for name in _PLAN_PROPERTIES} | {
            "is_stand_in": value.profile.model.is_stand_in
        }
    if isinstance(value, Finding):
        return {"summary": reasons.finding_summary(value), "advice": reasons.finding_advice(value)}
    if isinstance(value, Deduction):
        return {"name": reasons.deduction_name(value)}
    return {"never_sampled_share": value.never_sampled_share} if isinstance(value, Verdict) else {}
