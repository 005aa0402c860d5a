"""Each fault, injected over the link, stops the motors, and removing its check is detected."""

import numpy as np
import pytest

from mpc2c.integer.quantize import quantize
from mpc2c.link.protocol import DUTY_BITS, AlarmFlag, CommandFlag, DriveState, Fault
from mpc2c.link.session import Session
from mpc2c.network.dense import Feature, Layer, Network
from mpc2c.problem.load import load_model
from mpc2c.rig.simulation import SimulatedRig
from mpc2c.target.connect import connect
from support.rigs import DT, compile_stage, get_stage
from support.targets import compile_native, open_target_port, write_project

IDLE_DUTIES = [0, 2**DUTY_BITS]  # The second motor's driver is inverted.
TIMEOUT_STEPS = round(0.5 / DT)


@pytest.fixture(scope="module", params=["native", "emulator"])
def session(request, tmp_path_factory):
    with connect(request.param, compile_stage(tmp_path_factory, request.param)) as session:
        yield session


def is_off(record):
    is_idle = list(record["duty"]) == IDLE_DUTIES and not record["direction"].any()
    return is_idle and record["drive"] == DriveState.OFF


def create_idle_rig(session):
    simulation = SimulatedRig(session, get_stage().mpc, get_stage().rig)
    for _ in range(20):
        assert is_off(simulation.step())
    return simulation


def create_armed_rig(session, by_host=False):
    simulation = create_idle_rig(session)
    if by_host:
        session.send_command(CommandFlag.ARM)
    record = simulation.step_firmware() if by_host else simulation.press_button()
    assert record["drive"] == DriveState.RUNNING and record["direction"].all()
    return simulation


# Each scenario returns an armed rig, a step function, and the step count until the fault.
def inject_link_timeout(session):
    simulation = create_armed_rig(session, by_host=True)
    return simulation, simulation.step, TIMEOUT_STEPS


def inject_link_timeout_after_follow(session):
    simulation = create_armed_rig(session)
    session.send_command(CommandFlag.FOLLOW)
    simulation.step()
    return simulation, simulation.step, TIMEOUT_STEPS


def inject_late_step(session):
    simulation = create_armed_rig(session)
    simulation.time_us += round(0.51 * DT * 1e6)
    return simulation, simulation.step, 1


def inject_overrun(session):
    simulation = create_armed_rig(session)
    return simulation, lambda: simulation.step_firmware(alarms=AlarmFlag.OVERRUN), 1


def inject_overspeed(session):
    simulation = create_armed_rig(session)
    simulation.counters[1] -= 530  # 81 rad/s, where the domain ends at 40.
    return simulation, simulation.step_firmware, 1


def inject_frozen_encoders(session):
    simulation = create_armed_rig(session)
    return simulation, simulation.step_firmware, TIMEOUT_STEPS


def inject_disconnected_phase(session):
    simulation = create_armed_rig(session)

    def step():
        simulation.counters[0] += 3
        simulation.counters[1] ^= 1
        return simulation.step_firmware()

    return simulation, step, TIMEOUT_STEPS


def inject_out_of_domain(session):
    simulation = create_idle_rig(session)
    simulation.move_to(np.array([1.5, 0, 0, 0, 0]))
    simulation.press_button()

    def step():
        simulation.counters += 3
        return simulation.step_firmware()

    return simulation, step, TIMEOUT_STEPS - 1


def inject_weights_alarm(session):
    simulation = create_armed_rig(session)
    return simulation, lambda: simulation.step_firmware(alarms=AlarmFlag.WEIGHTS), 1


SCENARIOS = {
    inject_link_timeout: Fault.LINK_LOST,
    inject_link_timeout_after_follow: Fault.LINK_LOST,
    inject_late_step: Fault.MISSED_DEADLINE,
    inject_overrun: Fault.MISSED_DEADLINE,
    inject_overspeed: Fault.IMPOSSIBLE_ENCODER,
    inject_frozen_encoders: Fault.FROZEN_ENCODER,
    inject_disconnected_phase: Fault.FROZEN_ENCODER,
    inject_out_of_domain: Fault.OUT_OF_DOMAIN,
    inject_weights_alarm: Fault.DAMAGED_WEIGHTS,
}


def assert_fault_stops_motors(session, scenario):
    simulation, step, count = scenario(session)
    *before, last = (step() for _ in range(count))
    assert all(record["drive"] == DriveState.RUNNING for record in before)
    assert is_off(last) and last["fault"] == SCENARIOS[scenario]

    session.send_command(CommandFlag.ARM)
    for _ in range(20):
        record = simulation.step_firmware()
        assert is_off(record) and record["fault"] == SCENARIOS[scenario]
    session.send_command(CommandFlag.CLEAR)
    record = simulation.step_firmware()
    assert is_off(record) and not record["fault"]
    session.send_command(CommandFlag.ARM)
    assert simulation.step_firmware()["drive"] == DriveState.RUNNING


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_fault_stops_motors_in_same_step_until_cleared(session, scenario):
    assert_fault_stops_motors(session, scenario)


