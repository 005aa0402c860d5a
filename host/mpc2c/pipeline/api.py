"""The Python API, which the command line also calls: the stages that each command runs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mpc2c.errors import InputError
from mpc2c.pipeline.inputs import PipelineInput
from mpc2c.pipeline.observer import Observer
from mpc2c.pipeline.result import Result, get_default_output_directory
from mpc2c.pipeline.resume import read_initial_network
from mpc2c.pipeline.runner import Runner, get_report_dependencies, open_runner
from mpc2c.pipeline.stages import HIL_STAGES, list_stages_until
from mpc2c.problem.checks import require_known

_TARGET_COMMANDS = ("build", "flash", "hil", "report", "run")


def run(
    model: Any,
    output: str | Path | None = None,
    *,
    until: str = "run",
    rig: Any = None,
    observer: Observer | None = None,
    **options: Any,
) -> Result:
    """Run the pipeline on a built-in name, a model file, an `MPC` or a `Program`.

    `until` is the name of a command, and `options` are that command's options. Bad input raises
    `InputError`. A failed check returns a result whose `passed` is False.
    """
    return _execute(PipelineInput.from_model(model, rig), output, until, observer, **options)


def convert(
    network: str | Path,
    ranges: Sequence[tuple[float, float]] | None = None,
    output: str | Path | None = None,
    *,
    outputs: Sequence[str] | None = None,
    until: str = "run",
    observer: Observer | None = None,
    **options: Any,
) -> Result:
    """Run the pipeline on an ONNX file, from quantization on.

    `ranges` has one (low, high) for each input, or one for all. `outputs` names the graph
    outputs to convert.
    """
    source = PipelineInput.from_onnx(Path(network), ranges, outputs)
    return _execute(source, output, until, observer, **options)


def simulate(
    model: Any,
    output: str | Path | None = None,
    *,
    controllers: Sequence[str] = ("integer",),
    starts: Sequence[Mapping[str, float] | Sequence[float]] = (),
    steps: int | None = None,
    observer: Observer | None = None,
    defaults: bool = False,
    warm_start: bool = False,
    **options: Any,
) -> Result:
    """Simulate an MPC's closed loop on the host, into `simulation.csv` and `simulation.png`."""
    from mpc2c.pipeline.stages.simulation import parse_request

    source = PipelineInput.from_model(model)
    request = parse_request(source, controllers, starts, steps)
    stages = []
    if {"integer", "float"} & set(request.controllers):
        last_stage = "quantize" if "integer" in request.controllers else "train"
        stages = list_stages_until(source.kind, last_stage)
    path = Path(output or get_default_output_directory(source.name))
    with open_runner(
        source, path, options, observer or Observer(), use_defaults=defaults
    ) as runner:
        _check_prerequisites(runner, stages)
        runner.require_no_conflict([*stages, "simulate"])
        if warm_start:
            _prepare_warm_start(runner, stages)
        if _run_host_stages(runner, stages):
            reasons = runner.run_stage(
                "simulate", force=True, dependencies=stages[-1:], request=request
            ).reasons
        else:
            reasons = runner.build_summary()["reasons"]
    return Result(path, runner.build_summary(), reasons, runner.shared.get("rollouts", {}))


def _execute(
    source: PipelineInput,
    output: str | Path | None,
    until: str,
    observer: Observer | None,
    *,
    defaults: bool = False,
    force: bool = False,
    only: str | None = None,
    warm_start: bool = False,
    **options: Any,
) -> Result:
    commands = [*list_stages_until(source.kind, "export"), *_TARGET_COMMANDS]
    if until not in commands:
        raise InputError(f"`until` must be one of {', '.join(commands)}, not {until!r}")
    if only not in (None, *HIL_STAGES):
        raise InputError(f"--only must be one of {', '.join(HIL_STAGES)}, not {only!r}")
    if only == "closed-loop" and source.kind != "mpc":
        raise InputError("only an MPC has a plant to close the loop with: omit --only closed-loop")
    if until == "flash":
        options["target"] = "esp32"
    path = Path(output or get_default_output_directory(source.name))
    with open_runner(
        source, path, options, observer or Observer(), use_defaults=defaults
    ) as runner:
        reasons = run_command(runner, until, force=force, only=only, warm_start=warm_start)
    return Result(path, runner.build_summary(), reasons)


