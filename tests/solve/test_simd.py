import math

import casadi as ca
import numpy as np
import pytest
from scipy import special

from mpc2c.solve.simd import SimdProgram, emit_if_any, emit_loop
from mpc2c.solve.vectorize import _MAX_SEGMENT_INSTRUCTIONS

FUNCTIONS = {
    "sine": (ca.sin, np.vectorize(math.sin)),
    "cosine": (ca.cos, np.vectorize(math.cos)),
    "tangent": (ca.tan, np.vectorize(math.tan)),
    "exponential": (ca.exp, np.exp),
    "inverse_erf": (ca.erfinv, special.erfinv),
    "minimum": (lambda x: ca.fmin(0.5, ca.sqrt(x)), lambda x: np.fmin(0.5, np.sqrt(x))),
    "maximum": (lambda x: ca.fmax(ca.sqrt(x), 0.5), lambda x: np.fmax(np.sqrt(x), 0.5)),
}


@pytest.fixture(scope="module")
def procedures():
    shapes = dict.fromkeys(["x", "flag", *FUNCTIONS], ()) | {"pairs": (4, 2), "trial": (4, 2)}
    program, x, pair = SimdProgram(shapes), ca.SX.sym("x"), ca.SX.sym("pair", 2)
    outputs = {name: function(x) for name, (function, _) in FUNCTIONS.items()}
    fibonacci = ca.vertcat(pair[1], pair[0] + pair[1])
    recurrence = emit_if_any(
        "flag",
        program.emit_assignment({"pairs[0]": pair}, {"trial[0]": pair}),
        emit_loop(
            range(3), program.emit_assignment({"trial[k]": pair}, {"trial[k + 1]": fibonacci})
        ),
        program.emit_masked_copy("flag", {"pairs": "trial"}),
    )
    return program.compile(
        {
            "evaluate": (["x", *FUNCTIONS], program.emit_assignment({"x": x}, outputs)),
            "recur": (["flag", "pairs"], recurrence),
        }
    )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_matches_reference_to_rounding_error(procedures, name):
    rng = np.random.default_rng(0)
    x = rng.choice([-1, 1], 20_000) * 10 ** rng.uniform(-9, 9, 20_000)
    x = np.r_[x, rng.uniform(-1, 1, 2_000), np.arange(-40, 40) * np.pi / 4, 1, -1, 1e300, np.nan]
    records = procedures[0].create_records(len(x), x=x)
    procedures[0](records, np.arange(len(x)))
    with np.errstate(all="ignore"):
        expected = FUNCTIONS[name][1](x)
    np.testing.assert_allclose(records[name], expected, rtol=1e-15, atol=1e-25)


def test_procedure_changes_only_the_indexed_records_whose_flag_is_set(procedures):
    records = procedures[1].create_records(8, flag=[1, 0, 1, 1, 0, 0, 1, 1], pairs=1)
    procedures[1](records, np.array([7, 0, 1, 4, 5, 2]))
    expected = np.ones((8, 4, 2))
    expected[[0, 2, 7]] = [[1, 1], [1, 2], [2, 3], [3, 5]]
    np.testing.assert_array_equal(records["pairs"], expected)


def test_kernel_of_several_segments_matches_casadi():
    x, rng = ca.SX.sym("x", 12), np.random.default_rng(0)
    y = x
    for _ in range(8):
        y = x + rng.normal(0, 0.1, (12, 12)) @ y
    program = SimdProgram({"x": (12,)})
    statement = program.emit_assignment({"x": x}, {"x": y})
    (procedure,) = program.compile({"evaluate": (["x"], statement)})
    function, values = ca.Function("reference", [x], [y]), rng.normal(size=(3, 12))
    assert function.n_instructions() > 2 * _MAX_SEGMENT_INSTRUCTIONS
    records = procedure.create_records(3, x=values)
    procedure(records, np.arange(3))
    np.testing.assert_allclose(records["x"], function(values.T).full().T, atol=1e-14)
