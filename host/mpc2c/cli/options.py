"""The command-line arguments and options, each declared once, and parsers for their values."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from mpc2c.errors import InputError

TargetName = Literal["native", "emulator", "esp32"]

Model = Annotated[
    str, Argument(metavar="MODEL", help="A built-in model's name, or a model file's path.")
]
Output = Annotated[
    Path | None,
    Option("-o", "--output", metavar="DIR", help="The run directory; default runs/NAME."),
]
Seed = Annotated[int | None, Option(metavar="N", help="The random seed; default 0.")]
Target = Annotated[
    TargetName | None,
    Option(help="Where the firmware runs; default emulator if installed, or esp32 with --port."),
]
Port = Annotated[str | None, Option("--port", metavar="PORT", help="The board's serial port.")]
Samples = Annotated[
    int | None, Option(min=1, metavar="N", help="The number of samples; default by problem size.")
]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="Solve on this Dask scheduler's workers.")
]
Data = Annotated[
    Path | None, Option(metavar="LOG.csv", help="Train on a log, with columns named as in MODEL.")
]
Multimodal = Annotated[
    bool | None,
    Option(
        "--multimodal/--no-multimodal",
        help="Whether an MPC has several local minima; default detected.",
    ),
]
Symbols = Annotated[
    list[str] | None, Option(metavar="A,B", help="Constants to leave as symbols in the proof.")
]
Hidden = Annotated[
    str | None,
    Option(metavar="16,16", help="Hidden layer widths, or none; default the smallest that pass."),
]
Budget = Annotated[
    int | None, Option(min=1, metavar="N", help="The maximum LX6 instructions for one step.")
]
Activation = Annotated[
    Literal["relu", "tanh", "sigmoid"] | None, Option(help="The activation of the hidden layers.")
]
Recipe = Annotated[
    Literal["default", "paper"] | None, Option(help="The training method; paper is the baseline.")
]
TimeLimit = Annotated[
    float | None,
    Option(metavar="S", help="Stop training after S seconds, with the best network so far."),
]
WarmStart = Annotated[
    bool, Option("--warm-start", help="Start training from the run directory's last network.")
]
Name = Annotated[
    str | None, Option("--name", metavar="PREFIX", help="Prefix of the C symbols; default policy.")
]
Force = Annotated[bool, Option("--force", help="Flash even a controller that failed validation.")]
Only = Annotated[
    Literal["verify", "timing", "closed-loop"] | None, Option(help="Run just one of the tests.")
]
Defaults = Annotated[
    bool, Option("--defaults", help="Reset the options that the run directory remembers.")
]

Network = Annotated[Path, Argument(metavar="NET.onnx", help="A dense network.")]
Ranges = Annotated[
    list[str] | None,
    Option("--range", metavar="LO:HI", help="An input's range. Give one for each, or one for all."),
]
GraphOutputs = Annotated[
    list[str] | None,
    Option("--outputs", metavar="a,b", help="Convert only these graph outputs, in this order."),
]
Tolerance = Annotated[
    float | None,
    Option(metavar="FRACTION", help="The maximum error over each output's range; default 0.002."),
]

Controllers = Annotated[
    list[str] | None,
    Option("--controller", metavar="solver|float|integer", help="May be repeated, to compare."),
]
Starts = Annotated[
    list[str] | None,
    Option(
        "--start",
        metavar="angle=0.1,rate=0",
        help="Values by name, the rest at the set point, or all in order. May be repeated.",
    ),
]
Steps = Annotated[int | None, Option(min=1, metavar="N", help="The length of each rollout.")]

TwoScaleProblem = Annotated[
    str,
    Argument(
        metavar="BENCHMARK",
        help="boundary-layer, interior-layer, constant-target, varying-flow, or a file's path.",
    ),
]
Diffusion = Annotated[
    float | None, Option(metavar="E", help="The diffusion; default the file's own, or 5e-4.")
]
NetworkInputs = Annotated[
    Literal["layers", "paper", "plain"],
    Option(help="The input features of the networks; paper and plain are baselines."),
]
Loss = Annotated[Literal["optimality", "penalised"], Option(help="The loss formulation.")]
Successive = Annotated[bool, Option(help="Start from a large eps and reduce it.")]
TrainingSteps = Annotated[
    int | None, Option(metavar="N", help="The maximum number of training steps; default 700.")
]
FieldTolerance = Annotated[
    float | None,
    Option(metavar="FRACTION", help="The maximum error over each field's size; default 0.02."),
]
ControlTarget = Annotated[
    TargetName | None, Option(help="Also convert the control to integer C, and test it there.")
]


def parse_layer_sizes(text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    if text.lower() in ("none", "0", ""):
        return ()
    try:
        return tuple(int(item) for item in text.split(","))
    except ValueError:
        raise InputError(f"--hidden takes sizes such as 16,16, or none, not {text!r}") from None


def parse_names(texts: list[str] | None) -> tuple[str, ...] | None:
    """Return the distinct names in a repeatable, comma-separated option."""
    if not texts:
        return None
    names = (item.strip() for text in texts for item in text.split(","))
    return tuple(dict.fromkeys(name for name in names if name))


def parse_range(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.split(":"))
    except ValueError:
        raise InputError(f"--range takes LO:HI, as in --range=-1:2.5, not {text!r}") from None
    return low, high


def parse_initial_state(text: str) -> dict[str, float] | list[float]:
    try:
        if "=" not in text:
            return [float(item) for item in text.split(",")]
        pairs = (item.split("=") for item in text.split(","))
        return {name.strip(): float(value) for name, value in pairs}
    except ValueError:
        raise InputError(f"--start takes NAME=NUMBER,... or just numbers, not {text!r}") from None
