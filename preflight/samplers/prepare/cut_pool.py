"""Scanning a sampler's cuts, and keeping enough of them to stand for every size in the corpus."""

from __future__ import annotations

import json
import math
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from preflight.corpus import cutsets, lhotse_internals
from preflight.corpus.columns import Chunk, to_chunk
from preflight.corpus.corpus import Corpus
from preflight.corpus.formats.measured import Measured
from preflight.corpus.lazy import AnyOrder, map_blocks
from preflight.corpus.lhotse_internals import Branch
from preflight.corpus.lines import LineFile
from preflight.corpus.scanner import scan
from preflight.corpus.tokenizers import Tokenizer
from preflight.samplers.prepare.counting import Counter, with_counts
from preflight.samplers.prepare.worst import SizeIndex
from preflight.units import GiB

if TYPE_CHECKING:
    from lhotse.cut import Cut

STEP = math.log(1.005)  # cuts with equal tokens, and lengths this close, share one cut that stands for them
CHUNK_CUTS = 512
ENDLESS_CUTS = 100_000
MOST_POOL_BYTES = 1 * GiB  # reached only by cuts that carry their audio, as from Shar or tar files
LIGHT_CUT_BYTES = 8_000  # a larger one may have been given its audio by a map

Keeps = Callable[[Corpus], np.ndarray]
Entries = dict[tuple[int, int], tuple[float, bytes]]  # by step and tokens: a score, and the cut
_NOTHING = -math.inf, b""


def _steps(seconds: np.ndarray) -> np.ndarray:
    return np.floor(np.log(seconds) / STEP).astype(np.int64)


@dataclass
class CutPool:
    """For each token count and step of length the longest cut, and for each step of length the shortest.

    Few of them are ever used, so each stays a line of its manifest, or pickled, until it is asked for.
    """

    _cuts: Entries = field(default_factory=dict)
    stored_bytes: int = 0

    def offer(self, sizes: Corpus, rows: np.ndarray, packed: Callable[[int], bytes]) -> Entries:
        """Returns those that it took."""
        seconds = sizes.seconds[rows]
        taken: dict[tuple[int, int], tuple[float, int]] = {}
        columns = (rows, seconds, _steps(seconds), sizes.tokens[rows])
        for row, length, step, tokens in zip(*(column.tolist() for column in columns)):
            for key, score in (((step, tokens), length), ((step, -1), -length)):
                if score > (taken.get(key) or self._cuts.get(key) or _NOTHING)[0]:
                    taken[key] = score, row
        entries = {key: (score, packed(row)) for key, (score, row) in taken.items()}
        self.merge(entries)
        return entries

    def merge(self, entries: Entries) -> None:
        for key, entry in entries.items():
            best, stored = self._cuts.get(key, _NOTHING)
            if entry[0] > best:
                self._cuts[key] = entry
                self.stored_bytes += len(entry[1]) - len(stored)

    def stored(self, seconds: float, tokens: int, shortest: bool = False) -> bytes | None:
        """A pickled cut with these tokens that is as long or a hair longer; or any that is a hair shorter."""
        found = self._cuts.get((int(_steps(np.array([seconds]))[0]), -1 if shortest else tokens), (0, None))[1]
        if found is not None and found.startswith(b"{"):
            return pickle.dumps(lhotse_internals.parse_cut(json.loads(found)))
        return found


