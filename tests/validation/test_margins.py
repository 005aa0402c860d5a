"""Margins of x[k+1] = x[k] + u[k] under u = -gain x, which are known in closed form."""

import numpy as np
import pytest

from mpc2c import MPC, Input, Plant, State
from mpc2c.loop.criteria import estimate_convergence_criteria
from mpc2c.validation.margins import MAX_LEVELS, get_margin_evaluator

LEVEL_RATIO = 2**0.25
MPC_GAIN = 0.25


@pytest.fixture(scope="module")
def evaluator():
    """The plant is an integrator, and the weights make the LQR's gain `MPC_GAIN`."""
    plant = Plant(
        lambda x, u: {"level": x.level + u.flow},
        {"level": State("m", region=(-2, 2))},
        {"flow": Input("m/s", limits=(-4, 4))},
        discrete=True,
    )
    weight = (1 - MPC_GAIN) / MPC_GAIN**2
    mpc = MPC(
        plant,
        dt=0.01,
        horizon=5,
        cost=lambda x, u: x.level**2 + weight * u.flow**2,
        terminal_cost=lambda x: x.level**2 / MPC_GAIN,
        steps=120,
    )
    return get_margin_evaluator(estimate_convergence_criteria(mpc))


def build_controller(gain):
    return lambda inputs: np.clip(-gain * inputs, -4, 4)


def measure_margins(evaluator, controller):
    return {row["name"]: row for row in evaluator.measure(controller)}


def compute_critical_gain(delay_steps):
    """The stability limit of x[k+1] = x[k] - gain x[k - delay_steps]."""
    return 2 * np.cos(np.pi * delay_steps / (2 * delay_steps + 1))


def test_mpc_delay_margin_is_just_below_the_stability_limit(evaluator):
    """Within two levels: at the nearest one, the oscillation may decay too slowly to hold."""
    delay = evaluator.mpc_levels["delay"]
    assert compute_critical_gain(delay * LEVEL_RATIO**2) < MPC_GAIN < compute_critical_gain(delay)
    assert evaluator.required_levels["delay"] == delay / 2


@pytest.mark.parametrize("delay_steps", [1.1, 2.2, 4.4])
def test_controller_delay_margin_is_just_below_the_stability_limit(evaluator, delay_steps):
    controller = build_controller(compute_critical_gain(delay_steps))
    margin_ms = measure_margins(evaluator, controller)["delay"]["controller"]
    assert delay_steps / LEVEL_RATIO**2 < margin_ms / 10 < delay_steps


def test_parameter_margin_is_just_below_the_gain_margin(evaluator):
    """The loop is stable while gain (1 + error) < 2."""
    margin = measure_margins(evaluator, build_controller(2 / 1.22))["parameter error"]
    assert 22 / LEVEL_RATIO < margin["controller"] < 22
    assert margin["mpc"] == margin["tested"] == 100 * MAX_LEVELS["parameter error"]


def test_noise_margin_is_where_the_ripple_reaches_its_limit(evaluator):
    """The state's variance is gain / (2 - gain) times the noise's, and may be (5% of scale)^2."""
    gain = 1.0
    margin = measure_margins(evaluator, build_controller(gain))["noise"]
    assert margin["controller"] == pytest.approx(5 * np.sqrt((2 - gain) / gain), rel=0.2)
    (state,) = margin["states"]
    assert (state["name"], state["unit"]) == ("level", "m")
    assert state["controller"] == pytest.approx(2 * margin["controller"] / 100)


@pytest.mark.parametrize(
    ("gain", "expected_failures"),
    [
        (MPC_GAIN, []),
        (0.5, []),
        (0.8, ["delay"]),
        (1.8, ["rounding", "noise", "delay", "parameter error"]),
        (-0.1, ["rounding", "noise", "delay", "parameter error"]),
    ],
)
def test_check_fails_for_each_margin_below_half_of_the_mpcs(evaluator, gain, expected_failures):
    controller = build_controller(gain)
    checks = dict(zip(MAX_LEVELS, evaluator.check(controller), strict=True))
    assert [name for name, check in checks.items() if not check.passed] == expected_failures
    for name, row in measure_margins(evaluator, controller).items():
        assert (row["controller"] >= row["required"]) == checks[name].passed


def test_bounded_limit_cycle_does_not_hold(evaluator):
    """Saturation keeps this loop within 20% of the scale when the delay makes it unstable."""
    margins = measure_margins(evaluator, lambda inputs: np.clip(-inputs, -0.1, 0.1))
    assert margins["delay"]["controller"] < 20


def test_mpcs_own_law_passes_when_the_region_has_unrecoverable_states():
    """Past a level of 0.8 the flow cannot stop the growth, and any delay moves that edge inward."""
    plant = Plant(
        lambda x, u: {"level": 1.1 * x.level + u.flow},
        {"level": State(region=(-1, 1))},
        {"flow": Input(limits=(-0.08, 0.08))},
        discrete=True,
    )
    mpc = MPC(plant, 0.1, 10, lambda x, u: x.level**2 + 10 * u.flow**2)
    criteria = estimate_convergence_criteria(mpc)
    evaluator, gain = get_margin_evaluator(criteria), criteria.nominal.gains[0]
    checks = evaluator.check(lambda inputs: np.clip(inputs @ gain.T, -0.08, 0.08))
    assert all(check.passed for check in checks)
    assert evaluator.required_levels["delay"] > 0.1


def test_required_levels_do_not_depend_on_the_initial_states(evaluator):
    criteria, rng = evaluator.criteria, np.random.default_rng(1)
    assert get_margin_evaluator(criteria) is evaluator
    assert evaluator.resample(rng).required_levels == evaluator.required_levels
