"""Problems P6 and P8 of doi:10.1007/s00521-023-09203-7, against its expected equations."""

import pytest
import sympy as sp

from mpc2c.files import ASSET_ROOT
from mpc2c.problem.load import load_model
from mpc2c.rank.symbolic import SymbolicProgram
from mpc2c.solve import get_solver
from support.programs import run_rank_check

p1, p2, p3, ml2, jd, k = sp.symbols("p1 p2 p3 ml2 jd k")
H = sp.Rational(3, 400)
EQUATION_50 = 2 * p2 * H**2 / ml2**2 + 2 * p3 * H**2 / jd**2
EQUATION_51 = (2 * H**4 * (p1 * p2 * jd**2 + p1 * p3 * ml2**2 + p2 * p3 * k**2)) / (
    ml2**2 * (p2 * jd**2 + p3 * ml2**2)
)


@pytest.fixture(scope="module")
def paper():
    return load_model("paper").problem


def load_edited_model(directory, model, *changes):
    text = (ASSET_ROOT / "models" / f"{model}.py").read_text(encoding="utf-8")
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    (directory / "edited.py").write_text(text, encoding="utf-8")
    return load_model(directory / "edited.py").problem


def test_p8_has_nine_active_sets_and_the_conditions_of_equations_50_and_51(paper):
    active_sets = SymbolicProgram(paper.nlp, list(paper.nlp.constants)).list_active_sets()
    assert len(active_sets) == 9
    first, second = active_sets[0].pivots
    assert sp.cancel(first - EQUATION_50) == sp.cancel(second - EQUATION_51) == 0


def test_p8_is_proved_and_prints_its_conditions_in_the_weights(paper):
    report = run_rank_check(paper, get_solver(paper), sample_count=400, symbols=["p1", "p2", "p3"])
    assert (report.verdict, [finding.kind for finding in report.findings]) == ("proved", ["kink"])
    values = {p1: 2, p2: 3, p3: 5} | {s: paper.nlp.constants[s.name] for s in (ml2, jd, k)}
    for printed, equation in zip(report.proof.conditions, (EQUATION_50, EQUATION_51), strict=False):
        assert sp.sympify(printed).free_symbols <= {p1, p2, p3}
        assert float(sp.sympify(printed).subs(values) / equation.subs(values)) == pytest.approx(1)


def test_p8_without_p2_and_p3_leaves_the_second_control_undetermined(tmp_path):
    problem = load_edited_model(
        tmp_path, "paper", ('"p2": 0.1', '"p2": 0'), ('"p3": 1e-3', '"p3": 0')
    )
    report = run_rank_check(problem, get_solver(problem), sample_count=60)
    flat = report.findings[0]
    assert (report.verdict, flat.kind, flat.names[0]) == ("fails", "flat", "u(2)")
    assert "u(1)" not in flat.names
    assert not report.blocks_training


def test_p6_has_the_corrected_determinant_and_is_proved():
    report = run_rank_check(load_model("p6").problem)
    mu, lam, x1, x2 = sp.symbols("mu lam x1 x2")
    expected = -6 * mu * (3 * (1 - lam) + 8 * x2**2 * (x1 - 5) ** 2)
    assert sp.expand(sp.sympify(report.proof.active_sets[1].determinant) - expected) == 0
    assert report.verdict == "proved"


@pytest.mark.parametrize(
    ("change", "name", "value", "variable"),
    [(("4.6)", "5.7)"), "x1", 5, "d1"), (("0.55)", "1.1)"), "lam", 1, "d2")],
)
def test_p6_fails_on_a_region_that_contains_a_singular_hessian(
    tmp_path, change, name, value, variable
):
    report = run_rank_check(load_edited_model(tmp_path, "p6", change))
    (flat,) = (finding for finding in report.findings if finding.kind == "flat")
    assert (report.verdict, flat.names) == ("fails", [variable])
    assert flat.example[name] == pytest.approx(value, abs=1e-3)
