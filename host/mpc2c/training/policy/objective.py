"""The closed-loop training objective, and the assessment of a policy between rounds."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mpc2c.loop.baseline import simulate_baseline
from mpc2c.loop.criteria import Cases
from mpc2c.loop.rollout import get_region_bounds
from mpc2c.signals import Array
from mpc2c.training.policy.counterexamples import CounterexampleBuffer, SearchResult
from mpc2c.training.policy.engine import LANES, RolloutEngine, Scenarios
from mpc2c.training.policy.evaluation import MAX_MARGIN_FAILED_FRACTION, TARGETS
from mpc2c.training.policy.kernels import LossConfig
from mpc2c.training.policy.network import PolicyFamily, TrainablePolicy
from mpc2c.validation.evaluator import ClosedLoopEvaluator
from mpc2c.validation.margins import get_margin_evaluator

_TYPICAL_LEVELS = {"delay": 1.0, "noise": 0.0, "parameter error": 0.15}
"""What a real rig is likely to have. Training covers it if the MPC does with room to spare."""
_MAX_SILENT_FRACTION = 0.002


@dataclass(frozen=True)
class ObjectiveConfig:
    """Weights are of the cost, the violation and the final error, in that order."""

    violation_margin: float
    """Of a constraint's range."""
    search_count: int
    """The consecutive searches that must find no counterexample."""
    uniform_weights: tuple[float, float, float] = (1.0, 0.1, 0.05)
    perturbed_weights: tuple[float, float, float] = (0.03, 0.0, 0.02)
    """The MPC itself would violate its constraints on a perturbed plant."""
    robustness_growth: float = 1.5
    max_robustness_weight: float = 30.0
    max_mpc_level: float = 0.75
    """The fraction of the MPC's margin up to which a typical level is covered."""
    level_range: tuple[float, float] = (0.9, 1.25)
    max_other_level: float = 0.5
    """These two multiply a perturbed scenario's main level, and each of its other levels."""
    antipode_fraction: float = 0.01
    uniform_length: float = 0.6
    """Of the MPC's rollouts, which are twice as long as all but the slowest need to settle."""


_UNIMODAL_CONFIG = ObjectiveConfig(violation_margin=0.004, search_count=3)
# Next to a jump of the control law, rare rollouts differ from all those that were sampled.
_MULTIMODAL_CONFIG = ObjectiveConfig(violation_margin=0.03, search_count=12)


class Batch(NamedTuple):
    blocks: Array
    weights: Array
    """Of each rollout's loss."""


class Assessment(NamedTuple):
    """How the real-valued policy does in the engine."""

    cost_ratio: float
    fragile_fraction: float
    """At the worst required margin: the fraction of rollouts that fail, less the MPC's."""
    failures: SearchResult

    def compute_deficit(self, max_cost_ratio: float = TARGETS.max_cost_ratio) -> float:
        """Return 0 if it meets every target, and about 1 for a slight miss of one."""
        return float(
            max(0, self.cost_ratio - max_cost_ratio) / 0.01
            + max(0, self.fragile_fraction - MAX_MARGIN_FAILED_FRACTION) / 0.03
            + np.sqrt(self.failures.unsettled_count)
            + min(self.failures.violation, 0.2) / 0.002
            + max(0, self.failures.silent_fraction - _MAX_SILENT_FRACTION) / 0.004
        )

    def describe(self) -> str:
        (unsettled_count, violation, silent), fragile = self.failures, self.fragile_fraction
        findings = {
            f"cost ratio {self.cost_ratio:.3f}": True,
            f"unsettled rollouts: {unsettled_count}": unsettled_count > 0,
            f"a limit is exceeded by {violation:.2%}": violation > 0,
            f"{fragile:.0%} fail at a required margin": fragile > MAX_MARGIN_FAILED_FRACTION,
            f"{silent:.1%} of the domain fails with no flag": silent > _MAX_SILENT_FRACTION,
        }
        return ", ".join(finding for finding, applies in findings.items() if applies)


