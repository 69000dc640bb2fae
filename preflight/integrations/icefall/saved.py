"""Reading icefall's checkpoints and saved batches without running anything in them, and without torch.

``torch.load`` would import and call whatever the file names. Here every class and function that it names becomes an
inert record, and tensors are read from the archive only on request.
"""

from __future__ import annotations

import pickle
import zipfile
import zlib
from dataclasses import dataclass
from io import BytesIO
from typing import Any

import numpy as np

from preflight.errors import InputError
from preflight.units import GiB, MiB

MAX_PICKLE_BYTES = 512 * MiB
MAX_TENSOR_BYTES = 4 * GiB
_DTYPES = {
    "FloatStorage": "<f4",
    "DoubleStorage": "<f8",
    "HalfStorage": "<f2",
    "IntStorage": "<i4",
    "LongStorage": "<i8",
}


class Record(dict[object, Any]):
    """What stands in for an object: its arguments, and as a dict its items and attributes."""

    kind = ""
    arguments: tuple[Any, ...]
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __new__(cls, *arguments: object, **named: object) -> Record:
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def __init__(self, *arguments: object, **named: object) -> None:
        pass

    def __call__(self, *arguments: object) -> Record:
        return Record(*arguments)

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            self.update(state)

    def append(self, item: object) -> None:
        self[len(self)] = item


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Record]:
        return type("Record", (Record,), {"kind": name})

    def persistent_load(self, pid: object) -> object:
        return pid


@dataclass
class SavedFile:
    path: str
    content: Any
    folder: str  # inside the archive

    @classmethod
    def read(cls, path: str) -> SavedFile:
        try:
            with zipfile.ZipFile(path) as archive:
                entry = next(entry for entry in archive.infolist() if entry.filename.endswith("data.pkl"))
                if entry.file_size > MAX_PICKLE_BYTES:
                    raise InputError(f"{path}: over the limit of {MAX_PICKLE_BYTES // MiB} MiB without its tensors.")
                content = _InertUnpickler(BytesIO(archive.read(entry))).load()
        except InputError:
            raise
        except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
            raise InputError(f"{path}: {error.strerror}. Check the path.") from None
        except Exception:  # a damaged pickle can raise nearly anything
            raise InputError(f"{path}: not a whole file as torch.save writes it. It may have been cut short.") from None
        return cls(path, content, entry.filename.removesuffix("data.pkl"))

    @staticmethod
    def shape(tensor: object) -> tuple[int, ...] | None:
        if isinstance(tensor, Record) and tensor.kind.startswith("_rebuild_tensor") and len(tensor.arguments) >= 4:
            shape = tensor.arguments[2]
            return shape if isinstance(shape, tuple) and all(type(size) is int and size > 0 for size in shape) else None
        return None

    def values(self, tensor: Any) -> np.ndarray | None:
        """A contiguous tensor's numbers, flattened; None for anything else."""
        if (shape := self.shape(tensor)) is None:
            return None
        try:
            (_, storage_type, key, _, _), offset, _, strides = tensor.arguments[:4]
            if any(stride != np.prod(shape[n + 1 :]) for n, stride in enumerate(strides) if shape[n] > 1):
                return None
            with zipfile.ZipFile(self.path) as archive:
                entry = archive.getinfo(f"{self.folder}data/{key}")
                if entry.file_size > MAX_TENSOR_BYTES:
                    return None
                numbers = np.frombuffer(archive.read(entry), _DTYPES[storage_type.kind])
            return numbers[offset : offset + int(np.prod(shape))].reshape(shape).ravel()
        except (KeyError, ValueError, TypeError, AttributeError, IndexError, zipfile.BadZipFile, zlib.error, EOFError):
            return None
