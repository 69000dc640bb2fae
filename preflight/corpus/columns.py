"""Cut records to numpy columns, a block at a time."""

import struct
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress, repeat
from typing import Any, Literal, cast

import msgspec
import numpy as np
from isal import isal_zlib
from msgspec import Struct

from preflight.corpus.faults import Flag, mix_faults, plain_faults
from preflight.corpus.lines import Block, filled_lines
from preflight.corpus.records import Cut, Features
from preflight.corpus.tokens import Tokenizer

MAX_VALID_SECONDS = 1e9  # past this, a duration is a number in another unit
UNKNOWN_SHARE = 0.2  # of a cut's tokens; a stray symbol in real text stays below it

COLUMN_TYPES = {
    "seconds": np.float64,
    "tokens": np.int32,
    "repeats": np.uint16,
    "words": np.uint16,
    "flags": np.uint16,
    "largest_label": np.int32,
}


Format = tuple[int, float, int, int | None]  # the fields of Features


class TableColumns(Struct, frozen=True):
    """Which columns of a table or dataset a scan read. Seconds are ``value * scale + extra_seconds``."""

    names: tuple[str, ...]  # all that it has
    length: str
    kind: Literal[
        "seconds", "input", "padded", "audio"
    ]  # the value is the number itself, len() of a list, or from the audio
    scale: float = 1.0
    extra_seconds: float = 0.0
    text: str | None = None
    labels: str | None = None  # if tokens were counted from labels, not from the text


@dataclass
class Chunk:
    """The columns of consecutive cuts: what a worker sends back."""

    columns: dict[str, np.ndarray]
    formats: list[Features]
    format_index: np.ndarray
    packed_ids: bytes
    id_hashes: np.ndarray
    lines: int = 0
    refusals: set[str] = field(default_factory=set)
    invalid_line: int | None = None  # of the first cut with an invalid duration, counted within the chunk
    hash_seed: int = field(default_factory=lambda: hash(__name__))  # shared only by a process and its forks
    ids_may_repeat: bool = False  # they are paths or row numbers
    read_from: TableColumns | None = None

    def __len__(self) -> int:
        return len(self.id_hashes)

    def hashes_here(self) -> np.ndarray:
        """``id_hashes`` as this process makes them, if the chunk came from another."""
        return self.id_hashes if self.hash_seed == hash(__name__) else hash_ids(unpack_ids(self.packed_ids))

    def set_columns(self, **values: np.ndarray) -> None:
        for name, column in values.items():
            counts = np.minimum(column, 0xFFFF) if COLUMN_TYPES[name] is np.uint16 else column
            self.columns[name] = counts.astype(COLUMN_TYPES[name], copy=False)

    def set_tokens(self, labels: np.ndarray, tokens: np.ndarray, are_ids: bool, unknown_id: int | None) -> None:
        """``labels`` holds the tokens of all rows end to end, and ``tokens`` how many belong to each."""
        flags, largest = self.columns["flags"], np.full(len(tokens), -1)
        if unknown_id is not None:
            flags[count_per_row(labels == unknown_id, tokens) > UNKNOWN_SHARE * tokens] |= int(Flag.UNKNOWN_PIECES)
        if are_ids and len(labels):
            largest[tokens > 0] = np.maximum.reduceat(labels, _row_starts(tokens))
        self.set_columns(
            tokens=tokens, repeats=count_repeats(labels, tokens), largest_label=largest.clip(-1, 2**31 - 1)
        )

    def of_block(self, block: Block, lines: int, kept: Iterable[bool] = repeat(True)) -> "Chunk":
        """Notes that it was read from this block: a row from each line that is not blank, and is kept."""
        self.lines = lines
        if not (valid := is_valid(self.columns["seconds"])).all():
            self.invalid_line = list(compress(filled_lines(block), kept))[valid.argmin()]
        return self


def is_valid(seconds: float | np.ndarray) -> Any:
    """A bool for a number, a mask for an array."""
    return (seconds > 0) & (seconds < MAX_VALID_SECONDS)


def clip_chunk(
    ids: list[str],
    seconds: Sequence[float] | np.ndarray,
    texts: Sequence[str | None],
    formats: Sequence[Format | int],
    tokenizer: Tokenizer,
) -> Chunk:
    """The chunk of clips with a transcript each. A format is a clip's features, or only its sampling rate."""
    has_null = None in texts
    known = [text or "" for text in texts] if has_null else cast(list[str], texts)
    labels, tokens = tokenizer.encode_all(known)
    words = _count_words(*((labels, tokens) if type(tokenizer) is Tokenizer else Tokenizer().encode_all(known)))
    flags = (words == 0) * Flag.NO_TEXT
    if has_null:
        flags += np.array([text is None for text in texts]) * Flag.NULL_TEXT
    chunk = Chunk({}, *_formats(formats), pack_ids(ids), hash_ids(ids))
    chunk.set_columns(seconds=_floats(seconds), words=words, flags=flags)
    chunk.set_tokens(labels, tokens, tokenizer.gives_ids, tokenizer.unknown_id)
    return chunk


