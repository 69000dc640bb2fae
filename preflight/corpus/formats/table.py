"""Any table with a length or an audio file in each row, such as SpeechBrain's, Common Voice's and LJSpeech's."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from preflight.corpus import delimited
from preflight.corpus.columns import Chunk, is_valid
from preflight.corpus.fields import AUDIO_COLUMNS, SECONDS_COLUMNS, UNITLESS_COLUMNS, Fields, first_of, unit_advice
from preflight.corpus.formats.headers import Clip, clip_tasks, find_audio
from preflight.corpus.formats.layout import Layout
from preflight.corpus.inputs import Input
from preflight.corpus.lines import BadLine, Block, LineFile
from preflight.corpus.manifests import block_tasks, file_tasks
from preflight.corpus.tables import Rows, Table
from preflight.corpus.tokens import Tokenizer
from preflight.corpus.workers import Task
from preflight.errors import InputError

COMMON_VOICE_DURATIONS = "clip_durations.tsv"
ROWS_PER_CHUNK = 1 << 15


def recognises(given: Input) -> bool:
    return given.table is not None


def tasks(given: Input) -> Iterator[Task]:
    table = given.table
    assert table is not None
    fields, folder = given.fields, os.path.dirname(given.path)
    is_speechbrain = table.is_keyed and "wav" in table.names and not fields.duration
    if is_speechbrain and first_of((*SECONDS_COLUMNS, "length"), table.names) == "length":
        fields = Fields(fields.text, "length", 1.0)  # seconds, in SpeechBrain's recipes
    layout = Layout.of(given.name, dict.fromkeys(table.names, False), None, folder, fields, table.sample)
    if layout.id is None:
        layout = replace(layout, id=first_of(AUDIO_COLUMNS, table.names), ids_may_repeat=True)
    if layout.kind == "seconds":
        return file_tasks(given, partial(_block_tasks, table, layout), [given.path])
    if start := first_of(("start", "start_time", "begin", "begin_time", "offset"), table.names):
        raise InputError(f"{given.name}: it has {start} but no duration. Add a column named duration, in seconds.")
    unitless = first_of(UNITLESS_COLUMNS, table.names)
    advice = f"Or, {unit_advice(unitless)}." if unitless else "Or add a column named duration, in seconds."
    return clip_tasks(given.name, _clips(given, table, layout), f"Run preflight where the paths hold. {advice}")


def _block_tasks(table: Table, layout: Layout, file: LineFile) -> Iterator[Task]:
    read, lines_before = partial(_read_block, replace(table, sample=[]), layout), 0
    for task in block_tasks(file, partial(read, True, 0), table.blocks(file)):
        if isinstance(task.data, bytes):
            task.function, task.run_here = partial(read, task.tag.starts_file, lines_before), table.is_document
            lines_before += task.data.count(b"\n") if layout.id is None else 0  # which then name the rows
        yield task


def _read_block(
    table: Table, layout: Layout, is_first: bool, lines_before: int, block: Block, tokenizer: Tokenizer
) -> list[Chunk]:
    rows, chunks = table.read(block, layout.columns, is_first), []
    values = rows.columns | {layout.length: _lengths(table, rows, layout.length, layout.scale)}
    for start in range(0, max(len(rows.lines), 1), ROWS_PER_CHUNK):
        part = slice(start, start + ROWS_PER_CHUNK)
        lines = rows.lines[part]
        ids = None if layout.id else [f"line {lines_before + line}" for line in lines]
        try:
            chunks.append(chunk := layout.read({name: column[part] for name, column in values.items()}, ids, tokenizer))
        except BadLine as fault:
            raise BadLine(lines[fault.line], fault.cause) from None
        if not (valid := is_valid(chunk.columns["seconds"])).all():
            chunk.invalid_line = lines[valid.argmin()]
    chunks[-1].lines = rows.line_count
    return chunks


def _lengths(table: Table, rows: Rows, name: str, scale: float) -> list[float]:
    cells = rows.columns[name]
    if table.delimited is None and not {*map(type, cells)} <= {str}:  # JSON made from a CSV has only strings
        return cells
    try:
        return delimited.numbers(cells, table.delimited.delimiter if table.delimited else ",", scale < 1)
    except BadLine as fault:
        raise BadLine(rows.lines[fault.line], fault.cause) from None


def _clips(given: Input, table: Table, layout: Layout) -> Iterator[Clip]:
    """Lengths come from Common Voice's list of them, or from the audio's headers."""
    listed = _listed_seconds(os.path.join(layout.folder, COMMON_VOICE_DURATIONS))
    with given.open() as file:
        for rows in table.all_rows(file, layout.columns):
            paths = rows.columns[layout.length]
            texts = rows.columns[layout.text] if layout.text else [None] * len(paths)
            for line, name, path, text in zip(rows.lines, rows.columns[layout.id or layout.length], paths, texts):
                if not (path and isinstance(path, str) and isinstance(text, str | None)):
                    cause = f"expected a path under {layout.length}, and its text. Repair or remove the line."
                    raise BadLine(line, cause).located(given.name)
                if (seconds := listed.get(path)) is not None:
                    yield Clip(str(name), text, seconds)
                else:
                    yield Clip(str(name), text, find_audio(layout.folder, path), f"{given.name}, line {line}")


def _listed_seconds(path: str) -> dict[str, float]:
    if not os.path.isfile(path):
        return {}
    seconds: dict[str, float] = {}
    with LineFile(path) as file:
        table = Table.of(file, Fields())
        clip, length = table and first_of(["clip"], table.names), table and Fields().length_column(path, table.names)
        if not (table and clip and length):
            raise InputError(f"{path}, line 1: expected the columns clip and duration[ms]. Copy the file again.")
        for rows in table.all_rows(file, [clip, length[0]]):
            try:
                values = _lengths(table, rows, *length)
            except BadLine as fault:
                raise fault.located(path) from None
            seconds.update(zip(rows.columns[clip], (round(value * length[1], 8) for value in values)))
    return seconds
