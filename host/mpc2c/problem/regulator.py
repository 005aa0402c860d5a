"""The MPC near its set point: the steady-state target, and the linear-quadratic regulator (LQR)."""

from typing import TYPE_CHECKING, NamedTuple

import casadi as ca
import numpy as np

from mpc2c.errors import InputError
from mpc2c.problem.probing import sample_probes
from mpc2c.signals import Array, get_bounds, get_half_widths

if TYPE_CHECKING:
    from mpc2c.problem.mpc import MPC, StageTerms

_DECLARED_WEIGHT, _STATE_WEIGHT, _CONTROL_WEIGHT = 1e4, 1e-4, 1e-9  # relative to the cost's
_NEGLIGIBLE_CORRECTION = 1e-6  # of the largest correction for the same residual
_TARGET_TOLERANCE = 2e-5  # of half a region
_MAX_TARGET_ITERATIONS = 24
_MAX_TARGET_OFFSET = 5e-3  # of half a region
_NEGLIGIBLE_CURVATURE = 1e-9  # of the cost's scale
_RICCATI_TOLERANCE = 1e-12
_MAX_RICCATI_ITERATIONS = 20_000


class LinearQuadraticModel(NamedTuple):
    """At the equilibrium. States and controls are divided by half their ranges."""

    state_matrix: Array
    input_matrix: Array
    hessian: Array
    """Of the stage cost, by the states and then the controls."""
    terminal_hessian: Array

    def iterate_riccati(self, max_iterations: int) -> tuple[Array, Array, bool]:
        """Return the Hessian of the cost to go, the gain K of u = K x, and if they converged."""
        transition, count = np.c_[self.state_matrix, self.input_matrix], len(self.state_matrix)
        value = self.terminal_hessian
        for iteration in range(max_iterations):
            q = self.hessian + transition.T @ value @ transition
            gain = -np.linalg.pinv(q[count:, count:], rcond=1e-12) @ q[count:, :count]
            closed_loop = np.vstack([np.eye(count), gain])
            previous, value = value, closed_loop.T @ (q + q.T) @ closed_loop / 2
            size = abs(value).max()
            is_converged = (
                iteration > count and abs(value - previous).max() <= _RICCATI_TOLERANCE * size
            )
            if is_converged or size > 1e100:
                break
        return value, gain, bool(is_converged)


def linearize_problem(mpc: MPC) -> LinearQuadraticModel:
    """Negative curvature is removed from the Hessians."""
    (x, u, _), count = mpc.make_symbols(), len(mpc.states)
    state, parameters = np.split(mpc.equilibrium.input, [count])
    stage, point = mpc.evaluate_stage(x, u, parameters), ca.vertcat(x, u)
    derivatives = [ca.jacobian(stage.next_state, point)]
    derivatives += [ca.hessian(cost, point)[0] for cost in (stage.cost, stage.terminal_cost)]
    values = ca.Function("derivatives", [x, u], derivatives)(state, mpc.equilibrium.output)
    scale = get_half_widths(mpc.states + mpc.outputs)
    jacobian, *hessians = (np.nan_to_num(value.full()) * scale for value in values)
    jacobian /= scale[:count, None]
    hessian, terminal = (_remove_negative_curvature(scale[:, None] * h) for h in hessians)
    a, b = np.hsplit(jacobian, [count])
    return LinearQuadraticModel(a, b, hessian, terminal[:count, :count])


def _remove_negative_curvature(hessian: Array) -> Array:
    values, vectors = np.linalg.eigh(hessian)
    is_negative = values < -1e-9 * abs(values).max()
    return hessian - vectors * (values * is_negative) @ vectors.T


def _compute_state_curvature(mpc: MPC) -> Array:
    """Return the Hessian of the cost per step, by the plant's scaled states."""
    model, count = linearize_problem(mpc), mpc.plant_state_count
    return model.hessian[:count, :count] + model.terminal_hessian[:count, :count] / mpc.horizon


