"""The verdict of a whole run, against a long simulation of its C on separate plant code."""

from types import SimpleNamespace

import numpy as np
import pytest

import mpc2c
from mpc2c.codegen.compiled import CompiledPolicy
from mpc2c.loop.receding_horizon import RecedingHorizonController
from mpc2c.signals import get_bounds, get_half_widths
from support.verdict_cases import CASES

PASSING = [name for name, case in CASES.items() if not case.failure]
FAILING = [name for name, case in CASES.items() if case.failure]


def sample_points(mpc, count):
    points = np.random.default_rng(7).uniform(*get_bounds(mpc.inputs), (count, len(mpc.inputs)))
    points[:2] = get_bounds(mpc.inputs)
    return points


@pytest.mark.parametrize("name", PASSING)
def test_passed_controller_settles_in_an_independent_simulation(name, tmp_path):
    case = CASES[name]
    mpc = case.build_mpc()
    result = mpc2c.run(mpc, tmp_path, until="validate")
    assert result.passed, result.reasons

    policy, points = CompiledPolicy(result.controller), sample_points(mpc, 64)
    if name == "weak_actuator":
        points = points[abs(points[:, 0]) < 0.98]
        failed_fraction = result.summary["validate"]["mpc_failed_fraction"]
        assert failed_fraction == pytest.approx(1 / 6, abs=0.05)
        assert result.summary["validate"]["eligible"] == pytest.approx(10_000 * 5 / 6, rel=0.03)
    state_count, names = len(mpc.states), [signal.name for signal in mpc.inputs]
    # The second pass changes each parameter in mid-run.
    for parameters in (points[:, state_count:], points[::-1, state_count:]):
        points = np.hstack([points[:, :state_count], parameters])
        history = case.simulate(policy, mpc, points, case.duration_s / 2)
        points = history[-1]
        expected = case.steady_state(SimpleNamespace(**dict(zip(names, points.T, strict=True))))
        for index, state in enumerate(mpc.states):
            tail, half_width = history[-len(history) // 5 :, :, index], get_half_widths([state])[0]
            if state.name in expected:
                assert abs(tail - expected[state.name]).max() < 0.03 * half_width
            elif not state.periodic:
                assert np.ptp(tail, axis=0).max() < 0.01 * half_width
        assert not policy.evaluate(history[-1])[1].any()


@pytest.mark.parametrize("name", FAILING)
def test_run_fails_when_the_mpc_does_not_settle_in_an_independent_simulation(name, tmp_path):
    case = CASES[name]
    mpc = case.build_mpc()
    result = mpc2c.run(mpc, tmp_path, until="validate")
    assert not result.passed
    assert case.failure in result.reasons[0]

    history = case.simulate(
        RecedingHorizonController(mpc), mpc, sample_points(mpc, 2), case.duration_s / 10
    )
    distances = (abs(history[..., : len(mpc.states)]) / get_half_widths(mpc.states)).max((1, 2))
    assert distances[-len(history) // 10 :].max() > 1.1 * distances[0]
