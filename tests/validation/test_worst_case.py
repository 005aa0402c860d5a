"""Limits and uncertain constants, on plants whose worst cases are known."""

import re

import numpy as np
import pytest

from mpc2c import MPC, Input, Plant, State, Uncertain
from mpc2c.integer.quantize import quantize
from mpc2c.loop.criteria import estimate_convergence_criteria
from mpc2c.loop.rollout import sample_constants
from mpc2c.network.dense import Equilibrium, Feature, Layer, Network
from mpc2c.signals import Signal
from mpc2c.validation.validate import validate_network
from mpc2c.validation.worst_case import search_worst_cases
from support.plants import DT, LQR, cart

MPC_GAIN = 0.5


def build_tank(effect=1.0, leak=0.0, max_flow=4.0):
    """An integrator, with weights that make the LQR's gain `MPC_GAIN`."""
    plant = Plant(
        lambda x, u, p: {"level": x.level + p.effect * u.flow - p.leak},
        {"level": State("m", region=(-1, 1))},
        {"flow": Input(limits=(-max_flow, max_flow))},
        {"effect": effect, "leak": leak},
        discrete=True,
    )
    return MPC(
        plant,
        dt=0.1,
        horizon=5,
        cost=lambda x, u: x.level**2 + (1 - MPC_GAIN) / MPC_GAIN**2 * u.flow**2,
        terminal_cost=lambda x: x.level**2 / MPC_GAIN,
    )


def validate_gain(mpc, gain):
    layer, equilibrium = Layer(np.array([[-gain]]), np.zeros(1)), Equilibrium(*np.zeros((2, 1)))
    network = Network(
        (Signal("level", "m", -3, 3),), mpc.outputs, (Feature(0),), (layer,), equilibrium
    )
    return validate_network(mpc, quantize(network))


def parse_range(name, reason):
    return tuple(map(float, re.search(rf"{name} from (\S+) to ([-\d.]*\d)", reason).groups()))


def test_constants_cover_every_corner_and_the_interior():
    mpc = build_tank(Uncertain(1, region=(0.5, 2)), Uncertain(0, region=(-0.1, 0.1)))
    constants = sample_constants(mpc, 16, np.random.default_rng(0))
    assert {*map(tuple, constants[1::2])} == {(e, leak) for e in (0.5, 2) for leak in (-0.1, 0.1)}
    assert (abs(constants[::2] - [1.25, 0]) < [0.75, 0.1]).all()


def test_controller_passes_at_the_mpcs_shifted_steady_state():
    mpc = build_tank(leak=Uncertain(0, region=(-0.1, 0.1)))
    result = validate_gain(mpc, MPC_GAIN)
    assert result.passed, result.reasons
    assert result.metrics["cost_ratio"] == pytest.approx(1, abs=0.01)
    assert result.metrics["uncertain"] == {"leak": {"value": 0, "low": -0.1, "high": 0.1}}
    expected_levels = -result.arrays["run_constants"] / MPC_GAIN
    assert result.arrays["run_inputs"][:, -1] == pytest.approx(expected_levels, abs=2e-3)


def test_controller_that_is_unstable_for_part_of_the_region_fails():
    """The loop is stable while gain * effect < 2."""
    result = validate_gain(build_tank(Uncertain(1, region=(0.8, 3.6))), 0.6)
    low, high = parse_range("effect", result.reasons[0])
    assert not result.passed and result.reasons[0].startswith("It fails to settle")
    assert 3.2 < low < 2 / 0.6 and high == 3.6
    effects, succeeded = result.arrays["constants"][:, 0], result.arrays["succeeded"]
    assert succeeded[effects < 3.2].all() and not succeeded[effects > 2 / 0.6].any()
    assert result.arrays["mpc_kept"].all() and result.arrays["run_labels"][-1] == "not settled"


def test_validation_fails_where_the_mpc_is_unstable():
    result = validate_gain(build_tank(Uncertain(1, region=(0.8, 5))), MPC_GAIN)
    (reason,) = result.reasons
    assert not result.passed and "The MPC itself is unstable" in reason
    assert parse_range("effect", reason) == pytest.approx((2 / MPC_GAIN, 5), abs=0.15)
    assert "narrow the `region`" in reason


def test_validation_fails_where_the_mpc_has_no_steady_state():
    result = validate_gain(build_tank(leak=Uncertain(0, region=(0, 0.3)), max_flow=0.2), MPC_GAIN)
    (reason,) = result.reasons
    assert not result.passed and "the MPC itself fails" in reason
    assert parse_range("leak", reason) == pytest.approx((0.2, 0.3), abs=0.02)


@pytest.fixture(scope="module")
def limited_criteria():
    return estimate_convergence_criteria(cart(speed=0.6))


def control_within_limit(inputs):
    speeds = inputs[:, 1:]
    return np.clip(inputs @ LQR.T, (-0.6 - speeds) / DT, (0.6 - speeds) / DT)


def test_search_finds_no_violation_of_a_limit_that_holds(limited_criteria):
    worst = search_worst_cases(limited_criteria, control_within_limit, np.random.default_rng(0))
    assert worst.max_violation == pytest.approx(0, abs=1e-9)


def test_search_finds_a_violation_in_a_millionth_of_the_region(limited_criteria):
    def control(inputs):
        at_corner = (abs(inputs - [1, 0.5]) < [0.002, 0.001]).all(1, keepdims=True)
        return np.where(at_corner, 2.2, control_within_limit(inputs))

    worst = search_worst_cases(limited_criteria, control, np.random.default_rng(0))
    assert worst.cases.initial_states[0].tolist() == [1, 0.5]
    assert worst.max_violation == pytest.approx((0.5 + 2.2 * DT - 0.6) / 1.2)


def test_search_tries_the_points_that_training_found(limited_criteria):
    point = np.array([[0.3, 0.45]])

    def control(inputs):
        is_near = (abs(inputs - point) < 1e-6).all(1, keepdims=True)
        return np.where(is_near, 2.2, control_within_limit(inputs))

    unaided, aided = (
        search_worst_cases(limited_criteria, control, np.random.default_rng(0), known_points=points)
        for points in (None, point)
    )
    assert unaided.max_violation == pytest.approx(0, abs=1e-9)
    assert aided.max_violation == pytest.approx((0.45 + 2.2 * DT - 0.6) / 1.2)


def test_search_excuses_only_the_states_from_which_the_mpc_fails():
    """No flow keeps the next level within its limits if |0.5 level + 2 surge| > 1.5."""
    plant = Plant(
        lambda x, u: {"level": 0.5 * x.level + u.flow + 2 * x.surge, "surge": 0 * x.surge},
        {"level": State(region=(-0.1, 0.1), limits=(-1, 1)), "surge": State(region=(-1, 1))},
        {"flow": Input(limits=(-0.5, 0.5))},
        discrete=True,
    )
    criteria = estimate_convergence_criteria(
        MPC(plant, 0.1, 3, lambda x, u: x.level**2 + u.flow**2)
    )

    def search(gain):
        def control(inputs):
            return np.clip(-gain * inputs @ [[0.5], [2]], -0.5, 0.5)

        return search_worst_cases(criteria, control, np.random.default_rng(0))

    assert search(gain=1).max_violation <= 1e-3
    worst = search(gain=0)
    assert worst.max_violation > 1e-3
    assert abs(worst.cases.initial_states @ [0.5, 2]).max() < 1.501
