"""Locate the thin layers, grade meshes and collocation points toward them, and solve by EAFE.

A mesh is a list of two coordinate vectors, one for each axis.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu
from scipy.special import exprel
from scipy.stats import qmc

from mpc2c.signals import Array
from mpc2c.twoscale.problem import FIELD_NAMES, ControlProblem, build_grid_points

# Fractions of the side length.
_MAX_LAYER_WIDTH = 0.15
_INTERIOR_TAIL_WIDTH = 0.05  # an interior layer may decay slowly, as an arctangent does

_BOUNDARY_TEST_POINTS = 65
_EQUAL_WIDTH_RATIO = 1.01


@dataclass(frozen=True)
class ThinLayer:
    """A boundary layer or an interior layer, along the line `x[axis] = position`."""

    field: int
    """STATE or ADJOINT."""
    axis: int
    position: float
    is_interior: bool
    min_width: float
    max_width: float
    """The width varies along the boundary with the normal velocity."""


def find_layers(
    problem: ControlProblem, final_problem: ControlProblem | None = None
) -> list[ThinLayer]:
    """Return the layers that are thin in `final_problem`, with their widths in `problem`.

    Continuation needs the same layers at every eps, although none is thin at the first.
    """
    final_layers = _list_layer_candidates(final_problem or problem)
    max_widths = _MAX_LAYER_WIDTH * problem.side_lengths
    return [
        layer
        for layer, final in zip(_list_layer_candidates(problem), final_layers, strict=True)
        if final.is_interior or final.min_width < max_widths[final.axis]
    ]


def find_layer_center(problem: ControlProblem, layers: list[ThinLayer]) -> Array:
    """Return each axis's mean position of the thinnest layers, or its midpoint if it has none."""
    center = problem.bounds.mean(axis=1)
    for axis in (0, 1):
        if on_axis := [layer for layer in layers if layer.axis == axis]:
            limit = _EQUAL_WIDTH_RATIO * min(layer.min_width for layer in on_axis)
            center[axis] = np.mean(
                [layer.position for layer in on_axis if layer.min_width <= limit]
            )
    return center


def _list_layer_candidates(problem: ControlProblem) -> list[ThinLayer]:
    layers = []
    for axis in (0, 1):
        for position, normal in zip(problem.bounds[axis], (-1, 1), strict=True):
            points = np.linspace(problem.bounds[:, 0], problem.bounds[:, 1], _BOUNDARY_TEST_POINTS)
            points[:, axis] = position
            outflow = normal * problem.evaluate_convection(points)[:, axis]
            # The adjoint is convected in the opposite direction.
            for field, speeds in enumerate((outflow, -outflow)):
                min_speed = max(speeds.min(), min(speeds.max(), 0.0))
                widths = (_compute_layer_width(problem, s) for s in (speeds.max(), min_speed))
                layers.append(ThinLayer(field, axis, float(position), False, *widths))
    for declared in problem.layers:
        width = declared.get_width(problem.eps) or _compute_layer_width(problem, 0.0)
        max_width = max(width, _INTERIOR_TAIL_WIDTH * problem.side_lengths[declared.axis])
        layers += [
            ThinLayer(field, declared.axis, declared.position, True, width, max_width)
            for field, name in enumerate(FIELD_NAMES)
            if declared.field in (name, "both")
        ]
    return layers


def _compute_layer_width(problem: ControlProblem, outflow: float) -> float:
    """Return the decay length of `-eps v'' - outflow v' + operator_scale v = 0` from the boundary.

    It is about `eps / outflow` at an outflow boundary, `sqrt(eps / operator_scale)` at a
    characteristic one, and `-outflow / operator_scale` at an inflow one: thin only for small beta.
    """
    root = np.sqrt(outflow**2 + 4 * problem.eps * problem.operator_scale)
    if outflow > 0:
        return float(2 * problem.eps / (root + outflow))
    return float((root - outflow) / (2 * problem.operator_scale))


def _get_widths_by_position(layers: Sequence[ThinLayer], axis: int) -> dict[float, float]:
    """Return the smallest width at each layer position on `axis`."""
    widest_first = sorted(layers, key=lambda layer: -layer.min_width)
    return {layer.position: layer.min_width for layer in widest_first if layer.axis == axis}


