"""The ESP32 port on the host, with a fake SDK and a plant on its pins."""

import ctypes
import os
import re
import select
import shutil
import subprocess
import threading
import tty
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

import numpy as np

from mpc2c.files import write_atomically
from mpc2c.loop.rollout import get_plant_simulator
from mpc2c.native import find_compiler
from support.targets import list_c_sources

SDK = Path(__file__).parents[1] / "firmware" / "sdk"
BOOT_TEXT = b"ets Jun  8 2016 00:22:57\r\n\r\nrst:0x1 (POWERON_RESET),boot:0x13\r\n\xf8\x00\x80"


def compile_port(directory):
    """Build a project's ESP32 firmware as a shared library."""
    port = directory / "firmware" / "ports" / "esp32"
    for source in port.rglob("*.c"):
        for header in re.findall(r'#include "(.+)"', source.read_text()):
            if not (directory / "firmware" / header).exists():
                write_atomically(directory / "sdk" / header, '#include "sdk.h"\n')
    flags = ["-std=gnu99", "-Wall", "-Werror", "-shared", "-fPIC", "-Wl,-Bsymbolic"]
    flags += re.findall(r"-Wl,\S+", (directory / "platformio.ini").read_text())
    includes = [f"-I{path}" for path in (directory / "firmware", directory / "sdk", SDK)]
    sources = [*list_c_sources(directory, "esp32"), *SDK.glob("*.c")]
    subprocess.run(
        [*find_compiler(), *flags, *includes, *sources, "-o", directory / "esp32.so"], check=True
    )
    return directory / "esp32.so"


class FakeEsp32:
    """A freshly booted board, and also its serial port. Time advances only in `advance_time`."""

    def __init__(self, library, reset_reason=1, rom_reset_reason=1):
        self._library = library
        self.boot(reset_reason, rom_reset_reason)

    def boot(self, reset_reason=1, rom_reset_reason=1):
        library_copy = shutil.copy(self._library, self._library.with_name(f"{uuid4().hex}.so"))
        self.chip = ctypes.CDLL(str(library_copy))
        self.chip.sdk_get_duty.restype = ctypes.c_double
        self._rx_buffer = BOOT_TEXT
        self.set("reset_reason", reset_reason)
        self.set("rom_reset_reason", rom_reset_reason)
        self.chip.esp32_start()

    def get(self, name, c_type=ctypes.c_int):
        return c_type.in_dll(self.chip, f"sdk_{name}").value

    def set(self, name, value):
        ctypes.c_int.in_dll(self.chip, f"sdk_{name}").value = value

    def get_duty(self, pin):
        return self.chip.sdk_get_duty(pin)

    def get_duty_range(self, pin):
        duty_range = (ctypes.c_double * 80).in_dll(self.chip, "sdk_duty_range")
        return duty_range[pin], duty_range[40 + pin]

    def take_trace(self):
        """Return every pin's instantaneous duty after each write since the last call."""
        rows = np.array((ctypes.c_double * 40 * 256).in_dll(self.chip, "sdk_trace"))
        row_count = self.get("trace_length")
        self.set("trace_length", 0)
        return rows[:row_count]

    def advance_time(self, seconds):
        self.chip.sdk_advance_time(round(seconds * 1e6))
        self.write(b"")

    def write(self, content):
        self.chip.sdk_uart_inject(content, ctypes.c_size_t(len(content)))
        self.chip.esp32_serve()
        buffer = ctypes.create_string_buffer(1 << 16)
        count = self.chip.sdk_uart_drain(buffer)
        self._rx_buffer += ctypes.string_at(buffer, count)
        assert self.get("error", ctypes.c_char_p) is None, self.get("error", ctypes.c_char_p)

    @property
    def in_waiting(self):
        return len(self._rx_buffer)

    def read(self, size):
        data, self._rx_buffer = self._rx_buffer[:size], self._rx_buffer[size:]
        return data


class PlantHarness:
    """A plant wired to the pins as `rig` says, implemented independently of `SimulatedRig`."""

    def __init__(self, board, mpc, rig):
        self.board, self.mpc, self.rig = board, mpc, rig
        self.point = rig.get_power_up_point(mpc)
        self.names = [signal.name for signal in mpc.inputs]
        self.travel = {encoder.pins: 0.0 for encoder in rig.encoders}
        self.counts = dict.fromkeys(self.travel, 0)
        self.disconnected_pins = set()

    def __getitem__(self, name):
        return self.point[self.names.index(name)]

    def get_controls(self):
        return np.array(
            list(
                map(
                    self._get_control,
                    self.rig.get_ordered_motors(self.mpc),
                    self.mpc.outputs,
                    strict=True,
                )
            )
        )

    def _get_control(self, motor, signal):
        def get_fraction(pin):
            duty = 1 - self.board.get_duty(pin) if motor.inverted else self.board.get_duty(pin)
            return max(0, duty - motor.dead_zone) / (1 - motor.dead_zone)

        match [self.board.get_duty(pin) for pin in motor.direction_pins]:
            case []:
                effort = get_fraction(motor.pwm[0]) - get_fraction(motor.pwm[1])
            case [forward]:
                effort = get_fraction(motor.pwm) * (2 * forward - 1)
            case [forward, backward]:
                effort = get_fraction(motor.pwm) * (forward - backward)
        return (-effort if motor.reverse else effort) * (motor.full_scale or signal.high)

    def run(self, seconds):
        for _ in range(round(seconds / self.mpc.dt)):
            before = self.point
            self.point = get_plant_simulator(self.mpc).step(
                before[None], self.get_controls()[None]
            )[0]
            for encoder in self.rig.encoders:
                i = self.names.index(encoder.names[0])
                mean = (self.point[i] + before[i]) / 2
                travel = self.point[i] - before[i] if encoder.position else mean * self.mpc.dt
                self.travel[encoder.pins] += travel
            for encoder in self.rig.encoders:
                parents = [e.pins for e in self.rig.encoders if encoder.relative_to in e.names]
                travel = self.travel[encoder.pins] - sum(map(self.travel.get, parents))
                self.turn_encoder(encoder.pins, round(travel / encoder.travel_per_count))
            self.board.advance_time(self.mpc.dt)

    def turn_encoder(self, pins, count):
        connected_pins = [-1 if pin in self.disconnected_pins else pin for pin in pins]
        self.board.chip.sdk_turn_encoder(
            *connected_pins, ctypes.c_long(self.counts[pins]), ctypes.c_long(count)
        )
        self.counts[pins] = count

    def press_button(self, seconds=0.15):
        self.run(0.15)
        self.board.chip.sdk_drive_input(self.rig.button, 0)
        self.run(seconds)
        self.board.chip.sdk_drive_input(self.rig.button, -1)


@contextmanager
def serve_on_pty(harness):
    """Serve the board on a pseudo-terminal. It takes a step after each request, or when idle."""
    master_fd, slave_fd = os.openpty()
    tty.setraw(slave_fd)
    done = threading.Event()

    def serve():
        while not done.is_set():
            if select.select([master_fd], [], [], 0.05)[0]:
                harness.board.write(os.read(master_fd, 1024))
            os.write(master_fd, harness.board.read(1 << 16))
            harness.run(harness.mpc.dt)

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        yield os.ttyname(slave_fd)
    finally:
        done.set()
        thread.join()
        os.close(master_fd)
        os.close(slave_fd)
