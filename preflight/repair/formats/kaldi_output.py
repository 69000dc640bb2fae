"""Writing a repaired Kaldi folder and its set-aside one, with every table in step."""

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from preflight.errors import InputError
from preflight.repair.cuts import Item
from preflight.repair.fields import Undividable, speech_parts
from preflight.repair.formats.clips import is_whole, note_of
from preflight.repair.formats.kaldi import MATRICES, MATRIX, NOTE_FILES, KaldiFolder, frame_range, read_lines
from preflight.repair.tables import Repairs

_MARK = "utt2parents"  # written last, so it shows that a folder is an earlier output to which nothing has been added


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
        written = (path / _MARK).stat().st_ctime_ns if (path / _MARK).is_file() else -1
        if newer := next((entry for entry in path.rglob("*") if entry.lstat().st_ctime_ns > written), None):
            raise InputError(
                f"{path}: it holds {newer.name}, which fix did not write. Remove it, or choose another -o."
            )
    if os.path.realpath(paths[0]) == os.path.realpath(paths[1]):
        raise InputError(f"{paths[1]}: this is a link to the output. Remove it, or choose another name for -o.")
    return paths


class _Side:
    """One of the two folders: the utterances that it has unchanged, and those made in place of others."""

    def __init__(self, source: KaldiFolder, made: dict[int, list[Item]], has_the_rest: bool) -> None:
        self.source, self.has_the_rest = source, has_the_rest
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


def write_folders(source: KaldiFolder, repairs: Repairs, paths: tuple[str, str]) -> None:
    """Both are on disk before either takes its name, and the output takes its name last."""
    sides = _Side(source, repairs.kept, True), _Side(source, repairs.aside, False)
    with _draft(paths[0]) as kept, _draft(paths[1]) as aside:
        _write_tables(source, dict(zip((kept, aside), sides)), dict(zip((kept, aside), paths)))
        if source.current_stamp() != source.stamp:
            raise InputError(f"{source.name}: it changed while being read. Run again once it is complete.")


def _write_tables(source: KaldiFolder, sides: dict[Path, _Side], targets: dict[Path, str]) -> None:
    speakers: dict[Path, dict[bytes, list[bytes]]] = {folder: {} for folder in sides}

    def write(folder: Path, name: str, lines: list[bytes], is_sorted: bool) -> None:
        if is_sorted:  # by bytes, as Kaldi requires; the lines of one key stay in their order
            lines.sort(key=_key if name == "ctm" or source.kinds.get(name) == "several_lines" else None)
        with open(folder / name, "wb") as file:
            if os.path.isfile(earlier := os.path.join(targets[folder], name)):
                shutil.copymode(earlier, folder / name)
            file.write(b"\n".join([*lines, b""]))
            file.flush()
            os.fsync(file.fileno())

    def order(name: str) -> tuple[bool, bool]:
        return name == _MARK, source.kinds.get(name) == "speaker"

    kinds = source.kinds | dict.fromkeys(NOTE_FILES, "note")
    if not source.has("segments") and source.has("wav.scp"):
        kinds["segments"] = "utterance"
    for name in sorted(kinds, key=order):
        if kinds[name] == "other" or (kinds[name] == "speaker" and not source.has("utt2spk")):
            for folder in sides:
                shutil.copy(source.path(name), folder / name)
            continue
        lines = list(read_lines(source.path(name))) if source.has(name) else []
        if name == "segments" and not source.has(name):
            lines = [_line(key, f"{key} 0 {_number(s)}") for key, s in zip(source.keys, source.seconds.tolist())]
        keys = list(map(_key, lines))
        is_sorted = keys == sorted(keys)
        for folder, side in sides.items():
            if name == "segments" and not source.has(name) and all(map(is_whole, side.items)):
                continue
            if kinds[name] == "note":
                if name == _MARK and os.path.isdir(source.path("conf")):
                    shutil.copytree(source.path("conf"), folder / "conf", ignore_dangling_symlinks=True)
                if name == _MARK or not side.has_the_rest:
                    write(folder, name, _note_lines(name, side, keys, lines), True)
                continue
            if name == "spk2utt":
                output = [b" ".join([speaker, *own]) for speaker, own in speakers[folder].items()]
            elif kinds[name] in ("recording", "speaker"):
                used = side.recordings if kinds[name] == "recording" else speakers[folder]
                output = [line for key, line in zip(keys, lines) if key in used]
            else:
                output = side.utterance_lines(name, keys, lines)
            write(folder, name, output, is_sorted)
            for fields in map(bytes.split, output) if name == "utt2spk" else ():
                speakers[folder].setdefault(fields[-1], []).append(fields[0])


def _note_lines(name: str, side: _Side, keys: list[bytes], lines: list[bytes]) -> list[bytes]:
    notes = [(item["id"], note_of(item)) for item in side.items]
    if name != _MARK:
        return [_line(key, " ".join(f"{note['reason']} {note['detail']}".split())) for key, note in notes]
    earlier = [line for key, line in zip(keys, lines) if side.has_the_rest and key not in side.made]
    return earlier + [_line(key, " ".join(note["parents"])) for key, note in notes if "parents" in note]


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
