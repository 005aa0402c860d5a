"""State shared by the steps of the rank check: refined samples, scales and warm-started solves."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from mpc2c.problem.nlp import ProgramNlp
from mpc2c.rank.margins import MIN_CURVATURE, MarginEstimator, Margins
from mpc2c.signals import Array, get_bounds, wrap_angle
from mpc2c.solve.kkt import KktPoints, KktSystem
from mpc2c.solve.mpc import MpcSolver
from mpc2c.solve.newton import refine_points, solve_newton
from mpc2c.solve.solutions import Solutions, Solver, Status

_MAX_SMALL_KKT_SIZE = 80
_MIN_RELATIVE_CURVATURE = 1e-8  # of the samples' median


@dataclass(frozen=True)
class SearchConfig:
    """The effort of each step. The defaults are for a small problem."""

    max_samples: int = 4_000
    restart_sample_count: int = 16
    kink_pair_count: int = 120
    jump_pair_count: int = 1_000
    start_count: int = 8
    trial_count: int = 16
    max_stalled_rounds: int = 10


_LARGE_PROBLEM_CONFIG = SearchConfig(
    max_samples=400,
    restart_sample_count=4,
    kink_pair_count=6,
    jump_pair_count=24,
    start_count=2,
    trial_count=6,
    max_stalled_rounds=4,
)


class CheckContext:
    """A random subset of the solved `samples`, as scaled `points` and as `solutions`.

    `low` and `high` bound the region and the samples, which may lie outside it. Rescales `kkt`.
    """

    def __init__(self, kkt: KktSystem, samples: Solutions, solver: Solver, seed: int) -> None:
        self.kkt, self.nlp, self.solver = kkt, kkt.nlp, solver
        self.rng = np.random.default_rng(seed)
        self.is_program = isinstance(self.nlp, ProgramNlp)
        """A `Program` is validated by its worst-case error, and an MPC in closed loop."""
        self._is_small = kkt.size <= _MAX_SMALL_KKT_SIZE
        self.config = SearchConfig() if self._is_small else _LARGE_PROBLEM_CONFIG
        self.output_names = [signal.name for signal in self.nlp.outputs]
        self._is_periodic = np.array([signal.periodic for signal in self.nlp.inputs])
        low, high = get_bounds(self.nlp.inputs)
        self.region_width = high - low
        self.low = np.minimum(low, samples.inputs.min(axis=0))
        self.high = np.maximum(high, samples.inputs.max(axis=0))

        samples = samples[self.rng.permutation(len(samples))[: self.config.max_samples]]
        x = samples.variables
        spread = np.ptp(np.quantile(x, [0.05, 0.95], axis=0), axis=0)
        min_scale = 1e-2 * np.abs(x).mean(axis=0) if self.is_program else self.nlp.scale
        kkt.fit_scales(np.maximum(spread, min_scale), self.nlp.scale, samples.inputs, x)
        self.points = self.refine(samples)
        self.solutions = kkt.to_solutions(self.points)
        self.estimator = MarginEstimator(kkt, self.points)
        self.margins: Margins = self.estimator.compute_margins(self.points)
        median_curvature = float(np.median(self.margins.curvature))
        self.min_curvature = max(_MIN_RELATIVE_CURVATURE * median_curvature, MIN_CURVATURE)

    @cached_property
    def output_range(self) -> Array:
        """Each output's range over the samples. For a nearly constant output, its response to a
        1% perturbation of the solution."""
        points = self.points[:32]
        x, multipliers = (
            a + self.rng.uniform(0, 0.01, a.shape) for a in (points.x, points.multipliers)
        )
        outputs = self.kkt.to_solutions(KktPoints(points.inputs, x, multipliers)).outputs
        response = np.abs(np.nan_to_num(outputs - self.solutions.outputs[:32])).mean(axis=0)
        return np.maximum(np.ptp(self.solutions.outputs, axis=0), response).clip(min=1e-300)

    @cached_property
    def sample_pairs(self) -> tuple[Array, Array]:
        """Index pairs, in three blocks: each sample with its nearest neighbor, with a more distant
        neighbor, and with a random sample."""
        inputs, count = self.points.inputs, len(self.points)
        linear = (inputs / self.region_width)[:, ~self._is_periodic]
        angles = inputs[:, self._is_periodic]
        features = np.hstack([linear, np.cos(angles) / 2 / np.pi, np.sin(angles) / 2 / np.pi])
        _, neighbors = KDTree(features).query(features, [min(2, count), min(12, count)])
        indices = np.arange(count)
        return np.tile(indices, 3), np.concatenate([*neighbors.T, np.roll(indices, 1)])

    def compute_displacement(self, start: Array, end: Array) -> Array:
        """Return `end` - `start`, with periodic inputs wrapped to [-pi, pi)."""
        return np.where(self._is_periodic, wrap_angle(end - start), end - start)

    def interpolate_inputs(self, start: Solutions, end: Solutions, fraction: float) -> Array:
        return start.inputs + fraction * self.compute_displacement(start.inputs, end.inputs)

    def refine(self, solutions: Solutions) -> KktPoints:
        """Convert to scaled points with exact complementarity."""
        points = self.kkt.to_points(solutions)
        refine_points(self.kkt, points)
        return points

    def solve_near(self, inputs: Array, *guesses: Solutions) -> Solutions:
        """Solve `inputs` close to solved `guesses`. Only an MPC needs them as warm starts."""
        if self.is_program or not len(inputs):
            return self.solver.solve(inputs) if len(inputs) else guesses[0]
        best = select_lowest_cost(*(self._continue_branch(inputs, guess) for guess in guesses))
        if (failed := ~best.solved).any():
            best[failed] = self.solver.solve(inputs[failed], guesses[0][failed])
        return best

    def _continue_branch(self, inputs: Array, guess: Solutions) -> Solutions:
        """Solve without the IPOPT fallback: a failure usually means that the branch has ended."""
        solver, kkt = self.solver, self.kkt
        if isinstance(solver, MpcSolver) and not self._is_small:
            return solver.to_solutions(
                inputs, solver.solve_ddp(inputs, solver.to_trajectories(guess))
            )
        starts = kkt.to_points(guess)
        starts.inputs[:] = inputs
        points, is_converged = solve_newton(kkt, starts, require_minimum=True)
        return kkt.to_solutions(points, np.where(is_converged, Status.SOLVED, Status.NOT_CONVERGED))


def select_lowest_cost(first: Solutions, *others: Solutions) -> Solutions:
    """Return, for each row, the solved candidate with the lowest cost."""
    best = first.copy()
    for other in others:
        is_better = other.solved & (~best.solved | (other.cost < best.cost))
        best[is_better] = other[is_better]
    return best
