import json

import pytest

from mpc2c.errors import InputError
from support.runs import FAST_OPTIONS, PROGRAM, create_project

HOST_STAGES = ["sample", "check", "train", "quantize", "validate", "export"]
TARGET_STAGES = ["build", "verify", "timing", "report"]


def read_summary(project):
    return json.loads((project.output_directory / "summary.json").read_text())


def test_rerun_in_a_moved_directory_executes_and_changes_nothing(program):
    before = program.read_output_files()
    assert program.run().passed
    assert program.observer.executed_stages == []
    assert program.read_output_files() == before


def test_multimodal_override_is_recorded_remembered_and_invalidates_samples(pendulum):
    assert read_summary(pendulum)["sample"]["multimodal"] is False
    pendulum.run("sample", multimodal=True)
    assert pendulum.observer.executed_stages == ["sample"]
    assert read_summary(pendulum)["sample"]["multimodal"] is True
    assert "train" not in read_summary(pendulum)
    pendulum.run("sample")
    assert pendulum.observer.executed_stages == []
    assert "--multimodal " in pendulum.observer.notes[0]


def test_comment_in_the_model_invalidates_nothing(program):
    program.edit_model("GAIN = 2.0", "GAIN = 1 + 1  # as before")
    program.run()
    assert program.observer.executed_stages == []


def test_changed_model_invalidates_every_result(program):
    program.edit_model("GAIN = 2.0", "GAIN = 3.0")
    program.run("sample")
    names = program.read_output_files()
    assert {
        name for name in names if not name.startswith(("superseded/", ".", "firmware/.pio"))
    } == {
        "mpc2c-run.json",
        "summary.json",
        "samples/000000.npz",
    }
    assert read_summary(program)["passed"] is None
    assert not {"check", "validate", "hil"} & read_summary(program).keys()


def test_file_read_by_the_model_is_part_of_the_problem(program):
    gain = program.root / "gain.txt"
    program.edit_model(
        "GAIN = 2.0", f"GAIN = float(__import__('pathlib').Path({str(gain)!r}).read_text())"
    )
    gain.write_text("2")
    program.run("export")
    assert program.observer.executed_stages == []
    gain.write_text("1")
    result = program.run("quantize")
    assert program.observer.executed_stages == HOST_STAGES[:4]
    assert result.controller([[0.25, 0.5]])[0, 0] == pytest.approx(0.75, abs=0.01)


def test_module_imported_by_the_model_is_part_of_the_problem(program):
    program.edit_model("GAIN = 2.0", "from sibling_module import GAIN")
    for gain, expected in (("2.0", []), ("3.0", ["sample"])):
        (program.root / "sibling_module.py").write_text(f"GAIN = {gain}")
        program.run("sample")
        assert program.observer.executed_stages == expected


@pytest.mark.parametrize(
    ("option", "first_index"),
    [({"seed": 1}, 0), ({"samples": 2_499}, 0), ({"budget": 200}, 2), ({"name": "inner"}, 5)],
)
def test_option_invalidates_its_stage_and_later_ones(program, option, first_index):
    program.run("export", **option)
    assert program.observer.executed_stages == HOST_STAGES[first_index:]
    assert "hil" not in read_summary(program)
    assert not (program.output_directory / "firmware/platformio.ini").exists()


def test_new_name_leaves_no_file_with_the_old_name(program):
    program.run("export", name="inner")
    assert [
        path.name
        for path in (program.output_directory / "c").glob("*.[ch]")
        if "policy" in path.name
    ] == []
    assert (program.output_directory / "c/inner.h").exists()


def test_options_are_remembered_until_reset(program):
    program.run("validate")
    assert program.observer.executed_stages == []
    assert "--samples 2500 --hidden none --target native" in program.observer.notes[0]
    program.run("sample", defaults=True, samples=2_500)
    assert program.observer.executed_stages == []
    assert read_summary(program)["options"] == {"samples": 2_500}
    assert not (program.output_directory / "policy.onnx").exists()


def test_rejected_option_changes_no_file(program):
    before = program.read_output_files()
    (program.root / "log.csv").write_text("a,b\n1,2\n")
    for option in ({"budget": 1}, {"data": program.root / "log.csv"}, {"symbols": ["k"]}):
        with pytest.raises(InputError):
            program.run(**option)
        assert program.read_output_files() == before


def test_deleted_network_is_reproduced(program):
    before = program.read_output_files()
    (program.output_directory / "policy.onnx").unlink()
    program.run("export")
    assert program.observer.executed_stages[:4] == HOST_STAGES[2:]
    for name in ("policy.onnx", "integer.json", "c/policy.c"):
        assert program.read_output_files()[name] == before[name]


def test_modified_result_is_moved_and_not_built(program):
    source = program.output_directory / "c/policy.c"
    original = source.read_text()
    source.write_text(original + "/* user */")
    assert program.run().passed
    assert program.observer.executed_stages == ["export", *TARGET_STAGES]
    assert source.read_text() == original
    assert (program.output_directory / "edited/1/c/policy.c").read_text().endswith("/* user */")


def test_empty_build_output_is_compiled_again(program):
    build_directory = program.output_directory / "firmware/.pio/build/native"
    (object_path,) = build_directory.rglob("policy.o")
    object_path.write_bytes(b"")
    (build_directory / "program").write_bytes(b"")
    assert program.run("hil", only="verify").summary["hil"]["mismatches"] == 0


def test_modified_summary_is_rewritten(failed_program):
    (failed_program.output_directory / "summary.json").write_text('{"passed": true}')
    failed_program.run("sample")
    assert read_summary(failed_program)["passed"] is False


def test_interrupted_sampling_resumes_with_the_same_labels(tmp_path, monkeypatch):
    from mpc2c.sampling import sample

    requested = []

    def interrupt_second_shard(problem, indices, **options):
        for index in indices:
            if len(requested) == 1:
                requested.append("interrupted")
                raise KeyboardInterrupt
            requested.append(index)
            yield from sample_shards(problem, [index], **options)

    sample_shards = sample.sample_shards
    monkeypatch.setattr(sample, "sample_shards", interrupt_second_shard)
    interrupted, complete = (
        create_project(tmp_path / name, PROGRAM) for name in ("interrupted", "complete")
    )
    with pytest.raises(KeyboardInterrupt):
        interrupted.run("sample", samples=7_500)
    assert "sample" not in read_summary(interrupted)
    assert interrupted.run("sample").summary["sample"]["labels"] == 7_500
    assert requested == [0, "interrupted", 1, 2]
    complete.run("sample", samples=7_500)
    for shard in (f"samples/00000{index}.npz" for index in range(3)):
        assert interrupted.read_output_files()[shard] == complete.read_output_files()[shard]


def test_conflict_with_an_untracked_file_is_detected_before_any_stage(tmp_path):
    project = create_project(tmp_path, PROGRAM)
    project.output_directory.mkdir()
    (project.output_directory / "report.html").write_text("user")
    with pytest.raises(InputError, match=r"report\.html was not written by mpc2c"):
        project.run(**FAST_OPTIONS)
    assert project.observer.executed_stages == []
    assert (project.output_directory / "report.html").read_text() == "user"
