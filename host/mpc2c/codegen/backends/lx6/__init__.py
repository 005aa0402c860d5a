"""The ESP32's back end: all of `policy_eval_q` in Xtensa LX6 assembly. See docs/kernel.md."""

import math
from dataclasses import dataclass, replace
from functools import cache
from itertools import takewhile

from mpc2c.codegen import render_template
from mpc2c.codegen.backends.lx6.assembly import (
    AssemblyEmitter,
    Code,
    Constant,
    Instruction,
    OutOfRegistersError,
    align_loops,
    contains_hardware_loop,
    count_code_bytes,
    count_instructions,
    format_assembly,
    schedule_instructions,
    simulate_pipeline,
)
from mpc2c.codegen.backends.lx6.features import FeatureEmitter
from mpc2c.codegen.backends.lx6.layers import (
    BYTES_PER_SAVED_INSTRUCTION,
    HiddenLayerEmitter,
    OutputLayerEmitter,
)
from mpc2c.codegen.backends.lx6.operations import (
    ALLOCATABLE_REGISTERS,
    BIAS_OPERAND,
    DOMAIN_VIOLATION,
    RETURN_VALUE,
    STACK_POINTER,
    WEIGHT_POINTER,
    Buffer,
    DotProductEmitter,
    WeightStream,
)
from mpc2c.errors import InputError
from mpc2c.integer.bounds import GroupBounds, prove_no_overflow
from mpc2c.integer.fixed_point import BIAS_INPUT, Q15
from mpc2c.integer.layers import NeuronGroup
from mpc2c.integer.network import OUT_OF_DOMAIN, SATURATED, IntegerNetwork

MAX_IRAM_BYTES = 48 * 1024
"""The kernel's size limit. The Arduino core and the firmware leave about 78 kB of IRAM."""

_MAX_SEARCHED_INSTRUCTIONS = 500
"""Above this count, operands in registers would save too little to repay the search."""

_SAVE_AREA_BYTES = 16
"""The top of a stack frame, to which a register window overflow spills registers."""


@dataclass
class Lx6Kernel:
    """Has no data-dependent branch, so every call executes the same instructions."""

    name: str
    layer_sizes: tuple[int, ...]
    code: Code
    literals: dict[Constant, str]
    """The literal pool: each 32-bit constant, and its label."""
    code_bytes: int
    stack_bytes: int

    def count_instructions_and_cycles(self) -> tuple[int, int]:
        pipeline = simulate_pipeline(self.code)
        return pipeline.instruction_count, pipeline.cycle_count

    def render_sources(self) -> dict[str, str]:
        source = render_template(
            "policy_lx6.S",
            name=self.name,
            NAME=self.name.upper(),
            shape="-".join(map(str, self.layer_sizes)),
            instruction_count=self.count_instructions_and_cycles()[0],
            code_bytes=self.code_bytes,
            stack_bytes=self.stack_bytes,
            has_hardware_loop=contains_hardware_loop(self.code),
            literals=self.literals,
            lines=format_assembly(self.code),
        )
        return {f"{self.name}_lx6.S": source}


@dataclass(frozen=True)
class RegisterPlan:
    """Which values pass from one stage to the next in registers, and not through the stack."""

    operand_counts: tuple[int, ...]
    """For each layer, how many of its last inputs do."""
    moved_feature_count: int = 0
    """How many features then move to m2 and m3, which frees their registers for the results."""


