"""A rig: the devices that supply a plant's measurements and apply its inputs, checked together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from math import ceil, tau
from pathlib import Path
from typing import Any, NamedTuple

import casadi as ca
import numpy as np

from mpc2c.errors import InputError
from mpc2c.loop.steady_state import compute_jacobians
from mpc2c.problem import checks
from mpc2c.problem.mpc import MPC
from mpc2c.rig.devices import (
    AS5600,
    MPU6050,
    Actuator,
    AnalogInput,
    Channel,
    CustomActuator,
    CustomSensor,
    Encoder,
    Motor,
    Sensor,
    require_positive,
    require_range,
)
from mpc2c.signals import Array, Signal, get_half_widths
from mpc2c.target import esp32

_MAX_SMOOTHING = 0.9
_NON_RADIAN_UNITS = frozenset(
    {"m", "cm", "mm", "um", "in", "deg", "degree", "degrees", "°", "rev", "turn", "turns", "rpm"}
)
_MIN_SPEED_RATIO, _MAX_SPEED_RATIO = 0.7, 1.4
"""Bounds on the plant's d(position)/dt over `speed`, beyond which their units must differ."""


@dataclass(frozen=True, kw_only=True)
class Rig:
    """The sensors, motors and supervisor settings of a stand-alone controller."""

    encoders: Sequence[Encoder] = ()
    sensors: Sequence[Sensor] = ()
    motors: Sequence[Actuator]
    button: int | None = None
    """The pin of a push button to ground, which arms and stops the rig without a host."""
    led: int | None = None
    smoothing: float = 0.2
    """The speed observer's pole, from 0 to 0.9. Higher is less noisy but slower."""
    link_timeout: float = 0.5
    """Seconds without a command after which a host-driven rig stops."""
    domain_timeout: float = 0.5
    """Seconds outside the controller's domain after which the rig stops."""
    hooks: str | Path | None = None
    """The C or C++ file that defines the functions of each `CustomSensor` and `CustomActuator`."""
    libraries: Sequence[str] = ()
    """The PlatformIO libraries that `hooks` uses, as entries of `lib_deps`."""
    hook_source: str = field(default="", init=False, repr=False)
    """The text of `hooks`. It is a field so that an edit of that file makes the build stale."""

    def __post_init__(self) -> None:
        _require_list(self.encoders, "encoders", (Encoder, AS5600), esp32.MAX_ENCODERS)
        sensor_types = MPU6050, AnalogInput, CustomSensor
        _require_list(self.sensors, "sensors", sensor_types, esp32.MAX_SENSORS)
        _require_list(self.motors, "motors", (Motor, CustomActuator), esp32.MAX_MOTORS, 1)
        require_range(self.smoothing, "`smoothing`", 0, _MAX_SMOOTHING)
        require_positive(self, "link_timeout", "domain_timeout")
        pins = list(self._iterate_pins())
        for pin in pins:
            if pins.count(pin) > 1:
                raise InputError(f"the rig uses pin {pin} twice: move one")
        self._check_i2c_buses()
        checks.require_unique(self.measured_names)
        checks.require_unique(motor.input for motor in self.motors)
        for index, encoder in enumerate(self.encoders):
            chain = [self.encoders[i] for i in self.get_kinematic_chain(index)]
            if encoder.position and len(chain) > 1 and any(isinstance(e, AS5600) for e in chain):
                raise InputError(
                    f"`relative_to` cannot add an AS5600's absolute angle into {encoder.position!r}"
                    ": declare the relative angle as a Measurement instead"
                )
        self._read_hooks()

    @property
    def measured_names(self) -> list[str]:
        names = [encoder.names for encoder in self.encoders] + [s.names for s in self.sensors]
        return [name for group in names for name in group]

    @property
    def polled_sensors(self) -> list[Sensor | AS5600]:
        """The devices that the firmware reads in a task of their own, in the order of the reads."""
        return [*self.sensors, *(e for e in self.encoders if isinstance(e, AS5600))]

    @property
    def acquisition_time(self) -> float:
        """The seconds before each control step at which the reads of `polled_sensors` start."""
        return sum(sensor.read_time for sensor in self.polled_sensors)

    @property
    def i2c_buses(self) -> list[tuple[int, ...]]:
        """The pins of each bus, in the order of the I2C ports."""
        return list(dict.fromkeys(pins for pins, _ in self._list_i2c_addresses()))

    def _list_i2c_addresses(self) -> list[tuple[tuple[int, ...], int]]:
        sensors = [s for s in self.polled_sensors if isinstance(s, AS5600 | MPU6050)]
        return [(tuple(sensor.pins), sensor.address) for sensor in sensors]

    def _iterate_pins(self) -> Iterator[int]:
        """Sensors may share an I2C bus, and motors a brake or enable pin."""
        for encoder in self.encoders:
            yield from () if isinstance(encoder, AS5600) else encoder.pins
        for pins in self.i2c_buses:
            yield from pins
        yield from (sensor.pin for sensor in self.sensors if isinstance(sensor, AnalogInput))
        for motor in self.motors:
            yield from motor.pwm_pins + motor.direction_pins
        yield from {motor.enable for motor in self.motors if motor.enable is not None}
        for pin, role in ((self.button, "the button"), (self.led, "the LED")):
            if pin is not None:
                yield esp32.parse_pin(pin, role)

    def _check_i2c_buses(self) -> None:
        if len(self.i2c_buses) > esp32.MAX_I2C_BUSES:
            raise InputError(
                f"the rig has {len(self.i2c_buses)} I2C buses, and the ESP32 has "
                f"{esp32.MAX_I2C_BUSES}: give sensors with different addresses the same `pins`"
            )
        addresses = self._list_i2c_addresses()
        for pins, address in addresses:
            if addresses.count((pins, address)) > 1:
                raise InputError(
                    f"two sensors on the I2C pins {pins} have the address {address:#x}: "
                    "move one to other pins"
                )

    def _read_hooks(self) -> None:
        libraries = self.libraries
        if not isinstance(libraries, list | tuple) or not all(
            isinstance(name, str) and name.strip() and name.isprintable() for name in libraries
        ):
            raise InputError(f"`libraries` must be a list of `lib_deps` entries, not {libraries!r}")
        devices = [*self.sensors, *self.motors]
        if not any(isinstance(device, CustomSensor | CustomActuator) for device in devices):
            if self.hooks is not None or libraries:
                raise InputError("`hooks` and `libraries` need a CustomSensor or a CustomActuator")
            return
        example = 'hooks=Path(__file__).with_name("hooks.cpp")'
        if not isinstance(self.hooks, str | Path) or Path(self.hooks).suffix not in (".c", ".cpp"):
            raise InputError(f"a custom device needs a .c or .cpp file: pass {example} to Rig")
        try:
            object.__setattr__(self, "hook_source", Path(self.hooks).read_text(encoding="utf-8"))
        except OSError, UnicodeError:
            raise InputError(
                f"cannot read {self.hooks} as UTF-8 text: give its full path, as in {example}"
            ) from None
        object.__setattr__(self, "hooks", str(self.hooks))

    def get_kinematic_chain(self, index: int) -> list[int]:
        """Return the indices of an encoder, its `relative_to` parent, and so on to the base."""
        indices = {name: i for i, encoder in enumerate(self.encoders) for name in encoder.names}
        chain = [index]
        while (parent := self.encoders[chain[-1]].relative_to) is not None:
            checks.require_known([parent], "measured state", indices)
            if indices[parent] in chain:
                raise InputError(f"`relative_to={parent!r}` forms a cycle of encoders")
            chain.append(indices[parent])
        return chain

    def get_power_up_point(self, mpc: MPC) -> Array:
        """Return the network's inputs at standstill, with each encoder where its count is zero."""
        point = mpc.setpoint.astype(float)
        point[: len(mpc.states)] = 0
        for encoder in self.encoders:
            if encoder.position and (state := find_measured_state(mpc, encoder.position)):
                value = compute_measurements(mpc, point)[
                    get_measurement_index(mpc, encoder.position)
                ]
                point[state.state_index] += (get_origin(mpc, encoder) - value) / state.slope
        return point

    def get_ordered_motors(self, mpc: MPC) -> list[Actuator]:
        """Return the motors in the order of the plant's inputs."""
        motors = {motor.input: motor for motor in self.motors}
        return [motors[name] for name in mpc.plant.inputs]


