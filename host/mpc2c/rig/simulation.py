"""Simulate a rig for a target: send it raw counts and registers, and apply its duty."""

import time
from math import ceil

import numpy as np

from mpc2c.errors import InputError
from mpc2c.link.live import LiveRig
from mpc2c.link.protocol import COUNTER_LIMIT, DUTY_BITS
from mpc2c.link.session import Session
from mpc2c.loop.rollout import get_plant_simulator, get_region_center
from mpc2c.problem.mpc import MPC
from mpc2c.rig.analysis import compute_encoder_counts
from mpc2c.rig.config import get_count_limit
from mpc2c.rig.hardware import (
    Rig,
    compute_measurements,
    find_measured_state,
    get_measurement_index,
    get_origin,
)
from mpc2c.rig.registers import RegisterLayout
from mpc2c.signals import Array, get_half_widths, make_rng

_INITIAL_OFFSET = 0.3  # of half the region
_OBSERVER_SETTLING_STEPS = 50
_BUTTON_PRESS_S = 0.3
_POLL_INTERVAL_S = 0.02


def choose_initial_point(mpc: MPC) -> Array:
    """Return the region's center, or a point offset from it if the center is the set point.

    Each disturbance is offset too.
    """
    point, offsets = get_region_center(mpc)[0], _INITIAL_OFFSET * get_half_widths(mpc.inputs)
    point += offsets * mpc.disturbance_mask
    offsets = offsets[: mpc.plant_state_count]
    if mpc.reference is None:
        errors = abs(mpc.wrap_inputs(point) - mpc.get_targets(point))[: len(offsets)]
        if (errors < offsets / 2).all():
            point[: len(offsets)] += offsets
    return point


