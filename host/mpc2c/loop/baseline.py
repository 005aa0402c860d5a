"""The MPC's own rollouts: the source of labels, and the baseline for a controller."""

from collections.abc import Callable
from math import ceil

import numpy as np

from mpc2c.loop.criteria import MPC_VIOLATION_TOLERANCE, Cases, ConvergenceCriteria
from mpc2c.loop.feedback import close_loop
from mpc2c.loop.receding_horizon import RecedingHorizonController
from mpc2c.loop.rollout import Rollouts, get_plant_simulator, get_reference_mask, simulate
from mpc2c.parallel import count_workers, map_parallel
from mpc2c.signals import Array

# A step has a fixed overhead in each task, so tasks are as large as keeps every worker busy.
_MIN_ROLLOUTS_PER_TASK, _MAX_ROLLOUTS_PER_TASK = 32, 512
_STOP_FRACTION = 0.25  # of the settling tolerance

ControlCallback = Callable[[int, Array, RecedingHorizonController, Array], Array]
"""Takes the step, the inputs, the MPC and its controls, and returns the controls to apply."""


def simulate_mpc(
    criteria: ConvergenceCriteria,
    cases: Cases | Array,
    callback: ControlCallback | None = None,
    follow_free_states: bool = False,
) -> tuple[Rollouts, Array]:
    """Return the MPC's rollouts and their success mask, from `cases` or nominal initial states.

    A rollout that has reached its steady state or diverged is held there, which saves most solves.
    So is one that violates a constraint, unless a `callback` may be the cause.
    Free states count as arrived after the costed steps, unless `follow_free_states`.
    The MPC reads the sensors through the estimator, as the controller does. With a `callback` it
    reads the true state, so that its controls are labels.
    """
    mpc, controller, step_count = (
        criteria.mpc,
        criteria.create_mpc_controller(),
        criteria.baseline_steps,
    )
    cases = cases if isinstance(cases, Cases) else criteria.create_cases(cases)
    initial_states, constants, targets = cases.initial_states, cases.constants, cases.targets
    earliest_stops = get_reference_mask(mpc, initial_states) * mpc.reference_steps
    is_free = criteria.get_free_mask(step_count)
    if is_free.any():
        earliest_stops[:] = step_count if follow_free_states else criteria.cost_steps
    stops, steps = np.full(len(initial_states), step_count), iter(range(step_count))
    loop = controller if callback else close_loop(mpc, controller, constants)

    def compute_controls(inputs: Array) -> Array:
        step, controls = next(steps), loop(inputs)
        if not callback and (stops < step_count).all():
            return controls
        errors = criteria.compute_errors(np.hstack([inputs, controls])[:, None], targets)[:, 0]
        arrived = (is_free | (errors < _STOP_FRACTION * criteria.tolerances)).all(1) & (
            step > earliest_stops
        )
        stopping = arrived | controller.diverging | criteria.get_diverged_mask(inputs)
        if mpc.constraint_names and not callback:
            violations = get_plant_simulator(mpc).advance(inputs, controls, constants)[2][:, 0]
            stopping |= violations >= MPC_VIOLATION_TOLERANCE
        stopping &= stops == step_count
        if callback:
            controls = np.where(
                stopping[:, None], controls, callback(step, inputs, controller, controls)
            )
        stops[stopping] = step
        controller.abandon(stopping)
        return controls

    rollouts = simulate(
        mpc, compute_controls, initial_states, step_count, constants=constants, observed=False
    )
    for row in np.flatnonzero(stops < step_count):
        for series in rollouts.get_arrays().values():
            series[row, stops[row] :] = series[row, stops[row]]
    rollouts.inputs[controller.diverging, -1] = np.nan
    succeeded = criteria.get_success_mask(rollouts, targets)
    # The cost may have a slope at the steady state, so holding it just short would be biased.
    resting_costs = criteria.compute_resting_costs(targets, constants)
    for row in np.flatnonzero(succeeded):
        rollouts.costs[row, stops[row] + 1 :] = resting_costs[row]
    return rollouts, succeeded


def simulate_baseline(
    criteria: ConvergenceCriteria, cases: Cases | Array, *, follow_free_states: bool = False
) -> tuple[Rollouts, Array]:
    """The same as `simulate_mpc`, on every core."""
    count = len(cases)
    worker_count = max(1, min(count_workers(), count // _MIN_ROLLOUTS_PER_TASK))
    task_count = worker_count * max(1, ceil(count / (worker_count * _MAX_ROLLOUTS_PER_TASK)))
    tasks = [
        (criteria, cases[rows], None, follow_free_states)
        for rows in np.array_split(np.arange(count), task_count)
    ]
    rollouts, masks = zip(*map_parallel(simulate_mpc, tasks), strict=True)
    return Rollouts.join(rollouts), np.concatenate(masks)