def get_measurement_index(mpc: MPC, name: str) -> int:
    """A plant that declares no measurements measures its states, in their order."""
    return [signal.name for signal in mpc.measurements].index(name)


def get_measurement(mpc: MPC, name: str) -> Signal:
    return mpc.measurements[get_measurement_index(mpc, name)]


def get_origin(mpc: MPC, encoder: Encoder) -> float:
    """Return the value of the encoder's `position` where the firmware's total count is zero."""
    origin_count = encoder.get_origin_count(get_measurement(mpc, encoder.names[0]))
    return encoder.zero + origin_count * encoder.travel_per_count


def compute_measurements(mpc: MPC, points: Array) -> Array:
    """Return the noise-free measurements (..., measurements) at the network's inputs `points`."""
    if not mpc.plant.measurements:
        return points[..., : len(mpc.measurements)]
    states, parameters = np.vsplit(points.reshape(-1, len(mpc.inputs)).T, [len(mpc.states)])
    values = mpc.evaluate_measurements(states, ca.DM(parameters))
    return np.asarray(values.full().T.reshape(*points.shape[:-1], -1))


class MeasuredState(NamedTuple):
    state_index: int
    slope: float
    """The measurement's derivative with respect to the state."""


@lru_cache(maxsize=64)
def find_measured_state(mpc: MPC, name: str) -> MeasuredState | None:
    """Return the one state of which the measurement `name` is an affine function, if any."""
    x, _, p = mpc.make_symbols()
    measurement = mpc.evaluate_measurements(x, p)[get_measurement_index(mpc, name)]
    gradient = ca.jacobian(measurement, x)
    if gradient.nnz() != 1 or not gradient.is_constant():
        return None
    (state_index,) = gradient.sparsity().get_col()
    return MeasuredState(state_index, float(ca.evalf(gradient[state_index])))


