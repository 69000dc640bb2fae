"""``calibrate``: a workload and a corpus in, a :class:`Profile` out."""

import numpy as np
from msgspec import structs

from preflight.corpus.columns import largest_rows
from preflight.corpus.corpus import Corpus
from preflight.corpus.tokenizers import as_tokenizer
from preflight.memory.curve import MAX_CUTS
from preflight.memory.limits import Limits
from preflight.memory.profile import Profile
from preflight.memory.shape import Shape
from preflight.notes import Note
from preflight.planning.nothing_fits import OverBudget
from preflight.planning.selection import Selection
from preflight.probing import ranks
from preflight.probing.corners import corpus_corners, cut_shape, warm_up_shape, wordiest_cut
from preflight.probing.explorer import Explorer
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
    progress: bool = True,
) -> Profile:
    """Run the corpus's pessimistic batches and fit the workload's memory to them.

    The workload's state and every random generator are as before afterwards. In a process group, call this on
    every rank.

    >>> profile = preflight.calibrate(workload, corpus, "cpu", "24MiB")

    :param device: ``"cuda:0"`` or ``"cpu"``, where the workload's model is.
    :param memory: act as if the card had this size, such as ``"24GiB"``.
    :param dev: also measure ``workload.eval_step`` on this corpus's pessimistic batches.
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

    with probing(workload, meter, "Calibrating", progress) as prober:
        ranks.require_same((len(corpus), corpus.total_seconds, start, dev and len(dev)), "corpora")
        first = prober.warm_up(start)
        budget = prober.budget()
        train = Explorer(prober, budget.usable_bytes)
        train.measurements.append(first.measurement)
        limits = _with_shortest_input(prober, train, corpus, kept, limits, start)
        smallest = min(measurement.peak_bytes for measurement in train.measurements)
        if smallest > budget.usable_bytes:
            raise OverBudget(prober.model(), budget, smallest)

        kept = _trainable(corpus, limits)
        corners = corpus_corners(corpus, kept, limits, TRAIN_LENGTHS)
        validation = None
        if dev is not None:
            dev_kept = _trainable(dev, structs.replace(limits, frames=None))
            dev_corners = corpus_corners(dev, dev_kept, limits, VALIDATION_LENGTHS)
            beyond = dev_corners[-1].seconds > corners[-1].seconds or dev_corners[-1].tokens > corners[-1].tokens
            corners += dev_corners[-1:] if workload.eval_step is None and beyond else []
        train.explore(corners, wordiest_cut(corpus, kept), _most_cuts(corpus, limits))
        if dev is not None and workload.eval_step is not None:
            explorer = Explorer(prober, budget.usable_bytes, validation=True)
            if not explorer.run(start).ok:
                raise OverBudget(prober.model(), budget, None)
            explorer.explore(dev_corners, wordiest_cut(dev, dev_kept), _most_cuts(dev, limits))
            validation = explorer.curve()
        return Profile(
            train=train.curve(),
            validation=validation,
            limits=limits,
            token_unit=corpus.token_unit,
            model=prober.model(),
            device=prober.device(),
            steps=prober.steps,
            ooms=prober.ooms,
            notes=tuple(prober.notes),
            setup=workload.setup,
        )


def _trainable(corpus: Corpus, limits: Limits) -> np.ndarray:
    return Selection(corpus).for_model(limits).require_some().kept


def _most_cuts(corpus: Corpus, limits: Limits) -> int:
    available = MAX_CUTS if corpus.is_mix or corpus.is_sample else max(len(corpus), 4)
    return min(available, limits.max_cuts or MAX_CUTS)


def _with_shortest_input(
    prober: Prober, train: Explorer, corpus: Corpus, kept: np.ndarray, limits: Limits, working: Shape
) -> Limits:
    """Run the shortest cut alone, as the last batch of an epoch can. If the model refuses it, find where it stops."""
    shape = cut_shape(corpus, largest_rows(corpus.seconds, kept, 1, sign=-1)[0])
    if shape.seconds >= working.seconds:
        return limits
    shape = structs.replace(shape, tokens=min(shape.tokens, 1))  # so that only its length can be the cause
    outcome = refused = prober.run(shape, shortened=True)
    if outcome.ok and limits.longest(shape.seconds) == shape.seconds * limits.shortest_factor:
        train.measurements.append(outcome.measurement)
    if outcome.status != "error":
        return limits

    lengths = np.unique(corpus.seconds[kept & (corpus.seconds <= working.seconds)])
    low, high = 0, len(lengths) - 1
    while high - low > 1 and lengths[high] - lengths[low] > 0.005:
        middle = int(np.clip(np.searchsorted(lengths, (lengths[low] * lengths[high]) ** 0.5), low + 1, high - 1))
        outcome = prober.run(structs.replace(shape, seconds=float(lengths[middle])), shortened=True)
        low, high = (middle, high) if outcome.status == "error" else (low, middle)
    if lengths[high] == working.seconds:  # perhaps the length was never the cause
        prober.raise_failure(prober.run(structs.replace(shape, seconds=working.seconds), shortened=True))
    cause = ranks.gather(f"{type(refused.error).__name__}: {refused.error}".partition("\n")[0][:200])[0]
    prober.notes.append(Note("short_cut_fails", {"limit": float(lengths[low]), "cause": cause}))
    # A hair under, so that converting back to the manifest's seconds cannot round above the cut that worked.
    return structs.replace(limits, min_cut_seconds=float(lengths[high] * limits.shortest_factor * (1 - 1e-12)))
