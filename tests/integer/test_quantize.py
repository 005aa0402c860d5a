from dataclasses import replace

import numpy as np
import pytest

from mpc2c.errors import CheckError, InputError
from mpc2c.integer.bounds import prove_no_overflow
from mpc2c.integer.calibration import QuantizationErrorEvaluator, collect_activation_statistics
from mpc2c.integer.fixed_point import Q15, Q21
from mpc2c.integer.network import SATURATED, IntegerNetwork
from mpc2c.integer.quantize import PrecisionConfig, quantize
from mpc2c.integer.quantize_inputs import quantize_inputs
from mpc2c.integer.quantize_layers import AffineQuantizer, quantize_hidden_group
from mpc2c.network.dense import Equilibrium, Feature, Layer
from mpc2c.signals import Signal, get_bounds
from support import float_networks as networks
from support.float_networks import STRESS_NETWORKS, create_random_network, sample_test_points


def compute_max_error(network, quantized, count=5000):
    points = sample_test_points(network, count)
    expected, (actual, flags) = network(points), quantized.evaluate(points)
    assert not flags.any()
    return (abs(actual - expected) / np.ptp(expected, axis=0)).max()


@pytest.mark.parametrize("name", STRESS_NETWORKS)
def test_stress_network_meets_conversion_tolerance(name):
    network = STRESS_NETWORKS[name]()
    assert compute_max_error(network, quantize(network)) < 2e-3


@pytest.mark.parametrize(
    ("name", "max_error"),
    [("gain", 1e-5), ("boundary layer", 3e-4), ("boundary layer, folded", 3e-4)],
)
def test_steep_network_uses_q29_only_in_first_layer(name, max_error):
    network = STRESS_NETWORKS[name]()
    quantized = quantize(network)
    first, *others = quantized.layers
    assert first.is_q29 and not any(layer.is_q29 for layer in others)
    assert len(quantized.layers) == len(network.layers)
    assert compute_max_error(network, quantized) < max_error


def test_high_gain_network_meets_tolerance_with_few_q21_values():
    network = networks.create_high_gain_network()
    assert compute_max_error(network, networks.quantize_with_precision(network, "long")) > 4e-4
    quantized = quantize(network, tolerance=4e-4)
    assert compute_max_error(network, quantized) < 4e-4
    assert not any(layer.is_q29 for layer in quantized.layers)
    assert 0 < sum(len(group) for group in quantized.groups if group.bits == Q21) < 19


def test_q29_is_used_only_when_tolerance_requires_it():
    network = create_random_network((4, 16, 16, 1), "leaky_relu", slope=0.01)
    assert not any(layer.is_q29 for layer in quantize(network).layers)
    assert compute_max_error(network, quantize(network, tolerance=1e-6)) < 1e-6


@pytest.mark.parametrize("seed", range(1, 48, 2))
def test_equilibrium_output_is_bit_exact(seed):
    network = networks.create_fuzz_network(seed)
    quantized, equilibrium = networks.create_fuzz_integer_network(seed), network.equilibrium
    set_point, expected, steps = equilibrium.input, equilibrium.output, quantized.output_steps
    low, high = get_bounds(network.outputs)
    is_interior = (low < expected) & (expected < high)
    outputs_q = quantized.evaluate_q(quantized.encode(set_point))[0]
    assert (outputs_q == np.rint(expected / steps))[is_interior].all()
    assert (quantized(set_point) == expected.astype(np.float32))[is_interior].all()
    assert (abs(quantized(set_point) - expected) <= steps + 2e-7)[~is_interior].all()


def test_equilibrium_error_of_float_network_is_corrected():
    network = networks.create_pendulum_network()
    network = replace(network, equilibrium=Equilibrium(network.equilibrium.input, np.zeros(1)))
    quantized = quantize(network)
    assert quantized([np.pi, 0, 0]) == 0
    assert not any(layer.is_q29 for layer in quantized.layers)


