"""``preflight explain``."""

import click

from preflight.cli.job import print_json
from preflight.cli.options import POSITIVE
from preflight.errors import InputError


@click.command("explain", short_help="Say why the batch that icefall saved on a crash was large.")
@click.argument("batch", metavar="BATCH.pt")
@click.option("--profile", "profile_path", metavar="FILE", help="Compare the batch with the GPU.")
@click.option("--memory", metavar="SIZE", help="The GPU's size, if it is not the profile's.")
@click.option("--tokenizer", metavar="FILE", help="Default: the profile's, or characters.")
@click.option("--max-duration", type=POSITIVE, metavar="D", help="What you passed; says if another value was in force.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of the report.")
def command(
    batch: str,
    profile_path: str | None,
    memory: str | None,
    tokenizer: str | None,
    max_duration: float | None,
    as_json: bool,
) -> None:
    """Say which cut and which term made icefall's saved batch-….pt large, or that its size does not explain the crash.

    No code in the file is run.
    """
    import msgspec

    from preflight.corpus.tokenizers import as_tokenizer, tokenizer_for
    from preflight.integrations.icefall.crash import explain
    from preflight.integrations.icefall.crash_text import paragraphs
    from preflight.memory.budget import budget_for
    from preflight.memory.profile import Profile
    from preflight.report.screen import Screen

    if memory is not None and profile_path is None:
        raise InputError("--memory needs a memory profile. Add --profile FILE.")
    profile = None if profile_path is None else Profile.from_file(profile_path)
    counter = tokenizer_for(profile.token_unit, tokenizer, "The profile") if profile else as_tokenizer(tokenizer)
    found = explain(batch, counter, profile, budget_for(profile.device, profile.model, memory) if profile else None)
    if as_json:
        print_json(msgspec.to_builtins(found))
    else:
        Screen().paragraphs(paragraphs(found, max_duration))
