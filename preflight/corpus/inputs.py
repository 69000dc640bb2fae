"""One thing that the user asked to scan, as the formats see it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

from preflight.corpus import decoding
from preflight.corpus.fields import Fields
from preflight.corpus.lines import STDIN, BadLine, LineFile
from preflight.corpus.tables import Table
from preflight.errors import InputError

# NeMo writes {0..511} in five ways.
_SHARDS = re.compile(r"(?:[{(\[<]|_OP_)(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*?))(?:[})\]>]|_CL_)")


class Input:
    """A path or an object. Its format's reader may correct ``name``, and set the attributes below it."""

    def __init__(self, source: object, among: int = 1, fields: Fields = Fields()) -> None:  # noqa: B008
        self.source, self.among, self.fields = source, among, fields
        self.path = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
        self.parts: list[Input] = []  # the shards of a pattern, which are read in its place
        self.weight: float | None = None  # its share of a mix
        self.is_folder = os.path.isdir(self.path)
        self.is_pipe = bool(self.path) and not self.is_folder and not os.path.isfile(self.path)
        self._pipe: LineFile | None = None
        self.name = "stdin" if self.path == STDIN else self.path or type(source).__name__
        self.stored_bytes: int | None = None
        self.is_sample = False
        self.assumed_rate: int | None = None  # its lengths are samples at a rate that it does not state
        if self.path.startswith("pipe:") or re.match(r"\w+://", self.path):
            raise InputError(
                f"{source}: preflight opens no URL and runs no command. Pipe it in: ... | preflight scan -"
            )
        if self.path and self.path != STDIN and not os.path.exists(self.path):
            if not _SHARDS.search(self.path):
                raise InputError(f"{source}: no such file. Check the path.")
            self.parts = [Input(path, fields=fields) for path in shard_paths(self.path)]
            self.path, self.is_pipe = "", False

    @staticmethod
    def of_parts(name: str, parts: list[Input]) -> Input:
        whole = Input(parts)
        whole.name, whole.parts = name, parts
        return whole

    def open(self) -> LineFile:
        """A pipe is opened once, and what was read to recognise it is not lost."""
        if self.is_pipe and self._pipe is None:
            self._pipe = LineFile(self.path)
        return self._pipe or LineFile(self.path)

    @property
    def head(self) -> bytes:
        """The first bytes of a file; none of anything else."""
        return self._started.head if self._started else b""

    @cached_property
    def start(self) -> tuple[str, dict[str, object]]:
        """A file's :attr:`LineFile.syntax` and its first item, which is empty unless that is an object."""
        file = self._started
        self.forget_start()
        with suppress(BadLine):  # the reader of cut manifests says what is wrong
            if file and isinstance(item := decoding.first_item(file), dict):
                return file.syntax, item
        return "", {}

    @cached_property
    def table(self) -> Table | None:
        return Table.of(self._started, self.fields) if self._started else None

    def forget_start(self) -> None:
        """So that thousands of shards do not each hold theirs."""
        for name in ("_started", "start", "table"):
            vars(self).pop(name, None)

    @cached_property
    def _started(self) -> LineFile | None:
        if not self.path or self.is_folder:
            return None
        file = self.open()
        if not self.is_pipe:
            file.close()
        return file


def shard_paths(pattern: str) -> Iterator[str]:
    """The paths that ``manifest_{0..511}.json`` stands for. A first number with leading zeros sets the width."""
    if not (match := _SHARDS.search(pattern)):
        yield pattern
        return
    first, last, listed = match.groups()
    width = len(first) if first and first.startswith("0") else 0
    numbers = () if listed else range(min(int(first), int(last)), max(int(first), int(last)) + 1)
    for shard in listed.split(",") if listed else (f"{number:0{width}}" for number in numbers):
        yield from (pattern[: match.start()] + shard + rest for rest in shard_paths(pattern[match.end() :]))
