"""Fit and resize dense layers for a low maximum error, oversampling the high-error samples.

Inputs are normalized to [-1, 1], and outputs and errors are fractions of each output's range.
SOAP fits large and ReLU networks, whose nonsmooth loss stalls a second-order method.
Levenberg-Marquardt fits small and smooth ones, and converges fully where an exact fit exists.
"""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from mpc2c.network.dense import Activation, Layer
from mpc2c.sampling.counterexamples import LabeledPoints
from mpc2c.signals import Array
from mpc2c.training.backprop import (
    Layers,
    backpropagate,
    compute_activations,
    compute_gradients,
    compute_jacobian,
    count_parameters,
    flatten_parameters,
    split_parameters,
    unflatten_parameters,
)
from mpc2c.training.optimizers import minimize_levenberg_marquardt
from mpc2c.training.soap import minimize_soap

_TINY = 1e-30  # keeps a denominator positive


@dataclass(frozen=True)
class FitPhase:
    """The settings that depend on the norm being minimized. `lm` is Levenberg-Marquardt."""

    norm_order: int  # of the error norm that compares two fits
    learning_rate: float
    soap_steps_per_parameter: int
    soap_oversampling: float  # see RegressionTask.draw_samples
    lm_oversampling: float
    lm_size_factor: int  # multiplies FitConfig's limits on the parameter count
    lm_quartic_threshold: float  # in error scales; the loss is quadratic below, quartic above


LEAST_SQUARES = FitPhase(4, 0.008, 4, 0.15, 0.1, 1, 10)
"""Finds the shape of the solution."""
MINIMAX = FitPhase(32, 0.002, 2, 0.6, 0.5, 2, 1)
"""Reduces the error peaks that `LEAST_SQUARES` leaves."""


@dataclass(frozen=True)
class FitConfig:
    priority_exponent: int = 4
    priority_decay: float = 0.85
    error_scale_quantile: float = 0.99
    min_soap_parameters: int = 60  # for ReLU; smooth networks use max_smooth_lm_parameters
    min_soap_steps: int = 600
    max_soap_steps: int = 4_000
    soap_cooldown_slope: float = 1.5
    max_cubic_gain: float = 4  # caps the squared residual in the gradient of SOAP's loss
    batch_size: int = 512
    batches_per_draw: int = 16
    steps_per_draw: int = 100
    max_relu_lm_parameters: int = 250
    max_smooth_lm_parameters: int = 700
    lm_rounds: int = 6
    lm_steps_per_round: int = 15
    lm_initial_damping: float = 1e-2
    lm_max_damping: float = 1.0
    lm_damping_growth: float = 10  # at the start of each round
    lm_samples_per_parameter: int = 8
    lm_extra_samples: int = 500
    max_jacobian_entries: int = 20_000_000
    max_stalled_rounds: int = 2
    stall_ratio: float = 0.97  # of the new error norm to the best one
    weight_decay: float = 0.3  # large weights that cancel would need more bits on the target


@dataclass(frozen=True)
class ResizeConfig:
    sample_count: int = 1_500
    sample_oversampling: float = 0.5
    candidate_count: int = 300  # random neurons from which widen_layer selects
    density_range: tuple[float, float] = (0.3, 1.5)  # of a candidate's nonzero weights
    mixing_exponent: int = 5  # of Gaussian coefficients, so that few neurons dominate a mixture
    tanh_log_gain_range: tuple[float, float] = (-1.5, 1)
    norm_regularization: float = 1e-4  # of a candidate's variance, against near-duplicates
    rank_tolerance: float = 1e-3  # relative to the largest singular value
    relu_linear_offset: float = 1.2  # keeps a pre-activation in [-1, 1] positive
    tanh_linear_range: float = 0.4
    pruning_regularization: float = 1e-6


