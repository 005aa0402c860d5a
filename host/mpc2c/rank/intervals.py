"""Prove an expression positive on a box, by interval branch and bound with outward rounding."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from math import inf, isfinite
from operator import add, mul
from typing import Any

import sympy as sp
from mpmath import iv
from mpmath.libmp import ComplexResult

from mpc2c.rank.symbolic import ProofAborted, count_nodes

Box = Mapping[sp.Symbol, tuple[float, float]]

_REAL_LINE = iv.mpf([-inf, inf])
_MAX_FINITE_ARGUMENT = 1e6
_MAX_SPLITS_PER_SYMBOL = 40
_INTERVAL_FUNCTIONS: dict[Any, Callable[[Any], Any]] = {
    sp.exp: iv.exp,
    sp.log: iv.log,
    sp.sin: iv.sin,
    sp.cos: iv.cos,
    sp.tan: iv.tan,
    sp.atan: lambda a: iv.atan2(a, 1),
    sp.sinh: lambda a: (iv.exp(a) - iv.exp(-a)) / 2,
    sp.cosh: lambda a: 1 + (iv.exp(a / 2) - iv.exp(-a / 2)) ** 2 / 2,
    sp.tanh: lambda a: 1 - 2 / (iv.exp(2 * a) + 1),
}


@dataclass
class OperationBudget:
    """Limits interval operations instead of time, so that every machine gets the same verdict."""

    remaining_operations: int
    box_count: int = 0

    def charge_box(self, operation_count: int) -> None:
        self.remaining_operations -= operation_count
        self.box_count += 1
        if self.remaining_operations < 0:
            raise ProofAborted(f"the interval budget was exhausted after {self.box_count:,} boxes")


def evaluate_interval(expression: sp.Expr, box: Box) -> Any:
    """Return an mpmath interval that contains every value of `expression` on `box`."""
    if expression.is_Symbol:
        return iv.mpf(box[expression])
    if expression.is_Rational:
        return iv.mpf(expression.p) / expression.q
    if expression in (sp.E, sp.pi):
        return +(iv.e if expression == sp.E else iv.pi)
    operands = [evaluate_interval(argument, box) for argument in expression.args]
    if expression.is_Add or expression.is_Mul:
        return reduce(add if expression.is_Add else mul, operands)
    try:
        if expression.is_Pow and expression.exp.is_Integer:
            return operands[0] ** int(expression.exp)
        if expression.is_Pow:
            return iv.exp(_widen_large_endpoints(operands[1] * iv.log(operands[0])))
        argument = operands[0] if expression.func == sp.log else _widen_large_endpoints(operands[0])
        return _INTERVAL_FUNCTIONS[expression.func](argument)
    except ComplexResult, KeyError:
        return _REAL_LINE


def _widen_large_endpoints(interval: Any) -> Any:
    """Return a superset without large finite endpoints, on which exp and sin are very slow."""
    limit = _MAX_FINITE_ARGUMENT
    low = -inf if interval.a < -limit else min(interval.a, limit)
    return iv.mpf([low, inf if interval.b > limit else max(interval.b, -limit)])


def prove_positive(
    expression: sp.Expr,
    box: Box,
    scales: Mapping[sp.Symbol, float],
    budget: OperationBudget,
    equalities: Sequence[sp.Expr] = (),
    inequalities: Sequence[sp.Expr] = (),
) -> bool:
    """Prove `expression` > 0 wherever in `box` the `equalities` are 0 and `inequalities` <= 0.

    False means not proved. An unbounded side is split at growing multiples of its `scales` entry.
    """
    expressions = [expression, *equalities, *inequalities]
    symbols = sorted(set().union(*(e.free_symbols for e in expressions)), key=str)
    operation_count = sum(map(count_nodes, expressions))

    def is_verified(subbox: Box) -> bool:
        budget.charge_box(operation_count)
        return bool(
            evaluate_interval(expression, subbox).a > 0
            or any(evaluate_interval(g, subbox).a > 0 for g in inequalities)
            or any(0 not in evaluate_interval(h, subbox) for h in equalities)
        )

    stack = [(dict(box), 0)]
    while stack:
        subbox, depth = stack.pop()
        if is_verified(subbox):
            continue
        splits = {symbol: _choose_split(subbox[symbol], scales[symbol]) for symbol in symbols}
        center = {symbol: (split, split) for symbol, split in splits.items()}
        if depth >= _MAX_SPLITS_PER_SYMBOL * len(symbols) or not is_verified(center):
            return False
        symbol = symbols[depth % len(symbols)]
        (low, high), split = subbox[symbol], splits[symbol]
        stack += [({**subbox, symbol: half}, depth + 1) for half in ((low, split), (split, high))]
    return True


def _choose_split(side: tuple[float, float], scale: float) -> float:
    low, high = side
    if isfinite(low) and isfinite(high):
        return low / 2 + high / 2
    if isfinite(low):
        return low + max(abs(low), scale)
    return high - max(abs(high), scale) if isfinite(high) else 0.0
