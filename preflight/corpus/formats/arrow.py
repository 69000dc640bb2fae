"""Parquet files and saved Hugging Face datasets. Only the columns needed are read, and ``datasets`` is not."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from preflight.corpus.columns import Chunk
from preflight.corpus.fields import Fields
from preflight.corpus.formats.layout import Layout, ModelInput
from preflight.corpus.hf_tokenizers import first_line
from preflight.corpus.inputs import Input
from preflight.corpus.manifests import RECORDS_PER_CHUNK, Place
from preflight.corpus.tokens import Tokenizer
from preflight.corpus.workers import Task
from preflight.errors import InputError
from preflight.extras import import_extra
from preflight.files import read_text

if TYPE_CHECKING:
    import pyarrow

HEAVY_ROWS = 64  # at a time, where each holds audio or features
_SPLIT = re.compile(r"(?<![a-z])(train|validation|valid|dev|test)(?![a-z])")


def recognises(given: Input) -> bool:
    return bool(_files_of(given.path))


def _files_of(path: str) -> list[str]:
    """The Parquet or Arrow files that this path stands for, if any."""
    if not os.path.isdir(path):
        return [path] if path.lower().endswith((".parquet", ".arrow")) and os.path.isfile(path) else []
    folder = Path(path)
    if (folder / "dataset_dict.json").is_file():
        splits = ", ".join(sorted(str(part) for part in folder.iterdir() if part.is_dir()))
        raise InputError(f"{path}: it holds several splits. Name one, and another with --dev: {splits}")
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        try:
            state = json.loads(read_text(folder / "state.json"))
            return [str(folder / part["filename"]) for part in state["_data_files"]]
        except (json.JSONDecodeError, KeyError, TypeError):
            raise InputError(f"{path}: its state.json is damaged. Write it again with save_to_disk.") from None
    files = sorted(file for pattern in ("*.parquet", "data/*.parquet") for file in folder.glob(pattern))
    if len(splits_found := {match[1] for file in files if (match := _SPLIT.search(file.name))}) > 1:
        named = " and ".join(sorted(splits_found))
        raise InputError(f"{path}: it mixes {named}. Name the files of one split, such as train-*.parquet.")
    return [str(file) for file in files if file.name != "metadata.parquet"]


def tasks(given: Input) -> Iterator[Task]:
    errors = import_extra("pyarrow", "datasets", "Reading Parquet or a saved dataset").ArrowException, OSError
    done = 0
    for path in _files_of(given.path):
        try:
            for task in batch_tasks(*_open(path, given.fields), done):
                done += task.data.num_rows
                yield task
        except errors as error:
            raise InputError(f"{path}: cannot be read ({first_line(error)}). Copy or write it again.") from None


def layout_of(
    name: str,
    schema: pyarrow.Schema,
    model_input: ModelInput | None = None,
    folder: str = "",
    fields: Fields = Fields(),  # noqa: B008
    batches: Callable[[list[str]], Iterable[pyarrow.RecordBatch]] = lambda names: (),
) -> Layout:
    """``batches`` gives the named columns, for a look at their first rows."""
    lists = {field.name: hasattr(getattr(field.type, "storage_type", field.type), "value_field") for field in schema}
    strings = [field.name for field in schema if re.fullmatch(r"[\w<: ]*string\w*>?", str(field.type))]
    first = next(iter(batches(strings)), None) if strings else None
    sample = [] if first is None else first.slice(0, HEAVY_ROWS).to_pylist()
    return Layout.of(name, lists, model_input, folder, fields, sample)


def rows_at_a_time(layout: Layout) -> int:
    return RECORDS_PER_CHUNK if layout.kind == "seconds" else HEAVY_ROWS


def batch_tasks(layout: Layout, batches: Iterable[pyarrow.RecordBatch], first_row: int = 0) -> Iterator[Task]:
    for batch in batches:
        yield Task(partial(_convert, layout, first_row), batch, Place(layout.name), run_here=True)
        first_row += batch.num_rows


def _open(path: str, fields: Fields) -> tuple[Layout, Iterable[pyarrow.RecordBatch]]:
    import pyarrow.parquet

    folder = os.path.dirname(path)
    if path.lower().endswith(".arrow"):
        table = pyarrow.ipc.open_stream(pyarrow.memory_map(path)).read_all()  # mapped, not copied
        layout = layout_of(path, table.schema, None, folder, fields, lambda names: [table.select(names)])
        return layout, table.select(layout.columns).to_batches(RECORDS_PER_CHUNK)
    file = pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
    layout = layout_of(path, file.schema_arrow, None, folder, fields, lambda names: file.iter_batches(64, None, names))
    return layout, file.iter_batches(rows_at_a_time(layout), columns=layout.columns)


def _convert(layout: Layout, first_row: int, batch: pyarrow.RecordBatch, tokenizer: Tokenizer) -> list[Chunk]:
    values = {name: batch.column(name).to_pylist() for name in layout.columns if name != layout.length}
    column = batch.column(layout.length)
    parts = getattr(column, "chunks", [column])
    values[layout.length] = [value for part in parts for value in _lengths(layout, getattr(part, "storage", part))]
    return [layout.chunk(values, first_row, tokenizer)]


def _lengths(layout: Layout, column: pyarrow.Array) -> list[object]:
    """What :meth:`Layout.chunk` measures, without copying any audio into Python."""
    import pyarrow.compute

    if layout.kind == "input":
        return pyarrow.compute.list_value_length(column).to_pylist()
    if layout.kind == "padded":
        return [_Bands(row.values) if row.is_valid else None for row in column]
    if layout.kind == "seconds" or not pyarrow.types.is_struct(column.type):
        # A float32 is read as it was written: 12.3, not 12.300000190734863.
        is_narrow = pyarrow.types.is_float32(column.type)
        return (column.cast(pyarrow.string()).cast(pyarrow.float64()) if is_narrow else column).to_pylist()
    fields = {field.name: values for field, values in zip(column.type, column.flatten())}
    parts = {name: fields[name].to_pylist() for name in ("path", "sampling_rate") if name in fields}
    if "array" in fields:
        parts["array"] = pyarrow.compute.list_value_length(fields["array"]).to_pylist()
    if "bytes" in fields:
        parts["bytes"] = [pyarrow.BufferReader(v.as_buffer()) if v.is_valid else None for v in fields["bytes"]]
    rows = [{name: values[row] for name, values in parts.items()} for row in range(len(column))]
    return [row if is_valid else None for row, is_valid in zip(rows, column.is_valid().to_pylist())]


class _Bands:
    """One row's features, of which only the bands that are asked for become arrays."""

    def __init__(self, bands: pyarrow.Array) -> None:
        self._bands = bands

    def __len__(self) -> int:
        return len(self._bands)

    def __getitem__(self, band: int) -> object:
        return self._bands[band].values.to_numpy(zero_copy_only=False)
