import pickle

import numpy as np
import pytest
from distributed import LocalCluster

from mpc2c.errors import InputError
from mpc2c.loop.criteria import estimate_convergence_criteria
from mpc2c.sampling.sample import SHARD_SIZE, Samples, count_shards, generate_samples, sample_shards
from mpc2c.solve.mpc import MpcSolver
from support.plants import LQR, built_in, cart


def test_every_label_is_the_mpcs_first_control():
    samples = generate_samples(cart(), SHARD_SIZE)
    assert len(samples.inputs) == SHARD_SIZE
    np.testing.assert_allclose(samples.outputs, samples.inputs @ LQR.T, atol=1e-6)


def test_labels_cover_rollouts_except_diverging_ones():
    angle, _, wheel = generate_samples(built_in("balance"), SHARD_SIZE).inputs.T
    assert wheel.max() > 200 and wheel.min() < -200  # the region ends at 150
    assert abs(angle - np.pi).max() < 1


def test_failures_are_counted_and_excluded():
    samples = generate_samples(built_in("reactor"), SHARD_SIZE)
    assert samples.rejected["infeasible"] > 0
    assert len(samples.inputs) + sum(samples.rejected.values()) == SHARD_SIZE
    assert np.isfinite(samples.outputs).all()


def test_a_shard_depends_only_on_the_seed_and_its_index():
    criteria = estimate_convergence_criteria(cart())
    together = dict(sample_shards(criteria, [0, 1], seed=3))
    ((_, alone),) = sample_shards(criteria, [1], seed=3)
    ((_, other),) = sample_shards(criteria, [1], seed=4)
    np.testing.assert_equal(
        Samples.from_arrays(alone.to_arrays()).to_arrays(), together[1].to_arrays()
    )
    assert not np.isin(alone.inputs, np.r_[other.inputs, together[0].inputs]).any()


def test_multimodal_override_reaches_a_worker_process():
    criteria = estimate_convergence_criteria(cart(), MpcSolver(cart(), is_multimodal=True))
    assert pickle.loads(pickle.dumps(criteria)).is_multimodal


def test_excessive_count_is_rejected():
    with pytest.raises(InputError, match="number of samples"):
        count_shards(estimate_convergence_criteria(cart()), 10**12)


def test_a_cluster_gives_the_same_labels_although_a_worker_is_killed():
    criteria, shards = estimate_convergence_criteria(cart(1, 0.6)), []
    settings = {"threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
    with LocalCluster(n_workers=2, silence_logs=50, **settings) as cluster:
        for index, shard in sample_shards(
            criteria, range(8), seed=1, scheduler=cluster.scheduler_address
        ):
            if index == 0:
                busiest = max(cluster.scheduler.workers.values(), key=lambda w: len(w.processing))
                assert busiest.processing
                cluster.sync(cluster.workers[busiest.name].process.process.kill)
            shards.append(shard)
    np.testing.assert_equal(
        Samples.join(shards).to_arrays(),
        generate_samples(criteria, 8 * SHARD_SIZE, seed=1).to_arrays(),
    )
