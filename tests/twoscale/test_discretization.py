import numpy as np
import pytest
from sympy import cos, pi, sin

from mpc2c.twoscale.benchmarks import BENCHMARKS, X1, X2, manufactured
from mpc2c.twoscale.discretization import (
    EafeSolver,
    Grading,
    build_shishkin_mesh,
    find_layer_center,
    find_layers,
)
from mpc2c.twoscale.problem import ADJOINT, STATE, ControlProblem


def get_widths(problem, field):
    layers = [layer for layer in find_layers(problem) if layer.field == field]
    return {(layer.axis, layer.position): layer.min_width for layer in layers}


def measure_convergence_order(problem, layers, cell_count):
    errors = []
    for count in (cell_count, 2 * cell_count):
        solver = EafeSolver(problem, build_shishkin_mesh(problem.bounds, layers, count))
        errors.append(np.abs(solver.solve_problem() - problem.evaluate_exact(solver.points)).max())
    return np.log2(errors[0] / errors[1])


def test_state_layers_are_at_outflow_and_adjoint_layers_at_inflow():
    problem = ControlProblem(eps=1e-4, convection=(-2, 4), target=1, rectangle=((1, 3), (-1, 0)))
    assert get_widths(problem, STATE) == pytest.approx({(0, 1): 5e-5, (1, 0): 2.5e-5}, rel=1e-3)
    assert get_widths(problem, ADJOINT) == pytest.approx({(0, 3): 5e-5, (1, -1): 2.5e-5}, rel=1e-3)


def test_characteristic_layer_width_is_sqrt_eps():
    problem = BENCHMARKS["constant-target"](1e-4)
    expected = {(0, 1): 1e-4, (1, 0): 1e-2, (1, 1): 1e-2}
    assert get_widths(problem, STATE) == pytest.approx(expected, rel=1e-3)


def test_small_beta_creates_a_state_layer_at_inflow():
    problem = ControlProblem(eps=1e-6, convection=(1, 0), target=1, beta=1e-4)
    assert get_widths(problem, STATE)[0, 0] == pytest.approx(1e-2, rel=1e-3)


def test_interior_layer_applies_only_to_its_field():
    problem = BENCHMARKS["interior-layer"](1e-3)
    assert get_widths(problem, STATE)[1, 0.5] == 1e-3
    assert (1, 0.5) not in get_widths(problem, ADJOINT)


@pytest.mark.parametrize(
    ("name", "expected_centers"),
    [("boundary-layer", [(1, 1), (0, 0)]), ("constant-target", [(1, 0.5), (0, 0.5)])],
)
def test_each_field_has_its_own_center(name, expected_centers):
    problem = BENCHMARKS[name](1e-3)
    for field, expected in enumerate(expected_centers):
        layers = [layer for layer in find_layers(problem) if layer.field == field]
        assert tuple(find_layer_center(problem, layers)) == expected


def test_graded_points_cover_the_layer_intersection_and_the_interior():
    problem = BENCHMARKS["boundary-layer"](1e-8)
    grading = Grading(problem.bounds, find_layers(problem))
    points = grading.draw_interior_points(1000, np.random.default_rng(0))
    assert (points > 1 - 1e-7).all(axis=1).sum() >= 10
    assert (np.abs(points - 0.5) < 0.4).all(axis=1).sum() >= 100


def test_graded_quadrature_integrates_a_polynomial_and_a_layer():
    problem = BENCHMARKS["boundary-layer"](1e-2)
    grading = Grading(problem.bounds, find_layers(problem))
    (nodes, _), (weights, _) = grading.draw_quadrature(11, np.random.default_rng(0))
    assert weights @ nodes**5 == pytest.approx(1 / 6)
    assert weights @ np.exp(-nodes / 1e-2) == pytest.approx(1e-2, rel=1e-3)


def test_eafe_is_second_order_when_diffusion_dominates():
    state, adjoint = cos(X1 + 2 * X2), sin(pi * X1 / 2) * sin(pi * X2)
    convection, rectangle = (1 + X1 * X2, sin(X1) - X2), ((0, 2), (0, 1))
    problem = manufactured(state, adjoint, convection, X1, beta=0.1, eps=1.0, rectangle=rectangle)
    assert measure_convergence_order(problem, [], 16) == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize("name", ["boundary-layer", "constant-target", "varying-flow"])
def test_eafe_is_first_order_when_convection_dominates(name):
    problem = BENCHMARKS[name](5e-4)
    assert measure_convergence_order(problem, find_layers(problem), 64) == pytest.approx(1, abs=0.2)


def test_eafe_is_exact_for_an_exponential_layer_on_a_coarse_mesh():
    def evaluate_layer(x1, x2):
        return np.exp((x1 - 1) / 0.02)

    problem = ControlProblem(
        eps=0.02, convection=(1, 0), target=evaluate_layer, boundary=evaluate_layer
    )
    solver = EafeSolver(problem, [np.array([0, 0.5, 0.9, 0.99, 1]), np.linspace(0, 1, 4)])
    expected = np.c_[evaluate_layer(*solver.points.T), np.zeros(20)]
    np.testing.assert_allclose(solver.solve_problem(), expected, atol=1e-13)


@pytest.mark.parametrize(
    ("eps", "expected"), [(1e-2, (0.26512306, -0.34281535)), (5e-4, (0.26901821, -0.33795527))]
)
def test_constant_target_series_matches_reference_values(eps, expected):
    points = np.array([[0.5, 0.5], [0, 0.3], [1, 0.3], [0.4, 0], [0.4, 1]])
    actual = BENCHMARKS["constant-target"](eps).evaluate_exact(points)
    np.testing.assert_allclose(actual, [expected, *[(0, 0)] * 4], atol=2e-8)
