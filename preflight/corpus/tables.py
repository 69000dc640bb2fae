"""The one reader of tables in text files: delimited, JSON lines, a JSON array, or JSON objects keyed by id."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec

from preflight.corpus import decoding, fields
from preflight.corpus.delimited import Delimited, to_numbers
from preflight.corpus.lines import BadLine, Block, LineFile, decode_text, filled_lines

SAMPLE_ROWS = 100

_KEYED = re.compile(rb'\s*\{\s*"[^"]*"\s*:\s*\{')
_KNOWN = frozenset(
    (*fields.SECONDS_COLUMNS, *fields.TEXT_COLUMNS, *fields.AUDIO_COLUMNS, *fields.ID_COLUMNS, *fields.UNITLESS_COLUMNS)
) | {"clip"}


class Rows(NamedTuple):
    columns: dict[str, list[Any]]  # strings in a delimited file, any value in JSON
    lines: Sequence[int]  # of each row, in its block
    line_count: int


@dataclass(frozen=True)
class Table:
    names: tuple[str, ...]
    sample: list[dict[str, object]]  # its first rows
    delimited: Delimited | None = None
    is_document: bool = False  # one JSON value, which is read whole
    is_keyed: bool = False  # as SpeechBrain writes it

    @staticmethod
    def of(file: LineFile, given: fields.Fields) -> Table | None:
        """From the start of the file, which stays unread. None if it is no table."""
        head = file.head.decode(errors="replace")
        if head.lstrip().startswith(("{", "[")):
            lines = _leading(decoding.parse_line(line.encode(), 1) for line in head.split("\n") if line.strip())
            if file.syntax == ".jsonl" and not lines:  # only CR ends its lines, or it is one indented value
                lines = _leading(decoding.parse_line(line, 1) for line in file.head.splitlines() if line.strip())
            is_keyed = bool(_KEYED.match(file.head)) and (
                not lines or all(isinstance(value, dict) for value in lines[0].values()) and len(lines) == 1
            )
            is_document = is_keyed or file.syntax == ".json"
            sample = _leading(item for _, item in decoding.json_items(head)) if is_document else lines
            names = tuple(dict.fromkeys(name for row in sample for name in row))
            return Table(names, sample, None, is_document, is_keyed) if sample else None
        named = {fields.plain_name(name) for name in (given.text, given.duration) if name}
        is_other = file.syntax == ".yaml" or ".json" in file.name.lower().rpartition("/")[2] or "\0" in head[:20]
        if is_other or (delimited := Delimited.of(head, _KNOWN | named)) is None:
            return None
        first_lines, sample = b"".join(head.encode().splitlines(True)[: delimited.lines_before + SAMPLE_ROWS]), []
        with suppress(BadLine):  # reading it will say so
            columns = delimited.read(first_lines, delimited.names, True)[0]
            sample = [dict(zip(delimited.names, row)) for row in zip(*columns)]
        return Table(tuple(filter(None, delimited.names)), sample, delimited)

    def blocks(self, file: LineFile) -> Iterator[bytes]:
        if self.is_document:
            yield file.text().encode()
        else:
            yield from self.delimited.whole_rows(file) if self.delimited else file

    def read(self, block: Block, wanted: Sequence[str], is_first: bool) -> Rows:
        if self.delimited:
            columns, lines, count = self.delimited.read(block, wanted, is_first)
            return Rows(dict(zip(wanted, columns)), lines, count)
        kind = _row_type(tuple(wanted))
        if self.is_document:
            found = [
                (line, decoding.to_record(kind, item, line)) for line, item in decoding.json_items(decode_text(block))
            ]
            records, lines, count = [record for _, record in found], [line for line, _ in found], 0
        else:
            records, count = decoding.decode_records(block, kind)
            lines = range(1, count + 1) if len(records) == count else filled_lines(block)
        values = {name: list(map(attrgetter(field), records)) for name, field in zip(wanted, kind.__struct_fields__)}
        return Rows(values, lines, count)

    def numbers(self, rows: Rows, name: str, scale: float) -> list[Any]:
        """A column of lengths, in units of ``scale`` seconds. Values of JSON are left as they are."""
        cells = rows.columns[name]
        if self.delimited is None and not {*map(type, cells)} <= {str}:  # JSON made from a CSV has only strings
            return cells
        try:
            return to_numbers(cells, self.delimited.delimiter if self.delimited else ",", scale < 1)
        except BadLine as fault:
            raise BadLine(rows.lines[fault.line], fault.cause) from None

    def all_rows(self, file: LineFile, wanted: Sequence[str]) -> Iterator[Rows]:
        """Block after block in this process, with lines counted from the start of the file."""
        before = 0
        try:
            for block in self.blocks(file):
                rows = self.read(block, wanted, not before)
                if isinstance(lines := rows.lines, range):
                    yield rows._replace(lines=range(before + lines.start, before + lines.stop))
                else:
                    yield rows._replace(lines=[before + line for line in lines])
                before += rows.line_count
        except BadLine as fault:
            raise fault.located(file.name, before) from None


def _leading(items: Iterator[object]) -> list[dict[str, object]]:
    """The first objects, up to any that is damaged or cut off."""
    found = []
    with suppress(BadLine):
        for item in islice(items, SAMPLE_ROWS):
            if not isinstance(item, dict):
                break
            found.append(item)
    return found


@cache
def _row_type(names: tuple[str, ...]) -> type[msgspec.Struct]:
    members = [(f"column{place}", object, msgspec.field(default=None, name=name)) for place, name in enumerate(names)]
    return msgspec.defstruct("Row", members, gc=False)
