"""The stage table: the stages in order, and what each one's result depends on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stage:
    name: str
    function: str
    """`module:function` in this package. It takes the `Runner` and returns a `StageResult`."""
    dependencies: tuple[str, ...] = ()
    """The stages with whose results this one's is discarded."""
    option_names: tuple[str, ...] = ()
    """The attributes of `Options` that affect the result."""
    output_files: tuple[str, ...] = ()
    """Checked for conflicts with the user's files before any stage runs."""
    creates_controller: bool = False
    """Whether the result is reused after an upgrade of mpc2c or of a library."""
    uses_firmware: bool = False
    """Whether the rig and the firmware sources affect the result."""


HIL_STAGES = ("verify", "timing", "closed-loop")
TARGET_STAGES = ("build", "flash", *HIL_STAGES)

_SAMPLING_OPTIONS = ("seed", "samples", "data", "multimodal")
_TRAINING_OPTIONS = (*_SAMPLING_OPTIONS, "hidden", "budget", "activation", "recipe", "time_limit")
_HIL_OPTIONS = ("seed", "resolved_target", "port")

# fmt: off
_PROBLEM_STAGES = (
    Stage("sample", "host:sample_problem", (), _SAMPLING_OPTIONS),
    Stage("check", "host:check_rank", ("sample",), ("seed", "symbols"),
          ("check.json", "check.txt")),
    # Depends on the sampling options and not on the samples, which can be deleted or regenerated.
    Stage("train", "host:train_network", (), _TRAINING_OPTIONS,
          ("policy.onnx", "calibration.npz"), creates_controller=True),
    Stage("quantize", "host:quantize_trained_network", ("train",), (),
          ("integer.json", "controller.json"), creates_controller=True),
    Stage("validate", "host:validate_controller", ("quantize",), ("seed",), ("validation.npz",)),
)
_NETWORK_STAGES = (
    Stage("read", "host:import_network", (), (), ("policy.onnx",), creates_controller=True),
    Stage("quantize", "host:quantize_imported_network", ("read",), ("tolerance",),
          ("integer.json",), creates_controller=True),
    Stage("validate", "host:validate_imported_network", ("quantize",), ("seed",),
          ("validation.npz",)),
)
_DEPLOYMENT_STAGES = (
    Stage("export", "host:export_library", ("validate",), ("name",)),
    Stage("build", "target:build_firmware", ("export",), ("resolved_target",), uses_firmware=True),
    Stage("flash", "target:flash_firmware", ("build",), ("port",)),
    Stage("verify", "target:verify_outputs", ("export",), _HIL_OPTIONS, uses_firmware=True),
    Stage("timing", "target:measure_timing", ("export",), _HIL_OPTIONS, uses_firmware=True),
    Stage("closed-loop", "target:run_closed_loop", ("export",), _HIL_OPTIONS, uses_firmware=True),
    Stage("simulate", "simulation:simulate_closed_loop", (), (),
          ("simulation.csv", "simulation.png")),
    Stage("report", "host:write_report", (), (), ("report.html",)),
)
_TWOSCALE_STAGES = (
    Stage("train", "twoscale:train_networks", (), (),
          ("state.onnx", "adjoint.onnx", "control.onnx")),
    Stage("assess", "twoscale:assess_solution", ("train",), (), ("plots.png",)),
    Stage("layers", "twoscale:check_integer_control", ("assess",)),
)
# fmt: on
_STAGES_BY_KIND = {
    "mpc": (*_PROBLEM_STAGES, *_DEPLOYMENT_STAGES),
    "program": (*_PROBLEM_STAGES, *_DEPLOYMENT_STAGES),
    "network": (*_NETWORK_STAGES, *_DEPLOYMENT_STAGES),
    "twoscale": _TWOSCALE_STAGES,
}


def get_stages(kind: str) -> dict[str, Stage]:
    """Return the stages for a `PipelineInput.kind`, by name and in order."""
    return {stage.name: stage for stage in _STAGES_BY_KIND[kind]}


def list_stages_until(kind: str, last_stage: str) -> list[str]:
    names = list(get_stages(kind))
    return names[: names.index(last_stage) + 1]
