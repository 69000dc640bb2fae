"""Cut records to numpy columns, a block at a time."""

import enum
import struct
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import msgspec
import numpy as np
from isal import isal_zlib

from preflight.corpus.records import NO_FEATURES, Cut, Features
from preflight.corpus.tokenizers import Tokenizer, code_points

SUPERVISION_TOLERANCE_SECONDS = 0.002  # lhotse's validate_for_asr
MAX_VALID_SECONDS = 1e9  # past this, a duration is a number in another unit
UNKNOWN_SHARE = 0.2  # of a cut's tokens; a stray symbol in real text stays below it

COLUMN_TYPES = {
    "seconds": np.float64,
    "tokens": np.int32,
    "repeats": np.uint16,
    "words": np.uint16,
    "flags": np.uint8,
}


class Flag(enum.IntEnum):
    NO_SUPERVISION = 1
    SEVERAL_SUPERVISIONS = 2
    STICKS_OUT = 4
    NO_TEXT = 8
    UNKNOWN_PIECES = 16


@dataclass
class Chunk:
    """The columns of consecutive cuts: what a worker sends back."""

    columns: dict[str, np.ndarray]
    formats: list[Features]  # cuts with only a recording get its rate and no frame shift
    format_index: np.ndarray
    packed_ids: bytes
    id_hashes: np.ndarray
    lines: int = 0
    refusals: set[str] = field(default_factory=set)
    invalid_line: int | None = None  # of the first cut with an invalid duration, counted within the chunk

    def __len__(self) -> int:
        return len(self.id_hashes)


def is_valid(seconds: Any) -> Any:
    return (seconds > 0) & (seconds < MAX_VALID_SECONDS)


def to_chunk(cuts: list[Cut], tokenizer: Tokenizer) -> Chunk:
    """``cuts`` must be flattened."""
    count = len(cuts)
    seconds = _floats([cut.duration for cut in cuts])
    groups = [cut.supervisions for cut in cuts]
    try:
        supervisions = [only for (only,) in groups]
        group_sizes = np.ones(count, np.int64)
        texts = [supervision.text or "" for supervision in supervisions]
    except ValueError:
        supervisions = list(chain.from_iterable(groups))
        group_sizes = np.fromiter(map(len, groups), np.int64, count)
        texts = [" ".join([s.text for s in group if s.text]) for group in groups]

    ids, tokens = tokenizer.encode_all(texts)
    characters, lengths = (ids, tokens) if type(tokenizer) is Tokenizer else Tokenizer().encode_all(texts)
    words = _count_words(characters, lengths)

    flags = (group_sizes == 0) * Flag.NO_SUPERVISION + (group_sizes > 1) * Flag.SEVERAL_SUPERVISIONS
    flags += ((words == 0) & (group_sizes > 0)) * Flag.NO_TEXT
    owner = np.repeat(np.arange(count), group_sizes)
    starts = _floats([s.start for s in supervisions])
    with np.errstate(invalid="ignore", over="ignore"):
        ends = np.round(starts + _floats([s.duration for s in supervisions]), 8)
    inside = (starts >= -SUPERVISION_TOLERANCE_SECONDS) & (ends <= seconds[owner] + SUPERVISION_TOLERANCE_SECONDS)
    flags[owner[~inside]] |= Flag.STICKS_OUT
    if tokenizer.unknown_id is not None:
        flags += (count_per_row(ids == tokenizer.unknown_id, tokens) > UNKNOWN_SHARE * tokens) * Flag.UNKNOWN_PIECES

    values = {"seconds": seconds, "tokens": tokens, "flags": flags}
    values["repeats"] = np.minimum(count_repeats(ids, tokens), 0xFFFF)
    values["words"] = np.minimum(words, 0xFFFF)
    cut_ids = [cut.id for cut in cuts]
    return Chunk(
        {name: values[name].astype(kind, copy=False) for name, kind in COLUMN_TYPES.items()},
        *_formats(cuts),
        pack_ids(cut_ids),
        _hash_ids(cut_ids),
    )


def _floats(values: list[float]) -> np.ndarray:
    return np.frombuffer(struct.pack(f"{len(values)}d", *values))  # twice as fast as numpy's own conversions


def count_repeats(ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Tokens equal to the one before, in each row. CTC needs an extra frame for each."""
    same = np.zeros(len(ids), bool)
    np.equal(ids[1:], ids[:-1], out=same[1:])
    same[_row_starts(lengths)] = False
    return count_per_row(same, lengths)


def _count_words(characters: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    letter = characters > 32
    begins = letter.copy()
    begins[1:] &= ~letter[:-1]
    starts = _row_starts(lengths)
    begins[starts] = letter[starts]
    return count_per_row(begins, lengths)


def _row_starts(lengths: np.ndarray) -> np.ndarray:
    return (np.cumsum(lengths) - lengths)[lengths > 0]


def count_per_row(marks: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    counts = np.zeros(len(lengths), np.int64)
    if len(marks):
        narrow = np.uint16 if lengths.max() <= 0xFFFF else np.int64
        counts[lengths > 0] = np.add.reduceat(marks.view(np.uint8), _row_starts(lengths), dtype=narrow)
    return counts


def _formats(cuts: list[Cut]) -> tuple[list[Features], np.ndarray]:
    keys = [cut.recording.sampling_rate if cut.features is NO_FEATURES else cut.features for cut in cuts]
    if keys and keys.count(keys[0]) == len(keys):
        numbers, index = {keys[0]: 0}, np.zeros(len(keys), np.uint8)
    else:
        numbers = {}
        index = np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.uint32)
    return [Features(0, 0.0, key) if isinstance(key, int) else key for key in numbers], index


def pack_ids(ids: list[str]) -> bytes:
    try:
        encoded = msgspec.msgpack.encode(ids)
    except UnicodeEncodeError:  # lhotse accepts an escaped lone surrogate
        encoded = msgspec.msgpack.encode([text.encode("utf-8", "backslashreplace").decode() for text in ids])
    return isal_zlib.compress(encoded, 0)


def unpack_ids(packed: bytes) -> list[str]:
    return msgspec.msgpack.decode(isal_zlib.decompress(packed))


def _hash_ids(ids: list[str]) -> np.ndarray:
    """64 bits an id, the same in every process, unlike ``hash``. Equal hashes are checked against the ids."""
    lengths = np.fromiter(map(len, ids), np.int64, len(ids))
    hashes = lengths.astype(np.uint64)
    if lengths.any():
        starts = _row_starts(lengths)
        characters = code_points(ids)
        weights = np.cumprod(np.full(lengths.max(), 0x9E3779B97F4A7C15, np.uint64))
        places = np.arange(len(characters)) - np.repeat(starts, lengths[lengths > 0])
        hashes[lengths > 0] += np.add.reduceat(weights[places] * characters, starts)
    return hashes
