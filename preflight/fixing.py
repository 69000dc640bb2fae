"""``fix`` and ``fix_dataset``: the repair engine, joined to an input's format and to the words for its reasons."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING

from preflight.corpus.fields import Fields
from preflight.corpus.formats import datasets, kaldi
from preflight.corpus.inputs import Input
from preflight.corpus.scanner import scan
from preflight.corpus.sources import format_of
from preflight.corpus.tokenizers import TokenizerLike, as_tokenizer, tokenizer_for
from preflight.errors import InputError
from preflight.files import PathLike
from preflight.planning.plan import Plan
from preflight.repair.acoustics import DEFAULT_MODEL
from preflight.repair.aligner import Aligner
from preflight.repair.fields import Choices
from preflight.repair.fixer import repair_lines
from preflight.repair.formats.cuts import CutLines
from preflight.repair.formats.datasets import DatasetTable, FixedDataset
from preflight.repair.formats.kaldi import KaldiFolder
from preflight.repair.formats.kaldi_output import output_folders, write_folders
from preflight.repair.formats.nemo import NemoLines
from preflight.repair.ledger import FixResult
from preflight.repair.reading import Manifest
from preflight.repair.rules import Rules, keep_rule
from preflight.repair.tables import repair_table
from preflight.repair.writing import output_paths
from preflight.report.repair import describe

if TYPE_CHECKING:
    from datasets import Dataset
    from lhotse.cut import Cut

_OTHER = "For NeMo, write a JSON object on each line, with audio_filepath, duration and text."
_ADVICE = {
    "supervisions": "Make cuts first, with CutSet.from_manifests.",
    **dict.fromkeys(["datasets", "arrow", "audio_folder"], "Load it with datasets, and call preflight.fix_dataset."),
}


def fix(
    manifest: PathLike | Iterable[Cut],
    output: PathLike,
    *,
    plan: Plan | PathLike | None = None,
    min_cut_seconds: float | None = None,
    max_cut_seconds: float | None = None,
    max_cut_tokens: int | None = None,
    tokenizer: TokenizerLike | None = None,
    align: PathLike | bool | None = None,
    device: str = "cpu",
    max_gap_seconds: float = 0.3,
    one_supervision: bool = False,
    copy_fields: Iterable[str] = (),
    drop_fields: Iterable[str] = (),
    text_field: str | None = None,
    progress: bool = True,
) -> FixResult:
    """Split long cuts and merge short ones. What cannot be repaired goes to ``NAME.set-aside``, beside ``output``.

    >>> result = preflight.fix("cuts.jsonl.gz", "fixed.jsonl.gz", max_cut_seconds=20)
    >>> result.read.words == result.written.words + result.set_aside.words
    True

    :param manifest: a lhotse or NeMo manifest, a Kaldi folder, ``"-"`` for stdin, or a ``CutSet``.
    :param output: it gets the same format.
    :param plan: a plan or its file. Its sampler serves every cut written; limits given beside it tighten it.
    :param tokenizer: what counts as a token, as for :func:`preflight.scan`. Default: the plan's, or characters.
    :param align: a Hugging Face CTC model's name or folder, or ``True`` for the default, to find the word times
        of long cuts that have none. It runs on ``device``.
    :param max_gap_seconds: cuts further apart are never merged, since speech could lie between them.
    :param one_supervision: give each cut one supervision, as long as the cut, even if no plan asks for that.
    :param copy_fields: text fields that are true of every piece of a cut, such as a title.
    :param drop_fields: text fields that new cuts may do without, such as a recogniser's output.
    :param text_field: the key, column or Kaldi file that holds the transcripts, as for :func:`preflight.scan`.
    """
    inputs = [os.fspath(path) for path in (plan, tokenizer) if isinstance(path, str | os.PathLike)]
    limits = min_cut_seconds, max_cut_seconds, max_cut_tokens
    rules = _rules(plan, limits, tokenizer, max_gap_seconds, _choices(copy_fields, drop_fields), one_supervision)
    aligner, output = _aligner(align, device, progress), os.fspath(output)
    given = Input(manifest, fields=Fields(text_field))
    first = (given.parts or [given])[0]  # of the shards of a pattern
    kind = format_of(first) if first.path or datasets.is_dataset(manifest) else "cuts"
    if kind not in ("cuts", "nemo", "kaldi") or (kind == "kaldi" and given.parts):
        raise InputError(
            f"{given.name}: fix takes lhotse cuts, NeMo manifests and Kaldi folders. {_ADVICE.get(kind, _OTHER)}"
        )
    if kind == "cuts":
        given.fields.require_unused(given.name, "lhotse cuts")
        if first.path and not (first.is_pipe or first.is_folder or first.start[1]):
            scan(first.path, progress=progress)  # it says what is wrong with a file that starts with no cut
    if kind == "kaldi":
        paths = output_folders(output, [kaldi.folder_of(given), *inputs])
        folder = KaldiFolder(kaldi.folder_of(given), text_field, rules.tokenizer, progress)
        repairs = repair_table(folder, rules, aligner, paths, describe, progress)
        write_folders(folder, repairs, paths)
        return repairs.result
    codec = NemoLines(given, output) if kind == "nemo" else CutLines()
    with ExitStack() as stack:
        source = Manifest(given, stack, rules.tokenizer, progress)
        paths = output_paths(output, [*source.origins, *inputs], codec)
        source.open()
        return repair_lines(source, codec, rules, aligner, paths, describe)


def fix_dataset(
    dataset: Dataset,
    *,
    plan: Plan | PathLike | None = None,
    min_cut_seconds: float | None = None,
    max_cut_seconds: float | None = None,
    max_cut_tokens: int | None = None,
    tokenizer: TokenizerLike | None = None,
    align: PathLike | bool | None = None,
    device: str = "cpu",
    max_gap_seconds: float = 0.3,
    copy_fields: Iterable[str] = (),
    drop_fields: Iterable[str] = (),
    text_field: str | None = None,
    progress: bool = True,
) -> FixedDataset:
    """Split the long clips of a ``datasets.Dataset`` and merge its short ones. The options are those of :func:`fix`.

    >>> from datasets import Dataset
    >>> clips = Dataset.from_list([{"audio": {"array": [0.0] * 8000 * 45, "sampling_rate": 8000}}])
    >>> fixed = preflight.fix_dataset(clips, max_cut_seconds=30)
    >>> len(fixed.dataset), len(fixed.set_aside)
    (2, 0)
    """
    limits = min_cut_seconds, max_cut_seconds, max_cut_tokens
    rules = _rules(plan, limits, tokenizer, max_gap_seconds, _choices(copy_fields, drop_fields))
    aligner = _aligner(align, device, progress)
    table = DatasetTable(dataset, text_field, rules.tokenizer, progress)
    return table.outputs(repair_table(table, rules, aligner, ("", ""), describe, progress))


def _rules(
    plan: Plan | PathLike | None,
    limits: tuple[float | None, float | None, int | None],
    tokenizer: TokenizerLike | None,
    max_gap_seconds: float,
    choices: Choices,
    one_supervision: bool = False,
) -> Rules:
    plan = Plan.from_file(plan) if isinstance(plan, str | os.PathLike) else plan
    keep = keep_rule(plan, *limits, one_supervision)
    counter = tokenizer_for(plan.token_unit, tokenizer, "The plan") if plan else as_tokenizer(tokenizer)
    return Rules(keep, plan is not None, counter, max_gap_seconds, choices)


def _choices(copied: Iterable[str], dropped: Iterable[str]) -> Choices:
    choices = Choices(*[frozenset([names] if isinstance(names, str) else names) for names in (copied, dropped)])
    if both := sorted(choices.copied & choices.dropped):
        raise InputError(f"{both[0]} is given to both --copy-field and --drop-field. Choose one.")
    return choices


def _aligner(align: PathLike | bool | None, device: str, progress: bool) -> Aligner | None:
    return Aligner(DEFAULT_MODEL if align is True else os.fspath(align), device, progress) if align else None
