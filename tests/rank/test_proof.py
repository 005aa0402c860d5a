from math import inf

import casadi as ca
import numpy as np
import pytest
import sympy as sp

from mpc2c.rank.context import CheckContext
from mpc2c.rank.intervals import OperationBudget, evaluate_interval, prove_positive
from mpc2c.rank.proof import prove_rank_condition
from mpc2c.rank.symbolic import ProofAborted, SymbolicProgram, convert_to_sympy
from mpc2c.solve.kkt import KktSystem
from mpc2c.solve.program import ProgramSolver
from support.programs import build_program, quadratic_cost, run_rank_check, sample_inputs

a, b = sp.symbols("a b")


def build_expressions(a, b):
    return [
        a * b - a / 3 + (a - b) ** 2 + a**3 + 1 / (b + 0.1),
        ca.sin(3 * a) * ca.cos(b) + ca.tan(a) + ca.atan(b),
        ca.exp(a) * ca.log(b) + ca.sqrt(b) + b**-1.5 + b**a,
        ca.tanh(a) + ca.cosh(a - b) * ca.sinh(b) + ca.hypot(a, b) + ca.log1p(b) + ca.expm1(a),
    ]


def test_intervals_contain_every_value_computed_by_casadi():
    v, rng = ca.SX.sym("v", 2), np.random.default_rng(0)
    function = ca.Function("expressions", [v], [ca.vertcat(*build_expressions(v[0], v[1]))])
    (expressions,) = convert_to_sympy(function, [[a, b]], 1)
    for _ in range(30):
        low = rng.uniform(-2, 2, 2)
        high = low + 10 ** rng.uniform(-6, 0.5, 2)
        values = function(rng.uniform(low, high, (20, 2)).T).full()
        box = {a: (low[0], high[0]), b: (low[1], high[1])}
        for expression, row in zip(expressions, values, strict=True):
            assert all(
                value in evaluate_interval(expression, box) for value in row[np.isfinite(row)]
            )


def test_rounding_is_outward():
    third = evaluate_interval(a / 3, {a: (1, 1)})
    assert sp.Rational(float(third.a)) < sp.Rational(1, 3) < sp.Rational(float(third.b))


@pytest.mark.parametrize(("margin", "provable"), [("1e-2", True), ("0", False), ("-1e-12", False)])
def test_bisection_proves_only_strictly_positive_expressions(margin, provable):
    expression = sp.sin(7 * a) + 1 + sp.Rational(margin)
    assert prove_positive(expression, {a: (0, 1)}, {a: 1}, OperationBudget(20_000)) == provable


def test_bisection_uses_equalities_and_respects_budget():
    box, scales = {a: (-inf, inf), b: (1, 2)}, {a: 1, b: 1}
    assert not prove_positive(a, box, scales, OperationBudget(10_000))
    assert prove_positive(a, box, scales, OperationBudget(10_000), equalities=[a**3 - b])
    expanded_square = a**2 - 2 * a * b + b**2 + sp.Rational("1e-9")
    with pytest.raises(ProofAborted, match="budget"):
        prove_positive(expanded_square, {a: (0, 1), b: (1, 2)}, scales, OperationBudget(100))


def test_determinant_matches_verification_function_jacobian():
    constraints = lambda x, y, d: {"disk": x**2 + y**2 - d, "curve": x * y - 1}  # noqa: E731
    symbolic = SymbolicProgram(
        build_program(lambda x, y, d: x**4 + d * x * y + ca.exp(y), constraints).nlp, []
    )
    g, multipliers = list(symbolic.constraints.values()), list(symbolic.multipliers.values())
    lagrangian = symbolic.cost + sum(w * c for w, c in zip(multipliers, g, strict=True))
    rows = [w * c for w, c in zip(multipliers, g, strict=True)]
    rows += [lagrangian.diff(x) for x in symbolic.variables]
    jacobian = sp.Matrix(rows).jacobian(multipliers + symbolic.variables)
    for active_set in symbolic.list_active_sets():
        matrix = jacobian.subs(
            {multipliers[i]: 0 for i in (0, 1) if i not in active_set.inequalities}
        )
        for i in (0, 1):
            matrix[i, i] = 0 if i in active_set.inequalities else symbolic.slacks[i]
        assert sp.expand(matrix.det(method="berkowitz") - active_set.determinant) == 0


def test_negative_curvature_between_samples_prevents_proof():
    weight = lambda d: 1 - 2 * ca.exp(-1e12 * (d - 0.4321) ** 2)  # noqa: E731
    problem = build_program(lambda x, y, d: weight(d) * (x - d) ** 2 + (y - d) ** 2)
    solver = ProgramSolver(problem.nlp)
    context = CheckContext(
        KktSystem(problem.nlp), solver.solve(sample_inputs(problem, 20)), solver, seed=0
    )
    assert context.margins.curvature.min() > 0.9
    assert not prove_rank_condition(problem.nlp, [], context).proved


def test_condition_that_holds_only_at_kkt_points_is_proved_by_bisection():
    report = run_rank_check(
        build_program(lambda x, y, d: x**4 / 4 - d * x + (y - d) ** 2, region=(1, 2)),
        sample_count=50,
    )
    assert report.verdict == "proved"
    assert "interval" in report.proof.note


@pytest.mark.parametrize(
    ("cost", "reason"),
    [
        (lambda x, y, d: quadratic_cost(x, y, d) + 0.1 * ca.erf(x), "uses erf"),
        (
            lambda x, y, d: (
                (x - d) ** 2 * (ca.sin(900 * d) ** 2 + ca.cos(1_800 * d) / 2 - 0.49) + y**2
            ),
            "budget",
        ),
    ],
)
def test_aborted_proof_reports_reason_and_verdict_is_holds(cost, reason):
    report = run_rank_check(build_program(cost), sample_count=50)
    assert report.verdict == "holds"
    assert reason in report.proof.note
