"""A parametric program written as a `casadi.Opti`: validation, naming and transcription."""

import ast
import inspect
import linecache
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from types import FrameType
from typing import Any

import casadi as ca
import numpy as np

from mpc2c.errors import InputError
from mpc2c.problem import checks, graph
from mpc2c.problem.nlp import ProgramNlp, estimate_variable_scales
from mpc2c.problem.tracing import stack_column
from mpc2c.signals import Array, Signal, sample_uniform

MAX_SIGNALS = 64
MAX_VARIABLES = 2_000
MAX_CONSTRAINTS = 4_000
_PROBE_COUNT = 8
_MAX_SOURCE_LENGTH = 70  # characters in the name of a constraint


class Program:
    """The map from some parameters of `opti` to its solution.

    `inputs` maps a name to `(parameter, range)` or `(parameter, range, unit)`. The range is one
    `(low, high)`, or a list of them with one for each entry. `outputs` maps a name to an
    expression or `(expression, unit)`, which may use `opti.dual(constraint)`.

    `tolerance` is the maximum error, as a fraction of each output's range. Other parameters
    keep their `opti.set_value`, or take one from `constants`, as `{"name": (parameter, value)}`.
    `names` overrides the names that variables and constraints have in the source.
    """

    def __init__(
        self,
        opti: ca.Opti,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any],
        tolerance: float = 0.01,
        *,
        constants: Mapping[str, Any] | None = None,
        names: Mapping[str, ca.MX] | None = None,
    ) -> None:
        if not isinstance(opti, ca.Opti):
            raise InputError(f"the first argument of Program must be a casadi.Opti, not {opti!r}")
        self.tolerance = checks.require_number(tolerance, "tolerance")
        if not 0 < self.tolerance < 1:
            raise InputError(
                f"tolerance must lie between 0 and 1, not {tolerance!r}: 0.01 is 1% of the range"
            )
        python_names = _collect_python_names(inspect.currentframe())
        self.nlp: ProgramNlp = _transcribe_opti(
            opti, inputs, outputs, constants or {}, names or {}, python_names
        )
        self.inputs, self.outputs = self.nlp.inputs, self.nlp.outputs


