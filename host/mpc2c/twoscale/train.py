"""Train the state and adjoint networks by continuation in eps (successive training)."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from mpc2c.network.dense import Network
from mpc2c.parallel import ProgressCallback, ignore_progress
from mpc2c.signals import Array, make_rng
from mpc2c.training.optimizers import minimize_levenberg_marquardt, single_torch_thread
from mpc2c.twoscale.discretization import EafeSolver, Grading, find_layers
from mpc2c.twoscale.losses import LeastSquaresLoss, LossSampler, build_optimality_system
from mpc2c.twoscale.network import FieldNetwork, NetworkBuilder
from mpc2c.twoscale.problem import ADJOINT, STATE, ControlProblem, SolverOptions


@dataclass(frozen=True)
class ContinuationConfig:
    initial_eps: float = 0.1  # made dimensionless by operator_scale and the shorter side
    eps_reduction: float = 3.0
    early_step_fraction: float = 0.5  # of the steps, for all stages before the final one
    min_point_count: int = 1100  # per batch of the final stage; earlier stages use half
    early_residual_tolerance: float = 3e-4
    final_residual_tolerance: float = 5e-7
    max_stalled_batches: int = 20
    stall_ratio: float = 0.9  # of the best residual to the best one max_stalled_batches earlier
    magnitude_cell_count: int = 48  # of the EAFE mesh that estimates the fields' magnitudes
    lm_steps_per_batch: int = 10
    max_damping: float = 1e-2
    weight_decay: float = 1e-3  # as a fraction of the loss: large weights cancel badly in 16 bits
    adam_steps_per_batch: int = 100
    initial_learning_rate: float = 1e-2
    final_learning_rate: float = 1e-4


@dataclass(frozen=True, eq=False)
class Solution:
    """The trained fields. Each exported network maps points (N, 2) to values (N, 1)."""

    problem: ControlProblem
    networks: Sequence[FieldNetwork]
    parameters: Tensor
    magnitudes: Array
    """The scales of the state and the adjoint, to which error tolerances are relative."""
    residual: float
    """The optimality system's weighted RMS residual on held-out points."""
    step_count: int

    @property
    def state(self) -> Network:
        return self._export_field(STATE, "state")

    @property
    def adjoint(self) -> Network:
        return self._export_field(ADJOINT, "adjoint")

    @property
    def control(self) -> Network:
        return self._export_field(ADJOINT, "control", -1 / self.problem.beta)

    def __call__(self, points: Array) -> Array:
        """Return the state and the adjoint, of shape (N, 2)."""
        return np.c_[self.state(points), self.adjoint(points)]

    def compute_residuals(self, points: Array) -> Array:
        """Return the unweighted residuals of the state and adjoint equations, of shape (N, 2)."""
        loss = LeastSquaresLoss(self.networks, build_optimality_system(self.problem, points))
        return loss.compute_residuals(self.parameters).numpy().reshape(2, -1).T

    def _export_field(self, field: int, name: str, factor: float = 1.0) -> Network:
        segments = self.parameters.split([network.parameter_count for network in self.networks])
        network = self.networks[field]
        network = replace(network, output_scale=factor * network.output_scale)
        return network.export_network(segments[field], self.problem.bounds, name)


