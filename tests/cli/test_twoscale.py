import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from mpc2c.pipeline.result import Result
from mpc2c.twoscale.benchmarks import build_boundary_layer_problem
from mpc2c.twoscale.problem import build_grid_points

UNDECLARED_STEP = """
from mpc2c.twoscale.problem import ControlProblem
problem = ControlProblem(eps=1.0, convection=(1, 0), target=0, boundary=lambda x1, x2: x2 > 0.4)
"""


def evaluate_onnx(path, points):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: points})[0][:, 0]


def test_control_reaches_the_emulator_and_a_later_run_supersedes_its_library(run_cli):
    arguments = ("twoscale", "boundary-layer", "-o", "out")
    status, output = run_cli(*arguments, "--eps", 5e-4, "--steps", 160, "--target", "emulator")
    assert status == 0, output

    near = np.geomspace(1e-5, 0.5, 40)
    points = build_grid_points([np.r_[0, near, 1 - near, 1]] * 2)
    state, adjoint = build_boundary_layer_problem(5e-4).evaluate_exact(points).T
    for name, expected in [("state", state), ("adjoint", adjoint), ("control", -adjoint)]:
        np.testing.assert_allclose(evaluate_onnx(f"out/{name}.onnx", points), expected, atol=1e-3)
    chip = Result.load("out/control")
    np.testing.assert_allclose(chip.controller(points)[:, 0], -adjoint, atol=2e-3)
    assert (chip.summary["hil"]["target"], chip.summary["hil"]["mismatches"]) == ("emulator", 0)
    summary = json.loads(Path("out/summary.json").read_text())
    assert summary["chip"].keys() == {"rounding_error", "error", "hil"}
    worst = np.abs(evaluate_onnx("out/state.onnx", points) - state).max()
    assert summary["state"]["error"] == pytest.approx(worst, rel=0.3)
    assert Path("out/plots.png").read_bytes().startswith(b"\x89PNG")
    assert Path("out/control/c/policy.h").exists()

    assert run_cli(*arguments, "--steps", 1, "--target", "emulator")[0] == 1
    assert not Path("out/control/c").exists()
    assert Path("out/control/superseded/1/c/policy.h").exists()


def test_unresolved_layer_in_a_problem_file_exits_1(run_cli):
    Path("step.py").write_text(UNDECLARED_STEP)
    status, output = run_cli("twoscale", "step.py", "--eps", 1e-4, "--steps", 20)
    assert status == 1
    assert "The state is not resolved" in output
    summary = json.loads(Path("runs/step/summary.json").read_text())
    assert (summary["eps"], summary["resolved"]) == (1e-4, False)
    assert " ".join(sorted(summary)) == (
        "adjoint eps format problem reasons recipe residual resolved seed state steps tolerance"
    )
    assert " ".join(summary["recipe"]) == (
        "inputs loss separate_centres successive graded optimiser steps"
    )
    status, output = run_cli("sample", "p2", "-o", "runs/step")
    assert status == 2 and "another command's run" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "one of boundary-layer"),
        (["boundary-layer", "--eps", "0"], "eps must be a positive"),
        (["constant-target", "--eps", "-1"], "eps must be a positive"),
        (["boundary-layer", "--steps", "0"], "steps must be"),
        (["boundary-layer", "--seed", "-1"], "--seed must be"),
        (["empty.py"], "must define `problem"),
        (["boundary-layer", "-o", "."], "will not overwrite"),
    ],
)
def test_bad_input_is_rejected_before_training(run_cli, arguments, message):
    Path("empty.py").touch()
    Path("state.onnx").write_text("user")
    status, output = run_cli("twoscale", *arguments)
    assert (status, Path("state.onnx").read_text()) == (2, "user")
    assert message in output
