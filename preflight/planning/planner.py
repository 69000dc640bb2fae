"""``plan``: a corpus and a profile in, a :class:`Plan` out."""

from itertools import chain

import numpy as np
from msgspec import structs

from preflight.corpus.corpus import Corpus
from preflight.errors import InputError
from preflight.memory.budget import budget_for
from preflight.memory.profile import Profile
from preflight.notes import Note
from preflight.planning import lhotse_settings as settings
from preflight.planning.buckets import BucketSearch
from preflight.planning.capacity import Capacity
from preflight.planning.keep import KeepRule
from preflight.planning.lengths import Lengths, estimate_bins, first_seconds
from preflight.planning.nothing_fits import OverBudget
from preflight.planning.plan import Plan, PlannedData, Request, TighterLimits
from preflight.planning.selection import Selection

ROUND_LIMITS = (600, 300, 120, 60, 40, 30, 20, 15, 10, 8, 6, 4)
PRICED_LIMITS = 5
USUAL_MIN_SECONDS, USUAL_MAX_SECONDS = 1.0, 20.0  # the recipes' habit


def plan(
    corpus: Corpus,
    profile: Profile,
    memory: str | int | None = None,
    *,
    dev: Corpus | None = None,
    world_size: int | None = None,
    min_cut_seconds: float | None = None,
    max_cut_seconds: float | None = None,
    max_batch_seconds: float | None = None,
) -> Plan:
    """The largest batches that the profile says will fit. :func:`preflight.confirm` then runs the worst of them.

    >>> larger = preflight.plan(corpus, profile, "48MiB", max_cut_seconds=20)

    :param memory: the card's size before deductions, such as ``"24GiB"``. Default: as the profile was measured.
    :param dev: the validation corpus; it gets a plan of its own, ``plan.validation``.
    :param min_cut_seconds: and ``max_cut_seconds``; by default every cut that can be trained on is kept.
    :param max_batch_seconds: a cap on padded audio a batch.
    """
    if max_batch_seconds is not None and not 0 < max_batch_seconds < np.inf:
        raise InputError(f"max_batch_seconds is {max_batch_seconds}, expected seconds above 0.")
    request = Request(
        min_cut_seconds=min_cut_seconds,
        max_cut_seconds=None if max_cut_seconds == np.inf else max_cut_seconds,
        max_batch_seconds=max_batch_seconds,
    )
    budget = budget_for(profile.device, profile.model, memory, world_size)
    training = _Planner(corpus, Capacity(profile, budget, max_batch_seconds), request)
    if dev is None:
        return training.plan(np.inf)
    validation = _Planner(dev, Capacity(profile.for_validation(), budget), Request(), is_dev=True)
    result = training.plan(validation.most_duration())
    notes = [] if profile.validation else [Note("no_validation_step")]
    return structs.replace(result, validation=validation.plan(result.max_duration or 0), notes=(*result.notes, *notes))


def replan(old: Plan, profile: Profile, corpus: Corpus, dev: Corpus | None) -> Plan:
    """The same request, with what has been measured since."""
    return plan(
        corpus, profile, old.budget.card_bytes, dev=dev, world_size=old.budget.world_size, **structs.asdict(old.request)
    )


def _worth_pricing(first: np.ndarray, keep: KeepRule) -> list[tuple[float, float]]:
    """Pairs of limits that keep at least half the audio: tighter maxima, then the same with the usual minimum."""
    low, high = keep.min_cut_seconds, keep.max_cut_seconds
    maxima = [float(limit) for limit in ROUND_LIMITS if limit < high and first[first <= limit].sum() > first.sum() / 2]
    pairs = [(low, limit) for limit in maxima[-PRICED_LIMITS:]]
    if low < USUAL_MIN_SECONDS < np.median(first):
        pairs += [(USUAL_MIN_SECONDS, limit) for limit in (high, *{USUAL_MAX_SECONDS} & set(maxima))]
    return pairs


