"""No command deletes a validated controller, and no upgrade retrains one."""

import shutil

import numpy as np
import pytest

import mpc2c
from mpc2c.errors import InputError, MissingToolError
from mpc2c.pipeline import runner
from mpc2c.pipeline.stages import target as target_stages
from mpc2c.sampling.sample import sample_shards
from mpc2c.validation.validate import ValidationResult
from support.onnx_graphs import make_node, save_graph
from support.runs import FAST_OPTIONS, PENDULUM, read_tree

CONTROLLER_FILES = ("policy.onnx", "calibration.npz", "integer.json")


@pytest.fixture
def upgrade(monkeypatch, tmp_path):
    """Return a function after which mpc2c's source has another digest."""

    def change_source():
        package = shutil.copytree(runner.PACKAGE_DIRECTORY, tmp_path / "upgraded")
        with (package / "errors.py").open("a") as file:
            file.write("# A comment\n")
        monkeypatch.setattr(runner, "PACKAGE_DIRECTORY", package)

    return change_source


def read_results(project):
    """Return the files of the run, without samples, hidden files and archives."""
    return {
        name: content
        for name, content in project.read_output_files().items()
        if not name.startswith(("samples/", "superseded/", ".", "firmware/.pio/"))
    }


def assert_archived(project, expected_files, notes, reason):
    archive = project.output_directory / "superseded/1"
    assert {"c/policy.c", "firmware/platformio.ini", "report.html"} <= expected_files.keys()
    assert read_tree(archive) == expected_files
    (note,) = [note for note in notes if str(archive) in note]
    assert reason in note


@pytest.mark.parametrize(
    ("old", "new", "options", "reason"),
    [
        ("GAIN = 2.0", "GAIN = 3.0", {}, "not the problem"),
        ("GAIN", "GAIN", {"seed": 1}, "--seed changed"),
        ("GAIN", "GAIN", {"name": "inner"}, "--name changed"),
    ],
)
def test_superseded_controller_is_archived_whole(program, old, new, options, reason):
    before = read_results(program)
    program.edit_model(old, new)
    program.run("sample", **options)
    assert_archived(program, before, program.observer.notes, reason)
    assert not (program.output_directory / "c").exists()


def test_archive_is_a_run_directory_that_needs_no_training(program):
    before = read_results(program)
    program.run("sample", seed=1)
    archive = program.output_directory / "superseded/1"
    assert mpc2c.run(program.model, archive, until="export", observer=program.observer).passed
    assert "train" not in program.observer.executed_stages
    assert (archive / "c/policy.c").read_bytes() == before["c/policy.c"]


def test_each_superseded_controller_has_its_own_archive(program):
    for name in ("second", "third"):
        program.run("export", name=name)
    headers = program.output_directory.glob("superseded/*/c/*.h")
    assert {(path.parts[-3], path.stem) for path in headers} == {("1", "policy"), ("2", "second")}


def test_failed_controller_is_not_archived(failed_program):
    failed_program.run("sample", seed=1)
    assert not (failed_program.output_directory / "superseded").exists()


def test_another_model_with_the_same_file_name_archives_the_controller(program):
    before = read_results(program)
    program.model.write_text(PENDULUM)
    program.run("sample")
    assert_archived(program, before, program.observer.notes, "not the problem")


def test_convert_with_the_same_file_name_archives_the_controller(program, run_cli):
    before, path = read_results(program), program.root / "model.onnx"
    save_graph(
        path, [make_node("MatMul", "x,w", "y")], {"w": np.ones((2, 1), "f")}, {"x": (None, 2)}
    )
    status, output = run_cli("convert", path, "--range=0:1", "-o", program.output_directory)
    assert status == 0
    assert_archived(program, before, output.splitlines(), "not the problem")


def test_deleting_samples_leaves_the_controller_in_place(program):
    before = read_results(program)
    shutil.rmtree(program.output_directory / "samples")
    program.run("export")
    assert program.observer.executed_stages == ["sample", "check"]
    after = read_results(program)
    changed = {name for name in before | after if before.get(name) != after.get(name)}
    assert changed <= {"mpc2c-run.json", "summary.json"}
    assert program.run().passed
    assert program.observer.executed_stages == ["report"]


@pytest.mark.parametrize(
    "arguments",
    ["run --symbols mass", "run --port none", "run --budget 1", "simulate --start angel=1"],
)
def test_exit_status_2_after_a_model_edit_changes_no_file(pendulum, run_cli, arguments):
    before = pendulum.read_output_files()
    pendulum.edit_model("10 * x.angle", "20 * x.angle")
    status, _ = run_cli(*arguments.split(), pendulum.model, "-o", pendulum.output_directory)
    assert status == 2
    assert pendulum.read_output_files() == before


