"""Label a program's inputs, and search them for an approximation's largest errors."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from mpc2c.errors import CheckError
from mpc2c.network.dense import compute_output_ranges, compute_relative_errors, sample_box
from mpc2c.problem.program import Program
from mpc2c.signals import Array, get_bounds
from mpc2c.solve import get_solver
from mpc2c.solve.batch import ArrayBatch

Approximation = Callable[[Array], Array]

_STEP_SIZES = (0.1, 0.05, 0.03, 0.015, 0.007, 0.003)  # of each input's range
_TRIAL_COUNT = 8  # per search point and step size
_BISECTION_STEPS = 24
_ROUNDING_TOLERANCE = 1e-13


@dataclass(frozen=True, eq=False)
class LabeledPoints(ArrayBatch):
    inputs: Array
    outputs: Array

    def compute_errors(self, approximation: Approximation, output_ranges: Array) -> Array:
        """Return each point's largest output error, as a fraction of `output_ranges`."""
        return compute_relative_errors(approximation(self.inputs), self.outputs, output_ranges).max(
            axis=1
        )


def get_solve_budget(problem: Program) -> int:
    """Return the solves per search of the region: more for more inputs, fewer for a large NLP."""
    nlp = problem.nlp
    size = len(nlp.variables) + len(nlp.equalities) + len(nlp.inequalities)
    return int(np.clip(min(200_000 // size, 2_500 * len(problem.inputs)), 2_000, 15_000))


def estimate_output_ranges(problem: Program, outputs: Array) -> Array:
    """Return each output's range. An output that is only rounding noise counts as constant."""
    is_noise = np.abs(outputs).max(axis=0) < _ROUNDING_TOLERANCE * problem.nlp.scale.max()
    return compute_output_ranges(np.where(is_noise, 0, outputs))


def label_points(problem: Program, points: Array) -> LabeledPoints:
    """Solve at `points`, and return those that have a solution."""
    solutions = get_solver(problem).solve(points)
    is_valid = solutions.solved & np.isfinite(solutions.outputs).all(axis=1)
    return LabeledPoints(points[is_valid], solutions.outputs[is_valid])


def sample_labeled_points(
    problem: Program, count: int, rng: np.random.Generator
) -> tuple[LabeledPoints, LabeledPoints]:
    """Return uniform samples, and samples on the region's faces and corners."""
    interior, boundary = np.array_split(sample_box(problem.inputs, count, rng), 2)
    uniform = label_points(problem, interior)
    if not len(uniform):
        raise CheckError(
            f"the program has no solution at any of {len(interior):,} inputs: narrow their ranges"
        )
    return uniform, label_points(problem, np.unique(boundary, axis=0))


def maximize_error(
    problem: Program,
    approximation: Approximation,
    labeled: LabeledPoints,
    output_ranges: Array,
    solve_budget: int,
    rng: np.random.Generator,
) -> LabeledPoints:
    """Return local maxima of the error, by multistart random search with shrinking steps."""
    low, high = get_bounds(problem.inputs)
    errors = labeled.compute_errors(approximation, output_ranges)
    # Random priorities spread the initial points over several local maxima.
    priority = errors * rng.uniform(0.5, 1, len(errors))
    priority[errors.argmax()] = np.inf
    rows = np.argsort(-priority)[: max(1, solve_budget // (_TRIAL_COUNT * len(_STEP_SIZES)))]
    solver = get_solver(problem)
    best, best_errors = solver.solve(labeled.inputs[rows]), errors[rows]
    for step_size in _STEP_SIZES:
        # Warm starts from the current solutions are many times faster than cold starts.
        warm_starts = best[np.tile(np.arange(len(best)), _TRIAL_COUNT)]
        steps = step_size * (high - low) * rng.normal(size=warm_starts.inputs.shape)
        steps *= rng.random(steps.shape) < 0.7  # lets a point on a face stay on it
        trials = solver.solve(np.clip(warm_starts.inputs + steps, low, high), warm_starts)
        errors = LabeledPoints(trials.inputs, trials.outputs).compute_errors(
            approximation, output_ranges
        )
        errors = np.where(trials.solved, errors, -1).reshape(_TRIAL_COUNT, -1)
        (improved,) = np.nonzero(errors.max(axis=0) > best_errors)
        best[improved] = trials[errors.argmax(axis=0)[improved] * len(best) + improved]
        best_errors = np.maximum(best_errors, errors.max(axis=0))
    # Solve again, since warm starts may have followed a local minimum that is not global.
    return label_points(problem, best.inputs)


def measure_discontinuity(
    problem: Program, labeled: LabeledPoints, row: int, output_ranges: Array
) -> float:
    """Return the jump between point `row` and a neighbor, as a fraction of `output_ranges`.

    Bisection shrinks the difference toward zero wherever the solution is continuous.
    """
    low, high = get_bounds(problem.inputs)
    normalized = (labeled.inputs - low) / (high - low)
    neighbor_count = min(len(labeled), 16 * len(low))
    _, neighbors = KDTree(normalized).query(normalized[row], range(1, neighbor_count + 1))

    def compute_distance(first: Array, second: Array) -> Array:
        return np.max(np.abs(first - second) / output_ranges, axis=-1)

    distances = compute_distance(labeled.outputs[neighbors], labeled.outputs[row])
    bracket = labeled[[row, neighbors[distances.argmax()]]]
    for _ in range(_BISECTION_STEPS):
        middle = label_points(problem, bracket.inputs.mean(axis=0, keepdims=True))
        if not len(middle):
            return 0.0
        bracket[[compute_distance(bracket.outputs, middle.outputs).argmin()]] = middle
    return float(compute_distance(*bracket.outputs))
