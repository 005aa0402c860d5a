"""Roll a controller out from many initial states, and compare it with the MPC state by state."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mpc2c.codegen.compiled import CompiledPolicy
from mpc2c.loop.baseline import simulate_baseline
from mpc2c.loop.criteria import Cases, ConvergenceCriteria, get_windows
from mpc2c.loop.feedback import FeedbackLoop
from mpc2c.loop.rollout import get_nominal_constants, get_region_center, sample_constants, simulate
from mpc2c.problem.mpc import MPC
from mpc2c.signals import Array, Signal, get_bounds
from mpc2c.solve.batch import ArrayBatch

MAX_VIOLATION = 1e-3
"""Of a constraint's range."""

_LENGTH_MARGIN = 1.25  # a rollout that the MPC settles at the last moment must not fail by one step
_BATCH_ROLLOUTS, _BATCH_STEPS = 1_000, 512
_BASELINE_BATCH = 256
_MAX_CONFIRMED_FAILURES = 100  # after which the MPC is run from no more of the failed states


@dataclass(frozen=True, eq=False)
class Outcomes(ArrayBatch):
    """A summary of each of a controller's rollouts."""

    settled_signals: Array
    """(rollouts, signals)"""
    final_errors: Array
    """(rollouts, signals): the largest distance from the MPC's steady state in the last tenth."""
    violation: Array
    """The largest constraint value, as a fraction of its range."""
    cost: Array
    snapshot: Array
    """(rollouts, inputs): at the step where the MPC's rollouts end."""
    flagged: Array
    """Whether the controller returned a flag at any step."""

    @property
    def settled(self) -> Array:
        return np.asarray(self.settled_signals.all(1))


@dataclass(frozen=True, eq=False)
class Comparison:
    """A controller beside its MPC. An initial state is *eligible* unless both fail from it."""

    outcomes: Outcomes
    constants: Array
    """(rollouts, constants): the plant's."""
    eligible: Array
    """A mask. Every figure below is over these initial states."""
    is_complete: bool
    """If not, so many rollouts failed that the MPC was not run from them all."""
    cost_ratio: float
    cost_ratio_error: float
    """The standard error of that ratio, over the choice of initial states."""
    offset: Array
    """By state: the largest distance at rest from the MPC, in the state's unit."""

    @property
    def eligible_count(self) -> int:
        return int(self.eligible.sum())

    @property
    def failed(self) -> Array:
        """A mask of the eligible rollouts that do not settle."""
        return np.asarray(self.eligible & ~self.outcomes.settled)

    @property
    def flagged_count(self) -> int:
        return int((self.eligible & self.outcomes.flagged).sum())

    @property
    def max_violation(self) -> float:
        return float(self.outcomes.violation[self.eligible].max(initial=0))


@dataclass(frozen=True, eq=False)
class DomainCoverage:
    """Rollouts from anywhere in the ranges that the exported C accepts."""

    rollout_count: int
    silent_failures: Cases
    """Those in which the MPC succeeds, and the controller fails with no flag."""


def get_rollout_length(criteria: ConvergenceCriteria) -> int:
    return round(_LENGTH_MARGIN * criteria.steps)


