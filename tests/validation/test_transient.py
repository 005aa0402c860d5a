"""Transient metrics against the closed-form responses of first- and second-order systems."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import brentq

from mpc2c import MPC, Input, Parameter, Plant, State
from mpc2c.loop.criteria import estimate_convergence_criteria
from mpc2c.loop.rollout import Rollouts
from mpc2c.validation.transient import measure_transients

DT = 0.05
TIME = DT * np.arange(4_001)
SCALE = 2.0


@pytest.fixture(scope="module")
def criteria():
    """Two integrators, one of them periodic. Each state's tolerance is 0.02 * SCALE."""
    plant = Plant(
        lambda x, u, p: {"position": u.speed, "angle": u.rate},
        states={
            "position": State("m", region=(-SCALE, SCALE)),
            "angle": State("rad", region=(-SCALE, SCALE), periodic=True),
        },
        inputs={"speed": Input("m/s", limits=(-50, 50)), "rate": Input("1/s", limits=(-50, 50))},
        parameters={"goal": Parameter("m", region=(-1, 1))},
    )

    def compute_cost(x, u, p):
        return (x.position - p.goal) ** 2 + x.angle**2 + 0.01 * (u.speed**2 + u.rate**2)

    return estimate_convergence_criteria(MPC(plant, dt=DT, horizon=5, cost=compute_cost))


def measure(criteria, position=0.0, angle=0.0, goal=0.0, speed=0.0, target=(0, 0, 0, 0, 0)):
    """Each signal broadcasts to (rollouts, steps)."""
    signals = np.stack(np.broadcast_arrays(position, angle, goal, speed, 0 * TIME[None]), axis=2)
    zeros = np.zeros(signals[:, :-1, 0].shape)
    rollouts = Rollouts(signals[..., :3], signals[:, :-1, 3:], zeros, zeros)
    return measure_transients(criteria, rollouts, np.tile(target, (len(signals), 1)))


def compute_step_error(damping, time=TIME, frequency=0.2):
    """Return 1 - y(t), where y is a second-order system's unit step response."""
    root = np.sqrt(1 - damping**2)
    phase = frequency * root * time + np.arccos(damping)
    return np.exp(-damping * frequency * time) * np.sin(phase) / root


def compute_overshoot(damping):
    return np.exp(-np.pi * damping / np.sqrt(1 - damping**2))


@pytest.mark.parametrize("damping", [0.2, 0.5, 0.9])
@pytest.mark.parametrize("amplitude", [SCALE, -SCALE / 2])
def test_second_order_overshoot(criteria, damping, amplitude):
    overshoot = measure(criteria, amplitude * compute_step_error(damping))["overshoot"]
    expected = compute_overshoot(damping) * abs(amplitude) / SCALE
    assert overshoot == pytest.approx({"position": expected, "angle": 0}, rel=1e-3, abs=1e-8)


def test_settling_time_is_the_last_entry_into_the_tolerance(criteria):
    # With damping 0.5, the second extremum is 2.7% and the third is 0.4%.
    half_period = np.pi / (0.2 * np.sqrt(0.75))
    expected = brentq(
        lambda time: compute_step_error(0.5, time) - 0.02, 2 * half_period, 3 * half_period
    )
    settling_time = measure(criteria, SCALE * compute_step_error(0.5))["settling_time"]
    assert expected <= settling_time["median"] < expected + DT


def test_settling_time_percentiles_of_first_order_responses(criteria):
    time_constants = np.arange(1, 21)[:, None]
    metrics = measure(criteria, SCALE * np.exp(-TIME / time_constants))
    expected = {"median": 10 * np.log(50), "p95": 19 * np.log(50)}
    assert metrics["settling_time"] == pytest.approx(expected, abs=DT)
    assert metrics["overshoot"]["position"] == 0


def test_settling_time_is_infinite_if_the_rollout_ends_first(criteria):
    assert measure(criteria, SCALE * np.exp(-TIME / 100))["settling_time"]["p95"] == np.inf


def test_effort_is_the_rms_about_the_steady_state_until_settled(criteria):
    decay = np.exp(-TIME / 20)
    metrics = measure(criteria, SCALE * decay, speed=7 + 3 * decay, target=(0, 0, 0, 7, 0))
    expected = 3 * np.sqrt((1 - 0.02**2) / (2 * np.log(50)))
    assert metrics["control_effort"] == pytest.approx({"speed": expected, "rate": 0}, 2e-3, 1e-8)


def test_initial_velocity_toward_the_target_is_not_overshoot(criteria):
    critically_damped = (0.1 - TIME) * np.exp(-TIME / 2)
    assert measure(criteria, critically_damped)["overshoot"]["position"] == 0


def test_periodic_overshoot_is_that_of_the_final_approach(criteria):
    swings = np.pi + 0.5 * np.sin(TIME[:400])
    angle = np.r_[swings, 2 * np.pi - 3 * compute_step_error(0.5, TIME[:-400])]
    expected = 3 * compute_overshoot(0.5) / SCALE
    assert measure(criteria, angle=angle)["overshoot"]["angle"] == pytest.approx(expected, 1e-3)


def test_reference_is_measured_from_its_last_change(criteria):
    step = 1 - compute_step_error(0.5)
    immediate = measure(criteria, step, goal=1.0, target=(1, 0, 1, 0, 0))
    goal = np.r_[np.full(200, 3.0), np.zeros(200), np.ones(len(TIME) - 400)]
    position = np.r_[goal[:400], step[:-400]]
    delayed = measure(criteria, position, goal=goal, target=(1, 0, 1, 0, 0))
    assert delayed["settling_time"] == immediate["settling_time"]
    assert delayed["overshoot"]["position"] == pytest.approx(compute_overshoot(0.5) / SCALE, 1e-3)


def test_free_state_is_excluded(criteria):
    criteria = replace(criteria, settling_steps=np.array([0, np.inf, 0, 0, 0]))
    metrics = measure(criteria, SCALE * np.exp(-TIME), angle=1.0)
    assert metrics["settling_time"]["median"] == pytest.approx(np.log(50), abs=DT)
    assert metrics["overshoot"]["angle"] is None