def _transcribe_opti(
    opti: ca.Opti,
    inputs: Any,
    outputs: Any,
    constants: Any,
    names: Any,
    python_names: Mapping[int, str],
) -> ProgramNlp:
    """Split the rows lbg <= g <= ubg of `opti` into equalities and one-sided inequalities."""
    view = _validate_opti(opti)
    parameters = ca.veccat(ca.MX(0, 1), *view.symvar(ca.veccat(*view.symvar()), ca.OPTI_PAR))
    signals = _parse_inputs(inputs, parameters)
    output_column, output_signals = _parse_outputs(
        outputs, ca.vertcat(opti.x, parameters, opti.lam_g)
    )
    explicit_names = checks.require_named_items(names, "names", (ca.MX,), MAX_CONSTRAINTS)
    names_by_hash = {**python_names, **{hash(part): name for name, part in explicit_names.items()}}
    expressions = ca.vertcat(opti.f, opti.g, opti.lbg, opti.ubg, output_column)
    fixed_values = _collect_constants(
        view, parameters, expressions, signals, constants, names_by_hash
    )
    checks.require_unique([s.name for s in (*signals.values(), *output_signals)])
    values = [value for _, value in fixed_values.values()]

    parts = [ca.densify(part) for part in (opti.f, opti.g, opti.lbg, opti.ubg, output_column)]
    opti_function = ca.Function("opti", [opti.x, parameters, opti.lam_g], parts)
    with suppress(RuntimeError):  # an integrator or a callback cannot be expanded to SX
        opti_function = opti_function.expand()
    sym_type = ca.SX if opti_function.is_a("SXFunction") else ca.MX
    x, p = sym_type.sym("x", opti.nx), sym_type.sym("p", len(signals))
    c = sym_type.sym("c", len(fixed_values))
    parameter_vector = sym_type.zeros(parameters.numel())
    parameter_vector[[*signals, *fixed_values]] = ca.vertcat(p, c)
    f, g, low, high, y = opti_function(x, parameter_vector, np.nan)

    probes = sample_uniform(list(signals.values()), _PROBE_COUNT, np.random.default_rng(0))
    limits = ca.Function("limits", [x, p, c], [low, high])
    lows, highs = (m.full().reshape(opti.ng, len(probes)) for m in limits(0, probes.T, values))
    is_equality = np.all(lows == highs, axis=1)
    equality_rows = np.flatnonzero(is_equality).tolist()
    lower_rows, upper_rows = (
        np.flatnonzero(~is_equality & ~np.isinf(side).all(axis=1)).tolist()
        for side in (lows, highs)
    )
    h = (g - high)[equality_rows, :]
    inequalities = ca.vertcat((low - g)[lower_rows, :], (g - high)[upper_rows, :])
    multipliers = sym_type.sym("w", h.numel() + inequalities.numel())
    rows = equality_rows + lower_rows + upper_rows
    signs = [1] * len(equality_rows) + [-1] * len(lower_rows) + [1] * len(upper_rows)
    multiplier_map = ca.DM.triplet(rows, list(range(len(rows))), signs, opti.ng, len(rows))
    dual_y = opti_function(x, parameter_vector, multiplier_map @ multipliers)[-1]
    output_function = ca.Function("full", [x, p, c, multipliers], [dual_y])

    variables = _name_variables(view, output_column, output_signals, names_by_hash, explicit_names)
    row_names = _name_constraint_rows(view, names_by_hash)
    two_sided = set(lower_rows) & set(upper_rows)
    symbolic = ca.Function("program", [x, p, c], [f, h, inequalities, y])
    guess = np.ravel(view.value(opti.x, opti.initial()))
    if not np.isfinite(guess).all():
        name = variables[np.argmin(np.isfinite(guess))]
        raise InputError(f"the initial value of {name!r} is not finite: correct `set_initial`")
    constant_names = _disambiguate_names(name for name, _ in fixed_values.values())
    return ProgramNlp(
        symbolic,
        dict(zip(constant_names, values, strict=True)),
        tuple(signals.values()),
        _add_output_limits(opti, output_column, output_signals, lows, highs, is_equality),
        variables,
        tuple(row_names[row] for row in equality_rows),
        tuple(
            row_names[row] + f" ({side})" * (row in two_sided)
            for side, side_rows in (("lower", lower_rows), ("upper", upper_rows))
            for row in side_rows
        ),
        estimate_variable_scales(symbolic, guess, probes, values),
        _find_nonsmooth_terms(symbolic, variables, list(signals.values()), constant_names),
        ca.Function("report", [x, p, multipliers], [output_function(x, p, values, multipliers)]),
        guess,
    )


def _find_nonsmooth_terms(
    symbolic: ca.Function, variables: Sequence[str], inputs: list[Signal], constants: Sequence[str]
) -> tuple[graph.NonsmoothTerm, ...]:
    if not symbolic.is_a("SXFunction"):
        return ()
    groups = variables, [signal.name for signal in inputs], constants
    x, p, c = (stack_column([ca.SX.sym(name) for name in names]) for names in groups)
    f, h, g, _ = symbolic(x, p, c)
    symbols = ca.vertcat(x, p, c)
    return (
        *graph.find_nonsmooth_terms(symbols, f, x, "the cost"),
        *graph.find_nonsmooth_terms(symbols, ca.vertcat(h, g), x, "a constraint"),
    )


def _validate_opti(opti: ca.Opti) -> ca.OptiAdvanced:
    """Return a baked copy of `opti`, or raise `InputError` if it is unsupported."""
    view = opti.advanced
    if not view.constraints() and view.objective().is_constant():
        raise InputError("the Opti has no cost and no constraints: call `opti.minimize(...)`")
    view = view.baked_copy()
    if not opti.nx:
        raise InputError("the cost and constraints use no variable: call `opti.variable()`")
    checks.require_count(opti.nx, "the number of variables", MAX_VARIABLES)
    checks.require_count(opti.ng or 1, "the number of constraints", MAX_CONSTRAINTS)
    if any(view.get_meta(symbol).domain != ca.OPTI_DOMAIN_REAL for symbol in ca.symvar(opti.x)):
        raise InputError("integer variables have no KKT conditions: remove `set_domain`")
    if any(view.get_meta_con(c).type == ca.OPTI_PSD for c in view.constraints()):
        raise InputError("matrix inequalities are not supported: compare `casadi.vec(...)` instead")
    return view


