"""Quantization of layers: a scale for each neuron, a shift for each group, and weight rounding."""

import math
from dataclasses import dataclass, replace

import numpy as np

from mpc2c.errors import InputError
from mpc2c.integer.bounds import ACCUMULATOR_BITS, Interval, bound_activations, bound_affine
from mpc2c.integer.calibration import LayerStatistics
from mpc2c.integer.fixed_point import (
    ALPHA_BITS,
    BIAS_INPUT,
    HALF_BITS,
    INT32_MAX,
    Q15,
    Q29,
    TANH_TABLES,
    LookupTable,
    get_remainder_table,
)
from mpc2c.integer.layers import IntegerOutput, NeuronGroup
from mpc2c.integer.quantize_inputs import QuantizationParameters
from mpc2c.network.dense import SMOOTH_RECTIFIERS, Network
from mpc2c.signals import Array, get_bounds

_TINY = 1e-150
_MAX_SHIFT = 24
_HALFWORD_SHIFT = 16
"""It costs no instruction, because a multiply can read the high half of the sum's register."""
_MAX_HALFWORD_SHIFT_EXCESS = 2.5
"""How far that shift may be above a group's optimal one, which is the loss in bits."""
_MIN_CLAMP_BITS, _MAX_CLAMP_BITS = 7, 22
"""One instruction clamps to [-2^bits, 2^bits), for `bits` in this range."""

_SCALE_INCREMENT = 5e-4
"""The relative spacing of a neuron's candidate scales."""
_MIN_CANDIDATE_COUNT, _MAX_CANDIDATE_COUNT = 4, 48
_CANDIDATE_WEIGHT_BUDGET = 2**18
"""A target for candidates x weights in one group, which limits the time spent on rounding."""
_COVARIANCE_DAMPING = 1e-4
"""Relative to an input's squared range, so that an input that rarely varies is not ignored."""
_MAX_ROUNDING_CORRECTION = 0.49
"""In steps. It keeps each rounded weight less than one step from its exact value."""

_MAX_EMPIRICAL_RANGE_RATIO = 0.7
"""Empirical ranges are used if their median ratio to the proved ranges is below this."""
_MIN_RELATIVE_RANGE = 1e-9
"""Relative to a neuron's origin, so that the range of a constant is not lost in rounding."""

_MIN_OUTPUT_STEP, _MAX_OUTPUT_MAGNITUDE = 1e-37, 1e37
"""These keep the step and the outputs within the normal float32 range."""
_MAX_OUTPUT_SHIFT_EXCESS = 12
"""Outputs share one shift, which is at most this far above any output's optimal shift."""
_MIN_SAFE_OUTPUT_STEPS = 16
"""A safe output of at least this many steps is made an exact multiple of the step."""


