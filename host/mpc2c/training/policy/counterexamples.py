"""Search for scenarios in which a policy fails and the MPC succeeds, and weight them."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mpc2c.loop.baseline import simulate_baseline
from mpc2c.loop.criteria import MPC_VIOLATION_TOLERANCE, Cases
from mpc2c.loop.rollout import Rollouts, get_reference_mask, get_region_bounds, sample_constants
from mpc2c.signals import Array
from mpc2c.training.policy.engine import RolloutEngine, RolloutResults, Scenarios
from mpc2c.training.policy.network import TrainablePolicy
from mpc2c.validation.evaluator import MAX_VIOLATION, sample_domain


@dataclass(frozen=True)
class CounterexampleConfig:
    initial_weights: tuple[float, float, float] = (5e-4, 2e-3, 2e-4)
    """Of the cost, the violation and the final error."""
    weight_growth: float = 2.0
    weight_decay: float = 0.7
    max_weight_factor: float = 300.0
    max_domain_weight_factors: tuple[float, float] = (2.0, 30.0)
    """While the cost is too high, and otherwise. A few failures are allowed outside the region."""
    max_violation: float = 2e-4
    max_error: float = 0.5
    """Past these a scenario is a counterexample, and a policy may pass up to the next two."""
    allowed_violation: float = 6e-4
    allowed_error: float = 0.8
    sample_count: int = 4_096
    """Of uniform states, and half as many each of outer states and of mutants."""
    parent_count: int = 256
    min_step: float = 0.005
    max_step: float = 0.3
    """These two are fractions of a state's range: the standard deviation of a mutation."""
    max_mpc_rollouts: int = 48
    """In one search, for the region and again for the domain."""


class SearchResult(NamedTuple):
    unsettled_count: int
    violation: float
    """These two are over the region's counterexamples. An allowed violation counts as 0."""
    silent_fraction: float
    """An estimate of the failures with no flag, as a fraction of the domain."""