class SimulatedRig:
    """Starts as at power-up: at standstill, with each encoder at its zero and the motors off."""

    def __init__(self, session: Session, mpc: MPC, rig: Rig) -> None:
        self._session, self._mpc, self._rig = session, mpc, rig
        self._plant = get_plant_simulator(mpc)
        self._motors = rig.get_ordered_motors(mpc)
        self.layout, self._rng = RegisterLayout(rig, mpc), make_rng(0, "simulated sensors")
        self._exact_counts = np.zeros(len(rig.encoders))
        self._rounded_counts = np.zeros(len(rig.encoders), int)
        self._press_steps = ceil(_BUTTON_PRESS_S / mpc.dt)
        self.counters = np.zeros(len(rig.encoders), int)
        """The hardware counters' values, which wrap at `COUNTER_LIMIT`."""
        self.wrap_count = 0
        self.time_us = 0
        self.point = rig.get_power_up_point(mpc)
        """The true values of `mpc.inputs`: the states, then the parameters and disturbances."""
        self._measurements = compute_measurements(mpc, self.point).copy()
        for encoder in rig.encoders:
            if encoder.position:
                index = get_measurement_index(mpc, encoder.position)
                self._measurements[index] = get_origin(mpc, encoder)
        session.start_simulation()
        info = session.description
        actual = (info.encoder_count, info.state_count, info.register_count, len(info.outputs))
        expected = (
            len(rig.encoders),
            len(mpc.measurements),
            self.layout.word_count,
            len(mpc.outputs),
        )
        if actual != expected or info.period_us != round(mpc.dt * 1e6):
            raise InputError("the target was built for another rig or dt: run `mpc2c build` again")

    def move_to(self, point: Array) -> None:
        """With the motors off, move to `point` and let the observer settle.

        The speeds that encoders supply, and the run-time parameters, keep their values.
        """
        mpc, rig, goal = self._mpc, self._rig, np.array(point, float)
        speeds = [find_measured_state(mpc, e.speed) for e in rig.encoders if e.speed]
        unchanged = [*(speed.state_index for speed in speeds if speed), *mpc.supplied_indices]
        goal[unchanged] = self.point[unchanged]
        counts = compute_encoder_counts(
            mpc, rig, self._measurements, compute_measurements(mpc, goal)
        )
        step_counts = abs(counts) / [get_count_limit(encoder) / 2 for encoder in rig.encoders]
        for waypoint in np.linspace(self.point, goal, 2 + int(step_counts.max(initial=0))):
            self.update_state(waypoint)
            self.step_firmware()
        for _ in range(max(_OBSERVER_SETTLING_STEPS, self._press_steps)):
            self.step_firmware()

    def read_registers(self) -> Array:
        """Return the sensors' raw words, with noise. An encoder has only its quantization."""
        mpc = self._mpc
        noise = mpc.measurement_noise * self._rng.standard_normal(len(mpc.measurements))
        names = [signal.name for signal in mpc.measurements]
        values = dict(zip(names, self._measurements + noise, strict=True))
        return self.layout.encode(values, self._rounded_counts)

    def step_firmware(
        self, button: bool = False, alarms: int = 0, registers: Array | None = None
    ) -> Array:
        """Run one control step on the current readings, and return its telemetry record."""
        self.time_us += self._session.description.period_us
        registers = self.read_registers() if registers is None else registers
        return self._session.simulate_step(self.time_us, self.counters, button, alarms, registers)

    def step_plant(self, record: Array) -> None:
        """Advance the plant by one period under the record's duty."""
        self.update_state(self._plant.step(self.point[None], self.decode_controls(record)[None])[0])

    def step(self) -> Array:
        """Step the firmware and then the plant, and return the telemetry record."""
        record = self.step_firmware()
        self.step_plant(record)
        return record

    def press_button(self) -> Array:
        """Hold the button until the motors start or a fault occurs, and return that record."""
        for _ in range(self._press_steps):
            record = self.step_firmware(button=True)
            if record["drive"] or record["fault"]:
                break
        return record

    def decode_controls(self, record: Array) -> Array:
        """Return the plant's inputs for the record's duty and direction."""
        controls = np.empty(len(self._motors))
        for index, (motor, signal) in enumerate(zip(self._motors, self._mpc.outputs, strict=True)):
            pin_duty = record["duty"][index] / 2**DUTY_BITS
            duty = 1 - pin_duty if motor.inverted else pin_duty
            fraction = max(0, duty - motor.dead_zone) / (1 - motor.dead_zone)
            sign = record["direction"][index] * (-1 if motor.reverse else 1)
            controls[index] = sign * fraction * motor.get_full_scale(signal)
        return controls

    def update_state(self, point: Array) -> None:
        """Make `point` the true state one period later, and update the counters to match."""
        self.point, previous = np.array(point), self._measurements
        self._measurements = compute_measurements(self._mpc, self.point).copy()
        counts = compute_encoder_counts(self._mpc, self._rig, previous, self._measurements)
        self._exact_counts += np.nan_to_num(counts)
        rounded = np.rint(self._exact_counts).clip(-(2**60), 2**60).astype(int)
        unwrapped = self.counters + rounded - self._rounded_counts
        self.wrap_count += int((np.abs(unwrapped) >= COUNTER_LIMIT).sum())
        self.counters, self._rounded_counts = np.fmod(unwrapped, COUNTER_LIMIT), rounded


def start_realtime_simulation(
    session: Session, mpc: MPC, rig: Rig, *, at_initial_point: bool = True
) -> LiveRig:
    """Return a simulated rig that advances in real time as it is polled.

    Until a motor first runs, it is held at `choose_initial_point`, or else at its power-up point.
    """
    simulation, state_count = SimulatedRig(session, mpc, rig), len(mpc.measurements)
    if at_initial_point:
        simulation.move_to(choose_initial_point(mpc))
    step_count, is_released, deadline = ceil(_POLL_INTERVAL_S / mpc.dt), False, time.monotonic()
    input_steps = [signal.step for signal in session.description.inputs]

    def advance() -> None:
        nonlocal is_released, deadline
        for _ in range(step_count):
            record = simulation.step_firmware()
            simulation.point[mpc.supplied_indices] = (record["inputs"] * input_steps)[state_count:]
            is_released = is_released or bool(record["drive"])
            if is_released:
                simulation.step_plant(record)
        deadline = max(deadline + step_count * mpc.dt, time.monotonic())
        time.sleep(max(0, deadline - time.monotonic()))

    return LiveRig(session, advance)
