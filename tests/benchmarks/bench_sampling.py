"""Labeling as problems and counts grow, and the speed of the simulated integer loop."""

import resource
import time

import casadi as ca
import numpy as np

from mpc2c import MPC, Input, Plant, State, load_model
from mpc2c.codegen.compiled import CompiledPolicy
from mpc2c.files import ASSET_ROOT
from mpc2c.integer.quantize import quantize
from mpc2c.loop.criteria import estimate_convergence_criteria
from mpc2c.loop.rollout import sample_region, simulate
from mpc2c.network.onnx_read import read_onnx
from mpc2c.sampling.sample import generate_samples


def build_pendulum_chain(masses, horizon):
    """Pendulums joined by springs, with a motor on every second one."""

    def dynamics(x, u):
        angles = [0, *(x[f"angle {i}"] for i in range(masses)), 0]
        derivatives = {}
        for i in range(masses):
            spring = angles[i] - 2 * angles[i + 1] + angles[i + 2]
            torque = 0 if i % 2 else u[f"motor {i}"]
            derivatives[f"angle {i}"] = x[f"rate {i}"]
            derivatives[f"rate {i}"] = (
                3 * spring - ca.sin(angles[i + 1]) - 0.3 * x[f"rate {i}"] + torque
            )
        return derivatives

    states = {f"{n} {i}": State(region=(-1, 1)) for i in range(masses) for n in ("angle", "rate")}
    inputs = {f"motor {i}": Input(limits=(-2, 2)) for i in range(0, masses, 2)}
    plant = Plant(dynamics, states, inputs)
    return MPC(plant, 0.1, horizon, lambda x, u: sum(v**2 for v in x) + 0.1 * sum(v**2 for v in u))


def measure_wall_time(function, *arguments):
    start_time = time.perf_counter()
    return function(*arguments), time.perf_counter() - start_time


def main():
    swingup = load_model("swingup").problem
    policy = CompiledPolicy(quantize(read_onnx(ASSET_ROOT / "models/swingup.onnx"), tolerance=0.05))
    initial_states = sample_region(swingup, 1_000, np.random.default_rng(0))
    seconds = min(
        measure_wall_time(simulate, swingup, policy, initial_states, 1_000)[1] for _ in range(3)
    )
    print(f"integer swing-up loop: {1 / seconds:.1f} million steps a second")

    balance = estimate_convergence_criteria(load_model("balance").problem)
    generate_samples(balance, 5_000)  # starts the workers
    for count in (10_000, 1_000_000):
        samples, seconds = measure_wall_time(generate_samples, balance, count)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
        rate = len(samples.inputs) / seconds
        print(f"balance: {count:,} labels at {rate:,.0f} a second, {peak:.0f} MB")

    for masses, horizon in [(1, 10), (1, 200), (6, 10), (6, 50), (6, 200)]:
        mpc = build_pendulum_chain(masses, horizon)
        criteria, setup_seconds = measure_wall_time(estimate_convergence_criteria, mpc)
        samples, seconds = measure_wall_time(generate_samples, criteria, 10_000)
        rate = len(samples.inputs) / seconds
        size = f"{2 * masses} states, horizon {horizon}"
        print(f"{size}: ready in {setup_seconds:.1f} s, {rate:,.0f} labels a second")


if __name__ == "__main__":
    main()
