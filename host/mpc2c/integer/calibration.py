"""Calibration of the quantizer: test points, the error measure, and activation statistics."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from mpc2c.integer.fixed_point import Q15, Q21, Q29
from mpc2c.integer.network import SATURATED, IntegerNetwork
from mpc2c.network.dense import Layer, Network, search_worst_points
from mpc2c.signals import Array, get_bounds

_SAMPLE_COUNT = 4096
"""The number of uniform points, and the maximum number of calibration points that are used."""
_BOUNDARY_SAMPLE_COUNT = 1024
_BISECTION_SEGMENT_COUNT = 256
_BISECTION_STEP_COUNT = 14

_MIN_TYPICAL_RANGE_FRACTION = 1 / 8
"""A lower limit on an output's range at typical points, relative to its range at all points."""
_MIN_RELATIVE_RANGE = 1e-4
"""A lower limit on an output's range relative to its magnitude, set by float32's resolution."""

_RANGE_MARGIN = 0.5
"""The margin on each side of an observed preactivation range, as a fraction of that range."""
_EXTRAPOLATION_FACTOR = 1.5
"""Extreme features are also scaled by this, to activate neurons that sampling narrowly missed."""
_STABLE_RELU_MARGIN = 0.25
"""A ReLU is stable if its range is at least this fraction of its width away from zero."""
_LOOKUP_EQUIVALENT_RANGE = 8.0
"""A Q15 sin or tanh lookup has about the error of a value of this range rounded to Q15."""
_TINY = np.finfo(float).tiny


def sample_uniform_points(network: Network, count: int, rng: np.random.Generator) -> Array:
    return rng.uniform(*_get_domain(network), (count, len(network.inputs)))


def _get_domain(network: Network) -> tuple[Array, Array]:
    is_periodic = [signal.periodic for signal in network.inputs]
    low, high = get_bounds(network.inputs)
    return np.where(is_periodic, -np.pi, low), np.where(is_periodic, np.pi, high)


def _sample_extreme_points(network: Network, rng: np.random.Generator) -> Array:
    """Return random corners and faces, each neuron's extreme corners, and steep points."""
    low, high = _get_domain(network)
    interior = sample_uniform_points(network, _BOUNDARY_SAMPLE_COUNT, rng)
    corners = np.where(rng.random(interior.shape) < 0.5, low, high)
    faces = np.where(rng.random(interior.shape) < rng.random((len(interior), 1)), corners, interior)
    is_increasing = _fit_preactivation_gradients(network, corners) > 0
    neuron_corners = np.where(np.concatenate([is_increasing, ~is_increasing]), high, low)
    steep_points = _find_steep_points(
        network, faces[:_BISECTION_SEGMENT_COUNT], interior[-_BISECTION_SEGMENT_COUNT:]
    )
    corners = np.unique(np.concatenate([corners, neuron_corners]), axis=0)
    return np.concatenate([corners, faces, steep_points])


def _fit_preactivation_gradients(network: Network, points: Array) -> Array:
    """Regress every preactivation on the standardized inputs. Shape (all neurons, inputs)."""
    centered = points - points.mean(axis=0)
    pseudoinverse = np.linalg.pinv(centered / np.maximum(centered.std(axis=0), _TINY))
    values, gradients = network.compute_features(points), []
    for layer in network.layers:
        gradients.append(layer.weight @ (pseudoinverse @ values).T)
        values = layer(values)
    return np.concatenate(gradients)


def _find_steep_points(network: Network, left: Array, right: Array) -> Array:
    """Bisect each segment toward the larger change of the outputs, and return all midpoints."""
    left_outputs, right_outputs, midpoints = network(left), network(right), []
    ranges = np.maximum(np.ptp(np.concatenate([left_outputs, right_outputs]), axis=0), _TINY)
    for _ in range(_BISECTION_STEP_COUNT):
        midpoint = (left + right) / 2
        outputs = network(midpoint)
        left_change = (abs(outputs - left_outputs) / ranges).max(axis=1)
        right_change = (abs(outputs - right_outputs) / ranges).max(axis=1)
        use_left = (left_change > right_change)[:, None]
        left, right = np.where(use_left, left, midpoint), np.where(use_left, midpoint, right)
        left_outputs = np.where(use_left, left_outputs, outputs)
        right_outputs = np.where(use_left, outputs, right_outputs)
        midpoints.append(midpoint)
    return np.concatenate(midpoints)


