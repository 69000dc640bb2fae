"""``plan``: a corpus and a profile in, a :class:`Plan` out."""

from collections.abc import Iterable
from functools import cache
from itertools import chain

import numpy as np
from msgspec import structs

from preflight.corpus.corpus import Corpus
from preflight.errors import InputError
from preflight.memory.budget import budget_for
from preflight.memory.profile import Profile
from preflight.notes import Note
from preflight.planning import lhotse_settings as settings
from preflight.planning.broken import without_costly_broken_cuts
from preflight.planning.buckets import BucketSearch
from preflight.planning.capacity import Capacity
from preflight.planning.keep import KeepRule
from preflight.planning.lengths import Lengths, estimate_bins, first_seconds
from preflight.planning.lhotse_settings import Bins, SafeSettings
from preflight.planning.nothing_fits import OverBudget
from preflight.planning.plan import Plan, PlannedData, Request, TighterLimits
from preflight.planning.selection import Selection
from preflight.planning.trials import runs_allowed, runs_for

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
    keep_broken_cuts: bool = False,
) -> Plan:
    """The largest batches that the profile says will fit. :func:`preflight.confirm` then runs the worst of them.

    >>> larger = preflight.plan(corpus, profile, "48MiB", max_cut_seconds=20)

    :param memory: the card's size before deductions, such as ``"24GiB"``. Default: as the profile was measured.
    :param dev: the validation corpus; it gets a plan of its own, ``plan.validation``.
    :param min_cut_seconds: and ``max_cut_seconds``; by default every cut that can be trained on is kept.
    :param max_batch_seconds: a cap on padded audio a batch.
    :param keep_broken_cuts: even the few whose text does not match their audio, and which cost over a tenth of the
        audio a step.
    """
    if max_batch_seconds is not None and not 0 < max_batch_seconds < np.inf:
        raise InputError(f"max_batch_seconds is {max_batch_seconds}, expected seconds above 0.")
    request = Request(
        min_cut_seconds=min_cut_seconds,
        max_cut_seconds=None if max_cut_seconds == np.inf else max_cut_seconds,
        max_batch_seconds=max_batch_seconds,
        keep_broken_cuts=keep_broken_cuts,
    )
    budget = budget_for(profile.device, profile.model, memory, world_size)
    training = _TrainingPlanner(corpus, Capacity(profile, budget, max_batch_seconds), request)
    if dev is None:
        return training.plan(None)
    validation = _DevPlanner(dev, Capacity(profile.for_validation(), budget))
    result = training.plan(validation)
    notes = [] if profile.validation else [Note("no_validation_step")]
    return structs.replace(result, validation=validation.plan(result.flags), notes=(*result.notes, *notes))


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


def _selection(corpus: Corpus, capacity: Capacity, request: Request, is_dev: bool) -> Selection:
    profile = capacity.profile
    profile.token_unit.require(corpus.token_unit, "The profile", "the corpus")
    selection = Selection(corpus).within(request.min_cut_seconds, request.max_cut_seconds)
    selection.for_model(profile.limits).require_some()
    shortest = corpus.seconds.min(where=selection.kept, initial=np.inf)
    fewest = corpus.tokens.min(where=selection.kept & (corpus.seconds == shortest), initial=2**31 - 1)
    if not selection.for_card(capacity).kept.any():
        raise OverBudget(profile.model, capacity.budget, float(profile.train.upper_bytes(1, shortest, fewest)), is_dev)
    return selection


class _Planner:
    """What training and validation share: the kept cuts, reduced for the bins that will be tried."""

    def __init__(self, selection: Selection, capacity: Capacity, request: Request) -> None:
        self.selection, self.capacity, self.request = selection, capacity, request
        self.loaders, self.keep = capacity.profile.model.loaders, selection.rule(capacity)
        self.first = first_seconds(selection.corpus, selection.kept, settings.FIRST_CUTS)
        self.bins = settings.estimated_bins(self.first)
        self.geometric_bins = settings.geometric_bins(self.first, self.keep)

    def reduce(self, more_bins: Iterable[Bins] = (), maxima: Iterable[float] = ()) -> Lengths:
        return Lengths(
            self.selection.corpus,
            self.selection.kept,
            [*chain(*self.geometric_bins, *self.bins.values(), *more_bins), np.nextafter(USUAL_MIN_SECONDS, 0)],
            [*maxima, *(ceiling.max_seconds for ceiling in self.keep.ceilings)],
            [ceiling.max_tokens for ceiling in self.keep.ceilings],
        )

    def best_flags(self, lengths: Lengths, bins: dict[int, Bins], most_duration: float) -> SafeSettings | None:
        if self.loaders.sampler != "bucketing":
            return settings.strict_flags(lengths, self.capacity, self.keep, most_duration)
        return settings.best_flags(lengths, self.capacity, self.keep, bins, most_duration)

    def assemble(self, lengths: Lengths, search: BucketSearch, flags: SafeSettings | None, is_dev: bool) -> Plan:
        buckets, outlook = search.best()
        bin_sets = [*self.geometric_bins, *self.bins.values()]
        arguments = settings.best_arguments(lengths, self.capacity, self.keep, bin_sets)

        # Each piece of advice makes do with the runs that confirm those before it, and with what is left.
        allowed = runs_allowed(self.capacity, is_dev)[1]
        runs = runs_for((bucket.shape for bucket in buckets), self.capacity)

        def confirmable(level: SafeSettings, share: float) -> SafeSettings:
            chosen = level.settings
            bins = chosen.duration_bins or self.bins.get(chosen.num_buckets, ())
            most = int(share * (allowed - len(runs)))
            return settings.with_few_runs(level, lengths, self.capacity, self.keep, bins, runs, most)

        if flags is not None:
            flags = flags if is_dev else confirmable(flags, 0.75)  # validation's follow training's
            runs += runs_for(flags.corners, self.capacity, runs)
        return Plan(
            profile=self.capacity.profile,
            budget=self.capacity.budget,
            request=self.request,
            keep=self.keep,
            kept_cuts=len(lengths.ordered),
            kept_seconds=float(lengths.ordered.sum()),
            dropped=tuple(self.selection.dropped),
            repairable_seconds=self.selection.repairable_seconds,
            flags=flags,
            arguments=confirmable(arguments, 1),
            buckets=buckets,
            forecast=outlook,
            prices=(),
            data=PlannedData(self.selection.corpus),
        )


