"""JSON and YAML to cut records: typed decoding of whole blocks, and a forgiving path that explains what is wrong."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
import numpy as np

from preflight.corpus.lines import NOT_UTF8, BadLine, Block, LineFile, decode_text
from preflight.corpus.records import NO_DURATION, Cut, Supervision, flatten

if TYPE_CHECKING:
    import yaml

MAX_NESTING = 200
MAX_YAML_EXPANSION = 100  # aliases may multiply a document's nodes by this much
KNOWN_LAYOUTS = "Give a table or JSON lines with a duration and a text for each clip, or see docs/inputs.md."

Record = TypeVar("Record")
Refusals = set[str]  # what lhotse itself would refuse in a file that preflight can read

_DECODER = msgspec.json.Decoder(Cut)
_DECODING_ERRORS = (msgspec.MsgspecError, ValueError, OverflowError, RecursionError)
_TOO_DEEP = f"values are nested past the limit of {MAX_NESTING} levels. Check how the file was written."
_SEPARATORS = re.compile(r"[ \t\r\n]*(,?)[ \t\r\n]*")
_COLON = re.compile(r"\s*:\s*")
_NOT_CUTS = "Make cuts with CutSet.from_manifests, or scan the recordings and their supervisions together."
_WRITE_AGAIN = "Repair or remove the line."


def _fields(record: type[msgspec.Struct]) -> dict[str, bool]:
    return {field.name: field.type is not msgspec.Raw for field in msgspec.structs.fields(record)}


_CUT_FIELDS, _SUPERVISION_FIELDS = _fields(Cut), _fields(Supervision)


def decode_lines(block: Block, refusals: Refusals) -> tuple[list[Cut], int]:
    """The flattened cuts of a block of JSON lines, and its number of lines."""
    cuts, lines = _decode(block, partial(_flat_cuts, refusals), partial(to_cut, refusals=refusals))
    if len(cuts) < lines:
        refusals.add("blank lines")
    return cuts, lines


def _flat_cuts(refusals: Refusals, block: Block) -> list[Cut]:
    cuts = _DECODER.decode_lines(block)
    for cut in cuts:
        if cut.type != "MonoCut" or cut.duration is NO_DURATION:
            flatten(cut, cut.type)
            if cut.type == "PaddingCut":
                refusals.add("a PaddingCut at the top level of JSON lines")
    return cuts


def decode_records(block: Block, kind: type[Record]) -> tuple[list[Record], int]:
    """The same for records of another kind."""
    return _decode(block, msgspec.json.Decoder(kind).decode_lines, partial(to_record, kind))


def _decode(
    block: Block, fast: Callable[[Block], list[Record]], forgiving: Callable[[object, int], Record]
) -> tuple[list[Record], int]:
    codes = np.frombuffer(block, np.uint8)
    if codes.max(initial=0) >= 0x80:
        decode_text(block)  # the decoder does not look inside the fields it skips
    with suppress(*_DECODING_ERRORS):
        records = fast(block)
        if len(records) == np.count_nonzero(codes == 10) + int(codes[-1] != 10):
            return records, len(records)
    records, lines = [], bytes(block).splitlines()
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                (record,) = fast(line)
            except _DECODING_ERRORS:
                record = forgiving(parse_line(line, number), number)
            records.append(record)
    return records, len(lines)


def to_record(kind: type[Record], item: object, line: int) -> Record:
    with suppress(*_DECODING_ERRORS):
        return msgspec.convert(item, kind)
    try:
        _require_seconds(item)
        return msgspec.convert(item, kind, strict=False)  # takes a rate of 16000.0
    except _DECODING_ERRORS as error:
        raise _bad_field(line, error) from None


def file_records(path: str, kind: type[Record]) -> Iterator[Record]:
    """The items of a manifest in any syntax."""
    lines = 0
    with LineFile(path) as file:
        try:
            if file.syntax != ".jsonl":
                yield from (to_record(kind, item, line) for line, item in items(file))
                return
            for block in file:
                records, count = decode_records(block, kind)
                lines += count
                yield from records
        except BadLine as fault:
            raise fault.located(path, lines) from None


def first_item(file: LineFile) -> object:
    if file.syntax == ".jsonl":
        return parse_line(file.head.lstrip().partition(b"\n")[0].partition(b"\r")[0], 1)
    text = file.head.decode(errors="replace")  # the items after the first may be cut off here
    return next(json_items(text) if file.syntax == ".json" else _yaml_items(text.partition("\n- ")[0]), (1, None))[1]


def items(file: LineFile) -> Iterator[tuple[int, Any]]:
    """The items of a JSON array or YAML list, each with the line it starts on."""
    return (json_items if file.syntax == ".json" else _yaml_items)(file.text())


def parse_line(line: bytes, number: int) -> Any:
    """One line as plain values. Unlike msgspec, the standard parser takes the NaN that lhotse writes."""
    try:
        return json.loads(line.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise BadLine(number, NOT_UTF8) from None
    except json.JSONDecodeError as error:
        raise BadLine(number, f"not valid JSON ({error.msg}, column {error.colno}). {_WRITE_AGAIN}") from None
    except ValueError as error:
        raise BadLine(number, f"not valid JSON ({error}). {_WRITE_AGAIN}") from None
    except RecursionError:
        raise BadLine(number, _TOO_DEEP) from None


def json_items(text: str) -> Iterator[tuple[int, object]]:
    """Of an array, or of an object whose values are objects, which get their key as ``id``."""
    decoder = json.JSONDecoder()
    position = len(text) - len(text.lstrip()) + 1
    closing, line, counted, first = "]" if text[position - 1] == "[" else "}", 1, 0, True
    while True:
        gap = _SEPARATORS.match(text, position)
        assert gap is not None
        position = gap.end()
        line += text.count("\n", counted, position)
        counted = position
        if text[position : position + 1] == closing and not text[position + 1 :].strip():
            return
        if bool(gap[1]) == first:
            raise BadLine(line, "the JSON is truncated or lacks a comma here. Write the manifest again.")
        try:
            item, position = decoder.raw_decode(text, position)
            if closing == "}":
                if not (colon := _COLON.match(text, position)):
                    raise ValueError("Expecting ':' delimiter")
                value, position = decoder.raw_decode(text, colon.end())
                item = value | {"id": item} if isinstance(value, dict) else value
        except ValueError as error:
            where, cause = getattr(error, "lineno", line), getattr(error, "msg", error)
            raise BadLine(where, f"not valid JSON ({cause}). Write the manifest again.") from None
        except RecursionError:
            raise BadLine(line, _TOO_DEEP) from None
        first = False
        yield line, item


def yaml_value(text: str) -> object:
    with _yaml_loader(text) as loader:
        return loader.get_single_data()


def _yaml_items(text: str) -> Iterator[tuple[int, object]]:
    with _yaml_loader(text) as loader:
        root = loader.get_single_node()
        if root is not None and root.id != "sequence":
            raise BadLine(1, f"valid YAML, in a layout that preflight does not know. {KNOWN_LAYOUTS}")
        for node in root.value if root else ():
            yield node.start_mark.line + 1, loader.construct_document(node)


@contextmanager
def _yaml_loader(text: str) -> Iterator[Any]:
    import yaml

    loader_type = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    try:
        check_yaml_size(yaml.parse(text, loader_type))
        yield loader_type(text)
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise BadLine(mark.line + 1 if mark else 1, f"not valid YAML ({cause}). {_WRITE_AGAIN}") from None


def check_yaml_size(events: Iterable[yaml.Event]) -> None:
    """Deep nesting overflows libyaml's stack, and aliases of aliases grow exponentially."""
    import yaml

    open_nodes: list[tuple[str | None, int]] = []
    anchor_sizes: dict[str | None, int] = {}
    expanded = 0
    for written, event in enumerate(events, 1000):
        line = event.start_mark.line + 1 if event.start_mark else 1
        expanded += anchor_sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, expanded))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            anchor_sizes[anchor] = expanded - before
        if len(open_nodes) > MAX_NESTING:
            raise BadLine(line, _TOO_DEEP)
        if expanded > MAX_YAML_EXPANSION * written:
            raise BadLine(line, f"aliases expand the file over {MAX_YAML_EXPANSION} times. Write it as JSON lines.")


