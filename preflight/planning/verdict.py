"""Judging sampler settings that the user already has."""

from __future__ import annotations

import math

import numpy as np
from msgspec import Struct, structs

from preflight.corpus.columns import largest_rows
from preflight.corpus.corpus import Corpus
from preflight.corpus.findings import MAX_IDS, Example, Finding, examples_of
from preflight.errors import InputError
from preflight.memory.budget import Budget, budget_for
from preflight.memory.profile import Loaders, Profile
from preflight.memory.shape import Shape
from preflight.notes import Note
from preflight.planning.capacity import Capacity
from preflight.planning.envelope import Envelope, merges_leftovers
from preflight.planning.forecast import peak_bytes
from preflight.planning.keep import KeepRule
from preflight.planning.lengths import Lengths, estimate_bins, first_seconds
from preflight.planning.nothing_fits import OverBudget
from preflight.planning.selection import Selection
from preflight.planning.settings import SamplerSettings

# Cuts with these findings stop training, whatever the batch.
FATAL_KINDS = ("too_short_for_model", "too_long_for_model", "too_many_tokens", "cannot_fit")


class WorstBatch(Struct, frozen=True):
    shape: Shape
    peak_bytes: int
    fits: bool
    ids: tuple[str, ...]  # the longest cut first; MAX_IDS at most
    longest: Example
    most_tokens: Example
    is_merged_leftovers: bool = False


class Replay(Struct, frozen=True):
    """lhotse's own sampler, run over the first epochs. Meeting no bad batch there proves nothing."""

    epochs: int  # completed
    batches: int
    worst_shape: Shape | None
    worst_peak_bytes: int
    failed_at: tuple[int, int] | None  # the epoch and step, from 0, of the first batch that does not fit
    failed_ids: tuple[str, ...] = ()
    unsampled_share: float | None = None  # of the cuts, in an epoch


class Nearest(Struct, frozen=True):
    """The safe settings closest to the judged ones, with the length filter that they need."""

    settings: SamplerSettings
    keep: KeepRule
    needs_filter: bool
    corners: tuple[Shape, ...]


class Verdict(Struct, frozen=True, kw_only=True):
    """What :func:`preflight.check` returns."""

    safe: bool
    settings: SamplerSettings
    profile: Profile
    budget: Budget
    worst: WorstBatch
    corners: tuple[Shape, ...]  # the worst shapes of these settings if they are safe, else of the nearest
    findings: tuple[Finding, ...]  # cuts that the user's filter removes, or that the model or card cannot take
    cuts: int
    never_sampled_cuts: int  # in any epoch: filtered out, or in a bucket that never fills
    lost_share: float  # of the remaining audio in an epoch, at most
    nearest: Nearest | None
    replay: Replay | None = None
    validation: Verdict | None = None
    confirmed: bool = False  # its worst shapes were run
    notes: tuple[Note, ...] = ()

    def __repr__(self) -> str:
        return f"Verdict({'safe' if self.safe else 'unsafe'}, worst batch {self.worst.shape})"

    def _repr_html_(self) -> str:
        from preflight.report.html import verdict_html

        return verdict_html(self)

    @property
    def never_sampled_share(self) -> float:
        return self.never_sampled_cuts / self.cuts


def judge(
    corpus: Corpus,
    profile: Profile,
    settings: SamplerSettings,
    memory: str | int | None = None,
    *,
    dev: Corpus | None = None,
    dev_settings: SamplerSettings | None = None,
    min_cut_seconds: float | None = None,
    max_cut_seconds: float | None = None,
) -> Verdict:
    """``min_cut_seconds`` and ``max_cut_seconds`` are the user's own filter, which recipes apply to training only."""
    profile.token_unit.require(corpus.token_unit, "The profile", "the corpus")
    capacity = Capacity(profile, budget_for(profile.device, profile.model, memory, settings.world_size))
    selection = Selection(corpus).within(min_cut_seconds, max_cut_seconds).require_some()
    sampled = selection.kept.copy()
    selection.for_model(profile.limits).require_some().for_card(capacity)
    if not selection.kept.any():
        shortest = largest_rows(corpus.seconds, sampled, 1, sign=-1)[0]
        needed = profile.train.upper_bytes(1, corpus.seconds[shortest], corpus.tokens[shortest])
        raise OverBudget(profile.model, capacity.budget, float(needed))
    fatal = any(found.kind in FATAL_KINDS for found in selection.dropped)
    keep = selection.rule(capacity)

    envelope = _envelope(corpus, sampled, capacity, settings)
    corners = envelope.corners(settings)
    fits = [shape.cuts <= max(int(capacity.by_memory(shape.seconds, shape.tokens)), 1) for shape in corners]
    safe = all(fits) and not fatal

    validation = None
    if dev is not None:
        dev_settings = dev_settings or _dev_settings(settings, profile.model.loaders, dev)
        validation = judge(dev, profile.for_validation(), dev_settings, memory)

    # Without a fatal cut the user's filter stays as it is, and so do the bins.
    safe_envelope = _envelope(corpus, selection.kept, capacity, settings) if fatal else envelope
    most = np.inf
    if validation is not None and not validation.safe and validation.settings.max_duration == settings.max_duration:
        most = (validation.nearest and validation.nearest.settings.max_duration) or 0
    nearest = None
    if (nearest_settings := _nearest(safe_envelope, settings, most)) is not None:
        nearest = Nearest(nearest_settings, keep, fatal, keep.bound(safe_envelope.corners(nearest_settings)))

    never_filled = envelope.never_filled(settings) & settings.drop_last & (not settings.is_strict)
    never_sampled = len(corpus) - sampled.sum() + (envelope.spans.stop - envelope.spans.first)[never_filled].sum()
    lost = envelope.lost_share(settings)
    notes = [] if corpus.valid.all() else [Note("invalid_durations")]
    if _buffer_can_stall(envelope, settings):
        lost, notes = 1.0, [Note("buffer_can_stall"), *notes]
    if settings.sampler == "weighted" and settings.num_samples:
        lost = max(lost, 1 - settings.num_samples / len(envelope.lengths.ordered))
    return Verdict(
        safe=safe and (validation is None or validation.safe),
        settings=settings,
        profile=profile,
        budget=capacity.budget,
        worst=_worst_batch(corpus, sampled, envelope, capacity, corners, fits),
        corners=keep.bound(corners) if safe else nearest.corners if nearest else (),
        findings=tuple(found for found in selection.dropped if found.kind != "past_length_limit"),
        cuts=len(corpus),
        never_sampled_cuts=int(never_sampled),
        lost_share=lost,
        nearest=nearest,
        validation=validation,
        notes=tuple(notes),
    )


