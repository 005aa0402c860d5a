"""The commands. Each imports its implementation only when it runs, so that `--help` is fast."""

from collections.abc import Callable
from inspect import Parameter, Signature
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any

from typer import Argument, Exit, Option

from mpc2c.cli import options as opt
from mpc2c.errors import InputError, MissingToolError
from mpc2c.interrupts import propagate_interrupts

# A command accepts the options of its own stage and of every earlier one, as it may run them.
_SAMPLE_OPTIONS = {
    "seed": opt.Seed,
    "samples": opt.Samples,
    "scheduler": opt.Scheduler,
    "data": opt.Data,
    "multimodal": opt.Multimodal,
}
_CHECK_OPTIONS = _SAMPLE_OPTIONS | {"symbols": opt.Symbols}
_TRAIN_OPTIONS = _CHECK_OPTIONS | {
    "hidden": opt.Hidden,
    "budget": opt.Budget,
    "activation": opt.Activation,
    "recipe": opt.Recipe,
    "time_limit": opt.TimeLimit,
    "warm_start": opt.WarmStart,
}
_EXPORT_OPTIONS = _TRAIN_OPTIONS | {"name": opt.Name}
_BUILD_OPTIONS = _EXPORT_OPTIONS | {"target": opt.Target}
_BOARD_OPTIONS = {"port": opt.Port, "force": opt.Force}

_STAGE_COMMANDS: dict[str, tuple[str, dict[str, Any]]] = {
    "run": (
        "Run every stage, from the problem to tested firmware and a report.",
        _BUILD_OPTIONS | _BOARD_OPTIONS,
    ),
    "sample": ("Solve the problem across its region, to generate labels.", _SAMPLE_OPTIONS),
    "check": ("Test the KKT rank condition: can a network replace the solver?", _CHECK_OPTIONS),
    "train": ("Train the smallest network that passes, as policy.onnx.", _TRAIN_OPTIONS),
    "quantize": ("Convert policy.onnx to 16-bit integers.", _TRAIN_OPTIONS),
    "validate": ("Compare the integer controller with the solver on new cases.", _TRAIN_OPTIONS),
    "export": ("Write the stand-alone C library, in c/.", _EXPORT_OPTIONS),
    "build": ("Build the firmware with PlatformIO, in firmware/.", _BUILD_OPTIONS),
    "flash": ("Build for the ESP32 and upload to a board.", _EXPORT_OPTIONS | _BOARD_OPTIONS),
    "hil": (
        "Test the target: bit-exact outputs, timing and the closed loop.",
        _BUILD_OPTIONS | {"port": opt.Port, "only": opt.Only},
    ),
    "report": ("Write report.html.", _BUILD_OPTIONS),
}
"""The help text and the options of each command that runs the pipeline up to a stage."""


def _make_stage_command(name: str) -> Callable[..., None]:
    def run_stages(**arguments: Any) -> None:
        _call_pipeline(name, "api:run", until=name, **arguments)

    help_text, options = _STAGE_COMMANDS[name]
    return _set_signature(
        run_stages, help_text, {"model": opt.Model, "output": opt.Output} | options
    )


def _simulate_model(
    controllers: list[str] | None, starts: list[str] | None, **arguments: Any
) -> None:
    arguments["controllers"] = opt.parse_names(controllers) or ("integer",)
    arguments["starts"] = [opt.parse_initial_state(start) for start in starts or ()]
    _call_pipeline("simulate", "api:simulate", **arguments)


def _convert_network(ranges: list[str] | None, outputs: list[str] | None, **arguments: Any) -> None:
    arguments["outputs"] = opt.parse_names(outputs)
    arguments["ranges"] = [opt.parse_range(text) for text in ranges] if ranges else None
    _call_pipeline("convert", "api:convert", **arguments)


def _solve_twoscale(
    problem: opt.TwoScaleProblem,
    eps: opt.Diffusion = None,
    output: opt.Output = None,
    seed: opt.Seed = None,
    inputs: opt.NetworkInputs = "layers",
    loss: opt.Loss = "optimality",
    successive: opt.Successive = True,
    steps: opt.TrainingSteps = None,
    time_limit: opt.TimeLimit = None,
    tolerance: opt.FieldTolerance = None,
    target: opt.ControlTarget = None,
    port: opt.Port = None,
) -> None:
    """Solve the optimal control of a convection-dominated equation."""
    from mpc2c.twoscale.problem import SolverOptions

    steps = SolverOptions.steps if steps is None else steps
    recipe = SolverOptions(inputs=inputs, loss=loss, successive=successive, steps=steps)
    options = {"seed": seed, "tolerance": tolerance, "target": target, "port": port}
    _call_pipeline(
        "twoscale",
        "stages.twoscale:run_twoscale",
        problem,
        output,
        eps,
        recipe,
        time_limit=time_limit,
        **options,
    )


