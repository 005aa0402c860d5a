"""Values that flashed boards and stored files depend on. No rename may change one."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from mpc2c.integer.network import IntegerNetwork
from mpc2c.link.channel import Frame, encode_frame
from mpc2c.link.live import get_fault_name
from mpc2c.link.protocol import (
    MESSAGES,
    REPLY_BIT,
    SUPPORTED_VERSIONS,
    TELEMETRY_RECORD,
    VERSION,
    Fault,
    Field,
    Layout,
    MessageKind,
    compute_version,
)
from mpc2c.link.session import FirmwareDescription, JogResponse, SignalInfo
from mpc2c.rig.config import RigConfig
from support.shipped import get_swingup

SIZES = {"INPUT_COUNT": 3, "OUTPUT_COUNT": 1, "ENCODER_COUNT": 2, "NETWORK_INPUT_COUNT": 3}
SIZES |= {"REGISTER_COUNT": 0, "ESTIMATE_COUNT": 0}  # as in every firmware of mpc2c 0.1.0
SEQUENCE = 0x010203
FIELD_VALUES = {
    "protocol_version": 0x94DCD9F7,
    "board": 2,
    "counter_mhz": 240,
    "weights_intact": 1,
    "description_words": 143,
    "first": 5,
    "count": 9,
    "value": 77,
    "inputs": [1, -2, 3],
    "outputs": [-4],
    "flags": 6,
    "elapsed": 449,
    "time_us": 20_000,
    "button": 1,
    "alarms": 2,
    "counts": [-29_999, 12],
    "step": 300,
    "drive": 1,
    "fault": 4,
    "duty": [2048],
    "direction": [-1],
    "registers": [],
    "estimates": [],
}
REQUEST_AND_REPLY_HEX = {
    MessageKind.HELLO: (
        "00090103020134548fde0000",
        "000a81030201f7d9dc9402010102f0010102010101028f0101054bad89b50000",
    ),
    MessageKind.DESCRIBE: (
        "000602030201050101020901010561bb6a280000",
        "0006820302014d010105084f025c0000",
    ),
    MessageKind.EVALUATE: (
        "00060303020101010106feffffff030101057f4b91370000",
        "00068303020106010103c1010109fcfffffff20343870000",
    ),
    MessageKind.COMMAND: (
        "0006040302010601010201010106feffffff03010109fcffffff09d6ed7a0000",
        "0006840302014d0101058f466d9a0000",
    ),
    MessageKind.TELEMETRY: (
        "0006050302010501010209010105ee52f25c0000",
        "0007850302012c010102010101020401010201010106feffffff03010105"
        "fcffffff02080109ffffffffefda0e850000",
    ),
    MessageKind.SIMULATE: ("0009060302018d6c58430000", "000986030201b6da01ae0000"),
    MessageKind.STEP: (
        "000707030201204e01020101010202010106d18affff0c010105093bcb560000",
        "0007870302012c010102010101020401010201010106feffffff03010105"
        "fcffffff02080108ffffffff20f8f6010000",
    ),
}


def encode_message(kind, layout):
    body = b""
    if layout:
        dtype = layout.get_dtype(SIZES)
        body = np.array(tuple(FIELD_VALUES[name] for name in dtype.names), dtype).tobytes()
    return encode_frame(Frame(kind, SEQUENCE, body)).hex()


def test_protocol_version():
    assert SUPPORTED_VERSIONS == (VERSION, 0x94DCD9F7) and VERSION == 0xA9127A1A


@pytest.mark.parametrize("kind", REQUEST_AND_REPLY_HEX)
def test_message_bytes(kind):
    request = encode_message(kind, MESSAGES[kind].request)
    reply = encode_message(kind | REPLY_BIT, MESSAGES[kind].reply)
    assert (request, reply) == REQUEST_AND_REPLY_HEX[kind]


def test_fault_codes_and_names():
    assert {fault.value: get_fault_name(fault) for fault in Fault} == {
        0: "",
        1: "link_lost",
        2: "missed_deadline",
        3: "impossible_encoder",
        4: "frozen_encoder",
        5: "out_of_domain",
        6: "damaged_weights",
        7: "watchdog",
        8: "sensor_timeout",
        9: "sensor_read_failed",
        10: "magnet_lost",
        11: "sensor_out_of_range",
    }


def test_rig_checksum_of_the_controller_that_0_1_0_shipped():
    _, mpc, rig = get_swingup()
    stored = Path(__file__).with_name("swingup-0.1.0.json")
    quantized_network = IntegerNetwork.from_json(stored.read_text())
    assert RigConfig(rig, mpc, quantized_network).compute_checksum() == 2_076_523_592


@pytest.mark.parametrize(
    ("edit_fields", "is_compatible"),
    [
        (lambda fields: [replace(field, name=f"{field.name}_2") for field in fields], True),
        (lambda fields: [fields[1], fields[0], *fields[2:]], False),
        (lambda fields: [*fields, Field(9, "extra")], False),
        (lambda fields: [*fields[:-1], replace(fields[-1], length="INPUT_COUNT")], False),
    ],
    ids=["rename", "swap", "append", "resize"],
)
def test_protocol_version_depends_on_layouts_but_not_names(edit_fields, is_compatible):
    layout = Layout("Renamed", *edit_fields(TELEMETRY_RECORD.fields))
    messages = MESSAGES | {MessageKind.STEP: replace(MESSAGES[MessageKind.STEP], reply=layout)}
    assert (compute_version(messages) == VERSION) == is_compatible


def test_rig_checksum_depends_on_values_but_not_field_names():
    quantized_network, mpc, rig = get_swingup()
    config = RigConfig(rig, mpc, quantized_network)
    expected = config.compute_checksum()
    config.table = {f"{name}_2": value for name, value in config.table.items()}
    assert config.compute_checksum() == expected
    reversed_rig = replace(rig, motors=[replace(rig.motors[0], reverse=True)])
    assert RigConfig(reversed_rig, mpc, quantized_network).compute_checksum() != expected


def test_description_json():
    text = (
        '{"controller":7,"inputs":[{"name":"x","unit":"rad","step":0.5,"limits":null}],'
        '"outputs":[{"name":"u","unit":"V","step":0.25,"limits":[-3,4]}],"rig":9,"encoders":2,'
        '"states":1,"period_us":1000,"jog":[5],'
        '"responses":[{"motor":0,"state":1,"change":-2.5,"is_speed":true}]}'
    )
    description = FirmwareDescription(
        policy_id=7,
        inputs=(SignalInfo(name="x", unit="rad", step=0.5, limits=None),),
        outputs=(SignalInfo(name="u", unit="V", step=0.25, limits=(-3, 4)),),
        rig_checksum=9,
        encoder_count=2,
        state_count=1,
        period_us=1000,
        jog_outputs=(5,),
        jog_responses=(JogResponse(motor_index=0, state_index=1, change=-2.5),),
    )
    assert description.to_json() == text
    assert FirmwareDescription.from_json(text) == description
