"""Fixed output layers that make convex constraints on the inputs alone hold by construction.

Each layer rotates the controls and clips them to a box that encloses the feasible set. That is a
projection, so no later layer moves a control further from any feasible point. The last layer
shrinks what remains toward the equilibrium until it is feasible: a circle becomes a polygon in it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import casadi as ca
import numpy as np

from mpc2c.network.dense import Equilibrium, Layer
from mpc2c.problem.mpc import MPC
from mpc2c.signals import Array, get_bounds, get_half_widths
from mpc2c.solve.batch import CompiledFunction

_MAX_SHRINKAGE = 0.02  # of the distance to the boundary: a smaller one takes more layers
_CLEARANCE = 1e-3  # the same, left for rounding and for the gaps between samples
_MAX_PROJECTIONS = 12
_SAMPLE_COUNT = 8_000
_CLIMBER_COUNT, _CLIMBING_STEPS = 200, 100
_BISECTION_STEPS = 18
_MAX_GAUGE = 20.0  # past this, the equilibrium lies on the boundary

Box = tuple[Array, Array, Array]
"""An orthonormal basis in columns, and the lowest and highest coordinates."""


@dataclass(frozen=True, eq=False)
class InputLimiter:
    """From scaled controls, each a distance from the equilibrium's in half ranges, to controls."""

    entry: Layer
    """The first layer, which merges with the policy's last."""
    layers: tuple[Layer, ...]
    is_enforced: Array
    """True for each of the MPC's input constraints that the layers guarantee."""

    def apply_symbolic(self, values: ca.SX) -> ca.SX:
        for layer in (self.entry, *self.layers):
            values = ca.sparsify(ca.DM(layer.weight)) @ values + layer.bias
            if layer.activation == "clip":
                values = ca.fmin(ca.fmax(values, layer.limits[0]), layer.limits[1])
        return values


def build_input_limiter(mpc: MPC, equilibrium: Equilibrium) -> InputLimiter:
    """Return a limiter with no layers if the feasible set is not convex around the equilibrium."""
    (x, u, p), half_ranges = mpc.make_symbols(), get_half_widths(mpc.outputs)
    constraints = mpc.evaluate_stage(x, u, p).input_constraints
    is_enforced = ~np.array(ca.which_depends(constraints, ca.vertcat(x, p), 1, True), bool)
    output = Layer(np.diag(half_ranges), equilibrium.output)
    unlimited = InputLimiter(output, (), np.zeros(constraints.numel(), bool))
    if not is_enforced.any():
        return unlimited
    scaled, (low, high) = ca.SX.sym("scaled", u.numel()), get_bounds(mpc.outputs)
    ranges = mpc.constraint_ranges[: len(is_enforced)]
    enforced = (constraints / ca.DM(ranges))[np.flatnonzero(is_enforced).tolist()]
    worst = ca.mmax(ca.vertcat(enforced, (low - u) / half_ranges, (u - high) / half_ranges))
    worst = ca.substitute(worst, u, equilibrium.output + half_ranges * scaled)
    function = ca.Function("worst", [scaled], [worst, ca.gradient(worst, scaled)])
    value_function = CompiledFunction(function.slice("value", [0], [0]))

    def is_feasible(points: Array) -> Array:
        return np.asarray(value_function(points)[0][:, 0] <= 0)

    box = (low - equilibrium.output) / half_ranges, (high - equilibrium.output) / half_ranges
    points = sources = _sample_box_surface(*box)
    gauges = _compute_gauges(is_feasible, points)
    boundary = points / gauges[:, None]
    midpoints = (1 - _CLEARANCE) * (boundary + boundary[::-1]) / 2
    if not (1 + _CLEARANCE < gauges.max() < _MAX_GAUGE and is_feasible(midpoints).all()):
        return unlimited

    boxes = [(np.eye(len(low)), boundary.min(0), boundary.max(0))]
    while True:
        points = _project(points, boxes[-1:])
        gauges = _compute_gauges(is_feasible, points)
        if gauges.max() < 1 + _MAX_SHRINKAGE or len(boxes) == _MAX_PROJECTIONS:
            break
        tangent_point = points[gauges.argmax()] / gauges.max()
        basis = np.linalg.qr(function(tangent_point)[1].full(), mode="complete").Q
        coordinates = np.vstack([boundary, tangent_point]) @ basis
        boxes.append((basis, coordinates.min(0), coordinates.max(0)))

    max_gauge = _maximize_gauge(is_feasible, boxes, sources[np.argsort(-gauges)[:_CLIMBER_COUNT]])
    layers, weight, bias = [], np.eye(len(low)), np.zeros(len(low))
    for basis, lowest, highest in boxes:
        center, radius = (highest + lowest) / 2, (highest - lowest) / 2
        rotated = basis.T @ weight / radius[:, None], (basis.T @ bias - center) / radius
        layers.append(Layer(*rotated, "clip", limits=(-1.0, 1.0)))
        weight, bias = basis * radius, basis @ center
    scaling = output.weight * (1 - _CLEARANCE) / max_gauge
    layers.append(Layer(scaling @ weight, output.bias + scaling @ bias))
    return InputLimiter(layers[0], tuple(layers[1:]), is_enforced)


def _project(points: Array, boxes: list[Box]) -> Array:
    for basis, lowest, highest in boxes:
        points = (points @ basis).clip(lowest, highest) @ basis.T
    return points


def _maximize_gauge(
    is_feasible: Callable[[Array], Array], boxes: list[Box], starts: Array
) -> float:
    """Return the largest gauge after the projections, by a local search from each of `starts`."""
    rng, best = np.random.default_rng(0), _compute_gauges(is_feasible, _project(starts, boxes))
    for step_size in np.geomspace(0.1, 1e-4, _CLIMBING_STEPS):
        trials = starts + step_size * rng.normal(size=starts.shape)
        gauges = _compute_gauges(is_feasible, _project(trials, boxes))
        starts, best = np.where((gauges > best)[:, None], trials, starts), np.maximum(gauges, best)
    return float(best.max())


def _sample_box_surface(low: Array, high: Array) -> Array:
    """Return every corner, and points on the edges and faces of every dimension."""
    rng, shape = np.random.default_rng(0), (_SAMPLE_COUNT, len(low))
    fractions = rng.random(shape)
    on_bound = rng.random(shape) < rng.random((_SAMPLE_COUNT, 1))
    on_bound[np.arange(_SAMPLE_COUNT), rng.integers(len(low), size=_SAMPLE_COUNT)] = True
    corners = list(product((0, 1), repeat=len(low)))
    return low + (high - low) * np.vstack(
        [corners, np.where(on_bound, fractions.round(), fractions)]
    )


def _compute_gauges(is_feasible: Callable[[Array], Array], points: Array) -> Array:
    """Return the factor, at least 1, by which each point must shrink to be feasible."""
    fractions = is_feasible(points).astype(float)
    outside = np.flatnonzero(fractions < 1)
    for step in 0.5 ** np.arange(1, _BISECTION_STEPS + 1) if len(outside) else ():
        trials = (fractions[outside] + step)[:, None] * points[outside]
        fractions[outside] += step * is_feasible(trials)
    return np.asarray(1 / np.maximum(fractions, 1 / _MAX_GAUGE))
