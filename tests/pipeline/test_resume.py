"""The time limit, the warm start and the checkpoint of training."""

import numpy as np
import pytest

from mpc2c.errors import InputError
from mpc2c.pipeline.directory import RunDirectory
from mpc2c.pipeline.resume import CHECKPOINT_FILE, PREVIOUS_NETWORK_FILE, FileCheckpoint
from mpc2c.training import train
from support.runs import FAST_OPTIONS, PENDULUM, PROGRAM, create_project


@pytest.fixture
def interrupt_training(monkeypatch):
    """Return a function that runs a command whose training saves a checkpoint and is stopped.

    It returns the arguments of training, with `loaded` for what the checkpoint held.
    """

    def run_command(project, **options):
        received = {}

        def save_and_interrupt(problem, samples, options, **arguments):
            received.update(arguments, options=options, loaded=arguments["checkpoint"].load())
            arguments["checkpoint"].save({"key": np.arange(3)})
            raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(train, "train_network", save_and_interrupt)
            project.run("train", **options)
        return received

    return run_command


def test_checkpoint_is_loaded_only_for_the_same_inputs(program, interrupt_training):
    assert interrupt_training(program, budget=200)["loaded"] is None
    resumed = interrupt_training(program, budget=200, time_limit=7)
    assert resumed["loaded"]["key"].tolist() == [0, 1, 2]
    assert resumed["options"].time_limit_s == 7
    assert "Resuming the interrupted training" in program.observer.notes[-1]
    assert interrupt_training(program, budget=201)["loaded"] is None
    assert interrupt_training(program, budget=201, warm_start=True)["loaded"] is None
    program.edit_model("GAIN = 2.0", "GAIN = 3.0")
    assert interrupt_training(program, budget=201, warm_start=True)["loaded"] is None


def test_exit_status_2_restores_the_checkpoint(program, interrupt_training):
    interrupt_training(program, budget=200)
    before = program.read_output_files()
    with pytest.raises(InputError, match="over the budget"):
        program.run("train", budget=1)
    assert program.read_output_files() == before


@pytest.mark.parametrize("byte_count", [0, 3, 200])
def test_truncated_checkpoint_is_ignored(tmp_path, byte_count):
    with RunDirectory(tmp_path) as directory:
        checkpoint = FileCheckpoint(directory, "digest", print)
        checkpoint.save({"weights": np.ones(100)})
        path = tmp_path / CHECKPOINT_FILE
        path.write_bytes(path.read_bytes()[:byte_count])
        assert checkpoint.load() is None


def test_warm_start_outlasts_the_discarded_network(program, interrupt_training):
    program.edit_model("GAIN = 2.0", "GAIN = 1.0")
    program.run("check")
    assert not (program.output_directory / "policy.onnx").exists()
    network = interrupt_training(program, warm_start=True)["initial_network"]
    assert network([[0.1, 0.5]])[0, 0] == pytest.approx(0.7, abs=0.01)
    assert interrupt_training(program)["initial_network"] is None

    result = program.run("quantize", warm_start=True)
    assert result.controller([[0.1, 0.5]])[0, 0] == pytest.approx(0.6, abs=0.01)
    assert not {CHECKPOINT_FILE, PREVIOUS_NETWORK_FILE} & program.read_output_files().keys()
    program.run("quantize", warm_start=True)
    assert program.observer.executed_stages == []
    assert "no effect" in program.observer.notes[-1]


def test_impossible_warm_start_is_rejected_before_any_stage(program, tmp_path):
    with pytest.raises(InputError, match="holds no network"):
        create_project(tmp_path / "new", PROGRAM).run(warm_start=True, **FAST_OPTIONS)
    before = program.read_output_files()
    with pytest.raises(InputError, match="--recipe paper"):
        program.run(warm_start=True, recipe="paper")
    program.edit_model('"b": (b', '"c": (b')
    with pytest.raises(InputError, match="the inputs a, b, and model has a, c: omit --warm-start"):
        program.run(warm_start=True)
    assert program.observer.executed_stages == []
    assert program.read_output_files() == before


def test_time_limit_is_remembered_and_a_change_retrains(program, run_cli):
    arguments = ["train", program.model, "-o", program.output_directory]
    status, text = run_cli(*arguments, "--time-limit", "1e-9")
    assert status == 0 and "stopped at the time limit" in text and "--time-limit changed" in text
    program.run("train")
    assert program.observer.executed_stages == []
    assert "--time-limit 1e-09" in program.observer.notes[0]
    for value in ("0", "-1", "nan", "inf"):
        status, text = run_cli(*arguments, "--time-limit", value)
        assert status == 2 and "limit must be" in text


class StoppingObserver:
    """Interrupts `sample` before it solves its first shard."""

    def __init__(self):
        self.notes = []
        self.note, self.started = self.notes.append, lambda stage: None

    def progress(self, task, done, total):
        if task == "calibrating":
            raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("source", "expected_fraction"),
    [
        (PROGRAM, None),
        (PROGRAM.replace("x <= 1", "[x <= 1, x >= 5 * b]"), 0.8),
        # One step changes the rate by up to 0.56 rad/s, so only |rate| < 0.7 is feasible.
        (PENDULUM.replace("region=(-0.5, 0.5)", "region=(-3, 3), limits=(-0.15, 0.15)"), 0.76),
    ],
    ids=["feasible", "program", "mpc"],
)
def test_mostly_infeasible_region_is_reported_before_sampling(tmp_path, source, expected_fraction):
    from mpc2c import run

    project, observer = create_project(tmp_path, source), StoppingObserver()
    with pytest.raises(KeyboardInterrupt):
        run(project.model, project.output_directory, until="sample", observer=observer)
    if expected_fraction is None:
        assert observer.notes == []
    else:
        (note,) = observer.notes
        assert "% of the region is infeasible" in note and "Narrow the regions" in note
        assert int(note.split()[1].rstrip("%")) / 100 == pytest.approx(expected_fraction, abs=0.15)
