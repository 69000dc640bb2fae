"""Writing files whole or not at all, and reading back the versioned ones."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

from preflight.errors import InputError
from preflight.units import MiB

PathLike = str | os.PathLike[str]
Value = TypeVar("Value")

FORMAT_VERSION = 1
MAX_SAVED_BYTES = 64 * MiB


@contextmanager
def write_atomically(path: PathLike) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of ``path`` only once the block has finished."""
    target = Path(path).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        if target.exists() and not target.is_file():
            raise InputError(f"{path}: cannot write here, it is not a regular file. Choose another path.")
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise InputError(f"{path}: cannot write: {error.strerror or error}. Free space or pick another path.") from None
    finally:
        if draft.exists():
            draft.unlink()


def save(path: PathLike, kind: str, value: msgspec.Struct) -> None:
    document = {"format": f"preflight-{kind}", "version": FORMAT_VERSION, kind: value}
    with write_atomically(path) as file:
        file.write(msgspec.json.format(msgspec.json.encode(document), indent=1) + b"\n")


def load(path: PathLike, kind: str, value_type: type[Value]) -> Value:
    again = f"Write one with: preflight scan ... --save-{kind} FILE"
    try:
        document: Any = msgspec.json.decode(read_text(path))
        found = document.get("format") if isinstance(document, dict) else None
        if found != f"preflight-{kind}":
            other = f"a saved {found[10:]}, " if found in ("preflight-plan", "preflight-profile") else ""
            raise InputError(f"{path}: {other}not a preflight {kind}. {again}")
        if document.get("version") != FORMAT_VERSION:
            raise InputError(
                f"{path}: format version {document.get('version')!r}, and this release reads version "
                f"{FORMAT_VERSION}. Upgrade lhotse-preflight."
            )
        return msgspec.convert(document.get(kind), value_type)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise InputError(f"{path}: damaged {kind}: {error}. {again}") from None


def read_text(path: PathLike) -> str:
    """A settings, profile or plan file."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_SAVED_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text. Check the path, or save the file as UTF-8.") from None
    if len(text) > MAX_SAVED_BYTES:
        raise InputError(f"{path}: over the limit of {MAX_SAVED_BYTES // MiB} MiB for such a file. Check the path.")
    return text
