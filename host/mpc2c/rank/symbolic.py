"""The determinant and the second-order conditions of each active set, as exact SymPy expressions.

Every operation has a size limit, and raises `ProofAborted` instead of running without bound.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import combinations, pairwise
from math import comb, isfinite, prod

import casadi as ca
import numpy as np
import sympy as sp

from mpc2c.problem.nlp import Nlp, ProgramNlp

_MAX_FREE_VARIABLES = 6
_MAX_INEQUALITIES = 12
_MAX_ACTIVE_SETS = 100
_MAX_INSTRUCTIONS = 3_000
_MAX_NODES = 4_000
_MAX_EXPANDED_TERMS = 1_500
_MAX_FACTORED_TERMS = 40

_OPERATIONS: dict[int, Callable[..., sp.Expr]] = {
    ca.OP_ASSIGN: operator.pos,
    ca.OP_ADD: operator.add,
    ca.OP_SUB: operator.sub,
    ca.OP_MUL: operator.mul,
    ca.OP_DIV: operator.truediv,
    ca.OP_NEG: operator.neg,
    ca.OP_POW: operator.pow,
    ca.OP_CONSTPOW: operator.pow,
    ca.OP_SQ: lambda a: a**2,
    ca.OP_TWICE: lambda a: 2 * a,
    ca.OP_INV: lambda a: 1 / a,
    ca.OP_LOG1P: lambda a: sp.log(1 + a),
    ca.OP_EXPM1: lambda a: sp.exp(a) - 1,
    ca.OP_HYPOT: lambda a, b: sp.sqrt(a**2 + b**2),
}
_OPERATIONS |= {
    getattr(ca, f"OP_{name.upper()}"): getattr(sp, name)
    for name in ("sqrt", "exp", "log", "sin", "cos", "tan", "atan", "sinh", "cosh", "tanh")
}


class ProofAborted(Exception):
    """The message is the reason, as a clause that completes a sentence."""


class SymbolicProgram:
    """An `Nlp` with its explicit equalities, such as dynamics, eliminated.

    Constraints are keyed by their index in the `Nlp`, equalities first. The constants named in
    `symbols` stay symbolic, and `constant_values` maps them to their declared values.
    """

    def __init__(self, nlp: Nlp, symbols: Sequence[str]) -> None:
        if not nlp.symbolic.is_a("SXFunction") or nlp.symbolic.find_functions():
            raise ProofAborted("the problem calls a function that has no symbolic form")
        _check_limit(
            len(nlp.variables) - len(nlp.equalities), _MAX_FREE_VARIABLES, "free variables"
        )
        _check_limit(len(nlp.inequalities), _MAX_INEQUALITIES, "inequalities")
        _check_limit(nlp.symbolic.n_instructions(), _MAX_INSTRUCTIONS, "operations")
        self._used_names: set[str] = set()
        self.constant_values = {
            self._create_symbol(name): _to_rational(nlp.constants[name])
            for name in dict.fromkeys(symbols)
        }
        self.inputs = [self._create_symbol(signal.name) for signal in nlp.inputs]
        self.all_variables = [self._create_symbol(name) for name in nlp.variables]
        constants = [
            sp.Symbol(name) if name in symbols else _to_rational(value)
            for name, value in nlp.constants.items()
        ]
        (f,), h, g = convert_to_sympy(nlp.symbolic, [self.all_variables, self.inputs, constants], 3)

        solved, remaining = eliminate_variables(h, self.all_variables)
        self.variables = [x for x in self.all_variables if x not in solved]
        _check_limit(len(self.variables), _MAX_FREE_VARIABLES, "variables after elimination")
        self.cost = substitute(f, solved)
        inequalities = {
            len(h) + i: substitute(expression, solved) for i, expression in enumerate(g)
        }
        self.equalities, self.inequalities = list(remaining), list(inequalities)
        self.constraints = remaining | inequalities
        self.constraint_names = (*nlp.equalities, *nlp.inequalities)
        names = {i: f"nu_{i + 1}" for i in remaining}
        names |= {i: f"lambda_{i - len(h) + 1}" for i in inequalities}
        names |= _get_output_multiplier_names(nlp)
        self.multipliers = {i: self._create_symbol(names[i]) for i in self.constraints}
        self.slacks = {i: self._create_symbol(f"g_{i - len(h) + 1}") for i in inequalities}
        self.gradients = {i: self._differentiate(c) for i, c in self.constraints.items()}
        self.cost_gradient = self._differentiate(self.cost)

    @cached_property
    def hessians(self) -> dict[int | None, sp.Matrix]:
        """The Hessian of each constraint, and under the key None that of the cost."""
        n = len(self.variables)
        return {
            key: sp.Matrix(
                n, n, [simplify(e) for row in gradient for e in self._differentiate(row)]
            )
            for key, gradient in [(None, self.cost_gradient), *self.gradients.items()]
        }

    def list_active_sets(self) -> list[ActiveSet]:
        """List all subsets of the inequalities, except those with both bounds of an interval."""
        pairs = combinations(self.inequalities, 2)
        exclusive_pairs = {(i, j) for i, j in pairs if self._are_exclusive(i, j)}
        subsets: list[tuple[int, ...]] = [()]
        for j in self.inequalities:
            subsets += [(*s, j) for s in subsets if all((i, j) not in exclusive_pairs for i in s)]
        _check_limit(len(subsets), _MAX_ACTIVE_SETS, "active sets")
        return [ActiveSet(self, subset) for subset in sorted(subsets, key=len)]

    def _are_exclusive(self, i: int, j: int) -> bool:
        total = (self.constraints[i] + self.constraints[j]).xreplace(self.constant_values)
        return bool(total.is_Rational and total != 0)

    def _create_symbol(self, name: str) -> sp.Symbol:
        while name in self._used_names:
            name += "_"
        self._used_names.add(name)
        return sp.Symbol(name)

    def _differentiate(self, expression: sp.Expr) -> list[sp.Expr]:
        return [_check_size(expression.diff(x)) for x in self.variables]


@dataclass(frozen=True)
class ActiveSet:
    program: SymbolicProgram
    inequalities: tuple[int, ...]

    @property
    def constraints(self) -> list[int]:
        return [*self.program.equalities, *self.inequalities]

    @cached_property
    def bordered_minors(self) -> list[sp.Expr]:
        """If all are positive, LICQ holds and the reduced Hessian is positive definite."""
        order = self._order_variables()
        sizes = range(min(len(self.constraints) + 1, len(order)), len(order) + 1)
        return [self._compute_minor(self.constraints, order[:size]) for size in sizes]

    @cached_property
    def convexity_minors(self) -> list[sp.Expr]:
        """Another sufficient condition: the full Hessian is positive definite, and LICQ holds."""
        order = self._order_variables()
        leading_minors = [self._compute_minor([], order[: k + 1]) for k in range(len(order))]
        return leading_minors + self.bordered_minors[-1:]

    @property
    def pivots(self) -> list[sp.Expr]:
        """Conditions equivalent to `bordered_minors`: each divided by its predecessor."""
        ratios = [simplify(b / a) if a != 0 else b for a, b in pairwise(self.bordered_minors)]
        return self.bordered_minors[:1] + ratios

    @property
    def determinant(self) -> sp.Expr:
        """The determinant of the verification function's Jacobian."""
        factors = [
            self.program.multipliers[i] if i in self.inequalities else self.program.slacks[i]
            for i in self.program.inequalities
        ]
        content, primitive = self.bordered_minors[-1].primitive()
        return sp.Mul((-1) ** len(self.constraints) * content, *factors, primitive)

    def get_kkt_conditions(self) -> tuple[list[sp.Expr], list[sp.Expr]]:
        """Return the expressions that are == 0 and <= 0 at a KKT point with this active set."""
        program = self.program
        stationarity = [
            entry + sum(program.multipliers[i] * program.gradients[i][j] for i in self.constraints)
            for j, entry in enumerate(program.cost_gradient)
        ]
        inequalities = [
            -program.multipliers[i] if i in self.inequalities else program.constraints[i]
            for i in program.inequalities
        ]
        return [program.constraints[i] for i in self.constraints] + stationarity, inequalities

    @cached_property
    def _hessian(self) -> sp.Matrix:
        multipliers, hessians = self.program.multipliers, self.program.hessians
        return sum((multipliers[i] * hessians[i] for i in self.constraints), hessians[None])

    def _compute_minor(self, constraints: Sequence[int], variables: Sequence[int]) -> sp.Expr:
        """Return a minor of the bordered Hessian, signed to be positive at a strict minimum."""
        if len(constraints) > len(variables):
            return sp.S.Zero
        jacobian = [[self.program.gradients[i][j] for j in variables] for i in constraints]
        matrix = [[sp.S.Zero] * len(constraints) + row for row in jacobian]
        matrix += [
            [row[k] for row in jacobian] + [self._hessian[i, j] for j in variables]
            for k, i in enumerate(variables)
        ]
        return simplify((-1) ** len(constraints) * _compute_determinant(matrix))

    def _order_variables(self) -> list[int]:
        """List a basic variable for each constraint, then the nonbasic ones in reverse order."""
        nonbasic, basic = list(range(len(self.program.variables)))[::-1], []
        for i in self.constraints:
            gradient = self.program.gradients[i]
            if candidates := [j for j in nonbasic if gradient[j] != 0]:
                basic.append(min(candidates, key=lambda j: not gradient[j].is_number))
                nonbasic.remove(basic[-1])
        return basic + nonbasic


