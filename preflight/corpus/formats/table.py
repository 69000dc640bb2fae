"""Any table with a length or an audio file in each row, such as SpeechBrain's and LJSpeech's."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from preflight.corpus.columns import Chunk, is_valid, slices
from preflight.corpus.fields import AUDIO_COLUMNS, SECONDS_COLUMNS, UNITLESS_COLUMNS, Fields, first_of, unit_advice
from preflight.corpus.formats.headers import Clip, clip_tasks, find_audio
from preflight.corpus.formats.layout import Layout
from preflight.corpus.inputs import Input
from preflight.corpus.lines import BadLine, Block, LineFile
from preflight.corpus.manifests import Decoder, block_tasks, file_tasks
from preflight.corpus.tables import Rows, Table
from preflight.corpus.tokens import Tokenizer
from preflight.corpus.workers import Task
from preflight.errors import InputError

ROWS_PER_CHUNK = 1 << 15

Lengths = Callable[[Rows], list[float]]


def recognises(given: Input) -> bool:
    return given.table is not None


def tasks(given: Input) -> Iterator[Task]:
    table, layout = _table(given), layout_of(given)
    if layout.kind == "seconds":
        return row_tasks(given, layout, partial(table.numbers, name=layout.length, scale=layout.scale))
    if start := first_of(("start", "start_time", "begin", "begin_time", "offset"), table.names):
        raise InputError(f"{given.name}: it has {start} but no duration. Add a column named duration, in seconds.")
    unitless = first_of(UNITLESS_COLUMNS, table.names)
    advice = f"Or, {unit_advice(unitless)}." if unitless else "Or add a column named duration, in seconds."
    return clip_tasks(given.name, _clips(given, table, layout), f"Run preflight where the paths hold. {advice}")


def layout_of(given: Input) -> Layout:
    table, fields = given.table, given.fields
    assert table is not None
    is_speechbrain = table.is_keyed and "wav" in table.names and not fields.duration
    if is_speechbrain and first_of((*SECONDS_COLUMNS, "length"), table.names) == "length":
        fields = Fields(fields.text, "length", 1.0)  # seconds, in SpeechBrain's recipes
    columns = dict.fromkeys(table.names, False)
    layout = Layout.of(given.name, columns, None, os.path.dirname(given.path), fields, table.sample)
    return layout if layout.id else replace(layout, id=first_of(AUDIO_COLUMNS, table.names), ids_may_repeat=True)


def row_tasks(given: Input, layout: Layout, lengths: Lengths) -> Iterator[Task]:
    return file_tasks(given, partial(_block_tasks, _table(given), layout, lengths), [given.path])


def _table(given: Input) -> Table:
    """Without its sample, which every task would carry to a worker."""
    assert given.table is not None
    return replace(given.table, sample=[])


def _block_tasks(table: Table, layout: Layout, lengths: Lengths, file: LineFile) -> Iterator[Task]:
    def decoder(is_first: bool, lines_before: int) -> Decoder:
        return partial(_read_block, table, layout, lengths, is_first, lines_before)

    lines_before = 0
    for task in block_tasks(file, decoder(True, 0), table.blocks(file)):
        if isinstance(task.data, bytes):
            task.function, task.run_here = decoder(task.tag.starts_file, lines_before), table.is_document
            lines_before += 0 if layout.id else task.data.count(b"\n")  # which then name the rows
        yield task


def _read_block(
    table: Table, layout: Layout, lengths: Lengths, is_first: bool, before: int, block: Block, tokenizer: Tokenizer
) -> list[Chunk]:
    rows, chunks = table.read(block, layout.columns, is_first), []
    ids = list(map(str, rows.columns[layout.id])) if layout.id else [f"line {before + line}" for line in rows.lines]
    values = rows.columns | {layout.length: lengths(rows)}
    for part in slices(max(len(ids), 1), ROWS_PER_CHUNK):
        try:
            chunk = layout.read({name: column[part] for name, column in values.items()}, ids[part], tokenizer)
        except BadLine as fault:
            raise BadLine(rows.lines[part][fault.line], fault.cause) from None
        if not (valid := is_valid(chunk.columns["seconds"])).all():
            chunk.invalid_line = rows.lines[part][valid.argmin()]
        chunks.append(chunk)
    chunks[-1].lines = rows.line_count
    return chunks


def _clips(given: Input, table: Table, layout: Layout) -> Iterator[Clip]:
    with given.open() as file:
        for rows in table.all_rows(file, layout.columns):
            paths = rows.columns[layout.length]
            texts = rows.columns[layout.text] if layout.text else [None] * len(paths)
            for line, name, path, text in zip(rows.lines, rows.columns[layout.id or layout.length], paths, texts):
                if not (path and isinstance(path, str) and isinstance(text, str | None)):
                    cause = f"expected a path under {layout.length}, and its text. Repair or remove the line."
                    raise BadLine(line, cause).located(given.name)
                yield Clip(str(name), text, find_audio(layout.folder, path), f"{given.name}, line {line}")
