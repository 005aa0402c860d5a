"""The tanh network of one field: its architecture, initialization and analytic derivatives.

Spatial derivatives are propagated forward in four channels: the value, d/dx1, d/dx2, and the
transport term `convection . grad - diffusion Lap`. Parameter derivatives are backpropagated.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np
import torch
from torch import Tensor

from mpc2c.network.dense import Feature, Layer, Network
from mpc2c.signals import Array, Signal
from mpc2c.twoscale.discretization import ThinLayer, find_layer_center, find_layers
from mpc2c.twoscale.problem import STATE, ControlProblem, SolverOptions


@dataclass(frozen=True, eq=False)
class DifferentialOperator:
    """`v -> reaction v + convection . grad v - diffusion Lap v`, with coefficients per point."""

    reaction: Tensor
    convection: Tensor | None = None
    """Of shape (2, points). If None, the operator is a multiplication and has one channel."""
    diffusion: Tensor | float = 0.0


@dataclass(frozen=True, eq=False)
class Collocation:
    """An operator, and the network's inputs at its points, as (channels, inputs, points)."""

    operator: DifferentialOperator
    inputs: Tensor


@dataclass(frozen=True, eq=False)
class FieldNetwork:
    """A network's architecture. The caller holds its parameters as a flat vector."""

    features: tuple[Feature, ...]
    constant_inputs: tuple[float, ...]
    """Inputs that follow the features. The first is 1, for the bias."""
    connections: Tensor
    """The neuron index and input index of each first-layer weight, of shape (2, weights)."""
    widths: tuple[int, ...]
    output_scale: float

    @property
    def parameter_count(self) -> int:
        return sum(self._layer_parameter_counts)

    @property
    def dense_shapes(self) -> list[tuple[int, int]]:
        """The shapes of the matrices `[weight, bias]` after the sparse first layer."""
        return [(fan_out, fan_in + 1) for fan_in, fan_out in pairwise((*self.widths, 1))]

    def build_collocation(self, points: Array, operator: DifferentialOperator) -> Collocation:
        channel_count = 1 if operator.convection is None else 4
        input_count = len(self.features) + len(self.constant_inputs)
        inputs = np.zeros((channel_count, input_count, len(points)))
        inputs[0, len(self.features) :] = np.array(self.constant_inputs)[:, None]
        for row, feature in enumerate(self.features):
            inputs[0, row] = (points[:, feature.source] - feature.center) / feature.scale
            if operator.convection is not None:
                inputs[1 + feature.source, row] = 1 / feature.scale
                inputs[3, row] = operator.convection[feature.source].numpy() / feature.scale
        return Collocation(operator, torch.from_numpy(inputs))

    def apply_operator(self, parameters: Tensor, collocation: Collocation) -> Tensor:
        """Return the operator applied to the field, at each collocation point."""
        _, preactivations = _run_forward_pass(self._build_matrices(parameters), collocation)
        channels, operator = preactivations[-1][:, 0], collocation.operator
        value = operator.reaction * channels[0]
        return self.output_scale * (value if operator.convection is None else value + channels[3])

    def write_jacobian(self, parameters: Tensor, collocation: Collocation, out: Tensor) -> None:
        """Write the transposed Jacobian of `apply_operator` to `out`, as (parameters, points)."""
        matrices, operator = self._build_matrices(parameters), collocation.operator
        inputs, preactivations = _run_forward_pass(matrices, collocation)
        delta = torch.zeros_like(preactivations[-1])
        delta[0] = self.output_scale * operator.reaction
        delta[3:] = self.output_scale
        blocks = out.split(self._layer_parameter_counts)
        for index in range(len(blocks) - 1, 0, -1):
            block = blocks[index].unflatten(0, matrices[index].shape)
            block[:, -1] = delta[0]
            weight_block = torch.mul(delta[0, :, None], inputs[index][0], out=block[:, :-1])
            for channel in range(1, len(delta)):
                weight_block.addcmul_(delta[channel, :, None], inputs[index][channel])
            delta = matrices[index][:, :-1].T @ delta
            delta = _backpropagate_tanh(
                delta, preactivations[index - 1], inputs[index][0], operator
            )
        neurons, sources = self.connections
        torch.sum(delta[:, neurons] * collocation.inputs[:, sources], dim=0, out=blocks[0])

    def export_network(self, parameters: Tensor, bounds: Array, name: str) -> Network:
        """Return the equivalent dense network from (x1, x2) in `bounds` to the output `name`."""
        first, *hidden, last = (m.numpy().copy() for m in self._build_matrices(parameters))
        count = len(self.features)
        layers = [Layer(first[:, :count], first[:, count:] @ self.constant_inputs, "tanh")]
        layers += [Layer(matrix[:, :-1], matrix[:, -1], "tanh") for matrix in hidden]
        layers.append(Layer(self.output_scale * last[:, :-1], self.output_scale * last[:, -1]))
        inputs = tuple(
            Signal(f"x{i}", "", low, high) for i, (low, high) in enumerate(bounds.tolist(), 1)
        )
        return Network(inputs, (Signal(name),), self.features, tuple(layers))

    @property
    def _layer_parameter_counts(self) -> list[int]:
        return [self.connections.shape[1], *(rows * columns for rows, columns in self.dense_shapes)]

    def _build_matrices(self, parameters: Tensor) -> list[Tensor]:
        sparse_weights, *segments = parameters.split(self._layer_parameter_counts)
        first = parameters.new_zeros(self.widths[0], len(self.features) + len(self.constant_inputs))
        first[self.connections[0], self.connections[1]] = sparse_weights
        return [first, *map(Tensor.view, segments, self.dense_shapes, strict=True)]


