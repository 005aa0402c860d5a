"""The baseline: the training method of López-Rojas and Cruz-Villar, with nothing added.

It fits one hidden layer to standardized data by RMSProp on the mean squared error, with a tenth of
the samples held out. The paper gives no RMSProp settings, so these are TensorFlow's defaults.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from math import ceil
from typing import cast

import numpy as np
import torch
from torch import Tensor

from mpc2c.codegen.cost import cost
from mpc2c.errors import InputError
from mpc2c.integer.quantize import quantize
from mpc2c.loop.criteria import ConvergenceCriteria
from mpc2c.network.dense import Activation, Feature, Layer, Network
from mpc2c.parallel import ProgressCallback, ignore_progress
from mpc2c.problem.program import Program
from mpc2c.sampling.sample import Samples
from mpc2c.signals import Array, make_rng
from mpc2c.training.options import Candidate, TrainingResult, TrainOptions
from mpc2c.training.policy.network import build_template_network


@dataclass(frozen=True)
class PaperRecipeConfig:
    activation: Activation
    width: int
    reported_mse: float
    holdout_divisor: int = 10  # one sample in this many is held out
    learning_rate: float = 1e-3
    variance_decay: float = 0.9
    epsilon: float = 1e-7
    batch_size: int = 64
    max_epochs: int = 300
    max_steps: int = 40_000
    validation_interval: int = 200  # steps
    max_validation_samples: int = 10_000


_PROGRAM_CONFIG = PaperRecipeConfig("sigmoid", 350, 7.22e-5)  # the paper's problem P6
_MPC_CONFIG = PaperRecipeConfig("relu", 64, 1.72e-3)  # the paper gives no width for its MPC


def train_paper_recipe(
    problem: ConvergenceCriteria | Program,
    samples: Samples,
    options: TrainOptions,
    *,
    seed: int = 0,
    progress: ProgressCallback = ignore_progress,
    note: Callable[[str], None] = lambda _: None,
) -> TrainingResult:
    """Train one network. Its `quality` is the held-out MSE of the standardized outputs."""
    config = _MPC_CONFIG if isinstance(problem, ConvergenceCriteria) else _PROGRAM_CONFIG
    inputs, outputs, deadline = samples.inputs, samples.outputs, options.compute_deadline()
    if len(inputs) < config.holdout_divisor:
        raise InputError(
            f"recipe='paper' needs at least {config.holdout_divisor} labels, not {len(inputs)}:"
            " provide more samples"
        )
    activation = cast(Activation, options.activation or config.activation)
    widths = (config.width,) if options.hidden is None else options.hidden

    rng = make_rng(seed, "paper recipe")
    holdout_count = len(inputs) // config.holdout_divisor
    holdout_rows, training_rows = np.split(rng.permutation(len(inputs)), [holdout_count])
    template = _build_standardized_template(problem, inputs, training_rows)
    mean, deviation = _compute_standardization(outputs[training_rows])
    features = torch.tensor(template.compute_features(inputs), dtype=torch.float32)
    labels = torch.tensor((outputs - mean) / deviation, dtype=torch.float32)
    sizes = (features.shape[1], *widths, labels.shape[1])
    *hidden_layers, last = _fit_rmsprop(
        sizes,
        activation,
        features,
        labels,
        training_rows,
        holdout_rows,
        rng,
        progress,
        config,
        deadline,
    )
    if time.monotonic() > deadline:
        note("Training stopped at the time limit: raise --time-limit for the whole recipe.")
    last = Layer(deviation[:, None] * last.weight, deviation * last.bias + mean)
    network = replace(template, layers=(*hidden_layers, last))

    quantized_network = quantize(network, inputs)
    instructions = cost(quantized_network).instructions
    if instructions > (options.budget or instructions):
        raise InputError(
            f"recipe='paper' takes {instructions:,} instructions, over the budget of"
            f" {options.budget:,}: choose a narrower hidden layer"
        )
    residuals = (quantized_network(inputs[holdout_rows]) - outputs[holdout_rows]) / deviation
    mse, goal = float(np.mean(residuals**2)), config.reported_mse
    measure = "standardized mean squared error"
    candidate = Candidate(sizes, activation, instructions, measure, mse, goal, mse <= goal, True)
    return TrainingResult(network, inputs, (candidate,))


def _compute_standardization(values: Array) -> tuple[Array, Array]:
    """Return each column's mean and standard deviation, which is 1 for a constant column."""
    deviation = values.std(axis=0)
    is_varying = deviation > 1e-9 * np.abs(values).max(axis=0)
    return values.mean(axis=0), np.where(is_varying, deviation, 1)


def _build_standardized_template(
    problem: ConvergenceCriteria | Program, inputs: Array, training_rows: Array
) -> Network:
    """Return a network without layers, whose features are the standardized inputs."""
    if isinstance(problem, ConvergenceCriteria):
        template = build_template_network(problem, inputs, linear=True)
    else:
        template = Network(problem.inputs, problem.outputs, (), ())
    means, deviations = _compute_standardization(inputs[training_rows])
    scalings = enumerate(zip(means.tolist(), deviations.tolist(), strict=True))
    features = (Feature(index, center=mean, scale=scale) for index, (mean, scale) in scalings)
    return replace(template, features=tuple(features))


def _fit_rmsprop(
    sizes: tuple[int, ...],
    activation: Activation,
    features: Tensor,
    labels: Tensor,
    training_rows: Array,
    holdout_rows: Array,
    rng: np.random.Generator,
    progress: ProgressCallback,
    config: PaperRecipeConfig,
    deadline: float,
) -> list[Layer]:
    """Train from a Glorot initialization, and return the layers with the lowest held-out loss."""
    weights, biases = [], []
    for fan_in, fan_out in pairwise(sizes):
        weight = (6 / (fan_in + fan_out)) ** 0.5 * rng.uniform(-1, 1, (fan_out, fan_in))
        weights.append(torch.tensor(weight, dtype=torch.float32, requires_grad=True))
        biases.append(torch.zeros(fan_out, requires_grad=True))
    activations: list[Activation] = [activation] * (len(sizes) - 2) + ["linear"]
    layers = list(zip(weights, biases, activations, strict=True))

    def compute_loss(rows: Array) -> Tensor:
        values = features[rows]
        for weight, bias, name in layers:
            values = torch.nn.functional.linear(values, weight, bias)
            values = values if name == "linear" else getattr(torch, name)(values)
        return torch.nn.functional.mse_loss(values, labels[rows])

    optimizer = torch.optim.RMSprop(
        [*weights, *biases], config.learning_rate, config.variance_decay, config.epsilon
    )
    steps_per_epoch = ceil(len(training_rows) / config.batch_size)
    step_count = min(config.max_epochs * steps_per_epoch, config.max_steps)
    best_layers, best_loss = [], np.inf
    for step in range(step_count):
        optimizer.zero_grad()
        compute_loss(rng.choice(training_rows, config.batch_size)).backward()
        optimizer.step()
        if (step_count - 1 - step) % config.validation_interval == 0:
            progress("training by the paper's recipe", step + 1, step_count)
            with torch.no_grad():
                loss = float(compute_loss(holdout_rows[: config.max_validation_samples]))
                if loss < best_loss:
                    best_loss = loss
                    best_layers = [
                        Layer(weight.double().numpy(), bias.double().numpy(), name)
                        for weight, bias, name in layers
                    ]
            if time.monotonic() > deadline:
                break
    return best_layers
