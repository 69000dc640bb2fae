"""Which reader takes which input. A format is recognised here and nowhere else."""

from __future__ import annotations

import importlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import TYPE_CHECKING, Protocol, TypeAlias

from preflight.corpus import cutsets
from preflight.corpus.decoding import KNOWN_LAYOUTS
from preflight.corpus.fields import Fields
from preflight.corpus.formats import FORMATS, datasets, nemo_mix, supervisions
from preflight.corpus.inputs import Input
from preflight.corpus.lines import BadLine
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


def open_inputs(sources: Scannable, fields: Fields = Fields()) -> list[Input]:  # noqa: B008
    """A wrong path fails here, before anything is read."""
    listed: Sequence[object] = sources if isinstance(sources, list | tuple) else [sources]
    if not listed:
        raise InputError("No manifest given. Pass a path, a list of paths or a CutSet.")
    if cutsets.is_cut(listed[0]) or datasets.is_dataset(sources):
        listed = [sources]
    inputs = [source if isinstance(source, Input) else Input(source, len(listed), fields) for source in listed]
    return supervisions.pair([dataset for given in inputs for dataset in nemo_mix.expand(given)])


def tasks_of(given: Input) -> tuple[str, Iterable[Task]]:
    """Its format, and the tasks that read it."""
    if not given.parts:
        name = format_of(given)
        tasks = reader(name).tasks(given)
        given.forget_start()
        return name, tasks
    for part in given.parts:
        part.among = given.among * len(given.parts)
    names, each = zip(*map(tasks_of, given.parts))
    sizes = [part.stored_bytes for part in given.parts]
    given.stored_bytes = None if None in sizes else sum(filter(None, sizes))
    return names[0], chain.from_iterable(each)


def reader(name: str) -> Format:
    return importlib.import_module(f"preflight.corpus.formats.{name}")


def format_of(source: Input | OneInput) -> str:
    """The entry of ``FORMATS`` that reads this input.

    >>> format_of([{"duration": 1.5, "text": "good morning"}])
    'datasets'
    """
    given = source if isinstance(source, Input) else Input(source)
    if given.parts:
        return format_of(given.parts[0])
    if name := next((name for name in FORMATS if reader(name).recognises(given)), None):
        return name
    if given.is_folder:
        raise InputError(
            f"{given.name}: a folder without Shar's cuts.*.jsonl.gz, Kaldi's wav.scp or segments, a saved dataset, "
            "Parquet or audio. Name the manifest files inside it."
        )
    if not given.path:
        raise InputError(f"Cannot scan a {given.name}. Pass a path, a list of paths or a CutSet.")
    if cause := _unknown_layout(given):
        raise InputError(f"{given.name}: {cause}")
    return "cuts"  # whose reader says where the file is damaged


def _unknown_layout(given: Input) -> str | None:
    """None for what seems to be a damaged manifest."""
    head, name = given.head.lstrip(), os.path.basename(given.path).lower()
    if head.startswith(b"PK"):
        return "a spreadsheet or a zip archive. Save the sheet as CSV, or unpack the archive."
    if head.startswith((b"{", b"[")) and not given.is_pipe:
        with given.open() as file, suppress(ValueError, RecursionError, BadLine):
            if json.loads(b"".join(islice(file.pieces(), 16))):  # enough to tell, and quick for a huge file
                return f"valid JSON, in a layout that preflight does not know. {KNOWN_LAYOUTS}"
    if not head or head.startswith((b"{", b"[")) or any(suffix in name for suffix in (".json", ".yaml", ".yml")):
        return None
    if b"\0" in head:
        return "not UTF-8 text. Save a table as UTF-8; for audio, name the folder that holds it."
    return f"not in a layout that preflight knows. {KNOWN_LAYOUTS}"
