"""``preflight check``."""

from typing import Any

import click

from preflight.cli.job import Job, print_json, quietly
from preflight.cli.options import COUNT, POSITIVE, Numbers, RecipeCommand, shared_options
from preflight.errors import InputError, UnsafeSettings

SAMPLER_OPTIONS = (
    "sampler max_duration max_cuts num_buckets duration_bins quadratic_duration drop_last shuffle buffer_size "
    "concatenate_cuts num_samples seed"
).split()


def _switch(flag: str, default: bool, help_text: str) -> Any:
    """Takes a value as icefall's flags do, or none."""
    return click.option(
        flag, type=bool, is_flag=False, flag_value=True, default=default, metavar="[0|1]", help=help_text
    )


@click.command("check", cls=RecipeCommand, short_help="Judge sampler settings that you already have.")
@shared_options
@click.option(
    "--sampler",
    type=click.Choice(["bucketing", "dynamic", "simple", "weighted"]),
    default="bucketing",
    help="DynamicBucketing (default), DynamicCut, SimpleCut or WeightedSimpleCut.",
)
@click.option("--max-duration", type=POSITIVE, metavar="D", help="lhotse's batch budget, in seconds.")
@click.option("--max-cuts", type=COUNT, metavar="N", help="lhotse's cap on cuts a batch.")
@click.option("--num-buckets", type=COUNT, default=30, metavar="K", help="Default: 30, as in icefall.")
@click.option("--duration-bins", type=Numbers(), help="Bucket edges, instead of estimated ones.")
@click.option("--quadratic-duration", type=POSITIVE, metavar="Q", help="As in lhotse.")
@_switch("--drop-last", False, "Default: 0, as in lhotse; most icefall recipes use 1.")
@_switch("--shuffle", True, "Default: 1. Changes only the replay.")
@_switch("--concatenate-cuts", False, "SimpleCutSampler's argument, not icefall's flag.")
@click.option("--buffer-size", type=COUNT, default=20_000, metavar="N", help="Default: 20000, as in lhotse.")
@click.option("--num-samples", type=COUNT, metavar="N", help="Cuts that a weighted sampler draws an epoch.")
@click.option("--seed", type=int, default=0, metavar="N", help="Changes only the replay.")
@click.option("--replay-epochs", type=click.IntRange(0), default=3, metavar="N", help="Default: 3.")
def command(replay_epochs: int, **given: Any) -> None:
    """Say whether a lhotse sampler's settings can ever make a batch that does not fit. Exits 1 if they can.

    Give the length filter that you train with as --min-cut-seconds and --max-cut-seconds.
    """
    from preflight.pipeline import check
    from preflight.planning.settings import SamplerSettings

    arguments = {name: given.pop(name) for name in SAMPLER_OPTIONS}
    job = Job(**given)
    if not job.plans:
        raise InputError("check needs a memory profile. Add --gpu N, --cpu or --profile FILE.")
    if arguments["max_duration"] is None and arguments["max_cuts"] is None:
        raise InputError("check needs the settings to judge. Add --max-duration D, or --max-cuts N.")
    settings = SamplerSettings(**arguments, world_size=job.world_size or 1)
    with quietly():
        corpus, dev = job.scan()
        model: Any = job.saved_profile or job.workload
        verdict = check(
            corpus,
            model,
            settings,
            job.device,
            job.memory,
            dev=dev,
            min_cut_seconds=job.min_cut_seconds,
            max_cut_seconds=job.max_cut_seconds,
            replay_epochs=replay_epochs,
        )
    if job.save_profile:
        verdict.profile.to_file(job.save_profile)
    if job.as_json:
        from preflight.report.json_report import verdict_json

        print_json(verdict_json(verdict))
    else:
        from preflight.report.verdict_text import print_verdict

        print_verdict(verdict)
    if not verdict.safe:
        raise click.exceptions.Exit(UnsafeSettings.exit_code)
