"""The committed swing-up firmware is up to date, builds from a clone and swings up."""

import runpy
from dataclasses import replace

import numpy as np
import pytest

from mpc2c.files import ASSET_ROOT
from mpc2c.hil.timing import measure_timing
from mpc2c.hil.verify import verify
from mpc2c.link.live import LiveRig
from mpc2c.link.protocol import DriveState, Fault
from mpc2c.link.session import Session
from mpc2c.network.onnx_read import read_onnx
from mpc2c.rig.motor_check import check_motors
from mpc2c.signals import get_bounds, wrap_angle
from mpc2c.target.connect import connect
from support.esp32 import FakeEsp32, PlantHarness, compile_port
from support.shipped import build_clone, get_swingup, run_swingup
from support.targets import write_project

STALE_MESSAGE = "run `python firmware/regenerate.py`"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    directory = tmp_path_factory.mktemp("swingup")
    return compile_port(
        write_project(directory, get_swingup().quantized_network, **get_swingup().project_options)
    )


def test_committed_sources_match_generator():
    generated = runpy.run_path(ASSET_ROOT / "firmware" / "regenerate.py")["generate_files"](
        get_swingup().quantized_network
    )
    paths = (path for path in (ASSET_ROOT / "firmware" / "generated").rglob("*") if path.is_file())
    committed = {path.relative_to(ASSET_ROOT).as_posix(): path.read_text() for path in paths}
    assert [p for p in generated | committed if generated.get(p) != committed.get(p)] == [], (
        STALE_MESSAGE
    )


def test_committed_integer_network_matches_onnx_model():
    """Within a tolerance, since another processor may round a weight differently."""
    network = read_onnx(ASSET_ROOT / "models" / "swingup.onnx")
    points = np.random.default_rng(0).uniform(*get_bounds(get_swingup().mpc.inputs), (5_000, 3))
    error = (get_swingup().quantized_network(points) - network(points)) / np.ptp(
        get_bounds(network.outputs)
    )
    assert (
        np.sqrt(np.mean(error**2)) < 0.002
        and network.inputs == get_swingup().quantized_network.inputs
    ), STALE_MESSAGE


def test_clone_swings_up_from_raw_counts_on_emulator(tmp_path):
    build_clone(tmp_path, "emulator")
    with connect("emulator", tmp_path, get_swingup().quantized_network) as session:
        assert verify(session, get_swingup().quantized_network).passed
        assert (
            measure_timing(session, get_swingup().quantized_network).metrics["instructions"]
            <= 1_000
        )
        angles, wrap_count, last = run_swingup(session, 30)
    assert (
        abs(angles[250:]).max() < 0.05 and wrap_count >= 1 and last["drive"] == DriveState.RUNNING
    )


def test_esp32_port_swings_up_without_host(library):
    harness = PlantHarness(FakeEsp32(library), get_swingup().mpc, get_swingup().rig)
    harness.press_button()
    harness.run(6)
    assert abs(wrap_angle(harness["angle"] - np.pi)) < 0.02


@pytest.mark.parametrize(
    ("crossed", "message"),
    [
        ((), None),
        ((0,), "encoder of rate"),
        ((1,), "encoder of wheel"),
        ((0, 1), "motor of torque"),
    ],
)
def test_direction_check_detects_swapped_encoder_phases(library, crossed, message):
    _, mpc, rig = get_swingup()
    encoders = [replace(e, reverse=i in crossed) for i, e in enumerate(rig.encoders)]
    harness = PlantHarness(FakeEsp32(library), mpc, replace(rig, encoders=encoders))
    reasons = check_motors(LiveRig(Session(harness.board), lambda: harness.run(mpc.dt))).failures
    assert [message in reason for reason in reasons] == [True] * bool(message)


@pytest.mark.parametrize("pin", [18, 19, 32])
@pytest.mark.parametrize("after_s", [0.2, 0.5, 0.9, 6])
def test_disconnected_encoder_phase_stops_motor(library, pin, after_s):
    harness = PlantHarness(FakeEsp32(library), get_swingup().mpc, get_swingup().rig)
    harness.press_button()
    harness.run(after_s)
    harness.disconnected_pins.add(pin)
    harness.point[1] += 1  # Without a disturbance, it can balance with no wheel encoder.
    harness.run(5)
    assert harness.board.get_duty(25) == 0
    rig = LiveRig(Session(harness.board), lambda: harness.run(0.02))
    assert rig.poll()[-1]["fault"] == Fault.FROZEN_ENCODER


def test_encoder_zero_offset_is_not_a_fault(library):
    harness = PlantHarness(FakeEsp32(library), get_swingup().mpc, get_swingup().rig)
    harness.point[0] = 0.05
    harness.press_button()
    harness.run(20)
    assert abs(wrap_angle(harness["angle"] - np.pi)) < 0.02 and abs(harness["wheel"]) > 1
    assert harness.board.get_duty(2) == 1
