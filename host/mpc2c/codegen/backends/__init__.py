"""Back ends, each of which generates `policy_eval_q` for one processor core.

To add one, list its kernel builder in `BACKENDS`. Then, in the templates, define the macro that
selects it (`policy.h.j2`), and exclude the portable C under that macro (`eval_q.c.j2`).
"""

from collections.abc import Callable
from typing import Protocol

from mpc2c.codegen.backends import lx6
from mpc2c.integer.network import IntegerNetwork


class Kernel(Protocol):
    """One network's `policy_eval_q`, which equals `IntegerNetwork.evaluate_q` bit for bit."""

    code_bytes: int
    stack_bytes: int

    def count_instructions_and_cycles(self) -> tuple[int, int]:
        """Return the exact instruction count and the estimated cycle count of one call."""

    def render_sources(self) -> dict[str, str]:
        """Return source text by file name. For any other core, it must compile to nothing."""


BACKENDS: dict[str, Callable[[IntegerNetwork, str], Kernel]] = {"lx6": lx6.build_kernel}
"""Each core's kernel builder, which takes the network and the prefix of the library's symbols."""
