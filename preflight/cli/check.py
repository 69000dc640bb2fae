"""``preflight check``."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from preflight.cli.job import Job, print_json
from preflight.cli.options import COUNT, POSITIVE, Numbers, RecipeCommand, shared_options
from preflight.cli.quiet import quietly
from preflight.errors import InputError, UnsafeSettings
from preflight.report.invocation import Invocation

if TYPE_CHECKING:
    from preflight.memory.profile import Loaders
    from preflight.planning.settings import SamplerSettings
    from preflight.planning.verdict import Verdict

_OF_TRAINER = ("batch_size", "eval_batch_size", "eval_accumulation_steps")
_ONLY_FOR = {"concatenate_cuts": "simple", "num_samples": "weighted"}
_ONLY_FOR |= dict.fromkeys(["num_buckets", "duration_bins", "buffer_size"], "bucketing")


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
@_switch("--drop-last", False, "Default: the recipe's, or 0 as in lhotse.")
@_switch("--shuffle", True, "Default: 1. Changes only the replay.")
@_switch("--concatenate-cuts", False, "SimpleCutSampler's argument, not icefall's flag.")
@click.option("--buffer-size", type=COUNT, default=20_000, metavar="N", help="Default: 20000, as in lhotse.")
@click.option("--num-samples", type=COUNT, metavar="N", help="Cuts that a weighted sampler draws an epoch.")
@click.option("--seed", type=int, default=0, metavar="N", help="Changes only the replay.")
@click.option("--filtered", is_flag=True, help="You train with a filter that removes the cuts which scan leaves out.")
@click.option("--replay-epochs", type=click.IntRange(0), default=3, metavar="N", help="Default: 3.")
@click.option("--checkpoint", metavar="FILE", help="Judge the settings that resuming from it would restore.")
@click.option("--batch-size", type=COUNT, metavar="N", help="Judge a Trainer: per_device_train_batch_size.")
@click.option("--eval-batch-size", type=COUNT, default=8, metavar="N", help="The Trainer's, for --dev. Default: 8.")
@click.option("--eval-accumulation-steps", type=COUNT, metavar="N", help="The Trainer's, for --dev.")
def command(filtered: bool, replay_epochs: int, checkpoint: str | None, **given: Any) -> None:
    """Say whether a run with a lhotse sampler or a Trainer can crash or skip much of its data. Exits 1 if it can.

    Give the length filter that you train with as --min-cut-seconds and --max-cut-seconds.
    """
    from msgspec import structs

    from preflight.checking import check
    from preflight.notes import Note
    from preflight.planning.settings import SamplerSettings

    names = [name for name in SamplerSettings.__struct_fields__ if name in given and name != "world_size"]
    arguments = {name: given.pop(name) for name in names}
    if trainer := _given({name: given.pop(name) for name in _OF_TRAINER}):
        from preflight.cli.check_trainer import check_trainer

        others = _given(arguments | {"checkpoint": checkpoint, "replay_epochs": replay_epochs})
        check_trainer(given, trainer | {"filtered": filtered}, others, _as_scan())
        return
    restored, notes = _restored(checkpoint, arguments)
    if checkpoint is not None and not given["manifests"]:
        _print_restored(restored, notes, arguments["max_duration"], given["as_json"])
        return
    job = Job(**given)
    if not job.plans:
        raise InputError("check needs a memory profile. Add --gpu N, --cpu or --profile FILE.")
    with quietly():
        model: Any = job.saved_profile or job.workload
        loaders = model.model.loaders if job.saved_profile else model.loaders
        settings = _settings(arguments, loaders, restored, job.world_size)
        corpus, dev = job.scan()
        verdict = check(
            corpus,
            model,
            settings,
            job.device or "cpu",
            job.memory,
            dev=dev,
            min_cut_seconds=job.min_cut_seconds,
            max_cut_seconds=job.max_cut_seconds,
            filtered=filtered,
            replay_epochs=replay_epochs,
        )
    verdict = structs.replace(verdict, notes=(*(Note("text", {"text": note}) for note in notes), *verdict.notes))
    if job.save_profile:
        verdict.profile.to_file(job.save_profile)
    _print(verdict, job.as_json)
    if not verdict.safe:
        raise click.exceptions.Exit(UnsafeSettings.exit_code)


def _as_scan() -> Invocation:
    """The user's command, as the scan of the same data and model."""
    from preflight.cli.scan import command as scan

    own = {flag for option in command.params for flag in option.opts} - {f for o in scan.params for f in o.opts}
    words = [word for word in click.get_current_context().meta["words"][1:] if word != "--filtered"]
    return Invocation(("scan", *words)).with_options(dict.fromkeys(own))


