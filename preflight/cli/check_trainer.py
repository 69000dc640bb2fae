"""``preflight check --batch-size``."""

from typing import Any

import click

from preflight.cli.job import Job, print_json
from preflight.cli.quiet import quietly
from preflight.errors import InputError, UnsafeSettings
from preflight.integrations.hf import judging
from preflight.planning.plan import Request
from preflight.report.invocation import Invocation
from preflight.report.json_report import as_json
from preflight.report.screen import Screen


def check_trainer(shared: dict[str, Any], own: dict[str, Any], of_lhotse: dict[str, Any], as_scan: Invocation) -> None:
    for name in of_lhotse:
        raise InputError(f"--{name.replace('_', '-')} is for a lhotse sampler, not for a Trainer. Leave it out.")
    if "batch_size" not in own:
        raise InputError("check needs the Trainer's per_device_train_batch_size too. Add --batch-size N.")
    settings = judging.TrainerSettings(accumulation_steps=shared["accumulation_steps"], **own)
    shared["accumulation_steps"] = None  # they are judged, not measured into the profile
    job = Job(**shared)
    if not job.plans:
        raise InputError("check needs a memory profile. Add --gpu N, --cpu or --profile FILE.")
    if not job.dev and own.keys() & {"eval_batch_size", "eval_accumulation_steps"}:
        raise InputError("Evaluation is judged on its own clips. Add --dev with the dev set.")
    with quietly():
        model = judging.require_trainer(job.saved_profile or job.workload)
        request = Request(min_cut_seconds=job.min_cut_seconds, max_cut_seconds=job.max_cut_seconds)
        verdict = judging.judge(*job.scan(), model, settings, request, job.device or "cpu", job.memory, job.world_size)
    if job.save_profile:
        verdict.profile.to_file(job.save_profile)
    answer = judging.recommendation(verdict, as_scan)
    if job.as_json:
        facts = {"safe": verdict.safe, "problems": verdict.problems, "settings": settings}
        print_json(as_json({"recommendation": answer, **facts, "trainer": verdict.plan.for_trainer()}))
    else:
        Screen().recommendation(answer)
    if not verdict.safe:
        raise click.exceptions.Exit(UnsafeSettings.exit_code)
