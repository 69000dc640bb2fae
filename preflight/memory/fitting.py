"""Fitting a :class:`Curve` to measurements, and what measurements prove without any fit."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.optimize import linprog, nnls

from preflight.memory.curve import MAX_CUTS, Curve, Measurement, ProbedRange
from preflight.memory.shape import GROWS_WITH_CUTS, TERMS, Shape

MAX_PIECES = 3
MARGIN = 0.02  # for the shapes between those that were run, so that they pass when they are
SURE_RUNS = 3  # of one shape; the lowest of them is then unlikely to be a random peak
NOISY = 0.001  # between runs of one shape; rounding in an allocator stays below it
NOISE_TAIL = 6  # standard deviations; random extra work in many layers has a long tail
MOST_PAST_JUMP = 0.10  # where peaks jump widely, the jump already shows most of the tail
RARE_PEAK, RARE_PEAK_TAIL = 0.11, 25  # a model that draws a little at random may also draw a lot, now and then
UNSEEN_JUMP = 0.25  # assumed where one shape both ran and ran out of memory
LARGE_SHARE = 0.25  # of the largest step; smaller ones say little about batches near the budget


def fit_curve(
    measurements: Sequence[Measurement],
    resident_bytes: int,
    term_caps: Sequence[float] | None = None,
    failures: Sequence[Measurement] = (),
) -> Curve:
    """``failures`` ran out of memory, so their bytes are a lower bound: they raise the upper bound, not the fit."""
    runs = _by_shape(measurements)
    design = np.array([shape.terms for shape in runs])
    repeats = _step_bytes(runs, resident_bytes)
    means, highest = np.array([group.mean() for group in repeats]), np.array([group.max() for group in repeats])
    large = highest >= LARGE_SHARE * highest.max()

    noise, jump = randomness(measurements, resident_bytes)
    if any(failure.shape in runs for failure in failures):
        jump = max(jump, UNSEEN_JUMP)
    weights = np.sqrt([len(group) for group in repeats]) / (means + 0.005 * means.max())
    pieces = _fit_pieces(design, means, weights, noise)
    if noise > NOISY:  # shapes that were run once show the noise too
        predicted = (design @ pieces.T).max(axis=1)
        ratios = np.concatenate([group / fitted for group, fitted, counts in zip(repeats, predicted, large) if counts])
        noise = max(noise, float(np.sqrt(((ratios - 1) ** 2).sum() / max(len(ratios) - 4, 1))))
    envelope = _raise_over(
        pieces,
        np.array([*design, *(failure.shape.terms for failure in failures)]),
        np.array([*highest, *(max(failure.peak_bytes - resident_bytes, 1) for failure in failures)]),
    )
    # A jump seen between two runs of one shape can come on top of a shape that was only seen low, and a million
    # steps reach further into the tail than any probe did.
    tail = max(jump + noise, min(NOISE_TAIL * noise, jump + MOST_PAST_JUMP), min(RARE_PEAK_TAIL * noise, RARE_PEAK))
    upper = np.vstack([envelope * (1 + 2 * noise + MARGIN), pieces * (1 + max(tail, MARGIN))])
    # Where memory itself jumps at a shape, the spread comes on top of that.
    needed = np.array([group.min() * (1 + jump) * (len(group) >= SURE_RUNS) for group in repeats])
    if (needed > (design @ upper.T).max(axis=1)).any():
        upper = np.vstack([upper, _raise_over(pieces, design, np.maximum(needed, highest)) * (1 + MARGIN)])

    seconds = np.array([max(min(run.step_seconds for run in group), 1e-9) for group in runs.values()])
    shapes = list(runs)
    # A smooth bound over a jump is far too high just before it, and must not rule out a batch that ran.
    proven = []
    for shape, bound in zip(shapes, (design @ upper.T).max(axis=1)):
        needs = max(peak for other, peak in zip(shapes, highest) if other.is_within(shape)) * (1 + tail + MARGIN)
        if needs * (1 + MARGIN) < bound and not any(failure.shape.is_within(shape) for failure in failures):
            proven.append(Measurement(shape, resident_bytes + math.ceil(needs)))
    return Curve(
        resident_bytes=resident_bytes,
        pieces=tuple(tuple(piece) for piece in pieces.tolist()),
        upper_pieces=tuple(tuple(piece) for piece in upper.tolist()),
        noise=noise,
        probed=ProbedRange(
            max(shape.cuts for shape in shapes),
            min(shape.seconds for shape in shapes),
            max(shape.seconds for shape in shapes),
            min(shape.tokens for shape in shapes),
            max(shape.tokens for shape in shapes),
        ),
        timing=tuple(_fit_sum(design[large], seconds[large], 1 / seconds[large]).tolist()),
        measurements=tuple(measurements),
        failures=tuple(failures),
        proven=tuple(proven),
        term_caps=None if term_caps is None else tuple(term_caps),
    )


def randomness(measurements: Sequence[Measurement], resident_bytes: int) -> tuple[float, float]:
    """Between runs of one large shape: the standard deviation and the largest jump, as shares of what a step adds."""
    repeats = _step_bytes(_by_shape(measurements), resident_bytes)
    large = LARGE_SHARE * max(group.max() for group in repeats)
    spreads = [group / group.mean() for group in repeats if len(group) > 1 and group.max() >= large]
    if not spreads:
        return 0.0, 0.0
    variance = sum(((spread - 1) ** 2).sum() for spread in spreads) / sum(len(spread) - 1 for spread in spreads)
    return float(np.sqrt(variance)), float(max(spread.max() / spread.min() - 1 for spread in spreads))


def _by_shape(measurements: Sequence[Measurement]) -> dict[Shape, list[Measurement]]:
    runs: dict[Shape, list[Measurement]] = {}
    for measurement in measurements:
        runs.setdefault(measurement.shape, []).append(measurement)
    return runs


def _step_bytes(runs: dict[Shape, list[Measurement]], resident_bytes: int) -> list[np.ndarray]:
    return [np.array([max(run.peak_bytes - resident_bytes, 1) for run in group], float) for group in runs.values()]


def _fit_sum(design: np.ndarray, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    weighted = design * weights[:, None]
    scale = np.maximum(np.linalg.norm(weighted, axis=0), 1e-300)
    # A slight ridge keeps the solver stable where terms coincide, as in a corpus of one length.
    # Where probes cannot tell a square from a line, it favours the line, which is the higher between them.
    ridge = np.diag([1e-4 if "²" in term else 1e-6 for term in TERMS])
    target = np.concatenate([values * weights, np.zeros(len(scale))])
    solution = nnls(np.vstack([weighted / scale, ridge]), target, maxiter=1000)[0]
    return np.where(design.any(axis=0), solution / scale, 0.0)


def _fit_pieces(design: np.ndarray, values: np.ndarray, weights: np.ndarray, noise: float) -> np.ndarray:
    """Add a piece at a time, while one removes much of an error that noise does not explain.

    Which moment of the step set each peak is unknown, so each new piece starts from several guesses: the shapes in
    which one term is unusually large for their size.
    """

    def error(pieces: np.ndarray) -> float:
        return float(np.mean((((design @ pieces.T).max(axis=1) - values) * weights) ** 2))

    def refine(owner: np.ndarray) -> np.ndarray:
        for _ in range(12):
            groups = [owner == number for number in np.unique(owner)]
            pieces = np.array([_fit_sum(design[rows], values[rows], weights[rows]) for rows in groups])
            previous, owner = owner, (design @ pieces.T).argmax(axis=1)
            if (owner == previous).all():
                break
        return pieces

    best = refine(np.zeros(len(values), int))
    while len(best) < MAX_PIECES and len(values) >= 6 * (len(best) + 1) and error(best) > 1e-6 + 2 * noise**2:
        owner = (design @ best.T).argmax(axis=1)
        shares = [column / values for column in design.T if column.any()]
        starts = [share > np.quantile(share, level) for share in shares for level in (0.5, 0.8, 0.93)]
        candidate = min((refine(np.where(start, len(best), owner)) for start in starts), key=error)
        if len(candidate) <= len(best) or error(candidate) > 0.8 * error(best):
            break
        best = candidate
    return best


def _raise_over(pieces: np.ndarray, design: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Add to each piece the least that lifts it over all its values, so a poor fit in one region costs only there."""
    owner = (design @ pieces.T).argmax(axis=1)
    relative = design / values[:, None]
    scale = np.maximum(relative.max(axis=0), 1e-300)
    raised = pieces.copy()
    for number in np.unique(owner):
        mine = relative[owner == number]
        shortfall = 1 - mine @ pieces[number]
        result = linprog((relative / scale).sum(axis=0) + 1e-9, A_ub=-mine / scale, b_ub=-shortfall)
        raised[number] += np.maximum(result.x, 0) / scale
    return raised


