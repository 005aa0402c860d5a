import csv
import json
import os
import signal
import subprocess
import sys
import time
from importlib.metadata import version

import numpy as np
import psutil
import pytest

from mpc2c.cli.app import app
from mpc2c.pipeline.directory import RunDirectory
from mpc2c.pipeline.result import Result
from support.commands import start_cli_process
from support.onnx_graphs import make_node, save_graph
from support.runs import PROGRAM, create_project


def list_imported_modules(*arguments):
    script = (
        "import sys, atexit; atexit.register(lambda: print(*sys.modules));"
        "from mpc2c.cli.app import main; main(sys.argv[1:])"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script, *map(str, arguments)], text=True
    )
    return set(output.splitlines()[-1].split())


def test_help_imports_no_heavy_module():
    assert not list_imported_modules("--help") & {"numpy", "casadi", "rich.console", "torch"}


def test_rerun_imports_no_stage_dependency(program):
    loaded = list_imported_modules("run", program.model, "-o", program.output_directory)
    assert not loaded & {"torch", "matplotlib", "onnx", "sympy", "joblib", "platformio"}


def test_every_command_has_help(run_cli):
    names = [command.name or command.callback.__name__ for command in app.registered_commands]
    stages = "sample check train quantize validate export build flash hil report"
    assert {
        "run",
        *stages.split(),
        "simulate",
        "convert",
        "compare",
        "twoscale",
        "doctor",
        "monitor",
    } == set(names)
    for name in names:
        status, text = run_cli(name, "--help")
        assert status == 0 and text.startswith(f"Usage: mpc2c {name}")


def test_version_matches_the_package_metadata(run_cli):
    assert run_cli("--version") == (0, f"mpc2c {version('mpc2c')}\n")


def test_passed_run_prints_a_line_for_each_stage(run_cli, pendulum):
    status, text = run_cli("run", pendulum.model, "-o", pendulum.output_directory)
    assert status == 0
    stages = [line.split()[0] for line in text.splitlines() if line.endswith("(up to date)")]
    assert " ".join(stages) == (
        "sample check train quantize validate export build verify timing closed-loop report"
    )
    assert "Passed." in text and str(pendulum.output_directory / "report.html") in text


def test_failed_validation_exits_1_with_its_reasons(run_cli, failed_program):
    status, text = run_cli("validate", failed_program.model, "-o", failed_program.output_directory)
    assert status == 1
    assert Result.load(failed_program.output_directory).reasons[0] in text


def test_check_explains_its_result_and_exits_1_only_on_failure(run_cli, program):
    status, text = run_cli("check", program.model, "-o", program.output_directory)
    assert status == 0 and "What to do" in text
    assert "the KKT rank condition holds on the whole region. No action is needed" in text
    program.edit_model("opti.subject_to(x <= 1)", "opti.subject_to([x <= 1, 2 * x <= 2])")
    status, text = run_cli("check", program.model, "-o", program.output_directory)
    assert status == 1
    assert "fails (dependent): the KKT rank condition is not met" in text
    assert "Training can proceed" in text


def test_simulate_writes_the_rollouts_of_each_controller(run_cli, pendulum):
    status, _ = run_cli(
        *("simulate", pendulum.model, "-o", pendulum.output_directory, "--steps", 60),
        *("--controller", "solver,float", "--controller", "integer"),
        *("--start", "angle=0.08", "--start", "-0.05,0.3"),
    )
    assert status == 0
    with (pendulum.output_directory / "simulation.csv").open() as file:
        header, *rows = csv.reader(file)
    assert header == ["controller", "run", "time", "angle", "rate", "torque", "cost"]
    assert [row[0] for row in rows[::120]] == ["solver", "float", "integer"]
    time, angle, rate, torque, cost = np.array([r[2:] for r in rows], float).T.reshape(5, 3, 2, 60)
    assert np.allclose(time, 0.02 * np.arange(60))
    assert (angle[..., 0] == [0.08, -0.05]).all() and (rate[..., 0] == [0, 0.3]).all()
    assert np.allclose(cost, 10 * angle**2 + 0.1 * rate**2 + torque**2)
    assert abs(angle[..., -1]).max() < 1e-3
    assert np.allclose(torque[1:], torque[0], atol=0.01)
    integer = Result.load(pendulum.output_directory).controller
    assert (integer(np.stack([angle[2], rate[2]], -1))[..., 0] == torque[2]).all()
    assert (pendulum.output_directory / "simulation.png").read_bytes().startswith(b"\x89PNG")
    assert (pendulum.output_directory / "report.html").exists()


