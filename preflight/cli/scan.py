"""``preflight scan``."""

from typing import Any

import click

from preflight.cli.job import Job, print_json, quietly
from preflight.cli.options import POSITIVE, RecipeCommand, shared_options
from preflight.errors import NothingFits


@click.command("scan", cls=RecipeCommand, short_help="Scan manifests, calibrate a model, and plan its batches.")
@shared_options
@click.option("--max-batch-seconds", type=POSITIVE, metavar="S", help="Cap the padded audio of a batch.")
@click.option("--save-plan", metavar="FILE", help="Write the plan, for plan.sampler and preflight fix.")
def command(max_batch_seconds: float | None, save_plan: str | None, **shared: Any) -> None:
    """Scan manifests and, given a device or a profile, plan the largest batches that never run out of memory.

    MANIFEST is a lhotse cut manifest (.jsonl, .json or .yaml, gzipped or not), a Shar folder, or - for stdin.
    """
    from preflight.report.scan_report import ScanReport

    job = Job(**shared)
    job.require_plan({"--save-plan": save_plan, "--max-batch-seconds": max_batch_seconds})
    job.require_writable(save_plan)
    plan = failure = None
    with quietly():
        corpus, dev = job.scan()
        limits = job.workload and job.workload.effective_limits
        try:
            plan = _plan(job, corpus, dev, max_batch_seconds)
        except NothingFits as error:
            failure = str(error)
    if plan is not None and job.save_profile:
        plan.profile.to_file(job.save_profile)
    if plan is not None and save_plan:
        plan.to_file(save_plan)

    report = ScanReport(corpus, plan, dev, limits, save_plan, failure)
    if job.as_json:
        from preflight.report.json_report import scan_json

        print_json(scan_json(report))
    else:
        from preflight.report.terminal import print_scan

        print_scan(report)
    if failure is not None:
        raise click.exceptions.Exit(NothingFits.exit_code)


def _plan(job: Job, corpus: Any, dev: Any, max_batch_seconds: float | None) -> Any:
    options = {
        "dev": dev,
        "world_size": job.world_size,
        "min_cut_seconds": job.min_cut_seconds,
        "max_cut_seconds": job.max_cut_seconds,
        "max_batch_seconds": max_batch_seconds,
    }
    if job.saved_profile is not None:
        from preflight.planning.planner import plan

        return plan(corpus, job.saved_profile, job.memory, **options)
    if job.device is None or job.workload is None:
        return None
    from preflight.pipeline import run

    return run(corpus, job.workload, job.device, job.memory, **options)
