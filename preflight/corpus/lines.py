"""A manifest file as blocks of whole lines."""

from __future__ import annotations

import codecs
import os
import sys
from collections.abc import Iterable, Iterator
from io import BufferedReader
from pathlib import PurePath
from typing import cast

from isal import igzip, isal_zlib

from preflight.errors import InputError
from preflight.units import GiB, MiB

BLOCK_BYTES = 1 * MiB
HEAD_BYTES = 1 << 16  # enough to tell a file's kind, and cheap for thousands of shards
MAX_LINE_BYTES = 64 * MiB
MAX_DOCUMENT_BYTES = 2 * GiB  # a JSON array or YAML list is read whole
STDIN = "-"
NOT_UTF8 = "not valid UTF-8. Save the manifest as UTF-8."

Block = bytes | memoryview


class BadLine(Exception):
    """A fault at ``line`` (from 1) of a block. Whoever knows where the block starts calls :meth:`located`."""

    def __init__(self, line: int, cause: str, cut_id: str | None = None) -> None:
        super().__init__(line, cause, cut_id)
        self.line, self.cause, self.cut_id = line, cause, cut_id

    def located(self, name: str, lines_before: int = 0) -> InputError:
        cut = f' (cut "{self.cut_id[:200]}")' if self.cut_id is not None else ""
        return InputError(f"{name}, line {lines_before + self.line}{cut}: {self.cause}")


class LineFile:
    """Iterates over blocks of about a megabyte, each ending where a line ends, from a file that may be gzipped.

    A damaged stream raises :class:`BadLine` for the line after the last block.
    """

    def __init__(self, path: str) -> None:
        self.name = "stdin" if path == STDIN else path
        try:
            self._raw = cast(BufferedReader, sys.stdin.buffer if path == STDIN else open(path, "rb"))  # noqa: SIM115
            self.is_gzip = self._raw.peek(2)[:1] == b"\x1f"
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}. Check the path.") from None
        self._stream = igzip.IGzipFile(fileobj=self._raw, mode="rb") if self.is_gzip else self._raw
        self._owns_file = path != STDIN
        self.stored_bytes = os.path.getsize(path) if self._owns_file else 0
        try:
            start = self._read(HEAD_BYTES)
            start += b"" if b"\n" in start else self._read(BLOCK_BYTES - HEAD_BYTES)
        except BadLine as fault:
            self.close()
            raise fault.located(self.name) from None
        self.has_bom, self.head = start.startswith(codecs.BOM_UTF8), start.removeprefix(codecs.BOM_UTF8)
        is_yaml = {".yaml", ".yml"} & set(PurePath(path.lower()).suffixes[-2:])
        self.syntax = ".json" if self.head.lstrip().startswith(b"[") else ".yaml" if is_yaml else ".jsonl"

    def __enter__(self) -> LineFile:
        return self

    def close(self, *exception: object) -> None:
        if self._owns_file:
            self._raw.close()
            self._stream = self._raw  # frees the inflater's buffers

    __exit__ = close

    @property
    def position(self) -> int:
        """Bytes of the stored file read so far; 0 for a pipe."""
        return self._raw.tell() if self._raw.seekable() else 0

    def __iter__(self) -> Iterator[bytes]:
        return whole_lines(self.pieces())

    def pieces(self) -> Iterator[bytes]:
        """The content, without its byte order mark, cut anywhere."""
        yield self.head + self._read(max(BLOCK_BYTES - len(self.head), 1))
        yield from iter(lambda: self._read(BLOCK_BYTES), b"")

    def text(self) -> str:
        content = bytearray()
        try:
            for piece in self.pieces():
                content += piece
                if len(content) > MAX_DOCUMENT_BYTES:
                    raise BadLine(1, f"over the limit of {MAX_DOCUMENT_BYTES // GiB} GiB for one list. Use JSON lines.")
        except BadLine as fault:
            raise BadLine(content.count(b"\n") + 1, fault.cause) from None
        return decode_text(content)

    def _read(self, size: int) -> bytes:
        try:
            return self._stream.read(size)
        except EOFError:
            raise BadLine(1, "the gzip stream is truncated at or after this line. Copy or write it again.") from None
        except (OSError, isal_zlib.error) as error:  # type: ignore[misc]
            raise BadLine(1, f"the file is damaged at or after this line ({error}). Copy or write it again.") from None


def decode_text(data: Block | bytearray) -> str:
    try:
        return str(data, "utf-8")
    except UnicodeDecodeError as error:
        raise BadLine(bytes(data[: error.start]).count(b"\n") + 1, NOT_UTF8) from None


def filled_lines(block: Block) -> list[int]:
    """The numbers of the lines that are not blank."""
    return [number for number, line in enumerate(bytes(block).splitlines(), 1) if line.strip()]


def numbered_lines(path: str) -> Iterator[tuple[int, str]]:
    """Every line of a file, blank ones too. Only CR and LF end a line."""
    before = 0
    with LineFile(path) as file:
        try:
            for block in file:
                lines = decode_text(block).replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n").split("\n")
                yield from enumerate(lines, before + 1)
                before += len(lines)
        except BadLine as fault:
            raise fault.located(path, before) from None


def whole_lines(pieces: Iterable[bytes]) -> Iterator[bytes]:
    unfinished: list[Block] = []
    for piece in pieces:
        # A lone CR ends a line too, but a CR that ends the piece may be half of a CRLF.
        end = piece.rfind(b"\n") + 1 or piece.rfind(b"\r", 0, -1) + 1
        if end:
            yield b"".join([*unfinished, memoryview(piece)[:end]])
            unfinished = []
        unfinished.append(piece[end:])
        if sum(map(len, unfinished)) > MAX_LINE_BYTES:
            raise BadLine(1, f"the line is over the limit of {MAX_LINE_BYTES // MiB} MiB. Write one cut a line.")
    if last := b"".join(unfinished):
        yield last
