"""The exported library: a header, portable C, each back end's kernel, and build manifests."""

import re
import textwrap
from collections.abc import Iterable

import numpy as np

from mpc2c.codegen import render_template
from mpc2c.codegen.backends import BACKENDS
from mpc2c.codegen.step import format_operations
from mpc2c.errors import InputError
from mpc2c.integer import storage
from mpc2c.integer.bounds import GroupBounds, bound_feature_offset, prove_no_overflow
from mpc2c.integer.controller import IMPOSSIBLE, INTERPOLATION_BITS, IntegerController
from mpc2c.integer.fixed_point import (
    BIAS_INPUT,
    FRACTION_BITS,
    INT32_MAX,
    Q15,
    Q21,
    Q29,
    LookupTable,
    RemainderTable,
    split_halves,
)
from mpc2c.integer.layers import INVERSE_TWO_PI, IntegerFeature, NeuronGroup
from mpc2c.integer.network import NOT_FINITE, OUT_OF_DOMAIN, SATURATED, IntegerNetwork
from mpc2c.signals import Signal

MAX_DRAM_BYTES = 64 * 1024
"""Larger weights and tables stay in flash. The Arduino core and the swing-up's firmware leave about
99 kB of static DRAM, and the telemetry buffers of the largest rig take about 24 kB more."""

type _Context = dict[str, object]


def export(
    integer: IntegerNetwork, name: str = "policy", controller: IntegerController | None = None
) -> dict[str, str]:
    """Return the text of each file by relative path. Every public symbol starts with `name`.

    With the `controller` around that network, the library has the step functions too.
    """
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,39}", name):
        raise InputError(
            f"name={name!r} is not a valid prefix for a C identifier: "
            "use a letter, followed by up to 39 letters, digits or underscores"
        )
    kernel_sources: dict[str, str] = {}
    for build_kernel in BACKENDS.values():
        kernel_sources |= build_kernel(integer, name).render_sources()
    context = _build_context(integer, name, controller) | {
        "source_files": [f"{name}.c", *kernel_sources]
    }
    templates = {
        f"{name}.h": "policy.h",
        f"{name}.c": "policy.c",
        "library.json": "library.json",
        "library.properties": "library.properties",
        "CMakeLists.txt": "CMakeLists.txt",
        "examples/evaluate/evaluate.ino": "example.ino",
    }
    files = {path: render_template(template, **context) for path, template in templates.items()}
    return files | kernel_sources


def render_portable_sources(
    network: IntegerNetwork, controller: IntegerController | None = None
) -> dict[str, str]:
    """Return only `policy.h` and `policy.c`, which suffice for a host build."""
    context = _build_context(network, "policy", controller)
    return {path: render_template(path, **context) for path in ("policy.h", "policy.c")}


def _build_context(
    network: IntegerNetwork, name: str, controller: IntegerController | None
) -> _Context:
    lookup_tables, data_size = (
        storage.list_lookup_tables(network),
        storage.count_data_bytes(network),
    )
    arrays = [storage.pack_weight_rows(group) for group in network.groups]
    arrays += [
        np.zeros(storage.READ_AHEAD, int),
        *(lookup.stored_words for lookup in lookup_tables),
    ]
    step_tables = controller.tables if controller else ()
    arrays += map(np.array, step_tables)
    data_size += 4 * sum(map(len, step_tables))
    return {
        "name": name,
        "NAME": name.upper(),
        "policy_id": (controller or network).policy_id,
        "step": controller and _describe_step(controller, name),
        "step_tables": step_tables,
        "shape": "-".join(map(str, network.sizes)),
        "mac_count": sum(layer.input_count * len(layer) for layer in network.layers),
        "data_bytes": data_size,
        "is_data_in_dram": data_size <= MAX_DRAM_BYTES,
        "checksum": _compute_checksum(value for a in arrays for value in a.ravel().tolist()),
        "inputs": [_describe_input(network, index) for index in range(len(network.inputs))],
        "outputs": [_describe_output(network, index) for index in range(len(network.outputs))],
        "feature_statements": [
            _format_store(_format_feature(feature, network), feature.bits, "v0", str(index))
            for feature, index in zip(network.features, network.feature_offsets, strict=True)
        ],
        "layers": _describe_layers(network, name),
        "lookup_tables": [_describe_lookup_table(lookup) for lookup in lookup_tables],
        "inverse_two_pi": [f"0x{(INVERSE_TWO_PI >> bit) % 2**32:08x}" for bit in range(0, 192, 32)],
        "flags": {
            "not_finite": NOT_FINITE,
            "out_of_domain": OUT_OF_DOMAIN,
            "saturated": SATURATED,
            "impossible": IMPOSSIBLE,
        },
        "bias_input": BIAS_INPUT,
        "fraction_bits": FRACTION_BITS,
        "padding": [0] * storage.READ_AHEAD,
        "format_elements": _format_elements,
    }


