"""Batch solvers: DDP for an `MPC`, warm-started Newton for a `Program`, and IPOPT as fallback."""

from functools import lru_cache

from mpc2c.problem.mpc import MPC
from mpc2c.problem.program import Program
from mpc2c.solve.mpc import MpcSolver
from mpc2c.solve.program import ProgramSolver
from mpc2c.solve.solutions import Solver

_get_program_solver = lru_cache(maxsize=4)(ProgramSolver)


def get_solver(problem: MPC | Program) -> Solver:
    """Return the solver of `problem`. Keep an MPC's, since each call builds a new one."""
    return MpcSolver(problem) if isinstance(problem, MPC) else _get_program_solver(problem.nlp)
