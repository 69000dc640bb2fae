"""Common Voice: a table of paths and sentences, with the lengths of all splits beside it in ``clip_durations.tsv``."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from weakref import WeakValueDictionary

import numpy as np

from preflight.corpus.columns import hash_ids
from preflight.corpus.fields import AUDIO_COLUMNS, Fields, first_of
from preflight.corpus.formats import table
from preflight.corpus.formats.headers import find_audio, read_header
from preflight.corpus.inputs import Input
from preflight.corpus.lines import BadLine, LineFile
from preflight.corpus.tables import Rows, Table
from preflight.corpus.workers import Task
from preflight.errors import InputError

DURATIONS = "clip_durations.tsv"


class _Durations:
    """Millions of clips, by the hashes of their names."""

    def __init__(self, path: str) -> None:
        hashes, seconds = [], []
        with LineFile(path) as file:
            listed = Table.of(file, Fields()) or Table((), [])
            clip, length = first_of(["clip"], listed.names), Fields().length_column(path, listed.names)
            if not (clip and length):
                raise InputError(f"{path}, line 1: expected the columns clip and duration[ms]. Copy the file again.")
            for rows in listed.all_rows(file, [clip, length[0]]):
                hashes.append(hash_ids(rows.columns[clip]))
                try:
                    seconds.append(np.array(listed.numbers(rows, *length)) * length[1])
                except BadLine as fault:
                    raise fault.located(path) from None
        unordered = np.concatenate([*hashes, [np.iinfo(np.int64).max]])  # so that every search finds a place
        order = np.argsort(unordered)
        self.hashes, self.seconds = unordered[order], np.concatenate([*seconds, [np.nan]])[order]


_loaded: WeakValueDictionary[str, _Durations] = WeakValueDictionary()  # forked workers inherit them here


def recognises(given: Input) -> bool:
    if not (given.table and given.table.delimited and first_of(AUDIO_COLUMNS, given.table.names)):
        return False
    return os.path.isfile(_durations_path(given)) and not given.fields.length_column(given.name, given.table.names)


def tasks(given: Input) -> Iterator[Task]:
    path, layout = _durations_path(given), table.layout_of(given)
    durations = _loaded[path] = _loaded.get(path) or _Durations(path)
    reading = table.row_tasks(given, replace(layout, kind="seconds"), partial(_seconds, path, layout.length))
    return (replace(task, needs_fork=True) for task in reading if durations)  # which also keeps them loaded


def _durations_path(given: Input) -> str:
    return os.path.join(os.path.dirname(given.path), DURATIONS)


def _seconds(path: str, column: str, rows: Rows) -> list[float]:
    durations, clips = _loaded[path], rows.columns[column]
    hashes = hash_ids(clips)
    places = np.searchsorted(durations.hashes, hashes)
    seconds = durations.seconds[places]
    for row in np.flatnonzero(durations.hashes[places] != hashes).tolist():
        try:
            seconds[row] = read_header(find_audio(os.path.dirname(path), clips[row]))[0]
        except ValueError as error:
            raise BadLine(rows.lines[row], f"its clip is not in {DURATIONS}, and {error}. Remove the line.") from None
    return seconds.tolist()
