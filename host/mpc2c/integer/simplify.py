"""Function-preserving rewrites of float layers, which run before quantization.

Constant and unused neurons are pruned, linear layers are merged, and activations are reduced to
those that the integer network implements. Constant neurons are found by zonotope propagation:
interval bounds alone widen with every layer, and soon cannot show that a ReLU is always inactive.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mpc2c.integer.bounds import Interval, bound_affine
from mpc2c.network.dense import SMOOTH_RECTIFIERS, Layer
from mpc2c.signals import Array


@dataclass(frozen=True)
class Zonotope:
    """The set `center + generators @ e` for all e in [-1, 1]^k, intersected with a box."""

    center: Array
    generators: Array
    bounds: Interval

    @staticmethod
    def from_box(low: Array, high: Array) -> Zonotope:
        return Zonotope((low + high) / 2, np.diag((high - low) / 2), (low, high))

    def apply_affine(self, weight: Array, bias: Array) -> Zonotope:
        center, generators = weight @ self.center + bias, weight @ self.generators
        radius = abs(generators).sum(axis=1)
        box = bound_affine(weight, bias, self.bounds)
        low, high = np.clip([center - radius, center + radius], *box)
        return Zonotope(center, generators, (low, high))

    def apply_activation(self, layer: Layer) -> Zonotope:
        """Replace each neuron's activation by its secant, and add a generator for the residual."""
        low, high = self.bounds
        breakpoints = np.clip(
            [[layer.turning_point], *([limit] for limit in layer.limits)], low, high
        )
        arguments = np.vstack([low, high, breakpoints])
        values = layer.apply_activation(arguments)
        bounds = values.min(axis=0), values.max(axis=0)
        if layer.activation in ("tanh", "sigmoid", *SMOOTH_RECTIFIERS):
            return Zonotope.from_box(*bounds)
        slope = (values[1] - values[0]) / np.where(low < high, high - low, 1)
        residuals = values - slope * arguments
        residual = Zonotope.from_box(residuals.min(axis=0), residuals.max(axis=0))
        center = slope * self.center + residual.center
        generators = np.hstack([slope[:, None] * self.generators, residual.generators])
        return Zonotope(center, generators[:, generators.any(axis=0)], bounds)

    def select_coordinates(self, mask: Array, offset: Array) -> Zonotope:
        """Return the set of `(x - offset)[mask]`."""
        low, high = ((bound - offset)[mask] for bound in self.bounds)
        return Zonotope((self.center - offset)[mask], self.generators[mask], (low, high))


def simplify_layers(layers: Sequence[Layer], feature_bounds: Interval) -> list[Layer]:
    """Return layers that compute the same function for features within `feature_bounds`.

    A hidden layer of the result is ReLU, a smooth rectifier, tanh, a two-sided clip, leaky ReLU
    with |slope| <= 1, or a linear bottleneck that has fewer weights than the merged layer would.
    """
    simplified: list[Layer] = []
    inputs, layer = Zonotope.from_box(*feature_bounds), layers[0]
    for next_layer in layers[1:]:
        layer, gain, offset = _canonicalize_activation(layer)
        next_layer = _fold_input_transform(next_layer, gain, np.full(len(layer.bias), offset))
        merged_size = len(next_layer.bias) * layer.weight.shape[1]
        separate_size = layer.weight.size + next_layer.weight.size
        if layer.activation == "linear" and merged_size <= separate_size:
            bias = next_layer.weight @ layer.bias + next_layer.bias
            layer = replace(next_layer, weight=next_layer.weight @ layer.weight, bias=bias)
            continue
        preactivations = inputs.apply_affine(layer.weight, layer.bias)
        outputs = preactivations.apply_activation(layer)
        low, high = outputs.bounds
        is_live = (low < high) & next_layer.weight.any(axis=0)
        is_live[0] |= not is_live.any()
        # The minimum of a rectifier that is always active moves into the next layer's bias.
        is_rectifier = layer.activation in ("relu", "leaky_relu")
        minimum = np.maximum(preactivations.bounds[0], 0) * is_rectifier
        next_layer = _fold_input_transform(next_layer, 1.0, np.where(is_live, minimum, low))
        weight, bias = layer.weight[is_live], (layer.bias - minimum)[is_live]
        simplified.append(replace(layer, weight=weight, bias=bias))
        inputs = outputs.select_coordinates(is_live, minimum)
        layer = replace(next_layer, weight=next_layer.weight[:, is_live])
    return [*simplified, layer]


def _canonicalize_activation(layer: Layer) -> tuple[Layer, float, float]:
    """Return (canonical, gain, offset) such that `layer(x) == gain * canonical(x) + offset`."""
    weight, bias, (low, high) = layer.weight, layer.bias, layer.limits
    match layer.activation:
        case "sigmoid":
            return Layer(weight / 2, bias / 2, "tanh"), 0.5, 0.5
        case "leaky_relu" if layer.slope in (0, 1):
            return Layer(weight, bias, "linear" if layer.slope else "relu"), 1, 0
        case "leaky_relu" if abs(layer.slope) > 1:
            return Layer(-weight, -bias, "leaky_relu", 1 / layer.slope), -layer.slope, 0
        case "clip" if np.isinf(low) and np.isinf(high):
            return Layer(weight, bias), 1, 0
        case "clip" if np.isinf(high):
            return Layer(weight, bias - low, "relu"), 1, low
        case "clip" if np.isinf(low):
            return Layer(-weight, high - bias, "relu"), -1, high
    return layer, 1, 0


def _fold_input_transform(layer: Layer, gain: float, offset: Array) -> Layer:
    """Return the layer that maps x to `layer(gain * x + offset)`."""
    return replace(layer, weight=layer.weight * gain, bias=layer.bias + layer.weight @ offset)