@dataclass(frozen=True)
class GradingConfig:
    uniform_knot_count: int = 200  # of the piecewise linear distribution function
    layer_knot_count: int = 400  # on each side of a layer
    knots_per_width: int = 20  # the nearest knot is a layer's width divided by this
    core_widths: float = 3  # the median distance of the points that fill a layer
    corner_divisor: int = 4  # one interior point in this many is drawn where layers intersect
    corner_uniform_weight: float = 1e-3
    gauss_order: int = 3
    quadrature_jitter: float = 0.3  # in cells


class Grading:
    """A point distribution that is dense in `layers`, and uniform if there are none."""

    def __init__(
        self, bounds: Array, layers: Sequence[ThinLayer], config: GradingConfig = GradingConfig()
    ) -> None:
        self._bounds, self._layers, self.config = bounds, layers, config
        self._cdfs = [self._tabulate_cdf(axis, 1.0) for axis in (0, 1)]
        self._corner_cdfs = [self._tabulate_cdf(i, config.corner_uniform_weight) for i in (0, 1)]

    def build_mesh(self, cell_count: int) -> list[Array]:
        return self._invert_cdfs(np.linspace(0, 1, cell_count + 1))

    def draw_interior_points(self, count: int, rng: np.random.Generator) -> Array:
        """Return `count` points of a scrambled Halton sequence, mapped to the distribution."""
        points = qmc.Halton(2, seed=rng).random(count)
        groups = np.split(points, [count // self.config.corner_divisor])
        for group, cdfs in zip(groups, (self._corner_cdfs, self._cdfs), strict=True):
            for axis in (0, 1):
                group[:, axis] = np.interp(group[:, axis], *cdfs[axis])
        return np.ascontiguousarray(points)

    def draw_coordinates(self, cell_count: int, rng: np.random.Generator) -> list[Array]:
        """Return for each axis both bounds, and one random coordinate in each cell."""
        quantiles = (np.arange(cell_count) + rng.random(cell_count)) / cell_count
        return self._invert_cdfs(np.r_[0, quantiles, 1])

    def draw_quadrature(
        self, cell_count: int, rng: np.random.Generator
    ) -> tuple[list[Array], list[Array]]:
        """Return each axis's nodes and weights for a composite Gauss rule on a jittered mesh."""
        unit_nodes, unit_weights = np.polynomial.legendre.leggauss(self.config.gauss_order)
        jitter = rng.uniform(-self.config.quadrature_jitter, self.config.quadrature_jitter)
        quantiles = (np.arange(1, cell_count) + jitter) / cell_count
        nodes, weights = [], []
        for edges in self._invert_cdfs(np.r_[0, quantiles, 1]):
            half_widths = np.diff(edges)[:, None] / 2
            nodes.append((edges[:-1, None] + half_widths * (1 + unit_nodes)).ravel())
            weights.append((half_widths * unit_weights).ravel())
        return nodes, weights

    def _invert_cdfs(self, quantiles: Array) -> list[Array]:
        return [np.interp(quantiles, *cdf) for cdf in self._cdfs]

    def _tabulate_cdf(self, axis: int, uniform_weight: float) -> tuple[Array, Array]:
        """Return the cumulative distribution function's values and their coordinates.

        A uniform distribution has weight `uniform_weight`, and the layers together weight 1. Half
        of a layer's points fill it, and half are log-uniform in distance, to cover every scale.
        """
        config, (low, high) = self.config, self._bounds[axis]
        widths = _get_widths_by_position(self._layers, axis)
        knots = [np.linspace(low, high, config.uniform_knot_count)]
        for position, width in widths.items():
            min_distance = width / config.knots_per_width
            distances = np.geomspace(min_distance, high - low, config.layer_knot_count)
            knots += [position - distances, position + distances]
        coordinates = np.unique(np.concatenate(knots).clip(low, high))

        def normalize_cdf(values: Array) -> Array:
            return (values - values[0]) / (values[-1] - values[0])

        cdf = uniform_weight * normalize_cdf(coordinates)
        for position, width in widths.items():
            stretched = (coordinates - position) / width
            core = normalize_cdf(stretched / (config.core_widths + np.abs(stretched)))
            cdf = cdf + (core + normalize_cdf(np.arcsinh(stretched))) / (2 * len(widths))
        return normalize_cdf(cdf), coordinates


def build_boundary_points(bounds: Array, mesh: Sequence[Array]) -> Array:
    """Return the points of `mesh` on the sides x2 = low, x2 = high, x1 = low and x1 = high."""
    sides = [build_grid_points([mesh[0], x2]) for x2 in bounds[1]]
    sides += [build_grid_points([x1, mesh[1]]) for x1 in bounds[0]]
    return np.concatenate(sides)


def build_shishkin_mesh(bounds: Array, layers: Sequence[ThinLayer], cell_count: int) -> list[Array]:
    """Return a piecewise uniform mesh with half its cells within `2 width ln(cells)` of a layer."""
    mesh = []
    for axis, (low, high) in enumerate(bounds):
        intervals = [
            np.clip(position + 2 * width * np.log(cell_count) * np.array([-1, 1]), low, high)
            for position, width in _get_widths_by_position(layers, axis).items()
        ]
        knots = np.unique(np.concatenate([[low, high], *intervals]))
        cdf = (knots - low) / (high - low)
        cdf += sum(np.interp(knots, interval, [0, 1 / len(intervals)]) for interval in intervals)
        mesh.append(np.interp(np.linspace(0, cdf[-1], cell_count + 1), cdf, knots))
    return mesh


class EafeSolver:
    """The optimality system, discretized by edge-averaged finite elements (EAFE) and factorized.

    Fields have shape (nodes, 2): the state and the adjoint at each of `points`.
    """

    def __init__(self, problem: ControlProblem, mesh: Sequence[Array]) -> None:
        self._problem = problem
        self.points = build_grid_points(mesh)
        self.is_interior = ~problem.get_boundary_mask(self.points)
        cell_widths = [np.convolve(np.diff(coordinates), [0.5, 0.5]) for coordinates in mesh]
        areas = np.outer(*cell_widths).ravel()
        transport = _assemble_transport_matrix(problem, self.points, cell_widths)
        inverse_mass = sparse.diags_array(1 / areas)
        reaction = sparse.diags_array(problem.evaluate_scalar("reaction", self.points))
        identity = sparse.eye_array(len(areas))
        system = sparse.block_array(
            [
                [inverse_mass @ transport + reaction, identity / problem.beta],
                [-identity, inverse_mass @ transport.T + reaction],
            ],
            format="csr",
        )
        is_unknown = np.tile(self.is_interior, 2)
        rows = system[is_unknown]
        self._boundary_columns = rows[:, ~is_unknown]
        # The pattern is symmetric and the diagonal is large, so pivoting would only add fill-in.
        self._lu = splu(
            rows[:, is_unknown].tocsc(), permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0.0
        )

    def solve_problem(self) -> Array:
        """Return the optimal state and adjoint."""
        interior, boundary = self.points[self.is_interior], self.points[~self.is_interior]
        evaluate = self._problem.evaluate_scalar
        forcing = np.c_[evaluate("source", interior), -evaluate("target", interior)]
        boundary_values = np.c_[evaluate("boundary", boundary), np.zeros(len(boundary))]
        return self.solve_system(forcing, boundary_values)

    def solve_system(self, forcing: Array, boundary_values: Array) -> Array:
        """Return the fields for `forcing` at the interior nodes and Dirichlet `boundary_values`."""
        right_side = forcing.T.ravel() - self._boundary_columns @ boundary_values.T.ravel()
        fields = np.empty((len(self.points), 2))
        fields[self.is_interior] = self._lu.solve(right_side).reshape(2, -1).T
        fields[~self.is_interior] = boundary_values
        return fields


def _assemble_transport_matrix(
    problem: ControlProblem, points: Array, cell_widths: list[Array]
) -> sparse.csr_array:
    """Return `-eps Lap + convection . grad`, integrated over each node's dual cell.

    An edge of length h couples its nodes by `eps / h * B(+-velocity h / eps)`, with the Bernoulli
    function `B(t) = t / expm1(t)`. This is exact for the exponential profile of a layer.
    """
    nodes = np.arange(len(points)).reshape(len(cell_widths[0]), len(cell_widths[1]))
    rows, columns, entries = [], [], []
    for axis, lines in enumerate((nodes, nodes.T)):
        lower, upper = lines[:-1].ravel(), lines[1:].ravel()
        length = points[upper, axis] - points[lower, axis]
        velocity = problem.evaluate_convection((points[upper] + points[lower]) / 2)[:, axis]
        conductance = problem.eps / length * np.tile(cell_widths[1 - axis], len(lines) - 1)
        for node, neighbor, outflow in ((lower, upper, velocity), (upper, lower, -velocity)):
            coupling = conductance / exprel(outflow * length / problem.eps)
            rows += [node, node]
            columns += [node, neighbor]
            entries += [coupling, -coupling]
    indices = np.concatenate(rows), np.concatenate(columns)
    return sparse.csr_array((np.concatenate(entries), indices), shape=(len(points),) * 2)
