"""``preflight.fix``: the repair engine, with the words for its reasons."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING

from preflight.corpus.tokenizers import TokenizerLike, as_tokenizer, tokenizer_for
from preflight.files import PathLike
from preflight.planning.plan import Plan
from preflight.repair.aligner import DEFAULT_MODEL, Aligner
from preflight.repair.fixer import repair
from preflight.repair.ledger import FixResult
from preflight.repair.reading import Manifest
from preflight.repair.rules import Rules, keep_rule
from preflight.repair.writing import output_paths
from preflight.report.repair import describe

if TYPE_CHECKING:
    from lhotse.cut import Cut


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
    progress: bool = True,
) -> FixResult:
    """Split the long cuts and merge the short ones. What cannot be repaired goes to ``NAME.set-aside.jsonl.gz``.

    >>> result = preflight.fix("examples/cuts.jsonl.gz", "fixed.jsonl.gz", max_cut_seconds=20)
    >>> result.read.words == result.written.words + result.set_aside.words
    True

    :param manifest: a cut manifest's path, ``"-"`` for stdin, or a ``CutSet``.
    :param plan: a plan or its file. Its sampler serves every cut written; limits given beside it tighten it.
    :param tokenizer: what counts as a token, as for :func:`preflight.scan`. Default: the plan's, or characters.
    :param align: a Hugging Face CTC model's name or folder, or ``True`` for the default, to find the word times
        of long cuts that have none. It runs on ``device``.
    :param max_gap_seconds: cuts further apart are never merged, since speech could lie between them.
    """
    other_inputs = [os.fspath(path) for path in (plan, tokenizer) if isinstance(path, str | os.PathLike)]
    plan = Plan.from_file(plan) if isinstance(plan, str | os.PathLike) else plan
    keep = keep_rule(plan, min_cut_seconds, max_cut_seconds, max_cut_tokens)
    counter = tokenizer_for(plan.token_unit, tokenizer, "The plan") if plan else as_tokenizer(tokenizer)
    rules = Rules(keep, counter, max_gap_seconds)
    aligner = Aligner(DEFAULT_MODEL if align is True else os.fspath(align), device, progress) if align else None
    with ExitStack() as stack:
        source = Manifest(manifest, stack, counter, progress)
        paths = output_paths(os.fspath(output), [*source.origins, *other_inputs])
        source.open()
        return repair(source, rules, aligner, paths, describe)
