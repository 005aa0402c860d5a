"""Models whose controllers have state, and such controllers with no training."""

from functools import cache

import casadi as ca
import numpy as np

from mpc2c import MPC, Disturbance, Input, Measurement, Plant, State, Uncertain, load_model
from mpc2c.codegen.compiled import CompiledPolicy
from mpc2c.estimation.synthesis import build_controller
from mpc2c.integer.quantize import quantize
from mpc2c.network.dense import Feature, Layer, Network
from mpc2c.problem.regulator import linearize_problem
from mpc2c.signals import Signal, get_half_widths


def create_motor(*, measured="angle", rate_limits=(-300, 300), delay=1, load=True, **options):
    """With `measured=None` and `load=False`, there is no estimator."""
    sensor = Measurement(lambda x: x[measured], noise=5e-4)
    plant = Plant(
        lambda x, u, p: [x.speed, (0.02 * u.voltage - 2e-3 * x.speed - p.load) / p.inertia],
        states={
            "angle": State("rad", region=(-2, 2)),
            "speed": State("rad/s", region=(-10, 10), limits=(-30, 30), penalty=50),
        },
        inputs={"voltage": Input("V", limits=(-6, 6), rate_limits=rate_limits)},
        parameters={
            "inertia": Uncertain(5e-4, region=(4e-4, 6e-4)),
            "load": Disturbance("N m", region=(-0.02, 0.02)) if load else 0.0,
        },
        measurements={"encoder": sensor} if measured else None,
        delay=delay,
    )
    defaults = {
        "horizon": 30,
        "cost": lambda x, u: x.angle**2 + 2e-3 * x.speed**2,
        "input_change_cost": lambda du: 0.01 * du.voltage**2,
        "terminal_cost": "lqr",
    }
    return MPC(plant, dt=0.01, **defaults | options)


def create_pendulum():
    """The built-in swing-up, from the counts of its two encoders."""
    problem = load_model("swingup").problem
    original, constants = problem.plant, list(problem.constants.values())
    plant = Plant(
        lambda x, u: ca.vertcat(original.function(x[:3], u[0], constants), x.wheel),
        states=original.states | {"wheel_angle": State("rad", periodic=True)},
        inputs=original.inputs,
        measurements={
            "pivot": Measurement(lambda x: x.angle, "rad", noise=4.5e-4),
            "motor": Measurement(lambda x: x.wheel_angle - x.angle, "rad", noise=1.9e-3),
        },
    )
    return MPC(
        plant,
        problem.dt,
        problem.horizon,
        lambda x, u: problem.evaluate_stage(x[:3], u[0], []).cost,
        lambda x: problem.evaluate_stage(x[:3], 0, []).terminal_cost,
        {"angle": np.pi},
    )


@cache
def get_problem(name):
    factories = {
        "motor": create_motor,
        "delayed": lambda: create_motor(measured=None, load=False, delay=2),
        "pendulum": create_pendulum,
    }
    return factories[name]() if name in factories else load_model(name).problem


def create_linear_network(mpc, parameter_gain=1.0):
    """Return the LQR law about the target, with its response to the parameters scaled."""
    scale, center, count = get_half_widths(mpc.inputs), mpc.equilibrium.input, len(mpc.states)
    gain = linearize_problem(mpc).iterate_riccati(2_000)[1]
    gain = get_half_widths(mpc.outputs)[:, None] * gain / scale[:count]
    columns = []
    for offset in np.diag(scale)[count:]:
        state, control = (v.full().ravel() for v in mpc.target_function((center + offset)[count:]))
        columns.append(control - mpc.equilibrium.output - gain @ (state - center[:count]))
    weight = np.column_stack([gain * scale[:count], *(parameter_gain * c for c in columns)])
    radii = np.where(np.arange(len(scale)) < count, 4, 1) * scale
    inputs = tuple(
        s if s.periodic else Signal(s.name, s.unit, float(c - r), float(c + r))
        for s, c, r in zip(mpc.inputs, center, radii, strict=True)
    )
    features = tuple(Feature(i, center=center[i], scale=scale[i]) for i in range(len(scale)))
    layers = (Layer(weight, mpc.equilibrium.output),)
    return Network(inputs, mpc.outputs, features, layers, mpc.equilibrium)


def compile_controller(mpc, network):
    quantized_network = quantize(network, tolerance=2e-3)
    return CompiledPolicy(quantized_network, build_controller(mpc, quantized_network))


@cache
def get_policy(name):
    mpc = get_problem(name)
    return compile_controller(mpc, create_linear_network(mpc))
