"""A Hugging Face ``Dataset`` as cuts. Its rows have no offsets, so each new row gets its own audio, without loss."""

from __future__ import annotations

import hashlib
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec import Struct

from preflight.corpus.fields import AUDIO_COLUMNS, first_of
from preflight.corpus.formats.datasets import DatasetRows, is_table
from preflight.corpus.formats.headers import read_header
from preflight.corpus.scanner import scan
from preflight.corpus.tokenizers import Tokenizer
from preflight.errors import InputError
from preflight.repair.audio import Audio, read_file
from preflight.repair.cuts import Fault, Item, RawCut
from preflight.repair.formats.clips import ID_KEYS, clip_cut, clip_fields, is_whole, note_of
from preflight.repair.ledger import FixResult
from preflight.repair.neighbours import places_of
from preflight.repair.survey import Measures
from preflight.repair.tables import Repairs

if TYPE_CHECKING:
    from datasets import Dataset

# Rows are neighbours only where these columns say which recording they were taken from, and when.
RECORDING_COLUMNS = ("recording_id", "meeting_id", "talk_id", "video_id", "episode_id", "file_id", "audio_id")
START_COLUMNS, END_COLUMNS = ("start", "start_time", "begin_time"), ("end", "end_time", "stop")
REASON_COLUMNS = {"preflight_reason": "reason", "preflight_detail": "detail"}
LENGTH_TOLERANCE_SECONDS = 0.05  # between a row's duration and its audio
_PREPARED = ("input_values", "input_features")
_ROWS_AT_A_TIME = 256


class FixedDataset(Struct, frozen=True):
    """What :func:`preflight.fix_dataset` made."""

    dataset: Dataset
    set_aside: Dataset  # with the columns preflight_reason and preflight_detail
    ledger: FixResult
    parents: dict[int, list[int]]  # for each new row of ``dataset``, the rows that it was made from


