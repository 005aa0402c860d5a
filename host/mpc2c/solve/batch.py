"""Batch primitives: arrays, CasADi functions and banded factorizations with one row per case."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import casadi as ca
import numpy as np
from scipy import sparse
from scipy.linalg import lapack
from scipy.sparse.csgraph import reverse_cuthill_mckee

from mpc2c.native import load_library
from mpc2c.signals import Array

_BATCH_LOOP_SOURCE = """
#include <stdlib.h>
void batch(long long rows, char **data, const long long *stride) {{
  const casadi_real *arg[{sz_arg}];
  casadi_real *res[{sz_res}];
  casadi_int iw[{sz_iw} + 1];
  casadi_real *w = malloc(({sz_w} + 1) * sizeof *w);
  for (long long row = 0; row < rows; row++) {{
    for (int i = 0; i < {n_in}; i++) arg[i] = (casadi_real *)(data[i] + row * stride[i]);
    for (int i = {n_in}; i < {n_in} + {n_out}; i++)
      res[i - {n_in}] = (casadi_real *)(data[i] + row * stride[i]);
    {name}(arg, res, iw, w, 0);
  }}
  free(w);
}}
"""
_MAX_OPTIMIZED_LINES = 60_000  # for longer C sources, -O1 costs more time than it saves
_MAP_BLOCK_SIZES = (256, 16, 1)
_MAX_BAND_ENTRIES = 1_000_000  # per LAPACK call
_MIN_PIVOT = 1e-30


@dataclass(frozen=True, eq=False)
class ArrayBatch:
    """Base of dataclasses whose fields are arrays with a common first axis, indexed together."""

    def get_arrays(self) -> dict[str, Array]:
        return vars(self)

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(**{name: array[rows] for name, array in vars(self).items()})

    def __setitem__(self, rows: Any, other: Self) -> None:
        for name, array in vars(self).items():
            array[rows] = getattr(other, name)

    def copy(self) -> Self:
        return self[np.arange(len(self))]

    @classmethod
    def join(cls, batches: Sequence[Self]) -> Self:
        """Concatenate `batches` along the first axis."""
        names = [field.name for field in fields(cls)]
        return cls(**{n: np.concatenate([getattr(batch, n) for batch in batches]) for n in names})


def select_optimization_flag(source: str) -> str:
    """Return the compiler's optimization flag for generated C `source`."""
    return "-O1" if source.count("\n") < _MAX_OPTIMIZED_LINES else "-O0"


class CompiledFunction:
    """A dense CasADi function, compiled to C with a loop over the batch.

    Each argument has one row per case, or a single row that is broadcast. Matrices are
    column-major, so an `n` by `steps` trajectory is `(cases, steps, n)` or `(cases, steps * n)`.
    """

    def __init__(self, function: ca.Function) -> None:
        generator = ca.CodeGenerator("function.c")
        generator.add(function)
        keys = ("sz_arg", "sz_res", "sz_iw", "sz_w", "n_in", "n_out", "name")
        loop_source = _BATCH_LOOP_SOURCE.format(**{key: getattr(function, key)() for key in keys})
        source = generator.dump() + loop_source
        self._input_sizes = [function.numel_in(i) for i in range(function.n_in())]
        self._output_sizes = [function.numel_out(i) for i in range(function.n_out())]
        nonzero_count = function.nnz_in() + function.nnz_out()
        assert nonzero_count == sum(self._input_sizes + self._output_sizes), "function is sparse"
        # CasADi writes the address of an empty argument as an integer, which new compilers reject.
        flags = [select_optimization_flag(source), "-fno-math-errno", "-Wno-int-conversion"]
        self._evaluate_batch = load_library({"function.c": source}, flags).batch

    def __call__(self, *arguments: Array) -> list[Array]:
        """Return each output as `(cases, entries)`. The first argument sets the case count."""
        row_count = len(arguments[0])
        arrays = [np.ascontiguousarray(argument, np.float64) for argument in arguments]
        strides = []
        for index, (array, size) in enumerate(zip(arrays, self._input_sizes, strict=True)):
            if array.size not in (size, row_count * size):
                expected = f"1 or {row_count} rows of {size} entries"
                raise ValueError(f"argument {index} has shape {array.shape}: expected {expected}")
            strides.append(0 if array.size == size else 8 * size)
        outputs = [np.empty((row_count, size)) for size in self._output_sizes]
        strides += [8 * size for size in self._output_sizes]
        pointers = [array.__array_interface__["data"][0] for array in arrays + outputs]
        self._evaluate_batch(
            ctypes.c_longlong(row_count),
            (ctypes.c_void_p * len(pointers))(*pointers),
            (ctypes.c_longlong * len(strides))(*strides),
        )
        return outputs


