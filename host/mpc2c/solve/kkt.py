"""The scaled KKT conditions of an `Nlp`, evaluated and factorized for a batch of points."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import casadi as ca
import numpy as np

from mpc2c.problem.nlp import Nlp, ProgramNlp
from mpc2c.signals import Array
from mpc2c.solve.batch import ArrayBatch, BandedPattern, MappedFunction
from mpc2c.solve.solutions import Solutions, Status

_CONVEXITY_PENALTY = 1e6
_ZERO_VARIABLE_RATIO = 1e-7  # a variable this far below its prior scale is zero
_SCALING_SAMPLE_COUNT = 32
_MAX_CHUNK_SIZE = 8_192


@dataclass(frozen=True, eq=False)
class KktPoints(ArrayBatch):
    """Inputs in the user's units, with scaled variables and multipliers (equalities first)."""

    inputs: Array
    x: Array
    multipliers: Array


@dataclass(frozen=True, eq=False)
class KktTerms(ArrayBatch):
    """Scaled values and derivatives at `KktPoints`. A matrix is stored as its nonzeros."""

    cost: Array
    constraints: Array
    lagrangian_gradient: Array
    gradient_magnitude: Array
    """|grad f| + |J|' |multipliers|, which normalizes `lagrangian_gradient`."""
    constraint_magnitude: Array
    """|J| |x|, which normalizes `constraints`."""
    jacobian: Array
    hessian_diagonal: Array
    hessian_lower: Array
    """The strict lower triangle of the Hessian of the Lagrangian."""

    @property
    def is_finite(self) -> Array:
        return np.isfinite(np.hstack(list(self.get_arrays().values()))).all(axis=1)


