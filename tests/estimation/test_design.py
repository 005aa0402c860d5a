"""The estimator's design, and the closed loop through it."""

import casadi as ca
import control
import numpy as np
import pytest

from mpc2c import MPC, Disturbance, Input, Measurement, Parameter, Plant, State, Uncertain
from mpc2c.errors import InputError
from mpc2c.estimation.design import Estimator, get_estimator
from mpc2c.loop.criteria import get_max_growth_rate
from mpc2c.loop.rollout import get_nominal_constants, sample_constants, sample_region, simulate
from mpc2c.loop.steady_state import compute_growth_rates, find_steady_states
from mpc2c.signals import get_half_widths, make_rng, wrap_angle
from mpc2c.solve.mpc import MpcSolver
from support.stateful import (
    compile_controller,
    create_linear_network,
    create_motor,
    get_policy,
    get_problem,
)


def create_oscillator(measure, parameters=None, region=(-1, 1)):
    plant = Plant(
        lambda x, u: [x.speed, u.force],
        {"position": State(region=region), "speed": State(region=(-1, 1))},
        {"force": Input(limits=(-20, 20))},
        parameters,
        measurements={"sensor": Measurement(measure, noise=1e-3)},
    )
    return MPC(plant, 0.05, 20, lambda x, u: x.position**2 + 0.01 * u.force**2, "lqr")


def test_unobservable_state_is_named():
    with pytest.raises(InputError, match=r"a change in 'angle' cannot be observed .*\(encoder\)"):
        Estimator(create_motor(measured="speed"))


def test_bias_that_mimics_a_state_is_named_with_it():
    mpc = create_oscillator(lambda x, u, p: x[0] + p.bias, {"bias": Disturbance(region=(-1, 1))})
    with pytest.raises(InputError, match="'position' and 'bias' together cannot be observed"):
        Estimator(mpc)


def test_measurement_whose_slope_reverses_in_the_region_is_refused():
    with pytest.raises(InputError, match=r"no constant estimator gain is stable .* position = "):
        Estimator(create_oscillator(lambda x: ca.sin(x.position), region=(-3, 3)))


def test_angle_that_a_geared_encoder_aliases_is_refused():
    plant = Plant(
        lambda x, u: [u.speed],
        {"angle": State(periodic=True)},
        {"speed": Input(limits=(-1, 1))},
        measurements={"encoder": Measurement(lambda x: 4 * x.angle, noise=1e-3)},
    )
    with pytest.raises(InputError, match="repeat 4 times in one turn of 'angle'"):
        Estimator(MPC(plant, 0.1, 5, lambda x, u: 1 - ca.cos(x.angle) + u.speed**2))


def create_speed_loop(max_speed):
    plant = Plant(
        lambda x, u: [x.speed, 100 * u.voltage - x.speed],
        {"angle": State(periodic=True), "speed": State(region=(0, max_speed))},
        {"voltage": Input(limits=(-12, 12))},
        measurements={"encoder": Measurement(lambda x: x.angle, noise=1e-3)},
    )
    goal = {"goal": Parameter(region=(0, max_speed), tracks="speed", nominal=0)}
    return MPC(plant, 0.01, 3, lambda x, u, p: (x.speed - p.goal) ** 2 + u[0] ** 2, parameters=goal)


def test_speed_of_over_half_a_turn_in_one_step_is_refused():
    assert Estimator(create_speed_loop(300)).spectral_radius < 1
    with pytest.raises(InputError, match=r"'encoder' may turn 3\.98 rad .* shorten dt"):
        Estimator(create_speed_loop(400))


def test_angle_of_a_fast_speed_loop_is_neutral():
    mpc = create_speed_loop(300)
    steady = find_steady_states(MpcSolver(mpc, is_multimodal=False), np.c_[200:300])
    assert (
        abs(compute_growth_rates(mpc, steady.linearize(mpc))).max() < get_max_growth_rate(mpc) / 100
    )


def test_operation_with_no_integer_form_is_refused():
    with pytest.raises(InputError, match="no integer form for the operation 'sign'"):
        Estimator(create_oscillator(lambda x: x.position + ca.sign(x.speed)))


def test_linear_loop_matches_lqg_of_python_control():
    mpc = create_oscillator(lambda x: x.position)
    system = control.ss([[0, 1], [0, 0]], [[0], [1]], [[1, 0]], 0).sample(mpc.dt)
    feedback = control.dlqr(system, np.diag([1, 0]), 0.01)[0]
    covariance = get_estimator(mpc).process_covariance
    predictor_gain = control.dlqe(system.A, np.eye(2), system.C, covariance, 1e-6)[0]
    gain = np.linalg.solve(system.A, predictor_gain)

    initial_states = sample_region(mpc, 200, np.random.default_rng(0))
    policy = compile_controller(mpc, create_linear_network(mpc))
    rollouts = simulate(mpc, policy, initial_states, 150)
    assert abs(rollouts.outputs).max() < 20
    rng, states, estimates, costs = make_rng(0, "sensors"), initial_states, None, []
    for _ in range(150):
        readings = states[:, :1] + 1e-3 * rng.standard_normal((len(states), 1))
        estimates = readings * [1, 0] if estimates is None else estimates
        estimates = estimates + (readings - estimates[:, :1]) @ gain.T
        controls = -estimates @ feedback.T
        costs.append(states[:, 0] ** 2 + 0.01 * controls[:, 0] ** 2)
        states, estimates = (x @ system.A.T + controls @ system.B.T for x in (states, estimates))
    assert rollouts.costs.sum() == pytest.approx(np.sum(costs), rel=0.02)
    # By then the cost is that of the noise alone.
    assert rollouts.costs[:, 100:].sum() == pytest.approx(np.sum(costs[100:]), rel=0.02)


