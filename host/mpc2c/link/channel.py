"""The transport: serial ports, COBS framing, and stop-and-wait requests with retransmission."""

import errno
import itertools
import os
import re
import secrets
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import serial
from cobs import cobs
from serial.tools import list_ports

from mpc2c.errors import CheckError, InputError
from mpc2c.link.protocol import BAUD_RATE, KIND_BITS, REPLY_BIT, ErrorCode, MessageKind

TIMEOUT_S = 5.0
SEQUENCE_MODULUS = 1 << (32 - KIND_BITS)
_READ_TIMEOUT_S = 0.02
_RETRANSMIT_TIMEOUT_S = 0.1
_MAX_DRAIN_S = 1.0
"""How long a retransmission is deferred while bytes keep arriving."""
_MIN_BATCH_WORDS = 8
_ATTEMPTS_PER_BATCH_SIZE = 8
_MAX_BUFFERED_BYTES = 1 << 16

_USB_BRIDGE_VENDOR_IDS = {0x10C4, 0x1A86, 0x0403, 0x303A}
"""Silicon Labs, WCH, FTDI and Espressif, who make the USB bridges on ESP32 boards."""
_PTY_PATH = re.compile(r"/dev/(pts/|ttys)\d+")
_PTY_BAUD_RATE = 38_400
"""A pseudo-terminal ignores its rate, but on macOS rejects the ioctl for a nonstandard one."""
_WINDOWS_ERRNOS = {2: errno.ENOENT, 3: errno.ENOENT, 5: errno.EBUSY, 32: errno.EBUSY}
"""By Win32 error code. A port that another process holds gives 5, ERROR_ACCESS_DENIED."""

_ERROR_MESSAGES = {
    ErrorCode.NO_SESSION: "the target restarted during the session, so its motors are off. "
    "Check its power supply, then run the command again",
    ErrorCode.MALFORMED: "the target rejected a request as malformed: flash it again",
    ErrorCode.NO_RIG: "this firmware has no rig: add `rig = Rig(...)` to the model and flash again",
    ErrorCode.MOTOR_RUNNING: "the rig is running: stop it with its button, then try again",
}


class LinkError(CheckError):
    """The target timed out, disconnected or rejected a request."""


class LinkTimeoutError(LinkError):
    """No valid reply arrived within the timeout."""


class SerialPort(Protocol):
    """The subset of `serial.Serial` that a channel uses. Reads and writes must time out."""

    @property
    def in_waiting(self) -> int: ...
    def read(self, size: int, /) -> bytes: ...
    def write(self, content: bytes, /) -> int | None: ...


def list_candidate_ports() -> dict[str, str]:
    """Return the device path and description of each port that may be a board."""
    usb_ports = [port for port in sorted(list_ports.comports()) if port.vid is not None]
    bridges = [port for port in usb_ports if port.vid in _USB_BRIDGE_VENDOR_IDS]
    return {port.device: port.description for port in bridges or usb_ports}


def find_port() -> str:
    """Return the only candidate port's device path."""
    ports = list_candidate_ports()
    if not ports:
        raise InputError("no board found: plug one in with a data cable, or name it with --port")
    if len(ports) > 1:
        options = "".join(f"\n  --port {device}   ({text})" for device, text in ports.items())
        raise InputError(f"{len(ports)} ports could be the board. Choose one:{options}")
    return next(iter(ports))


def open_port(name: str) -> serial.Serial:
    """Open a port exclusively. DTR and RTS both stay asserted, which resets no common board."""
    baud_rate = _PTY_BAUD_RATE if _PTY_PATH.fullmatch(os.path.realpath(name)) else BAUD_RATE
    try:
        return serial.Serial(
            name, baud_rate, timeout=_READ_TIMEOUT_S, write_timeout=TIMEOUT_S, exclusive=True
        )
    except (OSError, ValueError) as error:
        code = _get_errno(error)
        if code in (errno.EACCES, errno.EPERM):
            cause = (
                "permission denied. Join the port's group, usually with "
                "`sudo usermod -aG dialout $USER`, and log in again"
            )
        elif code in (errno.EBUSY, errno.EAGAIN):
            cause = "it is busy. Close the serial monitor or other program that has it open"
        elif code == errno.ENOENT:
            cause = "there is no such port. `mpc2c doctor` lists the available ports"
        else:
            cause = f"it is not a usable serial port ({error})"
        raise InputError(f"cannot open {name}: {cause}") from None


def _get_errno(error: Exception) -> int | None:
    """On Windows, pyserial sets no errno: its message ends with the repr of the `WinError`."""
    if match := re.search(r", None, (\d+)\)$", str(error)):
        return _WINDOWS_ERRNOS.get(int(match[1]))
    return getattr(error, "errno", None)


