"""The observer, the direction check and the HIL failure messages, on DC servos."""

from dataclasses import replace
from math import pi

import numpy as np
import pytest

from mpc2c.errors import InputError
from mpc2c.hil.closed_loop import run_with_encoder_feedback
from mpc2c.link.live import LiveRig
from mpc2c.loop.criteria import estimate_convergence_criteria
from mpc2c.rig.analysis import VelocityModel, compute_observer_gains
from mpc2c.rig.hardware import check_rig
from mpc2c.rig.motor_check import check_motors
from mpc2c.rig.simulation import SimulatedRig
from support.rigs import build_linear_case, build_servo, connect_native, simulate_native


@pytest.mark.parametrize("damping", [2, 25, 200, 1000])
def test_speed_estimate_is_within_one_count_for_any_damping(tmp_path, damping):
    case = build_servo(damping, dt=0.02)
    with simulate_native(tmp_path, case) as simulation:
        simulation.move_to(np.array([1.0, 0]))
        simulation.step_plant(simulation.press_button())
        for _ in range(50):
            true_speed = simulation.point[1]
            estimate = (simulation.step()["inputs"] * case.quantized_network.input_steps)[1]
            assert abs(estimate - true_speed) <= 1.5 * 2 * pi / 4000 / 0.02


def test_undamped_observer_equals_alpha_beta_gamma_filter():
    gains = compute_observer_gains(VelocityModel(), 0.2)
    expected = [1, 0.5, 1 - 0.2**3, 1.5 * 0.8**2 * 1.2, 0.8**3]
    assert list(gains.values()) == pytest.approx(expected)


def test_mismatched_speed_and_position_units_are_rejected():
    _, mpc, rig = build_servo(per_second=2 * pi / 60)
    with pytest.raises(InputError, match="'rate' is not the derivative of 'angle' per second"):
        check_rig(rig, mpc)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    "changes",
    [
        {"dt": 0.001, "counts": 1000},  # Under three counts in a period.
        {"dt": 0.001, "counts": 1000, "periodic": True, "zero": 3.1},
        {"load": 5},
        {"load": -5},
    ],
    ids=str,
)
def test_direction_check_detects_motor_direction(tmp_path, changes, reverse):
    case = build_servo(**changes)
    wired = replace(case.rig, motors=[replace(case.rig.motors[0], reverse=reverse)])
    with connect_native(tmp_path, case) as session:
        simulation = SimulatedRig(session, case.mpc, wired)

        def wait():  # An end stop holds the load while the motor is off.
            if (record := simulation.step_firmware())["drive"]:
                simulation.step_plant(record)

        result = check_motors(LiveRig(session, wait))
    assert session.description.jog_responses[0].change * changes.get("load", 1) > 0
    if reverse:
        assert "turns the wrong way" in result.failures[0]
    else:
        assert result.ratios == pytest.approx([1], abs=0.05)


def test_simulated_fault_message_names_the_setting(tmp_path):
    quantized_network, mpc, rig = case = build_servo(top_speed=1)
    with connect_native(tmp_path, case) as session:
        (reason,) = run_with_encoder_feedback(
            session, estimate_convergence_criteria(mpc), quantized_network, rig
        ).reasons
    assert "impossible_encoder: raise `top_speed`" in reason


@pytest.mark.parametrize(("offset_fraction", "held"), [(0.05, True), (0.15, False)])
def test_rig_must_hold_within_a_tenth_of_the_half_region(tmp_path, offset_fraction, held):
    _, mpc, rig = build_servo()
    criteria = estimate_convergence_criteria(mpc)
    bias = 10 * offset_fraction * criteria.scale[0]
    case = build_linear_case(mpc, rig, {"angle": -10, "rate": -0.1}, bias=bias)
    with connect_native(tmp_path, case) as session:
        assert (
            run_with_encoder_feedback(session, criteria, case.quantized_network, rig).metrics[
                "rig"
            ]["held"]
            == held
        )
