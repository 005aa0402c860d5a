"""The decoding of raw registers and its faults, on the native target and the emulator."""

from math import atan2, radians, tau

import numpy as np
import pytest

from mpc2c.hil.closed_loop import run_with_encoder_feedback
from mpc2c.link.protocol import AlarmFlag, CommandFlag, DriveState, Fault
from mpc2c.link.session import Session
from mpc2c.loop.criteria import estimate_convergence_criteria
from mpc2c.rig.simulation import SimulatedRig
from mpc2c.signals import wrap_angle
from mpc2c.target.build import compile_project
from support.sensor_bench import get_bench
from support.targets import compile_native, open_target_port, write_project

SANITIZER_FLAGS = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
IMU_STATUS, IMU_DATA, ADC_STATUS, ADC_DATA = 0, 1, 5, 6
HOOK_STATUS, HOOK_DATA, AS5600_STATUS, AS5600_DATA = 7, 8, 9, 10


@pytest.fixture(scope="module", params=["native", "emulator"])
def session(request, tmp_path_factory):
    directory, bench = tmp_path_factory.mktemp("bench"), get_bench()
    write_project(directory, bench.quantized_network, **bench.project_options)
    if request.param == "native":
        program = compile_native(directory, *SANITIZER_FLAGS)
    else:
        program = compile_project(directory, request.param).program
    with open_target_port(request.param, program) as serial_port:
        yield Session(serial_port)


@pytest.fixture
def simulation(session):
    return SimulatedRig(session, get_bench().mpc, get_bench().rig)


def decode_registers(simulation, imu=(0,) * 7, adc=2000, hook=100, raw_angle=1630):
    """Send registers that are packed here as the datasheets say, and return inputs by name."""
    burst = b"\x01" + np.array(imu, ">i2").tobytes() + b"\0"
    angle = int.from_bytes(b"\x20" + raw_angle.to_bytes(2), "little")
    registers = [0, *np.frombuffer(burst, "<i4"), 0, adc, 0, hook, 0, angle]
    record = simulation.step_firmware(registers=np.array(registers))
    assert record["fault"] == Fault.NONE
    values = record["inputs"] * get_bench().quantized_network.input_steps
    return dict(zip(get_bench().mpc.plant.states, values, strict=True))


def test_registers_are_scaled_to_the_units_of_the_model(simulation):
    imu = (-2048, 4096, 3547, -3920, 11, -3280, 13)
    values = decode_registers(simulation, imu, adc=1500, hook=-250, raw_angle=1024)
    expected = {"angle": 2.5 - tau / 4, "rate": 0, "heat": -3.5, "tilt": radians(30)}
    expected |= {"spin": 100, "push": 9.80665, "level": 0.5}
    assert values == pytest.approx(expected, rel=3e-4)


def test_tilt_is_atan2_in_every_quadrant_and_at_the_extremes(simulation):
    extremes = [(x, z) for x in (-32768, 0, 32767) for z in (-32768, 0, 32767) if x or z]
    for x, z in [*extremes, *np.random.default_rng(0).integers(-9000, 9000, (100, 2))]:
        tilt = decode_registers(simulation, (x, 0, z, 0, 0, 0, 0))["tilt"]
        assert abs(wrap_angle(tilt - atan2(-x, z))) < 2e-5


def test_as5600_starts_in_the_revolution_nearest_to_the_region(simulation):
    assert decode_registers(simulation, raw_angle=4000)["angle"] == pytest.approx(
        2.5 + tau * 96 / 4096, abs=1e-3
    )


@pytest.mark.parametrize("counts_per_step", [700, -700])
def test_as5600_counts_whole_turns(simulation, counts_per_step):
    for step in range(60):  # The firmware's own counter wraps too.
        count = 1630 + step * counts_per_step
        values = decode_registers(simulation, raw_angle=count % 4096)
        assert values["angle"] == pytest.approx(2.5 - tau * count / 4096, abs=1e-3)
    assert values["rate"] == pytest.approx(-tau * counts_per_step / 4096 / 0.01, rel=1e-3)


@pytest.mark.parametrize(
    ("index", "word", "alarms", "fault"),
    [
        (IMU_STATUS, 0, AlarmFlag.SENSOR_TIMEOUT, Fault.SENSOR_TIMEOUT),
        (IMU_STATUS, 1, 0, Fault.SENSOR_READ_FAILED),
        (IMU_DATA, 0, 0, Fault.SENSOR_READ_FAILED),
        (ADC_STATUS, 1, 0, Fault.SENSOR_READ_FAILED),
        (HOOK_STATUS, 1, 0, Fault.SENSOR_READ_FAILED),
        (AS5600_STATUS, 1, 0, Fault.SENSOR_READ_FAILED),
        (AS5600_DATA, 0x10, 0, Fault.MAGNET_LOST),
        (ADC_DATA, 0, 0, Fault.SENSOR_OUT_OF_RANGE),
        (ADC_DATA, 4095, 0, Fault.SENSOR_OUT_OF_RANGE),
        (HOOK_DATA, 1001, 0, Fault.SENSOR_OUT_OF_RANGE),
    ],
)
def test_sensor_fault_stops_motors_in_same_step(session, simulation, index, word, alarms, fault):
    simulation.move_to(np.array([1, 0, 2, 0.5, 90, 3, 0.25]))
    before = simulation.press_button()
    assert before["drive"] == DriveState.RUNNING and before["direction"].all()
    registers = simulation.read_registers()
    registers[index] = word
    record = simulation.step_firmware(alarms=alarms, registers=registers)
    assert (record["fault"], record["drive"]) == (fault, DriveState.OFF)
    assert not record["direction"].any() and list(record["duty"]) == [2048, 0]
    assert (np.delete(record["inputs"] == before["inputs"], 1)).all()  # all but the observer's

    session.send_command(CommandFlag.ARM)
    assert simulation.step_firmware()["drive"] == DriveState.OFF
    session.send_command(CommandFlag.CLEAR | CommandFlag.ARM)
    assert simulation.step_firmware(alarms=alarms, registers=registers)["fault"] == fault
    session.send_command(CommandFlag.CLEAR | CommandFlag.ARM)
    assert simulation.step_firmware()["drive"] == DriveState.RUNNING


def test_idle_rig_reports_a_failed_read_but_may_leave_a_sensor_range(simulation):
    registers = simulation.read_registers()
    registers[ADC_DATA] = 0
    assert simulation.step_firmware(registers=registers)["fault"] == Fault.NONE
    registers[AS5600_STATUS] = 1
    assert simulation.step_firmware(registers=registers)["fault"] == Fault.SENSOR_READ_FAILED


def test_simulated_sensors_report_the_true_state(simulation):
    point = np.array([-1.5, 0, 4, -2.5, -700, 12, -0.75])
    simulation.move_to(point)
    values = simulation.step_firmware()["inputs"] * get_bench().quantized_network.input_steps
    assert values == pytest.approx(point, rel=1e-3, abs=2e-3)


def test_closed_loop_settles_from_raw_registers(session):
    network, mpc, rig = get_bench()
    result = run_with_encoder_feedback(session, estimate_convergence_criteria(mpc), network, rig)
    assert result.reasons == [] and result.metrics["rig"]["held"]
