"""Local solvers of a `KktSystem`: a batched active-set Newton method, and IPOPT refined by it."""

from dataclasses import dataclass

import casadi as ca
import numpy as np

from mpc2c.signals import Array
from mpc2c.solve.kkt import KktPoints, KktSystem, KktTerms
from mpc2c.solve.solutions import Status


@dataclass(frozen=True)
class NewtonConfig:
    """All values are in scaled units."""

    max_iterations: int = 40
    tolerance: float = 1e-10  # of the KKT residual
    coarse_tolerance: float = 1e-7  # of the previous iterate, or of an unrefined IPOPT result
    rounding_tolerance: float = 1e-14
    linear_convergence_rates: tuple[float, float] = (1e-2, 0.5)
    divergence_threshold: float = 1e12
    primal_regularization: float = 1e-12
    dual_regularization: float = 1e-13  # makes dependent constraints share their multiplier
    max_refinement_step: float = 0.05  # relative to 1 + max|x|
    feasibility_tolerance: float = 1e-7
    feasibility_regularization: float = 1e-8


_CONFIG = NewtonConfig()
_IPOPT_OPTIONS = {
    "print_time": False,
    "show_eval_warnings": False,
    "calc_lam_p": False,
    "detect_simple_bounds": True,  # keeps the argument of log(x) and the like inside its domain
    "ipopt.print_level": 0,
    "ipopt.sb": "yes",
    "ipopt.tol": 1e-9,
    "ipopt.max_iter": 200,
    "ipopt.bound_relax_factor": 0,
    "ipopt.diverging_iterates_tol": 1e10,
    "ipopt.warm_start_init_point": "no",
}
_IPOPT_STATUSES = {
    "Solve_Succeeded": Status.SOLVED,
    "Solved_To_Acceptable_Level": Status.SOLVED,
    "Infeasible_Problem_Detected": Status.INFEASIBLE,
    "Invalid_Number_Detected": Status.NOT_FINITE,
}
_IPOPT_EQUALITY_SLACK = 1e-9


def solve_newton(
    kkt: KktSystem,
    initial_points: KktPoints,
    regularization: Array | float = _CONFIG.primal_regularization,
    *,
    require_minimum: Array | bool = False,
    single_exchange: bool = False,
) -> tuple[KktPoints, Array]:
    """Run the active-set Newton method from near a solution. Return (points, is_converged).

    `regularization` is added to the Hessian's diagonal, so x does not move along a null direction.
    With `require_minimum` a saddle point counts as not converged. `single_exchange` changes one
    active constraint per iteration, which is slower but far less likely to cycle.
    """
    points, is_converged = initial_points.copy(), np.zeros(len(initial_points), bool)
    needs_minimum = np.broadcast_to(require_minimum, len(points))
    with np.errstate(all="ignore"):
        for chunk in kkt.split_batch(len(points)):
            is_converged[chunk] = _solve_chunk(
                kkt, points[chunk], regularization, needs_minimum[chunk], single_exchange
            )
    return points, is_converged


def refine_points(kkt: KktSystem, points: KktPoints) -> Array:
    """Make complementarity exact, which an interior-point solver only approximates, in place.

    Return which points were refined: those where Newton's method converged close by.
    """
    refined, is_refined = solve_newton(kkt, points)
    with np.errstate(all="ignore"):
        max_step = _CONFIG.max_refinement_step * (1 + np.abs(points.x).max(axis=1))
        is_refined &= np.abs(refined.x - points.x).max(axis=1) < max_step
    points[is_refined] = refined[is_refined]
    return is_refined


def _compute_residual(kkt: KktSystem, points: KktPoints, terms: KktTerms) -> Array:
    """Return the largest violation of a KKT condition, relative to the magnitude of its terms."""
    primal = terms.constraints / (1 + terms.constraint_magnitude)
    complementarity = np.where(kkt.is_equality, primal, np.maximum(primal, -points.multipliers))
    stationarity = terms.lagrangian_gradient / (1 + terms.gradient_magnitude)
    return np.abs(np.hstack([stationarity, complementarity])).max(axis=1)


