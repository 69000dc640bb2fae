"""lhotse cuts: a manifest, a Shar folder, or objects."""

import os
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, cast

from preflight.corpus import cutsets
from preflight.corpus.fields import NO_TEXT, Fields, names_text
from preflight.corpus.inputs import Input
from preflight.corpus.lazy import AnyOrder, LazyCuts
from preflight.corpus.lhotse_internals import pack_manifests
from preflight.corpus.manifests import cut_tasks, file_tasks
from preflight.corpus.workers import Task
from preflight.errors import InputError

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
    if not (given.path and _lacks_text(given)):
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


def _lacks_text(given: Input) -> bool:
    """Whether the first cuts have none, as the user said. Refuses those that keep it under ``custom``."""
    if any(one.get("text") for one in _supervisions(given.start[1])) or given.table is None:
        return False
    cuts = given.table.sample
    supervisions = [one for cut in cuts for one in _supervisions(cut)]
    if any(one.get("text") for one in supervisions):
        return False
    customs = [custom for item in (*supervisions, *cuts) if isinstance(custom := item.get("custom"), dict)]
    key = next((key for custom in customs for key in custom if names_text(key) and custom[key]), None)
    if key and given.fields.text != NO_TEXT:
        raise InputError(
            f"{given.name}: its supervisions have no text, and the custom field {key} may hold the transcripts. Scan "
            f"the cuts as training gets them, with text set, or add --text-field {NO_TEXT} if the model takes no text."
        )
    return given.fields == Fields(NO_TEXT)


def _supervisions(cut: dict[str, object]) -> list[dict[str, object]]:
    listed = cut.get("supervisions")
    return [one for one in listed if isinstance(one, dict)] if isinstance(listed, list) else []


def manifest_paths(path: str) -> list[str]:
    """The files behind a path: itself, the cut shards of a Shar folder, or the manifests of an index pack."""
    if path.endswith(".idxpack"):
        return pack_manifests(path)
    if not os.path.isdir(path):
        return [path]
    return sorted(os.path.join(path, name) for name in os.listdir(path) if re.fullmatch(r"cuts\..*jsonl(\.gz)?", name))
