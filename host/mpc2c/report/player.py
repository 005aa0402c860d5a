"""The data of the rollout player: curves, dials and gauges for each plotted rollout."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from mpc2c.problem.mpc import MPC
from mpc2c.report.trajectories import get_limits, get_unwrapped_targets, list_signals
from mpc2c.signals import Array

PLOT_SIZE = 1000
"""The width and height of a plot in SVG units. The style sheet stretches it."""

_MAX_FRAMES, _MAX_DIALS, _MAX_GAUGES = 600, 3, 8
_MAX_EXCURSION = 3  # times the MPC's range: the network's curve is cut off beyond that
_TITLES = {
    "center": "From the center of the region",
    "typical": "Typical",
    "worst violation": "Worst: the largest constraint violation",
    "not settled": "Worst: does not settle",
    "worst cost ratio": "Worst: the highest cost ratio",
}


@dataclass(frozen=True)
class Plot:
    """One signal in one rollout. Positions are in SVG units, with y downward."""

    curves: dict[str, str]
    """The SVG path of each controller, and of each of a state's targets."""
    limits: list[float]
    ticks: list[tuple[float, str]]
    is_cut_off: bool


@dataclass(frozen=True)
class PlayedRollout:
    title: str
    is_worst: bool
    initial_state: dict[str, float]
    constants: dict[str, float]
    """The plant's values of the uncertain constants."""
    plots: list[Plot]


@dataclass(frozen=True)
class Player:
    rollouts: list[PlayedRollout]
    dials: list[int]
    """Indices into `list_signals`, as are `gauges`."""
    gauges: list[int]
    time_ticks: list[tuple[float, str]]
    duration_s: float
    script_data: dict[str, Any]
    """The constant `player` of player.js."""


def build_player(mpc: MPC, arrays: Mapping[str, Array], constant_names: Sequence[str]) -> Player:
    """Build the player from `validation.npz`. `constant_names` label `run_constants`."""
    state_count, step_count = len(mpc.states), arrays["run_outputs"].shape[1]
    frames = np.unique(np.linspace(0, step_count - 1, _MAX_FRAMES).round().astype(int))
    rollouts, script_rollouts = [], []
    for row, label in enumerate(map(str, arrays["run_labels"])):
        inputs = {"solver": arrays["mpc_run_inputs"][row], "integer": arrays["run_inputs"][row]}
        outputs = {"solver": arrays["mpc_run_outputs"][row], "integer": arrays["run_outputs"][row]}
        values = {
            name: np.hstack([inputs[name][:step_count, :state_count], outputs[name]])
            for name in inputs
        }
        # An angle may end a whole turn from the MPC's, so each controller has its own target.
        targets = get_unwrapped_targets(mpc, np.stack([x[:step_count] for x in inputs.values()]))
        plots, script_signals = [], []
        for index in range(len(list_signals(mpc))):
            series = {name: columns[:, index] for name, columns in values.items()}
            if index < state_count:
                distinct = np.unique(targets[..., index], axis=0)
                series |= {f"target {i}": target for i, target in enumerate(distinct)}
            plot, script_signal = _plot_signal(mpc, index, series, frames)
            plots.append(plot)
            script_signals.append(script_signal)
        names = [signal.name for signal in mpc.inputs]
        rollouts.append(
            PlayedRollout(
                f"{row + 1}. {_TITLES[label]}",
                label not in ("center", "typical"),
                dict(zip(names, inputs["integer"][0].tolist(), strict=True)),
                dict(zip(constant_names, arrays["run_constants"][row].tolist(), strict=True)),
                plots,
            )
        )
        script_rollouts.append(script_signals)
    duration_s = mpc.dt * (step_count - 1)
    script_data = {"times": _round_for_json(mpc.dt * frames), "rollouts": script_rollouts}
    dials, gauges = _select_instruments(mpc)
    return Player(rollouts, dials, gauges, _list_ticks(0, duration_s), duration_s, script_data)


