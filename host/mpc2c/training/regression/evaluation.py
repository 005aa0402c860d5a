"""Evaluate a program's candidate networks after quantization, with a search for counterexamples."""

from dataclasses import dataclass, replace

import numpy as np

from mpc2c.codegen.cost import cost
from mpc2c.integer.quantize import quantize
from mpc2c.network.dense import Feature, Layer, Network
from mpc2c.problem.program import Program
from mpc2c.sampling.counterexamples import (
    LabeledPoints,
    estimate_output_ranges,
    get_solve_budget,
    maximize_error,
    measure_discontinuity,
    sample_labeled_points,
)
from mpc2c.sampling.sample import Samples
from mpc2c.signals import Array, Signal, get_bounds
from mpc2c.training.backprop import Layers, flatten_parameters, unflatten_parameters
from mpc2c.training.options import Candidate
from mpc2c.training.regression.fitting import Fit, RegressionTask


@dataclass(frozen=True)
class EvaluationConfig:
    # Fractions of the program's tolerance. The remainder covers errors that no search finds.
    fit_fraction: float = 0.75
    acceptance_fraction: float = 0.9
    quantization_fractions: tuple[float, ...] = (0.4, 0.1)  # tried in order
    # Fractions of an output's range.
    limit_tolerance: float = 1e-5  # an interior-point solver stops just inside a limit
    equality_tolerance: float = 1e-6
    min_clipping_range: float = 1e-3

    min_saturated_fraction: float = 0.005  # of the labels, for an extreme to become a limit
    max_initial_samples: int = 30_000
    screening_sample_count: int = 2_000
    solves_per_counterexample: int = 8
    operations_per_solve: float = 1.5e6


@dataclass(frozen=True, eq=False)
class Evaluation:
    layers: Layers
    errors: Array
    """The float network's maximum error for each sample, counterexamples included."""
    network: Network
    quantization_tolerance: float
    candidate: Candidate


