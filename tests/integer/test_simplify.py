from dataclasses import replace

import numpy as np
import pytest

from mpc2c.integer.simplify import simplify_layers
from mpc2c.network.dense import Layer
from support.float_networks import STRESS_NETWORKS, create_fuzz_network, sample_test_points

NAMES = ["sigmoid", "leaky, slope -2.5", "upper clip", "bottleneck", "deep", "relu6"]


@pytest.mark.parametrize(
    "network", [*(STRESS_NETWORKS[name]() for name in NAMES), *map(create_fuzz_network, range(30))]
)
def test_simplification_preserves_outputs(network):
    points = sample_test_points(network, 1000)
    features = network.compute_features(points)
    layers = simplify_layers(network.layers, (features.min(axis=0), features.max(axis=0)))
    assert replace(network, layers=tuple(layers))(points) == pytest.approx(
        network(points), abs=1e-7
    )
    assert all(layer.activation != "sigmoid" for layer in layers)


def test_zonotope_prunes_dead_neuron_that_interval_bounds_miss():
    duplicates = Layer(np.ones((2, 1)), np.full(2, 5.0), "relu")
    difference = Layer(np.array([[1.0, -1], [1, 0]]), np.array([-0.1, 0]), "relu")
    output_layer = Layer(np.ones((1, 2)), np.zeros(1))
    layers = simplify_layers(
        [duplicates, difference, output_layer], (np.array([-1.0]), np.array([1.0]))
    )
    assert len(layers[1].bias) == 1
