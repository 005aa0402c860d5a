"""The stages that need no target, from sampling to the C library and the report.

Each function imports its own dependencies, so that a command loads only those that it executes.
"""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mpc2c.pipeline.directory import encode_json, encode_npz, read_npz
from mpc2c.pipeline.result import (
    CONTROLLER_FILE,
    StageResult,
    read_integer_controller,
    read_integer_network,
)
from mpc2c.pipeline.resume import delete_resume_files
from mpc2c.signals import make_rng, sample_uniform

if TYPE_CHECKING:
    from mpc2c.integer.controller import IntegerController
    from mpc2c.integer.network import IntegerNetwork
    from mpc2c.network.dense import Network
    from mpc2c.pipeline.runner import Runner
    from mpc2c.sampling.sample import LabelSource, Samples
    from mpc2c.validation.validate import ValidationResult

LIBRARY_DIRECTORY = "c"
FAILURE_MARKER_FILE = "FAILED-VALIDATION.txt"
_FEASIBILITY_PROBE_COUNT = 40


def sample_problem(runner: Runner) -> StageResult:
    """Write labels to `samples/`, one file for each shard, so that an interrupted run resumes."""
    from mpc2c.estimation.design import get_estimator
    from mpc2c.sampling.sample import count_shards, sample_shards

    options, observer = runner.options, runner.observer
    if options.data:
        return _import_log(runner, options.data)
    if runner.source.kind == "mpc" and runner.source.problem.has_estimator:
        get_estimator(runner.source.problem)  # Reports an unobservable model before any solve.
    _report_infeasible_region(runner)
    observer.progress("calibrating", 0, 0)
    source = _get_label_source(runner)
    total = count_shards(source, options.samples)
    stored = set(runner.resume_files())
    missing = [index for index in range(total) if _get_shard_file(index) not in stored]
    if stored and missing:
        observer.note(f"Resuming with {len(stored)} of {total} shards already solved.")
    observer.progress("solving", len(stored), total)
    shards = sample_shards(source, missing, seed=options.seed, scheduler=options.scheduler)
    for done, (index, shard) in enumerate(shards, len(stored) + 1):
        runner.write_files({_get_shard_file(index): encode_npz(shard.to_arrays())})
        observer.progress("solving", done, total)
    samples = _read_samples(runner, [_get_shard_file(index) for index in range(total)])
    counts = [f"{len(samples.inputs):,} labels"]
    counts += [f"{n:,} {cause.replace('_', ' ')}" for cause, n in samples.rejected.items()]
    return StageResult(", ".join(counts), _get_sample_metrics(runner, samples))


def _report_infeasible_region(runner: Runner) -> None:
    """Solve at a few random inputs, and tell the user if most of them are infeasible."""
    from mpc2c.solve.solutions import Status

    runner.observer.progress("compiling the solver", 0, 0)
    solver, rng = runner.solver, make_rng(runner.options.seed, "feasibility")
    runner.observer.progress("testing feasibility", 0, 0)
    points = sample_uniform(runner.source.problem.inputs, _FEASIBILITY_PROBE_COUNT, rng)
    infeasible_count = int(np.sum(solver.solve(points).status == Status.INFEASIBLE))
    if 2 * infeasible_count > len(points):
        runner.observer.note(
            f"About {infeasible_count / len(points):.0%} of the region is infeasible "
            f"({infeasible_count} of {len(points)} random points), and gives no labels. "
            "Narrow the regions, or relax the limits and constraints."
        )


def _get_label_source(runner: Runner) -> LabelSource:
    return runner.criteria if runner.source.kind == "mpc" else runner.source.problem


def _get_sample_metrics(runner: Runner, samples: Samples) -> dict[str, Any]:
    metrics = {"labels": len(samples.inputs), "rejected": samples.rejected}
    if runner.source.kind == "mpc":
        metrics["multimodal"] = runner.solver.is_multimodal
    return metrics


