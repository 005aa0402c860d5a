"""Balance a pole on a cart, and center the cart within the track's limits."""

from casadi import cos, sin

from mpc2c import MPC, Input, Plant, State

GRAVITY = 9.81  # m/s^2


def dynamics(x, u, p):
    s, c = sin(x.angle), cos(x.angle)
    net_force = u.force + p.pole * s * (p.length * x.rate**2 - GRAVITY * c)
    acceleration = net_force / (p.cart + p.pole * s**2)
    return {
        "position": x.speed,
        "speed": acceleration,
        "angle": x.rate,
        "rate": (GRAVITY * s - acceleration * c) / p.length,
    }


def state_cost(x):
    return x.position**2 + 0.1 * x.speed**2 + 10 * x.angle**2 + 0.1 * x.rate**2


plant = Plant(
    dynamics,
    states={
        "position": State("m", region=(-0.25, 0.25), limits=(-0.5, 0.5)),
        "speed": State("m/s", region=(-0.5, 0.5)),
        "angle": State("rad", region=(-0.2, 0.2)),
        "rate": State("rad/s", region=(-0.5, 0.5)),
    },
    inputs={"force": Input("N", limits=(-10, 10))},
    parameters={"cart": 0.8, "pole": 0.2, "length": 0.4},  # kg, kg, m
)
problem = MPC(
    plant,
    dt=0.025,
    horizon=40,
    cost=lambda x, u: state_cost(x) + 0.1 * u.force**2,
    terminal_cost=lambda x: 20 * state_cost(x),
)