@lru_cache(maxsize=64)
def compute_speed_sensitivity(mpc: MPC, speed: str) -> Array:
    """Return d(next state)/d(`speed`) at the equilibrium, with shape (states,).

    The difference spans the whole region, because Coulomb friction is steep at zero speed.
    """
    states, parameters = np.split(mpc.equilibrium.input, [len(mpc.states)])

    def step(points: Array) -> Array:
        return np.asarray(
            mpc.evaluate_stage(points[0], mpc.equilibrium.output, parameters).next_state.full().T
        )

    jacobians = compute_jacobians(step, states[None], get_half_widths(mpc.states))
    return jacobians[0, :, get_measurement_index(mpc, speed)]


def check_rig(rig: Any, problem: Any) -> None:
    """Raise unless `rig` supplies every controller input of `problem` and applies every output."""
    if not isinstance(rig, Rig):
        raise InputError(f"`rig` must be a Rig(...), not {type(rig).__name__}")
    if not isinstance(problem, MPC):
        raise InputError("a rig needs an MPC, which names its states and inputs")
    require_range(problem.dt, "with a rig, dt", *esp32.PERIOD_RANGE_S)
    units = {signal.name: signal.unit for signal in problem.measurements}
    measured_kind = "measurement" if problem.plant.measurements else "state"
    applied = [motor.input for motor in rig.motors]
    for kind, device, connected, declared in (
        (measured_kind, "an encoder or a sensor", rig.measured_names, units),
        ("input", "a motor", applied, problem.plant.inputs),
    ):
        checks.require_known(connected, kind, declared)
        for name in declared:
            if name not in connected:
                raise InputError(f"the rig has nothing for the {kind} {name!r}: give it {device}")
    for motor, signal in zip(rig.get_ordered_motors(problem), problem.outputs, strict=True):
        if motor.get_full_scale(signal) < max(-signal.low, signal.high):
            raise InputError(
                f"the limits of {signal.name!r} exceed full_scale={motor.full_scale:g}: narrow them"
            )
        if isinstance(motor, Motor):
            _check_pwm_frequency(motor, problem.dt)
    _check_runtime_parameters(problem)
    for encoder in rig.encoders:
        _check_units(encoder, problem)
    for sensor in rig.sensors:
        for channel in sensor.get_channels(units):
            _check_channel_range(channel, get_measurement(problem, channel.name))
    min_dt = rig.acquisition_time / esp32.MAX_ACQUISITION_FRACTION
    if problem.dt < min_dt:
        raise InputError(
            f"the sensors are allowed {rig.acquisition_time * 1e3:.3g} ms to be read, which does "
            f"not fit in dt={problem.dt:g}: raise dt to at least {ceil(min_dt * 1e4) / 1e4:g}"
        )


