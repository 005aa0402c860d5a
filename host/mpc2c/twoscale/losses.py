"""The optimality system and the penalized cost, as least squares over both fields' networks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mpc2c.signals import Array
from mpc2c.twoscale.discretization import Grading, build_boundary_points, find_layers
from mpc2c.twoscale.network import DifferentialOperator, FieldNetwork, NetworkBuilder
from mpc2c.twoscale.problem import ADJOINT, STATE, ControlProblem, build_grid_points


@dataclass(frozen=True, eq=False)
class Equation:
    """The residual `weight * (sum of operators[field] applied to field - right_side)`."""

    points: Array
    operators: dict[int, DifferentialOperator]
    right_side: Array
    weight: Array | float = 1.0


class LeastSquaresLoss:
    """The stacked residuals of `equations`, as a function of both networks' parameters."""

    def __init__(self, networks: Sequence[FieldNetwork], equations: Sequence[Equation]) -> None:
        state_count = networks[STATE].parameter_count
        columns = slice(0, state_count), slice(state_count, None)
        self._terms = []
        end = 0
        for equation in equations:
            rows = slice(end, end := end + len(equation.points))
            weight = torch.as_tensor(equation.weight, dtype=torch.float64)
            for field, operator in equation.operators.items():
                weighted_operator = DifferentialOperator(
                    weight * operator.reaction,
                    None if operator.convection is None else weight * operator.convection,
                    weight * operator.diffusion,
                )
                collocation = networks[field].build_collocation(equation.points, weighted_operator)
                self._terms.append((rows, columns[field], networks[field], collocation))
        right_sides = [equation.weight * equation.right_side for equation in equations]
        self._right_side = torch.from_numpy(np.concatenate(right_sides))
        self._jacobian_buffer: Tensor | None = None

    def compute_residuals(self, parameters: Tensor) -> Tensor:
        residuals = -self._right_side
        for rows, columns, network, collocation in self._terms:
            residuals[rows] += network.apply_operator(parameters[columns], collocation)
        return residuals

    def compute_jacobian(self, parameters: Tensor) -> Tensor:
        """Return a view of shape (residuals, parameters), which the next call overwrites."""
        if self._jacobian_buffer is None:
            self._jacobian_buffer = parameters.new_zeros(len(parameters), len(self._right_side))
        for rows, columns, network, collocation in self._terms:
            block = self._jacobian_buffer[columns, rows]
            network.write_jacobian(parameters[columns], collocation, block)
        return self._jacobian_buffer.T


def build_optimality_system(
    problem: ControlProblem, points: Array, weights: Sequence[Array | float] = (1.0, 1.0)
) -> list[Equation]:
    """Return the state equation `L y + p / beta = source` and the adjoint `L* p - y = -target`."""
    convection = torch.from_numpy(problem.evaluate_convection(points).T.copy())
    reaction = torch.from_numpy(problem.evaluate_scalar("reaction", points))
    divergence = torch.from_numpy(problem.compute_divergence(points))
    state_terms = {
        STATE: DifferentialOperator(reaction, convection, problem.eps),
        ADJOINT: _build_multiplier(1 / problem.beta),
    }
    adjoint_terms = {
        STATE: _build_multiplier(-1.0),
        ADJOINT: DifferentialOperator(reaction - divergence, -convection, problem.eps),
    }
    return [
        Equation(points, state_terms, problem.evaluate_scalar("source", points), weights[0]),
        Equation(points, adjoint_terms, -problem.evaluate_scalar("target", points), weights[1]),
    ]


def _build_multiplier(factor: float) -> DifferentialOperator:
    return DifferentialOperator(torch.tensor(factor, dtype=torch.float64))


@dataclass(frozen=True)
class LossConfig:
    boundary_weight: float = 0.25
    equation_penalty: float = 1e3
    boundary_penalty: float = 1e5
    graded_per_adaptive_point: int = 3  # adaptive points are drawn by their residual
    candidates_per_point: int = 6  # for the adaptive points and for the validation set
    interior_per_boundary_cell: int = 24
    min_boundary_cells: int = 8  # on each side


