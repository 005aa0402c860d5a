"""Render `report.html`: one self-contained page that begins with the verdict."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any, NamedTuple

import jinja2

from mpc2c.integer.network import IntegerNetwork
from mpc2c.problem.mpc import MPC
from mpc2c.rank.report import RankReport, format_condition, format_extent, format_verdict
from mpc2c.report import charts, outcomes
from mpc2c.report.player import PLOT_SIZE, build_player
from mpc2c.report.trajectories import list_signals
from mpc2c.signals import Array, Signal

_EXACT_NAMES = {"mpc": "the MPC", "program": "the solver", "network": "the original"}
_CLOCK_HZ = 240e6
_MISMATCH_REMEDY = (
    "do not use this firmware: build it again from the unmodified `c/` directory, and run "
    "`mpc2c hil`. If outputs still differ, suspect the compiler and its options"
)


class StageSummary(NamedTuple):
    name: str
    message: str
    reasons: Sequence[str]
    """Why it failed, or empty if it passed."""
    duration_s: float


@dataclass(eq=False)
class ReportData:
    """The results to report. The fields of stages that did not run keep their defaults."""

    summary: Mapping[str, Any]
    """The content of `summary.json`."""
    stages: Sequence[StageSummary]
    inputs: Sequence[Signal]
    outputs: Sequence[Signal]
    compute_exact_outputs: Callable[[Array], Array]
    """The solver's outputs, or the original network's, with NaN where there are none."""
    mpc: MPC | None = None
    samples: tuple[Array, Array] | None = None
    """The sampled inputs and their outputs."""
    rank: RankReport | None = None
    quantized_network: IntegerNetwork | None = None
    validation: Mapping[str, Array] = field(default_factory=dict)


def render_report(data: ReportData) -> str:
    """Return the page's HTML. Templates receive JSON data and this package's classes only."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mpc2c.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=format_number, percent=_format_percent, ratio=format_ratio)
    environment.filters.update(duration=_format_duration)
    environment.globals["units"] = {s.name: s.unit for s in (*data.inputs, *data.outputs)}
    exact_name = _EXACT_NAMES[data.summary["kind"]]
    stage_names = ("sample", "train", "quantize", "validate", "export", "flash", "hil")
    with charts.use_chart_style():
        figures = _build_figures(data, exact_name)
    return environment.get_template("page.html").render(
        {name: data.summary.get(name) for name in stage_names} | figures,
        summary=data.summary,
        stages=data.stages,
        failures=_group_failures(data),
        clock_hz=_CLOCK_HZ,
        version=version("mpc2c"),
        date=datetime.now(UTC),
        dt=data.mpc and data.mpc.dt,
        input_count=len(data.inputs),
        is_quantized=data.quantized_network is not None,
        signals=_list_signal_rows(data),
        transient_rows=list_transient_rows(data.summary.get("validate", {})),
        rank=data.rank and _describe_rank(data.rank),
        exact_name=exact_name,
        finding_colors=charts.FINDING_COLORS,
    )


def _group_failures(data: ReportData) -> list[tuple[list[str], str]]:
    """Return (causes, remedy) pairs. An empty remedy means that the one cause includes its own."""
    groups: dict[str, tuple[list[str], str]] = {}
    for cause, remedy in _list_failures(data):
        groups.setdefault(remedy or cause, ([], remedy))[0].append(cause)
    return list(groups.values())


def _list_failures(data: ReportData) -> Iterator[tuple[str, str]]:
    """Yield (cause, remedy) for each failure that decides the verdict."""
    checks = data.summary.get("validate", {}).get("checks")
    for stage in data.stages:
        reasons = [reason for reason in stage.reasons if reason in data.summary["reasons"]]
        if reasons and stage.name == "validate" and checks:
            yield from ((c["finding"], c["remedy"]) for c in checks if not c["passed"])
        elif reasons and stage.name == "check" and data.rank:
            failed = [f for f in data.rank.findings if f.fails or f.undetermined_outputs]
            yield from ((f"Rank check, {format_extent(f)}: {f.message}", f.advice) for f in failed)
        elif stage.name == "verify" and data.summary.get("hil", {}).get("mismatches"):
            yield from ((reason, _MISMATCH_REMEDY) for reason in reasons)
        else:
            yield from ((reason, "") for reason in reasons)


