"""Emitters for the kernel's hidden layers, their activations, and the output layer."""

from abc import ABC, abstractmethod
from itertools import batched

from mpc2c.codegen.backends.lx6.assembly import (
    MAX_LOOP_BYTES,
    AddressGenerator,
    AssemblyEmitter,
    Constant,
    Loop,
    count_code_bytes,
)
from mpc2c.codegen.backends.lx6.operations import (
    BIAS_OPERAND,
    MAX_STORE_OFFSET,
    OUTPUT_POINTER,
    STACK_POINTER,
    Buffer,
    DotProductEmitter,
    ShiftedValue,
    emit_clamp,
    emit_operand,
    emit_shift,
    emit_store,
    emit_table_lookup,
    plan_clamp,
)
from mpc2c.integer.bounds import GroupBounds
from mpc2c.integer.fixed_point import (
    HALF_BITS,
    INT32_MAX,
    INT32_MIN,
    Q15,
    Q29,
    get_column_count,
    split_halves,
)
from mpc2c.integer.layers import IntegerLayer, NeuronGroup
from mpc2c.integer.network import IntegerNetwork

_MIN_UNROLLED_NEURONS = 4
BYTES_PER_SAVED_INSTRUCTION = 32
"""The unrolling trade-off: how much extra code is worth one instruction less per call."""


