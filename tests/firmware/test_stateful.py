"""Controllers with a state in the firmware: the built-in servo and robot, under their LQR."""

from dataclasses import replace
from functools import cache
from math import radians

import numpy as np
import pytest

from mpc2c import AS5600, MPC, AnalogInput, Input, Measurement, Motor, Plant, Rig, State
from mpc2c.estimation.synthesis import build_controller
from mpc2c.hil.closed_loop import run_closed_loop, run_with_encoder_feedback
from mpc2c.hil.timing import measure_timing
from mpc2c.hil.verify import verify
from mpc2c.link.live import LiveRig
from mpc2c.link.protocol import AlarmFlag, CommandFlag, DriveState, Fault
from mpc2c.link.session import Session
from mpc2c.loop.criteria import estimate_convergence_criteria
from mpc2c.problem.load import load_model
from mpc2c.problem.regulator import linearize_problem
from mpc2c.rig.motor_check import check_motors
from mpc2c.rig.simulation import SimulatedRig
from mpc2c.signals import get_half_widths
from support.esp32 import FakeEsp32, compile_port
from support.rigs import build_linear_case
from support.targets import compile_native, open_target_port, run_firmware, write_project


@cache
def get_case(name):
    """Return the model's MPC and rig, and the integer controller around its LQR."""
    model = load_model(name)
    return model.problem, model.rig, build_lqr_controller(model.problem)


def build_lqr_controller(mpc):
    gain = linearize_problem(mpc).iterate_riccati(5_000)[1][0]
    gain = gain * get_half_widths(mpc.outputs) / get_half_widths(mpc.states)
    gains = {signal.name: value for signal, value in zip(mpc.states, gain, strict=True)}
    gains |= {mpc.inputs[goal].name: -gain[state] for state, goal in mpc.reference_indices.items()}
    network = build_linear_case(mpc, None, gains).quantized_network
    return build_controller(mpc, network)


def open_native(directory, name, **options):
    mpc, rig, controller = get_case(name)
    options = {"mpc": mpc, "rig": rig, "controller": controller} | options
    program = compile_native(write_project(directory, controller.network, **options))
    return open_target_port("native", program)


@pytest.fixture(scope="module")
def robot_session(tmp_path_factory):
    mpc, rig, controller = get_case("robot")
    options = {"mpc": mpc, "rig": rig, "controller": controller}
    directory = tmp_path_factory.mktemp("robot")
    with run_firmware(directory, controller.network, "emulator", **options) as session:
        yield session


@pytest.fixture(scope="module")
def servo_session(tmp_path_factory):
    with open_native(tmp_path_factory.mktemp("servo"), "servo") as serial_port:
        yield Session(serial_port)


def arm_simulation(session, name, rig=None, **values):
    """Arm by the button at the set point, changed by `values`."""
    mpc, model_rig, _ = get_case(name)
    simulation, point = SimulatedRig(session, mpc, rig or model_rig), mpc.setpoint.copy()
    for signal_name, value in values.items():
        point[[signal.name for signal in mpc.inputs].index(signal_name)] = value
    simulation.move_to(point)
    simulation.step_plant(simulation.press_button())
    return simulation


def run_simulation(simulation, name, seconds):
    """Return the history of each of the MPC's true inputs by name, and the last record."""
    mpc, points = get_case(name)[0], []
    for _ in range(round(seconds / mpc.dt)):
        record = simulation.step()
        points.append(simulation.point)
    assert (record["drive"], record["fault"]) == (DriveState.RUNNING, Fault.NONE)
    return dict(zip((s.name for s in mpc.inputs), np.transpose(points), strict=True)), record


def get_max_load():
    return get_case("servo")[0].plant.parameters["load"].region[1]


def test_servo_passes_every_hil_test(servo_session):
    mpc, rig, controller = get_case("servo")
    network, criteria = controller.network, estimate_convergence_criteria(mpc)
    results = [
        verify(servo_session, network, 1_000, controller=controller),
        measure_timing(servo_session, network, 100, controller=controller),
        run_closed_loop(servo_session, criteria, network, rig, controller=controller),
    ]
    assert [result.reasons for result in results] == [[], [], []]
    assert results[0].metrics["steps"] == 1_000 and results[2].metrics["rig"]["held"]
    assert results[2].metrics["closed_loop"]["settled"] == 4


def test_single_wrong_bit_of_the_state_fails_verification(tmp_path):
    statement = "        __builtin_memcpy(result->state,"
    fault = "static int n; ((int32_t *)&state)[STATE_WORDS - 1] ^= ++n == 77;"
    edit = ("firmware/core/server.c", statement, fault + statement)
    controller = get_case("servo")[2]
    with open_native(tmp_path, "servo", rig=None, edits=[edit]) as serial_port:
        result = verify(Session(serial_port), controller.network, 200, controller=controller)
    assert result.metrics["mismatches"] == 1 and "first after step 76" in result.reasons[0]


@pytest.mark.parametrize("sign", [1, -1])
def test_servo_holds_its_largest_load_and_reports_the_estimate(servo_session, sign):
    simulation = arm_simulation(servo_session, "servo", angle=1, load=sign * get_max_load())
    history, record = run_simulation(simulation, "servo", 4)
    resolution = get_case("servo")[1].encoders[0].travel_per_count
    assert abs(history["angle"][-100:]).max() <= 2 * resolution
    live = LiveRig(servo_session)
    values = dict(zip((s.name for s in live.signals), live.physical(record), strict=True))
    assert values["load"] == pytest.approx(sign * get_max_load(), rel=0.15)


