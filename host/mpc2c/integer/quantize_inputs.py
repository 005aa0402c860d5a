"""Quantization of a network's inputs and features, which are the first layer's inputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpc2c.integer.bounds import (
    Interval,
    bound_feature,
    bound_feature_offset,
    concatenate_intervals,
)
from mpc2c.integer.fixed_point import (
    ANGLE_STEP,
    FRACTION_BITS,
    INT32_MAX,
    INT32_MIN,
    Q21,
    Q29,
    SIN_TABLES,
    wrap_int32,
)
from mpc2c.integer.layers import IntegerFeature, IntegerInput
from mpc2c.network.dense import Feature, Network
from mpc2c.signals import Array, Signal, wrap_angle

_MAX_INPUT_MAGNITUDE = 2**29 - 64
"""In steps, so that the difference of two inputs, counted in half steps, fits in 32 bits."""
_MIN_INPUT_COUNT_WITHOUT_CENTERING = 8
"""With this many inputs, the instructions that center each one outweigh the bit that they gain."""
_ASYMMETRIC_STEPS_PER_LEVEL = 16
"""Input steps per feature step, for a range that is not symmetric about zero."""


@dataclass(frozen=True)
class QuantizationParameters:
    """The affine map from a layer's integer inputs to the inputs of the float layer.

    Each array has an entry for each integer input (column). A float input is the sum of
    `integer * scale + offset` over its columns: two for Q21, and otherwise one.
    """

    sources: Array
    """The index of the float input."""
    scale: Array
    offset: Array
    is_fraction: Array
    """True for the low bits of a Q21 value."""
    bounds: Interval
    """The proved bounds of the integers."""

    @staticmethod
    def from_values(
        sources: Array | int,
        scale: Array | float,
        offset: Array | float,
        bounds: Interval,
        bits: int,
    ) -> QuantizationParameters:
        """Expand the scale and offset of each value to its columns. `bounds` is by column."""
        multipliers = np.array([2**FRACTION_BITS, 1] if bits == Q21 else [1])
        is_fraction = np.arange(len(multipliers)) > 0
        return QuantizationParameters(
            np.repeat(sources, len(multipliers)),
            np.multiply.outer(scale, multipliers).ravel(),
            np.multiply.outer(offset, ~is_fraction).ravel(),
            np.tile(is_fraction, np.size(sources)),
            bounds,
        )

    @staticmethod
    def concatenate(blocks: Sequence[QuantizationParameters]) -> QuantizationParameters:
        fields = zip(*((b.sources, b.scale, b.offset, b.is_fraction) for b in blocks), strict=True)
        sources, scale, offset, is_fraction = map(np.concatenate, fields)
        bounds = concatenate_intervals(block.bounds for block in blocks)
        return QuantizationParameters(sources, scale, offset, is_fraction, bounds)

    def transform_moments(self, mean: Array, covariance: Array) -> tuple[Array, Array]:
        """Convert the mean and covariance of the float inputs to those of the integers."""
        is_correlated = ~self.is_fraction & (self.scale != 0)
        gain = is_correlated / np.where(is_correlated, self.scale, 1)
        mean = np.where(
            is_correlated, (mean[self.sources] - self.offset) * gain, self.bounds[1] / 2
        )
        covariance = covariance[np.ix_(self.sources, self.sources)] * gain * gain[:, None]
        return np.clip(mean, *self.bounds), covariance


def quantize_inputs(
    network: Network, feature_bits: Sequence[int]
) -> tuple[tuple[IntegerInput, ...], tuple[IntegerFeature, ...], QuantizationParameters]:
    """Return the integer inputs, the integer features, and the first layer's input quantization."""
    inputs = tuple(
        _create_full_scale_input(network, index, feature_bits)
        or _create_input_with_step(network, index, step)
        for index, step in enumerate(_select_power_of_two_steps(network))
    )
    features, blocks = [], []
    for index, (feature, bits) in enumerate(zip(network.features, feature_bits, strict=True)):
        quantized, scale, offset = _quantize_feature(feature, network.inputs, inputs, bits)
        features.append(quantized)
        bounds = bound_feature(quantized)
        blocks.append(QuantizationParameters.from_values(index, scale, offset, bounds, bits))
    return inputs, tuple(features), QuantizationParameters.concatenate(blocks)


def _select_origin(network: Network, index: int) -> float:
    """Return the set point of input `index`, or else the float32 in its range nearest to zero."""
    signal = network.inputs[index]
    origin = network.equilibrium.input[index] if network.equilibrium else 0.0
    if signal.periodic:
        return float(origin)
    origin = np.clip(origin, signal.low, signal.high)
    return float(origin if network.equilibrium else np.float32(origin))


