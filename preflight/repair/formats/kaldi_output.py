"""Writing a repaired Kaldi folder and its set-aside one, with every table in step."""

import operator
import os
import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from isal import isal_zlib

from preflight.errors import InputError
from preflight.repair.cuts import Item
from preflight.repair.fields import Undividable, speech_parts
from preflight.repair.formats.clips import is_whole, note_of
from preflight.repair.formats.kaldi import MATRICES, MATRIX, PARENTS, REASONS, KaldiFolder, frame_range, read_lines
from preflight.repair.tables import Repairs

_RECEIPT = ".preflight"  # a checksum for each file, which shows that a folder is an earlier output and nothing more


def output_folders(output: str, inputs: Iterable[str]) -> tuple[str, str]:
    """The two folders to write, once it is certain that replacing them would lose nothing."""
    output = os.path.normpath(output)
    if not os.path.isdir(parent := os.path.dirname(output) or "."):
        raise InputError(f"{output}: the folder {parent} does not exist. Create it, or choose another path.")
    paths = output, f"{output}.set-aside"
    for path in map(Path, paths):
        if any(Path(other).resolve().is_relative_to(path.resolve()) for other in inputs):
            raise InputError(f"{path}: this is an input, which is never overwritten. Choose another name for -o.")
        if path.exists() and not path.is_dir():
            raise InputError(f"{path}: this is a file, and a Kaldi folder is fixed into a folder. Choose another -o.")
        receipt = (path / _RECEIPT).read_bytes().splitlines() if (path / _RECEIPT).is_file() else []
        for file in _files(path):
            if not receipt or _checksum(path, file) not in receipt:
                raise InputError(
                    f"{path}: it holds {file.name}, which fix did not write. Remove it, or choose another -o."
                )
    if os.path.realpath(paths[0]) == os.path.realpath(paths[1]):
        raise InputError(f"{paths[1]}: this is a link to the output. Remove it, or choose another name for -o.")
    return paths


class _Side:
    """One of the two folders: the utterances that it has unchanged, and those made in place of others."""

    def __init__(
        self, source: KaldiFolder, made: dict[int, list[Item]], has_the_rest: bool, draft: Path, target: str
    ) -> None:
        self.source, self.has_the_rest, self.draft, self.target = source, has_the_rest, draft, target
        self.speakers: dict[bytes, list[bytes]] = defaultdict(list)
        self.made = {source.keys[row].encode(): items for row, items in made.items()}
        self.items = [item for items in made.values() for item in items]
        rest = [name for row, name in enumerate(source.recordings) if row not in made] if has_the_rest else []
        self.recordings = {name.encode() for name in {*rest, *[item["recording"]["id"] for item in self.items]}}
        self._whole = {item["id"].encode() for item in self.items if is_whole(item)}

    def utterance_lines(self, name: str, keys: list[bytes], lines: list[bytes]) -> list[bytes]:
        output: list[bytes] = []
        done, waiting = 0, dict(self.made)

        def new_lines(key: bytes) -> list[bytes]:
            items = [item for item in waiting.pop(key, ()) if not is_whole(item)]
            return [_line(item["id"], value) for item in items for value in self._values(name, item)]

        for place in [place for place, key in enumerate(keys) if key in self.made]:  # a CTM has many lines for a key
            output += lines[done:place] if self.has_the_rest else []
            output += [lines[place]] if keys[place] in self._whole else new_lines(keys[place])
            done = place + 1
        output += lines[done:] if self.has_the_rest else []
        return output + [line for key in list(waiting) for line in new_lines(key)]  # merged with one that has a line

    def _values(self, name: str, item: Item) -> list[object]:
        row, start, seconds = item["row"], item["start"], item["duration"]
        if name == "segments":
            channel = row.get("segments", "").split()[3:]
            return [" ".join([item["recording"]["id"], _number(start), _number(start + seconds), *channel])]
        if name == "utt2dur":
            return [_number(seconds)]
        if name != "ctm" and name not in row:  # only another member of a merged cut had a line
            return []
        if name == "utt2num_frames" or name in MATRICES:
            first, end = frame_range(item, self.source.frame_shift)
            return [_rows_of(row[name], first, end) if name in MATRICES else end - first]
        supervision = item["supervisions"][0] if item["supervisions"] else {}
        if name == "ctm":
            words = supervision.get("alignment", {}).get("ctm", ())
            return [
                f"{channel} {_number(at - start)} {_number(length)} {word} {more}"
                for word, at, length, channel, more in words
            ]
        fields = {self.source.text_file: supervision.get("text") or "", **supervision.get("custom", {})}
        if name == "utt2spk":
            return [row[name]]
        if name not in fields:  # Kaldi needs a line for each utterance, so a dropped text is empty and a label stays
            return ["" if speech_parts(name, row[name], row.get(self.source.text_file, "")) else row[name]]
        return [fields[name].value if isinstance(fields[name], Undividable) else fields[name]]

    def note_lines(self) -> dict[str, list[bytes]]:
        notes = [(item["id"], note_of(item)) for item in self.items]
        earlier = read_lines(self.source.path(PARENTS)) if self.has_the_rest and self.source.has(PARENTS) else ()
        parents = [line for line in earlier if _key(line) not in self.made]
        parents += [_line(key, " ".join(note["parents"])) for key, note in notes if "parents" in note]
        if self.has_the_rest:
            return {PARENTS: parents}
        reasons = [_line(key, " ".join(f"{note['reason']} {note['detail']}".split())) for key, note in notes]
        return {PARENTS: parents, REASONS: reasons}

    def write(self, name: str, lines: list[bytes], sort: bool) -> None:
        if sort:  # by bytes, as Kaldi requires; the lines of one key stay in their order
            lines.sort(key=_key if name == "ctm" or self.source.kinds.get(name) == "several_lines" else None)
        with self.create(name) as file:
            file.write(b"\n".join([*lines, b""]))

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        with open(self.draft / name, "wb") as file:
            if os.path.isfile(earlier := os.path.join(self.target, name)):
                shutil.copymode(earlier, self.draft / name)
            yield file
            file.flush()
            os.fsync(file.fileno())


