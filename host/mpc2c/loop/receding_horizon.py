"""The MPC itself as a controller: solve, apply the first control, and shift the plan."""

import numpy as np

from mpc2c.problem.mpc import MPC
from mpc2c.signals import Array, get_half_widths, wrap_angle
from mpc2c.solve.ddp import Trajectories
from mpc2c.solve.mpc import MpcSolver
from mpc2c.solve.solutions import Status

_MAX_FAILED_SOLVES = 3
_RESTART_STEPS = (2, 6)


class RecedingHorizonController:
    """Controls one batch of rollouts from their initial states. Make a new one for each batch.

    The first step starts from `first_guess` or tries every initial guess, and later ones warm-start
    from the shifted plan. A failed solve applies its last iterate, and after a few in a row the
    control is held. An estimator's first estimates are poor, so with one, a multimodal MPC tries
    every guess again at two early steps, and keeps the plan of lower cost.

    With `real_time`, each later step takes one DDP iteration, and no solve counts as failed.
    A plan that exceeds `divergence_threshold`, a distance for each state, is marked `diverging` and
    not finished. Without `use_fallback`, what DDP leaves unsolved is not passed on to IPOPT.
    """

    plans: Trajectories
    attempted: Array
    diverging: Array

    def __init__(
        self,
        mpc: MPC,
        solver: MpcSolver | None = None,
        *,
        real_time: bool = False,
        divergence_threshold: Array | None = None,
        use_fallback: bool = True,
        first_guess: Trajectories | None = None,
    ) -> None:
        self.mpc, self._solver = mpc, solver or MpcSolver(mpc)
        self._real_time, self._use_fallback = real_time, use_fallback
        self._divergence_threshold, self._first_guess = divergence_threshold, first_guess
        self._failure_counts, self._step = np.zeros(0, int), -1
        self._restarts = mpc.has_estimator and self._solver.is_multimodal

    def __call__(self, inputs: Array) -> Array:
        inputs, solver = self.mpc.wrap_inputs(inputs), self._solver
        self._step += 1
        if not len(self._failure_counts):
            self._failure_counts = np.zeros(len(inputs), int)
            self.attempted, self.diverging = np.ones(len(inputs), bool), np.zeros(len(inputs), bool)
            self.plans = solver.solve_ddp(inputs, self._first_guess)
            self._finish_solves(inputs, self.plans[self.attempted])
        elif (active := self._failure_counts < _MAX_FAILED_SOLVES).any():
            self.attempted, inputs = active, inputs[active]
            guess = self._shift_plans(inputs, self.plans[active])
            if self._real_time:
                self.plans[active] = solver.ddp.optimize(inputs, guess, max_iterations=1)
            else:
                plans = solver.solve_ddp(inputs, guess)
                if self._restarts and self._step in _RESTART_STEPS:
                    fresh = solver.solve_ddp(inputs)
                    is_better = fresh.solved & (~plans.solved | (fresh.cost < plans.cost))
                    plans[is_better] = fresh[is_better]
                self._finish_solves(inputs, plans)
        else:
            self.attempted = active
        controls = self.plans.controls[:, 0]
        return np.where(np.isfinite(controls), controls, self.mpc.equilibrium.output)

    def abandon(self, rows: Array) -> None:
        """Solve no more for these rollouts."""
        self._failure_counts[rows] = _MAX_FAILED_SOLVES
        self.plans.status[rows] = Status.NOT_CONVERGED

    def get_label_mask(self, inputs: Array) -> Array:
        """Return True for each of the last plans that approaches the target, and so is a label.

        A multimodal MPC can be stuck at rest, where a swing would not pay within its horizon.
        """
        if not self._solver.is_multimodal:
            return ~self.diverging
        state_count, scale = len(self.mpc.states), get_half_widths(self.mpc.states)
        errors = self.plans.states - self.mpc.get_targets(inputs)[:, None, :state_count]
        errors = np.where([state.periodic for state in self.mpc.states], wrap_angle(errors), errors)
        distances = np.linalg.norm(errors / scale, axis=2)
        return ~self.diverging & (distances.min(1) < np.maximum(0.85 * distances[:, 0], 0.5))

    def _shift_plans(self, inputs: Array, plans: Trajectories) -> Trajectories:
        for trajectory in (plans.states, plans.controls, plans.multipliers):
            trajectory[:, :-1] = trajectory[:, 1:]
        for i, state in enumerate(self.mpc.states):
            if state.periodic:
                turns = np.round((inputs[:, i] - plans.states[:, 0, i]) / (2 * np.pi))
                plans.states[:, :, i] += 2 * np.pi * turns[:, None]
        return plans

    def _finish_solves(self, inputs: Array, plans: Trajectories) -> None:
        rows = self.attempted
        healthy = self._failure_counts[rows] == 0
        required = healthy & ~self._get_diverging_mask(inputs, plans)
        if self._use_fallback and (required & ~plans.solved).any():
            plans = self._solver.solve_with_fallback(inputs, plans, required)
            required &= ~self._get_diverging_mask(inputs, plans)
        self.plans[rows], self.diverging[rows] = plans, ~required & healthy
        self._failure_counts[rows] = np.where(plans.solved, 0, self._failure_counts[rows] + 1)

    def _get_diverging_mask(self, inputs: Array, plans: Trajectories) -> Array:
        """An iterate that is still far from feasible says nothing of where the solution goes."""
        if self._divergence_threshold is None:
            return np.zeros(len(plans), bool)
        excursions = compute_plan_excursions(self.mpc, inputs, plans)
        return (plans.violation < 0.01) & (excursions > self._divergence_threshold).any(1)


def compute_plan_excursions(mpc: MPC, inputs: Array, plans: Trajectories) -> Array:
    """Return each plan's largest distance from the target, by state. An angle's is at most pi."""
    targets = mpc.get_targets(inputs)[:, : len(mpc.states)]
    with np.errstate(invalid="ignore"):
        distances = abs(plans.states - targets[:, None]).max(1)
    return np.minimum(distances, [np.pi if state.periodic else np.inf for state in mpc.states])
