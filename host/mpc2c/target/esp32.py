"""The limits that the ESP32 and its port in `firmware/ports/esp32` put on a rig."""

from numbers import Integral
from typing import Any

from mpc2c.errors import InputError

MAX_ENCODERS = 8
"""One for each PCNT unit."""
MAX_MOTORS = 4
"""Each takes one LEDC timer and two channels."""
MAX_SENSORS = 16
MAX_I2C_BUSES = 2
ADC_PINS = (36, 37, 38, 39, 32, 33, 34, 35)
"""The pins of ADC1, in the order of its channels."""
MAX_ADC_COUNT = 4095
ADC_READ_TIME_S = 0.0002
MAX_ACQUISITION_FRACTION = 0.75
"""Of the period, for the reads of all the sensors."""
PERIOD_RANGE_S = (0.0005, 1.0)
PWM_FREQUENCY_RANGE_HZ = (100, 39_000)
MIN_PWM_CYCLES_PER_STEP = 5
"""A new duty takes effect up to one PWM cycle late, and a reversal idles the motor for one."""
MAX_COUNTS_PER_SECOND = 1_600_000
"""The 1 us glitch filter in `pins.c` drops every pulse above 2,000,000 counts a second. This limit
allows for encoder signals with a duty cycle of 40% to 60%."""

_I2C_CLOCK_HZ = 400_000  # as in acquisition.c
_I2C_BITS_PER_BYTE, _I2C_ADDRESSING_BYTES = 9, 3
_I2C_TIME_MARGIN, _I2C_DRIVER_TIME_S = 2, 0.0003

# Excluded: 1 and 3 (UART0), 6 to 11 (flash), and the strapping pins 0 and 12.
_GENERAL_PINS = frozenset({4, 13, 18, 19, 21, 22, 23, 25, 26, 27, 32, 33})
# Flash or PSRAM signals on PICO-D4, D2WD and WROVER modules, which would drive a motor's bridge.
_MODULE_MEMORY_PINS = frozenset({16, 17})
_BOOT_ACTIVE_PINS = frozenset({5, 14, 15})
_INPUT_ONLY_PINS = frozenset(range(34, 40))
_PINS_BY_ROLE = {
    "a motor": _GENERAL_PINS,
    "an encoder": _GENERAL_PINS | _MODULE_MEMORY_PINS | _BOOT_ACTIVE_PINS | _INPUT_ONLY_PINS,
    "an I2C bus": _GENERAL_PINS | _MODULE_MEMORY_PINS,
    "an analog input": frozenset(ADC_PINS),
    "the button": _GENERAL_PINS | _MODULE_MEMORY_PINS | _BOOT_ACTIVE_PINS,
    "the LED": _GENERAL_PINS | _MODULE_MEMORY_PINS | _BOOT_ACTIVE_PINS | {2},
}


def parse_pins(value: Any, role: str) -> tuple[int, ...]:
    """Convert None, a pin or a sequence of pins to a tuple. Reject a pin unsafe for `role`."""
    pins = () if value is None else tuple(value) if isinstance(value, tuple | list) else (value,)
    for pin in pins:
        if not isinstance(pin, Integral) or pin not in _PINS_BY_ROLE[role]:
            choices = ", ".join(map(str, sorted(_PINS_BY_ROLE[role])))
            raise InputError(f"pin {pin!r} of the ESP32 is not safe for {role}: use {choices}")
    return pins


def parse_pin(value: Any, role: str) -> int:
    """Return `value` if it is one pin that is safe for `role`."""
    if value is None or isinstance(value, tuple | list):
        raise InputError(f"{role} takes one pin, not {value!r}")
    return parse_pins(value, role)[0]


def get_i2c_read_time(byte_count: int) -> float:
    """Return the seconds allowed for a burst: twice its time on the bus, and the driver's time."""
    bit_count = _I2C_BITS_PER_BYTE * (_I2C_ADDRESSING_BYTES + byte_count)
    return _I2C_TIME_MARGIN * bit_count / _I2C_CLOCK_HZ + _I2C_DRIVER_TIME_S
