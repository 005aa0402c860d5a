"""Keep an inertia-wheel pendulum near its upright position, where the angle is pi."""

from casadi import pi, sin

from mpc2c import MPC, Input, Plant, State

MASS, LENGTH = 0.3, 0.12  # kg, m


def dynamics(x, u, p):
    wheel_torque = u.torque - p.wheel_friction * x.wheel
    return {
        "angle": x.rate,
        "rate": -(p.mgl * sin(x.angle) + p.friction * x.rate + wheel_torque) / p.inertia,
        "wheel": wheel_torque / p.wheel_inertia,
    }


def state_cost(x):
    return 10 * (x.angle - pi) ** 2 + 0.1 * x.rate**2 + 1e-4 * x.wheel**2


plant = Plant(
    dynamics,
    states={
        "angle": State("rad", region=(pi - 0.3, pi + 0.3)),
        "rate": State("rad/s", region=(-2, 2)),
        "wheel": State("rad/s", region=(-150, 150)),
    },
    inputs={"torque": Input("N m", limits=(-0.15, 0.15))},
    parameters={
        "inertia": MASS * LENGTH**2,
        "mgl": MASS * 9.81 * LENGTH,
        "friction": 1e-4,
        "wheel_inertia": 2.5e-4,
        "wheel_friction": 1e-5,
    },
)
problem = MPC(
    plant,
    dt=0.02,
    horizon=30,
    cost=lambda x, u: state_cost(x) + 10 * u.torque**2,
    terminal_cost=state_cost,
    setpoint={"angle": pi},
)
