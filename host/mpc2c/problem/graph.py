"""Inspect and rewrite CasADi expression graphs, without changing the values that they compute."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import casadi as ca

from mpc2c.errors import InputError

_MAX_QUOTED_NODES = 12  # a larger argument is shown as "..."
_MAX_DESCRIBED_NODES = 200

# operation: (format of the term, whether its value is discontinuous, smooth form)
_SWITCH = True, "a blend with the weight (1 + tanh((a - b) / eps)) / 2, for a > b"
_ROUNDING = True, "the unrounded value, or sin and cos of an angle"
_NONSMOOTH_OPERATIONS: dict[int, tuple[str, bool, str]] = {
    ca.OP_SIGN: ("sign({0})", True, "tanh({0} / eps)"),
    ca.OP_COPYSIGN: ("copysign({0}, {1})", True, "{0} * tanh({1} / eps)"),
    ca.OP_LT: ("the switch on {0} < {1}", *_SWITCH),
    ca.OP_LE: ("the switch on {0} <= {1}", *_SWITCH),
    ca.OP_FLOOR: ("floor({0})", *_ROUNDING),
    ca.OP_CEIL: ("ceil({0})", *_ROUNDING),
    ca.OP_FMOD: ("fmod({0}, {1})", *_ROUNDING),
    ca.OP_REMAINDER: ("remainder({0}, {1})", *_ROUNDING),
    ca.OP_FABS: ("fabs({0})", False, "sqrt({0}**2 + eps**2)"),
    ca.OP_FMAX: ("fmax({0}, {1})", False, "({0} + {1} + sqrt(({0} - {1})**2 + eps**2)) / 2"),
    ca.OP_FMIN: ("fmin({0}, {1})", False, "({0} + {1} - sqrt(({0} - {1})**2 + eps**2)) / 2"),
    ca.OP_SQRT: ("the norm sqrt({0})", False, "sqrt({0} + eps**2)"),
    ca.OP_HYPOT: ("hypot({0}, {1})", False, "sqrt({0}**2 + {1}**2 + eps**2)"),
}


@dataclass(frozen=True)
class NonsmoothTerm:
    text: str
    """The term and where it is, such as "sign(speed) in dynamics"."""
    is_discontinuous: bool
    smooth_form: str


def find_nodes(function: ca.Function, *operations: int) -> list[ca.SX]:
    """Return the nodes of an SX `function` that apply one of `operations`."""
    count = function.n_instructions()
    indices = [k for k in range(count) if function.instruction_id(k) in operations]
    return ca.vertsplit(function.instructions_sx()[indices]) if indices else []


def get_operands(node: ca.SX) -> list[ca.SX]:
    return [node.dep(i) for i in range(node.n_dep())]


def split_call_arguments(callee: ca.Function, nonzeros: Sequence[ca.SX]) -> list[ca.SX]:
    """Arrange the operands of a call node as the input matrices of `callee`."""
    offsets = [0, *accumulate(callee.nnz_in(i) for i in range(callee.n_in()))]
    columns = ca.vertsplit(ca.vertcat(ca.SX(0, 1), *nonzeros), offsets)
    return [ca.SX(callee.sparsity_in(i), column) for i, column in enumerate(columns)]


def stack_nonzeros(matrices: Iterable[ca.SX]) -> ca.SX:
    return ca.vertcat(ca.SX(0, 1), *(entry for matrix in matrices for entry in matrix.nonzeros()))


def is_integrator(function: ca.Function) -> bool:
    return function.class_name() in (
        "RungeKutta",
        "Collocation",
        "CvodesInterface",
        "IdasInterface",
    )


def make_symbols(function: ca.Function) -> list[ca.SX]:
    """Return an SX symbol for each input of `function`, which may be of any class."""
    return [ca.SX.sym(f"i{i}", function.sparsity_in(i)) for i in range(function.n_in())]


def rewrite_function(
    function: ca.Function,
    apply_operation: Callable[[int, list[ca.SX]], ca.SX] | None = None,
    replacements: dict[int, ca.Function] | None = None,
) -> ca.Function:
    """Rebuild an SX `function`, with `apply_operation(operation, operands)` for each scalar
    operation, and with `replacements` for the called functions, by their hash."""
    symbols, nodes = function.sx_in(), function.instructions_sx()
    inputs = [symbol.nonzeros() for symbol in symbols]
    outputs = [ca.SX.zeros(function.sparsity_out(i)) for i in range(function.n_out())]
    registers: dict[int, ca.SX] = {}
    for k in range(function.n_instructions()):
        operation = function.instruction_id(k)
        sources, targets = function.instruction_input(k), function.instruction_output(k)
        if operation == ca.OP_OUTPUT:
            outputs[targets[0]].nz[targets[1]] = registers[sources[0]]
        elif operation == ca.OP_INPUT:
            registers[targets[0]] = ca.SX(inputs[sources[0]][sources[1]])
        elif operation == ca.OP_CONST:
            registers[targets[0]] = ca.SX(function.instruction_constant(k))
        elif operation == ca.OP_CALL:
            callee = nodes[k].which_function()
            callee = (replacements or {}).get(hash(callee), callee)
            arguments = split_call_arguments(callee, [registers[source] for source in sources])
            results = ca.vertsplit(stack_nonzeros(callee.call(arguments)))
            registers.update(zip(targets, results, strict=True))
        else:
            operands = [registers[source] for source in sources]
            registers[targets[0]] = (apply_operation or _apply_operation)(operation, operands)
    return ca.Function(function.name(), symbols, outputs)


def _apply_operation(operation: int, operands: list[ca.SX]) -> ca.SX:
    return (ca.SX.unary if len(operands) == 1 else ca.SX.binary)(operation, *operands)


def guard_norms(function: ca.Function) -> ca.Function:
    """Give each Euclidean norm in an SX `function` the subgradient 0 at the origin, as `fabs` has.

    CasADi's derivative is NaN there, even where the norm is in an inactive constraint.
    """

    def apply_operation(operation: int, operands: list[ca.SX]) -> ca.SX:
        if not _is_norm(operation, operands):
            return _apply_operation(operation, operands)
        is_zero = ca.logic_all(ca.vertcat(*operands) == 0)
        return (1 - is_zero) * _apply_operation(operation, [operands[0] + is_zero, *operands[1:]])

    nodes = find_nodes(function, ca.OP_SQRT, ca.OP_HYPOT)
    has_norm = any(_is_norm(node.op(), get_operands(node)) for node in nodes)
    return rewrite_function(function, apply_operation) if has_norm else function


def _is_norm(operation: int, operands: list[ca.SX]) -> bool:
    if operation == ca.OP_HYPOT:
        return not any(operand.is_constant() for operand in operands)
    return operation == ca.OP_SQRT and _is_sum_of_squares(operands[0])


def _is_sum_of_squares(expression: ca.SX) -> bool:
    """Return True for a weighted sum of squares with no constant term."""
    terms = [expression]
    while terms:
        term = terms.pop()
        operands = [operand for operand in get_operands(term) if not operand.is_constant()]
        is_scaled = term.op() in (ca.OP_MUL, ca.OP_DIV, ca.OP_TWICE) and len(operands) == 1
        if is_scaled or (term.is_op(ca.OP_ADD) and len(operands) == 2):
            terms += operands
        elif not term.is_op(ca.OP_SQ):
            return False
    return True


def inline_function(function: ca.Function) -> ca.Function:
    """Return `function` as an SX function. Integrators, root finders and tables stay call nodes."""
    symbols = make_symbols(function)
    return ca.Function(function.name(), symbols, _call_inlined(function, symbols))


def copy_function_body(function: ca.Function) -> ca.Function:
    """Return the operations of an SX or MX `function` as an SX function with default options."""
    if function.is_a("SXFunction"):
        return rewrite_function(function)
    symbols = make_symbols(function)
    return ca.Function(function.name(), symbols, _interpret_mx_function(function, symbols))


def _call_inlined(function: ca.Function, arguments: list[ca.SX]) -> list[ca.SX]:
    """Call `function` on SX `arguments`. CasADi cannot if it has an MX `solve` or `inv`."""
    try:
        return function.call(arguments)
    except RuntimeError as error:
        if function.is_a("MXFunction"):
            return _interpret_mx_function(function, arguments)
        if function.class_name() != "Map":
            raise make_unsupported_error(function) from error
    callee = inline_function(function.get_function("f"))
    return callee.map(function.info()["n"]).call(arguments)


def _interpret_mx_function(function: ca.Function, arguments: list[ca.SX]) -> list[ca.SX]:
    inputs = [ca.project(a, function.sparsity_in(i)).nz[:] for i, a in enumerate(arguments)]
    outputs = [ca.SX.zeros(function.sparsity_out(i)) for i in range(function.n_out())]
    registers: dict[int, ca.SX] = {}
    for k in range(function.n_instructions()):
        node, targets = function.instruction_MX(k), function.instruction_output(k)
        if node.is_op(ca.OP_INPUT):
            index, offset = node.info()["ind"], node.info()["offset"]
            entries = ca.vec(inputs[index])[offset : offset + node.nnz(), 0]
            registers[targets[0]] = ca.SX(node.sparsity(), entries)
            continue
        operands = [
            registers[source] if source >= 0 else ca.SX(node.dep(i).sparsity(), 0)
            for i, source in enumerate(function.instruction_input(k))
        ]
        if node.is_op(ca.OP_OUTPUT):
            index, offset = node.info()["ind"], node.info()["offset"]
            outputs[index].nz[offset : offset + operands[0].nnz()] = stack_nonzeros(operands)
        else:
            registers.update(zip(targets, _evaluate_mx_node(function, node, operands), strict=True))
    return outputs


def _evaluate_mx_node(function: ca.Function, node: ca.MX, operands: list[ca.SX]) -> list[ca.SX]:
    if node.is_op(ca.OP_CALL):
        return _call_inlined(node.which_function(), operands)
    if node.is_op(ca.OP_SOLVE):
        rhs, matrix = operands
        solution = ca.solve(matrix.T if node.info()["tr"] else matrix, rhs)
        return [ca.project(solution, node.sparsity())]
    symbols = [ca.MX.sym("operand", operand.sparsity()) for operand in operands]
    try:
        return ca.Function("node", symbols, node.eval_mx(symbols)).call(operands, True)
    except RuntimeError as error:
        raise make_unsupported_error(function) from error


def make_unsupported_error(function: ca.Function, reason: str = "") -> InputError:
    reason = reason or "has no form in scalar operations: write it with CasADi's own operations"
    return InputError(f"the function {function.name()!r} ({function.class_name()}) {reason}")


def find_nonsmooth_terms(
    symbols: ca.SX, expressions: ca.SX, variables: ca.SX, label: str
) -> list[NonsmoothTerm]:
    """List the terms of `expressions` that are not twice differentiable in `variables`.

    `variables` is a part of the vector `symbols`, whose names the terms show. `label` says where.
    """
    function = ca.Function("terms", [symbols], [expressions])
    terms = []
    for node in find_nodes(function, ca.OP_CALL, *_NONSMOOTH_OPERATIONS)[:_MAX_DESCRIBED_NODES]:
        operands = get_operands(node)
        if not ca.depends_on(ca.vertcat(*operands), variables):
            continue
        if not node.is_call():
            if node.op() not in (ca.OP_SQRT, ca.OP_HYPOT) or _is_norm(node.op(), operands):
                text, is_discontinuous, smooth_form = _NONSMOOTH_OPERATIONS[node.op()]
                texts = [str(o) if ca.n_nodes(o) <= _MAX_QUOTED_NODES else "..." for o in operands]
                text = f"{text.format(*texts)} in {label}"
                terms.append(NonsmoothTerm(text, is_discontinuous, smooth_form.format(*texts)))
        elif (callee := node.which_function()).class_name() == "LinearInterpolant":
            text = f"the linear interpolant {callee.name()!r} in {label}"
            terms.append(NonsmoothTerm(text, False, 'a "bspline" interpolant'))
        elif is_integrator(callee):
            x, z, p, u = split_call_arguments(callee, operands)[:4]
            rates = inline_function(callee.oracle())(0, x, z, p, u[:, :1])
            terms += find_nonsmooth_terms(symbols, stack_nonzeros(rates), variables, label)
    return list(dict.fromkeys(terms))
