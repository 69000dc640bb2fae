"""``scan``: inputs in, :class:`Corpus` out."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing
from typing import Protocol

import numpy as np

from preflight.corpus.columns import COLUMN_TYPES, Chunk, TableColumns
from preflight.corpus.corpus import Corpus, Source
from preflight.corpus.fields import Fields
from preflight.corpus.ids import IdStore
from preflight.corpus.inputs import Input
from preflight.corpus.lines import BadLine
from preflight.corpus.records import Features
from preflight.corpus.sources import Scannable, open_inputs, tasks_of
from preflight.corpus.tokenizers import Tokenizer, TokenizerLike, as_tokenizer
from preflight.corpus.workers import PARALLEL_BYTES, Task, run_in_order
from preflight.errors import InputError
from preflight.progress import ProgressBar
from preflight.units import MiB


class HasTokenizer(Protocol):
    @property
    def tokenizer(self) -> TokenizerLike | None: ...


def scan(
    sources: Scannable,
    *,
    workload: HasTokenizer | None = None,
    tokenizer: TokenizerLike | None = None,
    weights: Sequence[float] | None = None,
    text_field: str | None = None,
    duration_field: str | None = None,
    executor: Executor | None = None,
    progress: bool = True,
) -> Corpus:
    """Read the length and token count of every cut. No audio is decoded.

    >>> preflight.scan([{"duration": 1.5, "text": "good morning"}], tokenizer=str.split).tokens.tolist()
    [2]

    :param sources: a path, ``"-"`` for stdin, a ``CutSet``, a dataset, or a list of those. See docs/inputs.md.
    :param workload: count tokens with this workload's tokenizer.
    :param tokenizer: a SentencePiece file or processor, or a function from text to tokens. Default: characters.
    :param weights: one for each source, as given to ``CutSet.mux``; the plan is then for that mix.
    :param text_field: the column or key of the transcripts, if not a usual one; ``"none"`` for data without any.
    :param duration_field: that of the lengths, in seconds. ``"n_samples/16000"`` also says how many make a second.
    :param executor: any ``concurrent.futures`` executor. Default: this machine's cores.
    """
    own = getattr(workload, "tokenizer", None)
    counter = as_tokenizer(own if tokenizer is None else tokenizer)
    if tokenizer is not None and own is not None:
        as_tokenizer(own).unit.require(counter.unit, "The workload", "the scan")
    inputs = open_inputs(sources, Fields.parse(text_field, duration_field))
    if own_weights := [given.weight for given in inputs if given.weight]:
        if weights is not None or len(own_weights) < len(inputs) or not math.isclose(sum(own_weights), 1):
            raise InputError("An input_cfg has its own weights. Give it alone, without other inputs or weights.")
        weights = own_weights
    if weights is not None and (len(weights) != len(inputs) or not all(0 < weight < math.inf for weight in weights)):
        raise InputError(f"weights are {list(weights)}, expected a number above 0 for each of {len(inputs)} inputs.")

    formats, tasks = zip(*map(tasks_of, inputs))
    table, counts = _Table(), [0] * len(inputs)
    columns: list[TableColumns | None] = [None] * len(inputs)
    for number, name, chunk in _read(inputs, tasks, counter, executor, progress):
        table.append(chunk, name)
        counts[number] += len(chunk)
        columns[number] = columns[number] or chunk.read_from
    for source, count in zip(inputs, counts):
        if not count:
            raise InputError(f"{source.name}, line 1: it holds no cuts. Check the step that wrote it.")
    shares = [None] * len(inputs) if weights is None else [float(weight) for weight in weights]
    names, rates = [given.name for given in inputs], [given.assumed_rate for given in inputs]
    return Corpus(
        **{name: table.column(name) for name in COLUMN_TYPES},
        formats=tuple(table.formats),
        format_index=table.format_index(),
        ids=table.ids,
        duplicate_rows=table.duplicate_rows(),
        token_unit=counter.unit,
        sources=tuple(Source(*values) for values in zip(names, counts, shares, formats, columns, rates)),
        refusals=tuple(table.refusals),
        invalid_places=tuple(table.invalid_places),
        is_sample=any(source.is_sample for source in inputs),
    )


def _read(
    inputs: list[Input],
    tasks: Sequence[Iterable[Task]],
    tokenizer: Tokenizer,
    executor: Executor | None,
    progress: bool,
) -> Iterator[tuple[int, str, Chunk]]:
    """Every chunk in order, with the number of its input and the name of its file."""

    def numbered() -> Iterator[Task]:
        for number, own in enumerate(tasks):
            for task in own:
                task.tag = number, task.tag
                yield task

    sizes = [source.stored_bytes for source in inputs]
    total = None if None in sizes else sum(size or 0 for size in sizes)
    parallel = total > PARALLEL_BYTES if total is not None else any(source.name != "CutSet" for source in inputs)
    # Once a large block has been freed, glibc reuses smaller ones instead of mapping fresh pages for each.
    np.empty(30 * MiB, np.uint8)
    results = run_in_order(numbered(), tokenizer, executor, parallel)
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
        self._hashes, self._rows = bytearray(), 0

    def append(self, chunk: Chunk, name: str) -> None:
        self.refusals.update({f"{name} for {refusal}": None for refusal in sorted(chunk.refusals)})
        if chunk.invalid_line is not None and len(self.invalid_places) < 10:
            self.invalid_places.append(f"{name}, line {chunk.invalid_line}")
        if not len(chunk):
            return
        for column, values in chunk.columns.items():
            if column == "largest_label" and not self.columns[column]:
                if values.max() < 0:
                    continue
                self.columns[column] += np.full(self._rows, -1, values.dtype).data
            self.columns[column] += values.data
        self._rows += len(chunk)
        numbers = [self.formats.setdefault(features, len(self.formats)) for features in chunk.formats]
        known = np.array(numbers, np.min_scalar_type(len(self.formats)))
        self._format_runs.append((len(chunk), known if len(known) == 1 else known[chunk.format_index]))
        self.ids.append(chunk.packed_ids, len(chunk))
        if chunk.ids_may_repeat:
            self._hashes += os.urandom(chunk.id_hashes.nbytes)  # so that none is a duplicate
        else:
            self._hashes += chunk.hashes_here().data

    def column(self, name: str) -> np.ndarray:
        """Where tokens are not ids, the column of largest labels takes no memory."""
        values = np.frombuffer(self.columns[name], COLUMN_TYPES[name])
        return values if len(values) else np.broadcast_to(np.int32(-1), self._rows)

    def format_index(self) -> np.ndarray:
        return np.concatenate([np.broadcast_to(numbers, count) for count, numbers in self._format_runs])

    def duplicate_rows(self) -> np.ndarray:
        hashes = np.frombuffer(self._hashes, np.uint64)
        # Sorting a part of the hashes at a time bounds the extra memory.
        parts = 4 if len(hashes) > 2_000_000 else 1
        part_of = hashes.view(np.uint8)[3::8] & (parts - 1)
        repeated = np.zeros(len(hashes), bool)
        for number in range(parts):
            chosen = part_of == number
            ordered = hashes[chosen]
            ordered.sort()
            if (same := ordered[1:] == ordered[:-1]).any():
                rows = np.flatnonzero(chosen)
                repeated[rows[np.argsort(hashes[rows], kind="stable")][1:][same]] = True
        return np.flatnonzero(repeated)
