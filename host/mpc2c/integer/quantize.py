"""Post-training quantization: find the cheapest integer network that meets an error tolerance."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from mpc2c.errors import InputError
from mpc2c.integer.bounds import prove_no_overflow
from mpc2c.integer.calibration import (
    LayerStatistics,
    QuantizationErrorEvaluator,
    collect_activation_statistics,
)
from mpc2c.integer.fixed_point import Q15, Q21, Q29
from mpc2c.integer.layers import IntegerLayer
from mpc2c.integer.network import IntegerNetwork
from mpc2c.integer.quantize_inputs import QuantizationParameters, quantize_inputs
from mpc2c.integer.quantize_layers import (
    AffineQuantizer,
    quantize_hidden_group,
    quantize_output_layer,
)
from mpc2c.integer.simplify import simplify_layers
from mpc2c.integer.storage import MAX_LAYER_COUNT, check_size_limits, fits_in_memory
from mpc2c.network.dense import MAX_ELU_ALPHA, Network
from mpc2c.signals import Array, get_bounds

_REQUIRED_ERROR_REDUCTION = 0.8
"""A candidate above the tolerance replaces a cheaper one only at this fraction of its error."""
_MAX_Q21_IMPROVEMENT = 16
"""Q21 candidates are skipped while the error exceeds the tolerance by more than this factor."""
_Q21_SPLIT_INSTRUCTIONS = 3
"""To extract and store the low bits of a Q21 value. Each neuron that reads them adds a multiply."""
_MAX_INPUT_MAGNITUDE, _MIN_INPUT_RANGE = 1e30, 1e-28
"""These keep an input's conversion constants within the float32 range."""


@dataclass(frozen=True)
class PrecisionConfig:
    """One trade-off between accuracy and instruction count."""

    empirical_ranges: bool = False
    """Scale neurons to observed ranges plus a margin, and check for saturation at run time."""
    allow_40_bit_sums: bool = False
    """Use the full accumulator where that gains at least one bit."""
    q21_budget: float = 0.0
    """The instructions for Q21 values, as a fraction of those to make every Q15 value Q21."""
    q29_layer_count: int = 0
    """The number of leading layers that have Q29 inputs and weights."""
    power_of_two_scales: bool = False
    """Give up a few bits, so that hidden sums need no shift and outputs one clamp instruction."""

    def estimate_extra_instructions(self, layer_sizes: tuple[int, ...]) -> float:
        """Estimate the instructions that this adds to those of the default configuration."""
        per_neuron = self.empirical_ranges + self.allow_40_bit_sums - self.power_of_two_scales
        total = per_neuron * float(sum(layer_sizes[1:]))
        for index, (input_count, neuron_count) in enumerate(pairwise(layer_sizes)):
            if index < self.q29_layer_count:
                total += neuron_count * (2 * input_count + 10)
            else:
                total += self.q21_budget * input_count * (_Q21_SPLIT_INSTRUCTIONS + neuron_count)
        return total

    def allocate_bits(self, statistics: list[LayerStatistics]) -> list[Array]:
        """Return the format of each input of each layer.

        The Q21 budget is assigned greedily, in order of sensitivity per instruction.
        """
        sensitivities = [layer.input_sensitivity for layer in statistics]
        counts = list(map(len, sensitivities))
        is_q29 = np.repeat(np.arange(len(counts)) < self.q29_layer_count, counts)
        layer_costs = [_Q21_SPLIT_INSTRUCTIONS + len(layer.neuron_indices) for layer in statistics]
        costs = np.repeat(layer_costs, counts)
        priority = np.concatenate(sensitivities) / costs * ~is_q29
        order = np.argsort(-priority, kind="stable")
        cumulative_costs = np.cumsum(costs[order])[np.argsort(order)]
        is_q21 = (priority > 0) & (cumulative_costs <= self.q21_budget * costs[~is_q29].sum())
        return np.split(np.select([is_q29, is_q21], [Q29, Q21], Q15), np.cumsum(counts[:-1]))


_Q21_BUDGETS = (0, 0.05, 0.1, 0.15, 0.2, 0.3, 0.45, 0.7, 1)
_Q15_BEST = PrecisionConfig(empirical_ranges=True, allow_40_bit_sums=True)

DEFAULT_PRECISIONS = (
    PrecisionConfig(power_of_two_scales=True),
    PrecisionConfig(),
    PrecisionConfig(empirical_ranges=True),
    *(replace(_Q15_BEST, q21_budget=budget) for budget in _Q21_BUDGETS),
    *(replace(_Q15_BEST, q21_budget=budget, q29_layer_count=1) for budget in _Q21_BUDGETS[::2]),
    PrecisionConfig(allow_40_bit_sums=True, q29_layer_count=MAX_LAYER_COUNT),
    replace(_Q15_BEST, q29_layer_count=MAX_LAYER_COUNT),
)


