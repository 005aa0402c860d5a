"""Optimal control of a convection-diffusion-reaction equation: the problem and solver options.

This module does not import torch.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any, Literal, get_args

import numpy as np

from mpc2c.errors import InputError
from mpc2c.signals import Array

ScalarField = Callable[..., Any] | float
"""A number, or a NumPy function of `(x1, x2)`, which may also have a parameter named `eps`."""
InputEncoding = Literal["layers", "paper", "plain"]
LossName = Literal["optimality", "penalised"]
OptimizerName = Literal["levenberg", "adam"]

FIELD_NAMES = ("state", "adjoint")
STATE, ADJOINT = 0, 1

_MIN_RELATIVE_WIDTH = 1e-12  # of a layer to its coordinate: some thousands of float64 values
_MAX_INTERIOR_LAYERS = 8
_MAX_STEPS = 1_000_000
_TEST_POINTS_PER_AXIS = 16
_DIFFERENCE_STEP = 1e-6  # as a fraction of the side length


@dataclass(frozen=True)
class InteriorLayer:
    """A line across which the solution changes rapidly: `x1 = position` if `axis` is 0."""

    axis: int
    position: float
    width: Callable[[float], float] | float | None = None
    """A number or a function of eps. The default is a characteristic layer's, about sqrt(eps)."""
    field: Literal["state", "adjoint", "both"] = "both"

    def get_width(self, eps: float) -> float | None:
        return self.width(eps) if callable(self.width) else self.width