class ClosedLoopObjective:
    """The mean loss of uniform scenarios, plus that of perturbed ones, plus each counterexample's.

    A search on the nominal plant alone finds fragile, high-gain policies. The perturbed scenarios'
    `robustness_weight` grows while a margin is missed.
    """

    def __init__(
        self, baseline: ClosedLoopEvaluator, family: PolicyFamily, rng: np.random.Generator
    ) -> None:
        criteria = baseline.criteria
        self.criteria, self.rng, self.robustness_weight = criteria, rng, 1.0
        self.config = config = _MULTIMODAL_CONFIG if criteria.is_multimodal else _UNIMODAL_CONFIG
        self._margins = margins = get_margin_evaluator(criteria)
        self._levels = {
            name: max(
                margins.required_levels[name],
                min(level, config.max_mpc_level * margins.mpc_levels[name]),
            )
            for name, level in _TYPICAL_LEVELS.items()
        }
        rows = np.flatnonzero(baseline.mpc_succeeded)
        self._compared = cases = Scenarios.from_cases(baseline.cases[rows], config.uniform_weights)
        resting_costs = criteria.compute_resting_costs(cases.targets, cases.constants)
        self._mpc_cost = (baseline.mpc_cost[rows] - criteria.cost_steps * resting_costs).mean()
        self._transient_cost = float(baseline.transient_cost[rows].mean())
        loss = LossConfig(self._transient_cost, violation_margin=config.violation_margin)
        self.engine = RolloutEngine(
            criteria, family, loss, config.level_range[1] * self._levels["delay"]
        )
        self._step_count = max(
            criteria.cost_steps, round(config.uniform_length * criteria.baseline_steps)
        )
        self.counterexamples = CounterexampleBuffer(self.engine, rng)
        self._antipodes = self._find_antipodes()
        self.counterexamples.add_cases(self._antipodes)
        self._groups: list[Array] = []

    def _find_antipodes(self) -> Cases:
        """Return the equilibrium with each angle turned by pi, where the MPC succeeds from that.

        A pendulum starts from hanging at rest, which random states never hit.
        """
        criteria, mpc = self.criteria, self.criteria.mpc
        is_angle = (
            np.array([s.periodic and s.high - s.low >= np.pi for s in mpc.states])
            & ~mpc.ignored_mask
        )
        turns = np.pi * np.eye(len(mpc.states), len(mpc.inputs))[is_angle]
        low, high = get_region_bounds(mpc)
        states = criteria.equilibrium.input + np.r_[turns, -turns]
        cases = criteria.create_cases(states[((low <= states) & (states <= high)).all(1)])
        return cases[simulate_baseline(criteria, cases)[1]] if len(cases) else cases

    def sample_batch(self, block_counts: tuple[int, int, int]) -> Batch:
        """Return random uniform blocks, random perturbed ones, and the worst counterexamples."""
        *random_groups, counterexamples = self._groups
        parts = [
            group[self.rng.permutation(len(group))[:count]]
            for group, count in zip(random_groups, block_counts, strict=False)
        ]
        parts.append(counterexamples[: block_counts[2]])
        sizes = [LANES * len(part) for part in parts]
        weights = 1 / sizes[0], self.robustness_weight / sizes[1], 1
        return Batch(np.concatenate(parts), np.repeat(weights, sizes))

    def compute_mean_loss(self, policy: TrainablePolicy) -> float:
        """Return the mean loss from the initial states that the MPC was compared on."""
        return float(self.engine.evaluate(policy, self._compared, self._step_count).loss.mean())

    def reset_weights(self) -> None:
        """Forget how hard the counterexamples and the margins were for a smaller network."""
        self.counterexamples.reset_weights()
        self.robustness_weight **= 0.5

    def update(self, policy: TrainablePolicy) -> Assessment:
        """Assess `policy`, reweight what it fails, and draw the scenarios for the next round."""
        config, engine, buffer = self.config, self.engine, self.counterexamples
        cost = engine.evaluate(policy, self._compared, self.criteria.cost_steps).cost.mean()
        cost_ratio = float(1 + (cost - self._mpc_cost) / self._transient_cost)
        buffer.update_weights(policy, cost_ratio < TARGETS.max_cost_ratio)
        fragile_fraction = self._measure_fragility(policy)
        if fragile_fraction > 0.8 * MAX_MARGIN_FAILED_FRACTION:
            weight = config.robustness_growth * self.robustness_weight
            self.robustness_weight = min(weight, config.max_robustness_weight)
        silent_fractions = []
        for _ in range(config.search_count):
            failures = buffer.search(policy)
            # One search's estimate of a small fraction is noisy.
            silent_fractions.append(failures.silent_fraction)
            lowest = failures._replace(silent_fraction=sum(silent_fractions) / config.search_count)
            if Assessment(cost_ratio, fragile_fraction, lowest).compute_deficit():
                break
        failures = failures._replace(silent_fraction=float(np.mean(silent_fractions)))

        # The MPC may fail where the policy does, and no policy should be fitted to those states.
        antipodes = Scenarios.from_cases(self._antipodes, config.uniform_weights)
        repeats = round(config.antipode_fraction * len(buffer.successes) / max(1, len(antipodes)))
        uniform = Scenarios.join([self._compared, buffer.successes, *[antipodes] * repeats])
        uniform = uniform[self.rng.permutation(len(uniform))]
        uniform.weights[:] = config.uniform_weights
        count, levels = len(uniform), np.array(list(self._levels.values()))
        factors = self.rng.uniform(0, config.max_other_level, (count, len(levels)))
        main = self.rng.integers(len(levels), size=count)
        factors[np.arange(count), main] = self.rng.uniform(*config.level_range, count)
        self._groups = [
            engine.pack(uniform, self._step_count),
            engine.pack(self._perturb(uniform, factors * levels), self._step_count),
            engine.pack(buffer.rank(policy), self.criteria.baseline_steps),
        ]
        return Assessment(cost_ratio, fragile_fraction, failures)

    def _perturb(self, scenarios: Scenarios, levels: Array) -> Scenarios:
        """`levels` has a row for each scenario, in the order of `_TYPICAL_LEVELS`."""
        delays, noise, errors = levels.T
        constant_factors, control_gains = (
            1 + errors[:, None] * self.rng.choice([-1, 1], values.shape)
            for values in (scenarios.constants, scenarios.control_gains)
        )
        return replace(
            scenarios,
            constants=scenarios.constants * constant_factors,
            control_gains=control_gains,
            delays=delays,
            noise=noise,
            is_perturbed=np.ones(len(scenarios)),
            weights=np.tile(self.config.perturbed_weights, (len(scenarios), 1)),
        )

    def _measure_fragility(self, policy: TrainablePolicy) -> float:
        """As in validation, only the rollouts that settle without a perturbation count."""
        scenarios, fractions = (
            self._compared[self.engine.evaluate(policy, self._compared).error <= 1],
            [],
        )
        for index, name in enumerate(_TYPICAL_LEVELS):
            levels = np.zeros((len(scenarios), len(_TYPICAL_LEVELS)))
            levels[:, index] = self._margins.required_levels[name]
            errors = self.engine.evaluate(policy, self._perturb(scenarios, levels)).error
            fractions.append(
                (errors > 1).sum() / max(1, len(errors)) - self._margins.mpc_failed_fractions[name]
            )
        return float(max(fractions))
