"""The dense float network in physical units, which training produces and quantization consumes.

Also the sampling of its input domain, the error measure by which networks are compared, and the
search for the largest error.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from mpc2c.signals import Array, Signal, get_bounds, wrap_angle

SmoothRectifier = Literal["elu", "silu", "gelu", "gelu_tanh", "softplus"]
"""The activations that equal ReLU plus a bounded remainder, which tends to a constant."""
SMOOTH_RECTIFIERS: tuple[SmoothRectifier, ...] = get_args(SmoothRectifier)
Activation = Literal["linear", "relu", "leaky_relu", "tanh", "sigmoid", "clip", SmoothRectifier]

MAX_ELU_ALPHA = 2.0
"""A larger `alpha` overflows the slopes of ELU's lookup table."""
GELU_TANH_COEFFICIENTS = (np.sqrt(2 / np.pi), 0.044715)
"""`a` and `b` of the approximation `x * (1 + tanh(a * (x + b * x^3))) / 2`."""
_MINIMIZERS = {"silu": -1.278464542761074, "gelu": -0.751791524693564, "gelu_tanh": -0.752461422071}
"""The argument of the minimum, for each activation that decreases before it."""
_DERIVATIVE_STEP = 1e-4

_SEARCH_POPULATIONS = (256, 128, 64, 32, 16)
"""How many points the error search improves in each stage. The best continue to the next."""
_SEARCH_STEPS_PER_STAGE, _SEARCH_TRIALS_PER_STEP = 12, 512
_MIN_SEARCH_STEP = 1e-5
"""As a fraction of an input's range. It is below one Q15 step."""

_MIN_RELATIVE_RANGE = 1e-6
"""An output whose range is below this fraction of its magnitude is treated as constant."""
_NAN_ERROR = 1e30


@dataclass(frozen=True)
class Feature:
    """One input of the first layer, computed from `offset = x[source] - x[subtrahend] - center`.

    A `linear` feature is `clip(offset / scale, -limit, limit)`. If the source is periodic, the
    offset is first wrapped to [-pi, pi). A `sin` or `cos` feature ignores `scale` and `limit`.
    """

    source: int
    kind: Literal["linear", "sin", "cos"] = "linear"
    center: float = 0.0
    scale: float = 1.0
    subtrahend: int | None = None
    limit: float = np.inf


@dataclass(frozen=True, eq=False)
class Layer:
    """A fully connected layer: `activation(weight @ x + bias)`."""

    weight: Array
    """Shape (neurons, inputs)."""
    bias: Array
    activation: Activation = "linear"
    slope: float = 0.0
    """The negative slope of `leaky_relu`, or the `alpha` of `elu`."""
    limits: tuple[float, float] = (-np.inf, np.inf)
    """The lower and upper limit of `clip`."""

    def __call__(self, values: Array) -> Array:
        return self.apply_activation(values @ self.weight.T + self.bias)

    @property
    def turning_point(self) -> float:
        """The activation is monotonic on either side of this preactivation."""
        return _MINIMIZERS.get(self.activation, 0.0)

    def apply_activation(self, preactivations: Array) -> Array:
        match self.activation:
            case "linear":
                return preactivations
            case "relu":
                return np.maximum(preactivations, 0)
            case "leaky_relu":
                return np.where(preactivations > 0, preactivations, self.slope * preactivations)
            case "tanh":
                return np.tanh(preactivations)
            case "sigmoid":
                return 0.5 + 0.5 * np.tanh(0.5 * preactivations)
            case "clip":
                return np.clip(preactivations, *self.limits)
        remainder = compute_rectifier_remainder(self.activation, preactivations, self.slope)
        return np.maximum(preactivations, 0) + remainder

    def compute_activation_derivative(
        self, outputs: Array, inputs: Array | None = None
    ) -> Array | float:
        """Return the derivative of the activation, as a function of the layer's `outputs`.

        A smooth rectifier may not be invertible, and so needs the layer's `inputs` too.
        """
        match self.activation:
            case "linear":
                return 1
            case "relu":
                return outputs > 0
            case "leaky_relu":
                return np.where(outputs > 0, 1, self.slope)
            case "tanh":
                return 1 - outputs**2
            case "sigmoid":
                return outputs * (1 - outputs)
            case "clip":
                return (self.limits[0] < outputs) & (outputs < self.limits[1])
        assert inputs is not None
        shifted = self.apply_activation(inputs @ self.weight.T + self.bias + _DERIVATIVE_STEP)
        return (shifted - outputs) / _DERIVATIVE_STEP


def compute_rectifier_remainder(kind: SmoothRectifier, arguments: Array, alpha: float) -> Array:
    """Return `activation(arguments) - relu(arguments)`. Only ELU uses `alpha`."""
    from scipy.special import expit, ndtr

    magnitudes = np.abs(arguments)
    match kind:
        case "elu":
            negative_parts = np.minimum(arguments, 0)
            return alpha * np.expm1(negative_parts)
        case "softplus":
            return np.logaddexp(0, -magnitudes)
        case "silu":
            return -magnitudes * expit(-magnitudes)
        case "gelu":
            return -magnitudes * ndtr(-magnitudes)
        case "gelu_tanh":
            gain, cubic = GELU_TANH_COEFFICIENTS
            limited = magnitudes.clip(max=1e3)  # So that its cube cannot overflow.
            return -magnitudes * expit(-2 * gain * (limited + cubic * limited**3))


@dataclass(frozen=True, eq=False)
class Equilibrium:
    """An input and output that a controller must reproduce exactly."""

    input: Array
    """The set point."""
    output: Array
    """The control that holds the plant at the set point."""


