import casadi as ca
import numpy as np
import pytest

from mpc2c import Parameter
from mpc2c.errors import InputError
from mpc2c.solve.mpc import MpcSolver
from mpc2c.solve.solutions import Status
from support.plants import A, B, cart

HORIZON = 12
INITIAL_STATES = np.random.default_rng(0).uniform(-0.5, 0.5, (12, 2))


def test_terminal_equality_gives_the_minimum_energy_control():
    mpc = cart(
        horizon=HORIZON,
        cost=lambda x, u: u.force**2,
        terminal_cost=None,
        parameters={"goal": Parameter(region=(0, 0.4))},
        terminal_constraints=lambda x, p: {"arrived": x == ca.vertcat(p.goal, 0)},
    )
    assert mpc.nlp.equalities[-2:] == ("arrived[0] at step 13", "arrived[1] at step 13")
    assert mpc.setpoint == pytest.approx([0.2, 0, 0.2], abs=1e-5)
    assert not mpc.ignored_mask.any()

    powers = [np.linalg.matrix_power(A, k) for k in range(HORIZON, -1, -1)]
    controllability = np.hstack([power @ B for power in powers[1:]])
    expected = ([0.3, 0] - INITIAL_STATES @ powers[0].T) @ np.linalg.pinv(controllability).T
    solver, inputs = MpcSolver(mpc), np.c_[INITIAL_STATES, np.full(12, 0.3)]
    actual = solver.solve_ddp(inputs)
    assert actual.solved.all()
    np.testing.assert_allclose(actual.controls[..., 0], expected, atol=1e-4)
    assert solver.solve([[100, 0, 0.3]]).status == [Status.INFEASIBLE]


def test_terminal_and_path_constraints_match_ipopt_with_their_multipliers():
    mpc = cart(
        force=2.5,
        speed=0.7,
        horizon=HORIZON,
        terminal_constraints=lambda x: [x.position**2 <= 0.01, x.speed == 0],
    )
    solver, nlp = MpcSolver(mpc), mpc.nlp
    trajectories = solver.solve_ddp(INITIAL_STATES)
    actual = solver.to_solutions(INITIAL_STATES, trajectories)
    assert actual.solved.all() and (actual.inequality_multipliers[:, -1] > 0.1).any()
    restored = solver.to_trajectories(actual)
    np.testing.assert_allclose(restored.multipliers, trajectories.multipliers)
    np.testing.assert_allclose(restored.terminal_multipliers, trajectories.terminal_multipliers)

    for row, initial_state in enumerate(INITIAL_STATES[:5]):
        opti = ca.Opti()
        x = opti.variable(len(nlp.variables))
        f, h, g, _ = nlp.function(x, initial_state)
        opti.minimize(f)
        opti.subject_to([h == 0, g <= 0])
        opti.solver("ipopt", {"print_time": False}, {"print_level": 0, "sb": "yes", "tol": 1e-10})
        expected = opti.solve()
        assert abs(expected.value(x[-1])) < 1e-7 and abs(expected.value(x[-2])) < 0.1 + 1e-6
        np.testing.assert_allclose(actual.variables[row], expected.value(x), atol=1e-4)
        multipliers = np.r_[actual.equality_multipliers[row], actual.inequality_multipliers[row]]
        np.testing.assert_allclose(multipliers, expected.value(opti.lam_g), rtol=1e-3, atol=1e-3)


def test_mpcs_with_different_terminal_constraints_are_unequal():
    variants = [None, lambda x: x[1] == 0, lambda x: x[1] <= 0, lambda x: x[1] <= 1]
    assert len({cart(terminal_constraints=variant) for variant in variants}) == len(variants)


@pytest.mark.parametrize(
    ("terminal_constraints", "message"),
    [
        (lambda x, u, p: [], r"must take \(x\) or \(x, p\)"),
        (lambda x: x.speed != 0, "'terminal constraint 1' must be one comparison"),
        (lambda x, p: {"light": p.mass <= 2}, "'light' involves no state"),
        (lambda x: {"root": ca.sqrt(x.speed) <= 1}, "the constraint 'root' is nan at"),
    ],
)
def test_invalid_terminal_constraint_raises_input_error(terminal_constraints, message):
    with pytest.raises(InputError, match=message):
        cart(terminal_constraints=terminal_constraints, parameters={"mass": 1.0})
