"""Which reader takes which input. A format is recognised here and nowhere else."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol, TypeAlias

from preflight.corpus import cutsets
from preflight.corpus.formats import FORMATS, datasets, supervisions
from preflight.corpus.inputs import Input
from preflight.corpus.workers import Task
from preflight.errors import InputError

if TYPE_CHECKING:
    from lhotse import CutSet, RecordingSet, SupervisionSet
    from lhotse.cut import Cut
    from torch.utils.data import Dataset

    from preflight.corpus.lazy import AnyOrder

OneInput: TypeAlias = (
    "str | os.PathLike[str] | CutSet | Iterable[Cut] | AnyOrder | RecordingSet | SupervisionSet"
    " | Dataset[Mapping[str, object]] | Iterable[Mapping[str, object]] | datasets.DatasetRows"
)
Scannable: TypeAlias = "OneInput | Sequence[OneInput]"


class Format(Protocol):
    """What a module in ``formats`` defines."""

    def recognises(self, given: Input) -> bool: ...

    def tasks(self, given: Input) -> Iterable[Task]: ...


def open_inputs(sources: Scannable) -> list[Input]:
    """A wrong path fails here, before anything is read."""
    listed: Sequence[object] = sources if isinstance(sources, list | tuple) else [sources]
    if not listed:
        raise InputError("No manifest given. Pass a path, a list of paths or a CutSet.")
    if cutsets.is_cut(listed[0]) or datasets.is_dataset(sources):
        listed = [sources]
    return supervisions.pair([Input(source, len(listed)) for source in listed])


def reader(name: str) -> Format:
    return importlib.import_module(f"preflight.corpus.formats.{name}")


def format_of(source: Input | OneInput) -> str:
    """The entry of ``FORMATS`` that reads this input.

    >>> format_of([{"duration": 1.5, "text": "good morning"}])
    'datasets'
    """
    given = source if isinstance(source, Input) else Input(source)
    if name := next((name for name in FORMATS if reader(name).recognises(given)), None):
        return name
    if given.is_folder:
        raise InputError(
            f"{given.name}: a folder without Shar's cuts.*.jsonl.gz, Kaldi's wav.scp or segments, a saved dataset, "
            "Parquet or audio. Name the manifest files inside it."
        )
    if not given.path:
        raise InputError(f"Cannot scan a {given.name}. Pass a path, a list of paths or a CutSet.")
    return "cuts"  # whose reader says what is wrong with the file
