"""One iteration of DDP as CasADi expressions: backward pass, line search and multiplier update."""

from collections.abc import Mapping
from dataclasses import dataclass

import casadi as ca
import numpy as np

from mpc2c.problem.mpc import MPC
from mpc2c.problem.tracing import stack_column
from mpc2c.signals import get_bounds, get_half_widths
from mpc2c.solve.simd import SimdProcedure, SimdProgram, emit_if_any, emit_loop
from mpc2c.solve.solutions import Status

_PIVOT_REGULARIZATION = 1e-10
_MAX_BOX_QP_ITERATIONS = 3


@dataclass(frozen=True)
class DdpConfig:
    """Step norms are fractions of a control's half range, violations of a constraint's range."""

    step_tolerance: float = 1e-5
    constraint_tolerance: float = 1e-7
    step_sizes: tuple[float, ...] = (1.0, 0.4, 0.1, 0.02, 0.002)
    armijo_factor: float = 1e-2
    min_damping: float = 1e-3
    max_damping: float = 1e6
    damping_increase: float = 8
    damping_decrease: float = 4
    undamped_step_norm: float = 1e-3  # a full step below this resets the damping to zero
    multiplier_update_step_norm: float = 1e-2  # a full step below this updates the multipliers
    initial_penalty: float = 1e3
    max_penalty: float = 1e7
    penalty_increase: float = 10
    violation_decrease: float = 0.1  # the penalty grows unless the violation falls by this factor
    gain_penalty: float = 1e6  # makes feedback gains respect the active path constraints


DDP_CONFIG = DdpConfig()

_BACKWARD_INPUTS = (
    *("parameters", "states", "controls", "multipliers", "terminal_multipliers"),
    *("penalty", "damping"),
)
_TRIAL_FIELDS = (  # a forward pass writes each as trial_{name}
    *("states", "controls", "next_multipliers", "next_terminal_multipliers"),
    *("merit", "violation", "defect_count"),
)
_ITERATION_SCALARS = ("previous_violation", "is_first", "is_done", "status")
_TEMPORARY_SCALARS = (
    *("step_norm", "expected_change", "min_pivot", "step_size", "accepted_size"),
    *("is_searching", "is_accepted"),
)


def compile_ddp(mpc: MPC) -> list[SimdProcedure]:
    """Return two procedures: one iteration, and a backward pass that stores its results."""
    builder = _IterationBuilder(mpc)
    backward_pass = builder.emit_backward_pass()
    iteration = backward_pass + builder.emit_line_search() + builder.emit_updates()
    fields = dict.fromkeys(
        [*_BACKWARD_INPUTS, *_TRIAL_FIELDS, "initial_state", *_ITERATION_SCALARS]
    )
    return builder.program.compile(
        {
            "iterate": (list(fields), iteration),
            "linearize": ([*_BACKWARD_INPUTS, "costates", "gradients", "gains"], backward_pass),
        }
    )


