from dataclasses import replace

import mpmath
import numpy as np
import pytest

from mpc2c.integer.layers import convert_to_binary_angles
from mpc2c.integer.network import NOT_FINITE, OUT_OF_DOMAIN
from mpc2c.integer.quantize import quantize
from mpc2c.signals import Signal
from support.float_networks import (
    add_equilibrium,
    create_linear_gain,
    create_pendulum_network,
    create_random_network,
    sample_test_points,
)


def test_angle_reduction_is_exact_for_any_magnitude():
    rng = np.random.default_rng(0)
    angles = (rng.normal(size=500) * 10 ** rng.uniform(-44, 37, 500)).astype(np.float32)
    with mpmath.workprec(300):
        expected = [
            int(mpmath.nint(float(angle) / (2 * mpmath.pi) * 2**32)) % 2**32 for angle in angles
        ]
    assert abs((convert_to_binary_angles(angles) - expected).astype(np.int32)).max() <= 1


def test_output_is_periodic_in_angle_input():
    quantized = quantize(create_pendulum_network())
    points = sample_test_points(create_pendulum_network(), 500)
    for turn_count in (1, -7, 10**4, 10**9):
        unwrapped = (
            (points + np.array([2 * np.pi * turn_count, 0, 0])).astype(np.float32).astype(float)
        )
        wrapped = np.column_stack(
            [np.arctan2(np.sin(unwrapped[:, 0]), np.cos(unwrapped[:, 0])), unwrapped[:, 1:]]
        )
        outputs, flags = quantized.evaluate(unwrapped)
        assert not flags.any()
        assert abs(outputs - quantized(wrapped)).max() < 3e-4
    rotated_q = quantized.encode(points + np.array([6 * np.pi, 0, 0]))
    assert abs(rotated_q - quantized.encode(points)).max() <= 1


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e39])
def test_non_finite_input_returns_safe_output(value):
    network = create_pendulum_network()
    outputs, flags = quantize(network).evaluate(np.where(np.eye(3), value, 1.0))
    assert (flags == NOT_FINITE).all()
    assert (outputs == np.float32(network.equilibrium.output)).all()


@pytest.mark.parametrize("domain", [(-1, 1), (0, 1), (-0.1, 0.7), (290.1, 310.3)])
def test_out_of_domain_input_is_clamped_and_flagged(domain):
    quantized = quantize(create_random_network((1, 8, 1), domain=domain))
    for bound, sign in zip(np.float32(domain), (-1, 1), strict=True):
        outside = [np.nextafter(bound, np.float32(sign * np.inf)), sign * 1e6, sign * 3e38]
        outputs, flags = quantized.evaluate(np.array([bound, *outside])[:, None])
        assert flags.tolist() == [0, OUT_OF_DOMAIN, OUT_OF_DOMAIN, OUT_OF_DOMAIN]
        assert (outputs == outputs[0]).all()
        outputs_q, flag = quantized.evaluate_q(quantized.encode([sign * 1e30]))
        assert flag == OUT_OF_DOMAIN
        assert quantized.decode(outputs_q) == pytest.approx(outputs[0], abs=1e-3)


@pytest.mark.parametrize("limits", [(-0.1, 0.1), (-0.7, 0.3), (0.1, 0.100001), (-1 / 3, 2 / 3)])
def test_output_limits_hold_after_rounding_to_float32(limits):
    network = add_equilibrium(
        replace(create_linear_gain(), outputs=(Signal("u", "", *limits),)), [0.5, 0, 0]
    )
    quantized, points = quantize(network), sample_test_points(network, 2000)
    for outputs in (
        quantized(points),
        quantized.decode(quantized.evaluate_q(quantized.encode(points))[0]),
    ):
        assert limits[0] <= outputs.min() < limits[0] + 1e-6
        assert limits[1] >= outputs.max() > limits[1] - 1e-6
    assert limits[0] <= quantized([np.nan, 0, 0])[0] <= limits[1]
