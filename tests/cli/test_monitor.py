"""`mpc2c monitor`, over a pseudo-terminal, against the ESP32 port on a fake SDK."""

from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import pytest

from mpc2c.cli import monitoring
from mpc2c.cli.commands import monitor_rig
from mpc2c.errors import CheckError, InputError
from mpc2c.files import ASSET_ROOT
from mpc2c.link.live import CsvRecorder, LiveRig
from mpc2c.link.session import WrongFirmwareError
from mpc2c.rig.simulation import start_realtime_simulation
from mpc2c.sampling.logs import read_log
from mpc2c.target.connect import connect
from support.esp32 import FakeEsp32, PlantHarness, compile_port, serve_on_pty
from support.rigs import DT, build_arm, compile_stage, connect_native, get_stage
from support.shipped import get_swingup
from support.targets import write_project


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    directory = tmp_path_factory.mktemp("esp32")
    return compile_port(
        write_project(directory, get_stage().quantized_network, **get_stage().project_options)
    )


@pytest.fixture
def harness(library, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return PlantHarness(FakeEsp32(library), get_stage().mpc, get_stage().rig)


def run_monitor(harness, **options):
    with serve_on_pty(harness) as port:
        monitor_rig(port=port, **options)


def test_armed_run_is_recorded_as_training_data_and_stopped(harness, tmp_path, capsys):
    run_monitor(harness, arm=True, follow="goal=0.05", seconds=1.5)
    log = read_log(next(tmp_path.glob("monitor-*.csv")), get_stage().mpc)
    assert len(log.inputs) >= 1.4 / DT
    assert log.inputs[-1, [0, 2, 4]] == pytest.approx([0.05, 1, 0.05], abs=3e-3)
    np.testing.assert_allclose(log.outputs, get_stage().quantized_network(log.inputs), atol=1e-3)
    assert not harness.get_controls().any()
    assert "running  position" in capsys.readouterr().out


def test_unarmed_run_records_only_comment_rows(harness, tmp_path):
    run_monitor(harness, csv=tmp_path / "log.csv", seconds=0.2)
    header, *rows = (tmp_path / "log.csv").read_text().splitlines()
    assert header == "time_s,position,speed,angle,spin,goal,force,twist,status"
    assert len(rows) >= 20 and all(row.startswith("# ") and row.endswith(",off") for row in rows)
    assert harness["position"] == -0.15


def test_fault_ends_armed_run_with_its_name(harness):
    harness.disconnected_pins.add(19)
    with pytest.raises(CheckError, match="frozen_encoder"):
        run_monitor(harness, arm=True)


def test_latched_fault_requires_clear_option(harness, tmp_path):
    harness.board.boot(reset_reason=6)
    with pytest.raises(CheckError, match=r"watchdog.*--clear"):
        run_monitor(harness, arm=True)
    assert harness["position"] == -0.15
    run_monitor(harness, arm=True, clear=True, seconds=0.2)
    assert harness["position"] > -0.15


def test_ctrl_c_stops_motors_and_keeps_recorded_rows(harness, tmp_path, monkeypatch):
    def write_then_interrupt(self, records, write_records=CsvRecorder.write_records):
        write_records(self, records)
        if self.row_count > 20:
            raise KeyboardInterrupt

    monkeypatch.setattr(CsvRecorder, "write_records", write_then_interrupt)
    run_monitor(harness, arm=True, csv=tmp_path / "log.csv")
    assert not harness.get_controls().any() and len(
        read_log(tmp_path / "log.csv", get_stage().mpc).inputs
    )


def test_check_motors_option(harness, capsys):
    run_monitor(harness, check_motors=True)
    assert "Every direction agrees" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"follow": "goal=9"}, "goal must be from -0.2 to 0.2"),
        ({"follow": "goal=nan"}, "goal must be from"),
        ({"follow": "gaol=0"}, "no other: goal"),
        ({"follow": "goal"}, "NAME=NUMBER"),
        ({"follow": "goal=0,goal=0.1"}, "twice"),
        ({"check_motors": True}, "second command"),
    ],
)
def test_invalid_options_do_not_arm(harness, options, message):
    with pytest.raises(InputError, match=message):
        run_monitor(harness, arm=True, **options)
    assert harness["position"] == -0.15


def test_reference_outside_region_is_rejected(tmp_path):
    with connect_native(tmp_path, build_arm(1, load=0, stiffness=2)) as session:
        session.start_simulation()
        rig = LiveRig(session)
    assert rig.reference_row({"goal": -2})[2] * rig.description.inputs[2].step == pytest.approx(-2)
    with pytest.raises(InputError, match="goal must be from -2 to 2, not 2"):
        rig.reference_row({"goal": 2.1})


@pytest.mark.parametrize(
    ("old", "new"),
    [("dead_zone=0.2", "dead_zone=0.2, reverse=True"), ('"wheel"', '"disc"'), ("", "")],
)
def test_board_with_outdated_rig_is_rejected(tmp_path, old, new):
    quantized_network, mpc, rig = get_swingup()
    library = compile_port(
        write_project(tmp_path / "firmware", quantized_network, mpc=mpc, rig=rig)
    )
    text = (ASSET_ROOT / "models/swingup.py").read_text().replace(old, new)
    (tmp_path / "mine.py").write_text(text.replace("x.wheel", "x.disc") if "disc" in new else text)
    stale = pytest.raises(WrongFirmwareError, match="Run: mpc2c flash") if old else nullcontext()
    with patch.object(monitoring.Result, "load") as load, stale:
        load.return_value.controller = quantized_network
        options = {"output": tmp_path, "csv": tmp_path / "log.csv", "seconds": 0}
        run_monitor(
            PlantHarness(FakeEsp32(library), mpc, rig), model=str(tmp_path / "mine.py"), **options
        )


def test_existing_csv_is_not_overwritten(harness, tmp_path):
    (tmp_path / "log.csv").write_text("keep")
    with pytest.raises(InputError, match="already exists"):
        run_monitor(harness, arm=True, csv=tmp_path / "log.csv")
    assert (tmp_path / "log.csv").read_text() == "keep"


def test_simulated_rig_runs_on_emulator(tmp_path_factory, tmp_path):
    with connect("emulator", compile_stage(tmp_path_factory, "emulator")) as session:
        rig = start_realtime_simulation(session, get_stage().mpc, get_stage().rig)
        monitoring.record_telemetry(rig, tmp_path / "log.csv", True, {}, 1.2)
    log = read_log(tmp_path / "log.csv", get_stage().mpc)
    assert log.inputs[-1, [0, 2]] == pytest.approx([0.1, 1], abs=0.01) and rig.dropped_count == 0
