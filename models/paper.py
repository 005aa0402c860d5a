"""P8 of Lopez-Rojas and Cruz-Villar (doi:10.1007/s00521-023-09203-7), on the swing-up rig.

The horizon is two Euler steps, 15 ms, which is too short to plan a swing-up. The MPC tracks a
reference that is computed offline. The names are the paper's: x1 is the angle, x2 its rate
and x3 the wheel's speed.
"""

import casadi as ca
import numpy as np

from mpc2c import MPC, Input, Parameter, Plant, State

H = 0.0075  # s
MAX_TORQUE = 0.3136  # N m
CONSTANTS = {"ml2": 5.58e-3, "mgl": 0.346, "k": 2.2e-3, "jd": 1.318e-3, "k1": 7.88e-3}


def dynamics(x, u, p):
    wheel_torque = u.u - p.k1 * x.x3
    return {
        "x1": x.x2,
        "x2": -(p.mgl * ca.sin(x.x1) + p.k * x.x2 + wheel_torque) / p.ml2,
        "x3": wheel_torque / p.jd,
    }


plant = Plant(
    dynamics,
    states={
        "x1": State("rad", region=(-0.02, 0.02)),
        "x2": State("rad/s", region=(-0.2, 0.2)),
        "x3": State("rad/s", region=(-1, 1)),
    },
    inputs={"u": Input("N m", limits=(-MAX_TORQUE, MAX_TORQUE))},
    parameters=CONSTANTS,
)


def plan_swing_up(steps=240):
    """Return the minimum-effort swing-up in 1.8 s, within 80% of the torque limit."""
    opti = ca.Opti()
    x, u = opti.variable(3, steps + 1), opti.variable(1, steps)
    opti.minimize(ca.sumsqr(u / MAX_TORQUE))
    derivatives = plant.function.map(steps)(x[:, :-1], u, list(CONSTANTS.values()))
    opti.subject_to(x[:, 1:] == x[:, :-1] + H * derivatives)
    opti.subject_to([x[:, 0] == 0, x[:, -1] == ca.vertcat(ca.pi, 0, 0)])
    opti.subject_to(opti.bounded(-0.8 * MAX_TORQUE, u, 0.8 * MAX_TORQUE))
    time = np.linspace(0, 1, steps + 1)
    opti.set_initial(x[0, :], np.pi * time * np.cos(3.5 * np.pi * (1 - time)))
    opti.solver("ipopt", {"print_time": False}, {"print_level": 0, "sb": "yes"})
    return opti.solve().value(x).round(9)


def tracking_cost(x, p):
    return p.p1 * (x.x1 - p.r1) ** 2 + p.p2 * (x.x2 - p.r2) ** 2 + p.p3 * (x.x3 - p.r3) ** 2


r1, r2, r3 = plan_swing_up()
problem = MPC(
    plant,
    dt=H,
    horizon=2,
    integrator="euler",
    cost=lambda x, u: 0,
    terminal_cost=tracking_cost,
    parameters={
        "r1": Parameter("rad", region=(-3.5, 3.5), tracks="x1"),
        "r2": Parameter("rad/s", region=(-20, 20), tracks="x2"),
        "r3": Parameter("rad/s", region=(-40, 40), tracks="x3"),
        "p1": 1e5,
        "p2": 0.1,
        "p3": 1e-3,
    },
    reference={"r1": r1, "r2": r2, "r3": r3},
    steps=533,  # 4 s
)
