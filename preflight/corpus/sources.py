"""Which reader takes which input."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

from preflight.corpus import cutsets
from preflight.corpus.formats import arrow, audio_folder, datasets, kaldi, nemo, supervisions
from preflight.corpus.lazy import AnyOrder, LazyCuts
from preflight.corpus.lines import STDIN, BadLine, LineFile
from preflight.corpus.manifests import Place, manifest_tasks, read_manifest
from preflight.corpus.workers import Task
from preflight.errors import InputError
from preflight.units import MiB

WHOLE_FILE_BYTES = 32 * MiB  # a larger shard is split into blocks instead


@dataclass
class Input:
    """One thing that the user asked to scan."""

    name: str
    tasks: Iterable[Task]
    stored_bytes: int | None = None  # None when unknown
    is_sample: bool = False


def open_inputs(sources: Any) -> list[Input]:
    if (
        not isinstance(sources, list | tuple)
        or (sources and cutsets.is_cut(sources[0]))
        or datasets.is_dataset(sources)
    ):
        sources = [sources]
    if not sources:
        raise InputError("No manifest given. Pass a path, a list of paths or a CutSet.")
    kinds = [supervisions.kind_of(source) if len(sources) > 1 else None for source in sources]
    if not {"recordings", "supervisions"} <= set(kinds):
        return [_open(source, among=len(sources)) for source in sources]
    recordings = supervisions.Recordings([source for source, kind in zip(sources, kinds) if kind == "recordings"])

    def paired(source: Any) -> Input:
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else "SupervisionSet"
        return Input(name, recordings.tasks(name, source))

    return [
        paired(source) if kind else _open(source, among=len(sources))
        for source, kind in zip(sources, kinds)
        if kind != "recordings"
    ]


def is_other_format(name: str) -> bool:
    """Whether a path that was scanned holds something other than lhotse cuts."""
    if not os.path.isfile(name):
        return os.path.isdir(name) and not _shards(name)
    if _other_format(name) or supervisions.kind_of(name):
        return True
    with LineFile(name) as file, suppress(BadLine):
        return nemo.is_manifest(next(file.pieces()))
    return False


def _other_format(path: str) -> Iterable[Task] | None:
    if os.path.isdir(path) and _shards(path):
        return None
    if folder := kaldi.folder_of(path):
        return kaldi.tasks(folder)
    if files := arrow.files_of(path):
        return arrow.file_tasks(files)
    if not os.path.isdir(path):
        return None
    if audio_folder.holds_audio(path):
        return audio_folder.tasks(path)
    raise InputError(
        f"{path}: a folder without Shar's cuts.*.jsonl.gz, Kaldi's wav.scp or segments, a saved dataset, Parquet or "
        "audio. Name the manifest files inside it."
    )


def _dataset(rows: datasets.DatasetRows) -> Input:
    def tasks() -> Iterator[Task]:
        yield from rows.tasks()
        source.is_sample = rows.was_cut_short

    source = Input(rows.name, tasks())
    return source


def _open(source: Any, among: int) -> Input:
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        if (tasks := _other_format(name)) is not None:
            return Input(name, tasks)
        return _manifests("stdin" if name == STDIN else name, manifest_paths(name), among)
    if datasets.is_dataset(source):
        return _dataset(source if isinstance(source, datasets.DatasetRows) else datasets.DatasetRows(source))
    if paths := cutsets.backing_files(source):
        return _manifests(paths[0] if len(paths) == 1 else "CutSet", paths, among)
    if isinstance(source, Iterable | AnyOrder):
        cuts = LazyCuts(source)
        return Input("CutSet", cuts.tasks(), cuts.stored_bytes, cuts.repeats)
    raise InputError(f"Cannot scan a {type(source).__name__}. Pass a path, a list of paths or a CutSet.")


def manifest_paths(name: str) -> list[str]:
    """The files behind a path: itself, or the cut shards of a Shar folder."""
    if name.startswith("pipe:") or re.match(r"\w+://", name):
        raise InputError(f"{name}: preflight opens no URL and runs no command. Pipe it in: ... | preflight scan -")
    if not os.path.isdir(name):
        return [name]
    if not (shards := _shards(name)):
        raise InputError(f"{name}: a folder without Shar's cuts.*.jsonl.gz. Name the manifest files inside it.")
    return shards


def _shards(folder: str) -> list[str]:
    return sorted(
        os.path.join(folder, name) for name in os.listdir(folder) if re.fullmatch(r"cuts\..*jsonl(\.gz)?", name)
    )


def _manifests(name: str, paths: list[str], among: int) -> Input:
    for path in paths:
        if path != STDIN and not os.path.exists(path):
            raise InputError(f"{path}: no such file. Check the path.")
    sizes = [os.path.getsize(path) if path != STDIN and os.path.isfile(path) else None for path in paths]
    many = among * len(paths) >= 8

    def tasks(path: str, size: int | None) -> Iterator[Task]:
        if many and size is not None and size <= WHOLE_FILE_BYTES:
            yield Task(read_manifest, os.path.abspath(path), Place(path, True, size))
        else:
            yield from manifest_tasks(path)

    total = None if None in sizes else sum(size or 0 for size in sizes)
    return Input(name, chain.from_iterable(map(tasks, paths, sizes)), total)
