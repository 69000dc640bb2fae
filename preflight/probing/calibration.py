"""``calibrate``: a workload and a corpus in, a :class:`Profile` out."""

import numpy as np
from msgspec import structs

from preflight.corpus.corpus import Corpus
from preflight.corpus.tokenizers import as_tokenizer
from preflight.memory.curve import MAX_CUTS
from preflight.memory.limits import Limits
from preflight.memory.profile import Profile
from preflight.planning.nothing_fits import OverBudget
from preflight.planning.selection import Selection
from preflight.planning.trials import planned_runs
from preflight.probing import ranks
from preflight.probing.corners import corpus_corners, warm_up_shape, wordiest_cut
from preflight.probing.explorer import Explorer, TokensSuspected
from preflight.probing.fragmentation import measure_fragmentation
from preflight.probing.input_limits import with_most_tokens, with_shortest_input
from preflight.probing.meter import DeviceName
from preflight.probing.prober import Prober, open_meter, probing
from preflight.probing.workload import Workload

TRAIN_LENGTHS, VALIDATION_LENGTHS = 6, 4


def calibrate(
    workload: Workload,
    corpus: Corpus,
    device: DeviceName = "cuda",
    memory: str | int | None = None,
    *,
    dev: Corpus | None = None,
    keep_allocator: bool = False,
    progress: bool = True,
) -> Profile:
    """Run the corpus's pessimistic batches and fit the workload's memory to them.

    The workload's state and every random generator are as before afterwards. In a process group, call this on
    every rank.

    >>> profile = preflight.calibrate(workload, corpus, "cpu", "24MiB")

    :param device: ``"cuda:0"`` or ``"cpu"``, where the workload's model is.
    :param memory: act as if the card had this size, such as ``"24GiB"``.
    :param dev: also measure ``workload.eval_step`` on this corpus's pessimistic batches.
    :param keep_allocator: measure CUDA's allocator as it is. By default, expandable segments are switched on.
    """
    with ranks.together():
        meter = open_meter(device, memory)
        for scanned in filter(None, (corpus, dev)):
            if workload.tokenizer is not None:
                as_tokenizer(workload.tokenizer).unit.require(scanned.token_unit, "The workload", "the corpus")
            corpus.token_unit.require(scanned.token_unit, "The training corpus", "the dev corpus")
        limits = workload.effective_limits
        kept = _trainable(corpus, limits)
        start = warm_up_shape(corpus, kept)

    with probing(workload, meter, "Calibrating", progress, keep_allocator) as prober:
        ranks.require_same((len(corpus), corpus.total_seconds, start, dev and len(dev)), "corpora")
        first = prober.warm_up(start)
        budget = prober.budget()
        device_facts = prober.device()
        fragments = device_facts.kind == "cuda" and device_facts.allocator == "default"

        def explorer(validation: bool) -> Explorer:
            made = Explorer(prober, budget.usable_bytes, validation)
            made.empties_cache, made.suspects_tokens = fragments, True
            return made

        train = explorer(validation=False)
        train.measurements.append(first.measurement)
        limits = with_shortest_input(prober, train, corpus, kept, limits, start)
        smallest = min(measurement.peak_bytes for measurement in train.measurements)
        if smallest > budget.usable_bytes:
            raise OverBudget(prober.model(), budget, smallest)

        limits = _explore(prober, train, corpus, limits, TRAIN_LENGTHS)
        validation = None
        if dev is not None and workload.eval_step is not None:
            validation = explorer(validation=True)
            if not (result := prober.run(start, validation=True)).ok:
                prober.raise_failure(result)
                raise OverBudget(prober.model(), budget, None)
            validation.measurements.append(result.measurement)
        if dev is not None:
            found = _explore(prober, validation or train, dev, structs.replace(limits, frames=None), VALIDATION_LENGTHS)
            limits = structs.replace(limits, max_tokens=found.max_tokens)

        curve, device_facts = train.curve(), prober.device()
        if fragments:
            device_facts = structs.replace(device_facts, fragmentation=measure_fragmentation(prober, curve))
        return Profile(
            train=curve,
            validation=validation.curve() if validation else None,
            limits=limits,
            token_unit=corpus.token_unit,
            model=prober.model(),
            device=device_facts,
            steps=prober.steps,
            calibration_steps=prober.steps,
            planned_runs=workload.planned_runs or planned_runs(prober.steps, prober.steps / prober.runs),
            buckets_only=workload.batches is not None,
            ooms=prober.ooms,
            notes=tuple(prober.notes),
            setup=workload.setup,
        )


def _explore(prober: Prober, explorer: Explorer, corpus: Corpus, limits: Limits, lengths: int) -> Limits:
    """Returns the limits, with the most tokens that the model takes if it turned out to have such a limit."""
    while True:
        kept = _trainable(corpus, limits)
        corners = corpus_corners(corpus, kept, limits, lengths)
        # Those within the reach of earlier probes add little: after a limit was found, or where a dev set shares the
        # training step.
        corners = [corner for corner in corners if not any(map(corner.is_within, explorer.explored))]
        try:
            explorer.explore(corners, wordiest_cut(corpus, kept), _most_cuts(corpus, limits))
            return limits
        except TokensSuspected as suspicion:
            refused = suspicion.result
        limits = with_most_tokens(prober, refused, explorer.most_tokens(), corpus, kept, limits)


def _trainable(corpus: Corpus, limits: Limits) -> np.ndarray:
    return Selection(corpus).for_model(limits).require_some().kept


def _most_cuts(corpus: Corpus, limits: Limits) -> int:
    available = MAX_CUTS if corpus.is_mix or corpus.is_sample else max(len(corpus), 4)
    return min(available, limits.max_cuts or MAX_CUTS)
