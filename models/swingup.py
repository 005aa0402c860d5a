"""Swing an inertia-wheel pendulum up from any angle, and hold it there.

The constants describe the rig at github.com/gtumang/ESC-RWPendulum. Its motor cannot lift the
pendulum directly, so the controller has to plan swings. The angle is 0 hanging and pi upright.
"""

from casadi import cos, pi, sin

from mpc2c import MPC, Encoder, Input, Motor, Plant, Rig, State

CONSTANTS = {
    "inertia": 5.58e-3,  # kg m^2
    "mgl": 0.346,  # N m
    "friction": 2.2e-3,  # N m s
    "wheel_inertia": 1.318e-3,  # kg m^2
    "wheel_friction": 7.88e-3,  # N m s, with the back-EMF
}
STALL_TORQUE = 0.3136  # N m


def dynamics(x, u, p):
    wheel_torque = u.torque - p.wheel_friction * x.wheel
    return {
        "angle": x.rate,
        "rate": -(p.mgl * sin(x.angle) + p.friction * x.rate + wheel_torque) / p.inertia,
        "wheel": wheel_torque / p.wheel_inertia,
    }


def state_cost(x):
    return 20 * (1 + cos(x.angle)) + 0.1 * x.rate**2 + 1e-3 * x.wheel**2


plant = Plant(
    dynamics,
    states={
        "angle": State("rad", region=(-pi, pi), periodic=True),
        "rate": State("rad/s", region=(-10, 10)),
        "wheel": State("rad/s", region=(-30, 30)),
    },
    inputs={"torque": Input("N m", limits=(-STALL_TORQUE, STALL_TORQUE))},
    parameters=CONSTANTS,
)
problem = MPC(
    plant,
    dt=0.02,
    horizon=60,
    cost=lambda x, u: state_cost(x) + 5 * u.torque**2,
    terminal_cost=lambda x: 20 * state_cost(x),
    setpoint={"angle": pi},
)

rig = Rig(
    encoders=[
        Encoder(pins=(18, 19), counts=4000, position="angle", speed="rate"),
        Encoder(pins=(32, 33), counts=980, speed="wheel", relative_to="rate"),
    ],
    motors=[Motor("torque", pwm=25, direction=(26, 27), dead_zone=0.2)],
    button=4,
    led=2,
)
