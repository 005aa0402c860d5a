"""The devices of a rig: its encoders, other sensors and motors, each with its own checks."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from math import degrees, radians, tau
from numbers import Integral
from typing import Any, ClassVar, NamedTuple

from mpc2c.errors import InputError
from mpc2c.problem import checks
from mpc2c.signals import Signal
from mpc2c.target import esp32

_MAX_DEAD_ZONE = 0.9
_INT32_RANGE = (-(2**31), 2**31 - 1)

STANDARD_GRAVITY = 9.80665
# From the MPU-6000/MPU-6050 register map. Each table is in the order of its register field.
MPU6050_COUNTS_PER_DEG_S = {250: 131, 500: 65.5, 1000: 32.8, 2000: 16.4}
MPU6050_COUNTS_PER_G = {2: 16_384, 4: 8_192, 8: 4_096, 16: 2_048}
MPU6050_BANDWIDTHS_HZ = (188, 98, 42, 20, 10, 5)  # DLPF_CFG from 1: these sample at 1 kHz
_MPU6050_AXES = ("x", "y", "z", "-x", "-y", "-z")
_FIRST_ACCELEROMETER_SOURCE, _FIRST_GYRO_SOURCE = 1, 5  # The temperature lies between them.

# For each accepted unit, the value of 1 rad, 1 rad/s or 1 m/s^2.
_ANGLE_UNITS = {"": 1.0, "rad": 1.0, "deg": degrees(1)}
_RATE_UNITS = {"": 1.0, "rad/s": 1.0, "deg/s": degrees(1)}
_ACCELERATION_UNITS = {"": 1.0, "m/s^2": 1.0, "m/s2": 1.0, "m/s²": 1.0, "g": 1 / STANDARD_GRAVITY}


@dataclass(frozen=True, kw_only=True)
class Encoder:
    """A quadrature encoder that supplies `position`, `speed`, or both.

    Each is the name of a `Measurement`, or of a state if the plant declares no measurements.
    """

    pins: tuple[int, int]
    counts: float
    """Per revolution, counting all four edges."""
    position: str | None = None
    speed: str | None = None
    reverse: bool = False
    zero: float = 0.0
    """The value of `position` at power-up."""
    travel: float = tau
    """Displacement per revolution, in the unit of `position`, or of `speed` times seconds."""
    relative_to: str | None = None
    """A state of the parent encoder, on whose moving body this one is mounted."""
    top_speed: float | None = None
    """A faster reading is a fault. By default, twice the limit of the controller's domain."""
    frozen_after: float = 0.5
    """Seconds without counts under drive that are a fault. Extended if the plant is slow."""

    def __post_init__(self) -> None:
        self._check_pins()
        if not self.names or not all(isinstance(name, str) for name in self.names):
            raise InputError('an encoder must name its states: position="..." or speed="..."')
        _require_bool(self, "reverse")
        require_positive(self, "counts", "travel", "frozen_after")
        if self.top_speed is not None:
            require_positive(self, "top_speed")
        checks.require_number(self.zero, "`zero`")

    def _check_pins(self) -> None:
        if len(esp32.parse_pins(self.pins, "an encoder")) != 2:
            raise InputError(f"an encoder's `pins` must be a pair (A, B), not {self.pins!r}")

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name in (self.position, self.speed) if name is not None)

    @property
    def travel_per_count(self) -> float:
        """Negative if the encoder is reversed."""
        return (-1 if self.reverse else 1) * self.travel / self.counts

    def get_origin_count(self, signal: Signal) -> int:
        """Return the counts from `zero` to where the firmware starts counting `signal`."""
        return 0


@dataclass(frozen=True, kw_only=True)
class AS5600(Encoder):
    """A magnetic absolute encoder on the I2C `pins` (SDA, SCL).

    `zero` is the value of `position` at the raw angle 0.
    """

    counts: float = field(default=4096, init=False)
    address: int = field(default=0x36, init=False)
    read_time: ClassVar[float] = esp32.get_i2c_read_time(3)

    def _check_pins(self) -> None:
        _check_i2c_pins(self.pins, "an AS5600")

    def get_origin_count(self, signal: Signal) -> int:
        """The firmware takes the revolution that is nearest to the center of the region."""
        if self.position is None:
            return 0
        return round(((signal.low + signal.high) / 2 - self.zero) / self.travel_per_count)


class Channel(NamedTuple):
    """One measurement from a sensor: `offset + scale * count`."""

    name: str
    scale: float
    offset: float
    limits: tuple[int, int]
    """The counts that the sensor can report."""
    remedy: str
    """What to change if the measurement can exceed `limits`."""
    sources: tuple[int, int] = (0, 0)
    """For an MPU6050, as in the C `ChannelConfig`."""


