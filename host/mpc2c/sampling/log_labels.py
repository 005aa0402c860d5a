"""Turn a log into labels, and report the logged outputs that disagree with the solver."""

from dataclasses import dataclass

import numpy as np

from mpc2c.errors import InputError
from mpc2c.parallel import ProgressCallback, ignore_progress
from mpc2c.problem.mpc import MPC
from mpc2c.problem.program import Program
from mpc2c.sampling.logs import Log
from mpc2c.sampling.sample import MAX_STORED_SOLUTIONS, Samples
from mpc2c.signals import Array, get_bounds
from mpc2c.solve import get_solver
from mpc2c.solve.solutions import Solutions, Solver, Status

MAX_CHECKED_ROWS = 20_000
MPC_TOLERANCE = 0.01
MIN_MATCH_FRACTION = 0.2
"""Of the checked rows. With fewer that agree with the solver, the log is rejected."""
_BATCH_SIZE = 500
_MAX_LISTED_MISMATCHES = 10
_MAX_MISMATCHES_IN_ERROR = 3


@dataclass(frozen=True)
class LogMismatch:
    line: int
    output: str
    logged: float
    solver: float
    relative_error: float
    """The difference, as a fraction of the output's range."""

    def __str__(self) -> str:
        return (
            f"line {self.line}: {self.output} is {self.logged:.6g}, "
            f"and the solver gives {self.solver:.6g}"
        )


@dataclass(frozen=True)
class LogComparison:
    row_count: int
    checked_count: int
    """The number of rows solved again. A long log is subsampled evenly."""
    unsolved_count: int
    mismatch_count: int
    tolerance: float
    is_replaced: bool
    """Whether the solver's outputs replace those that disagree."""
    worst_mismatches: list[LogMismatch]

    def __str__(self) -> str:
        text = (
            f"{self.mismatch_count:,} of {self.checked_count:,} logged rows differ from the "
            "solver by more"
            f" than {100 * self.tolerance:g}% of an output's range."
        )
        if self.unsolved_count:
            text += f" The solver found no solution for {self.unsolved_count:,}."
        if self.mismatch_count and self.is_replaced:
            text += " Training uses the solver's outputs for the rows that differ."
        elif self.mismatch_count:
            text += " Check the log's signs and units, and that it came from this problem."
        return text + "".join(f"\n  {mismatch}" for mismatch in self.worst_mismatches)


def log_labels(
    log: Log,
    problem: MPC | Program,
    *,
    solver: Solver | None = None,
    progress: ProgressCallback = ignore_progress,
) -> tuple[Samples, LogComparison]:
    """Return the log as training samples, and its comparison with the solver.

    An MPC's labels stay as logged: it is validated in closed loop, and may have several minima. A
    program is validated against the solver, so labels beyond its tolerance are replaced, and if
    there are any, the unchecked rows are dropped. Raises InputError if few rows agree.
    """
    inputs = problem.wrap_inputs(log.inputs) if isinstance(problem, MPC) else log.inputs
    rows = np.linspace(0, len(inputs) - 1, min(len(inputs), MAX_CHECKED_ROWS)).round().astype(int)
    batches, solver = [], solver or get_solver(problem)
    for start in range(0, len(rows), _BATCH_SIZE):
        progress("checking the log", start, len(rows))
        batches.append(solver.solve(inputs[rows[start : start + _BATCH_SIZE]]))
    solutions = Solutions.join(batches)
    if not solutions.solved.any():
        raise InputError("the solver finds no solution for any logged row: check the log's units")

    solved_rows, expected = rows[solutions.solved], solutions.outputs[solutions.solved]
    low, high = get_bounds(problem.outputs)
    output_ranges: Array = np.ptp(expected, axis=0)
    if isinstance(problem, MPC):
        tolerance, is_bounded = MPC_TOLERANCE, np.isfinite(high - low)
        output_ranges = np.where(is_bounded, high - low, output_ranges)
    else:
        tolerance = problem.tolerance
    magnitudes: Array = np.abs(expected[0])
    output_ranges = np.where(output_ranges > 0, output_ranges, magnitudes.clip(min=1))
    errors: Array = np.abs(log.outputs[solved_rows] - expected) / output_ranges
    is_mismatch = errors.max(axis=1) > tolerance
    worst = []
    order = np.argsort(-errors.max(axis=1), kind="stable")
    for row in order[: min(_MAX_LISTED_MISMATCHES, is_mismatch.sum())]:
        column = errors[row].argmax()
        values = log.outputs[solved_rows[row], column], expected[row, column], errors[row, column]
        name = problem.outputs[column].name
        worst.append(LogMismatch(int(log.lines[solved_rows[row]]), name, *map(float, values)))

    if (match_count := int(np.sum(~is_mismatch))) < MIN_MATCH_FRACTION * len(rows):
        raise InputError(
            f"only {match_count:,} of {len(rows):,} logged rows agree with the solver to "
            f"{100 * tolerance:g}% of an output's range: check the log's signs and units, and "
            "that it came from this problem, or sample instead with --defaults"
            + "".join(f"\n  {mismatch}" for mismatch in worst[:_MAX_MISMATCHES_IN_ERROR])
        )

    outputs, replaced = log.outputs.copy(), isinstance(problem, Program)
    if replaced and is_mismatch.any():
        outputs[solved_rows[is_mismatch]] = expected[is_mismatch]
        inputs, outputs = inputs[rows], outputs[rows]
    status_counts = np.zeros(len(Status), int)
    status_counts[Status.SOLVED] = len(inputs)
    stride = -(-len(solutions) // MAX_STORED_SOLUTIONS)
    samples = Samples(inputs, outputs, solutions[::stride], status_counts)
    unsolved_count = len(rows) - len(solved_rows)
    comparison = LogComparison(
        len(log.inputs),
        len(rows),
        unsolved_count,
        int(is_mismatch.sum()),
        tolerance,
        replaced,
        worst,
    )
    return samples, comparison
