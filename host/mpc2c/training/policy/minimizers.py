"""Two minimizers of the closed-loop objective, each of which works in rounds of a few seconds.

Where the MPC's control law jumps, a rollout's gradient misleads, and CMA-ES needs none. Elsewhere
BFGS is much faster.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import numpy as np

from mpc2c.loop.criteria import ConvergenceCriteria, compute_mpc_growth_rates
from mpc2c.loop.steady_state import linearize_plant
from mpc2c.network.dense import Layer
from mpc2c.signals import Array, get_half_widths
from mpc2c.training.policy.imitation import Labels
from mpc2c.training.policy.network import TrainablePolicy
from mpc2c.training.policy.objective import Assessment, Batch, ClosedLoopObjective

_WEIGHT_DECAY = 3e-6  # large weights that cancel would need finer, slower integers
_DIFFERENCE_STEP = 0.005  # of a state's scale


class Minimizer(Protocol):
    max_stalled_rounds: int

    def run_round(self) -> TrainablePolicy:
        """Return the improved policy. The objective may change between rounds."""

    def refine(self) -> bool:
        """Switch to slower and more precise rounds, or return False if there are none."""


@dataclass
class ProgressMonitor:
    """Counts the rounds since an optimization last made progress."""

    min_deficit_decrease: float = 0.05  # of its smoothed logarithm
    min_cost_decrease: float = 0.001
    max_cost_increase: float = 0.04  # in one round: more shows that the targets are in conflict
    stalled_rounds: int = 0
    _previous_cost: float = np.inf
    _smoothed_deficit: float = np.nan
    _lowest_deficit: float = np.inf
    _lowest_cost: float = np.inf

    def record(self, assessment: Assessment) -> int:
        """Once the targets are met, only a lower cost is progress, and a round counts double."""
        deficit, cost = assessment.compute_deficit(), assessment.cost_ratio
        smoothed = self._smoothed_deficit = np.nanmean([self._smoothed_deficit, np.log1p(deficit)])
        is_searching = deficit and np.isinf(self._lowest_cost)
        if is_searching and smoothed < self._lowest_deficit - self.min_deficit_decrease:
            self._lowest_deficit, self.stalled_rounds = smoothed, 0
        elif not deficit and cost < self._lowest_cost - self.min_cost_decrease:
            self._lowest_cost, self.stalled_rounds = cost, 0
        else:
            self.stalled_rounds += 1 if deficit else 2
        self.stalled_rounds += 2 * (cost > self._previous_cost + self.max_cost_increase)
        self._previous_cost = cost
        return self.stalled_rounds


@dataclass(frozen=True)
class EvolutionConfig:
    population_size: int = 64
    averaging_rate: float = 0.015
    """The policy is a moving average of the distribution's mean, which jitters with each batch."""
    generations_per_round: int = 200
    block_counts: tuple[int, int, int] = (3, 1, 1)
    refined_block_counts: tuple[int, int, int] = (8, 2, 2)
    max_full_covariance_size: int = 300
    instability_weight: float = 10.0
    """Of the growth in one step at the equilibrium, past a fraction of the MPC's decay."""
    min_decay_fraction: float = 0.1


class LocalInstability:
    """The excess growth rate of the loop linearized at the equilibrium.

    While a policy cannot hold the set point, no rollout shows which weights are nearer to that.
    """

    def __init__(
        self, criteria: ConvergenceCriteria, policy: TrainablePolicy, fraction: float
    ) -> None:
        mpc, point, self._sizes = criteria.mpc, criteria.equilibrium, policy.sizes
        (self._a,), (b,) = linearize_plant(mpc, point.input[None], point.output[None])
        self._b, self._steps = b * get_half_widths(mpc.outputs), _DIFFERENCE_STEP * criteria.scale
        offsets = np.eye(len(self._steps), len(mpc.inputs)) * self._steps[:, None]
        self._features = policy.family.scale_features(point.input + np.r_[offsets, -offsets])
        self._activation = policy.family.activation
        self._max_rate = fraction * mpc.dt * compute_mpc_growth_rates(criteria)[0]

    def __call__(self, networks: Array) -> Array:
        """Return a rate per step, at least 0, for each row of flat parameters."""
        values, first = self._features, 0
        for fan_in, fan_out in pairwise(self._sizes):
            size = (fan_in + 1) * fan_out
            matrices = networks[:, first : first + size].reshape(-1, fan_out, fan_in + 1).mT
            if first:
                values = Layer(np.eye(fan_in), np.zeros(fan_in), self._activation)(values)
            values, first = values @ matrices[:, :-1] + matrices[:, -1:], first + size
        gains = np.subtract(*np.split(values, 2, axis=1)).mT / (2 * self._steps)
        radii = abs(np.linalg.eigvals(self._a + self._b @ gains)).max(1)
        return np.asarray(np.log(radii) - self._max_rate).clip(min=0)


