"""The `twoscale` command and its stages: solve a PDE-control problem, and convert its control."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mpc2c.errors import InputError
from mpc2c.network.onnx_write import to_onnx
from mpc2c.pipeline.api import run_command
from mpc2c.pipeline.directory import MANIFEST_FILE
from mpc2c.pipeline.inputs import PipelineInput
from mpc2c.pipeline.observer import Observer
from mpc2c.pipeline.result import Result, StageResult, get_default_output_directory
from mpc2c.pipeline.runner import SUMMARY_FORMAT, Runner, open_runner
from mpc2c.problem.load import execute_file
from mpc2c.target.tools import require_target_tools
from mpc2c.twoscale.assess import DEFAULT_TOLERANCE, assess, plot_assessment
from mpc2c.twoscale.benchmarks import BENCHMARKS
from mpc2c.twoscale.problem import FIELD_NAMES, ControlProblem, SolverOptions, build_grid_points
from mpc2c.twoscale.train import solve

CONTROL_DIRECTORY = "control"
"""The nested run directory in which `control.onnx` is converted."""
_DEFAULT_BENCHMARK_EPS = 5e-4
_DEFAULT_TIME_LIMIT_S = 600
_MAX_RELATIVE_ROUNDING_ERROR = 2e-3


def load_problem(name_or_path: str | Path, eps: float | None = None) -> ControlProblem:
    """Return a benchmark or a file's `problem`, with its diffusion replaced by `eps` if given."""
    path = Path(name_or_path)
    if not path.is_file():
        if str(name_or_path) not in BENCHMARKS:
            raise InputError(
                f"there is no file {name_or_path}: give a path, or one of {', '.join(BENCHMARKS)}"
            )
        return BENCHMARKS[str(name_or_path)](_DEFAULT_BENCHMARK_EPS if eps is None else eps)
    problem = execute_file(path.resolve()).get("problem")
    if not isinstance(problem, ControlProblem):
        raise InputError(f"{path.name} must define `problem = ControlProblem(...)`")
    return problem if eps is None else problem.with_eps(eps)


def run_twoscale(
    name_or_path: str | Path,
    output: str | Path | None,
    eps: float | None,
    recipe: SolverOptions,
    observer: Observer,
    **options: Any,
) -> Result:
    """Train and assess the networks. With a `target` or a `port`, also convert the control."""
    source = PipelineInput(Path(name_or_path).stem, "twoscale", load_problem(name_or_path, eps))
    path = Path(output or get_default_output_directory(name_or_path))
    summarize = partial(_build_summary, recipe=recipe)
    with open_runner(
        source, path, options, observer, use_defaults=True, summarize=summarize
    ) as runner:
        has_target = bool(runner.options.target or runner.options.port)
        if has_target:
            require_target_tools(runner.options.resolved_target)
        runner.require_no_conflict(runner.stages)
        if not runner.run_stage("train", recipe=recipe).is_fatal:
            _update_control_directory(runner, has_target)
    summary = runner.build_summary()
    return Result(path, summary, summary["reasons"])


def _update_control_directory(runner: Runner, has_target: bool) -> None:
    """Assess the solution and convert its control, superseding the C of any earlier control."""
    path, options = runner.directory.path / CONTROL_DIRECTORY, runner.options
    should_convert = not runner.run_stage("assess").reasons and has_target
    if not should_convert and not (path / MANIFEST_FILE).exists():
        return
    source = PipelineInput.from_onnx(runner.directory.path / "control.onnx", None)
    given_options = {"seed": options.seed, "target": options.resolved_target, "port": options.port}
    with open_runner(
        source, path, given_options if should_convert else {}, runner.observer
    ) as control_runner:
        if should_convert:
            reasons = runner.shared["conversion_reasons"] = run_command(control_runner, "run")
            if not reasons:
                conversion = Result(path, control_runner.build_summary(), reasons)
                runner.run_stage("layers", conversion=conversion)