def to_cut(item: object, line: int, refusals: Refusals) -> Cut:
    """The flattened record of one parsed manifest item, or a :class:`BadLine` that says what is wrong with it."""
    if not isinstance(item, dict):
        raise BadLine(line, f"expected a cut as a JSON object, found {_quote(item)}. {_WRITE_AGAIN}")
    if other := _other_manifest(item):
        raise BadLine(line, other)
    cut_id = str(item["id"]) if "id" in item else None
    try:
        cut = msgspec.convert(_needed_fields(item, refusals), Cut, strict=False)  # takes a rate of 16000.0
        flatten(cut, cut.type)
    except _DECODING_ERRORS as error:
        raise _bad_field(line, error, cut_id) from None
    return cut


def _bad_field(line: int, error: Exception, cut_id: str | None = None) -> BadLine:
    cause = f"{str(error).replace('`', '').replace('$.', '')}. {_WRITE_AGAIN}"
    return BadLine(line, _TOO_DEEP if isinstance(error, RecursionError) else cause, cut_id)


def _require_seconds(item: object) -> None:
    if isinstance(item, dict) and type(item.get("duration", 0)) not in (int, float, type(None)):
        raise ValueError(f"duration is {_quote(item['duration'])}, expected seconds as a number")


def _other_manifest(item: dict[str, object]) -> str | None:
    if "type" in item and "storage_type" not in item:
        return None
    if "audio_filepath" in item:
        return "this is a NeMo entry among cuts. Keep the two in separate files."
    for key, kind in (("sources", "recordings"), ("storage_type", "features"), ("recording_id", "supervisions")):
        if key in item:
            return f"this is a manifest of {kind}, not of cuts. {_NOT_CUTS}"
    return None


