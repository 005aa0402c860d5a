"""Lay out the sensors' raw registers: their C tables, and their simulated values for HIL."""

from collections.abc import Mapping
from math import cos, sin, tau
from typing import Any

import numpy as np

from mpc2c.link.protocol import NO_PIN
from mpc2c.problem.mpc import MPC
from mpc2c.rig import devices
from mpc2c.rig.devices import AS5600, MPU6050, AnalogInput, Channel, CustomSensor
from mpc2c.rig.hardware import Rig, get_measurement
from mpc2c.signals import Array
from mpc2c.target import esp32

_MPU6050_DATA_READY, _MPU6050_RANGE_SHIFT = 0x01, 3
_MPU6050_VALUE_COUNT, _MPU6050_DATA_WORDS = 7, 4
_AS5600_MAGNET_DETECTED = 0x20
_WORD_BYTES = 4


class RegisterLayout:
    """The `registers` of a `SensorReading`, as `firmware/rig/sensors.h` describes them."""

    def __init__(self, rig: Rig, mpc: MPC) -> None:
        self._rig, self._mpc = rig, mpc
        units = {signal.name: signal.unit for signal in mpc.measurements}
        self._channels = [
            [] if isinstance(sensor, AS5600) else sensor.get_channels(units)
            for sensor in rig.polled_sensors
        ]
        sizes = [
            1 + (_MPU6050_DATA_WORDS if isinstance(s, MPU6050) else 1) for s in rig.polled_sensors
        ]
        *self.status_indices, self.word_count = np.cumsum([0, *sizes]).tolist()
        """`status_indices` has the index of each polled sensor's first word. Its data follows."""

    @property
    def channels(self) -> list[Channel]:
        return [channel for channels in self._channels for channel in channels]

    def build_sensor_tables(self) -> list[dict[str, Any]]:
        """Return the initializer of each C `SensorConfig`. A field that is None is omitted."""
        tables = []
        custom_names = [s.names for s in self._rig.sensors if isinstance(s, CustomSensor)]
        for position, sensor in enumerate(self._rig.polled_sensors):
            table: dict[str, Any] = {
                "kind": None,
                "register_index": self.status_indices[position],
                "index": sum(map(len, self._channels[:position])),
                "channel_count": len(self._channels[position]),
                "bus": NO_PIN,
                **dict.fromkeys(("pins", "address", "settings", "center_angle")),
                **dict.fromkeys(("min_count", "max_count")),
            }
            if isinstance(sensor, AS5600 | MPU6050):
                table["bus"] = self._rig.i2c_buses.index(tuple(sensor.pins))
                table["pins"], table["address"] = list(sensor.pins), int(sensor.address)
            else:
                table["min_count"], table["max_count"] = sensor.limits
            match sensor:
                case MPU6050():
                    table["kind"], table["settings"] = "MPU6050", _get_mpu6050_settings(sensor)
                case AS5600():
                    table["kind"], table["index"] = "AS5600", self._rig.encoders.index(sensor)
                    table["center_angle"] = self._get_raw_angle(sensor, 0)
                case AnalogInput():
                    table["kind"], table["address"] = "ADC", esp32.ADC_PINS.index(sensor.pin)
                case CustomSensor():
                    table["kind"], table["address"] = "CUSTOM", custom_names.index(sensor.names)
            tables.append(table | {"kind": f"SENSOR_KIND_{table['kind']}"})
        return tables

    def encode(self, values: Mapping[str, float], encoder_counts: Array) -> Array:
        """Return the int32 words that the sensors would give.

        `values` has each channel's measurement, and `encoder_counts` each encoder's total counts.
        """
        content = b""
        for sensor, channels in zip(self._rig.polled_sensors, self._channels, strict=True):
            counts = np.nan_to_num([(values[c.name] - c.offset) / c.scale for c in channels])
            if isinstance(sensor, AS5600):
                angle = self._get_raw_angle(
                    sensor, encoder_counts[self._rig.encoders.index(sensor)]
                )
                data = bytes([_AS5600_MAGNET_DETECTED]) + angle.to_bytes(2)
            elif isinstance(sensor, MPU6050):
                data = bytes([_MPU6050_DATA_READY]) + _encode_mpu6050(sensor, channels, counts)
            else:
                data = _round_to_range(counts, *sensor.count_range).astype("<i4").tobytes()
            content += bytes(_WORD_BYTES) + data + bytes(-len(data) % _WORD_BYTES)
        return np.frombuffer(content, "<i4").copy()

    def _get_raw_angle(self, encoder: AS5600, total_counts: int) -> int:
        origin = encoder.get_origin_count(get_measurement(self._mpc, encoder.names[0]))
        return (origin + int(total_counts)) % round(encoder.counts)


def _get_mpu6050_settings(sensor: MPU6050) -> list[int]:
    """Return SMPLRT_DIV, CONFIG, GYRO_CONFIG and ACCEL_CONFIG."""
    return [
        0,
        1 + devices.MPU6050_BANDWIDTHS_HZ.index(sensor.bandwidth),
        list(devices.MPU6050_COUNTS_PER_DEG_S).index(sensor.gyro_range) << _MPU6050_RANGE_SHIFT,
        list(devices.MPU6050_COUNTS_PER_G).index(sensor.accelerometer_range)
        << _MPU6050_RANGE_SHIFT,
    ]


def _encode_mpu6050(sensor: MPU6050, channels: list[Channel], counts: Array) -> bytes:
    """Return ACCEL_XOUT_H to GYRO_ZOUT_L. A tilt is simulated as 1 g in that direction."""
    values = np.zeros(_MPU6050_VALUE_COUNT)
    gravity = devices.MPU6050_COUNTS_PER_G[sensor.accelerometer_range]
    for channel, count in zip(channels, counts, strict=True):
        angle = count % 2**32 * tau / 2**32
        parts = [gravity * sin(angle), gravity * cos(angle)] if channel.sources[1] else [count]
        for source, part in zip(channel.sources, parts, strict=False):
            values[abs(source) - 1] = part if source > 0 else -part
    return _round_to_range(values, -(2**15), 2**15 - 1).astype(">i2").tobytes()


def _round_to_range(values: Array, low: int, high: int) -> Array:
    return np.asarray(np.rint(values).clip(low, high))