@dataclass(frozen=True, kw_only=True)
class MPU6050:
    """A gyro and accelerometer on the I2C `pins` (SDA, SCL).

    `gyro` and `accelerometer` map a measurement's name to an axis, such as "y" or "-x". `tilt`
    maps a name to two accelerometer axes (a, b), and supplies atan2(a, b).
    """

    pins: tuple[int, int]
    gyro: Mapping[str, str] = field(default_factory=dict)
    accelerometer: Mapping[str, str] = field(default_factory=dict)
    tilt: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    gyro_range: int = 500
    """In degrees per second."""
    accelerometer_range: int = 4
    """In g."""
    bandwidth: int = 98
    """Of the chip's low-pass filter, in hertz."""
    address: int = 0x68
    """0x69 if the AD0 pin is high."""
    read_time: ClassVar[float] = esp32.get_i2c_read_time(15)

    def __post_init__(self) -> None:
        _check_i2c_pins(self.pins, "an MPU6050")
        _require_choice(self.gyro_range, "`gyro_range`", tuple(MPU6050_COUNTS_PER_DEG_S))
        _require_choice(
            self.accelerometer_range, "`accelerometer_range`", tuple(MPU6050_COUNTS_PER_G)
        )
        _require_choice(self.bandwidth, "`bandwidth`", MPU6050_BANDWIDTHS_HZ)
        _require_choice(self.address, "an MPU6050's `address`", (0x68, 0x69))
        mappings = self.gyro, self.accelerometer, self.tilt
        if not all(isinstance(mapping, Mapping) for mapping in mappings) or not self.names:
            raise InputError(
                'an MPU6050 must map measurements to axes, as in gyro={"rate": "y"}, '
                'accelerometer={"forward": "x"} or tilt={"tilt": ("-x", "z")}'
            )
        for pair in self.tilt.values():
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise InputError(f'`tilt` takes a pair of axes such as ("-x", "z"), not {pair!r}')
        tilt_axes = [axis for pair in self.tilt.values() for axis in pair]
        for axes in ([*self.gyro.values()], [*self.accelerometer.values(), *tilt_axes]):
            for axis in axes:
                _require_choice(axis, "an axis of an MPU6050", _MPU6050_AXES)
            if len({axis[-1] for axis in axes}) < len(axes):
                raise InputError(f"the MPU6050 uses one axis twice in {axes}: remove one")

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.gyro, *self.accelerometer, *self.tilt)

    def get_channels(self, units: Mapping[str, str]) -> list[Channel]:
        """`units` has the unit of each measurement."""

        def convert(name: str, si_value: float, factors: Mapping[str, float]) -> float:
            _require_choice(units[name], f"for an MPU6050, the unit of {name!r}", tuple(factors))
            return si_value * factors[units[name]]

        def get_source(axis: str, first: int) -> int:
            return (first + "xyz".index(axis[-1])) * (-1 if axis[0] == "-" else 1)

        channels = []
        rate_step = radians(1 / MPU6050_COUNTS_PER_DEG_S[self.gyro_range])
        acceleration_step = STANDARD_GRAVITY / MPU6050_COUNTS_PER_G[self.accelerometer_range]
        for kind, step, factors, first in (
            ("gyro", rate_step, _RATE_UNITS, _FIRST_GYRO_SOURCE),
            ("accelerometer", acceleration_step, _ACCELERATION_UNITS, _FIRST_ACCELEROMETER_SOURCE),
        ):
            for name, axis in getattr(self, kind).items():
                scale, sources = convert(name, step, factors), (get_source(axis, first), 0)
                remedy = f"raise `{kind}_range`"
                channels.append(Channel(name, scale, 0, (-32_767, 32_767), remedy, sources))
        for name, pair in self.tilt.items():
            sine, cosine = (get_source(axis, _FIRST_ACCELEROMETER_SOURCE) for axis in pair)
            scale, remedy = convert(name, tau / 2**32, _ANGLE_UNITS), "make its state periodic"
            channels.append(Channel(name, scale, 0, _INT32_RANGE, remedy, (sine, cosine)))
        return channels


@dataclass(frozen=True)
class _CountSensor:
    """Supplies `measurement` as `offset + scale * count`. A count outside `limits` is a fault."""

    measurement: str
    _: KW_ONLY
    scale: float
    offset: float = 0.0
    limits: tuple[int, int] = _INT32_RANGE
    count_range: ClassVar[tuple[int, int]] = _INT32_RANGE

    def __post_init__(self) -> None:
        if not isinstance(self.measurement, str):
            raise InputError(f"a sensor's first argument must be a name, not {self.measurement!r}")
        if checks.require_number(self.scale, "`scale`") == 0:
            raise InputError(f"the sensor of {self.measurement!r} has scale=0: correct it")
        checks.require_number(self.offset, "`offset`")
        checks.require_interval(self.limits, "a sensor's `limits`")
        for limit in self.limits:
            if not isinstance(limit, Integral):
                raise InputError(f"a sensor's `limits` are integer counts, not {self.limits!r}")
            require_range(limit, "each of a sensor's `limits`", *self.count_range)

    @property
    def names(self) -> tuple[str, ...]:
        return (self.measurement,)

    def get_channels(self, units: Mapping[str, str]) -> list[Channel]:
        remedy = "correct `scale`, `offset` or `limits`"
        return [Channel(self.measurement, self.scale, self.offset, self.limits, remedy)]


