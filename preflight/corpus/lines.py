"""A manifest file as blocks of whole lines."""

import codecs
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any, cast

from isal import igzip, isal_zlib

from preflight.errors import InputError
from preflight.units import MiB

BLOCK_BYTES = 1 * MiB
SNIFF_BYTES = 1 << 16  # enough to tell a file's kind, and cheap for thousands of shards
MAX_LINE_BYTES = 64 * MiB
STDIN = "-"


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
        self.has_bom = False
        self._closing = ExitStack()
        try:
            self._raw: Any = sys.stdin.buffer if path == STDIN else self._closing.enter_context(open(path, "rb"))  # noqa: SIM115
            self.is_gzip = cast(Any, self._raw).peek(2)[:1] == b"\x1f"
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}. Check the path.") from None

    def __enter__(self) -> "LineFile":
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.close()

    @property
    def position(self) -> int:
        """Bytes of the stored file read so far; 0 for a pipe."""
        return self._raw.tell() if self._raw.seekable() else 0

    def __iter__(self) -> Iterator[bytes]:
        return whole_lines(self.pieces())

    def pieces(self, size: int = BLOCK_BYTES) -> Iterator[bytes]:
        """The content, without its byte order mark, cut anywhere."""
        stream = igzip.IGzipFile(fileobj=self._raw, mode="rb") if self.is_gzip else self._raw
        try:
            first = stream.read(size)
            self.has_bom = first.startswith(codecs.BOM_UTF8)
            yield first.removeprefix(codecs.BOM_UTF8)
            while piece := stream.read(size):
                yield piece
        except EOFError:
            raise BadLine(1, "the gzip stream is truncated at or after this line. Copy or write it again.") from None
        except (OSError, isal_zlib.error) as error:  # type: ignore[misc]
            raise BadLine(1, f"the file is damaged at or after this line ({error}). Copy or write it again.") from None


def whole_lines(pieces: Iterable[bytes]) -> Iterator[bytes]:
    unfinished: list[bytes | memoryview] = []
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
