"""Bring a small quadrotor to a hover at the origin: twelve states and four rotors."""

from casadi import cos, sin, tan

from mpc2c import MPC, Input, Plant, State

GRAVITY, MASS = 9.81, 0.5  # m/s^2, kg
HOVER_THRUST = MASS * GRAVITY / 4  # N for each rotor
ROTORS = ("front", "left", "back", "right")


def dynamics(x, u, p):
    acceleration = sum(u) / p.mass
    sr, cr, sp, cp = sin(x.roll), cos(x.roll), sin(x.pitch), cos(x.pitch)
    sy, cy = sin(x.yaw), cos(x.yaw)
    projected_rate = x.q * sr + x.r * cr
    gyroscopic = (p.yaw_inertia - p.tilt_inertia) / p.tilt_inertia * x.r
    return {
        "x": x.vx,
        "y": x.vy,
        "z": x.vz,
        "vx": acceleration * (cy * sp * cr + sy * sr),
        "vy": acceleration * (sy * sp * cr - cy * sr),
        "vz": acceleration * cp * cr - GRAVITY,
        "roll": x.p + projected_rate * tan(x.pitch),
        "pitch": x.q * cr - x.r * sr,
        "yaw": projected_rate / cp,
        "p": p.arm * (u.left - u.right) / p.tilt_inertia - gyroscopic * x.q,
        "q": p.arm * (u.back - u.front) / p.tilt_inertia + gyroscopic * x.p,
        "r": p.drag * (u.front + u.back - u.left - u.right) / p.yaw_inertia,
    }


STATE_GROUPS = [  # names, unit, half-width of the region, cost weight
    (("x", "y", "z"), "m", 1.0, 10),
    (("vx", "vy", "vz"), "m/s", 1.0, 1),
    (("roll", "pitch", "yaw"), "rad", 0.3, 10),
    (("p", "q", "r"), "rad/s", 1.0, 0.2),
]


def state_cost(x):
    return sum(weight * x[name] ** 2 for names, _, _, weight in STATE_GROUPS for name in names)


plant = Plant(
    dynamics,
    states={
        n: State(unit, region=(-half_width, half_width))
        for names, unit, half_width, _ in STATE_GROUPS
        for n in names
    },
    inputs={rotor: Input("N", limits=(0, 3)) for rotor in ROTORS},
    parameters={
        "mass": MASS,
        "arm": 0.17,  # m
        "drag": 0.016,  # N m of yaw torque for each N of thrust
        "tilt_inertia": 3.2e-3,  # kg m^2
        "yaw_inertia": 5.5e-3,
    },
)
problem = MPC(
    plant,
    dt=0.04,
    horizon=25,
    cost=lambda x, u: state_cost(x) + 2 * sum((thrust - HOVER_THRUST) ** 2 for thrust in u),
    terminal_cost=lambda x: 10 * state_cost(x),
)
