"""The chart style, and the charts of the policy, its errors, the candidates and the rank check."""

import base64
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import combinations
from math import isqrt
from typing import TYPE_CHECKING, Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, NullFormatter

from mpc2c.integer.network import IntegerNetwork
from mpc2c.rank.report import RankFinding
from mpc2c.signals import Array, Signal, get_bounds

if TYPE_CHECKING:
    from mpc2c.report.page import ReportData

NETWORK_COLOR, EXACT_COLOR, FLOAT_COLOR = "#1565c0", "#f2a444", "#2e8b57"
FAILURE_COLOR, SAMPLE_COLOR = "#c62828", "#c9ced6"
FINDING_COLORS = {
    "kink": "#1565c0",
    "jump": "#c62828",
    "dependent": "#8e44ad",
    "flat": "#e07b00",
    "saddle": "#00897b",
    "infeasible": "#222831",
    "unsolved": "#8d6e63",
}
_MAX_FINDING_MAPS = 3
_MAX_PLOTTED_SAMPLES = 3_000
_MAX_SLICE_OUTPUTS = 3
_MAX_HISTOGRAMS = 6
_MIN_GRID_SIZE, _MAX_GRID_SIZE = 10, 40
_SLICE_SOLVE_BUDGET = 2e6  # grid points x initial guesses x horizon x (states + controls)^2

_STYLE = {
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "text.parse_math": False,  # a $ in a signal's name is literal
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a93a0",
    "axes.labelcolor": "#333b46",
    "axes.formatter.limits": (-4, 5),
    "xtick.color": "#5b6573",
    "ytick.color": "#5b6573",
    "svg.fonttype": "none",
    "svg.hashsalt": "mpc2c",  # makes the SVG reproducible
}


@dataclass(frozen=True)
class Chart:
    caption: str
    data_url: str