def _describe_step(controller: IntegerController, name: str) -> _Context:
    controller.prove_no_overflow()
    return {
        "has_state": controller.has_state,
        "memory_size": controller.state_size - len(controller.network.inputs),
        "inputs": [_describe_input(controller, index) for index in range(len(controller.inputs))],
        "init_statements": format_operations(controller, controller.init_operations, name),
        "step_statements": format_operations(controller, controller.step_operations, name),
        "interpolation_bits": INTERPOLATION_BITS,
    }


def _describe_signal(signal: Signal) -> _Context:
    name, unit = _escape_comment(signal.name), _escape_comment(signal.unit)
    return {"name": name, "unit": unit, "range": f"{signal.low:.7g} to {signal.high:.7g}"}


def _describe_input(network: IntegerNetwork | IntegerController, index: int) -> _Context:
    converter = network.input_converters[index]
    return _describe_signal(network.inputs[index]) | {
        "step": network.integer_inputs[index].step,
        "is_angle": converter.periodic,
        "origin": converter.origin,
        "origin_q": converter.origin_q,
        "limits_q": (converter.low_q, converter.high_q),
        "float_fields": (
            converter.low,
            converter.high,
            converter.origin,
            converter.half_steps_per_unit,
        ),
    }


def _describe_output(network: IntegerNetwork, index: int) -> _Context:
    output, converter = network.integer_outputs[index], network.output_converters[index]
    expression = f"out[{index}]{_format_addend(output.offset)}"
    if (output.low, output.high) != (-INT32_MAX, INT32_MAX):
        expression = f"clamp({expression}, {output.low}, {output.high})"
    limits = converter.low, converter.high
    return _describe_signal(network.outputs[index]) | {
        "step": output.step,
        "expression": expression,
        "origin_q": converter.origin_q,
        "float_fields": (*limits, converter.origin, converter.step, converter.safe_value),
    }


def _describe_layers(network: IntegerNetwork, name: str) -> list[_Context]:
    """In the C, layer `i` reads the array `v{i}`, and writes `v{i + 1}` or `out`."""
    bounds = prove_no_overflow(network)
    layers: list[_Context] = []
    for index, layer in enumerate(network.layers):
        groups = [
            {
                "label": group.label,
                "rows": storage.pack_weight_rows(group).tolist(),
                "statements": _format_neuron(group, bounds[group], index, offset, name),
            }
            for group, offset in zip(layer.groups, layer.group_offsets, strict=True)
        ]
        sizes = {"input_count": layer.input_count, "neuron_count": len(layer)}
        layers.append({**sizes, "is_q29": layer.is_q29, "groups": groups})
    return layers


def _describe_lookup_table(lookup: LookupTable) -> _Context:
    function = f"({lookup.name} - relu)" if isinstance(lookup, RemainderTable) else lookup.name
    return {
        "symbol": lookup.symbol_name,
        "formula": f"{lookup.result_scale << lookup.result_shift} {function}"
        f"({lookup.argument_step:.6g} x)",
        "linear_shift": lookup.linear_shift,
        "is_quadratic": lookup.is_quadratic,
        "segment_count": len(lookup.coefficients),
        "offset_bits": lookup.offset_bits,
        "words": lookup.stored_words.tolist(),
        "repeated_count": lookup.repeated_segment_count,
    }


def _format_feature(feature: IntegerFeature, network: IntegerNetwork) -> str:
    """Return the C expression of a feature, in terms of the clamped inputs `x`."""
    inputs, indices = network.integer_inputs, [index for index, _ in feature.terms]
    if feature.kind == "linear":
        value = " - ".join(f"x[{index}]" for index in indices) + _format_addend(-feature.center)
    else:
        terms = [_format_binary_angle(index, inputs[index].turn_shift) for index in indices]
        terms += [f"{feature.center % 2**32}u"] if feature.center else []
        value = f"(int32_t)({' - '.join(terms)})"
    value = _format_operation(value, ">>", feature.shift)
    if feature.lookup_table:
        return _format_lookup(feature.lookup_table, value)
    low, high = (bound >> feature.shift for bound in bound_feature_offset(feature, inputs))
    if low < feature.low or high > feature.high:
        value = f"clamp({value}, {feature.low}, {feature.high})"
    return _format_operation(value, "*", 1 << feature.left_shift) if feature.left_shift else value