def _call_pipeline(command: str, function_name: str, /, *arguments: Any, **options: Any) -> None:
    """Call a function of `mpc2c.pipeline` with console output, and exit 1 if its result failed.

    `function_name` is `module:function`. Its import is slow, so the display starts first.
    """
    from mpc2c.cli.display import ConsoleObserver

    for name, parse in (("hidden", opt.parse_layer_sizes), ("symbols", opt.parse_names)):
        if name in options:
            options[name] = parse(options[name])
    with ConsoleObserver() as observer, propagate_interrupts():
        function = resolve_name(f"mpc2c.pipeline.{function_name}")
        result = function(*arguments, observer=observer, **options)
    observer.print_verdict(command, result)
    raise Exit(0 if result.passed else 1)


def _set_signature(command: Any, help_text: str, options: dict[str, Any]) -> Callable[..., None]:
    """Declare `options` in the signature, which Typer reads. The first is the required argument."""
    options = options | {"defaults": opt.Defaults}
    defaults = dict.fromkeys(options) | {"force": False, "warm_start": False, "defaults": False}
    defaults[next(iter(options))] = Parameter.empty
    command.__doc__, command.__annotations__ = help_text, options
    command.__signature__ = Signature(
        [
            Parameter(name, Parameter.KEYWORD_ONLY, default=defaults[name], annotation=annotation)
            for name, annotation in options.items()
        ]
    )
    return command


def monitor_rig(
    model: Annotated[
        str | None,
        Argument(
            metavar="[MODEL]", help="The model that the target must hold. Optional on a board."
        ),
    ] = None,
    output: opt.Output = None,
    target: Annotated[
        opt.TargetName,
        Option(help="The native and emulator targets drive a simulation of MODEL's rig."),
    ] = "esp32",
    port: opt.Port = None,
    csv: Annotated[
        Path | None,
        Option(metavar="FILE", help="A new file to record in; default monitor-TIME.csv."),
    ] = None,
    arm: Annotated[bool, Option("--arm", help="Run the motors until the monitor ends.")] = False,
    clear: Annotated[bool, Option("--clear", help="First clear the rig's latched fault.")] = False,
    follow: Annotated[
        str | None, Option(metavar="NAME=VALUE,...", help="With --arm: the run-time parameters.")
    ] = None,
    check_motors: Annotated[
        bool, Option("--check-motors", help="Jog each motor and check every direction.")
    ] = False,
    seconds: Annotated[
        float | None, Option(min=0, metavar="S", help="Stop after this time; default at Ctrl-C.")
    ] = None,
) -> None:
    """Show a rig's live state, and record it as a CSV that --data can read."""
    from mpc2c.cli import monitoring

    reference = monitoring.parse_reference(follow, arm)
    if arm and check_motors:
        raise InputError("check the motors first, then --arm in a second command")
    with monitoring.open_rig(model, output, target, port, not check_motors) as (rig, is_simulated):
        monitoring.handle_latched_fault(rig, clear, will_drive=arm or check_motors)
        if check_motors:
            monitoring.report_motor_check(rig)
        else:
            monitoring.record_telemetry(rig, csv, arm or is_simulated, reference, seconds)


def compare_runs(
    directories: Annotated[
        list[Path], Argument(metavar="DIR DIR...", help="Run directories, which are only read.")
    ],
    output: Annotated[
        Path | None,
        Option(
            "-o",
            "--output",
            metavar="PATH",
            help="The plot's .png file, or its directory; default comparison.png.",
        ),
    ] = None,
) -> None:
    """Show runs side by side, as a table and a plot."""
    from mpc2c.pipeline.comparison import compare

    print(compare(*directories, output=output))


def check_installation() -> None:
    """Show what is installed, what is missing, and how to get it."""
    from mpc2c.target.tools import check_dependencies

    findings = check_dependencies()
    width = max(len(finding.name) for finding in findings)
    for finding in findings:
        status = "ok" if finding.is_found else "missing" if finding.is_required else "absent"
        print(f"{status:<8} {finding.name:<{width}}  {finding.detail}")
    if missing := [f.name for f in findings if f.is_required and not f.is_found]:
        raise MissingToolError(f"mpc2c cannot work without: {', '.join(missing)}")


COMMANDS: dict[str, Callable[..., None]] = {
    **{name: _make_stage_command(name) for name in _STAGE_COMMANDS},
    "simulate": _set_signature(
        _simulate_model,
        "Simulate an MPC's closed loop on this computer, to a CSV and a plot.",
        {"model": opt.Model, "output": opt.Output}
        | {"controllers": opt.Controllers, "starts": opt.Starts, "steps": opt.Steps}
        | _TRAIN_OPTIONS,
    ),
    "convert": _set_signature(
        _convert_network,
        "Quantize, export and test a network that was trained elsewhere.",
        {"network": opt.Network, "ranges": opt.Ranges, "output": opt.Output}
        | {"outputs": opt.GraphOutputs}
        | {"tolerance": opt.Tolerance, "seed": opt.Seed, "name": opt.Name, "target": opt.Target}
        | _BOARD_OPTIONS,
    ),
    "compare": compare_runs,
    "twoscale": _solve_twoscale,
    "monitor": monitor_rig,
    "doctor": check_installation,
}
