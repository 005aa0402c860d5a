"""The committed swing-up firmware, and its endurance run for tests and benchmarks."""

import shutil
from functools import cache

import numpy as np

from mpc2c.files import ASSET_ROOT
from mpc2c.integer.network import IntegerNetwork
from mpc2c.link.protocol import COUNTER_LIMIT
from mpc2c.problem.load import load_model
from mpc2c.rig.simulation import SimulatedRig
from mpc2c.signals import wrap_angle
from mpc2c.target.build import compile_project
from support.rigs import RigCase

INITIAL_TURNS = 7
ZERO_ERROR_COUNTS = 10


@cache
def get_swingup():
    model = load_model("swingup")
    quantized_network = IntegerNetwork.from_json(
        (ASSET_ROOT / "firmware/generated/integer.json").read_text()
    )
    return RigCase(quantized_network, model.problem, model.rig)


def build_clone(directory, target, sanitize=False):
    """Build the repository's committed files, without regenerating any."""
    shutil.copytree(ASSET_ROOT / "firmware", directory / "firmware")
    shutil.copy(ASSET_ROOT / "platformio.ini", directory)
    return compile_project(directory, target, sanitize=sanitize).program


def run_swingup(session, seconds):
    """Swing up from raw counts. Return the angle errors, the wrap count and the last record.

    The pendulum and wheel are first turned until their counters are about to wrap. A small zero
    offset, as on any real rig, keeps the wheel turning and its counter wrapping.
    """
    _, mpc, rig = get_swingup()
    simulation = SimulatedRig(session, mpc, rig)
    simulation.move_to(np.array([2 * np.pi * INITIAL_TURNS, 0, 0]))
    while simulation.counters[1] < COUNTER_LIMIT - 100:
        simulation.counters[1] += 50
        simulation.step_firmware()
    simulation.counters[0] += ZERO_ERROR_COUNTS
    simulation.move_to(simulation.point)
    assert simulation.wrap_count == 0
    simulation.step_plant(simulation.press_button())
    angles = []
    for _ in range(round(seconds / mpc.dt)):
        record = simulation.step()
        angles.append(wrap_angle(simulation.point[0] - np.pi))
    return np.array(angles), simulation.wrap_count, record
