"""Small MPCs whose answers are known."""

from functools import cache

import numpy as np
from scipy.linalg import solve_discrete_are

from mpc2c import MPC, Input, Plant, State, load_model

DT = 0.1
A, B = np.array([[1, DT], [0, 1]]), np.array([[DT**2 / 2], [DT]])
Q, R = np.diag([1.0, 0.2]), np.array([[0.1]])
P = solve_discrete_are(A, B, Q, R)
LQR = -np.linalg.solve(R + B.T @ P @ B, B.T @ P @ A)


def cart(force=10.0, speed=None, metre=1.0, money=1.0, **settings):
    """A double integrator, under the LQR until a limit binds. `metre` and `money` rescale it."""
    plant = Plant(
        lambda x, u: {"position": x.speed, "speed": u.force * metre},
        states={
            "position": State("m", region=(-metre, metre)),
            "speed": State(
                "m/s",
                region=(-0.5 * metre, 0.5 * metre),
                limits=speed and (-speed * metre, speed * metre),
            ),
        },
        inputs={"force": Input("N", limits=(-force, force))},
    )

    def form(matrix, x):
        p, v = x.position / metre, x.speed / metre
        return money * (matrix[0, 0] * p * p + 2 * matrix[0, 1] * p * v + matrix[1, 1] * v * v)

    defaults = {
        "dt": DT,
        "horizon": 20,
        "cost": lambda x, u: form(Q, x) + money * R[0, 0] * u.force**2,
        "terminal_cost": lambda x: form(P, x),
    }
    return MPC(plant, **(defaults | settings))


@cache
def built_in(name):
    return load_model(name).problem
