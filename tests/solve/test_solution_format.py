"""Golden test of the solutions in a sample shard, format 1."""

import numpy as np

from mpc2c.solve.solutions import Solutions, Status

KEYS = (
    "inputs",
    "outputs",
    "variables",
    "equality_multipliers",
    "inequality_multipliers",
    "cost",
    "status",
)


def test_stored_arrays_round_trip_with_the_same_keys():
    stored = {key: np.full(2, index) for index, key in enumerate(KEYS)}
    np.testing.assert_equal(Solutions.from_arrays(stored).to_arrays(), stored)


def test_status_codes_and_names_are_those_stored_in_shards_and_summaries():
    expected = {"solved": 0, "infeasible": 1, "not_converged": 2, "not_finite": 3}
    assert {status.name.lower(): status.value for status in Status} == expected
