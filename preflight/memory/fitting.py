"""Fitting a :class:`Curve` to measurements, and what measurements prove without any fit."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import linprog, nnls

from preflight.memory.curve import MAX_CUTS, Curve, Measurement, ProbedRange
from preflight.memory.shape import GROWS_WITH_CUTS, Shape

MAX_PIECES = 3
MARGIN = 0.02  # for the shapes between those that were run
LARGE_SHARE = 0.25  # of the largest step; smaller ones say little about batches near the budget


def fit_curve(
    measurements: Sequence[Measurement], resident_bytes: int, term_caps: Sequence[float] | None = None
) -> Curve:
    runs = _by_shape(measurements)
    design = np.array([shape.terms for shape in runs])
    repeats = _step_bytes(runs, resident_bytes)
    means, highest = np.array([group.mean() for group in repeats]), np.array([group.max() for group in repeats])
    large = highest >= LARGE_SHARE * highest.max()

    pieces = _fit_pieces(design, means, np.sqrt([len(group) for group in repeats]) / (means + 0.02 * means.max()))
    noise, jump = randomness(measurements, resident_bytes)
    envelope = _raise_over(pieces, design, highest)
    # A jump seen between two runs of one shape can come on top of a shape that was only seen low.
    upper = np.vstack([envelope * (1 + noise + MARGIN), pieces * (1 + jump + noise + MARGIN)])

    seconds = np.array([max(min(run.step_seconds for run in group), 1e-9) for group in runs.values()])
    shapes = list(runs)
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
    ridge = 1e-6 * np.eye(len(scale))
    target = np.concatenate([values * weights, np.zeros(len(scale))])
    solution = nnls(np.vstack([weighted / scale, ridge]), target, maxiter=1000)[0]
    return np.where(design.any(axis=0), solution / scale, 0.0)


def _fit_pieces(design: np.ndarray, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Add a piece at a time, while one removes much of the error.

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
    while len(best) < MAX_PIECES and len(values) >= 6 * (len(best) + 1) and error(best) > 1e-6:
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


class Evidence:
    """The most that a shape can cost, given the shapes already run.

    Every piece of the true cost is a non-negative sum of terms, and is at most the peak at each measured shape. So
    if a non-negative mix of measured shapes is at least as large as a new shape in every term, the same mix of their
    peaks bounds its peak. The best mix is a small linear program.
    """

    def __init__(self, measurements: Sequence[Measurement], resident_bytes: int) -> None:
        runs = _by_shape(measurements)
        design = np.array([shape.terms for shape in runs]).T
        costs = np.array([group.max() for group in _step_bytes(runs, resident_bytes)])
        self._resident, self._unit = resident_bytes, costs.max()
        self._per_byte = design / (costs / self._unit)

    def most_bytes(self, shape: Shape) -> float:
        used = shape.terms > 0
        covers = self._per_byte[used] / shape.terms[used, None]
        result = linprog(np.ones(covers.shape[1]), A_ub=-covers, b_ub=-np.ones(len(covers)))
        return self._resident + result.fun * self._unit if result.success else np.inf

    def most_cuts(self, seconds: float, tokens: int, budget_bytes: float) -> int:
        """The largest batch of this size that provably fits."""
        one = Shape(1, seconds, tokens).terms
        used = one > 0
        covers, grows = self._per_byte[used] / one[used, None], GROWS_WITH_CUTS[used]
        weights = covers.shape[1]
        result = linprog(
            [*np.zeros(weights), -1],
            A_ub=np.vstack([np.column_stack([-covers, grows]), [*np.ones(weights), 0]]),
            b_ub=[*(grows - 1.0), (budget_bytes - self._resident) / self._unit],
        )
        return min(int(result.x[-1] + 1e-6), MAX_CUTS) if result.success else 0