class KktSystem:
    """Evaluates an `Nlp` with x, f and the constraints divided by `x_scale`, `cost_scale` and
    `constraint_scale`. J is the constraint Jacobian, and H the Hessian of the Lagrangian."""

    def __init__(self, nlp: Nlp) -> None:
        self.nlp, self.equality_count = nlp, len(nlp.equalities)
        self.constraint_names = (*nlp.equalities, *nlp.inequalities)
        self.variable_count = n = len(nlp.variables)
        self.constraint_count = m = len(self.constraint_names)
        self.size, self.is_equality = n + m, np.arange(m) < self.equality_count
        self.x_scale, self.cost_scale, self.constraint_scale = np.ones(n), 1.0, np.ones(m)

        self.create_symbol = ca.SX.sym if nlp.solver_function.is_a("SXFunction") else ca.MX.sym
        x, p = self.create_symbol("x", n), self.create_symbol("p", len(nlp.inputs))
        multipliers = self.create_symbol("multipliers", m)
        cost, equalities, inequalities, outputs = nlp.solver_function(x, p)
        constraints, arguments = ca.vertcat(equalities, inequalities), [x, p, multipliers]
        jacobian, cost_gradient = ca.jacobian(constraints, x), ca.gradient(cost, x)
        hessian, lagrangian_gradient = ca.hessian(cost + ca.dot(multipliers, constraints), x)
        hessian_lower = ca.tril(hessian, False)
        gradient_magnitude = ca.fabs(cost_gradient) + ca.fabs(jacobian).T @ ca.fabs(multipliers)
        vectors = [cost, constraints, lagrangian_gradient, gradient_magnitude]
        vectors.append(ca.fabs(jacobian) @ ca.fabs(x))
        terms = [*map(ca.densify, vectors), jacobian, ca.densify(ca.diag(hessian)), hessian_lower]
        self._evaluate_terms = MappedFunction(ca.Function("kkt", arguments, terms))
        if isinstance(nlp, ProgramNlp):
            if not nlp.output_function.is_a("SXFunction"):
                arguments = nlp.output_function.mx_in()
                cost = nlp.solver_function(*arguments[:2])[0]
            outputs = nlp.output_function(*arguments)
        results = [ca.densify(cost), ca.densify(outputs)]
        self._evaluate_outputs = MappedFunction(ca.Function("outputs", arguments, results))
        self.has_linear_constraints = not m or not any(ca.which_depends(constraints, x, 2, True))

        self.jacobian_rows, self.jacobian_columns = _get_indices(jacobian.sparsity())
        self.hessian_rows, self.hessian_columns = _get_indices(hessian_lower.sparsity())
        self._kkt_pattern = BandedPattern(
            self.size,
            np.concatenate([self.hessian_rows, n + self.jacobian_rows]),
            np.concatenate([self.hessian_columns, self.jacobian_columns]),
        )
        j, h = ca.MX.sym("j", jacobian.sparsity()), ca.MX.sym("h", hessian_lower.sparsity())
        gram = j.T @ j
        augmented = [ca.densify(ca.diag(gram)), h + ca.tril(gram, False)]
        self._augment_hessian = MappedFunction(ca.Function("augmented", [j, h], augmented))
        self._augmented_pattern = BandedPattern(n, *_get_indices(augmented[1].sparsity()))

    def set_scales(self, x_scale: Array, inputs: Array, x: Array) -> None:
        """Set `x_scale`, and scale the gradients of the cost and of each constraint to about 1
        near the unscaled points `x`."""
        n, m, count = self.variable_count, self.constraint_count, _SCALING_SAMPLE_COUNT
        self.x_scale, self.cost_scale, self.constraint_scale = x_scale, 1.0, np.ones(m)
        rows = np.resize(np.arange(len(x)), count)
        perturbed_x = x[rows] / x_scale + np.random.default_rng(0).uniform(-0.5, 0.5, (count, n))
        terms, norms = self.evaluate_primal(inputs[rows], perturbed_x), np.zeros(m)
        np.maximum.at(norms, self.jacobian_rows, compute_median_magnitude(terms.jacobian))
        norms = np.where(norms > 0, norms, compute_median_magnitude(terms.constraints))
        self.constraint_scale = np.where(norms > 0, norms, 1)
        gradient = compute_median_magnitude(terms.lagrangian_gradient)
        if gradient.any():
            self.cost_scale = float(np.exp(np.log(gradient[gradient > 0]).mean()))

    def fit_scales(self, observed: Array, prior: Array, inputs: Array, x: Array) -> None:
        """Scale each variable by its `observed` magnitude in the unscaled solutions `x`.

        A variable that is zero there keeps its `prior` scale, reduced until it dominates no
        constraint and not the cost: a scale that is far too large would hide real residuals.
        """
        n, m = self.variable_count, self.constraint_count
        is_zero = observed < _ZERO_VARIABLE_RATIO * prior
        self.set_scales(np.where(is_zero, prior, observed), inputs, x)
        if not is_zero.any():
            return
        terms = self.evaluate_primal(inputs, x / self.x_scale)
        rows = np.concatenate([self.jacobian_rows, np.full(n, m)])  # row m is the cost
        columns = np.concatenate([self.jacobian_columns, np.arange(n)])
        cost_weights = np.sqrt(compute_median_magnitude(terms.hessian_diagonal))
        weights = np.concatenate([compute_median_magnitude(terms.jacobian), cost_weights])
        row_limits, reduction = np.zeros(m + 1), np.ones(n)
        np.maximum.at(row_limits, rows, weights * ~is_zero[columns])
        limits = row_limits[rows]
        dominates = (weights > limits) & (limits > 0)
        np.minimum.at(reduction, columns[dominates], limits[dominates] / weights[dominates])
        is_zero = observed < _ZERO_VARIABLE_RATIO * prior * reduction
        self.set_scales(np.where(is_zero, prior * reduction, observed), inputs, x)

    def to_points(self, solutions: Solutions) -> KktPoints:
        multipliers = np.hstack([solutions.equality_multipliers, solutions.inequality_multipliers])
        multipliers = multipliers * self.constraint_scale / self.cost_scale
        return KktPoints(solutions.inputs.copy(), solutions.variables / self.x_scale, multipliers)

    def to_solutions(self, points: KktPoints, status: Array | Status = Status.SOLVED) -> Solutions:
        """Convert to the user's units. A solved row with a non-finite value becomes NOT_FINITE."""
        x, multipliers = self._unscale(points)
        cost, outputs = self._evaluate_outputs(x, points.inputs, multipliers)
        is_finite = np.isfinite(np.hstack([cost, outputs, x, multipliers])).all(axis=1)
        codes = np.where((status == Status.SOLVED) & ~is_finite, Status.NOT_FINITE, status)
        nu, lam = np.hsplit(multipliers, [self.equality_count])
        return Solutions(points.inputs, outputs, x, nu, lam, cost[:, 0], codes.astype(np.int8))

    def evaluate(self, points: KktPoints) -> KktTerms:
        x, multipliers = self._unscale(points)
        terms = self._evaluate_terms(x, points.inputs, multipliers)
        gradient_factor, constraint_factor = (
            self.x_scale / self.cost_scale,
            1 / self.constraint_scale,
        )
        factors = (  # in the field order of KktTerms
            *(1 / self.cost_scale, constraint_factor),
            *(gradient_factor, gradient_factor, constraint_factor),
            self.x_scale[self.jacobian_columns] / self.constraint_scale[self.jacobian_rows],
            self.x_scale * gradient_factor,
            self.x_scale[self.hessian_rows] * gradient_factor[self.hessian_columns],
        )
        for term, factor in zip(terms, factors, strict=True):
            term *= factor
        return KktTerms(*terms)

    def evaluate_primal(self, inputs: Array, x: Array) -> KktTerms:
        """Evaluate at the scaled `x` with zero multipliers."""
        return self.evaluate(KktPoints(inputs, x, np.zeros((len(x), self.constraint_count))))

    def get_active_mask(self, points: KktPoints, terms: KktTerms) -> Array:
        """Mark the equalities, and the inequalities whose multiplier exceeds their slack."""
        return self.is_equality | (points.multipliers + terms.constraints > 0)

    def mask_jacobian(self, jacobian: Array, constraint_mask: Array) -> Array:
        """Zero the rows of J that are not in `constraint_mask`."""
        return jacobian * constraint_mask[:, self.jacobian_rows]

    def split_batch(self, case_count: int) -> Iterator[slice]:
        """Yield slices of a batch that are small enough to factorize in one call."""
        patterns = self._kkt_pattern, self._augmented_pattern
        size = min(_MAX_CHUNK_SIZE, *(pattern.max_batch_size for pattern in patterns))
        return (slice(start, start + size) for start in range(0, max(case_count, 1), size))

    def factorize(
        self, hessian_diagonal: Array, hessian_lower: Array, jacobian: Array, dual_diagonal: Array
    ) -> Callable[[Array], Array]:
        """Return a linear solver for [[H, J'], [J, diag(dual_diagonal)]]."""
        diagonal = np.hstack([hessian_diagonal, dual_diagonal])
        return self._kkt_pattern.factorize(diagonal, np.hstack([hessian_lower, jacobian]))

    def is_convex(self, terms: KktTerms, is_active: Array, shift: Array | float = 1e-8) -> Array:
        """Test whether H + diag(`shift`) + penalty J'J is positive definite for the active rows
        of J. That is sufficient for a positive definite shifted reduced Hessian."""
        jacobian = self.mask_jacobian(np.sqrt(_CONVEXITY_PENALTY) * terms.jacobian, is_active)
        diagonal, lower = self._augment_hessian(jacobian, terms.hessian_lower)
        diagonal = diagonal + terms.hessian_diagonal + shift
        return self._augmented_pattern.is_positive_definite(diagonal, lower)

    def _unscale(self, points: KktPoints) -> tuple[Array, Array]:
        multiplier_scale = self.cost_scale / self.constraint_scale
        return points.x * self.x_scale, points.multipliers * multiplier_scale


def compute_median_magnitude(values: Array) -> Array:
    """Return each column's median absolute value over its finite nonzero entries, or 0 if none."""
    magnitudes = np.sort(np.where(np.isfinite(values), np.abs(values), 0), axis=0)
    median_rows = len(magnitudes) - 1 - np.count_nonzero(magnitudes, axis=0) // 2
    return magnitudes[median_rows, np.arange(magnitudes.shape[1])]


def _get_indices(sparsity: ca.Sparsity) -> tuple[Array, Array]:
    rows, columns = sparsity.get_triplet()
    return np.array(rows, int), np.array(columns, int)
