"""Build the operations of an `IntegerController` from arithmetic on physical quantities.

Sums and constant factors stay symbolic until a value is needed, and then become one operation.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mpc2c.integer.controller import (
    INTERPOLATION_BITS,
    PRODUCT_BITS,
    Bounds,
    Operation,
    Table,
    bound_operation,
)
from mpc2c.integer.fixed_point import ANGLE_STEP, INT32_MAX, wrap_int32
from mpc2c.signals import Array

VALUE_BITS = 28
"""The magnitude of a stored value, which leaves room for the sum that updates it."""
_MAX_SUM = 2**31 - 2**24  # leaves room for the rounding of the terms
_MAX_TERM_ERROR = 2**16
_MIN_FACTOR_BITS = 24
_OPERAND_TOLERANCE = 2**-18  # of its magnitude
_NEGLIGIBLE_TERM = 1 / 16  # of the tolerance
_TABLE_INDEX_BITS = range(4, 11)
_TABLE_TOLERANCE, _MAX_TABLE_ERROR = 5e-5, 1e-2  # of the function's range


@dataclass(frozen=True)
class Affine:
    """A physical quantity: `constant`, plus each operation's value times its coefficient."""

    constant: float = 0.0
    coefficients: dict[int, float] = field(default_factory=dict)

    def __add__(self, other: Affine) -> Affine:
        ours, theirs = self.coefficients, other.coefficients
        sums = {index: ours.get(index, 0) + theirs.get(index, 0) for index in ours | theirs}
        return Affine(self.constant + other.constant, {i: c for i, c in sums.items() if c})

    def __mul__(self, factor: float) -> Affine:
        products = {index: c * factor for index, c in self.coefficients.items() if factor}
        return Affine(self.constant * factor, products)

    def __sub__(self, other: Affine) -> Affine:
        return self + other * -1


class Precision(NamedTuple):
    """The error that each term of a sum may have. A looser one takes fewer instructions."""

    absolute: float = 0.0
    """In physical units."""
    relative: float = 0.0
    """Of a term's coefficient."""


EXACT = Precision()


