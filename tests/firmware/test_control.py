"""The estimator, the duty, the reference and the telemetry, through raw counts."""

import numpy as np
import pytest

from mpc2c.link.live import LiveRig
from mpc2c.link.protocol import CommandFlag
from mpc2c.rig.simulation import SimulatedRig
from mpc2c.signals import wrap_angle
from mpc2c.target.connect import connect
from support.rigs import DT, GOALS, compile_stage, get_stage

RESOLUTION = np.array([0.04 / 2000, 2 * np.pi / 4095.5])


@pytest.fixture(scope="module", params=["native", "emulator"])
def session(request, tmp_path_factory):
    with connect(request.param, compile_stage(tmp_path_factory, request.param)) as session:
        yield session


@pytest.fixture
def simulation(session):
    return SimulatedRig(session, get_stage().mpc, get_stage().rig)


def decode_inputs(record):
    return record["inputs"] * get_stage().quantized_network.input_steps


@pytest.mark.parametrize("sign", [1, -1])
def test_angle_and_speed_are_continuous_across_counter_wraps(simulation, sign):
    for step in range(400):
        angle = sign * 37.0 * DT * step
        simulation.update_state(np.array([-0.15, 0, angle, 0, 0]))
        _, _, estimated_angle, spin, _ = decode_inputs(simulation.step_firmware())
        assert abs(wrap_angle(estimated_angle - angle)) <= 0.501 * RESOLUTION[1]
        assert step < 20 or abs(spin - sign * 37) <= 1.5 * RESOLUTION[1] / DT
    assert simulation.wrap_count == 3


def test_speed_estimate_has_no_lag_under_constant_acceleration(simulation):
    for time in np.arange(40) * DT:
        simulation.update_state(np.array([-0.15 + 2 * time**2, 0, 0, 0, 0]))
        position, speed, *_ = decode_inputs(simulation.step_firmware())
    assert position == pytest.approx(-0.15 + 2 * time**2, abs=1e-4)
    assert speed == pytest.approx(4 * time, abs=0.004)  # A backward difference lags by 0.02.


def test_speed_estimate_has_no_lag_after_control_step(session, simulation):
    session.send_command(CommandFlag.ARM)
    for _ in range(20):
        true_state = simulation.point.copy()
        error = abs(decode_inputs(simulation.step()) - true_state)
        assert (error[[1, 3]] <= 1.5 * RESOLUTION / DT).all()


def test_position_outside_domain_saturates_and_recovers(simulation):
    max_position = (2**31 - 1) * get_stage().quantized_network.input_steps[0]
    for position in (20.0, -0.1):
        simulation.move_to(np.array([position, 0, 0, 0, 0]))
        assert decode_inputs(simulation.step_firmware())[0] == pytest.approx(
            min(position, max_position), abs=1e-4
        )


def test_duty_accounts_for_dead_zone_polarity_and_full_scale(session, simulation):
    session.send_command(CommandFlag.ARM)
    records = [simulation.step() for _ in range(45)]
    for record in records:
        force, twist = expected = get_stage().quantized_network.decode(record["outputs"])
        duty = np.array([(0.2 + 0.8 * abs(force) / 2), 1 - abs(twist) / 1.25])
        assert record["duty"] / 2048 == pytest.approx(duty, abs=1 / 2048)
        assert list(record["direction"]) == [np.sign(force), -np.sign(twist)]
        assert simulation.decode_controls(record) == pytest.approx(expected, abs=2e-3)
    assert {tuple(np.unique(d)) for d in np.array(records)["direction"].T} == {(-1, 1)}


def test_reference_table_starts_at_arming_and_repeats_last_row(session, simulation):
    for _ in range(2):
        session.send_command(CommandFlag.STOP)
        assert decode_inputs(simulation.step())[4] == 0
        session.send_command(CommandFlag.ARM)
        goals = [
            (session.send_command(), decode_inputs(simulation.step())[4])[1] for _ in range(60)
        ]
        assert goals == pytest.approx([*GOALS, *[GOALS[-1]] * 10], abs=1e-5)


def test_host_can_set_reference(session, simulation):
    with LiveRig(session, simulation.step) as live:
        live.arm(live.reference_row({"goal": -0.05}))
        for goal in (-0.05, 0.02):
            for _ in range(150):
                live.poll()
            assert simulation.point[0] == pytest.approx(goal, abs=1e-3)
            live.follow(live.reference_row({"goal": 0.02}))
    assert not simulation.step()["drive"]


def test_telemetry_records_are_delivered_or_counted_as_dropped(session, simulation):
    live, produced, fetched = LiveRig(session, lambda: None), [], []
    for steps in (5, 63, 200, 1):
        produced += [simulation.step() for _ in range(steps)]
        while len(records := live.poll()):
            fetched += list(records)
    assert live.dropped_count == 200 - 63
    assert np.array(fetched).tobytes() == np.array(produced[:68] + produced[-64:]).tobytes()
