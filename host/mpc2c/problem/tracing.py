"""Turn a function of a model file into scalar SX expressions, by calling it with named symbols."""

import inspect
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import casadi as ca
import numpy as np

from mpc2c.errors import InputError
from mpc2c.problem import checks, graph
from mpc2c.problem.expansion import expand_function

Expressions = dict[str, Any]
"""SX or MX matrices, by name."""

_PROBE_COUNT = 64
_KINDS = {"x": "state", "u": "input", "p": "parameter"}
_COMPARISONS = (ca.OP_LE, ca.OP_LT, ca.OP_EQ)
_VECTOR_ATTRIBUTES = {"T", "shape", "size", "size1", "size2", "numel", "nz", "reshape", "sparsity"}
_UNARY_OPERATORS = ("neg", "pos", "abs", "bool")
_COMPARISON_OPERATORS = ("lt", "le", "gt", "ge", "eq", "ne")
_BINARY_OPERATORS = ("add", "sub", "mul", "truediv", "pow", "mod", "matmul")

# A pattern in one of CasADi's error messages, and what to say instead.
_EXPLANATIONS = {
    "truth value": (
        "a symbol has no truth value. Write `if` as casadi.if_else(condition, a, b), max() and "
        "min() as casadi.fmax and casadi.fmin, and `a <= x <= b` or `and` as two comparisons"
    ),
    r"Lhs is (\w+) and rhs is (\w+)": (
        "cannot multiply a {0} matrix by a {1} matrix: vectors are columns, as in x.T @ Q @ x"
    ),
    r"mismatch for .*x is (\w+), while y is (\w+)": (
        "an elementwise operation has the shapes {0} and {1}: vectors are columns, and the matrix "
        "product is @"
    ),
    r"out of bounds with supplied length of (\d+)": "an index is past the end of {0} entries",
    "'to_double' not defined": (
        "a symbol is not a number: take functions such as sin from casadi, not math"
    ),
    r"'SX' and 'MX'|'MX' and 'SX'|You have: .*(SX.*MX|MX.*SX)": (
        "SX and MX expressions are mixed: build vectors and matrices with casadi.vertcat and "
        "casadi.blockcat, and pass other symbols through a casadi.Function"
    ),
}


def explain_casadi_error(error: BaseException) -> str | None:
    """Return the cause and the remedy of a common CasADi error, or None for any other error."""
    if isinstance(error, RuntimeError | TypeError):
        for pattern, explanation in _EXPLANATIONS.items():
            if match := re.search(pattern, str(error)):
                return explanation.format(*match.groups())
    return None


class _NamedVector:
    """The `x`, `u` or `p` of a model file: a CasADi column vector whose entries also have names.

    It wraps the vector, since a declared name such as `T` or `shape` must hide CasADi's attribute
    from the user, but not from CasADi.
    """

    def __init__(self, vector: Any, kind: str, names: Sequence[str]) -> None:
        self._vector, self._kind, self._names = type(vector)(vector), kind, names

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_names", ()) and name != "this":
            return self[name]
        if name.startswith("_") or name == "this":  # NumPy, SWIG and `copy` probe for protocols
            if name == f"__{type(vars(self).get('_vector')).__name__}__":  # CasADi's conversion
                return lambda: self._vector
            raise AttributeError(name)
        if name in _VECTOR_ATTRIBUTES:
            return getattr(self._vector, name)
        raise _UnknownNameError(checks.make_unknown_name_error(name, self._kind, self._names))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            checks.require_known([key], self._kind, self._names)
            key = self._names.index(key)
        return self._vector[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._vector[self._names.index(key) if isinstance(key, str) else key] = value

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[Any]:
        return (self._vector[index] for index in range(len(self)))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.fromiter(self, object, len(self))

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*_unwrap(operands), **options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        return function(*_unwrap(arguments), **options)


def _unwrap(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrap, value))
    return value._vector if isinstance(value, _NamedVector) else value


def _forward_operator(name: str) -> None:
    def apply_operator(*operands: Any) -> Any:
        vector, *others = _unwrap(operands)
        return getattr(vector, f"__{name}__")(*others)

    setattr(_NamedVector, f"__{name}__", apply_operator)


for _name in (*_UNARY_OPERATORS, *_COMPARISON_OPERATORS, *_BINARY_OPERATORS):
    _forward_operator(_name)
for _name in _BINARY_OPERATORS:
    _forward_operator(f"r{_name}")


