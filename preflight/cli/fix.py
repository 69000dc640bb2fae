"""``preflight fix``."""

import click

_DEFAULT_MODEL = "default"  # --align without a name; the name itself lives beside numpy, which --help does not load


@click.command("fix", short_help="Split long cuts and merge short ones, keeping every word.")
@click.argument("manifest")
@click.option("-o", "--output", required=True, metavar="OUT", help="The fixed manifest or Kaldi folder.")
@click.option("--plan", metavar="FILE", help="Take the limits from a plan saved by scan --save-plan.")
@click.option("--min-cut-seconds", type=float, metavar="A", help="Merge shorter cuts. Default: keep them.")
@click.option("--max-cut-seconds", type=float, metavar="B", help="Split longer cuts.")
@click.option("--max-cut-tokens", type=int, metavar="N", help="Split cuts with more tokens.")
@click.option("--tokenizer", metavar="FILE_OR_NAME", help="What counts as a token. Default: the plan's, or characters.")
@click.option(
    "--align",
    is_flag=False,
    flag_value=_DEFAULT_MODEL,
    metavar="[MODEL]",
    help="Find the word times of long cuts that have none, with this Hugging Face CTC model. Default: the MMS "
    "forced aligner, for 1,130 languages (CC BY-NC 4.0, non-commercial).",
)
@click.option("--gpu", type=click.IntRange(min=0), metavar="N", help="Align on this GPU. Default: on the CPU.")
@click.option(
    "--max-gap-seconds", type=float, default=0.3, show_default=True, metavar="G", help="Merge only cuts this close."
)
@click.option(
    "--one-supervision",
    is_flag=True,
    help="Give each cut one supervision, as long as the cut. Default: only if the plan's model needs that.",
)
@click.option("--copy-field", multiple=True, metavar="NAME", help="A text field that is true of every piece of a cut.")
@click.option("--drop-field", multiple=True, metavar="NAME", help="A text field that new cuts may do without.")
@click.option("--text-field", metavar="NAME", help="The NeMo key or Kaldi file that holds the transcripts.")
@click.option("--json", "as_json", is_flag=True, help="Print the ledger as one JSON object.")
def command(
    manifest: str,
    output: str,
    plan: str | None,
    min_cut_seconds: float | None,
    max_cut_seconds: float | None,
    max_cut_tokens: int | None,
    tokenizer: str | None,
    align: str | None,
    gpu: int | None,
    max_gap_seconds: float,
    one_supervision: bool,
    drop_field: tuple[str, ...],
    copy_field: tuple[str, ...],
    text_field: str | None,
    as_json: bool,
) -> None:
    """Split the long cuts of MANIFEST and merge its short ones, with every word in its place.

    MANIFEST is a lhotse or NeMo manifest, or a Kaldi folder, and OUT gets the same format. What cannot be repaired
    goes to NAME.set-aside beside OUT, each cut with its reason. No audio or features are written, and MANIFEST is
    never changed.

    \b
      preflight fix train.jsonl.gz -o fixed.jsonl.gz --plan plan.json
      preflight fix train.json -o fixed.json --max-cut-seconds 20 --align
      preflight fix data/train -o data/train_fixed --max-cut-seconds 20
    """
    from preflight.errors import InputError
    from preflight.fixing import fix
    from preflight.report.repair import fix_json, fix_text

    if gpu is not None and not align:
        raise InputError("--gpu is only used for alignment. Add --align, or leave out --gpu.")
    result = fix(
        manifest,
        output,
        plan=plan,
        min_cut_seconds=min_cut_seconds,
        max_cut_seconds=max_cut_seconds,
        max_cut_tokens=max_cut_tokens,
        tokenizer=tokenizer,
        align=True if align == _DEFAULT_MODEL else align,
        device="cpu" if gpu is None else f"cuda:{gpu}",
        max_gap_seconds=max_gap_seconds,
        one_supervision=one_supervision,
        drop_fields=drop_field,
        copy_fields=copy_field,
        text_field=text_field,
    )
    click.echo(fix_json(result) if as_json else fix_text(result))
