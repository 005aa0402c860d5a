"""Charts of validation's rollouts: their costs, and where in the region the loop fails."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from matplotlib.ticker import FuncFormatter, NullFormatter

from mpc2c.problem.mpc import MPC
from mpc2c.report import charts
from mpc2c.signals import Array

_MIN_COST_FRACTION = 0.01  # of the MPC's mean: near the set point, both costs are almost zero
_MAX_LINEAR_RATIO = 5
_CONSTANT_BINS = 4


@dataclass(frozen=True)
class CostChart:
    chart: charts.Chart
    worst_ratio: float | None
    """None if no rollout settles, and then `worst_case` is empty."""
    worst_case: dict[str, float]


def plot_cost_ratios(
    mpc: MPC, arrays: Mapping[str, Array], constant_names: list[str]
) -> CostChart | None:
    """Plot the cost ratio of each rollout in which the MPC succeeds, and label the highest."""
    rows = np.flatnonzero(arrays["mpc_kept"])
    if not len(rows):
        return None
    mpc_costs, settled = arrays["mpc_costs"][rows], arrays["settled"][rows].astype(bool)
    min_cost = _MIN_COST_FRACTION * (abs(mpc_costs).mean() or 1)
    regrets = (arrays["costs"][rows] - mpc_costs)[settled]
    ratios = 1 + regrets / np.maximum(abs(mpc_costs[settled]), min_cost)

    axes = charts.create_axes("the MPC's cost from that initial state", "cost ratio")
    axes.axhline(1, color=charts.EXACT_COLOR, lw=1.5)
    axes.plot(mpc_costs[settled], ratios, ".", color=charts.NETWORK_COLOR, ms=3, rasterized=True)
    axes.plot(
        mpc_costs[~settled], np.full((~settled).sum(), 1.03), "x", color=charts.FAILURE_COLOR,
        ms=4, rasterized=True, clip_on=False, transform=axes.get_xaxis_transform(),
    )  # fmt: skip
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.margins(y=0.1)
    caption = "The cost from each initial state where the MPC succeeds."
    if not settled.all():
        caption += " A cross above the plot did not settle, and has no ratio."
    if not settled.any():
        return CostChart(charts.render_chart(axes, caption), None, {})

    if ratios.max() > _MAX_LINEAR_RATIO and ratios.min() > 0:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
    row, ratio = rows[settled][ratios.argmax()], float(ratios.max())
    position = float(arrays["mpc_costs"][row]), ratio
    is_left = position[0] <= (mpc_costs.min() + mpc_costs.max()) / 2
    axes.plot(*position, "o", ms=10, mfc="none", color="#333b46")
    axes.annotate(
        f"highest: {ratio:.3f}", position, (9 if is_left else -9, 0), textcoords="offset points",
        ha="left" if is_left else "right", va="center",
        bbox={"fc": "white", "ec": "none", "alpha": 0.8, "pad": 1},
    )  # fmt: skip
    names = [signal.name for signal in mpc.inputs] + constant_names
    case = dict(zip(names, _get_cases(arrays)[row].tolist(), strict=True))
    return CostChart(charts.render_chart(axes, caption), ratio, case)


def _get_cases(arrays: Mapping[str, Array]) -> Array:
    """Return a row for each rollout: its initial inputs, and then its uncertain constants."""
    return np.hstack([arrays["starts"], arrays["constants"]])


def plot_failure_maps(
    mpc: MPC, arrays: Mapping[str, Array], constant_names: list[str]
) -> list[charts.Chart]:
    """Plot the failures in the planes of the states and constants that separate them best."""
    cases, mpc_failed = _get_cases(arrays), ~arrays["mpc_kept"].astype(bool)
    network_failed = ~arrays["succeeded"].astype(bool)
    groups = [cases[mask] for mask in (mpc_failed, network_failed) if mask.any()]
    if not groups:
        return []
    labels = [*map(charts.format_label, mpc.inputs), *constant_names]
    if len(labels) == 1:  # Spread the points of a first-order plant over a second axis.
        cases, pairs = np.c_[cases, np.arange(len(cases))], [(0, 1)]
        labels.append("rollout number")
    else:
        pairs = charts.select_input_pairs(cases, groups)
    maps = []
    for x, y in pairs:
        axes = charts.create_axes(labels[x], labels[y])
        for mask, marker, color, size in (
            (~mpc_failed & ~network_failed, ".", charts.SAMPLE_COLOR, 3),
            (mpc_failed, "o", charts.EXACT_COLOR, 4.5),
            (network_failed, "x", charts.FAILURE_COLOR, 3),
        ):
            axes.plot(cases[mask, x], cases[mask, y], marker, color=color, ms=size, rasterized=True)
        maps.append(charts.render_chart(axes, f"Failed rollouts over {labels[x]} and {labels[y]}"))
    return maps


def count_failures_by_constant(
    arrays: Mapping[str, Array], uncertain: Mapping[str, Mapping[str, float]]
) -> dict[str, list[dict[str, float]]]:
    """For each uncertain constant, count the failed rollouts in equal intervals of its region.

    Only initial states from which the MPC succeeds on the nominal plant, or on theirs, count.
    """
    mask, counts = arrays["nominal_mpc_kept"].astype(bool), {}
    network_failed, mpc_failed = (arrays[key][mask] == 0 for key in ("succeeded", "mpc_kept"))
    for (name, region), values in zip(uncertain.items(), arrays["constants"][mask].T, strict=True):
        edges = np.linspace(region["low"], region["high"], _CONSTANT_BINS + 1)
        bins = np.digitize(values, edges[1:-1])
        counts[name] = [
            {
                "low": float(edges[index]),
                "high": float(edges[index + 1]),
                "count": int((bins == index).sum()),
                "network": int(network_failed[bins == index].sum()),
                "exact": int(mpc_failed[bins == index].sum()),
            }
            for index in range(_CONSTANT_BINS)
        ]
    return counts
