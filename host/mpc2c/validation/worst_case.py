"""Search for the initial states from which a controller comes nearest to a limit, or exceeds it."""

from dataclasses import dataclass

import numpy as np

from mpc2c.loop.criteria import Cases, ConvergenceCriteria
from mpc2c.loop.feedback import Controller
from mpc2c.loop.rollout import (
    get_reference_mask,
    get_region_bounds,
    sample_constants,
    sample_corners,
    simulate,
)
from mpc2c.signals import Array
from mpc2c.validation.evaluator import MAX_VIOLATION, confirm_mpc_failures


@dataclass(frozen=True)
class SearchConfig:
    first_count: int = 512  # half at corners, half inside the region
    round_count: int = 4
    parent_count: int = 32
    child_count: int = 96
    min_step: float = 0.005  # of each range: the standard deviation of a mutation
    max_step: float = 0.2
    max_counterexamples: int = 16  # after which the MPC is run from no more of the violations


_CONFIG = SearchConfig()


@dataclass(frozen=True, eq=False)
class WorstCases:
    """The cases that a search found, worst first, without those where the MPC fails too."""

    cases: Cases
    violations: Array
    """The controller's largest constraint value in each, as a fraction of its range."""

    @property
    def max_violation(self) -> float:
        return float(self.violations.max(initial=0))


def search_worst_cases(
    criteria: ConvergenceCriteria,
    policy: Controller,
    rng: np.random.Generator,
    max_violation: float = MAX_VIOLATION,
    known_points: Array | None = None,
) -> WorstCases:
    """Maximize the violation over the region of the states, parameters and uncertain constants.

    Each round mutates the points that come nearest to `max_violation` from below. Points above it
    are no guide, since most are infeasible. The MPC runs from those, mildest first, and from all of
    them unless it succeeds from some. It also starts from `known_points`, each of which is an
    initial state followed by the plant's constants.
    """
    mpc, config, input_count = criteria.mpc, _CONFIG, len(criteria.mpc.inputs)
    low, high = np.hstack([get_region_bounds(mpc), mpc.constant_bounds])
    parameters = slice(len(mpc.states), input_count)

    def measure_violations(points: Array) -> Array:
        states, constants = np.hsplit(points, [input_count])
        rollouts = simulate(mpc, policy, states, criteria.baseline_steps // 2, constants=constants)
        return np.nan_to_num(rollouts.violations, nan=np.inf, posinf=np.inf).max(1)

    count = config.first_count // 2
    inside = np.hstack(
        [criteria.sample_initial_states(count, rng), sample_constants(mpc, count, rng)]
    )
    corners = sample_corners(low, high, count, rng)
    following = get_reference_mask(mpc, inside[:, :input_count])
    corners[following, parameters] = inside[following, parameters]
    known_points = inside[:0] if known_points is None else known_points
    points = np.unique(np.vstack([corners, inside, known_points]), axis=0)
    violations = measure_violations(points)
    for _ in range(config.round_count):
        order = np.argsort(-violations)
        best = order[violations[order] <= max_violation][: config.parent_count]
        if not len(best):
            break
        parents = points[rng.choice(best, config.child_count)]
        steps = np.geomspace(config.min_step, config.max_step, len(parents))[:, None]
        children = (parents + steps * (high - low) * rng.normal(size=parents.shape)).clip(low, high)
        following = get_reference_mask(mpc, parents[:, :input_count])
        children[following, parameters] = parents[following, parameters]
        points = np.vstack([points, children])
        violations = np.r_[violations, measure_violations(children)]

    order = np.argsort(violations)
    order = order[max(0, (violations <= max_violation).sum() - config.parent_count) :]
    cases = criteria.create_cases(*np.hsplit(points[order], [input_count]))
    violations = violations[order]
    suspect = violations > max_violation
    mpc_run, mpc_failed = np.zeros((2, len(cases)), bool)
    confirm_mpc_failures(criteria, cases, suspect, mpc_run, mpc_failed, config.max_counterexamples)
    rows = np.flatnonzero(~mpc_failed & (mpc_run | ~suspect))[::-1]
    return WorstCases(cases[rows], violations[rows])
