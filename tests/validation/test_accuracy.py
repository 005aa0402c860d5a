import re
from dataclasses import replace

import casadi as ca
import numpy as np
import pytest

from mpc2c import Program, load_model
from mpc2c.errors import CheckError
from mpc2c.integer.quantize import quantize
from mpc2c.network.dense import Feature, Layer, Network
from mpc2c.network.onnx_read import read_onnx
from mpc2c.validation.accuracy import validate_accuracy, validate_conversion
from support.onnx_graphs import make_node, save_graph
from support.programs import build_program

P2 = load_model("p2").problem


def build_p2_network(bump=0.0, weight=(1, 1, 1), bias=-5.99, offset=0.0):
    """P2's closed form, plus `bump` times one more ReLU on x2."""
    hidden = Layer(
        np.array([[1.0, 0, 0], [1, 0, -1], [0, 1, 0], weight]), np.r_[0, 0, 0, bias], "relu"
    )
    last = Layer(np.array([[1.0, -1, 0, 0], [0, 0, 1, bump]]), np.r_[offset, 0])
    return quantize(Network(P2.inputs, P2.outputs, tuple(map(Feature, range(3))), (hidden, last)))


def test_metrics_of_a_known_offset():
    validation = validate_accuracy(P2, build_p2_network(offset=0.016))
    metrics = validation.metrics
    assert validation.passed
    assert metrics["worst_output"] == "x1"
    assert metrics["worst_error"] == pytest.approx(0.008, abs=2e-4)
    assert metrics["rms_error"] == pytest.approx(0.008 / 2**0.5, rel=0.02)
    # The least of two uniform numbers from 0 to 2 has the variance 2 / 9.
    assert metrics["standardised_mse"] == pytest.approx(0.016**2 / (2 / 9) / 2, rel=0.05)
    assert not validate_accuracy(P2, build_p2_network(offset=0.021)).passed


def test_error_near_one_corner_fails():
    validation = validate_accuracy(P2, build_p2_network(bump=3))
    assert not validation.passed
    assert validation.metrics["worst_error"] == pytest.approx(0.015, abs=1e-3)
    assert "range of x2" in validation.reasons[0]
    match = re.search(r"at d1 = ([\d.]+), d2 = ([\d.]+), d3 = ([\d.]+\d|\d)", validation.reasons[0])
    assert [float(value) for value in match.groups()] == pytest.approx([2, 2, 2], abs=1e-3)
    assert "jumps" not in validation.reasons[0]


def test_infeasible_program_raises():
    problem = build_program(
        lambda x, y, d: x**2 + y**2, lambda x, y, d: {"a": x + 3 - d, "b": -x - 1}
    )
    with pytest.raises(CheckError, match="no solution"):
        validate_accuracy(problem, build_p2_network())


@pytest.mark.parametrize("activation", ["Relu", "LeakyRelu", "Tanh", "Sigmoid", "HardSigmoid"])
def test_conversion_passes_and_one_shifted_bias_fails(tmp_path, activation):
    rng = np.random.default_rng(0)
    constants = {
        "W": rng.normal(size=(3, 16)),
        "B": rng.normal(size=16),
        "V": rng.normal(size=(16, 2)),
    }
    nodes = [
        make_node("Gemm", "x,W,B", "h"),
        make_node(activation, "h", "a"),
        make_node("MatMul", "a,V", "y"),
    ]
    path = save_graph(tmp_path / "net.onnx", nodes, constants)
    network = read_onnx(path, [(-2, 3)])
    correct = validate_conversion(path, quantize(network))
    assert correct.passed
    assert correct.metrics["worst_error"] <= 0.002

    hidden, last = network.layers
    shift = 0.004 * correct.metrics["outputs"]["y[1]"]["range"]
    shifted = replace(network, layers=(hidden, replace(last, bias=last.bias + np.r_[0, shift])))
    incorrect = validate_conversion(path, quantize(shifted))
    assert not incorrect.passed
    assert incorrect.metrics["worst_output"] == "y[1]"


def test_conversion_reports_the_peak_of_an_error_that_samples_miss(tmp_path):
    """The original has a pyramid of height 0.1, whose top fifth fills under 1e-8 of the domain."""
    peak = np.linspace(-0.4, 0.5, 6)
    constants = {"peak": peak, "slope": np.full((6, 1), -0.05), "height": [0.1], "W": np.eye(6, 1)}
    nodes = [
        make_node("Sub", "x,peak", "d"),
        make_node("Abs", "d", "distance"),
        make_node("Gemm", "distance,slope,height", "p"),
        make_node("Relu", "p", "pyramid"),
        make_node("Gemm", "x,W,pyramid", "y"),
    ]
    path = save_graph(tmp_path / "net.onnx", nodes, constants, {"x": ["n", 6]})
    network = read_onnx(path, [(-3, 3)])
    linear = Layer(np.eye(1, 6), np.zeros(1))
    network = replace(network, features=tuple(map(Feature, range(6))), layers=(linear,))
    metrics = validate_conversion(path, quantize(network)).metrics
    assert metrics["worst_error"] == pytest.approx(0.1 / 6, rel=0.02)
    assert list(metrics["worst_input"].values()) == pytest.approx(peak, abs=0.05)


def test_infeasible_inputs_fail_and_the_feasible_range_is_named():
    opti = ca.Opti()
    thrust, demand = opti.variable(), opti.parameter()
    opti.minimize(thrust**2)
    opti.subject_to([thrust >= demand, thrust <= 2])
    problem = Program(opti, {"demand": (demand, (0.1, 10))}, {"thrust": thrust})
    layer = Layer(np.ones((1, 1)), np.zeros(1))
    exact = quantize(Network(problem.inputs, problem.outputs, (Feature(0),), (layer,)))
    validation = validate_accuracy(problem, exact)
    assert not validation.passed
    low, high = re.search(r"with demand from ([\d.]+) to ([\d.]+):", validation.reasons[0]).groups()
    assert float(low) == 0.1 and 1.95 < float(high) <= 2