def convert_to_sympy(
    function: ca.Function, arguments: Sequence[Sequence[sp.Expr]], output_count: int
) -> list[list[sp.Expr]]:
    """Evaluate the first `output_count` outputs of an SX `function` on SymPy `arguments`."""
    symbols = function.sx_in()
    dense_outputs = [ca.densify(output) for output in function.call(symbols)[:output_count]]
    function = ca.Function("dense", symbols, dense_outputs)
    registers: dict[int, sp.Expr] = {}
    outputs = [[sp.S.Zero] * output.numel() for output in dense_outputs]
    for k in range(function.n_instructions()):
        opcode = function.instruction_id(k)
        sources, targets = function.instruction_input(k), function.instruction_output(k)
        if opcode == ca.OP_OUTPUT:
            outputs[targets[0]][targets[1]] = registers[sources[0]]
        elif opcode == ca.OP_INPUT:
            registers[targets[0]] = arguments[sources[0]][sources[1]]
        elif opcode == ca.OP_CONST:
            registers[targets[0]] = _to_rational(function.instruction_constant(k))
        elif opcode in _OPERATIONS:
            registers[targets[0]] = _check_size(
                _OPERATIONS[opcode](*(registers[i] for i in sources))
            )
        else:
            name = next(n for n in dir(ca) if n.startswith("OP_") and getattr(ca, n) == opcode)
            raise ProofAborted(f"the problem uses {name[3:].lower()}, which is not supported")
    return outputs