def _print(verdict: Verdict, as_json: bool) -> None:
    from preflight.integrations import advice_class
    from preflight.report.json_report import check_json
    from preflight.report.screen import Screen
    from preflight.report.verdict_text import recommendation

    answer = recommendation(verdict, advice_class(verdict.profile), _as_scan())
    if as_json:
        print_json(check_json(verdict, answer))
    else:
        Screen().recommendation(answer)


def _given(arguments: dict[str, Any]) -> dict[str, Any]:
    source = click.get_current_context().get_parameter_source
    return {name: value for name, value in arguments.items() if source(name) != click.core.ParameterSource.DEFAULT}


def _settings(
    arguments: dict[str, Any], loaders: Loaders, restored: dict[str, Any], ranks: int | None
) -> SamplerSettings:
    """A checkpoint overrides the options, and they override what the script itself would use."""
    from preflight.planning.settings import SamplerSettings

    given = _given(arguments)
    chosen: dict[str, Any] = (
        arguments | {"sampler": loaders.sampler, "world_size": loaders.world_size} | loaders.defaults | given
    )
    chosen |= restored | ({"world_size": ranks} if ranks else {})
    if chosen["max_duration"] is None and chosen["max_cuts"] is None:
        raise InputError("check needs the settings to judge. Add --max-duration D, --max-cuts N or --batch-size N.")
    for name in given.keys() & _ONLY_FOR:
        if chosen["sampler"] != _ONLY_FOR[name] and given[name] and "sampler" not in restored:
            raise InputError(f"--{name.replace('_', '-')} is only for --sampler {_ONLY_FOR[name]}. Leave it out.")
    if (bins := given.get("duration_bins")) and given.get("num_buckets", len(bins) + 1) != len(bins) + 1:
        raise InputError(f"--duration-bins makes {len(bins) + 1} buckets. Leave out --num-buckets.")
    return SamplerSettings(**chosen)


def _restored(checkpoint: str | None, arguments: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The checkpoint's sampler settings, and a sentence for each given flag that they override."""
    if checkpoint is None:
        return {}, []
    from preflight.integrations.icefall.checkpoint import overrides, restored_settings

    restored = restored_settings(checkpoint)
    if not restored:
        return {}, ["The checkpoint holds no sampler limits, so a resume keeps your settings."]
    return restored, overrides(restored, _given(arguments))


def _print_restored(restored: dict[str, Any], notes: list[str], max_duration: float | None, as_json: bool) -> None:
    """Without a manifest there is nothing to judge, but a limit that rises behind the user's back is unsafe."""
    from preflight.report.screen import Screen

    if as_json:
        print_json({"restored": restored, "notes": notes})
    else:
        listed = ", ".join(f"{name} {value}" for name, value in restored.items() if value is not None)
        advice = ["To use new settings, resume with --start-epoch."] if restored and notes else []
        Screen().paragraphs([("A resume restores:", listed or "nothing."), *(("", note) for note in notes + advice)])
    if max_duration is not None and (restored.get("max_duration") or 0) > max_duration:
        raise click.exceptions.Exit(UnsafeSettings.exit_code)