def test_convert_exports_only_the_selected_outputs(run_cli, tmp_path):
    nodes = [
        make_node("MatMul", "x,W", "h"),
        make_node("Elu", "h", "y"),
        make_node("Exp", "h", "spread"),
    ]
    save_graph(tmp_path / "net.onnx", nodes, {"W": np.ones((3, 1))}, outputs=("h", "spread", "y"))
    arguments = ["convert", "net.onnx", "--range=-1:1", "--target", "native"]
    status, text = run_cli(*arguments)
    assert status == 2 and "--outputs h,y" in " ".join(text.split())
    for name, expected in (("y", np.expm1(-1.5)), ("h", -1.5)):
        assert run_cli(*arguments, "--outputs", name)[0] == 0
        controller = Result.load(tmp_path / "runs/net").controller
        assert controller(np.full(3, -0.5)) == pytest.approx([expected], abs=1e-3)


def test_convert_reaches_the_target_and_detects_new_weights(run_cli, tmp_path):
    nodes = [make_node("MatMul", "x,w", "h"), make_node("Tanh", "h", "y")]
    for gain in (0.5, -0.25):
        weights = np.array([[gain], [1.0]], "f")
        save_graph(tmp_path / "net.onnx", nodes, {"w": weights}, {"x": (None, 2)})
        arguments = ["convert", "net.onnx", "--range=-2:2", "--range", "0:1", "--target", "native"]
        assert run_cli(*arguments)[0] == 0
        result = Result.load(tmp_path / "runs/net")
        assert result.controller([[-1.5, 0.5]])[0, 0] == pytest.approx(
            np.tanh(0.5 - 1.5 * gain), abs=4e-3
        )
        assert result.summary["hil"]["mismatches"] == 0
    status, text = run_cli("convert", "runs/net/policy.onnx", "-o", "runs/net")
    assert status == 2 and "is a result in" in text


def test_second_command_in_a_locked_directory_exits_2(program):
    with RunDirectory(program.output_directory):
        second = start_cli_process("run", program.model, "-o", program.output_directory)
        assert "another mpc2c" in second.communicate()[0]
    assert second.returncode == 2


def interrupt_when(command, is_ready, signal_number):
    """Signal `command` as a terminal would, wait for all its processes, and return its output."""
    while not is_ready():
        assert command.poll() is None, command.communicate()[0]
        time.sleep(0.01)
    descendants = psutil.Process(command.pid).children(recursive=True)
    (os.killpg if signal_number == signal.SIGINT else os.kill)(command.pid, signal_number)
    text = command.communicate(timeout=60)[0]
    alive = psutil.wait_procs(descendants, timeout=5)[1]
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    assert command.returncode == 130
    assert "Stopped" in text and "Traceback" not in text and "Warning" not in text
    return text


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_sampling_keeps_its_shards_and_leaves_no_worker(tmp_path, signal_number):
    project = create_project(tmp_path, PROGRAM)
    arguments = ["sample", project.model, "-o", project.output_directory, "--samples", 5_000_000]
    interrupt_when(
        start_cli_process(*arguments, start_new_session=True),
        (project.output_directory / "samples/000003.npz").exists,
        signal_number,
    )
    manifest = json.loads((project.output_directory / "mpc2c-run.json").read_text())
    assert len(manifest["state"]["stages"]["sample"]["files"]) >= 4
    assert not list(project.output_directory.rglob("*.partial"))


def test_interrupted_hil_keeps_its_stages_and_leaves_no_emulator(program):
    program.run("build", target="emulator")
    command = start_cli_process(
        "hil", program.model, "-o", program.output_directory, start_new_session=True
    )

    def is_emulator_running():
        try:
            children = psutil.Process(command.pid).children(recursive=True)
            return any("-kernel" in child.cmdline() for child in children)
        except psutil.NoSuchProcess:
            return False

    interrupt_when(command, is_emulator_running, signal.SIGINT)
    program.run("build")
    assert program.observer.executed_stages == []


def test_chdir_in_a_model_does_not_move_the_results(run_cli, program):
    program.edit_model("GAIN = 2.0", "import os; os.chdir(os.path.dirname(__file__)); GAIN = 2.0")
    status, text = run_cli("sample", program.model, "-o", f"{program.root.name}/out")
    assert status == 0 and "up to date" in text