class QuantizationErrorEvaluator:
    """Compares integer networks with a float network, relative to each output's range.

    `points` holds the calibration points, if any, then uniform points, then extreme points.
    """

    def __init__(self, network: Network, calibration: Array | None, tolerance: float | None):
        rng = np.random.default_rng(0)
        point_sets = [
            sample_uniform_points(network, _SAMPLE_COUNT, rng),
            _sample_extreme_points(network, rng),
        ]
        rows = np.reshape([] if calibration is None else calibration, (-1, len(network.inputs)))
        if len(rows := rows[np.isfinite(rows).all(axis=1)]):
            point_sets.insert(0, rng.permutation(rows)[:_SAMPLE_COUNT])
        self.points = np.concatenate(point_sets)
        self.calibration_count = len(point_sets[0])
        """The number of calibration points, or of uniform points if there are none."""
        self.typical_count = len(self.points) - len(point_sets[-1])
        """The number of points before the extreme ones."""
        self.network, self.expected = network, network(self.points)
        self.max_tolerance, self.rms_tolerance = (
            (tolerance, tolerance) if tolerance else _get_default_tolerances(network)
        )

        # At the corners of a large domain the outputs may be far larger than in operation, so
        # errors at typical points are normalized by the range at typical points.
        full_range = np.ptp(self.expected, axis=0)
        typical_range = np.ptp(self.expected[: self.typical_count], axis=0)
        typical_range = np.maximum(typical_range, _MIN_TYPICAL_RANGE_FRACTION * full_range)
        is_typical = np.arange(len(self.points))[:, None] < self.typical_count
        ranges = np.where(is_typical, typical_range, full_range)
        ranges = np.maximum(ranges, _MIN_RELATIVE_RANGE * abs(self.expected).max(axis=0))
        self.output_ranges = np.where(ranges > 0, ranges, 1)
        """Shape (points, outputs)."""

    def compute_error_ratio(self, candidate: IntegerNetwork) -> float:
        """Return error / tolerance, for the worse of the maximum and the RMS error."""
        errors = _compute_errors(candidate, self.points, self.expected, self.output_ranges)
        rms_error = np.sqrt(np.mean(errors[: self.calibration_count] ** 2, axis=0)).max()
        return float(max(errors.max() / self.max_tolerance, rms_error / self.rms_tolerance))

    def search_worst_error(self, candidate: IntegerNetwork) -> float:
        """Return the largest error that a search finds, relative to the outputs' full ranges."""

        def compute_errors(points: Array) -> Array:
            expected, full_ranges = self.network(points), self.output_ranges[-1]
            return _compute_errors(candidate, points, expected, full_ranges).max(axis=1)

        points, rng = self.points, np.random.default_rng(0)
        _, errors = search_worst_points(
            compute_errors, self.network.inputs, points, compute_errors(points), rng
        )
        return float(errors.max())


def _compute_errors(
    candidate: IntegerNetwork, points: Array, expected: Array, output_ranges: Array
) -> Array:
    """Return each output's relative error. A saturated neuron adds the output's whole range."""
    outputs_q, flags = candidate.evaluate_q(candidate.encode(points))
    errors = abs(candidate.decode(outputs_q) - expected) / output_ranges
    errors[flags & SATURATED > 0] += 1
    return errors


def _get_default_tolerances(network: Network) -> tuple[float, float]:
    """Return the tolerances of the maximum and the RMS error, as fractions of an output's range."""
    if len(network.layers) == 1:
        return 1e-4, 1e-4  # For a linear gain, more precision takes only a few instructions.
    if network.equilibrium:
        return 2e-2, 5e-4  # A controller is steep where it switches, and is validated in the loop.
    return 1e-3, 1e-3