def test_corner_outside_calibration_data_is_accurate():
    """The dominant neuron is active only where all 40 inputs are near their upper bounds."""
    network = create_random_network((40, 8, 8, 1))
    first, *rest = network.layers
    weight, bias = np.vstack([np.full(40, 50.0), first.weight[1:]]), np.r_[-1900, first.bias[1:]]
    network = replace(network, layers=(Layer(weight, bias, "relu"), *rest))
    quantized = quantize(network, calibration=np.array([np.zeros(40), np.full(40, np.nan)]))
    outputs, flags = quantized.evaluate(np.ones(40))
    assert flags == 0
    assert outputs == pytest.approx(network(np.ones(40)), rel=2e-3)


def test_neuron_beyond_empirical_range_sets_saturated_flag():
    network = STRESS_NETWORKS["deep"]()
    quantized = quantize(network)
    assert prove_no_overflow(quantized)[quantized.layers[1].groups[0]].checks_saturation
    flags = networks.force_saturation(quantized).evaluate(sample_test_points(network, 500))[1]
    assert set(flags) == {0, SATURATED}


@pytest.mark.parametrize("sign", [-1, 1])
def test_stable_relu_is_accurate_or_flagged_when_preactivation_changes_sign(sign):
    layer = Layer(np.ones((1, 1)), np.array([sign * 20.0]), "relu")
    network = replace(
        create_random_network((1, 1)), layers=(layer, Layer(np.ones((1, 1)), np.zeros(1)))
    )
    evaluator = QuantizationErrorEvaluator(network, None, None)
    statistics = collect_activation_statistics(network, evaluator)[0]
    ((stable, bits),) = statistics.split_into_groups(np.array([Q15]), empirical_ranges=True)
    *_, inputs = quantize_inputs(network, [Q15])
    quantizer = AffineQuantizer(stable, inputs, is_q29=False, allow_40_bit_sums=False)
    group, outputs = quantize_hidden_group(quantizer, bits, empirical_ranges=True)

    inputs_q = np.arange(-40 * 2**15, 40 * 2**15, 999)[:, None]
    sums, expected = group.compute_shifted_sums(inputs_q), layer(inputs_q * inputs.scale)
    errors = abs(group.apply_activation(sums) * outputs.scale + outputs.offset - expected)
    is_flagged = group.detect_saturation(sums)
    assert group.activation == "linear" and not is_flagged[abs(inputs_q) < 2**15].any()
    assert (errors[~is_flagged] < 1e-3).all()


def test_dead_and_unused_neurons_are_pruned():
    network = create_random_network((3, 10, 10, 1))
    first, _, last = network.layers
    first.bias[:2] = -100
    last.weight[0, :3] = 0
    quantized = quantize(network)
    assert quantized.sizes == (3, 8, 7, 1)
    assert compute_max_error(network, quantized) < 1e-3
    assert quantize(create_random_network((3, 30, 30, 2), "linear")).sizes == (3, 2)


@pytest.mark.parametrize("value", [0.0, -3.25])
def test_constant_network_is_exact(value):
    network = create_random_network((2, 4, 1))
    network = replace(
        network, layers=(network.layers[0], Layer(np.zeros((1, 4)), np.array([value])))
    )
    assert (quantize(network)(sample_test_points(network, 100)) == value).all()


def test_network_with_dead_layer_needs_no_q29_and_sets_no_flag():
    network = networks.create_untrained_network((12, *[16] * 9, 1))
    network.layers[6].bias[:] = -0.2
    quantized = quantize(network)
    assert not any(layer.is_q29 for layer in quantized.layers)
    assert not quantized.evaluate(sample_test_points(network, 500))[1].any()