@pytest.mark.parametrize(
    ("guard", "scenario"),
    [
        ("if (is_link_lost(supervisor, status))", inject_link_timeout),
        ("if (is_step_late(status))", inject_late_step),
        ("if (status->alarms & ALARM_FLAG_OVERRUN)", inject_overrun),
        ("if (is_any_encoder_overspeed(status))", inject_overspeed),
        ("if (is_any_encoder_frozen(supervisor, status))", inject_frozen_encoders),
        ("if (has_domain_timed_out(supervisor, status))", inject_out_of_domain),
        ("if (status->alarms & ALARM_FLAG_WEIGHTS)", inject_weights_alarm),
        ("if (supervisor->fault)", inject_overrun),
    ],
)
def test_removing_a_fault_check_fails_its_scenario(tmp_path, guard, scenario):
    edit = ("firmware/rig/supervisor.c", guard, "if (0)")
    program = compile_native(
        write_project(
            tmp_path, get_stage().quantized_network, **get_stage().project_options, edits=[edit]
        )
    )
    with (
        open_target_port("native", program) as serial_port,
        pytest.raises(AssertionError, match="is_off"),
    ):
        assert_fault_stops_motors(Session(serial_port), scenario)


def test_timing_jitter_and_standstill_are_not_faults(session):
    simulation = create_armed_rig(session, by_host=True)
    for step in range(4 * TIMEOUT_STEPS):
        if step % (TIMEOUT_STEPS - 1) == 0:
            session.send_command()
        simulation.time_us += round(0.4 * DT * 1e6) * (-1) ** step
        assert simulation.step()["drive"] == DriveState.RUNNING


def test_stationary_axis_is_not_frozen_while_another_is_driven(session):
    simulation = create_idle_rig(session)
    simulation.move_to(np.array([-0.15, 0, 1, 0, 0]))
    simulation.press_button()
    for _ in range(2 * TIMEOUT_STEPS):
        simulation.counters[0] -= 3
        record = simulation.step_firmware()
    assert record["drive"] == DriveState.RUNNING and record["duty"][0] == 2**DUTY_BITS


@pytest.mark.parametrize(
    ("position_error", "fault"), [(0.018, Fault.NONE), (0.022, Fault.FROZEN_ENCODER)]
)
def test_holding_load_at_target_is_not_a_fault(session, position_error, fault):
    simulation = create_idle_rig(session)
    simulation.move_to(np.array([0.1 - position_error, 0, 1, 0, 0]))
    simulation.press_button()
    records = [simulation.step_firmware() for _ in range(3 * TIMEOUT_STEPS)]
    assert abs(simulation.decode_controls(records[TIMEOUT_STEPS])[0]) > 0.4 or fault
    assert records[-1]["fault"] == fault


def test_button_armed_rig_has_no_link_timeout(session):
    simulation = create_armed_rig(session)
    assert all(simulation.step()["drive"] == DriveState.RUNNING for _ in range(2 * TIMEOUT_STEPS))


def test_stop_takes_precedence_over_arm(session):
    simulation = create_idle_rig(session)
    for orders in [(CommandFlag.ARM, CommandFlag.STOP), (CommandFlag.STOP, CommandFlag.ARM)]:
        for order in orders:
            session.send_command(order)
        assert is_off(simulation.step())


def test_stuck_or_glitching_button_does_not_arm(session):
    simulation = SimulatedRig(session, get_stage().mpc, get_stage().rig)
    presses = [True] * 40 + [False] * 20 + [True, False] * 20 + [True] * 9 + [False]
    assert all(is_off(simulation.step_firmware(button=pressed)) for pressed in presses)


def test_release_bounce_is_ignored_and_new_press_stops(session):
    simulation = create_armed_rig(session)
    for pressed in [True] * 5 + [False, True] * 3 + [False] * 10:
        assert simulation.step_firmware(button=pressed)["drive"] == DriveState.RUNNING
    assert all(is_off(simulation.step_firmware(button=True)) for _ in range(30))


def test_first_press_clears_fault_and_second_arms(session):
    simulation, step, _ = inject_overrun(session)
    step()
    press = [False] * 10 + [True] * 12
    first = [simulation.step_firmware(button=pressed) for pressed in press]
    assert all(map(is_off, first)) and first[10]["fault"] and not first[-1]["fault"]
    assert [simulation.step_firmware(button=pressed) for pressed in press][-1][
        "drive"
    ] == DriveState.RUNNING


def test_jog_stops_after_its_duration(session):
    simulation = create_idle_rig(session)
    session.send_command(CommandFlag.JOG, outputs=session.description.jog_outputs)
    drives = [simulation.step()["drive"] for _ in range(15)]
    assert drives == [DriveState.JOGGING] * 10 + [DriveState.OFF] * 5


@pytest.mark.parametrize(("angle", "steps"), [(0, 100), (np.pi, None)])
def test_off_target_pivot_is_frozen_while_wheel_turns(tmp_path, angle, steps):
    model = load_model("swingup")
    mpc, low_gain_layer = model.problem, Layer(np.full((1, 1), 1e-4), np.array([0.02]))
    quantized_network = quantize(Network(mpc.inputs, mpc.outputs, (Feature(2),), (low_gain_layer,)))
    program = compile_native(write_project(tmp_path, quantized_network, mpc=mpc, rig=model.rig))
    with open_target_port("native", program) as serial_port:
        simulation = SimulatedRig(Session(serial_port), mpc, model.rig)
        simulation.move_to(np.array([angle, 0, 0]))
        simulation.press_button()
        for step in range(1, 200):
            simulation.counters[1] += 8
            expected = Fault.FROZEN_ENCODER if steps and step >= steps else Fault.NONE
            assert simulation.step_firmware()["fault"] == expected
