"""What ``--json`` prints."""

from typing import Any

import msgspec

from preflight.planning.plan import Plan
from preflight.planning.verdict import Verdict
from preflight.report import paste, wording
from preflight.report.scan_report import ScanReport


def scan_json(report: ScanReport) -> dict[str, Any]:
    advice = wording.fix_advice(report)
    return msgspec.to_builtins(
        {
            "corpus": report.summary,
            "findings": report.findings,
            "dev": report.dev and {"corpus": report.dev_summary, "findings": report.dev_findings},
            "plan": report.plan and _plan_json(report.plan),
            "trainer": report.plan and report.plan.profile.limits.trainer and report.plan.for_trainer(),
            "failure": report.failure,
            "paste": {snippet.name: snippet.code for snippet in paste.snippets(report)},
            "fix": advice and advice[1],
        },
        str_keys=True,
    )


def _plan_json(plan: Plan) -> dict[str, Any]:
    names = ("min_cut_seconds", "max_cut_seconds", "max_duration", "num_buckets", "drop_last", "extrapolates")
    return {
        **{name: getattr(plan, name) for name in names},
        "is_stand_in": plan.profile.model.is_stand_in,
        **msgspec.structs.asdict(plan),
        "validation": plan.validation and _plan_json(plan.validation),
    }


def verdict_json(verdict: Verdict) -> dict[str, Any]:
    return {**msgspec.to_builtins(verdict), "never_sampled_share": verdict.never_sampled_share}