@dataclass(frozen=True)
class LayerStatistics:
    """Some or all neurons of a float layer, with their statistics at the test points."""

    layer: Layer
    neuron_indices: Array
    """The neurons' indices in the complete layer."""
    low: Array
    high: Array
    """The empirical range of each preactivation, including a margin."""
    stable_sign: Array
    """1 for a ReLU that is assumed always active, -1 for always inactive, and otherwise 0."""
    input_mean: Array
    """The mean of the layer's inputs at the calibration points."""
    input_covariance: Array
    """The second moments of the inputs about `input_mean`, over all points."""
    input_sensitivity: Array
    """For each input, the contribution of its rounding to the outputs' squared error."""

    def split_into_groups(
        self, output_bits: Array, empirical_ranges: bool
    ) -> Iterator[tuple[LayerStatistics, int]]:
        """Yield each set of neurons that is quantized together, with the format of its results."""
        is_stable = np.maximum(self.low, -self.high) > _STABLE_RELU_MARGIN * (self.high - self.low)
        is_stable &= (output_bits == Q15) & (empirical_ranges and self.layer.activation == "relu")
        for bits in (Q29, Q21, Q15):
            if (mask := (output_bits == bits) & ~is_stable).any():
                yield self._select_neurons(mask), bits
        if is_stable.any():
            yield self._select_neurons(is_stable)._linearize_stable_relus(), Q15

    def _select_neurons(self, mask: Array) -> LayerStatistics:
        return replace(
            self,
            layer=replace(self.layer, weight=self.layer.weight[mask], bias=self.layer.bias[mask]),
            neuron_indices=self.neuron_indices[mask],
            low=self.low[mask],
            high=self.high[mask],
            stable_sign=self.stable_sign[mask],
        )

    def _linearize_stable_relus(self) -> LayerStatistics:
        """Return linear neurons with positive preactivations, whose scale need not include zero."""
        sign = np.sign(self.low)
        low, high = np.sort([sign * self.low, sign * self.high], axis=0)
        layer = Layer(sign[:, None] * self.layer.weight, sign * self.layer.bias)
        return replace(self, layer=layer, low=low, high=high, stable_sign=sign)


def collect_activation_statistics(
    network: Network, evaluator: QuantizationErrorEvaluator
) -> list[LayerStatistics]:
    """Return the statistics of each layer at the points of `evaluator`."""
    features = network.compute_features(evaluator.points)
    center = (features.min(axis=0) + features.max(axis=0)) / 2
    extrapolated = center + _EXTRAPOLATION_FACTOR * (features[evaluator.typical_count :] - center)
    activations = [features]
    for layer in network.layers:
        activations.append(layer(activations[-1]))
    sensitivities = _compute_sensitivities(network, activations, evaluator.output_ranges)

    statistics = []
    for layer, inputs, sensitivity in zip(network.layers, activations, sensitivities, strict=False):
        sums, extrapolated_sums = (x @ layer.weight.T + layer.bias for x in (inputs, extrapolated))
        margin = _RANGE_MARGIN * np.ptp(sums, axis=0)
        low = np.minimum(sums.min(axis=0) - margin, extrapolated_sums.min(axis=0))
        high = np.maximum(sums.max(axis=0) + margin, extrapolated_sums.max(axis=0))
        mean = inputs[: evaluator.calibration_count].mean(axis=0)
        covariance = (inputs - mean).T @ (inputs - mean) / len(inputs)
        indices, stable_sign = np.arange(len(low)), np.zeros(len(low), int)
        statistics.append(
            LayerStatistics(layer, indices, low, high, stable_sign, mean, covariance, sensitivity)
        )
        extrapolated = layer(extrapolated)
    return statistics


def _compute_sensitivities(
    network: Network, activations: list[Array], output_ranges: Array
) -> list[Array]:
    """Estimate each layer's `input_sensitivity` by backpropagation.

    `activations` holds the inputs of every layer, followed by the unclipped outputs.
    """
    is_lookup: list[Array] = [np.array([feature.kind != "linear" for feature in network.features])]
    is_lookup += [np.array(layer.activation == "tanh") for layer in network.layers]
    outputs = activations[-1]
    # With random signs (Hutchinson's estimator), one backward pass covers all outputs.
    signs = np.random.default_rng(0).choice([-1, 1], outputs.shape)
    gradient = signs * (np.clip(outputs, *get_bounds(network.outputs)) == outputs) / output_ranges
    sensitivities = []
    for index, layer in reversed(list(enumerate(network.layers))):
        inputs = activations[index]
        gradient = (
            gradient * layer.compute_activation_derivative(activations[index + 1], inputs)
        ) @ layer.weight
        ranges = np.where(is_lookup[index], _LOOKUP_EQUIVALENT_RANGE, np.ptp(inputs, axis=0))
        rounding_errors = ranges * (inputs != 0)  # An inactive ReLU is exact.
        # The fourth moment, because the tolerance limits the maximum error.
        squared_errors = (gradient * rounding_errors) ** 2
        sensitivities.append(np.sqrt(np.mean(np.square(squared_errors), axis=0)))
    return sensitivities[::-1]
