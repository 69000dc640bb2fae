"""Scanning a sampler's cuts, and keeping enough of them to stand for every size in the corpus."""

from __future__ import annotations

import json
import math
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from preflight.corpus import cutsets, lhotse_internals
from preflight.corpus.columns import Chunk, to_chunk
from preflight.corpus.corpus import Corpus
from preflight.corpus.formats.measured import Measured
from preflight.corpus.lazy import AnyOrder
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

Keeps = Callable[[Corpus], np.ndarray]


def _steps(seconds: np.ndarray) -> np.ndarray:
    return np.floor(np.log(seconds) / STEP).astype(np.int64)


@dataclass
class CutPool:
    """For each token count and step of length the longest cut, and for each step of length the shortest."""

    _cuts: dict[tuple[int, int], tuple[float, bytes]] = field(default_factory=dict)
    stored_bytes: int = 0

    def offer(self, cuts: list[Cut], sizes: Corpus, kept: np.ndarray) -> None:
        rows = np.flatnonzero(kept)
        seconds = sizes.seconds[rows]
        for row, length, step, tokens in zip(
            *(c.tolist() for c in (rows, seconds, _steps(seconds), sizes.tokens[rows]))
        ):
            for key, score in (((step, tokens), length), ((step, -1), -length)):
                best, stored = self._cuts.get(key, (-math.inf, b""))
                if score > best:
                    self._cuts[key] = score, pickle.dumps(cuts[row])
                    self.stored_bytes += len(self._cuts[key][1]) - len(stored)

    def stored(self, seconds: float, tokens: int, shortest: bool = False) -> bytes | None:
        """A pickled cut with these tokens that is as long or a hair longer; or any that is a hair shorter."""
        return self._cuts.get((int(_steps(np.array([seconds]))[0]), -1 if shortest else tokens), (0, None))[1]


def scan_cuts(source: AnyOrder, tokenizer: Tokenizer, keeps: Keeps, progress: bool) -> tuple[Corpus, CutPool]:
    pool = CutPool()
    branches = _branches(source)

    def offer(cuts: list[Cut]) -> Chunk:
        is_counted = isinstance(tokenizer, Counter)
        chunk = to_chunk(list(cutsets.records(cuts)), Tokenizer() if is_counted else tokenizer)
        if isinstance(tokenizer, Counter):
            chunk = with_counts(chunk, list(map(tokenizer, cuts)))
        sizes = scan(Measured("CutSet", [chunk]), tokenizer=tokenizer, progress=False)
        pool.offer(cuts, sizes, keeps(sizes))
        return chunk

    if not isinstance(tokenizer, Counter) and all(isinstance(b.origin, str) and not b.maps for b in branches):
        corpus = scan(source, tokenizer=tokenizer, progress=progress)
        wanted = set(corpus.ids.take(_champions(corpus, keeps(corpus))))
        for branch in branches:
            for cuts in _in_chunks(replace(branch, origin=_named_cuts(str(branch.origin), wanted)).cuts()):
                offer(cuts)
        return corpus, pool

    def chunks() -> Iterator[Chunk]:
        for number, branch in enumerate(branches, 1):
            most_cuts, count = ENDLESS_CUTS if lhotse_internals.never_ends(branch.origin) else math.inf, 0
            for cuts in _in_chunks(branch.cuts()):
                if count >= most_cuts or (count and pool.stored_bytes > MOST_POOL_BYTES * number / len(branches)):
                    measured.is_sample = True
                    break
                count += len(cuts)
                yield offer(cuts)

    measured = Measured("CutSet", chunks(), any(branch.repeats for branch in branches))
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


def _named_cuts(path: str, ids: set[str]) -> Iterator[Cut]:
    """Only the wanted lines become cuts, which is most of the cost of reading."""
    name_of = msgspec.json.Decoder(_Named).decode
    with LineFile(path) as file:
        for block in file:
            for line in block.splitlines():
                try:
                    if str(name_of(line).id) in ids:
                        yield lhotse_internals.parse_cut(msgspec.json.decode(line))
                except msgspec.DecodeError:  # NaN, which lhotse reads and JSON has not
                    if line.strip() and str((record := json.loads(line))["id"]) in ids:
                        yield lhotse_internals.parse_cut(record)