@contextmanager
def use_chart_style() -> Iterator[None]:
    """Apply the report's style, overriding the user's matplotlib settings."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def create_axes(x_label: str, y_label: str, *, height: float = 2.7, right: float = 0.96) -> Axes:
    """Use fixed margins, since automatic layout doubles the rendering time."""
    bottom, top = 0.48 / height, 1 - 0.2 / height
    axes = Figure((4, height)).add_axes((0.18, bottom, right - 0.18, top - bottom))
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.locator_params(nbins=5)
    return axes


def render_chart(axes: Axes, caption: str) -> Chart:
    buffer = io.BytesIO()
    figure = axes.get_figure(root=True)
    assert figure is not None
    figure.savefig(buffer, format="svg", dpi=160, metadata=dict.fromkeys(("Date", "Creator")))
    encoded = base64.b64encode(buffer.getvalue()).decode()
    return Chart(caption, f"data:image/svg+xml;base64,{encoded}")


def format_label(signal: Signal) -> str:
    return replace_unprintable(f"{signal.name} ({signal.unit})" if signal.unit else signal.name)


def replace_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


@dataclass(frozen=True)
class PolicySlice:
    charts: list[Chart]
    fixed_inputs: list[tuple[str, float]]
    """The inputs that do not vary, with their values."""
    omitted_output_count: int
    has_unsolved_points: bool


def plot_policy_slice(data: ReportData, network: IntegerNetwork, exact_name: str) -> PolicySlice:
    """Plot the network and the exact solution over the two most influential inputs."""
    center, low, high = _get_slice_region(data)
    candidate_count = max(2, len(data.mpc.states)) if data.mpc else len(center)
    varied = _select_slice_inputs(network, candidate_count, center, low, high)
    grid_size = _choose_grid_size(data) * (5 if len(varied) == 1 else 1)
    # Use cell centers, since the boundary of a region is often infeasible.
    ticks = [low[i] + (high[i] - low[i]) * (np.arange(grid_size) + 0.5) / grid_size for i in varied]
    points = np.tile(center, (grid_size ** len(varied), 1))
    points[:, varied] = np.column_stack([grid.ravel() for grid in np.meshgrid(*ticks)])
    exact, predicted = data.compute_exact_outputs(points), network(points)
    names = [format_label(data.inputs[i]) for i in varied]

    charts = []
    for column, output in enumerate(data.outputs[:_MAX_SLICE_OUTPUTS]):
        expected, actual = exact[:, column], predicted[:, column]
        if len(varied) == 1:
            charts += _plot_curves(ticks[0], expected, actual, names[0], format_label(output))
            continue
        extent = (low[varied[0]], high[varied[0]], low[varied[1]], high[varied[1]])
        shared_norm = Normalize(np.nanmin([expected, actual]), np.nanmax([expected, actual]))
        errors = actual - expected
        max_error = np.nan_to_num(abs(errors)).max() or 1.0
        for caption, values, colormap, norm in (
            (exact_name, expected, "viridis", shared_norm),
            ("the integer network", actual, "viridis", shared_norm),
            ("the error", errors, "RdBu_r", Normalize(-max_error, max_error)),
        ):
            axes = create_axes(*names, right=0.8)
            image = axes.imshow(
                values.reshape(grid_size, grid_size), colormap, norm, aspect="auto",
                interpolation="none", origin="lower", extent=extent,
            )  # fmt: skip
            axes.set_facecolor("#d9dde3")
            colorbar = axes.figure.colorbar(image, axes.inset_axes((1.04, 0, 0.04, 1)))
            colorbar.outline.set_visible(False)
            colorbar.ax.ticklabel_format(scilimits=(-2, 4))
            charts.append(render_chart(axes, f"{format_label(output)}: {caption}"))
    fixed = [(s.name, float(center[i])) for i, s in enumerate(data.inputs) if i not in varied]
    omitted_count = max(0, len(data.outputs) - _MAX_SLICE_OUTPUTS)
    return PolicySlice(charts, fixed, omitted_count, bool(np.isnan(exact).any()))


def _plot_curves(x: Array, exact: Array, actual: Array, x_label: str, y_label: str) -> list[Chart]:
    value_axes, error_axes = create_axes(x_label, y_label), create_axes(x_label, y_label)
    value_axes.plot(x, exact, color=EXACT_COLOR, lw=2.8)
    value_axes.plot(x, actual, color=NETWORK_COLOR, lw=1.2)
    error_axes.plot(x, actual - exact, color=NETWORK_COLOR, lw=1.2)
    return [
        render_chart(value_axes, f"{y_label}: both"),
        render_chart(error_axes, f"{y_label}: the error"),
    ]


def _get_slice_region(data: ReportData) -> tuple[Array, Array, Array]:
    """Return (center, low, high). The region is shifted if it does not surround the center."""
    low, high = np.nan_to_num(get_bounds(data.inputs), neginf=-np.pi, posinf=np.pi)
    midpoint = (low + high) / 2
    center = data.mpc.equilibrium.input if data.mpc else midpoint
    is_full_circle = [s.periodic and s.high - s.low > 6.28 for s in data.inputs]
    shift = np.where((center < low) | (high < center) | is_full_circle, center - midpoint, 0)
    return center, low + shift, high + shift


def _select_slice_inputs(
    network: IntegerNetwork, candidate_count: int, center: Array, low: Array, high: Array
) -> list[int]:
    """Of the first `candidate_count` inputs, return the two that change the outputs most."""
    lines = np.tile(center, (len(center), 33, 1))
    for i, line in enumerate(lines):
        line[:, i] = np.linspace(low[i], high[i], len(line))
    deviations = network(lines.reshape(-1, len(center))).reshape(len(center), 33, -1).std(axis=1)
    effect = (deviations / np.maximum(deviations.max(axis=0), 1e-300)).sum(axis=1)
    order = np.argsort(-effect[:candidate_count], kind="stable")
    return sorted(order[:2].tolist())


def _choose_grid_size(data: ReportData) -> int:
    """Return the points per axis: fewer for an MPC that is expensive to solve."""
    mpc = data.mpc
    if mpc is None:
        return _MAX_GRID_SIZE
    guess_count = 3 if data.summary.get("sample", {}).get("multimodal") else 1
    solve_cost = guess_count * mpc.horizon * (len(mpc.states) + len(mpc.outputs)) ** 2
    return min(max(isqrt(int(_SLICE_SOLVE_BUDGET / solve_cost)), _MIN_GRID_SIZE), _MAX_GRID_SIZE)


def plot_error_histograms(data: ReportData) -> list[Chart]:
    exact, actual = data.validation["exact"], data.validation["integer"]
    metrics, charts = data.summary["validate"], []
    for column, output in enumerate(data.outputs[:_MAX_HISTOGRAMS]):
        output_range = metrics.get("outputs", {}).get(output.name, {}).get("range")
        errors = 100 * (actual - exact)[:, column] / (output_range or output.high - output.low)
        errors = errors[np.isfinite(errors)]
        if not len(errors):
            continue
        max_error = float(abs(errors).max()) or 1.0
        axes = create_axes("error (% of the range)", "number of test inputs")
        counts, edges = np.histogram(errors, 61, (-max_error, max_error))
        axes.stairs(np.maximum(counts, 0.5), edges, baseline=0.5, fill=True, color=NETWORK_COLOR)
        axes.set(yscale="log", ylim=(0.5, 2 * counts.max()))
        axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
        axes.minorticks_off()
        caption = f"Errors in {output.name}"
        if 100 * metrics.get("tolerance", np.inf) < 3 * max_error:
            for side in (-100, 100):
                axes.axvline(side * metrics["tolerance"], color=FAILURE_COLOR, lw=0.9, ls=":")
            caption += ". Dotted: the tolerance."
        charts.append(render_chart(axes, caption))
    return charts


def describe_measure(measure: str) -> tuple[str, float]:
    """Return the label of a candidate's `measure`, and the factor from `quality` to that unit."""
    return (f"{measure} (% of the range)", 100) if measure == "worst error" else (measure, 1)


