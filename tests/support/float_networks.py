"""Float networks for the quantizer and the code generators: random ones and stress cases."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from mpc2c.integer.calibration import sample_uniform_points
from mpc2c.integer.layers import IntegerLayer
from mpc2c.integer.quantize import PrecisionConfig, quantize
from mpc2c.network.dense import SMOOTH_RECTIFIERS, Equilibrium, Feature, Layer, Network
from mpc2c.signals import Signal, get_bounds

PRECISION_CONFIGS = {
    "proved": PrecisionConfig(),
    "searched": PrecisionConfig(empirical_ranges=True),
    "long": PrecisionConfig(empirical_ranges=True, allow_40_bit_sums=True),
    "some fine": PrecisionConfig(empirical_ranges=True, allow_40_bit_sums=True, q21_budget=0.4),
    "all fine": PrecisionConfig(q21_budget=1),
    "wide first": PrecisionConfig(
        empirical_ranges=True, allow_40_bit_sums=True, q21_budget=0.2, q29_layer_count=1
    ),
    "wide": PrecisionConfig(allow_40_bit_sums=True, q29_layer_count=64),
    "wide, searched": PrecisionConfig(
        empirical_ranges=True, allow_40_bit_sums=True, q29_layer_count=64
    ),
}


def create_random_layers(sizes, activation="relu", seed=0, **options):
    rng = np.random.default_rng(seed)
    layers = [
        Layer(rng.normal(0, (2 / m) ** 0.5, (n, m)), rng.normal(0, 0.2, n), activation, **options)
        for m, n in pairwise(sizes)
    ]
    return (*layers[:-1], Layer(layers[-1].weight, layers[-1].bias))


def create_random_network(
    sizes, activation="relu", seed=0, domain=(-1, 1), limit=np.inf, **options
):
    center, scale = (domain[0] + domain[1]) / 2, (domain[1] - domain[0]) / 2
    return Network(
        tuple(Signal(f"x{i}", "", *domain) for i in range(sizes[0])),
        tuple(Signal(f"y{i}", "", -limit, limit) for i in range(sizes[-1])),
        tuple(Feature(i, "linear", center, scale) for i in range(sizes[0])),
        create_random_layers(sizes, activation, seed, **options),
    )


def create_untrained_network(sizes, activation="relu", seed=0):
    """Use torch's default initialization, with which the biases dominate in deep layers."""
    rng = np.random.default_rng(seed)
    *hidden, last = (
        Layer(rng.uniform(-1, 1, (n, m)) / m**0.5, rng.uniform(-1, 1, n) / m**0.5, activation)
        for m, n in pairwise(sizes)
    )
    return replace(create_random_network(sizes), layers=(*hidden, Layer(last.weight, last.bias)))


def add_equilibrium(network, point):
    point = np.array(point, float)
    return replace(network, equilibrium=Equilibrium(point, network(point)))


def create_pendulum_network(hidden=(16, 16), seed=0):
    """Return a random network with the signals and features of a swing-up controller."""
    inputs = (
        Signal("angle", "rad", -np.pi, np.pi, periodic=True),
        Signal("rate", "rad/s", -20, 20),
        Signal("wheel", "rad/s", -300, 300),
    )
    features = (Feature(0, "sin"), Feature(0, "cos"), Feature(1, scale=20), Feature(2, scale=300))
    layers = create_random_layers((4, *hidden, 1), seed=seed)
    return add_equilibrium(
        Network(inputs, (Signal("torque", "N m", -1.1, 1.1),), features, layers), [np.pi, 0, 0]
    )


def create_linear_gain():
    """Return a linear control law that saturates within 2% of its domain."""
    layer = Layer(np.array([[-52.0, -7.0, 0.9]]), np.zeros(1))
    return add_equilibrium(
        replace(create_random_network((3, 1), limit=0.7), layers=(layer,)), [0, 0, 0]
    )


def create_high_gain_network():
    """Return a pendulum network in which two neurons of each layer carry most of a high gain."""
    network = create_pendulum_network((19, 19, 19))
    layers = []
    for layer, gain in zip(network.layers[1:], (1, 1, 30), strict=True):
        column_scales = np.where(np.arange(19) < 2, 3, 0.2)
        layers.append(replace(layer, weight=gain * column_scales * layer.weight))
    return replace(network, layers=(network.layers[0], *layers), equilibrium=None)


def create_tracking_network(periodic_reference=True):
    """Return a reference tracker whose angle-error feature has a scale of 0.003 rad."""
    inputs = (
        Signal("angle", "rad", -np.pi, np.pi, periodic=True),
        Signal("rate", "rad/s", -30, 30),
        Signal("angle_ref", "rad", -10, 10, periodic=periodic_reference),
        Signal("rate_ref", "rad/s", -12, 25),
    )
    features = (
        Feature(0, subtrahend=2, scale=0.003, limit=4),
        Feature(1, subtrahend=3, scale=0.1, limit=3),
        Feature(0, "sin", center=0.3),
        Feature(2, "cos"),
        Feature(3, center=5, scale=20),
    )
    return Network(
        inputs, (Signal("u", "V", -12, 12),), features, create_random_layers((5, 8, 1), seed=3)
    )


