"""Rows that preflight itself has measured, by loading them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from preflight.corpus.columns import Chunk
from preflight.corpus.inputs import Input
from preflight.corpus.manifests import Place
from preflight.corpus.workers import Task


@dataclass
class Measured:
    name: str
    chunks: Iterable[Chunk]
    is_sample: bool = False  # may be set while the chunks are read


def recognises(given: Input) -> bool:
    return isinstance(given.source, Measured)


def tasks(given: Input) -> Iterator[Task]:
    source = given.source
    assert isinstance(source, Measured)
    given.name = source.name
    for chunk in source.chunks:
        yield Task(lambda ready, _: [ready], chunk, Place(source.name), run_here=True)
    given.is_sample = source.is_sample