class AffineQuantizer:
    """Quantizes `sum = weight @ integer_inputs + bias`, the preactivations of a neuron group.

    `weight`, `bias` and the proved bounds `low` and `high` are in the float layer's units.
    """

    def __init__(
        self,
        statistics: LayerStatistics,
        inputs: QuantizationParameters,
        is_q29: bool,
        allow_40_bit_sums: bool,
    ):
        self.statistics, self.inputs = statistics, inputs
        self.is_q29, self.allow_40_bit_sums = is_q29, allow_40_bit_sums
        weight = statistics.layer.weight[:, inputs.sources]
        self.weight = weight * inputs.scale
        self.bias = statistics.layer.bias + weight @ inputs.offset
        self.low, self.high = bound_affine(self.weight, self.bias, inputs.bounds)
        self.unit_weight = 2.0 ** (2 * HALF_BITS) if is_q29 else 1.0
        """The integer weight that multiplies its input by 1."""
        magnitudes = np.maximum(-inputs.bounds[0], inputs.bounds[1])
        self.max_rounding_error = (
            2.0 * len(magnitudes) + 8 if is_q29 else magnitudes.sum() + 2.0**HALF_BITS
        )
        """The largest change of an integer sum due to rounding the weights and the bias."""

    def compute_max_deviation(self, origin: Array) -> Array:
        """Return each neuron's bound on `|sum - origin|`."""
        return np.maximum(origin - self.low, self.high - origin).clip(min=_TINY)

    def compute_max_gain(self, origin: Array, offset: int = 0) -> Array:
        """Return each neuron's largest gain at which `gain * (sum - origin) + offset` fits.

        That covers the weights, the bias and the accumulator. The accumulator is limited to 32
        bits, unless 40 are allowed and at least double the median gain.
        """

        def compute_min_step(low: Array, high: Array, limit: float) -> Array:
            limit = max(limit - self.max_rounding_error - 2**_MAX_SHIFT, 0.75 * limit)
            return np.maximum((origin - low) / (limit + offset), (high - origin) / (limit - offset))

        magnitudes = abs(self.weight) * self.unit_weight / (2**HALF_BITS if self.is_q29 else 1)
        min_steps = [
            magnitudes.max(axis=1) / 32766 + _TINY,  # Each weight, or its high half, is an int16.
            magnitudes.sum(axis=1) / 2**22 * self.is_q29,  # The cross sum fits the accumulator.
            compute_min_step(self.bias, self.bias, 2.0**30),
        ]
        gain_32, gain_40 = (
            1 / np.max([*min_steps, compute_min_step(self.low, self.high, 2.0**bits)], axis=0)
            for bits in (31, ACCUMULATOR_BITS)
        )
        return gain_40 if self.allow_40_bit_sums and np.median(gain_40 / gain_32) >= 2 else gain_32

    def list_candidate_scales(self, min_scale: Array) -> Array:
        """Return scales just above `min_scale`, with shape (candidates, neurons).

        Each has a different rounding error, particularly in the coarsely quantized bias.
        """
        count = _CANDIDATE_WEIGHT_BUDGET // self.weight.size
        count = 1 if self.is_q29 else min(max(count, _MIN_CANDIDATE_COUNT), _MAX_CANDIDATE_COUNT)
        return min_scale * (1 + _SCALE_INCREMENT * np.arange(count)[:, None])

    def round_parameters(
        self, origin: Array, scales: Array, shift: int, bias_step: int, zero_point: int = 0
    ) -> tuple[Array, Array, Array]:
        """Return (weight, bias, scale) for a shifted sum of `(sum - origin) / scale + zero_point`.

        Each neuron takes the row of `scales` with the least mean squared error. Its integer bias
        is a multiple of `bias_step`, and compensates the mean error of the rounded weights.
        """
        gain = 2.0**shift / scales
        exact_weight = self.weight * gain[..., None] * self.unit_weight
        mean, covariance = self.inputs.transform_moments(
            self.statistics.input_mean, self.statistics.input_covariance
        )
        if self.is_q29:
            weight, variance = np.rint(exact_weight), np.zeros(gain.shape)
        else:
            weight, variance = _round_nearest_plane(exact_weight, covariance, self.inputs.bounds)
        exact_bias = (self.bias - origin) * gain + (exact_weight - weight) @ mean / self.unit_weight
        exact_bias += (zero_point + 0.5) * 2**shift
        bias = np.rint(exact_bias / bias_step) * bias_step
        best = np.argmin(variance + (bias - exact_bias) ** 2, axis=0), np.arange(len(origin))
        return weight[best].astype(np.int64), bias[best].astype(np.int64), scales[best]


def _round_nearest_plane(weight: Array, covariance: Array, bounds: Interval) -> tuple[Array, Array]:
    """Round each row of `weight` by Babai's nearest-plane algorithm, so that errors cancel.

    `covariance` and `bounds` describe the inputs. Also return the error variance of each row's sum.
    """
    damping = np.diag(np.diag(covariance) + (bounds[1] - bounds[0] + 1.0) ** 2)
    covariance = covariance + _COVARIANCE_DAMPING * damping
    order = np.argsort(np.diag(covariance), kind="stable")
    factor = np.linalg.cholesky(covariance[np.ix_(order, order)]).T
    columns = weight.reshape(-1, len(order)).T[order]
    errors = np.zeros_like(columns)
    for index in reversed(range(len(order))):
        correction = factor[index, index + 1 :] @ errors[index + 1 :] / factor[index, index]
        correction = np.clip(correction, -_MAX_ROUNDING_CORRECTION, _MAX_ROUNDING_CORRECTION)
        errors[index] = columns[index] - np.rint(columns[index] + correction)
    rounded = np.rint(columns - errors)[np.argsort(order)].T
    variances = ((factor @ errors) ** 2).sum(axis=0)
    return rounded.reshape(weight.shape), variances.reshape(weight.shape[:-1])