def run_command(
    runner: Runner,
    command: str,
    *,
    force: bool = False,
    only: str | None = None,
    warm_start: bool = False,
) -> list[str]:
    """Run the stages that `command` needs, and return the reasons why its checks failed."""
    options, note = runner.options, runner.observer.note
    last_host_stage = "export" if command in _TARGET_COMMANDS else command
    host_stages = list_stages_until(runner.source.kind, last_host_stage)
    target_stages = _select_target_stages(runner, command, only)
    _check_prerequisites(runner, [*host_stages, *target_stages])
    if target_stages and options.resolved_target == "native" and not options.target:
        note("No emulator is installed, so the target is native. See `mpc2c doctor`.")
    had_report = "report.html" in runner.directory.digests
    runner.require_no_conflict([*host_stages, "report"])
    if warm_start:
        _prepare_warm_start(runner, host_stages)

    had_validation = "validate" in runner.records and runner.is_up_to_date("train")
    if _run_host_stages(runner, host_stages):
        is_rejected = "validate" in host_stages and runner.records["validate"].reasons
        if is_rejected and had_validation and "validate" in runner.executed_stages:
            note("The stored controller was reused and fails. To retrain, delete policy.onnx.")
        if is_rejected and "flash" in target_stages and not force:
            note("Not flashing a controller that failed validation (--force overrides this).")
            target_stages = []
        _run_target_stages(runner, command, target_stages)

    # The failure of a stage outside this command stays in the summary, but does not fail it.
    reasons = [
        reason
        for name in (*host_stages, *target_stages)
        if runner.is_up_to_date(name)
        and (name != "check" or command == "check" or runner.records[name].is_fatal)
        for reason in runner.records[name].reasons
    ]
    refresh_report = had_report and command in _TARGET_COMMANDS
    refresh_report &= not runner.is_up_to_date("report")
    if command in ("run", "report") or reasons or refresh_report:
        runner.discard_outdated_records()
        runner.run_stage("report", dependencies=get_report_dependencies(runner.records))
    return reasons


def _select_target_stages(runner: Runner, command: str, only: str | None) -> list[str]:
    tests = [name for name in HIL_STAGES if name != "closed-loop" or runner.source.kind == "mpc"]
    tests = [only] if only else tests
    is_external = runner.options.uses_external_target
    match command:
        case "build":
            return ["build"]
        case "flash":
            return ["build", "flash"]
        case "run" if runner.options.resolved_target == "esp32":
            return ["build", "flash", *tests]
        case "report" if is_external:
            return list(filter(runner.is_up_to_date, tests))
        case "run" | "hil" | "report":
            return tests if is_external else ["build", *tests]
    return []


def _check_prerequisites(runner: Runner, stages: Sequence[str]) -> None:
    """Raise now the errors that later stages would raise after minutes of training."""
    options = runner.options
    pending = {name for name in stages if not runner.is_up_to_date(name)}
    if "check" in pending and options.symbols:
        require_known(options.symbols, "constant", runner.source.problem.nlp.constants)
    if "build" in pending:
        from mpc2c.target.build import check_build_directory
        from mpc2c.target.tools import require_target_tools

        require_target_tools(options.resolved_target)
        check_build_directory(runner.directory.path)
    if "train" in pending and ("flash" in stages or (options.port and pending & set(HIL_STAGES))):
        from mpc2c.link.channel import find_port, open_port

        open_port(options.port or find_port()).close()


def _prepare_warm_start(runner: Runner, stages: Sequence[str]) -> None:
    """Read the network that training starts from, so that an error precedes sampling."""
    if "train" not in stages:
        raise InputError("this command trains no network: omit --warm-start")
    if runner.options.recipe == "paper":
        raise InputError("--recipe paper starts from random weights: omit --warm-start")
    if runner.is_up_to_date("train"):
        runner.observer.note("The network is up to date, so --warm-start has no effect.")
    else:
        runner.shared["warm_start"] = read_initial_network(runner.directory, runner.source)


def _run_host_stages(runner: Runner, stages: Sequence[str]) -> bool:
    """Run `stages` in order. Return False if one of them stops the pipeline."""
    return not any(runner.run_stage(name).is_fatal for name in stages)


def _run_target_stages(runner: Runner, command: str, stages: Sequence[str]) -> None:
    is_external = runner.options.uses_external_target
    for name in stages:
        # An external target may have changed since its last test.
        has_failed = name in runner.records and bool(runner.records[name].reasons)
        repeat_test = command == "hil" or (command == "run" and (is_external or has_failed))
        force = name == "flash" or (name in HIL_STAGES and repeat_test)
        dependencies = ["build"] if name in HIL_STAGES and not is_external else []
        if runner.run_stage(name, force=force, dependencies=dependencies).is_fatal:
            return
