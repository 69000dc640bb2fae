"""Judging sampler settings that the user already has: safe means no crash, and little data skipped."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from msgspec import Struct, structs

from preflight.corpus.columns import largest_rows
from preflight.corpus.corpus import Corpus
from preflight.corpus.findings import Finding
from preflight.corpus.lhotse_internals import checkpoint_fault
from preflight.errors import InputError
from preflight.memory.budget import Budget, budget_for
from preflight.memory.profile import Loaders, Profile
from preflight.memory.shape import Shape
from preflight.notes import Note
from preflight.planning.capacity import Capacity
from preflight.planning.envelope import Envelope, merges_leftovers
from preflight.planning.faults import REFUSED_FLAGS
from preflight.planning.keep import KeepRule
from preflight.planning.lengths import Lengths, estimate_bins, first_seconds
from preflight.planning.nothing_fits import OverBudget
from preflight.planning.selection import Selection
from preflight.planning.settings import SamplerSettings
from preflight.planning.worst_batch import WorstBatch, worst_batch

MAX_NEVER_SAMPLED_SHARE = 0.02  # of the hours that the user's filter keeps
MAX_LOST_SHARE = 0.2  # in an epoch at worst; a usual epoch loses half of the worst
ASKED_FOR = ("below_min_cut_seconds", "above_max_cut_seconds")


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
    problems: tuple[Note, ...] = ()  # why not, apart from those of validation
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
        from preflight.integrations import advice_class
        from preflight.report.html import verdict_html

        return verdict_html(self, advice_class(self.profile))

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
    dev_settings: SamplerSettings | Sequence[SamplerSettings] | None = None,
    min_cut_seconds: float | None = None,
    max_cut_seconds: float | None = None,
    filtered: bool = False,
) -> Verdict:
    """The last three describe the user's own filter. Recipes apply its limits on length to training only."""
    profile.token_unit.require(corpus.token_unit, "The profile", "the corpus")
    capacity = Capacity(
        profile, budget_for(profile.device, profile.model, memory, settings.world_size, profile.device.allocator)
    )
    selection = Selection(corpus).within(min_cut_seconds, max_cut_seconds).require_some()
    sampled = selection.kept.copy()
    selection.for_model(profile.limits).require_some().for_card(capacity)
    if not selection.kept.any():
        shortest = largest_rows(corpus.seconds, sampled, 1, sign=-1)[0]
        needed = profile.train.upper_bytes(1, corpus.seconds[shortest], corpus.tokens[shortest])
        raise OverBudget(profile.model, capacity.budget, float(needed))
    findings = tuple(found for found in selection.dropped if filtered or found.kind != "past_length_limit")
    keep, sampled = selection.rule(capacity), selection.kept if filtered else sampled
    crashing = 0 if filtered else sum(found.count for found in findings if found.kind not in ASKED_FOR)
    crashing += 0 if filtered else _invalid_cuts(corpus, min_cut_seconds, max_cut_seconds)

    envelope = _envelope(corpus, sampled, capacity, settings)
    corners = envelope.corners(settings)
    fits = [shape.cuts <= max(int(capacity.by_memory(shape.seconds, shape.tokens)), 1) for shape in corners]
    worst = worst_batch(corpus, sampled, envelope, capacity, corners, fits)
    problems = [Note("over_budget")] * (not (all(fits) and worst.fits))
    problems += [Note("cuts_crash", {"cuts": crashing})] * bool(crashing)
    problems += _skipping(envelope, settings)
    if keep.refusals.flags != REFUSED_FLAGS["any"] and (twice := int(sampled[corpus.duplicate_rows].sum())):
        problems.append(Note("duplicate_ids", {"cuts": twice}))

    validation, most, wanted, loaders = None, np.inf, settings, profile.model.loaders
    if dev is not None:
        if isinstance(dev_settings, Sequence):
            candidates = list(zip(dev.by_source(), dev_settings, strict=True))
        else:
            candidates = [
                (dev, one) for one in ([dev_settings] if dev_settings else _dev_settings(settings, loaders, dev))
            ]
        validation, dev_most = _judge_dev(candidates, profile.for_validation(), memory, filtered)
        most = dev_most if validation.settings.max_duration == settings.max_duration else np.inf
        dev_cuts = validation.cuts - validation.never_sampled_cuts
        if dev_settings is None and loaders.dev_buckets is None and settings.num_buckets > dev_cuts:
            problems.append(Note("more_buckets_than_dev_cuts", {"cuts": dev_cuts}))
            wanted = structs.replace(settings, num_buckets=max(dev_cuts, 2))

    # Without a cut that crashes, the user's filter stays as it is, and so do the bins.
    unchanged = not crashing and wanted is settings
    safe_envelope = (
        envelope if unchanged else _envelope(corpus, selection.kept if crashing else sampled, capacity, wanted)
    )
    nearest_settings = _nearest(safe_envelope, wanted, most)
    if nearest_settings is not None and _skipping(safe_envelope, nearest_settings):
        nearest_settings = _nearest(safe_envelope, structs.replace(wanted, drop_last=False), most)
    nearest = None
    if nearest_settings is not None:
        nearest = Nearest(nearest_settings, keep, bool(crashing), keep.bound(safe_envelope.corners(nearest_settings)))

    never_filled = _never_filled(envelope, settings)
    never_sampled = len(corpus) - sampled.sum() + (envelope.spans.stop - envelope.spans.first)[never_filled].sum()
    lost = _lost_share(envelope, settings)
    if settings.sampler == "weighted" and settings.num_samples:
        lost = max(lost, 1 - settings.num_samples / len(envelope.lengths.ordered))
    return Verdict(
        safe=not problems and (validation is None or validation.safe),
        problems=tuple(problems),
        settings=settings,
        profile=profile,
        budget=capacity.budget,
        worst=worst,
        corners=keep.bound(corners) if not problems else nearest.corners if nearest else (),
        findings=findings,
        cuts=len(corpus),
        never_sampled_cuts=int(never_sampled),
        lost_share=lost,
        nearest=nearest,
        validation=validation,
        notes=(Note("buffer_can_stall"),) * bool(_buffer_can_stall(envelope, settings)),
    )


