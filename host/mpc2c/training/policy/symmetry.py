"""The mirror symmetry of a problem, under which a policy's hidden units come in pairs.

If reflecting the states about the equilibrium reflects the controls, as for a pendulum, tying each
pair's weights halves the parameters that a search has to find.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mpc2c.loop.criteria import ConvergenceCriteria
from mpc2c.network.dense import Network
from mpc2c.signals import Array, get_bounds

_PROBE_COUNT = 64
_TOLERANCE = 1e-6  # of each quantity's largest magnitude
_ASYMMETRY_SCALE = 0.3


@dataclass(frozen=True, eq=False)
class MirrorSymmetry:
    """Acts on the matrices of a policy with one hidden layer. Units 2i and 2i + 1 are a pair."""

    parity: Array
    """1 for each feature that the reflection preserves, and -1 for each that it negates."""

    @classmethod
    def detect(cls, criteria: ConvergenceCriteria, template: Network) -> Self | None:
        """Return None unless dynamics, costs, constraints and features are all symmetric."""
        mpc, equilibrium = criteria.mpc, criteria.equilibrium
        state_count, center = len(mpc.states), np.r_[equilibrium.input, equilibrium.output]
        low, high = get_bounds(mpc.inputs + mpc.outputs)
        points = np.random.default_rng(0).uniform(low, high, (_PROBE_COUNT, len(center)))
        is_reflected = np.ones(len(center), bool)
        is_reflected[state_count : len(mpc.inputs)] = False
        is_reflected[list(mpc.reference_indices.values())] = True

        signals = tuple(replace(s, low=-np.inf, high=np.inf) for s in template.inputs)
        unbounded = replace(template, inputs=signals)

        def evaluate(points: Array) -> tuple[Array, Array, Array]:
            """Return what must change its sign, what must not, and the features."""
            x, p, u = np.split(points.T, [state_count, len(mpc.inputs)])
            next_state, *costs, first, second = (
                term.full().reshape(-1, _PROBE_COUNT) for term in mpc.evaluate_stage(x, u, p)
            )
            features = unbounded.compute_features(points[:, : len(mpc.inputs)])
            features -= unbounded.compute_features(equilibrium.input)
            constraints = np.sort(np.vstack([first, second]), axis=0)
            return next_state - x, np.vstack([*costs, constraints]), features.T

        odd, even, features = evaluate(points)
        mirrored = evaluate(np.where(is_reflected, 2 * center - points, points))
        parity = np.where(_are_rows_close(features, mirrored[2]), 1, -1)
        limits = np.array(get_bounds(mpc.outputs)).T - equilibrium.output[:, None]
        pairs = (
            (odd, -mirrored[0]),
            (even, mirrored[1]),
            (features, parity[:, None] * mirrored[2]),
            (limits, -limits[:, ::-1]),
        )
        return cls(parity) if all(_are_rows_close(*pair).all() for pair in pairs) else None

    def reflect(self, matrices: list[Array]) -> list[Array]:
        """Return the matrices of x -> -policy(reflected x), or the same for their gradients."""
        first, last = matrices
        partners = np.arange(len(first)) ^ 1
        return [first[partners] * np.r_[self.parity, 1], -last[:, np.r_[partners, -1]]]

    def symmetrize(self, matrices: list[Array]) -> list[Array]:
        """Return the nearest symmetric matrices."""
        return [(a + b) / 2 for a, b in zip(matrices, self.reflect(matrices), strict=True)]

    def build_basis(self, matrices: list[Array]) -> Array:
        """Return directions of search, as rows of flat parameters.

        Besides the symmetric ones, each pair's output weights may differ. Otherwise the control
        would be zero at each state that is its own reflection, such as hanging at rest.
        """
        rows = []
        for index, matrix in enumerate(matrices):
            entries = np.indices(matrix.shape).reshape(2, -1).T
            for entry in entries[
                (entries[:, index] % 2 == 0) & (entries[:, index] < len(matrices[0]))
            ]:
                unit = [np.zeros(m.shape) for m in matrices]
                unit[index][tuple(entry)] = 1
                direction, reflected = (
                    np.concatenate([m.ravel() for m in ms]) for ms in (unit, self.reflect(unit))
                )
                rows += [direction + reflected] + index * [
                    _ASYMMETRY_SCALE * (direction - reflected)
                ]
        return np.array(rows)


def _are_rows_close(actual: Array, expected: Array) -> Array:
    return np.asarray(abs(actual - expected).max(1) <= _TOLERANCE * abs(expected).max(1))