def build_target_function(mpc: MPC) -> ca.Function:
    """Return p -> (x, u), the steady state that is nearest to the set point or the references.

    The distance is that of the cost's Hessian. States with a declared set point have priority, and
    the controls are free. The method is a fixed number of Newton steps with a constant Jacobian,
    so the result is an explicit expression that the controller can evaluate.
    """
    count, (_, _, p), equilibrium = mpc.plant_state_count, mpc.make_symbols(), mpc.equilibrium
    nominal, constants = equilibrium.input[len(mpc.states) :], list(mpc.constants.values())
    center = np.r_[equilibrium.input[:count], equilibrium.output]
    scale, point = get_half_widths(mpc.states[:count] + mpc.outputs), ca.SX.sym("z", len(center))
    change = mpc.plant_dynamics(point[:count], point[count:], p, constants)
    # A state that nothing depends on may drift, as the angle of a speed loop does.
    rows = np.flatnonzero(~mpc.ignored_mask[:count]).tolist()
    residual = (change - mpc.plant.discrete * point[:count])[rows, 0]
    jacobian = ca.Function("jacobian", [point, p], [ca.jacobian(residual, point)])(center, nominal)
    jacobian = np.nan_to_num(jacobian.full()) * scale
    row_sizes = abs(jacobian).max(1, initial=1e-300)

    curvature = _compute_state_curvature(mpc)
    weights = _CONTROL_WEIGHT * np.eye(len(center))
    weights[:count, :count] = curvature / abs(curvature).max(initial=1e-300) + np.diag(
        np.where(mpc.declared_mask[:count], _DECLARED_WEIGHT, _STATE_WEIGHT)
    )
    root = np.linalg.inv(np.linalg.cholesky(weights)).T
    inverse = root @ np.linalg.pinv(jacobian / row_sizes[:, None] @ root, rcond=1e-12)
    inverse *= abs(inverse) > _NEGLIGIBLE_CORRECTION * abs(inverse).max(0)
    correction = ca.sparsify(ca.DM(scale[:, None] * inverse / row_sizes)) @ residual
    compute_correction = ca.Function("correction", [point, p], [ca.densify(correction)])

    target, probes = ca.SX(center), sample_probes(mpc)[2]
    for state, reference in mpc.reference_indices.items():
        target[state] += p[reference - len(mpc.states)] - equilibrium.input[reference]
    for _ in range(_MAX_TARGET_ITERATIONS):
        step = compute_correction(target, p)
        sizes = abs(ca.Function("step", [p], [step])(probes).full()) / scale[:, None]
        if sizes.max() < _TARGET_TOLERANCE:
            state = ca.vertcat(target[:count], *[target[count:]] * mpc.history.depth)
            return ca.Function("target", [p], [state, target[count:]], {"cse": True})
        target -= step
    raise InputError(
        "no steady state is found near the set point for some values of "
        f"{', '.join(mpc.parameters)}: narrow their `region`"
    )


def _sample_targets(mpc: MPC) -> tuple[Array, Array, Array]:
    """Return the target (x, u, p) at corners and probes of the parameters, a column for each."""
    probes = sample_probes(mpc)[2]
    low, high = (bound[len(mpc.states) :, None] for bound in get_bounds(mpc.inputs))
    p = np.c_[np.where(2 * probes > low + high, high, low), probes]
    x, u = mpc.target_function(p)
    return x.full(), u.full(), p


def _measure_cost_offsets(mpc: MPC, *points: Array) -> Array:
    """Return each plant state's scaled distance from the cost's minimum, by a Newton step.

    `points` are (x, u, p), with a column for each.
    """
    symbols, count = mpc.make_symbols(), mpc.plant_state_count
    stage = mpc.evaluate_stage(*symbols)
    gradient = ca.gradient(stage.cost + stage.terminal_cost / mpc.horizon, symbols[0])
    gradients = ca.Function("gradient", list(symbols), [gradient])(*points).full()[:count]
    curvatures = np.diag(_compute_state_curvature(mpc)) + _NEGLIGIBLE_CURVATURE * mpc.cost_scale
    return np.asarray(gradients * (get_half_widths(mpc.states[:count]) / curvatures)[:, None])


def require_declared_references(mpc: MPC) -> None:
    """Raise if a parameter moves the cost's minimum, and the target does not follow it."""
    for index in sorted(set(mpc.supplied_indices) - set(mpc.reference_indices.values())):
        x, u, p = _sample_targets(mpc)
        nominal = p.copy()
        nominal[index - len(mpc.states)] = mpc.equilibrium.input[index]
        shifts = _measure_cost_offsets(mpc, x, u, p) - _measure_cost_offsets(mpc, x, u, nominal)
        if abs(shifts).max() > _MAX_TARGET_OFFSET:
            name, state = mpc.inputs[index].name, mpc.states[abs(shifts).max(1).argmax()].name
            raise InputError(
                f"{name!r} moves the minimum of `cost` in {state!r}, but with a Disturbance or "
                'terminal_cost="lqr" the set point follows only declared references: give '
                f"{name!r} tracks={state!r}, and state it in that state's unit"
            )


def get_held_mask(mpc: MPC) -> Array:
    """Return True for each of the plant's states that no disturbance may move from its set point.

    These are the declared and tracked states, or if there are none, all that the cost weights.
    """
    if (is_declared := mpc.declared_mask[: mpc.plant_state_count]).any():
        return is_declared
    return np.diag(_compute_state_curvature(mpc)) > _NEGLIGIBLE_CURVATURE * mpc.cost_scale


