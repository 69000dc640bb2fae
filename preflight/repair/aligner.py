"""Word times for a long cut that has none, by forced alignment, and whether they can be trusted."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from preflight.errors import InputError
from preflight.extras import import_extra
from preflight.repair.acoustics import AcousticModel
from preflight.repair.audio import Audio
from preflight.repair.ctc import best_path
from preflight.repair.cuts import Fault, RawCut, Turn
from preflight.repair.timings import Boundaries, Pause
from preflight.repair.words import SENTENCE_END, Words

MIN_SECONDS, MAX_SECONDS = 0.5, 12 * 3600

# Scores of a frame, where the model's own choice has 0.
STRAY_SPEECH_SCORE = -3.0  # speech between words; without it the text would be stretched over a missing sentence
WILDCARD_SPEECH_SCORE, WILDCARD_SILENCE_SCORE = -1.0, -0.1  # within a word that cannot be spelled

# Agreement is the share of a text's letters that the model heard where the alignment puts them.
HEARD_SCORE = -2.0
MIN_AGREEMENT = 0.6  # of the whole supervision
MIN_PASSAGE_AGREEMENT, PASSAGE_LETTERS = 0.5, 40
MIN_EDGE_AGREEMENT, EDGE_LETTERS = 0.7, 8  # on each side of a split
MAX_STRAY_LETTERS, STRAY_SECONDS = 24, 3.0  # speech that is not in the text, within so many seconds
MAX_WILDCARD_SECONDS = 6.0  # a numeral that lasts longer has swallowed other speech
MAX_LETTER_SECONDS = 0.6  # a word that waits longer for its next letter has borrowed one
UNSPACED_PAUSE_SECONDS = 0.2  # without spaces, only a pause shows that two characters are in different words

_SILENCE, _BETWEEN_WORDS, _WILDCARD = 0, -2, -1  # columns of the scores


@dataclass
class _Alignment:
    """Columns over the letters of the text. A word that cannot be spelled has one, a wildcard."""

    firsts: np.ndarray  # of each word, its first letter; and one past the end
    starts: np.ndarray
    ends: np.ndarray
    spelled: np.ndarray
    heard: np.ndarray
    stray_times: np.ndarray  # where the model heard a letter between words


class Aligner:
    """Loads its model when the first cut needs it."""

    def __init__(self, name: str, device: str = "cpu", progress: bool = True) -> None:
        import_extra("transformers", "align", "--align")
        _require_device(device)
        self._name, self._device, self._progress = name, device, progress

    @cached_property
    def model(self) -> AcousticModel:
        return AcousticModel(self._name, self._device)

    def __call__(self, open_audio: Callable[[RawCut], Audio], cut: RawCut, turn: Turn) -> Boundaries:
        start, end = max(turn.start, 0.0), min(turn.end, cut.seconds)
        if not MIN_SECONDS <= end - start <= MAX_SECONDS:
            raise Fault("no_evidence", "unalignable_length", shortest=MIN_SECONDS, hours=MAX_SECONDS // 3600)
        words, audio = Words(turn.text), open_audio(cut)
        spellings = [self.model.speller.spell(word) for word in words.spellings()]
        ids = sorted({number for spelling in spellings for number in spelling})
        if 2 * sum(map(bool, spellings)) <= len(spellings):
            raise Fault("poor_alignment", "unspellable")
        alignment = align_letters(spellings, ids, *self.model.scores(audio, start, end, ids, self._progress))
        if (agreement := alignment.heard[alignment.spelled].mean()) < MIN_AGREEMENT:
            raise Fault("poor_alignment", "agreement", share=float(agreement))
        doubtful = _doubtful_passages(alignment)
        return Boundaries("alignment", _pauses(alignment, words, turn, doubtful), doubtful)


def _require_device(device: str) -> None:
    import torch

    try:
        parsed = torch.device(device)
    except RuntimeError:
        raise InputError(f"device is {device!r}, expected cpu or a GPU such as cuda:0.") from None
    if parsed.type == "cuda" and (parsed.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"There is no {device}: torch sees {torch.cuda.device_count()} GPUs. Leave out --gpu to align on the CPU."
        )


def align_letters(
    spellings: list[tuple[int, ...]], ids: list[int], times: np.ndarray, scores: np.ndarray
) -> _Alignment:
    column_of = {number: column for column, number in enumerate(ids, 1)}
    letters = np.array([c for spelling in spellings for c in [column_of[n] for n in spelling] or [_WILDCARD]])
    firsts = np.cumsum([0, *[len(spelling) or 1 for spelling in spellings]])
    silence = scores[:, _SILENCE]
    speech = silence < 0
    wildcard = np.where(speech, WILDCARD_SPEECH_SCORE, WILDCARD_SILENCE_SCORE).astype(scores.dtype)
    scores = np.column_stack([scores, np.maximum(silence, STRAY_SPEECH_SCORE), wildcard])
    columns = np.full(2 * len(letters) + 1, _SILENCE)
    columns[1::2], columns[2 * firsts] = letters, _BETWEEN_WORDS
    can_skip = np.zeros(len(columns), bool)
    can_skip[3::2] = letters[1:] != letters[:-1]
    if len(letters) > len(times) or (path := best_path(scores, columns, can_skip)) is None:
        raise Fault("poor_alignment", "unfinished")

    states = np.arange(1, len(columns), 2)
    first_frames, last_frames = np.searchsorted(path, states), np.searchsorted(path, states, "right") - 1
    on_path = scores[np.arange(len(path)), columns[path]].astype(np.float32)
    best = np.maximum.reduceat(np.where(path % 2 == 1, on_path, -np.inf), first_frames)
    spelled = letters != _WILDCARD
    stray = (silence < HEARD_SCORE) & (columns[path] == _BETWEEN_WORDS)
    half_frame = (times[-1] - times[0]) / max(len(times) - 1, 1) / 2
    starts, ends = times[first_frames] - half_frame, times[last_frames] + half_frame
    return _Alignment(firsts, starts, ends, spelled, spelled & (best >= HEARD_SCORE), times[stray])


def _doubtful_passages(alignment: _Alignment) -> list[tuple[float, float]]:
    """Stretches in which the text has words that the audio lacks, or the audio has words that the text lacks."""
    letters = np.flatnonzero(alignment.spelled)
    passages: list[tuple[float, float]] = []
    if len(letters) >= PASSAGE_LETTERS:
        agreement = np.convolve(alignment.heard[letters], np.ones(PASSAGE_LETTERS), "valid") / PASSAGE_LETTERS
        poor = np.flatnonzero(agreement < MIN_PASSAGE_AGREEMENT)
        passages += zip(alignment.starts[letters[poor]], alignment.ends[letters[poor + PASSAGE_LETTERS - 1]])
    firsts, lasts = alignment.stray_times[:-MAX_STRAY_LETTERS], alignment.stray_times[MAX_STRAY_LETTERS:]
    dense = lasts - firsts < STRAY_SECONDS
    passages += zip(firsts[dense], lasts[dense])
    swollen = ~alignment.spelled & (alignment.ends - alignment.starts > MAX_WILDCARD_SECONDS)
    passages += zip(alignment.starts[swollen], alignment.ends[swollen])
    joined: list[tuple[float, float]] = []
    for start, end in sorted(passages):
        if joined and start <= joined[-1][1]:
            start, end = joined[-1][0], max(joined.pop()[1], end)
        joined.append((float(start), float(end)))
    return joined


def _pauses(alignment: _Alignment, words: Words, turn: Turn, doubtful: list[tuple[float, float]]) -> list[Pause]:
    """The word boundaries at which the model heard both words, and nothing between them."""
    heard, starts, ends = alignment.heard, alignment.starts, alignment.ends
    firsts = alignment.firsts.tolist()
    waits = np.append(starts[1:] - ends[:-1], 0.0)
    passages = np.array(doubtful).reshape(-1, 2)

    def is_solid(word: int) -> bool:
        first, last = firsts[word], firsts[word + 1]
        return 2 * heard[first:last].sum() >= last - first and not (waits[first : last - 1] > MAX_LETTER_SECONDS).any()

    def is_quiet(start: float, end: float) -> bool:
        before, after = np.searchsorted(alignment.stray_times, [start, end])
        return after - before <= 1 and not ((passages[:, 0] < end) & (passages[:, 1] > start)).any()

    def agrees(first: int, last: int) -> bool:
        return bool(heard[max(first, 0) : last].mean() >= MIN_EDGE_AGREEMENT)

    solid = [is_solid(word) for word in range(len(words))]
    pauses = []
    if solid[0] and agrees(0, EDGE_LETTERS) and is_quiet(turn.start, starts[0]):
        pauses.append(Pause(turn.start, float(starts[0]), 0, SENTENCE_END))
    for word, letter in enumerate(firsts[1:-1]):
        start, end = float(ends[letter - 1]), float(starts[letter])
        if not (solid[word] and solid[word + 1] and (division := words.division_after(word))):
            continue
        if words.touches_next(word) and end - start < UNSPACED_PAUSE_SECONDS:
            continue
        if agrees(letter - EDGE_LETTERS, letter) and agrees(letter, letter + EDGE_LETTERS) and is_quiet(start, end):
            pauses.append(Pause(start, end, *division))
    if solid[-1] and agrees(len(heard) - EDGE_LETTERS, len(heard)) and is_quiet(ends[-1], turn.end):
        pauses.append(Pause(float(ends[-1]), turn.end, len(turn.text), SENTENCE_END))
    return pauses