def _import_log(runner: Runner, log_path: str) -> StageResult:
    from mpc2c.sampling.log_labels import log_labels
    from mpc2c.sampling.logs import read_log

    problem, observer = runner.source.problem, runner.observer
    observer.progress("reading the log", 0, 0)
    log = read_log(log_path, problem)
    if log.comment_count:
        observer.note(f"Rows of the log that start with # were skipped: {log.comment_count:,}.")
    samples, audit = log_labels(log, problem, solver=runner.solver, progress=observer.progress)
    runner.write_files({_get_shard_file(0): encode_npz(samples.to_arrays())})
    if audit.mismatch_count or audit.unsolved_count:
        observer.note(str(audit))
    log_metrics = {
        "rows": audit.row_count,
        "comments": log.comment_count,
        "checked": audit.checked_count,
        "unsolved": audit.unsolved_count,
        "disagreeing": audit.mismatch_count,
        "tolerance": audit.tolerance,
        "replaced": audit.is_replaced,
        "worst": [
            {
                "line": difference.line,
                "output": difference.output,
                "logged": difference.logged,
                "solver": difference.solver,
                "share": difference.relative_error,
            }
            for difference in audit.worst_mismatches
        ],
    }
    return StageResult(
        f"{len(samples.inputs):,} labels from the log; {audit.mismatch_count:,} of the "
        f"{audit.checked_count:,} that were solved again differ from the solver",
        _get_sample_metrics(runner, samples) | {"log": log_metrics},
    )


def _get_shard_file(index: int) -> str:
    return f"samples/{index:06d}.npz"


def _read_samples(runner: Runner, files: list[str] | None = None) -> Samples:
    from mpc2c.sampling.sample import Samples

    paths = [runner.directory.path / file for file in files or runner.records["sample"].files]
    return Samples.join([Samples.from_arrays(read_npz(path)) for path in sorted(paths)])


def check_rank(runner: Runner) -> StageResult:
    """Test the KKT rank condition, and write the findings to `check.json` and `check.txt`."""
    from mpc2c.rank.check import check_rank_condition
    from mpc2c.rank.report import format_extent, format_report, format_verdict

    problem, options = runner.source.problem, runner.options
    report = check_rank_condition(
        problem.nlp,
        _read_samples(runner).solutions,
        runner.solver,
        seed=options.seed,
        symbols=options.symbols,
        progress=runner.observer.progress,
    )
    metrics = report.to_json()
    runner.write_files(
        {"check.json": encode_json(metrics), "check.txt": format_report(report) + "\n"}
    )
    for finding in metrics["findings"]:
        del finding["points"]
    del metrics["proof"]["active_sets"], metrics["proof"]["legend"]
    failures = [f for f in report.findings if f.fails or f.undetermined_outputs]
    reasons = [f"{f.kind}, {format_extent(f)}: {f.message}" for f in failures]
    return StageResult(format_verdict(report), metrics, reasons, report.blocks_training)


def train_network(runner: Runner) -> StageResult:
    """Write the float network to `policy.onnx`, and its calibration inputs beside it."""
    from mpc2c.network.onnx_write import to_onnx
    from mpc2c.training.train import train_network

    initial_network, initial_network_digest = runner.shared.get("warm_start", (None, ""))
    if initial_network:
        runner.observer.note(f"Starting from the earlier {_format_sizes(initial_network)} network.")
    trained = train_network(
        _get_label_source(runner),
        _read_samples(runner),
        runner.options.to_train_options(),
        seed=runner.options.seed,
        progress=runner.observer.progress,
        note=lambda text: runner.observer.note(f"  {text}"),
        initial_network=initial_network,
        checkpoint=runner.open_checkpoint(initial_network_digest),
    )
    network = trained.network
    calibration = {
        "inputs": trained.calibration_inputs,
        "tolerance": np.array(trained.quantization_tolerance or 0),
    }
    if trained.counterexamples is not None:
        calibration["counterexamples"] = trained.counterexamples
    runner.write_files(
        {"policy.onnx": to_onnx(network), "calibration.npz": encode_npz(calibration)}
    )
    delete_resume_files(runner.directory)
    candidates = [
        {
            "sizes": candidate.sizes,
            "activation": candidate.activation,
            "instructions": candidate.instructions,
            "measure": candidate.measure,
            "quality": candidate.quality,
            "goal": candidate.goal,
            "passed": candidate.passed,
            "chosen": candidate.chosen,
            "note": candidate.note,
        }
        for candidate in trained.candidates
    ]
    kind = f"{network.layers[0].activation} network" if len(network.layers) > 1 else "linear gain"
    message = f"a {_format_sizes(network)} {kind}"
    message += f", chosen from {len(candidates)} candidates" if len(candidates) > 1 else ""
    return StageResult(message, {"sizes": network.sizes, "candidates": candidates})