def quantize(
    network: Network,
    calibration: Array | None = None,
    *,
    tolerance: float | None = None,
    worst_case_tolerance: float | None = None,
    precisions: tuple[PrecisionConfig, ...] = DEFAULT_PRECISIONS,
) -> IntegerNetwork:
    """Return the cheapest of `precisions` that meets `tolerance`, or else the most accurate.

    `calibration` holds representative inputs in physical units, with shape (points, inputs).
    `tolerance` is the maximum error, as a fraction of each output's range, at sampled points.
    `worst_case_tolerance`, if given, also limits the error that a search for the worst input finds.
    """
    _validate_network(network)
    network = _simplify_network(_correct_equilibrium_bias(network))
    evaluator = QuantizationErrorEvaluator(network, calibration, tolerance)
    statistics = collect_activation_statistics(network, evaluator)

    best, best_error_ratio = None, np.inf
    for config in sorted(precisions, key=lambda p: p.estimate_extra_instructions(network.sizes)):
        if config.q21_budget and best and best_error_ratio > _MAX_Q21_IMPROVEMENT:
            continue
        try:
            candidate = _quantize_with_config(network, statistics, config)
        except OverflowError:
            continue
        if not fits_in_memory(candidate):
            continue
        error_ratio = evaluator.compute_error_ratio(candidate)
        if worst_case_tolerance and error_ratio <= 1:
            worst_error = evaluator.search_worst_error(candidate)
            error_ratio = max(error_ratio, worst_error / worst_case_tolerance)
        if error_ratio <= max(1, _REQUIRED_ERROR_REDUCTION * best_error_ratio):
            best, best_error_ratio = candidate, error_ratio
        if error_ratio <= 1:
            break
    if best is None:
        raise InputError(
            "the network's gain is too high for 32-bit inputs: reduce the inputs' ranges, "
            "or train it with smaller weights"
        )
    prove_no_overflow(best)
    return best


def _validate_network(network: Network) -> None:
    check_size_limits(network.sizes, len(network.inputs))
    for signal in network.inputs:
        if signal.periodic:
            continue
        description = f"input {signal.name} has the range {signal.low:g} to {signal.high:g}"
        if not -_MAX_INPUT_MAGNITUDE < signal.low <= signal.high < _MAX_INPUT_MAGNITUDE:
            raise InputError(f"{description}: quantization needs a finite range, with low <= high")
        if 0 < signal.high - signal.low < _MIN_INPUT_RANGE:
            raise InputError(f"{description}, which is too small for a float32: use a smaller unit")
    for feature in network.features:
        if feature.kind != "linear" or feature.subtrahend is None:
            continue
        source, subtrahend = network.inputs[feature.source], network.inputs[feature.subtrahend]
        if subtrahend.periodic and not source.periodic:
            raise InputError(
                f"the periodic input {subtrahend.name} is subtracted from {source.name}, "
                "which is not periodic: make both periodic, or neither"
            )
    for number, layer in enumerate(network.layers, 1):
        if not (np.isfinite(layer.weight).all() and np.isfinite(layer.bias).all()):
            raise InputError(f"layer {number} has a weight that is not finite: train it again")
        if layer.activation == "elu" and not 0 <= layer.slope <= MAX_ELU_ALPHA:
            raise InputError(
                f"layer {number} is an ELU with alpha={layer.slope:g}: "
                f"use an alpha from 0 to {MAX_ELU_ALPHA:g}"
            )


def _correct_equilibrium_bias(network: Network) -> Network:
    """Adjust the last bias, so that the float network returns the equilibrium control exactly."""
    if not network.equilibrium:
        return network
    *hidden_layers, output_layer = network.layers
    values = network.compute_features(np.asarray(network.equilibrium.input, float))
    for layer in network.layers:
        values = layer(values)
    is_exact = np.clip(values, *get_bounds(network.outputs)) == network.safe_output
    bias = output_layer.bias + np.where(is_exact, 0, network.safe_output - values)
    return replace(network, layers=(*hidden_layers, replace(output_layer, bias=bias)))


def _simplify_network(network: Network) -> Network:
    *_, features = quantize_inputs(network, [Q29] * len(network.features))
    extremes = np.stack(features.bounds) * features.scale + features.offset
    layers = [
        replace(layer, weight=layer.weight.astype(float), bias=layer.bias.astype(float))
        for layer in network.layers
    ]
    layers = simplify_layers(layers, (extremes.min(axis=0), extremes.max(axis=0)))
    return replace(network, layers=tuple(layers))


def _quantize_with_config(
    network: Network, statistics: list[LayerStatistics], config: PrecisionConfig
) -> IntegerNetwork:
    input_bits = config.allocate_bits(statistics)
    inputs, features, layer_inputs = quantize_inputs(network, input_bits[0].tolist())
    layers = []
    for index, layer in enumerate(statistics[:-1]):
        groups, blocks, is_q29 = [], [], index < config.q29_layer_count
        for subset, bits in layer.split_into_groups(input_bits[index + 1], config.empirical_ranges):
            quantizer = AffineQuantizer(subset, layer_inputs, is_q29, config.allow_40_bit_sums)
            group, block = quantize_hidden_group(
                quantizer, bits, config.empirical_ranges, config.power_of_two_scales
            )
            groups.append(group)
            blocks.append(block)
        layers.append(IntegerLayer(tuple(groups)))
        layer_inputs = QuantizationParameters.concatenate(blocks)
    is_q29 = len(layers) < config.q29_layer_count
    quantizer = AffineQuantizer(statistics[-1], layer_inputs, is_q29, config.allow_40_bit_sums)
    group, outputs = quantize_output_layer(quantizer, network, config.power_of_two_scales)
    layers.append(IntegerLayer((group,)))
    quantized = IntegerNetwork(
        network.inputs, network.outputs, inputs, features, tuple(layers), outputs
    )
    return (
        _correct_output_offsets(quantized, network.equilibrium.input)
        if network.equilibrium
        else quantized
    )


def _correct_output_offsets(network: IntegerNetwork, set_point: Array) -> IntegerNetwork:
    """Adjust the outputs' offsets, so that the quantization error at `set_point` is zero."""
    outputs = []
    sums = network.compute_output_sums(network.encode(set_point))[0].tolist()
    for output, shifted_sum in zip(network.integer_outputs, sums, strict=True):
        expected = output.safe_q
        is_exact = np.clip(shifted_sum + output.offset, output.low, output.high) == expected
        outputs.append(output if is_exact else replace(output, offset=expected - shifted_sum))
    return replace(network, integer_outputs=tuple(outputs))