@dataclass(frozen=True, kw_only=True)
class AnalogInput(_CountSensor):
    """A 12-bit ADC pin. By default, a count at either end of its range is a fault."""

    pin: int
    limits: tuple[int, int] = (1, esp32.MAX_ADC_COUNT - 1)
    count_range: ClassVar[tuple[int, int]] = (0, esp32.MAX_ADC_COUNT)
    read_time: ClassVar[float] = esp32.ADC_READ_TIME_S

    def __post_init__(self) -> None:
        super().__post_init__()
        esp32.parse_pin(self.pin, "an analog input")


@dataclass(frozen=True, kw_only=True)
class CustomSensor(_CountSensor):
    """A count from `hook_read_sensor`, in the file that `Rig(hooks=...)` names."""

    read_time: float = 0.0005
    """The longest time that the hook takes, in seconds."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "read_time")


@dataclass(frozen=True)
class _Actuator:
    input: str
    _: KW_ONLY
    reverse: bool = False
    full_scale: float | None = None
    """The value of `input` at full duty. By default, the larger magnitude of its limits."""

    def __post_init__(self) -> None:
        _require_bool(self, "reverse")
        if self.full_scale is not None:
            require_positive(self, "full_scale")

    def get_full_scale(self, signal: Signal) -> float:
        """Return `full_scale`, or its default for the plant input `signal`."""
        return self.full_scale or max(-signal.low, signal.high)


@dataclass(frozen=True, kw_only=True)
class Motor(_Actuator):
    """An H-bridge that applies the plant's input named `input`.

    It takes one `pwm` pin with one or two `direction` pins, or two `pwm` pins and no `direction`.
    """

    pwm: int | tuple[int, int]
    direction: int | tuple[int, int] | None = None
    inverted: bool = False
    """The PWM input is active low, so zero duty is full speed."""
    dead_zone: float = 0.0
    """The duty cycle below which the motor gives no torque."""
    frequency: int = 20_000
    """Of the PWM, in hertz."""
    brake: int | None = None
    """The pin of an active-low brake, as on a Nidec 24H. It is high only while the motors run."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if (len(self.pwm_pins), len(self.direction_pins)) not in ((1, 1), (1, 2), (2, 0)):
            raise InputError(
                "a motor takes one `pwm` pin with one or two `direction` pins, or two `pwm` pins, "
                f"not pwm={self.pwm!r} with direction={self.direction!r}"
            )
        if self.brake is not None:
            esp32.parse_pin(self.brake, "a motor")
        _require_bool(self, "inverted")
        require_range(self.dead_zone, "`dead_zone`, a duty cycle,", 0, _MAX_DEAD_ZONE)
        require_range(self.frequency, "`frequency`, in hertz,", *esp32.PWM_FREQUENCY_RANGE_HZ)

    @property
    def pwm_pins(self) -> tuple[int, ...]:
        return esp32.parse_pins(self.pwm, "a motor")

    @property
    def direction_pins(self) -> tuple[int, ...]:
        return esp32.parse_pins(self.direction, "a motor")

    @property
    def enable(self) -> int | None:
        return self.brake


@dataclass(frozen=True, kw_only=True)
class CustomActuator(_Actuator):
    """Applies `input` through `hook_write_actuator`, in the file that `Rig(hooks=...)` names."""

    enable: int
    """The driver's active-high enable pin, by which the firmware stops it if the hook cannot."""

    pwm_pins: ClassVar[tuple[int, ...]] = ()
    direction_pins: ClassVar[tuple[int, ...]] = ()
    inverted: ClassVar[bool] = False
    dead_zone: ClassVar[float] = 0.0
    frequency: ClassVar[int] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        esp32.parse_pin(self.enable, "a motor")


type Sensor = MPU6050 | AnalogInput | CustomSensor
type Actuator = Motor | CustomActuator


def require_range(value: Any, label: str, low: float, high: float) -> None:
    if not low <= checks.require_number(value, label) <= high:
        raise InputError(f"{label} must be from {low:g} to {high:g}, not {value!r}")


def require_positive(instance: object, *field_names: str) -> None:
    for name in field_names:
        if checks.require_number(getattr(instance, name), f"`{name}`") <= 0:
            raise InputError(f"`{name}` must be above zero, not {getattr(instance, name)!r}")


def _require_bool(instance: object, name: str) -> None:
    if not isinstance(getattr(instance, name), bool):
        raise InputError(f"`{name}` must be True or False, not {getattr(instance, name)!r}")


def _require_choice(value: Any, label: str, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise InputError(f"{label} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def _check_i2c_pins(pins: Any, device: str) -> None:
    if len(esp32.parse_pins(pins, "an I2C bus")) != 2:
        raise InputError(f"`pins` of {device} must be a pair (SDA, SCL), not {pins!r}")
