"""Prove that every KKT point, for every input in the region, is a regular strict minimum."""

from collections.abc import Sequence
from math import inf, nextafter
from typing import Any

import sympy as sp

from mpc2c.problem.nlp import Nlp
from mpc2c.rank import symbolic
from mpc2c.rank.context import CheckContext
from mpc2c.rank.intervals import OperationBudget, evaluate_interval, prove_positive
from mpc2c.rank.report import ActiveSetResult, ProofResult
from mpc2c.rank.symbolic import ActiveSet, ProofAborted, SymbolicProgram

_MAX_INTERVAL_OPERATIONS = 150_000


def prove_rank_condition(
    nlp: Nlp, symbols: Sequence[str], context: CheckContext | None
) -> ProofResult:
    """Derive each active set's conditions, and prove them on the region of `context`.

    Pass None for `context` to derive them only, when the findings already rule out a proof.
    """
    try:
        program = SymbolicProgram(nlp, symbols)
        active_sets = program.list_active_sets()
        results = [_describe_active_set(active_set) for active_set in active_sets]
    except ProofAborted as reason:
        return ProofResult(False, f"No proof was attempted: {reason}.")
    legend = {}
    for i, multiplier in program.multipliers.items():
        name = program.constraint_names[i]
        if i in program.slacks:
            legend[f"{program.slacks[i]}, {multiplier}"] = f"the value and multiplier of {name}"
        elif any(active_set.determinant.has(multiplier) for active_set in active_sets):
            legend[str(multiplier)] = f"the multiplier of {name}"
    if context is None:
        return ProofResult(False, "No proof was attempted, given the findings.", results, legend)

    prover = _Prover(program, context)
    try:
        for active_set in active_sets:
            prover.prove_active_set(active_set)
    except ProofAborted as reason:
        note = f"Not proved, so the verdict is based on the samples: {reason}."
        return ProofResult(False, note, results, legend)
    box_count = prover.budget.box_count
    method = f"interval arithmetic on {box_count:,} boxes" if box_count else "sign analysis"
    values = "".join(f", {c} = {float(value):g}" for c, value in program.constant_values.items())
    return ProofResult(True, f"Proved by {method}, for every active set{values}.", results, legend)


def _describe_active_set(active_set: ActiveSet) -> ActiveSetResult:
    conditions = [pivot for pivot in active_set.pivots if not (pivot.is_Rational and pivot > 0)]
    if active_set.inequalities and active_set.determinant == 0:  # this set must never occur
        conditions = []
    names = [active_set.program.constraint_names[i] for i in active_set.inequalities]
    determinant = _format_expression(active_set.determinant)
    return ActiveSetResult(names, determinant, list(map(_format_expression, conditions)))


def _format_expression(expression: sp.Expr) -> str:
    """Print long fractions as decimals with ten digits."""
    fractions = (r for r in expression.atoms(sp.Rational) if max(abs(r.p), r.q) > 9_999)
    return sp.sstr(expression.xreplace({r: sp.Float(r, 10) for r in fractions}), full_prec=False)


class _Prover:
    def __init__(self, program: SymbolicProgram, context: CheckContext) -> None:
        self._program, self.budget = program, OperationBudget(_MAX_INTERVAL_OPERATIONS)
        multiplier_scale = context.kkt.cost_scale / context.kkt.constraint_scale
        self._scales = dict(zip(program.inputs, context.region_width, strict=True))
        self._scales |= dict(zip(program.all_variables, context.kkt.x_scale, strict=True))
        self._scales |= {symbol: multiplier_scale[i] for i, symbol in program.multipliers.items()}
        self._box = dict.fromkeys(self._scales, (-inf, inf))
        self._box |= {program.multipliers[i]: (0, inf) for i in program.inequalities}
        for symbol, low, high in zip(program.inputs, context.low, context.high, strict=True):
            self._box[symbol] = float(low), float(high)
        for index in program.inequalities * 2:  # the second pass uses the bounds of the first
            self._tighten_bounds(index)

    def prove_active_set(self, active_set: ActiveSet) -> None:
        """Raise `ProofAborted` unless one of the two sufficient conditions is proved."""
        minors = active_set.bordered_minors
        if not all(self._prove_minor(active_set, minor) for minor in minors) and not (
            len(minors) > 1
            and all(self._prove_minor(active_set, minor) for minor in active_set.convexity_minors)
        ):
            names = "; ".join(self._program.constraint_names[i] for i in active_set.inequalities)
            raise ProofAborted(
                f"the conditions are unverified with {names or 'no constraint'} active"
            )

    def _tighten_bounds(self, constraint_index: int) -> None:
        """Bound each variable that has a constant coefficient in this inequality."""
        program, constraint = self._program, self._program.constraints[constraint_index]
        for x, derivative in zip(
            program.variables, program.gradients[constraint_index], strict=True
        ):
            coefficient = derivative.xreplace(program.constant_values)
            if coefficient.is_Rational and coefficient != 0:
                offset = constraint.xreplace({**program.constant_values, x: sp.S.Zero})
                root, (low, high) = (
                    evaluate_interval(-offset / coefficient, self._box),
                    self._box[x],
                )
                if coefficient > 0:
                    self._box[x] = low, max(low, min(high, _round_outward(root.b, inf)))
                else:
                    self._box[x] = min(high, max(low, _round_outward(root.a, -inf))), high

    def _prove_minor(self, active_set: ActiveSet, minor: sp.Expr) -> bool:
        """Try sign analysis, then the whole box, then only where the KKT conditions can hold."""
        program, domain = self._program, (self._box, self._scales, self.budget)
        minor = minor.xreplace(program.constant_values)
        if self._abstract_signs(minor).is_positive:
            return True
        if not minor.is_number and prove_positive(minor, *domain):
            return True
        equalities, inequalities = (
            [expression.xreplace(program.constant_values) for expression in conditions]
            for conditions in active_set.get_kkt_conditions()
        )
        unknowns = [*program.variables, *program.multipliers.values()]
        solved, remaining = symbolic.eliminate_variables(equalities, unknowns)
        minor, *inequalities = (
            symbolic.simplify(e.xreplace(solved)) for e in (minor, *inequalities)
        )
        equalities = [symbolic.simplify(equation) for equation in remaining.values()]
        return prove_positive(minor, *domain, equalities, inequalities)

    def _abstract_signs(self, expression: sp.Expr) -> sp.Expr:
        """Replace each subexpression of known sign by a symbol with that sign as its assumption."""
        if expression.is_number:
            return expression
        interval = evaluate_interval(expression, self._box)
        if interval.a > 0 or interval.b < 0:
            return sp.Dummy(positive=True) * (1 if interval.a > 0 else -1)
        if expression.is_Symbol:
            return sp.Dummy(nonnegative=True) if interval.a >= 0 else sp.Dummy(real=True)
        return expression.func(*map(self._abstract_signs, expression.args))


def _round_outward(endpoint: Any, direction: float) -> float:
    value = float(endpoint)
    return value if value == endpoint else nextafter(value, direction)
