"""Translate the model's CasADi expressions to integer operations."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import casadi as ca
import numpy as np

from mpc2c.errors import InputError
from mpc2c.integer.builder import Affine, ProgramBuilder
from mpc2c.signals import Array

_TABULATED_NAMES = (
    *("sqrt", "exp", "log", "log1p", "expm1", "erf", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "inv", "pow", "constpow"),
)
_DIRECT_NAMES = (
    *("const", "input", "output", "assign", "add", "sub", "neg", "twice", "mul", "sq", "div"),
    *("fabs", "fmin", "fmax", "sin", "cos"),
)
_NAMES = {getattr(ca, name): name[3:].lower() for name in dir(ca) if name.startswith("OP_")}
_TABLE_MARGIN = 0.1  # of the argument's sampled range, added at each end


class _Node(NamedTuple):
    quantity: Affine
    samples: ca.DM


def require_supported(function: ca.Function) -> None:
    """Raise unless each operation of `function` has an integer form."""
    for index in range(function.n_instructions()):
        if (name := _NAMES[function.instruction_id(index)]) not in _DIRECT_NAMES + _TABULATED_NAMES:
            raise InputError(
                f"the estimator has no integer form for the operation {name!r} in the dynamics or "
                "a measurement: use arithmetic, fmin, fmax, fabs and smooth functions of one "
                "argument"
            )


def translate_function(
    builder: ProgramBuilder, function: ca.Function, arguments: Sequence[Affine], samples: Array
) -> list[Affine]:
    """Return the entries of all outputs. `arguments` has those of all inputs.

    `samples` are typical arguments, as (count, arguments), which set the range of each table.
    """
    symbols = function.sx_in()
    results = ca.densify(ca.vertcat(*function.call(symbols)))
    function = ca.Function("flat", [ca.vertcat(*symbols)], [results], {"cse": True})
    require_supported(function)
    registers, outputs = dict[int, _Node](), dict[int, Affine]()
    for index in range(function.n_instructions()):
        code = function.instruction_id(index)
        sources, targets = function.instruction_input(index), function.instruction_output(index)
        if code == ca.OP_OUTPUT:
            outputs[targets[1]] = registers[sources[0]].quantity
        elif code == ca.OP_INPUT:
            registers[targets[0]] = _Node(arguments[sources[1]], ca.DM(samples[:, sources[1]]))
        elif code == ca.OP_CONST:
            constant = function.instruction_constant(index)
            registers[targets[0]] = _Node(Affine(constant), ca.DM(constant))
        else:
            operands = [registers[source] for source in sources]
            values = _apply(code, *(operand.samples for operand in operands))
            registers[targets[0]] = _Node(_translate(builder, code, operands), values)
    return [outputs[row] for row in range(results.numel())]


def _apply(code: int, *operands: ca.DM | Array | float) -> ca.DM:
    apply = ca.DM.unary if len(operands) == 1 else ca.DM.binary
    return apply(code, *map(ca.DM, operands))


def _translate(builder: ProgramBuilder, code: int, operands: list[_Node]) -> Affine:
    a, b = operands[0].quantity, operands[-1].quantity
    if not a.coefficients and not b.coefficients:
        return Affine(float(_apply(code, *(operand.quantity.constant for operand in operands))))
    match name := _NAMES[code]:
        case "assign" | "neg" | "twice":
            return a * {"assign": 1, "neg": -1, "twice": 2}[name]
        case "add":
            return a + b
        case "sub":
            return a - b
        case "mul" | "sq":
            return builder.multiply(a, b)
        case "div":
            return builder.multiply(a, _translate(builder, ca.OP_INV, operands[1:]))
        case "fabs":
            return builder.rectify(a) * 2 - a
        case "fmin":
            return a - builder.rectify(a - b)
        case "fmax":
            return b + builder.rectify(a - b)
        case "sin" | "cos":
            return builder.compute_sine(a + Affine(np.pi / 2 * (name == "cos")))
    variables = [operand for operand in operands if operand.quantity.coefficients]
    if len(variables) > 1:
        raise InputError("the estimator has no integer form for a ** b: write exp(b * log(a))")

    def evaluate(values: Array) -> Array:
        arguments = (values if o is variables[0] else o.quantity.constant for o in operands)
        return np.ravel(_apply(code, *arguments).full())

    low, high = _choose_table_range(evaluate, variables[0].samples.full().ravel())
    try:
        return builder.apply_function(evaluate, variables[0].quantity, low, high)
    except ArithmeticError:
        raise InputError(
            f"the estimator cannot tabulate {name!r} for arguments from {low:.3g} to {high:.3g}, "
            "which hold a singularity: narrow `region`, or bound the argument with fmax"
        ) from None


def _choose_table_range(function: Callable[[Array], Array], samples: Array) -> tuple[float, float]:
    """Cover the samples at which `function` is finite, with a margin unless it grows steeply."""
    values = abs(function(samples))
    samples, max_value = samples[np.isfinite(values)], values[np.isfinite(values)].max()
    low, high = samples.min(), samples.max()
    margin = np.linspace(0, _TABLE_MARGIN * (high - low) or 1e-6 * abs(high) or 1e-6, 64)
    low -= margin[-1] * (abs(function(low - margin)) <= 2 * max_value).all()
    high += margin[-1] * (abs(function(high + margin)) <= 2 * max_value).all()
    return float(low), float(high)
