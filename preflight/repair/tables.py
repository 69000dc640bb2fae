"""Repairing an input whose rows can be reached by their number, as those of a Kaldi folder or a dataset can."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np

from preflight.corpus.tokenizers import Tokenizer
from preflight.corpus.workers import Task, run_in_order
from preflight.progress import ProgressBar
from preflight.repair import merging, neighbours
from preflight.repair.aligner import Aligner
from preflight.repair.audio import Audio
from preflight.repair.cuts import Fault, Item, RawCut
from preflight.repair.ledger import FixResult, Ledger, Replacement
from preflight.repair.mending import repair_cut
from preflight.repair.rules import Rules
from preflight.repair.splitting import Align
from preflight.repair.survey import Measures, Rates, judge

CUTS_PER_TASK = 64
PARALLEL_CUTS = 1000


class Table(Protocol):
    measures: Measures

    def places(self) -> np.ndarray:
        """Where the rows lie in their recordings, as far as that is known."""

    def cuts(self, wanted: Sequence[int]) -> Iterator[RawCut]: ...

    def open_audio(self, cut: RawCut) -> Audio: ...


class Repairs(NamedTuple):
    """By row, in order. A row that is in neither stays as it is."""

    kept: dict[int, list[Item]]  # what takes its place, which may be nothing
    aside: dict[int, list[Item]]
    parents: dict[int, list[int]]  # the rows that went into those, in the order of their audio
    result: FixResult


def repair_table(
    table: Table,
    rules: Rules,
    aligner: Aligner | None,
    paths: tuple[str, str],
    describe: Callable[[Fault], str],
    progress: bool,
) -> Repairs:
    size, is_suspect, is_short, rate_bins = judge(table.measures, rules)
    rules = replace(rules, median_rate=Rates().add(rate_bins).median())
    links = _links(table.places(), is_short, rules) if is_short.any() else {}
    linked = sorted({*links, *links.values()})
    suspects = np.flatnonzero(is_suspect).tolist()
    loaded = table.cuts([*linked, *suspects])  # in one call, since a table may have to read all its files for it
    merges: dict[int, Replacement | None] = {}
    parents: dict[int, list[int]] = {}
    for rows, merged in merging.merge_all(links, dict(zip(linked, loaded)).pop, rules):
        merges |= dict.fromkeys(rows) | {min(rows): merged}
        parents[min(rows)] = rows

    function = partial(_repair_cuts, rules.for_workers(), partial(aligner, table.open_audio) if aligner else None)
    cuts = ((row, cut) for row, cut in zip(suspects, loaded) if row not in merges)
    tasks = (Task(function, batch) for batch in iter(lambda: list(islice(cuts, CUTS_PER_TASK)), []))
    results = run_in_order(tasks, rules.tokenizer, None, aligner is None and len(suspects) > PARALLEL_CUTS)
    with closing(results), ProgressBar("Fixing", total=len(suspects), unit=" cuts", show=progress) as bar:
        for _, future in results:
            merges |= {row: made for row, made in future.result() if made}
            bar.update(len(future.result()))

    ledger = Ledger(size, describe)
    changes = sorted(merges.items())
    kept = {row: made.kept_items if made else [] for row, made in changes}
    aside = {row: items for row, made in changes if made and (items := ledger.record(made))}
    counts = size.cuts - len(kept) + sum(map(len, kept.values())), sum(map(len, aside.values()))
    return Repairs(kept, aside, {row: parents.get(row, [row]) for row in kept}, ledger.close(rules.keep, paths, counts))


def _links(places: np.ndarray, is_short: np.ndarray, rules: Rules) -> dict[int, int]:
    near = neighbours.ShortCuts(places[is_short[places["line"]]], rules.max_gap_seconds).near(places)
    return neighbours.links(places[near], rules.max_gap_seconds, rules.keep.max_cut_seconds)


def _repair_cuts(
    rules: Rules, align: Align | None, cuts: list[tuple[int, RawCut]], tokenizer: Tokenizer
) -> list[tuple[int, Replacement | None]]:
    rules = replace(rules, tokenizer=tokenizer)
    return [(row, repair_cut(cut, rules, align)) for row, cut in cuts]