def to_chunk(cuts: list[Cut], tokenizer: Tokenizer) -> Chunk:
    """``cuts`` must be flattened."""
    faults = array("H", [mix_faults(cut) if cut.tracks else plain_faults(cut) for cut in cuts])
    try:
        texts = [only.text or "" for cut in cuts for (only,) in [cut.supervisions]]
    except ValueError:
        texts = [" ".join([s.text for s in cut.supervisions if s.text]) for cut in cuts]
    formats = _formats_of(cuts) if cuts else []
    chunk = clip_chunk([cut.id for cut in cuts], [cut.duration for cut in cuts], texts, formats, tokenizer)
    chunk.set_columns(flags=chunk.columns["flags"] & int(Flag.UNKNOWN_PIECES) | np.frombuffer(faults, np.uint16))
    return chunk


def _format_of(cut: Cut) -> Format:
    one = cut.features
    return one.num_features, one.frame_shift, one.sampling_rate or cut.recording.sampling_rate, one.padding_frames


def _formats_of(cuts: list[Cut]) -> list[Format]:
    """Comparing with the first is much quicker than making a tuple for each cut."""
    size, shift, rate, padding = usual = _format_of(cuts[0])
    return [
        usual
        if one.num_features == size
        and one.frame_shift == shift
        and (one.sampling_rate or cut.recording.sampling_rate) == rate
        and one.padding_frames is padding
        else _format_of(cut)
        for cut in cuts
        for one in [cut.features]
    ]


def _floats(values: Sequence[float] | np.ndarray) -> np.ndarray:
    if isinstance(values, np.ndarray):
        return values
    return np.frombuffer(struct.pack(f"{len(values)}d", *values))  # twice as fast as numpy's own conversions


def count_repeats(ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Tokens equal to the one before, in each row. CTC needs an extra frame for each."""
    same = np.zeros(len(ids), bool)
    np.equal(ids[1:], ids[:-1], out=same[1:])
    same[_row_starts(lengths)] = False
    return count_per_row(same, lengths)


def _count_words(characters: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    letter = characters > 32
    begins = np.empty(len(letter), bool)
    np.greater(letter[1:], letter[:-1], out=begins[1:])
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


def _formats(keys: Sequence[Format | int]) -> tuple[list[Features], np.ndarray]:
    if keys and keys.count(keys[0]) == len(keys):
        numbers, index = {keys[0]: 0}, np.zeros(len(keys), np.uint8)
    else:
        numbers = {}
        index = np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.uint32)
    return [Features(0, 0.0, key) if isinstance(key, int) else Features(*key) for key in numbers], index


def pack_ids(ids: list[str]) -> bytes:
    try:
        encoded = msgspec.msgpack.encode(ids)
    except UnicodeEncodeError:  # lhotse accepts an escaped lone surrogate
        encoded = msgspec.msgpack.encode([text.encode("utf-8", "backslashreplace").decode() for text in ids])
    return isal_zlib.compress(encoded, 0)


def unpack_ids(packed: bytes) -> list[str]:
    return msgspec.msgpack.decode(isal_zlib.decompress(packed))


def hash_ids(ids: list[str]) -> np.ndarray:
    """Among 30 million ids, a clash has odds of 1 in 40,000."""
    return np.fromiter(map(hash, ids), np.int64, len(ids))


def slices(length: int, size: int = 1 << 16) -> Iterator[slice]:
    """Working on a column a slice at a time keeps temporaries in the processor's cache, whatever the corpus."""
    for start in range(0, length, size):
        yield slice(start, min(start + size, length))


def largest_rows(score: np.ndarray, chosen: np.ndarray, count: int, sign: int = 1) -> np.ndarray:
    """The ``count`` chosen rows with the largest ``sign * score``, largest first; earlier rows win ties."""
    best = np.empty(0, np.int64)
    for part in slices(len(score)):
        rows = np.flatnonzero(chosen[part]) + part.start
        if len(best) == count:
            rows = rows[sign * score[rows] > sign * score[best[-1]]]
        if len(rows):
            rows = np.concatenate([best, rows])
            best = rows[np.argsort(-sign * score[rows].astype(np.float64), kind="stable")[:count]]
    return best