class ProgramEvaluator:
    """Owns the labeled samples: `dataset` in physical units, and `task` normalized for fitting.

    With `use_sigmoid`, tanh layers are exported as the equivalent sigmoid layers. Fitting the tanh
    form is better conditioned.
    """

    def __init__(
        self,
        problem: Program,
        samples: Samples,
        rng: np.random.Generator,
        *,
        use_sigmoid: bool = False,
        config: EvaluationConfig = EvaluationConfig(),
    ) -> None:
        self._problem, self._use_sigmoid, self._config = problem, use_sigmoid, config
        self._solve_count = get_solve_budget(problem)
        uniform, boundary = sample_labeled_points(problem, self._solve_count, rng)
        low, high = get_bounds(problem.inputs)
        initial = LabeledPoints(samples.inputs, samples.outputs)
        initial = initial[((low <= initial.inputs) & (initial.inputs <= high)).all(axis=1)]
        initial = initial[rng.permutation(len(initial))[: config.max_initial_samples]]
        self.dataset = LabeledPoints.join([uniform, initial, boundary])
        self.calibration_inputs = uniform.inputs
        self._input_center, self._input_half_range = (low + high) / 2, (high - low) / 2
        # Omitting the boundary samples gives the smallest range that a user would measure.
        interior_outputs = self.dataset.outputs[: len(uniform) + len(initial)]
        self._output_range = estimate_output_ranges(problem, interior_outputs)
        self._output_mean = uniform.outputs.mean(axis=0)
        columns = zip(problem.outputs, self.dataset.outputs.T, self._output_range, strict=True)
        self._outputs = tuple(self._infer_limits(*column) for column in columns)
        low, high = map(self._normalize_outputs, get_bounds(self._outputs))
        target_error = config.fit_fraction * problem.tolerance
        self.task = RegressionTask(self._normalize_dataset(), low, high, target_error, rng)

    def evaluate_fit(self, fit: Fit) -> Evaluation:
        """Quantize `fit`, and measure its maximum error on the samples that it fits worst.

        If it passes there, it is also tested on new samples and by a local search. The samples with
        the largest errors are added to the dataset.
        """
        problem, config, rng = self._problem, self._config, self.task.rng
        layers, errors = fit
        network = self.build_network(layers)
        error_limit = config.acceptance_fraction * problem.tolerance
        screening_samples = self.dataset[np.argsort(errors)[-config.screening_sample_count :]]
        for fraction in config.quantization_fractions:
            tolerance = fraction * max(problem.tolerance, float(errors.max()))
            quantized_network = quantize(network, self.calibration_inputs, tolerance=tolerance)
            max_error = screening_samples.compute_errors(
                quantized_network, self._output_range
            ).max()
            if max_error <= error_limit or errors.max() > error_limit:
                break
        if max_error <= error_limit:
            test_samples = LabeledPoints.join(
                sample_labeled_points(problem, self._solve_count // 2, rng)
            )
            starts = LabeledPoints.join([self.dataset, test_samples])
            maxima = maximize_error(
                problem, network, starts, self._output_range, self._solve_count, rng
            )
            test_samples = LabeledPoints.join([test_samples, maxima])
            test_errors = test_samples.compute_errors(quantized_network, self._output_range)
            max_error = max(max_error, test_errors.max())
            first = -self._solve_count // config.solves_per_counterexample
            counterexamples = test_samples[np.argsort(test_errors)[first:]]
            self.set_dataset(LabeledPoints.join([self.dataset, counterexamples]))
            self.task.operation_count += config.operations_per_solve * self._solve_count
            errors = self.task.compute_errors(layers)
        activations = dict.fromkeys(layer.activation for layer in network.layers[:-1])
        candidate = Candidate(
            sizes=network.sizes,
            activation="+".join(activations) or "linear",
            instructions=cost(quantized_network).instructions,
            measure="worst error",
            quality=float(max_error),
            goal=error_limit,
            passed=bool(max_error <= error_limit),
            note="" if max_error <= error_limit else f"over the {100 * error_limit:.3g}% allowed",
        )
        return Evaluation(layers, errors, network, tolerance, candidate)

    def set_dataset(self, dataset: LabeledPoints) -> None:
        self.dataset = dataset
        self.task.dataset = self._normalize_dataset()

    def normalize_network(self, network: Network) -> Layers:
        """Invert `build_network`, for a network whose inputs may be scaled differently."""
        inputs = self.task.dataset.inputs.astype(float)
        features = network.compute_features(self.dataset.inputs)
        # A clamped input has no linear relation to its features.
        low, high = get_bounds(network.inputs)
        rows = ((low <= self.dataset.inputs) & (self.dataset.inputs <= high)).all(axis=1)
        matrix = np.linalg.lstsq(np.c_[inputs, np.ones(len(inputs))][rows], features[rows])[0]
        layers = list(network.layers)
        first = layers[0]
        weight, bias = first.weight @ matrix[:-1].T, first.bias + first.weight @ matrix[-1]
        layers[0] = replace(first, weight=weight, bias=bias)
        for index in range(len(layers) - 1):
            layer, next_layer = layers[index : index + 2]
            if layer.activation == "sigmoid":  # sigmoid(z) = (1 + tanh(z / 2)) / 2
                layers[index] = Layer(layer.weight / 2, layer.bias / 2, "tanh")
                bias = next_layer.bias + next_layer.weight.sum(1) / 2
                layers[index + 1] = replace(next_layer, weight=next_layer.weight / 2, bias=bias)
        weight = layers[-1].weight / self._output_range[:, None]
        layers[-1] = Layer(weight, self._normalize_outputs(layers[-1].bias))
        return unflatten_parameters(flatten_parameters(tuple(layers)), tuple(layers))

    def has_discontinuity(self, errors: Array) -> bool:
        """Return True if the solution jumps by over twice the tolerance near the largest error."""
        jump = measure_discontinuity(
            self._problem, self.dataset, int(errors.argmax()), self._output_range
        )
        return jump > 2 * self._problem.tolerance

    def _infer_limits(self, signal: Signal, labels: Array, output_range: float) -> Signal:
        """Clip an output where its labels saturate, as a multiplier's do at 0, saving a neuron."""
        config = self._config

        def select_limit(extreme: float, declared_limit: float) -> float:
            is_saturated = np.abs(labels - extreme) < config.equality_tolerance * output_range
            is_limit = is_saturated.mean() > config.min_saturated_fraction
            return float(extreme) if is_limit else declared_limit

        low, high = select_limit(labels.min(), signal.low), select_limit(labels.max(), signal.high)
        if high - low < config.min_clipping_range * output_range:
            return signal
        return replace(signal, low=max(low, signal.low), high=min(high, signal.high))

    def _normalize_outputs(self, outputs: Array) -> Array:
        return ((outputs - self._output_mean) / self._output_range).astype("f")

    def _normalize_dataset(self) -> LabeledPoints:
        low, high = get_bounds(self._outputs)
        margin = self._config.limit_tolerance * self._output_range
        outputs = np.where(self.dataset.outputs > high - margin, high, self.dataset.outputs)
        outputs = np.where(outputs < low + margin, low, outputs)
        inputs = (self.dataset.inputs - self._input_center) / self._input_half_range
        return LabeledPoints(inputs.astype("f"), self._normalize_outputs(outputs))

    def build_network(self, layers: Layers) -> Network:
        """Return the network in physical units, rounded to float32 as in the ONNX file."""
        *hidden_layers, last = _convert_tanh_to_sigmoid(layers) if self._use_sigmoid else layers
        # Zero the weights of a constant output, or quantization would spend bits on rounding noise.
        min_range = self._config.equality_tolerance * self._output_range
        gain = self._output_range * (np.ptp(self.dataset.outputs, axis=0) > min_range)
        last = Layer(gain[:, None] * last.weight, gain * last.bias + self._output_mean)
        layers = tuple(
            replace(layer, weight=_round_float32(layer.weight), bias=_round_float32(layer.bias))
            for layer in (*hidden_layers, last)
        )
        scalings = zip(self._input_center.tolist(), self._input_half_range.tolist(), strict=True)
        features = tuple(
            Feature(index, center=center, scale=scale)
            for index, (center, scale) in enumerate(scalings)
        )
        return Network(self._problem.inputs, self._outputs, features, layers)


def _round_float32(values: Array) -> Array:
    return values.astype("f").astype(float)


def _convert_tanh_to_sigmoid(layers: Layers) -> Layers:
    """Apply the identity tanh(z) = 2 sigmoid(2 z) - 1 to every hidden layer."""
    rescaled = [layers[0]] + [
        replace(layer, weight=2 * layer.weight, bias=layer.bias - layer.weight.sum(1))
        for layer in layers[1:]
    ]
    hidden_layers = (Layer(2 * layer.weight, 2 * layer.bias, "sigmoid") for layer in rescaled[:-1])
    return (*hidden_layers, rescaled[-1])