def _run_forward_pass(
    matrices: Sequence[Tensor], collocation: Collocation
) -> tuple[list[Tensor], list[Tensor]]:
    """Return each layer's inputs and pre-activations, as (channels, width, points)."""
    inputs, preactivations = [collocation.inputs], [matrices[0] @ collocation.inputs]
    for matrix in matrices[1:]:
        inputs.append(_apply_tanh(preactivations[-1], collocation.operator))
        preactivations.append(matrix[:, :-1] @ inputs[-1])
        preactivations[-1][0] += matrix[:, -1:]
    return inputs, preactivations


def _apply_tanh(z: Tensor, operator: DifferentialOperator) -> Tensor:
    """Return the channels of tanh(z) from those of the pre-activation `z`, by the chain rule."""
    if operator.convection is None:
        return z.tanh()
    value = z[0].tanh()
    derivative = 1 - value * value
    squared_gradient = z[1].square().addcmul(z[2], z[2])
    transport = z[3].addcmul(2 * operator.diffusion * value, squared_gradient)
    return torch.stack([value, derivative * z[1], derivative * z[2], derivative * transport])


def _backpropagate_tanh(
    delta: Tensor, z: Tensor, value: Tensor, operator: DifferentialOperator
) -> Tensor:
    """Return the vector-Jacobian product of `_apply_tanh` at `z`, where `value` is tanh(z[0])."""
    derivative = 1 - value * value
    delta = delta * derivative
    if operator.convection is not None:
        diffusion_delta = 2 * operator.diffusion * delta[3]
        squared_gradient = z[1].square().addcmul_(z[2], z[2])
        delta[0].addcmul_(value, (delta[1:] * z[1:]).sum(0), value=-2)
        delta[0].addcmul_(diffusion_delta * (3 * derivative - 2), squared_gradient)
        delta[1:3].addcmul_(diffusion_delta * value, z[1:3], value=2)
    return delta


@dataclass(frozen=True)
class NetworkConfig:
    smooth_neurons: int = 8  # first-layer neurons that read the unstretched coordinates
    min_stretched_neurons: int = 4  # for each thin layer
    max_stretched_neurons: int = 10
    dense_widths: tuple[int, ...] = (10, 8)
    stretch_range: tuple[float, float] = (1.5, 3)  # times a layer's min_width and max_width
    output_scale_factor: float = 2.0  # times the field's magnitude: keeps the last tanh near linear
    initial_deviation: float = 0.5
    paper_weight_range: tuple[float, float] = (0.2, 0.5)  # initial weights of stretched inputs
    paper_step_scale: float = 0.03


