"""``run``: the one pipeline, from data and a workload to a confirmed plan."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from msgspec import structs

from preflight.corpus.corpus import Corpus
from preflight.corpus.scanner import scan
from preflight.corpus.sources import Scannable
from preflight.errors import InputError
from preflight.planning.nothing_fits import OverBudget
from preflight.planning.plan import Plan, Request
from preflight.planning.planner import plan
from preflight.probing import ranks
from preflight.probing.calibration import calibrate
from preflight.probing.confirmation import confirm
from preflight.probing.meter import DeviceName, resolve_device
from preflight.probing.shared_scan import scan_once
from preflight.probing.workload import Order, Workload


def run(
    sources: Scannable | Corpus,
    workload: Workload,
    device: DeviceName = "cuda",
    memory: str | int | None = None,
    *,
    dev: Scannable | Corpus | None = None,
    world_size: int | None = None,
    progress: bool = True,
    **limits: Any,
) -> Plan:
    """Scan, calibrate, plan and confirm.

    >>> preflight.run("cuts.jsonl.gz", workload, "cpu", "24MiB", max_cut_seconds=20).confirmed
    True

    ``sources`` and ``dev`` are as for :func:`preflight.scan`, or already scanned. The other keyword arguments are
    those of :func:`preflight.plan`.
    """
    request = Request(**limits)
    order = Order(*scanned(workload, device, sources, dev, progress), device, memory, world_size, request, progress)
    with workload.set_up_for(order) as chosen:
        try:
            return chosen.with_remedies(_confirmed_plan(chosen, order), order)
        except OverBudget as error:
            failure = replace(error)  # the error itself would keep the failed step's tensors alive
        raise chosen.explained(failure, order)


def scanned(
    workload: Workload, device: DeviceName, sources: Scannable | Corpus, dev: Scannable | Corpus | None, progress: bool
) -> tuple[Corpus, Corpus | None]:
    def corpus_of(given: Scannable | Corpus) -> Corpus:
        if isinstance(given, Corpus):
            return given
        return scan_once(given, lambda: scan(given, workload=workload, progress=progress))

    with ranks.together():
        if not isinstance(workload, Workload):
            raise InputError(f"Expected a preflight.Workload, got a {type(workload).__name__}.")
        resolve_device(device)  # fails before a long scan, not after
    return corpus_of(sources), None if dev is None else corpus_of(dev)


def _confirmed_plan(workload: Workload, order: Order) -> Plan:
    corpus, dev = workload.corpora_to_probe(order)
    profile = calibrate(workload, corpus, order.device, order.memory, dev=dev, progress=order.progress)
    draft = plan(order.corpus, profile, dev=order.dev, world_size=order.world_size, **structs.asdict(order.request))
    return confirm(draft, workload, device=order.device, progress=order.progress)
