"""Problem P6 of López-Rojas and Cruz-Villar: one step of sequential quadratic programming on

    minimize (x1 - 5)^4 + (x2 - 3)^2  subject to  3 x1 - x2^2 + 2 <= 0.

From an iterate (x1, x2) and its multiplier lam, it returns the step (d1, d2) and the next
multiplier mu. The input ranges contain every iterate from (0, 3.5) with lam = 0.5, and exclude
x1 = 5 and lam = 1, where the Hessian is singular.
"""

from casadi import Opti

from mpc2c import Program

opti = Opti()
d1, d2 = opti.variable(), opti.variable()
x1, x2, lam = opti.parameter(), opti.parameter(), opti.parameter()

opti.minimize(
    6 * d1**2 * (x1 - 5) ** 2 + (1 - lam) * d2**2 + 4 * d1 * (x1 - 5) ** 3 + 2 * d2 * (x2 - 3)
)
linearized = 3 * x1 - x2**2 + 2 + 3 * d1 - 2 * x2 * d2 <= 0
opti.subject_to(linearized)

problem = Program(
    opti,
    inputs={"x1": (x1, (-0.1, 4.6)), "x2": (x2, (2.6, 4.1)), "lam": (lam, (0, 0.55))},
    outputs={"mu": opti.dual(linearized), "d1": d1, "d2": d2},
    tolerance=0.003,
)