def bins_of(corpus: Corpus, sampled: np.ndarray, settings: SamplerSettings) -> tuple[float, ...]:
    if settings.sampler != "bucketing":
        return ()
    if settings.duration_bins is not None:
        return settings.duration_bins
    first = first_seconds(corpus, sampled, settings.num_cuts_for_bins_estimate)
    if settings.num_buckets > len(first):
        raise InputError(f"num_buckets is {settings.num_buckets}, and lhotse refuses more than the {len(first)} cuts.")
    return estimate_bins(first, settings.num_buckets)


def _envelope(corpus: Corpus, sampled: np.ndarray, capacity: Capacity, settings: SamplerSettings) -> Envelope:
    edges = bins = bins_of(corpus, sampled, settings)
    if settings.is_strict:  # exact at this max_duration, and within a fraction of a percent at any other
        low, high = corpus.seconds.min(where=sampled, initial=np.inf), corpus.seconds.max(where=sampled, initial=0)
        budget = settings.max_duration or 0
        edges = (*np.geomspace(low, high, 1000), *(budget / np.arange(1, min(budget / low + 2, 5000))))
    return Envelope(Lengths(corpus, sampled, edges), capacity, bins, settings.is_strict)


def _dev_settings(settings: SamplerSettings, loaders: Loaders, dev: Corpus) -> SamplerSettings:
    cuts = int(dev.valid.sum())
    return SamplerSettings(
        sampler="bucketing" if cuts > 1 else "dynamic",
        max_duration=settings.max_duration,
        max_cuts=None if settings.max_duration else settings.max_cuts,
        num_buckets=min(loaders.dev_buckets or 10, cuts),
        shuffle=False,
        world_size=settings.world_size,
    )


def _nearest(envelope: Envelope, settings: SamplerSettings, most: float) -> SamplerSettings | None:
    if settings.max_duration is not None and (duration := int(min(envelope.safe_max_duration(settings), most))) > 0:
        return structs.replace(settings, max_duration=duration)
    if most == 0:
        return None
    return structs.replace(
        settings, max_cuts=int(envelope.fitting_anywhere if merges_leftovers(settings) else envelope.fitting.min())
    )


def _buffer_can_stall(envelope: Envelope, settings: SamplerSettings) -> bool:
    dropping = settings.sampler == "bucketing" and settings.drop_last
    return dropping and (envelope.most_cuts(settings) - 1).sum() >= settings.buffer_size


def _worst_batch(
    corpus: Corpus,
    sampled: np.ndarray,
    envelope: Envelope,
    capacity: Capacity,
    corners: list[Shape],
    fits: list[bool],
) -> WorstBatch:
    peaks = peak_bytes(capacity, corners)
    place = int(np.lexsort((peaks, np.logical_not(fits) | (peaks > capacity.budget.usable_bytes)))[-1])
    shape, merged = corners[place], place == len(envelope.spans.first)
    shortest = 0.0 if merged else envelope.lengths.ordered[envelope.spans.first[place]]
    members = sampled & (corpus.seconds >= shortest) & (corpus.seconds <= shape.seconds)
    longest, wordiest = (largest_rows(column, members, 1) for column in (corpus.seconds, corpus.tokens))
    peak = float(peaks[place])
    if shape.cuts == 1:  # one real cut, not one's length with another's text
        alone = [Shape(1, float(corpus.seconds[row[0]]), int(corpus.tokens[row[0]])) for row in (longest, wordiest)]
        costs = peak_bytes(capacity, alone)
        shape, peak = alone[int(costs.argmax())], float(costs.max())
        longest = wordiest = (longest, wordiest)[int(costs.argmax())]
    fitting = bool(shape.cuts <= capacity.by_memory(shape.seconds, shape.tokens))
    members[longest] = False
    others = min(shape.cuts, MAX_IDS) - 1
    rows = np.concatenate([longest, largest_rows(corpus.seconds, members, others, sign=-1) if others else longest[:0]])
    first, most = examples_of(corpus, np.concatenate([longest, wordiest]))
    return WorstBatch(shape, math.ceil(peak), fitting, tuple(corpus.ids.take(rows)), first, most, merged)