def import_network(runner: Runner) -> StageResult:
    """Write a network that was trained elsewhere to `policy.onnx`."""
    from mpc2c.network.onnx_write import to_onnx

    network = runner.source.problem
    runner.write_files({"policy.onnx": to_onnx(network)})
    activations = [layer.activation for layer in network.layers]
    message = f"a {_format_sizes(network)} network with activations {', '.join(activations)}"
    return StageResult(message, {"sizes": network.sizes, "activations": activations})


def _format_sizes(network: Network | IntegerNetwork) -> str:
    return "-".join(map(str, network.sizes))


def read_float_network(run_directory: Path) -> Network:
    from mpc2c.network.onnx_read import read_onnx

    return read_onnx(run_directory / "policy.onnx")


def quantize_trained_network(runner: Runner) -> StageResult:
    from mpc2c.estimation.synthesis import build_controller
    from mpc2c.integer.quantize import quantize

    network = read_float_network(runner.directory.path)
    calibration = read_npz(runner.directory.path / "calibration.npz")
    tolerance = float(calibration["tolerance"]) or None
    quantized = quantize(network, calibration["inputs"], tolerance=tolerance)
    result = _store_integer_network(runner, quantized)
    if runner.source.kind == "mpc" and runner.source.problem.has_state:
        controller = build_controller(runner.source.problem, quantized)
        runner.write_files({CONTROLLER_FILE: controller.to_json()})
        result.metrics["identity"] = f"{controller.policy_id:08x}"
    return result


def _read_controller(runner: Runner, network: IntegerNetwork) -> IntegerController | None:
    is_mpc = runner.source.kind == "mpc"
    return read_integer_controller(runner.directory.path, network) if is_mpc else None


def quantize_imported_network(runner: Runner) -> StageResult:
    from mpc2c.integer.quantize import quantize

    # Less than the tolerance, as validation uses other points than those that select the precision.
    limit = _get_conversion_tolerance(runner)
    network = quantize(runner.source.problem, tolerance=limit / 2, worst_case_tolerance=0.8 * limit)
    return _store_integer_network(runner, network)


def _get_conversion_tolerance(runner: Runner) -> float:
    from mpc2c.network.onnx_read import CONVERSION_TOLERANCE

    return runner.options.tolerance or CONVERSION_TOLERANCE


def _store_integer_network(runner: Runner, network: IntegerNetwork) -> StageResult:
    runner.write_files({"integer.json": network.to_json()})
    return StageResult(
        f"{_format_sizes(network)} in integers, with bounds that rule out overflow",
        {"sizes": network.sizes, "identity": f"{network.policy_id:08x}"},
    )


def validate_controller(runner: Runner) -> StageResult:
    """Validate the integer network against the solver."""
    from mpc2c.validation.validate import validate_network

    network = read_integer_network(runner.directory.path)
    seed, progress = runner.options.seed, runner.observer.progress
    return _store_validation(
        runner,
        validate_network(
            _get_label_source(runner),
            network,
            counterexamples=read_npz(runner.directory.path / "calibration.npz").get(
                "counterexamples"
            ),
            seed=seed,
            progress=progress,
            controller=_read_controller(runner, network),
        ),
    )


def validate_imported_network(runner: Runner) -> StageResult:
    """Validate the integer network against the original ONNX graph."""
    from mpc2c.validation.accuracy import validate_conversion

    validation = validate_conversion(
        str(runner.source.path),
        read_integer_network(runner.directory.path),
        tolerance=_get_conversion_tolerance(runner),
        seed=runner.options.seed,
    )
    return _store_validation(runner, validation)