class _UnknownNameError(InputError, AttributeError):
    """Also an `AttributeError`, so that `hasattr` works on a named vector."""


class Tracer:
    """Traces functions of the vectors `x`, `u` and `p`, given the range of each entry by name."""

    def __init__(self, **ranges: Mapping[str, Sequence[float]]) -> None:
        self._names = {key: list(entries) for key, entries in ranges.items()}
        self.symbols = {
            key: stack_column([ca.SX.sym(name) for name in entries])
            for key, entries in ranges.items()
        }
        low, high = np.array([r for entries in ranges.values() for r in entries.values()], float).T
        # A slightly larger box is sampled and clipped, so that some probes lie on its faces.
        fractions = np.random.default_rng(0).uniform(-0.2, 1.2, (_PROBE_COUNT, len(low)))
        self._probes = (low + fractions.clip(0, 1) * (high - low)).T
        self.nonsmooth_terms: list[graph.NonsmoothTerm] = []
        """Those of every function traced so far."""

    def trace_scalar(self, function: Any, label: str, keys: str) -> ca.SX:
        """Trace `function`, whose arguments `keys` lists, such as "xup". The last is optional."""
        result = self._call(function, label, keys, lambda r: {label: _require_scalar(r, label)})
        return self._expand(result, label)[label]

    def trace_dynamics(self, function: Any) -> ca.SX:
        """Return a column with one entry for each state."""
        result = self._call(function, "dynamics", "xup", self._parse_dynamics)
        return stack_column(list(self._expand(result, "dynamics").values()))

    def trace_constraints(
        self, function: Any, label: str, keys: str
    ) -> tuple[Expressions, Expressions]:
        """Return the named scalars h of the equalities h == 0, and g of the inequalities g <= 0."""
        stem = label.removesuffix("s").replace("_", " ")
        result = self._call(function, label, keys, lambda r: _name_constraints(r, stem))
        rows = [row for name, entry in result.items() for row in _list_comparisons(name, entry)]
        checks.require_unique([name for name, _ in rows])
        residuals = self._expand({name: row.dep(0) - row.dep(1) for name, row in rows}, label)
        equalities = {name: residuals[name] for name, row in rows if row.is_op(ca.OP_EQ)}
        return equalities, {name: g for name, g in residuals.items() if name not in equalities}

    def _parse_dynamics(self, result: Any) -> Expressions:
        names = self._names["x"]
        if not isinstance(result, Mapping):
            expected = f"a dict with the keys {', '.join(names)}, or a vector in that order"
            vector = _to_matrix(result, "dynamics", f"return {expected}")
            if not vector.is_vector() or vector.numel() != len(names):
                raise InputError(f"dynamics must return {expected}, not {vector.dim()} values")
            result = {name: vector[index] for index, name in enumerate(names)}
        checks.require_known(result, "state", names)
        for name in names:
            if name not in result:
                raise InputError(f"dynamics returns no value for the state {name!r}: add it")
        return {name: _require_scalar(result[name], f"the dynamics of {name!r}") for name in names}

    def _call(
        self, function: Any, label: str, keys: str, parse: Callable[[Any], Expressions]
    ) -> Expressions:
        """Return the parsed result of `function` in SX, which may still have call nodes.

        A function that uses MX, or calls an MX function with a `solve`, needs MX arguments.
        """
        keys = _select_arguments(function, label, keys)

        def call_with(vectors: Mapping[str, Any]) -> Expressions:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", r"\s*casadi: a numpy function", FutureWarning)
                arguments = (_NamedVector(vectors[k], _KINDS[k], self._names[k]) for k in keys)
                return parse(function(*arguments))

        try:
            try:
                result = call_with(self.symbols)
                if not any(isinstance(entry, ca.MX) for entry in result.values()):
                    return {name: ca.SX(entry) for name, entry in result.items()}
            except (RuntimeError, TypeError) as error:
                if not re.search("eval_sx|MX", str(error)):
                    raise
            vectors = {key: ca.MX.sym(key, len(names)) for key, names in self._names.items()}
            result = call_with(vectors)
        except (RuntimeError, TypeError) as error:
            if explanation := explain_casadi_error(error):
                raise InputError(f"in {label}, {explanation}") from error
            raise
        traced = _build_function(list(vectors.values()), list(map(ca.MX, result.values())), label)
        entries = graph.inline_function(traced).call(list(self.symbols.values()))
        return dict(zip(result, entries, strict=True))

    def _expand(self, scalars: Expressions, label: str) -> Expressions:
        """Record the nonsmooth terms of `scalars`, and remove their call nodes."""
        symbols = stack_column(list(self.symbols.values()))
        column = ca.densify(stack_column(list(scalars.values())))
        function = _build_function([symbols], [column], label)
        variables = ca.vertcat(self.symbols["x"], self.symbols["u"])
        self.nonsmooth_terms += graph.find_nonsmooth_terms(symbols, column, variables, label)
        column = graph.guard_norms(expand_function(function, self._probes))(symbols)
        return {name: column[row] for row, name in enumerate(scalars)}


