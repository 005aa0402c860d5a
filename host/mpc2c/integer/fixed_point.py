"""The fixed-point formats of the values between layers, and the lookup tables.

The multiplier is 16 x 16 bits, so a Q21 or Q29 value is split into two 16-bit operands.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate
from typing import ClassVar, Literal

import numpy as np

from mpc2c.network.dense import SmoothRectifier, compute_rectifier_remainder
from mpc2c.signals import Array

Q15, Q21, Q29 = 15, 21, 29
"""A format is identified by its magnitude bits: a value lies in [-2^bits, 2^bits)."""

FRACTION_BITS = Q21 - Q15
"""The next layer reads a Q21 value as two inputs: its top 16 bits, and this many low bits."""

HALF_BITS = 15
"""A Q29 value is `(high << 15) + low`, where both halves fit a signed 16-bit operand."""

BIAS_INPUT = -(1 << HALF_BITS)
"""A bias is stored as the weight of this constant input, so it takes one multiply-accumulate."""

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1

ANGLE_STEP = 2 * np.pi / 2**32
"""Radians per step of a binary angle, for which int32 overflow is one full turn."""

ALPHA_BITS = 24
"""ELU's alpha is an integer in units of 2^-24."""

_MAX_ARGUMENTS = {"sin": np.pi, "tanh": 8.0}
_REMAINDER_MAX_ARGUMENT = 16.0
"""Beyond it, the remainder of every smooth rectifier is within 2e-6 of its limit."""
_REMAINDER_MARGIN = 2e-3
"""An upper bound on the error of a remainder's table."""
_FIT_NODE_COUNT = 16


def wrap_int32(values: Array) -> Array:
    """Reduce modulo 2^32 to the int32 range. The result has dtype int64."""
    return values.astype(np.int32).astype(np.int64)


def split_halves[Integer: (int, Array)](factor: Integer) -> tuple[Integer, Integer]:
    """Return the signed `high` and `low` for which `factor == (high << 15) + low`."""
    high = (factor + (1 << HALF_BITS - 1)) >> HALF_BITS
    return high, factor - (high << HALF_BITS)


def get_column_count(bits: int) -> int:
    """Return how many inputs (weight columns) of the next layer one value occupies."""
    return 2 if bits == Q21 else 1


def compute_column_offsets(blocks: Iterable[tuple[int, int]]) -> list[int]:
    """Return the first column of each consecutive block, given as (value count, bits)."""
    return [0, *accumulate(count * get_column_count(bits) for count, bits in blocks)][:-1]


def expand_to_columns(values: Array, bits: int) -> Array:
    """Convert values of shape (..., count) to the next layer's inputs, splitting Q21 values."""
    if bits != Q21:
        return values
    pairs = np.stack([values >> FRACTION_BITS, values & (1 << FRACTION_BITS) - 1], axis=-1)
    return pairs.reshape(*values.shape[:-1], 2 * values.shape[-1])


