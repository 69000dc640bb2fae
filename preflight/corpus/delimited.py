"""CSV and its relatives, as toolkits write them and as spreadsheets save them."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING

from preflight.corpus.fields import plain_name
from preflight.corpus.lines import MAX_LINE_BYTES, BadLine, Block, decode_text

if TYPE_CHECKING:
    import _csv

HEADER_LINES = 50  # a header may follow this many lines of titles and comments
LINES_IN_A_CELL = 200

_DELIMITERS = "|\t;,"
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_GAPS = re.compile(r"[\s'’]")  # which group thousands in some countries
_GROUPED = re.compile(r"[1-9]\d{0,2}[.,]\d{3}(?!\d)")
_DECIMALS = {mark: re.compile(rf"(0|\d{{4,}})[{mark}]\d+|\d+[{mark}](\d{{1,2}}|\d{{4,}})") for mark in ".,"}
_MISSING = ("", "na", "n/a", "#n/a", "null", "none", "-")

Cells = list[list[str]]  # a list for each column


@dataclass(frozen=True)
class Delimited:
    """With tabs or bars, a quote is part of the text, since Common Voice and LJSpeech leave theirs unbalanced."""

    names: tuple[str, ...]
    delimiter: str
    lines_before: int  # the header and all above it
    quotes_all: bool = False

    @staticmethod
    def of(head: str, known: Collection[str]) -> Delimited | None:
        """The header is the line with the most ``known`` names, or else the first. LJSpeech's bars have none."""
        lines = [
            (number, line)
            for number, line in enumerate(re.split(r"\r\n?|\n", head, maxsplit=HEADER_LINES)[:HEADER_LINES], 1)
            if line.strip()
        ]
        found = [(number, line, mark, _cells(line, mark)) for number, line in lines for mark in _DELIMITERS]
        scores = [len({plain_name(cell) for cell in cells if plain_name(cell) in known}) for *_, cells in found]
        if max(scores, default=0) < 2:
            rows = [line for _, line in lines[:-1] or lines]  # the last may be cut off
            even = (m for m in _DELIMITERS if rows and all(m in line for line in rows))
            if (mark := next(even, None)) is None:
                return None
            chosen = _DELIMITERS.index(mark)
            if mark == "|" and not scores[chosen]:
                middle = [f"column {place}" for place in range(2, lines[0][1].count("|") + 1)]
                return Delimited(("file_name", *middle, "text"), mark, 0)
        else:
            chosen = scores.index(max(scores))
        number, line, mark, cells = found[chosen]
        return Delimited(tuple(cell.strip() for cell in cells), mark, number, line.startswith('"'))

    def whole_rows(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        """Blocks that do not end inside a quoted cell."""
        carried = b""
        for block in blocks:
            block, end = carried + block, len(carried) + len(block)
            if b'"' in block and block.count(b'"') % 2:
                opened = block.rfind(b"\n", 0, block.rfind(b'"')) + 1
                while opened and block.count(b'"', opened) % 2 == 0 and block.count(b"\n", opened) < LINES_IN_A_CELL:
                    opened = block.rfind(b"\n", 0, opened - 1) + 1
                end = opened if opened and block.count(b"\n", opened) < LINES_IN_A_CELL else end
            carried = block[end:]
            yield block[:end]
        if carried:
            yield carried

    def read(self, block: Block, wanted: Sequence[str], is_first: bool) -> tuple[Cells, Sequence[int], int]:
        """The wanted columns, each row's line in the block, and the block's number of lines."""
        text = decode_text(block)
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        skipped = self.lines_before if is_first else 0
        text = "".join(text.split("\n", skipped)[skipped:]).removesuffix("\n")
        places = [self.names.index(name) for name in wanted]
        columns = self._regular(text, places)
        if columns is None:
            lines = text.split("\n")
            rows = list(self._rows(lines, skipped))
            columns = [[cells[place] for _, cells in rows] for place in places]
            return columns, [number for number, _ in rows], skipped + len(lines) * bool(text or not is_first)
        return columns, range(skipped + 1, skipped + 1 + len(columns[0])), skipped + len(columns[0])

    def _regular(self, text: str, places: list[int]) -> Cells | None:
        """At the speed of ``str.split``, where each line is one full row. None if any needs a closer look."""
        mark, width, has_quotes = self.delimiter, len(self.names), '"' in text
        if has_quotes and mark in ",;":
            reader = _reader(io.StringIO(text, newline="\n"), mark)
            try:
                rows = list(reader)
            except csv.Error:
                return None
            if len(rows) != reader.line_num or text.endswith("\n") or set(map(len, rows)) != {width}:
                return None
            cells, step = list(chain.from_iterable(rows)), width
        else:
            padded = text.replace("\n", f"{mark}\n{mark}")
            cells, step, breaks = padded.split(mark), width + 1, (len(padded) - len(text)) // 2
            if len(cells) != breaks * step + width or cells[width::step].count("\n") != breaks:
                return None
        firsts = cells[::step]
        if self._is_total(firsts[-1]) or self.names[0] in firsts or f"\ufeff{self.names[0]}" in firsts:
            return None
        columns = [list(map(str.strip, cells[place::step])) for place in places]
        if has_quotes and mark not in ",;":
            columns = [[self._unquoted(cell) if cell[:1] == '"' else cell for cell in column] for column in columns]
        return None if "" in columns[0] else columns

    def _rows(self, lines: list[str], skipped: int) -> Iterator[tuple[int, list[str]]]:
        width, at = len(self.names), 0
        while at < len(lines):
            number, is_comment = skipped + at + 1, lines[at].startswith(("#", "```"))
            cells, used = (_cells(lines[at], self.delimiter), 1) if is_comment else self._row(lines, at, number)
            cells, at = [cell.strip() for cell in cells], at + used
            is_header = (cells[0].lstrip("\ufeff"), *cells[1:]) == self.names if cells else False
            is_short = len(cells) < width or "" in cells
            if not any(cells) or is_header or (is_short and (is_comment or self._is_total(cells[0]))):
                continue
            if any(cells[width:]):
                raise BadLine(
                    number, f"more fields than the header has. Put quotes around a cell that holds {self.delimiter!r}."
                )
            if not self.lines_before and 1 < len(cells) < width:  # LJSpeech's normalised text may be missing
                cells += cells[-1:] * (width - len(cells))
            yield number, cells + [""] * (width - len(cells))

    def _row(self, lines: list[str], at: int, number: int) -> tuple[list[str], int]:
        """The cells of the row that starts at this line, and how many lines it takes."""
        mark, width, plain = self.delimiter, len(self.names), lines[at].split(self.delimiter)
        if '"' not in lines[at]:
            return plain, 1
        reader, parsed = _reader((f"{line}\n" for line in lines[at : at + LINES_IN_A_CELL]), mark), None
        with suppress(csv.Error):
            parsed = next(reader)
        later = (line.split(mark) for line in lines[at + 1 : at + reader.line_num])
        swallows_rows = any(len(cells) >= width and " " not in cells[0].strip() for cells in later)
        if mark not in ",;" and len(plain) == width and (reader.line_num == 1 or swallows_rows or not parsed):
            return [self._unquoted(cell.strip()) for cell in plain], 1
        if parsed and not swallows_rows:
            return parsed, reader.line_num
        if len(plain) != width and mark in ",;":
            raise BadLine(number, 'a quote is opened and not closed. Write a quote inside a quoted cell as "".')
        return plain, 1

    def _unquoted(self, cell: str) -> str:
        """A spreadsheet quotes a cell only if it holds a quote, or quotes all."""
        match = _QUOTED.fullmatch(cell) if self.quotes_all or '""' in cell else None
        return match[1].replace('""', '"') if match else cell

    @staticmethod
    def _is_total(cell: str) -> bool:
        return plain_name(cell) in ("total", "totals", "sum", "grand_total")


def _reader(lines: Iterable[str], delimiter: str) -> _csv.Reader:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(_reader([line], delimiter), [])
    except csv.Error:
        return line.split(delimiter)


def to_numbers(cells: list[str], delimiter: str, are_whole: bool) -> list[float]:
    """NaN where a cell is empty. ``are_whole`` for milliseconds or samples, whose thousands may be grouped.

    A :class:`BadLine` counts cells, from 0.
    """
    if not (are_whole and "." in "".join(cells)) or any(map(_DECIMALS["."].fullmatch, cells)):
        with suppress(ValueError):
            return list(map(float, cells))
    # What a lone mark before three digits is, where the other cells or the delimiter show it.
    usual, other = ",." if delimiter == ";" else ".,"
    roles = {other: "thousands"} if are_whole else {".": "decimal", usual: "decimal"}
    roles |= {mark: "decimal" for mark, pattern in _DECIMALS.items() if any(map(pattern.fullmatch, cells))}
    values = []
    for place, cell in enumerate(cells):
        text = _GAPS.sub("", cell)
        marks = [char for char in text if char in ".,"]
        if len(marks) == 1 and _GROUPED.fullmatch(text) and marks[0] not in roles:
            raise BadLine(place, f'"{cell}" may have decimals or grouped thousands. Write it as 1500 or 1.5.')
        if _GROUPED.match(text) and (len(marks) > 1 or roles.get(marks[0]) == "thousands"):
            text = text.replace(marks[0], "")
        try:
            values.append(float("nan" if text.lower() in _MISSING else text.replace(",", ".")))
        except ValueError:
            raise BadLine(place, f'the length is "{cell[:60]}", expected a number such as 1.25.') from None
    return values
