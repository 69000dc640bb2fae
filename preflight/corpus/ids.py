"""Cut ids, kept compressed and spilled to a temporary file, since only a few are ever looked up."""

import os
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence

import numpy as np

from preflight.corpus.columns import unpack_ids
from preflight.errors import InputError
from preflight.units import MiB

IN_MEMORY_BYTES = 16 * MiB


class IdStore:
    def __init__(self, blocks: Sequence[tuple[bytes, int]] = ()) -> None:
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._offsets = [0]
        self._first_rows = [0]
        for packed, count in blocks:
            self.append(packed, count)

    def __reduce__(self) -> tuple[object, ...]:
        return IdStore, (list(self.blocks()),)

    def append(self, packed: bytes, count: int) -> None:
        try:
            self._file.seek(0, os.SEEK_END)
            written = 0
            while written < len(packed):
                written += self._file.write(packed[written:])
        except OSError as error:
            raise InputError(
                f"{tempfile.gettempdir()}: cannot keep the cut ids here: {error.strerror}. Free space, or set TMPDIR."
            ) from None
        self._offsets.append(self._offsets[-1] + len(packed))
        self._first_rows.append(self._first_rows[-1] + count)

    def blocks(self) -> Iterator[tuple[bytes, int]]:
        for number, count in enumerate(np.diff(self._first_rows).tolist()):
            yield self._read(number), count

    def __iter__(self) -> Iterator[str]:
        for packed, _ in self.blocks():
            yield from unpack_ids(packed)

    def take(self, rows: Sequence[int] | np.ndarray) -> list[str]:
        rows = np.asarray(rows, np.int64)
        blocks = np.searchsorted(self._first_rows, rows, "right") - 1
        found = [""] * len(rows)
        current, ids = -1, []
        for place in np.argsort(blocks, kind="stable").tolist():
            if blocks[place] != current:
                current = blocks[place]
                ids = unpack_ids(self._read(current))
            found[place] = ids[rows[place] - self._first_rows[current]]
        return found

    def _read(self, block: int) -> bytes:
        with self._lock:
            self._file.seek(self._offsets[block])
            return self._file.read(self._offsets[block + 1] - self._offsets[block])
