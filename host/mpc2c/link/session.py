"""A session with one firmware: the handshake, its description, and one method for each message."""

import json
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import serial
from numpy.typing import ArrayLike

from mpc2c.errors import CheckError
from mpc2c.link import protocol
from mpc2c.link.channel import TIMEOUT_S, Channel, LinkError, LinkTimeoutError, SerialPort
from mpc2c.link.protocol import MESSAGES, Board, CommandFlag, Layout, MessageKind
from mpc2c.signals import Array

_BOOT_TIMEOUT_S = 1.5
_RESET_PULSE_S = 0.1

# The description's JSON keys, in field order. Flashed boards hold them, so they never change.
_SIGNAL_KEYS = ("name", "unit", "step", "limits")
_JOG_RESPONSE_KEYS = ("motor", "state", "change", "is_speed")
_DESCRIPTION_KEYS = (
    *("controller", "inputs", "outputs", "rig", "encoders"),
    *("states", "period_us", "jog", "responses"),
)
_OPTIONAL_KEYS = ("registers", "estimates", "state_words", "step_id")
"""These follow the others, and are left out if they are zero or empty."""


class WrongFirmwareError(CheckError):
    """The target's protocol version, controller or rig is not the expected one."""


@dataclass(frozen=True)
class SignalInfo:
    name: str
    unit: str
    step: float
    """The physical value of one integer step."""
    limits: tuple[int, int] | None
    """In integer steps. None for a periodic signal that covers a full turn."""


@dataclass(frozen=True)
class JogResponse:
    """The change of a state that the model predicts for one motor's jog."""

    motor_index: int
    state_index: int
    change: float
    is_speed: bool = True


@dataclass(frozen=True)
class FirmwareDescription:
    """Metadata stored in the firmware, so that the host can use a board without any local files."""

    policy_id: int
    inputs: tuple[SignalInfo, ...]
    outputs: tuple[SignalInfo, ...]
    rig_checksum: int = 0
    """This field and those up to `register_count` are zero or empty without a rig."""
    encoder_count: int = 0
    state_count: int = 0
    period_us: int = 0
    jog_outputs: tuple[int, ...] = ()
    """For each motor, the integer output that the direction check applies."""
    jog_responses: tuple[JogResponse, ...] = ()
    register_count: int = 0
    estimates: tuple[SignalInfo, ...] = ()
    """The network's inputs, if the controller has a state. Otherwise they are `inputs`."""
    state_words: int = 0
    step_id: int = 0
    """The ID of a controller with a state. `policy_id` is always that of its network alone."""

    @property
    def sizes(self) -> dict[str, int]:
        """The value of each of the protocol's size macros."""
        counts = [len(self.inputs), len(self.outputs), self.encoder_count, self.state_count]
        counts += [self.register_count, len(self.estimates or self.inputs)]
        counts += [len(self.estimates), self.state_words]
        return dict(zip(protocol.SIZE_MACROS, counts, strict=True))

    def to_json(self) -> str:
        content = dict(zip(_DESCRIPTION_KEYS + _OPTIONAL_KEYS, astuple(self), strict=True))
        for key, item_keys in (
            ("inputs", _SIGNAL_KEYS),
            ("outputs", _SIGNAL_KEYS),
            ("responses", _JOG_RESPONSE_KEYS),
            ("estimates", _SIGNAL_KEYS),
        ):
            content[key] = [dict(zip(item_keys, item, strict=True)) for item in content[key]]
        content = {key: item for key, item in content.items() if item or key not in _OPTIONAL_KEYS}
        return json.dumps(content, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str | bytes) -> FirmwareDescription:
        def read_values(item: dict[str, Any], keys: tuple[str, ...]) -> list[Any]:
            return [tuple(item[key]) if isinstance(item[key], list) else item[key] for key in keys]

        content = {"registers": 0, "estimates": [], "state_words": 0, "step_id": 0} | json.loads(
            text
        )
        for key in ("inputs", "outputs", "estimates"):
            content[key] = [SignalInfo(*read_values(item, _SIGNAL_KEYS)) for item in content[key]]
        content["responses"] = [
            JogResponse(*read_values(item, _JOG_RESPONSE_KEYS)) for item in content["responses"]
        ]
        return cls(*read_values(content, _DESCRIPTION_KEYS + _OPTIONAL_KEYS))


