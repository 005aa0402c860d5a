from types import SimpleNamespace

import casadi as ca
import numpy as np
import pytest
from scipy import signal

from mpc2c import MPC, Input, Plant, State, Uncertain
from mpc2c.errors import InputError
from mpc2c.problem import probing
from support.plants import DT, A, B, cart

SIGNALS = {
    "states": {"position": State(region=(-1, 1)), "speed": State(region=(-1, 1))},
    "inputs": {"force": Input(limits=(-5, 5))},
}
CONTINUOUS, OUTPUT = ([[0, 1], [0, 0]], [[0], [1]]), ([[1, 0]], [[0]])


def build_mpc(plant, dt=DT):
    return MPC(plant, dt, 3, lambda x, u: ca.sumsqr(x) + ca.sumsqr(u))


def make_control_system(a, b, dt):
    """python-control's `dt` is 0 if continuous, and True or None if unspecified."""
    return SimpleNamespace(A=np.array(a), B=np.array(b), dt=dt)


@pytest.mark.parametrize(
    ("arguments", "discrete"),
    [
        (CONTINUOUS, None),
        ((CONTINUOUS[0], [0, 1]), False),
        ((ca.DM(A), ca.DM(B)), True),
        ((signal.StateSpace(*CONTINUOUS, *OUTPUT),), None),
        ((signal.StateSpace(A, B, *OUTPUT, dt=DT),), None),
        ((make_control_system(*CONTINUOUS, dt=0),), None),
        ((make_control_system(A, B, dt=True),), None),
        ((make_control_system(A, B, dt=None),), True),
    ],
)
def test_state_space_plant_is_the_double_integrator(arguments, discrete):
    mpc = build_mpc(Plant.from_state_space(*arguments, **SIGNALS, discrete=discrete))
    actual = mpc.evaluate_stage([0.3, -0.2], 2, []).next_state.nonzeros()
    assert actual == pytest.approx(A @ [0.3, -0.2] + B @ [2])


@pytest.mark.parametrize(
    ("arguments", "discrete", "message"),
    [
        ((np.eye(3), B), None, r"A has shape \(3, 3\).*require \(2, 2\)"),
        ((A, B.T), None, r"B has shape \(1, 2\).*require \(2, 1\)"),
        ((A * np.nan, B), None, "A must be a matrix of finite numbers"),
        ((A * 1j, B), None, "A must be a matrix of finite numbers"),
        ((A, "B"), None, "B must be a matrix of finite numbers"),
        ((A,), None, "needs the matrices A and B"),
        ((signal.TransferFunction([1], [1, 0, 0]),), None, "convert a transfer function"),
        ((make_control_system(A, B, DT),), False, "contradicts the system's dt=0.1"),
        ((make_control_system(A, B, 0.02),), None, "dt is 0.1, .* sampled every 0.02 s"),
    ],
)
def test_invalid_state_space_raises_input_error(arguments, discrete, message):
    with pytest.raises(InputError, match=message):
        build_mpc(Plant.from_state_space(*arguments, **SIGNALS, discrete=discrete))


def build_uncertain_mpc(mass):
    parameters = {"gain": 1.0, "mass": mass}
    return build_mpc(
        Plant(lambda x, u, p: [x.speed, p.gain * u / p.mass], **SIGNALS, parameters=parameters)
    )


def test_uncertain_constant_is_no_input_and_predicts_with_its_value():
    mpc = build_uncertain_mpc(Uncertain(2, region=(1, 4)))
    assert [signal.name for signal in mpc.inputs] == ["position", "speed"]
    assert mpc.constants == {"gain": 1, "mass": 2}
    np.testing.assert_array_equal(mpc.constant_bounds, [[1, 1], [1, 4]])
    assert mpc.evaluate_stage([0, 0], 1, []).next_state.nonzeros()[1] == pytest.approx(DT / 2)
    assert mpc.advance_plant([0, 0], 1, [], [1, 4]).nonzeros()[1] == pytest.approx(DT / 4)
    assert mpc != build_uncertain_mpc(Uncertain(2, region=(1, 3)))


@pytest.mark.parametrize(
    ("mass", "message"),
    [
        (Uncertain(2), "`region` of 'mass' must be a pair"),
        (Uncertain(2, region=(3, 1)), "`region` of 'mass' is reversed"),
        (Uncertain(2, region=(1, np.inf)), "`region` of 'mass' must be finite"),
        (Uncertain(5, region=(1, 4)), "'mass' is 5, outside its region"),
        (Uncertain("kg", region=(1, 4)), "the constant 'mass' must be a finite number"),
    ],
)
def test_invalid_uncertain_constant_raises_input_error(mass, message):
    with pytest.raises(InputError, match=message):
        build_uncertain_mpc(mass)


def test_substep_search_runs_once_for_each_tolerance(monkeypatch):
    mpc, build_step, tolerances = cart(), probing.build_converged_step, []

    def record_tolerance(*arguments):
        tolerances.append(arguments[-1])
        return build_step(*arguments)

    monkeypatch.setattr(probing, "build_converged_step", record_tolerance)
    for _ in range(2):
        mpc.advance_plant([0, 0], 1, [])
        mpc.estimate_state_change([0, 0], 1, [], [])
    assert len(tolerances) == len(set(tolerances)) == 2