class EvolutionMinimizer:
    """CMA-ES, with a fresh batch of scenarios for each generation."""

    max_stalled_rounds = 5

    def __init__(
        self,
        policy: TrainablePolicy,
        objective: ClosedLoopObjective,
        step_size: float,
        config: EvolutionConfig = EvolutionConfig(),
    ) -> None:
        from cma import CMAEvolutionStrategy  # Deferred, because it is slow to import.

        self._policy, self._objective, self._config = policy, objective, config
        self._block_counts = config.block_counts
        self._instability = LocalInstability(objective.criteria, policy, config.min_decay_fraction)
        self._origin, self._basis = policy.parameters, np.eye(len(policy.parameters))
        if policy.symmetry:
            self._basis = policy.symmetry.build_basis(policy.matrices)
        options = {
            "popsize": config.population_size,
            "CMA_diagonal": len(self._basis) > config.max_full_covariance_size,
            "verbose": -9,
            "seed": np.nan,  # leaves NumPy's global generator alone
            "randn": lambda *shape: objective.rng.normal(size=shape),
        }
        self._strategy = CMAEvolutionStrategy(np.zeros(len(self._basis)), step_size, options)

    def run_round(self) -> TrainablePolicy:
        objective, config, strategy = self._objective, self._config, self._strategy
        average = self._policy.parameters
        for _ in range(config.generations_per_round):
            candidates = strategy.ask()
            networks = self._origin + np.array(candidates) @ self._basis
            batch = objective.sample_batch(self._block_counts)
            losses = objective.engine.simulate(self._policy.sizes, networks, batch.blocks).loss
            penalties = _WEIGHT_DECAY * (networks**2).sum(1)
            penalties += config.instability_weight * self._instability(networks)
            strategy.tell(candidates, (losses @ batch.weights + penalties).tolist())
            rate = max(config.averaging_rate, 1 / strategy.countiter)
            average = average + rate * (self._origin + strategy.mean @ self._basis - average)
        self._policy = self._policy.with_parameters(average)
        return self._policy

    def refine(self) -> bool:
        previous, self._block_counts = self._block_counts, self._config.refined_block_counts
        return previous != self._block_counts


@dataclass(frozen=True)
class GradientConfig:
    evaluations_per_round: int = 150
    block_counts: tuple[int, int, int] = (12, 4, 8)
    imitation_weight: float = 0.01
    """Of the imitation error's logarithm: a law that can be copied closely is not traded away."""
    min_imitation_error: float = 1e-4
    label_count: int = 1_024
    first_step_length: float = 0.01
    sufficient_decrease: float = 1e-4
    curvature: float = 0.9
    max_trials: int = 12


class GradientMinimizer:
    """BFGS with a weak Wolfe line search, which tolerates kinks (Lewis and Overton, 2013).

    The batch is fixed within a round, and the inverse Hessian carries over to the next. SciPy's
    BFGS needs the strong Wolfe condition, and stops at the first kink.
    """

    max_stalled_rounds = 3

    def __init__(
        self,
        policy: TrainablePolicy,
        objective: ClosedLoopObjective,
        labels: Labels,
        config: GradientConfig = GradientConfig(),
    ) -> None:
        self._policy, self._objective, self._config = policy, objective, config
        self._labels = labels[: config.label_count]
        self._inverse_hessian: Array | None = None
        self._evaluation_count = 0

    def compute_loss(self, parameters: Array, batch: Batch) -> tuple[float, Array]:
        """Return the loss and its gradient."""
        self._evaluation_count += 1
        config, policy = self._config, self._policy.with_parameters(parameters)
        engine = self._objective.engine
        losses, gradients = engine.differentiate(policy.sizes, parameters, batch.blocks)
        error, matrices = self._labels.compute_loss(policy)
        error += config.min_imitation_error
        loss = losses @ batch.weights + config.imitation_weight * np.log(error)
        gradient = batch.weights @ gradients
        gradient += config.imitation_weight / error * policy.with_matrices(matrices).parameters
        decay = _WEIGHT_DECAY * parameters
        return float(loss + decay @ parameters), gradient + 2 * decay

    def run_round(self) -> TrainablePolicy:
        config, parameters, inverse = self._config, self._policy.parameters, self._inverse_hessian
        self._evaluation_count, found = 0, None
        while self._evaluation_count < config.evaluations_per_round:
            if found is None:
                batch = self._objective.sample_batch(config.block_counts)
                loss, gradient = self.compute_loss(parameters, batch)
            if inverse is None:
                direction = (
                    -config.first_step_length * gradient / (np.linalg.norm(gradient) + 1e-30)
                )
            else:
                direction = -inverse @ gradient
            if (found := self._search_line(parameters, direction, loss, gradient, batch)) is None:
                inverse = None
                continue
            step, loss, new_gradient = found
            inverse = _update_inverse_hessian(inverse, step, new_gradient - gradient)
            parameters, gradient = parameters + step, new_gradient
        self._policy, self._inverse_hessian = self._policy.with_parameters(parameters), inverse
        return self._policy

    def refine(self) -> bool:
        return False

    def _search_line(
        self, parameters: Array, direction: Array, loss: float, gradient: Array, batch: Batch
    ) -> tuple[Array, float, Array] | None:
        """Return a step that lowers the loss, with the loss and gradient after it, or None."""
        config, derivative = self._config, gradient @ direction
        low, high, length, found = 0.0, np.inf, 1.0, None
        for _ in range(config.max_trials):
            new_loss, new_gradient = self.compute_loss(parameters + length * direction, batch)
            if new_loss < loss + config.sufficient_decrease * length * derivative:
                low, found = length, (length * direction, new_loss, new_gradient)
                if new_gradient @ direction > config.curvature * derivative:
                    break
            else:
                high = length
            length = 3 * low if np.isinf(high) else (low + high) / 2 if low else high / 3
        return found


def _update_inverse_hessian(inverse: Array | None, step: Array, change: Array) -> Array | None:
    """Apply the BFGS update for the gradient's `change` over `step`."""
    if not (curvature := step @ change) > 0:
        return inverse
    if inverse is None:
        inverse = np.eye(len(step)) * 3 * curvature / (change @ change)
    product = inverse @ change
    half = (0.5 + 0.5 * change @ product / curvature) * step - product
    return np.asarray(inverse + (np.outer(half, step) + np.outer(step, half)) / curvature)
