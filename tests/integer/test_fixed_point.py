import numpy as np
import pytest

from mpc2c.integer.fixed_point import (
    ALPHA_BITS,
    Q15,
    Q21,
    Q29,
    SIN_TABLES,
    TANH_TABLES,
    get_remainder_table,
)
from mpc2c.network.dense import SMOOTH_RECTIFIERS


@pytest.mark.parametrize(
    ("lookup", "max_error"),
    [
        (SIN_TABLES[Q15], 2e-4),
        (TANH_TABLES[Q15], 1e-4),
        (SIN_TABLES[Q21], 8e-7),
        (TANH_TABLES[Q21], 8e-7),
        (SIN_TABLES[Q29], 3e-7),
        (TANH_TABLES[Q29], 3e-7),
    ],
)
def test_lookup_table_meets_error_and_magnitude_bounds(lookup, max_error):
    arguments = np.arange(
        -(2**lookup.argument_bits), 2**lookup.argument_bits, 31 if lookup.is_quadratic else 1
    )
    results, expected = (
        lookup(arguments),
        getattr(np, lookup.name)(arguments * lookup.argument_step),
    )
    assert abs(results / lookup.result_scale - expected).max() < max_error
    assert abs(results).max() <= lookup.max_magnitude


@pytest.mark.parametrize("lookup", [*SIN_TABLES.values(), *TANH_TABLES.values()])
def test_lookup_table_coefficients_fit_int32(lookup):
    assert (lookup.coefficients == lookup.coefficients.astype(np.int32)).all()


@pytest.mark.parametrize(("bits", "max_error"), [(Q15, 4e-4), (Q21, 1.5e-6)])
@pytest.mark.parametrize(
    ("name", "alpha"), [*((name, 1) for name in SMOOTH_RECTIFIERS), ("elu", 2)]
)
def test_remainder_table_meets_error_and_result_bounds(name, alpha, bits, max_error):
    table = get_remainder_table(name, bits, alpha << ALPHA_BITS)
    limit = 2**table.argument_bits
    arguments = np.arange(-limit, limit, 331 if table.is_quadratic else 3)
    results, expected = (
        table(arguments),
        table.compute_exact_values(arguments * table.argument_step),
    )
    assert abs(results / table.result_scale - expected).max() < alpha * max_error
    assert table.result_bounds[0] < results.min() and results.max() < table.result_bounds[1]
    assert (table.coefficients == table.coefficients.astype(np.int32)).all()
