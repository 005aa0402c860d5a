from dataclasses import replace

import numpy as np
import pytest

from mpc2c import load_model
from mpc2c.errors import InputError
from mpc2c.sampling.log_labels import log_labels
from mpc2c.sampling.logs import Log
from mpc2c.solve import get_solver
from mpc2c.training.options import TrainOptions
from mpc2c.training.regression.paper_recipe import train_paper_recipe
from mpc2c.training.train import train_network


def build_samples(name, count):
    problem = load_model(name).problem
    ranges = np.array([(signal.low, signal.high) for signal in problem.inputs])
    inputs = np.random.default_rng(0).uniform(*ranges.T, (count, len(ranges)))
    log = Log(inputs, get_solver(problem).solve(inputs).outputs, np.arange(count))
    return problem, log_labels(log, problem)[0]


@pytest.mark.parametrize(
    ("name", "activation", "width"), [("p2", "sigmoid", 350), ("balance", "relu", 64)]
)
def test_one_hidden_layer_fits_standardized_data(name, activation, width):
    problem, samples = build_samples(name, 400)
    result = train_network(problem, samples, TrainOptions(recipe="paper"))
    network = result.network
    assert (network.sizes[1:-1], network.layers[0].activation) == ((width,), activation)
    features = network.compute_features(samples.inputs)
    np.testing.assert_allclose([features.mean(0), features.std(0) - 1], 0, atol=0.1)
    mse = np.mean(((network(samples.inputs) - samples.outputs) / samples.outputs.std(0)) ** 2)
    assert mse < 0.2
    assert mse / 5 < result.candidates[0].quality < 5 * mse


def test_insufficient_labels_or_budget_raise_input_error():
    problem, samples = build_samples("p2", 20)
    with pytest.raises(InputError, match="over the budget of 100"):
        train_paper_recipe(problem, samples, TrainOptions(budget=100))
    with pytest.raises(InputError, match="at least 10 labels"):
        train_paper_recipe(problem, replace(samples, inputs=samples.inputs[:5]), TrainOptions())