@dataclass(frozen=True)
class LookupTable:
    """A piecewise polynomial approximation of `name`, on a signed integer argument.

    The argument's top `index_bits` select a segment, and its low `offset_bits` are the offset in
    that segment. A linear segment is one 32-bit word: the value in the high half, and the slope in
    the low half. A quadratic segment is expanded about its midpoint, and is two words: the value,
    then the quadratic coefficient in the high half and the slope in the low half.
    """

    name: Literal["sin", "tanh"] | SmoothRectifier
    result_bits: int
    index_bits: int
    offset_bits: int

    linear_shift: ClassVar[int] = 16
    """The right shift from a linear segment's word to the result."""

    @property
    def is_quadratic(self) -> bool:
        """Q21 and Q29 results share one table of quadratic segments. Q15 has linear segments."""
        return self.result_bits > Q15

    @property
    def result_shift(self) -> int:
        """The right shift from the table's format to the result's."""
        return Q29 - self.result_bits if self.is_quadratic else 0

    @property
    def symbol_name(self) -> str:
        """The table's name in the generated C, without the library's prefix."""
        return f"wide_{self.name}" if self.is_quadratic else self.name

    @property
    def repeated_segment_count(self) -> int:
        """The Q15 sine repeats a quarter turn, so that a cosine is at a fixed distance from it."""
        return 1 << self.index_bits - 2 if (self.name, self.result_bits) == ("sin", Q15) else 0

    @property
    def stored_words(self) -> Array:
        """The table as the generated code stores it."""
        return np.vstack(
            [self.coefficients, self.coefficients[: self.repeated_segment_count]]
        ).ravel()

    @property
    def argument_bits(self) -> int:
        """The argument lies in [-2^argument_bits, 2^argument_bits)."""
        return self.index_bits + self.offset_bits - 1

    @property
    def argument_step(self) -> float:
        """The real value of one step of the argument."""
        return _MAX_ARGUMENTS.get(self.name, _REMAINDER_MAX_ARGUMENT) / 2**self.argument_bits

    @property
    def result_scale(self) -> int:
        """The integer that represents 1. It is below full scale, as a fitted segment overshoots."""
        return 32750 << self.result_bits - Q15

    @property
    def max_magnitude(self) -> int:
        """An upper bound on the absolute value of a result."""
        return 32760 << self.result_bits - Q15

    def compute_exact_values(self, arguments: Array) -> Array:
        """Return the real function that the table approximates, at real `arguments`."""
        return getattr(np, self.name)(arguments)

    @cached_property
    def coefficients(self) -> Array:
        """Least-squares fits at Chebyshev nodes: (segments, words), negative arguments last."""
        segment_count, segment_size = 1 << self.index_bits, 1 << self.offset_bits
        half_count = segment_count // 2
        segment_starts = np.roll(np.arange(-half_count, half_count), half_count) * segment_size
        nodes = np.polynomial.chebyshev.chebpts1(_FIT_NODE_COUNT)
        offsets = (nodes + 1) * segment_size / 2
        arguments = (segment_starts + offsets[:, None]) * self.argument_step
        values = (self.result_scale << self.result_shift) * self.compute_exact_values(arguments)
        # The constant term is fitted last, so that it absorbs the rounding of the others.
        if self.is_quadratic:
            _, slope, quadratic = np.rint(np.polynomial.polynomial.polyfit(nodes, values, 2) / 128)
            residuals = values - 128 * (slope * nodes[:, None] + quadratic * nodes[:, None] ** 2)
            words = [np.rint(residuals.mean(axis=0) + 0.5), quadratic * 65536 + slope % 65536]
        else:
            result_step = 2.0 ** (self.linear_shift - 16)  # In units of the word's high half.
            values = values * result_step
            slope = np.rint(np.polynomial.polynomial.polyfit(offsets, values, 1)[1] * 65536)
            residuals = values - (slope % 65536 + slope * offsets[:, None]) / 65536
            words = [np.rint(residuals.mean(axis=0) + result_step / 2) * 65536 + slope % 65536]
        return np.stack(words, axis=1).astype(np.int64)

    def __call__(self, argument: Array) -> Array:
        segment = self.coefficients[(argument >> self.offset_bits) % len(self.coefficients)]
        offset = argument % (1 << self.offset_bits)
        slope = segment[..., -1].astype(np.int16)
        if not self.is_quadratic:
            return (segment[..., 0] + slope * offset) >> self.linear_shift
        offset = offset - 32768
        increment = slope * offset + (segment[..., 1] >> 16) * (offset * offset >> 15)
        return segment[..., 0] + (increment >> 8) >> self.result_shift


@dataclass(frozen=True)
class RemainderTable(LookupTable):
    """The difference between a smooth rectifier and ReLU. Results have the argument's step."""

    name: SmoothRectifier
    alpha: int = 0
    """ELU's, in units of 2^-`ALPHA_BITS`."""

    # The words are two bits coarser than the results, so that a slope of 2 fits in their low half.
    linear_shift: ClassVar[int] = 14

    @property
    def result_shift(self) -> int:
        return 6 if self.is_quadratic else 0  # The most at which a slope of 2 fits.

    @property
    def symbol_name(self) -> str:
        has_suffix = self.name == "elu" and self.alpha != 1 << ALPHA_BITS
        return super().symbol_name + f"_{self.alpha}" * has_suffix

    @property
    def result_scale(self) -> int:
        return round(1 / self.argument_step)

    @cached_property
    def result_bounds(self) -> tuple[int, int]:
        """A lower and an upper bound on the results."""
        arguments = np.linspace(-1, 1, 4097) * _REMAINDER_MAX_ARGUMENT
        values = self.compute_exact_values(arguments)
        low, high = values.min() - _REMAINDER_MARGIN, values.max() + _REMAINDER_MARGIN
        return round(low * self.result_scale), round(high * self.result_scale)

    def compute_exact_values(self, arguments: Array) -> Array:
        return compute_rectifier_remainder(self.name, arguments, self.alpha / 2**ALPHA_BITS)


@cache
def get_remainder_table(name: SmoothRectifier, bits: int, alpha: int) -> RemainderTable:
    """Return the table for an activation whose results have the format `bits`."""
    index_bits, offset_bits = (9, 11) if bits == Q15 else (10, 16)
    return RemainderTable(name, bits, index_bits, offset_bits, alpha)


# Keyed by the format of the result.
SIN_TABLES = {
    Q15: LookupTable("sin", Q15, 7, 12),
    Q21: LookupTable("sin", Q21, 9, 16),
    Q29: LookupTable("sin", Q29, 9, 16),
}
TANH_TABLES = {
    Q15: LookupTable("tanh", Q15, 9, 11),
    Q21: LookupTable("tanh", Q21, 10, 16),
    Q29: LookupTable("tanh", Q29, 10, 16),
}
