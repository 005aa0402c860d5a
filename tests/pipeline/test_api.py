import csv
import ctypes
import runpy
import subprocess

import numpy as np
import onnxruntime
import pytest

import mpc2c
from mpc2c.errors import InputError, MissingToolError
from mpc2c.pipeline.result import Result
from mpc2c.pipeline.stages import target as target_stages
from mpc2c.target.connect import run_on_pty
from support.runs import FAST_OPTIONS, PROGRAM, create_project


def test_onnx_file_c_library_and_result_match_the_solution(program):
    points = np.random.default_rng(0).uniform((-1, 0), (1, 1), (50, 2)).astype("f")
    exact = np.minimum(2 * points[:, :1] + points[:, 1:], 1)
    session = onnxruntime.InferenceSession(program.output_directory / "policy.onnx")
    assert session.run(None, {session.get_inputs()[0].name: points})[0] == pytest.approx(
        exact, abs=0.03
    )

    subprocess.run(
        "cc -shared -fPIC c/*.c -o ../policy.so",
        shell=True,
        cwd=program.output_directory,
        check=True,
    )
    library, outputs = ctypes.CDLL(str(program.root / "policy.so")), np.empty((50, 1), "f")
    for point, output in zip(points, outputs, strict=True):
        assert library.policy_eval(point.ctypes, output.ctypes) == 0
    assert outputs == pytest.approx(exact, abs=0.03)
    assert (Result.load(program.output_directory).controller(points) == outputs).all()


def test_default_target_is_the_emulator(program):
    summary = program.run("hil", **FAST_OPTIONS | {"target": None}, defaults=True).summary
    assert summary == Result.load(program.output_directory).summary
    assert summary["check"]["verdict"] == "proved"
    assert [finding["kind"] for finding in summary["check"]["findings"]] == ["kink"]
    assert (summary["hil"]["target"], summary["hil"]["mismatches"]) == ("emulator", 0)
    assert summary["hil"]["instructions"] == summary["export"]["instructions"]
    assert "emulator target" in (program.output_directory / "report.html").read_text()


def test_target_falls_back_to_native_with_a_note(program, monkeypatch):
    monkeypatch.setattr("mpc2c.pipeline.options.is_emulator_available", lambda: False)
    result = program.run(**FAST_OPTIONS | {"target": None}, defaults=True)
    assert result.summary["hil"]["target"] == "native"
    assert "target" not in result.summary["options"]
    assert any("No emulator" in note for note in program.observer.notes)


def test_hil_repeats_its_tests_and_only_selects_one(program):
    program.run("hil", only="timing")
    assert program.observer.executed_stages == ["timing", "report"]
    with pytest.raises(InputError, match="only an MPC"):
        program.run("hil", only="closed-loop")


def test_wrong_firmware_error_names_the_flash_command(program, failed_program):
    program.run("build")
    with run_on_pty([str(program.output_directory / "firmware/.pio/build/native/program")]) as port:
        result = failed_program.run("hil", port=port)
    arguments = f"{failed_program.model} -o {failed_program.output_directory} --port {port}"
    assert f"Run: mpc2c flash {arguments}" in result.reasons[-1]
    assert "port" not in failed_program.run("sample").summary["options"]


def test_failed_controller_is_reported_and_its_outputs_are_marked(failed_program):
    result = failed_program.run("build")
    assert not result.passed and result.summary["passed"] is False
    assert "over the 1% allowed" in result.reasons[0]
    for subdirectory in ("c", "firmware"):
        marker = failed_program.output_directory / subdirectory / "FAILED-VALIDATION.txt"
        assert result.reasons[0] in marker.read_text()
    assert "Failed" in (failed_program.output_directory / "report.html").read_text()
    assert failed_program.run("train").passed


def test_passed_controller_is_not_marked(program):
    assert not list(program.output_directory.rglob("FAILED-VALIDATION.txt"))


@pytest.fixture
def flashed_ports(monkeypatch):
    """Replace the ESP32 toolchain and the board, and return the list of flashed ports."""
    build, ports = target_stages.compile_project, []
    monkeypatch.setattr(
        target_stages, "compile_project", lambda project, target: build(project, "native")
    )
    monkeypatch.setattr(
        target_stages, "upload_firmware", lambda project, port: ports.append(port) or port
    )
    return ports


def test_failed_controller_is_flashed_only_with_force(failed_program, flashed_ports):
    for command in ("flash", "run"):
        assert not failed_program.run(command, port="board").passed
    assert flashed_ports == []
    assert not failed_program.run("flash", port="board", force=True).passed
    assert flashed_ports == ["board"]


def test_flash_always_uploads_and_report_needs_no_board(program, flashed_ports):
    assert program.run("flash", port="board").passed
    assert program.run("flash").passed
    assert program.run("report").passed
    assert flashed_ports == ["board", "board"]


def test_unreachable_board_is_not_remembered(program, monkeypatch):
    def raise_missing_tool(project, target):
        raise MissingToolError("no toolchain")

    monkeypatch.setattr(target_stages, "compile_project", raise_missing_tool)
    with pytest.raises(MissingToolError):
        program.run("build", target="esp32")
    assert program.run("export").summary["options"]["target"] == "native"
    assert program.observer.executed_stages == []


def test_undetermined_output_stops_the_run_before_training(program):
    program.edit_model(
        "opti.minimize(",
        "y = opti.variable()\nopti.subject_to(opti.bounded(0, y, 1))\nopti.minimize(",
    )
    program.edit_model('{"x": x}', '{"x": x, "y": y}')
    result = program.run()
    assert program.observer.executed_stages == ["sample", "check", "report"]
    assert result.summary["check"]["verdict"] == "fails"
    assert "flat" in result.reasons[0]
    assert (
        not (program.output_directory / "policy.onnx").exists()
        and not (program.output_directory / "c").exists()
    )


def test_nonfatal_rank_failure_fails_only_the_check_command(program):
    program.edit_model("opti.subject_to(x <= 1)", "opti.subject_to([x <= 1, 2 * x <= 2])")
    assert not program.run("check").passed
    result = program.run("validate")
    assert result.passed and result.summary["passed"]
    assert result.summary["check"]["verdict"] == "fails"


def test_log_replaces_sampling_and_is_tracked_by_content(program):
    points = np.random.default_rng(0).uniform((-1, 0), (1, 1), (300, 2))
    rows = np.c_[points, np.minimum(2 * points[:, 0] + points[:, 1], 1)]
    log = program.root / "log.csv"
    for bad_row_count in (0, 3):
        rows[:bad_row_count, 2] -= 1
        with log.open("w", newline="") as file:
            csv.writer(file).writerows([["a", "b", "x"], *rows])
        metrics = program.run("sample", data=None if bad_row_count else log).summary["sample"]
        assert (metrics["log"]["rows"], metrics["log"]["disagreeing"]) == (300, bad_row_count)


def test_run_accepts_a_problem_object(tmp_path):
    problem = runpy.run_path(create_project(tmp_path, PROGRAM).model)["problem"]
    result = mpc2c.run(problem, tmp_path / "out", until="validate", samples=2_500, hidden=[])
    assert result.passed
    assert result.controller([[0.1, 0.2]])[0, 0] == pytest.approx(0.4, abs=0.03)
    with pytest.raises(InputError, match="no option named hiden"):
        mpc2c.run(problem, tmp_path / "out", hiden=[4])
