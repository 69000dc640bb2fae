"""Parquet files and saved Hugging Face datasets. Only the columns needed are read, and ``datasets`` is not."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from preflight.corpus.columns import Chunk
from preflight.corpus.formats.layout import Layout, ModelInput
from preflight.corpus.manifests import RECORDS_PER_CHUNK, Place
from preflight.corpus.tokenizers import Tokenizer
from preflight.corpus.workers import Task
from preflight.errors import InputError
from preflight.extras import import_extra
from preflight.files import read_text

HEAVY_ROWS = 64  # at a time, where each holds audio or features
_SPLIT = re.compile(r"(?<![a-z])(train|validation|valid|dev|test)(?![a-z])")


def files_of(path: str) -> list[str]:
    """The Parquet or Arrow files that this path stands for, if any."""
    if not os.path.isdir(path):
        return [path] if path.lower().endswith((".parquet", ".arrow")) and os.path.isfile(path) else []
    folder = Path(path)
    if (folder / "dataset_dict.json").is_file():
        splits = ", ".join(sorted(str(part) for part in folder.iterdir() if part.is_dir()))
        raise InputError(f"{path}: it holds several splits. Name one, and another with --dev: {splits}")
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        try:
            return [
                str(folder / part["filename"]) for part in json.loads(read_text(folder / "state.json"))["_data_files"]
            ]
        except (json.JSONDecodeError, KeyError, TypeError):
            raise InputError(f"{path}: its state.json is damaged. Write it again with save_to_disk.") from None
    files = sorted(file for pattern in ("*.parquet", "data/*.parquet") for file in folder.glob(pattern))
    if len(splits_found := {match[1] for file in files if (match := _SPLIT.search(file.name))}) > 1:
        named = " and ".join(sorted(splits_found))
        raise InputError(f"{path}: it mixes {named}. Name the files of one split, such as train-*.parquet.")
    return [str(file) for file in files if file.name != "metadata.parquet"]


def file_tasks(paths: list[str]) -> Iterator[Task]:
    pyarrow = import_extra("pyarrow", "datasets", "Reading Parquet or a saved dataset")
    done = 0
    for path in paths:
        try:
            layout, batches = _open(pyarrow, path)
            for task in batch_tasks(layout, batches, done):
                done += task.data[1].num_rows
                yield task
        except (pyarrow.ArrowException, OSError) as error:
            raise InputError(
                f"{path}: cannot be read ({str(error).splitlines()[0]}). Copy or write it again."
            ) from None


def layout_of(name: str, schema: Any, model_input: ModelInput | None = None, folder: str = "") -> Layout:
    lists = {field.name: hasattr(getattr(field.type, "storage_type", field.type), "value_field") for field in schema}
    return Layout.of(name, lists, model_input, folder)


def rows_at_a_time(layout: Layout) -> int:
    return RECORDS_PER_CHUNK if layout.kind == "seconds" else HEAVY_ROWS


def batch_tasks(layout: Layout, batches: Iterable[Any], first_row: int = 0) -> Iterator[Task]:
    for batch in batches:
        yield Task(_convert, (layout, batch, first_row), Place(layout.name), run_here=True)
        first_row += batch.num_rows


def _open(pyarrow: Any, path: str) -> tuple[Layout, Iterable[Any]]:
    folder = os.path.dirname(path)
    if path.lower().endswith(".arrow"):
        stream = pyarrow.ipc.open_stream(pyarrow.memory_map(path))
        return layout_of(path, stream.schema, folder=folder), stream
    from pyarrow import parquet

    file = parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
    layout = layout_of(path, file.schema_arrow, folder=folder)
    return layout, file.iter_batches(rows_at_a_time(layout), columns=layout.columns)


def _convert(data: tuple[Layout, Any, int], tokenizer: Tokenizer) -> list[Chunk]:
    layout, batch, first_row = data
    values = {name: batch.column(name).to_pylist() for name in layout.columns if name != layout.length}
    column = batch.column(layout.length)
    parts = getattr(column, "chunks", [column])
    values[layout.length] = [value for part in parts for value in _lengths(layout, getattr(part, "storage", part))]
    return [layout.chunk(values, first_row, tokenizer)]


def _lengths(layout: Layout, column: Any) -> list[Any]:
    """What :meth:`Layout.chunk` measures, without copying any audio into Python."""
    import pyarrow

    if layout.kind == "input":
        return _list_lengths(column)
    if layout.kind == "seconds" or not pyarrow.types.is_struct(column.type):
        # A float32 is read as it was written: 12.3, not 12.300000190734863.
        is_narrow = pyarrow.types.is_float32(column.type)
        return (column.cast(pyarrow.string()).cast(pyarrow.float64()) if is_narrow else column).to_pylist()
    fields = {field.name: values for field, values in zip(column.type, column.flatten())}
    parts = {name: fields[name].to_pylist() for name in ("path", "sampling_rate") if name in fields}
    if "array" in fields:
        parts["array"] = _list_lengths(fields["array"])
    if "bytes" in fields:
        parts["bytes"] = [pyarrow.BufferReader(v.as_buffer()) if v.is_valid else None for v in fields["bytes"]]
    rows = [{name: values[row] for name, values in parts.items()} for row in range(len(column))]
    return [row if is_valid else None for row, is_valid in zip(rows, column.is_valid().to_pylist())]


def _list_lengths(column: Any) -> list[int | None]:
    from pyarrow import compute

    return compute.list_value_length(column).to_pylist()
