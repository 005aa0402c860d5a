"""Constraints on the inputs alone, which fixed output layers enforce."""

import casadi as ca
import numpy as np
import pytest

from mpc2c import MPC, Input, Plant, State
from mpc2c.integer.quantize import quantize
from mpc2c.network.dense import Feature, Network
from mpc2c.signals import Signal
from mpc2c.training.policy.limiter import build_input_limiter


def build_limiter(constraints, input_count=2):
    names = "abc"[:input_count]
    plant = Plant(
        lambda x, u: {"x": sum(u) - x.x},
        {"x": State(region=(-1, 1))},
        {name: Input(limits=(-2, 2)) for name in names},
    )
    mpc = MPC(plant, 0.1, 5, lambda x, u: x.x**2 + sum(v**2 for v in u), constraints=constraints)
    return mpc, build_input_limiter(mpc, mpc.equilibrium)


@pytest.mark.parametrize(
    ("input_count", "compute_gauge", "min_gauge"),
    [
        (2, lambda a, b: (a**2 + b**2) ** 0.5 / 2, 0.975),
        (2, lambda a, b: (a**2 + a * b + 2 * b**2) ** 0.5, 0.9),
        (2, lambda a, b: (a + 2 * b) / 3, 0.975),
        (3, lambda a, b, c: (a**2 + b**2 + c**2) ** 0.5 / 2, 0.9),
    ],
    ids=["circle", "ellipse", "half plane", "sphere"],
)
def test_integer_outputs_are_feasible_and_reach_the_boundary(input_count, compute_gauge, min_gauge):
    mpc, limiter = build_limiter(lambda x, u: {"set": compute_gauge(*u) <= 1}, input_count)
    assert limiter.is_enforced.all()
    inputs = tuple(Signal(f"v{i}", "", -6, 6) for i in range(input_count))
    features = tuple(Feature(i) for i in range(input_count))
    network = Network(inputs, mpc.outputs, features, (limiter.entry, *limiter.layers))
    rng = np.random.default_rng(0)
    points = rng.normal(size=(50_000, input_count)) * rng.uniform(0, 3, (50_000, 1))
    gauges = compute_gauge(*quantize(network, tolerance=0.005)(points).T)
    assert min_gauge < gauges.max() <= 1
    # Well inside the set, a control only shrinks a little.
    inner = points[(compute_gauge(*(2 * points).T) < 0.8) & (abs(points) < 0.9).all(1)]
    np.testing.assert_allclose(network(inner), 2 * inner, rtol=1 - min_gauge, atol=1e-9)


@pytest.mark.parametrize(
    "constraints",
    [
        lambda x, u: {"depends on a state": u.a + x.x <= 1},
        lambda x, u: {"not convex": ca.fabs(u.a * u.b) <= 1},
        lambda x, u: {"never active": u.a + u.b <= 9},
    ],
)
def test_other_constraints_get_no_layers(constraints):
    limiter = build_limiter(constraints)[1]
    assert not limiter.layers and not limiter.is_enforced.any()
