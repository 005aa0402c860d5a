from itertools import islice, pairwise

import numpy as np
import pytest
import torch

from mpc2c.training.optimizers import (
    iterate_levenberg_marquardt,
    minimize_levenberg_marquardt,
)
from mpc2c.training.soap import minimize_soap

INITIAL_POINT = torch.tensor([-1.2, 1.0], dtype=torch.float64)


def compute_residuals(x):
    """The Rosenbrock function, as least squares."""
    return torch.stack([100 * (x[1] - x[0] ** 2), 1 - x[0]])


def compute_jacobian(x):
    return torch.tensor([[-200 * x[0], 100], [-1, 0]], dtype=x.dtype)


def minimize_rosenbrock(initial_point=INITIAL_POINT, **options):
    return minimize_levenberg_marquardt(
        compute_residuals, compute_jacobian, initial_point, **options
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("geodesic", [False, True])
def test_lm_finds_the_rosenbrock_minimum(dtype, geodesic):
    initial_point = INITIAL_POINT.to(dtype)
    result = minimize_rosenbrock(initial_point, max_steps=300, geodesic_acceleration=geodesic)
    assert result.parameters.dtype == dtype
    np.testing.assert_allclose(result.parameters, [1, 1], atol=1e3 * torch.finfo(dtype).eps)


def test_geodesic_acceleration_follows_a_parabola_in_one_step():
    point = torch.tensor([0.8, 0.64], dtype=torch.float64)
    plain, accelerated = (
        minimize_rosenbrock(point, max_steps=1, damping=1e-9, geodesic_acceleration=geodesic)
        for geodesic in (False, True)
    )
    assert accelerated.loss < 1e-12
    assert plain.loss > 1e-3


def test_lm_stops_at_loss_tolerance():
    result = minimize_rosenbrock(max_steps=300, loss_tolerance=1e-2)
    previous = minimize_rosenbrock(max_steps=result.step_count - 1)
    assert result.loss <= 1e-2 < previous.loss


def test_lm_weight_decay_matches_ridge_regression():
    rng = np.random.default_rng(0)
    matrix, targets, decay = (torch.tensor(rng.random(shape)) for shape in [(20, 4), 20, 4])
    zeros = torch.zeros(4, dtype=torch.float64)
    result = minimize_levenberg_marquardt(
        lambda x: matrix @ x - targets, lambda x: matrix, zeros, max_steps=50, weight_decay=decay
    )
    expected = torch.linalg.solve(matrix.T @ matrix + decay.diag(), matrix.T @ targets)
    np.testing.assert_allclose(result.parameters, expected, atol=1e-7)


def test_lm_loss_decreases_monotonically_for_max_steps():
    iterates = iterate_levenberg_marquardt(compute_residuals, compute_jacobian, INITIAL_POINT)
    losses = [iterate.loss for iterate in islice(iterates, 8)]
    assert all(later < earlier for earlier, later in pairwise(losses))
    assert minimize_rosenbrock(max_steps=7).loss == losses[-1]


def test_lm_rejects_steps_with_non_finite_residuals():
    point = torch.tensor([10.0], dtype=torch.float64)
    result = minimize_levenberg_marquardt(
        torch.log, lambda x: 1 / x[None], point, max_steps=50, damping=1e-9
    )
    assert float(result.parameters) == pytest.approx(1)


def test_soap_solves_ill_conditioned_least_squares_in_place():
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.normal(size=(4, 4)))[0]
    inputs = rotation @ np.diag([1, 0.1, 0.03, 0.01]) @ rng.normal(size=(4, 50))
    expected, weights = rng.uniform(-1, 1, (3, 4)), np.zeros((3, 4))
    minimize_soap(
        [weights],
        lambda step: [(weights - expected) @ inputs @ inputs.T],
        step_count=500,
        learning_rate=0.03,
        cooldown_slope=2,
    )
    np.testing.assert_allclose(weights, expected, atol=1e-2)
