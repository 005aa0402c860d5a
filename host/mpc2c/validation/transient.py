"""Transient response metrics: settling time, overshoot and control effort.

A *signal* is a state, a run-time parameter or a control, in that order.
"""

from typing import Any

import numpy as np

from mpc2c.loop.criteria import ConvergenceCriteria
from mpc2c.loop.feedback import Controller
from mpc2c.loop.rollout import Rollouts, get_region_bounds, get_region_center, simulate
from mpc2c.signals import Array, wrap_angle


def measure_transients(
    criteria: ConvergenceCriteria, rollouts: Rollouts, targets: Array
) -> dict[str, Any]:
    """Return the three metrics, as docs/compare.md defines them, or None where undefined.

    `targets` is each rollout's steady state, as (rollouts, signals).
    """
    mpc, is_free = criteria.mpc, criteria.get_free_mask(criteria.baseline_steps)
    if not len(rollouts) or is_free[: len(mpc.states)].all():
        return dict.fromkeys(("settling_time", "overshoot", "control_effort"))
    signals = rollouts.get_signals()
    errors = criteria.compute_errors(signals, targets)
    parameters = signals[..., len(mpc.states) : len(mpc.inputs)]
    start_steps = _find_step_after_last((parameters != parameters[:, -1:]).any(2))
    settled_steps = _find_step_after_last((errors > criteria.tolerances)[..., ~is_free].any(2))
    times = mpc.dt * np.maximum(settled_steps - start_steps, 0)
    times = np.where(settled_steps < signals.shape[1], times, np.inf)

    overshoot: dict[str, float | None] = dict.fromkeys(state.name for state in mpc.states)
    for index in np.flatnonzero(~is_free[: len(mpc.states)]):
        state, first_steps = mpc.states[index], start_steps
        offsets = signals[..., index] - targets[:, index, None]
        if state.periodic:  # Only the final approach counts: the sign flips at half a turn.
            offsets = wrap_angle(offsets)
            wrap_steps = _find_step_after_last(abs(np.diff(offsets)) > np.pi)
            first_steps = np.maximum(start_steps, wrap_steps)
        peaks = _compute_overshoots(np.copysign(errors[..., index], offsets), first_steps)
        overshoot[state.name] = _compute_percentile(peaks / criteria.scale[index], 95)

    is_transient = np.arange(signals.shape[1]) < settled_steps[:, None]
    control_errors = errors[is_transient][:, len(mpc.inputs) :]
    effort = np.sqrt((control_errors**2).sum(0) / max(1, len(control_errors)))
    return {
        "settling_time": {
            "median": _compute_percentile(times, 50),
            "p95": _compute_percentile(times, 95),
        },
        "overshoot": overshoot,
        "control_effort": {u.name: float(rms) for u, rms in zip(mpc.outputs, effort, strict=True)},
    }


def _find_step_after_last(mask: Array) -> Array:
    """Return for each row the index that follows its last True, or 0 if it has none."""
    return np.asarray((mask * np.arange(1, mask.shape[1] + 1)).max(1, initial=0))


def _compute_overshoots(errors: Array, first_steps: Array) -> Array:
    """Return each row's largest error after its peak and opposite to it, from `first_steps` on."""
    steps = np.arange(errors.shape[1])
    errors = np.where(steps >= first_steps[:, None], errors, 0)
    peak_steps = abs(errors).argmax(1)[:, None]
    is_opposite = errors * np.take_along_axis(errors, peak_steps, 1) < 0
    return np.asarray(abs(errors).max(1, where=is_opposite & (steps > peak_steps), initial=0))


def _compute_percentile(values: Array, percent: float) -> float:
    """Use the nearest rank, since interpolation fails on infinite values."""
    return float(np.percentile(values, percent, method="inverted_cdf"))


def simulate_step_response(
    criteria: ConvergenceCriteria, controller: Controller
) -> dict[str, Array]:
    """Simulate from an initial state that depends on the region, and not on the seed or weights.

    That is the region's center. If it is near the set point, the first state that is not free
    starts halfway to its upper bound. The rollout ends early if it diverges.
    """
    mpc, initial_state = criteria.mpc, get_region_center(criteria.mpc)
    if (criteria.compute_distances(initial_state) < criteria.scale / 2).all():
        index = criteria.get_free_mask(criteria.baseline_steps)[: len(mpc.states)].argmin()
        initial_state[0, index] = (initial_state[0, index] + get_region_bounds(mpc)[1][index]) / 2
    rollout = simulate(mpc, controller, initial_state, criteria.baseline_steps)
    is_bounded = np.minimum.accumulate(~criteria.get_diverged_mask(rollout.inputs[0]))
    steps = slice(min(is_bounded.sum() + 1, criteria.baseline_steps))
    return {
        "response_inputs": rollout.inputs[0, steps],
        "response_outputs": rollout.outputs[0, steps],
    }