def scan_cuts(source: AnyOrder, tokenizer: Tokenizer, keeps: Keeps, progress: bool) -> tuple[Corpus, CutPool]:
    pool = CutPool()
    branches = _branches(source)

    def offer(cuts: list[Cut]) -> tuple[Chunk, Entries]:
        is_counted = isinstance(tokenizer, Counter)
        chunk = to_chunk(list(cutsets.records(cuts)), Tokenizer() if is_counted else tokenizer)
        if isinstance(tokenizer, Counter):
            chunk = with_counts(chunk, list(map(tokenizer, cuts)))
        if not cuts:
            return chunk, {}
        sizes = scan(Measured("CutSet", [chunk]), tokenizer=tokenizer, progress=False)
        return chunk, pool.offer(sizes, np.flatnonzero(keeps(sizes)), lambda row: pickle.dumps(cuts[row]))

    are_files = all(isinstance(branch.origin, str) for branch in branches)
    if are_files and not isinstance(tokenizer, Counter) and not any(branch.maps for branch in branches):
        corpus = scan(source, tokenizer=tokenizer, progress=progress)
        rows = _champions(corpus, keeps(corpus))
        names = dict(zip(rows.tolist(), corpus.ids.take(rows)))
        lines = _lines_named([str(branch.origin) for branch in branches], set(names.values()))
        if lines is not None:
            pool.offer(corpus, rows, lambda row: lines[names[row]])
            return corpus, pool

    def on_all_cores() -> Iterator[Chunk]:
        for chunk, entries in map_blocks(branches, offer):
            pool.merge(entries)
            yield chunk

    def up_to_the_limits() -> Iterator[Chunk]:
        for number, branch in enumerate(branches, 1):
            most_cuts, count = ENDLESS_CUTS if lhotse_internals.never_ends(branch.origin) else math.inf, 0
            for cuts in _in_chunks(branch.cuts()):
                if count >= most_cuts or (count and pool.stored_bytes > MOST_POOL_BYTES * number / len(branches)):
                    measured.is_sample = True
                    break
                count += len(cuts)
                yield offer(cuts)[0]

    are_light = are_files and all(len(pickle.dumps(cut)) < LIGHT_CUT_BYTES for cut in first_cuts(source))
    measured = Measured(
        "CutSet", on_all_cores() if are_light else up_to_the_limits(), any(branch.repeats for branch in branches)
    )
    return scan(measured, tokenizer=tokenizer, progress=progress), pool


def first_cuts(source: AnyOrder) -> list[Cut]:
    return list(islice(chain.from_iterable(branch.cuts() for branch in _branches(source)), 8))


def _branches(source: AnyOrder) -> list[Branch]:
    # With a stage above it, Shar is read with its audio, and not as manifests alone.
    last = Branch("", (iter if source.keep is None else partial(filter, source.keep),))
    return list(lhotse_internals.branches(source.cuts, True, last))


def _in_chunks(cuts: Iterable[Cut]) -> Iterator[list[Cut]]:
    stream = iter(cuts)
    return iter(lambda: list(islice(stream, CHUNK_CUTS)), [])


def _champions(corpus: Corpus, kept: np.ndarray) -> np.ndarray:
    """The rows that a pool would keep if it were offered them all."""
    if not kept.any():
        return np.empty(0, np.int64)
    rows = SizeIndex(corpus, kept).rows
    seconds, tokens = corpus.seconds[rows], corpus.tokens[rows]
    steps = _steps(seconds)
    ends = np.append((steps[1:] != steps[:-1]) | (tokens[1:] != tokens[:-1]), True)
    firsts = np.flatnonzero(np.append(True, ends[:-1]))
    firsts = firsts[np.argsort(seconds[firsts], kind="stable")]
    return np.union1d(rows[ends], rows[firsts[np.unique(steps[firsts], return_index=True)[1]]])


class _Named(msgspec.Struct):
    id: str | int


def _lines_named(paths: list[str], ids: set[str]) -> dict[str, bytes] | None:
    """None where an id does not tell which line is meant."""
    name_of = msgspec.json.Decoder(_Named).decode
    found: dict[str, bytes] = {}
    for path in dict.fromkeys(paths):
        with LineFile(path) as file:
            for line in chain.from_iterable(block.splitlines() for block in file):
                try:
                    name = str(name_of(line).id)
                except msgspec.DecodeError:  # NaN, which lhotse reads and JSON has not
                    name = str(json.loads(line)["id"]) if line.strip() else ""
                if name in ids and found.setdefault(name, line.strip()) != line.strip():
                    return None
    return found if len(found) == len(ids) else None
