"""Short training runs. `bench_twoscale.py` measures the accuracy of full runs."""

from dataclasses import replace

import numpy as np
import pytest
from sympy import exp

from mpc2c.twoscale.assess import assess
from mpc2c.twoscale.benchmarks import EPS, X1, X2, build_boundary_layer_problem, manufactured
from mpc2c.twoscale.problem import ADJOINT, FIELD_NAMES, ControlProblem, SolverOptions
from mpc2c.twoscale.train import solve


@pytest.fixture(scope="module")
def solution():
    """No quantity has unit scale, and the convection is negative and has nonzero divergence."""
    x, y = (X1 - 10) / 20, (X2 + 5) / 10
    state = 300 * (1 - exp(-2 * (X1 - 10) / EPS)) * (1 - exp(-(X2 + 5) / EPS)) * (1 + x * y) / 2
    adjoint = 900 * x * y * (1 - exp(4 * (X1 - 30) / EPS)) * (1 - exp((X2 - 5) / EPS))
    convection, rectangle = (-2 - 2 * x, -1), ((10, 30), (-5, 5))
    problem = manufactured(state, adjoint, convection, 0.1, beta=30, eps=0.02, rectangle=rectangle)
    return solve(problem, SolverOptions(steps=160))


def test_unscaled_problem_is_solved_to_a_relative_error_of_1e_3(solution):
    assessment = assess(solution)
    assert not assessment.reasons
    assert assessment.metrics["state"]["error"] < 1e-3 * 300
    assert assessment.metrics["adjoint"]["error"] < 1e-3 * 900
    points = np.array([[20.0, 0.0], [29.99, 4.0]])
    expected = -solution.problem.evaluate_exact(points)[:, ADJOINT] / 30
    np.testing.assert_allclose(solution.control(points)[:, 0], expected, rtol=3e-3)


def test_error_is_estimated_without_the_exact_solution(solution):
    exact_metrics = assess(solution).metrics
    tolerance = 0.1 * exact_metrics["state"]["error"] / exact_metrics["state"]["size"]
    assessment = assess(replace(solution, problem=replace(solution.problem, exact=None)), tolerance)
    assert "state is not resolved: its estimated error" in assessment.reasons[0]
    for name in FIELD_NAMES:
        true_error = exact_metrics[name]["error"]
        assert assessment.metrics[name]["estimated_error"] == pytest.approx(true_error, 0.3)
        assert assessment.metrics[name]["eafe_difference"] > 5 * true_error


@pytest.mark.parametrize(
    ("options", "eps", "max_error"),
    [({"inputs": "paper"}, 5e-3, 2e-3), ({"loss": "penalised"}, 5e-2, 2e-2)],
)
def test_paper_variants_converge(options, eps, max_error):
    solution = solve(build_boundary_layer_problem(eps), SolverOptions(steps=120, **options))
    assert np.abs(assess(solution).errors).max() < max_error


def test_assessment_detects_a_layer_without_collocation_points():
    problem = replace(build_boundary_layer_problem(1e-6), exact=None)
    solution = solve(problem, SolverOptions(inputs="plain", graded=False, steps=20))
    assert len(assess(solution).reasons) == 2


@pytest.mark.parametrize(("optimizer", "step_count"), [("levenberg", 2), ("adam", 10)])
def test_seed_determines_the_result_and_more_steps_reduce_the_residual(optimizer, step_count):
    problem = ControlProblem(eps=0.3, convection=(0, 0), target=1)
    first, same_seed, other_seed, longer = (
        solve(problem, SolverOptions(optimizer=optimizer, steps=factor * step_count), seed=seed)
        for seed, factor in [(0, 1), (0, 1), (1, 1), (0, 5)]
    )
    assert first.parameters.equal(same_seed.parameters)
    assert not first.parameters.equal(other_seed.parameters)
    assert longer.residual < first.residual