def _collect_constants(
    view: ca.OptiAdvanced,
    parameters: ca.MX,
    expressions: ca.MX,
    inputs: Mapping[int, Signal],
    constants: Any,
    names_by_hash: Mapping[int, str],
) -> dict[int, tuple[str, float]]:
    """Return (name, value) of each used parameter that is not an input, by parameter index."""
    declared = _parse_constants(constants, parameters)
    names = _name_symbol_entries(view, parameters, names_by_hash, "parameter")
    values = [v for pair in view.value_parameters() for v in _get_assigned_values(pair)]
    is_used = ca.which_depends(expressions, parameters, 1, False)
    entries = {}
    for index, default in enumerate(zip(names, values, strict=True)):
        name, value = declared.get(index, default)
        if index in inputs and index in declared:
            raise InputError(f"{name!r} is both an input and a constant: remove one")
        if index not in inputs and (is_used[index] or index in declared):
            entries[index] = name, default[1] if value is None else value
            if np.isnan(entries[index][1]):
                raise InputError(
                    f"the parameter {name!r} has no value: list it in `inputs`, "
                    "or fix it with `opti.set_value`"
                )
    return entries


def _get_assigned_values(assignment: ca.MX) -> list[float]:
    """Return the values in an expression `symbol == values`."""
    value = next(side for side in map(assignment.dep, range(2)) if side.is_constant())
    return np.resize(ca.evalf(value).nonzeros(), assignment.nnz()).tolist()


def _name_symbol_entries(
    view: ca.OptiAdvanced, symbols: ca.MX, names_by_hash: Mapping[int, str], kind: str
) -> list[str]:
    names = []
    for symbol in ca.symvar(symbols):
        _, line = _get_source_location(view.get_meta(symbol).extra)
        name = names_by_hash.get(hash(symbol), f"{kind} of line {line}")
        names += _list_entry_names(name, symbol.shape)
    return list(_disambiguate_names(names))


def _name_variables(
    view: ca.OptiAdvanced,
    output_column: ca.MX,
    outputs: list[Signal],
    names_by_hash: Mapping[int, str],
    explicit_names: Mapping[str, ca.MX],
) -> tuple[str, ...]:
    """Name each variable. Precedence: `names`, the output name, the Python name."""
    names = _name_symbol_entries(view, view.x, names_by_hash, "variable")
    labeled = [(ca.vertsplit(output_column), [output.name for output in outputs])]
    labeled += [([part], _list_entry_names(n, part.shape)) for n, part in explicit_names.items()]
    for parts, labels in labeled:
        indices = [index for part in parts for index in _find_entry_indices(part, view.x)]
        for index, label in zip(indices, labels, strict=True):
            if index is not None:
                names[index] = label
    return _disambiguate_names(names)


def _name_constraint_rows(view: ca.OptiAdvanced, names_by_hash: Mapping[int, str]) -> list[str]:
    """Name each row. Precedence: `names`, the Python name, the source text in `subject_to`."""
    constraints, counts_by_line, texts = view.constraints(), Counter[tuple[str, int]](), []
    for number, constraint in enumerate(constraints, 1):
        location = _get_source_location(view.get_meta_con(constraint).extra)
        source = _get_constraint_source(view, constraint, counts_by_line[location])
        counts_by_line[location] += 1
        texts.append(names_by_hash.get(hash(constraint)) or source or f"constraint {number}")
    names = []
    for text, constraint in zip(_disambiguate_names(texts), constraints, strict=True):
        row_count = view.get_meta_con(constraint).canon.numel()
        entries = _list_entry_names(f"{text} " * (constraint.numel() > 1), constraint.shape)
        entries = [entry or text for entry in entries]
        # Where both bounds hold variables, CasADi gives each side rows of its own.
        sides = [""] if row_count == len(entries) else [" (lower)", " (upper)"]
        names += np.resize([e + side for side in sides for e in entries], row_count).tolist()
    return names


def _add_output_limits(
    opti: ca.Opti, y: ca.MX, outputs: list[Signal], lows: Array, highs: Array, is_equality: Array
) -> tuple[Signal, ...]:
    """Give each output that is a variable with constant bounds those bounds as its limits."""
    if not opti.ng:
        return tuple(outputs)
    symbols = ca.vertcat(opti.x, opti.p)
    row_entries = np.array(_find_entry_indices(opti.g, symbols), float)
    is_constant = [~is_equality & (side == side[:, :1]).all(axis=1) for side in (lows, highs)]
    limited = []
    for output, entry in zip(outputs, ca.vertsplit(y), strict=True):
        rows = row_entries == _find_entry_indices(entry, symbols)[0]
        low = lows[rows & is_constant[0]].max(initial=-np.inf)
        high = highs[rows & is_constant[1]].min(initial=np.inf)
        limited.append(replace(output, low=float(low), high=float(high)) if low < high else output)
    return tuple(limited)


