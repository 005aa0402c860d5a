"""Small models, and fixtures that give each test its own copy of a completed run."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

import mpc2c
from mpc2c.pipeline.observer import Observer

# The solution is x = min(gain * a + b, 1), which one clipped gain gives exactly.
PROGRAM = """\
import casadi as ca
from mpc2c import Program

GAIN = 2.0
opti = ca.Opti()
x, a, b = opti.variable(), opti.parameter(), opti.parameter()
opti.minimize((x - GAIN * a - b) ** 2)
opti.subject_to(x <= 1)
problem = Program(opti, inputs={"a": (a, (-1, 1)), "b": (b, (0, 1))}, outputs={"x": x})
"""
# Its solution is V-shaped, so a clipped linear gain fails validation.
NONLINEAR_PROGRAM = PROGRAM.replace("GAIN * a - b", "ca.sqrt((GAIN * a + b) ** 2 + 0.1)")

PENDULUM = """\
from casadi import sin
from mpc2c import MPC, Input, Plant, State

def dynamics(x, u):
    return {"angle": x.rate, "rate": 32.7 * sin(x.angle) + 55.6 * u.torque}

plant = Plant(
    dynamics,
    states={
        "angle": State("rad", region=(-0.1, 0.1)),
        "rate": State("rad/s", region=(-0.5, 0.5)),
    },
    inputs={"torque": Input("N m", limits=(-0.5, 0.5))},
)
problem = MPC(
    plant, dt=0.02, horizon=15,
    cost=lambda x, u: 10 * x.angle**2 + 0.1 * x.rate**2 + u.torque**2,
    terminal_cost=lambda x: 200 * x.angle**2,
)
"""
FAST_OPTIONS = {"samples": 2_500, "hidden": (), "target": "native"}


class RecordingObserver(Observer):
    def __init__(self):
        self.executed_stages, self.notes = [], []

    def started(self, stage):
        self.executed_stages.append(stage)

    def note(self, text):
        self.notes.append(text)


@dataclass
class Project:
    """A model file and its run directory."""

    root: Path

    @property
    def model(self):
        return self.root / "model.py"

    @property
    def output_directory(self):
        return self.root / "out"

    def run(self, until="run", **options):
        self.observer = RecordingObserver()
        return mpc2c.run(
            self.model, self.output_directory, until=until, observer=self.observer, **options
        )

    def edit_model(self, old, new):
        assert old in self.model.read_text()
        self.model.write_text(self.model.read_text().replace(old, new))

    def read_output_files(self):
        return read_tree(self.output_directory)


def read_tree(root):
    """Return the content of every file under `root`, by relative path."""
    paths = (path for path in root.rglob("*") if path.is_file())
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}


def create_project(root, source):
    root.mkdir(exist_ok=True)
    (root / "model.py").write_text(source, encoding="utf-8")
    return Project(root)


_COMPLETED_PROJECTS = {}


def get_completed_project(tmp_path_factory, source, until):
    """Run `source` once in each process. Callers must not modify the project."""
    if (source, until) not in _COMPLETED_PROJECTS:
        project = create_project(tmp_path_factory.mktemp("completed"), source)
        project.result = project.run(until, **FAST_OPTIONS)
        _COMPLETED_PROJECTS[source, until] = project
    return _COMPLETED_PROJECTS[source, until]


def copy_project(project, root):
    return Project(shutil.copytree(project.root, root / project.root.name))


@pytest.fixture
def program(tmp_path_factory, tmp_path):
    return copy_project(get_completed_project(tmp_path_factory, PROGRAM, "run"), tmp_path)


@pytest.fixture
def failed_program(tmp_path_factory, tmp_path):
    return copy_project(
        get_completed_project(tmp_path_factory, NONLINEAR_PROGRAM, "export"), tmp_path
    )


@pytest.fixture
def pendulum(tmp_path_factory, tmp_path):
    return copy_project(get_completed_project(tmp_path_factory, PENDULUM, "run"), tmp_path)


@pytest.fixture
def format1_run(tmp_path):
    """A passed run of `PENDULUM` by release 0.1.0, without `samples/` and `firmware/.pio/`."""
    archive = Path(__file__).parents[1] / "pipeline/data/format1-run.tar.xz"
    shutil.unpack_archive(archive, tmp_path / "format1")
    return Project(tmp_path / "format1")
