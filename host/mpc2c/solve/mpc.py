"""Solve an MPC for a batch of states: multi-start DDP, with IPOPT as the fallback."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import ceil

import casadi as ca
import numpy as np

from mpc2c.problem.mpc import MPC
from mpc2c.signals import Array, get_bounds, get_half_widths, wrap_angle
from mpc2c.solve.batch import CompiledFunction
from mpc2c.solve.ddp import DdpSolver, Trajectories
from mpc2c.solve.kkt import KktSystem
from mpc2c.solve.newton import IpoptSolver
from mpc2c.solve.solutions import Solutions, Status


@dataclass(frozen=True)
class MpcSolverConfig:
    guess_count: int = 48
    finalist_count: int = 8  # guesses that are iterated to convergence
    max_multistart_batch_size: int = 256
    probe_count: int = 16  # random inputs that classify the problem
    min_multimodal_cost_gap: float = 1e-4  # relative to `mpc.cost_scale`
    min_ddp_success_rate: float = 0.25
    divergence_threshold: float = 10  # distance from the initial state, in half regions
    active_limit_tolerance: float = 1e-6  # relative to a control's half range


_CONFIG = MpcSolverConfig()
_FAST_DIRECT_GUESS, _SLOW_DIRECT_GUESS = 0, 1


class MpcSolver:
    """Compiled DDP solves most cases, and IPOPT the hard and the infeasible ones.

    Fatrop is not the fallback because it can fail to terminate on those. `inputs` is always
    (cases, states + run-time parameters).
    """

    def __init__(self, mpc: MPC, is_multimodal: bool | None = None) -> None:
        self.mpc, self.ddp, self._generate_guess = mpc, DdpSolver(mpc), _GuessGenerator(mpc)
        shape = _CONFIG.probe_count, len(mpc.inputs)
        probes = mpc.wrap_inputs(np.random.default_rng(0).uniform(*get_bounds(mpc.inputs), shape))
        single = self._solve_multistart(probes, 1)
        best = self._solve_multistart(probes, _CONFIG.guess_count)
        is_better = best.cost < single.cost - _CONFIG.min_multimodal_cost_gap * mpc.cost_scale
        is_detected = bool((best.solved & single.solved & is_better).any())
        self.is_multimodal = is_detected if is_multimodal is None else is_multimodal
        """Whether to use multi-start: by default, if it finds a lower minimum at any probe."""
        self.is_ddp_reliable = bool(best.solved.mean() > _CONFIG.min_ddp_success_rate)
        """Whether DDP converges often enough that IPOPT does not dominate the run time."""
        self._scaling_samples = self.to_solutions(
            probes, self._generate_guess(probes, _SLOW_DIRECT_GUESS)
        )

    def __reduce__(self) -> tuple[Callable[..., MpcSolver], tuple[MPC, bool]]:
        return _restore_solver, (self.mpc, self.is_multimodal)

    def solve(self, inputs: Array, guess: Solutions | None = None) -> Solutions:
        inputs = np.asarray(inputs, float)
        trajectories = self.solve_ddp(
            inputs, None if guess is None else self.to_trajectories(guess)
        )
        return self.to_solutions(inputs, self.solve_with_fallback(inputs, trajectories))

    def solve_ddp(self, inputs: Array, guess: Trajectories | None = None) -> Trajectories:
        """Solve by DDP only: from `guess` if given, else with multi-start if `is_multimodal`."""
        if guess is None:
            return self._solve_multistart(inputs, _CONFIG.guess_count if self.is_multimodal else 1)
        return self.ddp.optimize(inputs, guess)

    def solve_from_direct_guess(self, inputs: Array) -> Trajectories:
        """Solve by DDP only, from the guess that goes straight to the set point."""
        with np.errstate(all="ignore"):
            return self.solve_ddp(inputs, self._generate_guess(inputs, _FAST_DIRECT_GUESS))

    def solve_with_fallback(
        self, inputs: Array, iterates: Trajectories, mask: Array | bool = True
    ) -> Trajectories:
        """Solve the unsolved `iterates` selected by `mask` with IPOPT, in place, and return them.

        IPOPT starts from DDP's last iterate, or from a direct guess if that iterate diverged.
        """
        rows = np.flatnonzero(mask & ~iterates.solved & np.isfinite(inputs).all(1))
        if len(rows):
            ipopt, inputs, guess = self._ipopt, inputs[rows], iterates[rows]
            distance = abs(guess.states - guess.states[:, :1]) / get_half_widths(self.mpc.states)
            has_diverged = ~(distance.max((1, 2)) < _CONFIG.divergence_threshold)
            guess[has_diverged] = self._generate_guess(inputs[has_diverged], _SLOW_DIRECT_GUESS)
            with np.errstate(all="ignore"):
                initial_points = ipopt.kkt.to_points(self.to_solutions(inputs, guess))
                result = ipopt.kkt.to_solutions(*ipopt.solve(initial_points))
            # A problem with only control limits is always feasible, whatever IPOPT reports.
            is_constrained = self.mpc.constraint_names or self.mpc.terminal_constraint_names
            is_spurious = (result.status == Status.INFEASIBLE) & (not is_constrained)
            iterates.status[rows] = np.where(is_spurious, Status.NOT_CONVERGED, result.status)
            iterates[rows[result.solved]] = self.to_trajectories(result[result.solved])
        return iterates

    def compute_feedback_gain(self, point: Array) -> Array:
        """Return d(first control)/d(state) at one input `point`, as (controls, states)."""
        return self.ddp.compute_feedback_gains(
            point[None], self.solve_from_direct_guess(point[None])
        )[0]

    def to_solutions(self, inputs: Array, trajectories: Trajectories) -> Solutions:
        """Convert to the variable order and units of `mpc.nlp`, and recover all multipliers."""
        mpc, controls = self.mpc, trajectories.controls
        costates, gradients = self.ddp.compute_adjoints(inputs, trajectories)
        gradients, (low, high) = gradients.reshape(controls.shape), get_bounds(mpc.outputs)
        tolerance = _CONFIG.active_limit_tolerance * get_half_widths(mpc.outputs)

        def interleave_stages(*sequences: Array) -> Array:
            stages = np.concatenate(sequences, axis=2)
            return stages.reshape(len(stages), mpc.horizon * stages.shape[2])

        multipliers = interleave_stages(
            np.where(controls < low + tolerance, np.maximum(gradients, 0), 0),
            np.where(controls > high - tolerance, np.maximum(-gradients, 0), 0),
            trajectories.multipliers * mpc.cost_scale / mpc.constraint_ranges,
        )
        primal = controls[:, 0].copy(), interleave_stages(controls, trajectories.states[:, 1:])
        terminal = (
            trajectories.terminal_multipliers * mpc.cost_scale / mpc.terminal_constraint_ranges
        )
        nu, lam = np.hsplit(terminal, [mpc.terminal_equality_count])
        dual = np.hstack([costates, nu]), np.hstack([multipliers, lam])
        return Solutions(inputs, *primal, *dual, trajectories.cost, trajectories.status)

    def to_trajectories(self, solutions: Solutions) -> Trajectories:
        """Invert `to_solutions`."""
        mpc, state_count, control_count = self.mpc, len(self.mpc.states), len(self.mpc.outputs)
        shape, limit_count = (len(solutions), mpc.horizon), 2 * control_count
        stages = solutions.variables.reshape(*shape, control_count + state_count)
        controls, states = np.split(stages, [control_count], 2)
        states = np.concatenate([solutions.inputs[:, None, :state_count], states], axis=1)
        row_count = limit_count + len(mpc.constraint_names)
        dual, lam = np.hsplit(solutions.inequality_multipliers, [mpc.horizon * row_count])
        nu = solutions.equality_multipliers[:, mpc.horizon * state_count :]
        terminal = np.hstack([nu, lam]) * mpc.terminal_constraint_ranges / mpc.cost_scale
        dual = dual.reshape(*shape, row_count)
        multipliers = dual[:, :, limit_count:] * mpc.constraint_ranges / mpc.cost_scale
        cost, violation = solutions.cost, np.zeros(len(solutions))
        return Trajectories(
            states, controls, multipliers, terminal, cost, solutions.status, violation
        )

    @cached_property
    def _ipopt(self) -> IpoptSolver:
        kkt, samples = KktSystem(self.mpc.nlp), self._scaling_samples
        kkt.set_scales(self.mpc.nlp.scale, samples.inputs, samples.variables)
        return IpoptSolver(kkt)

    def _solve_multistart(self, inputs: Array, guess_count: int) -> Trajectories:
        """Rank the guesses by their cost after one DDP iteration, and converge the best few."""
        if len(inputs) > _CONFIG.max_multistart_batch_size and guess_count > 1:
            chunks = np.array_split(inputs, ceil(len(inputs) / _CONFIG.max_multistart_batch_size))
            return Trajectories.join([self._solve_multistart(c, guess_count) for c in chunks])
        with np.errstate(all="ignore"):  # a guess that overflows ranks last
            guesses = [self._generate_guess(inputs, index) for index in range(guess_count)]
        candidates = Trajectories.join(guesses)
        if guess_count > _CONFIG.finalist_count:
            candidates = self.ddp.optimize(np.tile(inputs, (guess_count, 1)), candidates, 1)
            rows = _select_lowest(candidates.cost, guess_count, _CONFIG.finalist_count)
            candidates, guess_count = candidates[rows], _CONFIG.finalist_count
        candidates = self.ddp.optimize(np.tile(inputs, (guess_count, 1)), candidates)
        ranks = np.argsort(np.lexsort((candidates.cost, candidates.status)))
        return candidates[_select_lowest(ranks, guess_count, 1)]


@lru_cache(maxsize=4)
def _restore_solver(mpc: MPC, is_multimodal: bool) -> MpcSolver:
    """Rebuild an unpickled solver once in each worker process: compiled code does not pickle."""
    return MpcSolver(mpc, is_multimodal)


def _select_lowest(scores: Array, guess_count: int, selected_count: int) -> Array:
    """Return the indices of each case's lowest `scores`, which are (guesses, cases) flattened."""
    case_count = len(scores) // guess_count
    ranking = np.argsort(scores.reshape(guess_count, case_count), axis=0, kind="stable")
    return (ranking[:selected_count] * case_count + np.arange(case_count)).ravel()