class ProvenBound:
    """The most that a shape can cost, given the shapes already run.

    Every piece of the true cost is a non-negative sum of terms, and is at most the peak at each measured shape. So
    if a non-negative mix of measured shapes is at least as large as a new shape in every term, the same mix of their
    peaks bounds its peak. The best mix is a small linear program.
    """

    def __init__(self, measurements: Sequence[Measurement], resident_bytes: int, ignored: Sequence[str] = ()) -> None:
        self._counted = np.array([term not in ignored for term in TERMS])
        runs = _by_shape(measurements)
        design = np.array([shape.terms for shape in runs]).T
        costs = np.array([group.max() for group in _step_bytes(runs, resident_bytes)])
        self._resident, self._unit = resident_bytes, costs.max()
        self._per_byte = design / (costs / self._unit)

    def most_bytes(self, shape: Shape) -> float:
        used = (shape.terms > 0) & self._counted
        covers = self._per_byte[used] / shape.terms[used, None]
        result = linprog(np.ones(covers.shape[1]), A_ub=-covers, b_ub=-np.ones(len(covers)))
        return self._resident + result.fun * self._unit if result.success else np.inf

    def most_cuts(self, seconds: float, tokens: int, budget_bytes: float) -> int:
        """The largest batch of this size that provably fits."""
        one = Shape(1, seconds, tokens).terms
        used = (one > 0) & self._counted
        covers, grows = self._per_byte[used] / one[used, None], GROWS_WITH_CUTS[used]
        weights = covers.shape[1]
        result = linprog(
            [*np.zeros(weights), -1],
            A_ub=np.vstack([np.column_stack([-covers, grows]), [*np.ones(weights), 0]]),
            b_ub=[*(grows - 1.0), (budget_bytes - self._resident) / self._unit],
        )
        return min(int(result.x[-1] + 1e-6), MAX_CUTS) if result.success else 0
