"""The signals, limits and targets that a rollout is plotted with, and the plot of a simulation."""

import io
from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from mpc2c.loop.rollout import Rollouts
from mpc2c.problem.mpc import MPC
from mpc2c.report import charts
from mpc2c.signals import Array, Signal

_COLORS = {
    "solver": charts.EXACT_COLOR,
    "float": charts.FLOAT_COLOR,
    "integer": charts.NETWORK_COLOR,
}


def render_simulation_png(mpc: MPC, rollouts: Mapping[str, Rollouts]) -> bytes:
    """Return a PNG with one panel per state and control."""
    rollouts = {name: rollouts[name] for name in _COLORS if name in rollouts}
    signals, buffer = list_signals(mpc), io.BytesIO()
    columns = 1 + (len(signals) > 5) + (len(signals) > 14)
    rows = -(-len(signals) // columns)
    with charts.use_chart_style():
        figure = Figure((3 + 4.5 * columns, 0.6 + 1.7 * rows), layout="constrained")
        for index, signal in enumerate(signals):
            axes = figure.add_subplot(rows, columns, index + 1, ylabel=charts.format_label(signal))
            axes.set_xlabel("time (s)" if index >= len(signals) - columns else "")
            _plot_signal(axes, mpc, index, rollouts)
        handles = [Line2D([], [], color=_COLORS[name], label=name) for name in rollouts]
        figure.legend(handles=handles, loc="outside upper center", ncols=3, frameon=False)
        figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()


def list_signals(mpc: MPC) -> tuple[Signal, ...]:
    return (*mpc.states, *mpc.outputs)


def get_limits(mpc: MPC, index: int) -> tuple[float, float]:
    """Return the limits of signal `index` of `list_signals`. They may be infinite."""
    signal = list_signals(mpc)[index]
    if index < mpc.plant_state_count:
        return mpc.plant.states[signal.name].limits
    return signal.low, signal.high


def get_unwrapped_targets(mpc: MPC, inputs: Array) -> Array:
    """Return the targets of (rollouts, steps, signals), an angle's in the turn where it ends."""
    targets = mpc.get_targets(inputs)
    periodic = [i for i, state in enumerate(mpc.states) if state.periodic]
    turns = np.round((inputs - targets)[:, -1:, periodic] / (2 * np.pi))
    targets[..., periodic] += 2 * np.pi * np.where(abs(turns) < 100, turns, 0)
    return targets


def _plot_signal(axes: Axes, mpc: MPC, index: int, rollouts: Mapping[str, Rollouts]) -> None:
    """Plot each controller's rollouts, with the first one emphasized."""
    signal, state_count = list_signals(mpc)[index], len(mpc.states)
    is_state, excursions = index < state_count, []
    for layer, (controller, batch) in enumerate(rollouts.items(), 1):
        values = batch.inputs[..., index] if is_state else batch.outputs[..., index - state_count]
        time, color = mpc.dt * np.arange(values.shape[1]), _COLORS[controller]
        width = 1.4 + 2 * (len(rollouts) - layer)  # Overlapping lines all stay visible.
        drawstyle = "default" if is_state else "steps-post"
        for row in reversed(range(len(values))):
            finite = np.where(abs(values[row]) < 1e30, values[row], np.nan)
            opacity = 0.4 if row else 1
            axes.plot(time, finite, color=color, lw=width, alpha=opacity, drawstyle=drawstyle)
            deviations = abs(finite - finite[0])
            excursions.append(np.nan_to_num(deviations).max())
    if is_state:
        inputs = np.concatenate([batch.inputs for batch in rollouts.values()])
        for target in np.unique(get_unwrapped_targets(mpc, inputs)[..., index], axis=0):
            axes.plot(time, target, "--", color="#333b46", lw=0.7)
        _limit_vertical_range(axes, values[:, 0], max(signal.high - signal.low, min(excursions)))
    low, high = axes.get_ylim()
    for limit in get_limits(mpc, index):
        if 1.25 * low - 0.25 * high <= limit <= 1.25 * high - 0.25 * low:
            axes.axhline(limit, color=charts.FAILURE_COLOR, lw=0.9, ls=":")
    axes.margins(x=0)


def _limit_vertical_range(axes: Axes, initial_values: Array, typical_range: float) -> None:
    """Keep a diverging rollout from compressing the others."""
    low, high = axes.get_ylim()
    if high - low > 100 * typical_range + np.ptp(initial_values):
        margin = 5 * typical_range
        low = max(low, initial_values.min() - margin)
        axes.set_ylim(low, min(high, initial_values.max() + margin))