@dataclass(eq=False)
class RegressionTask:
    """The normalized training set and the state that all fits on it share."""

    dataset: LabeledPoints
    output_low: Array
    output_high: Array
    target_error: float
    rng: np.random.Generator
    operation_count: float = 0.0
    """Estimated multiply-adds so far. Limiting these instead of time keeps runs reproducible."""
    fit_config: FitConfig = FitConfig()
    resize_config: ResizeConfig = ResizeConfig()
    deadline: float = np.inf
    """The value of `time.monotonic` after which every fit returns its current result."""

    @property
    def is_past_deadline(self) -> bool:
        return time.monotonic() > self.deadline

    def check_deadline(self) -> None:
        """Raise TimeoutError, which ends an optimizer's loop, if the deadline has passed."""
        if self.is_past_deadline:
            raise TimeoutError

    def compute_residuals(self, outputs: Array, labels: Array) -> Array:
        """Return `outputs - labels`, or zero where clipping to the limits gives the label."""
        at_limit = np.where(outputs > labels, labels >= self.output_high, labels <= self.output_low)
        return np.where(at_limit, 0, outputs - labels)

    def compute_errors(self, layers: Layers) -> Array:
        """Return the maximum absolute error of the clipped outputs for each sample."""
        outputs = compute_activations(layers, self.dataset.inputs)[-1]
        outputs = np.clip(outputs, self.output_low, self.output_high)
        self.operation_count += len(self.dataset) * (6 * count_parameters(layers) + 3_000)
        return np.abs(outputs - self.dataset.outputs).max(axis=1)

    def draw_samples(self, priorities: Array, count: int, oversampling: float) -> LabeledPoints:
        """Draw `count` samples by stratified sampling from a mixture of two distributions.

        The uniform one has weight 1, and a power of `priorities` has weight `oversampling`.
        """
        weights = _normalize_errors(priorities) ** self.fit_config.priority_exponent + _TINY
        mixture = 1 / len(priorities) + oversampling * weights / weights.sum()
        cumulative = np.cumsum(mixture, dtype=float)
        quantiles = (np.arange(count) + self.rng.random(count)) / count
        indices = np.searchsorted(cumulative, quantiles * cumulative[-1])
        return self.dataset[self.rng.permutation(indices)]

    def update_priorities(self, priorities: Array, errors: Array) -> Array:
        """Decay old priorities slowly, or the error would only move between samples."""
        return np.maximum(self.fit_config.priority_decay * priorities, _normalize_errors(errors))

    def compute_error_scale(self, errors: Array) -> float:
        quantile = float(np.quantile(errors, self.fit_config.error_scale_quantile))
        return max(self.target_error / 2, quantile)


class Fit(NamedTuple):
    layers: Layers
    errors: Array
    """The maximum absolute error for each sample of the task."""


def compute_error_norm(errors: Array, phase: FitPhase = LEAST_SQUARES) -> float:
    """Return the power mean of order `phase.norm_order`, which is less noisy than the maximum."""
    max_error, order = float(errors.max()) + _TINY, phase.norm_order
    return float(max_error * np.mean((errors / max_error) ** order) ** (1 / order))


def fit_layers(
    task: RegressionTask, layers: Layers, phase: FitPhase = LEAST_SQUARES, effort_factor: int = 1
) -> Fit:
    """Run SOAP, Levenberg-Marquardt or both. `effort_factor` multiplies their step limits."""
    config, parameter_count = task.fit_config, count_parameters(layers)
    fit = Fit(layers, task.compute_errors(layers))
    if layers[0].activation == "relu":
        soap_threshold, lm_limit = config.min_soap_parameters, config.max_relu_lm_parameters
    else:
        soap_threshold = lm_limit = config.max_smooth_lm_parameters
    if fit.errors.max() > task.target_error and parameter_count > soap_threshold:
        step_count = max(phase.soap_steps_per_parameter * parameter_count, config.min_soap_steps)
        step_count = effort_factor * min(step_count, config.max_soap_steps)
        soap_fit = _fit_soap(task, fit, step_count, phase)
        fit = min(fit, soap_fit, key=lambda result: compute_error_norm(result.errors, phase))
    if parameter_count <= lm_limit * phase.lm_size_factor:
        fit = _fit_levenberg_marquardt(task, fit, effort_factor * config.lm_rounds, phase)
    return fit


def _normalize_errors(errors: Array) -> Array:
    return errors / (errors.max() + _TINY)


