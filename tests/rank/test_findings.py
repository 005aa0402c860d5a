import json

import casadi as ca
import numpy as np
import pytest

from mpc2c.errors import InputError
from mpc2c.rank.check import check_rank_condition
from mpc2c.rank.margins import MarginEstimator
from mpc2c.rank.report import RankReport, format_report, format_verdict
from mpc2c.solve.kkt import KktPoints, KktSystem
from mpc2c.solve.program import ProgramSolver
from support.programs import (
    REFERENCE_PROGRAMS,
    build_program,
    quadratic_cost,
    run_rank_check,
    sample_inputs,
)


def get_finding(report, kind):
    (finding,) = (finding for finding in report.findings if finding.kind == kind)
    return finding


@pytest.mark.parametrize("units", [(1e6, 1e-6, 1e6), (1e-6, 1e6, 1e-6)])
@pytest.mark.parametrize("name", REFERENCE_PROGRAMS)
def test_reference_program_has_expected_findings_in_any_units(name, units):
    arguments, verdict, kinds, blocks_training = REFERENCE_PROGRAMS[name]
    report = run_rank_check(build_program(**arguments, units=units), sample_count=80)
    assert {finding.kind for finding in report.findings} == kinds
    assert (report.verdict, report.blocks_training) == (verdict, blocks_training)
    needs_no_action = verdict == "proved"
    assert ("No action is needed" in format_verdict(report)) == needs_no_action


def test_finding_names_location_and_constraint_and_round_trips_through_json():
    problem = build_program(**REFERENCE_PROGRAMS["kink"].arguments)
    report = run_rank_check(problem)
    kink = get_finding(report, "kink")
    assert kink.example == {"d": pytest.approx(0.3, abs=1e-6)}
    assert (kink.names, kink.is_measure_zero, kink.fails) == (["upper"], True, False)
    assert all(word in format_report(report) for word in ("proved", "upper", "d=0.3", "What to do"))
    assert RankReport.from_json(json.loads(json.dumps(report.to_json(), allow_nan=False))) == report
    assert run_rank_check(problem) == report


def test_infeasible_fraction_matches_infeasible_volume():
    finding = get_finding(
        run_rank_check(
            build_program(**REFERENCE_PROGRAMS["infeasible"].arguments), sample_count=2_000
        ),
        "infeasible",
    )
    assert finding.sample_fraction == pytest.approx(0.25, abs=0.03)
    assert set(finding.names) == {"upper", "lower"}
    assert np.max(finding.points) < -0.5


@pytest.mark.parametrize(
    ("cost", "constraints", "kind", "location"),
    [
        (lambda x, y, d: (d - 0.37) ** 2 * (x - 1) ** 2 + (y - d) ** 2, None, "flat", 0.37),
        (lambda x, y, d: x**4 / 4 - (d - 0.123) * x + (y - d) ** 2, None, "flat", 0.123),
        (lambda x, y, d: quadratic_cost(x + 0.02 * ca.sign(d - 0.3), y, d), None, "jump", 0.3),
        (
            lambda x, y, d: x**2 + 3 * y**2,
            lambda x, y, d: {"a==": x + y - 1, "b==": x + (d + 0.7) * y - 1},
            "dependent",
            0.3,
        ),
        (
            lambda x, y, d: (d - 0.1) * x + y,
            lambda x, y, d: {"a": x - 1, "b": -x - 1, "c": d - y},
            "jump",
            0.1,
        ),
    ],
    ids=["weight vanishes", "cube root", "small jump", "parallel gradients", "linear cost"],
)
def test_failure_at_isolated_input_is_found_between_samples(cost, constraints, kind, location):
    report = run_rank_check(build_program(cost, constraints), sample_count=100)
    finding = get_finding(report, kind)
    assert (report.verdict, finding.is_measure_zero) == ("fails", True)
    assert finding.example["d"] == pytest.approx(location, abs=1e-3)


