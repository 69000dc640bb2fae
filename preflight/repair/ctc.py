"""The best CTC path for a known text, in time and memory that grow only with the length of the audio."""

import numpy as np

from preflight.units import MiB

BAND_STATES = 3072  # about two minutes of speech, around the best state so far
WIDE_BAND_BYTES = 256 * MiB  # for a second try, when the text has a passage that the audio lacks
_CHUNK_FRAMES = 64  # the band moves between chunks


def best_path(scores: np.ndarray, columns: np.ndarray, can_skip: np.ndarray) -> np.ndarray | None:
    """The state of each frame, or None if the text cannot be finished within the audio.

    :param scores: log-scores by frame and column.
    :param columns: the column that scores each state. Blanks and labels alternate, from a blank to a blank.
    :param can_skip: for each state, whether it may follow the state two before it.
    """
    narrow = min(len(columns), BAND_STATES)
    wide = min(len(columns), 4 * WIDE_BAND_BYTES // len(scores))  # two bits a state and frame
    path = _search(scores, columns, can_skip, narrow)
    return _search(scores, columns, can_skip, wide) if path is None and wide > narrow else path


def _search(scores: np.ndarray, columns: np.ndarray, can_skip: np.ndarray, width: int) -> np.ndarray | None:
    states = len(columns)
    padded = np.full(width + 2, -np.inf, np.float32)
    current, one_back, two_back = padded[2:], padded[1:-1], padded[:-2]
    current[0] = 0.0
    skip_scores = np.where(can_skip, 0, -np.inf).astype(np.float32)
    stayed, skipped = np.empty(width, np.float32), np.empty(width, np.float32)
    chunks = []
    low = 0
    for begin in range(0, len(scores), _CHUNK_FRAMES):
        current -= current.max()
        shift = min(max(int(current.argmax()) - width // 3, 0), states - width - low)
        if shift:
            current[:-shift], current[-shift:] = current[shift:].copy(), -np.inf
            low += shift
        emissions = scores[begin : begin + _CHUNK_FRAMES].astype(np.float32)[:, columns[low : low + width]]
        skips = skip_scores[low : low + width]
        moves = np.empty((len(emissions), 2, width), bool)
        for emission, (by_one, by_two) in zip(np.ascontiguousarray(emissions), moves):
            np.greater(one_back, current, out=by_one)
            np.maximum(one_back, current, out=stayed)
            np.add(two_back, skips, out=skipped)
            np.greater(skipped, stayed, out=by_two)
            np.maximum(skipped, stayed, out=stayed)
            np.add(stayed, emission, out=current)
        chunks.append((low, np.packbits(moves, axis=2, bitorder="little")))

    if low + width < states or not np.isfinite(current[-2:]).any():
        return None
    state = states - 2 + int(current[-2:].argmax())
    path = []
    for low, packed in reversed(chunks):
        bits = packed.data
        for frame in reversed(range(len(packed))):
            path.append(state)
            byte, bit = divmod(state - low, 8)
            state -= 2 if bits[frame, 1, byte] >> bit & 1 else bits[frame, 0, byte] >> bit & 1
    return np.array(path[::-1], np.int64)
