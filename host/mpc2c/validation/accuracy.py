"""Validate a program or a converted network by its worst error, and check feasibility."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mpc2c.integer.network import IntegerNetwork
from mpc2c.network.dense import (
    compute_output_ranges,
    compute_relative_errors,
    sample_box,
    search_worst_points,
)
from mpc2c.network.onnx_read import CONVERSION_TOLERANCE, load_reference_model
from mpc2c.parallel import ProgressCallback, ignore_progress
from mpc2c.problem.program import Program
from mpc2c.sampling.counterexamples import (
    LabeledPoints,
    estimate_output_ranges,
    get_solve_budget,
    maximize_error,
    measure_discontinuity,
    sample_labeled_points,
)
from mpc2c.signals import Array, Signal, get_bounds, make_rng
from mpc2c.solve import get_solver
from mpc2c.solve.solutions import Status
from mpc2c.validation.validate import ValidationResult

_CONVERSION_POINT_COUNT = 20_000

_MAX_PLOTTED_POINTS = 2_000

MAX_UNCONVERGED_FRACTION = 0.005
"""The solver may fail to converge at isolated inputs that do have a solution."""

_FEASIBILITY_POINT_COUNT = 2_000
_FACE_INSET = 1e-4  # of each range: on the boundary of feasibility itself, rounding decides
_MAX_SHRINK_ROUNDS = 8


def validate_accuracy(
    problem: Program,
    network: IntegerNetwork,
    *,
    seed: int = 0,
    progress: ProgressCallback = ignore_progress,
) -> ValidationResult:
    """Measure the worst error over the interior, the boundary and a local search from those.

    Mean errors are over the interior alone.
    """
    rng, count = make_rng(seed, "validate accuracy"), get_solve_budget(problem)
    progress("solving fresh inputs", 0, 2)
    uniform, edges = sample_labeled_points(problem, 4 * count, rng)
    cases = LabeledPoints.join([uniform, edges])
    span = estimate_output_ranges(problem, cases.outputs)
    progress("searching for the worst error", 1, 2)
    cases = LabeledPoints.join([cases, maximize_error(problem, network, cases, span, count, rng)])
    progress("searching for the worst error", 2, 2)

    metrics, arrays = compute_error_metrics(
        network, cases.inputs, cases.outputs, span, len(uniform)
    )
    metrics |= {"tolerance": problem.tolerance, "solved_share": len(uniform) / (2 * count)}
    passed = metrics["worst_error"] <= problem.tolerance
    reason = _format_accuracy(metrics, "the solver")
    if not passed:
        discontinuity = measure_discontinuity(
            problem, cases, int(cases.compute_errors(network, span).argmax()), span
        )
        if discontinuity > 2 * problem.tolerance:
            reason += (
                f" The solution jumps there by {discontinuity:.0%} of the range, which no network"
                " can follow: narrow the inputs' ranges to one side of the jump."
            )
        else:
            reason += " Allow a larger network, narrow the inputs' ranges, or raise `tolerance`."
    if infeasibility := check_feasibility(problem, rng):
        reasons = (infeasibility,) if passed else (infeasibility, reason)
        return ValidationResult(False, reasons, metrics, arrays)
    return ValidationResult(passed, (reason,), metrics, arrays)


def validate_conversion(
    path: Path | str,
    network: IntegerNetwork,
    *,
    tolerance: float = CONVERSION_TOLERANCE,
    seed: int = 0,
) -> ValidationResult:
    """Compare `network` with the ONNX file at `path`, relative to its output ranges.

    The worst error is over samples of the domain, and over a local search from the worst of them.
    """
    original = load_reference_model(Path(path), network.inputs, network.outputs)
    rng = make_rng(seed, "validate conversion")
    points = original.round_to_input_dtypes(
        sample_box(network.inputs, _CONVERSION_POINT_COUNT, rng)
    )
    exact = original(points)
    output_ranges = compute_output_ranges(exact)

    def compute_errors(trials: Array) -> Array:
        trials = original.round_to_input_dtypes(trials)
        return compute_relative_errors(network(trials), original(trials), output_ranges).max(axis=1)

    errors = compute_relative_errors(network(points), exact, output_ranges).max(axis=1)
    worst, _ = search_worst_points(compute_errors, network.inputs, points, errors, rng)
    worst = original.round_to_input_dtypes(worst)
    points, exact = np.vstack([points, worst]), np.vstack([exact, original(worst)])
    metrics, arrays = compute_error_metrics(
        network, points, exact, output_ranges, _CONVERSION_POINT_COUNT // 2
    )
    metrics["tolerance"] = tolerance
    passed = metrics["worst_error"] <= tolerance
    reason = _format_accuracy(metrics, "the original")
    if not passed:
        reason += " Narrow the inputs' ranges, or train it with smaller weights."
    return ValidationResult(passed, (reason,), metrics, arrays)


def compute_error_metrics(
    network: IntegerNetwork,
    points: Array,
    expected: Array,
    output_ranges: Array,
    uniform_count: int,
) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the metrics and arrays of the errors. Means are over the first `uniform_count`."""
    actual = network(points)
    errors = compute_relative_errors(actual, expected, output_ranges)
    row, column = np.unravel_index(errors.argmax(), errors.shape)
    mean_squares = np.mean(errors[:uniform_count] ** 2, axis=0)
    variance = np.var(expected[:uniform_count] / output_ranges, axis=0)
    metrics = {
        "kind": "accuracy",
        "points": len(points),
        "worst_error": float(errors.max()),
        "rms_error": float(np.sqrt(mean_squares.mean())),
        "standardised_mse": float(np.mean(mean_squares / np.where(variance > 1e-12, variance, 1))),
        "worst_input": _key_by_name(network.inputs, points[row].tolist()),
        "worst_output": network.outputs[column].name,
        "outputs": _key_by_name(
            network.outputs,
            [
                {"range": float(size), "worst_error": float(worst), "rms_error": float(rms)}
                for size, worst, rms in zip(
                    output_ranges, errors.max(axis=0), mean_squares**0.5, strict=True
                )
            ],
        ),
    }
    plotted_rows = np.r_[: min(uniform_count, _MAX_PLOTTED_POINTS), row]
    arrays = {
        "inputs": points[plotted_rows],
        "exact": expected[plotted_rows],
        "integer": actual[plotted_rows],
    }
    return metrics, arrays