class _Planner:
    def __init__(self, corpus: Corpus, capacity: Capacity, request: Request, is_dev: bool = False) -> None:
        profile = capacity.profile
        profile.token_unit.require(corpus.token_unit, "The profile", "the corpus")
        self.corpus, self.capacity, self.request, self.is_dev = corpus, capacity, request, is_dev
        selection = Selection(corpus).within(request.min_cut_seconds, request.max_cut_seconds)
        self.selection = selection.for_model(profile.limits).require_some()
        shortest = corpus.seconds.min(where=selection.kept, initial=np.inf)
        fewest = corpus.tokens.min(where=selection.kept & (corpus.seconds == shortest), initial=2**31 - 1)
        if not selection.for_card(capacity).kept.any():
            raise OverBudget(
                profile.model, capacity.budget, float(profile.train.upper_bytes(1, shortest, fewest)), is_dev
            )
        self.keep = keep = selection.rule(capacity)

        first = first_seconds(corpus, selection.kept, settings.FIRST_CUTS)
        self.geometric_bins = settings.geometric_bins(first, keep)
        if is_dev:
            count = min(profile.model.loaders.dev_buckets or 10, len(first))
            self.bins = {count: estimate_bins(first, count)} if count > 1 else {}
            self.tighter = {}
        else:
            self.bins = settings.estimated_bins(first)
            self.tighter = {
                limits: settings.estimated_bins(first_seconds(corpus, selection.kept, settings.FIRST_CUTS, *limits))
                for limits in _worth_pricing(first, keep)
            }
        bin_sets = [*self.geometric_bins, *self.bins.values(), *chain(*map(dict.values, self.tighter.values()))]
        self.lengths = Lengths(
            corpus,
            selection.kept,
            [*chain(*bin_sets), np.nextafter(USUAL_MIN_SECONDS, 0)],
            [*(high for _, high in self.tighter), *(ceiling.max_seconds for ceiling in keep.ceilings)],
            [ceiling.max_tokens for ceiling in keep.ceilings],
        )

    def most_duration(self) -> float:
        """The largest ``max_duration`` at which a recipe can validate on this corpus."""
        return min(
            (settings.safe_for_validation(self.lengths, self.capacity, bins) for bins in self.bins.values()),
            default=np.inf,
        )

    def _flags(
        self, lengths: Lengths, bins: dict[int, settings.Bins], most_duration: float
    ) -> settings.SafeSettings | None:
        if self.capacity.profile.model.loaders.sampler != "bucketing":
            return settings.strict_flags(lengths, self.capacity, self.keep, most_duration)
        return settings.best_flags(lengths, self.capacity, self.keep, bins, most_duration)

    def plan(self, most_duration: float) -> Plan:
        lengths, capacity, keep = self.lengths, self.capacity, self.keep
        search = BucketSearch(lengths, capacity)
        buckets, outlook = search.best()
        notes = []
        if self.is_dev:
            flags = settings.validation_flags(lengths, capacity, keep, self.bins, most_duration)
        else:
            flags = self._flags(lengths, self.bins, most_duration)
            if flags is not None and flags.settings.max_duration == most_duration:
                notes.append(Note("dev_limits_max_duration"))
        prices = []
        for (low, high), bins in self.tighter.items():
            left = lengths.within(low, high)
            level = self._flags(left, bins, most_duration)
            lost = len(lengths.ordered) - len(left.ordered), float(lengths.ordered.sum() - left.ordered.sum())
            flags_audio = level.forecast.audio_per_step_seconds if level else None
            # Short cuts cost level 3 next to nothing, so its figure is that of the maximum alone.
            prices.append(TighterLimits(low, high, *lost, flags_audio, search.best(high)[1].audio_per_step_seconds))
        return Plan(
            profile=capacity.profile,
            budget=capacity.budget,
            request=self.request,
            keep=keep,
            kept_cuts=len(lengths.ordered),
            kept_seconds=float(lengths.ordered.sum()),
            dropped=tuple(self.selection.dropped),
            repairable_seconds=self.selection.repairable_seconds,
            flags=flags,
            arguments=settings.best_arguments(lengths, capacity, keep, [*self.geometric_bins, *self.bins.values()]),
            buckets=buckets,
            forecast=outlook,
            prices=tuple(prices),
            notes=tuple(notes),
            data=PlannedData(self.corpus),
        )