def plot_candidates(candidates: Sequence[Mapping[str, Any]], limit: float | None) -> list[Chart]:
    """Plot each candidate's quality. `limit` is validation's, on the same measure."""
    measured = [c for c in candidates if c["quality"] is not None and c["quality"] > 0]
    if len(measured) < 2:
        return []
    label, factor = describe_measure(measured[0]["measure"])
    axes = create_axes("LX6 instructions", label)
    axes.axhline(factor * measured[0]["goal"], color="#333b46", lw=0.7, ls="--")
    if limit is not None:
        axes.axhline(factor * limit, color=FAILURE_COLOR, lw=0.9, ls=":")
    for candidate in measured:
        position = candidate["instructions"], factor * candidate["quality"]
        axes.plot(
            *position,
            "o" if candidate["passed"] else "x",
            color=NETWORK_COLOR if candidate["passed"] else FAILURE_COLOR,
        )
        if candidate["chosen"]:
            axes.plot(*position, "o", ms=13, mfc="none", color="#333b46")
    low, high = axes.dataLim.intervaly
    if high > 10 * low:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.margins(0.1)
    axes.set_xlim(0, 1.1 * axes.dataLim.x1)
    caption = "A cross missed a target, and the one that was kept is circled. Dashed: the target."
    return [render_chart(axes, caption + " Dotted: validation's limit." * (limit is not None))]


def plot_rank_findings(
    data: ReportData, findings: list[RankFinding], inputs: Array, outputs: Array
) -> list[Chart]:
    """Plot the findings over the samples, or over the solution's graph if there is one input."""
    plotted = np.random.default_rng(0).permutation(len(inputs))[:_MAX_PLOTTED_SAMPLES]
    signals, inputs, outputs = data.inputs, inputs[plotted], outputs[plotted]
    points_by_kind = {
        kind: np.array(rows)
        for kind in FINDING_COLORS
        if (rows := [point for f in findings if f.kind == kind for point in f.points])
    }
    if len(signals) == 1:
        output = data.outputs[0]
        axes = create_axes(format_label(signals[0]), format_label(output))
        axes.plot(inputs[:, 0], outputs[:, 0], ".", color="#8a93a0", ms=2, rasterized=True)
        for kind, points in points_by_kind.items():
            transform, color = axes.get_xaxis_transform(), FINDING_COLORS[kind]
            axes.vlines(points[:, 0], 0, 1, transform=transform, color=color, lw=0.8, alpha=0.5)
        return [render_chart(axes, f"{output.name} over {signals[0].name}")]
    charts = []
    for x, y in select_input_pairs(inputs, list(points_by_kind.values())):
        axes = create_axes(format_label(signals[x]), format_label(signals[y]))
        axes.plot(inputs[:, x], inputs[:, y], ".", color=SAMPLE_COLOR, ms=2, rasterized=True)
        for kind, points in points_by_kind.items():
            marker_size = 5 if len(points) > 40 else 9
            axes.plot(points[:, x], points[:, y], ".", color=FINDING_COLORS[kind], ms=marker_size)
        charts.append(render_chart(axes, f"{signals[x].name} and {signals[y].name}"))
    return charts


def select_input_pairs(samples: Array, groups: list[Array]) -> list[tuple[int, int]]:
    """Return the pairs of inputs in whose plane the findings occupy the fewest grid cells."""
    all_points = np.vstack([samples, *groups])
    low, width = all_points.min(axis=0), np.maximum(np.ptp(all_points, axis=0), 1e-300)
    cells = [(12 * (points - low) / width).astype(int) for points in (samples, *groups)]

    def compute_occupancy(pair: tuple[int, int]) -> float:
        counts = [len(np.unique(group[:, pair[0]] * 13 + group[:, pair[1]])) for group in cells]
        return sum(counts[1:]) / max(counts[0], 1)

    pairs = sorted(combinations(range(all_points.shape[1]), 2), key=compute_occupancy)
    return sorted(pairs[:_MAX_FINDING_MAPS])