def test_error_after_the_build_changes_no_file_and_recovers_the_new_network(program, monkeypatch):
    def raise_missing_tool(*arguments):
        raise MissingToolError("no target")

    before = program.read_output_files()
    program.edit_model("GAIN = 2.0", "GAIN = 1.0")
    with monkeypatch.context() as patch, pytest.raises(MissingToolError):
        patch.setattr(target_stages, "connect", raise_missing_tool)
        program.run()
    assert program.observer.executed_stages[-2:] == ["build", "verify"]
    assert program.read_output_files() == before

    recovered = program.root / "out-recovered-1"
    assert str(recovered) in program.observer.notes[-1]
    program.observer.executed_stages.clear()
    result = mpc2c.run(program.model, recovered, until="export", observer=program.observer)
    assert program.observer.executed_stages == []
    assert result.controller([[0.25, 0.5]])[0, 0] == pytest.approx(0.75, abs=0.01)


def test_error_during_sampling_recovers_the_solved_shards(program, monkeypatch):
    def fail_after_one_shard(problem, indices, **options):
        yield from sample_shards(problem, indices[:1], **options)
        raise InputError("the scheduler was lost")

    before = program.read_output_files()
    with monkeypatch.context() as patch, pytest.raises(InputError):
        patch.setattr("mpc2c.sampling.sample.sample_shards", fail_after_one_shard)
        program.run("sample", samples=5_000)
    assert program.read_output_files() == before
    recovered = program.root / "out-recovered-1"
    mpc2c.run(program.model, recovered, until="sample", observer=program.observer)
    assert "Resuming with 1 of 2 shards" in program.observer.notes[-1]


def test_solver_simulation_after_an_upgrade_leaves_every_result_in_place(pendulum, upgrade):
    before = read_results(pendulum)
    upgrade()
    mpc2c.simulate(pendulum.model, pendulum.output_directory, controllers=["solver"], steps=5)
    after = read_results(pendulum)
    assert {name for name in before if before[name] != after[name]} == {"mpc2c-run.json"}


def test_upgrade_revalidates_and_rebuilds_the_same_integers(program, upgrade):
    before = read_results(program)
    upgrade()
    assert program.run().passed
    assert " ".join(program.observer.executed_stages) == (
        "sample check validate export build verify timing report"
    )
    assert_archived(program, before, program.observer.notes, "mpc2c")
    for name in (*CONTROLLER_FILES, "c/policy.c"):
        assert program.read_output_files()[name] == before[name]


def test_stored_controller_that_fails_newer_criteria_is_marked(program, upgrade, monkeypatch):
    arrays = dict(np.load(program.output_directory / "validation.npz"))
    metrics = mpc2c.Result.load(program.output_directory).summary["validate"]
    del metrics["passed"], metrics["reasons"]
    failure = ValidationResult(False, ("A newer criterion fails.",), metrics, arrays)
    monkeypatch.setattr("mpc2c.validation.validate.validate_network", lambda *_, **__: failure)
    before = read_results(program)
    upgrade()
    assert not program.run("build").passed
    assert_archived(program, before, program.observer.notes, "mpc2c")
    assert any("To retrain" in note for note in program.observer.notes)
    assert {"c/FAILED-VALIDATION.txt", "firmware/FAILED-VALIDATION.txt"} <= set(
        read_results(program)
    )


def test_format1_run_is_revalidated_and_built_with_the_same_integers(format1_run):
    before = read_results(format1_run)
    identity = mpc2c.Result.load(format1_run.output_directory).summary["quantize"]["identity"]
    result = format1_run.run()
    assert result.passed and result.summary["hil"]["mismatches"] == 0
    assert result.summary["options"] == FAST_OPTIONS | {"hidden": []}
    assert " ".join(format1_run.observer.executed_stages) == (
        "sample check validate export build verify timing closed-loop report"
    )
    assert_archived(format1_run, before, format1_run.observer.notes, "mpc2c")
    after = read_results(format1_run)
    assert [after[name] for name in CONTROLLER_FILES] == [before[name] for name in CONTROLLER_FILES]
    assert f"{result.controller.policy_id:08x}" == identity
    assert identity in after["c/policy.h"].decode().lower()
    format1_run.run()
    assert format1_run.observer.executed_stages == []


def test_solver_simulation_leaves_a_format1_run_in_place(format1_run):
    before = read_results(format1_run)
    mpc2c.simulate(format1_run.model, format1_run.output_directory, controllers=["solver"], steps=5)
    after = read_results(format1_run)
    assert {name for name in before if before[name] != after[name]} == {"mpc2c-run.json"}
    format1_run.run("quantize")
    assert format1_run.observer.executed_stages == ["sample", "check"]


@pytest.mark.parametrize(
    ("old", "new", "options", "reason"),
    [
        ("10 * x.angle", "12 * x.angle", {}, "not the problem"),
        ("limits=(-0.5, 0.5)", "limits=(-0.6, 0.6)", {}, "not the problem"),
        ("N m", "V", {}, "not the problem"),
        ("N m", "N m", {"hidden": (4,)}, "--hidden changed"),
    ],
)
def test_format1_run_is_superseded_by_a_real_change(format1_run, old, new, options, reason):
    before = read_results(format1_run)
    format1_run.edit_model(old, new)
    assert "train" not in format1_run.run("sample", **options).summary
    assert_archived(format1_run, before, format1_run.observer.notes, reason)