def require_offset_free_targets(mpc: MPC) -> None:
    """Raise unless each target is feasible, and has the held states at their set point."""
    (x, u, p), count = _sample_targets(mpc), mpc.plant_state_count
    narrow = f"narrow the `region` of {' or '.join(mpc.parameters)}"

    def find_worst(excess: Array) -> tuple[int, int, str]:
        row, column = divmod(int(excess.argmax()), excess.shape[1])
        values = zip(mpc.parameters, p[:, column], strict=True)
        return row, column, ", ".join(f"{name} = {value:.4g}" for name, value in values)

    if (is_declared := mpc.declared_mask[:count]).any():
        expected = np.tile(mpc.equilibrium.input[:count, None], x.shape[1])
        for state, index in mpc.reference_indices.items():
            expected[state] += p[index - len(mpc.states)] - mpc.equilibrium.input[index]
        offsets = (x[:count] - expected) * (is_declared / get_half_widths(mpc.states[:count]))[
            :, None
        ]
        cause = "no input holds it at its set point"
        remedy = (
            "give a `setpoint` or `tracks` only to the states that the inputs can hold together"
        )
    else:
        offsets, cause = _measure_cost_offsets(mpc, x, u, p), "that is not the minimum of `cost`"
        remedy = "name the states to hold, with their values, in `setpoint`"
    if abs(offsets).max() > _MAX_TARGET_OFFSET:
        row, column, location = find_worst(abs(offsets))
        raise InputError(
            f"at {location}, {mpc.states[row].name!r} would rest at {x[row, column]:.4g}, and "
            f"{cause}: {remedy}"
        )

    low, high = (bound[:, None] for bound in get_bounds(mpc.outputs))
    if (excess := np.maximum(low - u, u - high) / (high - low)).max() > _TARGET_TOLERANCE:
        row, column, location = find_worst(excess)
        raise InputError(
            f"at {location}, the set point requires {mpc.outputs[row].name} = "
            f"{u[row, column]:.4g}, beyond its limits: {narrow}, or widen `limits`"
        )
    constraints = np.vstack(
        [g.full().reshape(-1, x.shape[1]) for g in mpc.evaluate_stage(x, u, p)[3:]]
    )
    if (excess := constraints / mpc.constraint_ranges[:, None]).max(initial=0) > _TARGET_TOLERANCE:
        row, _, location = find_worst(excess)
        raise InputError(
            f"at {location}, the set point violates the constraint {mpc.constraint_names[row]!r}: "
            f"{narrow}, or relax the constraint"
        )


def _evaluate_symbolic_stage(mpc: MPC) -> tuple[list[ca.SX], StageTerms]:
    arguments = [*mpc.make_symbols(), ca.SX.sym("c", len(mpc.constants))]
    return arguments, mpc.evaluate_stage(*arguments)


def center_costs(mpc: MPC) -> tuple[list[ca.SX], StageTerms]:
    """Return (x, u, p, c), and the stage with each cost less its tangent plane at the target.

    The target is then stationary, so the MPC does not trade an offset for a smaller holding input.
    A quadratic cost becomes the same function of the distance from the target.
    """
    arguments, stage = _evaluate_symbolic_stage(mpc)
    point, target = ca.vertcat(*arguments[:2]), ca.vertcat(*mpc.target_function(arguments[2]))

    def subtract_tangent(cost: ca.SX) -> ca.SX:
        value, gradient = ca.substitute([cost, ca.gradient(cost, point)], [point], [target])
        return cost - value - ca.dot(gradient, point - target)

    return arguments, stage._replace(
        cost=subtract_tangent(stage.cost), terminal_cost=subtract_tangent(stage.terminal_cost)
    )


def add_lqr_terminal_cost(mpc: MPC) -> tuple[list[ca.SX], StageTerms]:
    """Return (x, u, p, c), and the stage with the LQR's cost to go about the target added.

    The linear term is the steady-state costate, which is nonzero if holding the target has a cost.
    """
    model, count = linearize_problem(mpc), len(mpc.states)
    value, _, is_converged = model.iterate_riccati(_MAX_RICCATI_ITERATIONS)
    if not is_converged or not value.any():
        raise InputError(
            'terminal_cost="lqr" has no solution at the set point: `cost` must be quadratic there, '
            "and the inputs must be able to stabilize each state that it weights"
        )
    arguments, stage = _evaluate_symbolic_stage(mpc)
    (x, u, p, _), scale = arguments, get_half_widths(mpc.states + mpc.outputs)
    target = ca.vertcat(*mpc.target_function(p))
    errors, cost = x - target[:count], 0
    for i, state in enumerate(mpc.states):
        if state.periodic:  # With the sine's square, this is 2 (1 - cos), which has one minimum.
            cost += value[i, i] / 2 * ((1 - ca.cos(errors[i])) / scale[i]) ** 2
            errors[i] = ca.sin(errors[i])
    errors /= scale[:count]
    gradient = ca.substitute(ca.gradient(stage.cost, ca.vertcat(x, u)), ca.vertcat(x, u), target)
    stationarity = np.r_[np.eye(count) - model.state_matrix.T, -model.input_matrix.T]
    inverse = np.linalg.pinv(stationarity, rcond=1e-10) * ~mpc.ignored_mask[:, None]
    cost += ca.dot(ca.sparsify(ca.DM(inverse * scale)) @ gradient, errors)
    cost += ca.bilin(ca.sparsify(ca.DM(value / 2)), errors, errors)
    return arguments, stage._replace(terminal_cost=stage.terminal_cost + cost)