def train_networks(runner: Runner, recipe: SolverOptions) -> StageResult:
    options, observer = runner.options, runner.observer
    deadline = options.to_train_options().compute_deadline(_DEFAULT_TIME_LIMIT_S)
    solution = runner.shared["solution"] = solve(
        runner.source.problem,
        recipe,
        seed=options.seed,
        progress=observer.progress,
        deadline=deadline,
    )
    if time.monotonic() > deadline:
        observer.note("Training stopped at the time limit: raise --time-limit for more steps.")
    networks = {"state": solution.state, "adjoint": solution.adjoint, "control": solution.control}
    runner.write_files({f"{name}.onnx": to_onnx(n, np.float64) for name, n in networks.items()})
    message = f"{solution.step_count} steps, residual {solution.residual:.1e} on held-out points"
    return StageResult(message, {"steps": solution.step_count})


def assess_solution(runner: Runner) -> StageResult:
    """Estimate the errors of the state and the adjoint, and plot them in `plots.png`."""
    assessment = assess(runner.shared["solution"], runner.options.tolerance or DEFAULT_TOLERANCE)
    runner.shared["assessment"], metrics = assessment, assessment.metrics
    runner.write_files({"plots.png": plot_assessment(runner.source.problem, assessment)})

    def format_errors(key: str) -> str:
        return " and ".join(f"{metrics[name][key]:.1e}" for name in FIELD_NAMES)

    if "error" in metrics["state"]:
        message = f"worst errors of state and adjoint {format_errors('error')}"
    else:
        message = (
            f"estimated worst errors of state and adjoint {format_errors('estimated_error')}; "
            f"EAFE differs by {format_errors('eafe_difference')}"
        )
    reasons = list(assessment.reasons)
    if reasons:
        reasons.append("Declare any interior layer in `layers`, or increase --steps.")
    return StageResult(message, metrics, reasons)


def check_integer_control(runner: Runner, conversion: Result) -> StageResult:
    """Measure the rounding error on the graded mesh: uniform test points miss a thin layer."""
    assessment, beta = runner.shared["assessment"], runner.source.problem.beta
    control = -assessment.values[:, 1] / beta
    rounding_errors = conversion.controller(build_grid_points(assessment.mesh))[:, 0] - control
    rounding_error = float(np.abs(rounding_errors).max())
    error = float(np.abs(rounding_errors - assessment.errors[:, 1] / beta).max())
    tolerance = _MAX_RELATIVE_ROUNDING_ERROR * assessment.metrics["adjoint"]["size"] / beta
    reason = (
        f"The integer control differs from the network's by {rounding_error:.2g}, and "
        f"{tolerance:.2g} is allowed. A layer may be too thin for 32-bit positions: increase eps."
    )
    return StageResult(
        f"worst error of the integer control {error:.1e}",
        {
            "chip": {
                "rounding_error": rounding_error,
                "error": error,
                "hil": conversion.summary["hil"],
            }
        },
        [reason] if rounding_error > tolerance else [],
    )


def _build_summary(runner: Runner, recipe: SolverOptions) -> dict[str, Any]:
    records = runner.records
    reasons = [reason for record in records.values() for reason in record.reasons]
    assessment = records.get("assess")
    return {
        "format": SUMMARY_FORMAT,
        "problem": runner.source.name,
        "eps": runner.source.problem.eps,
        "seed": runner.options.seed,
        "recipe": {
            "inputs": recipe.inputs,
            "loss": recipe.loss,
            "separate_centres": recipe.separate_centers,
            "successive": recipe.successive,
            "graded": recipe.graded,
            "optimiser": recipe.optimizer,
            "steps": recipe.steps,
        },
        "resolved": bool(assessment and assessment.is_complete and not assessment.reasons),
        **{key: value for record in records.values() for key, value in record.metrics.items()},
        "reasons": [*reasons, *runner.shared.get("conversion_reasons", ())],
    }
