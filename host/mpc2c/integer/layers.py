"""The stages of an integer network, each with the exact arithmetic of the generated code.

In order: float-to-integer conversion, input clamp, features, layers, output offset and clamp, and
integer-to-float conversion. Every right shift rounds down; each bias includes half a step, which
makes that rounding to nearest.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import numpy as np

from mpc2c.integer.fixed_point import (
    ANGLE_STEP,
    HALF_BITS,
    Q15,
    Q21,
    SIN_TABLES,
    TANH_TABLES,
    LookupTable,
    RemainderTable,
    compute_column_offsets,
    get_remainder_table,
    split_halves,
    wrap_int32,
)
from mpc2c.network.dense import SMOOTH_RECTIFIERS, SmoothRectifier
from mpc2c.signals import Array, Signal

INVERSE_TWO_PI = 0x28BE60DB_9391054A_7F09D5F4_7D4D3770_36D8A566_4F10E410
"""The first 192 fractional bits of 1 / (2 pi), which suffice for the largest float32."""

_TURNS_PER_ULP = np.array(
    [(INVERSE_TWO_PI >> (278 - exponent)) % 2**64 for exponent in range(256)], np.uint64
)
"""For each biased float32 exponent: one ulp, in units of 2^-64 turns, modulo one turn."""
_FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class IntegerInput:
    """An int32 input, clamped to [`low`, `high`]. Its physical value is `integer * step`."""

    step: float
    low: int
    high: int
    origin: float
    """A float is converted as its difference from this physical value, to preserve precision."""

    @property
    def turn_shift(self) -> int:
        """The left shift that converts the input to a binary angle, of 2^32 steps per turn."""
        return round(np.log2(self.step / ANGLE_STEP))


@dataclass(frozen=True)
class IntegerFeature:
    """`value = (x[source] - x[subtrahend] - center) >> shift`, then a table lookup or a clamp.

    A `sin` feature is the sine of `value`. The others are `clip(value, low, high) << left_shift`.
    """

    kind: Literal["linear", "angle", "sin"]
    """For `angle` and `sin`, the difference is of binary angles, modulo one turn."""
    source: int
    subtrahend: int | None
    center: int
    shift: int
    low: int = 0
    high: int = 0
    left_shift: int = 0
    bits: int = Q15
    """The format of the result."""

    @property
    def lookup_table(self) -> LookupTable | None:
        return SIN_TABLES[self.bits] if self.kind == "sin" else None

    @property
    def terms(self) -> list[tuple[int, int]]:
        """The (input index, sign) of each term of the difference."""
        return [(self.source, 1)] + ([] if self.subtrahend is None else [(self.subtrahend, -1)])

    def __call__(self, points_q: Array, inputs: tuple[IntegerInput, ...]) -> Array:
        offset = np.full(points_q.shape[:-1], -self.center)
        for index, sign in self.terms:
            turn_shift = 0 if self.kind == "linear" else inputs[index].turn_shift
            offset += sign * (points_q[..., index] << turn_shift)
        value = wrap_int32(offset) >> self.shift
        if self.lookup_table:
            return self.lookup_table(value)
        return np.clip(value, self.low, self.high) << self.left_shift


@dataclass(frozen=True, eq=False)
class NeuronGroup:
    """Neurons that compute `activation(clip(sum >> shift, *limits) << left_shift)`.

    A smooth rectifier is unbounded, so only its remainder has that form: see `add_remainders`.
    """

    weight: Array
    """Shape (neurons, inputs). A Q21 input has two columns."""
    bias: Array
    """A multiple of `BIAS_INPUT`, unless `is_q29`."""
    shift: int
    activation: Literal["linear", "relu", "leaky_relu", "clip", "tanh", "output"] | SmoothRectifier
    is_q29: bool = False
    """Whether the inputs and weights are Q29. Otherwise they are 16-bit."""
    bits: int = Q15
    """The format of the results."""
    left_shift: int = 0
    slope: int = 0
    """The negative slope of `leaky_relu`, in units of 2^-15 for Q15 results, or else of 2^-30.

    For `elu` it is alpha, in units of 2^-`ALPHA_BITS`."""
    signed: bool = False
    """Whether `relu` represents zero by the lowest integer, which doubles its range."""
    result_shift: int = 0
    """The right shift of a smooth rectifier's results. A negative one is a left shift."""

    def __len__(self) -> int:
        return len(self.bias)

    @property
    def label(self) -> str:
        """The group's description in the comments of the generated code."""
        return f"fine {self.activation}" if self.bits == Q21 else self.activation

    @property
    def lookup_table(self) -> LookupTable | None:
        return TANH_TABLES[self.bits] if self.activation == "tanh" else self.remainder_table

    @property
    def remainder_table(self) -> RemainderTable | None:
        if self.activation not in SMOOTH_RECTIFIERS:
            return None
        return get_remainder_table(self.activation, self.bits, self.slope)

    @property
    def max_result(self) -> int:
        return (1 << self.bits) - 1

    @property
    def limits(self) -> tuple[int, int]:
        """The interval to which a shifted sum is clamped."""
        full_scale = (
            1
            << (self.lookup_table.argument_bits if self.lookup_table else self.bits)
            - self.left_shift
        )
        return 0 if self.activation == "relu" and not self.signed else -full_scale, full_scale - 1

    @cached_property
    def weight_halves(self) -> tuple[Array, Array]:
        """The high and low halves of Q29 weights."""
        return split_halves(self.weight)

    def compute_shifted_sums(self, inputs: Array) -> Array:
        """Return `(weight @ inputs + bias) >> shift`, with shape (..., neurons).

        A Q29 product is scaled by 2^-30, and omits the product of the two low halves.
        """
        if not self.is_q29:
            return self.bias + _multiply_exactly(inputs, self.weight) >> self.shift
        high, low = np.divmod(inputs, 1 << HALF_BITS)
        weight_high, weight_low = self.weight_halves
        cross_sum = _multiply_exactly(low, weight_high) + _multiply_exactly(high, weight_low)
        main_sum = _multiply_exactly(high, weight_high)
        return self.bias + main_sum + (cross_sum >> HALF_BITS) >> self.shift

    def add_remainders(self, shifted_sums: Array, remainders: Array) -> Array:
        """Return a smooth rectifier's results before their clamp to `max_result`."""
        values = np.maximum(shifted_sums, 0) + (remainders >> self.left_shift)
        return values << max(-self.result_shift, 0) >> max(self.result_shift, 0)

    def _rectify(self, shifted_sums: Array, table: RemainderTable) -> Array:
        arguments = np.clip(shifted_sums, *self.limits) << self.left_shift
        return self.add_remainders(shifted_sums, table(arguments))

    def apply_activation(self, shifted_sums: Array) -> Array:
        if table := self.remainder_table:
            return np.minimum(self._rectify(shifted_sums, table), self.max_result)
        values = np.clip(shifted_sums, *self.limits) << self.left_shift
        if self.activation == "leaky_relu":
            return np.maximum(values, self._multiply_by_slope(values))
        return self.lookup_table(values) if self.lookup_table else values

    def _multiply_by_slope(self, values: Array) -> Array:
        if self.bits == Q15:
            return values * self.slope >> HALF_BITS
        high, low = np.divmod(values, 1 << HALF_BITS)
        slope_high, slope_low = split_halves(self.slope)
        return high * slope_high + (low * slope_high + high * slope_low >> HALF_BITS)

    def detect_saturation(self, shifted_sums: Array) -> Array:
        """Return True for each sum beyond a limit that the float activation does not have."""
        if table := self.remainder_table:
            return self._rectify(shifted_sums, table) > self.max_result
        if self.activation in ("linear", "leaky_relu"):
            return abs(shifted_sums) > self.limits[1]
        return (shifted_sums > self.limits[1]) & (self.activation == "relu")


