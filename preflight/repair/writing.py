"""The output manifest and the set-aside one beside it: both whole, or neither."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from isal import isal_zlib

from preflight.errors import InputError
from preflight.files import write_atomically
from preflight.repair.formats.cuts import CutLines

_GZIP = 31  # as window bits; the header holds no time, so equal runs give equal bytes


def output_paths(output: str, inputs: list[str], codec: CutLines) -> tuple[str, str]:
    """The two files to write, once it is certain that neither is an input."""
    folder, name = os.path.split(output)
    if not (suffix := next((end for end in codec.suffixes if name.endswith(end) and name != end), "")):
        allowed = " or ".join(codec.suffixes)
        raise InputError(f"{output}: the output's name must end in {allowed}, such as fixed{codec.suffixes[0]}.")
    if not os.path.isdir(folder or "."):
        raise InputError(f"{output}: the folder {folder} does not exist. Create it, or choose another path.")
    paths = output, os.path.join(folder, f"{name.removesuffix(suffix)}.set-aside{codec.aside_suffix(suffix)}")
    for path in paths:
        if os.path.exists(path) and any(os.path.exists(other) and os.path.samefile(path, other) for other in inputs):
            raise InputError(f"{path}: this is an input, which is never overwritten. Choose another name for -o.")
        if os.path.exists(path) and not os.path.isfile(path):
            raise InputError(f"{path}: cannot write here, it is not a regular file. Choose another name for -o.")
    if os.path.realpath(paths[0]) == os.path.realpath(paths[1]):
        raise InputError(f"{paths[1]}: this is a link to the output. Remove it, or choose another name for -o.")
    return paths


class LineWriter:
    def __init__(self, file: BinaryIO, path: str) -> None:
        self.lines = 0
        self._file = file
        self._packer = isal_zlib.compressobj(2, wbits=_GZIP) if path.endswith(".gz") else None

    def write(self, lines: list[bytes]) -> None:
        if lines:
            data = b"\n".join([*lines, b""])
            self._file.write(self._packer.compress(data) if self._packer else data)
            self.lines += len(lines)

    def finish(self) -> None:
        if self._packer:
            self._file.write(self._packer.flush())
        self._file.flush()
        os.fsync(self._file.fileno())


@contextmanager
def write_both(output: str, set_aside: str) -> Iterator[tuple[LineWriter, LineWriter]]:
    """Both files are on disk before either takes its name, and the output takes its name last."""
    with write_atomically(output) as kept_file, write_atomically(set_aside) as aside_file:
        writers = LineWriter(kept_file, output), LineWriter(aside_file, set_aside)
        yield writers
        for writer in writers:
            writer.finish()
        Path(f"{output}.idx").unlink(missing_ok=True)  # lhotse 2 would read the new file by the old offsets