class DatasetTable:
    name = "the dataset"

    def __init__(self, dataset: Dataset, text_field: str | None, tokenizer: Tokenizer, progress: bool) -> None:
        DatasetRows(dataset)  # which refuses several splits
        if not is_table(dataset):
            raise InputError(f"Cannot fix a {type(dataset).__name__}. Pass a datasets.Dataset, without streaming=True.")
        if prepared := first_of(_PREPARED, dataset.column_names):
            raise InputError(f"The dataset already has {prepared}, which cannot be split. Fix it before its map().")
        self._original = dataset
        self._rows = rows = dataset.with_format("arrow")
        if earlier := [name for name in REASON_COLUMNS if name in rows.column_names]:
            self._rows = rows = rows.remove_columns(earlier)
        names = rows.column_names
        kinds = {name: type(feature).__name__ for name, feature in rows.features.items()}
        audio = [name for name in names if kinds[name] == "Audio" or "array" in _subfields(rows.features[name])]
        self._audio = first_of(AUDIO_COLUMNS, audio) or next(iter(audio), "")
        if not self._audio:
            column = first_of(AUDIO_COLUMNS, names) or "audio"
            raise InputError(
                f"The dataset has no audio column to hold the pieces. Use cast_column({column!r}, datasets.Audio())."
            )
        if not len(rows):
            raise InputError("The dataset has no rows. Check the step that made it.")
        unread = [name for name in names if name != self._audio and first_of((*AUDIO_COLUMNS, "labels"), [name])]
        measured = rows.remove_columns(unread)
        measured = measured if first_of(AUDIO_COLUMNS, [self._audio]) else measured.rename_column(self._audio, "audio")
        corpus = scan(measured, tokenizer=tokenizer, text_field=text_field, progress=progress)
        assert corpus.sources[0].columns is not None
        self._layout = corpus.sources[0].columns
        self._text = self._layout.text or ""
        self.seconds = corpus.seconds
        self.measures = Measures.of(corpus, [text or "" for text in self._column(self._text)] or [""] * len(rows))
        self._starts, self._recordings = self._whereabouts()
        self._id = first_of(ID_KEYS, names) or ""
        self._decoded = lru_cache(2)(self._decode)

    def places(self) -> np.ndarray:
        count = len(self._recordings)
        return places_of(range(count), self._recordings, self._starts[:count], self.seconds[:count])

    def cuts(self, wanted: Sequence[int]) -> Iterator[RawCut]:
        others = self._rows.remove_columns(self._audio) if self._rows.num_columns > 1 else None
        for first in range(0, len(wanted), _ROWS_AT_A_TIME):
            numbers = list(wanted[first : first + _ROWS_AT_A_TIME])
            yield from map(self._cut, numbers, others[numbers].to_pylist() if others else [{} for _ in numbers])

    def open_audio(self, cut: RawCut) -> Audio:
        return partial(_read_source, self._source(cut.item["row_number"]))

    def outputs(self, repairs: Repairs) -> FixedDataset:
        """Unchanged rows are not copied: the result picks them from the dataset that it was given."""
        import pyarrow

        order: list[int] = []
        made: list[tuple[Item, list[int]]] = []
        parents, done = {}, 0
        for row, items in repairs.kept.items():
            order += range(done, row)
            done = row + 1
            for item in items:
                parents[len(order)] = repairs.parents[row]
                order.append(len(self._rows) + len(made))
                made.append((item, repairs.parents[row]))
        kept = self._select([*order, *range(done, len(self._rows))], made) if repairs.kept else self._rows

        aside = [item for items in repairs.aside.values() for item in items]
        pieces = [(item, [item["row_number"]]) for item in aside if not is_whole(item)]
        numbers = iter(range(len(self._rows), len(self._rows) + len(pieces)))
        rest = self._select([item["row_number"] if is_whole(item) else next(numbers) for item in aside], pieces)
        for column, key in REASON_COLUMNS.items():
            rest = rest.add_column(column, pyarrow.array([note_of(item)[key] for item in aside], pyarrow.string()))
        return FixedDataset(self._formatted(kept), self._formatted(rest), repairs.result, parents)

    def _cut(self, row: int, values: Item) -> RawCut:
        cut_id = values[self._id] if isinstance(values.get(self._id), str) else f"row {row}"
        own = [self._id] if cut_id == values.get(self._id) else []
        own += [self._layout.length]
        recording = {"id": self._recordings[row] if self._recordings else row}
        seconds = float(self.seconds[row])
        cut = clip_cut(values, cut_id, recording, float(self._starts[row]), seconds, self._text, own)
        cut.item["row_number"] = row
        try:
            actual = read_header(_as_file(self._source(row)))[0]
            if abs(actual - seconds) > LENGTH_TOLERANCE_SECONDS:
                cut.obstacle = Fault("audio_unreadable", "other_length", seconds=actual)
        except ValueError as error:
            cut.obstacle = Fault("audio_unreadable", "error", error=str(error))
        return cut

    def _column(self, name: str | None) -> list[Any]:
        return self._rows.select_columns(name)[:].column(0).to_pylist() if name else []

    def _whereabouts(self) -> tuple[np.ndarray, list[Any]]:
        """Each row's start and recording, if its start and end are in seconds."""
        names = self._rows.column_names
        start, end, recording = (first_of(known, names) for known in (START_COLUMNS, END_COLUMNS, RECORDING_COLUMNS))
        try:
            starts, ends = (np.array(self._column(name), np.float64).round(6) for name in (start, end))
            if start and end and recording and np.median(np.abs(ends - starts - self.seconds)) < 0.05:
                return starts, self._column(recording)
        except (TypeError, ValueError):  # such as 00:01:02
            pass
        return np.zeros(len(self.seconds)), []

    def _stored(self, row: int) -> Any:
        return self._rows[row].column(self._audio)[0]

    def _source(self, row: int) -> str | bytes:
        """A path, or the content of an audio file."""
        stored = self._stored(row)
        if not stored.is_valid:
            return b""
        if "array" not in stored:
            return stored["bytes"].as_py() or stored["path"].as_py() or b""
        samples = np.array(stored["array"].as_py() or [], np.float64).T
        return _encode(samples, stored["sampling_rate"].as_py() or 16000, "DOUBLE")

    def _decode(self, row: int) -> tuple[np.ndarray, int, str]:
        import soundfile

        try:
            with soundfile.SoundFile(_as_file(self._source(row))) as file:
                subtype = file.subtype if file.subtype in ("PCM_16", "PCM_24", "PCM_32", "DOUBLE") else "FLOAT"
                kind = "int32" if subtype.startswith("PCM") else "float64" if subtype == "DOUBLE" else "float32"
                return file.read(dtype=kind), file.samplerate, subtype
        except RuntimeError as error:
            raise InputError(f"{self.name}, row {row}: its audio is damaged ({error}). Remove the row.") from None

    def _new_row(self, item: Item, parents: list[int]) -> Item:
        """A piece has its part of the parent's samples. Merged rows are laid end to end, with their pauses silent."""
        decoded = [self._decoded(row) for row in parents]
        first, rate, subtype = decoded[0]
        if any((own.shape[1:], *rest) != (first.shape[1:], rate, subtype) for own, *rest in decoded):
            raise InputError(f"{self.name}, rows {parents}: parts of one recording differ in their audio format.")
        begin = round((item["start"] - self._starts[parents[0]]) * rate)
        end = round((item["start"] + item["duration"] - self._starts[parents[0]]) * rate)
        samples = np.zeros((end - begin, *first.shape[1:]), first.dtype)
        for row, (own, _, _) in zip(parents, decoded):
            at = round((self._starts[row] - self._starts[parents[0]]) * rate) - begin
            part = own[max(-at, 0) : max(len(samples) - at, 0)]
            samples[max(at, 0) : max(at, 0) + len(part)] = part
        if "array" in self._stored(parents[0]):
            audio = {"array": samples.T.tolist(), "sampling_rate": rate}
        else:
            audio = {"bytes": _encode(samples, rate, subtype)}
        values = clip_fields(item, self._text) | {self._audio: audio}
        if self._layout.kind == "seconds":
            length = item["duration"] / self._layout.scale
            values[self._layout.length] = round(length) if isinstance(item["row"][self._layout.length], int) else length
        if self._id:
            values[self._id] = item["id"] if item["row_id"] == item["row"][self._id] else item["row"][self._id]
        return values

    def _select(self, order: list[int], made: Iterable[tuple[Item, list[int]]]) -> Dataset:
        """Rows of the dataset, and past its end the new ones. Those go to a file, since audio is large."""
        import datasets
        import pyarrow
        from datasets.fingerprint import get_temporary_cache_files_directory

        schema = self._rows.features.arrow_schema
        digest = hashlib.sha256(np.array(order, np.int64).tobytes() + self._rows._fingerprint.encode())
        path = os.path.join(get_temporary_cache_files_directory(), f"preflight-{os.urandom(8).hex()}.arrow")
        with pyarrow.OSFile(path, "wb") as file, pyarrow.ipc.new_stream(file, schema) as writer:
            for _, group in groupby(made, lambda pair: pair[1]):
                rows = [self._new_row(*pair) for pair in group]
                digest.update(ascii([{**row, self._audio: None} for row in rows]).encode())
                writer.write_table(pyarrow.Table.from_pylist(rows, schema))
        new = datasets.Dataset.from_file(path, self._rows.info.copy(), self._rows.split)
        if not order:  # select() would give a dataset to which no column can be added
            return new
        joined = datasets.concatenate_datasets([self._rows, new]) if len(new) else self._rows
        return joined.select(order, new_fingerprint=digest.hexdigest()[:16])  # so that a later map() finds its cache

    def _formatted(self, dataset: Dataset) -> Dataset:
        given = self._original.format
        columns = None if given["columns"] == self._original.column_names else given["columns"]
        return dataset.with_format(given["type"], columns, given["output_all_columns"], **given["format_kwargs"])


def _subfields(feature: object) -> Iterable[str]:
    return feature if isinstance(feature, dict) else ()


def _as_file(source: str | bytes) -> str | io.BytesIO:
    return io.BytesIO(source) if isinstance(source, bytes) else source


def _read_source(source: str | bytes, start: float, end: float, sampling_rate: int) -> np.ndarray:
    return read_file(_as_file(source), 0.0, None, start, end, sampling_rate)


def _encode(samples: np.ndarray, rate: int, subtype: str) -> bytes:
    import soundfile

    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format="WAV")
    return file.getvalue()
