"""The first stage of the kernel: input clamps, the domain check and the features."""

from mpc2c.codegen.backends.lx6.assembly import (
    AddressGenerator,
    AssemblyEmitter,
)
from mpc2c.codegen.backends.lx6.operations import (
    DOMAIN_VIOLATION,
    INPUT_POINTER,
    MAX_STORE_OFFSET,
    STACK_POINTER,
    Buffer,
    ShiftedValue,
    emit_clamp,
    emit_linear_interpolation,
    emit_operand,
    emit_segment_address,
    emit_shift,
    emit_store,
    emit_table_lookup,
)
from mpc2c.integer.bounds import bound_feature_offset
from mpc2c.integer.fixed_point import (
    Q15,
    SIN_TABLES,
)
from mpc2c.integer.layers import IntegerFeature
from mpc2c.integer.network import IntegerNetwork


class FeatureEmitter:
    """Loads and clamps the inputs, sets `DOMAIN_VIOLATION`, and stores the features."""

    def __init__(self, asm: AssemblyEmitter, network: IntegerNetwork, name: str):
        self.asm, self.network, self.name = asm, network, name
        self.checked_inputs: set[int] = set()
        self.has_deferred_check = False
        """Whether `DOMAIN_VIOLATION` is still the bitwise OR of inputs whose domain is 15 bits."""

    def emit_features(self, buffer: Buffer) -> list[ShiftedValue]:
        """Return the features that follow those in `buffer`, each in a reserved register."""
        asm, network = self.asm, self.network
        with asm.register_scope():
            needs_pointers = 4 * max(len(network.inputs), buffer.word_count) > MAX_STORE_OFFSET
            self.input_addresses, addresses = (
                AddressGenerator(asm, base, asm.allocate_register() if needs_pointers else "")
                for base in (INPUT_POINTER, STACK_POINTER)
            )
            operands, pending = (
                [],
                list(zip(network.feature_offsets, network.features, strict=True)),
            )
            while pending:
                count = 2 if _is_sine_cosine_pair([feature for _, feature in pending[:2]]) else 1
                batch, pending = pending[:count], pending[count:]
                with asm.register_scope():
                    targets = [
                        asm.allocate_register()
                        if index < buffer.value_count
                        else asm.reserve_register()
                        for index, _ in batch
                    ]
                    values = self._emit_values(batch[0][1], targets)
                    for (index, feature), value, target in zip(batch, values, targets, strict=True):
                        if index < buffer.value_count:
                            emit_store(addresses, buffer, index, value, feature.bits, target)
                        else:
                            operands.append(emit_operand(asm, value, target))
            for index, signal in enumerate(network.inputs):
                if index not in self.checked_inputs and not signal.periodic:
                    with asm.register_scope():
                        self._load_clamped_input(index)
            self._finish_deferred_check()
        return operands

    def _emit_values(self, feature: IntegerFeature, targets: list[str]) -> list[ShiftedValue]:
        """Compute `feature`, and the cosine of the same angle if there is a second target."""
        if len(targets) == 2:
            return self._emit_sine_and_cosine(feature, *targets)
        if self._is_full_scale(feature):
            return [self._emit_full_scale_feature(feature, *targets)]
        return [self._emit_general_feature(feature, *targets)]

    def _emit_sine_and_cosine(
        self, feature: IntegerFeature, sine: str, cosine: str
    ) -> list[ShiftedValue]:
        """Share the index and the offset. The cosine's segment is a quarter turn further on."""
        asm, lookup, angle = self.asm, SIN_TABLES[Q15], self._emit_difference(feature, cosine)
        segment = emit_segment_address(asm, lookup, f"{self.name}_{lookup.symbol_name}", angle)
        sine_segment = asm.allocate_register()
        asm.emit("l32i", sine_segment, segment, 0)
        asm.emit("l32i", segment, segment, 4 * lookup.repeated_segment_count)
        asm.emit("extui", cosine, angle.register, angle.shift, lookup.offset_bits)
        return [
            emit_linear_interpolation(asm, lookup, sine_segment, cosine, sine),
            emit_linear_interpolation(asm, lookup, segment, cosine, cosine),
        ]

    def _is_full_scale(self, feature: IntegerFeature) -> bool:
        """Whether the domain of the feature's only input maps exactly onto its format's range."""
        domain = self.network.integer_inputs[feature.source]
        full_scale, half_range = 1 << feature.bits, 1 << feature.bits + feature.shift
        center = feature.center
        return (
            (feature.kind, feature.subtrahend, feature.left_shift) == ("linear", None, 0)
            and (feature.low, feature.high) == (-full_scale, full_scale - 1)
            and (domain.low, domain.high) == (center - half_range, center + half_range - 1)
            and center % (1 << feature.shift) == 0
            and (center == 0 or feature.shift > 0)  # Otherwise the subtraction could overflow.
        )

    def _emit_full_scale_feature(self, feature: IntegerFeature, target: str) -> ShiftedValue:
        """Shift before clamping, so that one clamp serves both the input and the feature."""
        asm, raw = self.asm, self._load_input(feature.source)
        emit_shift(asm, ShiftedValue(raw, feature.shift), raw)
        asm.add_constant(raw, raw, -feature.center >> feature.shift)
        self._clamp_input(feature.source, target, raw, feature.low, feature.high)
        return ShiftedValue(target)

    def _emit_difference(self, feature: IntegerFeature, target: str) -> ShiftedValue:
        """Compute `(x[source] - x[subtrahend] - center) >> shift`."""
        asm, inputs = self.asm, self.network.integer_inputs
        terms = []
        for index, _ in feature.terms:
            terms.append(self._load_clamped_input(index))
            if feature.kind != "linear" and inputs[index].turn_shift:
                angle = asm.allocate_register()
                asm.emit("slli", angle, terms[-1], inputs[index].turn_shift)
                terms[-1] = angle
        if len(terms) == 2:
            asm.emit("sub", target, *terms)
        difference = target if len(terms) == 2 else terms[0]
        return ShiftedValue(asm.add_constant(target, difference, -feature.center), feature.shift)

    def _emit_general_feature(self, feature: IntegerFeature, target: str) -> ShiftedValue:
        asm, inputs = self.asm, self.network.integer_inputs
        value = self._emit_difference(feature, target)
        if lookup := feature.lookup_table:
            return emit_table_lookup(
                asm, lookup, f"{self.name}_{lookup.symbol_name}", value, target
            )
        low, high = (bound >> feature.shift for bound in bound_feature_offset(feature, inputs))
        if low < feature.low or high > feature.high:
            shifted = emit_shift(asm, value, target)
            value = ShiftedValue(emit_clamp(asm, target, shifted, feature.low, feature.high))
        if feature.left_shift:
            asm.emit("slli", target, value.register, feature.left_shift)
            return ShiftedValue(target)
        return value

    def _load_input(self, index: int) -> str:
        register = self.asm.allocate_register()
        self.asm.emit("l32i", register, *self.input_addresses.get_operands(4 * index))
        return register

    def _load_clamped_input(self, index: int) -> str:
        asm, domain = self.asm, self.network.integer_inputs[index]
        if cached := asm.find_cached_value(("input", index)):
            return cached
        if self.network.inputs[index].periodic:
            register = self._load_input(index)
        else:
            register = asm.allocate_register()
            with asm.register_scope():
                self._clamp_input(index, register, self._load_input(index), domain.low, domain.high)
        return asm.cache_value(register, ("input", index))

    def _clamp_input(self, index: int, target: str, raw: str, low: int, high: int) -> None:
        """Clamp `raw` into `target`, and record any difference in `DOMAIN_VIOLATION`."""
        asm, is_first = self.asm, not self.checked_inputs
        emit_clamp(asm, target, raw, low, high)
        if index in self.checked_inputs:
            return
        if (low, high) == (0, 2**Q15 - 1) and (is_first or self.has_deferred_check):
            asm.emit("or", DOMAIN_VIOLATION, raw if is_first else DOMAIN_VIOLATION, raw)
            self.has_deferred_check = True
        elif is_first:
            asm.emit("xor", DOMAIN_VIOLATION, raw, target)
        else:
            self._finish_deferred_check()
            asm.emit("xor", raw, raw, target)
            asm.emit("or", DOMAIN_VIOLATION, DOMAIN_VIOLATION, raw)
        self.checked_inputs.add(index)

    def _finish_deferred_check(self) -> None:
        if self.has_deferred_check:
            self.asm.emit("srai", DOMAIN_VIOLATION, DOMAIN_VIOLATION, Q15)
            self.has_deferred_check = False


def _is_sine_cosine_pair(features: list[IntegerFeature]) -> bool:
    """Whether `features` are the Q15 sine and then the cosine of one angle."""
    sine, cosine = features[0], features[-1]
    is_same_lookup = sine.lookup_table == SIN_TABLES[Q15] == cosine.lookup_table
    is_same_angle = (sine.terms, sine.shift) == (cosine.terms, cosine.shift)
    return is_same_lookup and is_same_angle and (sine.center - cosine.center) % 2**32 == 2**30
