"""The stages in a row, as the commands run them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from msgspec import structs

from preflight.corpus.corpus import Corpus
from preflight.corpus.scanner import scan
from preflight.errors import InputError
from preflight.memory.profile import Profile
from preflight.planning.capacity import Capacity
from preflight.planning.plan import Plan
from preflight.planning.planner import plan
from preflight.planning.selection import Selection
from preflight.planning.settings import SamplerSettings
from preflight.planning.verdict import Verdict, judge

if TYPE_CHECKING:
    from preflight.probing.workload import Workload


def run(
    sources: Any,
    workload: Workload,
    device: Any = "cuda",
    memory: str | int | None = None,
    *,
    dev: Any = None,
    progress: bool = True,
    **plan_options: Any,
) -> Plan:
    """Scan, calibrate, plan and confirm.

    ``sources`` and ``dev`` are as for :func:`preflight.scan`, or already scanned. Further keyword arguments go to
    :func:`preflight.plan`.
    """
    from preflight.probing.calibration import calibrate
    from preflight.probing.confirmation import confirm

    corpus, dev = _scan_for(workload, device, sources, dev, progress)
    profile = calibrate(workload, corpus, device, memory, dev=dev, progress=progress)
    return confirm(plan(corpus, profile, dev=dev, **plan_options), workload, device=device, progress=progress)


def check(
    sources: Any,
    model: Workload | Profile,
    settings: SamplerSettings,
    device: Any = "cuda",
    memory: str | int | None = None,
    *,
    dev: Any = None,
    dev_settings: SamplerSettings | None = None,
    min_cut_seconds: float | None = None,
    max_cut_seconds: float | None = None,
    replay_epochs: int = 3,
    progress: bool = True,
) -> Verdict:
    """Judge the settings of a stock lhotse sampler, by a saved profile or by calibrating a workload on ``device``.

    :param dev_settings: default: as icefall validates, with the same ``max_duration`` and 10 buckets.
    :param min_cut_seconds: and ``max_cut_seconds``; the filter that is applied before the sampler.
    :param replay_epochs: for unsafe settings, run lhotse's sampler this long to see if it meets a bad batch.
    """
    if isinstance(model, Profile):
        corpus, dev = scan_like(model, sources, progress), dev if dev is None else scan_like(model, dev, progress)
    else:
        corpus, dev = _scan_for(model, device, sources, dev, progress)

    def judged(profile: Profile) -> Verdict:
        return judge(
            corpus,
            profile,
            settings,
            memory if isinstance(model, Profile) else None,
            dev=dev,
            dev_settings=dev_settings,
            min_cut_seconds=min_cut_seconds,
            max_cut_seconds=max_cut_seconds,
        )

    if isinstance(model, Profile):
        verdict = judged(model)
    else:
        from preflight.probing.calibration import calibrate
        from preflight.probing.confirmation import confirm_proposal

        verdict = judged(calibrate(model, corpus, device, memory, dev=dev, progress=progress))
        verdict = confirm_proposal(verdict, judged, model, device, progress)
    if verdict.worst.fits or not replay_epochs:
        return verdict

    from preflight.samplers.replay import replay

    sampled = Selection(corpus).within(min_cut_seconds, max_cut_seconds).kept
    capacity = Capacity(verdict.profile, verdict.budget)
    return structs.replace(verdict, replay=replay(corpus, sampled, settings, capacity, replay_epochs))


def scan_like(profile: Profile, sources: Any, progress: bool = True) -> Corpus:
    """Scan with the tokenizer that the profile was measured with."""
    from preflight.corpus.tokenizers import tokenizer_for

    if isinstance(sources, Corpus):
        return sources
    return scan(sources, tokenizer=tokenizer_for(profile.token_unit, None, "The profile"), progress=progress)


def _scan_for(workload: Workload, device: Any, sources: Any, dev: Any, progress: bool) -> tuple[Corpus, Corpus | None]:
    from preflight.probing import ranks
    from preflight.probing.meter import resolve_device
    from preflight.probing.workload import Workload

    def scanned(given: Any) -> Corpus:
        return given if isinstance(given, Corpus) else scan(given, workload=workload, progress=progress)

    with ranks.together():
        if not isinstance(workload, Workload):
            raise InputError(f"Expected a preflight.Workload, got a {type(workload).__name__}.")
        resolve_device(device)  # fails before a long scan, not after
        return scanned(sources), None if dev is None else scanned(dev)
