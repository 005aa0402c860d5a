"""The ESP32 port's sensor drivers, hooks and brake pins, on a fake SDK with fake chips."""

import ctypes
from math import cos, sin, tau

import pytest

from mpc2c.link.live import LiveRig
from mpc2c.link.protocol import DriveState, Fault
from mpc2c.link.session import Session
from support.esp32 import FakeEsp32, compile_port
from support.rigs import DT
from support.sensor_bench import ADC_PIN, BRAKE_PIN, ENABLE_PIN, PWM_PIN, build_bench_rig, get_bench
from support.targets import write_project

EXPECTED_INPUTS = [2.5 - tau / 4, 0, 1.5, 0.5, 100, 9.80665 / 2, 0.5]


def compile_bench(directory, rig):
    network, mpc, _ = get_bench()
    return compile_port(write_project(directory, network, mpc=mpc, rig=rig))


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return compile_bench(tmp_path_factory.mktemp("bench"), get_bench().rig)


def get_array(board, name, c_type, length):
    return (c_type * length).in_dll(board.chip, f"sdk_{name}")


def open_bench(board):
    """Give the sensors the values of EXPECTED_INPUTS."""
    get_array(board, "acceleration_g", ctypes.c_double, 3)[:] = -sin(0.5), 0.5, cos(0.5)
    get_array(board, "rate_deg_s", ctypes.c_double, 3)[:] = 7, -100, 9
    get_array(board, "adc_counts", ctypes.c_int, 40)[ADC_PIN] = 1500
    board.set("raw_angle", 1024)
    board.set("hook_count", 250)
    return LiveRig(Session(board), lambda: board.advance_time(DT))


@pytest.fixture
def board(library):
    return FakeEsp32(library)


@pytest.fixture
def armed_rig(board):
    rig = open_bench(board)
    assert rig.wait_for_record(rig.arm())["drive"] == DriveState.RUNNING
    assert get_stop_pin_levels(board) == (1, 1) and board.get_duty(PWM_PIN) < 1
    return rig


def get_stop_pin_levels(board):
    return board.get_duty(BRAKE_PIN), board.get_duty(ENABLE_PIN)


def assert_inputs_are_read(rig):
    record = rig.wait_for_record()
    assert record["fault"] == Fault.NONE
    assert rig.physical(record)[:7] == pytest.approx(EXPECTED_INPUTS, rel=1e-3, abs=1e-3)


def test_sensors_are_configured_and_read_from_the_first_step(board):
    assert_inputs_are_read(open_bench(board))
    mpu6050, as5600 = (get_array(board, n, ctypes.c_uint8, 256) for n in ("mpu6050", "as5600"))
    assert (mpu6050[0x19:0x1D], mpu6050[0x6B]) == ([0, 2, 0x10, 0x10], 1)
    assert as5600[0x07:0x09] == [0xC3, 0x20]
    assert board.get_duty_range(BRAKE_PIN) == board.get_duty_range(ENABLE_PIN) == (0, 0)


def test_second_bus_recovers_a_sensor_that_was_missing_at_boot(tmp_path):
    board = FakeEsp32(compile_bench(tmp_path, build_bench_rig(encoder={"pins": (18, 19)})))
    rig = open_bench(board)
    assert rig.wait_for_record()["fault"] == Fault.SENSOR_READ_FAILED
    board.set("as5600_sda", 18)
    board.advance_time(0.1)
    rig.clear_fault()
    assert_inputs_are_read(rig)


def test_custom_actuator_receives_signed_duty(board, armed_rig):
    duties = get_array(board, "hook_duties", ctypes.c_int, 2)
    assert duties[:] == [0, pytest.approx(0.2 * 1.5 * 2048, abs=1)]  # reversed
    armed_rig.wait_for_record(armed_rig.stop())
    assert duties[:] == [0, 0] and get_stop_pin_levels(board) == (0, 0)


@pytest.mark.parametrize(
    ("setting", "value", "fault"),
    [
        ("bus_stalled", 1, Fault.SENSOR_TIMEOUT),
        ("hook_delay_us", 3_000, Fault.SENSOR_TIMEOUT),
        ("unplugged_address", 0x68, Fault.SENSOR_READ_FAILED),
        ("unplugged_address", 0x36, Fault.SENSOR_READ_FAILED),
        ("hook_fails", 1, Fault.SENSOR_READ_FAILED),
        ("magnet_lost", 1, Fault.MAGNET_LOST),
    ],
)
def test_sensor_fault_stops_motors_and_delays_no_step(board, armed_rig, setting, value, fault):
    board.set(setting, value)
    for _ in range(30):
        (record,) = armed_rig.poll()
        assert record["fault"] == fault
        assert get_stop_pin_levels(board) == (0, 0) and board.get_duty(PWM_PIN) == 1
    board.set(setting, 0)
    board.advance_time(2)
    armed_rig.clear_fault()
    assert_inputs_are_read(armed_rig)
    assert not board.get("watchdog_expired")


def test_mpu6050_that_lost_power_is_a_fault_and_is_configured_again(board, armed_rig):
    board.chip.sdk_reset_mpu6050()
    assert armed_rig.wait_for_record()["fault"] == Fault.SENSOR_READ_FAILED
    board.advance_time(0.5)
    armed_rig.clear_fault()
    assert_inputs_are_read(armed_rig)


def test_crash_applies_brake_and_disables_custom_actuator(board, armed_rig):
    board.chip.sdk_crash()
    assert get_stop_pin_levels(board) == (0, 0)


def test_hung_task_applies_brake_and_disables_custom_actuator(board, armed_rig):
    board.set("task_starved", 1)
    board.advance_time(2 * DT)
    assert get_stop_pin_levels(board) == (0, 0)
