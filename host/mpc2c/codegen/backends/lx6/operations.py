"""The kernel's fixed registers and basic operations: clamp, table lookup, store and dot product."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from mpc2c.codegen.backends.lx6.assembly import AddressGenerator, AssemblyEmitter, Loop
from mpc2c.integer.fixed_point import FRACTION_BITS, HALF_BITS, Q15, Q21, LookupTable
from mpc2c.integer.layers import IntegerLayer

STACK_POINTER = "a1"
INPUT_POINTER = WEIGHT_POINTER = RETURN_VALUE = "a2"
"""Three successive uses of one register."""
OUTPUT_POINTER = "a3"
DOMAIN_VIOLATION = "a4"
"""Nonzero after the features if any input was clamped."""
BIAS_OPERAND = "a6"
"""Holds 0x8000, whose low half is `BIAS_INPUT`."""

ALLOCATABLE_REGISTERS = tuple(f"a{number}" for number in range(5, 16))

MAX_STORE_OFFSET = 508
"""The offset, in bytes, of the last word that the immediate of `s16i` can address."""
_MAX_UNROLLED_PRODUCTS = 80
_MAX_LOAD_OFFSET = 1020
"""The largest immediate of `l32i`, in bytes."""


@dataclass(frozen=True)
class ShiftedValue:
    """The value `register >> shift`. The shift is deferred, since its consumer often absorbs it."""

    register: str
    shift: int = 0


@dataclass(frozen=True)
class Buffer:
    """A layer's inputs or results in memory. Offsets are in bytes from the base register.

    A 32-bit word holds one Q29 value, or two 16-bit values with the first in the high half.
    """

    offset: int
    value_count: int
    is_q29: bool

    @property
    def word_count(self) -> int:
        return self.value_count if self.is_q29 else (self.value_count + 1) // 2

    def get_word_offset(self, index: int) -> int:
        return self.offset + 4 * (index if self.is_q29 else index // 2)

    def get_halfword_offset(self, index: int) -> int:
        return self.get_word_offset(index) + (0 if index % 2 else 2)


def emit_shift(asm: AssemblyEmitter, value: ShiftedValue, target: str) -> str:
    """Apply the deferred shift, if there is one, and return the register of the result."""
    if not value.shift:
        return value.register
    asm.emit("srai", target, value.register, value.shift)
    return target


def emit_operand(asm: AssemblyEmitter, value: ShiftedValue, target: str) -> ShiftedValue:
    """Put a Q15 value in either half of `target`, from where a multiply reads it."""
    if value.register == target and value.shift in (0, 16):
        return value
    asm.emit("srai", target, value.register, value.shift)
    return ShiftedValue(target)


def plan_clamp(low: int | None, high: int | None) -> list[tuple[str, int]]:
    """Return the opcode and operand of each instruction of a clamp. A limit of None is omitted.

    The operand of `max` and `min` is the limit. `clamps` takes `bits`, for [-2^bits, 2^bits).
    """
    steps = [(op, limit) for op, limit in (("max", low), ("min", high)) if limit is not None]
    for bits in range(7, 23):
        lowest, highest = -(1 << bits), (1 << bits) - 1
        remaining = [step for step in steps if step not in (("max", lowest), ("min", highest))]
        is_inside = all(lowest < limit < highest for _, limit in remaining)
        if len(remaining) < len(steps) == 2 and is_inside:
            return [*remaining, ("clamps", bits)]
    return steps


def emit_clamp(
    asm: AssemblyEmitter, target: str, source: str, low: int | None, high: int | None
) -> str:
    """Return the register of the result: `target`, or `source` if both limits are None."""
    for opcode, constant in plan_clamp(low, high):
        with asm.register_scope():
            operand = constant if opcode == "clamps" else asm.get_constant_register(constant)
            asm.emit(opcode, target, source, operand)
        source = target
    return source


def emit_segment_address(
    asm: AssemblyEmitter, lookup: LookupTable, symbol: str, argument: ShiftedValue
) -> str:
    """Allocate a register, and compute in it the address of the argument's table segment."""
    segment, index_position = asm.allocate_register(), argument.shift + lookup.offset_bits
    asm.emit("extui", segment, argument.register, index_position, lookup.index_bits)
    with asm.register_scope():
        table_address = asm.get_constant_register(symbol)
        asm.emit("addx8" if lookup.is_quadratic else "addx4", segment, segment, table_address)
    return segment


