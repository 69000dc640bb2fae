"""Typed records from a block of JSON lines."""

from typing import Any, TypeVar

import msgspec

from preflight.corpus.decoding import decode_text, parse_line
from preflight.corpus.lines import BadLine

Record = TypeVar("Record")


def decode_block(block: bytes | memoryview, kind: type[Record]) -> tuple[list[Record], int]:
    """The records, and the number of lines."""
    decode_text(block)  # the decoder does not look inside the fields it skips
    data = bytes(block)
    try:
        records = msgspec.json.Decoder(kind).decode_lines(data)
        if len(records) == data.count(b"\n") + (not data.endswith(b"\n")):
            return records, len(records)
    except (msgspec.MsgspecError, RecursionError):
        pass
    lines = data.splitlines()
    numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    return [convert(parse_line(line, number), kind, number) for number, line in numbered], len(lines)


def convert(item: Any, kind: type[Record], line: int) -> Record:
    if isinstance(item, dict) and type(item.get("duration", 0)) not in (int, float):
        shown = msgspec.json.encode(item["duration"])[:60].decode(errors="replace")
        raise BadLine(line, f"duration is {shown}, expected seconds as a number. Repair or remove the line.")
    try:
        return msgspec.convert(item, kind)
    except msgspec.ValidationError as error:
        raise BadLine(line, f"{str(error).replace('`', '').replace('$.', '')}. Repair or remove the line.") from None


def first_object(start: bytes) -> dict[str, Any]:
    """The first line of a file that starts with these bytes; empty unless that is a JSON object."""
    try:
        item = parse_line(start.lstrip().partition(b"\n")[0].partition(b"\r")[0], 1)
    except BadLine:
        return {}
    return item if isinstance(item, dict) else {}
