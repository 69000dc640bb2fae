"""Which reader takes which input."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from preflight.corpus import cutsets
from preflight.corpus.lazy import AnyOrder, LazyCuts
from preflight.corpus.lines import STDIN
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
    if not isinstance(sources, list | tuple) or (sources and cutsets.is_cut(sources[0])):
        sources = [sources]
    if not sources:
        raise InputError("No manifest given. Pass a path, a list of paths or a CutSet.")
    return [_open(source, among=len(sources)) for source in sources]


def _open(source: Any, among: int) -> Input:
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        return _manifests("stdin" if name == STDIN else name, manifest_paths(name), among)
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
    shards = sorted(str(path) for path in Path(name).iterdir() if re.fullmatch(r"cuts\..*jsonl(\.gz)?", path.name))
    if not shards:
        raise InputError(f"{name}: a folder without Shar's cuts.*.jsonl.gz. Name the manifest files inside it.")
    return shards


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
