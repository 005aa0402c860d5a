"""Measure or estimate a solution's error on a graded mesh, and plot it."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mpc2c.signals import Array
from mpc2c.twoscale.discretization import EafeSolver, Grading, find_layers
from mpc2c.twoscale.problem import FIELD_NAMES, ControlProblem
from mpc2c.twoscale.train import Solution

DEFAULT_TOLERANCE = 0.02
_CELL_COUNT = 200
_EAFE_ERROR_FACTOR = 3.0  # bounds EAFE's error, as a multiple of its change under mesh refinement
_SECTION_HALF_RANGE = 12  # in layer widths


@dataclass(frozen=True, eq=False)
class Assessment:
    """The arrays have shape (nodes, 2): the state and the adjoint at each node of `mesh`."""

    mesh: list[Array]
    values: Array
    eafe_values: Array
    errors: Array
    """Against the exact solution if the problem has one, and otherwise estimated."""
    metrics: dict[str, Any]
    reasons: list[str]
    """One message for each field that is not resolved."""


def assess(solution: Solution, tolerance: float = DEFAULT_TOLERANCE) -> Assessment:
    """Compare each field's maximum error with `tolerance`, a fraction of the field's magnitude.

    The problem is linear, so the error solves the optimality system with the networks' residuals
    as its data. Solving that by EAFE estimates errors far below EAFE's discretization error.
    """
    problem = solution.problem
    mesh = Grading(problem.bounds, find_layers(problem)).build_mesh(_CELL_COUNT)
    solver = EafeSolver(problem, mesh)
    points, is_interior = solver.points, solver.is_interior
    values, eafe_values = solution(points), solver.solve_problem()
    residuals = solution.compute_residuals(points[is_interior])
    estimated_errors = solver.solve_system(residuals, (values - eafe_values)[~is_interior])
    coarse_values = EafeSolver(problem, [coordinates[::2] for coordinates in mesh]).solve_problem()
    fine_values = eafe_values.reshape(_CELL_COUNT + 1, _CELL_COUNT + 1, 2)[::2, ::2].reshape(-1, 2)
    differences = {
        "estimated_error": estimated_errors,
        "eafe_difference": values - eafe_values,
        "eafe_change": fine_values - coarse_values,
    }
    if problem.exact is not None:
        differences["error"] = values - problem.evaluate_exact(points)
    errors = differences.get("error", estimated_errors)

    metrics: dict[str, Any] = {"tolerance": tolerance, "residual": solution.residual}
    reasons = []
    for field, name in enumerate(FIELD_NAMES):
        magnitude = float(solution.magnitudes[field])
        maxima = {key: float(np.abs(array[:, field]).max()) for key, array in differences.items()}
        metrics[name] = {"size": magnitude, **maxima}
        limit, field_errors = tolerance * magnitude, np.abs(errors[:, field])
        eafe_limit = limit + _EAFE_ERROR_FACTOR * maxima["eafe_change"]
        if not field_errors.max() <= limit:
            x1, x2 = points[field_errors.argmax()]
            label = "estimated error" if problem.exact is None else "error"
            reasons.append(
                f"The {name} is not resolved: its {label} is {field_errors.max():.2g} at "
                f"({x1:.6g}, {x2:.6g}), above the limit of {limit:.2g}."
            )
        elif problem.exact is None and not maxima["eafe_difference"] <= eafe_limit:
            reasons.append(
                f"The {name} is not resolved: it differs from the EAFE solution by "
                f"{maxima['eafe_difference']:.2g}, above the limit of {eafe_limit:.2g}."
            )
    return Assessment(mesh, values, eafe_values, errors, metrics, reasons)


def plot_assessment(problem: ControlProblem, assessment: Assessment) -> bytes:
    """Return a PNG of the state and the control: each field, its error, and a cross-section."""
    mesh = assessment.mesh
    shape, field_scales = (len(mesh[0]), len(mesh[1]), 2), np.array([1, -1 / problem.beta])
    values, eafe_values, errors = (
        (array * field_scales).reshape(shape)
        for array in (assessment.values, assessment.eafe_values, assessment.errors)
    )
    solutions = {"network": values, "EAFE": eafe_values}
    if problem.exact is not None:
        solutions["exact"] = values - errors
    error_label = "Estimated error" if problem.exact is None else "Error"

    figure = Figure((13, 7.5), layout="constrained")
    figure.suptitle(f"eps = {problem.eps:g}")
    for field, name in enumerate(("state", "control")):
        value_axes, error_axes, section_axes = (
            figure.add_subplot(2, 3, 3 * field + column) for column in (1, 2, 3)
        )
        value_axes.set(title=name.capitalize(), xlabel="x1", ylabel="x2")
        figure.colorbar(value_axes.pcolormesh(*mesh, values[..., field].T, shading="gouraud"))
        error_axes.set_title(f"{error_label} of the {name}, layers magnified")
        _plot_errors(error_axes, mesh, errors[..., field])
        fields = {label: array[..., field] for label, array in solutions.items()}
        _plot_cross_section(section_axes, problem, mesh, fields)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return buffer.getvalue()


def _plot_errors(axes: Axes, mesh: list[Array], errors: Array) -> None:
    """Draw all cells of the graded mesh at the same size, which magnifies the layers."""
    limit = np.abs(errors).max() or 1.0
    image = axes.imshow(
        errors.T, origin="lower", aspect="auto", cmap="RdBu_r", clim=(-limit, limit)
    )
    axes.figure.colorbar(image)
    for axis, label, nodes in zip((axes.xaxis, axes.yaxis), ("x1", "x2"), mesh, strict=True):
        ticks = np.linspace(0, len(nodes) - 1, 6).astype(int)
        axis.set_ticks(ticks, [f"{nodes[tick]:.4g}" for tick in ticks])
        axis.set_label_text(label)


def _plot_cross_section(
    axes: Axes, problem: ControlProblem, mesh: list[Array], fields: dict[str, Array]
) -> None:
    """Plot `fields` along the mesh line through the EAFE solution's largest gradient."""
    references = fields["EAFE"], fields["EAFE"].T
    gradients = [
        np.abs(np.diff(references[axis], axis=0)) / np.diff(mesh[axis])[:, None] for axis in (0, 1)
    ]
    axis = int(gradients[1].max() > gradients[0].max())
    node, line = np.unravel_index(gradients[axis].argmax(), gradients[axis].shape)
    width = np.ptp(references[axis][:, line]) / (gradients[axis].max() or 1.0)
    half_range = _SECTION_HALF_RANGE * (width or problem.side_lengths[axis])
    is_near = np.abs(mesh[axis] - mesh[axis][node]) <= half_range
    for (label, field), style in zip(fields.items(), ("-", ".", "k--"), strict=False):
        axes.plot(mesh[axis][is_near], field.take(line, 1 - axis)[is_near], style, label=label)
    axes.set(title=f"Cut at x{2 - axis} = {mesh[1 - axis][line]:.4g}", xlabel=f"x{axis + 1}")
    axes.locator_params(nbins=5)
    axes.legend()
