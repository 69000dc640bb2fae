"""``preflight scan``."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from preflight.cli.job import Job, print_json
from preflight.cli.options import COUNT, POSITIVE, RecipeCommand, shared_options
from preflight.cli.quiet import quietly
from preflight.errors import InputError, NothingFits

if TYPE_CHECKING:
    from preflight.corpus.corpus import Corpus
    from preflight.planning.plan import Plan


@click.command("scan", cls=RecipeCommand, short_help="Scan manifests, calibrate a model, and plan its batches.")
@shared_options
@click.option("--max-batch-seconds", type=POSITIVE, metavar="S", help="Cap the padded audio of a batch.")
@click.option("--keep-broken-cuts", is_flag=True, help="Even if their wrong text makes every batch smaller.")
@click.option("--save-plan", metavar="FILE", help="Write the plan, for plan.sampler and preflight fix.")
@click.option("--effective-batch-size", type=COUNT, metavar="N", help="For hf: models, clips an update on all GPUs.")
@click.option("--save-nemo", metavar="FILE", help="Write the plan as NeMo's train_ds settings, in YAML.")
@click.option("--html", metavar="FILE", help="Write a report with plots, as one self-contained file.")
@click.option("--details", is_flag=True, help="Also print distributions, every finding and every safe option.")
def command(
    max_batch_seconds: float | None,
    keep_broken_cuts: bool,
    save_plan: str | None,
    effective_batch_size: int | None,
    save_nemo: str | None,
    html: str | None,
    details: bool,
    **shared: Any,
) -> None:
    """Scan manifests and, given a device or a profile, plan the largest batches that never run out of memory.

    MANIFEST is a lhotse cut manifest (.jsonl, .json or .yaml, gzipped or not), a Shar folder, or - for stdin. It can
    also be lhotse recordings followed by supervisions, a NeMo manifest, a Kaldi data folder, a saved Hugging Face
    dataset, Parquet files, a folder of audio, or any table with a duration and a text.
    """
    from preflight.integrations import advice_for
    from preflight.integrations.icefall.script import nearby_recipe
    from preflight.planning.plan import Request
    from preflight.report.invocation import Invocation
    from preflight.report.scan_report import ScanReport

    job = Job(**shared)
    job.require_plan({"--save-plan": save_plan, "--max-batch-seconds": max_batch_seconds, "--save-nemo": save_nemo})
    job.require_writable(save_plan, save_nemo, html)
    plan = failure = None
    with quietly():
        corpus, dev = job.scan()
        limits = job.workload.effective_limits if job.workload else None
        try:
            plan = _plan(
                job,
                corpus,
                dev,
                effective_batch_size,
                max_batch_seconds=max_batch_seconds,
                keep_broken_cuts=keep_broken_cuts,
            )
        except NothingFits as error:
            failure = error
    if plan is not None and job.save_profile:
        plan.profile.to_file(job.save_profile)
    if plan is not None and save_plan:
        plan.to_file(save_plan)
    if plan is not None and save_nemo:
        from preflight.integrations.nemo.export import save_nemo_yaml

        save_nemo_yaml(plan, save_nemo)

    invocation = Invocation(click.get_current_context().meta["words"])
    lacks_model = job.model is None and (plan is None or plan.profile.model.is_stand_in)
    recipe = nearby_recipe(job.manifests[0]) if lacks_model and corpus.sources[0].format == "cuts" else None
    report = ScanReport(
        corpus,
        advice_for(plan, save_plan, invocation) if plan else None,
        dev,
        limits,
        failure,
        Request(min_cut_seconds=job.min_cut_seconds, max_cut_seconds=job.max_cut_seconds),
        invocation,
        recipe and f"icefall:{recipe}",
    )
    if html is not None:
        from preflight.report.html import write_html

        write_html(report, html)
    if job.as_json:
        from preflight.report.json_report import scan_json

        print_json(scan_json(report))
    else:
        from preflight.report.terminal import print_scan

        print_scan(report, details)
    if failure is not None:
        raise click.exceptions.Exit(NothingFits.exit_code)


def _plan(job: Job, corpus: Corpus, dev: Corpus | None, effective: int | None, **options: Any) -> Plan | None:
    options |= {
        "dev": dev,
        "world_size": job.world_size,
        "min_cut_seconds": job.min_cut_seconds,
        "max_cut_seconds": job.max_cut_seconds,
    }
    model: Any = job.saved_profile or job.workload
    if effective is not None and job.plans and (model.setup is None or model.setup.framework != "hf"):
        raise InputError("--effective-batch-size is for an hf: model. For another, give --accumulation-steps.")
    if job.saved_profile is not None and job.saved_profile.framework == "hf":
        from preflight.integrations.hf.sizing import from_profile

        return from_profile(corpus, model, job.memory, effective, **options)
    if job.saved_profile is not None:
        from preflight.planning.planner import plan

        return plan(corpus, model, job.memory, **options)
    if job.device is None or job.workload is None:
        return None
    from preflight.probing.stages import run

    workload = replace(model, effective_batch_size=effective) if effective else model
    return run(corpus, workload, job.device, job.memory, **options)
