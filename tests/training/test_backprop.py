import numpy as np
import pytest
import torch

from mpc2c.network.dense import Layer
from mpc2c.training.backprop import (
    compute_activations,
    compute_gradients,
    compute_jacobian,
    flatten_parameters,
)


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_derivatives_match_autograd(activation):
    rng = np.random.default_rng(0)
    shapes = [(5, 3, activation), (4, 5, activation), (2, 4, "linear")]
    layers = tuple(
        Layer(rng.normal(size=(n, m)), rng.normal(size=n), name) for n, m, name in shapes
    )
    inputs, scales = rng.normal(size=(7, 3)), rng.normal(size=(7, 2))

    def compute_outputs(parameters):
        values = torch.tensor(inputs)
        for segment, (n, _, name) in zip(parameters.split([20, 24, 10]), shapes, strict=True):
            values = values @ segment.view(n, -1)[:, :-1].T + segment.view(n, -1)[:, -1]
            values = values if name == "linear" else getattr(torch, name)(values)
        return (values * torch.tensor(scales)).T.ravel()

    parameters = torch.tensor(flatten_parameters(layers)).double()
    expected = torch.autograd.functional.jacobian(compute_outputs, parameters).numpy()
    activations = compute_activations(layers, inputs)
    np.testing.assert_allclose(compute_jacobian(layers, activations, scales), expected, atol=1e-5)
    gradient = np.concatenate(compute_gradients(layers, activations, scales), axis=None)
    np.testing.assert_allclose(gradient, expected.sum(axis=0), atol=1e-5)
