"""`mpc2c monitor`: connect to a rig, display its telemetry, and record it."""

import shlex
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from math import inf
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.text import Text

from mpc2c.errors import CheckError, InputError
from mpc2c.integer.controller import IntegerController
from mpc2c.link.live import CsvRecorder, LiveRig, describe_fault, get_status
from mpc2c.link.protocol import Board
from mpc2c.link.session import Session, WrongFirmwareError
from mpc2c.pipeline.result import Result, get_default_output_directory, read_integer_controller
from mpc2c.rig.motor_check import check_motors
from mpc2c.signals import Array
from mpc2c.target.connect import connect

_LOG_INTERVAL_S = 1.0


def parse_reference(follow: str | None, arm: bool) -> dict[str, float]:
    """Parse the value of `--follow`."""
    if follow is None:
        return {}
    if not arm:
        raise InputError("--follow runs the motors, so it needs --arm")
    try:
        pairs = [item.split("=") for item in follow.split(",")]
        values = {name.strip(): float(value) for name, value in pairs}
    except ValueError:
        raise InputError(f"--follow takes NAME=NUMBER,..., not {follow!r}") from None
    if len(values) < len(pairs):
        raise InputError(f"--follow names a parameter twice in {follow!r}: give each one value")
    return values


@contextmanager
def open_rig(
    model: str | None, output: Path | None, target: str, port: str | None, at_initial_point: bool
) -> Iterator[tuple[LiveRig, bool]]:
    """Yield the rig, and whether it is simulated."""
    if model is None and target != "esp32":
        raise InputError(f"name the model to simulate: mpc2c monitor MODEL --target {target}")
    directory = output or (get_default_output_directory(model) if model else None)
    if directory and not output and target == "esp32" and not directory.exists():
        directory = None  # A board that was flashed from a clone has no run directory.
    project_directory = network = controller = rebuild_command = None
    if directory:
        project_directory, network = directory / "firmware", Result.load(directory).controller
        controller = read_integer_controller(directory, network)
        options = ["-o", str(directory), *(["--port", port] if port else ["--target", target])]
        subcommand = "flash" if target == "esp32" else "build"
        rebuild_command = shlex.join(["mpc2c", subcommand, model or "MODEL", *options])
    with connect(target, project_directory, network, port, rebuild_command) as session:
        if model and controller and not _is_rig_up_to_date(session, model, controller):
            raise WrongFirmwareError(
                f"the target's rig or plant differs from {model}'s. Run: {rebuild_command}"
            )
        is_simulated = session.board is not Board.ESP32
        rig = _simulate_rig(session, model, at_initial_point) if is_simulated else LiveRig(session)
        with rig:
            yield rig, is_simulated


def _is_rig_up_to_date(session: Session, model: str, controller: IntegerController) -> bool:
    """Detect an edit of the model file, such as to `reverse`, that has not been flashed."""
    from mpc2c.problem.load import load_model  # Deferred, because these import CasADi.
    from mpc2c.problem.mpc import MPC
    from mpc2c.rig.config import RigConfig

    loaded, checksum = load_model(model), session.description.rig_checksum
    mpc = loaded.problem
    if loaded.rig is None or not isinstance(mpc, MPC):
        return not checksum
    expected = [s.name for s in (*mpc.step_inputs, *mpc.inputs, *mpc.outputs)]
    actual = [s.name for s in (*controller.inputs, *controller.network.inputs, *controller.outputs)]
    if expected != actual:
        return False
    return RigConfig(loaded.rig, mpc, controller.network, controller).compute_checksum() == checksum


def _simulate_rig(session: Session, model: str | None, at_initial_point: bool) -> LiveRig:
    from mpc2c.problem.load import load_model  # Deferred, because these import CasADi.
    from mpc2c.problem.mpc import MPC
    from mpc2c.rig.simulation import start_realtime_simulation

    if model is None:
        raise InputError(f"the {session.target} target has no pins: name a MODEL to simulate")
    loaded = load_model(model)
    if loaded.rig is None or not isinstance(loaded.problem, MPC):
        raise InputError(f"{loaded.path.name} defines no `rig`: add one, as docs/rig.md shows")
    return start_realtime_simulation(
        session, loaded.problem, loaded.rig, at_initial_point=at_initial_point
    )


