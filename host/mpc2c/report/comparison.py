"""The table, the notes and the plot of `mpc2c compare`."""

import io
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from rich.cells import cell_len, set_cell_size

from mpc2c.report.charts import format_label, replace_unprintable, use_chart_style
from mpc2c.report.page import format_number, format_ratio, list_transient_rows
from mpc2c.signals import Array, Signal

_PNG_SOFTWARE = "mpc2c compare"
_MAX_LEGEND_CHARACTERS = 36
_TRADEOFF_AXES = {
    "closed_loop": ("cost_ratio", 1, "cost ratio", (0.99, 1.01)),
    "accuracy": ("worst_error", 100, "worst error (% of range)", (0,)),
}
"""For each kind of validation: the metric, its factor, its label and values that its axis spans."""


@dataclass(frozen=True, eq=False)
class ComparedRun:
    name: str
    summary: Mapping[str, Any]
    arrays: Mapping[str, Array]
    """The content of `validation.npz`."""

    @property
    def metrics(self) -> Mapping[str, Any]:
        return dict(self.summary.get("validate", {}))

    @property
    def instructions(self) -> int | None:
        """From the export, or else from training."""
        chosen = [c for c in self.summary.get("train", {}).get("candidates", []) if c["chosen"]]
        sources = [self.summary.get("export", {}), *chosen]
        return next((s["instructions"] for s in sources if "instructions" in s), None)


def build_table(runs: Sequence[ComparedRun]) -> dict[str, list[str]]:
    """Return the rows that at least one run has, with "-" for the other runs."""
    rows: dict[tuple[int, str], list[str]] = defaultdict(lambda: ["-"] * len(runs))
    for column, run in enumerate(runs):
        for section, label, cell in _list_cells(run):
            rows[section, label][column] = cell
    return {key[1]: rows[key] for key in sorted(rows, key=lambda key: key[0])}


def _list_cells(run: ComparedRun) -> Iterator[tuple[int, str, str]]:
    """Yield (section, label, text). The section index orders the rows."""
    metrics, verdicts = run.metrics, {True: "passed", False: "failed", None: "not validated"}
    yield 0, "Run", run.name
    yield 0, "Model", run.summary["model"]
    yield 0, "Verdict", verdicts[run.summary["passed"]]
    if run.instructions is not None:
        yield 1, "LX6 instructions", f"{run.instructions:,}"
    if metrics.get("kind") == "accuracy":
        yield 2, "Worst error (% of range)", format_number(metrics["worst_error"], 3, 100)
    if metrics.get("kind") != "closed_loop":
        return
    eligible_count = metrics.get("eligible", metrics["starts"])
    yield 3, "Cost ratio", format_ratio(metrics["cost_ratio"])
    yield 3, "Failed rollouts", f"{metrics['lost']:,} of {eligible_count:,}"
    for section, rows in enumerate(list_transient_rows(metrics), 4):
        for label, value, mpc_value in rows:
            yield section, label, f"{value} [{mpc_value}]"
    for margin in metrics["margins"]:
        value, mpc_value = (
            ">=" * (margin[key] >= margin["tested"]) + format_number(margin[key], 3)
            for key in ("controller", "mpc")
        )
        yield 7, f"Margin, {margin['name']} ({margin['unit']})", f"{value} [{mpc_value}]"


def align_table(table: Mapping[str, Sequence[str]]) -> list[str]:
    rows = [list(map(replace_unprintable, (label, *cells))) for label, cells in table.items()]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return ["   ".join(map(set_cell_size, row, widths, strict=True)).rstrip() for row in rows]