def _needed_fields(item: object, refusals: Refusals) -> object:
    if not isinstance(cut := _known(item, _CUT_FIELDS, "a cut", refusals), dict):
        return cut
    for key in ("features", "recording", "supervisions"):
        if key in cut and cut[key] is None:
            refusals.add(f'"{key}": null')
            del cut[key]
    if type(cut.get("id")) is int:
        cut["id"] = str(cut["id"])
    _require_seconds(cut)
    if isinstance(cut.get("supervisions"), list):
        cut["supervisions"] = [_known(s, _SUPERVISION_FIELDS, "a supervision", refusals) for s in cut["supervisions"]]
    if isinstance(features := cut.get("features"), dict) and "frame_shift" not in features:
        try:
            cut["features"] = {**features, "frame_shift": round(features["duration"] / features["num_frames"], 3)}
        except (KeyError, TypeError, ZeroDivisionError):
            raise ValueError("features has no frame_shift, nor a duration and num_frames to infer it from") from None
    if isinstance(cut.get("tracks"), list):
        cut["tracks"] = [_needed_track(track, refusals) for track in cut["tracks"]]
    if "snr_reference" in cut:
        cut["snr_reference"] = _needed_track(cut["snr_reference"], refusals)
    return cut


def _needed_track(track: object, refusals: Refusals) -> object:
    return {**track, "cut": _needed_fields(track.get("cut"), refusals)} if isinstance(track, dict) else track


def _known(item: object, fields: dict[str, bool], owner: str, refusals: Refusals) -> object:
    if not isinstance(item, dict):
        return item
    if len(refusals) < 10:
        refusals.update(f"the unknown key {_quote(key)} in {owner}" for key in item if key not in fields)
    known = {key: value for key, value in item.items() if fields.get(key)}
    return known | {"duration": math.nan} if known.get("duration", 0) is None else known  # a finding, as NaN is


def _quote(value: object) -> str:
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    text = json.dumps(value, default=str)
    return text if len(text) <= 60 else text[:57] + "..."
