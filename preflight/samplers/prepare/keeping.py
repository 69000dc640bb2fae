"""Using a saved plan again while it is still the plan for this data, model and GPU."""

from __future__ import annotations

import logging
import math

from msgspec import structs

from preflight.corpus.corpus import Corpus
from preflight.errors import ProfileMismatch
from preflight.planning.faults import Traits
from preflight.planning.plan import Plan
from preflight.probing import ranks
from preflight.probing.confirmation import confirm
from preflight.probing.prober import open_meter
from preflight.probing.stages import run
from preflight.probing.workload import Order, Workload

logger = logging.getLogger("preflight")


def confirmed_plan(workload: Workload, order: Order, saved: Plan | None) -> Plan:
    """The saved plan, confirmed again, or else a new one."""
    if saved is not None:
        change = _change_since(saved, order)
        if change is None:
            try:
                return confirm(saved, workload, corpus=order.corpus, device=order.device, progress=order.progress)
            except ProfileMismatch:
                change = "the model, its optimizer, its limits or torch"
        logger.warning("Measuring again, since %s changed after the plan was saved.", change)
    options = {"world_size": order.world_size, "progress": order.progress, **structs.asdict(order.request)}
    return run(order.corpus, workload, order.device, order.memory, **options)


def _change_since(saved: Plan, order: Order) -> str | None:
    device = open_meter(order.device, order.memory).describe()
    size = device.memory_bytes or device.total_bytes
    if not all(ranks.gather(math.isclose(size, saved.budget.card_bytes, rel_tol=0.02))):
        return "the memory"
    if saved.request != order.request or saved.budget.world_size != (order.world_size or ranks.world_size()):
        return "the plan's options or the number of ranks"
    if saved.token_unit.fingerprint != order.corpus.token_unit.fingerprint or not _is_for(saved, order.corpus):
        return "the data"
    return None


def _is_for(saved: Plan, corpus: Corpus) -> bool:
    """A sample of a stream is another one on each run, so only running its batches tells."""
    if corpus.is_sample:
        return True
    kept = corpus.valid & saved.keep.keeps(Traits.of(corpus))
    counts = saved.kept_cuts, sum(found.count for found in saved.dropped)
    same_amount = math.isclose(corpus.seconds.sum(where=kept), saved.kept_seconds, rel_tol=0.001)
    return same_amount and (kept.sum(), corpus.valid.sum() - kept.sum()) == counts
