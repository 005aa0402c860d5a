"""Port discovery, opening and the handshake, on pseudo-terminals and on mocks of real ports."""

import errno
import os
import termios
import time
from types import SimpleNamespace

import pytest
import serial
from serial.tools import list_ports
from serial.tools.list_ports_common import ListPortInfo

from mpc2c.errors import InputError
from mpc2c.link import session as session_module
from mpc2c.link.channel import (
    Channel,
    Frame,
    FrameDecoder,
    LinkError,
    LinkTimeoutError,
    encode_frame,
    find_port,
    open_port,
)
from mpc2c.link.protocol import BAUD_RATE, REPLY_BIT, MessageKind
from mpc2c.link.session import Session, WrongFirmwareError, perform_handshake


def mock_usb_ports(monkeypatch, **vendors):
    found = [ListPortInfo(device, skip_link_detection=True) for device in vendors]
    for port in found:
        port.vid = vendors[port.device]
    monkeypatch.setattr(list_ports, "comports", lambda: found)


@pytest.fixture
def terminal():
    master_fd, slave_fd = os.openpty()
    with os.fdopen(master_fd, "rb", buffering=0) as device, os.fdopen(slave_fd, "rb"):
        yield SimpleNamespace(name=os.ttyname(slave_fd), unplug=device.close)


class ScriptedPort:
    """A serial port that replies to each request frame with `respond(frame)`."""

    def __init__(self, respond):
        self.respond, self.rx_buffer = respond, b""

    @property
    def in_waiting(self):
        return len(self.rx_buffer)

    def write(self, encoded):
        self.rx_buffer += self.respond(*FrameDecoder().feed(encoded))

    def read(self, size):
        data, self.rx_buffer = self.rx_buffer[:size], self.rx_buffer[size:]
        return data


def test_known_usb_bridge_is_preferred(monkeypatch):
    mock_usb_ports(monkeypatch, builtin=None, modem=0x1234, board=0x10C4)
    assert find_port() == "board"


def test_multiple_candidate_ports_are_listed(monkeypatch):
    mock_usb_ports(monkeypatch, one=0x10C4, two=0x1A86)
    with pytest.raises(InputError, match=r"(?s)--port one.*--port two"):
        find_port()


def test_no_candidate_port_is_reported(monkeypatch):
    mock_usb_ports(monkeypatch, builtin=None)
    with pytest.raises(InputError, match="no board found"):
        find_port()


def test_busy_port_is_reported(terminal):
    with open_port(terminal.name), pytest.raises(InputError, match="busy"):
        open_port(terminal.name)


def test_missing_port_and_regular_file_are_reported(tmp_path):
    with pytest.raises(InputError, match="no such port"):
        open_port(str(tmp_path / "port"))
    (tmp_path / "port").write_text("keep")
    with pytest.raises(InputError, match="not a usable serial port"):
        open_port(str(tmp_path / "port"))
    assert (tmp_path / "port").read_text() == "keep"


def test_permission_error_is_reported(monkeypatch, terminal):
    def deny_access(*_):  # File modes would not stop root.
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(serial.serialposix.os, "open", deny_access)
    with pytest.raises(InputError, match="dialout"):
        open_port(terminal.name)


@pytest.mark.parametrize(
    ("windows_error", "message"),
    [
        ("PermissionError(13, 'Zugriff verweigert', None, 5)", "busy"),
        ("FileNotFoundError(2, 'The system cannot find the file.', None, 2)", "no such port"),
        ("OSError(22, 'The semaphore timeout period has expired.', None, 121)", "semaphore"),
    ],
)
def test_windows_open_error_is_classified_without_errno(monkeypatch, windows_error, message):
    def fail_to_open(name, *_, **__):
        raise serial.SerialException(f"could not open port {name!r}: {windows_error}")

    monkeypatch.setattr(serial, "Serial", fail_to_open)
    with pytest.raises(InputError, match=message):
        open_port("COM3")


def test_pseudo_terminal_opens_without_macos_custom_baud_rate_ioctl(monkeypatch, terminal):
    def reject_ioctl(*_):
        raise OSError(errno.ENOTTY, "Inappropriate ioctl for device")

    monkeypatch.delattr(termios, f"B{BAUD_RATE}", raising=False)
    monkeypatch.setattr(serial.Serial, "BAUDRATE_CONSTANTS", {})
    monkeypatch.setattr(serial.Serial, "_set_special_baudrate", reject_ioctl)
    with open_port(terminal.name) as control_line:
        assert control_line.is_open


@pytest.mark.parametrize("name", ["/dev/ttyUSB0", "/dev/ttyS0", "/dev/tty.usbserial-1", "COM3"])
def test_hardware_port_opens_at_link_baud_rate(monkeypatch, name):
    monkeypatch.setattr(serial, "Serial", lambda _, baud_rate, **__: baud_rate)
    assert open_port(name) == BAUD_RATE


def test_disconnection_is_reported(terminal):
    with open_port(terminal.name) as control_line:
        terminal.unplug()
        with pytest.raises(LinkError, match="unplugged"):
            Channel(control_line).send_request(MessageKind.HELLO)


@pytest.mark.parametrize(
    "respond", [lambda _: b"", encode_frame, lambda _: b"Guru Meditation\0" * 9]
)
def test_no_reply_echo_and_garbage_time_out(respond):
    start_time = time.monotonic()
    with pytest.raises(LinkTimeoutError):
        Channel(ScriptedPort(respond)).send_request(MessageKind.HELLO, timeout_s=0.1)
    assert time.monotonic() - start_time < 5


def test_stale_reply_and_boot_text_are_ignored():
    def respond(request):
        stale = Frame(request.kind | REPLY_BIT, request.sequence ^ 1, b"old!")
        current = Frame(request.kind | REPLY_BIT, request.sequence, b"new!")
        return encode_frame(stale) + b"rst:0x1 (POWERON_RESET)\r\n" + encode_frame(current)

    assert Channel(ScriptedPort(respond)).send_request(MessageKind.HELLO) == b"new!"


def test_wrong_protocol_version_is_rejected():
    control_line = ScriptedPort(
        lambda request: encode_frame(Frame(request.kind | REPLY_BIT, request.sequence, b"v0.1"))
    )
    with pytest.raises(WrongFirmwareError, match="protocol"):
        Session(control_line)


@pytest.mark.parametrize(
    ("timeout_count", "expected"),
    # Each RTS write is followed by a DTR write, without which usbser.sys does not send it.
    [(0, []), (1, [("rts", True), ("dtr", False), ("rts", False), ("dtr", False)])],
)
def test_board_is_reset_only_after_timeout(monkeypatch, timeout_count, expected):
    changes, timeouts = [], [LinkTimeoutError()] * timeout_count

    class Port:
        def __setattr__(self, control_line, level):
            changes.append((control_line, level))

    def create_session(*_):
        if timeouts:
            raise timeouts.pop()
        return "session"

    monkeypatch.setattr(session_module, "Session", create_session)
    assert perform_handshake(Port()) == "session"
    assert changes == expected