@pytest.mark.parametrize("parameter_gain", [1.0, 0.0])
def test_set_point_is_held_whatever_the_network_does_with_the_load(parameter_gain):
    mpc, rng = get_problem("motor"), np.random.default_rng(0)
    policy = compile_controller(mpc, create_linear_network(mpc, parameter_gain))
    initial_states = sample_region(mpc, 40, rng) * [0.3, 0.3, 1, 1]
    initial_states[:2, -1] = -0.02, 0.02
    rollouts = simulate(mpc, policy, initial_states, 800, constants=sample_constants(mpc, 40, rng))
    assert abs(rollouts.inputs[:, 200:, 0].mean(1)).max() < 2e-4


def test_reference_is_held_on_a_nonlinear_plant_with_wrong_constants():
    mpc, rng = get_problem("servo"), np.random.default_rng(0)
    initial_states = sample_region(mpc, 40, rng)
    initial_states[:, 0] = initial_states[:, -1] + 0.2
    constants = get_nominal_constants(mpc, 40) * rng.uniform(0.85, 1.15, (40, 4))
    rollouts = simulate(mpc, get_policy("servo"), initial_states, 900, constants=constants)
    assert abs(rollouts.inputs[:, 300:, 0].mean(1) - initial_states[:, -1]).max() < 4e-4


def test_steady_state_with_wrong_constants_is_where_the_loop_rests():
    """With no disturbance to absorb it, a stiffer spring leaves an offset."""
    plant = Plant(
        lambda x, u, p: [x.speed, u.force - p.stiffness * x.position - x.speed],
        {"position": State(region=(0, 2)), "speed": State(region=(-1, 1))},
        {"force": Input(limits=(-20, 20))},
        {"stiffness": Uncertain(4.0, region=(3, 5))},
        measurements={"sensor": Measurement(lambda x: x.position, noise=0.01)},
    )
    mpc = MPC(plant, 0.05, 10, lambda x, u: (x[0] - 1) ** 2 + 0.01 * (u[0] - 4) ** 2, "lqr")
    constants = np.array([[3.0], [5.0]])
    steady = find_steady_states(MpcSolver(mpc, is_multimodal=False), np.empty((2, 0)), constants)
    network = create_linear_network(mpc)
    rollouts = simulate(mpc, network, np.ones((2, 2)), 2_000, constants=constants)
    assert abs(steady.inputs[:, 0] - 1).min() > 0.05
    assert rollouts.inputs[:, 200:].mean(1) == pytest.approx(steady.inputs, abs=2e-3)


def test_saturation_does_not_wind_the_estimate_up():
    """The shaft is stalled, and the state after ten seconds is that after one."""
    policy = get_policy("motor")
    state, reading = policy.init([[1.5]])[0], [[1.5]]
    for _ in range(1_000):
        state, outputs, _ = policy.step(state, reading)
    assert outputs[0, 0] == pytest.approx(-6)
    early_state = policy.init(reading)[0]
    for _ in range(100):
        early_state = policy.step(early_state, reading)[0]
    np.testing.assert_allclose(state, early_state, rtol=0.02)


def test_estimate_follows_a_pendulum_through_full_turns():
    mpc, policy, rng = get_problem("pendulum"), get_policy("pendulum"), np.random.default_rng(0)
    state, errors = None, []

    def compute_controls(inputs):
        nonlocal state
        readings = np.c_[inputs[:, 0], inputs[:, 3] - inputs[:, 0]]
        readings += mpc.measurement_noise * rng.standard_normal(readings.shape)
        state, controls, _ = policy.step(
            policy.init(readings)[0] if state is None else state, readings
        )
        errors.append(state[:, :4] * policy.integer.input_steps - inputs)
        return controls

    rollouts = simulate(mpc, compute_controls, sample_region(mpc, 50, rng), 200, observed=False)
    assert np.ptp(rollouts.inputs[..., 0], axis=1).max() > 4 * np.pi
    errors = np.array(errors[20:])
    errors[..., [0, 3]] = wrap_angle(errors[..., [0, 3]])
    assert abs(errors / get_half_widths(mpc.states)).max() < 0.015


def test_robot_balances_with_a_biased_gyro_and_an_offset_mass():
    mpc = get_problem("robot")
    initial_state = np.array([[0.1, 0, 0.05, 0, 0, np.radians(3), np.radians(2)]])
    rollouts = simulate(mpc, get_policy("robot"), initial_state, 1_000)
    position, _, tilt = rollouts.inputs[0, 700:, :3].mean(0)
    assert abs(position) < 1e-3
    assert tilt == pytest.approx(np.radians(-3), abs=1e-3)
