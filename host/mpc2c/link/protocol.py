"""The link's messages and constants, declared once for the host and the firmware's `protocol.h`."""

import json
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, IntEnum, IntFlag

import numpy as np

BAUD_RATE = 460_800
"""PlatformIO uploads to an esp32dev at this rate, so any board that can be flashed supports it."""
KIND_BITS = 8
"""A frame's header word has the message kind in its low bits and the sequence number above."""
REPLY_BIT = 0x80
MIN_BODY_WORDS = 128
COUNTER_LIMIT = 30_000
"""An encoder's hardware counter resets to zero at plus or minus this value."""
DUTY_BITS = 11
EFFORT_BITS = 15
"""An effort is a signed fraction of a motor's full scale, with this many fractional bits."""
SPEED_BITS = 12
"""The estimator's speeds are in counts per period, with this many fractional bits."""
GAIN_BITS = 16
NO_PIN = -1

_CONSTANTS = {
    "LINK_BAUD_RATE": BAUD_RATE,
    "KIND_BITS": KIND_BITS,
    "REPLY_BIT": REPLY_BIT,
    "COUNTER_LIMIT": COUNTER_LIMIT,
    "DUTY_BITS": DUTY_BITS,
    "EFFORT_BITS": EFFORT_BITS,
    "SPEED_BITS": SPEED_BITS,
    "GAIN_BITS": GAIN_BITS,
    "NO_PIN": NO_PIN,
}


class MessageKind(IntEnum):
    HELLO = 1
    DESCRIBE = 2
    EVALUATE = 3
    COMMAND = 4
    TELEMETRY = 5
    SIMULATE = 6
    STEP = 7
    ADVANCE = 8
    REFUSED = 126
    DAMAGED = 127


class ErrorCode(IntEnum):
    """The body of a REFUSED reply."""

    NONE = 0
    NO_SESSION = 1
    MALFORMED = 2
    NO_RIG = 3
    MOTOR_RUNNING = 4


class Board(IntEnum):
    NATIVE = 0
    EMULATOR = 1
    ESP32 = 2


class CommandFlag(IntFlag):
    CLEAR = 1
    FOLLOW = 2
    ARM = 4
    JOG = 8
    STOP = 16


class DriveState(IntEnum):
    OFF = 0
    RUNNING = 1
    JOGGING = 2


class Fault(IntEnum):
    """The lowercase member names are public: they appear in CSV files and in `summary.json`."""

    NONE = 0
    LINK_LOST = 1
    MISSED_DEADLINE = 2
    IMPOSSIBLE_ENCODER = 3
    FROZEN_ENCODER = 4
    OUT_OF_DOMAIN = 5
    DAMAGED_WEIGHTS = 6
    WATCHDOG = 7
    SENSOR_TIMEOUT = 8
    SENSOR_READ_FAILED = 9
    MAGNET_LOST = 10
    SENSOR_OUT_OF_RANGE = 11


class AlarmFlag(IntFlag):
    """Errors that are detected outside the control step."""

    OVERRUN = 1
    WEIGHTS = 2
    SENSOR_TIMEOUT = 4


_ENUMS = (MessageKind, ErrorCode, Board, CommandFlag, DriveState, Fault, AlarmFlag)
SIZE_MACROS = (
    _INPUTS := "INPUT_COUNT",  # of a control step: the measurements, then the run-time parameters
    _OUTPUTS := "OUTPUT_COUNT",
    _ENCODERS := "ENCODER_COUNT",
    "STATE_COUNT",  # the measurements, which are the states if the plant declares none
    _REGISTERS := "REGISTER_COUNT",
    _NETWORK_INPUTS := "NETWORK_INPUT_COUNT",
    _ESTIMATES := "ESTIMATE_COUNT",  # the network's inputs, or 0 if the controller has no state
    _STATE_WORDS := "STATE_WORDS",
)


@dataclass(frozen=True)
class Field:
    """One uint32, or an int32 array whose `length` is one of `SIZE_MACROS`."""

    tag: int
    """Identifies the field in `VERSION`. Keep it when the field is renamed or moved."""
    name: str
    length: str = ""


class Layout:
    """A packed little-endian struct."""

    def __init__(self, name: str, *fields: Field) -> None:
        self.name, self.fields = name, fields

    def get_dtype(self, sizes: Mapping[str, int]) -> np.dtype:
        """`sizes` gives the value of each size macro that the fields use."""
        return np.dtype(
            [
                (field.name, "<i4", (sizes[field.length],)) if field.length else (field.name, "<u4")
                for field in self.fields
            ]
        )


DEVICE_INFO = Layout(
    "DeviceInfo",
    Field(1, "protocol_version"),
    Field(2, "board"),
    Field(3, "counter_mhz"),
    Field(4, "weights_intact"),
    Field(5, "description_words"),
)
INDEX_RANGE = Layout("IndexRange", Field(1, "first"), Field(2, "count"))
WORD = Layout("Word", Field(1, "value"))
INPUT_VECTOR = Layout("InputVector", Field(1, "inputs", _NETWORK_INPUTS))
EVALUATION = Layout(
    "Evaluation", Field(1, "flags"), Field(2, "elapsed"), Field(3, "outputs", _OUTPUTS)
)
STEP_REQUEST = Layout("StepRequest", Field(1, "reset"), Field(2, "inputs", _INPUTS))
STEP_RESULT = Layout("StepResult", *EVALUATION.fields, Field(4, "state", _STATE_WORDS))
COMMAND = Layout(
    "Command", Field(1, "flags"), Field(2, "inputs", _INPUTS), Field(3, "outputs", _OUTPUTS)
)
SENSOR_READING = Layout(
    "SensorReading",
    Field(1, "time_us"),
    Field(2, "button"),
    Field(3, "alarms"),
    Field(4, "counts", _ENCODERS),
    Field(5, "registers", _REGISTERS),
)
TELEMETRY_RECORD = Layout(
    "TelemetryRecord",
    Field(1, "step"),
    Field(2, "drive"),
    Field(3, "fault"),
    Field(4, "inputs", _INPUTS),
    Field(5, "outputs", _OUTPUTS),
    Field(6, "duty", _OUTPUTS),
    Field(7, "direction", _OUTPUTS),
    Field(8, "estimates", _ESTIMATES),
)


