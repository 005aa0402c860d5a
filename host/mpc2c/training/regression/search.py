"""Search for the cheapest network whose maximum error after quantization meets a tolerance.

Several architectures grow from the linear fit in a best-first search on the estimated instruction
count. The cheapest network that passes is then pruned for as long as it still passes.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import ceil
from typing import cast

import numpy as np

from mpc2c.errors import InputError
from mpc2c.network.dense import Activation, Layer, Network
from mpc2c.parallel import ProgressCallback, ignore_progress
from mpc2c.problem.program import Program
from mpc2c.sampling.sample import Samples
from mpc2c.signals import make_rng
from mpc2c.training.backprop import Layers, count_parameters
from mpc2c.training.options import Candidate, Checkpoint, TrainingResult, TrainOptions
from mpc2c.training.regression.evaluation import Evaluation, ProgramEvaluator
from mpc2c.training.regression.fitting import (
    MINIMAX,
    append_hidden_layer,
    compute_error_norm,
    fit_layers,
    prune_neurons,
    widen_layer,
)
from mpc2c.training.regression.history import SearchHistory

Architecture = tuple[Activation, ...]
"""The activation of each hidden layer."""

# ReLU is the cheapest, and exact on a piecewise linear solution. Tanh suits a smooth solution.
# ReLU after tanh is piecewise smooth, like the solution of a nonlinear program.
_ARCHITECTURES: list[Architecture] = [
    ("relu",),
    ("relu", "relu"),
    ("relu", "relu", "relu"),
    ("tanh",),
    ("tanh", "tanh"),
    ("tanh", "relu"),
    ("tanh", "relu", "relu"),
]
_INSTRUCTIONS_PER_NEURON = {"relu": 5, "tanh": 12, "linear": 15}


@dataclass(frozen=True)
class SearchConfig:
    # Limits on RegressionTask.operation_count, in multiply-adds.
    max_operations: float = 8e12
    max_operations_after_pass: float = 3e11
    max_operations_at_discontinuity: float = 3e10
    pruning_operations: float = 6e11  # or pruning_operations_factor times the count so far
    pruning_operations_factor: float = 1.4

    # An error ratio is an error divided by RegressionTask.target_error.
    peak_to_norm_ratio: float = 2.0  # the expected maximum error over the error norm, after MINIMAX
    minimax_error_reduction: float = 1.5  # the expected reduction of the maximum error
    minimax_error_ratio: float = 1.25  # MINIMAX runs if it is expected to get below this
    discontinuity_error_ratio: float = 10  # above this, test for a discontinuity
    retry_error_ratio: float = 2  # below this, retry at fixed widths
    max_counterexample_rounds: int = 5

    max_parameters: int = 20_000
    growth_range: tuple[float, float] = (1.35, 2.0)  # of the parameter count in one step
    growth_exponent: float = 0.5  # of the error ratio
    max_width_exponent: float = 1.6  # a deep network's parameter count grows as width to this power
    cost_exponent: float = 0.8  # of the error ratio, in the instruction estimate
    priority_exponent: float = 0.5  # lower, to favor small networks, which train quickly
    branching_width: int = 5  # times depth squared: the first layer's width before deepening
    pruning_divisor: int = 8  # the first attempt removes one neuron in this many
    retry_divisor: int = 5  # a retry reinitializes one neuron in this many
    max_retries: int = 2
    fixed_width_effort_factor: int = 2
    refinement_error_reduction: float = 100
    refinement_instruction_ratio: float = 1.05  # accepted in return for halving the error


def train_program(
    problem: Program,
    samples: Samples,
    options: TrainOptions,
    *,
    seed: int = 0,
    progress: ProgressCallback = ignore_progress,
    note: Callable[[str], None] = lambda _: None,
    initial_network: Network | None = None,
    checkpoint: Checkpoint | None = None,
    config: SearchConfig = SearchConfig(),
) -> TrainingResult:
    """Return the cheapest passing network, or else the most accurate within `options.budget`.

    At the time limit, the candidate in progress is evaluated as it is, and no other is trained.
    """
    use_sigmoid, deadline = options.activation == "sigmoid", options.compute_deadline()
    rng = make_rng(seed, "train program")
    evaluator = ProgramEvaluator(problem, samples, rng, use_sigmoid=use_sigmoid)
    evaluator.task.deadline = deadline
    history, budget = SearchHistory(evaluator, checkpoint), options.budget or np.inf
    search = _ArchitectureSearch(evaluator, history, budget, progress, note, config)
    activation = cast(Activation | None, "tanh" if use_sigmoid else options.activation)
    try:
        if initial_network:
            search.warm_start(
                evaluator.normalize_network(initial_network), options.hidden, activation
            )
        if options.hidden is None:
            if not search.has_passed:
                search.grow_networks(
                    [(activation,) * n for n in (1, 2, 3)] if activation else _ARCHITECTURES
                )
            search.prune_best()
        elif not search.has_passed:
            architecture = cast(Architecture, (activation or "relu",) * len(options.hidden))
            search.train_fixed_widths(options.hidden, architecture)
            if options.hidden and not activation and not search.has_passed:
                search.train_fixed_widths(options.hidden, ("tanh", *architecture[1:]))
        search.refine_best()
    except TimeoutError:
        note("Training stopped at the time limit: raise --time-limit for a longer search.")
    if (best := search.best) is None:
        min_instructions = min(result.candidate.instructions for result in search.evaluations)
        raise InputError(
            f"the smallest network tried takes {min_instructions} instructions, over the budget of"
            f" {options.budget}: raise the budget"
        )
    candidates = (replace(result.candidate, chosen=result is best) for result in search.evaluations)
    return TrainingResult(
        best.network, evaluator.calibration_inputs, tuple(candidates), best.quantization_tolerance
    )


class _ArchitectureSearch:
    def __init__(
        self,
        evaluator: ProgramEvaluator,
        history: SearchHistory,
        budget: float,
        progress: ProgressCallback,
        note: Callable[[str], None],
        config: SearchConfig,
    ) -> None:
        self.evaluations: list[Evaluation] = []
        self.best: Evaluation | None = None
        self._evaluator, self._task, self._config = evaluator, evaluator.task, config
        self._instruction_budget, self._progress = budget, progress
        self._history, self._note = history, note
        self._max_operations = config.max_operations
        self._frontier: dict[Architecture, Evaluation] = {}
        dataset = self._task.dataset
        matrix = np.linalg.lstsq(np.c_[dataset.inputs, np.ones(len(dataset))], dataset.outputs)[0]
        self._linear_fit: Layers = (Layer(matrix[:-1].T.astype("f"), matrix[-1].astype("f")),)

    @property
    def has_passed(self) -> bool:
        return self.best is not None and self.best.candidate.passed

    def warm_start(
        self, layers: Layers, widths: tuple[int, ...] | None, activation: Activation | None
    ) -> None:
        """Train `layers` as the first candidate, unless `widths` or `activation` excludes them."""
        architecture = tuple(layer.activation for layer in layers[:-1])
        allowed_activations = {activation} if activation else {"relu", "tanh"}
        if widths not in (None, _get_widths(layers)) or set(architecture) - allowed_activations:
            self._note("No warm start: the earlier network has other widths or activations.")
            return
        evaluation = self._train_candidate(layers)
        if architecture:
            self._frontier[architecture] = evaluation

    def grow_networks(self, architectures: list[Architecture]) -> None:
        """Repeatedly widen the network with the lowest estimated instruction count."""
        config, frontier = self._config, self._frontier
        linear = self._train_candidate(self._linear_fit)
        if linear.candidate.passed:
            return
        self._add_deeper_networks((), linear, architectures)
        while self._has_operations_left():
            estimates = {
                architecture: self._estimate_instructions(evaluation, config.priority_exponent)
                for architecture, evaluation in frontier.items()
                if self._can_grow(evaluation)
            }
            if not estimates:
                break
            architecture = min(estimates, key=estimates.__getitem__)
            parent, depth = frontier[architecture], len(architecture)
            growth = self._estimate_error_ratio(parent) ** config.growth_exponent
            growth = np.clip(growth, *config.growth_range)
            width_growth = growth ** (1 / min(depth, config.max_width_exponent))
            widths = tuple(ceil(width_growth * width) for width in _get_widths(parent.layers))
            child = self._train_candidate(self._widen_layers(parent.layers, widths))
            frontier[architecture] = child
            if widths[0] >= config.branching_width * depth**2:
                self._add_deeper_networks(architecture, child, architectures)
            threshold = config.discontinuity_error_ratio * self._task.target_error
            if child.candidate.quality > threshold and self._evaluator.has_discontinuity(
                child.errors
            ):
                self._max_operations = config.max_operations_at_discontinuity

    def prune_best(self) -> None:
        """Remove neurons in groups, halving the group size after each failure."""
        if self.best is None or not self.has_passed:
            return
        config, task = self._config, self._task
        max_operations = max(
            config.pruning_operations, config.pruning_operations_factor * task.operation_count
        )
        neuron_count = ceil(sum(_get_widths(self.best.layers)) / config.pruning_divisor)
        while neuron_count and task.operation_count < max_operations:
            previous_best = self.best
            layers = prune_neurons(task, previous_best.layers, neuron_count)
            if _get_widths(layers) != _get_widths(previous_best.layers):
                self._train_candidate(layers)
            if self.best is previous_best:
                neuron_count //= 2

    def refine_best(self) -> None:
        """Continue fitting past the target error, which costs few or no instructions."""
        if self.best is None or not self.has_passed:
            return
        self._task.target_error /= self._config.refinement_error_reduction
        fit = fit_layers(self._task, self.best.layers)
        fit = fit_layers(self._task, fit.layers, MINIMAX)
        evaluation = self._record_evaluation(self._evaluator.evaluate_fit(fit))
        old, new = self.best.candidate, evaluation.candidate
        max_instructions = self._config.refinement_instruction_ratio * old.instructions
        if new.passed and new.instructions <= max_instructions and new.quality < old.quality / 2:
            self.best = evaluation

    def train_fixed_widths(self, widths: tuple[int, ...], architecture: Architecture) -> None:
        """Grow to `widths` by doubling, which finds better minima than a random initialization."""
        config, task, layers = self._config, self._task, self._linear_fit
        for depth, (width, activation) in enumerate(zip(widths, architecture, strict=True), 1):
            layers = append_hidden_layer(task, layers, activation, width)
            while (current := _get_widths(layers)) != widths[:depth]:
                layers = fit_layers(task, layers).layers
                layers = self._widen_layers(layers, (*current[:-1], min(width, 2 * current[-1])))
        evaluation = self._train_candidate(layers, config.fixed_width_effort_factor)
        for _ in range(config.max_retries if widths else 0):
            if (
                self.has_passed
                or self._estimate_error_ratio(evaluation) >= config.retry_error_ratio
            ):
                break
            # Replace the least salient neurons with new ones that fit the residual.
            neuron_count = ceil(sum(widths) / config.retry_divisor)
            layers = prune_neurons(task, evaluation.layers, neuron_count)
            layers = self._widen_layers(layers, widths)
            evaluation = self._train_candidate(layers, config.fixed_width_effort_factor)

    def _train_candidate(self, layers: Layers, effort_factor: int = 1) -> Evaluation:
        """Replay or train the next candidate. Raise TimeoutError if no other may follow it."""
        if evaluation := self._history.replay_candidate(layers):
            return self._record_evaluation(evaluation)
        evaluation = self._fit_candidate(layers, effort_factor)
        if not self._task.is_past_deadline:  # Otherwise its fit may be incomplete.
            self._history.record_candidate(evaluation)
        evaluation = self._record_evaluation(evaluation)
        self._task.check_deadline()
        return evaluation

    def _fit_candidate(self, layers: Layers, effort_factor: int) -> Evaluation:
        """Fit and evaluate `layers`, and repeat while the evaluation adds counterexamples."""
        config, task = self._config, self._task
        sizes = (layers[0].weight.shape[1], *(len(layer.bias) for layer in layers))
        description = f"training {'-'.join(map(str, sizes))} {layers[0].activation}"
        self._progress(description, len(self.evaluations), 0)
        fit = fit_layers(task, layers, effort_factor=effort_factor)
        for _ in range(config.max_counterexample_rounds):
            expected_error = min(
                config.peak_to_norm_ratio * compute_error_norm(fit.errors),
                fit.errors.max() / config.minimax_error_reduction,
            )
            if expected_error < config.minimax_error_ratio * task.target_error:
                fit = fit_layers(task, fit.layers, MINIMAX, effort_factor)
            evaluation = self._evaluator.evaluate_fit(fit)
            has_counterexamples = len(evaluation.errors) > len(fit.errors)
            if evaluation.candidate.passed or not has_counterexamples or task.is_past_deadline:
                break
            fit = fit._replace(errors=evaluation.errors)
        return evaluation

    def _record_evaluation(self, evaluation: Evaluation) -> Evaluation:
        candidate = evaluation.candidate
        if candidate.instructions > self._instruction_budget:
            candidate = replace(candidate, passed=False, note="over the instruction budget")
            evaluation = replace(evaluation, candidate=candidate)
        elif self.best is None or _get_sort_key(evaluation) < _get_sort_key(self.best):
            self.best = evaluation
        self.evaluations.append(evaluation)
        self._note(_describe_candidate(candidate))
        return evaluation

    def _add_deeper_networks(
        self, prefix: Architecture, parent: Evaluation, architectures: list[Architecture]
    ) -> None:
        """Add to the frontier each architecture that extends `prefix` by one layer."""
        widths, output_count = _get_widths(parent.layers), len(parent.layers[-1].bias)
        extra_neurons = max(2, widths[-1] // 3) if widths else 1
        for child in architectures:
            if child[:-1] == prefix and child not in self._frontier and self._can_grow(parent):
                layers = append_hidden_layer(self._task, parent.layers, child[-1], output_count)
                layers = self._widen_layers(layers, (*widths, len(layers[-2].bias) + extra_neurons))
                self._frontier[child] = self._train_candidate(layers)

    def _widen_layers(self, layers: Layers, widths: tuple[int, ...]) -> Layers:
        errors = self._task.compute_errors(layers)
        for index, width in enumerate(widths):
            if (neuron_count := width - len(layers[index].bias)) > 0:
                layers = widen_layer(self._task, layers, errors, index, neuron_count)
        return layers

    def _has_operations_left(self) -> bool:
        limit = self._config.max_operations_after_pass if self.has_passed else self._max_operations
        return self._task.operation_count < limit

    def _estimate_error_ratio(self, evaluation: Evaluation) -> float:
        expected_error = self._config.peak_to_norm_ratio * compute_error_norm(evaluation.errors)
        return max(expected_error / self._task.target_error, 1)

    def _estimate_instructions(self, evaluation: Evaluation, exponent: float) -> float:
        """Estimate optimistically the instruction count at which this architecture will pass.

        The measured count is not used: one weight that needs more bits can double it.
        """
        nominal_count = sum(
            layer.weight.size + _INSTRUCTIONS_PER_NEURON[layer.activation] * len(layer.bias)
            for layer in evaluation.layers
        )
        return nominal_count * self._estimate_error_ratio(evaluation) ** exponent

    def _can_grow(self, evaluation: Evaluation) -> bool:
        candidate = evaluation.candidate
        if self.best and self.has_passed:
            estimate = self._estimate_instructions(evaluation, self._config.cost_exponent)
            return not candidate.passed and estimate < self.best.candidate.instructions
        is_small = count_parameters(evaluation.layers) < self._config.max_parameters
        return is_small and candidate.instructions < self._instruction_budget


def _describe_candidate(candidate: Candidate) -> str:
    return (
        f"{'-'.join(map(str, candidate.sizes))} {candidate.activation}, "
        f"{candidate.instructions:,} instructions, {candidate.measure} "
        f"{100 * candidate.quality:.3g}%: {'passes' if candidate.passed else candidate.note}"
    )


def _get_widths(layers: Layers) -> tuple[int, ...]:
    """Return the widths of the hidden layers."""
    return tuple(len(layer.bias) for layer in layers[:-1])


def _get_sort_key(evaluation: Evaluation) -> tuple[bool, int, float]:
    """Order passing networks by instruction count, and then failing ones by error."""
    candidate = evaluation.candidate
    return not candidate.passed, candidate.passed * candidate.instructions, candidate.quality