def _check_channel_range(channel: Channel, signal: Signal) -> None:
    low, high = sorted(channel.offset + channel.scale * count for count in channel.limits)
    if not signal.periodic and not low <= signal.low <= signal.high <= high:
        raise InputError(
            f"{signal.name!r} spans {signal.low:.4g} to {signal.high:.4g} over the region, but its "
            f"sensor reads only {low:.4g} to {high:.4g}: {channel.remedy}, or narrow the region"
        )


def _check_pwm_frequency(motor: Motor, dt: float) -> None:
    min_frequency_hz = ceil(esp32.MIN_PWM_CYCLES_PER_STEP / dt - 1e-9)
    if motor.frequency < min_frequency_hz:
        raise InputError(
            f"the motor of {motor.input!r} has frequency={motor.frequency:g}, which gives fewer "
            f"than {esp32.MIN_PWM_CYCLES_PER_STEP} PWM cycles in dt={dt:g}: "
            f"set `frequency` to at least {min_frequency_hz}"
        )


def _check_runtime_parameters(mpc: MPC) -> None:
    """Reject a run-time parameter whose value in the firmware could differ from the true one.

    The firmware estimates only a `Disturbance`. For the others it uses the `reference` table, the
    nominal value or the host's value. That is correct for a command, but not for a quantity of the
    plant. Simulations give the plant and the controller the same value, so they cannot detect it.
    """
    x, u, p = mpc.make_symbols()
    next_state, _, _, *constraint_blocks = mpc.evaluate_stage(x, u, p)
    constraints = ca.vertcat(*constraint_blocks)
    for index, (name, parameter) in enumerate(mpc.parameters.items()):
        if mpc.disturbance_mask[len(mpc.states) + index]:
            continue
        if ca.depends_on(next_state, p[index]):
            raise InputError(
                f"the plant's dynamics depend on the run-time parameter {name!r}, and nothing on "
                f"the rig measures it: make it a constant, as in parameters={{{name!r}: NUMBER}}, "
                "or a Disturbance, or remove `rig` and pass your own measurement to the C library"
            )
        if mpc.reference is not None:
            continue
        has_default = parameter.nominal is not None or parameter.tracks is not None
        if not has_default and ca.depends_on(constraints, p[index]):
            raise InputError(
                f"a constraint depends on the run-time parameter {name!r}, and the rig has no "
                "value for it until a host sends one: give it `nominal`, or the MPC a `reference`"
            )
        signal, nominal = mpc.inputs[len(mpc.states) + index], mpc.setpoint[len(mpc.states) + index]
        offset = (nominal - signal.low) % tau if signal.periodic else nominal - signal.low
        if not 0 <= offset <= signal.high - signal.low:
            raise InputError(
                f"the rig would run with {name}={nominal:g}, outside the parameter's region="
                f"({signal.low:g}, {signal.high:g}): set `nominal` inside it, or widen `region`"
            )


def _check_units(encoder: Encoder, mpc: MPC) -> None:
    """Reject inconsistent units. A simulation would share the error, so HIL cannot detect it."""
    name = encoder.names[0]
    unit = get_measurement(mpc, name).unit
    if encoder.travel == tau and unit.partition("/")[0].strip().lower() in _NON_RADIAN_UNITS:
        raise InputError(
            f"{name!r} is in {unit}, but its encoder's `travel` is 2 pi: "
            "set `travel` to the displacement per revolution"
        )
    if encoder.position and encoder.speed and not mpc.plant.measurements:
        sensitivity = compute_speed_sensitivity(mpc, encoder.speed)
        ratio = sensitivity[get_measurement_index(mpc, name)] / mpc.dt
        decay = sensitivity[get_measurement_index(mpc, encoder.speed)]
        low, high = _MIN_SPEED_RATIO * min(decay, 1) - 1e-9, _MAX_SPEED_RATIO * max(decay, 1)
        if ratio < low or ratio > high or ratio == 0:
            raise InputError(
                f"in the plant, {encoder.speed!r} is not the derivative of {name!r} per second: "
                "correct the encoder's `position` and `speed`, or give the two matching units"
            )


def _require_list(
    items: Any, label: str, types: tuple[type, ...], max_count: int, min_count: int = 0
) -> None:
    if not isinstance(items, list | tuple) or not all(isinstance(i, types) for i in items):
        choices = " or ".join(f"{item_type.__name__}(...)" for item_type in types)
        raise InputError(f"`{label}` must be a list of {choices}")
    require_range(len(items), f"the number of {label}", min_count, max_count)