def emit_linear_interpolation(
    asm: AssemblyEmitter, lookup: LookupTable, segment: str, offset: str, target: str
) -> ShiftedValue:
    """Evaluate the linear segment in the register `segment`, at the register `offset`."""
    asm.emit("mul16s", target, offset, segment)
    asm.emit("add", target, target, segment)
    return ShiftedValue(target, lookup.linear_shift)


def emit_table_lookup(
    asm: AssemblyEmitter, lookup: LookupTable, symbol: str, argument: ShiftedValue, target: str
) -> ShiftedValue:
    """Interpolate the table at `symbol`. `target` may be the argument's register."""
    with asm.register_scope():
        segment = emit_segment_address(asm, lookup, symbol, argument)
        if not lookup.is_quadratic:
            asm.emit("l32i", segment, segment, 0)
            asm.emit("extui", target, argument.register, argument.shift, lookup.offset_bits)
            return emit_linear_interpolation(asm, lookup, segment, target, target)
        coefficient, square = asm.allocate_register(), asm.allocate_register()
        asm.emit("l16si", coefficient, segment, 4)
        asm.emit("extui", target, argument.register, argument.shift, lookup.offset_bits)
        asm.emit("addmi", target, target, -32768)
        asm.emit("mul16s", square, target, target)
        asm.emit("mul16s", target, target, coefficient)
        asm.emit("l16si", coefficient, segment, 6)
        asm.emit("l32i", segment, segment, 0)
        asm.emit("srai", square, square, 15)
        asm.emit("mull", square, square, coefficient)
        asm.emit("add", target, target, square)
        asm.emit("srai", target, target, 8)
        asm.emit("add", target, target, segment)
        return ShiftedValue(target, lookup.result_shift)


def emit_store(
    addresses: AddressGenerator,
    buffer: Buffer,
    index: int,
    value: ShiftedValue,
    bits: int,
    scratch: str,
) -> None:
    """Store `value` in the format `bits`. Indices must increase; `scratch` may hold `value`."""
    asm = addresses.asm

    def store_halfword(half: ShiftedValue, offset: int) -> None:
        if half.shift == 16 and offset % 4:  # Already a high half. The next store sets the low one.
            asm.emit("s32i", half.register, *addresses.get_operands(offset - 2))
        else:
            asm.emit("s16i", emit_shift(asm, half, scratch), *addresses.get_operands(offset, 2))

    if bits == Q15:
        store_halfword(value, buffer.get_halfword_offset(index))
        return
    if bits == Q21:
        low_bits = FRACTION_BITS
        high_offset, low_offset = map(buffer.get_halfword_offset, (index, index + 1))
    else:
        low_bits, low_offset = HALF_BITS, buffer.get_word_offset(index)
        high_offset = low_offset + 2
    with asm.register_scope():
        low = asm.allocate_register()
        asm.emit("extui", low, value.register, value.shift, low_bits)
        store_halfword(ShiftedValue(value.register, value.shift + low_bits), high_offset)
        asm.emit("s16i", low, *addresses.get_operands(low_offset, 2))


class Product(NamedTuple):
    weight_index: int
    """In halfwords from the start of the neuron's row."""
    input_word: int | None
    """The index of the input word, or None for the bias. The operands follow the buffer's words."""
    input_half: str
    """`l` or `h`, as in the MAC16 mnemonic."""


@dataclass
class WeightStream:
    """The position in the weight array, which is contiguous across layers."""

    consumed_words: int = 0

    @property
    def register(self) -> str:
        return f"m{self.consumed_words % 2}"


