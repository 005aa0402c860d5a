"""Run each example as a script, and compare its results with the expected values."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import mpc2c

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)

    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, "-o", str(tmp_path), *arguments])
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    return run_script


def test_p2_matches_its_closed_form(run_example, capsys):
    run_example("p2_closed_form.py")
    errors = dict(re.findall(r"Maximum error of the (\w+): (\S+)", capsys.readouterr().out))
    assert float(errors["solver"]) < 1e-8
    assert float(errors["network"]) < 0.002


def test_sqp_with_the_network_finds_the_minimizer_of_p5(run_example):
    script = run_example("p6_sqp.py")
    result, run_sqp = script["result"], script["run_sqp"]
    assert result.summary["validate"]["standardised_mse"] < 7e-6
    solvers = script["build_qp_solvers"](mpc2c.load_model("p6").problem, result.controller)
    iterates = {name: run_sqp(solve_qp) for name, solve_qp in solvers.items()}
    assert np.linalg.norm(iterates["network"][-1, :2] - [4.440466, 3.914256]) < 0.01
    assert len(iterates["solver"]) == 1 + 8
    np.testing.assert_allclose(iterates["solver"][-1], [4.440466, 3.914256, 0.233571], atol=1e-3)
    np.testing.assert_allclose(iterates["SciPy"], iterates["solver"], atol=1e-4)


def test_p8_is_tracked_on_the_emulator_as_well_as_by_the_solver(run_example, capsys, tmp_path):
    mpc2c.run("paper", tmp_path, until="sample", samples=2_500, hidden=(8,))
    run_example("p8_tracking.py", "--target", "emulator")
    rows = re.findall(r"^(\w+) +(0\.\d+) +[\d.]+ +([\d.]+)$", capsys.readouterr().out, re.M)
    errors = {name: float(error) for name, error, _ in rows}
    assert errors["solver"] == pytest.approx(0.0042, abs=1e-4)
    assert errors["emulator"] == pytest.approx(errors["solver"], rel=0.05)
    assert errors["network"] == pytest.approx(errors["solver"], rel=0.05)
    assert [float(angle) for _, _, angle in rows] == pytest.approx([np.pi] * 3, abs=0.01)
