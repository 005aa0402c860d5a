"""Scale-invariant distances of KKT points from rank deficiency.

Under strict complementarity, the verification function's Jacobian has full rank exactly when the
active constraint gradients are independent (LICQ) and the reduced Hessian is nonsingular. Both are
measured relative to typical entries, by inverse iteration on a banded factorization.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mpc2c.signals import Array
from mpc2c.solve.batch import ArrayBatch
from mpc2c.solve.kkt import KktPoints, KktSystem, KktTerms, compute_median_magnitude

MIN_INDEPENDENCE = 1e-6
MIN_CURVATURE = 1e-11

_ZERO_TOLERANCE = 1e-9  # of a scaled slack or multiplier
_SVD_REGULARIZATION = 1e-9
_DUAL_REGULARIZATION = 1e-14
_MIN_TRIANGULAR_PIVOT = 1e-4
_SADDLE_SHIFTS = 30 * 3.0 ** -np.arange(16)
_SCALING_SAMPLE_COUNT = 64
_EQUILIBRATION_ITERATIONS = 8


@dataclass(frozen=True, eq=False)
class Margins(ArrayBatch):
    is_binding: Array
    """(cases, constraints): the slack is zero."""
    is_weakly_active: Array
    """(cases, constraints): both the slack and the multiplier are zero."""
    independence: Array
    """The smallest singular value of the binding constraints' Jacobian."""
    left_null_vector: Array
    """(cases, constraints): its left singular vector."""
    curvature: Array
    """The smallest absolute eigenvalue of the reduced Hessian."""
    is_saddle: Array
    direction: Array
    """(cases, variables): its eigenvector, or at a saddle a direction of negative curvature."""


