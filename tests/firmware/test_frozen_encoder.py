"""The frozen-encoder check accepts an axis in equilibrium, and detects a stuck counter."""

import numpy as np
import pytest

from mpc2c.link.protocol import DriveState, Fault
from support.rigs import build_arm, build_hanging_pendulum, simulate_native
from support.shipped import get_swingup

STATIONARY_CASES = {
    "hanging, light frictionless wheel": lambda: build_hanging_pendulum(0.049, 2.5e-5, 0, 3e-4),
    "hanging, wheel at constant torque": lambda: build_hanging_pendulum(0.3, 1.3e-3, 8e-3, 0.03),
    "positive steady-state error": lambda: build_arm(1.5, load=0.5, stiffness=2),
    "negative steady-state error": lambda: build_arm(-1, load=0.5, stiffness=2),
    "on target under a heavy load": lambda: build_arm(1.5, load=0.8, stiffness=8),
}


def count_steps_until_fault(simulation, seconds, dt, encoder_index=0):
    """Run with one counter held constant. Return None if no fault occurs within `seconds`."""
    stuck = simulation.counters[encoder_index]
    for step in range(round(seconds / dt)):
        simulation.counters[encoder_index] = stuck
        if fault := simulation.step()["fault"]:
            assert fault == Fault.FROZEN_ENCODER
            return step + 1
    return None


@pytest.mark.parametrize("case_name", STATIONARY_CASES)
def test_stationary_axis_in_equilibrium_is_not_a_fault(tmp_path, case_name):
    case, counters = STATIONARY_CASES[case_name](), []
    with simulate_native(tmp_path, case) as simulation:
        simulation.step_plant(simulation.press_button())
        for _ in range(round(12 / case.mpc.dt)):
            assert simulation.step()["drive"] == DriveState.RUNNING
            counters.append(simulation.counters[0])
    assert np.ptp(counters[-round(3 / case.mpc.dt) :]) <= 2


@pytest.mark.parametrize(
    ("case_name", "angle", "seconds"),
    [
        ("hanging, light frictionless wheel", 0.5, 2.1),  # Not an equilibrium.
        ("hanging, wheel at constant torque", 0, 2.1),  # The torque step must move it.
        ("positive steady-state error", 0, 0.7),
        ("positive steady-state error", 1.5, 0.6),
        ("on target under a heavy load", 1.2, 0.6),
    ],
)
def test_stuck_counter_is_detected(tmp_path, case_name, angle, seconds):
    case = STATIONARY_CASES[case_name]()
    with simulate_native(tmp_path, case) as simulation:
        simulation.move_to(np.array([angle, 0, 0]))
        simulation.press_button()
        assert count_steps_until_fault(simulation, seconds, case.mpc.dt)


def test_full_effort_counts_as_driving_when_load_exceeds_limit(tmp_path):
    case = build_arm(2, load=1.1, stiffness=8)
    with simulate_native(tmp_path, case) as simulation:
        simulation.step_plant(simulation.press_button())
        faults = [simulation.step()["fault"] for _ in range(1000)]
    assert faults[-1] == Fault.FROZEN_ENCODER


def test_stuck_wheel_counter_is_detected_before_pendulum_falls(tmp_path):
    with simulate_native(tmp_path, get_swingup()) as simulation:
        simulation.step_plant(simulation.press_button())
        for _ in range(300):
            simulation.step()
        assert count_steps_until_fault(simulation, 6, get_swingup().mpc.dt, encoder_index=1)
        assert np.cos(simulation.point[0]) < -0.99
