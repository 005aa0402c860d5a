"""Find the plant's equilibrium that an MPC regulates to, and its steady-state input."""

from typing import TYPE_CHECKING

import casadi as ca
import numpy as np

from mpc2c.errors import InputError
from mpc2c.network.dense import Equilibrium
from mpc2c.problem.probing import sample_probes
from mpc2c.signals import Array, get_bounds, get_half_widths

if TYPE_CHECKING:
    from mpc2c.problem.mpc import MPC

_SETPOINT_TOLERANCE = 0.05  # of half the region: allows for a set point typed with few digits
_RESIDUAL_TOLERANCE = 1e-9  # of half the region, in one step
_COST_TOLERANCE = 1e-7  # of the MPC's cost scale
_SETPOINT_WEIGHT, _TIE_BREAK_WEIGHT = 1e5, 1e-9
_TERMINAL_WEIGHT = (
    1e-2  # the closed loop need not meet a terminal constraint, so it only breaks ties
)
_GUESS_COUNT = 8


def find_equilibrium(mpc: MPC) -> Equilibrium:
    """Return the equilibrium of least cost that has the declared set point and nominal parameters.

    Among equilibria of equal cost it is the one nearest to zero, clipped to the region.
    """
    problem = _EquilibriumProblem(mpc)
    best, error = None, None
    try:
        best = problem.project(problem.default)
    except InputError as caught:
        error = caught
    if best is None or not problem.is_global_minimum(best):
        for candidate in problem.find_local_minima():
            if (
                best is None
                or problem.compute_cost(candidate) < problem.compute_cost(best) - _COST_TOLERANCE
            ):
                best = candidate
    if best is None:
        raise error or AssertionError
    states, controls = np.split(best, [len(mpc.states)])
    states[mpc.history.indices] = np.tile(controls, mpc.history.depth)
    return Equilibrium(np.r_[states, mpc.setpoint[len(mpc.states) :]], controls)


