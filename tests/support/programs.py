"""Small programs with known rank-check results, in configurable units."""

from typing import NamedTuple

import casadi as ca
import numpy as np

from mpc2c import Program
from mpc2c.rank.check import check_rank_condition
from mpc2c.signals import get_bounds
from mpc2c.solve.program import ProgramSolver


def build_program(cost, constraints=None, region=(-1, 1), outputs="xy", guess=0, units=(1, 1, 1)):
    """Minimize cost(x, y, d) subject to constraints(x, y, d) <= 0, or == 0 for a name ending "==".

    `units` multiply the cost, the variable x and the first constraint. `outputs` selects among
    x, y and m, the first constraint's multiplier.
    """
    opti = ca.Opti()
    scaled_x, y, d = opti.variable(), opti.variable(), opti.parameter()
    x = scaled_x / units[1]
    opti.minimize(units[0] * cost(x, y, d))
    opti.set_initial(scaled_x, guess * units[1])
    names = {"x": scaled_x, "y": y}
    values = dict(names)
    for i, (name, expression) in enumerate((constraints(x, y, d) if constraints else {}).items()):
        expression = expression * (1 if i else units[2])
        names[name] = expression == 0 if name.endswith("==") else expression <= 0
        opti.subject_to(names[name])
        values.setdefault("m", opti.dual(names[name]))
    return Program(opti, {"d": (d, region)}, {n: values[n] for n in outputs}, names=names)


def sample_inputs(problem, count, seed=0):
    low, high = get_bounds(problem.inputs)
    return np.random.default_rng(seed).uniform(low, high, (count, len(low)))


def run_rank_check(problem, solver=None, sample_count=300, seed=0, **options):
    solver = solver or ProgramSolver(problem.nlp)
    solutions = solver.solve(sample_inputs(problem, sample_count, seed))
    return check_rank_condition(problem.nlp, solutions, solver, seed=seed, **options)


def quadratic_cost(x, y, d):
    return (x - d) ** 2 + (y - x) ** 2


class ReferenceProgram(NamedTuple):
    arguments: dict
    """For `build_program`."""
    verdict: str
    finding_kinds: set
    blocks_training: bool = False


REFERENCE_PROGRAMS = {
    "regular": ReferenceProgram(
        {"cost": quadratic_cost, "constraints": lambda x, y, d: {"sum==": x + y - 1}},
        "proved",
        set(),
    ),
    "kink": ReferenceProgram(
        {"cost": quadratic_cost, "constraints": lambda x, y, d: {"upper": x - 0.3}},
        "proved",
        {"kink"},
    ),
    "jump": ReferenceProgram(
        {"cost": lambda x, y, d: (x**2 - 1) ** 2 + (d - 0.2) * x + (y - d) ** 2}, "fails", {"jump"}
    ),
    "dependent": ReferenceProgram(
        {
            "cost": quadratic_cost,
            "constraints": lambda x, y, d: {"a": x + y + 3, "b": 2 * x + 2 * y + 6},
        },
        "fails",
        {"dependent"},
    ),
    "flat": ReferenceProgram(
        {"cost": lambda x, y, d: (x + y - d) ** 2}, "fails", {"flat"}, blocks_training=True
    ),
    "saddle": ReferenceProgram({"cost": lambda x, y, d: (x - d) ** 2 - y**2}, "fails", {"saddle"}),
    "infeasible": ReferenceProgram(
        {
            "cost": lambda x, y, d: (x - 2) ** 2 + (y - d) ** 2,
            "constraints": lambda x, y, d: {"upper": x - d, "lower": -0.5 - x},
        },
        "holds",
        {"infeasible"},
    ),
    "unsolved": ReferenceProgram(
        {"cost": lambda x, y, d: (x - ca.sqrt(d + 0.5)) ** 2 + (y - d) ** 2}, "holds", {"unsolved"}
    ),
}