def _create_full_scale_input(
    network: Network, index: int, feature_bits: Sequence[int]
) -> IntegerInput | None:
    """Scale an input so that its range is its feature's full scale, and one instruction clamps it.

    Return None unless the input is used only in linear features with no subtrahend and no limit.
    """
    signal = network.inputs[index]
    features = {i: f for i, f in enumerate(network.features) if index in (f.source, f.subtrahend)}
    is_only_scaled = all(
        feature.kind == "linear" and feature.subtrahend is None and np.isinf(feature.limit)
        for feature in features.values()
    )
    if signal.periodic or not is_only_scaled or signal.low == signal.high or Q29 in feature_bits:
        return None
    level_count = 2 << max((feature_bits[i] for i in features), default=min(feature_bits))
    level_size = float(signal.high - signal.low) / (level_count - 2)
    origin = _select_origin(network, index)
    if signal.low == -signal.high:
        first_level, steps_per_level = -level_count // 2, 1
    elif (
        signal.low <= 0 <= signal.high and len(network.inputs) >= _MIN_INPUT_COUNT_WITHOUT_CENTERING
    ):
        step = float(max(-signal.low, signal.high)) / (level_count // 2 - 1)
        low = max(math.floor(signal.low / step), -level_count // 2)
        high = min(math.ceil(signal.high / step), level_count // 2 - 1)
        return IntegerInput(step, low, high, origin)
    else:
        first_level = math.floor(signal.low / level_size)
        steps_per_level = _ASYMMETRIC_STEPS_PER_LEVEL
    low, high = first_level * steps_per_level, (first_level + level_count) * steps_per_level - 1
    if max(-low, high) >= _MAX_INPUT_MAGNITUDE:
        return None
    return IntegerInput(level_size / steps_per_level, low, high, origin)


def _select_power_of_two_steps(network: Network) -> list[float]:
    """Return each input's step: a power of two, times `ANGLE_STEP` if it is used as an angle.

    Inputs that are subtracted from each other in a linear feature get the same step.
    """
    signals = network.inputs
    angle_indices = {index for index, signal in enumerate(signals) if signal.periodic}
    magnitudes = [max(abs(signal.low), abs(signal.high)) or 1.0 for signal in signals]
    groups = [{index} for index in range(len(signals))]
    for feature in network.features:
        indices = {
            feature.source,
            feature.source if feature.subtrahend is None else feature.subtrahend,
        }
        if feature.kind != "linear" or signals[feature.source].periodic:
            angle_indices |= indices
        else:
            merged = set().union(*(groups[index] for index in indices))
            groups = [merged if index in merged else group for index, group in enumerate(groups)]
    steps = []
    for signal, group in zip(signals, groups, strict=True):
        magnitude = 0.0 if signal.periodic else max(magnitudes[index] for index in group)
        min_step = magnitude / _MAX_INPUT_MAGNITUDE
        if group & angle_indices:
            steps.append(ANGLE_STEP * 2.0 ** math.ceil(math.log2(max(min_step / ANGLE_STEP, 1))))
        else:
            steps.append(2.0 ** math.ceil(math.log2(min_step)))
    return steps


def _create_input_with_step(network: Network, index: int, step: float) -> IntegerInput:
    signal, origin = network.inputs[index], _select_origin(network, index)
    if signal.periodic:
        return IntegerInput(step, INT32_MIN, INT32_MAX, origin)
    return IntegerInput(step, math.floor(signal.low / step), math.ceil(signal.high / step), origin)


def _quantize_feature(
    feature: Feature, signals: tuple[Signal, ...], inputs: tuple[IntegerInput, ...], bits: int
) -> tuple[IntegerFeature, float, float]:
    """Return (quantized, scale, offset), where the float feature is `integer * scale + offset`."""
    operands = feature.source, feature.subtrahend
    if feature.kind != "linear":
        lookup = SIN_TABLES[bits]
        phase = feature.center - (np.pi / 2 if feature.kind == "cos" else 0)
        center, shift = _quantize_angle(phase), 31 - lookup.argument_bits
        return (
            IntegerFeature("sin", *operands, center, shift, bits=bits),
            1 / lookup.result_scale,
            0,
        )

    is_periodic, step = signals[feature.source].periodic, inputs[feature.source].step
    uncentered = IntegerFeature("angle" if is_periodic else "linear", *operands, 0, 0, bits=bits)
    # These are in input steps.
    zero_point = 0 if is_periodic else feature.center / step
    limit = abs(feature.limit * feature.scale) / step
    reachable = bound_feature_offset(uncentered, inputs)
    low, high = np.clip(reachable, zero_point - limit, zero_point + limit)
    if is_periodic:
        center, midpoint = _quantize_angle(feature.center), 0
    elif 2**bits - 2 <= max(-low, high) and -(2**bits) <= low and high < 2**bits:
        center = midpoint = 0  # The input is already at full scale.
    else:
        center = midpoint = math.ceil(np.clip((low + high) / 2, *reachable))
    if low == high:
        constant = IntegerFeature(uncentered.kind, *operands, center, 0, bits=bits)
        return constant, 0.0, (low - zero_point) * step / feature.scale

    low, high = low - midpoint, high - midpoint
    headroom_bits = bits - max(math.ceil(-low) - 1, math.ceil(high), 1).bit_length()
    shift, left_shift = max(-headroom_bits, 0), max(headroom_bits, 0)
    low, high = round(low) >> shift, round(high) >> shift
    quantized = IntegerFeature(
        uncentered.kind, *operands, center, shift, low, high, left_shift, bits
    )
    mean_truncation = (2**shift - 1) / 2
    scale = step / feature.scale
    return quantized, scale * 2.0**-headroom_bits, scale * (midpoint + mean_truncation - zero_point)


def _quantize_angle(angle: float) -> int:
    return int(wrap_int32(np.rint(wrap_angle(np.array(angle)) / ANGLE_STEP).astype(np.int64)))
