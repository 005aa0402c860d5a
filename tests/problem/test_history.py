"""Delay, rate limits, the change cost, soft limits and the LQR terminal cost."""

import casadi as ca
import control
import numpy as np
import pytest

from mpc2c import MPC, Disturbance, Input, Measurement, Parameter, Plant, State
from mpc2c.errors import InputError
from mpc2c.loop.steady_state import find_steady_states
from mpc2c.pipeline.inputs import PipelineInput
from mpc2c.solve.mpc import MpcSolver
from support.stateful import create_motor, get_problem


def create_integrator(state=None, control=None, parameters=None, mpc_options=None, **options):
    plant = Plant(
        lambda x, u: [u.force],
        {"position": state or State(region=(-1, 1))},
        {"force": control or Input(limits=(-1, 1))},
        parameters,
        **options,
    )
    return MPC(plant, 0.1, 5, lambda x, u: x.position**2 + u.force**2, **mpc_options or {})


def solve_first_control(mpc, point):
    """Solve with IPOPT, which needs no compilation."""
    x = ca.MX.sym("x", len(mpc.nlp.variables))
    cost, equalities, inequalities, _ = mpc.nlp.function(x, point)
    nlp = {"x": x, "f": cost, "g": ca.vertcat(equalities, inequalities)}
    options = {"print_time": False, "ipopt": {"print_level": 0, "sb": "yes", "tol": 1e-11}}
    low = np.r_[np.zeros(equalities.numel()), np.full(inequalities.numel(), -np.inf)]
    return float(ca.nlpsol("solver", "ipopt", nlp, options)(lbg=low, ubg=0)["x"][0])


def test_delayed_input_acts_after_the_delay():
    mpc = create_integrator(delay=2)
    assert [state.name for state in mpc.states] == ["position", "force[k-1]", "force[k-2]"]
    expected = [0.5 + 0.1 * -0.3, 0.9, 0.2]
    assert mpc.advance_plant([0.5, 0.2, -0.3], 0.9, []).nonzeros() == pytest.approx(expected)
    assert mpc.evaluate_stage([0.5, 0.2, -0.3], 0.9, []).next_state.nonzeros() == pytest.approx(
        expected
    )


def test_model_without_the_declarations_has_no_state():
    mpc = create_integrator()
    assert not mpc.has_state
    assert mpc.step_inputs == mpc.inputs


def test_measurement_reads_the_input_of_the_last_period():
    sensors = {"current": Measurement(lambda x, u: x.position + u.force, noise=0.01)}
    mpc = create_integrator(delay=1, measurements=sensors)
    assert float(mpc.evaluate_measurements([0.5, 0.2, -0.3], [])) == pytest.approx(0.2)


def test_mixed_constraint_applies_to_the_delayed_input():
    options = {"constraints": lambda x, u: {"power": x.position * u.force <= 1}}
    stage = create_integrator(delay=1, mpc_options=options).evaluate_stage([0.5, 0.2], 0.9, [])
    assert float(stage.state_constraints) == pytest.approx(0.5 * 0.2 - 1)


def test_rate_limit_bounds_the_first_control():
    mpc = create_integrator(control=Input(limits=(-1, 1), rate_limits=(-0.5, None)))
    assert solve_first_control(mpc, [1, 0.4]) == pytest.approx(0.4 - 0.05, abs=1e-6)


def test_change_cost_and_soft_limit_are_added_to_the_stage_cost():
    mpc = get_problem("delayed")
    stage = mpc.evaluate_stage([0, 32, 1, -4], 3, [])
    assert float(stage.cost) == pytest.approx(2e-3 * 32**2 + 0.01 * (3 - 1) ** 2 + 50 * 2**2)
    assert mpc.constraint_names == ("rate of voltage >= -300", "rate of voltage <= 300")


def test_lqr_terminal_cost_gives_the_infinite_horizon_gain():
    mpc = create_motor(measured=None, load=False, horizon=2)
    sampled = control.ss([[0, 1], [0, -4]], [[0], [40]], np.eye(2), 0).sample(0.01)
    a, b = np.block([[sampled.A, sampled.B], [np.zeros((1, 3))]]), np.array([[0], [0], [1]])
    gain = control.dlqr(a, b, np.diag([1, 2e-3, 0.01]), 0.01, [[0], [0], [-0.01]])[0]
    point = np.array([0.1, -0.5, 0.2])
    assert solve_first_control(mpc, point) == pytest.approx(-(gain @ point)[0], rel=1e-4)


def test_disturbance_gives_no_offset_though_the_input_has_a_cost():
    mpc = create_motor(cost=lambda x, u: x.angle**2 + 0.1 * u.voltage**2, horizon=5)
    assert solve_first_control(mpc, [0, 0, 0.75, 0.015]) == pytest.approx(0.75, abs=1e-6)


def test_steady_state_is_found_from_a_set_point_where_the_rate_limit_is_active():
    """The cost pulls toward 0. The plant also has an unstable rest at 6, with a saturated input."""
    plant = Plant(
        lambda x, u: [x.speed, u.force + 0.5 * x.position],
        {"position": State(region=(-1, 1)), "speed": State(region=(-1, 1))},
        {"force": Input(limits=(-3, 4), rate_limits=(-10, 10))},
    )
    mpc = MPC(plant, 0.05, 15, lambda x, u: x[0] ** 2 + 0.01 * u[0] ** 2, "lqr", {"position": 0.3})
    steady_states = find_steady_states(MpcSolver(mpc, is_multimodal=False), np.empty((1, 0)))
    assert abs(steady_states.inputs[0, 0]) < 0.3


def test_fingerprint_covers_each_declaration():
    def create_sensor(gain, noise):
        return {"measurements": {"y": Measurement(lambda x: gain * x.position, noise=noise)}}

    variants = [
        {},
        {"delay": 1},
        {"control": Input(limits=(-1, 1), rate_limits=(-1, 1))},
        {"control": Input(limits=(-1, 1), rate_limits=(-2, 1))},
        {"parameters": {"load": Parameter(region=(-1, 1))}},
        {"parameters": {"load": Disturbance(region=(-1, 1))}},
        {"state": State(region=(-1, 1), limits=(-2, 2), penalty=1)},
        {"state": State(region=(-1, 1), limits=(-2, 2), penalty=2)},
        *(create_sensor(*pair) for pair in [(1, 0.1), (1, 0.2), (2, 0.1)]),
    ]
    problems = [create_integrator(**options) for options in variants]
    fingerprints = [PipelineInput.from_model(problem).fingerprint for problem in problems]
    assert [sum(map(first.matches, fingerprints)) for first in fingerprints] == [1] * len(variants)
    assert len(set(problems)) == len(variants)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"delay": 0.02}, "delay, in control steps, must be an integer from 0"),
        ({"delay": 32}, "reduce `delay`"),
        ({"control": Input(limits=(-1, 1), rate_limits=(0, 5))}, "make low negative"),
        ({"state": State(region=(-1, 1), penalty=5)}, "has a `penalty` but no `limits`"),
        ({"measurements": {"y": Measurement(lambda x: x[0])}}, "`noise` of 'y'"),
        ({"measurements": {"y": Measurement(lambda: 0, noise=1)}}, r"\(x\) or \(x, u\) or"),
        ({"mpc_options": {"terminal_cost": "lq"}}, "did you mean 'lqr'"),
        (
            {"mpc_options": {"parameters": {"load": Disturbance(region=(0, 1))}}},
            "declare it in the Plant's parameters",
        ),
    ],
)
def test_invalid_declaration_names_its_remedy(options, message):
    with pytest.raises(InputError, match=message):
        create_integrator(**options)
