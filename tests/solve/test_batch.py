import numpy as np
import pytest

from mpc2c.solve.batch import BandedPattern

SIZE = 9


@pytest.fixture
def matrices():
    rng = np.random.default_rng(0)
    rows, columns = np.nonzero(np.tril(rng.random((SIZE, SIZE)) < 0.3, -1))
    diagonal, off_diagonal = rng.uniform(0.5, 4, (40, SIZE)), rng.normal(size=(40, len(rows)))
    dense = diagonal[:, None] * np.eye(SIZE)
    dense[:, rows, columns] = dense[:, columns, rows] = off_diagonal
    return BandedPattern(SIZE, rows, columns), diagonal, off_diagonal, dense


def test_solve_matches_numpy_and_isolates_nan_and_singular_matrices(matrices):
    pattern, diagonal, off_diagonal, dense = matrices
    rhs = np.random.default_rng(1).normal(size=diagonal.shape)
    diagonal[3], diagonal[7], off_diagonal[7] = np.nan, 0, 0
    expected = np.linalg.solve(dense, rhs[..., None])[..., 0]
    errors = pattern.factorize(diagonal, off_diagonal)(rhs) - expected
    assert np.abs(np.delete(errors, [3, 7], axis=0)).max() < 1e-9


def test_positive_definiteness_matches_smallest_eigenvalue(matrices):
    pattern, diagonal, off_diagonal, dense = matrices
    expected = np.linalg.eigvalsh(dense)[:, 0] > 0
    assert 5 < expected.sum() < 35
    assert np.array_equal(pattern.is_positive_definite(diagonal, off_diagonal), expected)
