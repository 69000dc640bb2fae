"""Dataset objects: Hugging Face's, streaming or not, and any other whose rows are dictionaries."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

from preflight.corpus.columns import Chunk
from preflight.corpus.fields import Fields
from preflight.corpus.formats import arrow
from preflight.corpus.formats.layout import Layout, ModelInput
from preflight.corpus.inputs import Input
from preflight.corpus.manifests import Place, batched
from preflight.corpus.tokens import Tokenizer
from preflight.corpus.workers import Task
from preflight.errors import InputError

SAMPLE_ROWS = 10_000

Row = Mapping[str, Any]


def is_dataset(source: object) -> bool:
    """By where its class comes from, so that neither library is imported."""
    if isinstance(source, list | tuple):
        return bool(source) and isinstance(source[0], Mapping)
    homes = [kind.__module__ for kind in type(source).__mro__]
    return isinstance(source, DatasetRows) or any(
        h.startswith(("datasets.", "torch.utils.data.dataset")) for h in homes
    )


def is_stream(dataset: object) -> bool:
    names = {kind.__name__ for kind in type(dataset).__mro__}
    return "IterableDataset" in names or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"))


def is_table(dataset: object) -> bool:
    return ("datasets.arrow_dataset", "Dataset") in [(kind.__module__, kind.__name__) for kind in type(dataset).__mro__]


@dataclass
class DatasetRows:
    """A dataset to scan. Of a stream, only the first ``sample_rows`` are read."""

    dataset: Any
    model_input: ModelInput | None = None
    sample_rows: int = SAMPLE_ROWS
    name: str = "the dataset"
    fields: Fields = Fields()

    def __post_init__(self) -> None:
        if isinstance(self.dataset, dict):
            splits = ", ".join(map(repr, self.dataset))
            raise InputError(f"This dataset holds several splits ({splits}). Pass one, such as dataset['train'].")
        if not self.sample_rows > 0:
            raise InputError(f"sample_rows is {self.sample_rows}, expected the number of rows to read.")

    def chunk(self, rows: list[Row], first_row: int, tokenizer: Tokenizer, sample: Sequence[Row] = ()) -> Chunk:
        if not all(isinstance(row, Mapping) for row in rows):
            raise InputError(f"{self.name}, row {first_row}: expected rows that are dictionaries of columns.")
        lists = {
            name: isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0 for name, value in rows[0].items()
        }
        layout = Layout.of(self.name, lists, self.model_input, "", self.fields, sample)
        values = {name: [row.get(name) for row in rows] for name in layout.columns}
        if layout.kind == "input":
            values[layout.length] = [None if value is None else len(value) for value in values[layout.length]]
        return layout.chunk(values, first_row, tokenizer)


def recognises(given: Input) -> bool:
    return is_dataset(given.source)


def tasks(given: Input) -> Iterator[Task]:
    source = given.source if isinstance(given.source, DatasetRows) else DatasetRows(given.source)
    source = source if given.fields == Fields() else replace(source, fields=given.fields)
    dataset, given.name = source.dataset, source.name
    # Under a transform, the stored columns are not what the model gets.
    if is_table(dataset) and not (source.model_input and dataset.format["type"] == "custom"):
        layout = arrow.layout_of(
            source.name,
            dataset.data.schema,
            source.model_input,
            "",
            source.fields,
            lambda names: [dataset.data.table.select(names)],
        )
        needed = dataset.with_format("arrow").select_columns(layout.columns)
        yield from arrow.batch_tasks(layout, needed.iter(max(arrow.rows_at_a_time(layout), 256)))
        return
    rows = iter(_undecoded(dataset)) if is_stream(dataset) else map(dataset.__getitem__, range(len(dataset)))
    wanted = islice(rows, source.sample_rows) if is_stream(dataset) else rows
    for number, batch in enumerate(batched(wanted, arrow.HEAVY_ROWS)):
        yield Task(partial(_convert, source, number * arrow.HEAVY_ROWS), batch, Place(source.name), run_here=True)
    given.is_sample = next(rows, None) is not None


def _convert(source: DatasetRows, first_row: int, rows: list[Row], tokenizer: Tokenizer) -> list[Chunk]:
    return [source.chunk(rows, first_row, tokenizer, () if first_row else rows)]


def _undecoded(stream: Any) -> Iterable[Row]:
    """Audio that is still a column of the stream stays encoded; a ``map`` before it gets what it always did."""
    for name, feature in (getattr(stream, "features", None) or {}).items():
        if type(feature).__name__ == "Audio" and feature.decode:
            stream = stream.cast_column(name, type(feature)(decode=False))
    return stream
