"""NeMo manifests. A piece is the same file with an ``offset`` and a ``duration``."""

import json
import math
import os
import re
from collections.abc import Iterable
from functools import cache, lru_cache, partial
from typing import Any

import msgspec
import numpy as np

from preflight.corpus.columns import clip_chunk
from preflight.corpus.decoding import decode_records, parse_line
from preflight.corpus.formats.nemo import text_key
from preflight.corpus.inputs import Input
from preflight.corpus.lines import BadLine, filled_lines
from preflight.corpus.tokenizers import Tokenizer
from preflight.errors import InputError
from preflight.repair.audio import Audio, read_file
from preflight.repair.cuts import NOTE_KEY, Fault, Item, RawCut, convert, to_json, without
from preflight.repair.fields import Undividable
from preflight.repair.formats.clips import ID_KEYS, clip_cut, clip_fields, is_whole, note_of
from preflight.repair.formats.ctm import timed_words
from preflight.repair.formats.cuts import CutLines
from preflight.repair.neighbours import places_of
from preflight.repair.survey import Measures

# Given a rate, NeMo's lhotse loader takes the file to be as long as the row, and shortens any row with an offset.
_RATE_KEYS = ("sampling_rate", "sample_rate")
_WORD_FILES = ("words_level_ctm_filepath", "ctm_filepath")  # of NeMo Forced Aligner, and of other tools
_TIMES_FILE = re.compile(r"(ctm|ass)_filepath$")
_FEATURES_FILE = re.compile(r"feature_file(name|path)?$")
_PATH = re.compile(rb'("\w*_file(?:name|path)?"\s*:\s*")(?![/~])((?:[^"\\]|\\.)+)"')
_TARRED = (
    "this manifest belongs to a tarred dataset, which pairs its rows with the files in the archives, so splitting or "
    "removing rows would break it. Fix the manifest that it was made from, and make the archives again."
)


class _Place(msgspec.Struct, gc=False):
    audio_filepath: str
    duration: float | None
    offset: float | None = None
    shard_id: object = None
    text_filepath: object = None
    skip: object = msgspec.field(default=False, name="_skipme")


@cache
def _row_type(key: str) -> type[Any]:
    text = ("text", str | None, msgspec.field(default=None, name=key))
    return msgspec.defstruct("Row", [text], bases=(_Place,), gc=False)


class NemoLines(CutLines):
    suffixes = (".json", ".jsonl", ".json.gz", ".jsonl.gz")

    def __init__(self, given: Input, output: str) -> None:
        first = (given.parts or [given])[0]
        self._folder, self._text_key = os.path.dirname(os.path.abspath(first.path)), text_key(first) or "no text"
        if "duration" not in first.start[1]:
            raise InputError(f"{first.name}: NeMo needs each length under duration, in seconds. Rename the key.")
        if any(os.path.dirname(part.path) != os.path.dirname(first.path) for part in given.parts):
            raise InputError(f"{given.name}: its shards lie in several folders. Fix one folder at a time.")
        self._is_moved = os.path.realpath(self._folder) != os.path.realpath(os.path.dirname(os.path.abspath(output)))

    def aside_suffix(self, suffix: str) -> str:
        return suffix

    def measure(self, data: bytes | memoryview, tokenizer: Tokenizer) -> tuple[Measures, int]:
        rows, lines = decode_records(data, _row_type(self._text_key))
        if rows and rows[0].shard_id is not None:
            raise BadLine(1, _TARRED)
        if elsewhere := [n for n, row in enumerate(rows) if row.text_filepath and row.text is None and not row.skip]:
            cause = f"its transcript is in another file. Put it under {self._text_key}."
            raise BadLine(list(filled_lines(data))[elsewhere[0]], cause)
        texts = [row.text or "" for row in rows]
        seconds = [math.nan if row.duration is None else row.duration for row in rows]
        chunk = clip_chunk([""] * len(rows), seconds, [row.text for row in rows], [0] * len(rows), tokenizer)
        return Measures.of(chunk, texts)._replace(is_frozen=np.array([bool(row.skip) for row in rows], bool)), lines

    def locate(self, lines: Iterable[tuple[int, bytes]]) -> np.ndarray:
        numbered = [(number, line) for number, line in lines if line.strip()]
        rows, _ = decode_records(b"\n".join([*[line for _, line in numbered], b""]) or b"\n", _Place)
        return places_of(
            [number for number, _ in numbered],
            [row.audio_filepath for row in rows],
            [row.offset or 0.0 for row in rows],
            [row.duration or 0.0 for row in rows],
        )

    def read(self, line: bytes, number: int) -> RawCut:
        row = parse_line(line, number)
        place = convert(row, _Place, number, row)
        id_key = _id_key(row)
        cut_id = row[id_key] if id_key else place.audio_filepath + (f"@{place.offset}" if place.offset else "")
        fields = {
            key: Undividable(value) if value and _FEATURES_FILE.match(key) else value for key, value in row.items()
        }
        if path := next((self._resolve(row[key]) for key in _WORD_FILES if isinstance(row.get(key), str)), None):
            timed = [word for words in timed_words(path).values() for word in words]
            fields.setdefault(
                "words", [{"word": word, "start": at, "end": at + length} for word, at, length, *_ in timed]
            )
        own = [
            "audio_filepath",
            "offset",
            "duration",
            "text_filepath",
            id_key,
            *_RATE_KEYS,
            *filter(_TIMES_FILE.search, row),
        ]
        seconds = math.nan if place.duration is None else place.duration
        cut = clip_cut(fields, cut_id, {"id": place.audio_filepath}, place.offset or 0.0, seconds, self._text_key, own)
        cut.item["row"], cut.obstacle = row, Fault("cannot_split") if place.skip else cut.obstacle
        return cut

    def write(self, item: Item) -> bytes:
        row = without(item["row"], NOTE_KEY)
        if not is_whole(item):
            made = clip_fields(item, self._text_key)
            made |= {"audio_filepath": row["audio_filepath"], "offset": item["start"], "duration": item["duration"]}
            made |= {key: row[key] for key, value in made.items() if isinstance(value, Undividable)}
            made |= {key: item["id"]} if (key := _id_key(row)) else {}
            row = {key: made[key] for key in ("audio_filepath", "offset", *row, *made) if key in made}
        return to_json(row | {NOTE_KEY: note_of(item)})

    def moved(self, lines: list[bytes]) -> list[bytes]:
        """NeMo looks for a relative path beside the manifest, so such paths become absolute in another folder."""
        if not self._is_moved or not _PATH.search(b"\n".join(lines)):
            return lines
        prefix = to_json(os.path.join(self._folder, ""))[1:-1]

        @lru_cache(1)
        def is_beside(quoted: bytes) -> bool:
            return os.path.isfile(os.path.join(self._folder, json.loads(b'"%s"' % quoted)))

        def absolute(match: re.Match[bytes]) -> bytes:
            return b'%s%s%s"' % (match[1], prefix, match[2]) if is_beside(match[2]) else match[0]

        return [_PATH.sub(absolute, line) for line in lines]

    def open_audio(self, cut: RawCut) -> Audio:
        return partial(read_file, self._resolve(cut.item["recording"]["id"]), cut.item["start"], None)

    def _resolve(self, path: str) -> str:
        beside = os.path.join(self._folder, path)
        return beside if os.path.isfile(beside) else os.path.expanduser(path)


def _id_key(row: Item) -> str:
    return next((key for key in ID_KEYS if isinstance(row.get(key), str)), "")