@single_torch_thread()
def solve(
    problem: ControlProblem,
    options: SolverOptions | None = None,
    *,
    seed: int = 0,
    progress: ProgressCallback = ignore_progress,
    deadline: float = np.inf,
    config: ContinuationConfig = ContinuationConfig(),
) -> Solution:
    """Train at decreasing values of eps, each from the previous weights. See also `assess`.

    No batch starts after `deadline`, a value of `time.monotonic`.
    """
    options, rng = options or SolverOptions(), make_rng(seed, "twoscale")
    magnitudes = _estimate_magnitudes(problem, config)
    builders = [NetworkBuilder(problem, options, *pair) for pair in enumerate(magnitudes)]
    early_eps = _list_early_eps(problem, config) if options.successive else []
    stages = [*map(problem.with_eps, early_eps), problem]
    parameters = torch.cat([builder.initialize_parameters(stages[0], rng) for builder in builders])
    optimizer = (
        _AdamOptimizer(options, config, len(parameters))
        if options.optimizer == "adam"
        else _LevenbergMarquardtOptimizer(options, config)
    )
    point_count = max(config.min_point_count, len(parameters))

    step_count = 0
    for index, stage in enumerate(stages):
        is_final = stage is problem
        sampler = LossSampler(stage, builders, point_count if is_final else point_count // 2, rng)
        step_scales = torch.cat([builder.compute_step_scales(stage) for builder in builders])
        # The first stage starts from random weights, so it gets twice the steps.
        fraction = 1 if is_final else config.early_step_fraction * (index + 2) / len(stages)
        best_parameters, history = parameters, [sampler.compute_validation_residual(parameters)]
        while (remaining_steps := int(fraction * options.steps) - step_count) > 0:
            if time.monotonic() > deadline:
                break
            progress(f"Training at eps = {stage.eps:.2g}", step_count, options.steps)
            batch_steps = min(remaining_steps, optimizer.steps_per_batch)
            batch = sampler.draw_batch(parameters)
            parameters = optimizer.minimize_batch(batch, parameters, step_scales, batch_steps)
            step_count += batch_steps
            history.append(sampler.compute_validation_residual(parameters))
            # The penalized loss is independent of the optimality system, so it cannot select by it.
            if options.loss == "penalised" or history[-1] == min(history):
                best_parameters = parameters
            if options.loss == "optimality" and _should_stop(history, is_final, config):
                break
        parameters = best_parameters
    progress(f"Training at eps = {problem.eps:.2g}", step_count, step_count)
    residual = sampler.compute_validation_residual(parameters)
    return Solution(problem, sampler.networks, parameters, magnitudes, residual, step_count)


def _estimate_magnitudes(problem: ControlProblem, config: ContinuationConfig) -> Array:
    """Return the scales of the state and the adjoint, which make the loss dimensionless.

    Each is at least the response to the other field, whose error it inherits through the coupling.
    """
    mesh = Grading(problem.bounds, find_layers(problem)).build_mesh(config.magnitude_cell_count)
    state, adjoint = np.abs(EafeSolver(problem, mesh).solve_problem()).max(axis=0)
    responses = adjoint / (problem.beta * problem.operator_scale), state / problem.operator_scale
    magnitudes = np.maximum((state, adjoint), responses)
    return np.where(magnitudes > 0, magnitudes, 1.0)


def _list_early_eps(problem: ControlProblem, config: ContinuationConfig) -> list[float]:
    initial_eps = config.initial_eps * problem.operator_scale * problem.side_lengths.min() ** 2
    count = max(0, round(np.log(initial_eps / problem.eps) / np.log(config.eps_reduction)))
    return np.geomspace(initial_eps, problem.eps, count, endpoint=False).tolist()


def _should_stop(history: list[float], is_final: bool, config: ContinuationConfig) -> bool:
    earlier = history[: -config.max_stalled_batches]
    is_stalled = bool(earlier) and min(history) > config.stall_ratio * min(earlier)
    tolerance = config.final_residual_tolerance if is_final else config.early_residual_tolerance
    return is_stalled or history[-1] <= tolerance


class _LevenbergMarquardtOptimizer:
    """Carries the damping and the loss from one batch to the next."""

    def __init__(self, options: SolverOptions, config: ContinuationConfig) -> None:
        self.steps_per_batch = config.lm_steps_per_batch
        self._max_damping = self._damping = config.max_damping
        self._loss = 0.0
        # The penalized loss does not tend to zero, so a decay proportional to it would add bias.
        self._weight_decay = config.weight_decay if options.loss == "optimality" else 0.0

    def minimize_batch(
        self, batch: LeastSquaresLoss, parameters: Tensor, step_scales: Tensor, step_count: int
    ) -> Tensor:
        squared_norm = max(len(parameters), float(parameters @ parameters))
        result = minimize_levenberg_marquardt(
            batch.compute_residuals,
            batch.compute_jacobian,
            parameters,
            max_steps=step_count,
            damping=self._damping,
            weight_decay=self._weight_decay * self._loss / squared_norm,
            geodesic_acceleration=True,
            step_scales=step_scales,
        )
        self._damping, self._loss = min(result.damping, self._max_damping), result.loss
        return result.parameters


class _AdamOptimizer:
    """The first-order baseline, with an exponentially decaying learning rate."""

    def __init__(
        self, options: SolverOptions, config: ContinuationConfig, parameter_count: int
    ) -> None:
        self.steps_per_batch = config.adam_steps_per_batch
        self._offset = torch.zeros(parameter_count, dtype=torch.float64, requires_grad=True)
        self._adam = torch.optim.Adam([self._offset], lr=config.initial_learning_rate)
        decay = (config.final_learning_rate / config.initial_learning_rate) ** (1 / options.steps)
        self._scheduler = torch.optim.lr_scheduler.ExponentialLR(self._adam, decay)

    def minimize_batch(
        self, batch: LeastSquaresLoss, parameters: Tensor, step_scales: Tensor, step_count: int
    ) -> Tensor:
        self._offset.detach().zero_()
        for _ in range(step_count):
            self._adam.zero_grad()
            residuals = batch.compute_residuals(parameters + step_scales * self._offset)
            residuals.square().sum().backward()
            self._adam.step()
            self._scheduler.step()
        return parameters + step_scales * self._offset.detach()
