"""Problem P8: a planned swing-up, tracked by the solver and by the quantized network.

The network runs on the host as the exported C, and then on the target over its serial port.
"""

import numpy as np
from common import print_call_times, run_from_command_line

import mpc2c
from mpc2c.codegen.compiled import CompiledPolicy
from mpc2c.hil.timing import measure_timing
from mpc2c.loop.receding_horizon import RecedingHorizonController
from mpc2c.loop.rollout import get_region_center, simulate
from mpc2c.pipeline.stages.target import FIRMWARE_DIRECTORY
from mpc2c.target.connect import connect


def simulate_tracking(mpc, controller):
    """Return one rollout from the hanging equilibrium, as rows of (x1, x2, x3, r1, r2, r3)."""
    return simulate(mpc, controller, get_region_center(mpc), mpc.steps).inputs[0]


def compute_tracking_mse(rollout):
    """Return the mean squared difference between the angle and its reference."""
    return np.mean((rollout[:, 0] - rollout[:, 3]) ** 2)


def print_report(mpc, network, session, call_count=1_000):
    controllers = {
        "solver": RecedingHorizonController(mpc),
        "network": CompiledPolicy(network),
        session.target: lambda x: network.decode(session.evaluate(network.encode(x))["outputs"]),
    }
    rollouts = {
        name: simulate_tracking(mpc, controller) for name, controller in controllers.items()
    }
    print(f"{'':10}{'MSE, rad^2':>12}{'of solver':>12}{'final angle':>12}")
    for name, rollout in rollouts.items():
        ratio = compute_tracking_mse(rollout) / compute_tracking_mse(rollouts["solver"])
        print(f"{name:10}{compute_tracking_mse(rollout):12.6f}{ratio:12.4f}{rollout[-1, 0]:12.4f}")

    points = np.resize(rollouts["solver"], (call_count, len(mpc.inputs)))
    solvers = {"solver": RecedingHorizonController(mpc), "network": controllers["network"]}
    print_call_times(solvers, points)
    print(f"\nMeasured on the target: {measure_timing(session, network, call_count).text}")


if __name__ == "__main__":
    result = run_from_command_line("paper", __doc__, until="build")
    network = result.controller
    print(f"Layer sizes: {network.sizes}")
    with connect(
        result.summary["build"]["target"], result.folder / FIRMWARE_DIRECTORY, network
    ) as session:
        print_report(mpc2c.load_model("paper").problem, network, session)
