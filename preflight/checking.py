"""``check``: the stages in a row, for settings that the user already has."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from msgspec import structs

from preflight.corpus.corpus import Corpus
from preflight.corpus.scanner import scan
from preflight.corpus.sources import Scannable
from preflight.corpus.tokenizers import tokenizer_for
from preflight.memory.allocator import EXPANDABLE_SETTING, has_expandable_segments, requested_allocator
from preflight.memory.budget import under_allocator
from preflight.memory.profile import Profile
from preflight.notes import Note
from preflight.planning.capacity import Capacity
from preflight.planning.selection import Selection
from preflight.planning.settings import SamplerSettings
from preflight.planning.verdict import Verdict, judge, with_checkpoint_fault

if TYPE_CHECKING:
    from preflight.probing.meter import DeviceName
    from preflight.probing.workload import Workload


def check(
    sources: Scannable | Corpus,
    model: Workload | Profile,
    settings: SamplerSettings,
    device: DeviceName = "cuda",
    memory: str | int | None = None,
    *,
    dev: Scannable | Corpus | None = None,
    dev_settings: SamplerSettings | Sequence[SamplerSettings] | None = None,
    min_cut_seconds: float | None = None,
    max_cut_seconds: float | None = None,
    filtered: bool = False,
    replay_epochs: int = 3,
    progress: bool = True,
) -> Verdict:
    """Judge the settings of a stock lhotse sampler, by a saved profile or by calibrating a workload on ``device``.

    >>> preflight.check(corpus, profile, preflight.SamplerSettings(max_duration=600)).safe
    False

    :param dev_settings: default: as recipes validate, with training's ``max_duration``. A list has one for each
        input of ``dev``.
    :param min_cut_seconds: and ``max_cut_seconds``; the filter that is applied before the sampler.
    :param filtered: the run also filters out every cut that the model or the GPU refuses, as a printed filter does.
    :param replay_epochs: for unsafe settings, run lhotse's sampler this long to see if it meets a bad batch.
    """

    limits: dict[str, Any] = {"min_cut_seconds": min_cut_seconds, "max_cut_seconds": max_cut_seconds}

    def judged(profile: Profile) -> Verdict:
        size = memory if isinstance(model, Profile) else None  # calibration has recorded it
        return judge(
            corpus, profile, settings, size, dev=dev_corpus, dev_settings=dev_settings, filtered=filtered, **limits
        )

    if isinstance(model, Profile):
        corpus, dev_corpus = (
            scan_like(model, sources, progress),
            None if dev is None else scan_like(model, dev, progress),
        )
        verdict = judged(under_allocator(model, requested_allocator()))
    else:
        from preflight.probing.calibration import calibrate
        from preflight.probing.confirmation import confirm_proposal
        from preflight.probing.stages import scanned

        corpus, dev_corpus = scanned(model, device, sources, dev, progress)
        verdict = judged(
            calibrate(model, corpus, device, memory, dev=dev_corpus, keep_allocator=True, progress=progress)
        )
        verdict = confirm_proposal(verdict, judged, model, device, progress)
    verdict = _with_allocator_remedy(verdict, judged)
    names = [source.name for source in corpus.sources]
    if all(source.format == "cuts" for source in corpus.sources) and all(map(os.path.exists, names)):
        verdict = with_checkpoint_fault(verdict, names)
    elif hasattr(sources, "is_lazy"):
        verdict = with_checkpoint_fault(verdict, sources)
    if verdict.worst.fits or not replay_epochs:
        return verdict

    from preflight.samplers.replay import replay

    selection, capacity = Selection(corpus).within(**limits), Capacity(verdict.profile, verdict.budget)
    sampled = (selection.for_model(verdict.profile.limits).for_card(capacity) if filtered else selection).kept
    return structs.replace(verdict, replay=replay(corpus, sampled, settings, capacity, replay_epochs))


def _with_allocator_remedy(verdict: Verdict, judged: Callable[[Profile], Verdict]) -> Verdict:
    """Where the run has the default allocator and its batches do not fit: what the other one would allow."""
    device = verdict.profile.device
    can_switch = has_expandable_segments(device.torch_version) and requested_allocator() == "default"
    fits = all(part.worst.fits for part in (verdict, verdict.validation) if part)
    if fits or device.kind != "cuda" or device.allocator != "default" or not can_switch:
        return verdict
    other = judged(under_allocator(verdict.profile, "expandable_segments"))
    if all(part.worst.fits for part in (other, other.validation) if part):
        note = Note("fits_with_expandable_segments", {"setting": EXPANDABLE_SETTING})
    elif other.nearest is not None and (duration := other.nearest.settings.max_duration):
        note = Note("more_with_expandable_segments", {"setting": EXPANDABLE_SETTING, "max_duration": duration})
    else:
        return verdict
    return structs.replace(verdict, notes=(note, *verdict.notes))


def scan_like(profile: Profile, sources: Scannable | Corpus, progress: bool = True) -> Corpus:
    """Scan with the tokenizer that the profile was measured with."""
    if isinstance(sources, Corpus):
        return sources
    return scan(sources, tokenizer=tokenizer_for(profile.token_unit, None, "The profile"), progress=progress)
