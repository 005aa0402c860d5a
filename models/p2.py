"""Problem P2 of López-Rojas and Cruz-Villar: the point nearest (d1, d2) with x1 at most d3.

Its solution is x1 = min(d1, d3) and x2 = d2, with a kink where d1 = d3.
"""

from casadi import Opti

from mpc2c import Program

opti = Opti()
x1, x2 = opti.variable(), opti.variable()
d1, d2, d3 = opti.parameter(), opti.parameter(), opti.parameter()

opti.minimize((x1 - d1) ** 2 + (x2 - d2) ** 2)
opti.subject_to(x1 <= d3)

problem = Program(
    opti,
    inputs={"d1": (d1, (0, 2)), "d2": (d2, (0, 2)), "d3": (d3, (0, 2))},
    outputs={"x1": x1, "x2": x2},
)
