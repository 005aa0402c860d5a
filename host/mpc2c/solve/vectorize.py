"""Translate CasADi expressions to C over the SIMD vectors that `vector.h.j2` defines."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import casadi as ca
from jinja2 import Template

_OPERATORS = {
    ca.OP_ASSIGN: "{0}",
    ca.OP_LIFT: "{0}",
    ca.OP_PRINTME: "{0}",
    ca.OP_ADD: "{0} + {1}",
    ca.OP_SUB: "{0} - {1}",
    ca.OP_MUL: "{0} * {1}",
    ca.OP_DIV: "{0} / {1}",
    ca.OP_NEG: "-{0}",
    ca.OP_SQ: "{0} * {0}",
    ca.OP_TWICE: "{0} + {0}",
    ca.OP_INV: "1 / {0}",
    ca.OP_LT: "TEST({0} < {1})",
    ca.OP_LE: "TEST({0} <= {1})",
    ca.OP_EQ: "TEST({0} == {1})",
    ca.OP_NE: "TEST({0} != {1})",
    ca.OP_NOT: "TEST({0} == 0)",
    ca.OP_AND: "TEST(({0} != 0) & ({1} != 0))",
    ca.OP_OR: "TEST(({0} != 0) | ({1} != 0))",
    ca.OP_IF_ELSE_ZERO: "keep((mask)({0} != 0), {1})",
    ca.OP_FMIN: "minimum({0}, {1})",
    ca.OP_FMAX: "maximum({0}, {1})",
    ca.OP_FABS: "absolute({0})",
    ca.OP_SIGN: "TEST({0} > 0) - TEST({0} < 0)",
}
_POLYNOMIAL_FUNCTIONS = {
    "float": ("sin", "cos", "tan", "exp", "log", "tanh", "floor"),
    "double": ("sin", "cos", "tan", "exp"),
}
_UNARY_FUNCTIONS = (
    *_POLYNOMIAL_FUNCTIONS["float"],
    *("sqrt", "ceil", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "erf"),
    *("log1p", "expm1", "erfinv"),
)
_BINARY_FUNCTIONS = ("atan2", "pow", "fmod", "remainder", "copysign", "hypot")
_OPERATORS |= {
    getattr(ca, f"OP_{f.upper()}"): f"vector_{f}({{0}}, {{0}})" for f in _UNARY_FUNCTIONS
}
_OPERATORS |= {
    getattr(ca, f"OP_{f.upper()}"): f"vector_{f}({{0}}, {{1}})" for f in _BINARY_FUNCTIONS
}
_OPERATORS[ca.OP_CONSTPOW] = _OPERATORS[ca.OP_POW]
_MAX_INTERLEAVED_INSTRUCTIONS = 1_200  # more only adds compilation time
_MAX_SEGMENT_INSTRUCTIONS = 1_500  # register allocation is superlinear in a function's length


def render_vector_header(real: str, lane_count: int, *, ignores_nan: bool) -> str:
    """Return the C definitions that `emit_kernel` uses, for the C type `real`.

    With `ignores_nan`, the minimum or maximum of a number and NaN is the number, as in CasADi.
    Without it, the result is the second argument, which takes fewer instructions.
    """
    suffix, omitted = "f" * (real == "float"), _POLYNOMIAL_FUNCTIONS[real]
    lanewise = {name: f"{name}{suffix}(x[i])" for name in _UNARY_FUNCTIONS if name not in omitted}
    lanewise |= {name: f"{name}{suffix}(x[i], y[i])" for name in _BINARY_FUNCTIONS}
    template = Template(Path(__file__).with_name("vector.h.j2").read_text("utf-8"))
    return template.render(real=real, lanes=lane_count, lanewise=lanewise, ignores_nan=ignores_nan)


def emit_kernel(
    name: str,
    inputs: Mapping[str, ca.SX],
    outputs: Mapping[str, ca.SX],
    shared: tuple[str, ...] = (),
    *,
    is_interleaved: bool = True,
) -> str:
    """Return a C function that evaluates `outputs` for each lane.

    Each argument is an array with one `row` for each entry, except the `shared` inputs, which have
    one `real` for each entry. Independent vectors are interleaved, which hides the latency of the
    long dependency chain in a Runge-Kutta step.
    """
    results = [ca.densify(expression) for expression in outputs.values()]
    function = ca.Function(name, list(inputs.values()), results, {"cse": True})
    instructions = _translate_instructions(function, list(inputs), list(outputs), shared)
    max_copies = is_interleaved * _MAX_INTERLEAVED_INSTRUCTIONS / len(instructions)
    copies = next(n for n in (4, 2, 1) if n == 1 or n <= max_copies)
    parameters = ", ".join(
        f"{'real' if argument in shared else 'row'} *restrict {argument}"
        for argument in (*inputs, *outputs)
    )
    if len(instructions) <= _MAX_SEGMENT_INSTRUCTIONS:
        definitions, body = "", _emit_instructions(instructions, copies)
    else:
        definitions, body = "", f"vector spills[{function.sz_w()}];"
        for index, segment in enumerate(_split_instructions(instructions)):
            definitions += (
                f"static __attribute__((noinline)) void {name}_segment{index}"
                f"({parameters}, vector *restrict spills, int part) "
                f"{{\n{_emit_instructions(segment, copies)}\n}}\n"
            )
            body += f"\n{name}_segment{index}({', '.join([*inputs, *outputs])}, spills, part);"
    loop = f"for (int part = 0; part < PARTS; part += {copies})"
    return f"{definitions}static void {name}({parameters}) {{\n{loop} {{\n{body}\n}}\n}}\n"


class _Instruction(NamedTuple):
    """A C statement, in which @ stands for the index of an interleaved copy."""

    statement: str
    read_registers: Sequence[int] = ()
    written_registers: Sequence[int] = ()


def _translate_instructions(
    function: ca.Function, input_names: list[str], output_names: list[str], shared: tuple[str, ...]
) -> list[_Instruction]:
    instructions = []
    for index in range(function.n_instructions()):
        operation = function.instruction_id(index)
        sources, targets = function.instruction_input(index), function.instruction_output(index)
        if operation == ca.OP_OUTPUT:
            target = f"{output_names[targets[0]]}[{targets[1]}][part + @]"
            instructions.append(_Instruction(f"{target} = v{sources[0]}_@;", sources))
            continue
        if operation == ca.OP_CONST:
            literal = repr(function.instruction_constant(index))
            value = f"broadcast({literal.replace('inf', 'INFINITY').replace('nan', 'NAN')})"
        elif operation == ca.OP_INPUT:
            input_name, sources, entry = input_names[sources[0]], [], sources[1]
            value = f"{input_name}[{entry}]"
            value = f"broadcast({value})" if input_name in shared else f"{value}[part + @]"
        else:
            value = _OPERATORS[operation].format(*(f"v{source}_@" for source in sources))
        instructions.append(_Instruction(f"v{targets[0]}_@ = {value};", sources, targets))
    return instructions


def _split_instructions(instructions: list[_Instruction]) -> list[list[_Instruction]]:
    """Return segments that pass their live registers to each other in the array `spills`."""
    segments, live = [], set[int]()
    for start in reversed(range(0, len(instructions), _MAX_SEGMENT_INSTRUCTIONS)):
        segment = instructions[start : start + _MAX_SEGMENT_INSTRUCTIONS]
        written, undefined = set[int](), set[int]()
        for instruction in segment:
            undefined |= set(instruction.read_registers) - written
            written.update(instruction.written_registers)
        loads = [_Instruction(f"v{r}_@ = spills[{r}];", (), [r]) for r in sorted(undefined)]
        stores = [_Instruction(f"spills[{r}] = v{r}_@;", [r]) for r in sorted(written & live)]
        segments.append(loads + segment + stores)
        live = live - written | undefined
    return segments[::-1]


def _emit_instructions(instructions: list[_Instruction], copies: int) -> str:
    registers = {r for instruction in instructions for r in instruction.written_registers}
    lines = [f"vector v{register}_@;" for register in sorted(registers)]
    lines += [instruction.statement for instruction in instructions]
    return "\n".join(line.replace("@", str(copy)) for line in lines for copy in range(copies))