def eliminate_variables(
    equations: Iterable[sp.Expr], unknowns: Sequence[sp.Symbol]
) -> tuple[dict[sp.Symbol, sp.Expr], dict[int, sp.Expr]]:
    """Solve each equation for its last unknown that has a constant coefficient.

    Return the solved unknowns, and the remaining equations by index.
    """
    solved: dict[sp.Symbol, sp.Expr] = {}
    remaining = {}
    for index, equation in enumerate(equations):
        equation = substitute(equation, solved)
        for unknown in reversed(unknowns):
            coefficient = equation.diff(unknown)
            if coefficient.is_Rational and coefficient != 0:
                solution = {unknown: -equation.xreplace({unknown: sp.S.Zero}) / coefficient}
                solved = {x: substitute(value, solution) for x, value in solved.items()} | solution
                break
        else:
            remaining[index] = equation
    return solved, {index: substitute(equation, solved) for index, equation in remaining.items()}


def substitute(expression: sp.Expr, values: dict[sp.Symbol, sp.Expr]) -> sp.Expr:
    return _check_size(expression.xreplace(values))


@lru_cache(maxsize=2_000)
def simplify(expression: sp.Expr) -> sp.Expr:
    """Return the shortest of a few equivalent forms, which tends to have the tightest intervals."""
    placeholders: dict[sp.Expr, sp.Symbol] = {}
    rational, forms = _to_rational_function(_check_size(expression), placeholders), []
    if not rational.is_number and max(_bound_term_counts(rational)) <= _MAX_EXPANDED_TERMS:
        polynomials = map(sp.expand, sp.together(rational).as_numer_denom())
        numerator, denominator = map(_factor_polynomial, polynomials)
        forms = [numerator / denominator, sp.factor_terms(rational)]
    originals = {symbol: original for original, symbol in placeholders.items()}
    return min([*(form.xreplace(originals) for form in forms), expression], key=count_nodes)