def _key_by_name(signals: Sequence[Signal], values: Sequence[Any]) -> dict[str, Any]:
    return {signal.name: value for signal, value in zip(signals, values, strict=True)}


def _format_accuracy(metrics: dict[str, Any], reference: str) -> str:
    worst, tolerance = metrics["worst_error"], metrics["tolerance"]
    sentence = (
        f"Over {metrics['points']:,} fresh inputs, the worst difference from {reference} is"
        f" {100 * worst:.3g}% of the range of {metrics['worst_output']}"
    )
    if worst <= tolerance:
        return f"{sentence}, within {100 * tolerance:g}%."
    location = ", ".join(f"{name} = {value:.6g}" for name, value in metrics["worst_input"].items())
    return f"{sentence}, over the {100 * tolerance:g}% allowed, at {location}."


def check_feasibility(problem: Program, rng: np.random.Generator) -> str | None:
    """Return the reason for failing, with ranges that are feasible, or None if all inputs are."""
    low, high = get_bounds(problem.inputs)
    points, unsolved = _solve_box(problem, low, high, rng)
    if not unsolved.any():
        return None
    fraction = unsolved[: _FEASIBILITY_POINT_COUNT // 2].mean()
    example = ", ".join(
        f"{signal.name} = {value:.4g}"
        for signal, value in zip(problem.inputs, points[unsolved][0], strict=True)
    )
    reason = (
        f"The program has no solution at {f'{fraction:.1%}' if fraction else 'the edge'} of its "
        f"inputs' ranges, as at {example}, where the C would give an output with no flag"
    )
    for _ in range(_MAX_SHRINK_ROUNDS):
        if unsolved.all():
            break
        low, high = _exclude_points(low, high, points[unsolved], points[~unsolved])
        points, unsolved = _solve_box(problem, low, high, rng)
        if not unsolved.any():
            ranges = ", ".join(
                f"{signal.name} from {first:.4g} to {last:.4g}"
                for signal, first, last in zip(problem.inputs, low, high, strict=True)
                if (first, last) != (signal.low, signal.high)
            )
            return f"{reason}. It is feasible with {ranges}: narrow the ranges, or add a slack."
    return f"{reason}: narrow the ranges, or add a slack variable to the constraints."


def _solve_box(
    problem: Program, low: Array, high: Array, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return points inside the box and on its faces, and a mask of those with no solution."""
    inset = _FACE_INSET * (high - low)
    box = [Signal("", "", *ends) for ends in zip(low + inset, high - inset, strict=True)]
    points = sample_box(box, _FEASIBILITY_POINT_COUNT, rng)
    distinct, indices = np.unique(points, axis=0, return_inverse=True)
    status = get_solver(problem).solve(distinct).status[indices]
    unconverged = status == Status.NOT_CONVERGED
    tolerated = len(np.unique(indices[unconverged])) <= MAX_UNCONVERGED_FRACTION * len(distinct)
    return points, (status != Status.SOLVED) & ~(unconverged & tolerated)


def _exclude_points(low: Array, high: Array, unsolved: Array, solved: Array) -> tuple[Array, Array]:
    """Shrink the box greedily until it holds no `unsolved` point, and most of the `solved` ones.

    Each cut removes the unsolved point nearest the solved ones' center, along the best axis.
    """
    low, high, width = low.copy(), high.copy(), high - low
    while len(unsolved) and len(solved):
        center = np.median(solved, axis=0)
        point = unsolved[abs((unsolved - center) / width).max(1).argmin()]
        is_above = point > center
        remaining = np.where(is_above, solved < point, solved > point)
        axis = remaining.sum(0).argmax()
        solved = solved[remaining[:, axis]]
        if is_above[axis]:
            high[axis] = solved[:, axis].max(initial=low[axis])
        else:
            low[axis] = solved[:, axis].min(initial=high[axis])
        unsolved = unsolved[((low <= unsolved) & (unsolved <= high)).all(1)]
    return low, high
