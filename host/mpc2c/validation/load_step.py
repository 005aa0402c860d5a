"""Step the disturbances across their regions, after the loop has come to rest."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from mpc2c.loop.criteria import Cases, ConvergenceCriteria, get_windows
from mpc2c.loop.feedback import Controller, FeedbackLoop, compute_targets
from mpc2c.loop.receding_horizon import RecedingHorizonController
from mpc2c.loop.rollout import get_region_bounds, sample_constants, sample_corners, simulate
from mpc2c.problem.regulator import get_held_mask
from mpc2c.signals import Array, make_rng, wrap_angle

_CASE_COUNT = 32


@dataclass(frozen=True, eq=False)
class LoadSteps:
    """A row for each rollout."""

    cases: Cases
    """The steady states before the step, and the targets after it."""
    offsets: Array
    """(rollouts, plant's states): the largest final distance from the set point, if it is held."""
    violations: Array
    """The largest constraint value, as a fraction of its range."""
    flagged: Array
    extremes: Array
    """(rollouts, 2, plant's states): the lowest and highest value after the step."""


def _sample_cases(criteria: ConvergenceCriteria) -> Cases:
    """Each disturbance goes from one end of its region to the other.

    The other parameters and the uncertain constants are at corners in half of the cases.
    """
    mpc, rng = criteria.mpc, make_rng(0, "load steps")
    low, high = get_region_bounds(mpc)
    low[: len(mpc.states)] = high[: len(mpc.states)]
    corners = sample_corners(low, high, _CASE_COUNT // 2, rng).repeat(2, axis=0)
    before = np.where(mpc.disturbance_mask, corners, rng.uniform(low, high, corners.shape))
    before[1::2] = corners[1::2]
    after = np.where(mpc.disturbance_mask, low + high - before, before)
    constants = sample_constants(mpc, _CASE_COUNT, rng)
    constants[1::2] = rng.permutation(constants[1::2])
    return Cases(compute_targets(mpc, before)[0], constants, np.hstack(compute_targets(mpc, after)))


def simulate_load_steps(criteria: ConvergenceCriteria, controller: Controller) -> LoadSteps:
    """The estimate converges for half the length of the MPC's rollouts, and the step follows."""
    mpc, cases, step_count = criteria.mpc, _sample_cases(criteria), criteria.baseline_steps
    loop, count = FeedbackLoop(mpc, controller, cases.constants), mpc.plant_state_count
    before = simulate(mpc, loop, cases.initial_states, step_count // 2, constants=cases.constants)
    targets = cases.targets[:, : len(mpc.inputs)]
    stepped = np.where(mpc.disturbance_mask, targets, before.inputs[:, -1])
    after = simulate(mpc, loop, stepped, step_count, constants=cases.constants)

    errors = (after.inputs[:, get_windows(step_count)[1]] - targets[:, None])[..., :count]
    with np.errstate(invalid="ignore"):  # a diverging rollout may overflow
        errors = np.where([s.periodic for s in mpc.states[:count]], wrap_angle(errors), errors)
    is_checked = get_held_mask(mpc) & ~criteria.get_free_mask(step_count)[:count]
    offsets = np.where(is_checked, abs(errors).max(1), 0)
    violations = np.hstack([before.violations, after.violations]).max(1)
    offsets, violations = (np.where(np.isnan(v), np.inf, v) for v in (offsets, violations))
    extremes = np.stack([after.inputs.min(1), after.inputs.max(1)], axis=1)[..., :count]
    return LoadSteps(cases, offsets, violations, loop.flags > 0, extremes)


@lru_cache(maxsize=4)
def simulate_mpc_load_steps(criteria: ConvergenceCriteria) -> LoadSteps:
    """Training and validation share the result, which does not depend on --seed."""
    use_fallback = not criteria.solver.is_ddp_reliable
    controller = RecedingHorizonController(criteria.mpc, criteria.solver, use_fallback=use_fallback)
    return simulate_load_steps(criteria, controller)
