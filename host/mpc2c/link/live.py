"""Command a rig that runs on its own timer, and read, format and record its telemetry."""

import csv
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Self, TextIO

import numpy as np

from mpc2c.errors import InputError
from mpc2c.files import format_csv_header
from mpc2c.link.channel import TIMEOUT_S, LinkError
from mpc2c.link.protocol import CommandFlag, DriveState, Fault
from mpc2c.link.session import Session
from mpc2c.signals import Array

_POLL_INTERVAL_S = 0.01
_MAX_BATCHES_PER_POLL = 8

_FAULT_DESCRIPTIONS = {
    Fault.LINK_LOST: "the host sent no command within `link_timeout`",
    Fault.MISSED_DEADLINE: "a control step started late or overran: increase dt",
    Fault.IMPOSSIBLE_ENCODER: "an encoder exceeded its `top_speed`: check `counts` and its wiring",
    Fault.FROZEN_ENCODER: "an encoder did not count while its motor ran: check wiring and power",
    Fault.OUT_OF_DOMAIN: "the state stayed outside the controller's domain: widen its `region`",
    Fault.DAMAGED_WEIGHTS: "the weights in memory fail their checksum: reset or flash the board",
    Fault.WATCHDOG: "a watchdog, crash or brownout restarted the board and zeroed its encoders",
    Fault.SENSOR_TIMEOUT: "a sensor read was late: check for a stalled I2C bus or a slow hook",
    Fault.SENSOR_READ_FAILED: "a sensor did not reply or had no new data: check wiring and power",
    Fault.MAGNET_LOST: "an AS5600 detects no magnet: check the magnet's distance and mounting",
    Fault.SENSOR_OUT_OF_RANGE: "an analog or custom sensor left its `limits`: check its wiring",
}


def get_fault_name(fault: int) -> str:
    return Fault(fault).name.lower() if fault else ""


def describe_fault(fault: int) -> str:
    return f"fault {fault}, {get_fault_name(fault)}: {_FAULT_DESCRIPTIONS[Fault(fault)]}"


def get_status(record: Array) -> str:
    """Return the name of the record's fault, or of its drive state if it has none."""
    return get_fault_name(int(record["fault"])) or DriveState(int(record["drive"])).name.lower()


