"""The C statements of an `IntegerController`'s operations."""

from mpc2c.integer.controller import IntegerController, Operation


def format_operations(
    controller: IntegerController, operations: tuple[Operation, ...], name: str
) -> list[str]:
    """Return the statements of a function of `state`, `in`, `out`, `rejected` and `flags`.

    Operation `i` defines the variable `v{i}`.
    """
    return [
        statement
        for index, operation in enumerate(operations)
        for statement in _format_operation(controller, operation, f"v{index}", name)
    ]


def _format_operation(
    controller: IntegerController, operation: Operation, variable: str, name: str
) -> list[str]:
    constants, operands = operation.constants, [f"v{index}" for index in operation.operands]
    estimate_size = len(controller.network.inputs)

    def format_word(word: int) -> str:
        is_estimate = word < estimate_size
        return (
            f"state->estimate[{word}]" if is_estimate else f"state->memory[{word - estimate_size}]"
        )

    checks = []
    match operation.kind:
        case "input":
            value = f"in[{constants[0]}]"
        case "load":
            value = format_word(constants[0])
        case "sum" | "angle":
            value = _format_sum(operation)
        case "multiply":
            value = f"multiply_q30({', '.join(operands)})"
        case "clamp" | "check":
            value = f"saturate({operands[0]}, {constants[0]}, {constants[1]})"
            if operation.kind == "check":
                checks.append(
                    f"if ({variable} != {operands[0]}) rejected |= {name.upper()}_IMPOSSIBLE;"
                )
        case "lookup":
            value = f"interpolate({name}_table_{constants[0]}, {operands[0]}, {constants[1]})"
        case "select":
            value = f"rejected ? {operands[0]} : {operands[1]}"
        case "result":
            value = f"{operands[0]}[{constants[0]}]"
        case "network":
            return [
                f"int32_t {variable}_in[] = {{{', '.join(operands)}}};",
                f"int32_t {variable}[{name.upper()}_OUTPUTS];",
                f"{'flags |= ' * constants[0]}{name}_eval_q({variable}_in, {variable});",
            ]
        case "store":
            return [f"{format_word(constants[0])} = {operands[0]};"]
        case "output":
            return [f"out[{constants[0]}] = {operands[0]};"]
    return [f"int32_t {variable} = {value};", *checks]


def _format_sum(operation: Operation) -> str:
    """The arithmetic is unsigned, since only the whole sum is proved to fit in int32_t."""
    offset = operation.constants[0]
    text = f"{offset % 2**32}u" if offset >= 0 else f"0u - {-offset}u"
    for operand, shift, multiplier in operation.terms:
        value = f"(v{operand} >> {shift})" if shift else f"v{operand}"
        factor = f" * {abs(multiplier) % 2**32}u" * (abs(multiplier) != 1)
        text += f" {'-' if multiplier < 0 else '+'} (uint32_t){value}{factor}"
    return f"(int32_t)({text.removeprefix('0u + ')})"
