"""Move a geared DC servo's arm to a goal, from one encoder, under an unknown load.

The arm hangs at an angle of 0. The controller estimates the speed and the load, and holds the goal
with no steady-state error. The constants are typical of a 12 V motor with a 30:1 gearbox.
"""

from casadi import pi, sin

from mpc2c import (
    MPC,
    Disturbance,
    Encoder,
    Input,
    Measurement,
    Motor,
    Parameter,
    Plant,
    Rig,
    State,
    Uncertain,
)

ENCODER_COUNT = 2 * pi / 1920  # rad


def dynamics(x, u, p):
    torque = p.torque_gain * u.voltage - p.damping * x.speed - p.mgl * sin(x.angle) - p.load
    return {"angle": x.speed, "speed": torque / p.inertia}


plant = Plant(
    dynamics,
    states={
        "angle": State("rad", region=(-1.5, 1.5)),
        "speed": State("rad/s", region=(-8, 8)),
    },
    inputs={"voltage": Input("V", limits=(-12, 12), rate_limits=(-600, 600))},
    parameters={
        "torque_gain": Uncertain(0.1, region=(0.085, 0.115)),  # N m / V
        "inertia": Uncertain(6e-3, region=(5e-3, 7.5e-3)),  # kg m^2
        "damping": 0.035,  # N m s, with the back-EMF
        "mgl": 0.1,  # N m
        "load": Disturbance("N m", region=(-0.3, 0.3)),
    },
    # Rounding to whole counts has a standard deviation of a count over the square root of 12.
    measurements={"encoder": Measurement(lambda x: x.angle, "rad", noise=ENCODER_COUNT / 12**0.5)},
    delay=1,
)
problem = MPC(
    plant,
    dt=0.01,
    horizon=25,
    cost=lambda x, u, p: (x.angle - p.goal) ** 2 + 2e-3 * x.speed**2 + 1e-4 * u.voltage**2,
    input_change_cost=lambda du: 1e-3 * du.voltage**2,
    terminal_cost="lqr",
    parameters={"goal": Parameter("rad", region=(-1.5, 1.5), tracks="angle")},
)

rig = Rig(
    encoders=[Encoder(pins=(18, 19), counts=1920, position="encoder")],
    motors=[Motor("voltage", pwm=25, direction=(26, 27))],
    button=4,
    led=2,
)