def _multiply_exactly(inputs: Array, weight: Array) -> Array:
    # Exact, as every partial sum is far below 2^53, and much faster than NumPy's integer matmul.
    return (inputs.astype(float) @ weight.T.astype(float)).astype(np.int64)


@dataclass(frozen=True, eq=False)
class IntegerLayer:
    """Neuron groups that read the same inputs, and differ in scaling, activation or format."""

    groups: tuple[NeuronGroup, ...]

    def __len__(self) -> int:
        return sum(map(len, self.groups))

    @property
    def input_count(self) -> int:
        """The number of weight columns, in which a Q21 value counts twice."""
        return self.groups[0].weight.shape[1]

    @property
    def group_offsets(self) -> list[int]:
        """The index of each group's first result among the next layer's inputs."""
        return compute_column_offsets((len(group), group.bits) for group in self.groups)

    @property
    def is_q29(self) -> bool:
        return self.groups[0].is_q29


@dataclass(frozen=True)
class IntegerOutput:
    """`clip(shifted sum + offset, low, high)`, whose physical value is `integer * step`."""

    step: float
    offset: int
    low: int
    high: int
    origin: float
    """A float is computed as a difference from this physical value, which is therefore exact."""
    safe_value: float
    """The physical output for a non-finite input."""

    @property
    def safe_q(self) -> int:
        return min(max(round(self.safe_value / self.step), self.low), self.high)