class _EquilibriumProblem:
    """The steady-state target problem. A point is the states followed by the controls."""

    def __init__(self, mpc: MPC) -> None:
        self.mpc, state_count = mpc, len(mpc.states)
        self.scale = get_half_widths(mpc.states + mpc.outputs)
        self.is_declared = np.r_[mpc.declared_mask[:state_count], np.zeros(len(mpc.outputs), bool)]
        low, high = get_bounds(mpc.outputs)
        states = mpc.setpoint[:state_count]
        self.default = np.r_[
            np.where(self.is_declared[:state_count], states, states.clip(*get_bounds(mpc.states))),
            np.where((low < 0) & (high > 0), 0, (low + high) / 2),
        ]
        x, u, _ = mpc.make_symbols()
        point, stage = ca.vertcat(x, u), mpc.evaluate_stage(x, u, mpc.setpoint[state_count:])
        residual = (stage.next_state - x) / self.scale[:state_count]
        cost = (stage.cost + stage.terminal_cost / mpc.horizon) / mpc.cost_scale
        terminal = mpc.evaluate_terminal_constraints(x, mpc.setpoint[state_count:])
        for row, constraint in enumerate(ca.vertsplit(terminal / mpc.terminal_constraint_ranges)):
            is_equality = row < mpc.terminal_equality_count
            cost += _TERMINAL_WEIGHT * (constraint if is_equality else ca.fmax(constraint, 0)) ** 2
        violation = (
            ca.vertcat(stage.input_constraints, stage.state_constraints) / mpc.constraint_ranges
        )
        self._residual = ca.Function("residual", [point], [residual, ca.jacobian(residual, point)])
        self._cost = ca.Function("cost", [point], [cost, ca.gradient(cost, point), violation])
        self._probes = np.vstack(sample_probes(mpc)[:2])

    def compute_cost(self, point: Array) -> float:
        """Return the scaled cost, or infinity if a constraint is violated."""
        cost, _, violation = self._cost(point)
        return float(cost) if (violation.full() < 1e-6).all() else np.inf

    def is_global_minimum(self, point: Array) -> bool:
        """Return True if the cost is stationary at `point` and is not lower at any probe."""
        gradient = self._cost(point)[1].full().ravel() * self.scale
        min_probe_cost = self._cost(self._probes)[0].full().min()
        return bool(
            abs(gradient).max() < _COST_TOLERANCE and self.compute_cost(point) <= min_probe_cost
        )

    def project(self, guess: Array) -> Array:
        """Return the equilibrium nearest to `guess`, by Gauss-Newton with weighted steps.

        The controls move first, then the states with no declared set point, and the others last.
        """
        mpc, scale, state_count = self.mpc, self.scale, len(self.mpc.states)
        step_weights = np.where(np.arange(len(scale)) < state_count, 1e-3, 1) * scale
        step_weights[self.is_declared] *= 1e-3
        point = guess.copy()
        for _ in range(100):
            residual, jacobian = (part.full() for part in self._residual(point))
            if not abs(residual).max() > 1e-14:
                break
            weighted = np.nan_to_num(jacobian) * step_weights
            step = step_weights * np.linalg.lstsq(weighted, -residual.ravel(), rcond=1e-14)[0]
            point += step / max(1, 2 * abs(step / scale).max())
        offsets = np.where(self.is_declared, abs(point - self.default) / scale, 0)
        if not abs(residual).max() < _RESIDUAL_TOLERANCE or offsets.max() > _SETPOINT_TOLERANCE:
            errors = offsets if offsets.max() > 0 else abs(residual)
            name = mpc.states[np.argmax(errors)].name
            remedy = "correct `setpoint`"
            if mpc.reference_indices and mpc.ignored_mask.any():
                remedy += ", or give a speed's reference nominal=0, at which its position rests too"
            raise InputError(f"no input holds {name!r} in steady state: {remedy}")
        for signal, value in zip(mpc.outputs, point[state_count:], strict=True):
            if not signal.low - 1e-9 * abs(value) <= value <= signal.high + 1e-9 * abs(value):
                raise InputError(
                    f"the set point requires {signal.name} = {value:.4g}, beyond its limits: "
                    "correct `setpoint` or widen `limits`"
                )
        point = self._snap(point, 1e-9)
        point[state_count:] = point[state_count:].clip(*get_bounds(mpc.outputs))
        return point

    def find_local_minima(self) -> list[Array]:
        """Return the equilibria that IPOPT reaches from several guesses, nearest ones first."""
        mpc, state_count = self.mpc, len(self.mpc.states)
        offset = ca.SX.sym("offset", len(self.scale))
        point = self.default + self.scale * offset
        cost, _, violation = self._cost(point)
        weights = np.where(self.is_declared, _SETPOINT_WEIGHT, _TIE_BREAK_WEIGHT)
        # A short period makes the residual tiny, so scale each row by its gradient's norm.
        jacobian = np.nan_to_num(self._residual(self._probes[:, 0])[1].full(), posinf=0, neginf=0)
        row_sizes = abs(jacobian * self.scale).max(1)
        residual = self._residual(point)[0] / np.where(row_sizes > 0, row_sizes, 1)
        nlp = {"x": offset, "f": cost + ca.dot(weights, offset**2)}
        options = {"print_level": 0, "sb": "yes", "tol": 1e-10, "max_iter": 200}
        solver = ca.nlpsol(
            "equilibrium",
            "ipopt",
            nlp | {"g": ca.densify(ca.vertcat(residual, violation))},
            {"print_time": False, "show_eval_warnings": False, "calc_lam_p": False}
            | {"ipopt": options | {"bound_relax_factor": 0}},
        )
        low, high = (
            (np.r_[np.full(state_count, side * np.inf), limit] - self.default) / self.scale
            for side, limit in zip((-1, 1), get_bounds(mpc.outputs), strict=True)
        )
        constraint_low = np.r_[np.zeros(state_count), np.full(violation.numel(), -np.inf)]
        minima = []
        for guess in (self.default, *self._probes.T[:_GUESS_COUNT]):
            initial_offset = np.where(self.is_declared, 0, (guess - self.default) / self.scale)
            solution = (
                solver(x0=initial_offset, lbx=low, ubx=high, lbg=constraint_low, ubg=0)["x"]
                .full()
                .ravel()
            )
            if solver.stats()["success"]:
                guess = self.default + self.scale * np.where(self.is_declared, 0, solution)
                try:
                    minima.append(self.project(self._snap(guess, 1e-6)))
                except InputError:
                    continue
        return sorted(minima, key=lambda point: abs((point - self.default) / self.scale).max())

    def _snap(self, point: Array, tolerance: float) -> Array:
        """Remove rounding noise, which must not turn a set point of 0 into 1e-17."""
        for exact in (0, self.default):
            point = np.where(abs(point - exact) < tolerance * self.scale, exact, point)
        return point
