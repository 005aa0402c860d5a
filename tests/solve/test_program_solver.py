import casadi as ca
import numpy as np
import pytest
from scipy.optimize import lsq_linear, minimize

from mpc2c import Program
from mpc2c.problem.load import load_model
from mpc2c.solve.program import ProgramSolver
from mpc2c.solve.solutions import Status
from support.programs import REFERENCE_PROGRAMS, build_program, quadratic_cost, sample_inputs


def test_p2_matches_closed_form_and_prints_nothing(capfd):
    problem = load_model("p2").problem
    d = sample_inputs(problem, 20_000)
    solutions = ProgramSolver(problem.nlp).solve(d)
    assert solutions.solved.all()
    assert np.abs(solutions.outputs - np.c_[np.minimum(d[:, 0], d[:, 2]), d[:, 1]]).max() < 1e-12
    multiplier = 2 * np.maximum(d[:, 0] - d[:, 2], 0)
    assert np.abs(solutions.inequality_multipliers[:, 0] - multiplier).max() < 1e-11
    assert capfd.readouterr() == ("", "")


def test_sqp_on_p6_converges_to_minimizer_inside_region():
    problem = load_model("p6").problem
    solver, iterate = ProgramSolver(problem.nlp), np.array([0, 3.5, 0.5])
    for _ in range(10):
        assert all(s.low < value < s.high for s, value in zip(problem.inputs, iterate, strict=True))
        mu, d1, d2 = solver.solve(iterate[None]).outputs[0]
        iterate = np.array([iterate[0] + d1, iterate[1] + d2, mu])
    assert iterate == pytest.approx([4.44046587, 3.91425569, 0.23357076], abs=1e-8)


def test_dense_qp_matches_scipy():
    rng, opti = np.random.default_rng(0), ca.Opti()
    a, b, c = rng.normal(size=(8, 8)), rng.normal(size=(8, 3)), rng.normal(size=(12, 8))
    x, p = opti.variable(8), opti.parameter(3)
    opti.minimize(ca.sumsqr(ca.DM(a) @ x - ca.DM(b) @ p) + ca.sumsqr(x))
    opti.subject_to([ca.DM(c) @ x <= 0.5, ca.sum1(x) == 0])
    problem = Program(opti, {"p": (p, (-2, 2))}, {"x": x})
    solutions = ProgramSolver(problem.nlp).solve(sample_inputs(problem, 20))
    constraints = [{"type": "ineq", "fun": lambda x: 0.5 - c @ x}, {"type": "eq", "fun": np.sum}]
    for point, outputs in zip(solutions.inputs, solutions.outputs, strict=True):
        cost = lambda x, p=point: np.sum((a @ x - b @ p) ** 2) + x @ x  # noqa: E731
        expected = minimize(cost, np.zeros(8), constraints=constraints, tol=1e-13).x
        assert outputs == pytest.approx(expected, abs=1e-5)


def test_scaling_tolerates_negligible_coefficients():
    opti, positions = ca.Opti(), np.linspace(0, 2, 24)[:, None]
    basis = np.exp(-(((positions - [0.25, 0.85, 1.45]) / 0.12) ** 2))  # down to 1e-92
    heat, power, target = opti.variable(24), opti.variable(3), opti.parameter()
    opti.minimize(ca.sumsqr(heat - target) + ca.sumsqr(power))
    opti.subject_to([heat == ca.DM(basis) @ power, opti.bounded(0, power, 0.4)])
    problem = Program(opti, {"target": (target, (-0.2, 0.6))}, {"power": power})
    solutions = ProgramSolver(problem.nlp).solve(sample_inputs(problem, 20))
    for (value,), outputs in zip(solutions.inputs, solutions.outputs, strict=True):
        system = np.vstack([basis, np.eye(3)]), np.r_[np.full(24, value), np.zeros(3)]
        assert outputs == pytest.approx(lsq_linear(*system, (0, 0.4), method="bvls").x, abs=1e-9)


def test_cold_solve_finds_global_minimum_and_warm_start_stays_local():
    problem = build_program(lambda x, y, d: ca.sin(3 * x) + 0.1 * (x - 4 * d) ** 2 + (y - d) ** 2)
    solver, d = ProgramSolver(problem.nlp), sample_inputs(problem, 500)
    grid = np.linspace(-8, 8, 16_001)
    best = grid[np.argmin(np.sin(3 * grid) + 0.1 * (grid - 4 * d) ** 2, axis=1)]
    assert solver.solve(d).outputs[:, 0] == pytest.approx(best, abs=1e-3)

    local = solver.solve([[0.5]], guess=solver.solve([[0.0]]))
    assert local.solved.all()
    assert local.cost > solver.solve([[0.5]]).cost + 0.1


@pytest.mark.parametrize("units", [(1e6, 1e-6, 1e6), (1e-6, 1e6, 1e-6), (1e9, 1e9, 1)])
def test_solution_is_invariant_to_units(units):
    disk = lambda x, y, d: {"disk": x**2 + y**2 - 1}  # noqa: E731
    problem = build_program(lambda x, y, d: x * ca.cos(d) + y * ca.sin(d), disk, units=units)
    d = np.linspace(-1, 1, 50)[:, None]
    actual = ProgramSolver(problem.nlp).solve(d).outputs / [units[1], 1]
    assert actual == pytest.approx(-np.c_[np.cos(d), np.sin(d)], abs=1e-10)


def test_failed_row_gets_its_status_and_does_not_affect_other_rows():
    solver = ProgramSolver(build_program(**REFERENCE_PROGRAMS["infeasible"].arguments).nlp)
    solutions = solver.solve([[0.3], [-0.9], [np.nan], [0.7], [np.inf]])
    expected = [Status.SOLVED, Status.INFEASIBLE, Status.NOT_FINITE, Status.SOLVED]
    assert solutions.status.tolist() == [*expected, Status.NOT_FINITE]
    assert np.array_equal(solutions.variables[[0, 3]], solver.solve([[0.3], [0.7]]).variables)
    assert len(solver.solve(np.zeros((0, 1)))) == 0


def test_infeasibility_of_nonlinear_constraint_is_detected_exactly():
    problem = build_program(quadratic_cost, lambda x, y, d: {"disk": x**2 + y**2 - d})
    solutions = ProgramSolver(problem.nlp).solve(sample_inputs(problem, 500))
    assert np.array_equal(
        solutions.status, np.where(solutions.inputs[:, 0] < 0, Status.INFEASIBLE, 0)
    )