def handle_latched_fault(rig: LiveRig, clear: bool, will_drive: bool) -> None:
    """Require `--clear` before driving after a fault, since some faults lose the encoder zero."""
    fault = int(rig.wait_for_record()["fault"])
    if fault and clear:
        print(f"Clearing {describe_fault(fault)}")
        rig.wait_for_record(after_step=rig.clear_fault())
    elif fault and will_drive:
        raise CheckError(
            f"the motors are off after {describe_fault(fault)}. Fix that, then add --clear"
        )


def report_motor_check(rig: LiveRig) -> None:
    result = check_motors(rig)
    print(result.text)
    if result.failures:
        raise CheckError("; ".join(result.failures))
    print("Every direction agrees with the model.")


def record_telemetry(
    rig: LiveRig,
    csv_path: Path | None,
    arm: bool,
    reference: Mapping[str, float],
    duration_s: float | None,
) -> None:
    """Display and record until Ctrl-C, `duration_s`, or the motors that it armed have stopped."""
    path = csv_path or Path(time.strftime("monitor-%Y%m%d-%H%M%S.csv"))
    if path.exists():
        raise InputError(f"{path} already exists: give --csv a new name")
    reference_row = rig.reference_row(reference) if reference else None
    console, latest = Console(highlight=False, markup=False, soft_wrap=True), None
    with path.open("x", encoding="utf-8", newline="") as file:
        recorder = CsvRecorder(file, rig)
        try:
            with suppress(KeyboardInterrupt), _StatusLine(console, rig) as status_line:
                for records in _stream_records(rig, arm, reference_row, duration_s):
                    recorder.write_records(records)
                    status_line.update(latest := records[-1])
        finally:
            console.print(
                f"Recorded {recorder.row_count:,} steps in {path}; {rig.dropped_count:,} dropped."
            )
    if latest is not None and latest["fault"]:
        raise CheckError(f"the motors are off after {describe_fault(int(latest['fault']))}")


def _stream_records(
    rig: LiveRig, arm: bool, reference_row: Array | None, duration_s: float | None
) -> Iterator[Array]:
    step_count = inf if duration_s is None else duration_s * 1e6 / rig.description.period_us
    last_step = int(rig.wait_for_record()["step"]) + step_count
    armed_step = rig.arm(reference_row) if arm else inf
    while True:
        if len(records := rig.poll()):
            yield records
            step, drive = records[-1]["step"], records[-1]["drive"]
            if step >= last_step or (step > armed_step and not drive):
                return


class _StatusLine:
    """Redrawn in place on a terminal, and otherwise printed once every `_LOG_INTERVAL_S`."""

    def __init__(self, console: Console, rig: LiveRig) -> None:
        self._console, self._rig = console, rig
        self._live = Live(console=console, refresh_per_second=10)
        self._last_fault, self._last_print_s = 0, -inf

    def __enter__(self) -> _StatusLine:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def update(self, record: Array) -> None:
        description, fault = self._rig.description, int(record["fault"])
        if fault and fault != self._last_fault:
            self._console.print(f"Motors off: {describe_fault(fault)}", style="bold red")
        self._last_fault = fault
        values = zip(self._rig.signals, self._rig.physical(record), strict=True)
        columns = [
            f"{signal.name} {value:+9.4g} {signal.unit}".rstrip() for signal, value in values
        ]
        time_s = int(record["step"]) * description.period_us / 1e6
        line = Text(f"{time_s:8.2f} s  {get_status(record):<8} " + " | ".join(columns))
        if self._rig.dropped_count:
            line.append(f" | {self._rig.dropped_count:,} dropped")
        if self._console.is_terminal:
            self._live.update(line)
        elif time_s >= self._last_print_s + _LOG_INTERVAL_S:
            self._last_print_s = time_s
            self._console.print(line)