def _select_instruments(mpc: MPC) -> tuple[list[int], list[int]]:
    """Return the signals that get a dial, which are angles, and those that get a gauge."""
    state_count = len(mpc.states)
    angles = [i for i, state in enumerate(mpc.states) if state.periodic or state.unit == "rad"]
    dials = angles[:_MAX_DIALS]
    other_states = [index for index in range(state_count) if index not in dials]
    controls = [state_count + i for i in range(len(mpc.outputs))][: _MAX_GAUGES // 2]
    return dials, other_states[: _MAX_GAUGES - len(controls)] + controls


def _plot_signal(
    mpc: MPC, index: int, series: Mapping[str, Array], frames: Array
) -> tuple[Plot, dict[str, Any]]:
    """Return the plot of signal `index`, and its scale and values at `frames` for the script."""
    signal, limits = list_signals(mpc)[index], get_limits(mpc, index)
    low, high = _choose_range(series, limits, signal.high - signal.low)
    is_control = index >= len(mpc.states)
    plot = Plot(
        {name: _trace_path(values, low, high, is_control) for name, values in series.items()},
        [float(_to_position(limit, high, low)) for limit in limits if low <= limit <= high],
        _list_ticks(high, low),
        not all(((low <= values) & (values <= high)).all() for values in series.values()),
    )
    origin = np.r_[mpc.setpoint[: len(mpc.states)], mpc.equilibrium.output][index]
    values = {name: _round_for_json(series[name][frames]) for name in ("solver", "integer")}
    return plot, {"low": low, "high": high, "origin": float(origin), **values}


def _choose_range(
    series: Mapping[str, Array], limits: Sequence[float], region_width: float
) -> tuple[float, float]:
    """Span the curves and any nearby limit, but cut off a network that diverges from the MPC."""
    finite = {name: values[abs(values) < 1e30] for name, values in series.items()}
    network_values = finite.pop("integer")
    reference = np.concatenate([*finite.values(), network_values[:1]])
    reference = reference if len(reference) else np.zeros(1)
    excursion = _MAX_EXCURSION * max(np.ptp(reference), region_width)
    bounded = network_values.clip(reference.min() - excursion, reference.max() + excursion)
    values = np.concatenate([reference, bounded])
    low, high = values.min(), values.max()
    width = max(high - low, 1e-3 * region_width, 1e-5 * abs(high))
    nearby = [limit for limit in limits if low - width / 4 <= limit <= high + width / 4]
    return float(min([low, *nearby]) - width / 20), float(max([high, *nearby]) + width / 20)


def _to_position(values: Array | float, first: float, last: float) -> Array:
    """Map `first` to 0 and `last` to `PLOT_SIZE`."""
    return np.asarray(PLOT_SIZE * (values - first) / (last - first)).round(1)


def _trace_path(values: Array, low: float, high: float, is_stepped: bool) -> str:
    """Return an SVG path. A long series keeps each interval's extremes, and so its chatter."""
    steps = np.flatnonzero(~np.isnan(values))
    if len(steps) > 2 * _MAX_FRAMES:
        intervals = np.array_split(steps, _MAX_FRAMES)
        extremes = [rows[[values[rows].argmin(), values[rows].argmax()]] for rows in intervals]
        steps = np.unique(np.concatenate([steps[[0, -1]], *extremes]))
    bounded = values[steps].clip(2 * low - high, 2 * high - low)
    xs, ys = _to_position(steps, 0, len(values) - 1), _to_position(bounded, high, low)
    segment = "H{:g}V{:.0f}" if is_stepped else "L{:g} {:.0f}"
    return "".join(
        (segment if index else "M{:g} {:.0f}").format(*point)
        for index, point in enumerate(zip(xs, ys, strict=True))
    )


def _list_ticks(first: float, last: float) -> list[tuple[float, str]]:
    """Return the position and text of round values between `first` and `last`."""
    low, high = sorted((first, last))
    values = np.asarray(MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(low, high))
    values = np.where(abs(values) < 1e-9 * (high - low), 0, values)
    return [(float(_to_position(v, first, last)), f"{v:.7g}") for v in values if low <= v <= high]


def _round_for_json(values: Array) -> list[float | None]:
    """Return None for a value that is not finite."""
    return [float(f"{value:.6g}") if np.isfinite(value) else None for value in values]