@dataclass(frozen=True)
class _Scaling:
    """After both shifts, a neuron's integer is `(sum - origin) / scale + zero_point`."""

    origin: Array
    scale: Array
    shift: int
    left_shift: int = 0
    zero_point: int = 0


def quantize_hidden_group(
    quantizer: AffineQuantizer,
    bits: int,
    empirical_ranges: bool,
    prefers_halfword_shift: bool = False,
) -> tuple[NeuronGroup, QuantizationParameters]:
    """Return the integer neurons, and the quantization of their results, which have `bits`.

    With `empirical_ranges`, observed ranges replace proved ones that are much wider.
    """
    statistics = quantizer.statistics
    activation = statistics.layer.activation
    assert activation != "sigmoid"  # simplify_layers rewrites it as tanh.
    slope = min(max(statistics.layer.slope * 2**HALF_BITS, -32767), 32767)
    slope = round(slope * (1 if bits == Q15 else 2**HALF_BITS))
    table = TANH_TABLES[bits] if activation == "tanh" else None
    if activation in SMOOTH_RECTIFIERS:
        slope = round(statistics.layer.slope * 2**ALPHA_BITS) if activation == "elu" else 0
        table = get_remainder_table(activation, bits, slope)
    if table or activation == "clip":
        scaling = _select_saturating_scaling(quantizer, bits, table)
        scales = scaling.scale[None] * 2**scaling.left_shift
    else:
        scaling = _select_homogeneous_scaling(
            quantizer, bits, empirical_ranges, prefers_halfword_shift
        )
        scales = quantizer.list_candidate_scales(scaling.scale)
    bias_step = 1 if quantizer.is_q29 else BIAS_INPUT
    weight, bias, scale = quantizer.round_parameters(
        scaling.origin, scales, scaling.shift, bias_step, scaling.zero_point
    )
    group = NeuronGroup(
        weight,
        bias,
        scaling.shift,
        activation,
        quantizer.is_q29,
        bits,
        scaling.left_shift,
        slope,
        signed=activation == "relu" and scaling.zero_point < 0,
    )
    origin = scaling.origin
    if group.remainder_table:
        result_shift = _select_result_shift(quantizer, group, scale[0], empirical_ranges)
        group = replace(group, result_shift=result_shift)
        origin = scale * (2 ** max(result_shift, 0) - 1) / 2  # The shift's mean truncation.
        scale = scale * 2.0**result_shift
    elif group.lookup_table:
        scale = np.full(len(scale), 1 / group.lookup_table.result_scale)
    else:
        scale = scale / 2**scaling.left_shift
    offset = origin - scaling.zero_point * scale
    bounds = bound_activations(group, quantizer.inputs.bounds)
    # A ReLU that is assumed inactive is computed only to set SATURATED if it becomes active.
    is_used = statistics.stable_sign >= 0
    return group, QuantizationParameters.from_values(
        statistics.neuron_indices, scale * is_used, offset * is_used, bounds, bits
    )


def _select_result_shift(
    quantizer: AffineQuantizer, group: NeuronGroup, sum_step: float, empirical_ranges: bool
) -> int:
    """Return the least shift at which a smooth rectifier's results fit their format."""
    table = group.remainder_table
    assert table
    min_remainder, max_remainder = (bound >> group.left_shift for bound in table.result_bounds)

    def count_bits(max_sum: float) -> int:
        max_result = math.ceil(max(max_sum, 0) / sum_step) + max_remainder
        return max(max_result, -min_remainder).bit_length()

    proved_sum = quantizer.high.max() + quantizer.max_rounding_error / 2**group.shift * sum_step
    max_sum = min(proved_sum, quantizer.statistics.high.max()) if empirical_ranges else proved_sum
    # Any result must fit in 32 bits after a left shift, including one that is then clamped.
    return max(count_bits(max_sum) - group.bits, min(count_bits(proved_sum) - 30, 0))