@dataclass(frozen=True)
class Frame:
    kind: int
    sequence: int
    body: bytes = b""


def encode_frame(frame: Frame) -> bytes:
    """Return the header word, the body and their CRC-32, COBS-encoded between zero bytes."""
    payload = (frame.kind | frame.sequence << KIND_BITS).to_bytes(4, "little") + frame.body
    # The leading zero terminates any noise. The trailing zero is doubled in case one is lost.
    return b"\0" + cobs.encode(payload + zlib.crc32(payload).to_bytes(4, "little")) + b"\0\0"


def _decode_frame(packet: bytes) -> Frame | None:
    try:
        decoded = cobs.decode(packet)
    except cobs.DecodeError:
        return None
    payload, crc = decoded[:-4], int.from_bytes(decoded[-4:], "little")
    if not payload or len(payload) % 4 or zlib.crc32(payload) != crc:
        return None
    sequence, kind = divmod(int.from_bytes(payload[:4], "little"), 1 << KIND_BITS)
    return Frame(kind, sequence, payload[4:])


class FrameDecoder:
    """Incrementally splits a byte stream into frames."""

    def __init__(self) -> None:
        self._buffer = b""

    def feed(self, received: bytes) -> list[Frame | None]:
        """Return the frames that `received` completes, with None for each corrupt packet."""
        *packets, remainder = (self._buffer + received).split(b"\0")
        self._buffer = remainder[-_MAX_BUFFERED_BYTES:]
        return [_decode_frame(packet) for packet in packets if packet]


class Channel:
    """Sends one request at a time. The target caches its last reply, so retransmission is safe."""

    def __init__(self, port: SerialPort) -> None:
        self.retransmit_count = 0
        self.batch_words = _MIN_BATCH_WORDS
        """The recommended body length. It halves after an error and grows after a success."""
        self._port = port
        self._decoder = FrameDecoder()
        # Random, because replies to a previous host process may still be in transit.
        self._sequence = secrets.randbelow(SEQUENCE_MODULUS)

    def send_request(
        self,
        kind: MessageKind,
        body: bytes | Callable[[], bytes] = b"",
        timeout_s: float = TIMEOUT_S,
    ) -> bytes:
        """Send a request until a valid reply arrives, and return the reply's body.

        For a request with no side effect, `body` may be a function that sizes the body by
        `batch_words`. It is called again after repeated errors.
        """
        deadline, current_body = time.monotonic() + timeout_s, None
        for attempt in itertools.count():
            if attempt % _ATTEMPTS_PER_BATCH_SIZE == 0:
                new_body = body() if callable(body) else body
                if new_body != current_body:
                    self._sequence, current_body = (self._sequence + 1) % SEQUENCE_MODULUS, new_body
                    request = encode_frame(Frame(kind, self._sequence, new_body))
            if reply := self._transmit_once(kind, request):
                break
            self.retransmit_count += 1
            self.batch_words = max(_MIN_BATCH_WORDS, self.batch_words // 2)
            if time.monotonic() > deadline:
                raise LinkTimeoutError(
                    f"no valid reply to {kind.name} within {timeout_s:g} s ({attempt + 1} "
                    "attempts): check the target's serial cable and power"
                )
        assert reply
        if reply.kind == MessageKind.REFUSED | REPLY_BIT:
            raise LinkError(_ERROR_MESSAGES[ErrorCode(int.from_bytes(reply.body, "little"))])
        if attempt == 0:  # Allow 1.5 times the longer body, in words.
            self.batch_words = max(self.batch_words, max(len(new_body), len(reply.body)) * 3 // 8)
        return reply.body

    def _transmit_once(self, kind: MessageKind, request: bytes) -> Frame | None:
        """Return the reply, or None after a corrupt frame or the retransmission timeout."""
        reply_kinds = (kind | REPLY_BIT, MessageKind.REFUSED | REPLY_BIT)
        try:
            self._port.write(request)
            deadline, is_corrupt = time.monotonic() + _RETRANSMIT_TIMEOUT_S, False
            while time.monotonic() <= deadline + _MAX_DRAIN_S:
                for frame in self._decoder.feed(self._port.read(max(1, self._port.in_waiting))):
                    if frame and frame.sequence == self._sequence and frame.kind in reply_kinds:
                        return frame
                    is_corrupt |= not frame or frame.kind == MessageKind.DAMAGED | REPLY_BIT
                if (is_corrupt or time.monotonic() > deadline) and not self._port.in_waiting:
                    break
        except OSError as error:
            raise LinkError(f"the target was unplugged or has stopped ({error})") from None
        return None