class DotProductEmitter:
    """Emits the sums of one layer: a MAC16 instruction per product, which also carries a load.

    Weights stream through m0 and m1, two words ahead. Inputs stay in registers if they fit, and
    otherwise stream through m2 and m3. The bias at the start of a row offsets the two streams by a
    halfword, so that every word is loaded three instructions before its use, with no stall.
    """

    def __init__(
        self,
        asm: AssemblyEmitter,
        layer: IntegerLayer,
        inputs: Buffer,
        operands: list[ShiftedValue],
        weights: WeightStream,
    ):
        """`operands` are the last inputs, which are in reserved registers and not in `inputs`."""
        self.asm, self.inputs, self.weights = asm, inputs, weights
        self.partial_sums = _list_partial_sums(inputs, operands)
        self.pass_count = len(layer) * len(self.partial_sums)
        """How often the layer reads its inputs."""
        self.neuron_count = len(layer)
        self.resident_registers: dict[int | None, str] = {None: BIAS_OPERAND}
        """The register of each input word that is loaded at most once."""
        self.resident_registers |= dict(
            enumerate((operand.register for operand in operands), inputs.word_count)
        )
        self.reserved_registers = [o.register for o in operands if o.register.startswith("a")]
        self.streamed_words = 0
        """How many input words, from the first, are loaded through m2 and m3."""
        self.loaded_words = self.consumed_words = 0
        self.input_pointer = ""

    @property
    def scratch_register_count(self) -> int:
        if len(self.partial_sums) > 1:
            return 2
        return int(len(self.partial_sums[0]) > _MAX_UNROLLED_PRODUCTS)

    @property
    def is_streaming(self) -> bool:
        """Whether m2 and m3 are reloaded for each neuron."""
        return self.streamed_words > 2

    def preload_inputs(self, max_registers: int) -> None:
        """Load the last input words into up to `max_registers` registers, and prime the stream."""
        asm, word_count = self.asm, self.inputs.word_count
        if word_count <= min(max_registers, 2):  # This needs no pointer.
            resident_count = word_count
        elif word_count - 2 <= min(max_registers, self.pass_count) and self.pass_count > 2:
            # Each word takes one load, where streaming would rewind the pointer for each pass.
            resident_count = max(word_count - 2, 0)
        else:  # One resident word frees a multiply to carry the only load that would be separate.
            resident_count = int(self.neuron_count > 2 and max_registers > 1)
        if self.inputs.get_word_offset(self.inputs.value_count) > _MAX_LOAD_OFFSET:
            resident_count = 0
        self.streamed_words = word_count - resident_count
        if self.streamed_words:
            self.input_pointer = asm.reserve_register()
            for _ in range(min(self.streamed_words, 2)):
                self._emit_load(*self._advance_input_stream())
            if self.is_streaming:
                self.reserved_registers.append(self.input_pointer)
            else:
                asm.release_registers(self.input_pointer)
        for word in range(self.streamed_words, word_count):
            register = self.resident_registers[word] = asm.reserve_register()
            self.reserved_registers.append(register)
            offset = self.inputs.offset + 4 * word
            asm.emit("l32i", register, STACK_POINTER, offset, depends_on_stores=True)
        if not self.is_streaming:
            self.resident_registers |= {word: f"m{2 + word}" for word in range(self.streamed_words)}

    def release_registers(self) -> None:
        """Free the registers of the inputs, after the layer's last product."""
        self.asm.release_registers(*self.reserved_registers)
        self.reserved_registers = []

    def emit_sum(self, needs_40_bits: bool, initial_sum: int | None = None) -> None:
        """Accumulate the next neuron's sum. Without `needs_40_bits`, only its low 32 are valid.

        An `initial_sum` replaces the bias of the neuron's row.
        """
        weight_uses = Counter(p.weight_index // 2 for part in self.partial_sums for p in part)
        for sum_index, products in enumerate(self.partial_sums):
            if sum_index:
                self._shift_accumulator(needs_40_bits)
            start = len(self.asm.code)
            input_uses = Counter(product.input_word for product in products)
            for product in products:
                weight_uses[product.weight_index // 2] -= 1
                input_uses[product.input_word] -= 1
                if product.weight_index == 0 and initial_sum is not None:
                    with self.asm.register_scope():
                        self.asm.emit("wsr", self.asm.get_constant_register(initial_sum), "acclo")
                    continue
                self._emit_product(
                    product,
                    is_last_weight_use=not weight_uses[product.weight_index // 2],
                    is_last_input_use=not input_uses[product.input_word],
                )
            if len(products) > _MAX_UNROLLED_PRODUCTS:
                self._reroll_loop(start)

    def skip_neurons(self, neuron_count: int) -> None:
        """Advance the input stream past an even number of neurons that a loop computes."""
        if self.is_streaming:
            word_count = neuron_count * len(self.partial_sums) * self.streamed_words
            self.loaded_words += word_count
            self.consumed_words += word_count

    def _emit_product(
        self, product: Product, is_last_weight_use: bool, is_last_input_use: bool
    ) -> None:
        """Emit one multiply, and reload each stream register whose word it has used up."""
        weight = self.weights.register
        value = self.resident_registers.get(product.input_word, f"m{2 + self.consumed_words % 2}")
        loads = []
        if is_last_weight_use:
            loads.append((weight, WEIGHT_POINTER))
            self.weights.consumed_words += 1
        if is_last_input_use and product.input_word not in self.resident_registers:
            self.consumed_words += 1
            if self.loaded_words < self.streamed_words * self.pass_count:
                loads.append(self._advance_input_stream())
        register_files = "dd" if value[0] == "m" else "da"
        suffix = f"{register_files}.{'lh'[product.weight_index % 2]}{product.input_half}"
        if product.weight_index == 0:  # The first product clears the accumulator.
            self.asm.emit(f"mul.{suffix}", weight, value)
        elif loads:
            load = loads.pop()  # Of two loads, the input is needed sooner.
            is_input = load[1] != WEIGHT_POINTER
            self.asm.emit(f"mula.{suffix}.ldinc", *load, weight, value, depends_on_stores=is_input)
        else:
            self.asm.emit(f"mula.{suffix}", weight, value)
        for load in loads:
            self._emit_load(*load)

    def _advance_input_stream(self) -> tuple[str, str]:
        """Return the destination and pointer of the next load, rewinding the pointer if needed."""
        if self.loaded_words % self.streamed_words == 0:
            self.asm.load_address(self.input_pointer, STACK_POINTER, self.inputs.offset - 4)
        self.loaded_words += 1
        return f"m{2 + (self.loaded_words - 1) % 2}", self.input_pointer

    def _emit_load(self, register: str, pointer: str) -> None:
        self.asm.emit("ldinc", register, pointer, depends_on_stores=pointer != WEIGHT_POINTER)

    def _shift_accumulator(self, needs_40_bits: bool) -> None:
        """Shift a Q29 layer's cross sum right by `HALF_BITS`, to the scale of its main sum."""
        asm = self.asm
        with asm.register_scope():
            high, low = asm.allocate_register(), asm.allocate_register()
            asm.emit("ssai", HALF_BITS)
            asm.emit("rsr", high, "acchi")
            asm.emit("rsr", low, "acclo")
            asm.emit("src", low, high, low)
            asm.emit("wsr", low, "acclo")
            if needs_40_bits:
                asm.emit("srai", high, low, 31)
                asm.emit("wsr", high, "acchi")

    def _reroll_loop(self, start: int) -> None:
        """Replace the periodic middle of the instructions from index `start` with a loop."""
        asm, start = self.asm, start + 4  # The first few instructions are not periodic.
        code = asm.code[start:]
        period = next(n for n in range(4, 13) if code[:n] * 3 == code[: 3 * n])
        repeat_count = 3
        while code[repeat_count * period : (repeat_count + 1) * period] == code[:period]:
            repeat_count += 1
        del asm.code[start:]
        with asm.register_scope():
            counter = asm.load_constant(asm.allocate_register(), repeat_count)
            asm.emit_loop(Loop(counter, repeat_count, code[:period]))
        asm.code += code[repeat_count * period :]


def _list_partial_sums(inputs: Buffer, operands: list[ShiftedValue]) -> list[list[Product]]:
    """Return a neuron's products in `pack_weight_rows` order. Q29 has a cross and a main sum."""
    count, bias = inputs.value_count, Product(0, None, "l")
    if not inputs.is_q29:
        products = [bias, *(Product(1 + i, i // 2, "hl"[i % 2]) for i in range(count))]
        for word, operand in enumerate(operands, inputs.word_count):
            products.append(Product(len(products), word, "h" if operand.shift else "l"))
        return [products]
    cross_products = [Product(1 + i, i // 2, "lh"[i % 2]) for i in range(2 * count)]
    main_products = [Product(2 + 2 * count + i, i, "h") for i in range(count)]
    return [[bias, *cross_products], [Product(1 + 2 * count, None, "l"), *main_products]]
