"""The ESP32 port's own logic, from encoder edges to pin levels, on a fake SDK."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest

from mpc2c import Motor
from mpc2c.hil.closed_loop import run_with_encoder_feedback
from mpc2c.hil.timing import measure_timing
from mpc2c.hil.verify import verify
from mpc2c.link.channel import LinkError
from mpc2c.link.live import LiveRig
from mpc2c.link.protocol import BAUD_RATE, CommandFlag, DriveState, Fault
from mpc2c.link.session import Session
from mpc2c.loop.criteria import estimate_convergence_criteria
from mpc2c.rig.motor_check import check_motors
from mpc2c.target.esp32 import MAX_COUNTS_PER_SECOND
from support.esp32 import FakeEsp32, PlantHarness, compile_port
from support.rigs import DT, build_stage_rig, get_stage
from support.targets import write_project

IDLE_PWM_LEVELS = {25: 0, 32: 1, 33: 1}
TASK_WATCHDOG = 6
OTHER_WATCHDOG = 7


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    directory = tmp_path_factory.mktemp("esp32")
    return compile_port(
        write_project(directory, get_stage().quantized_network, **get_stage().project_options)
    )


@pytest.fixture
def harness(library):
    return PlantHarness(FakeEsp32(library), get_stage().mpc, get_stage().rig)


@pytest.fixture
def armed_harness(harness):
    harness.press_button(0.11)
    assert not are_motors_idle(harness.board)
    return harness


def are_motors_idle(board):
    return all(board.get_duty(pin) == level for pin, level in IDLE_PWM_LEVELS.items())


def were_motors_always_idle(board):
    return all(
        board.get_duty_range(pin) == (level, level) for pin, level in IDLE_PWM_LEVELS.items()
    )


def open_live_rig(harness):
    return LiveRig(Session(harness.board), lambda: harness.run(DT))


def read_fault(harness):
    return open_live_rig(harness).poll()[-1]["fault"]


def test_motor_pins_stay_idle_until_armed(harness):
    harness.run(1.5)
    assert were_motors_always_idle(harness.board)
    assert not harness.board.get("watchdog_expired") and harness.board.get("baud") == BAUD_RATE


def test_button_arms_and_stops_rig_without_host(armed_harness):
    armed_harness.run(2)
    assert (armed_harness["position"], armed_harness["angle"]) == pytest.approx((0.1, 1), abs=3e-3)
    assert armed_harness.board.get_duty(2) == 1
    armed_harness.press_button(DT)
    assert are_motors_idle(armed_harness.board) and armed_harness.board.get_duty(2) == 0


@pytest.mark.parametrize("sign", [1, -1])
def test_position_is_continuous_across_hardware_counter_wraps(harness, sign):
    rig = open_live_rig(harness)
    for count in range(0, sign * 80_000, sign * 9_001):
        harness.turn_encoder((34, 35), count)
        harness.board.advance_time(DT)
    harness.travel[34, 35] = count * 0.04 / 2000
    assert rig.physical(rig.poll()[-1])[0] == pytest.approx(
        -0.15 + harness.travel[34, 35], abs=1e-4
    )


def test_bridge_with_one_direction_pin(tmp_path):
    rig = build_stage_rig(
        motors=[Motor("force", pwm=25, direction=26), get_stage().rig.motors[0]], led=None
    )
    library = compile_port(
        write_project(tmp_path, get_stage().quantized_network, mpc=get_stage().mpc, rig=rig)
    )
    harness = PlantHarness(FakeEsp32(library), get_stage().mpc, rig)
    harness.press_button()
    harness.run(2)
    assert harness["position"] == pytest.approx(0.1, abs=1e-3)


@pytest.mark.parametrize(
    ("wiring", "pins"),
    [
        ({"pwm": 25, "direction": 26}, [25, 26]),
        ({"pwm": 25, "direction": 26, "inverted": True}, [25, 26]),
        ({"pwm": 25, "direction": (26, 27)}, [25, 26, 27]),
        ({"pwm": (25, 26)}, [25, 26]),
    ],
    ids=str,
)
def test_direction_change_never_applies_previous_duty_in_new_direction(tmp_path, wiring, pins):
    motor = Motor("force", frequency=500, **wiring)
    rig = build_stage_rig(motors=[motor, get_stage().rig.motors[0]])
    project = write_project(tmp_path, get_stage().quantized_network, mpc=get_stage().mpc, rig=rig)
    board = FakeEsp32(compile_port(project))
    session = Session(board)
    previous_force = 0
    for force in (1.8, -0.2, -1.8, 0.2, 1.8, 0, -1):
        before = [board.get_duty(pin) for pin in pins]
        delay_before_us = board.get("total_delay_us")
        session.send_command(
            CommandFlag.JOG,
            outputs=[round(force / get_stage().quantized_network.output_steps[0]), 0],
        )
        board.take_trace()
        board.advance_time(DT)
        after = [board.get_duty(pin) for pin in pins]
        duties = [abs(board.get_duty(pin) - motor.inverted) for pin in motor.pwm_pins]
        assert sum(duties) == pytest.approx(abs(force) / 2, abs=1e-3)

        trace = board.take_trace()
        is_idle = (trace[:, motor.pwm_pins] == motor.inverted).all(axis=1)
        assert all(row in (before, after) for row in trace[~is_idle][:, pins].tolist())
        delay_us = board.get("total_delay_us") - delay_before_us
        expected_delay_us = 0 if np.sign(force) == np.sign(previous_force) else 2_000
        assert delay_us == pytest.approx(expected_delay_us, rel=0.05)
        previous_force = force


def test_glitch_filter_passes_maximum_count_rate_at_40_percent_duty_cycle(harness):
    shortest_pulse_s = 0.4 * 4 / MAX_COUNTS_PER_SECOND
    assert 0 < harness.board.get("filter_ticks") <= round(shortest_pulse_s * 80e6)


@pytest.mark.parametrize(
    ("rom_reset_reason", "expected_fault"),
    [(0x10, 0), (0x09, Fault.WATCHDOG), (0x0B, Fault.WATCHDOG), (0x0D, Fault.WATCHDOG)],
)
def test_only_boot_time_watchdog_reset_is_ignored(library, rom_reset_reason, expected_fault):
    board = FakeEsp32(library, OTHER_WATCHDOG, rom_reset_reason)
    assert read_fault(PlantHarness(board, get_stage().mpc, get_stage().rig)) == expected_fault


def test_firmware_without_rig_drives_no_pin(tmp_path):
    board = FakeEsp32(compile_port(write_project(tmp_path, get_stage().quantized_network)))
    session = Session(board)
    assert verify(session, get_stage().quantized_network, 200).passed
    with pytest.raises(LinkError, match="no rig"):
        session.start_simulation()
    board.chip.sdk_crash()
    assert board.get("outputs", ctypes.c_uint64) == 0


def test_hil_drives_no_pin(harness):
    session = Session(harness.board)
    assert run_with_encoder_feedback(
        session,
        estimate_convergence_criteria(get_stage().mpc),
        get_stage().quantized_network,
        get_stage().rig,
    ).passed
    harness.run(0.1)
    assert were_motors_always_idle(harness.board)


def test_timing_reports_cycles_and_microseconds(harness):
    metrics = measure_timing(Session(harness.board), get_stage().quantized_network, 50).metrics
    assert "instructions" not in metrics
    assert (metrics["timing"]["unit"], metrics["timing"]["max"]) == ("cycles", 600)
    assert metrics["timing"]["microseconds"]["mean"] == 2.5


def test_running_rig_rejects_evaluate_requests(armed_harness):
    with pytest.raises(LinkError, match="rig is running"):
        verify(Session(armed_harness.board), get_stage().quantized_network, 10)


def test_hung_task_disconnects_motors_and_expires_watchdog(armed_harness):
    armed_harness.board.set("task_starved", 1)
    armed_harness.run(2 * DT)
    assert are_motors_idle(armed_harness.board)
    armed_harness.run(1)
    assert armed_harness.board.get("watchdog_expired")


def test_crash_disconnects_motors_immediately(armed_harness):
    armed_harness.board.chip.sdk_crash()
    assert are_motors_idle(armed_harness.board)


def test_step_overrun_is_a_fault(armed_harness):
    armed_harness.board.set("stall_us", round(1.1 * DT * 1e6))
    armed_harness.run(DT)
    assert (
        are_motors_idle(armed_harness.board) and read_fault(armed_harness) == Fault.MISSED_DEADLINE
    )


def test_stopped_timer_stops_motors(armed_harness):
    armed_harness.board.set("timer_stopped", 1)
    armed_harness.run(3 * DT)
    assert are_motors_idle(armed_harness.board)


def test_watchdog_reset_is_reported_and_blinked(library):
    harness, led_levels = (
        PlantHarness(FakeEsp32(library, TASK_WATCHDOG), get_stage().mpc, get_stage().rig),
        [],
    )
    assert read_fault(harness) == Fault.WATCHDOG
    for _ in range(2 * Fault.WATCHDOG + 4):
        harness.run(0.25)
        led_levels.append(harness.board.get_duty(2))
    assert sum(led_levels) == Fault.WATCHDOG and were_motors_always_idle(harness.board)


def test_bit_flip_in_weights_stops_motors(armed_harness):
    armed_harness.board.chip.sdk_flip_bit(armed_harness.board.chip.policy_weights)
    armed_harness.run(DT)
    assert (
        are_motors_idle(armed_harness.board) and read_fault(armed_harness) == Fault.DAMAGED_WEIGHTS
    )
    with open_live_rig(armed_harness) as rig:
        rig.clear_fault()
        rig.arm()
        assert rig.poll()[-1]["fault"] == Fault.DAMAGED_WEIGHTS and are_motors_idle(
            armed_harness.board
        )


def test_disconnected_encoder_phase_stops_motors(armed_harness):
    armed_harness.disconnected_pins.add(19)
    armed_harness.run(0.6)
    assert (
        are_motors_idle(armed_harness.board) and read_fault(armed_harness) == Fault.FROZEN_ENCODER
    )


def test_link_timeout_stops_motors(harness):
    rig = open_live_rig(harness)
    rig.arm()
    assert rig.poll()[-1]["drive"] == DriveState.RUNNING
    monitor = open_live_rig(harness)
    for _ in range(round(0.52 / DT)):
        latest = monitor.poll()[-1]
    assert are_motors_idle(harness.board) and latest["fault"] == Fault.LINK_LOST


def test_reboot_during_session_is_reported(harness):
    rig = open_live_rig(harness)
    rig.arm()
    harness.board.boot()
    with pytest.raises(LinkError, match="restarted"):
        rig.poll()
    assert were_motors_always_idle(harness.board)


def test_direction_check_passes_with_correct_wiring(harness):
    result = check_motors(open_live_rig(harness))
    assert not result.failures and are_motors_idle(harness.board)
    assert result.ratios == pytest.approx([1, 1], abs=0.1)


@pytest.mark.parametrize(
    ("miswiring", "message"),
    [({"reverse": True}, "force turns the wrong way"), ({"dead_zone": 0.9}, "hardly moved speed")],
)
def test_direction_check_reports_wiring_error(library, miswiring, message):
    twist, force = get_stage().rig.motors
    wired = build_stage_rig(motors=[twist, replace(force, **miswiring)])
    (reason,) = check_motors(
        open_live_rig(PlantHarness(FakeEsp32(library), get_stage().mpc, wired))
    ).failures
    assert message in reason