@lru_cache(maxsize=20_000)
def count_nodes(expression: sp.Expr) -> int:
    """Return the size of the expression tree. A number counts one more for every 512 bits."""
    if expression.is_Rational:
        return 1 + (expression.p * expression.q).bit_length() // 512
    return 1 + sum(map(count_nodes, expression.args))


def _check_limit(count: int, limit: int, noun: str) -> None:
    if count > limit:
        raise ProofAborted(f"the problem has {count:,} {noun}, and the limit is {limit:,}")


def _check_size(expression: sp.Expr) -> sp.Expr:
    _check_limit(count_nodes(expression), _MAX_NODES, "nodes in one derived expression")
    return expression


def _to_rational(value: float) -> sp.Rational:
    """Return the shortest decimal that rounds to `value`, which is what the user typed."""
    if not isfinite(value):
        raise ProofAborted(f"the problem contains the constant {value}")
    return sp.Rational(repr(float(value)))


@lru_cache(maxsize=20_000)
def _bound_term_counts(expression: sp.Expr) -> tuple[int, int]:
    """Bound the number of terms in a rational function's expanded numerator and denominator."""
    counts = [_bound_term_counts(argument) for argument in expression.args]
    numerator, denominator = prod(n for n, _ in counts), prod(d for _, d in counts)
    if expression.is_Add:
        numerator = sum(n * denominator // d for n, d in counts)
    elif expression.is_Pow:
        power, base_counts = abs(int(expression.exp)), counts[0][:: 1 if expression.exp > 0 else -1]
        numerator, denominator = (comb(count + power - 1, power) for count in base_counts)
    return min(numerator, _MAX_EXPANDED_TERMS + 1), min(denominator, _MAX_EXPANDED_TERMS + 1)


def _to_rational_function(expression: sp.Expr, placeholders: dict[sp.Expr, sp.Symbol]) -> sp.Expr:
    """Replace each non-arithmetic subexpression by a placeholder, so SymPy cannot expand it."""
    if expression.is_Atom:
        return expression
    is_low_power = expression.is_Pow and expression.exp.is_Integer and abs(expression.exp) <= 8
    if expression.is_Add or expression.is_Mul or is_low_power:
        return expression.func(*(_to_rational_function(a, placeholders) for a in expression.args))
    return placeholders.setdefault(expression, sp.Dummy())


def _factor_polynomial(polynomial: sp.Expr) -> sp.Expr:
    """Factor a small polynomial fully, and extract only common factors from a large one."""
    is_small = (
        len(sp.Add.make_args(polynomial)) <= _MAX_FACTORED_TERMS
        and len(polynomial.free_symbols) <= 8
        and all(power.exp <= 10 for power in polynomial.atoms(sp.Pow))
        and all((r.p * r.q).bit_length() < 400 for r in polynomial.atoms(sp.Rational))
    )
    return sp.factor(polynomial) if is_small else sp.factor_terms(polynomial)


def _compute_determinant(matrix: Sequence[Sequence[sp.Expr]]) -> sp.Expr:
    """Use cofactor expansion, which leaves the entries unexpanded."""

    @cache
    def compute_minor(columns: tuple[int, ...]) -> sp.Expr:
        if not columns:
            return sp.S.One
        row = matrix[-len(columns)]
        terms = (
            (-1) ** k * row[column] * compute_minor(columns[:k] + columns[k + 1 :])
            for k, column in enumerate(columns)
            if row[column] != 0
        )
        return _check_size(sp.Add(*terms))

    return simplify(compute_minor(tuple(range(len(matrix)))))


def _get_output_multiplier_names(nlp: Nlp) -> dict[int, str]:
    """Map the index of each multiplier that is an output to the output's name."""
    if not isinstance(nlp, ProgramNlp):
        return {}
    markers = np.random.default_rng(0).uniform(1, 2, nlp.output_function.numel_in(2))
    values = nlp.output_function(0, 0, markers).nonzeros()
    names = {value: output.name for value, output in zip(values, nlp.outputs, strict=True)}
    return {index: names[marker] for index, marker in enumerate(markers) if marker in names}