class MappedFunction:
    """A CasADi function evaluated by `Function.map`, where compiling would cost more than it saves.

    Arguments and outputs are `(cases, nonzeros)`.
    """

    def __init__(self, function: ca.Function) -> None:
        self._function = function
        self._maps = {block_size: function.map(block_size) for block_size in _MAP_BLOCK_SIZES}

    def __call__(self, *arguments: Array) -> list[Array]:
        arrays = [np.ascontiguousarray(argument, np.float64) for argument in arguments]
        row_count, function, start = len(arrays[0]), self._function, 0
        assert all(a.shape == (row_count, function.nnz_in(i)) for i, a in enumerate(arrays))
        outputs = [np.empty((row_count, function.nnz_out(i))) for i in range(function.n_out())]
        for block_size, mapped in self._maps.items():
            if row_count - start < block_size:
                continue
            buffer, evaluate = mapped.buffer()
            while row_count - start >= block_size:
                for set_buffer, group in ((buffer.set_arg, arrays), (buffer.set_res, outputs)):
                    for index, array in enumerate(group):
                        if array.size:
                            set_buffer(index, array[start : start + block_size].data)
                evaluate()
                start += block_size
        return outputs


class BandedPattern:
    """The sparsity pattern of a batch of symmetric matrices, banded by reverse Cuthill-McKee.

    `rows` and `columns` list each off-diagonal pair once. The methods take `diagonal` as
    `(cases, size)` and `off_diagonal` as `(cases, len(rows))`, for up to `max_batch_size` cases.
    """

    def __init__(self, size: int, rows: Array, columns: Array) -> None:
        graph = sparse.csr_matrix((np.ones(len(rows)), (rows, columns)), (size, size))
        self._permutation = reverse_cuthill_mckee((graph + graph.T).tocsr(), symmetric_mode=True)
        self._inverse_permutation = np.argsort(self._permutation)
        pairs = self._inverse_permutation[rows], self._inverse_permutation[columns]
        self._low_index, self._high_index = np.minimum(*pairs), np.maximum(*pairs)
        self._offset = self._high_index - self._low_index
        self._size, self._bandwidth = size, int(self._offset.max(initial=0))
        self.max_batch_size = max(1, _MAX_BAND_ENTRIES // (size * (3 * self._bandwidth + 1)))

    def factorize(self, diagonal: Array, off_diagonal: Array) -> Callable[[Array], Array]:
        """LU-factorize the batch as one block-diagonal system. Return a solver for one
        right-hand side per matrix."""
        case_count, k = len(diagonal), self._bandwidth
        if not case_count:  # LAPACK's wrapper rejects an empty system
            return np.copy
        band = np.zeros((case_count, self._size, 3 * k + 1))
        band[:, self._low_index, 2 * k + self._offset] = off_diagonal
        band[:, self._high_index, 2 * k - self._offset] = off_diagonal
        band[:, self._inverse_permutation, 2 * k] = diagonal
        lu, pivots, _ = lapack.dgbtrf(band.reshape(-1, 3 * k + 1).T, k, k, overwrite_ab=True)
        lu[2 * k, np.abs(lu[2 * k]) < _MIN_PIVOT] = _MIN_PIVOT

        def solve(rhs: Array) -> Array:
            solution, _ = lapack.dgbtrs(lu, k, k, rhs[:, self._permutation].ravel(), pivots)
            if case_count > 1 and not np.isfinite(solution).all():  # NaN spreads across blocks
                rows = [slice(case, case + 1) for case in range(case_count)]
                parts = [self.factorize(diagonal[row], off_diagonal[row])(rhs[row]) for row in rows]
                return np.vstack(parts)
            return solution.reshape(case_count, -1)[:, self._inverse_permutation]

        return solve

    def is_positive_definite(self, diagonal: Array, off_diagonal: Array) -> Array:
        """Test each matrix by Cholesky factorization."""
        band = np.zeros((len(diagonal), self._size, self._bandwidth + 1))
        band[:, self._low_index, self._offset] = off_diagonal
        band[:, self._inverse_permutation, 0] = diagonal
        is_definite, case = np.ones(len(band), bool), 0
        while case < len(band):  # dpbtrf stops at the first indefinite block, so resume after it
            remaining = band[case:].reshape(-1, self._bandwidth + 1).T
            failed_column = lapack.dpbtrf(remaining, lower=True, overwrite_ab=True)[1]
            if not failed_column:
                break
            case += (failed_column - 1) // self._size
            is_definite[case] = False
            case += 1
        return is_definite