def _solve_chunk(
    kkt: KktSystem,
    points: KktPoints,
    regularization: Array | float,
    needs_minimum: Array,
    single_exchange: bool,
) -> Array:
    config, (min_rate, max_rate) = _CONFIG, _CONFIG.linear_convergence_rates
    is_converged, rows = np.zeros(len(points), bool), np.arange(len(points))
    previous = np.full(len(points), np.inf)
    for iteration in range(config.max_iterations + 1):
        current, is_last = points[rows], iteration == config.max_iterations
        terms = kkt.evaluate(current)
        residual = _compute_residual(kkt, current, terms)
        is_active = kkt.get_active_mask(current, terms)
        magnitude = np.abs(np.hstack([current.x, current.multipliers])).max(axis=1)
        is_valid = terms.is_finite & (magnitude < config.divergence_threshold)
        # At a singular Hessian convergence is linear, so continue while the residual still falls.
        is_linear = (
            (residual > min_rate * previous) & (residual < max_rate * previous) & (not is_last)
        )
        is_final = (previous < config.coarse_tolerance) | (residual < config.rounding_tolerance)
        is_final &= (iteration > 0) & ~is_linear
        is_done = is_valid & (residual < config.tolerance) & (is_final | (residual == 0))
        is_converged[rows[is_done]] = True
        if (tested := is_done & needs_minimum[rows]).any():
            is_converged[rows[tested]] = kkt.is_convex(terms[tested], is_active[tested])
        pending = is_valid & ~is_done
        rows, previous = rows[pending], residual[pending]
        if not len(rows) or is_last:
            break
        if single_exchange:
            is_active = kkt.is_equality | (current.multipliers != 0)
            if iteration > 0 and kkt.constraint_count:
                _exchange_one_constraint(kkt, current, terms, is_active)
        points[rows] = _take_newton_step(
            kkt, current[pending], terms[pending], is_active[pending], regularization
        )
    clipped = np.where(kkt.is_equality, points.multipliers, np.maximum(points.multipliers, 0))
    points.multipliers[is_converged] = clipped[is_converged]
    return is_converged


def _exchange_one_constraint(
    kkt: KktSystem, points: KktPoints, terms: KktTerms, is_active: Array
) -> None:
    """In `is_active`, drop the most negative multiplier, or else add the largest violation."""
    dual_violation = np.where(kkt.is_equality, 0, -points.multipliers)
    primal_violation = np.where(is_active, 0, terms.constraints)
    has_negative = dual_violation.max(axis=1, keepdims=True) > 0
    violation = np.where(has_negative, dual_violation, primal_violation)
    is_active[np.arange(len(points)), violation.argmax(axis=1)] ^= violation.max(axis=1) > 0


def _take_newton_step(
    kkt: KktSystem, points: KktPoints, terms: KktTerms, is_active: Array, shift: Array | float
) -> KktPoints:
    """Treat the active constraints as equalities, and set the other multipliers to zero."""
    inactive_multipliers = np.where(is_active, 0, points.multipliers)
    inactive_terms = terms.jacobian * inactive_multipliers[:, kkt.jacobian_rows]
    inactive_gradient = np.zeros_like(points.x)
    np.add.at(inactive_gradient.T, kkt.jacobian_columns, inactive_terms.T)
    solve = kkt.factorize(
        terms.hessian_diagonal + shift,
        terms.hessian_lower,
        kkt.mask_jacobian(terms.jacobian, is_active),
        np.where(is_active, -_CONFIG.dual_regularization, 1),
    )
    rhs = np.hstack([inactive_gradient - terms.lagrangian_gradient, -terms.constraints * is_active])
    primal_step, dual_step = np.hsplit(solve(rhs), [kkt.variable_count])
    multipliers = np.where(is_active, points.multipliers + dual_step, 0)
    return KktPoints(points.inputs, points.x + primal_step, multipliers)


def detect_infeasibility(kkt: KktSystem, points: KktPoints) -> Array:
    """Minimize the squared constraint violation by Newton's method from each point.

    Return True where it reaches a stationary point with a nonzero violation.
    """
    with np.errstate(all="ignore"):
        chunks = (points[chunk] for chunk in kkt.split_batch(len(points)))
        return np.concatenate([_minimize_violation(kkt, c.inputs, c.x.copy()) for c in chunks])