class LossSampler:
    """Draws the loss on new collocation points, for one value of eps."""

    def __init__(
        self,
        problem: ControlProblem,
        builders: Sequence[NetworkBuilder],
        point_count: int,
        rng: np.random.Generator,
        config: LossConfig = LossConfig(),
    ) -> None:
        self.networks = [builder.build_network(problem) for builder in builders]
        self._problem, self._point_count = problem, point_count
        self._rng, self._config, self._options = rng, config, builders[STATE].options
        self._magnitudes = np.array([builder.magnitude for builder in builders])
        self._layers = find_layers(problem, builders[STATE].final_problem)
        self._grading = Grading(problem.bounds, self._layers if self._options.graded else [])
        interior, boundary = self._draw_points(config.candidates_per_point * point_count)
        equations = self._build_interior_terms(interior) + self._build_boundary_terms(boundary)
        self._validation_loss = LeastSquaresLoss(self.networks, equations)

    def compute_validation_residual(self, parameters: Tensor) -> float:
        """Return the optimality system's weighted RMS residual on held-out points."""
        return float(self._validation_loss.compute_residuals(parameters).norm())

    def draw_batch(self, parameters: Tensor) -> LeastSquaresLoss:
        if self._options.loss == "penalised":
            return LeastSquaresLoss(self.networks, self._draw_penalized_terms())
        equations, ratio = [], self._config.graded_per_adaptive_point
        for build_terms, graded, candidates in zip(
            (self._build_interior_terms, self._build_boundary_terms),
            self._draw_points(self._point_count * ratio // (ratio + 1)),
            self._draw_points(self._config.candidates_per_point * self._point_count),
            strict=True,
        ):
            adaptive = self._sort_by_residual(build_terms, candidates, parameters)
            equations += build_terms(np.concatenate([graded, adaptive[: len(graded) // ratio]]))
        return LeastSquaresLoss(self.networks, equations)

    def _draw_points(self, interior_count: int) -> tuple[Array, Array]:
        """Return interior points and boundary points."""
        config = self._config
        cell_count = interior_count // config.interior_per_boundary_cell + config.min_boundary_cells
        coordinates = self._grading.draw_coordinates(cell_count, self._rng)
        interior = self._grading.draw_interior_points(interior_count, self._rng)
        return interior, build_boundary_points(self._problem.bounds, coordinates)

    def _sort_by_residual(
        self, build_terms: Callable[[Array], list[Equation]], points: Array, parameters: Tensor
    ) -> Array:
        """Order `points` by sampling without replacement, weighted by the squared residual."""
        loss = LeastSquaresLoss(self.networks, build_terms(points))
        weights = loss.compute_residuals(parameters).view(2, -1).square().sum(0).numpy()
        return points[np.argsort(-weights / self._rng.exponential(size=len(points)))]

    def _build_interior_terms(self, points: Array) -> list[Equation]:
        """Weight the optimality system so that a residual approximates its relative error."""
        problem = self._problem
        speeds = np.abs(problem.evaluate_convection(points))
        stiffness = np.full(len(points), problem.operator_scale)
        for layer in self._layers:
            length = np.abs(points[:, layer.axis] - layer.position) + layer.min_width
            stiffness += np.maximum(speeds[:, layer.axis] / length, problem.eps / length**2)
        weight = 1 / (stiffness * np.sqrt(len(points)))
        return build_optimality_system(problem, points, [weight / m for m in self._magnitudes])

    def _build_boundary_terms(self, points: Array) -> list[Equation]:
        weights = self._config.boundary_weight / np.sqrt(len(points)) / self._magnitudes
        values = self._problem.evaluate_scalar("boundary", points), np.zeros(len(points))
        return [
            Equation(points, {field: _build_multiplier(1.0)}, values[field], weights[field])
            for field in (STATE, ADJOINT)
        ]

    def _draw_penalized_terms(self) -> list[Equation]:
        """Return the cost, with quadratic penalties on the state equation and boundary condition.

        The second network still represents `-beta u`, but the adjoint equation is not used. The
        terms need true quadrature weights: any others would move the minimizer.
        """
        problem, config, magnitude = self._problem, self._config, self._magnitudes[STATE]
        cell_count = round(np.sqrt(self._point_count) / self._grading.config.gauss_order)
        nodes, axis_weights = self._grading.draw_quadrature(cell_count, self._rng)
        interior, boundary = build_grid_points(nodes), build_boundary_points(problem.bounds, nodes)
        x1_weights, x2_weights = (weights / weights.sum() for weights in axis_weights)
        areas = np.outer(x1_weights, x2_weights).ravel()
        lengths = np.concatenate([x1_weights, x1_weights, x2_weights, x2_weights])
        cost_weight = np.sqrt(areas / config.equation_penalty) / magnitude
        equation_weight = cost_weight * np.sqrt(config.equation_penalty) / problem.operator_scale
        boundary_weight = np.sqrt(lengths * config.boundary_penalty / config.equation_penalty)
        state = {STATE: _build_multiplier(1.0)}
        control = {ADJOINT: _build_multiplier(problem.beta**-0.5)}
        boundary_values = problem.evaluate_scalar("boundary", boundary)
        return [
            build_optimality_system(problem, interior, (equation_weight, 0.0))[STATE],
            Equation(interior, state, problem.evaluate_scalar("target", interior), cost_weight),
            Equation(interior, control, np.zeros(len(interior)), cost_weight),
            Equation(boundary, state, boundary_values, boundary_weight / magnitude),
        ]