def with_checkpoint_fault(verdict: Verdict, sources: object) -> Verdict:
    """lhotse 2 cannot save most stock samplers. That stops a script that saves its sampler; others are warned."""
    fault = checkpoint_fault(sources, verdict.settings.sampler, verdict.settings.world_size)
    if fault is None:
        return verdict
    note = Note(f"checkpoint_{fault}")
    if fault in ("one_rank_only", "skips_files") or not verdict.profile.model.loaders.saves_sampler:
        return structs.replace(verdict, notes=(*verdict.notes, note))
    return structs.replace(verdict, safe=False, problems=(*verdict.problems, note))


def _invalid_cuts(corpus: Corpus, low: float | None, high: float | None) -> int:
    """Those that pass the user's filter."""
    seconds = corpus.seconds[~corpus.valid]
    if low is None and high is None:
        return len(seconds)
    return int(((seconds >= (-np.inf if low is None else low)) & (seconds <= (high or np.inf))).sum())


def _judge_dev(
    candidates: list[tuple[Corpus, SamplerSettings]], profile: Profile, memory: str | int | None, filtered: bool
) -> tuple[Verdict, float]:
    """The worst verdict among the samplers that validation may use, and a ``max_duration`` that suits them all."""
    verdicts = []
    for dev, settings in candidates:
        if filtered and (kept := int(Selection(dev).for_model(profile.limits).kept.sum())) > 1:
            settings = structs.replace(settings, num_buckets=min(settings.num_buckets, kept))
        verdicts.append(judge(dev, profile, settings, memory, filtered=filtered))
    limits = [(one.nearest and one.nearest.settings.max_duration) or 0 for one in verdicts]
    worst = max(verdicts, key=lambda one: (not one.safe, one.worst.peak_bytes))
    corners = tuple(dict.fromkeys(shape for one in verdicts for shape in one.corners))
    return structs.replace(worst, corners=corners), min(limits)


def _never_filled(envelope: Envelope, settings: SamplerSettings) -> np.ndarray:
    return envelope.never_filled(settings) & settings.drop_last & (not settings.is_strict)


def _lost_share(envelope: Envelope, settings: SamplerSettings) -> float:
    return 1.0 if _buffer_can_stall(envelope, settings) else envelope.lost_share(settings)


def _skipping(envelope: Envelope, settings: SamplerSettings) -> list[Note]:
    audio = envelope.spans.audio
    never, lost = float(audio[_never_filled(envelope, settings)].sum() / audio.sum()), _lost_share(envelope, settings)
    if never > MAX_NEVER_SAMPLED_SHARE:
        return [Note("buckets_never_fill", {"share": never})]
    return [Note("epoch_loses_much", {"share": lost})] * (lost > MAX_LOST_SHARE)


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


def _dev_settings(settings: SamplerSettings, loaders: Loaders, dev: Corpus) -> list[SamplerSettings]:
    cuts = int(dev.valid.sum())
    duration = loaders.dev_max_duration or settings.max_duration
    return [
        SamplerSettings(
            sampler="bucketing" if cuts > 1 else "dynamic",
            max_duration=duration,
            max_cuts=None if duration else settings.max_cuts,
            num_buckets=min(count, cuts),
            shuffle=False,
            world_size=settings.world_size,
        )
        for count in loaders.dev_bucket_counts(settings.num_buckets)
    ]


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