class LiveRig:
    """A context manager that stops the motors on exit, if it has commanded them.

    After `arm` or `jog`, call `poll` within the rig's `link_timeout`, or the firmware stops the
    motors. Each command returns a step number: the records of later steps show its effect.
    `wait` is called before each poll, to let the rig advance.
    """

    def __init__(
        self, session: Session, wait: Callable[[], None] = lambda: time.sleep(_POLL_INTERVAL_S)
    ) -> None:
        self.description = session.description
        inputs, estimates = self.description.inputs, self.description.estimates
        input_names = {signal.name for signal in inputs}
        self._estimate_indices = [i for i, s in enumerate(estimates) if s.name not in input_names]
        self.signals = (
            *inputs,
            *self.description.outputs,
            *(estimates[i] for i in self._estimate_indices),
        )
        """The controller's inputs, its outputs, and what it estimates under other names."""
        self.dropped_count = 0
        """The number of records that were overwritten before they were read."""
        self._session, self._wait = session, wait
        self._is_driving = False
        self._next_step = session.send_command()
        self._last_record_time = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        # After a link error, STOP would only time out, and the firmware stops by itself.
        if self._is_driving and not (error_type and issubclass(error_type, LinkError)):
            with suppress(LinkError):
                self._session.send_command(CommandFlag.STOP)

    def arm(self, reference: Array | None = None) -> int:
        """Start with `reference`, or with the firmware's table. A rig with a fault stays off."""
        if reference is not None:
            return self._send_drive_command(CommandFlag.ARM | CommandFlag.FOLLOW, inputs=reference)
        return self._send_drive_command(CommandFlag.ARM)

    def follow(self, reference: Array) -> int:
        """Send a running rig a new `reference_row`."""
        return self._send_drive_command(CommandFlag.FOLLOW, inputs=reference)

    def jog(self, motor_index: int) -> int:
        """Apply a small output to one motor, for a duration that the firmware sets."""
        outputs = np.diag(self.description.jog_outputs)[motor_index]
        return self._send_drive_command(CommandFlag.JOG, outputs=outputs)

    def stop(self) -> int:
        return self._send_drive_command(CommandFlag.STOP)

    def clear_fault(self) -> int:
        """The motors stay off until they are armed again."""
        return self._session.send_command(CommandFlag.CLEAR)

    def _send_drive_command(self, flags: CommandFlag, **values: Array) -> int:
        self._is_driving = True
        return self._session.send_command(flags, **values)

    def poll(self) -> Array:
        """Wait for one poll interval, and return the telemetry records since the last call."""
        self._wait()
        batches: list[Array] = []
        while len(batches) < _MAX_BATCHES_PER_POLL and (not batches or len(batches[-1])):
            if self._is_driving:
                self._session.send_command()
            batches.append(self._session.read_telemetry(self._next_step))
            if len(batches[-1]):
                end_step = int(batches[-1]["step"][-1]) + 1
                self.dropped_count += (end_step - self._next_step) % 2**32 - len(batches[-1])
                self._next_step, self._last_record_time = end_step % 2**32, time.monotonic()
        if time.monotonic() > self._last_record_time + TIMEOUT_S:
            raise LinkError(f"the target replies, but ran no control step for {TIMEOUT_S:g} s")
        return np.concatenate(batches)

    def wait_for_record(self, after_step: int = -1) -> Array:
        """Poll until there is a record later than `after_step`, and return the newest."""
        while not len(records := self.poll()) or int(records[-1]["step"]) <= after_step:
            pass
        return records[-1]

    def physical(self, records: Array) -> Array:
        """Return each record's `signals`, in physical units."""
        estimates = records["estimates"][..., self._estimate_indices]
        integers = np.concatenate([records["inputs"], records["outputs"], estimates], axis=-1)
        return integers * [signal.step for signal in self.signals]

    def reference_row(self, reference: Mapping[str, float]) -> Array:
        """Encode a physical value for every run-time parameter, for `arm` or `follow`."""
        parameters = self.description.inputs[self.description.state_count :]
        if set(reference) != {parameter.name for parameter in parameters}:
            names = ", ".join(parameter.name for parameter in parameters) or "none"
            raise InputError(f"give a value for each run-time parameter and no other: {names}")
        row = [0] * self.description.state_count
        for parameter in parameters:
            value = reference[parameter.name] / parameter.step
            low, high = parameter.limits or (-(2**62), 2**62)
            if not low - 1 <= value <= high + 1:
                raise InputError(
                    f"{parameter.name} must be from {low * parameter.step:.4g} "
                    f"to {high * parameter.step:.4g}, not {reference[parameter.name]:g}"
                )
            row.append(min(max(round(value), low), high))
        return np.array(row).astype(np.int32)


class CsvRecorder:
    """Writes telemetry as training data. A step with the controller off becomes a `#` comment."""

    def __init__(self, file: TextIO, rig: LiveRig) -> None:
        self.row_count = 0
        self._file, self._rig = file, rig
        self._writer = csv.writer(file, lineterminator="\n")
        names = [signal.name for signal in rig.signals]
        file.write(format_csv_header(["time_s"], names, ["status"]))

    def write_records(self, records: Array) -> None:
        for record, values in zip(records, self._rig.physical(records), strict=True):
            time_s = int(record["step"]) * self._rig.description.period_us / 1e6
            prefix = "" if record["drive"] == DriveState.RUNNING else "# "
            numbers = (f"{value:.10g}" for value in values)
            self._writer.writerow([f"{prefix}{time_s}", *numbers, get_status(record)])
        self.row_count += len(records)
        self._file.flush()
