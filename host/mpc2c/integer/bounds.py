"""Interval analysis over all int32 inputs, which proves that no intermediate result overflows."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from mpc2c.errors import CheckError
from mpc2c.integer.fixed_point import (
    FRACTION_BITS,
    HALF_BITS,
    INT32_MAX,
    INT32_MIN,
    Q15,
    Q21,
    Q29,
    expand_to_columns,
)
from mpc2c.integer.layers import IntegerFeature, IntegerInput, NeuronGroup
from mpc2c.integer.network import IntegerNetwork
from mpc2c.signals import Array

ACCUMULATOR_BITS = 39
"""The magnitude bits of the 40-bit MAC16 accumulator: a sum lies in [-2^39, 2^39)."""

type Interval = tuple[Array, Array]
"""Elementwise lower and upper bounds, both inclusive."""


@dataclass(frozen=True)
class GroupBounds:
    """Proved facts about a neuron group, by which code generators omit redundant operations."""

    shifted_sums: Interval
    """The bounds of each neuron's shifted sum."""
    needs_40_bits: bool
    """Whether a sum may exceed 32 bits before the shift."""
    may_exceed_low: bool
    may_exceed_high: bool
    """Whether a shifted sum may exceed the group's lower or upper limit."""
    checks_saturation: bool
    """Whether a neuron may saturate, so that the code must test for it and set `SATURATED`."""


def prove_no_overflow(network: IntegerNetwork) -> dict[NeuronGroup, GroupBounds]:
    """Bound every intermediate result, and raise `CheckError` if one may overflow its type."""
    for index, feature in enumerate(network.features):
        _require_fit(f"feature {index}", 31, *bound_feature_offset(feature, network.integer_inputs))
    inputs = concatenate_intervals(map(bound_feature, network.features))
    bounds: dict[NeuronGroup, GroupBounds] = {}
    for number, layer in enumerate(network.layers, 1):
        _require_fit(f"an input of layer {number}", Q29 if layer.is_q29 else Q15, *inputs)
        bounds |= {group: _check_group(group, inputs, f"layer {number}") for group in layer.groups}
        inputs = concatenate_intervals(bound_activations(group, inputs) for group in layer.groups)
    offsets = np.array([output.offset for output in network.integer_outputs])
    origins = np.array([converter.origin_q for converter in network.output_converters])
    outputs = np.stack(bounds[network.groups[-1]].shifted_sums) + offsets
    _require_fit("an output", 31, offsets, outputs, outputs - origins)
    return bounds


def bound_affine(weight: Array, bias: Array, inputs: Interval) -> Interval:
    """Bound `weight @ x + bias` over all x in `inputs`."""
    positive, negative, (low, high) = np.maximum(weight, 0), np.minimum(weight, 0), inputs
    return positive @ low + negative @ high + bias, positive @ high + negative @ low + bias


def bound_feature_offset(
    feature: IntegerFeature, inputs: tuple[IntegerInput, ...]
) -> tuple[int, int]:
    """Bound `x[source] - x[subtrahend] - center`, which is the feature before its shift."""
    if feature.kind != "linear":
        return INT32_MIN, INT32_MAX
    terms = [sorted((sign * inputs[i].low, sign * inputs[i].high)) for i, sign in feature.terms]
    low, high = (sum(limits) - feature.center for limits in zip(*terms, strict=True))
    return low, high


def bound_feature(feature: IntegerFeature) -> Interval:
    """Bound the first layer's inputs that `feature` produces."""
    extremes = np.array([[feature.low], [feature.high]]) << feature.left_shift
    if feature.lookup_table:
        extremes = np.array([[-1], [1]]) * feature.lookup_table.max_magnitude
    return _bound_columns(extremes, feature.bits)


