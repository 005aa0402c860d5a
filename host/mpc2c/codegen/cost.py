"""The execution and memory cost of `policy_eval_q`, by static analysis of its kernel."""

from dataclasses import dataclass

from mpc2c.codegen.backends import BACKENDS
from mpc2c.integer import storage
from mpc2c.integer.network import IntegerNetwork


@dataclass(frozen=True)
class Cost:
    """The field names are keys of `summary.json`."""

    instructions: int
    """The exact count from entry to return, which is the same for every input."""
    estimated_cycles: int
    """From a pipeline model, with the weights in RAM. Not measured on a board."""
    code_bytes: int
    data_bytes: int
    stack_bytes: int


def cost(integer: IntegerNetwork, backend: str = "lx6") -> Cost:
    """Return the cost of one call of the kernel that `backend` generates for `integer`."""
    kernel = BACKENDS[backend](integer, "policy")
    instructions, cycles = kernel.count_instructions_and_cycles()
    return Cost(
        instructions,
        cycles,
        kernel.code_bytes,
        storage.count_data_bytes(integer),
        kernel.stack_bytes,
    )
