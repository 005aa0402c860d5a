"""The SIMD rollout engine, against the double-precision simulator and finite differences."""

from dataclasses import replace
from functools import cache

import casadi as ca
import numpy as np
import pytest

from mpc2c import MPC, Input, Plant, State
from mpc2c.loop.criteria import estimate_convergence_criteria
from mpc2c.loop.rollout import simulate
from mpc2c.training.policy import engine, kernels
from mpc2c.training.policy.engine import RolloutEngine, Scenarios
from mpc2c.training.policy.kernels import LossConfig
from mpc2c.training.policy.network import PolicyFamily, TrainablePolicy
from support.plants import built_in, cart
from support.verdict_cases import CASES


def build_nonlinear_mpc():
    def compute_derivative(x, u):
        v = x.value
        smooth = ca.tan(v / 2) + ca.tanh(3 * v) + ca.log(2 + v) + ca.exp(v) + ca.sqrt(2 + v)
        library = ca.atan2(v, 2) + ca.erf(v) + (2 + v) ** 1.3 + ca.hypot(v, 1) + ca.asinh(v)
        piecewise = ca.if_else(v > 0.3, (v - 0.3) ** 2, 0) + ca.fmin(v, 2) + ca.fabs(v - 3)
        return {"value": u.push - 0.2 * (smooth + library + piecewise)}

    plant = Plant(
        compute_derivative, {"value": State(region=(-1, 1))}, {"push": Input(limits=(-5, 8))}
    )
    return MPC(plant, 0.05, 10, lambda x, u: 50 * x.value**2 + u.push**2, setpoint={"value": 0})


PROBLEMS = {
    "nonlinear": build_nonlinear_mpc,
    "state limit": lambda: cart(speed=0.6),
    "reference": CASES["reference_that_omits_a_parameter_range"].build_mpc,
    "double precision": CASES["undeclared_setpoint_far_from_zero"].build_mpc,
    "periodic": CASES["speed_loop_with_turning_angle"].build_mpc,
    "quadrotor": lambda: built_in("quadrotor"),
}


@cache
def get_criteria(name):
    return estimate_convergence_criteria(PROBLEMS[name]())


def create_case(name, activation="relu"):
    """Return an engine, a policy near the MPC's linear gain, and scenarios that fill no block."""
    criteria, rng = get_criteria(name), np.random.default_rng(0)
    cases = criteria.sample_cases(50, rng)
    family = PolicyFamily.create(criteria, cases.initial_states, activation)
    policy = family.create_policy((7, 5), rng)
    policy = policy.embed_gain(criteria.nominal.gains[0], 1e-4 * criteria.scale)
    rollout_engine = RolloutEngine(criteria, family, LossConfig(transient_cost=2), max_delay=2)
    return rollout_engine, policy, Scenarios.from_cases(cases, (1, 0.5, 0.25))


def to_unclamped_network(policy):
    signals = policy.family.template.inputs
    return policy.to_network(tuple(replace(s, low=-np.inf, high=np.inf) for s in signals))


def simulate_reference(criteria, controller, scenarios):
    return simulate(criteria.mpc, controller, scenarios.initial_states, criteria.baseline_steps)


def assert_costs_match(criteria, scenarios, rollouts, costs):
    resting_costs = criteria.compute_resting_costs(scenarios.targets)
    expected = (rollouts.costs - resting_costs[:, None]).sum(1)
    bounded = criteria.get_bounded_mask(rollouts)
    assert bounded.sum() > 20
    np.testing.assert_allclose(
        costs[bounded], expected[bounded], rtol=0.01, atol=0.01 * abs(expected[bounded]).mean()
    )


@pytest.mark.parametrize("name", PROBLEMS)
def test_costs_violations_and_flags_equal_the_simulators(name, monkeypatch):
    monkeypatch.setattr(kernels, "_FINISHED_ERROR", 1e-9)
    rollout_engine, policy, scenarios = create_case(name)
    criteria, results = rollout_engine.criteria, rollout_engine.evaluate(policy, scenarios)
    rollouts = simulate_reference(criteria, to_unclamped_network(policy), scenarios)
    assert_costs_match(criteria, scenarios, rollouts, results.cost)
    assert (rollouts.violations > 0).any() == (name == "state limit")
    np.testing.assert_allclose(results.violation, rollouts.violations.max(1), atol=1e-5)
    is_outside = np.zeros(len(scenarios), bool)
    for i, signal in enumerate(policy.family.template.inputs[: len(criteria.scale)]):
        values = rollouts.inputs[:, :-1, i]
        is_outside |= ((values < signal.low) | (values > signal.high)).any(1) & (
            not signal.periodic
        )
    np.testing.assert_array_equal(results.domain_excess > 0, is_outside)


