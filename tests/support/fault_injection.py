"""A serial port that corrupts bytes, and a protocol fuzzer, for tests and benchmarks."""

import random
import struct
import subprocess
from collections import Counter

import numpy as np

from mpc2c.link.channel import Frame, FrameDecoder, encode_frame
from mpc2c.link.protocol import MESSAGES, REPLY_BIT, CommandFlag, MessageKind, get_max_body_words
from mpc2c.link.session import Session
from mpc2c.rig.simulation import SimulatedRig


class FaultyPort:
    """Drops, bit-flips or duplicates the fraction `error_rate` of the bytes in each direction."""

    def __init__(self, serial_port, error_rate, seed=0):
        self._port, self.error_rate, self._random = serial_port, error_rate, random.Random(seed)
        self.fault_count = 0

    @property
    def in_waiting(self):
        return self._port.in_waiting

    def read(self, size):
        return self._corrupt(self._port.read(size))

    def write(self, content):
        return self._port.write(self._corrupt(content))

    def _corrupt(self, content):
        corrupted = bytearray()
        for byte in content:
            if self._random.random() >= self.error_rate:
                corrupted.append(byte)
                continue
            self.fault_count += 1
            corrupted += bytes(
                self._random.choice([[], [byte ^ 1 << self._random.randrange(8)], [byte] * 2])
            )
        return bytes(corrupted)


def run_disturbed_rig(serial_port, case, steps):
    """Return the telemetry and retransmission count of a run with periodic speed disturbances.

    The estimator has state, so one lost, duplicated or corrupted step would change later records.
    """
    session, rng = Session(serial_port), np.random.default_rng(0)
    simulation = SimulatedRig(session, case.mpc, case.rig)
    simulation.move_to(simulation.point)
    simulation.press_button()
    speeds = [
        i
        for i, s in enumerate(case.mpc.states)
        if any(e.speed == s.name for e in case.rig.encoders)
    ]
    sizes = np.array([case.mpc.states[i].high for i in speeds])
    records = []
    for step in range(steps):
        if step % 50 == 0:
            simulation.point[speeds] += 0.2 * sizes * rng.uniform(-1, 1, len(speeds))
        records.append(simulation.step())
    return np.array(records), session.channel.retransmit_count


def fuzz_server(program, description, count, seed=0):
    """Feed `count` frames to the native program, and count its replies by kind.

    Most frames have a valid CRC, so that they reach the request handlers.
    """
    rng, sizes = random.Random(seed), description.sizes
    item_words = {
        k: m.request.get_dtype(sizes).itemsize // 4 for k, m in MESSAGES.items() if m.request
    }
    boundary_values = [0, 1, 2**31 - 1, 2**31, 2**32 - 1, 29_999, 30_000, 2**32 - 30_000]
    weighted_kinds = [*MESSAGES, *[MessageKind.STEP] * 30, *[MessageKind.COMMAND] * 6]

    def generate_word(is_plausible):
        if is_plausible:
            return rng.randrange(4)
        return (
            rng.choice(boundary_values)
            if rng.random() < 0.3
            else rng.getrandbits(rng.randint(1, 32))
        )

    def generate_frame(sequence):
        kind = rng.choice(weighted_kinds) if rng.random() < 0.95 else rng.randrange(256)
        # Alternate blocks have mostly plausible values, so that the motors run.
        words, is_plausible = (
            item_words.get(kind, 0),
            rng.random() < (0.97 if sequence // 500 % 2 else 0.3),
        )
        if rng.random() < 0.1:
            words = rng.choice(
                [words * rng.randrange(30), rng.randrange(get_max_body_words(sizes) + 8)]
            )
        body = [generate_word(is_plausible) for _ in range(words)]
        if kind == MessageKind.COMMAND and is_plausible and body:
            body[0] = rng.choice([CommandFlag.CLEAR | CommandFlag.ARM, rng.randrange(32)])
        if kind == MessageKind.STEP and is_plausible and len(body) > 2:
            body[0], body[2] = 0, 0  # On time, and with no alarm.
        encoded = encode_frame(
            Frame(kind, sequence - (rng.random() < 0.02), struct.pack(f"<{words}I", *body))
        )
        if rng.random() < 0.85:
            return encoded
        offset = rng.randrange(len(encoded))
        return (
            encoded[:offset]
            + rng.randbytes(rng.choice([0, 1, 2, 40, 700]))
            + encoded[offset + rng.randrange(3) :]
        )

    stream = b"".join(map(generate_frame, range(1, count + 1))) + encode_frame(
        Frame(MessageKind.HELLO, 0)
    )
    result = subprocess.run([program], input=stream, capture_output=True, timeout=600)
    assert (result.returncode, result.stderr.decode()) == (0, "")
    replies = FrameDecoder().feed(result.stdout)
    assert all(replies)
    assert (replies[-1].kind, replies[-1].sequence) == (MessageKind.HELLO | REPLY_BIT, 0)
    kinds = Counter(MessageKind(reply.kind ^ REPLY_BIT).name for reply in replies)
    steps = [reply.body for reply in replies if reply.kind == MessageKind.STEP | REPLY_BIT]
    return kinds | Counter(driving=sum(body[4] != 0 for body in steps))
