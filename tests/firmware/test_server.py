"""The firmware's side of the link, under the sanitizers, with corrupt and fuzzed input."""

import numpy as np
import pytest

from mpc2c.hil.verify import compare_evaluations, verify
from mpc2c.link.channel import Frame, FrameDecoder, encode_frame
from mpc2c.link.protocol import MESSAGES, REPLY_BIT, DriveState, MessageKind
from mpc2c.link.session import Session
from mpc2c.target.build import get_image_path
from support.fault_injection import FaultyPort, fuzz_server, run_disturbed_rig
from support.rigs import compile_stage, get_stage
from support.targets import open_target_port


@pytest.fixture
def program(tmp_path_factory):
    return get_image_path(compile_stage(tmp_path_factory, "native"), "native")


@pytest.fixture
def serial_port(program):
    with open_target_port("native", program) as serial_port:
        yield serial_port


def collect_replies(serial_port, encoded):
    """Send `encoded` and then HELLO, and return all replies before the reply to HELLO."""
    serial_port.write(encoded + encode_frame(Frame(MessageKind.HELLO, 999)))
    decoder, frames = FrameDecoder(), []
    for _ in range(500):
        frames += decoder.feed(serial_port.read(max(1, serial_port.in_waiting)))
        if frames and frames[-1].sequence == 999:
            return [(MessageKind(f.kind ^ REPLY_BIT), f.sequence, f.body) for f in frames[:-1]]
    raise AssertionError("no reply")


def test_program_is_built_with_sanitizers(program):
    assert b"__asan_init" in program.read_bytes() and b"__ubsan_handle" in program.read_bytes()


def test_fuzzed_frames_reach_every_handler_without_error(serial_port, program):
    kinds = fuzz_server(program, Session(serial_port).description, 20_000)
    assert all(
        kinds[kind.name] > 50 for kind in [*MESSAGES, MessageKind.REFUSED, MessageKind.DAMAGED]
    )
    assert kinds["driving"] > 50


def test_corrupted_bytes_do_not_change_actuation(serial_port):
    clean, _ = run_disturbed_rig(serial_port, get_stage(), 1_500)
    faulty, retransmit_count = run_disturbed_rig(FaultyPort(serial_port, 0.01), get_stage(), 1_500)
    assert retransmit_count > 500 and (clean["drive"] == DriveState.RUNNING).all()
    assert faulty.tobytes() == clean.tobytes()


def test_batch_size_shrinks_when_error_rate_rises(serial_port):
    faulty = FaultyPort(serial_port, 0)
    session = Session(faulty)
    for faulty.error_rate in (0, 0.01):
        assert verify(session, get_stage().quantized_network, 1_000).passed
    assert faulty.fault_count > 100


def test_every_byte_value_is_transferred_at_every_offset(serial_port):
    session = Session(serial_port)
    inputs = np.repeat(np.arange(256, dtype=np.uint8), 20).view(np.int32).reshape(256, 5)
    for _ in range(3):  # Batches grow, until runs of 254 bytes have no zero in them.
        assert (
            compare_evaluations(get_stage().quantized_network, inputs, session.evaluate(inputs))[0]
            == 0
        )


def test_single_bit_errors_are_rejected(serial_port):
    encoded = encode_frame(Frame(MessageKind.SIMULATE, 2))
    for index in range(1, len(encoded) - 2):
        for bit in range(8):
            corrupted = encoded[:index] + bytes([encoded[index] ^ 1 << bit]) + encoded[index + 1 :]
            _, *replies = collect_replies(
                serial_port, encode_frame(Frame(MessageKind.HELLO, 1)) + corrupted
            )
            assert {kind for kind, _, _ in replies} == {MessageKind.DAMAGED}


def test_retransmission_gets_cached_reply_and_stale_request_is_ignored(serial_port):
    step = bytes(20)
    frames = [
        (MessageKind.HELLO, 1),
        (MessageKind.SIMULATE, 2),
        *[(MessageKind.STEP, 3, step)] * 2,
        (MessageKind.SIMULATE, 2),
    ]
    frames += [(MessageKind.SIMULATE | REPLY_BIT, 4), (MessageKind.STEP, 4, step)]
    replies = collect_replies(
        serial_port, b"".join(encode_frame(Frame(*frame)) for frame in frames)
    )
    assert [(sequence, body[0]) for _, sequence, body in replies[2:]] == [(3, 0), (3, 0), (4, 1)]


def test_sequence_numbers_wrap(serial_port):
    frames = [Frame(MessageKind.HELLO, 2**24 - 1), Frame(MessageKind.SIMULATE, 0)]
    assert collect_replies(serial_port, b"".join(map(encode_frame, frames)))[1][:2] == (
        MessageKind.SIMULATE,
        0,
    )