def write_folders(source: KaldiFolder, repairs: Repairs, paths: tuple[str, str]) -> None:
    """Both are on disk before either takes its name, and the output takes its name last."""
    with _draft(paths[0]) as kept, _draft(paths[1]) as aside:
        sides = _Side(source, repairs.kept, True, kept, paths[0]), _Side(source, repairs.aside, False, aside, paths[1])
        # The tables of speakers follow from utt2spk, so they come last.
        for name, kind in sorted(source.kinds.items(), key=lambda pair: pair[1] == "speaker"):
            if kind == "other" or (kind == "speaker" and not source.has("utt2spk")):
                for side in sides:
                    with open(source.path(name), "rb") as original, side.create(name) as file:
                        shutil.copyfileobj(original, file)
            elif name not in (PARENTS, REASONS):
                _write_table(name, kind, list(read_lines(source.path(name))), sides)
        split = [side for side in sides if not all(map(is_whole, side.items))]
        if split and source.has("wav.scp") and not source.has("segments"):
            whole = [_line(key, f"{key} 0 {_number(end)}") for key, end in zip(source.keys, source.seconds.tolist())]
            _write_table("segments", "utterance", whole, split)
        for side in sides:
            for name, lines in side.note_lines().items():
                side.write(name, lines, sort=True)
            if os.path.isdir(source.path("conf")):
                shutil.copytree(source.path("conf"), side.draft / "conf", ignore_dangling_symlinks=True)
            side.write(_RECEIPT, [_checksum(side.draft, file) for file in _files(side.draft)], sort=True)
        if source.current_stamp() != source.stamp:
            raise InputError(f"{source.name}: it changed while being read. Run again once it is complete.")


def _write_table(name: str, kind: str, lines: list[bytes], sides: Sequence[_Side]) -> None:
    keys = [line.split(None, 1)[0] for line in lines]
    for side in sides:
        if name == "spk2utt":
            output = [b" ".join([speaker, *own]) for speaker, own in side.speakers.items()]
        elif kind in ("recording", "speaker"):
            used = side.recordings if kind == "recording" else side.speakers
            output = [line for key, line in zip(keys, lines) if key in used]
        else:
            output = side.utterance_lines(name, keys, lines)
        side.write(name, output, sort=all(map(operator.le, keys, islice(keys, 1, None))))
        for fields in map(bytes.split, output) if name == "utt2spk" else ():
            side.speakers[fields[-1]].append(fields[0])


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if (path.is_symlink() or not path.is_dir()) and path.name != _RECEIPT]


def _checksum(folder: Path, file: Path) -> bytes:
    content = file.read_bytes() if file.is_file() and not file.is_symlink() else b"a link"
    return b"%s %d %08x" % (bytes(file.relative_to(folder)), len(content), isal_zlib.crc32(content))


@contextmanager
def _draft(path: str) -> Iterator[Path]:
    """Yield a folder that takes the place of ``path`` only once the block has finished."""
    target = Path(path).resolve()
    draft, earlier = (target.with_name(f".{uuid.uuid4().hex}.part") for _ in range(2))
    try:
        draft.mkdir()
        if target.exists():
            shutil.copymode(target, draft)
        yield draft
        if target.exists():
            target.rename(earlier)
        draft.rename(target)
    except OSError as error:
        raise InputError(f"{path}: cannot write: {error.strerror or error}. Free space or pick another path.") from None
    finally:
        if earlier.exists() and not target.exists():
            earlier.rename(target)
        for folder in (draft, earlier):
            shutil.rmtree(folder, ignore_errors=True)


def _key(line: bytes) -> bytes:
    return line.split(None, 1)[0]


def _line(key: str, value: object) -> bytes:
    return f"{key} {value}".rstrip().encode(errors="surrogateescape")


def _number(value: float) -> str:
    return f"{value:.8f}".rstrip("0").rstrip(".")


def _rows_of(matrix: str, first: int, end: int) -> str:
    """In Kaldi's notation for a range, which includes its last row. The matrix may be a range already."""
    place, offset, _, columns = MATRIX.fullmatch(matrix).groups("")  # type: ignore[union-attr]
    return f"{place}[{int(offset or 0) + first}:{int(offset or 0) + end - 1}{columns}]"
