"""The solver interface and its result."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol, Self

from mpc2c.signals import Array
from mpc2c.solve.batch import ArrayBatch


class Status(IntEnum):
    """Sample shards store the values, and summary.json the names in lower case."""

    SOLVED = 0
    INFEASIBLE = 1
    NOT_CONVERGED = 2
    NOT_FINITE = 3


@dataclass(frozen=True, eq=False)
class Solutions(ArrayBatch):
    """Primal and dual solutions of an `Nlp`, in the user's units. Only `solved` rows are valid."""

    inputs: Array
    outputs: Array
    variables: Array
    equality_multipliers: Array
    inequality_multipliers: Array
    cost: Array
    status: Array

    @property
    def solved(self) -> Array:
        return self.status == Status.SOLVED

    def to_arrays(self) -> dict[str, Array]:
        """Serialize for a sample shard. The keys are part of the stored format."""
        return {
            "inputs": self.inputs,
            "outputs": self.outputs,
            "variables": self.variables,
            "equality_multipliers": self.equality_multipliers,
            "inequality_multipliers": self.inequality_multipliers,
            "cost": self.cost,
            "status": self.status,
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        primal = arrays["inputs"], arrays["outputs"], arrays["variables"]
        dual = arrays["equality_multipliers"], arrays["inequality_multipliers"]
        return cls(*primal, *dual, arrays["cost"], arrays["status"])


class Solver(Protocol):
    def solve(self, inputs: Array, guess: Solutions | None = None) -> Solutions:
        """Return the best minimum found for each row of `inputs`, or with `guess` the local
        minimum reached from that warm start. Deterministic; a failed row affects no other row."""
        ...
