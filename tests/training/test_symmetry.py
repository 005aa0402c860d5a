"""The detection of a mirror symmetry, and policies that have it."""

from types import SimpleNamespace

import casadi as ca
import numpy as np
import pytest

from mpc2c import MPC, Input, Plant, State
from mpc2c.training.policy.network import PolicyFamily


def create_family(limits=(-5, 5), rate_limits=(-9, 9), drag=0.0, skew=0.0):
    def compute_derivative(x, u):
        return {"angle": x.rate, "rate": u.torque - 9 * ca.sin(x.angle) - drag * x.rate**2}

    states = {"angle": State(periodic=True), "rate": State(region=(-4, 4), limits=rate_limits)}
    plant = Plant(compute_derivative, states, {"torque": Input(limits=limits)})

    def compute_cost(x, u):
        return 1 + ca.cos(x.angle) + x.rate**2 + u.torque**2 + skew * ca.fmax(x.rate, 0) ** 3

    mpc = MPC(plant, 0.1, 5, compute_cost, setpoint={"angle": np.pi})
    criteria = SimpleNamespace(mpc=mpc, equilibrium=mpc.equilibrium, is_multimodal=True)
    inputs = np.random.default_rng(0).uniform(-3, 3, (100, 2))
    return PolicyFamily.create(criteria, inputs, "relu"), inputs


@pytest.mark.parametrize(
    "asymmetry", [{"limits": (-4, 5)}, {"rate_limits": (-8, 9)}, {"drag": 0.01}, {"skew": 0.01}]
)
def test_any_asymmetry_is_detected(asymmetry):
    assert create_family(**asymmetry)[0].symmetry is None


def test_a_pendulums_policy_is_odd_unless_the_output_weights_of_a_pair_differ():
    (family, inputs), rng = create_family(), np.random.default_rng(1)
    assert family.symmetry.parity.tolist() == [-1, 1, -1]  # sine, cosine and rate
    policy = family.create_policy((4,), rng)
    basis = family.symmetry.build_basis(policy.matrices)
    assert np.linalg.matrix_rank(basis) == len(basis) == 2 * 4 + 2 * 2
    asymmetries = []
    for direction in basis:
        network = policy.with_parameters(policy.parameters + 0.1 * direction).to_network()
        asymmetries.append(abs(network(inputs) + network(-inputs)).max())
    assert (np.array(asymmetries) > 1e-9).tolist() == [False] * 8 + [False, True] * 2