@dataclass(frozen=True)
class NetworkBuilder:
    """Builds one field's network for each eps on the way to `final_problem`.

    The inputs are x1 and x2, then the stretched coordinates, then the constants. The parameter
    layout does not depend on eps.
    """

    final_problem: ControlProblem
    options: SolverOptions
    field: int
    magnitude: float
    config: NetworkConfig = NetworkConfig()

    def build_network(self, problem: ControlProblem) -> FieldNetwork:
        config, constants = self.config, [1.0]
        features = [
            Feature(axis, center=float(limits.mean()), scale=float(np.ptp(limits)) / 2)
            for axis, limits in enumerate(problem.bounds)
        ]
        if self.options.inputs == "paper":
            eps = _compute_dimensionless_eps(problem)
            center = find_layer_center(problem, self._find_field_layers(self.final_problem))
            features += [
                Feature(axis, center=float(center[axis]), scale=float(eps * length))
                for axis, length in enumerate(problem.side_lengths)
            ]
            constants.append(1 / eps)
        if self.options.inputs == "layers":
            features += self._build_stretched_features(problem)
            bias = len(features)
            sources = [[0, 1, bias]] * config.smooth_neurons + [[i, bias] for i in range(2, bias)]
        else:
            width = config.smooth_neurons + 2 * config.min_stretched_neurons
            sources = [list(range(len(features) + len(constants)))] * width
        pairs = [(neuron, source) for neuron, row in enumerate(sources) for source in row]
        widths = (len(sources), *config.dense_widths)
        scale = config.output_scale_factor * self.magnitude
        return FieldNetwork(tuple(features), tuple(constants), torch.tensor(pairs).T, widths, scale)

    def initialize_parameters(self, problem: ControlProblem, rng: np.random.Generator) -> Tensor:
        """Draw Gaussian weights, but start each stretched neuron as a decaying layer profile."""
        network, deviation = self.build_network(problem), self.config.initial_deviation
        bias = len(network.features)
        first = rng.normal(0, deviation, (network.widths[0], bias + len(network.constant_inputs)))
        first[:, 2:bias] = first[:, bias + 1 :] = 0
        for neuron, source, weight in self._list_stretched_neurons(network):
            feature = network.features[source]
            first[neuron, :2], first[neuron, source] = 0, weight
            first[neuron, bias] += np.sign(problem.bounds[feature.source].mean() - feature.center)
        dense = [
            rng.normal(0, deviation / np.sqrt(columns), rows * columns)
            for rows, columns in network.dense_shapes
        ]
        return torch.from_numpy(np.concatenate([first[*network.connections.numpy()], *dense]))

    def compute_step_scales(self, problem: ControlProblem) -> Tensor:
        """Return each parameter's relative step size for the optimizer.

        With `inputs="paper"`, the weights of the large inputs are damped. They would otherwise take
        the role of x and of the bias, and that fit would be lost at each reduction of eps.
        """
        network, small_scale = self.build_network(problem), self.config.paper_step_scale
        scales = torch.ones(network.parameter_count, dtype=torch.float64)
        if self.options.inputs == "paper":
            first = scales[: network.connections.shape[1]].view(network.widths[0], -1)
            large_inputs = [2, 3, 5]  # (x - center) / eps and 1 / eps
            first[:, large_inputs] = small_scale * _compute_dimensionless_eps(problem)
            for neuron, source, _ in self._list_stretched_neurons(network):
                first[neuron, :2], first[neuron, source] = small_scale, 1
        return scales

    def _list_stretched_neurons(self, network: FieldNetwork) -> list[tuple[int, int, float]]:
        """Return (neuron, input, initial weight) for each neuron on a stretched coordinate."""
        config, weights = self.config, [1.0]
        if self.options.inputs != "layers":
            weights = list(np.geomspace(*config.paper_weight_range, config.min_stretched_neurons))
        pairs = product(range(2, len(network.features)), weights)
        return [(neuron, *pair) for neuron, pair in enumerate(pairs, config.smooth_neurons)]

    def _find_field_layers(self, problem: ControlProblem) -> list[ThinLayer]:
        field = self.field if self.options.separate_centers else STATE
        return [layer for layer in find_layers(problem, self.final_problem) if layer.field == field]

    def _build_stretched_features(self, problem: ControlProblem) -> list[Feature]:
        """Return one coordinate per neuron, at log-spaced scales that span each layer's widths."""
        config, features = self.config, []
        low, high = config.stretch_range
        final_layers = self._find_field_layers(self.final_problem)
        for layer, final in zip(self._find_field_layers(problem), final_layers, strict=True):
            count = config.min_stretched_neurons + round(np.log(final.max_width / final.min_width))
            count = min(count, config.max_stretched_neurons)
            features += [
                Feature(layer.axis, center=layer.position, scale=float(scale))
                for scale in np.geomspace(low * layer.min_width, high * layer.max_width, count)
            ]
        return features


def _compute_dimensionless_eps(problem: ControlProblem) -> float:
    return float(problem.eps / (problem.transport_rate * problem.side_lengths.max() ** 2))