def _find_entry_indices(expression: ca.MX, vector: ca.MX) -> list[int | None]:
    """Return the index in the symbolic `vector` of each entry of `expression`, or None."""
    flat = ca.vec(ca.densify(expression))
    function = ca.Function("entries", [vector], [flat], {"allow_free": True})
    if function.has_free():
        return [None] * flat.numel()
    operations = {function.instruction_id(k) for k in range(function.n_instructions())}
    if operations & {ca.OP_CALL, ca.OP_SOLVE}:  # these may fail or stall at the markers below
        if not flat.is_op(ca.OP_VERTCAT):
            return [None] * flat.numel()
        return [i for part in graph.get_operands(flat) for i in _find_entry_indices(part, vector)]
    # Only an identity map returns a random marker and its negation exactly.
    markers = np.random.default_rng(0).uniform(-1, 1, (2, vector.numel())) * 1e9
    markers[1] = -markers[0]
    indices = {marker: index for index, marker in enumerate(markers[0])}
    first, second = (function(marker).nonzeros() for marker in markers)
    return [indices.get(a) if a == -b else None for a, b in zip(first, second, strict=True)]


def _parse_inputs(inputs: Any, parameters: ca.MX) -> dict[int, Signal]:
    """Return the inputs in declared order, keyed by their index in `parameters`."""
    form = "(parameter, (low, high))"
    signals: dict[int, Signal] = {}
    for name, argument in _require_dict(inputs, "inputs", form).items():
        if not isinstance(argument, tuple | list) or len(argument) not in (2, 3):
            raise InputError(f"the input {name!r} must be {form} with an optional unit")
        indices = _require_parameter_indices(argument[0], parameters, f"the input {name!r}")
        names = _list_entry_names(name, argument[0].shape)
        ranges, unit = _parse_ranges(argument[1], names), str(argument[2]) if argument[2:] else ""
        for index, entry, limits in zip(indices, names, ranges, strict=True):
            if index in signals:
                raise InputError(
                    f"the inputs {signals[index].name!r} and {entry!r} are the same parameter: "
                    "remove one"
                )
            signals[index] = Signal(entry, unit, *limits)
    _require_signal_count(len(signals), "inputs")
    return signals


def _parse_outputs(outputs: Any, opti_symbols: ca.MX) -> tuple[ca.MX, list[Signal]]:
    """Return the outputs as one column expression, and their names and units."""
    columns, signals = [], []
    symbol_hashes = {hash(symbol) for symbol in ca.symvar(opti_symbols)}
    for name, argument in _require_dict(outputs, "outputs", "expression").items():
        is_pair = isinstance(argument, tuple | list) and len(argument) == 2
        expression, unit = argument if is_pair and type(argument[1]) is str else (argument, "")
        if not isinstance(expression, ca.MX) or expression.is_empty() or expression.is_constant():
            raise InputError(
                f"the output {name!r} must be an expression of Opti variables, not {argument!r}"
            )
        if any(hash(symbol) not in symbol_hashes for symbol in ca.symvar(expression)):
            raise InputError(
                f"the output {name!r} uses a symbol that is in neither the cost nor a constraint "
                "of this Opti, so nothing determines it: use it there, or remove the output"
            )
        columns.append(ca.vec(ca.densify(expression)))
        signals += [Signal(entry, unit) for entry in _list_entry_names(name, expression.shape)]
    _require_signal_count(len(signals), "outputs")
    return ca.vertcat(*columns), signals


def _parse_constants(constants: Any, parameters: ca.MX) -> dict[int, tuple[str, float | None]]:
    """Return (name, value or None) of each constant, keyed by its index in `parameters`."""
    entries: dict[int, tuple[str, float | None]] = {}
    for name, argument in _require_dict(constants, "constants", "(parameter, value)", 0).items():
        has_value = isinstance(argument, tuple | list) and len(argument) == 2
        symbol, value = argument if has_value else (argument, None)
        indices = _require_parameter_indices(symbol, parameters, f"the constant {name!r}")
        values, count = np.ravel(np.array(value, object), order="F"), len(indices)
        if len(values) not in (1, count):
            raise InputError(f"the constant {name!r} needs {count} values, not {len(values)}")
        names = _list_entry_names(name, symbol.shape)
        for index, entry, value in zip(indices, names, np.resize(values, count), strict=True):
            label = f"the constant {entry!r}"
            entries[index] = entry, checks.require_number(value, label) if has_value else None
    return entries