def _fit_soap(task: RegressionTask, initial: Fit, step_count: int, phase: FitPhase) -> Fit:
    config, parameters = task.fit_config, flatten_parameters(initial.layers)
    layers = unflatten_parameters(parameters, initial.layers)
    priorities, samples, error_scale = np.zeros_like(initial.errors), task.dataset, 1.0

    def compute_batch_gradients(step: int) -> list[Array]:
        nonlocal priorities, samples, error_scale
        task.check_deadline()
        if step % config.steps_per_draw == 0:
            errors = task.compute_errors(layers) if step else initial.errors
            priorities = task.update_priorities(priorities, errors)
            error_scale = task.compute_error_scale(errors)
            sample_count = config.batches_per_draw * config.batch_size
            samples = task.draw_samples(priorities, sample_count, phase.soap_oversampling)
        start = task.rng.integers(len(samples) - config.batch_size)
        batch = slice(start, start + config.batch_size)
        activations = compute_activations(layers, samples.inputs[batch])
        residuals = task.compute_residuals(activations[-1], samples.outputs[batch]) / error_scale
        gains = 1 + np.minimum(residuals**2, config.max_cubic_gain)
        return compute_gradients(layers, activations, residuals * gains)

    with suppress(TimeoutError):
        minimize_soap(
            split_parameters(parameters, layers),
            compute_batch_gradients,
            step_count=step_count,
            learning_rate=phase.learning_rate,
            cooldown_slope=config.soap_cooldown_slope,
        )
    errors = task.compute_errors(layers)
    task.operation_count += step_count * (1.2e7 + 12 * config.batch_size * len(parameters))
    return Fit(layers, errors)


def _fit_levenberg_marquardt(
    task: RegressionTask, initial: Fit, max_rounds: int, phase: FitPhase
) -> Fit:
    """Draw new samples for each round, and return the fit with the lowest error norm."""
    config = task.fit_config
    layers, errors = best = initial
    size, output_count = count_parameters(layers), len(layers[-1].bias)
    sample_count = min(
        int(config.lm_samples_per_parameter * size / output_count**0.5) + config.lm_extra_samples,
        config.max_jacobian_entries // (size * output_count),
    )
    operations_per_step = sample_count * output_count * size * (size / 2 + 60) + size**3 + 3e7
    stalled_rounds, damping, priorities = 0, config.lm_initial_damping, np.zeros_like(errors)
    for _ in range(max_rounds):
        if best.errors.max() <= task.target_error or stalled_rounds == config.max_stalled_rounds:
            break
        priorities = task.update_priorities(priorities, errors)
        error_scale = task.compute_error_scale(errors)
        samples = task.draw_samples(priorities, sample_count, phase.lm_oversampling)
        threshold = phase.lm_quartic_threshold * error_scale
        weight_decay = config.weight_decay * error_scale**2 * sample_count / size
        try:
            layers, damping = _run_lm_round(task, layers, samples, threshold, weight_decay, damping)
        except TimeoutError:
            break
        task.operation_count += config.lm_steps_per_round * operations_per_step
        errors = task.compute_errors(layers)
        ratio = compute_error_norm(errors, phase) / compute_error_norm(best.errors, phase)
        stalled_rounds = 0 if ratio < config.stall_ratio else stalled_rounds + 1
        if ratio < 1 or errors.max() <= task.target_error:
            best = Fit(layers, errors)
    return best


def _run_lm_round(
    task: RegressionTask,
    layers: Layers,
    samples: LabeledPoints,
    threshold: float,
    weight_decay: float,
    damping: float,
) -> tuple[Layers, float]:
    """Minimize `sum(r^2 (1 + (r / threshold)^2))`. Return the layers and the final damping."""
    config = task.fit_config

    def compute_loss_residuals(parameters: torch.Tensor) -> torch.Tensor:
        with np.errstate(over="ignore", invalid="ignore"):  # a step that overflows is rejected
            trial_layers = unflatten_parameters(parameters.numpy(), layers)
            outputs = compute_activations(trial_layers, samples.inputs)[-1]
            residuals = task.compute_residuals(outputs, samples.outputs).T.ravel()
            return torch.from_numpy(residuals * np.sqrt(1 + (residuals / threshold) ** 2))

    def compute_loss_jacobian(parameters: torch.Tensor) -> torch.Tensor:
        task.check_deadline()
        current_layers = unflatten_parameters(parameters.numpy(), layers)
        activations = compute_activations(current_layers, samples.inputs)
        residuals = task.compute_residuals(activations[-1], samples.outputs)
        squared_ratios = (residuals / threshold) ** 2
        scales = (residuals != 0) * (1 + 2 * squared_ratios) / np.sqrt(1 + squared_ratios)
        return torch.from_numpy(compute_jacobian(current_layers, activations, scales))

    result = minimize_levenberg_marquardt(
        compute_loss_residuals,
        compute_loss_jacobian,
        torch.from_numpy(flatten_parameters(layers)),
        max_steps=config.lm_steps_per_round,
        damping=config.lm_damping_growth * damping,
        weight_decay=weight_decay,
    )
    layers = unflatten_parameters(result.parameters.numpy(), layers)
    return layers, min(result.damping, config.lm_max_damping)


