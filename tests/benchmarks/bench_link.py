"""The link's speed, and endurance tests of the committed swing-up firmware."""

import tempfile
import time
from pathlib import Path

import numpy as np

from mpc2c.hil.timing import measure_timing
from mpc2c.hil.verify import verify
from mpc2c.link.protocol import DriveState
from mpc2c.link.session import Session
from support.fault_injection import FaultyPort, fuzz_server, run_disturbed_rig
from support.shipped import build_clone, get_swingup, run_swingup
from support.targets import open_target_port

MINUTES, EXCHANGES, FUZZED_FRAMES = 10, 100_000, 1_000_000
UPRIGHT_RAD = 0.05


def time_call(call, *arguments):
    start_time = time.perf_counter()
    return call(*arguments), time.perf_counter() - start_time


def benchmark_vectors(session):
    result, seconds = time_call(verify, session, get_swingup().quantized_network)
    print(f"{result.text}, in {seconds:.2f} s")
    print(measure_timing(session, get_swingup().quantized_network).text)
    assert result.passed


def benchmark_long_run(session):
    (angles, wrap_count, last), seconds = time_call(run_swingup, session, 60 * MINUTES)
    settling_step = np.flatnonzero(abs(angles) > UPRIGHT_RAD)[-1] + 1
    print(
        f"{MINUTES} minutes from raw counts: "
        f"upright from {settling_step * get_swingup().mpc.dt:.2f} s, "
        f"within {abs(angles[500:]).max():.4f} rad after 10 s, {wrap_count} counter wraps, "
        f"{len(angles) / seconds:,.0f} exchanges a second"
    )
    assert settling_step < 500 and wrap_count and last["drive"] == DriveState.RUNNING


def benchmark_faulty_link(serial_port):
    clean, _ = run_disturbed_rig(serial_port, get_swingup(), EXCHANGES)
    faulty = FaultyPort(serial_port, 0.01)
    (records, retransmit_count), seconds = time_call(
        run_disturbed_rig, faulty, get_swingup(), EXCHANGES
    )
    mismatch_count, running = (
        (records != clean).sum(),
        (records["drive"] == DriveState.RUNNING).sum(),
    )
    print(
        f"{EXCHANGES:,} exchanges ({running:,} driving) "
        f"through {faulty.fault_count:,} corrupted bytes: "
        f"{mismatch_count} differ from a clean run, "
        f"{retransmit_count:,} retransmissions, in {seconds:.0f} s"
    )
    assert not mismatch_count and running == EXCHANGES


def main():
    with tempfile.TemporaryDirectory() as scratch:
        emulated, seconds = time_call(build_clone, Path(scratch, "emulator"), "emulator")
        print(f"pio run -e emulator: {seconds:.1f} s")
        with open_target_port("emulator", emulated) as serial_port:
            session = Session(serial_port)
            benchmark_vectors(session)
            benchmark_long_run(session)
            benchmark_faulty_link(serial_port)
        sanitized = build_clone(Path(scratch, "native"), "native", sanitize=True)
        replies = fuzz_server(sanitized, session.description, FUZZED_FRAMES)
        print(f"{FUZZED_FRAMES:,} fuzzed frames under ASan and UBSan, no fault: {dict(replies)}")


if __name__ == "__main__":
    main()