def build_kernel(network: IntegerNetwork, name: str) -> Lx6Kernel:
    """Emit the kernel with the best register plan, then schedule and align the instructions."""
    plan, asm = _search_register_plans(network, name)
    buffers = _allocate_buffers(network, plan)
    buffer_bytes = max(buffer.offset + 4 * buffer.word_count for buffer in buffers)
    frame_bytes = -(-buffer_bytes // 16) * 16 + _SAVE_AREA_BYTES
    entry = Instruction("entry", (STACK_POINTER, frame_bytes))
    code = align_loops([entry, *schedule_instructions(asm.code), Instruction("retw")])
    code_bytes = count_code_bytes(code) + 4 * len(asm.literals)
    return Lx6Kernel(name, network.sizes, code, asm.literals, code_bytes, frame_bytes)


def _search_register_plans(
    network: IntegerNetwork, name: str
) -> tuple[RegisterPlan, AssemblyEmitter]:
    """Return the cheapest plan that a greedy search finds, and its code.

    For each location of the features, it fills the registers from the last layer to the first.
    """
    bounds, no_operands = prove_no_overflow(network), (0,) * len(network.layers)
    stack_plan = RegisterPlan(no_operands)
    kernels = {stack_plan: _emit_kernel(network, name, bounds, stack_plan)}
    stack_code = kernels[stack_plan].code
    if count_instructions(stack_code) > _MAX_SEARCHED_INSTRUCTIONS:
        return stack_plan, kernels[stack_plan]

    @cache
    def compute_cost(plan: RegisterPlan) -> float:
        try:
            kernels[plan] = kernels.get(plan) or _emit_kernel(network, name, bounds, plan)
        except OutOfRegistersError:
            return math.inf
        code = kernels[plan].code
        return count_instructions(code) + count_code_bytes(code) / BYTES_PER_SAVED_INSTRUCTION

    feature_count, *max_counts = _count_trailing_q15_inputs(network)
    plans = [stack_plan, RegisterPlan((feature_count, *no_operands[1:]))]
    if max_counts and feature_count == network.layers[0].input_count:
        plans += [replace(plans[1], moved_feature_count=n) for n in (1, 2)[:feature_count]]
    for plan in plans:
        for index, max_count in reversed(list(enumerate(max_counts, 1))):
            counts, previous_cost = list(plan.operand_counts), math.inf
            for counts[index] in range(min(max_count, len(ALLOCATABLE_REGISTERS) - 1), 0, -1):
                candidate = replace(plan, operand_counts=tuple(counts))
                if compute_cost(candidate) > previous_cost:
                    break
                previous_cost = compute_cost(candidate)
                plan = min(plan, candidate, key=compute_cost)
        compute_cost(plan)
    best = min(kernels, key=compute_cost)
    return best, kernels[best]


def _count_trailing_q15_inputs(network: IntegerNetwork) -> list[int]:
    """Return, for each layer, how many of its last inputs are Q15, and so fit in one operand."""
    formats = [[feature.bits for feature in network.features]]
    for layer in network.layers[:-1]:
        formats.append([group.bits for group in layer.groups for _ in range(len(group))])
    return [len(list(takewhile(lambda bits: bits == Q15, reversed(row)))) for row in formats]


def _emit_kernel(
    network: IntegerNetwork, name: str, bounds: dict[NeuronGroup, GroupBounds], plan: RegisterPlan
) -> AssemblyEmitter:
    """Emit the features, the layers and the flags."""
    asm, buffers = AssemblyEmitter([*ALLOCATABLE_REGISTERS]), _allocate_buffers(network, plan)
    asm.next_comment = "Inputs and features"
    features = FeatureEmitter(asm, network, name)
    if plan.operand_counts[0]:  # So that no feature stays in it.
        asm.reserve_register(BIAS_OPERAND)
    operands = features.emit_features(buffers[0])
    if not operands:
        asm.reserve_register(BIAS_OPERAND)
    for index, operand in enumerate(operands[: plan.moved_feature_count]):
        operands[index] = replace(operand, register=f"m{2 + index}")
        asm.emit("wsr", operand.register, operands[index].register)
        asm.release_registers(operand.register)

    output_emitter = OutputLayerEmitter(asm, network, bounds)
    asm.load_constant(WEIGHT_POINTER, f"{name}_weights - 4")
    if len(network.layers) > 1 or output_emitter.needs_bias_operand:
        asm.load_constant(BIAS_OPERAND, -BIAS_INPUT)
    asm.emit("ldinc", "m0", WEIGHT_POINTER)
    asm.emit("ldinc", "m1", WEIGHT_POINTER)
    peak_register = ""
    if any(group_bounds.checks_saturation for group_bounds in bounds.values()):
        peak_register = asm.allocate_register()
        asm.emit("movi", peak_register, 0)
    weights = WeightStream()
    for index, layer in enumerate(network.layers):
        labels = ", then ".join(group.label for group in layer.groups)
        asm.next_comment = f"Layer {index + 1}: {len(layer)} x {layer.input_count}, {labels}"
        dot_product = DotProductEmitter(asm, layer, buffers[index], operands, weights)
        if layer is network.layers[-1]:
            if not output_emitter.needs_bias_operand:
                asm.release_registers(BIAS_OPERAND)
            output_emitter.emit_layer(dot_product)
        else:
            emitter = HiddenLayerEmitter(
                asm, layer, bounds, buffers[index + 1], peak_register, name
            )
            emitter.emit_layer(dot_product)
            operands = emitter.operands
        # Checked after each layer and before scheduling, which takes most of the time.
        if count_code_bytes(asm.code) + 4 * len(asm.literals) > MAX_IRAM_BYTES:
            raise InputError(
                f"the network is too large for the ESP32: its code exceeds "
                f"{MAX_IRAM_BYTES // 1024} kB of IRAM at layer {index + 1} of "
                f"{len(network.layers)}. Use fewer layers, inputs or outputs"
            )
    _emit_flags(asm, bool(features.checked_inputs), peak_register)
    return asm


def _allocate_buffers(network: IntegerNetwork, plan: RegisterPlan) -> list[Buffer]:
    """Return each layer's input buffer. Consecutive layers alternate between two stack regions."""
    buffers = [
        Buffer(0, layer.input_count - operand_count, layer.is_q29)
        for layer, operand_count in zip(network.layers, plan.operand_counts, strict=True)
    ]
    odd_offset = 4 * max(buffer.word_count for buffer in buffers[::2])
    return [Buffer(i % 2 * odd_offset, b.value_count, b.is_q29) for i, b in enumerate(buffers)]


def _emit_flags(asm: AssemblyEmitter, checks_domain: bool, peak_register: str) -> None:
    asm.emit("movi", RETURN_VALUE, OUT_OF_DOMAIN * checks_domain)
    if checks_domain:
        asm.emit("moveqz", RETURN_VALUE, DOMAIN_VIOLATION, DOMAIN_VIOLATION)
    if peak_register:
        scratch = DOMAIN_VIOLATION
        asm.emit("srai", peak_register, peak_register, Q15)
        asm.emit("addi", scratch, RETURN_VALUE, SATURATED)
        asm.emit("movnez", RETURN_VALUE, scratch, peak_register)
