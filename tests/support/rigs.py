"""Test rigs with linear controllers: a two-axis stage, a pendulum, an arm and a DC servo."""

from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from casadi import pi, sin

from mpc2c import MPC, Encoder, Input, Motor, Parameter, Plant, Rig, State
from mpc2c.integer.network import IntegerNetwork
from mpc2c.integer.quantize import quantize
from mpc2c.link.session import Session
from mpc2c.network.dense import Feature, Layer, Network
from mpc2c.problem.load import load_model
from mpc2c.rig.simulation import SimulatedRig
from mpc2c.signals import Signal
from mpc2c.target.build import compile_project
from support.targets import compile_native, open_target_port, write_project

DT = 0.01
GOALS = np.linspace(0, 0.1, 50)


class RigCase(NamedTuple):
    quantized_network: IntegerNetwork
    mpc: MPC
    rig: Rig

    @property
    def project_options(self):
        return {"mpc": self.mpc, "rig": self.rig}


def build_stage_problem(**changes):
    """A slide that follows `goal`, and a turntable that holds 1 rad."""
    plant = Plant(
        lambda x, u: {
            "position": x.speed,
            "speed": 4 * u.force - x.speed,
            "angle": x.spin,
            "spin": 50 * u.twist - x.spin,
        },
        states={
            "position": State("m", region=(-0.2, 0.2)),
            "speed": State("m/s", region=(-0.3, 0.3)),
            "angle": State("rad", periodic=True),
            "spin": State("rad/s", region=(-3, 3)),
        },
        inputs={"force": Input("N", limits=(-2, 2)), "twist": Input("N m", limits=(-1, 1))},
        parameters={"goal": Parameter("m", region=(-0.2, 0.2), tracks="position")},
    )

    def cost(x, u, p):
        slide = 400 * (x.position - p.goal) ** 2 + 4 * x.speed**2 + 0.1 * u.force**2
        return slide + 4 * (x.angle - 1) ** 2 + 0.04 * x.spin**2 + u.twist**2

    settings = {"dt": DT, "horizon": 30, "setpoint": {"angle": 1}, "steps": 120}
    return MPC(plant, cost=cost, reference={"goal": GOALS}, **settings | changes)


def build_stage_rig(**changes):
    options = {
        "encoders": [
            Encoder(
                pins=(34, 35),
                counts=2000,
                travel=0.04,
                position="position",
                speed="speed",
                zero=-0.15,
            ),
            Encoder(pins=(18, 19), counts=4095.5, position="angle", speed="spin", reverse=True),
        ],
        "motors": [
            Motor("twist", pwm=(32, 33), inverted=True, reverse=True, full_scale=1.25),
            Motor("force", pwm=25, direction=(26, 27), dead_zone=0.2),
        ],
        "button": 4,
        "led": 2,
    }
    return Rig(**options | changes)


@cache
def get_stage():
    mpc = build_stage_problem()
    inputs = (
        Signal("position", "m", -1, 1),
        Signal("speed", "m/s", -2, 2),
        mpc.inputs[2],
        Signal("spin", "rad/s", -40, 40),
        mpc.inputs[4],
    )
    features = (Feature(0, subtrahend=4), Feature(1), Feature(2, center=1), Feature(3))
    layer = Layer(np.array([[-25, -5, 0, 0], [0, 0, -2, -0.4]]), np.zeros(2))
    network = Network(inputs, mpc.outputs, features, (layer,), mpc.equilibrium)
    return RigCase(quantize(network), mpc, build_stage_rig())


def compile_stage(tmp_path_factory, target):
    """Return the project directory. The native program is built with the sanitizers."""
    return _compile_stage(tmp_path_factory.getbasetemp() / f"stage-{target}", target)


@cache
def _compile_stage(directory, target):
    write_project(directory, get_stage().quantized_network, **get_stage().project_options)
    compile_project(directory, target, sanitize=target == "native")
    return directory