def _minimize_violation(kkt: KktSystem, inputs: Array, x: Array) -> Array:
    is_infeasible, rows = np.zeros(len(x), bool), np.arange(len(x))
    tolerance, shift = _CONFIG.feasibility_tolerance, _CONFIG.feasibility_regularization
    for _ in range(_CONFIG.max_iterations):
        primal = kkt.evaluate_primal(inputs[rows], x[rows])
        is_violated = kkt.is_equality | (primal.constraints > 0)
        violation = primal.constraints * is_violated
        # With the violations as multipliers, L - f has the derivatives of the squared violation.
        weighted = kkt.evaluate(KktPoints(inputs[rows], x[rows], violation))
        gradient = weighted.lagrangian_gradient - primal.lagrangian_gradient
        max_violation = np.abs(violation).max(1, initial=0)
        pending = primal.is_finite & weighted.is_finite & (max_violation > tolerance)
        is_infeasible[rows] = pending & (np.abs(gradient).max(axis=1) < tolerance * max_violation)
        pending &= ~is_infeasible[rows]
        if not pending.any():
            break
        solve = kkt.factorize(
            (weighted.hessian_diagonal - primal.hessian_diagonal)[pending] + shift,
            (weighted.hessian_lower - primal.hessian_lower)[pending],
            kkt.mask_jacobian(primal.jacobian, is_violated)[pending],
            np.full((pending.sum(), kkt.constraint_count), -1),
        )
        rows = rows[pending]
        x[rows] += solve(np.hstack([-gradient, 0 * violation])[pending])[:, : kkt.variable_count]
    return is_infeasible


class IpoptSolver:
    """IPOPT on the scaled problem. The scales are parameters, so `kkt` may be rescaled later."""

    def __init__(self, kkt: KktSystem) -> None:
        self.kkt, symbol = kkt, kkt.create_symbol
        x, p = symbol("x", kkt.variable_count), symbol("p", len(kkt.nlp.inputs))
        x_scale, cost_scale = symbol("x_scale", kkt.variable_count), symbol("cost_scale")
        constraint_scale = symbol("constraint_scale", kkt.constraint_count)
        cost, equalities, inequalities, _ = kkt.nlp.solver_function(x_scale * x, p)
        problem = {
            "x": x,
            "p": ca.vertcat(p, x_scale, cost_scale, constraint_scale),
            "f": ca.densify(cost / cost_scale),
            "g": ca.densify(ca.vertcat(equalities, inequalities) / constraint_scale),
        }
        self._solver = ca.nlpsol("program", "ipopt", problem, _IPOPT_OPTIONS)

    def solve(self, initial_points: KktPoints) -> tuple[KktPoints, Array]:
        """Solve from each point in turn and refine the results. Return (points, `Status`)."""
        kkt, points = self.kkt, initial_points.copy()
        status = np.array([self._solve_row(points, row) for row in range(len(points))], int)
        rows = np.flatnonzero(np.isin(status, [Status.SOLVED, Status.NOT_CONVERGED]))
        results = points[rows]
        with np.errstate(all="ignore"):
            residual = _compute_residual(kkt, results, kkt.evaluate(results))
        is_accurate = (status[rows] == Status.SOLVED) & (residual < _CONFIG.coarse_tolerance)
        is_solved = refine_points(kkt, results) | is_accurate
        points[rows] = results
        status[rows] = np.where(is_solved, Status.SOLVED, Status.NOT_CONVERGED)
        return points, status

    def _solve_row(self, points: KktPoints, row: int) -> Status:
        kkt = self.kkt
        p = np.hstack([points.inputs[row], kkt.x_scale, kkt.cost_scale, kkt.constraint_scale])
        if not np.isfinite(p).all():
            return Status.NOT_FINITE
        # With as many equalities as variables IPOPT ignores the cost, even if some are redundant.
        slack = _IPOPT_EQUALITY_SLACK * kkt.is_equality * (kkt.equality_count >= kkt.variable_count)
        lower_bounds = np.where(kkt.is_equality, -slack, -np.inf)
        try:
            result = self._solver(x0=np.nan_to_num(points.x[row]), p=p, lbg=lower_bounds, ubg=slack)
        except RuntimeError as error:
            has_crossed_bounds = "Ill-posed problem" in str(error)
            return Status.INFEASIBLE if has_crossed_bounds else Status.NOT_CONVERGED
        points.x[row], points.multipliers[row] = result["x"].nonzeros(), result["lam_g"].nonzeros()
        return _IPOPT_STATUSES.get(self._solver.stats()["return_status"], Status.NOT_CONVERGED)