def widen_layer(
    task: RegressionTask, layers: Layers, errors: Array, index: int, neuron_count: int
) -> Layers:
    """Add `neuron_count` neurons with zero outgoing weights to hidden layer `index`.

    They are selected from random candidates by orthogonal least squares: each one correlates best
    with the backpropagated residual, after removing what the layer can already represent.
    """
    config, (layer, next_layer) = task.resize_config, layers[index : index + 2]
    samples = task.draw_samples(errors, config.sample_count, config.sample_oversampling)
    activations = compute_activations(layers, samples.inputs)
    residuals = task.compute_residuals(activations[-1], samples.outputs)
    targets = backpropagate(layers, activations, residuals)[index + 1]
    candidates = _draw_candidate_neurons(task, layer, activations[index], targets, neuron_count)

    basis = np.linalg.qr(np.c_[activations[index + 1], np.ones(len(samples))])[0]
    features = candidates(activations[index])
    variances = np.sum(_subtract_mean(features) ** 2, axis=0)
    regularization = config.norm_regularization * variances + 1e-12
    features -= basis @ (basis.T @ features)
    selected: list[int] = []
    for _ in range(neuron_count):
        squared_norms = np.sum(features**2, axis=0) + regularization
        scores = np.sum((targets.T @ features) ** 2, axis=0) / squared_norms
        scores[selected] = -1
        selected.append(best := int(scores.argmax()))
        features -= np.outer(features[:, best], features[:, best] @ features / squared_norms[best])
    task.operation_count += 10 * neuron_count * features.size

    weight = np.r_[layer.weight, candidates.weight[selected]]
    layer = replace(layer, weight=weight, bias=np.r_[layer.bias, candidates.bias[selected]])
    next_layer = replace(next_layer, weight=np.pad(next_layer.weight, ((0, 0), (0, neuron_count))))
    return _convert_to_float32((*layers[:index], layer, next_layer, *layers[index + 2 :]))


