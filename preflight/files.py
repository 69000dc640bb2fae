"""Writing files whole or not at all, and reading back the versioned ones."""

import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

from preflight.errors import InputError
from preflight.migrations import FORMAT_VERSION, migrate
from preflight.units import MiB

PathLike = str | os.PathLike[str]
Value = TypeVar("Value")

MAX_SAVED_BYTES = 64 * MiB


class Unsaved:
    """A field that stays in this process: it is not saved, pickled or compared."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self)

    def __hash__(self) -> int:
        return 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


@contextmanager
def write_atomically(path: PathLike) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of ``path`` only once the block has finished."""
    target = Path(path).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        if target.exists() and not target.is_file():
            raise InputError(f"{path}: cannot write here, it is not a regular file. Choose another path.")
        # A draft is as private as the file that it replaces, from its first byte.
        old = target.stat() if target.exists() else None
        with open(draft, "xb", opener=partial(os.open, mode=0o600 if old else 0o666)) as file:
            if old is not None:
                _copy_access(old, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise InputError(f"{path}: cannot write: {error.strerror or error}. Free space or pick another path.") from None
    finally:
        if draft.exists():
            draft.unlink()


def _copy_access(old: os.stat_result, draft: Path) -> None:
    mode = stat.S_IMODE(old.st_mode)
    if draft.stat().st_gid != old.st_gid:
        with suppress(PermissionError):
            os.chown(draft, -1, old.st_gid)
    draft.chmod(mode if draft.stat().st_gid == old.st_gid else mode & ~stat.S_IRWXG)  # another group gets no rights


def save(path: PathLike, kind: str, value: msgspec.Struct) -> None:
    with write_atomically(path) as file:
        file.write(f"{dumps(kind, value)}\n".encode())


def dumps(kind: str, value: msgspec.Struct) -> str:
    document = {"format": f"preflight-{kind}", "version": FORMAT_VERSION, kind: value}
    return msgspec.json.format(msgspec.json.encode(document, enc_hook=lambda unsaved: None), indent=1).decode()


def load(path: PathLike, kind: str, value_type: type[Value]) -> Value:
    return loads(read_text(path), kind, value_type, path)


def loads(text: str, kind: str, value_type: type[Value], path: PathLike) -> Value:
    again = f"Write one with: preflight scan ... --save-{kind} FILE"
    try:
        document = msgspec.json.decode(text)
        found = document.get("format") if isinstance(document, dict) else None
        if found != f"preflight-{kind}":
            other = f"a saved {found[10:]}, " if found in ("preflight-plan", "preflight-profile") else ""
            raise InputError(f"{path}: {other}not a preflight {kind}. {again}")
        if (version := document.get("version")) not in range(1, FORMAT_VERSION + 1):
            raise InputError(
                f"{path}: format version {version!r}, and this release reads up to version {FORMAT_VERSION}. "
                "Upgrade lhotse-preflight."
            )
        current = migrate(kind, version, document.get(kind))
        return msgspec.convert(current, value_type, dec_hook=lambda unsaved, _: unsaved())
    except (msgspec.MsgspecError, RecursionError, KeyError, TypeError, AttributeError) as error:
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
