"""The stages that build the firmware, upload it, and test it on a running target."""

import shlex
from pathlib import PurePosixPath

from mpc2c.hil.verify import HilResult
from mpc2c.link.session import Session
from mpc2c.pipeline.directory import encode_npz
from mpc2c.pipeline.result import StageResult, read_integer_controller, read_integer_network
from mpc2c.pipeline.runner import Runner
from mpc2c.pipeline.stages.host import FAILURE_MARKER_FILE, LIBRARY_DIRECTORY, write_deliverable
from mpc2c.target.build import compile_project, upload_firmware
from mpc2c.target.connect import connect
from mpc2c.target.project import generate_project

FIRMWARE_DIRECTORY = "firmware"
_PLATFORMIO_DIRECTORY = f"{FIRMWARE_DIRECTORY}/.pio"


def build_firmware(runner: Runner) -> StageResult:
    """Write a PlatformIO project around the C library to `firmware/`, and compile it."""
    source, root = runner.source, runner.directory.path
    library_files = {
        path.relative_to(LIBRARY_DIRECTORY).as_posix(): (root / path).read_text(encoding="utf-8")
        for path in map(PurePosixPath, runner.records["export"].files)
        if path.name != FAILURE_MARKER_FILE
    }
    controller = read_integer_controller(root)
    files = generate_project(
        library_files,
        controller.network,
        name=runner.options.name,
        mpc=source.problem if source.kind == "mpc" else None,
        rig=source.rig,
        controller=controller,
    )
    write_deliverable(runner, FIRMWARE_DIRECTORY, files)
    runner.directory.back_up(_PLATFORMIO_DIRECTORY)
    build = compile_project(root / FIRMWARE_DIRECTORY, runner.options.resolved_target)
    program = build.program.relative_to(root).as_posix()
    runner.track_file(program)
    metrics = {"target": build.target, "program": program}
    return StageResult(f"compiled for the {build.target} target", metrics)


def flash_firmware(runner: Runner) -> StageResult:
    runner.directory.back_up(_PLATFORMIO_DIRECTORY)
    port = upload_firmware(runner.directory.path / FIRMWARE_DIRECTORY, runner.options.port)
    return StageResult(f"uploaded through {port}", {"port": port})


def verify_outputs(runner: Runner) -> StageResult:
    """Compare the target's outputs with the integer evaluator's, bit for bit."""
    from mpc2c.hil.verify import verify

    session, controller = _get_session(runner), read_integer_controller(runner.directory.path)
    seed, progress = runner.options.seed, runner.observer.progress
    result = verify(
        session, controller.network, seed=seed, progress=progress, controller=controller
    )
    return _to_stage_result(result)


def measure_timing(runner: Runner) -> StageResult:
    from mpc2c.hil.timing import measure_timing

    session, controller = _get_session(runner), read_integer_controller(runner.directory.path)
    seed = runner.options.seed
    result = measure_timing(session, controller.network, seed=seed, controller=controller)
    return _to_stage_result(result)


def run_closed_loop(runner: Runner) -> StageResult:
    """Let the target control the simulated plant, and write the rollouts to `closed-loop.npz`."""
    from mpc2c.hil.closed_loop import run_closed_loop

    session, controller = _get_session(runner), read_integer_controller(runner.directory.path)
    seed, progress = runner.options.seed, runner.observer.progress
    result = run_closed_loop(
        session, runner.criteria, controller.network, runner.source.rig, seed, progress, controller
    )
    runner.write_files({"closed-loop.npz": encode_npz(result.rollouts.get_arrays())})
    return _to_stage_result(result)


def _to_stage_result(result: HilResult) -> StageResult:
    return StageResult(result.text, result.metrics, result.reasons)


def _get_session(runner: Runner) -> Session:
    """Return the connection that the tests share, opening it on first use."""
    if "session" not in runner.shared:
        root, options = runner.directory.path, runner.options
        connection = connect(
            options.resolved_target,
            root / FIRMWARE_DIRECTORY if runner.is_up_to_date("build") else None,
            read_integer_network(root),
            options.port,
            _format_install_command(runner),
        )
        runner.shared["session"] = runner.resources.enter_context(connection)
    return runner.shared["session"]


def _format_install_command(runner: Runner) -> str:
    """Return the shell command that puts this controller on the target."""
    source, options = runner.source, runner.options
    if source.kind == "network":
        ranges = [f"--range={signal.low!r}:{signal.high!r}" for signal in source.problem.inputs]
        arguments = ["convert", source.argument, *ranges, "--target", options.resolved_target]
        arguments += ["--outputs", ",".join(source.graph_outputs)] if source.graph_outputs else []
    else:
        arguments = ["flash" if options.resolved_target == "esp32" else "build", source.argument]
    port = ["--port", options.port] if options.port and arguments[0] != "build" else []
    return shlex.join(["mpc2c", *arguments, "-o", str(runner.directory.path), *port])