def create_boundary_layer_network(folded, eps=5e-4):
    """Return a tanh network of x and (x - 1) / eps. `folded` moves the latter into the weights."""
    base = create_random_network((2, 1), domain=(0, 1))
    first, *rest = create_random_layers((4, 20, 20, 1), "tanh", seed=1)
    if not folded:
        stretched = tuple(Feature(i, center=1, scale=eps) for i in range(2))
        return replace(base, features=base.features + stretched, layers=(first, *rest))
    stretched_weight = first.weight[:, 2:] / eps
    weight = first.weight[:, :2] + stretched_weight / 2
    first = Layer(weight, first.bias - stretched_weight.sum(axis=1) / 2, "tanh")
    return replace(base, layers=(first, *rest))


def create_ill_conditioned_network():
    """Return a least-squares fit on nearly collinear tanh neurons, with large output weights."""
    network = create_random_network((2, 30, 1), "tanh")
    hidden = replace(network.layers[0], weight=network.layers[0].weight / 2)
    x = sample_uniform_points(network, 2000, np.random.default_rng(0))
    weight = np.linalg.lstsq(hidden(x), np.sin(3 * x[:, :1]) * x[:, 1:], rcond=1e-5)[0].T
    return replace(network, layers=(hidden, Layer(weight, np.zeros(1))))


def rescale_neurons(network, seed=0):
    """Scale each neuron and output of a ReLU network by a factor from 1e-6 to 1e6."""
    rng, layers, input_scale = np.random.default_rng(seed), [], 1.0
    for layer in network.layers:
        scale = 10 ** rng.uniform(-6, 6, len(layer.bias))
        layers.append(
            replace(
                layer, weight=layer.weight * scale[:, None] / input_scale, bias=layer.bias * scale
            )
        )
        input_scale = scale
    return replace(network, layers=tuple(layers))


def add_output_offsets(network, offsets):
    last = network.layers[-1]
    return replace(network, layers=(*network.layers[:-1], replace(last, bias=last.bias + offsets)))


STRESS_NETWORKS = {
    "pendulum": create_pendulum_network,
    "gain": create_linear_gain,
    "tracker": create_tracking_network,
    "tracker, aperiodic reference": lambda: create_tracking_network(periodic_reference=False),
    "boundary layer": lambda: create_boundary_layer_network(folded=False),
    "boundary layer, folded": lambda: create_boundary_layer_network(folded=True),
    "cancelling": create_ill_conditioned_network,
    "deep": lambda: create_random_network((6, *[32] * 10, 3)),
    "deep, untrained": lambda: create_untrained_network((2, *[32] * 9, 4)),
    "high gain": create_high_gain_network,
    "wide": lambda: create_random_network((10, 256, 256, 2)),
    "many inputs": lambda: create_random_network((300, 12, 2)),
    "many outputs": lambda: create_random_network((3, 24, 300), limit=1),
    "sigmoid": lambda: create_random_network((3, 20, 20, 2), "sigmoid"),
    "tanh": lambda: create_random_network((3, 33, 17, 9, 2), "tanh"),
    "leaky": lambda: create_random_network((5, 30, 30, 30, 2), "leaky_relu", slope=0.01),
    "leaky, slope -2.5": lambda: create_random_network((2, 9, 9, 1), "leaky_relu", slope=-2.5),
    "smooth rectifiers": lambda: create_mixed_rectifier_network(),
    "steep smooth rectifiers": lambda: create_mixed_rectifier_network(gain=300),
    "relu6": lambda: create_random_network((4, 16, 16, 2), "clip", limits=(0, 6)),
    "hardtanh": lambda: create_random_network((4, 16, 16, 2), "clip", limits=(-0.3, 0.2)),
    "upper clip": lambda: create_random_network((4, 16, 2), "clip", limits=(-np.inf, 0.2)),
    "bottleneck": lambda: create_random_network((9, 2, 9, 9), "linear"),
    "large offset": lambda: create_random_network((3, 16, 1), domain=(101_300, 101_350)),
    "huge offset": lambda: create_random_network((3, 16, 1), domain=(2**20, 2**20 + 8)),
    "tiny units": lambda: create_random_network((3, 16, 1), domain=(1e-12, 3e-12)),
    "rescaled": lambda: rescale_neurons(create_random_network((4, 24, 24, 3))),
    "offset outputs": lambda: add_output_offsets(
        create_random_network((4, 16, 3)), [0, 5000, -300]
    ),
}


def create_mixed_rectifier_network(width=6, gain=1.0):
    """Return a network with a layer of each smooth rectifier. `gain` scales its first layer."""
    network = create_random_network((3, *[width] * len(SMOOTH_RECTIFIERS), 2))
    first, *hidden, last = network.layers
    hidden = [replace(first, weight=gain * first.weight), *hidden]
    hidden = [
        replace(layer, activation=activation, slope=1.25)
        for layer, activation in zip(hidden, SMOOTH_RECTIFIERS, strict=True)
    ]
    return replace(network, layers=(*hidden, last))


