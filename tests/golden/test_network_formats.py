"""Format 1 of `integer.json` and `policy.onnx`, against files that mpc2c 0.1.0 wrote.

Do not regenerate `networks/`: users have stored files in this format, and flashed boards report
the CRC-32 of `integer.json` as their POLICY_ID.
"""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from mpc2c.integer.network import IntegerNetwork
from mpc2c.network.dense import Equilibrium, Feature, Layer, Network
from mpc2c.network.onnx_read import read_onnx
from mpc2c.network.onnx_write import to_onnx
from mpc2c.signals import Signal

DIRECTORY = Path(__file__).with_name("networks")
EXPECTED = json.loads((DIRECTORY / "expected.json").read_text())
ONNX_METADATA = (
    '{"version": 1, "inputs": ['
    '{"name": "\\u03b8", "unit": "rad", "low": -3.0, "high": 3.0, "periodic": true}, '
    '{"name": "rate", "unit": "rad/s", "low": -4, "high": 6, "periodic": false}, '
    '{"name": "target", "unit": "rad", "periodic": true}], "outputs": ['
    '{"name": "torque", "unit": "N m", "high": 1.5, "periodic": false}], "features": ['
    '{"source": 0, "kind": "sin", "centre": 0.25, "scale": 1.0}, '
    '{"source": 0, "kind": "cos", "centre": 0.0, "scale": 1.0, "minus": 2}, '
    '{"source": 1, "kind": "linear", "centre": 1, "scale": 5}, '
    '{"source": 2, "kind": "linear", "centre": 0.0, "scale": 0.5, "minus": 0, "limit": 2}], '
    '"anchor": {"input": [3.0, 0.0, 3.0], "output": [0.5]}}'
)


def read_integer_json(name):
    return (DIRECTORY / f"{name}.json").read_text()


def create_float_network():
    """Return the network in `policy.onnx`, which has every feature kind and activation."""
    inputs = (
        Signal("θ", "rad", -3.0, 3.0, True),
        Signal("rate", "rad/s", -4, 6),
        Signal("target", "rad", -np.inf, np.inf, True),
    )
    features = (
        Feature(0, "sin", 0.25),
        Feature(0, "cos", 0.0, 1.0, 2),
        Feature(1, "linear", 1, 5),
        Feature(2, "linear", 0.0, 0.5, 0, 2),
    )
    weight, bias = np.array([[1, -0.5], [0.25, 2]]), np.array([0.125, -0.25])
    layers = (
        Layer(np.hstack([weight, -weight / 2]), bias, "relu"),
        Layer(weight, bias, "leaky_relu", 0.125),
        Layer(weight, bias, "clip", 0.0, (-0.5, 2)),
        Layer(weight, bias, "tanh"),
        Layer(weight, bias, "sigmoid"),
        Layer(weight[:1], bias[:1]),
    )
    equilibrium = Equilibrium(np.array([3.0, 0, 3]), np.array([0.5]))
    return Network(inputs, (Signal("torque", "N m", -np.inf, 1.5),), features, layers, equilibrium)


@pytest.mark.parametrize("name", EXPECTED)
def test_integer_json_round_trips_with_same_text_and_policy_id(name):
    quantized_network = IntegerNetwork.from_json(read_integer_json(name))
    assert quantized_network.to_json() == read_integer_json(name)
    assert f"{quantized_network.policy_id:08x}" == EXPECTED[name]["policy_id"]


@pytest.mark.parametrize("name", EXPECTED)
def test_stored_integer_network_computes_recorded_outputs(name):
    quantized_network, expected = IntegerNetwork.from_json(read_integer_json(name)), EXPECTED[name]
    outputs_q, flags_q = quantized_network.evaluate_q(expected["inputs_q"])
    assert (outputs_q.tolist(), flags_q.tolist()) == (expected["outputs_q"], expected["flags_q"])
    outputs, flags = quantized_network.evaluate(expected["inputs"])
    assert (outputs.tolist(), flags.tolist()) == (expected["outputs"], expected["flags"])


def test_stored_integer_networks_cover_every_feature_activation_and_format():
    documents = [json.loads(read_integer_json(name)) for name in EXPECTED]
    features = [feature for document in documents for feature in document["features"]]
    layers = [layer for document in documents for layer in document["layers"]]
    groups = [group for layer in layers for group in layer["groups"]]
    assert {(feature["kind"], feature["bits"]) for feature in features} == {
        (kind, bits) for kind in ("linear", "angle", "sin") for bits in (15, 21, 29)
    }
    assert {(group["activation"], group["bits"]) for group in groups} == {("output", 15)} | {
        (activation, bits)
        for activation in ("linear", "relu", "leaky_relu", "clip", "tanh")
        for bits in (15, 21, 29)
    }
    assert all(any(feature[key] for feature in features) for key in ("minus", "lift"))
    assert all(any(group[key] for group in groups) for key in ("wide", "lift", "signed"))


def test_onnx_metadata_text_is_unchanged():
    model = onnx.load_from_string(to_onnx(create_float_network()))
    assert {entry.key: entry.value for entry in model.metadata_props} == {"mpc2c": ONNX_METADATA}


def test_onnx_bytes_are_unchanged():
    assert to_onnx(create_float_network()) == (DIRECTORY / "policy.onnx").read_bytes()


def test_stored_onnx_file_is_read_completely():
    path = DIRECTORY / "policy.onnx"
    actual, expected = read_onnx(path), create_float_network()
    assert (actual.inputs, actual.outputs) == (expected.inputs, expected.outputs)
    assert actual.features == expected.features
    assert actual.equilibrium.input.tolist() == [
        3,
        0,
        3,
    ] and actual.equilibrium.output.tolist() == [0.5]
    points = np.random.default_rng(0).uniform(-5, 5, (50, 3))
    np.testing.assert_allclose(actual(points), expected(points), atol=1e-12)