class Session:
    """Replies are NumPy structured arrays with the fields that `protocol` declares."""

    def __init__(self, port: SerialPort, timeout_s: float = TIMEOUT_S) -> None:
        self.channel = Channel(port)
        body = self.channel.send_request(MessageKind.HELLO, timeout_s=timeout_s)
        if (version := int.from_bytes(body[:4], "little")) not in protocol.SUPPORTED_VERSIONS:
            raise WrongFirmwareError(
                f"the target has protocol version {version:08x}, not {protocol.VERSION:08x}"
            )
        self._dtypes, self._max_body_words = _build_dtypes({}), protocol.MIN_BODY_WORDS
        info = self._unpack(protocol.DEVICE_INFO, body, 1)[0]
        self.board = Board(info["board"])
        self.counter_mhz = int(info["counter_mhz"])
        """The rate of the counter that measures `elapsed`, or 0 if it counts instructions."""
        self.weights_intact = bool(info["weights_intact"])
        self.description = self._read_description(int(info["description_words"]))
        self._dtypes = _build_dtypes(self.description.sizes)
        self._max_body_words = protocol.get_max_body_words(self.description.sizes)

    @property
    def target(self) -> str:
        return self.board.name.lower()

    def evaluate(self, inputs: Array) -> Array:
        """Return the target's `Evaluation` of each row of the network's integer `inputs`."""
        return self._request_batches(MessageKind.EVALUATE, inputs)

    def advance(self, inputs: Array, resets: ArrayLike) -> Array:
        """Run `policy_step_q` on each row of `inputs` in turn, and return each `StepResult`.

        The target keeps the state between calls. Where `resets` is true, it first initializes it.
        """
        rows = np.column_stack([np.broadcast_to(resets, len(inputs)), inputs])
        return self._request_batches(MessageKind.ADVANCE, rows)

    def send_command(self, flags: CommandFlag | None = None, **values: ArrayLike) -> int:
        """Queue a command for the next control step, and return that step's number.

        FOLLOW takes `inputs` and JOG takes `outputs`. Any command is also a heartbeat.
        """
        return int(self._request_item(MessageKind.COMMAND, flags=flags or 0, **values)["value"])

    def read_telemetry(self, first_step: int) -> Array:
        """Return one batch of the records from `first_step` on that are still in the buffer."""
        return self._request_range(MessageKind.TELEMETRY, protocol.TELEMETRY_RECORD, first_step)

    def start_simulation(self) -> None:
        """Switch to a fresh control loop that drives no pin and runs only on `simulate_step`."""
        self.channel.send_request(MessageKind.SIMULATE)

    def simulate_step(
        self,
        time_us: int,
        counts: ArrayLike,
        button: bool = False,
        alarms: int = 0,
        registers: ArrayLike = 0,
    ) -> Array:
        """Run one control step on raw counters and registers, and return its `TelemetryRecord`."""
        return self._request_item(
            MessageKind.STEP,
            time_us=time_us % 2**32,
            counts=counts,
            button=button,
            alarms=alarms,
            registers=registers,
        )

    def _read_description(self, word_count: int) -> FirmwareDescription:
        text = b""
        while len(text) < 4 * word_count:
            words = self._request_range(MessageKind.DESCRIBE, protocol.WORD, len(text) // 4)
            if not len(words):
                raise LinkError("the firmware's description is truncated: flash the target again")
            text += words.tobytes()
        return FirmwareDescription.from_json(text.rstrip(b"\0"))

    def _get_batch_size(self, *layouts: Layout) -> int:
        item_words = max(self._dtypes[layout].itemsize for layout in layouts) // 4
        return min(self._max_body_words // item_words, self.channel.batch_words // item_words + 1)

    def _request_batches(self, kind: MessageKind, rows: Array) -> Array:
        """Send each row of words as one item, and return one reply item for each."""
        request, reply = MESSAGES[kind].request, MESSAGES[kind].reply
        assert request and reply
        remaining = np.ascontiguousarray(rows, "<i4")
        replies, batch = [np.empty(0, self._dtypes[reply])], remaining

        def build_body() -> bytes:
            nonlocal batch
            batch = remaining[: self._get_batch_size(request, reply)]
            return batch.tobytes()

        while len(remaining):
            body = self.channel.send_request(kind, build_body)
            replies.append(self._unpack(reply, body, len(batch)))
            remaining = remaining[len(batch) :]
        return np.concatenate(replies)

    def _request_range(self, kind: MessageKind, layout: Layout, first: int) -> Array:
        def build_body() -> bytes:
            return self._pack(protocol.INDEX_RANGE, first=first, count=self._get_batch_size(layout))

        return self._unpack(layout, self.channel.send_request(kind, build_body), None)

    def _request_item(self, kind: MessageKind, **fields: ArrayLike) -> Array:
        message = MESSAGES[kind]
        assert message.request and message.reply
        body = self.channel.send_request(kind, self._pack(message.request, **fields))
        return self._unpack(message.reply, body, 1)[0]

    def _pack(self, layout: Layout, **fields: ArrayLike) -> bytes:
        item = np.zeros((), self._dtypes[layout])
        for name, value in fields.items():
            item[name] = value
        return item.tobytes()

    def _unpack(self, layout: Layout, body: bytes, expected_count: int | None) -> Array:
        count, remainder = divmod(len(body), self._dtypes[layout].itemsize)
        if remainder or expected_count not in (None, count):
            raise LinkError(
                f"the target's {layout.name} reply has the wrong size, {len(body)} bytes: "
                "flash it again"
            )
        return np.frombuffer(body, self._dtypes[layout])


def _build_dtypes(sizes: Mapping[str, int]) -> dict[Layout, np.dtype]:
    """Return the dtype of each layout whose array lengths are all in `sizes`."""
    return {
        layout: layout.get_dtype(sizes)
        for message in MESSAGES.values()
        for layout in (message.request, message.reply)
        if layout and all(field.length in sizes for field in layout.fields if field.length)
    }


def perform_handshake(port: serial.Serial) -> Session:
    """Reset the board only after a timeout: a reset stops a running rig and clears its fault."""
    with suppress(LinkTimeoutError):
        return Session(port, _BOOT_TIMEOUT_S)
    # RTS without DTR holds EN low. A pseudo-terminal has no modem control lines.
    with suppress(OSError):
        _set_reset_line(port, True)
        time.sleep(_RESET_PULSE_S)
        _set_reset_line(port, False)
    return Session(port)


def _set_reset_line(port: serial.Serial, asserted: bool) -> None:
    port.rts = asserted
    port.dtr = False  # Windows' usbser.sys sends a new RTS level only when DTR is written.