def sample_test_points(network, count=20_000, seed=1):
    """Sample the interior, the boundary and its vicinity, and near-zero difference features."""
    rng = np.random.default_rng(seed)
    points = sample_uniform_points(network, count, rng)
    low, high = get_bounds(network.inputs)
    distance = (
        (high - low) * 10 ** rng.uniform(-7, -1, points.shape) * rng.integers(2, size=points.shape)
    )
    near_boundary = np.where(rng.random(points.shape) < 0.5, low + distance, high - distance)
    points = np.where(
        rng.random(points.shape) < rng.uniform(-1, 1.3, (count, 1)), near_boundary, points
    )
    for feature in network.features:
        if feature.subtrahend is not None:
            points[::2, feature.source] = points[::2, feature.subtrahend] + rng.normal(
                0, abs(feature.scale), count // 2
            )
    periodic = [signal.periodic for signal in network.inputs]
    return np.where(periodic, points, np.clip(points, low, high)).astype(np.float32).astype(float)


def sample_integer_inputs(network, count, seed=0):
    """Sample int32 inputs inside the domain, on and next to its bounds, and anywhere else."""
    rng = np.random.default_rng(seed)
    low, high = network.domain_q
    shape = (count, len(low))
    inside = [rng.integers(low, high + 1, shape), low, high]
    outside = [low - 1, high + 1, -(2**31), 2**31 - 1, rng.integers(-(2**31), 2**31, shape)]
    kinds = rng.integers(0, rng.choice([1, 3, 8], (count, 1)), shape)
    return np.choose(kinds, inside + outside).astype(np.int32)


def create_fuzz_network(seed):
    """Return a network with random widths, activations, features and limits."""
    rng = np.random.default_rng(seed)

    def sample_width():
        return int(rng.choice([1, 2, 3, rng.integers(4, 24), rng.integers(4, 80)]))

    inputs = []
    for index in range(min(sample_width(), 30)):
        size, low = 10 ** rng.uniform(-3, 3), rng.choice([-0.5, 0, rng.normal(0, 2)])
        signal = Signal(f"x{index}", "", low * size, (low + 1) * size)
        inputs.append(
            replace(signal, low=-np.pi, high=np.pi, periodic=True) if rng.random() < 0.2 else signal
        )
    features = []
    for index in [*range(1, len(inputs)), *rng.integers(len(inputs), size=rng.integers(1, 4))]:
        signal, other = inputs[index], int(rng.integers(len(inputs)))
        kind = str(rng.choice(["linear", "sin", "cos"], p=[0.8, 0.1, 0.1]))
        can_subtract = signal.periodic or kind != "linear" or not inputs[other].periodic
        features.append(
            Feature(
                int(index),
                kind,
                center=rng.choice([0, rng.uniform(signal.low, signal.high)]),
                scale=(signal.high - signal.low) * rng.choice([0.5, -1, 1e-3], p=[0.8, 0.1, 0.1]),
                subtrahend=other
                if can_subtract and other != index and rng.random() < 0.1
                else None,
                limit=rng.choice([np.inf, 0.7], p=[0.8, 0.2]),
            )
        )
    sizes = (len(features), *(sample_width() for _ in range(rng.integers(1, 6))))
    *hidden, last = create_random_layers(sizes, seed=seed)
    kinds = ["relu"] * 4 + ["leaky_relu", "tanh", "sigmoid", "clip", "linear"]
    hidden = [
        replace(
            layer, activation=str(rng.choice(kinds)), slope=rng.normal(0, 0.7), limits=(-0.4, 1)
        )
        for layer in hidden
    ]
    limits = rng.choice([np.inf, 0.3, 2.0], (sizes[-1], 2))
    outputs = tuple(Signal(f"y{i}", "", -low, high) for i, (low, high) in enumerate(limits))
    network = Network(tuple(inputs), outputs, tuple(features), (*hidden, last))
    return (
        add_equilibrium(network, sample_uniform_points(network, 1, rng)[0]) if seed % 2 else network
    )


def quantize_with_precision(network, config_name):
    return quantize(network, precisions=(PRECISION_CONFIGS[config_name],))


def create_fuzz_integer_network(seed):
    return quantize_with_precision(
        create_fuzz_network(seed), list(PRECISION_CONFIGS)[seed // 2 % len(PRECISION_CONFIGS)]
    )


def map_layer_groups(network, layer_index, transform):
    """Apply `transform` to each neuron group of one layer of an integer network."""
    layers = list(network.layers)
    layers[layer_index] = IntegerLayer(tuple(map(transform, layers[layer_index].groups)))
    return replace(network, layers=tuple(layers))


def force_saturation(network):
    """Increase the gain or the bias of an integer network's second layer, so that it saturates."""

    def amplify_group(group):
        if group.shift >= 2:
            return replace(group, shift=group.shift - 2)
        return replace(group, bias=group.bias + 2**28)

    return map_layer_groups(network, 1, amplify_group)