class MarginEstimator:
    """Computes `Margins` relative to the typical derivatives near `reference_points`."""

    def __init__(self, kkt: KktSystem, reference_points: KktPoints) -> None:
        self._kkt, rng = kkt, np.random.default_rng(0)
        points = reference_points[rng.integers(len(reference_points), size=_SCALING_SAMPLE_COUNT)]
        # Perturbed, since a Hessian that vanishes at every solution is only rounding error there.
        points.x[:] += rng.uniform(-0.1, 0.1, points.x.shape)
        terms = kkt.evaluate(points)
        self.curvature_scale = _compute_curvature_scale(kkt, terms)
        """Each variable's typical curvature: zero if the Lagrangian is linear in it."""
        self._row_factor, self._column_factor = _equilibrate_jacobian(kkt, terms)

    def get_binding_mask(self, points: KktPoints) -> Array:
        return self._kkt.is_equality | (self._kkt.evaluate(points).constraints > -_ZERO_TOLERANCE)

    def compute_margins(
        self, points: KktPoints, tolerance: float = _ZERO_TOLERANCE, find_saddles: bool = True
    ) -> Margins:
        """Treat slacks and multipliers below `tolerance` as zero.

        With `tolerance` 0, a point very near an active-set boundary lies on one side of it.
        """
        chunks = (points[chunk] for chunk in self._kkt.split_batch(len(points)))
        with np.errstate(all="ignore"):
            return Margins.join([self._compute_chunk(c, tolerance, find_saddles) for c in chunks])

    def compute_penalized_curvature(self, points: KktPoints) -> Array:
        """Return the curvature with each active inequality as a quadratic penalty, weighted by
        its multiplier. It vanishes where only a weakly active constraint fixes a flat direction."""
        kkt, curvatures = self._kkt, []
        for chunk in (points[rows] for rows in kkt.split_batch(len(points))):
            terms, inverse_weights = kkt.evaluate(chunk), 1 / np.maximum(chunk.multipliers, 1e-16)
            regularization = np.where(kkt.is_equality, _DUAL_REGULARIZATION, inverse_weights)
            is_active = kkt.get_active_mask(chunk, terms)
            curvatures.append(self._find_eigenpair(terms, is_active, 0, 5, regularization)[0])
        return np.concatenate(curvatures)

    def _compute_chunk(self, points: KktPoints, tolerance: float, find_saddles: bool) -> Margins:
        kkt = self._kkt
        terms = kkt.evaluate(points)
        is_active = kkt.get_active_mask(points, terms)
        is_binding = is_active | (terms.constraints > -tolerance)
        is_strong = is_active & (kkt.is_equality | (points.multipliers > tolerance))
        factors = self._row_factor[kkt.jacobian_rows] * self._column_factor[kkt.jacobian_columns]
        jacobian = terms.jacobian * factors
        independence, left_vector = self._compute_independence(jacobian, is_binding, of_rows=True)
        curvature, direction = self._find_eigenpair(terms, is_strong, 0, iterations=5)

        # Variables without curvature must be determined by the constraints alone.
        if not self.curvature_scale.all():
            is_linear = np.tile(self.curvature_scale == 0, (len(points), 1))
            column_independence, null_vector = self._compute_independence(
                kkt.mask_jacobian(jacobian, is_strong), is_linear, of_rows=False
            )
            is_singular = column_independence < MIN_INDEPENDENCE
            flat_direction = direction * (curvature < MIN_CURVATURE)[:, None]
            combined = _normalize(null_vector * self._column_factor) + flat_direction
            direction[is_singular] = _normalize(combined)[is_singular]
            curvature = np.where(is_singular, 0, np.minimum(curvature, column_independence))

        # With several weakly active constraints, a direction and its opposite may be infeasible.
        is_weak, is_saddle = is_binding & ~is_strong, np.zeros(len(points), bool)
        is_fixed = np.where(is_weak.sum(axis=1, keepdims=True) > 1, is_binding, is_strong)
        if find_saddles:
            is_saddle = self._detect_saddles(terms, is_fixed, direction)
        left_vector, curvature = (
            _normalize(left_vector * self._row_factor),
            np.minimum(curvature, 1),
        )
        return Margins(
            is_binding, is_weak, independence, left_vector, curvature, is_saddle, direction
        )

    def _detect_saddles(self, terms: KktTerms, is_fixed: Array, direction: Array) -> Array:
        """Mark the points with a negative eigenvalue, and write its eigenvector to `direction`."""
        is_convex = self._kkt.is_convex(terms, is_fixed, 1e-7 * self.curvature_scale + 1e-9)
        is_saddle, pending = np.zeros(len(terms), bool), np.flatnonzero(~is_convex)
        for shift in _SADDLE_SHIFTS:
            if not len(pending):
                break
            # Only a negative eigenvalue can be closer to -shift than zero is.
            distance, _ = self._find_eigenpair(terms[pending], is_fixed[pending], shift, 12)
            is_negative = distance < 0.9 * shift
            if is_negative.any():
                rows, shifts = pending[is_negative], 1.1 * (shift - distance[is_negative, None])
                _, direction[rows] = self._find_eigenpair(terms[rows], is_fixed[rows], shifts, 12)
                is_saddle[rows], pending = True, pending[~is_negative]
        return is_saddle

    def _find_eigenpair(
        self,
        terms: KktTerms,
        is_fixed: Array,
        shift: Array | float,
        iterations: int,
        dual_regularization: Array | float = _DUAL_REGULARIZATION,
    ) -> tuple[Array, Array]:
        """Return the distance from -`shift` to the nearest eigenvalue of the Hessian, reduced to
        the null space of the `is_fixed` constraints, and its eigenvector."""
        kkt, typical_scale = self._kkt, self.curvature_scale
        scale = typical_scale.clip(min=np.abs(terms.hessian_diagonal) * (typical_scale > 0))
        solve = kkt.factorize(
            terms.hessian_diagonal + (shift + 1e-13) * scale + 1e-18 * (scale == 0),
            terms.hessian_lower,
            kkt.mask_jacobian(terms.jacobian, is_fixed),
            np.where(is_fixed, -dual_regularization, 1),
        )
        weights = np.hstack([scale, np.zeros(is_fixed.shape)])
        inverse_norm, vector = _run_inverse_iteration(solve, weights, iterations)
        return 1 / inverse_norm, _normalize(vector[:, : kkt.variable_count])

    def _compute_independence(
        self, jacobian: Array, mask: Array, of_rows: bool
    ) -> tuple[Array, Array]:
        """Return the smallest singular value and vector of the rows or columns in `mask`.

        Where the value is tiny, it is recomputed without the triangular part of the matrix.
        """
        indices = self._kkt.jacobian_rows, self._kkt.jacobian_columns
        major, minor = indices if of_rows else indices[::-1]
        jacobian = jacobian * mask[:, major]
        value, vector = self._find_min_singular_pair(jacobian, mask, of_rows)
        cases = np.flatnonzero(value < MIN_INDEPENDENCE)
        if len(cases):
            blocks = [_remove_singletons(major, minor, jacobian[i], mask[i]) for i in cases]
            mask, entry_mask = map(np.array, zip(*blocks, strict=True))
            value[cases], _ = self._find_min_singular_pair(
                jacobian[cases] * entry_mask, mask, of_rows
            )
        return value, vector

    def _find_min_singular_pair(
        self, jacobian: Array, mask: Array, of_rows: bool
    ) -> tuple[Array, Array]:
        """Avoid forming J'J: a diagonal block of [[a I, J'], [J, -a I]]^-1 has the norm
        a / (s^2 + a^2), where s is the smallest singular value."""
        kkt, n, alpha = self._kkt, self._kkt.variable_count, _SVD_REGULARIZATION
        block, shape = slice(n, None) if of_rows else slice(n), (len(mask), kkt.size)
        weights, diagonal = np.zeros(shape), np.full(shape, alpha)
        weights[:, block], diagonal[:, block] = mask, np.where(mask, alpha, 1)
        hessian_lower = np.zeros((len(mask), len(kkt.hessian_rows)))
        solve = kkt.factorize(diagonal[:, :n], hessian_lower, jacobian, -diagonal[:, n:])
        inverse_norm, vector = _run_inverse_iteration(solve, weights, iterations=4)
        return np.sqrt(np.clip(alpha / inverse_norm - alpha**2, 0, 1)), vector[:, block]