def _require_dict(argument: Any, label: str, form: str, min_count: int = 1) -> dict[str, Any]:
    if not isinstance(argument, Mapping) or len(argument) < min_count:
        raise InputError(f'{label} must be a dict such as {{"name": {form}}}')
    return checks.require_named_items(argument, label, (object,), 1_000)


def _require_parameter_indices(symbol: Any, parameters: ca.MX, label: str) -> list[int]:
    indices = _find_entry_indices(symbol, parameters) if isinstance(symbol, ca.MX) else []
    if not indices or None in indices:
        raise InputError(f"{label} must be an `opti.parameter()` of this Opti, or a slice of one")
    return [index for index in indices if index is not None]


def _parse_ranges(argument: Any, names: list[str]) -> list[tuple[float, float]]:
    is_sequence = isinstance(argument, tuple | list) or np.ndim(argument) > 0
    if not is_sequence or not any(isinstance(pair, tuple | list | np.ndarray) for pair in argument):
        argument = [argument] * len(names)
    if len(argument) != len(names):
        raise InputError(
            f"{names[0]!r} needs one range (low, high), or a list of {len(names)} such pairs"
        )
    return [
        checks.require_interval(r, f"the range of {n!r}")
        for r, n in zip(argument, names, strict=True)
    ]


def _require_signal_count(count: int, label: str) -> None:
    if count > MAX_SIGNALS:
        raise InputError(f"there are {count} {label}, and the limit is {MAX_SIGNALS}")


def _collect_python_names(frame: FrameType | None) -> dict[int, str]:
    """Map the hash of each MX expression in the callers of `frame` to its Python name."""
    names: dict[int, str] = {}
    while frame and (frame := frame.f_back):
        for name, value in list(frame.f_locals.items()):
            members = enumerate(value) if type(value) in (list, tuple) else ()
            for label, member in [(name, value), *((f"{name}[{i}]", m) for i, m in members)]:
                if type(member) is ca.MX:
                    names.setdefault(hash(member), label)
    return names


def _list_entry_names(name: str, shape: tuple[int, int]) -> list[str]:
    """Return `name` with the Python index of each entry, in column-major order."""
    rows, columns = shape
    if rows * columns == 1:
        return [name]
    if 1 in shape:
        return [f"{name}[{i}]" for i in range(rows * columns)]
    return [f"{name}[{i},{j}]" for j in range(columns) for i in range(rows)]


def _get_constraint_source(opti: ca.OptiAdvanced, constraint: ca.MX, ordinal: int) -> str | None:
    """Return the text passed to `subject_to`. `ordinal` counts earlier constraints of that line."""
    file, line = _get_source_location(opti.get_meta_con(constraint).extra)
    linecache.checkcache(file)
    sources = _parse_subject_to_calls("".join(linecache.getlines(file))).get(line)
    if not sources:
        return None
    text = sources[ordinal % len(sources)]
    return (
        text if len(text) <= _MAX_SOURCE_LENGTH else f"{text[:_MAX_SOURCE_LENGTH]}... (line {line})"
    )


def _get_source_location(extra: Mapping[str, list[dict[str, str]]]) -> tuple[str, int]:
    """Return the file and line that CasADi recorded for a symbol or a constraint."""
    trace = extra.get("stacktrace") or [{}]
    return trace[0].get("file", ""), int(trace[0].get("line", 0))


@lru_cache(maxsize=4)
def _parse_subject_to_calls(source: str) -> dict[int, list[str]]:
    """Map each line of a `subject_to` call to the source text of its constraints."""
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError:
        return {}
    sources: dict[int, list[str]] = {}
    for node in nodes:
        match node:
            case ast.Call(func=ast.Attribute(attr="subject_to"), args=[argument, *_]):
                parts = argument.elts if isinstance(argument, ast.List | ast.Tuple) else [argument]
                for line in range(node.lineno, (node.end_lineno or node.lineno) + 1):
                    sources.setdefault(line, []).extend(map(ast.unparse, parts))
    return sources


def _disambiguate_names(names: Iterable[str]) -> tuple[str, ...]:
    """Append " #1", " #2" and so on to repeated names."""
    names = list(names)
    totals, seen = Counter(names), Counter[str]()
    result = []
    for name in names:
        seen[name] += 1
        result.append(f"{name} #{seen[name]}" if totals[name] > 1 else name)
    return tuple(result)
