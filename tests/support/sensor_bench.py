"""A test bench with one of each sensor and actuator. Each sensor measures a state directly."""

from functools import cache
from pathlib import Path

import numpy as np
from casadi import sin

from mpc2c import (
    AS5600,
    MPC,
    MPU6050,
    AnalogInput,
    CustomActuator,
    CustomSensor,
    Input,
    Motor,
    Plant,
    Rig,
    State,
)
from mpc2c.integer.quantize import quantize
from mpc2c.network.dense import Feature, Layer, Network
from support.rigs import DT, RigCase

HOOKS_PATH = Path(__file__).parents[1] / "firmware" / "hooks.c"
PWM_PIN, BRAKE_PIN, ENABLE_PIN, ADC_PIN = 25, 27, 33, 39


@cache
def get_bench_problem(dt=DT):
    """A servo at the set point 0, a heater, and four states that only decay."""
    plant = Plant(
        lambda x, u: {
            "angle": x.rate,
            "rate": 60 * u.drive - 10 * x.rate,
            "tilt": -5 * sin(x.tilt),
            "heat": 20 * u.power - 2 * x.heat,
            **{name: -5 * getattr(x, name) for name in ("spin", "push", "level")},
        },
        states={
            "angle": State("rad", region=(-2, 2)),
            "rate": State("rad/s", region=(-10, 10)),
            "heat": State("K", region=(-5, 5)),
            "tilt": State("rad", periodic=True),
            "spin": State("deg/s", region=(-900, 900)),
            "push": State("m/s^2", region=(-15, 15)),
            "level": State("m", region=(-1, 1)),
        },
        inputs={"drive": Input(limits=(-1, 1)), "power": Input(limits=(-1, 1))},
    )

    def cost(x, u):
        return 10 * x.angle**2 + 0.1 * x.rate**2 + x.heat**2 + u.drive**2 + u.power**2

    return MPC(plant, dt, 30, cost, steps=150)


def build_imu(**changes):
    options = {"pins": (21, 22), "gyro": {"spin": "-y"}, "accelerometer": {"push": "y"}}
    options |= {"tilt": {"tilt": ("-x", "z")}, "gyro_range": 1000, "accelerometer_range": 8}
    return MPU6050(**options | changes)


def build_bench_rig(imu=None, encoder=None, analog=None, **changes):
    """`imu`, `encoder` and `analog` are changes to the arguments of those sensors."""
    encoder_options = {"pins": (21, 22), "position": "angle", "speed": "rate"}
    encoder_options |= {"zero": 2.5, "reverse": True}
    analog_options = {"pin": ADC_PIN, "scale": -1e-3, "offset": 2}
    options = {
        "encoders": [AS5600(**encoder_options | (encoder or {}))],
        "sensors": [
            build_imu(**imu or {}),
            AnalogInput("level", **analog_options | (analog or {})),
            CustomSensor("heat", scale=0.01, offset=-1, limits=(-1000, 1000)),
        ],
        "motors": [
            Motor("drive", pwm=PWM_PIN, direction=26, inverted=True, brake=BRAKE_PIN),
            CustomActuator("power", enable=ENABLE_PIN, reverse=True),
        ],
        "hooks": HOOKS_PATH,
        "button": 4,
    }
    return Rig(**options | changes)


@cache
def get_bench():
    mpc = get_bench_problem()
    layer = Layer(np.array([[-2, -0.15, 0], [0, 0, -0.2]]), np.zeros(2))
    network = Network(mpc.inputs, mpc.outputs, tuple(map(Feature, range(3))), (layer,))
    return RigCase(quantize(network), mpc, build_bench_rig())
