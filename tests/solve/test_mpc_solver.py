from itertools import product

import casadi as ca
import numpy as np
import pytest

from mpc2c.loop.rollout import sample_region
from mpc2c.solve import simd
from mpc2c.solve.ddp import DdpSolver, Trajectories
from mpc2c.solve.mpc import MpcSolver
from mpc2c.solve.solutions import Status
from support.plants import LQR, P, built_in, cart


def sample_initial_states(mpc, count):
    return mpc.wrap_inputs(sample_region(mpc, count, np.random.default_rng(0)))


def test_unconstrained_solution_matches_lqr():
    mpc = cart()
    inputs = sample_initial_states(mpc, 20)
    actual = MpcSolver(mpc).solve(inputs)
    np.testing.assert_allclose(actual.outputs, inputs @ LQR.T, atol=1e-8)
    np.testing.assert_allclose(actual.cost, np.einsum("ri,ij,rj->r", inputs, P, inputs))
    np.testing.assert_allclose(MpcSolver(mpc).compute_feedback_gain(np.zeros(2)), LQR, rtol=1e-6)


@pytest.mark.parametrize(("length_scale", "cost_scale"), [(1e6, 1e-6), (1e-6, 1e6)])
def test_solution_is_invariant_to_units(length_scale, cost_scale):
    unscaled, scaled = cart(1, 0.6), cart(1, 0.6, length_scale, cost_scale)
    inputs = sample_initial_states(unscaled, 40)
    expected = MpcSolver(unscaled).solve(inputs)
    actual = MpcSolver(scaled).solve(inputs * length_scale)
    assert actual.solved.all()
    np.testing.assert_allclose(actual.outputs, expected.outputs, atol=1e-6)


def test_solution_matches_fatrop_with_control_state_and_path_constraints():
    mpc = cart(1, 0.6, constraints=lambda x, u: {"power": u.force * x.speed <= 0.2})
    inputs = sample_initial_states(mpc, 25)
    actual, nlp = MpcSolver(mpc).solve(inputs), mpc.nlp
    x, p = ca.SX.sym("x", len(nlp.variables)), ca.SX.sym("p", 2)
    f, h, g, _ = nlp.function(x, p)
    options = {"print_time": False, "fatrop": {"print_level": 0, "tol": 1e-10}}
    fatrop = ca.nlpsol("fatrop", "fatrop", {"x": x, "p": p, "f": f, "g": ca.vertcat(h, g)}, options)
    lower = np.r_[np.zeros(h.numel()), np.full(g.numel(), -np.inf)]
    expected = [fatrop(p=point, lbg=lower, ubg=0)["x"].nonzeros() for point in inputs]
    np.testing.assert_allclose(actual.variables, expected, atol=2e-4)
    active = (actual.inequality_multipliers.reshape(25, mpc.horizon, -1) > 1e-3).any((0, 1))
    assert active.all()


@pytest.mark.parametrize("name", ["swingup", "cartpole", "reactor"])
def test_solutions_and_multipliers_satisfy_kkt_conditions(name):
    mpc = built_in(name)
    actual, nlp = MpcSolver(mpc).solve(sample_initial_states(mpc, 30)), mpc.nlp
    x, p = ca.SX.sym("x", len(nlp.variables)), ca.SX.sym("p", len(nlp.inputs))
    f, h, g, _ = nlp.function(x, p)
    evaluate = ca.Function("kkt", [x, p], [h, g, ca.jacobian(ca.vertcat(f, h, g), x)])
    assert actual.solved.sum() >= 28
    for row in np.flatnonzero(actual.solved):
        h, g, jacobian = (v.full() for v in evaluate(actual.variables[row], actual.inputs[row]))
        multipliers = actual.inequality_multipliers[row]
        gradient = np.r_[1, actual.equality_multipliers[row], multipliers] @ jacobian
        assert abs(gradient * nlp.scale).max() < 1e-3 * actual.cost[row]
        assert abs(h).max() < 1e-6 and g.max() < 1e-5 and multipliers.min() >= 0
        assert abs(multipliers * g.ravel()).max() < 1e-5 * actual.cost[row]


