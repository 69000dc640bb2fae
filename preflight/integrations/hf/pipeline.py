"""Calibrate, plan and confirm for the ``Trainer``, and measure the remedies where little fits."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np
from msgspec import structs

from preflight.corpus.corpus import Corpus
from preflight.errors import InputError, NothingFits
from preflight.integrations.hf import remedies
from preflight.integrations.hf.workload import TrainerWorkload
from preflight.memory.profile import Profile
from preflight.memory.shape import Shape
from preflight.planning.plan import Plan
from preflight.planning.planner import plan
from preflight.planning.selection import Selection
from preflight.probing import ranks
from preflight.probing.calibration import calibrate
from preflight.probing.confirmation import confirm
from preflight.probing.explorer import Explorer

LITTLE = 4  # clips a batch; with fewer, the remedies are measured
USUAL_SHARE = 0.99  # of the clips; where nothing fits, one freak should not make every remedy look useless


def run(
    corpus: Corpus,
    workload: TrainerWorkload,
    memory: str | int | None = None,
    *,
    dev: Corpus | None = None,
    effective_batch_size: int | None = None,
    measure_remedies: bool | None = None,
    progress: bool = True,
    **plan_options: Any,
) -> Plan:
    """As :func:`preflight.run`. ``measure_remedies`` defaults to doing so only when little or nothing fits."""
    if effective_batch_size is not None and not (isinstance(effective_batch_size, int) and effective_batch_size > 0):
        raise InputError(f"effective_batch_size is {effective_batch_size!r}, expected the clips in one update.")
    card = remedies.Card(memory, plan_options.get("world_size"), progress)
    selection = Selection(corpus).within(plan_options.get("min_cut_seconds"), plan_options.get("max_cut_seconds"))
    kept = selection.for_model(workload.effective_limits).require_some().kept
    changes: dict[str, Any] = {"effective_batch_size": effective_batch_size}
    if corpus.is_sample:  # the Trainer cannot group a stream
        changes |= {"streams": True, "sampling_arguments": {}}
    each = math.ceil((effective_batch_size or 1) / (card.world_size or ranks.world_size()))
    if each > 1 and workload.accumulation_steps == 1:
        # Accumulating keeps gradients alive through the forward pass, so find out first whether it will be needed.
        with workload.changed() as plain:
            at_once = remedies.largest_batch(plain, _largest_clip(corpus, kept, workload), each + 1, card, "Sizing")
        changes["holds_gradients"] = at_once.batch_size <= each

    # One batch size depends on one shape, so the probes end at the longest clip that is kept.
    probed = dataclasses.replace(corpus, seconds=np.where(kept, corpus.seconds, np.nan))
    with workload.changed(**changes) as chosen:
        device, failure = chosen.subject.device, None
        try:
            # Without a dev set, evaluation is still measured: on clips like those of training.
            profile = calibrate(chosen, probed, device, memory, dev=dev or probed, progress=progress)
            result = plan(corpus, profile, dev=dev, **plan_options)
            if result.kept_cuts < kept.sum():  # the card dropped some, so the probes ended past the worst batch
                result = plan(corpus, _probed_at_worst(result, chosen, card), dev=dev, **plan_options)
            result = confirm(result, chosen, device=device, progress=progress)
        except NothingFits as error:
            failure = str(error)  # the error itself would keep the failed step's tensors alive
        if failure is not None:
            if measure_remedies is False or not failure.startswith("Nothing fits"):
                raise NothingFits(failure)
            usual = kept & (corpus.seconds <= np.quantile(corpus.seconds[kept], USUAL_SHARE))
            raise remedies.explain_nothing_fits(chosen, _largest_clip(corpus, usual, chosen), card)
        answer = result.for_trainer()
        little = answer.largest_batch_size < min(LITTLE, result.kept_cuts)
        if not (little if measure_remedies is None else measure_remedies):
            return result
        measured = remedies.measure(chosen, structs.replace(answer.worst_batch, cuts=1), card)
    remedied = structs.replace(result, profile=structs.replace(result.profile, remedies=measured))
    vars(remedied).update(vars(result))
    return remedied


def _probed_at_worst(draft: Plan, workload: TrainerWorkload, card: remedies.Card) -> Profile:
    profile, clips = draft.profile, draft.keep.bound([Shape(1, draft.max_cut_seconds, draft.keep.max_cut_tokens)])
    with card.probing(workload, "Calibrating") as prober:
        prober.warm_up(profile.train.measurements[0].shape)
        explorer = Explorer(prober, draft.budget.usable_bytes, known=profile.train)
        explorer.explore(list(clips), clips[0], draft.kept_cuts)
    steps, ooms = profile.steps + prober.steps, profile.ooms + prober.ooms
    return structs.replace(profile, train=explorer.curve(), steps=steps, ooms=ooms)


def _largest_clip(corpus: Corpus, kept: np.ndarray, workload: TrainerWorkload) -> Shape:
    seconds = workload.limits.pads_to_seconds or float(corpus.seconds[kept].max())
    return Shape(1, seconds, int(corpus.tokens[kept].max()))
