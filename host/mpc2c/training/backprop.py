"""Forward and backward passes of dense layers in NumPy.

At these sizes the overhead of automatic differentiation exceeds the arithmetic.
"""

from dataclasses import replace

import numpy as np

from mpc2c.network.dense import Layer
from mpc2c.signals import Array

Layers = tuple[Layer, ...]


def count_parameters(layers: Layers) -> int:
    return sum(layer.weight.size + layer.bias.size for layer in layers)


def flatten_parameters(layers: Layers) -> Array:
    """Return each layer's matrix `[weight, bias]`, row by row, in one float32 vector."""
    return np.concatenate([np.c_[layer.weight, layer.bias].ravel() for layer in layers], dtype="f")


def split_parameters(parameters: Array, template: Layers) -> list[Array]:
    """Return views of `parameters`: one matrix `[weight, bias]` for each layer of `template`."""
    offsets = np.cumsum([layer.weight.size + layer.bias.size for layer in template])
    pairs = zip(np.split(parameters, offsets[:-1]), template, strict=True)
    return [segment.reshape(len(layer.bias), -1) for segment, layer in pairs]


def unflatten_parameters(parameters: Array, template: Layers) -> Layers:
    """Return `template` with weights and biases that are views of `parameters`."""
    pairs = zip(template, split_parameters(parameters, template), strict=True)
    return tuple(replace(layer, weight=view[:, :-1], bias=view[:, -1]) for layer, view in pairs)


def compute_activations(layers: Layers, inputs: Array) -> list[Array]:
    """Return `inputs` followed by each layer's output, each of shape (..., samples, width)."""
    activations = [inputs]
    for layer in layers:
        activations.append(layer(activations[-1]))
    return activations


def backpropagate(layers: Layers, activations: list[Array], output_gradients: Array) -> list[Array]:
    """Map `output_gradients` (..., samples, outputs) to each layer's pre-activation gradients."""
    deltas = [output_gradients]
    triples = zip(layers[-2::-1], layers[:0:-1], activations[-2:0:-1], strict=True)
    for layer, next_layer, layer_output in triples:
        deltas.insert(
            0, deltas[0] @ next_layer.weight * layer.compute_activation_derivative(layer_output)
        )
    return deltas


def compute_gradients(
    layers: Layers, activations: list[Array], output_gradients: Array
) -> list[Array]:
    """Differentiate `sum(output_gradients * outputs)` with respect to each `[weight, bias]`.

    Leading batch dimensions are kept.
    """
    deltas = backpropagate(layers, activations, output_gradients)
    return [
        np.concatenate([delta.swapaxes(-1, -2) @ inputs, delta.sum(-2)[..., None]], axis=-1)
        for delta, inputs in zip(deltas, activations, strict=False)
    ]


def compute_jacobian(layers: Layers, activations: list[Array], output_scales: Array) -> Array:
    """Return the Jacobian of `output_scales * outputs`, as (outputs * samples, parameters).

    `output_scales` is (samples, outputs). The sample index varies fastest along the rows.
    """
    sample_count, output_count = output_scales.shape
    output_gradients = np.eye(output_count, dtype="f")[:, None, :] * output_scales
    deltas = backpropagate(layers, activations, output_gradients)
    # Samples lie along the last axis, which keeps NumPy's inner loops long.
    jacobian, start = np.empty((count_parameters(layers), output_count, sample_count), "f"), 0
    for delta, inputs in zip(deltas, activations, strict=False):
        delta = np.ascontiguousarray(delta.transpose(2, 0, 1))
        inputs = np.r_[inputs.T, np.ones((1, sample_count), "f")].copy()
        end = start + len(delta) * len(inputs)
        block = jacobian[start:end].reshape(len(delta), len(inputs), output_count, sample_count)
        np.multiply(delta[:, None], inputs[None, :, None], out=block)
        start = end
    return jacobian.reshape(len(jacobian), -1).T