class _DevPlanner(_Planner):
    """A script's validation sampler follows training's flags, so those must suit the dev set too."""

    def __init__(self, corpus: Corpus, capacity: Capacity) -> None:
        super().__init__(_selection(corpus, capacity, Request(), is_dev=True), capacity, Request())
        if (own := self.loaders.dev_buckets) and (own := min(own, len(self.first))) > 1:
            self.bins[own] = estimate_bins(self.first, own)
        self.lengths = self.reduce()
        self._safe = cache(lambda count: settings.safe_for_validation(self.lengths, capacity, self.bins[count]))

    def _counts(self, num_buckets: int) -> list[int]:
        counts = (min(count, len(self.first)) for count in self.loaders.dev_bucket_counts(num_buckets))
        return [count for count in counts if count in self.bins]

    def takes(self, num_buckets: int) -> bool:
        """lhotse refuses more buckets than cuts."""
        follows = self.loaders.dev_buckets is None or not self.loaders.from_script
        return not follows or num_buckets <= max(len(self.first), 2)

    def most_duration(self, num_buckets: int) -> float:
        return min(map(self._safe, self._counts(num_buckets)), default=np.inf)

    def plan(self, training: SafeSettings | None) -> Plan:
        flags = None
        if training is not None and (counts := self._counts(training.settings.num_buckets)):
            duration = self.loaders.dev_max_duration or training.settings.max_duration or 0
            duration = min(duration, self.most_duration(training.settings.num_buckets))
            levels = (
                settings.validation_flags(self.lengths, self.capacity, self.keep, {count: self.bins[count]}, duration)
                for count in counts
            )
            if found := list(filter(None, levels)):
                worst = max(found, key=lambda level: level.forecast.peak_bytes)
                flags = structs.replace(worst, corners=tuple(chain(*(level.corners for level in found))))
        return self.assemble(self.lengths, BucketSearch(self.lengths, self.capacity, is_dev=True), flags, is_dev=True)


class _TrainingPlanner(_Planner):
    def __init__(self, corpus: Corpus, capacity: Capacity, request: Request) -> None:
        def best_flags(trial: Selection) -> SafeSettings | None:
            planner = _Planner(trial, capacity, request)
            return planner.best_flags(planner.reduce(), planner.bins, np.inf)

        selection = _selection(corpus, capacity, request, is_dev=False)
        if not request.keep_broken_cuts:
            selection = without_costly_broken_cuts(selection, capacity, best_flags)
        super().__init__(selection, capacity, request)

    def _flags(self, lengths: Lengths, bins: dict[int, Bins], dev: _DevPlanner | None) -> SafeSettings | None:
        if dev is None:
            return self.best_flags(lengths, bins, np.inf)
        bins = {count: edges for count, edges in bins.items() if dev.takes(count)}
        best = self.best_flags(lengths, bins, np.inf)
        if best is None or self.loaders.dev_max_duration:
            return best
        if (best.settings.max_duration or 0) <= (most := dev.most_duration(best.settings.num_buckets)):
            return best
        if self.loaders.sampler != "bucketing":
            return self.best_flags(lengths, bins, most)
        levels = (self.best_flags(lengths, {count: edges}, dev.most_duration(count)) for count, edges in bins.items())
        return max(filter(None, levels), key=lambda level: level.forecast.audio_per_step_seconds, default=None)

    def plan(self, dev: _DevPlanner | None) -> Plan:
        corpus, kept = self.selection.corpus, self.selection.kept
        tighter = {
            limits: settings.estimated_bins(first_seconds(corpus, kept, settings.FIRST_CUTS, *limits))
            for limits in _worth_pricing(self.first, self.keep)
        }
        lengths = self.reduce(chain(*map(dict.values, tighter.values())), (high for _, high in tighter))
        search, flags = BucketSearch(lengths, self.capacity), self._flags(lengths, self.bins, dev)
        prices = []
        for (low, high), bins in tighter.items():
            left = lengths.within(low, high)
            level = self._flags(left, bins, dev)
            lost = len(lengths.ordered) - len(left.ordered), float(lengths.ordered.sum() - left.ordered.sum())
            flags_audio = level.forecast.audio_per_step_seconds if level else None
            # Short cuts cost the buckets next to nothing, so their figure is that of the maximum alone.
            prices.append(TighterLimits(low, high, *lost, flags_audio, search.best(high)[1].audio_per_step_seconds))
        result = self.assemble(lengths, search, flags, is_dev=False)
        flags = result.flags
        limited = dev and flags and flags.settings.max_duration == dev.most_duration(flags.settings.num_buckets)
        notes = (Note("dev_limits_max_duration"),) if limited else ()
        return structs.replace(result, prices=tuple(prices), notes=notes)
