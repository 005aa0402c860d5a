"""Compose CasADi expressions into C procedures that process several cases at once, one per lane.

Each case has a record of named float64 fields. A statement refers to a field by its name, or to one
row of a two-dimensional field by an index, such as "states[k + 1]" inside `emit_loop`.
"""

import ctypes
from collections.abc import Iterable, Mapping, Sequence
from math import prod

import casadi as ca
import numpy as np

from mpc2c.native import load_library
from mpc2c.signals import Array
from mpc2c.solve.batch import select_optimization_flag
from mpc2c.solve.vectorize import emit_kernel, render_vector_header

_LANE_COUNT = 4
# Without fused multiply-adds, the arithmetic does not depend on the processor.
_FLAGS = ("-march=native", "-fno-math-errno", "-fno-strict-aliasing", "-ffp-contract=off")
_PREAMBLE = """
#include <string.h>
static int is_any_lane_set(row flags) {
    for (int lane = 0; lane < LANES; lane++) if (((real *)flags)[lane] != 0) return 1;
    return 0;
}
static void copy_lanes(row flags, row *target, row *source, size_t count) {
    EACH_PART {
        mask is_set = (mask)(flags[part] != 0);
        for (size_t i = 0; i < count; i++)
            target[i][part] = choose(is_set, source[i][part], target[i][part]);
    }
}
#define EACH_LANE _Pragma("GCC unroll 16") for (int lane = 0; lane < LANES; lane++)
static void load_lanes(real *field, real **records, size_t offset, size_t count) {
    for (size_t i = 0; i < count; i++)
        EACH_LANE field[i * LANES + lane] = records[lane][offset + i];
}
static void store_lanes(real *field, real **records, size_t offset, size_t count) {
    for (size_t i = 0; i < count; i++)
        EACH_LANE records[lane][offset + i] = field[i * LANES + lane];
}
"""
_PROCEDURE = """
void {name}(real *data, const int64_t *indices, int64_t count, fields_t *fields) {{
    for (int64_t first = 0; first < count; first += LANES) {{
        real *records[LANES]; /* repeats of the first record fill the unused lanes */
        for (int lane = 0; lane < LANES; lane++)
            records[lane] = data + {size} * indices[first + lane < count ? first + lane : first];
        {body}
    }}
}}
"""


class SimdProgram:
    """Collects kernels and procedures, and compiles them. `shapes` declares every field."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._shapes = dict(shapes)
        self._kernels: list[str] = []

    def emit_assignment(self, inputs: Mapping[str, ca.SX], outputs: Mapping[str, ca.SX]) -> str:
        """Return a statement that reads the symbols `inputs`, and then writes the `outputs`."""
        name, results = f"kernel{len(self._kernels)}", list(outputs.values())
        kernel = emit_kernel(
            name,
            {f"input{i}": symbol for i, symbol in enumerate(inputs.values())},
            {f"output{i}": expression for i, expression in enumerate(results)},
            is_interleaved=False,
        )
        self._kernels.append(kernel)
        # The kernel's arguments must not overlap, so it writes to temporaries.
        arguments = [f"fields->{field}" for field in inputs]
        arguments += [f"output{i}" for i in range(len(results))]
        lines = [f"row output{i}[{result.numel()}];" for i, result in enumerate(results)]
        lines.append(f"{name}({', '.join(arguments)});")
        lines += [
            f"memcpy(fields->{field}, output{i}, sizeof output{i});"
            for i, field in enumerate(outputs)
        ]
        return _emit_block(lines)

    def emit_masked_copy(self, flag: str, sources: Mapping[str, str]) -> str:
        """Return a statement that copies fields, {target: source}, where `flag` is nonzero."""
        return _emit_block(
            f"copy_lanes(*fields->{flag}, (row *)fields->{target}, (row *)fields->{source}, "
            f"{prod(self._shapes[target])});"
            for target, source in sources.items()
        )

    def compile(self, procedures: Mapping[str, tuple[Sequence[str], str]]) -> list[SimdProcedure]:
        """Compile {name: (fields of its records, statement)}. Other fields are temporaries."""
        members = [
            f"row {name}{''.join(f'[{length}]' for length in shape or (1,))};"
            for name, shape in self._shapes.items()
        ]
        source = render_vector_header("double", _LANE_COUNT, ignores_nan=True) + _PREAMBLE
        source += f"typedef struct {_emit_block(members)} fields_t;\n" + "".join(self._kernels)
        dtypes = []
        for name, (fields, statement) in procedures.items():
            dtypes.append(np.dtype([(field, np.float64, self._shapes[field]) for field in fields]))
            transfers, size = [], 0
            for field in fields:
                count = prod(self._shapes[field])
                transfers.append(f"_lanes((real *)fields->{field}, records, {size}, {count});\n")
                size += count
            loads, stores = ("".join(verb + t for t in transfers) for verb in ("load", "store"))
            source += _PROCEDURE.format(name=name, size=size, body=loads + statement + stores)
        library = load_library({"program.c": source}, (select_optimization_flag(source), *_FLAGS))
        workspace_size = _LANE_COUNT * sum(prod(shape) for shape in self._shapes.values())
        return [
            SimdProcedure(library, name, dtype, workspace_size)
            for name, dtype in zip(procedures, dtypes, strict=True)
        ]


class SimdProcedure:
    """Updates records in place. A record's result does not depend on the other records."""

    def __init__(
        self, library: ctypes.CDLL, name: str, dtype: np.dtype[np.void], workspace_size: int
    ) -> None:
        self._function, self.dtype, self._workspace_size = library[name], dtype, workspace_size
        pointer = ctypes.c_void_p
        self._function.argtypes = pointer, pointer, ctypes.c_int64, pointer
        self._function.restype = None

    def create_records(self, count: int, **values: Array | float) -> Array:
        """Return a structured array with these field `values`, and zero in the other fields."""
        records = np.zeros(count, self.dtype)
        for field, value in values.items():
            records[field] = value
        return records

    def __call__(self, records: Array, indices: Array) -> None:
        """Process `records[indices]`. `records` must come from `create_records`."""
        indices = np.ascontiguousarray(indices, np.int64)
        workspace = np.empty(self._workspace_size)
        self._function(
            records.ctypes.data, indices.ctypes.data, len(indices), workspace.ctypes.data
        )


def emit_loop(indices: range, statement: str) -> str:
    """Return a statement that runs `statement` for each `k` in `indices`."""
    start, stop = indices.start, indices.start + len(indices) * indices.step
    return f"for (int k = {start}; k != {stop}; k += {indices.step}) {_emit_block([statement])}"


def emit_if_any(flag: str, *statements: str) -> str:
    """Return a statement that runs `statements` in every lane if `flag` is nonzero in any."""
    return f"if (is_any_lane_set(*fields->{flag})) {_emit_block(statements)}"


def _emit_block(statements: Iterable[str]) -> str:
    return "{\n" + "\n".join(statements) + "\n}\n"
