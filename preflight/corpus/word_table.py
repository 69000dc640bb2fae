"""Tokenizing a block of texts with numpy, for a tokenizer that takes each word by itself."""

import threading
from collections.abc import Callable

import numpy as np

SLOT_BITS = 18
KEY_BYTES = 15  # a longer word is not kept; with its length, a key fills two 64-bit numbers
MAX_KEPT_PIECES = 1 << 22
_MASKS = np.array([(1 << 8 * size) - 1 for size in range(9)], np.uint64)
_ODD = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xC2B2AE3D27D4EB4F)


class WordTable(threading.local):
    """Each slot holds a word's bytes and where its pieces are. A word that is not in its slot goes to ``packed``.

    Each thread has a table of its own.
    """

    def __init__(self, packed: Callable[[str], bytes]) -> None:
        self._packed = packed
        self._slots = np.zeros((1 << SLOT_BITS, 3), np.uint64)  # the key's halves; offset and count of the pieces
        self._pieces, self._kept = np.empty(MAX_KEPT_PIECES, np.uint32), 0

    def encode_all(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray] | None:
        """As ``Tokenizer.encode_all``; None where too few of the words are short for the table to pay."""
        if not texts:
            return None
        encoded = [text.encode("utf-8", "replace") for text in texts]
        data = b" ".join([*encoded, bytes(16)])
        ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord(" "))
        starts = np.append(0, ends[:-1] + 1)
        sizes = ends - starts
        is_long = sizes > KEY_BYTES
        if is_long.mean() > 0.2:
            return None
        eights = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
        low = eights[starts] & _MASKS.take(sizes, mode="clip")
        high = eights[starts + 8] & _MASKS.take(sizes - 8, mode="clip") | (sizes + 1).astype(np.uint64) << np.uint64(56)
        slots = ((low * _ODD[0] + high * _ODD[1]) >> np.uint64(64 - SLOT_BITS)).view(np.int64)
        held = self._slots.take(slots, axis=0)
        places, kept = held[:, 2].view(np.int64).copy(), self._kept
        if len(missed := np.flatnonzero((held[:, 0] != low) | (held[:, 1] != high) | is_long)):
            is_new = ~is_long[missed] & (held[missed, 1] == 0)  # a slot's first word stays
            new, missed = missed[is_new], np.concatenate([missed[is_new], missed[~is_new]])
            words = (data[start:end].decode() for start, end in zip(starts[missed].tolist(), ends[missed].tolist()))
            packed = list(map(self._packed, words))
            counts = np.fromiter(map(len, packed), np.int64, len(packed)) // 4
            if kept + counts.sum() > MAX_KEPT_PIECES:
                return None
            self._pieces[kept : kept + counts.sum()] = np.frombuffer(b"".join(packed), np.uint32)
            places[missed] = (kept + np.cumsum(counts) - counts) << 32 | counts
            free, first = np.unique(slots[new], return_index=True)
            self._slots[free] = np.stack([half[new[first]] for half in (low, high, places.view(np.uint64))], axis=1)
            self._kept += int(counts[: len(new)].sum())  # the others' pieces are overwritten by the next block
        counts = places & 0xFFFFFFFF
        after = np.cumsum(counts)
        ids = self._pieces.take(np.repeat((places >> 32) - after + counts, counts) + np.arange(after[-1]))
        text_ends = np.cumsum(np.fromiter(map(len, encoded), np.int64, len(encoded)) + 1) - 1
        return ids, np.diff(after[np.searchsorted(ends, text_ends)], prepend=0)