def _compute_curvature_scale(kkt: KktSystem, terms: KktTerms) -> Array:
    """Return the Hessian's typical diagonal, raised until it bounds the off-diagonal entries."""
    diagonal = compute_median_magnitude(terms.hessian_diagonal)
    lower, scale = compute_median_magnitude(terms.hessian_lower), diagonal.copy()
    indices = kkt.hessian_rows, kkt.hessian_columns
    for rows, columns in (indices, indices[::-1]):
        required = lower**2 / np.maximum(diagonal[columns], lower).clip(min=1e-300)
        np.maximum.at(scale, rows, required)
    return np.where(scale > 1e-14, scale, 0)


def _equilibrate_jacobian(kkt: KktSystem, terms: KktTerms) -> tuple[Array, Array]:
    """Return Ruiz row and column factors, which bring the largest typical entries near 1."""
    magnitudes = compute_median_magnitude(terms.jacobian)
    row_factor, column_factor = np.ones(kkt.constraint_count), np.ones(kkt.variable_count)
    for _ in range(_EQUILIBRATION_ITERATIONS):
        scaled = magnitudes * row_factor[kkt.jacobian_rows] * column_factor[kkt.jacobian_columns]
        for factor, index in (
            (row_factor, kkt.jacobian_rows),
            (column_factor, kkt.jacobian_columns),
        ):
            largest = np.zeros(len(factor))
            np.maximum.at(largest, index, scaled)
            factor /= np.sqrt(np.where(largest > 0, largest, 1))
    return row_factor, column_factor


def _remove_singletons(
    rows: Array, columns: Array, values: Array, row_mask: Array
) -> tuple[Array, Array]:
    """Eliminate singleton rows and columns of a sparse matrix, which preserves rank deficiency.

    Return masks of the remaining rows and entries. Unstable dynamics with saturated controls are
    triangular: they have full rank, although a singular value decays exponentially with length.
    """
    entry_mask, row_mask = row_mask[rows] & (values != 0), row_mask.copy()
    coordinates = list(zip(rows.tolist(), columns.tolist(), strict=True))
    entries: dict[tuple[int, int], set[int]] = {}  # by (axis, index)
    for entry in np.flatnonzero(entry_mask).tolist():
        for key in enumerate(coordinates[entry]):
            entries.setdefault(key, set()).add(entry)
    stack = [key for key, remaining in entries.items() if len(remaining) == 1]
    while stack:
        remaining = entries[stack.pop()]
        if len(remaining) != 1 or abs(values[pivot := min(remaining)]) < _MIN_TRIANGULAR_PIVOT:
            continue
        row, column = coordinates[pivot]
        row_mask[row] = False
        for entry in entries[0, row] | entries[1, column]:
            entry_mask[entry] = False
            for key in enumerate(coordinates[entry]):
                entries[key].discard(entry)
                stack.append(key)
    return row_mask, entry_mask


def _run_inverse_iteration(
    solve: Callable[[Array], Array], weights: Array, iterations: int
) -> tuple[Array, Array]:
    """Return the weighted norm of v -> solve(weights * v), and its dominant eigenvector."""
    rng, size = np.random.default_rng(0), weights.shape[1]
    vector: Array = np.asarray(rng.uniform(0.5, 1.5, size) * rng.choice([-1, 1], size))
    vector = vector / np.sqrt(np.where(weights > 0, weights, 1))
    for _ in range(iterations):
        vector = solve(weights * vector)
        norm = np.sqrt(np.sum(weights * vector**2, axis=1))
        vector /= np.where(norm > 0, norm, 1)[:, None]
    return norm, vector


def _normalize(vectors: Array) -> Array:
    return vectors / np.abs(vectors).max(axis=1, keepdims=True, initial=1e-300)
