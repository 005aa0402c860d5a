"""Benchmark problems with known exact solutions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import sympy

from mpc2c.signals import Array
from mpc2c.twoscale.problem import ControlProblem, InteriorLayer

X1, X2, EPS = sympy.symbols("x1 x2 eps", real=True)

_MIN_SERIES_EPS = 1e-6  # below this the series needs too many terms


def manufactured(
    state: Any, adjoint: Any, convection: Any, reaction: Any = 0, beta: float = 1.0, **options: Any
) -> ControlProblem:
    """Build a problem by the method of manufactured solutions.

    The first four arguments are SymPy expressions in `X1`, `X2` and `EPS`, and `adjoint` must
    vanish on the boundary. `options` are passed to `ControlProblem`.
    """
    state, adjoint = sympy.sympify(state), sympy.sympify(adjoint)

    def compile_expression(expression: Any) -> Callable[..., Any]:
        return sympy.lambdify((X1, X2, EPS), expression, "numpy", cse=True)

    def apply_reaction_diffusion(field: Any) -> Any:
        return reaction * field - EPS * (field.diff(X1, 2) + field.diff(X2, 2))

    state_convection = convection[0] * state.diff(X1) + convection[1] * state.diff(X2)
    adjoint_convection = (convection[0] * adjoint).diff(X1) + (convection[1] * adjoint).diff(X2)
    source = apply_reaction_diffusion(state) + state_convection + adjoint / beta
    target = state - apply_reaction_diffusion(adjoint) + adjoint_convection
    return ControlProblem(
        convection=compile_expression(list(convection)),
        reaction=compile_expression(reaction),
        source=compile_expression(source),
        target=compile_expression(target),
        boundary=compile_expression(state),
        exact=compile_expression([state, adjoint]),
        beta=beta,
        **options,
    )


def build_boundary_layer_problem(eps: float) -> ControlProblem:
    """The state has boundary layers on two sides, and the adjoint on the other two."""

    def build_profile(z: Any) -> Any:
        offset = sympy.exp(-1 / EPS)
        return z**3 - (sympy.exp((z - 1) / EPS) - offset) / (1 - offset)

    state = build_profile(X1) * build_profile(X2)
    adjoint = build_profile(1 - X1) * build_profile(1 - X2)
    return manufactured(state, adjoint, (0.5**0.5, 0.5**0.5), reaction=1, eps=eps)


def build_interior_layer_problem(eps: float) -> ControlProblem:
    """The state has an interior layer along the streamline x2 = 1/2."""
    state = (1 - X1) ** 3 * sympy.atan((X2 - 0.5) / EPS)
    adjoint = X1 * (1 - X1) * X2 * (1 - X2)
    layer = InteriorLayer(axis=1, position=0.5, width=lambda eps: eps, field="state")
    return manufactured(state, adjoint, (1, 0), reaction=1, eps=eps, layers=[layer])


def build_varying_flow_problem(eps: float) -> ControlProblem:
    """The convection has curl and divergence, so the layer widths vary along the boundary."""
    convection = (1 + X1 * X2, (1 + X1) / 2)

    def build_layer(distance: Any, speed: Any) -> Any:
        return 1 - sympy.exp(-speed * distance / EPS)

    state = sympy.sin(X1 + X2) * build_layer(1 - X1, 1 + X2) * build_layer(1 - X2, convection[1])
    adjoint = (1 - X1) * (1 - X2) * build_layer(X1, 1) * build_layer(X2, convection[1])
    return manufactured(state, adjoint, convection, reaction=2, eps=eps)


def build_constant_target_problem(eps: float) -> ControlProblem:
    """The data are constant, and the solution has layers on all sides and corner singularities."""
    exact = _evaluate_constant_target_series if eps >= _MIN_SERIES_EPS else None
    return ControlProblem(eps=eps, convection=(1, 0), target=1, exact=exact)


def _evaluate_constant_target_series(x1: Array, x2: Array, eps: float) -> tuple[Array, Array]:
    """Sum a sine series in x2, each mode of which is a constant plus four exponentials in x1."""
    # For a > 1 the modes decay as 1 / k^3, and the truncation error is below 1e-5.
    wavenumbers = np.pi * np.arange(1, 100 + 60 / np.sqrt(eps), 2)
    a = eps * wavenumbers[:, None] ** 2
    # The characteristic equation (a - eps l^2)^2 - l^2 + 1 = 0 is a quadratic in l^2.
    root_discriminant = np.sqrt(1 + 4 * a * eps - 4 * eps**2 + 0j)
    large_root = (1 + 2 * a * eps + root_discriminant) / (2 * eps**2)
    small_root = (1 + a**2) / (eps**2 * large_root)
    decay_rates = np.sqrt(np.c_[large_root, small_root])
    roots, origins = np.c_[decay_rates, -decay_rates], np.array([1, 1, 0, 0])
    # The ratio p / y follows from L y + p = 0, or from L* p = y where eps l^2 - l would cancel.
    state_ratios, adjoint_ratios = eps * roots**2 - roots - a, a - eps * roots**2 - roots
    is_growing = roots.real > 0
    ratios = np.where(is_growing, 1 / np.where(is_growing, adjoint_ratios, 1), state_ratios)
    eigenvectors = np.stack([np.ones_like(ratios), ratios], axis=1)
    constants = np.c_[np.ones_like(a), -a] * 4 / wavenumbers[:, None] / (1 + a**2)
    boundary_rows = [eigenvectors * np.exp(roots * (x - origins))[:, None] for x in (0, 1)]
    right_side = -np.tile(constants, 2)[..., None]
    coefficients = np.linalg.solve(np.concatenate(boundary_rows, 1), right_side)[..., 0]

    unique_x1, rows = np.unique(x1, return_inverse=True)
    unique_x2, columns = np.unique(x2, return_inverse=True)
    sines = np.sin(np.outer(wavenumbers, unique_x2))
    fields = np.empty((len(x1), 2))
    for row, x in enumerate(unique_x1):
        terms = coefficients * np.exp(roots * (x - origins))
        modes = constants + np.einsum("kfr,kr->kf", eigenvectors, terms).real
        fields[rows == row] = (modes.T @ sines).T[columns[rows == row]]
    return fields[:, 0], fields[:, 1]


BENCHMARKS: dict[str, Callable[[float], ControlProblem]] = {
    "boundary-layer": build_boundary_layer_problem,
    "interior-layer": build_interior_layer_problem,
    "constant-target": build_constant_target_problem,
    "varying-flow": build_varying_flow_problem,
}
