"""Folders of audio files, with the transcripts that lie beside them."""

import csv
import io
import os
from collections.abc import Iterator
from itertools import chain

from preflight.corpus.decoding import parse_line
from preflight.corpus.formats import kaldi
from preflight.corpus.formats.headers import Clip, clip_tasks
from preflight.corpus.formats.layout import TEXT_COLUMNS, first_of
from preflight.corpus.inputs import Input
from preflight.corpus.lines import BadLine, LineFile
from preflight.corpus.workers import Task
from preflight.errors import InputError
from preflight.files import read_text

# The last four are beyond soundfile. They are listed so that they are an error, not silently left out.
SUFFIXES = tuple(f".{name}" for name in "wav flac mp3 ogg opus aif aiff au caf sph w64 m4a aac wma webm".split())
_ADVICE = "Convert or remove the file, or scan a manifest that has the durations."

Transcripts = dict[str, str | None]  # by path


def recognises(given: Input) -> bool:
    return given.is_folder and any(_is_audio(name) for _, names in _walk(given.path) for name in names)


def tasks(given: Input) -> Iterator[Task]:
    return clip_tasks(given.path, _clips(given.path), _ADVICE)


def _is_audio(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def _walk(top: str) -> Iterator[tuple[str, list[str]]]:
    """In order of name, through links, without hidden files."""

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename}: {error.strerror}. Check the folder's permissions.")

    seen = set()
    for folder, folders, names in os.walk(top, onerror=refuse, followlinks=True):
        is_new = (real := os.path.realpath(folder)) not in seen
        seen.add(real)
        folders[:] = sorted(name for name in folders if is_new and not name.startswith("."))
        yield folder, sorted(name for name in names if is_new and not name.startswith("."))


def _clips(top: str) -> Iterator[Clip]:
    listed: Transcripts = {}
    for folder, names in _walk(top):
        present, prefix = set(names), os.path.relpath(folder, top)
        for name in present & {"metadata.csv", "metadata.jsonl"}:
            listed |= _metadata(folder, name)
        chapters = (kaldi.rows(os.path.join(folder, name)) for name in names if name.endswith(".trans.txt"))
        by_stem = {key: text for _, key, text in chain.from_iterable(chapters)}  # as in LibriSpeech
        for name in filter(_is_audio, names):
            path, stem = os.path.join(folder, name), name.rpartition(".")[0]
            text = listed.pop(os.path.normpath(path), None) if listed else None
            beside = next((stem + suffix for suffix in (".txt", ".lab") if stem + suffix in present), None)
            if text is None:
                text = " ".join(read_text(os.path.join(folder, beside)).split()) if beside else by_stem.get(stem)
            yield Clip(name if prefix == "." else os.path.join(prefix, name), text, path, top)
    if listed:
        raise InputError(f"{top}: its metadata names {next(iter(listed))}, which is not there. Remove that row.")


def _metadata(folder: str, name: str) -> Transcripts:
    """The table of a Hugging Face audio folder: ``file_name`` and a column of text."""
    path = os.path.join(folder, name)
    transcripts: Transcripts = {}
    try:
        with LineFile(path) as file:
            content = file.text()
        lines = enumerate(content.encode().splitlines(), 1)
        json_rows = ((number, parse_line(line, number)) for number, line in lines if line.strip())
        for line, row in _csv_rows(content) if name.endswith(".csv") else json_rows:
            if not isinstance(row, dict) or not isinstance(row.get("file_name"), str):
                raise BadLine(line, "it has no file_name. Give each row one.")
            column = first_of(TEXT_COLUMNS, row)
            text = row[column] if column else None
            if not isinstance(text, str | None):
                raise BadLine(line, f"{column} is not text. Repair or remove the line.")
            transcripts[os.path.normpath(os.path.join(folder, row["file_name"]))] = text
    except BadLine as fault:
        raise fault.located(path) from None
    return transcripts


def _csv_rows(content: str) -> Iterator[tuple[int, object]]:
    reader = csv.DictReader(io.StringIO(content, newline=""), skipinitialspace=True, strict=True)
    try:
        if "file_name" not in [name.strip().lower() for name in reader.fieldnames or ()]:
            raise BadLine(1, "expected a header with file_name, separated by commas. Save it again as such a CSV.")
        for row in reader:
            if any(row.pop(None, ())):
                raise BadLine(reader.line_num, "more fields than the header has. Put quotes around text with commas.")
            if any(value and value.strip() for value in row.values()):
                yield reader.line_num, {key.strip().lower(): value and value.strip() for key, value in row.items()}
    except csv.Error as error:
        raise BadLine(reader.line_num + 1, f"not valid CSV ({error}). Repair the line.") from None