def _get_field_shapes(mpc: MPC) -> dict[str, tuple[int, ...]]:
    n, m, horizon = len(mpc.states), len(mpc.outputs), mpc.horizon
    scalars = "penalty", "damping", "merit", "violation", "defect_count"
    shapes: dict[str, tuple[int, ...]] = {
        **dict.fromkeys([*scalars, *_ITERATION_SCALARS, *_TEMPORARY_SCALARS], ()),
        **dict.fromkeys(["controls", "steps", "gradients"], (horizon, m)),
        "initial_state": (n,),
        "parameters": (len(mpc.parameters),),
        "states": (horizon + 1, n),
        "costates": (horizon, n),
        "gains": (horizon, n * m),
        "carry": (n + n * (n + 1) // 2 + 3,),
    }
    for prefix in ("", "next_"):
        shapes[f"{prefix}multipliers"] = horizon, len(mpc.constraint_names)
        shapes[f"{prefix}terminal_multipliers"] = (len(mpc.terminal_constraint_names),)
    return shapes | {f"trial_{name}": shapes[name] for name in _TRIAL_FIELDS}


class _IterationBuilder:
    """Emits the statements of an iteration. Flags select the lanes that a statement changes."""

    def __init__(self, mpc: MPC) -> None:
        shapes = _get_field_shapes(mpc)
        self.mpc, self.stage, self.program = mpc, _StageModel(mpc), SimdProgram(shapes)
        self.scalars = {name: ca.SX.sym(name) for name, shape in shapes.items() if not shape}
        self.scalars["penalty"] = self.stage.penalty
        self._forward_pass = self._emit_forward_pass()
        self._accept_trial = self.program.emit_masked_copy(
            "is_accepted", {name: f"trial_{name}" for name in _TRIAL_FIELDS}
        )

    def emit_backward_pass(self) -> str:
        """Emit the Riccati recursion of the value function V and the stage's Q-function.

        The metrics are the step's max norm, the expected change of merit and the smallest pivot.
        `states` may have defects with respect to the dynamics.
        """
        mpc, stage, n = self.mpc, self.stage, len(self.mpc.states)
        (low, high), u_scale = get_bounds(mpc.outputs), get_half_widths(mpc.outputs)
        v_x, v_xx = ca.SX.sym("v_x", n), ca.SX.sym("v_xx", ca.Sparsity.upper(n))
        metrics, damping = ca.SX.sym("metrics", 3), self.scalars["damping"]
        xu, scale = ca.vertcat(stage.x, stage.u), ca.diag(ca.DM(np.r_[np.ones(n), u_scale]))

        penalty_hessian, penalty_gradient = ca.hessian(stage.state_penalty, stage.x_next)
        value_hessian = ca.triu2symm(v_xx) + penalty_hessian
        costate = v_x + penalty_gradient + value_hessian @ (stage.dynamics - stage.x_next)
        adjoint = ca.SX.sym("adjoint", n)  # stands for `costate`, which must not be differentiated
        hamiltonian = stage.cost + stage.control_penalty + ca.dot(adjoint, stage.dynamics)
        hessian, gradient = ca.substitute(list(ca.hessian(hamiltonian, xu)), [adjoint], [costate])
        jacobian = ca.jacobian(stage.dynamics, xu)
        hessian = ca.triu2symm(ca.triu(hessian + jacobian.T @ (value_hessian @ jacobian)))
        hessian, gradient = scale @ hessian @ scale, scale @ gradient

        q_xx, q_ux, q_uu = hessian[:n, :n], hessian[n:, :n], hessian[n:, n:]
        q_x, q_u = gradient[:n], gradient[n:]
        step_bounds = (low - stage.u) / u_scale, (high - stage.u) / u_scale
        damped_q_uu = q_uu + damping * ca.SX.eye(len(u_scale))
        step, gain, min_pivot = _solve_box_qp(damped_q_uu, q_u, q_ux, *step_bounds)
        new_v_x = q_x + gain.T @ (q_uu @ step + q_u) + q_ux.T @ step
        new_v_xx = ca.densify(q_xx + gain.T @ (q_uu @ gain + q_ux) + q_ux.T @ gain)
        new_metrics = ca.vertcat(
            ca.fmax(metrics[0], _compute_max_norm(step)),
            metrics[1] + ca.dot(step, q_u + 0.5 * q_uu @ step),
            ca.fmin(metrics[2], min_pivot),
        )

        def pack_carry(v_x: ca.SX, v_xx: ca.SX, metrics: ca.SX) -> ca.SX:
            return ca.vertcat(v_x, *ca.triu(ca.densify(v_xx)).nonzeros(), metrics)

        terminal_hessian, terminal_gradient = ca.hessian(stage.terminal_merit, stage.x)
        terminal = self._emit_assignment(
            {"carry": pack_carry(terminal_gradient, terminal_hessian, ca.SX([0, 0, 1]))},
            {f"states[{mpc.horizon}]": stage.x, "terminal_multipliers": stage.terminal_multipliers},
        )
        carry = pack_carry(v_x, v_xx, metrics)
        recursion = self._emit_assignment(
            {
                "carry": pack_carry(new_v_x, new_v_xx, new_metrics),
                "steps[k]": step * u_scale,
                "gains[k]": ca.vec(ca.diag(ca.DM(u_scale)) @ gain),
                "costates[k]": costate,
                "gradients[k]": q_u / u_scale,
            },
            {
                "carry": carry,
                "states[k]": stage.x,
                "states[k + 1]": stage.x_next,
                "controls[k]": stage.u,
                "multipliers[k]": stage.multipliers,
            },
        )
        summary = self._emit_assignment(
            {"step_norm": metrics[0], "expected_change": metrics[1], "min_pivot": metrics[2]},
            {"carry": carry},
        )
        return terminal + emit_loop(range(mpc.horizon)[::-1], recursion) + summary

    def emit_line_search(self) -> str:
        """Backtrack until the merit meets the Armijo condition, and set `accepted_size`, or 0.

        In the first iteration, the reference merit is that of the guess, tracked from the true
        initial state. That rollout replaces the guess if no step is accepted.
        """
        s, assign = self.scalars, self._emit_assignment
        trial_merit, expected_change = s["trial_merit"], s["expected_change"]
        reference = ca.if_else(trial_merit < np.inf, trial_merit, np.inf)
        measure_guess = assign({"merit": ca.if_else(s["is_first"], reference, s["merit"])})
        decrease = ca.if_else(expected_change > 0, 0, expected_change)
        required_change = DDP_CONFIG.armijo_factor * s["step_size"] * decrease
        rounding_error = 1e-13 * (ca.fabs(s["merit"]) + 1)
        is_lower = trial_merit < s["merit"] + required_change + rounding_error
        is_accepted = s["is_searching"] * is_lower
        test_trial = assign(
            {
                "is_accepted": is_accepted,
                "is_searching": s["is_searching"] - is_accepted,
                "accepted_size": s["accepted_size"] + is_accepted * s["step_size"],
            }
        )
        statements = [
            assign({"step_size": 0, "accepted_size": 0, "is_searching": 1}),
            emit_if_any("is_first", self._forward_pass, measure_guess),
        ]
        for step_size in DDP_CONFIG.step_sizes:
            trial = assign({"step_size": step_size}), self._forward_pass, test_trial
            statements.append(emit_if_any("is_searching", *trial, self._accept_trial))
        statements += [
            assign({"step_size": 0, "is_accepted": s["is_first"] * s["is_searching"]}),
            emit_if_any("is_accepted", self._forward_pass, self._accept_trial),
        ]
        return "".join(statements)

    def emit_updates(self) -> str:
        """Set the status and the damping. Where due, take an outer augmented Lagrangian step."""
        config, s = DDP_CONFIG, self.scalars
        damping, step_norm, violation = s["damping"], s["step_norm"], s["violation"]
        is_full_step = s["accepted_size"] == 1
        has_failed = s["accepted_size"] < config.step_sizes[-2]
        increased = ca.fmax(config.damping_increase * damping, config.min_damping)
        stays_damped = (damping > config.min_damping) * (step_norm > config.undamped_step_norm)
        decreased = ca.if_else(stays_damped, damping / config.damping_decrease, 0)
        next_damping = ca.if_else(
            has_failed, increased, ca.if_else(is_full_step, decreased, damping)
        )

        # An undamped step on a positive semidefinite Hessian is needed to certify a minimum.
        is_exact = (damping == 0) * (s["min_pivot"] > -_PIVOT_REGULARIZATION)
        # A small first step implies convergence only if the guess satisfied the dynamics.
        is_exact *= 1 - s["is_first"] * (s["defect_count"] > 0)
        is_feasible = violation < config.constraint_tolerance
        is_solved = is_exact * is_full_step * (step_norm < config.step_tolerance) * is_feasible
        status = ca.if_else(is_solved, Status.SOLVED.value, Status.NOT_CONVERGED.value)
        status = ca.if_else(ca.fabs(s["merit"]) < np.inf, status, Status.NOT_FINITE.value)

        is_due = (1 - is_feasible) * is_full_step * (step_norm < config.multiplier_update_step_norm)
        is_slow = violation > config.violation_decrease * s["previous_violation"]
        penalty = s["penalty"] * ca.if_else(is_due * is_slow, config.penalty_increase, 1)
        update = self._emit_assignment(
            {
                "status": status,
                "is_done": ca.logic_or(
                    status != Status.NOT_CONVERGED.value, next_damping > config.max_damping
                ),
                "is_first": 0,
                "damping": next_damping,
                "penalty": ca.fmin(penalty, config.max_penalty),
                "previous_violation": ca.if_else(is_due, violation, s["previous_violation"]),
                "is_accepted": is_due,
                "step_size": 0,
            }
        )
        update_multipliers = self.program.emit_masked_copy(
            "is_accepted",
            {name: f"next_{name}" for name in ("multipliers", "terminal_multipliers")},
        )
        return update + emit_if_any(
            "is_accepted", update_multipliers, self._forward_pass, self._accept_trial
        )

    def _emit_forward_pass(self) -> str:
        """Emit the trial rollout under u = clip(control + step_size * step + gain (x - state)).

        `trial_defect_count` counts the states that differ from the nominal ones.
        """
        mpc, stage, s = self.mpc, self.stage, self.scalars
        n, m, x = len(mpc.states), len(mpc.outputs), stage.x
        x_nominal, u_nominal = ca.SX.sym("x_nominal", n), ca.SX.sym("u_nominal", m)
        step, gain = ca.SX.sym("step", m), ca.SX.sym("gain", m, n)
        low, high = get_bounds(mpc.outputs)
        u = ca.fmin(ca.fmax(u_nominal + s["step_size"] * step + gain @ (x - x_nominal), low), high)
        tolerance = DDP_CONFIG.step_tolerance * get_half_widths(mpc.states)
        defect_count = s["trial_defect_count"] + n - ca.sum1(ca.fabs(x - x_nominal) < tolerance)
        initial = self._emit_assignment(
            {"trial_states[0]": x, "trial_merit": 0, "trial_violation": 0, "trial_defect_count": 0},
            {"initial_state": x},
        )
        merit = s["trial_merit"] + stage.cost + stage.control_penalty + stage.state_penalty
        outputs = {
            "trial_states[k + 1]": stage.dynamics,
            "trial_controls[k]": stage.u,
            "trial_next_multipliers[k]": stage.next_multipliers,
            "trial_merit": merit,
            "trial_violation": ca.fmax(s["trial_violation"], stage.violation),
            "trial_defect_count": defect_count,
        }
        expressions = ca.substitute(list(outputs.values()), [stage.x_next], [stage.dynamics])
        recursion = self._emit_assignment(
            dict(zip(outputs, ca.substitute(expressions, [stage.u], [u]), strict=True)),
            {
                "trial_states[k]": x,
                "states[k]": x_nominal,
                "controls[k]": u_nominal,
                "multipliers[k]": stage.multipliers,
                "steps[k]": step,
                "gains[k]": ca.vec(gain),
            },
        )
        terminal = self._emit_assignment(
            {
                "trial_next_terminal_multipliers": stage.next_terminal_multipliers,
                "trial_merit": s["trial_merit"] + stage.terminal_merit,
                "trial_violation": ca.fmax(s["trial_violation"], stage.terminal_violation),
                "trial_defect_count": defect_count,
            },
            {
                f"trial_states[{mpc.horizon}]": x,
                f"states[{mpc.horizon}]": x_nominal,
                "terminal_multipliers": stage.terminal_multipliers,
            },
        )
        return initial + emit_loop(range(mpc.horizon), recursion) + terminal

    def _emit_assignment(
        self, outputs: Mapping[str, ca.SX | float], inputs: Mapping[str, ca.SX] | None = None
    ) -> str:
        """The `outputs` may depend on `inputs`, the parameters and any scalar field."""
        expressions = {field: ca.SX(output) for field, output in outputs.items()}
        used = {symbol.element_hash() for symbol in ca.symvar(ca.veccat(*expressions.values()))}
        scalars = {name: s for name, s in self.scalars.items() if s.element_hash() in used}
        return self.program.emit_assignment(
            {"parameters": self.stage.p, **scalars, **(inputs or {})}, expressions
        )


class _StageModel:
    """Symbols and scaled expressions of one stage.

    State constraints apply to `x_next`, and the terminal terms to `x`.
    """

    def __init__(self, mpc: MPC) -> None:
        self.x, self.u, self.p = mpc.make_symbols()
        self.x_next = mpc.make_symbols()[0]
        self.multipliers = ca.SX.sym("multipliers", len(mpc.constraint_names))
        self.penalty = ca.SX.sym("penalty")
        stage = mpc.evaluate_stage(self.x, self.u, self.p)
        next_stage = mpc.evaluate_stage(self.x_next, self.u, self.p)
        self.dynamics = stage.next_state
        self.cost = stage.cost / mpc.cost_scale
        g = stack_column([stage.input_constraints, next_stage.state_constraints]) / ca.DM(
            mpc.constraint_ranges
        )
        terms, self.next_multipliers, self.violation = self._augment(g, self.multipliers, 0)
        control_constraint_count = stage.input_constraints.numel()
        self.control_penalty = sum(terms[:control_constraint_count], ca.SX(0))
        self.state_penalty = sum(terms[control_constraint_count:], ca.SX(0))

        self.terminal_multipliers = ca.SX.sym("multipliers", len(mpc.terminal_constraint_names))
        g = mpc.evaluate_terminal_constraints(self.x, self.p) / mpc.terminal_constraint_ranges
        terms, self.next_terminal_multipliers, self.terminal_violation = self._augment(
            g, self.terminal_multipliers, mpc.terminal_equality_count
        )
        self.terminal_merit = sum(terms, stage.terminal_cost / mpc.cost_scale)

    def _augment(
        self, constraints: ca.SX, multipliers: ca.SX, equality_count: int
    ) -> tuple[list[ca.SX], ca.SX, ca.SX]:
        """Return each constraint's augmented Lagrangian term, the next multipliers and the largest
        violation. The first `equality_count` constraints are equalities."""
        shifted = multipliers + self.penalty * constraints
        is_active = stack_column(
            [1 if row < equality_count else shifted[row] > 0 for row in range(shifted.numel())]
        )
        next_multipliers = ca.if_else(is_active, shifted, 0)
        terms = (is_active * shifted**2 - multipliers**2) / (2 * self.penalty)
        violation = _compute_max_norm(next_multipliers - multipliers) / self.penalty
        return ca.vertsplit(terms), next_multipliers, violation


def _solve_box_qp(
    hessian: ca.SX, gradient: ca.SX, cross_hessian: ca.SX, low: ca.SX, high: ca.SX
) -> tuple[ca.SX, ca.SX, ca.SX]:
    """Minimize a quadratic over [`low`, `high`] by projected Newton steps.

    Return the minimizer, its feedback gain and the smallest pivot.
    """

    def get_free_mask(step: ca.SX) -> tuple[ca.SX, ca.SX]:
        residual = gradient + hessian @ step
        return 1 - (step <= low) * (residual > 0) - (step >= high) * (residual < 0), residual

    step = ca.SX.zeros(gradient.numel())
    is_free, residual = get_free_mask(step)
    for _ in range(min(gradient.numel(), _MAX_BOX_QP_ITERATIONS)):
        correction, min_pivot = _solve_free_subspace(hessian, is_free, -residual)
        step = ca.fmin(ca.fmax(step + correction, low), high)
        is_free, residual = get_free_mask(step)
    return step, _solve_free_subspace(hessian, is_free, -cross_hessian)[0], min_pivot


def _solve_free_subspace(hessian: ca.SX, is_free: ca.SX, rhs: ca.SX) -> tuple[ca.SX, ca.SX]:
    """Solve for the free controls by Gauss-Jordan elimination with absolute pivots.

    Return the solution and the smallest signed pivot.
    """
    size = is_free.numel()
    masked_hessian = hessian * (is_free @ is_free.T) + ca.diag(1 - is_free)
    rows, min_pivot = ca.horzcat(masked_hessian, ca.diag(is_free) @ rhs), ca.SX(np.inf)
    for i in range(size):
        min_pivot = ca.fmin(min_pivot, rows[i, i])
        rows[i, :] = rows[i, :] * (1 / (ca.fabs(rows[i, i]) + _PIVOT_REGULARIZATION))
        for j in set(range(size)) - {i}:
            rows[j, :] = rows[j, :] - rows[j, i] * rows[i, :]
    return rows[:, size:], min_pivot


def _compute_max_norm(vector: ca.SX) -> ca.SX:
    return ca.mmax(ca.vertcat(0, ca.fabs(vector)))