def _draw_candidate_neurons(
    task: RegressionTask, layer: Layer, inputs: Array, targets: Array, neuron_count: int
) -> Layer:
    """Return sparse random neurons, the first of which are the linear fit to `targets`."""
    config, rng, linear_count = task.resize_config, task.rng, targets.shape[1]
    count = config.candidate_count + 2 * neuron_count + linear_count
    weight = rng.normal(size=(count, inputs.shape[1]))
    weight *= rng.random(weight.shape) < rng.uniform(*config.density_range, (count, 1))
    # A third are mixtures of existing neurons, since outputs tend to share their breakpoints.
    mixing = rng.normal(size=(config.candidate_count // 3, len(layer.bias)))
    weight[-len(mixing) :] = mixing**config.mixing_exponent @ layer.weight
    weight[:linear_count] = np.linalg.lstsq(_subtract_mean(inputs), targets)[0].T
    weight /= (inputs @ weight.T).std(axis=0)[:, None] + 1e-9
    if layer.activation == "relu":
        weight /= 2
    else:
        weight *= np.exp(rng.uniform(*config.tanh_log_gain_range, (count, 1)))
    # Each pre-activation is zero at a random sample, but a linear-fit ReLU is always active.
    weighted_sums = inputs @ weight.T
    bias = -weighted_sums[rng.integers(len(inputs), size=count), np.arange(count)]
    if layer.activation == "relu":
        bias[:linear_count] = -weighted_sums.min(axis=0)[:linear_count]
    return replace(layer, weight=weight, bias=bias)


def append_hidden_layer(
    task: RegressionTask, layers: Layers, activation: Activation, max_width: int
) -> Layers:
    """Append a hidden layer that passes through up to `max_width` principal output components."""
    config, output_layer = task.resize_config, layers[-1]
    outputs = compute_activations(layers, task.dataset.inputs[: config.sample_count])[-1]
    mean = outputs.mean(axis=0)
    _, singular_values, components = np.linalg.svd(outputs - mean, full_matrices=False)
    rank = int(np.sum(singular_values > config.rank_tolerance * singular_values[0]))
    components = components[: min(max(rank, 1), max_width)]
    half_range = np.abs((outputs - mean) @ components.T).max(axis=0) + 1e-3
    # Keep the pre-activations where the activation is close to the identity.
    if activation == "relu":
        gain, offset = 1 / half_range, config.relu_linear_offset
    else:
        gain, offset = config.tanh_linear_range / half_range, 0.0
    encoder, decoder = gain[:, None] * components, components.T / gain
    hidden_bias = encoder @ (output_layer.bias - mean) + offset
    hidden_layer = Layer(encoder @ output_layer.weight, hidden_bias, activation)
    output_layer = Layer(decoder, mean - offset * decoder.sum(axis=1))
    return _convert_to_float32((*layers[:-1], hidden_layer, output_layer))


def prune_neurons(task: RegressionTask, layers: Layers, neuron_count: int) -> Layers:
    """Remove the `neuron_count` least salient neurons in turn, keeping one in each layer."""
    config, errors = task.resize_config, task.compute_errors(layers)
    samples = task.draw_samples(errors, config.sample_count, config.sample_oversampling)
    output_gradients = np.eye(samples.outputs.shape[1])[:, None, :] * np.ones((len(samples), 1))
    for _ in range(neuron_count):
        activations = compute_activations(layers, samples.inputs)
        deltas = backpropagate(layers, activations, output_gradients)
        removals = [
            _remove_neuron(layers, index, activations[index + 1], deltas[index + 1], config)
            for index, layer in enumerate(layers[:-1])
            if len(layer.bias) > 1
        ]
        layers = min(removals, key=lambda removal: removal[0], default=(0, layers))[1]
    return _convert_to_float32(layers)


def _remove_neuron(
    layers: Layers, index: int, layer_outputs: Array, next_deltas: Array, config: ResizeConfig
) -> tuple[float, Layers]:
    """Return the lowest saliency in layer `index`, and the layers without that neuron.

    The next layer reads the neuron's least-squares fit to the other neurons instead. The saliency
    is the squared change of the network's outputs, to first order.
    """
    layer, next_layer = layers[index : index + 2]
    regressors: Array = np.c_[layer_outputs, np.ones(len(layer_outputs))]
    gram: Array = regressors.T @ regressors
    inverse: Array = np.linalg.inv(gram + config.pruning_regularization * np.eye(len(gram)))
    # `regressors @ coefficients[:, j]` is the residual of neuron j's fit to the others.
    coefficients: Array = (inverse / inverse.diagonal())[:, :-1]
    output_changes: Array = regressors @ coefficients * (next_deltas @ next_layer.weight)
    saliencies = np.sum(output_changes**2, axis=(0, 1))
    neuron = int(saliencies.argmin())
    matrix: Array = np.c_[next_layer.weight, next_layer.bias]
    matrix = matrix - np.outer(matrix[:, neuron], coefficients[:, neuron])
    matrix = np.delete(matrix, neuron, axis=1)
    weight, bias = np.delete(layer.weight, neuron, axis=0), np.delete(layer.bias, neuron)
    layer = replace(layer, weight=weight, bias=bias)
    next_layer = replace(next_layer, weight=matrix[:, :-1], bias=matrix[:, -1])
    return saliencies[neuron], (*layers[:index], layer, next_layer, *layers[index + 2 :])


def _subtract_mean(values: Array) -> Array:
    return values - values.mean(axis=0)


def _convert_to_float32(layers: Layers) -> Layers:
    return unflatten_parameters(flatten_parameters(layers), layers)
