"""Leaving out the few cuts whose text does not match their audio, where they would make every batch small."""

from collections.abc import Callable

import numpy as np
from msgspec import structs

from preflight.corpus.findings import mismatched_text
from preflight.planning.capacity import Capacity
from preflight.planning.faults import Refusals
from preflight.planning.lhotse_settings import SafeSettings
from preflight.planning.selection import Selection

MOST_COST = 0.1  # of the audio a step
FEW_CUTS, FEW_SHARE = 5, 0.01  # more are a trait of the corpus, not slips
USUAL_RATE_FACTOR = 2  # times the median; sound cuts reach about this speaking rate


def without_costly_broken_cuts(
    selection: Selection, capacity: Capacity, best_flags: Callable[[Selection], SafeSettings | None]
) -> Selection:
    """The selection that leaves out least, while each way of batching gets within a tenth of its best."""
    options = [selection, *(selection.copy().refusing(refusals) for refusals in _candidates(selection, capacity))]
    most = max(FEW_CUTS, FEW_SHARE * selection.kept.sum())
    options = [option for option in options if option.kept.any() and selection.kept.sum() - option.kept.sum() <= most]
    if len(options) < 2:
        return selection
    levels = [best_flags(option) for option in options]
    by_flags = [level.forecast.audio_per_step_seconds if level else 0 for level in levels]
    audio = np.array([by_flags, [_one_batch_size(option, capacity) for option in options]]).T
    good = (audio >= (1 - MOST_COST) * audio.max(axis=0)).all(axis=1)
    chosen = options[good.argmax()] if good.any() else options[-1]
    if_kept = {"max_duration_if_kept": levels[0].settings.max_duration if levels[0] else None}
    for place in range(len(selection.dropped), len(chosen.dropped)):
        chosen.dropped[place] = structs.replace(chosen.dropped[place], facts=chosen.dropped[place].facts | if_kept)
    return chosen


def _one_batch_size(selection: Selection, capacity: Capacity) -> int:
    """For a loop whose batches all have the same number of cuts."""
    corpus, kept = selection.corpus, selection.kept
    return int(capacity(corpus.seconds.max(where=kept, initial=0), corpus.tokens.max(where=kept, initial=0)))


def _candidates(selection: Selection, capacity: Capacity) -> list[Refusals]:
    """Each limit is at the edge of the sound cuts, so that it removes none of those."""
    corpus, kept, base = selection.corpus, selection.kept, selection.refusals
    seconds, tokens = corpus.seconds, corpus.tokens
    slow, fast, median = mismatched_text(corpus)
    little = much = None
    longest = float(seconds.max(where=kept & ~slow, initial=0))
    if (past := kept & (seconds > longest)).any():
        little = longest, float((tokens[past] / seconds[past]).max() * 1.001)
    if (wordy := kept & fast).any():
        usual = np.minimum(tokens[wordy], USUAL_RATE_FACTOR * median * seconds[wordy])
        if (capacity(seconds[wordy], tokens[wordy]) < (1 - MOST_COST) * capacity(seconds[wordy], usual)).any():
            fewest = int(tokens[wordy].min())
            sound = float(corpus.tokens_per_second.max(where=kept & ~fast & (tokens >= fewest), initial=median))
            between = (sound * (tokens[wordy] / seconds[wordy]).min()) ** 0.5
            much = fewest, max(float(f"{between:.3g}"), sound * 1.001)
    pairs = dict.fromkeys([(little, None), (None, much), (little, much)])
    return [structs.replace(base, little_text=one, much_text=other) for one, other in pairs if one or other]