class CounterexampleBuffer:
    """Counterexamples from the region, and from the rest of the controller's domain.

    Their weights act as multipliers: each grows while the policy fails there, and decays after.
    """

    def __init__(
        self,
        engine: RolloutEngine,
        rng: np.random.Generator,
        config: CounterexampleConfig = CounterexampleConfig(),
    ) -> None:
        self.engine, self.criteria, self.rng, self.config = engine, engine.criteria, rng, config
        criteria, count = engine.criteria, config.sample_count
        # Finding a steady state takes solves, so these keep their parameters and constants.
        states = criteria.sample_initial_states(count, rng)
        states[count // 2 :] = self._stretch(states[count // 2 :], len(criteria.mpc.inputs))
        cases = criteria.create_cases(states, sample_constants(criteria.mpc, count, rng))
        self._settings = Scenarios.from_cases(cases, config.initial_weights)
        self.region, self.domain = self._settings[:0], self._settings[:0]
        self.labels = np.empty((0, len(criteria.tolerances)))
        """The MPC's inputs and controls, on its first steps from the counterexamples."""
        self.successes = self._settings[:0]
        """The last search's uniform scenarios in which the policy succeeded."""

    def add_cases(self, cases: Cases, *, is_in_region: bool = True) -> None:
        """Add cases in which the MPC is known to succeed."""
        added = Scenarios.from_cases(cases, self.config.initial_weights)
        if is_in_region:
            self.region = Scenarios.join([self.region, added])
        else:
            self.domain = Scenarios.join([self.domain, added])

    def has_failures(self, policy: TrainablePolicy, cases: Cases) -> bool:
        scenarios = Scenarios.from_cases(cases, self.config.initial_weights)
        return bool((self.compute_severity(self.engine.evaluate(policy, scenarios)) > 0).any())

    def reset_weights(self) -> None:
        """Forget how hard the counterexamples were for a smaller network."""
        self.region.weights[:] = self.domain.weights[:] = self.config.initial_weights

    def update_weights(self, policy: TrainablePolicy, has_cost_to_spare: bool) -> None:
        config, initial = self.config, np.array(self.config.initial_weights)
        domain_factor = config.max_domain_weight_factors[has_cost_to_spare]
        max_factors = config.max_weight_factor, domain_factor
        for scenarios, max_factor in zip((self.region, self.domain), max_factors, strict=True):
            results = self.engine.evaluate(policy, scenarios)
            is_unsettled = results.error > config.max_error
            is_failed = np.c_[is_unsettled, results.violation > config.max_violation, is_unsettled]
            factors = np.where(is_failed, config.weight_growth, config.weight_decay)
            is_active = results.violation > -MAX_VIOLATION
            factors[is_active, 1] = factors[is_active, 1].clip(min=1)
            weights = scenarios.weights * factors
            scenarios.weights[:] = weights.clip(initial / 10, initial * max_factor)

    def rank(self, policy: TrainablePolicy) -> Scenarios:
        """Return every counterexample, by its weighted loss, which counts double if it fails."""
        scenarios = Scenarios.join([self.region, self.domain])
        results = self.engine.evaluate(policy, scenarios)
        return scenarios[np.argsort(-results.loss * (1 + (self.compute_severity(results) > 0)))]

    def compute_severity(self, results: RolloutResults) -> Array:
        """Return a value that is positive for a failure, and larger for a worse one.

        With no constraint, the costliest rollouts count as the nearest to failing.
        """
        config, severity = self.config, results.violation - self.config.max_violation
        if not self.criteria.mpc.constraint_names:
            severity = (results.cost.argsort().argsort() - len(results.cost)).astype(float)
        unsettled_severity = severity.clip(min=0) + 0.01 * np.log1p(abs(results.error))
        return np.where(results.error > config.max_error, unsettled_severity, severity)

    def search(self, policy: TrainablePolicy) -> SearchResult:
        """Try fresh states, the region's corners, neighbors of the hardest, and the domain."""
        config, criteria, rng = self.config, self.criteria, self.rng
        count, state_count = config.sample_count, len(criteria.scale)
        states = criteria.sample_initial_states(3 * count // 2, rng)
        states[count:] = self._stretch(states[count:], state_count)
        sampled = self._combine(states)
        known = Scenarios.join([sampled, self.region])
        severity = self.compute_severity(self.engine.evaluate(policy, known))
        self.successes = sampled[:count][severity[:count] <= 0]
        feasible = np.flatnonzero((severity <= 0) | (np.arange(len(known)) >= len(sampled)))
        mutants = self._mutate(
            known[feasible[np.argsort(-severity[feasible])[: config.parent_count]]]
        )
        candidates = Scenarios.join([sampled, mutants])
        severity = np.r_[
            severity[: len(sampled)], self.compute_severity(self.engine.evaluate(policy, mutants))
        ]
        failed = np.flatnonzero(severity > 0)
        # Prefer mild failures, since many of the others are infeasible for the MPC too.
        ranks = (1 + severity[failed].argsort().argsort()) * rng.random(len(failed))
        selected = candidates[failed[np.argsort(ranks)[: config.max_mpc_rollouts]]]

        wide = self._combine(sample_domain(criteria.mpc, policy.family.template.inputs, count, rng))
        results = self.engine.evaluate(policy, wide)
        is_failed = (results.error > 1) | (results.violation > MAX_VIOLATION)
        silent = wide[is_failed & (results.domain_excess <= 0)]
        tested = silent[: config.max_mpc_rollouts]
        succeeded = self._run_mpc(policy, Scenarios.join([selected, tested]))
        self.region = Scenarios.join([self.region, selected[succeeded[: len(selected)]]])
        confirmed = tested[succeeded[len(selected) :]]
        self.domain = Scenarios.join([self.domain, confirmed])

        results = self.engine.evaluate(policy, self.region)
        violation = float(results.violation.max(initial=0))
        return SearchResult(
            int((results.error > config.allowed_error).sum()),
            violation if violation > config.allowed_violation else 0,
            len(silent) / count * len(confirmed) / max(1, len(tested)),
        )

    def _run_mpc(self, policy: TrainablePolicy, scenarios: Scenarios) -> Array:
        """Return True where the MPC succeeds.

        Where the policy settles, it is enough that the MPC meets its constraints for one horizon.
        """
        criteria = replace(self.criteria, use_fallback=not self.criteria.solver.is_ddp_reliable)
        short = replace(
            criteria,
            baseline_steps=min(
                criteria.baseline_steps, criteria.mpc.horizon + criteria.mpc.reference_steps
            ),
        )
        cases = Cases(scenarios.initial_states, scenarios.constants, scenarios.targets)
        succeeded = np.ones(len(cases), bool)
        if len(cases) and criteria.mpc.constraint_names:
            rollouts = simulate_baseline(short, cases)[0]
            succeeded = criteria.get_bounded_mask(rollouts)
            succeeded &= rollouts.violations.max(1) < MPC_VIOLATION_TOLERANCE
            self._record_labels(rollouts[succeeded])
        is_unsettled = self.engine.evaluate(policy, scenarios).error > self.config.max_error
        if (rows := succeeded & is_unsettled).any():
            rollouts, succeeded[rows] = simulate_baseline(criteria, cases[rows])
            self._record_labels(rollouts[succeeded[rows]])
        return succeeded

    def _record_labels(self, rollouts: Rollouts) -> None:
        signals = rollouts.get_signals(slice(self.criteria.mpc.horizon))
        self.labels = np.vstack([self.labels, *signals])

    def _combine(self, initial_states: Array) -> Scenarios:
        """Return scenarios with the states of `initial_states`, and stored parameters."""
        state_count = len(self.criteria.scale)
        scenarios = self._settings[self.rng.integers(len(self._settings), size=len(initial_states))]
        scenarios.initial_states[:, :state_count] = initial_states[:, :state_count]
        return scenarios

    def _stretch(self, initial_states: Array, column_count: int) -> Array:
        """Move the first columns outward, so that many land on the region's faces and corners."""
        mpc, (low, high) = self.criteria.mpc, get_region_bounds(self.criteria.mpc)
        factors = self.rng.uniform(0, 2, (len(initial_states), 1))
        stretched = initial_states + factors * (initial_states - (low + high) / 2)
        # A rollout follows the reference only from its exact first row.
        counts = np.where(get_reference_mask(mpc, initial_states), len(mpc.states), column_count)
        is_moved = np.arange(len(low)) < counts[:, None]
        return np.where(is_moved, stretched.clip(low, high), initial_states)

    def _mutate(self, parents: Scenarios) -> Scenarios:
        """Return neighbors of `parents`, most of them of the first few."""
        config, rng, state_count = self.config, self.rng, len(self.criteria.scale)
        count = config.sample_count // 2 if len(parents) else 0
        low, high = (bound[:state_count] for bound in get_region_bounds(self.criteria.mpc))
        mutants = parents[(len(parents) * rng.random(count) ** 2).astype(int)]
        states = mutants.initial_states[:, :state_count]
        radii = rng.permutation(np.geomspace(config.min_step, config.max_step, count))[:, None]
        steps = radii * (high - low) * rng.normal(size=states.shape)
        # A parameter may change at a state outside the region, so a parent may lie outside.
        states[:] = (states + steps).clip(np.minimum(low, states), np.maximum(high, states))
        return mutants