def _format_neuron(
    group: NeuronGroup, bounds: GroupBounds, layer_index: int, offset: int, name: str
) -> list[str]:
    """Return the loop body for neuron `i` of a group whose results start at index `offset`."""
    variant = "q29" if group.is_q29 else "64" if bounds.needs_40_bits else "32"
    call = f"dot_product_{variant}(row, v{layer_index}, {group.weight.shape[1]})"
    shifted_sum = _format_operation(call, ">>", group.shift)
    if variant != "32":
        shifted_sum = f"(int32_t)({shifted_sum})"
    if group.activation == "output":
        return [f"out[i] = {shifted_sum};"]
    index = ("2 * i" if group.bits == Q21 else "i") + _format_addend(offset)
    return [
        f"int32_t sum = {shifted_sum};",
        *_format_activation(group, bounds, name),
        _format_store("sum", group.bits, f"v{layer_index + 1}", index),
    ]


def _format_activation(group: NeuronGroup, bounds: GroupBounds, name: str) -> list[str]:
    """Return the statements that apply the activation to `sum`, in place."""
    if group.remainder_table:
        return _format_smooth_rectifier(group, group.remainder_table, bounds, name)
    low, high = group.limits
    statements = []
    if bounds.checks_saturation:
        condition = f"sum > {high}" + ("" if group.activation == "relu" else f" || sum < {-high}")
        statements.append(f"if ({condition}) flags |= {name.upper()}_SATURATED;")
    if bounds.may_exceed_high:
        statements.append(f"sum = clamp(sum, {low}, {high});")
    elif bounds.may_exceed_low:
        statements.append(f"sum = sum < {low} ? {low} : sum;")
    if group.left_shift:
        statements.append(f"sum *= {1 << group.left_shift};")
    if group.activation == "leaky_relu":
        slope_high, slope_low = (group.slope, 0) if group.bits == Q15 else split_halves(group.slope)
        statements.append(f"sum = apply_leaky_relu(sum, {slope_high}, {slope_low});")
    if group.lookup_table:
        statements.append(f"sum = {_format_lookup(group.lookup_table, 'sum')};")
    return statements


def _format_smooth_rectifier(
    group: NeuronGroup, table: RemainderTable, bounds: GroupBounds, name: str
) -> list[str]:
    (low, high), max_result = group.limits, group.max_result
    needs_clamp = bounds.may_exceed_low or bounds.may_exceed_high
    argument = f"clamp(sum, {low}, {high})" if needs_clamp else "sum"
    argument += f" * {1 << group.left_shift}" if group.left_shift else ""
    remainder = _format_operation(_format_lookup(table, argument), ">>", group.left_shift)
    statements = [f"sum = (sum > 0 ? sum : 0) + ({remainder});"]
    if shift := group.result_shift:
        statements.append(f"sum >>= {shift};" if shift > 0 else f"sum *= {1 << -shift};")
    if bounds.checks_saturation:
        statements.append(f"if (sum > {max_result}) flags |= {name.upper()}_SATURATED;")
        statements.append(f"sum = sum > {max_result} ? {max_result} : sum;")
    return statements


def _format_store(value: str, bits: int, array: str, index: str) -> str:
    if bits == Q21:
        return f"store_q21({array} + {index}, {value});"
    cast = "(int16_t)" if bits != Q29 and value.isidentifier() else ""
    return f"{array}[{index}] = {cast}{value};"


def _format_lookup(lookup: LookupTable, argument: str) -> str:
    return _format_operation(
        f"interpolate_{lookup.symbol_name}_table({argument})", ">>", lookup.result_shift
    )


def _format_binary_angle(index: int, turn_shift: int) -> str:
    return f"((uint32_t)x[{index}] << {turn_shift})" if turn_shift else f"(uint32_t)x[{index}]"


def _format_addend(addend: int) -> str:
    return f" {'-' if addend < 0 else '+'} {abs(addend)}" if addend else ""


def _format_operation(expression: str, operator: str, operand: int) -> str:
    """Apply a binary operator, with parentheses if needed. An `operand` of 0 omits it."""
    if not operand:
        return expression
    is_compound = " " in re.sub(r"\(.*\)", "", expression)
    return f"{f'({expression})' if is_compound else expression} {operator} {operand}"


def _format_elements(elements: Iterable[object]) -> str:
    """Return the indented, wrapped lines of an array initializer."""
    text = " ".join(f"{element}," for element in elements)
    return textwrap.fill(
        text, 100, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False
    )


def _escape_comment(text: str) -> str:
    """Return `text` altered so that it can neither delimit a C comment nor splice lines."""
    printable = "".join(ch if ch.isprintable() and ch not in "\\?" else " " for ch in text)
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)", " ", printable)


def _compute_checksum(values: Iterable[int]) -> int:
    """Return the polynomial hash that `policy_intact` recomputes."""
    checksum = 0
    for value in values:
        checksum = (checksum * 31 + value) % 2**32
    return checksum