@dataclass(frozen=True, eq=False)
class Network:
    """Clamps the inputs, computes the features, applies the layers and clips the outputs."""

    inputs: tuple[Signal, ...]
    """Their ranges define the domain. A periodic input is never clamped."""
    outputs: tuple[Signal, ...]
    """Their ranges are hard limits, and may be infinite."""
    features: tuple[Feature, ...]
    layers: tuple[Layer, ...]
    """The last layer is linear, and its outputs are in physical units."""
    equilibrium: Equilibrium | None = None

    @property
    def sizes(self) -> tuple[int, ...]:
        """The feature count, followed by the neuron count of each layer."""
        return (len(self.features), *(len(layer.bias) for layer in self.layers))

    @property
    def safe_output(self) -> Array:
        """The output for a non-finite input: the equilibrium control or zero, within the limits."""
        return np.clip(
            self.equilibrium.output if self.equilibrium else 0.0, *get_bounds(self.outputs)
        )

    def compute_features(self, points: Array) -> Array:
        """Map physical inputs of shape (..., inputs) to features of shape (..., features)."""
        is_periodic = [signal.periodic for signal in self.inputs]
        points = np.where(is_periodic, points, np.clip(points, *get_bounds(self.inputs)))
        columns = []
        for feature in self.features:
            offset = points[..., feature.source] - feature.center
            if feature.subtrahend is not None:
                offset = offset - points[..., feature.subtrahend]
            if feature.kind == "linear":
                offset = wrap_angle(offset) if is_periodic[feature.source] else offset
                columns.append(np.clip(offset / feature.scale, -feature.limit, feature.limit))
            else:
                columns.append(np.sin(offset) if feature.kind == "sin" else np.cos(offset))
        return np.stack(columns, axis=-1)

    def __call__(self, points: Array) -> Array:
        values = self.compute_features(np.asarray(points, float))
        for layer in self.layers:
            values = layer(values)
        return np.clip(values, *get_bounds(self.outputs))


def sample_box(inputs: Sequence[Signal], count: int, rng: np.random.Generator) -> Array:
    """Sample the interior, faces and corners of the inputs' ranges. Shape (count, inputs).

    The first half is uniform. In the second half, the probability that a coordinate lies on a
    bound rises linearly to 1. An unbounded input is sampled over 2 pi; a periodic one is uniform.
    """
    low, high = _get_finite_bounds(inputs)
    fractions = rng.random((count, len(inputs)))
    on_bound = rng.random(fractions.shape) < np.linspace(-1, 1, count)[:, None]
    on_bound &= [not signal.periodic for signal in inputs]
    return low + (high - low) * np.where(on_bound, fractions.round(), fractions)


def _get_finite_bounds(inputs: Sequence[Signal]) -> tuple[Array, Array]:
    low, high = get_bounds(inputs)
    low = np.where(np.isfinite(low), low, np.minimum(high, np.pi) - 2 * np.pi)
    return low, np.where(np.isfinite(high), high, np.maximum(low, -np.pi) + 2 * np.pi)


def search_worst_points(
    compute_errors: Callable[[Array], Array],
    inputs: Sequence[Signal],
    points: Array,
    errors: Array,
    rng: np.random.Generator,
) -> tuple[Array, Array]:
    """Maximize `compute_errors` from the `points` with the largest `errors`, by random search.

    Rounding makes the error discontinuous, so the search uses no gradient, and steps of every size.
    Return local maxima, and their errors.
    """
    low, high = _get_finite_bounds(inputs)
    points, rows = np.unique(points, axis=0, return_index=True)
    errors = errors[rows]
    for population in _SEARCH_POPULATIONS:
        rows = np.argsort(-errors, kind="stable")[:population]
        points, errors, columns = points[rows], errors[rows], np.arange(len(rows))
        shape = (_SEARCH_TRIALS_PER_STEP // population, *points.shape)
        for _ in range(_SEARCH_STEPS_PER_STAGE):
            # The square favors long steps, which reach a bound. Each trial moves 1 to all inputs.
            step_sizes = _MIN_SEARCH_STEP ** (rng.random((*shape[:2], 1)) ** 2)
            priorities = rng.random(shape)
            fractions = float(len(low)) ** -rng.random((*shape[:2], 1))
            is_moved = priorities <= np.maximum(fractions, priorities.min(axis=2, keepdims=True))
            steps = is_moved * step_sizes * (high - low) * rng.normal(size=shape)
            trials = np.clip(points + steps, low, high)
            trial_errors = compute_errors(trials.reshape(-1, len(low))).reshape(shape[:2])
            best = trial_errors.argmax(axis=0), columns
            points = np.where((trial_errors[best] > errors)[:, None], trials[best], points)
            errors = np.maximum(errors, trial_errors[best])
    return points, errors


def compute_output_ranges(outputs: Array) -> Array:
    """Return max - min of each column; for a constant column, its magnitude, or 1 if that is 0."""
    magnitudes, ranges = np.abs(outputs).max(axis=0), np.ptp(outputs, axis=0)
    is_varying = ranges > _MIN_RELATIVE_RANGE * magnitudes
    return np.where(is_varying, ranges, np.where(magnitudes > 0, magnitudes, 1))


def compute_relative_errors(actual: Array, expected: Array, output_ranges: Array) -> Array:
    """Return `|actual - expected| / output_ranges`, with a huge finite error in place of NaN."""
    return np.nan_to_num(np.abs(actual - expected) / output_ranges, nan=_NAN_ERROR)