@pytest.mark.parametrize(
    ("name", "activation"),
    [("nonlinear", "tanh"), ("double precision", "sigmoid"), ("state limit", "relu")],
)
def test_gradients_match_finite_differences_on_the_baseline_instruction_set(
    name, activation, monkeypatch
):
    """Without -march=native the vectors have 16 bytes, as on Arm. Warnings are errors."""
    monkeypatch.setattr(engine, "_FLAGS", ("-O1", "-fno-strict-aliasing", "-Wall", "-Werror"))
    monkeypatch.setattr(kernels, "_FINISHED_ERROR", 1e-9)
    rollout_engine, policy, nominal = create_case(name, activation)
    criteria, is_perturbed = rollout_engine.criteria, np.arange(len(nominal)) % 2
    scenarios = replace(
        nominal, is_perturbed=is_perturbed, delays=0.5 * is_perturbed, noise=0.01 * is_perturbed
    )
    blocks = rollout_engine.pack(scenarios, 30)
    losses, gradients = rollout_engine.differentiate(policy.sizes, policy.parameters, blocks)
    assert not losses[len(scenarios) :].any()
    steps = 3e-4 * np.random.default_rng(1).normal(size=(6, len(policy.parameters)))
    after, before = (
        rollout_engine.simulate(policy.sizes, policy.parameters + sign * steps, blocks).loss
        for sign in (1, -1)
    )
    rollouts = simulate_reference(criteria, to_unclamped_network(policy), nominal)
    rows = np.flatnonzero(criteria.get_bounded_mask(rollouts))
    expected, actual = (after - before)[:, rows] / 2, steps @ gradients[rows].T
    assert np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(expected)
    assert_costs_match(criteria, nominal, rollouts, rollout_engine.evaluate(policy, nominal).cost)


def test_delay_and_gain_error_act_on_the_plant():
    rollout_engine, policy, nominal = create_case("state limit")
    scenarios = replace(
        nominal, delays=nominal.delays + 1.25, control_gains=0.8 * nominal.control_gains
    )
    history, network = [np.zeros((len(scenarios), 1))] * 2, to_unclamped_network(policy)

    def compute_delayed_controls(inputs):
        history.append(network(inputs))
        return 0.8 * (0.75 * history[-2] + 0.25 * history[-3])

    rollouts = simulate_reference(rollout_engine.criteria, compute_delayed_controls, scenarios)
    # The cost is charged on the commanded control.
    rollouts.costs[:] += 0.1 * (np.hstack(history[2:]) ** 2 - rollouts.outputs[..., 0] ** 2)
    costs = rollout_engine.evaluate(policy, scenarios).cost
    assert_costs_match(rollout_engine.criteria, scenarios, rollouts, costs)


@pytest.mark.parametrize(("is_perturbed", "limit"), [(0, 0.02), (1, 0.5)])
def test_error_is_the_squared_final_distance_over_its_limit(is_perturbed, limit):
    rollout_engine, policy, scenarios = create_case("state limit")
    scenarios.initial_states[:], scenarios.is_perturbed[:] = [0.5, 0], is_perturbed
    results = rollout_engine.evaluate(policy.with_parameters(0 * policy.parameters), scenarios)
    assert results.error == pytest.approx((0.5 / limit) ** 2, rel=1e-3)


def test_widening_preserves_the_function_and_narrowing_removes_the_added_units():
    rollout_engine, policy, _ = create_case("state limit")
    rng, family = np.random.default_rng(2), policy.family
    inputs = rollout_engine.criteria.sample_initial_states(500, rng)
    policy = family.create_policy((3,), rng)
    wider = policy.add_units(8, inputs, rng)
    restored = TrainablePolicy.from_network(family, wider.remove_units(3, inputs).to_network())
    assert (wider.hidden, restored.hidden) == ((8,), (3,))
    for other in wider, restored:
        np.testing.assert_allclose(
            other.to_network()(inputs), policy.to_network()(inputs), atol=1e-9
        )
