"""``scan``: inputs in, :class:`Corpus` out."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing
from typing import Any

import numpy as np

from preflight.corpus.columns import COLUMN_TYPES, Chunk
from preflight.corpus.corpus import Corpus, Source, slices
from preflight.corpus.ids import IdStore
from preflight.corpus.lines import BadLine
from preflight.corpus.records import Features
from preflight.corpus.sources import Input, open_inputs
from preflight.corpus.tokenizers import Tokenizer, as_tokenizer
from preflight.corpus.workers import Task, run_in_order
from preflight.errors import InputError
from preflight.progress import ProgressBar
from preflight.units import MiB

VERIFIED_DUPLICATES = 2000
PARALLEL_BYTES = 3 * MiB  # below this, starting workers costs more than they save


def scan(
    sources: Any,
    *,
    workload: Any = None,
    tokenizer: Any = None,
    weights: Sequence[float] | None = None,
    executor: Executor | None = None,
    progress: bool = True,
) -> Corpus:
    """Read the length and token count of every cut. No audio is opened.

    :param sources: a manifest's path, a Shar folder, ``"-"`` for stdin, a ``CutSet``, or a list of those.
    :param workload: count tokens with this workload's tokenizer.
    :param tokenizer: a SentencePiece file or processor, or a function from text to tokens. Default: characters.
    :param weights: one for each source, as given to ``CutSet.mux``; the plan is then for that mix.
    :param executor: any ``concurrent.futures`` executor. Default: this machine's cores.
    """
    counter = as_tokenizer(tokenizer if tokenizer is not None else getattr(workload, "tokenizer", None))
    if tokenizer is not None and getattr(workload, "tokenizer", None) is not None:
        as_tokenizer(workload.tokenizer).unit.require(counter.unit, "The workload", "the scan")
    inputs = open_inputs(sources)
    if weights is not None and (len(weights) != len(inputs) or not all(0 < weight < math.inf for weight in weights)):
        raise InputError(f"weights are {list(weights)}, expected a number above 0 for each of {len(inputs)} inputs.")

    table = _Table()
    counts = [0] * len(inputs)
    for number, name, chunk in _read(inputs, counter, executor, progress):
        table.append(chunk, name)
        counts[number] += len(chunk)
    for source, count in zip(inputs, counts):
        if not count:
            raise InputError(f"{source.name}, line 1: it holds no cuts. Check the step that wrote it.")
    shares = [None] * len(inputs) if weights is None else [float(weight) for weight in weights]
    return Corpus(
        **{name: np.frombuffer(table.columns[name], kind) for name, kind in COLUMN_TYPES.items()},
        formats=tuple(table.formats),
        format_index=table.format_index(),
        ids=table.ids,
        duplicate_rows=table.duplicate_rows(),
        token_unit=counter.unit,
        sources=tuple(Source(source.name, count, share) for source, count, share in zip(inputs, counts, shares)),
        refusals=tuple(table.refusals),
        invalid_places=tuple(table.invalid_places),
        is_sample=any(source.is_sample for source in inputs),
    )


def _read(
    inputs: list[Input], tokenizer: Tokenizer, executor: Executor | None, progress: bool
) -> Iterator[tuple[int, str, Chunk]]:
    """Every chunk in order, with the number of its input and the name of its file."""

    def tasks() -> Iterator[Task]:
        for number, source in enumerate(inputs):
            for task in source.tasks:
                task.tag = number, task.tag
                yield task

    sizes = [source.stored_bytes for source in inputs]
    total = None if None in sizes else sum(size or 0 for size in sizes)
    parallel = total > PARALLEL_BYTES if total is not None else any(source.name != "CutSet" for source in inputs)
    # Once a large block has been freed, glibc reuses smaller ones instead of mapping fresh pages for each.
    np.empty(30 * MiB, np.uint8)
    results: Any = run_in_order(tasks(), tokenizer, executor, parallel)
    lines = 0
    with closing(results), ProgressBar("Scanning", total=total, unit="B" if total else " cuts", show=progress) as bar:
        for (number, place), future in results:
            lines = 0 if place.starts_file else lines
            try:
                chunks = future.result()
            except BadLine as fault:
                raise fault.located(place.name, lines) from None
            for chunk in chunks:
                if chunk.invalid_line is not None:
                    chunk.invalid_line += lines
                lines += chunk.lines
                yield number, place.name, chunk
            bar.update(place.stored_bytes if total else sum(map(len, chunks)))


class _Table:
    """Columns that grow in place, so that a corpus is never held twice."""

    def __init__(self) -> None:
        self.columns = {name: bytearray() for name in COLUMN_TYPES}
        self.formats: dict[Features, int] = {}
        self.ids = IdStore()
        self.refusals: dict[str, None] = {}
        self.invalid_places: list[str] = []
        self._format_runs: list[tuple[int, np.ndarray]] = []
        self._hashes = bytearray()

    def append(self, chunk: Chunk, name: str) -> None:
        self.refusals.update({f"{name} for {refusal}": None for refusal in sorted(chunk.refusals)})
        if chunk.invalid_line is not None and len(self.invalid_places) < 10:
            self.invalid_places.append(f"{name}, line {chunk.invalid_line}")
        if not len(chunk):
            return
        for column, values in chunk.columns.items():
            self.columns[column] += values.data
        numbers = [self.formats.setdefault(features, len(self.formats)) for features in chunk.formats]
        known = np.array(numbers, np.min_scalar_type(len(self.formats)))
        self._format_runs.append((len(chunk), known if len(known) == 1 else known[chunk.format_index]))
        self.ids.append(chunk.packed_ids, len(chunk))
        self._hashes += chunk.id_hashes.data

    def format_index(self) -> np.ndarray:
        return np.concatenate([np.broadcast_to(numbers, count) for count, numbers in self._format_runs])

    def duplicate_rows(self) -> np.ndarray:
        hashes = np.frombuffer(self._hashes, np.uint64)
        # Sorting a quarter of the hashes at a time bounds the extra memory.
        quarter = hashes.view(np.uint8)[3::8] & 3
        found = []
        for number in range(4):
            chosen = quarter == number
            ordered = hashes[chosen]
            ordered.sort()
            if (ordered[1:] == ordered[:-1]).any():
                rows = np.flatnonzero(chosen)
                rows = rows[np.argsort(hashes[rows], kind="stable")]
                found.append(self._same_ids(rows, np.flatnonzero(ordered[1:] == ordered[:-1])))
        return np.sort(np.concatenate(found)) if found else np.empty(0, np.int64)

    def _same_ids(self, rows: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Of the rows that share a hash with the one before, those that share its id too."""
        earlier, later = rows[places], rows[places + 1]
        order = np.argsort(later)
        earlier, later = earlier[order], later[order]
        same = np.ones(len(later), bool)
        for part in slices(len(later), VERIFIED_DUPLICATES):
            same[part] = [one == other for one, other in zip(self.ids.take(earlier[part]), self.ids.take(later[part]))]
            if same[part].all():  # the ids really repeat, and a clash of 64-bit hashes among them would change little
                break
        return later[same]