def stack_column(entries: Sequence[ca.SX]) -> ca.SX:
    return ca.vertcat(ca.SX(0, 1), *entries)


def _select_arguments(function: Any, label: str, keys: str) -> str:
    """Return the shortest prefix of `keys` that `function` accepts.

    The last key is optional, or else all those after a "?".
    """
    required_count = keys.index("?") if "?" in keys else len(keys) - 1
    keys = keys.replace("?", "")
    candidates = [keys[:count] for count in range(required_count, len(keys) + 1)]
    signatures = " or ".join(f"({', '.join(candidate)})" for candidate in candidates)
    if not callable(function):
        raise InputError(f"{label} must be a function of {signatures}, not {function!r}")
    for candidate in candidates:
        try:
            inspect.signature(function).bind(*candidate)
        except TypeError:
            continue
        if not isinstance(function, ca.Function) or function.n_in() == len(candidate):
            return candidate
    raise InputError(f"{label} must take {signatures}")


def _build_function(symbols: list[Any], results: list[Any], label: str) -> ca.Function:
    function = ca.Function(label, symbols, results, {"allow_free": True})
    if function.has_free():
        names = ", ".join(function.get_free())
        raise InputError(f"{label} uses the undeclared symbol {names}: declare it in `parameters`")
    return function


def _to_matrix(value: Any, label: str, expected: str) -> Any:
    """Convert to a DM, SX or MX matrix. The entries of a list or an array are stacked."""
    value = _unwrap(value)
    if isinstance(value, np.ndarray | list | tuple):
        entries = np.ravel(value).tolist() if isinstance(value, np.ndarray) else value
        columns = [ca.vec(_to_matrix(entry, label, expected)) for entry in entries]
        return ca.vertcat(ca.DM(0, 1), *columns)
    for matrix_type in (ca.SX, ca.MX):
        if isinstance(value, matrix_type):
            return matrix_type(value)
    try:
        return ca.vertcat(value)
    except NotImplementedError, TypeError, RuntimeError:
        raise InputError(f"{label} must {expected}, not {value!r}") from None


def _require_scalar(value: Any, label: str) -> Any:
    matrix = _to_matrix(value, label, "be a number or an expression")
    if not matrix.is_scalar():
        raise InputError(f"{label} must be a scalar, not {matrix.numel()} values")
    return matrix


def _name_constraints(result: Any, stem: str) -> Expressions:
    if not isinstance(result, Mapping):
        entries = result if isinstance(result, list | tuple) else [result]
        result = {f"{stem} {number}": entry for number, entry in enumerate(entries, 1)}
    return {
        str(name): _to_matrix(entry, f"the constraint {name!r}", "be a comparison")
        for name, entry in result.items()
    }


def _list_comparisons(name: str, matrix: ca.SX) -> list[tuple[str, ca.SX]]:
    """Split a matrix of comparisons, and each `logic_and` in it, into named scalar comparisons.

    Those that always hold, such as an infinite bound in a vector of bounds, are left out.
    """

    def split_conjunction(entry: ca.SX) -> list[ca.SX]:
        if not entry.is_op(ca.OP_AND):
            return [entry]
        return [
            part for operand in graph.get_operands(entry) for part in split_conjunction(operand)
        ]

    entries = [p for e in ca.vertsplit(ca.vec(ca.densify(matrix))) for p in split_conjunction(e)]
    rows = []
    for index, entry in enumerate(entries):
        if len(entries) > 1 and entry.is_one():
            continue
        operands = graph.get_operands(entry)
        if entry.op() not in _COMPARISONS or any(o.op() in _COMPARISONS for o in operands):
            raise InputError(
                f"the constraint {name!r} must be one comparison of symbols, with <= or >=, or a "
                "vector of them"
            )
        if entry.is_op(ca.OP_EQ) or not (operands[0].is_minus_inf() or operands[1].is_inf()):
            rows.append((f"{name}[{index}]" if len(entries) > 1 else name, entry))
    return rows
