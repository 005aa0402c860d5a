"""Solve a `Program` in bulk: Newton's method from warm starts, with IPOPT as the fallback.

A database holds every local minimum found at support points across the region. A new input is
solved on each nearby branch of minima that may be optimal, and the lowest cost wins.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from mpc2c.problem.nlp import Nlp, ProgramNlp
from mpc2c.signals import Array, get_bounds
from mpc2c.solve.kkt import KktPoints, KktSystem
from mpc2c.solve.newton import IpoptSolver, detect_infeasibility, solve_newton
from mpc2c.solve.solutions import Solutions, Status


@dataclass(frozen=True)
class ProgramSolverConfig:
    """Distances and costs are scaled. An entry is one variable or multiplier of one case."""

    guess_deviations: tuple[float, ...] = (0, 1, -1, 0.3, -0.3, 3, -3, 10)  # antithetic pairs
    scaling_input_count: int = 6
    max_scaling_rounds: int = 3
    coarse_support_count: int = 24
    fine_support_range: tuple[int, int] = (100, 1_000)
    fine_support_entries: int = 20_000
    max_batch_entries: int = 100_000
    neighbor_count: int = 4
    max_branch_count: int = 8
    min_branch_distance: float = 1e-3
    cost_tie_tolerance: float = 1e-10
    pruning_safety_factor: float = 4


_CONFIG = ProgramSolverConfig()


@dataclass(frozen=True, eq=False)
class _Candidates:
    """Local solves for a batch of inputs, at least one per input."""

    kkt: KktSystem
    input_index: Array
    points: KktPoints
    status: Array

    @cached_property
    def sort_order(self) -> Array:
        """Indices by input, then cost, then status. Ties keep their order."""
        solutions = self.kkt.to_solutions(self.points, self.status)
        cost = np.where(solutions.solved, solutions.cost / self.kkt.cost_scale, np.inf)
        min_cost = np.full(self.input_index.max(initial=0) + 1, np.inf)
        np.minimum.at(min_cost, self.input_index, cost)
        cost = np.maximum(cost, (min_cost + _CONFIG.cost_tie_tolerance)[self.input_index])
        return np.lexsort((solutions.status, cost, self.input_index))

    def select_best(self) -> tuple[KktPoints, Array]:
        _, first = np.unique(self.input_index[self.sort_order], return_index=True)
        return self.points[self.sort_order[first]], self.status[self.sort_order[first]]


class _WarmStartDatabase:
    """Each support point's solve status and its distinct local minima (branches), best first."""

    def __init__(self, candidates: _Candidates) -> None:
        kkt, points, order = candidates.kkt, candidates.points, candidates.sort_order
        self._low, self._high = get_bounds(kkt.nlp.inputs)
        support_points, self._status = candidates.select_best()
        self._status_tree = KDTree(self._normalize(support_points.inputs))

        terms = kkt.evaluate(points)
        with np.errstate(all="ignore"):
            is_solved = (candidates.status == Status.SOLVED) & terms.is_finite
            is_active = kkt.get_active_mask(points, terms)
            self._is_minimum = is_solved.copy()
            self._is_minimum[is_solved] = kkt.is_convex(terms[is_solved], is_active[is_solved])
        branches: dict[int, list[int]] = {}
        for candidate in order[is_solved[order]]:
            stored = branches.setdefault(candidates.input_index[candidate], [])
            distances = np.abs(points.x[stored] - points.x[candidate]).max(axis=1)
            is_new = self._is_minimum[candidate] and np.all(distances > _CONFIG.min_branch_distance)
            if not stored or (is_new and len(stored) < _CONFIG.max_branch_count):
                stored.append(candidate)
        branches = branches or {0: [0]}  # with nothing solved, any iterate is the warm start
        self._branch_tree = KDTree(self._normalize(support_points.inputs[list(branches)]))
        self.branch_count = max(map(len, branches.values()))
        self._branches = np.full((len(branches), self.branch_count), -1)
        for row, stored in zip(self._branches, branches.values(), strict=True):
            row[: len(stored)] = stored
        self._kkt, self._points, self._cost = kkt, points, terms.cost[:, 0]
        self._is_best = np.isin(np.arange(len(points)), self._branches[:, 0])

    def get_neighbor_statuses(self, inputs: Array) -> Array:
        """Return the `Status` at the nearest support points, as (inputs, neighbors)."""
        _, neighbors = self._status_tree.query(self._normalize(inputs), _CONFIG.neighbor_count)
        return self._status[neighbors]

    def get_warm_starts(self, inputs: Array, prune: bool) -> tuple[Array, KktPoints, Array, Array]:
        """Return (input_index, warm_starts, is_primary, is_minimum) from the nearby branches.

        An input's primary start is the best branch of its nearest support point. `prune` drops
        branches that cannot be optimal. Without it, more neighbors are used too.
        """
        is_multimodal, count = self.branch_count > 1, _CONFIG.neighbor_count
        if not prune:
            count = max(_CONFIG.coarse_support_count // self.branch_count, count)
        count = min(count, len(self._branches)) if is_multimodal else 1
        _, neighbors = self._branch_tree.query(self._normalize(inputs), range(1, count + 1))
        branches = self._branches[neighbors].reshape(len(inputs), count * self.branch_count)
        input_index, column = np.nonzero(branches >= 0)
        sources, is_primary = branches[input_index, column], column == 0
        stored = self._points[sources]
        starts = KktPoints(inputs[input_index], stored.x, stored.multipliers)
        keep = np.ones(len(starts), bool)
        if prune and is_multimodal:
            # The Lagrangian at the stored solution predicts a branch's cost to first order.
            terms, cost = self._kkt.evaluate(starts), self._cost[sources]
            predicted = terms.cost[:, 0] + np.sum(starts.multipliers * terms.constraints, axis=1)
            error_bound = _CONFIG.pruning_safety_factor * np.abs(predicted - cost)
            is_dominated = cost - error_bound > (cost + error_bound)[is_primary][input_index]
            keep = ~is_dominated | self._is_best[sources]
        return input_index[keep], starts[keep], is_primary[keep], self._is_minimum[sources[keep]]

    def _normalize(self, inputs: Array) -> Array:
        return np.clip(np.nan_to_num((inputs - self._low) / (self._high - self._low)), -1e6, 1e6)


class ProgramSolver:
    """A `Solver` for any `Nlp`. The first cold solve builds the warm-start database."""

    def __init__(self, nlp: Nlp) -> None:
        self.nlp, self._kkt = nlp, KktSystem(nlp)
        self._ipopt = IpoptSolver(self._kkt)
        self._guess = (
            nlp.initial_guess if isinstance(nlp, ProgramNlp) else np.zeros(len(nlp.variables))
        )
        self._calibrate_scales()

    def __reduce__(self) -> tuple[type, tuple[Nlp]]:
        return ProgramSolver, (self.nlp,)

    def solve(self, inputs: Array, guess: Solutions | None = None) -> Solutions:
        kkt, inputs = self._kkt, np.array(inputs, float).reshape(-1, len(self.nlp.inputs))
        with np.errstate(all="ignore"):
            if guess is not None:
                start = kkt.to_points(guess)
                return self._solve_locally(KktPoints(inputs, start.x, start.multipliers))
            chunk_size = max(_CONFIG.max_batch_entries // kkt.size, 1)
            chunks = np.split(inputs, range(chunk_size, len(inputs), chunk_size))
            results = (self._solve_from_database(chunk, self._database) for chunk in chunks)
            return Solutions.join([kkt.to_solutions(*result.select_best()) for result in results])

    def _sample_support_points(self, count: int) -> Array:
        """Sample a slightly enlarged region and clip, so that some points lie on its faces."""
        low, high = get_bounds(self.nlp.inputs)
        fractions = np.random.default_rng(count).uniform(-0.05, 1.05, (count, len(low)))
        return low + np.clip(fractions, 0, 1) * (high - low)

    def _calibrate_scales(self) -> None:
        """Correct the symbolic estimate of the variables' scales by solving a few inputs."""
        kkt, inputs = self._kkt, self._sample_support_points(_CONFIG.scaling_input_count)
        kkt.set_scales(self.nlp.scale, inputs, np.tile(self._guess, (len(inputs), 1)))
        for _ in range(_CONFIG.max_scaling_rounds):
            points, status = self._solve_multistart(inputs, guess_count=2).select_best()
            solved = points[status == Status.SOLVED]
            if not len(solved):
                return
            previous_scale, x = kkt.x_scale, solved.x * kkt.x_scale
            kkt.fit_scales(np.abs(x).max(axis=0), previous_scale, solved.inputs, x)
            if np.all(np.abs(np.log10(kkt.x_scale / previous_scale)) < 2):
                return

    @cached_property
    def _database(self) -> _WarmStartDatabase:
        """Solve a few points by multi-start, then continue all their minima to many points."""
        inputs = self._sample_support_points(_CONFIG.coarse_support_count)
        coarse = _WarmStartDatabase(self._solve_multistart(inputs, len(_CONFIG.guess_deviations)))
        count = np.clip(_CONFIG.fine_support_entries // self._kkt.size, *_CONFIG.fine_support_range)
        inputs = self._sample_support_points(count)
        return _WarmStartDatabase(self._solve_from_database(inputs, coarse, prune=False))

    def _solve_multistart(self, inputs: Array, guess_count: int) -> _Candidates:
        """Run IPOPT from Gaussian perturbations of the user's initial guess."""
        kkt, n = self._kkt, self._kkt.variable_count
        input_index = np.repeat(np.arange(len(inputs)), guess_count)
        offsets = np.zeros((len(inputs), guess_count, n))
        for row, point in enumerate(inputs):
            for index, deviation in enumerate(_CONFIG.guess_deviations[:guess_count]):
                # Seeded by the input itself, so that a row's result does not depend on its batch.
                seed = [*np.frombuffer(point.tobytes(), np.uint32), int(10 * abs(deviation))]
                offsets[row, index] = deviation * np.random.default_rng(seed).normal(size=n)
        x = self._guess / kkt.x_scale + offsets.reshape(-1, n)
        starts = KktPoints(inputs[input_index], x, np.zeros((len(x), kkt.constraint_count)))
        return _Candidates(kkt, input_index, *self._ipopt.solve(starts))

    def _solve_locally(self, starts: KktPoints) -> Solutions:
        points, is_converged = solve_newton(self._kkt, starts, require_minimum=True)
        status = np.full(len(points), Status.SOLVED)
        points[~is_converged], status[~is_converged] = self._ipopt.solve(starts[~is_converged])
        return self._kkt.to_solutions(points, status)

    def _solve_from_database(
        self, inputs: Array, database: _WarmStartDatabase, prune: bool = True
    ) -> _Candidates:
        """Try Newton, single-exchange Newton, warm IPOPT and multi-start IPOPT, in that order."""
        kkt, neighbor_count = self._kkt, _CONFIG.neighbor_count
        input_index, starts, is_primary, is_minimum = database.get_warm_starts(inputs, prune)
        # Where the database has only a saddle point, follow it, for the rank check to report.
        points, is_converged = solve_newton(kkt, starts, require_minimum=is_minimum)
        retry = np.flatnonzero(is_primary & ~is_converged)
        points[retry], is_converged[retry] = solve_newton(
            kkt, starts[retry], require_minimum=is_minimum[retry], single_exchange=True
        )
        status = np.where(is_converged, Status.SOLVED, Status.NOT_CONVERGED)
        failed = np.flatnonzero(~is_converged)
        status[failed[~kkt.evaluate(starts[failed]).is_finite]] = Status.NOT_FINITE
        unsolved = np.setdiff1d(np.arange(len(inputs)), input_index[is_converged])
        neighbor_status = np.full((len(inputs), neighbor_count), Status.SOLVED)
        neighbor_status[unsolved] = database.get_neighbor_statuses(inputs[unsolved])

        # Local infeasibility is conclusive for linear constraints. Else a neighbor must agree.
        has_infeasible_neighbor = (neighbor_status == Status.INFEASIBLE).any(axis=1)
        is_conclusive = (kkt.has_linear_constraints | has_infeasible_neighbor)[input_index]
        tested = np.flatnonzero(np.isin(input_index, unsolved) & is_conclusive)
        status[tested[detect_infeasibility(kkt, starts[tested])]] = Status.INFEASIBLE
        # Skip multi-start if IPOPT failed at any neighbor, and IPOPT if it failed at nearly all.
        failure_count = np.sum(neighbor_status > Status.INFEASIBLE, axis=1)
        is_promising = failure_count[input_index] < neighbor_count - 1
        retry = is_primary & (status > Status.INFEASIBLE) & is_promising
        points[retry], status[retry] = self._ipopt.solve(starts[retry])

        is_resolved = (status == Status.SOLVED) | (status == Status.INFEASIBLE) & is_conclusive
        unresolved = np.setdiff1d(np.flatnonzero(failure_count == 0), input_index[is_resolved])
        restarts = self._solve_multistart(inputs[unresolved], guess_count=3)
        return _Candidates(
            kkt,
            np.concatenate([input_index, unresolved[restarts.input_index]]),
            KktPoints.join([points, restarts.points]),
            np.concatenate([status, restarts.status]),
        )