def test_paper_mpc_matches_active_set_enumeration():
    mpc = built_in("paper")
    rng = np.random.default_rng(0)
    state = rng.uniform(-3, 3, (40, 3))
    reference = state + rng.normal(size=(40, 3)) * [0.002, 1, 1] + 0.015 * state[:, [1]] * [1, 0, 0]
    actual = MpcSolver(mpc).solve(np.hstack([state, reference]))
    u, limit = ca.SX.sym("u", 2), mpc.outputs[0].high
    for x, r, output in zip(state, reference, actual.outputs, strict=True):
        final_state = mpc.evaluate_stage(
            mpc.evaluate_stage(x, u[0], r).next_state, u[1], r
        ).next_state
        quadratic = ca.Function(
            "q", [u], list(ca.hessian(mpc.evaluate_stage(final_state, 0, r).terminal_cost, u))
        )
        hessian, gradient = (value.full() for value in quadratic([0, 0]))
        candidates = []
        for signs in map(np.array, product((-1.0, 0.0, 1.0), repeat=2)):
            controls, free = signs * limit, signs == 0
            residual = (gradient.ravel() + hessian @ controls)[free]
            controls[free] = np.linalg.solve(hessian[np.ix_(free, free)], -residual)
            if abs(controls).max() <= limit:
                candidates.append(
                    (controls @ (hessian @ controls / 2 + gradient.ravel()), controls[0])
                )
        assert output == pytest.approx(min(candidates)[1], abs=1e-6)


def test_multistart_finds_lower_minimum_than_direct_guess():
    solver = MpcSolver(built_in("swingup"))
    hanging = np.zeros((1, 3))
    assert solver.is_multimodal and not MpcSolver(cart()).is_multimodal
    assert solver.solve_from_direct_guess(hanging).cost > 2_000
    assert solver.solve(hanging).cost == pytest.approx(1334.112, abs=1e-2)


def test_failed_row_gets_its_status_and_does_not_affect_other_rows():
    solver, feasible = MpcSolver(cart(1, 0.6)), [0.9, 0.1]
    actual = solver.solve(np.array([[np.nan, 0], feasible, [0, 2.0], feasible, [np.inf, 0]]))
    not_finite, infeasible, solved = Status.NOT_FINITE, Status.INFEASIBLE, Status.SOLVED
    assert list(actual.status) == [not_finite, solved, infeasible, solved, not_finite]
    assert (actual.variables[[1, 3]] == solver.solve(np.array([feasible])).variables).all()


def test_thermal_runaway_terminates_unsolved():
    actual = MpcSolver(built_in("reactor")).solve(np.array([[0.7, 356], [0.69, 355.5]]))
    assert not actual.solved.any()


def test_minimum_with_singular_hessian_is_solved():
    mpc = cart(horizon=3, cost=lambda x, u: 0, terminal_cost=lambda x: x.speed**2)
    trajectories = MpcSolver(mpc).solve_from_direct_guess(np.array([[0.2, 0.3]]))
    assert trajectories.solved.all()
    assert trajectories.cost == pytest.approx(0, abs=1e-12)


def test_norm_constraint_equals_the_limit_that_it_restates():
    mpc = cart(horizon=5, constraints=lambda x, u: ca.norm_2(ca.vertcat(3 * u, 4 * u)) <= 5)
    inputs = np.vstack([np.zeros(2), sample_initial_states(mpc, 10)])
    actual = MpcSolver(mpc).solve_ddp(inputs)
    assert actual.solved.all()
    expected = MpcSolver(cart(force=1, horizon=5)).solve_ddp(inputs)
    np.testing.assert_allclose(actual.controls, expected.controls, atol=1e-4)


def test_solution_does_not_depend_on_the_other_cases_in_the_batch():
    mpc = built_in("reactor")
    solver = MpcSolver(mpc)
    inputs = np.vstack([[np.nan, 350], [0.7, 356], sample_initial_states(mpc, 9)])
    actual = solver.solve_ddp(inputs)
    assert actual.solved.any() and not actual.solved.all()
    expected = Trajectories.join([solver.solve_ddp(row[None]) for row in inputs])
    np.testing.assert_equal(actual.get_arrays(), expected.get_arrays())


def test_unoptimized_build_for_the_baseline_instruction_set_gives_equal_solutions(monkeypatch):
    """Without -march=native the vectors have 16 bytes, as on Arm. Long sources get -O0."""
    mpc = built_in("cartpole")
    inputs = sample_initial_states(mpc, 6)
    solver = MpcSolver(mpc)
    expected = solver.solve_ddp(inputs)
    monkeypatch.setattr(simd, "_FLAGS", ("-O0", "-ffp-contract=off"))
    solver.ddp = DdpSolver(mpc)
    assert expected.solved.all()
    np.testing.assert_equal(solver.solve_ddp(inputs).get_arrays(), expected.get_arrays())
