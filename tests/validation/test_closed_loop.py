import json
import re

import numpy as np
import pytest
from scipy.stats import binomtest

from mpc2c.integer.quantize import quantize
from mpc2c.loop.criteria import estimate_convergence_criteria
from mpc2c.network.dense import Equilibrium, Feature, Layer, Network
from mpc2c.signals import Signal
from mpc2c.validation.closed_loop import compute_success_bound
from mpc2c.validation.validate import validate_network
from support.plants import DT, LQR, A, B, cart


def build_linear_policy(mpc, gain=LQR, bias=0.0, half_range=3.0):
    inputs = tuple(Signal(state.name, state.unit, -half_range, half_range) for state in mpc.states)
    equilibrium = None if bias else Equilibrium(np.zeros(2), np.zeros(1))
    layer = Layer(gain, np.array([bias]))
    return quantize(Network(inputs, mpc.outputs, (Feature(0), Feature(1)), (layer,), equilibrium))


@pytest.fixture(scope="module")
def criteria():
    return estimate_convergence_criteria(cart())


@pytest.fixture(scope="module")
def limited_criteria():
    return estimate_convergence_criteria(cart(speed=0.6))


@pytest.fixture(scope="module")
def lqr_result(criteria):
    return validate_network(criteria, build_linear_policy(cart()))


def test_lqr_policy_passes_with_known_metrics(lqr_result):
    metrics = lqr_result.metrics
    assert lqr_result.passed and metrics["anchor_exact"]
    assert (metrics["lost"], metrics["settled"], metrics["left_domain"]) == (0, 10_000, 0)
    assert metrics["success_bound"] == pytest.approx(0.05 ** (1 / 10_000))
    assert metrics["cost_ratio"] == pytest.approx(1, abs=1e-3)
    assert metrics["rms_error"] < 1e-4
    assert max(metrics["offset"].values()) < 2e-4
    radius = abs(np.linalg.eigvals(A + B @ LQR)).max()
    assert metrics["spectral_radius"] == pytest.approx(radius, abs=2e-3)
    assert metrics["mpc_spectral_radius"] == pytest.approx(radius, abs=1e-6)


def test_lqr_transients_equal_those_of_the_mpc(lqr_result):
    metrics, response = lqr_result.metrics, lqr_result.arrays["response_inputs"]
    assert metrics["settling_time"]["p95"] > metrics["settling_time"]["median"] > 0
    assert metrics["settling_time"] == pytest.approx(metrics["mpc_settling_time"], abs=1.1 * DT)
    assert metrics["overshoot"] == pytest.approx(metrics["mpc_overshoot"], abs=5e-3)
    assert metrics["control_effort"] == pytest.approx(metrics["mpc_control_effort"], rel=0.01)
    expected = np.linalg.matrix_power(A + B @ LQR, 10) @ [0.5, 0]
    assert response[10] == pytest.approx(expected, abs=1e-3)


def test_result_lists_checks_thresholds_and_margins(lqr_result):
    metrics = json.loads(json.dumps(lqr_result.metrics))
    assert [f"{check['finding']}." for check in metrics["checks"]] == list(lqr_result.reasons)
    assert metrics["thresholds"]["max_cost_ratio"] == 1.1
    assert [row["required"] for row in metrics["margins"]] == pytest.approx(
        [row["mpc"] / 2 for row in metrics["margins"]]
    )


def test_plotted_rollouts_end_with_the_worst(lqr_result):
    arrays = lqr_result.arrays
    assert arrays["run_labels"].tolist() == ["typical"] * 5 + ["worst cost ratio"]
    assert arrays["run_inputs"] == pytest.approx(arrays["mpc_run_inputs"], abs=0.01)


@pytest.mark.parametrize(
    ("defect", "reason"),
    [
        ({"gain": -LQR}, "not stable"),
        ({"bias": 0.2}, "It fails to settle"),
        ({"bias": 0.002}, "misses the equilibrium input"),
        ({"half_range": 0.9}, "leave the trained domain"),
        ({"gain": LQR * [1, 2.5]}, "times the MPC's"),
    ],
)
def test_defective_controller_fails(criteria, defect, reason):
    result = validate_network(criteria, build_linear_policy(cart(), **defect))
    assert not result.passed
    assert reason in " ".join(result.reasons)


def test_a_controller_that_ignores_a_state_limit_fails(limited_criteria):
    result = validate_network(limited_criteria, build_linear_policy(limited_criteria.mpc))
    assert not result.passed
    assert "violates a constraint" in " ".join(result.reasons)
    assert result.arrays["run_labels"][-1] == "worst violation"
    assert abs(result.arrays["run_inputs"][-1, :, 1]).max() > 0.6


def test_validation_fails_when_baseline_does_not_settle():
    mpc = cart(force=0.001)
    result = validate_network(mpc, build_linear_policy(mpc))
    assert not result.passed
    assert "The MPC itself" in result.reasons[0]


@pytest.mark.parametrize(("successes", "trials"), [(0, 10), (9, 10), (9_990, 10_000)])
def test_the_bound_is_clopper_pearson(successes, trials):
    expected = binomtest(successes, trials, alternative="greater").proportion_ci(0.95).low
    assert compute_success_bound(successes, trials) == pytest.approx(expected)


def test_violation_counts_in_a_rollout_that_does_not_settle():
    mpc = cart(speed=2.5)
    result = validate_network(mpc, build_linear_policy(mpc, gain=-LQR))
    assert result.metrics["settled"] < 10
    assert result.metrics["worst_excess"] > 1


def test_failure_outside_the_region_counts_if_no_flag_is_raised(criteria):
    """Past a position of 1.5, a second neuron creates a spurious equilibrium at 2."""
    mpc, slope = cart(), -4 * LQR[0, 0]
    hidden = Layer(np.vstack([LQR, [1, 0], [1, 0]]), np.array([30, -1.2, -1.6]), "relu")
    last = Layer(np.array([[1, 1.25 * slope, -1.25 * slope]]), np.array([-30.0]))
    inputs = tuple(Signal(state.name, state.unit, -3, 3) for state in mpc.states)
    equilibrium = Equilibrium(np.zeros(2), np.zeros(1))
    network = Network(inputs, mpc.outputs, (Feature(0), Feature(1)), (hidden, last), equilibrium)
    result = validate_network(criteria, quantize(network, tolerance=1e-4))
    assert result.metrics["lost"] == 0
    (reason,) = result.reasons
    assert not result.passed and "fail with no flag" in reason


def test_every_failed_check_names_a_remedy(limited_criteria):
    reasons = validate_network(
        limited_criteria, build_linear_policy(cart(speed=0.6), gain=-LQR, bias=0.1)
    ).reasons
    assert len(reasons) >= 5
    assert all(re.search(r": (allow|add|train|declare) ", reason) for reason in reasons)