@pytest.mark.parametrize(
    ("arguments", "undetermined"),
    [
        ({"cost": lambda x, y, d: (x - d) ** 4 + (y - d) ** 2}, set()),
        ({"cost": lambda x, y, d: (x - d) ** 2 + 0.5 * (y - y), "outputs": "x"}, set()),
        ({"cost": lambda x, y, d: (x**2 + y**2 - 2 - d) ** 2, "guess": 1}, {"x", "y"}),
        ({"cost": lambda x, y, d: (x - d) ** 2 + (y**2 - 1) ** 2}, {"y"}),
        ({**REFERENCE_PROGRAMS["dependent"].arguments, "outputs": "xm"}, {"m"}),
    ],
    ids=["quartic", "unused variable", "ring of minima", "symmetric minima", "shared multiplier"],
)
def test_only_undetermined_outputs_block_training(arguments, undetermined):
    defaults = {"constraints": lambda x, y, d: {"low": -y - 5, "high": y - 5}}
    report = run_rank_check(build_program(**defaults | arguments), sample_count=100)
    assert report.verdict == "fails"
    assert {
        name for finding in report.findings for name in finding.undetermined_outputs
    } == undetermined
    assert report.blocks_training == bool(undetermined)


@pytest.mark.parametrize(
    "cost",
    [
        lambda x, y, d: (x - ca.tanh(3_000 * d)) ** 2 + (y - d) ** 2,
        lambda x, y, d: 1e4 + (x - 1e4 - d) ** 2 + (y - d) ** 2,
        lambda x, y, d: (x + y - d) ** 2 + 1e-6 * (x**2 + y**2),
    ],
    ids=["steep", "far from zero", "lightly regularized"],
)
def test_ill_conditioned_regular_program_has_no_findings(cost):
    report = run_rank_check(build_program(cost), sample_count=100)
    assert (report.verdict, report.findings) == ("proved", [])


def test_exchange_of_dependent_constraints_is_not_a_failure():
    constraints = lambda x, y, d: {"a": d - x, "b": -d - x}  # noqa: E731
    report = run_rank_check(
        build_program(lambda x, y, d: x + (y - d) ** 2, constraints), sample_count=100
    )
    assert report.verdict == "holds"
    assert get_finding(report, "dependent").names == get_finding(report, "kink").names == ["a", "b"]


def test_interior_point_solution_is_refined_before_rank_test():
    problem = build_program(**REFERENCE_PROGRAMS["dependent"].arguments)
    solver = ProgramSolver(problem.nlp)
    inexact = solver.solve(sample_inputs(problem, 50))
    inexact.variables[:] -= 1e-5
    assert (
        get_finding(check_rank_condition(problem.nlp, inexact, solver), "dependent").sample_fraction
        == 1
    )


def test_unbounded_program_fails():
    report = run_rank_check(build_program(lambda x, y, d: x + (y - d) ** 2), sample_count=20)
    assert (report.verdict, report.blocks_training, report.sample_count) == ("fails", True, 0)
    assert get_finding(report, "unsolved").sample_fraction == 1


def test_unknown_symbol_is_rejected():
    with pytest.raises(InputError, match="no constant named 'p1'"):
        run_rank_check(build_program(quadratic_cost), symbols=["p1"])


def test_projection_with_a_norm_constraint_holds_and_matches_its_closed_form():
    """At the initial guess and at the input 0, CasADi's derivative of the norm is NaN."""
    problem = build_program(
        lambda x, y, d: (x - 3 * d) ** 2 + (y - 4 * d) ** 2,
        lambda x, y, d: {"disc": ca.norm_2(ca.vertcat(x, y)) - 1},
    )
    solver, d = ProgramSolver(problem.nlp), np.linspace(-1, 1, 21)[:, None]
    solutions = solver.solve(d)
    assert solutions.solved.all()
    np.testing.assert_allclose(solutions.outputs, d * [3, 4] / np.maximum(1, 5 * abs(d)), atol=1e-8)
    report = run_rank_check(problem, solver, sample_count=60)
    assert (report.verdict, [finding.kind for finding in report.findings]) == ("holds", ["kink"])


def test_margins_of_an_empty_batch_are_empty():
    kkt = KktSystem(build_program(lambda x, y, d: x**2 + y**2, lambda x, y, d: {"c": x - d}).nlp)
    points = KktPoints(np.ones((1, 1)), np.zeros((1, 2)), np.zeros((1, 1)))
    assert len(MarginEstimator(kkt, points).compute_margins(points[:0])) == 0
