"""Using a saved plan again while it is still the plan for this data, model and GPU."""

from __future__ import annotations

import logging
import math
import os

from msgspec import structs

from preflight.corpus.corpus import Corpus
from preflight.errors import InputError, ProfileMismatch
from preflight.files import PathLike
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
                with workload.set_up_for(order) as chosen:
                    data = {"corpus": order.corpus, "dev": order.dev}
                    return confirm(saved, chosen, **data, device=order.device, progress=order.progress)
            except ProfileMismatch:
                change = "the model, its optimizer, its limits or torch"
        logger.warning("Measuring again, since %s changed after the plan was saved.", change)
    options = {"world_size": order.world_size, "progress": order.progress, **structs.asdict(order.request)}
    return run(order.corpus, workload, order.device, order.memory, dev=order.dev, **options)


def _change_since(saved: Plan, order: Order) -> str | None:
    device = open_meter(order.device, order.memory).describe()
    size = device.memory_bytes or device.total_bytes
    if not all(ranks.gather(math.isclose(size, saved.budget.card_bytes, rel_tol=0.02))):
        return "the memory"
    if saved.request != order.request or saved.budget.world_size != (order.world_size or ranks.world_size()):
        return "the plan's options or the number of ranks"
    if saved.token_unit.fingerprint != order.corpus.token_unit.fingerprint or not _is_for(saved, order.corpus):
        return "the data"
    dev = saved.validation
    if (dev is None) != (order.dev is None) or (dev and order.dev and not _is_for(dev, order.dev)):
        return "the dev set"
    return None


def _is_for(saved: Plan, corpus: Corpus) -> bool:
    """A sample of a stream is another one on each run, so only running its batches tells."""
    if corpus.is_sample:
        return True
    kept = corpus.valid & saved.keep.keeps(Traits.of(corpus))
    counts = saved.kept_cuts, sum(found.count for found in saved.dropped)
    same_amount = math.isclose(corpus.seconds.sum(where=kept), saved.kept_seconds, rel_tol=0.001)
    return same_amount and (kept.sum(), corpus.valid.sum() - kept.sum()) == counts


def saved_plan(path: PathLike | None) -> Plan | None:
    if path is None:
        return None
    if os.path.exists(path):
        return Plan.from_file(path)
    if not os.access(os.path.dirname(os.path.abspath(path)), os.W_OK):  # now, not after minutes of measuring
        raise InputError(f"{path}: cannot write here. Give plan_file= a file in a folder that exists.")
    return None