class LayerEmitter(ABC):
    """Software-pipelines a layer: each neuron's result follows the next one's products.

    The results that do not fit in the buffer `results` stay in registers, as `operands`.
    """

    max_unrolled_bytes = 320
    """A neuron group with more code than this becomes a loop."""
    result_base = STACK_POINTER

    def __init__(
        self,
        asm: AssemblyEmitter,
        layer: IntegerLayer,
        bounds: dict[NeuronGroup, GroupBounds],
        results: Buffer,
    ):
        self.asm, self.layer, self.bounds, self.results = asm, layer, bounds, results
        self.pending_neuron: tuple[NeuronGroup, int] | None = None
        """The group and result index of the neuron whose sum is in `sum_register`."""
        self.sum_register = ""
        self.operands: list[ShiftedValue] = []
        self.group_indices = [
            range(start, start + len(group) * step, step)
            for group, start in zip(layer.groups, layer.group_offsets, strict=True)
            for step in [get_column_count(group.bits)]
        ]
        """The result index of each neuron, by group."""

    def list_constants(self) -> list[Constant]:
        """Return the constants that `emit_result` uses for every neuron."""
        return []

    def count_scratch_registers(self) -> int:
        """Return how many other registers `emit_result` needs."""
        return 1

    def get_initial_sum(self, index: int) -> int | None:
        """Return the constant that replaces the bias product of result `index`, if any."""
        return None

    @abstractmethod
    def emit_result(self, value: ShiftedValue, group: NeuronGroup, index: int) -> None:
        """Convert a neuron's sum to its result, and store or keep that as result `index`."""

    def emit_layer(self, dot_product: DotProductEmitter) -> None:
        asm, groups, results = self.asm, self.layer.groups, self.results
        neuron_bytes = 3 * (sum(map(len, dot_product.partial_sums)) + 4)
        max_unrolled = max(_MIN_UNROLLED_NEURONS, self.max_unrolled_bytes // neuron_bytes)
        stored_counts = [sum(i < results.value_count for i in r) for r in self.group_indices]
        self.has_loop = max(stored_counts) > max_unrolled
        if len(self.layer) > 1:
            self.sum_register = asm.reserve_register()
        with asm.register_scope():
            is_large = results.get_word_offset(results.value_count) > MAX_STORE_OFFSET
            pointer = asm.allocate_register() if self.has_loop or is_large else ""
            self.addresses = AddressGenerator(asm, self.result_base, pointer)
            self.sum_high = asm.allocate_register() if any(map(self._reads_40_bits, groups)) else ""
            self.loop_counter = asm.allocate_register() if self.has_loop else ""
            self._preload_registers(dot_product, len(self.layer) - sum(stored_counts))

            last_index = self.group_indices[-1][-1]
            for group, indices, count in zip(
                groups, self.group_indices, stored_counts, strict=True
            ):
                self._emit_neuron(dot_product, group, indices[0], indices[0] == last_index)
                if self._reads_40_bits(group) and not group.is_q29:
                    asm.emit("ssai", group.shift)
                emitted_count = 1
                if count > max_unrolled:
                    emitted_count += self._emit_neuron_loop(dot_product, group, indices[:count])
                for index in indices[emitted_count:]:
                    self._emit_neuron(dot_product, group, index, index == last_index)
            self._finish_pending_neuron()
        dot_product.release_registers()
        asm.release_registers(*filter(None, [self.sum_register]))

    def _reads_40_bits(self, group: NeuronGroup) -> bool:
        return self.bounds[group].needs_40_bits and group.shift > 0

    def _preload_registers(self, dot_product: DotProductEmitter, operand_count: int) -> None:
        """Load constants and then inputs, leaving the scratch registers and one pointer free."""
        asm, constants = self.asm, self.list_constants()
        scratch_count = max(self.count_scratch_registers(), dot_product.scratch_register_count)
        # The first operand takes `sum_register`, and the last one the register of an input.
        scratch_count += max(operand_count - 2, 0)
        if constants and len(constants) > len(asm.free_registers) - scratch_count - 1:
            scratch_count += 1  # For reloading the constants that get no register.
        for constant in constants[: max(len(asm.free_registers) - scratch_count - 1, 0)]:
            asm.get_constant_register(constant)
        dot_product.preload_inputs(len(asm.free_registers) - scratch_count)

    def _emit_neuron(
        self, dot_product: DotProductEmitter, group: NeuronGroup, index: int, is_last: bool = False
    ) -> None:
        dot_product.emit_sum(self._reads_40_bits(group), self.get_initial_sum(index))
        if is_last:
            dot_product.release_registers()
        self._finish_pending_neuron()
        self.sum_register = self.sum_register or self.asm.reserve_register()
        self.asm.emit("rsr", self.sum_register, "acclo")
        if self._reads_40_bits(group):
            self.asm.emit("rsr", self.sum_high, "acchi")
        self.pending_neuron = group, index

    def _finish_pending_neuron(self) -> None:
        if not self.pending_neuron:
            return
        group, index = self.pending_neuron
        value = ShiftedValue(self.sum_register, group.shift)
        if self._reads_40_bits(group):
            if group.is_q29:  # Each Q29 dot product overwrites the shift amount register.
                self.asm.emit("ssai", group.shift)
            self.asm.emit("src", value.register, self.sum_high, value.register)
            value = ShiftedValue(value.register)
        with self.asm.register_scope():
            self.emit_result(value, group, index)

    def _emit_neuron_loop(
        self, dot_product: DotProductEmitter, group: NeuronGroup, indices: range
    ) -> int:
        """Loop over pairs of neurons from the second on, and return how many neurons it covers."""
        asm, start = self.asm, self.results.get_word_offset(indices[0])
        self.addresses.move_pointer(start)
        # With streamed inputs the last neuron is left out, because it prefetches less.
        pair_count = (len(indices) - 1 - dot_product.is_streaming) // 2
        with asm.capture_loop_body() as body:
            for index in indices[1:3]:
                self._emit_neuron(dot_product, group, index)
            pair_bytes = count_code_bytes(body)
            has_inner_loop = any(isinstance(item, Loop) for item in body)
            max_pairs = 0 if has_inner_loop else (MAX_LOOP_BYTES - 3) // pair_bytes
            unroll_factor = _choose_unroll_factor(pair_count, max_pairs, pair_bytes)
            for index in indices[3 : 2 * unroll_factor + 1]:
                self._emit_neuron(dot_product, group, index)
            stride = self.results.get_word_offset(indices[2 * unroll_factor]) - start
            asm.add_constant(self.addresses.pointer, self.addresses.pointer, stride)
        iteration_count = pair_count // unroll_factor
        asm.load_constant(self.loop_counter, iteration_count)
        asm.emit_loop(Loop(self.loop_counter, iteration_count, body, is_hardware=max_pairs > 0))
        neuron_count = 2 * unroll_factor * iteration_count
        dot_product.skip_neurons(neuron_count - 2 * unroll_factor)
        self.addresses.pointer_offset = start + iteration_count * stride
        self.pending_neuron = group, indices[neuron_count]
        return neuron_count


def _choose_unroll_factor(pair_count: int, max_pairs: int, pair_bytes: int) -> int:
    """Return the pairs per iteration that best trade loop overhead against code size."""

    def compute_cost(unroll_factor: int) -> float:
        iteration_count, remainder = divmod(pair_count, unroll_factor)
        code_bytes = (unroll_factor + remainder) * pair_bytes
        return iteration_count + code_bytes / BYTES_PER_SAVED_INSTRUCTION

    return min(range(1, min(max_pairs, pair_count) + 1), key=compute_cost, default=1)


class HiddenLayerEmitter(LayerEmitter):
    def __init__(
        self,
        asm: AssemblyEmitter,
        layer: IntegerLayer,
        bounds: dict[NeuronGroup, GroupBounds],
        results: Buffer,
        peak_register: str,
        name: str,
    ):
        """`peak_register` tracks the largest checked sum in Q15, so 2^15 or more is saturation."""
        super().__init__(asm, layer, bounds, results)
        self.activations = {
            group: (_SmoothRectifierEmitter if group.remainder_table else _ActivationEmitter)(
                asm, group, bounds[group], peak_register, name
            )
            for group in layer.groups
        }

    def list_constants(self) -> list[Constant]:
        constants = (c for emitter in self.activations.values() for c in emitter.list_constants())
        return list(dict.fromkeys(constants))

    def count_scratch_registers(self) -> int:
        return max(emitter.count_scratch_registers() for emitter in self.activations.values())

    def emit_result(self, value: ShiftedValue, group: NeuronGroup, index: int) -> None:
        result = self.activations[group].emit_activation(value)
        if index < self.results.value_count:
            emit_store(self.addresses, self.results, index, result, group.bits, value.register)
        else:
            self.operands.append(emit_operand(self.asm, result, value.register))
            self.sum_register = ""


class _ActivationEmitter:
    """Applies a group's activation in place, omitting the clamps that its bounds make redundant."""

    def __init__(
        self,
        asm: AssemblyEmitter,
        group: NeuronGroup,
        bounds: GroupBounds,
        peak_register: str,
        name: str,
    ):
        self.asm, self.group, self.peak_register = asm, group, peak_register
        self.checks_saturation = bounds.checks_saturation
        self.table_symbol = f"{name}_{group.lookup_table.symbol_name}" if group.lookup_table else ""
        self.slopes = (group.slope,) if group.bits == Q15 else split_halves(group.slope)
        low, high = group.limits
        needs_clamp = (
            bounds.may_exceed_high
            or bounds.checks_saturation
            or (bounds.may_exceed_low and low != 0)
        )
        self.is_plain_relu = bounds.may_exceed_low and not needs_clamp
        """Whether one `max` with zero, on the unshifted sum, is the only clamp."""
        self.limits = (low, high) if needs_clamp else (None, None)
        self.bias_operand_shifts_to_zero = group.shift >= 16 and not bounds.needs_40_bits
        """Whether that `max` can use `BIAS_OPERAND`, which saves a register."""

    def list_constants(self) -> list[Constant]:
        constants: list[Constant] = []
        if self.is_plain_relu and not self.bias_operand_shifts_to_zero:
            constants.append(0)
        constants += [limit for opcode, limit in plan_clamp(*self.limits) if opcode != "clamps"]
        if self.table_symbol:
            constants.append(self.table_symbol)
        if self.group.activation == "leaky_relu":
            constants += self.slopes
        return constants

    def count_scratch_registers(self) -> int:
        group = self.group
        if group.lookup_table or group.activation == "leaky_relu":
            return 1 if group.bits == Q15 else 3
        return int(group.bits > Q15 or (self.checks_saturation and group.activation != "relu"))

    def emit_activation(self, value: ShiftedValue) -> ShiftedValue:
        asm, group, register = self.asm, self.group, value.register
        if self.is_plain_relu and self.bias_operand_shifts_to_zero:
            asm.emit("max", register, register, BIAS_OPERAND)
        elif self.is_plain_relu:
            emit_clamp(asm, register, register, 0, None)
        if self.limits != (None, None) or group.left_shift or group.activation == "leaky_relu":
            value = ShiftedValue(emit_shift(asm, value, register))
            if self.checks_saturation:
                self._emit_saturation_check(register, is_signed=group.activation != "relu")
            emit_clamp(asm, register, register, *self.limits)
        if group.left_shift:
            asm.emit("slli", register, register, group.left_shift)
        if group.activation == "leaky_relu":
            self._emit_leaky_relu(register)
        if group.lookup_table:
            if (
                value.shift + group.lookup_table.argument_bits > 31
            ):  # The segment index would extend past bit 31.
                value = ShiftedValue(emit_shift(asm, value, register))
            value = emit_table_lookup(asm, group.lookup_table, self.table_symbol, value, register)
        return value

    def _emit_saturation_check(self, register: str, is_signed: bool) -> None:
        asm = self.asm
        with asm.register_scope():
            magnitude = ShiftedValue(register, self.group.bits - Q15)
            scratch = asm.allocate_register() if magnitude.shift or is_signed else register
            if is_signed:
                asm.emit("abs", scratch, register)
                magnitude = ShiftedValue(scratch, magnitude.shift)
            shifted = emit_shift(asm, magnitude, scratch)
            asm.emit("max", self.peak_register, self.peak_register, shifted)

    def _emit_leaky_relu(self, register: str) -> None:
        """Compute `max(sum, slope * sum)`. In Q21 and Q29, both factors are split into halves."""
        asm = self.asm

        def emit_multiply(target: str, source: str, factor: int) -> None:
            with asm.register_scope():
                asm.emit("mul16s", target, source, asm.get_constant_register(factor))

        with asm.register_scope():
            product = asm.allocate_register()
            if self.group.bits == Q15:
                emit_multiply(product, register, self.group.slope)
                asm.emit("srai", product, product, HALF_BITS)
            else:
                high, cross_product = asm.allocate_register(), asm.allocate_register()
                asm.emit("srai", high, register, HALF_BITS)
                asm.emit("extui", product, register, 0, HALF_BITS)
                emit_multiply(cross_product, high, self.slopes[-1])
                emit_multiply(product, product, self.slopes[0])
                emit_multiply(high, high, self.slopes[0])
                asm.emit("add", product, product, cross_product)
                asm.emit("srai", product, product, HALF_BITS)
                asm.emit("add", product, product, high)
            asm.emit("max", register, register, product)


class _SmoothRectifierEmitter(_ActivationEmitter):
    """Adds the tabulated remainder to a ReLU, as `NeuronGroup.add_remainders` specifies."""

    def __init__(
        self,
        asm: AssemblyEmitter,
        group: NeuronGroup,
        bounds: GroupBounds,
        peak_register: str,
        name: str,
    ):
        super().__init__(asm, group, bounds, peak_register, name)
        needs_clamp = bounds.may_exceed_low or bounds.may_exceed_high
        self.limits = group.limits if needs_clamp else (None, None)
        # No result is below the format's range, but with both limits the clamp may be `clamps`.
        min_result = -group.max_result - 1 if group.bits < Q29 else None
        self.result_limits = (
            (min_result, group.max_result) if self.checks_saturation else (None, None)
        )

    def list_constants(self) -> list[Constant]:
        steps = [*plan_clamp(*self.limits), *plan_clamp(*self.result_limits)]
        return [0, self.table_symbol, *(limit for opcode, limit in steps if opcode != "clamps")]

    def count_scratch_registers(self) -> int:
        return 1 + super().count_scratch_registers()

    def emit_activation(self, value: ShiftedValue) -> ShiftedValue:
        asm, group, table = self.asm, self.group, self.group.remainder_table
        assert table
        register = emit_shift(asm, value, value.register)
        with asm.register_scope():
            scratch = asm.allocate_register()
            argument = emit_clamp(asm, scratch, register, *self.limits)
            if group.left_shift:
                asm.emit("slli", scratch, argument, group.left_shift)
                argument = scratch
            remainder = emit_table_lookup(
                asm, table, self.table_symbol, ShiftedValue(argument), scratch
            )
            emit_clamp(asm, register, register, 0, None)
            asm.emit("srai", scratch, scratch, min(remainder.shift + group.left_shift, 31))
            asm.emit("add", register, register, scratch)
        if group.result_shift < 0:
            asm.emit("slli", register, register, -group.result_shift)
        value = ShiftedValue(register, max(group.result_shift, 0))
        if not self.checks_saturation:
            return value
        self._emit_saturation_check(emit_shift(asm, value, register), is_signed=False)
        return ShiftedValue(emit_clamp(asm, register, register, *self.result_limits))


class OutputLayerEmitter(LayerEmitter):
    """Adds each output's offset, clamps it to its limits, and stores it in the caller's array."""

    max_unrolled_bytes = 2048
    result_base = OUTPUT_POINTER

    def __init__(
        self, asm: AssemblyEmitter, network: IntegerNetwork, bounds: dict[NeuronGroup, GroupBounds]
    ):
        self.outputs, self.sum_bounds = (
            network.integer_outputs,
            bounds[network.groups[-1]].shifted_sums,
        )
        super().__init__(asm, network.layers[-1], bounds, Buffer(0, len(self.outputs), is_q29=True))
        self.initial_sums = _list_initial_sums(network, bounds[network.groups[-1]])

    def get_initial_sum(self, index: int) -> int | None:
        return None if self.has_loop else self.initial_sums[index]

    @property
    def needs_bias_operand(self) -> bool:
        return None in self.initial_sums or len(self.outputs) > _MIN_UNROLLED_NEURONS

    def emit_layer(self, dot_product: DotProductEmitter) -> None:
        super().emit_layer(dot_product)
        if not self.has_loop:
            return
        # Each output has its own offset and limits, so a loop needs a second, unrolled pass.
        asm, output_indices = self.asm, range(len(self.outputs))
        with asm.register_scope():
            addresses = AddressGenerator(asm, OUTPUT_POINTER, asm.allocate_register())
            for indices in batched(output_indices, 4, strict=False):
                with asm.register_scope():
                    registers = {index: asm.allocate_register() for index in indices}
                    for index, register in registers.items():
                        operands = addresses.get_operands(4 * index)
                        asm.emit("l32i", register, *operands, depends_on_stores=True)
                    for index, register in registers.items():
                        self._offset_and_clamp(register, index)
                        asm.emit("s32i", register, *addresses.get_operands(4 * index))

    def emit_result(self, value: ShiftedValue, group: NeuronGroup, index: int) -> None:
        register = emit_shift(self.asm, value, value.register)
        if not self.has_loop:
            self._offset_and_clamp(register, index)
        self.asm.emit("s32i", register, *self.addresses.get_operands(4 * index))

    def _offset_and_clamp(self, register: str, index: int) -> None:
        output = self.outputs[index]
        lowest, highest = (int(bound[index]) + output.offset for bound in self.sum_bounds)
        if self.get_initial_sum(index) is None:
            self.asm.add_constant(register, register, output.offset)
        low = output.low if lowest < output.low else None
        high = output.high if highest > output.high else None
        emit_clamp(self.asm, register, register, low, high)


def _list_initial_sums(network: IntegerNetwork, bounds: GroupBounds) -> list[int | None]:
    """Return each output's bias and offset as one constant, where the sum then fits in 32 bits."""
    group = network.groups[-1]
    initial_sums: list[int | None] = []
    for index, output in enumerate(network.integer_outputs):
        constant = int(group.bias[index]) + (output.offset << group.shift)
        extremes = [
            int(bound[index]) + output.offset << group.shift for bound in bounds.shifted_sums
        ]
        fits = all(INT32_MIN <= value <= INT32_MAX for value in (constant, *extremes))
        is_exact = fits and not group.is_q29 and not bounds.needs_40_bits
        initial_sums.append(constant if is_exact and output.offset else None)
    return initial_sums