class _GuessGenerator:
    """Deterministic initial guesses, diverse enough to reach the best of many local minima.

    A guess simulates random bang-bang controls for part of the horizon, then interpolates linearly
    to the set point, ignoring the dynamics. A periodic state may go the long way around. The two
    direct guesses have no bang-bang phase, and the fast one always goes the short way.
    """

    def __init__(self, mpc: MPC) -> None:
        self._mpc = mpc
        x, u, p = mpc.make_symbols()
        step = ca.Function("step", [x, u, p], [ca.densify(mpc.evaluate_stage(x, u, p).next_state)])
        initial_state, parameters = ca.MX.sym("x0", x.numel()), ca.MX.sym("p", p.numel())
        arguments = [initial_state, ca.MX.sym("controls", u.numel(), mpc.horizon), parameters]
        states = step.mapaccum("steps", mpc.horizon, {"base": -1})(*arguments)
        rollout = ca.Function("rollout", arguments, [ca.horzcat(initial_state, states)])
        self._simulate = CompiledFunction(rollout)

    def __call__(self, inputs: Array, guess_index: int) -> Trajectories:
        mpc, state_count, rng = self._mpc, len(self._mpc.states), np.random.default_rng(guess_index)
        time = np.linspace(0, 1, mpc.horizon + 1)[:, None]  # in horizons, as are the durations
        if guess_index in (_FAST_DIRECT_GUESS, _SLOW_DIRECT_GUESS):
            bang_duration, ramp_duration = 0.0, (0.05, 0.5)[guess_index]
        else:
            bang_duration, ramp_duration = max(0, rng.uniform(-0.2, 0.8)), rng.uniform(0.1, 0.4)
        low, high = get_bounds(mpc.outputs)
        frequency, phase = rng.uniform(0, 2.5, len(low)), rng.random(len(low))
        controls = np.where(np.sin(2 * np.pi * (frequency * time[1:] + phase)) > 0, high, low)
        bang_steps = round(bang_duration * mpc.horizon)
        controls[bang_steps:] = mpc.equilibrium.output

        states = np.repeat(inputs[:, None, :state_count], mpc.horizon + 1, axis=1)
        if bang_steps:
            (rollout,) = self._simulate(inputs[:, :state_count], controls, inputs[:, state_count:])
            states = rollout.reshape(states.shape)
            states[:, bang_steps:] = states[:, bang_steps, None]
        error = mpc.get_targets(inputs)[:, :state_count] - states[:, -1]
        long_way_probability = 0.15 if bang_steps else 0.6
        is_long_way = (guess_index > 0) & (rng.random(state_count) < long_way_probability)
        angle_error = (
            wrap_angle(error) - 2 * np.pi * np.sign(wrap_angle(error) + 1e-9) * is_long_way
        )
        error = np.where([state.periodic for state in mpc.states], angle_error, error)
        states += error[:, None] * np.clip((time - time[bang_steps]) / ramp_duration, 0, 1)
        return Trajectories.from_guess(mpc, states, np.repeat(controls[None], len(inputs), axis=0))