@dataclass(frozen=True, kw_only=True)
class ControlProblem:
    """Minimize `|y - target|^2 / 2 + beta |u|^2 / 2` over the control `u`, subject to

        -eps Lap y + convection . grad y + reaction y = source + u   in `rectangle`,
        y = boundary                                                 on its boundary.

    The methods take `points` of shape (N, 2).
    """

    eps: float
    convection: Callable[..., Any] | tuple[float, float]
    target: ScalarField
    reaction: ScalarField = 0.0
    source: ScalarField = 0.0
    boundary: ScalarField = 0.0
    beta: float = 1.0
    rectangle: tuple[tuple[float, float], tuple[float, float]] = ((0.0, 1.0), (0.0, 1.0))
    layers: Sequence[InteriorLayer] = ()
    """Interior layers only: boundary layers are derived from `convection`."""
    exact: Callable[..., Any] | None = None
    """Returns the exact state and adjoint. It is used only to measure errors."""

    def __post_init__(self) -> None:
        for name in ("eps", "beta"):
            value = getattr(self, name)
            if not (isinstance(value, Real) and 0 < float(value) < np.inf):
                raise InputError(f"{name} must be a positive number, not {value!r}")
        self._validate_geometry()
        points = self._test_points
        for name in ("target", "reaction", "source"):
            self.evaluate_scalar(name, points)
        self.evaluate_scalar("boundary", points[self.get_boundary_mask(points)])
        if self.exact is not None:
            self.evaluate_exact(points)
        scale = np.abs(self.evaluate_convection(points) * self.bounds.T[:, None]).max()
        if self.eps < _MIN_RELATIVE_WIDTH * scale:
            raise InputError(
                f"eps = {self.eps:g} makes layers too thin for float64: keep eps / speed above "
                f"{_MIN_RELATIVE_WIDTH:g} of the largest coordinate"
            )

    def with_eps(self, eps: float) -> ControlProblem:
        return replace(self, eps=eps)

    @cached_property
    def bounds(self) -> Array:
        """`rectangle` as an array, with one row (low, high) for each axis."""
        return np.array(self.rectangle, float)

    @property
    def side_lengths(self) -> Array:
        return self.bounds[:, 1] - self.bounds[:, 0]

    @cached_property
    def transport_rate(self) -> float:
        """The inverse of the time in which convection or diffusion crosses the rectangle."""
        speeds = np.abs(self.evaluate_convection(self._test_points)).max(axis=0)
        lengths = self.side_lengths
        return float(max((speeds / lengths).max(), self.eps / lengths.min() ** 2))

    @cached_property
    def operator_scale(self) -> float:
        """The magnitude of the equations' largest term outside the layers, for a unit field."""
        reaction = np.abs(self.evaluate_scalar("reaction", self._test_points)).max()
        return float(max(self.transport_rate, reaction, self.beta**-0.5))

    def get_boundary_mask(self, points: Array) -> Array:
        at_bound = (points <= self.bounds[:, 0]) | (points >= self.bounds[:, 1])
        return at_bound[:, 0] | at_bound[:, 1]

    def evaluate_scalar(self, name: str, points: Array) -> Array:
        """Return the `target`, `reaction`, `source` or `boundary` values, of shape (N,)."""
        return self._evaluate_field(name, points, is_pair=False)[:, 0]

    def evaluate_convection(self, points: Array) -> Array:
        return self._evaluate_field("convection", points, is_pair=True)

    def evaluate_exact(self, points: Array) -> Array:
        """Return the exact state and adjoint, of shape (N, 2)."""
        return self._evaluate_field("exact", points, is_pair=True)

    def compute_divergence(self, points: Array) -> Array:
        """Return div(convection) by central differences, which are one-sided at the boundary."""
        divergence = np.zeros(len(points))
        for axis, step in enumerate(np.diag(_DIFFERENCE_STEP * self.side_lengths)):
            upper, lower = (np.clip(points + shift, *self.bounds.T) for shift in (step, -step))
            difference = self.evaluate_convection(upper) - self.evaluate_convection(lower)
            divergence += difference[:, axis] / (upper - lower)[:, axis]
        return divergence

    @cached_property
    def _test_points(self) -> Array:
        axes = [np.linspace(low, high, _TEST_POINTS_PER_AXIS) for low, high in self.bounds]
        return build_grid_points(axes)

    def _evaluate_field(self, name: str, points: Array, *, is_pair: bool) -> Array:
        value = getattr(self, name)
        try:
            if callable(value):
                keywords = {"eps": self.eps} if "eps" in inspect.signature(value).parameters else {}
                with np.errstate(all="ignore"):
                    value = value(*points.T.copy(), **keywords)
            if is_pair and len(value) != 2:
                raise ValueError(f"got {len(value)} values")
            components = value if is_pair else [value]
            columns: list[Array] = [
                np.broadcast_to(np.asarray(item, float), len(points)) for item in components
            ]
        except Exception as error:
            raise InputError(
                f"{name} must be {'a pair of numbers' if is_pair else 'a number'}, or a function "
                f"that returns one for NumPy arrays x1 and x2 ({type(error).__name__}: {error})"
            ) from error
        values = np.stack(columns, axis=1)
        if not (is_finite := np.isfinite(values).all(axis=1)).all():
            x1, x2 = points[~is_finite][0]
            raise InputError(f"{name} is not finite at ({x1:g}, {x2:g}) for eps = {self.eps:g}")
        return values

    def _validate_geometry(self) -> None:
        try:
            is_valid = self.bounds.shape == (2, 2) and all(
                0 < n < np.inf for n in self.side_lengths
            )
        except TypeError, ValueError:
            is_valid = False
        if not is_valid:
            raise InputError(
                f"rectangle must be ((low, high), (low, high)) with low < high, "
                f"not {self.rectangle!r}"
            )
        if not isinstance(self.layers, Sequence) or len(self.layers) > _MAX_INTERIOR_LAYERS:
            raise InputError(f"layers must be a list of at most {_MAX_INTERIOR_LAYERS} layers")
        for index, layer in enumerate(self.layers):
            name = f"layers[{index}]"
            if not isinstance(layer, InteriorLayer) or layer.axis not in (0, 1):
                raise InputError(f"{name} must be an InteriorLayer with axis 0 or 1, not {layer!r}")
            if not self.bounds[layer.axis, 0] <= layer.position <= self.bounds[layer.axis, 1]:
                raise InputError(f"{name}.position = {layer.position} is outside the rectangle")
            if layer.field not in (*FIELD_NAMES, "both"):
                raise InputError(
                    f"{name}.field must be state, adjoint or both, not {layer.field!r}"
                )
            width = layer.get_width(self.eps)
            if width is not None and not 0 < width < np.inf:
                raise InputError(f"{name} needs a positive width, not {width}")


@dataclass(frozen=True, kw_only=True)
class SolverOptions:
    """The defaults are the most accurate settings. The others are baselines."""

    inputs: InputEncoding = "layers"
    """`layers` gives each thin layer its own neurons. `paper` feeds x, (x - center) / eps and
    1 / eps to every neuron. `plain` feeds only x."""
    loss: LossName = "optimality"
    separate_centers: bool = True
    """If False, the adjoint network's inputs are stretched at the state's layers."""
    successive: bool = True
    """Whether to use continuation in eps."""
    graded: bool = True
    """If False, the collocation points are uniform."""
    optimizer: OptimizerName = "levenberg"
    steps: int = 700
    """The maximum total number of optimizer steps."""

    def __post_init__(self) -> None:
        for name, value, literal in (
            ("inputs", self.inputs, InputEncoding),
            ("loss", self.loss, LossName),
            ("optimizer", self.optimizer, OptimizerName),
        ):
            if value not in (choices := get_args(literal)):
                raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        if not 1 <= self.steps <= _MAX_STEPS:
            raise InputError(f"steps must be between 1 and {_MAX_STEPS:,}, not {self.steps}")


def build_grid_points(axes: Sequence[Array]) -> Array:
    """Return the tensor product of two coordinate vectors as (N, 2), with x2 varying fastest."""
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, 2)