def _select_saturating_scaling(
    quantizer: AffineQuantizer, bits: int, table: LookupTable | None
) -> _Scaling:
    """Scale a group so that the integer clamp is the range of `table`, or else that of its clip."""
    layer, neuron_count = quantizer.statistics.layer, len(quantizer.bias)
    if table:
        center, scale = np.zeros(neuron_count), np.full(neuron_count, table.argument_step)
        bits = table.argument_bits
    else:
        low, high = np.clip([quantizer.low, quantizer.high], *layer.limits)
        width = np.where(low < high, high - low, quantizer.compute_max_deviation(low))
        scale = width / (2 ** (bits + 1) - 1)
        center = low + scale * 2**bits
    max_net_shift = math.floor(np.log2((quantizer.compute_max_gain(center) * scale).min()))
    overflow_bits = math.ceil(np.log2((quantizer.compute_max_deviation(center) / scale).max())) - 30
    left_shift = max(0, -max_net_shift, overflow_bits)
    if left_shift > bits:
        raise OverflowError(f"left_shift={left_shift} exceeds the activation's {bits} bits")
    return _Scaling(center, scale, min(max_net_shift + left_shift, _MAX_SHIFT), left_shift)


def _select_homogeneous_scaling(
    quantizer: AffineQuantizer, bits: int, empirical_ranges: bool, prefers_halfword_shift: bool
) -> _Scaling:
    """Scale a linear, ReLU or leaky ReLU group. As f(a x) = a f(x), each neuron's scale is free."""
    statistics = quantizer.statistics
    activation, is_stable = statistics.layer.activation, statistics.stable_sign.any()
    low, high = statistics.low, statistics.high
    origin = (low + high) / 2 if activation == "linear" else np.zeros_like(quantizer.low)

    def compute_amplitude(low: Array, high: Array) -> Array:
        amplitude = np.maximum(high - origin, 0 if activation == "relu" else origin - low)
        return amplitude + (_MIN_RELATIVE_RANGE * abs(origin) + _TINY)

    amplitude = compute_amplitude(quantizer.low, quantizer.high)
    # The minimum is for neurons that were never active, or almost constant, at the test points.
    min_amplitude = amplitude / 16 if is_stable else (high - low) / 4
    empirical_amplitude = np.maximum(compute_amplitude(low, high), min_amplitude)
    checks_saturation = is_stable or (
        empirical_ranges and np.median(empirical_amplitude / amplitude) < _MAX_EMPIRICAL_RANGE_RATIO
    )
    if checks_saturation:
        amplitude = np.minimum(amplitude, empirical_amplitude)

    # A ReLU that is clamped anyway can rectify at the lower limit, and so use negative integers.
    is_signed = bool(checks_saturation and activation == "relu" and bits < Q29)
    zero_point = -(2**bits) if is_signed or is_stable else 0
    full_scale = 2.0 ** (bits + is_signed) - 2
    # For most neurons, a smaller shift loses bits of the weights, and a larger one of the result.
    gain = quantizer.compute_max_gain(origin + is_signed * amplitude / 2)
    shift = np.log2(np.median(gain * amplitude / full_scale))
    if prefers_halfword_shift and shift >= _HALFWORD_SHIFT - _MAX_HALFWORD_SHIFT_EXCESS:
        shift = _HALFWORD_SHIFT
    shift = int(np.clip(np.rint(shift), 0, 29 - bits if zero_point else _MAX_SHIFT))
    gain = quantizer.compute_max_gain(origin, zero_point << shift)
    if is_stable:
        gain = np.minimum(gain, quantizer.compute_max_gain(origin))
    usable_steps = max(full_scale - quantizer.max_rounding_error / 2**shift, full_scale / 4)
    max_deviation = quantizer.compute_max_deviation(origin)
    scale = np.max([amplitude / usable_steps, 2**shift / gain, max_deviation / 2**30], axis=0)
    if is_stable:  # The lowest integer must represent a sum >= 0, so that a sign change saturates.
        origin = np.maximum(origin + zero_point * scale, 0)
    return _Scaling(origin, scale, shift, zero_point=zero_point)