def build_linear_case(mpc, rig, gains, bias=0.0):
    """`gains` are by input name. The domain is three times as wide as the region."""
    inputs = tuple(
        s if s.periodic else replace(s, low=2 * s.low - s.high, high=2 * s.high - s.low)
        for s in mpc.inputs
    )
    names = [signal.name for signal in inputs]
    features = tuple(Feature(names.index(name)) for name in gains)
    layer = Layer(np.array([list(gains.values())], float), np.array([bias]))
    return RigCase(quantize(Network(inputs, mpc.outputs, features, (layer,))), mpc, rig)


@contextmanager
def connect_native(directory, case):
    program = compile_native(
        write_project(directory, case.quantized_network, **case.project_options)
    )
    with open_target_port("native", program) as serial_port:
        yield Session(serial_port)


@contextmanager
def simulate_native(directory, case):
    with connect_native(directory, case) as session:
        simulation = SimulatedRig(session, case.mpc, case.rig)
        simulation.move_to(simulation.point)
        yield simulation


def build_hanging_pendulum(torque, wheel_inertia, wheel_friction, bias):
    """The controller only regulates the wheel speed, so the pendulum keeps hanging."""

    def dynamics(x, u):
        on_wheel = u.torque - wheel_friction * x.wheel
        rate = -(0.355 * sin(x.angle) + 0.01 * x.rate + on_wheel) / 4.572e-3
        return {"angle": x.rate, "rate": rate, "wheel": on_wheel / wheel_inertia}

    model = load_model("swingup")
    inputs = {"torque": Input("N m", limits=(-torque, torque))}
    plant = Plant(dynamics, states=model.problem.plant.states, inputs=inputs)
    mpc = MPC(plant, 0.02, 20, lambda x, u: x.rate**2 + u.torque**2, setpoint={"angle": pi})
    return build_linear_case(mpc, model.rig, {"wheel": -2 * wheel_inertia}, bias)


def build_arm(goal, load, stiffness):
    """When horizontal, the arm needs the fraction `load` of full effort. `stiffness` is Kp."""
    plant = Plant(
        lambda x, u: {"angle": x.rate, "rate": 60 * (u.drive - load * sin(x.angle)) - 4 * x.rate},
        states={"angle": State("rad", region=(-2, 2)), "rate": State("rad/s", region=(-4, 4))},
        inputs={"drive": Input("", limits=(-1, 1))},
        parameters={"goal": Parameter("rad", region=(-2, 2), tracks="angle", nominal=0)},
    )

    def cost(x, u, p):
        return (x.angle - p.goal) ** 2 + u.drive**2

    mpc = MPC(plant, 0.01, 20, cost, reference={"goal": np.linspace(0, goal, 100)})
    rig = Rig(
        encoders=[Encoder(pins=(18, 19), counts=2000, position="angle", speed="rate")],
        motors=[Motor("drive", pwm=25, direction=26)],
        button=4,
    )
    return build_linear_case(mpc, rig, {"angle": -stiffness, "goal": stiffness, "rate": -0.3})


def build_servo(damping=25, dt=0.01, load=0, per_second=1, periodic=False, **encoder):
    """A DC motor whose back-EMF gives the decay rate `damping`, in 1/s."""
    angle = State("rad", periodic=True) if periodic else State("rad", region=(-1, 1))
    plant = Plant(
        lambda x, u: {
            "angle": per_second * x.rate,
            "rate": damping * (2 * (u.volts - load) - x.rate),
        },
        states={"angle": angle, "rate": State("rad/s", region=(-10, 10))},
        inputs={"volts": Input("V", limits=(-12, 12))},
    )
    mpc = MPC(plant, dt, 20, lambda x, u: 100 * x.angle**2 + (u.volts - load) ** 2)
    options = {"pins": (18, 19), "counts": 4000, "position": "angle", "speed": "rate"} | encoder
    rig = Rig(encoders=[Encoder(**options)], motors=[Motor("volts", pwm=25, direction=26)])
    return build_linear_case(mpc, rig, {"angle": -10, "rate": -0.1}, load)
