"""The input as JSON lines that can be read several times."""

from __future__ import annotations

import codecs
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from preflight.corpus import cutsets, decoding
from preflight.corpus.lines import STDIN, BadLine, LineFile, whole_lines
from preflight.corpus.manifests import read_whole
from preflight.corpus.sources import is_other_format, manifest_paths
from preflight.errors import InputError

SHAR_REFUSAL = (
    "this is Shar data, whose cuts are paired with their audio and features by position, so splitting or removing "
    "cuts would break it. Fix the manifest that it was exported from, and export again."
)
_MAKE_CUTS = "Make cuts first, for example with CutSet.from_manifests."


@dataclass(frozen=True)
class Block:
    """About a megabyte of lines. Every pass over a manifest meets the same blocks."""

    name: str
    starts_file: bool
    data: bytes
    stored_bytes: int


class Manifest:
    """Files of JSON lines are read in place. Anything else is first copied to a temporary file as such."""

    def __init__(self, source: Any, stack: ExitStack) -> None:
        self._stack = stack
        if isinstance(source, str | os.PathLike):
            self.name = "stdin" if source == STDIN else os.fspath(source)
            if source != STDIN and is_other_format(self.name):
                raise InputError(
                    f"{self.name}: not a manifest of lhotse cuts, which is all that fix repairs. {_MAKE_CUTS}"
                )
            self.paths = manifest_paths(os.fspath(source))
        elif isinstance(source, Iterable):
            self.name = "CutSet"
            self.paths = cutsets.backing_files(source) or []
        else:
            raise InputError(f"Cannot fix a {type(source).__name__}. Pass a manifest's path or a CutSet.")
        self.origins = self.paths or list(_files_under(source))  # never to be overwritten
        self._source = source
        self._files: list[tuple[str, str]] = []  # a name for messages, and a path
        for path in self.paths:
            _refuse_shar(path)

    def open(self) -> None:
        self._files = [self._as_lines(path) for path in self.paths] or [self._copy("CutSet", _cut_lines(self._source))]
        self._stamps = self._stamp()
        self.stored_bytes = sum([size for size, _ in self._stamps])

    def blocks(self) -> Iterator[Block]:
        for name, path in self._files:
            with LineFile(path) as file:
                position = 0
                try:
                    for number, data in enumerate(file):
                        yield Block(name, number == 0, data, file.position - position)
                        position = file.position
                except BadLine as fault:
                    raise fault.located(name, _lines_before_damage(path)) from None
        self.require_unchanged()

    def require_unchanged(self) -> None:
        if self._stamp() != self._stamps:
            raise InputError(f"{self.name}: it changed while it was being read. Run again once it is complete.")

    def _stamp(self) -> list[tuple[int, int]]:
        return [(status.st_size, status.st_mtime_ns) for status in (os.stat(path) for _, path in self._files)]

    def _as_lines(self, path: str) -> tuple[str, str]:
        with LineFile(path) as file:
            try:
                pieces = file.pieces()
                first = next(pieces)
                pieces = chain([first], pieces)
                if first.lstrip().startswith(b"["):
                    return self._copy(file.name, _item_lines(decoding.json_array_items(_whole(pieces))))
                if {".yaml", ".yml"} & {suffix.lower() for suffix in Path(path).suffixes[-2:]}:
                    return self._copy(file.name, _item_lines(decoding.yaml_items(_whole(pieces))))
                if path == STDIN or not os.path.isfile(path):
                    return self._copy(file.name, whole_lines(pieces))
            except BadLine as fault:
                raise fault.located(file.name) from None
        return path, path

    def _copy(self, name: str, lines: Iterable[bytes]) -> tuple[str, str]:
        path = os.path.join(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="preflight-")), "cuts.jsonl")
        try:
            with open(path, "wb") as file:
                file.writelines(lines)
        except OSError as error:
            raise InputError(f"{path}: cannot copy {name} here: {error.strerror}. Free space, or set TMPDIR.") from None
        return name, path


def split_lines(data: bytes | memoryview) -> list[bytes]:
    """Blank lines included, so that a place in the list is a line number. Joined files may hold several BOMs."""
    data = bytes(data)
    lines = data.splitlines() if b"\r" in data else data.split(b"\n")  # the same, and several times faster
    if data.endswith(b"\n") and b"\r" not in data:
        lines.pop()
    return [line.removeprefix(codecs.BOM_UTF8) for line in lines] if codecs.BOM_UTF8[:1] in data else lines


def _files_under(cuts: Any) -> Iterator[str]:
    """The manifests that a lazy CutSet filters, maps or mixes."""
    if type(cuts).__name__ == "CutSet" or type(cuts).__name__.startswith("Lazy"):
        yield from cutsets.backing_files(cuts) or ()
        inner = [getattr(cuts, name, None) for name in ("data", "iterator", "source")]
        for part in [*inner, *getattr(cuts, "iterators", ())]:
            yield from _files_under(part)


def _refuse_shar(path: str) -> None:
    shard = re.fullmatch(r"cuts\.(\d+)\.jsonl(\.gz)?", Path(path).name)
    if shard and len(shard[1]) == 6 and any(Path(path).parent.glob(f"*.{shard[1]}.tar")):
        raise InputError(f"{path}: {SHAR_REFUSAL}")
    fields = Path(path).parent.glob(f"*.{shard[1]}.jsonl*") if shard else ()
    for other in fields:
        if not other.name.startswith("cuts.") and other.is_file():
            with LineFile(str(other)) as file:
                try:
                    if next(file.pieces()).startswith(b'{"cut_id"'):
                        raise InputError(f"{path}: {SHAR_REFUSAL}")
                except BadLine as fault:
                    raise fault.located(str(other)) from None


def _whole(pieces: Iterable[bytes]) -> str:
    return decoding.decode_text(read_whole(pieces))


def _item_lines(items: Iterable[tuple[int, Any]]) -> Iterator[bytes]:
    """Blank lines keep each cut at the line number that it had, for messages."""
    written = 0
    for line, item in items:
        decoding.to_cut(item, line, set())
        padding = max(line - 1 - written, 0)
        written += padding + 1
        try:
            yield b"\n" * padding + _json(item)
        except TypeError as error:
            raise BadLine(line, f"{error}. Quote the value.", str(item["id"])) from None


def _cut_lines(cuts: Iterable[Any]) -> Iterator[bytes]:
    cutsets.require_finite(cuts)
    for cut in cuts:
        if not cutsets.is_cut(cut):
            raise InputError(f"Expected cuts, found a {type(cut).__name__}. Pass one manifest's path or a CutSet.")
        try:
            yield _json(cut.to_dict())
        except TypeError:
            raise InputError(
                f'CutSet (cut "{cut.id}"): it holds data in memory, as Shar cuts do, which a manifest cannot. '
                "Fix the manifest that it came from."
            ) from None


def _json(item: Any) -> bytes:
    return json.dumps(item, ensure_ascii=False).encode("utf-8", "backslashreplace") + b"\n"


def _lines_before_damage(path: str) -> int:
    lines = 0
    with LineFile(path) as file:
        try:
            for data in file:
                lines += data.count(b"\n")
        except BadLine:
            pass
    return lines
