"""`balance` by do-mpc's approximate MPC and by mpc2c, in one run: labels a second, time, error."""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import casadi as ca
import numpy as np
import onnxruntime
import torch
from threadpoolctl import threadpool_limits

from mpc2c import load_model
from mpc2c.loop.criteria import estimate_convergence_criteria
from mpc2c.loop.rollout import sample_region
from mpc2c.sampling.sample import sample_shards
from mpc2c.signals import get_bounds

with warnings.catch_warnings(action="ignore"):
    import do_mpc

PEER_SAMPLES, PEER_EPOCHS = 3_000, 2_000


def peer_mpc(ours):
    model = do_mpc.model.Model("continuous")
    x = ca.vertcat(*(model.set_variable("_x", state.name) for state in ours.states))
    u = model.set_variable("_u", ours.outputs[0].name)
    change = ours.plant.function(x, u, list(ours.constants.values()))
    for i, state in enumerate(ours.states):
        model.set_rhs(state.name, change[i])
    model.setup()
    mpc, stage = do_mpc.controller.MPC(model), ours.evaluate_stage(model.x.cat, model.u.cat, [])
    mpc.settings.n_horizon, mpc.settings.t_step = ours.horizon, ours.dt
    mpc.settings.supress_ipopt_output()
    mpc.set_objective(mterm=stage.terminal_cost, lterm=stage.cost)
    torque = ours.outputs[0]
    mpc.bounds["lower", "_u", torque.name] = torque.low
    mpc.bounds["upper", "_u", torque.name] = torque.high
    mpc.setup()
    return mpc


def run_peer(ours, directory):
    """Its seconds of sampling and of training, and its network."""
    mpc, (low, high) = peer_mpc(ours), (side[:, None] for side in get_bounds(ours.states))
    sampler = do_mpc.approximateMPC.AMPCSampler(mpc)
    network = do_mpc.approximateMPC.ApproxMPC(mpc)
    sampler.settings.lbx, sampler.settings.ubx = low, high
    network.settings.lbx, network.settings.ubx = (torch.tensor(side) for side in (low, high))
    sampler.settings.n_samples, sampler.settings.dataset_name = PEER_SAMPLES, "balance"
    sampler.settings.data_dir = directory
    network.setup()
    sampler.setup()
    trainer = do_mpc.approximateMPC.Trainer(network)
    trainer.settings.dataset_name, trainer.settings.n_epochs = "balance", PEER_EPOCHS
    trainer.settings.data_dir = trainer.settings.results_dir = directory
    trainer.setup()
    start_time = time.perf_counter()
    sampler.default_sampling()
    sampled = time.perf_counter()
    trainer.default_training()
    return sampled - start_time, time.perf_counter() - sampled, network


def main():
    ours = load_model("balance").problem
    with tempfile.TemporaryDirectory() as directory, threadpool_limits(1):
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            sampling, training, network = run_peer(ours, directory)
        criteria = estimate_convergence_criteria(ours)
        start_time = time.perf_counter()  # one shard at a time runs in this process, on one core
        labels = sum(
            len(s.inputs) for n in range(4) for _, s in sample_shards(criteria, [n], seed=0)
        )
        rate = labels / (time.perf_counter() - start_time)

        start_time = time.perf_counter()
        command = [sys.executable, "-m", "mpc2c", "run", "balance", "-o", f"{directory}/run"]
        cold = os.environ | {"XDG_CACHE_HOME": f"{directory}/cache"}
        subprocess.run(command, check=True, capture_output=True, env=cold)
        total_seconds = time.perf_counter() - start_time
        policy = onnxruntime.InferenceSession(Path(directory, "run", "policy.onnx"))

    points = sample_region(ours, 2_000, np.random.default_rng(99))
    exact = criteria.solver.solve(points)
    points, exact = points[exact.solved], exact.outputs[exact.solved].ravel()
    peer_outputs = np.ravel([network.make_step(point[:, None]) for point in points])
    (our_outputs,) = policy.run(None, {policy.get_inputs()[0].name: points.astype("f")})
    span = ours.outputs[0].high - ours.outputs[0].low
    errors = [
        100 * np.sqrt(np.mean((got - exact) ** 2)) / span
        for got in (peer_outputs, our_outputs.ravel())
    ]
    peer_rate, peer_whole = PEER_SAMPLES / sampling, sampling + training
    print(f"{'':34}{'do-mpc':>10}{'mpc2c':>10}{'ratio':>8}")
    for name, peer, own, digits in [
        ("labels a second, one core", peer_rate, rate, 0),
        ("seconds to a controller", peer_whole, total_seconds, 1),
        ("RMS error, % of the input range", *errors, 3),
    ]:
        print(f"{name:34}{peer:10.{digits}f}{own:10.{digits}f}{own / peer:8.3g}")


if __name__ == "__main__":
    main()
