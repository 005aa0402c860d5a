import json
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

from mpc2c.errors import InputError
from mpc2c.network.dense import SMOOTH_RECTIFIERS, Equilibrium, Feature, Layer, Network
from mpc2c.network.onnx_read import read_onnx
from mpc2c.network.onnx_write import to_onnx
from mpc2c.signals import Signal

ACTIVATIONS = {
    "relu": {},
    "tanh": {},
    "sigmoid": {},
    "leaky_relu": {"slope": 0.1},
    "clip": {"limits": (-0.25, 1.5)},
}


def create_network(activation="relu"):
    rng = np.random.default_rng(0)
    inputs = (
        Signal("angle θ", "rad", -np.pi, np.pi, periodic=True),
        Signal('"rate"', "rad/s", -4, 6),
        Signal("target", "rad", -np.pi, np.pi, periodic=True),
    )
    features = (
        Feature(0, "sin", center=0.3),
        Feature(1, center=1, scale=5),
        Feature(0, "cos", subtrahend=2),
        Feature(0, subtrahend=2, scale=0.5, limit=2),
    )
    hidden = [
        Layer(
            rng.normal(size=size), rng.normal(size=size[0]), activation, **ACTIVATIONS[activation]
        )
        for size in [(7, 4), (5, 7)]
    ]
    last = Layer(rng.normal(size=(2, 5)), rng.normal(size=2))
    outputs = (Signal("torque", "N m", -0.3136, 1), Signal("free"))
    equilibrium = Equilibrium(np.array([np.pi, 0, np.pi]), np.array([0.0, 0.5]))
    return Network(inputs, outputs, features, (*hidden, last), equilibrium)


@pytest.mark.parametrize("activation", SMOOTH_RECTIFIERS)
def test_smooth_rectifier_matches_onnxruntime_and_is_read_back(tmp_path, activation):
    network = create_network()
    *hidden, last = network.layers
    hidden = [replace(layer, activation=activation, slope=0.75) for layer in hidden]
    network = replace(network, layers=(*hidden, last))
    points = np.random.default_rng(1).uniform(-3, 3, (300, 3)).astype("f")
    (outputs,) = onnxruntime.InferenceSession(to_onnx(network)).run(None, {"inputs": points})
    np.testing.assert_allclose(outputs, network(points), atol=2e-4)
    restored = read_onnx(write_policy_file(tmp_path, to_onnx(network)))
    assert restored.sizes == network.sizes
    np.testing.assert_allclose(restored(points), network(points), atol=2e-5)


def write_policy_file(tmp_path, content):
    (tmp_path / "policy.onnx").write_bytes(content)
    return tmp_path / "policy.onnx"


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-4), (np.float64, 1e-12)])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_onnxruntime_matches_network_inside_and_outside_domain(activation, dtype, tolerance):
    network = create_network(activation)
    content = to_onnx(network, dtype)
    onnx.checker.check_model(content, full_check=True)
    points = np.random.default_rng(1).uniform(-15, 15, (300, 3)).astype(dtype)
    (result,) = onnxruntime.InferenceSession(content).run(None, {"inputs": points})
    assert result.dtype == dtype
    np.testing.assert_allclose(result, network(points), atol=tolerance)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_float64_round_trip_is_exact(tmp_path, activation):
    network = create_network(activation)
    content = to_onnx(network, np.float64)
    restored = read_onnx(write_policy_file(tmp_path, content))
    assert (restored.inputs, restored.outputs) == (network.inputs, network.outputs)
    assert restored.features == network.features
    np.testing.assert_array_equal(restored.equilibrium.input, network.equilibrium.input)
    for actual, expected in zip(restored.layers, network.layers, strict=True):
        assert actual.activation == expected.activation
        np.testing.assert_array_equal(actual.weight, expected.weight)
        np.testing.assert_array_equal(actual.bias, expected.bias)


def test_unbounded_linear_network_round_trips(tmp_path):
    layer = Layer(np.array([[2.0]]), np.array([1.0]))
    network = Network((Signal("x"),), (Signal("y"),), (Feature(0),), (layer,))
    restored = read_onnx(write_policy_file(tmp_path, to_onnx(network)))
    assert restored([[3.0]]) == 7
    assert restored.equilibrium is None


def test_serialization_is_deterministic():
    assert to_onnx(create_network()) == to_onnx(create_network())


def test_weights_are_read_from_graph(tmp_path):
    network = create_network()
    model = onnx.load_from_string(to_onnx(network))
    bias = next(tensor for tensor in model.graph.initializer if tensor.name == "layer3.2")
    bias.CopyFrom(onnx.numpy_helper.from_array(np.float32([0.25, 8]), bias.name))
    assert list(
        read_onnx(write_policy_file(tmp_path, model.SerializeToString())).layers[-1].bias
    ) == [0.25, 8]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda metadata: metadata["features"][1].update(scale=4), "differs from its own graph"),
        (lambda metadata: metadata["features"][1].update(source=9), "metadata is corrupt"),
        (lambda metadata: metadata["outputs"].pop(), "but its mpc2c metadata has"),
        (lambda metadata: metadata.pop("inputs"), "metadata is corrupt"),
        (lambda metadata: metadata.update(version=2), "upgrade mpc2c"),
    ],
)
def test_metadata_inconsistent_with_graph_is_rejected(tmp_path, edit, message):
    model = onnx.load_from_string(to_onnx(create_network()))
    metadata = json.loads(model.metadata_props[0].value)
    edit(metadata)
    model.metadata_props[0].value = json.dumps(metadata)
    with pytest.raises(InputError, match=message):
        read_onnx(write_policy_file(tmp_path, model.SerializeToString()))


def test_ranges_restrict_recorded_domain(tmp_path):
    network = create_network()
    path = write_policy_file(tmp_path, to_onnx(network))
    angle, rate, target = network.inputs
    assert read_onnx(path, [(-9, 2)]).inputs == (angle, replace(rate, high=2), target)
    with pytest.raises(InputError, match="outside the network's domain"):
        read_onnx(path, [(7, 8)])


def test_controller_with_an_almost_constant_output_reads_back(tmp_path):
    layer = Layer(np.array([[1e-5]]), np.array([0.5]))
    network = Network((Signal("x", "", -1, 1),), (Signal("u", "", 0, 2),), (Feature(0),), (layer,))
    (tmp_path / "policy.onnx").write_bytes(to_onnx(network))
    assert read_onnx(tmp_path / "policy.onnx")([[1.0]]).item() == pytest.approx(0.50001)