class ProgramBuilder:
    """Appends operations, each with proved bounds. `tables` may be shared between programs."""

    def __init__(self, tables: list[Table]) -> None:
        self.tables, self._operations, self._bounds = tables, list[Operation](), list[Bounds]()

    def append(self, kind: Any, operands: tuple[int, ...] = (), *constants: int) -> int:
        """Return the index of the operation, which may be that of an earlier, equal one."""
        operation = Operation(kind, operands, tuple(map(int, constants)))
        if operation not in self._operations:
            self._bounds.append(bound_operation(operation, self._bounds, self.tables))
            self._operations.append(operation)
        return self._operations.index(operation)

    def finish(self) -> tuple[Operation, ...]:
        """Return the operations without those that have no effect."""
        used = {i for i, o in enumerate(self._operations) if o.kind in ("check", "store", "output")}
        for index in reversed(range(len(self._operations))):
            used |= set(self._operations[index].operands if index in used else ())
        new_indices = {old: new for new, old in enumerate(sorted(used))}
        operations = (self._operations[index] for index in new_indices)
        return tuple(
            o._replace(operands=tuple(new_indices[i] for i in o.operands)) for o in operations
        )

    def get_magnitude(self, quantity: Affine) -> float:
        """Return an upper bound on the absolute value."""
        ends = [
            np.multiply(self._bounds[i], c, dtype=float) for i, c in quantity.coefficients.items()
        ]
        low, high = (quantity.constant + sum(map(select, ends)) for select in (min, max))
        return float(max(-low, high))

    def round_angle(self, quantity: Affine, precision: Precision = EXACT) -> int:
        """Return the operation whose value is `quantity` as a binary angle."""
        return self._append_sum("angle", quantity, ANGLE_STEP, precision)

    def round(self, quantity: Affine, step: float, precision: Precision = EXACT) -> int:
        """Return the operation whose value is `quantity` in units of `step`.

        Terms that are not whole numbers of steps are summed with extra fractional bits.
        """
        gains = np.array(list(quantity.coefficients.values())) / step
        headroom = math.floor(math.log2(_MAX_SUM / (self.get_magnitude(quantity) / step + 1)))
        bits = next((b for b in range(headroom) if _is_whole(gains * 2**b).all()), headroom)
        if bits <= 0 or headroom <= 31 - VALUE_BITS:
            return self._append_sum("sum", quantity, step, precision)
        fine = self._append_sum("sum", quantity + Affine(step / 2), step / 2**bits, precision)
        return self.append("sum", (fine,), 0, bits, 1)

    def saturate(
        self, quantity: Affine, step: float, limits: Bounds, precision: Precision = EXACT
    ) -> Affine:
        """Clamp to `limits`, in units of `step`. The step doubles until the sum cannot overflow."""
        bits = max(0, math.ceil(math.log2((self.get_magnitude(quantity) / step + 1) / _MAX_SUM)))
        index = self.round(quantity, step * 2**bits, precision)
        low, high = -(-limits[0] >> bits), limits[1] >> bits
        if self._bounds[index][0] < low or self._bounds[index][1] > high:
            index = self.append("clamp", (index,), low, high)
        return Affine(0, {index: step * 2**bits})

    def normalize(self, quantity: Affine, precision: Precision | None = None) -> tuple[int, float]:
        """Return an operation for `quantity` that uses most of its bits, and its step."""
        magnitude = self.get_magnitude(quantity) or 1.0
        step = max(map(abs, quantity.coefficients.values()), default=1.0)
        if not 2**_MIN_FACTOR_BITS <= magnitude / step <= 2**PRODUCT_BITS:
            step *= 2.0 ** math.ceil(math.log2(magnitude / step) - VALUE_BITS - 1)
        return self.round(
            quantity, step, precision or Precision(_OPERAND_TOLERANCE * magnitude)
        ), step

    def multiply(self, left: Affine, right: Affine) -> Affine:
        if not left.coefficients or not right.coefficients:
            return left * right.constant if left.coefficients else right * left.constant
        (a, a_step), (b, b_step) = self.normalize(left), self.normalize(right)
        return Affine(0, {self.append("multiply", (a, b)): a_step * b_step * 2**PRODUCT_BITS})

    def rectify(self, quantity: Affine) -> Affine:
        """Return max(0, quantity)."""
        index, step = self.normalize(quantity)
        return Affine(0, {self.append("clamp", (index,), 0, INT32_MAX): step})

    def compute_sine(self, angle: Affine) -> Affine:
        argument = self.round_angle(angle, Precision(_OPERAND_TOLERANCE * np.pi, 2**-12))
        return self._append_lookup(argument, 32, lambda turns: np.sin(2 * np.pi * turns))

    def apply_function(
        self, function: Callable[[Array], Array], quantity: Affine, low: float, high: float
    ) -> Affine:
        """Tabulate `function` from `low` to `high`. It is constant beyond them."""
        step, precision = (high - low) / 2**VALUE_BITS, Precision(_OPERAND_TOLERANCE * (high - low))
        offset = self.saturate(quantity - Affine(low), step, (0, 2**VALUE_BITS - 1), precision)
        return self._append_lookup(
            self.round(offset, step), VALUE_BITS, lambda t: function(low + t * (high - low))
        )

    def _append_lookup(
        self, argument: int, bits: int, function: Callable[[Array], Array]
    ) -> Affine:
        """`function` is on [0, 1]. Raise `ArithmeticError` if no table approximates it."""
        for index_bits in _TABLE_INDEX_BITS:
            values = function(np.linspace(0, 1, (2 << index_bits) + 1))
            nodes, span = values[::2], np.ptp(values)
            error = abs(values[1::2] - (nodes[1:] + nodes[:-1]) / 2).max()
            if error <= _TABLE_TOLERANCE * span:
                break
        if not error <= _MAX_TABLE_ERROR * span < np.inf:
            raise ArithmeticError("the function is too steep for a table")
        max_difference = 2 ** (30 - INTERPOLATION_BITS)
        step = (
            max(abs(np.diff(nodes)).max() / max_difference, abs(nodes).max() / 2**VALUE_BITS) or 1.0
        )
        table = tuple(np.rint(nodes / step).astype(int).tolist())
        if table not in self.tables:
            self.tables.append(table)
        index = self.append("lookup", (argument,), self.tables.index(table), bits - index_bits)
        return Affine(0, {index: float(step)})

    def _append_sum(self, kind: str, quantity: Affine, step: float, precision: Precision) -> int:
        offset, terms = quantity.constant / step, list[tuple[int, int, int]]()
        tolerance = Precision(
            min(max(precision.absolute / step, 1), _MAX_TERM_ERROR), precision.relative
        )
        for index, coefficient in quantity.coefficients.items():
            new_terms, bias = self._approximate_term(index, coefficient / step, tolerance)
            offset, terms = offset + bias, terms + new_terms
        constant = (
            int(wrap_int32(np.array(round(offset) % 2**32))) if kind == "angle" else round(offset)
        )
        if not constant and [term[1:] for term in terms] == [(0, 1)]:
            return terms[0][0]
        factors = (factor for term in terms for factor in term[1:])
        return self.append(kind, tuple(term[0] for term in terms), constant, *factors)

    def _approximate_term(
        self, index: int, gain: float, tolerance: Precision
    ) -> tuple[list[tuple[int, int, int]], float]:
        """Return the cheapest (operand, shift, multiplier) terms for `gain`, and their mean error.

        `tolerance` is in steps of the sum.
        """
        low, high = self._bounds[index]
        midpoint, radius = (low + high) / 2, (high - low) / 2
        if abs(gain) * radius <= _NEGLIGIBLE_TERM * tolerance.absolute:
            return [], gain * midpoint
        if _is_whole(gain):
            return [(index, 0, round(gain))], 0
        if _is_whole(shift := -math.log2(abs(gain))) and round(shift) < 31:
            return [(index, round(shift), round(math.copysign(1, gain)))], 0
        # A gain near 1 is that of a state in its own update, which must lose no bits.
        whole = round(gain) if abs(round(gain)) == 1 else 0
        rest = gain - whole
        bits = min(max(math.floor(math.log2(tolerance.absolute / abs(rest))), 0), 30)
        multiplier = round(rest * 2**bits)
        error = rest - multiplier / 2**bits
        if abs(error) * radius <= max(tolerance.absolute, tolerance.relative * abs(rest) * radius):
            terms, bias = [(index, bits, multiplier)], rest * (2**bits - 1) / 2 + error * midpoint
        else:
            whole = math.trunc(gain)
            fraction = self.append("sum", (), int((gain - whole) * (2**PRODUCT_BITS - 1)))
            terms, bias = [(self.append("multiply", (index, fraction)), 0, 1)], 1
        return [term for term in [(index, 0, whole), *terms] if term[2]], bias


def _is_whole(values: Any) -> Any:
    return abs(values - np.rint(values)) <= 1e-12 * abs(values)