def quantize_output_layer(
    quantizer: AffineQuantizer, network: Network, power_of_two_limits: bool
) -> tuple[NeuronGroup, tuple[IntegerOutput, ...]]:
    """Quantize the last layer. Its bias moves to the outputs' offsets, which resolve one step.

    With `power_of_two_limits`, the step of an output that needs a clamp makes its limit 2^n steps.
    """
    safe_output, statistics = network.safe_output, quantizer.statistics
    magnitudes = np.abs([quantizer.low, quantizer.high, quantizer.bias, safe_output]).max(axis=0)
    if not (magnitudes < _MAX_OUTPUT_MAGNITUDE).all():
        raise InputError(
            f"output {network.outputs[magnitudes.argmax()].name} may reach {magnitudes.max():g}, "
            "which is too large for a float32: use a larger unit"
        )
    usable_steps = 2**30 - 2 * quantizer.max_rounding_error - 2**_MAX_SHIFT
    min_steps = (np.where(magnitudes > 0, magnitudes, 1) / usable_steps).clip(min=_MIN_OUTPUT_STEP)
    gain = quantizer.compute_max_gain(quantizer.bias)
    shifts = (np.ceil if quantizer.allow_40_bit_sums else np.floor)(np.log2(gain * min_steps))
    shift = min(shifts.max(), shifts.min() + _MAX_OUTPUT_SHIFT_EXCESS)
    lower_limits, upper_limits = get_bounds(network.outputs)
    is_aligned = (quantizer.low < lower_limits) & (quantizer.high > upper_limits)
    is_aligned &= power_of_two_limits & (safe_output == 0) & (lower_limits < upper_limits)
    limits = np.where(is_aligned, np.maximum(-lower_limits, upper_limits), 1)
    if is_aligned.any():
        shift = max(shift, np.log2(limits * gain)[is_aligned].min() - _MAX_CLAMP_BITS)
    shift = int(np.clip(shift, 0, _MAX_SHIFT))
    if shift == 1 and not quantizer.allow_40_bit_sums:
        shift = 0  # One more bit of weight resolution rarely justifies the shift instruction.
    steps = quantizer.list_candidate_scales(np.maximum(min_steps, 2**shift / gain))
    safe_q = np.floor(abs(safe_output) / steps)
    exact_steps = abs(safe_output) / np.maximum(safe_q, 1)
    steps = np.where(safe_q >= _MIN_SAFE_OUTPUT_STEPS, exact_steps, steps)
    limit_bits = np.floor(np.log2(limits / steps[0])).clip(max=_MAX_CLAMP_BITS)
    is_aligned &= limit_bits >= _MIN_CLAMP_BITS
    steps = np.where(is_aligned, limits / 2**limit_bits, steps)
    weight, bias, steps = quantizer.round_parameters(np.zeros_like(safe_output), steps, shift, 1)
    group = NeuronGroup(weight, np.zeros(len(steps), np.int64), shift, "output", quantizer.is_q29)

    outputs = []
    for index, (signal, step) in enumerate(zip(network.outputs, steps.tolist(), strict=True)):
        safe_value = float(safe_output[index])
        nearest_zero = np.clip(0, statistics.low[index], statistics.high[index])
        nearest_zero = np.clip(nearest_zero, signal.low, signal.high)
        origin = safe_value if network.equilibrium else float(np.float32(nearest_zero))
        low, high = -_floor_to_steps(-signal.low, step), _floor_to_steps(signal.high, step)
        if is_aligned[index]:
            high = min(high, 2 ** int(limit_bits[index]) - 1)
        offset = int(bias[index]) >> shift
        outputs.append(IntegerOutput(step, offset, min(low, high), high, origin, safe_value))
    return group, tuple(outputs)


def _floor_to_steps(limit: float, step: float) -> int:
    """Return the largest int32 n with `n * step <= limit` in floating point."""
    nearest = round(float(np.clip(limit / step, -INT32_MAX, INT32_MAX)))
    return nearest - int(nearest * step > limit)