def test_arming_resets_the_controller(servo_session):
    controller = get_case("servo")[2]
    simulation = arm_simulation(servo_session, "servo", angle=1, load=get_max_load())
    run_simulation(simulation, "servo", 0.3)
    servo_session.send_command(CommandFlag.STOP)
    simulation.step_firmware()
    simulation.counters += 40
    servo_session.send_command(CommandFlag.ARM)
    record = simulation.step_firmware()
    inputs = record["inputs"][None]
    state, outputs, _ = controller.step_q(controller.init_q(inputs)[0], inputs)
    assert list(record["outputs"]) == list(outputs[0]) and record["outputs"].all()
    assert list(record["estimates"]) == list(state[0, : len(record["estimates"])])


def test_frozen_encoder_stops_servo(servo_session):
    simulation = arm_simulation(servo_session, "servo", angle=0.5)
    records = [simulation.step_firmware() for _ in range(150)]
    assert (records[-1]["fault"], records[-1]["drive"]) == (Fault.FROZEN_ENCODER, DriveState.OFF)


def test_direction_check_uses_the_measurement(servo_session):
    simulation = SimulatedRig(servo_session, *get_case("servo")[:2])
    result = check_motors(LiveRig(servo_session, simulation.step))
    assert not result.failures and result.ratios == pytest.approx([1], abs=0.3)


def test_rig_with_no_encoder_holds_its_load(tmp_path):
    mpc, rig, _ = get_case("servo")
    potentiometer = AnalogInput(mpc.measurements[0].name, pin=34, scale=1.5e-3, offset=-3)
    rig = replace(rig, encoders=[], sensors=[potentiometer])
    with open_native(tmp_path, "servo", rig=rig) as serial_port:
        simulation = arm_simulation(
            Session(serial_port), "servo", rig, angle=1, load=get_max_load()
        )
        history, _ = run_simulation(simulation, "servo", 3)
    assert abs(history["angle"][-50:]).max() <= 2 * potentiometer.scale


@pytest.mark.parametrize("is_declared", [False, True], ids=["states", "measurements"])
def test_encoder_supplies_position_and_speed_to_a_delayed_rate_limited_loop(tmp_path, is_declared):
    measurements = {
        "angle": Measurement(lambda x: x.angle, "rad", noise=5e-4),
        "rate": Measurement(lambda x: x.rate, "rad/s", noise=0.1),
    }
    plant = Plant(
        lambda x, u: {"angle": x.rate, "rate": 20 * u.volts - 5 * x.rate},
        states={"angle": State("rad", region=(-1, 1)), "rate": State("rad/s", region=(-5, 5))},
        inputs={"volts": Input("V", limits=(-6, 6), rate_limits=(-100, 100))},
        measurements=measurements if is_declared else None,
        delay=1,
    )
    mpc = MPC(plant, 0.01, 20, lambda x, u: 30 * x.angle**2 + u.volts**2, terminal_cost="lqr")
    encoder = AS5600(pins=(21, 22), position="angle", speed="rate", zero=-2)
    rig = Rig(encoders=[encoder], motors=[Motor("volts", pwm=25, direction=26)])
    controller = build_lqr_controller(mpc)
    write_project(tmp_path, controller.network, mpc=mpc, rig=rig, controller=controller)
    with open_target_port("native", compile_native(tmp_path)) as serial_port:
        session, criteria = Session(serial_port), estimate_convergence_criteria(mpc)
        result = run_with_encoder_feedback(
            session, criteria, controller.network, rig, controller=controller
        )
    assert result.reasons == [] and result.metrics["rig"]["held"]
    changes = np.diff(result.rollouts.outputs[0, :, 0], prepend=0)
    assert abs(changes).max() == pytest.approx(1, abs=0.005)


def test_esp32_port_runs_the_whole_step(tmp_path):
    mpc, rig, controller = get_case("servo")
    write_project(tmp_path, controller.network, "control", mpc, rig, controller=controller)
    session = Session(FakeEsp32(compile_port(tmp_path)))
    assert verify(session, controller.network, 200, controller=controller).reasons == []


def test_emulator_equals_the_specification_over_consecutive_steps(robot_session):
    controller = get_case("robot")[2]
    result = verify(robot_session, controller.network, 500, controller=controller)
    assert result.reasons == [] and result.metrics["steps"] == 500


def test_robot_balances_with_gyro_bias_and_center_of_mass_offset(robot_session):
    simulation = arm_simulation(
        robot_session, "robot", gyro_bias=radians(2), mass_offset=radians(3)
    )
    history, _ = run_simulation(simulation, "robot", 8)
    assert abs(history["tilt"][-100:] + radians(3)).max() < radians(0.5)
    assert abs(history["position"][-100:]).max() < 0.01


@pytest.mark.parametrize(
    ("index", "word", "alarms", "fault"),
    [
        (0, 0, AlarmFlag.SENSOR_TIMEOUT, Fault.SENSOR_TIMEOUT),
        (0, 1, 0, Fault.SENSOR_READ_FAILED),
        (1, 0, 0, Fault.SENSOR_READ_FAILED),
    ],
)
def test_imu_fault_stops_robot(robot_session, index, word, alarms, fault):
    simulation = arm_simulation(robot_session, "robot", tilt=0.05)
    assert run_simulation(simulation, "robot", 0.1)[1]["duty"].all()
    registers = simulation.read_registers()
    registers[index] = word
    record = simulation.step_firmware(alarms=alarms, registers=registers)
    assert (record["fault"], record["drive"]) == (fault, DriveState.OFF)
    assert not record["duty"].any()


def test_disconnected_wheel_encoder_stops_robot(robot_session):
    simulation = arm_simulation(robot_session, "robot", tilt=0.05)
    counters = simulation.counters.copy()
    for _ in range(600):
        simulation.counters = counters
        if (record := simulation.step())["fault"]:
            break
    assert (record["fault"], record["drive"]) == (Fault.FROZEN_ENCODER, DriveState.OFF)
