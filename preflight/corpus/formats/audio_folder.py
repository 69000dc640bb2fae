"""Folders of audio files, with the transcripts that lie beside them."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from preflight.corpus.fields import AUDIO_COLUMNS, NO_TEXT, Fields, first_of
from preflight.corpus.formats import kaldi
from preflight.corpus.formats.headers import Clip, clip_tasks, find_audio
from preflight.corpus.hf_tokenizers import first_line
from preflight.corpus.inputs import Input
from preflight.corpus.lines import LineFile
from preflight.corpus.tables import SAMPLE_ROWS, Table
from preflight.corpus.workers import Task
from preflight.errors import InputError
from preflight.extras import import_extra
from preflight.files import read_text

# The last four are beyond soundfile. They are listed so that they are an error, not silently left out.
SUFFIXES = tuple(f".{name}" for name in "wav flac mp3 ogg opus aif aiff au caf sph w64 m4a aac wma webm".split())
METADATA = {f"metadata.{suffix}" for suffix in ("csv", "tsv", "jsonl", "parquet")}
_BESIDE = (".txt", ".lab", ".normalized.txt", ".TXT")
_MAY_HOLD_TEXT = re.compile(
    r"(?!readme|licen[cs]e).*\.(txt|csv|tsv|jsonl?|parquet|xlsx|stm|trn|srt|vtt|textgrid)", re.I
)
_ADVICE = "Convert or remove the file, or scan a manifest that has the durations."

Transcripts = dict[str, str | None]  # by path


def recognises(given: Input) -> bool:
    return given.is_folder and any(_is_audio(name) for _, names in _walk(given.path) for name in names)


def tasks(given: Input) -> Iterator[Task]:
    if given.fields.duration:
        raise InputError(f"{given.name}: its lengths come from the audio. For --duration-field, name the table itself.")
    clips = list(_clips(given.path, given.fields))
    if given.fields.text != NO_TEXT and all(clip.text is None for clip in clips):
        unread = (os.path.join(at, name) for at, names in _walk(given.path) for name in names if _is_unread(name))
        if path := next(unread, None):
            raise InputError(
                f"{given.name}: no clip has a transcript, and {path} may hold them. Scan that file if it is a table, "
                f"or write a metadata.csv with file_name and text. For a model without text, add --text-field none."
            )
    yield from clip_tasks(given.path, clips, _ADVICE)


def _is_unread(name: str) -> bool:
    return name.lower() not in METADATA and _MAY_HOLD_TEXT.fullmatch(name) is not None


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


def _clips(top: str, fields: Fields) -> Iterator[Clip]:
    listed: Transcripts = {}
    for folder, names in _walk(top):
        present, prefix = set(names), os.path.relpath(folder, top)
        for name in (name for name in names if name.lower() in METADATA):
            listed |= _metadata(os.path.join(folder, name), fields)
        chapters = (kaldi.rows(os.path.join(folder, name)) for name in names if name.endswith(".trans.txt"))
        by_stem = {key: text for _, key, text in chain.from_iterable(chapters)}  # as in LibriSpeech
        for name in filter(_is_audio, names):
            path, stem = os.path.join(folder, name), name.rpartition(".")[0]
            text = listed.pop(os.path.normpath(path), None) if listed else None
            beside = next((stem + suffix for suffix in _BESIDE if stem + suffix in present), None)
            if text is None and fields.text != NO_TEXT:
                text = " ".join(read_text(os.path.join(folder, beside)).split()) if beside else by_stem.get(stem)
            yield Clip(name if prefix == "." else os.path.join(prefix, name), text, path, top)
    if listed:
        raise InputError(f"{top}: its metadata names {next(iter(listed))}, which is not there. Remove that row.")


def _metadata(path: str, fields: Fields) -> Transcripts:
    """The table of a Hugging Face audio folder or of LJSpeech: a file's name and its text."""
    folder, transcripts = os.path.dirname(path), {}
    for place, name, text in _parquet_rows(path, fields) if path.endswith(".parquet") else _text_rows(path, fields):
        if not (name and isinstance(name, str) and isinstance(text, str | None)):
            raise InputError(f"{path}, {place}: expected a file_name and its text. Repair or remove it.")
        found = find_audio(folder, name)
        transcripts[os.path.normpath(os.path.join(folder, name) if found == name else found)] = text
    return transcripts


def _text_rows(path: str, fields: Fields) -> Iterator[tuple[str, object, object]]:
    with LineFile(path) as file:
        table = Table.of(file, fields) or Table((), [])
        if not table.names and first_of(AUDIO_COLUMNS, file.head.decode(errors="replace").split()[:1]):
            return  # only names
        audio, text = _columns(path, table.names, table.sample, fields)
        for rows in table.all_rows(file, [audio, text] if text else [audio]):
            texts = rows.columns[text] if text else [None] * len(rows.lines)
            yield from zip(map("line {}".format, rows.lines), rows.columns[audio], texts)


def _parquet_rows(path: str, fields: Fields) -> Iterator[tuple[str, object, object]]:
    parquet = import_extra("pyarrow.parquet", "datasets", f"Reading {path}")
    try:
        table = parquet.read_table(path)
    except (ValueError, OSError) as error:
        raise InputError(f"{path}: cannot be read ({first_line(error)}). Copy or write it again.") from None
    audio, text = _columns(path, table.column_names, table.slice(0, SAMPLE_ROWS).to_pylist(), fields)
    texts = table[text].to_pylist() if text else [None] * len(table)
    return zip(map("row {}".format, range(len(table))), table[audio].to_pylist(), texts)


def _columns(
    path: str, names: Sequence[str], sample: Sequence[Mapping[str, Any]], fields: Fields
) -> tuple[str, str | None]:
    if (audio := first_of(("file_name", *AUDIO_COLUMNS), names)) is None:
        raise InputError(f"{path}, line 1: expected a header with file_name. Give the column of files that name.")
    return audio, fields.text_column(path, names, sample)
