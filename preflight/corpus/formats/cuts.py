"""lhotse cuts: a manifest, a Shar folder, or objects."""

import os
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, cast

from preflight.corpus import cutsets
from preflight.corpus.inputs import Input
from preflight.corpus.lazy import AnyOrder, LazyCuts
from preflight.corpus.lhotse_internals import pack_manifests
from preflight.corpus.manifests import cut_tasks, file_tasks
from preflight.corpus.workers import Task

if TYPE_CHECKING:
    from lhotse.cut import Cut

_KEYS = ({"supervisions"}, {"tracks"}, {"id", "sources"}, {"storage_type"}, {"id", "recording_id", "start", "channel"})


def recognises(given: Input) -> bool:
    if not given.path:
        return isinstance(given.source, Iterable | AnyOrder)
    if given.path.endswith(".idxpack"):
        return True
    if given.is_folder:
        return bool(manifest_paths(given.path))
    item = given.start[1]  # lhotse's other manifests too, of which the reader says what they are
    is_lhotse = any(keys <= item.keys() for keys in _KEYS) or str(item.get("type")).endswith("Cut")
    return is_lhotse and "audio_filepath" not in item


def tasks(given: Input) -> Iterable[Task]:
    given.fields.require_unused(given.name, "lhotse cuts")
    if given.path:
        return file_tasks(given, cut_tasks, manifest_paths(given.path))
    paths = cutsets.backing_files(given.source) or []
    given.name = paths[0] if len(paths) == 1 else "CutSet"
    if paths:
        return file_tasks(given, cut_tasks, paths)
    cuts = LazyCuts(cast("Iterable[Cut] | AnyOrder", given.source))
    given.stored_bytes, given.is_sample = cuts.stored_bytes, cuts.repeats
    return cuts.tasks()


def manifest_paths(path: str) -> list[str]:
    """The files behind a path: itself, the cut shards of a Shar folder, or the manifests of an index pack."""
    if path.endswith(".idxpack"):
        return pack_manifests(path)
    if not os.path.isdir(path):
        return [path]
    return sorted(os.path.join(path, name) for name in os.listdir(path) if re.fullmatch(r"cuts\..*jsonl(\.gz)?", name))
