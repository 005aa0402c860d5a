"""Compare the analytic derivatives with finite differences and automatic differentiation."""

import numpy as np
import pytest
import torch

from mpc2c.twoscale.benchmarks import build_varying_flow_problem
from mpc2c.twoscale.losses import LossSampler
from mpc2c.twoscale.network import DifferentialOperator, NetworkBuilder
from mpc2c.twoscale.problem import SolverOptions

PROBLEM = build_varying_flow_problem(0.05)


def initialize_networks(**options):
    """Return each field's builder, and its initial parameters with added noise."""
    rng = np.random.default_rng(0)
    builders = [NetworkBuilder(PROBLEM, SolverOptions(**options), i, 1.5 + i) for i in (0, 1)]
    vectors = [builder.initialize_parameters(PROBLEM, rng) for builder in builders]
    return builders, [vector + torch.tensor(rng.normal(0, 0.05, len(vector))) for vector in vectors]


@pytest.mark.parametrize("inputs", ["layers", "paper", "plain"])
def test_operator_matches_finite_differences_of_the_exported_network(inputs):
    (builder, _), (parameters, _) = initialize_networks(inputs=inputs)
    network = builder.build_network(PROBLEM)
    exported = network.export_network(parameters, PROBLEM.bounds, "state")
    points = np.random.default_rng(1).uniform(0.01, 0.99, (30, 2))
    convection, step = PROBLEM.evaluate_convection(points), 1e-4

    values = exported(points)[:, 0]
    expected = 3 * values
    for axis, shift in enumerate(step * np.eye(2)):
        upper, lower = exported(points + shift)[:, 0], exported(points - shift)[:, 0]
        expected += convection[:, axis] * (upper - lower) / (2 * step)
        expected -= 0.2 * (upper - 2 * values + lower) / step**2
    operator = DifferentialOperator(torch.tensor(3.0), torch.tensor(convection.T), 0.2)
    actual = network.apply_operator(parameters, network.build_collocation(points, operator))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"inputs": "paper"}, {"loss": "penalised"}])
def test_jacobian_matches_autograd(options):
    builders, vectors = initialize_networks(**options)
    parameters = torch.cat(vectors)
    batch = LossSampler(PROBLEM, builders, 40, np.random.default_rng(0)).draw_batch(parameters)
    expected = torch.autograd.functional.jacobian(batch.compute_residuals, parameters)
    np.testing.assert_allclose(batch.compute_jacobian(parameters), expected, atol=1e-11)
