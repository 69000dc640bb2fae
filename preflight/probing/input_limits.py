"""Limits that a model shows only by failing: its shortest input, and its most tokens.

A limit drops cuts, so one is accepted only where the failure repeats and goes away with the size alone.
"""

import numpy as np
from msgspec import structs

from preflight.corpus.columns import largest_rows
from preflight.corpus.corpus import Corpus
from preflight.errors import InputError
from preflight.memory.limits import Limits
from preflight.memory.shape import Shape
from preflight.notes import Note
from preflight.probing import ranks
from preflight.probing.corners import cut_shape
from preflight.probing.explorer import Explorer
from preflight.probing.failures import can_come_from_size
from preflight.probing.prober import Prober, StepResult


def with_shortest_input(
    prober: Prober, train: Explorer, corpus: Corpus, kept: np.ndarray, limits: Limits, working: Shape
) -> Limits:
    """Run the shortest cut alone, as the last batch of an epoch can. If the model refuses it, find where it stops."""
    row = largest_rows(corpus.seconds, kept, 1, sign=-1)[0]
    shape = cut_shape(corpus, row)
    if shape.seconds >= working.seconds:
        return limits
    shape = structs.replace(shape, tokens=min(shape.tokens, 1))  # so that only its length can be the cause

    def run(seconds: float) -> StepResult:
        return prober.run(structs.replace(shape, seconds=float(seconds)), shortened=True)

    refused = run(shape.seconds)
    if refused.ok and limits.longest(shape.seconds) == shape.seconds * limits.shortest_factor:
        train.measurements.append(refused.measurement)
    if refused.status != "error":
        return limits
    if not _is_refusal(prober, refused, corpus, row) or run(shape.seconds).ok:
        _raise_for_cut(prober, refused, corpus, row)

    lengths = np.unique(corpus.seconds[kept & (corpus.seconds <= working.seconds)])
    low, high = 0, len(lengths) - 1
    while high - low > 1 and lengths[high] - lengths[low] > 0.005:
        middle = int(np.clip(np.searchsorted(lengths, (lengths[low] * lengths[high]) ** 0.5), low + 1, high - 1))
        low, high = (middle, high) if _is_refusal(prober, run(lengths[middle]), corpus, row) else (low, middle)
    if lengths[high] == working.seconds:  # perhaps the length was never the cause
        prober.raise_failure(run(working.seconds))
    prober.notes.append(Note("short_cut_fails", {"limit": float(lengths[low]), "cause": _cause(refused)}))
    # A hair under, so that converting back to the manifest's seconds cannot round above the cut that worked.
    return structs.replace(limits, min_cut_seconds=float(lengths[high] * limits.shortest_factor * (1 - 1e-12)))


def with_most_tokens(
    prober: Prober, refused: StepResult, working_tokens: int, corpus: Corpus, kept: np.ndarray, limits: Limits
) -> Limits:
    """``refused`` had more tokens than ``working_tokens``, the most that had run."""
    failed = refused.measurement.shape
    too_wordy = kept & (corpus.tokens >= failed.tokens)
    row = largest_rows(corpus.seconds, too_wordy if too_wordy.any() else kept, 1, sign=-1)[0]

    def run(tokens: int, seconds: float = failed.seconds) -> StepResult:
        return prober.run(Shape(1, seconds, tokens), refused.validation)

    low, high = working_tokens, failed.tokens
    if (
        not _is_refusal(prober, refused, corpus, row)
        or not run(low).ok
        or not _is_refusal(prober, run(high), corpus, row)
    ):
        _raise_for_cut(prober, refused, corpus, row)
    while high - low > 1:
        middle = (low + high) // 2
        result = run(middle)
        low, high = (low, middle) if _is_refusal(prober, result, corpus, row) or not result.ok else (middle, high)

    longer = run(high, min(1.5 * failed.seconds, limits.for_manifest().max_cut_seconds or np.inf))
    if longer.ok and longer.measurement.shape.tokens >= high:
        raise InputError(
            f"The model fails on {high:,} tokens in {failed.seconds:g} s ({_cause(refused)}), but takes them in a "
            f"longer cut. {_name(corpus, row)} has that many. Say how many frames a token needs, with "
            "Limits(frames=FrameRule(...)), and such cuts are left out."
        )
    if not low:
        _raise_for_cut(prober, refused, corpus, row)
    prober.notes.append(Note("many_tokens_fail", {"limit": low, "cause": _cause(refused)}))
    return structs.replace(limits, max_tokens=low)


def _is_refusal(prober: Prober, result: StepResult, corpus: Corpus, row: int) -> bool:
    """Raises an error that no size explains."""
    if result.status == "error" and not any(ranks.gather(can_come_from_size(result.error))):
        _raise_for_cut(prober, result, corpus, row)
    return result.status == "error"


def _raise_for_cut(prober: Prober, result: StepResult, corpus: Corpus, row: int) -> None:
    prober.raise_failure(result, f" {_name(corpus, row)} is of about that size.")


def _name(corpus: Corpus, row: int) -> str:
    return f"Cut {corpus.ids.take(np.array([row]))[0]!r} ({corpus.seconds[row]:g} s, {corpus.tokens[row]:,} tokens)"


def _cause(result: StepResult) -> str:
    return ranks.gather(f"{type(result.error).__name__}: {result.error}".partition("\n")[0][:200])[0]