@dataclass(frozen=True)
class Message:
    """Each body is an array of its layout, or empty if the layout is None."""

    request: Layout | None
    reply: Layout | None
    requires_rig: bool = False


MESSAGES = {
    # HELLO and the first word of its reply are the same in every version of the protocol.
    MessageKind.HELLO: Message(None, DEVICE_INFO),
    MessageKind.DESCRIBE: Message(INDEX_RANGE, WORD),
    MessageKind.EVALUATE: Message(INPUT_VECTOR, EVALUATION),
    MessageKind.COMMAND: Message(COMMAND, WORD, requires_rig=True),
    MessageKind.TELEMETRY: Message(INDEX_RANGE, TELEMETRY_RECORD, requires_rig=True),
    MessageKind.SIMULATE: Message(None, None, requires_rig=True),
    MessageKind.STEP: Message(SENSOR_READING, TELEMETRY_RECORD, requires_rig=True),
    MessageKind.ADVANCE: Message(STEP_REQUEST, STEP_RESULT),
}

_REVISION = 1
"""Increment this when the meaning of a message changes and its declaration does not."""


def compute_version(messages: Mapping[MessageKind, Message]) -> int:
    """Return a CRC-32 of the constants, enum values and field layouts. No name affects it."""

    def list_fields(layout: Layout | None) -> list[tuple[int, int]]:
        fields = layout.fields if layout else ()
        return [(field.tag, ("", *SIZE_MACROS).index(field.length)) for field in fields]

    declarations = [
        _REVISION,
        list(_CONSTANTS.values()),
        [[member.value for member in enum] for enum in _ENUMS],
        [
            (kind, list_fields(message.request), list_fields(message.reply), message.requires_rig)
            for kind, message in messages.items()
        ],
    ]
    return zlib.crc32(json.dumps(declarations).encode())


VERSION = compute_version(MESSAGES)
SUPPORTED_VERSIONS = (VERSION, 0x94DCD9F7)
"""The second is that of mpc2c 0.1.0. Its firmware has no registers and no controller state, so the
arrays that it lacks are empty, and it is never sent ADVANCE."""


def get_max_body_words(sizes: Mapping[str, int]) -> int:
    """Return a build's longest body, which holds at least one item of any layout."""
    layouts = TELEMETRY_RECORD, SENSOR_READING, STEP_RESULT
    return max(MIN_BODY_WORDS, *(layout.get_dtype(sizes).itemsize // 4 for layout in layouts))


def generate_protocol_header(has_rig: bool) -> str:
    """Return the text of `protocol.h`."""
    messages = {
        kind.name.lower(): message
        for kind, message in MESSAGES.items()
        if has_rig or not message.requires_rig
    }
    requests = {name: message.request for name, message in messages.items() if message.request}
    replies = {name: message.reply for name, message in messages.items() if message.reply}
    layouts = dict.fromkeys([*requests.values(), *replies.values()])
    constants = [f"#define {name} {value}" for name, value in _CONSTANTS.items()]
    return "\n\n".join(
        [
            "/* The link's messages. Generated by mpc2c from mpc2c/link/protocol.py. */\n"
            "#pragma once",
            '#include <stdint.h>\n\n#include "generated/sizes.h"',
            "\n".join([f"#define PROTOCOL_VERSION {VERSION:#010x}u", *constants]),
            "#define WORD_COUNT(type) (sizeof(type) / sizeof(uint32_t))\n"
            "#define MAX_ITEMS(type) (MAX_BODY_WORDS / WORD_COUNT(type))",
            *map(_format_enum, _ENUMS),
            *map(_format_struct, layouts),
            _format_union("Request", requests),
            _format_union("Reply", replies) + "\n",
        ]
    )


def _format_enum(enum: type[Enum]) -> str:
    prefix = re.sub(r"\B(?=[A-Z])", "_", enum.__name__).upper()
    members = "".join(f"    {prefix}_{member.name} = {member.value},\n" for member in enum)
    return f"typedef enum {{\n{members}}} {enum.__name__};"


def _format_struct(layout: Layout) -> str:
    members = "".join(
        f"    int32_t {f.name}[{f.length}];\n" if f.length else f"    uint32_t {f.name};\n"
        for f in layout.fields
    )
    return f"typedef struct {{\n{members}}} {layout.name};"


def _format_union(name: str, layouts: dict[str, Layout]) -> str:
    members = "".join(
        f"    {layout.name} {member}[MAX_ITEMS({layout.name})];\n"
        for member, layout in layouts.items()
    )
    return f"typedef union {{\n    uint32_t words[MAX_BODY_WORDS];\n{members}}} {name};"