def convert_to_binary_angles(angles: Array) -> Array:
    """Convert float32 radians to 2^32 steps per turn, by Payne-Hanek range reduction."""
    bits = np.asarray(angles, np.float32).view(np.uint32).astype(np.uint64)
    mantissa = bits & 0x7FFFFF | 0x800000
    with np.errstate(over="ignore"):
        steps = ((mantissa * _TURNS_PER_ULP[bits >> 23 & 255] + 2**31) >> 32).astype(np.int64)
    return np.where(bits >> 31, -steps, steps)


@dataclass(frozen=True)
class InputConverter:
    """Converts one float32 input to its integer, with the same operations as `policy_eval`."""

    periodic: bool
    low: np.float32
    high: np.float32
    origin: np.float32
    half_steps_per_unit: np.float32
    """`2 / step`. Truncating to half steps rounds without a float addition that could be fused."""
    origin_q: int
    """The origin's integer. For an angle, the correction for rounding the origin to float32."""
    low_q: int
    high_q: int

    @classmethod
    def from_input(cls, signal: Signal, quantized: IntegerInput) -> Self:
        origin_q = round(quantized.origin / quantized.step)
        if signal.periodic:
            rounded_origin_q = convert_to_binary_angles(np.array(quantized.origin))
            origin_q = int(wrap_int32(origin_q - rounded_origin_q))
        floats = map(np.float32, (signal.low, signal.high, quantized.origin, 2 / quantized.step))
        low, high, origin, half_steps = floats
        return cls(
            signal.periodic, low, high, origin, half_steps, origin_q, quantized.low, quantized.high
        )

    def is_out_of_domain(self, values: Array) -> Array:
        return ((values < self.low) | (values > self.high)) & (not self.periodic)

    def __call__(self, values: Array) -> Array:
        if self.periodic:
            return wrap_int32(convert_to_binary_angles(values) + self.origin_q)
        difference = np.clip(values, self.low, self.high) - self.origin
        half_steps = (difference * self.half_steps_per_unit).astype(np.int64)
        steps = (half_steps + (half_steps > 0)) >> 1
        return np.clip(self.origin_q + steps, self.low_q, self.high_q)


@dataclass(frozen=True)
class OutputConverter:
    """Converts one integer output to float32, with the same operations as `policy_eval`."""

    low: np.float32
    high: np.float32
    """The limits are rounded inward."""
    origin: np.float32
    step: np.float32
    origin_q: int
    safe_value: np.float32

    @classmethod
    def from_output(cls, signal: Signal, quantized: IntegerOutput) -> Self:
        low, high = -_round_down_to_float32(-signal.low), _round_down_to_float32(signal.high)
        origin, step = np.float32(quantized.origin), np.float32(quantized.step)
        origin_q = round(quantized.origin / quantized.step)
        safe_value = np.clip(np.float32(quantized.safe_value), low, high)
        return cls(low, high, origin, step, origin_q, safe_value)

    def __call__(self, values_q: Array) -> Array:
        difference = (values_q.astype(np.int64) - self.origin_q).astype(np.float32) * self.step
        return np.clip(self.origin + difference, self.low, self.high)


def _round_down_to_float32(value: float) -> np.float32:
    nearest = np.float32(min(value, _FLOAT32_MAX))
    return nearest if float(nearest) <= value else np.nextafter(nearest, np.float32(-np.inf))