def _build_figures(data: ReportData, exact_name: str) -> dict[str, Any]:
    mpc, arrays, metrics = data.mpc, data.validation, data.summary.get("validate", {})
    figures: dict[str, Any] = dict.fromkeys(
        ("finding_charts", "policy", "error_charts", "search", "failure_maps", "constant_failures")
    )
    if data.samples and data.rank and (findings := data.rank.findings):
        figures["finding_charts"] = charts.plot_rank_findings(data, findings, *data.samples)
    if data.quantized_network:
        figures["policy"] = charts.plot_policy_slice(data, data.quantized_network, exact_name)
        figures["error_charts"] = charts.plot_error_histograms(data) if arrays else None
    if candidates := data.summary.get("train", {}).get("candidates"):
        figures["search"] = _describe_search(candidates, metrics)
    if mpc and arrays:
        constant_names = list(metrics["uncertain"])
        figures |= {
            "player": build_player(mpc, arrays, constant_names),
            "played_signals": list_signals(mpc),
            "has_constraints": bool(mpc.constraint_names),
            "costed_count": int((arrays["mpc_kept"] & arrays["settled"]).sum()),
            "plot_size": PLOT_SIZE,
            "costs": outcomes.plot_cost_ratios(mpc, arrays, constant_names),
            "failure_maps": outcomes.plot_failure_maps(mpc, arrays, constant_names),
            "constant_failures": outcomes.count_failures_by_constant(arrays, metrics["uncertain"]),
        }
    return figures


def _describe_search(
    candidates: Sequence[Mapping[str, Any]], metrics: Mapping[str, Any]
) -> dict[str, Any]:
    """Describe the measure of the candidates, with the search's target and validation's limit."""
    measure = candidates[0]["measure"]
    label, factor = charts.describe_measure(measure)
    limit = {
        "cost ratio": metrics.get("thresholds", {}).get("max_cost_ratio"),
        "worst error": metrics.get("tolerance"),
    }.get(measure)
    return {
        "label": label,
        "factor": factor,
        "target": candidates[0]["goal"],
        "limit": limit,
        "charts": charts.plot_candidates(candidates, limit),
    }


def _describe_rank(rank: RankReport) -> dict[str, Any]:
    findings = [finding.to_json() | {"extent": format_extent(finding)} for finding in rank.findings]
    return rank.to_json() | {
        "headline": format_verdict(rank),
        "findings": findings,
        "conditions": list(map(format_condition, rank.proof.conditions)),
    }


def _list_signal_rows(data: ReportData) -> list[dict[str, Any]]:
    """Describe each input and output, with its quantization step if there is a network."""
    network = data.quantized_network
    inputs, outputs = (network.inputs, network.outputs) if network else (data.inputs, data.outputs)
    steps = [*network.input_steps, *network.output_steps] if network else None
    elements = [f"in[{i}]" for i in range(len(inputs))] + [f"out[{i}]" for i in range(len(outputs))]
    return [
        vars(signal) | {"element": elements[i], "step": steps and steps[i]}
        for i, signal in enumerate([*inputs, *outputs])
    ]


def list_transient_rows(metrics: Mapping[str, Any]) -> list[list[tuple[str, str, str]]]:
    """Return (label, controller, MPC) rows for each transient metric, or none if unmeasured."""
    if not metrics.get("settling_time"):
        return []

    def format_row(metric: str, key: str, label: str, factor: float = 1) -> tuple[str, str, str]:
        value, mpc_value = metrics[metric][key], metrics[f"mpc_{metric}"][key]
        return label, format_number(value, 3, factor), format_number(mpc_value, 3, factor)

    statistics = {"median": "median", "p95": "95th percentile"}
    units = {name: f" ({unit})" if unit else "" for name, unit in metrics["units"].items()}
    return [
        [format_row("settling_time", k, f"Settling time, {s} (s)") for k, s in statistics.items()],
        [
            format_row("overshoot", name, f"Overshoot, {name} (% of scale)", 100)
            for name in metrics["overshoot"]
        ],
        [
            format_row("control_effort", name, f"RMS effort, {name}{units[name]}")
            for name in metrics["control_effort"]
        ],
    ]


def format_number(value: float | None, digits: int = 4, factor: float = 1) -> str:
    if value is None:
        return "none"
    value *= factor
    as_integer = abs(value) < 1e9 and (value == int(value) or abs(value) >= 10**digits)
    return f"{value + 0:,.0f}" if as_integer else f"{value:.{digits}g}"


def format_ratio(value: float | None) -> str:
    return f"{value:.3f}" if value is not None and abs(value) < 100 else format_number(value)


def _format_percent(fraction: float | None, digits: int = 3) -> str:
    return "none" if fraction is None else f"{format_number(100 * fraction, digits)}%"


def _format_duration(seconds: float, digits: int = 3) -> str:
    factor, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{format_number(seconds, digits, factor)} {unit}"