def _store_validation(runner: Runner, validation: ValidationResult) -> StageResult:
    runner.write_files({"validation.npz": encode_npz(validation.arrays)})
    message, reasons = _format_validation_result(validation.metrics), list(validation.reasons)
    metrics = {"passed": validation.passed, "reasons": reasons, **validation.metrics}
    return StageResult(message, metrics, [] if validation.passed else reasons or [message])


def _format_validation_result(metrics: dict[str, Any]) -> str:
    if metrics["kind"] != "closed_loop":
        return (
            f"worst error {100 * metrics['worst_error']:.3g}% of the range, "
            f"with {100 * metrics['tolerance']:g}% allowed"
        )
    message = f"{metrics['lost']:,} of {metrics['eligible']:,} rollouts do not settle"
    if metrics["cost_ratio"] is not None:
        message += f", at {metrics['cost_ratio']:.3f} times the MPC's cost"
    if failed_fraction := metrics["mpc_failed_fraction"]:
        message += f"; the MPC itself fails from {failed_fraction:.1%} of the region"
    return message


def export_library(runner: Runner) -> StageResult:
    """Write the stand-alone C library to `c/`."""
    from mpc2c.codegen.cost import cost
    from mpc2c.codegen.library import export

    network, name = read_integer_network(runner.directory.path), runner.options.name
    controller = _read_controller(runner, network)
    write_deliverable(runner, LIBRARY_DIRECTORY, export(network, name, controller))
    kernel_cost = cost(network)
    metrics = {
        "name": name,
        "instructions": kernel_cost.instructions,
        "estimated_cycles": kernel_cost.estimated_cycles,
        "code_bytes": kernel_cost.code_bytes,
        "data_bytes": kernel_cost.data_bytes,
        "stack_bytes": kernel_cost.stack_bytes,
    }
    message = (
        f"{name}_eval_q takes {kernel_cost.instructions:,} LX6 instructions in the firmware, "
        f"and {kernel_cost.code_bytes + kernel_cost.data_bytes:,} bytes"
    )
    if controller and controller.has_state:
        metrics["state_bytes"] = 4 * controller.state_size
        message += f"; control the plant with {name}_step, which adds to both"
    return StageResult(message, metrics)


def write_deliverable(runner: Runner, subdirectory: str, files: dict[str, str]) -> None:
    """Write a directory that users copy elsewhere, marked if the controller failed validation."""
    if reasons := runner.records["validate"].reasons:
        marker = "\n- ".join(["This controller failed validation:", *reasons]) + "\n"
        files = {FAILURE_MARKER_FILE: marker} | files
    runner.write_files({f"{subdirectory}/{name}": text for name, text in files.items()})


def write_report(runner: Runner) -> StageResult:
    """Write `report.html` from the results that the run directory holds."""
    from mpc2c.rank.report import RankReport
    from mpc2c.report.page import ReportData, StageSummary, render_report

    source, root = runner.source, runner.directory.path
    records = {name: runner.records[name] for name in runner.stages if name in runner.records}
    completed = {name for name, record in records.items() if record.is_complete}
    evidence = ReportData(
        runner.build_summary(),
        [
            StageSummary(name, record.message, record.reasons, record.duration_s)
            for name, record in records.items()
            if name not in ("simulate", "report")
        ],
        source.problem.inputs,
        source.problem.outputs,
        lambda points: source.compute_exact_outputs(points, runner.solver),
        source.problem if source.kind == "mpc" else None,
    )
    if "check" in completed:
        samples = _read_samples(runner)
        evidence.samples = samples.inputs, samples.outputs
        evidence.rank = RankReport.from_json(json.loads((root / "check.json").read_bytes()))
    if "quantize" in completed:
        evidence.quantized_network = read_integer_network(root)
    if "validate" in completed:
        evidence.validation = read_npz(root / "validation.npz")
    runner.write_files({"report.html": render_report(evidence)})
    return StageResult("written")