def bound_activations(group: NeuronGroup, inputs: Interval) -> Interval:
    """Bound the next layer's inputs that `group` produces."""
    if group.remainder_table:
        return _bound_columns(
            _bound_rectifier(group, inputs).clip(max=group.max_result), group.bits
        )
    if group.lookup_table:
        extremes = np.outer([-1, 1], np.full(len(group), group.lookup_table.max_magnitude))
        return _bound_columns(extremes, group.bits)
    low, high = (bound >> group.shift for bound in _bound_sums(group, inputs))
    extremes = group.apply_activation(np.stack([low, np.clip(0, low, high), high]))
    if group.activation == "leaky_relu" and group.bits > Q15:  # Its rounding is not monotonic.
        extremes = np.clip([*extremes - 2, *extremes + 2], *group.limits)
    return _bound_columns(extremes, group.bits)


def concatenate_intervals(intervals: Iterable[Interval]) -> Interval:
    low, high = map(np.concatenate, zip(*intervals, strict=True))
    return low, high


def _bound_sums(group: NeuronGroup, inputs: Interval) -> Interval:
    if not group.is_q29:
        return bound_affine(group.weight, group.bias, inputs)
    # Omitting the product of the two low halves changes each term by at most 1/2.
    margin = group.weight.shape[1] // 2 + 3
    low, high = bound_affine(group.weight / 2 ** (2 * HALF_BITS), group.bias, inputs)
    return low.astype(np.int64) - margin, high.astype(np.int64) + margin


def _bound_rectifier(group: NeuronGroup, inputs: Interval) -> Array:
    """Bound a smooth rectifier's results before their clamp. Shape (2, neurons)."""
    assert group.remainder_table
    shifted_sums = np.stack(_bound_sums(group, inputs)) >> group.shift
    return group.add_remainders(
        shifted_sums, np.array(group.remainder_table.result_bounds)[:, None]
    )


def _bound_columns(extremes: Array, bits: int) -> Interval:
    """`extremes` has shape (candidates, values), and includes each value's minimum and maximum."""
    columns = expand_to_columns(extremes, bits)
    low, high = columns.min(axis=0), columns.max(axis=0)
    if bits == Q21:
        low[1::2], high[1::2] = 0, (1 << FRACTION_BITS) - 1
    return low, high


def _check_group(group: NeuronGroup, inputs: Interval, layer_name: str) -> GroupBounds:
    weight = group.weight_halves[0] if group.is_q29 else group.weight
    _require_fit(f"a weight of {layer_name}", 15, weight, -group.bias >> HALF_BITS)
    sums = _bound_sums(group, inputs)
    _require_fit(f"a sum of {layer_name}", ACCUMULATOR_BITS, *sums)
    if group.is_q29:
        high_norm, low_norm = (abs(half).sum(axis=1) for half in group.weight_halves)
        max_cross_sum = (high_norm << 15) + (low_norm << 14) + 2**30
        _require_fit(f"a sum of {layer_name}", ACCUMULATOR_BITS, max_cross_sum)
    low, high = shifted_sums = (sums[0] >> group.shift, sums[1] >> group.shift)
    _require_fit(f"a shifted sum of {layer_name}", 31, abs(low), abs(high))
    is_below, is_above = bool(low.min() < group.limits[0]), bool(high.max() > group.limits[1])
    may_saturate = bool(group.detect_saturation(np.stack(shifted_sums)).any())
    if group.remainder_table:
        results = _bound_rectifier(group, inputs)
        # Before a right shift, a result is less than its successor shifted back.
        unshifted = (abs(results) + 1) << max(group.result_shift, 0)
        _require_fit(f"an activation of {layer_name}", 31, unshifted)
        may_saturate = bool(results.max() > group.max_result)
    return GroupBounds(shifted_sums, not _fits_bits(31, *sums), is_below, is_above, may_saturate)


def _fits_bits(magnitude_bits: int, *values: Array | int) -> bool:
    limit = 1 << magnitude_bits
    return all(-limit <= np.min(value) and np.max(value) < limit for value in values)


def _require_fit(description: str, magnitude_bits: int, *values: Array | int) -> None:
    if not _fits_bits(magnitude_bits, *values):
        raise CheckError(
            f"{description} may overflow {magnitude_bits + 1} bits: quantize the network again"
        )