def test_input_with_zero_width_range_is_quantized_as_constant():
    network = create_random_network((2, 8, 1))
    network = replace(network, inputs=(Signal("fixed", "", 0.3, 0.3), network.inputs[1]))
    assert compute_max_error(network, quantize(network)) < 1e-3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"layers": networks.create_random_layers((2, 600, 600, 1))},
            "too large for the ESP32.*kB",
        ),
        ({"layers": networks.create_random_layers((2, 1025, 1))}, "1,025 values in one layer"),
        ({"layers": networks.create_random_layers((2,) * 66 + (1,))}, "66 layers"),
        ({"inputs": (Signal("a", "", 0, 1), Signal("b"))}, "input b .* finite"),
        ({"inputs": (Signal("a", "", 0, 1), Signal("b", "", 0, 1e-35))}, "input b .* too small"),
        ({"layers": (Layer(np.array([[1, 1e38]]), np.zeros(1)),)}, "too large for a float32"),
        ({"layers": (Layer(np.array([[1, np.nan]]), np.zeros(1)),)}, "layer 1 .* not finite"),
        (
            {
                "inputs": (Signal("a", "", 0, 1), Signal("b", periodic=True)),
                "features": (Feature(0, subtrahend=1), Feature(0)),
            },
            "periodic input b is subtracted from a",
        ),
    ],
)
def test_invalid_network_is_rejected_with_cause(changes, message):
    with pytest.raises(InputError, match=message):
        quantize(replace(create_random_network((2, 4, 1)), **changes))


def test_json_round_trip_preserves_policy_id_and_bit_flip_changes_it():
    quantized = quantize(networks.create_tracking_network())
    restored = IntegerNetwork.from_json(quantized.to_json())
    points = networks.sample_integer_inputs(quantized, 200)
    assert (
        restored.policy_id
        == quantized.policy_id
        == quantize(networks.create_tracking_network()).policy_id
    )
    assert (restored.evaluate_q(points)[0] == quantized.evaluate_q(points)[0]).all()
    changed = IntegerNetwork.from_json(quantized.to_json())
    changed.groups[0].weight[0, 0] ^= 1
    assert changed.policy_id != quantized.policy_id


@pytest.mark.parametrize(
    "text", ["", "[]", '{"format": "other"}', '{"format": "mpc2c integer network 1"}']
)
def test_invalid_json_is_rejected(text):
    with pytest.raises(InputError, match="quantize it again"):
        IntegerNetwork.from_json(text)


@pytest.mark.parametrize("seed", range(16))
def test_proved_bounds_contain_all_output_sums(seed):
    quantized = networks.create_fuzz_integer_network(seed)
    sums = quantized.compute_output_sums(networks.sample_integer_inputs(quantized, 2000))[0]
    low, high = prove_no_overflow(quantized)[quantized.groups[-1]].shifted_sums
    assert ((low <= sums) & (sums <= high)).all()


@pytest.mark.parametrize(
    ("factor", "message"), [(1, "a shifted sum of layer 2"), (2, "a weight of layer 2")]
)
def test_overflow_proof_rejects_oversized_weights(factor, message):
    quantized = quantize(create_random_network((4, 64, 1)))
    weight = np.full_like(quantized.groups[-1].weight, 32767 * factor)
    with pytest.raises(CheckError, match=message):
        prove_no_overflow(
            networks.map_layer_groups(
                quantized, 1, lambda group: replace(group, weight=weight, shift=0)
            )
        )


@pytest.mark.parametrize("limit", [0.01, 0.05])
def test_power_of_two_scales_keep_outputs_within_limits_and_reach_them(limit):
    network = create_random_network((3, 8, 2), limit=limit, seed=1)
    quantized = quantize(network, precisions=(PrecisionConfig(power_of_two_scales=True),))
    assert quantized.groups[0].shift == 16
    for output in quantized.integer_outputs:
        assert output.low == -output.high - 1 and (-output.low).bit_count() == 1
    points = sample_test_points(network, 2000)
    outputs = quantized(points)
    assert limit * (1 - 1e-5) < outputs.max() <= limit and outputs.min() >= -limit
    np.testing.assert_allclose(outputs, network(points), atol=1e-3)


def test_smooth_rectifiers_survive_json_round_trip():
    network = STRESS_NETWORKS["smooth rectifiers"]()
    quantized, points = quantize(network), sample_test_points(network, 100)
    assert any(group.result_shift for group in quantized.groups)
    assert (IntegerNetwork.from_json(quantized.to_json())(points) == quantized(points)).all()


def test_worst_case_tolerance_selects_a_more_precise_network():
    network = create_random_network((6, 16, 16, 1))
    evaluator = QuantizationErrorEvaluator(network, None, None)
    limit = 0.7 * evaluator.search_worst_error(quantize(network))
    assert evaluator.search_worst_error(quantize(network, worst_case_tolerance=limit)) <= limit