def list_notes(runs: Sequence[ComparedRun]) -> list[str]:
    loops = [run for run in runs if run.metrics.get("kind") == "closed_loop"]
    overlaid = [run for group in _group_responses(runs) for run in group]
    notes = ["Each run's own MPC is in brackets, and is the base of its cost ratio."] * bool(loops)
    for run in runs:
        command = "convert NET.onnx" if run.summary["kind"] == "network" else "validate MODEL"
        remedy = f"run `mpc2c {command} -o {run.name}`"
        notes += [f"{run.name} failed: {reason}" for reason in run.summary["reasons"]]
        if run.summary["passed"] is None:
            notes.append(f"{run.name} is not validated: {remedy}.")
        elif run in loops and not _has_response(run):
            notes.append(
                f"{run.name} has no stored transient response: {remedy}, which does not retrain."
            )
        elif run in loops and run not in overlaid:
            notes.append(
                f"{run.name} is not overlaid: no run shares its signals and initial state."
            )
    return notes


def _has_response(run: ComparedRun) -> bool:
    return "units" in run.metrics and "response_inputs" in run.arrays


def _group_responses(runs: Sequence[ComparedRun]) -> list[list[ComparedRun]]:
    """Group the runs by signals and initial state. Omit groups of one, unless there is no other."""
    groups = defaultdict(list)
    for run in filter(_has_response, runs):
        groups[*run.metrics["units"].items(), *run.arrays["response_inputs"][0]].append(run)
    return [group for group in groups.values() if len(group) > 1 or len(groups) == 1]


def render_png(runs: Sequence[ComparedRun]) -> bytes | None:
    """Plot cost ratio or error against instructions, and one panel per signal of each group."""
    colors = {run: f"C{index}" for index, run in enumerate(runs)}
    tradeoffs = defaultdict(list)
    for run in runs:
        axis = _TRADEOFF_AXES.get(run.metrics.get("kind", ""))
        if axis and run.instructions is not None and run.metrics[axis[0]] is not None:
            tradeoffs[axis].append(run)
    responses = [(g, i) for g in _group_responses(runs) for i in range(len(g[0].metrics["units"]))]
    if not (panel_count := len(tradeoffs) + len(responses)):
        return None
    column_count, buffer = min(panel_count, 2 + (panel_count > 4)), io.BytesIO()
    row_count = -(-panel_count // column_count)
    with use_chart_style():
        figure = Figure((1 + 4 * column_count, 0.8 + 2.4 * row_count), layout="constrained")
        panels = (figure.add_subplot(row_count, column_count, i + 1) for i in range(panel_count))
        for group, index in responses:
            _plot_response(next(panels), group, index, colors)
        for (key, factor, label, spanned_values), group in tradeoffs.items():
            axes = next(panels)
            axes.update_datalim([(0, value) for value in spanned_values])
            for run in group:
                point = run.instructions or 0, factor * run.metrics[key]
                axes.plot(*point, "o" if run.summary["passed"] else "x", color=colors[run])
            axes.set(xlabel="LX6 instructions (a cross marks a failed run)", ylabel=label)
        handles = [Line2D([], [], color=colors[run]) for run in runs]
        names = [replace_unprintable(run.name)[-_MAX_LEGEND_CHARACTERS:] for run in runs]
        figure.legend(handles, names, loc="outside upper center", ncols=column_count, frameon=False)
        figure.savefig(buffer, format="png", dpi=130, metadata={"Software": _PNG_SOFTWARE})
    return buffer.getvalue()


def _plot_response(
    axes: Axes, group: Sequence[ComparedRun], index: int, colors: Mapping[ComparedRun, str]
) -> None:
    for run, width in zip(group, np.linspace(2.6, 1.1, len(group)), strict=True):
        inputs, outputs = run.arrays["response_inputs"], run.arrays["response_outputs"]
        time, values = run.metrics["dt"] * np.arange(len(inputs)), np.c_[inputs, outputs][:, index]
        drawstyle = "default" if index < inputs.shape[1] else "steps-post"
        axes.plot(time, values, color=colors[run], lw=width, drawstyle=drawstyle)
    signal = Signal(*list(group[0].metrics["units"].items())[index])
    axes.set(xlabel="time (s)", ylabel=format_label(signal), xmargin=0)


def is_comparison_png(path: Path) -> bool:
    """Return True if the file has the text chunk that `render_png` writes."""
    return path.is_file() and f"tEXtSoftware\0{_PNG_SOFTWARE}".encode() in path.read_bytes()
