"""One thing that the user asked to scan, as the formats see it."""

import os
import re
from contextlib import suppress
from functools import cached_property

from preflight.corpus import decoding
from preflight.corpus.lines import STDIN, BadLine, LineFile
from preflight.errors import InputError


class Input:
    """A path or an object. Its format's reader may correct ``name``, ``stored_bytes`` and ``is_sample``."""

    def __init__(self, source: object, among: int = 1) -> None:
        self.source, self.among = source, among
        self.path = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
        self.name = "stdin" if self.path == STDIN else self.path or type(source).__name__
        self.stored_bytes: int | None = None
        self.is_sample = False
        self.is_folder = os.path.isdir(self.path)
        self.is_pipe = bool(self.path) and not self.is_folder and not os.path.isfile(self.path)
        self._pipe: LineFile | None = None
        if self.path.startswith("pipe:") or re.match(r"\w+://", self.path):
            raise InputError(
                f"{source}: preflight opens no URL and runs no command. Pipe it in: ... | preflight scan -"
            )
        if self.path and self.path != STDIN and not os.path.exists(self.path):
            raise InputError(f"{source}: no such file. Check the path.")

    def open(self) -> LineFile:
        """A pipe is opened once, and what was read to recognise it is not lost."""
        if self.is_pipe and self._pipe is None:
            self._pipe = LineFile(self.path)
        return self._pipe or LineFile(self.path)

    @cached_property
    def start(self) -> tuple[str, dict[str, object]]:
        """A file's :attr:`LineFile.syntax` and its first item, which is empty unless that is an object."""
        if not self.path or self.is_folder:
            return "", {}
        file = self.open()
        try:
            with suppress(BadLine):  # the reader of cut manifests says what is wrong
                if isinstance(item := decoding.first_item(file), dict):
                    return file.syntax, item
            return "", {}
        finally:
            if not self.is_pipe:
                file.close()