def get_rollout_count(criteria: ConvergenceCriteria) -> int:
    """Return 10,000, unless the rollouts are long."""
    steps = criteria.steps
    return int(np.clip(5_000_000 // steps, min(2_000, 30_000_000 // steps), 10_000))


def evaluate_rollouts(
    criteria: ConvergenceCriteria,
    policy: CompiledPolicy,
    initial_states: Array,
    targets: Array,
    constants: Array | None = None,
) -> Outcomes:
    """Simulate in batches of rollouts and of steps, so that memory does not grow with either."""
    if constants is None:
        constants = get_nominal_constants(criteria.mpc, len(initial_states))
    cases, firsts = (
        Cases(initial_states, constants, targets),
        range(0, len(targets), _BATCH_ROLLOUTS),
    )
    return Outcomes.join(
        [_evaluate_batch(criteria, policy, cases[i : i + _BATCH_ROLLOUTS]) for i in firsts]
    )


def _evaluate_batch(
    criteria: ConvergenceCriteria, policy: CompiledPolicy, cases: Cases
) -> Outcomes:
    points, targets = cases.initial_states, cases.targets
    mpc, step_count = criteria.mpc, get_rollout_length(criteria)
    loop, violation = FeedbackLoop(mpc, policy, cases.constants), np.full(len(points), -np.inf)
    window_errors = np.zeros((2, *targets.shape))

    ends = [*range(criteria.baseline_steps, step_count, _BATCH_STEPS), step_count]
    for first, end in zip([0, *ends], ends, strict=False):
        rollouts = simulate(
            mpc,
            loop,
            points,
            end - first,
            constants=cases.constants,
            follow_reference=not first,
        )
        points = rollouts.inputs[:, -1].copy()
        if not first:
            cost, snapshot = criteria.sum_costs(rollouts), points
        violation = np.maximum(violation, rollouts.violations.max(1))
        for errors, window in zip(window_errors, get_windows(step_count), strict=True):
            steps = slice(max(0, window.start - first), max(0, window.stop - first))
            found = criteria.compute_errors(rollouts.get_signals(steps), targets)
            np.maximum(errors, found.max(1, initial=0), out=errors)
    settled = criteria.judge_errors(window_errors[0], window_errors[1], criteria.steps)
    violation = np.nan_to_num(violation, nan=np.inf)
    return Outcomes(settled, window_errors[1], violation, cost, snapshot, loop.flags > 0)


class ClosedLoopEvaluator:
    """Holds cases, which cover the uncertain constants too, and the MPC's results in them.

    The MPC runs the first `compared_count`, and later any in which a controller fails.
    """

    def __init__(
        self, criteria: ConvergenceCriteria, compared_count: int, rng: np.random.Generator
    ) -> None:
        self.criteria = criteria
        self.compared_count = min(compared_count, max(128, 600_000 // criteria.baseline_steps))
        center = criteria.create_cases(get_region_center(criteria.mpc))
        self.cases = Cases.join([center, criteria.sample_cases(self.compared_count, rng)[1:]])
        self.baseline, self.mpc_succeeded = simulate_baseline(
            criteria, self.cases, follow_free_states=True
        )
        self.nominal_mpc_succeeded = self.mpc_succeeded.copy()
        """Also True where the MPC fails, but succeeds from that state on the nominal plant."""
        if criteria.mpc.uncertain_regions and (failed := ~self.mpc_succeeded).any():
            self.nominal_mpc_succeeded[failed] = simulate_baseline(
                criteria, self.initial_states[failed], follow_free_states=True
            )[1]
        self.mpc_cost = criteria.sum_costs(self.baseline)
        costs = self.baseline.costs[:, : criteria.cost_steps]
        self.transient_cost = abs(costs - self.baseline.costs[:, -1:]).sum(1)
        """The MPC's cost beyond that of resting, which no controller can avoid."""
        self._mpc_failed, self._mpc_run = ~self.mpc_succeeded, np.ones(self.compared_count, bool)

    @property
    def initial_states(self) -> Array:
        return self.cases.initial_states

    def resample(self, count: int, rng: np.random.Generator) -> None:
        """Follow the compared cases with fresh ones, to make `count` in all."""
        compared = slice(self.compared_count)
        fresh = self.criteria.sample_cases(max(0, count - self.compared_count), rng)
        self.cases = Cases.join([self.cases[compared], fresh])
        self._mpc_failed = np.r_[self._mpc_failed[compared], np.zeros(len(fresh), bool)]
        self._mpc_run = np.arange(len(self.cases)) < self.compared_count

    def compare(self, policy: CompiledPolicy, count: int | None = None) -> Comparison:
        """Compare over the first `count` cases, by default all."""
        criteria, rows = self.criteria, slice(count)
        cases, mpc_run, mpc_failed = self.cases[rows], self._mpc_run[rows], self._mpc_failed[rows]
        outcomes = evaluate_rollouts(
            criteria, policy, cases.initial_states, cases.targets, cases.constants
        )
        suspect = ~outcomes.settled | (outcomes.violation > MAX_VIOLATION / 2) | outcomes.flagged
        confirm_mpc_failures(criteria, cases, suspect, mpc_run, mpc_failed)

        both = np.flatnonzero(self.mpc_succeeded & outcomes.settled[: self.compared_count])
        regret, transient = (
            outcomes.cost[both] - self.mpc_cost[both],
            self.transient_cost[both].sum(),
        )
        eligible, state_count = ~(suspect & mpc_failed), len(criteria.scale)
        offset = outcomes.final_errors[eligible & outcomes.settled].max(0, initial=0)
        ends = np.pad(self.baseline.inputs[both, -1], ((0, 0), (0, len(criteria.mpc.outputs))))
        snapshots = np.pad(outcomes.snapshot[both], ((0, 0), (0, len(criteria.mpc.outputs))))
        gaps = criteria.compute_errors(snapshots[:, None], ends).max((0, 1), initial=0)
        return Comparison(
            outcomes,
            cases.constants,
            eligible,
            is_complete=bool(mpc_run[suspect].all()),
            cost_ratio=float(1 + regret.sum() / transient) if transient else np.inf,
            cost_ratio_error=float(regret.std() * len(both) ** 0.5 / transient) if transient else 0,
            offset=np.where(criteria.get_free_mask(criteria.baseline_steps), gaps, offset)[
                :state_count
            ],
        )


def sample_domain(
    mpc: MPC, domain: Sequence[Signal], count: int, rng: np.random.Generator
) -> Array:
    """Return uniform inputs over a controller's `domain`, within the state limits."""
    low, high = get_bounds(domain)
    for i, state in enumerate(mpc.plant.states.values()):
        low[i], high[i] = max(low[i], state.limits[0]), min(high[i], state.limits[1])
    low[mpc.history.indices], high[mpc.history.indices] = get_bounds(mpc.history.signals)
    bounds = np.array([low, high])
    low, high = np.where(np.isfinite(bounds), bounds, get_bounds(mpc.inputs))
    return rng.uniform(low, high, (count, len(low)))


def evaluate_domain(
    criteria: ConvergenceCriteria, policy: CompiledPolicy, rng: np.random.Generator
) -> DomainCoverage:
    mpc = criteria.mpc
    states = sample_domain(mpc, policy.integer.inputs, get_rollout_count(criteria) // 5, rng)
    cases = criteria.create_cases(states, sample_constants(mpc, len(states), rng))
    outcomes = evaluate_rollouts(criteria, policy, states, cases.targets, cases.constants)
    silent = ~outcomes.flagged & (~outcomes.settled | (outcomes.violation > MAX_VIOLATION))
    mpc_run, mpc_failed = np.zeros((2, len(states)), bool)
    # Many of these states are infeasible, which IPOPT is slow to confirm.
    criteria = replace(criteria, use_fallback=not criteria.solver.is_ddp_reliable)
    confirm_mpc_failures(criteria, cases, silent, mpc_run, mpc_failed)
    return DomainCoverage(len(states), cases[silent & ~mpc_failed])


def confirm_mpc_failures(
    criteria: ConvergenceCriteria,
    cases: Cases,
    suspect: Array,
    mpc_run: Array,
    mpc_failed: Array,
    max_successes: int = _MAX_CONFIRMED_FAILURES,
) -> None:
    """Run the MPC in the `suspect` cases, in order, and update the last two masks.

    It stops after `max_successes`, or 2% of the cases if that is more. A case that the MPC does not
    run stays eligible, which can only harm the controller.
    """
    no_steady_state = np.isnan(cases.targets).any(1)
    mpc_run |= no_steady_state
    mpc_failed |= no_steady_state
    while (suspect & mpc_run & ~mpc_failed).sum() < max(max_successes, len(cases) // 50):
        rows = np.flatnonzero(suspect & ~mpc_run)[: min(_BASELINE_BATCH, 4 * max_successes)]
        if not len(rows):
            return
        mpc_run[rows], mpc_failed[rows] = True, ~simulate_baseline(criteria, cases[rows])[1]
