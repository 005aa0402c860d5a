"""LX6 instructions: their representation, emission, scheduling, alignment and text."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count, groupby

MAX_LOOP_BYTES = 256
"""The longest body of a hardware (zero-overhead) loop."""

# Cycles from the issue of an instruction to the earliest issue of one that uses its result. These
# and the penalties are inferred from esp-dsp's published cycle counts: see docs/kernel.md.
LOAD_LATENCY = 3
MULTIPLY_LATENCY = 2
SPECIAL_REGISTER_READ_LATENCY = 3
ACCUMULATOR_LATENCY = 4
"""Applies to reading the accumulator, and not to the next multiply-accumulate."""

# Stall cycles that no instruction order avoids.
TAKEN_BRANCH_PENALTY = 3
LOOP_SETUP_PENALTY = 2

_SCHEDULER_LOOKAHEAD = 24
_STORE_OPCODES = ("s16i", "s32i")
_BRANCH_OPCODES = ("loop", "bnez", "retw")
_REGISTERS = frozenset([*(f"a{n}" for n in range(16)), *(f"m{n}" for n in range(4))])

type Constant = int | str
"""An integer, or an expression for the linker."""
type Code = Sequence[Instruction | Loop]


@dataclass(frozen=True)
class Instruction:
    opcode: str
    operands: tuple[str | int, ...] = ()
    depends_on_stores: bool = False
    """Whether it loads data that the kernel has stored, and so must follow earlier stores."""
    is_narrow: bool = False
    """Whether it uses the two-byte encoding."""
    comment: str = ""

    def __str__(self) -> str:
        mnemonic = self.opcode + ".n" * self.is_narrow
        return f"{mnemonic:<7} {', '.join(map(str, self.operands))}".rstrip()

    @property
    def byte_count(self) -> int:
        return 2 if self.is_narrow else 3

    @property
    def is_mac16_multiply(self) -> bool:
        return self.opcode.startswith(("mul.", "mula."))

    @property
    def loaded_register(self) -> str | None:
        """The destination of a load. A move to m2 or m3 is assumed to have the same latency."""
        if self.opcode == "wsr":
            return next(iter(self._registers[1:]), None)
        is_load = self.opcode.endswith("ldinc") or self.opcode in ("l32i", "l32r", "l16si")
        return str(self.operands[0]) if is_load else None

    @cached_property
    def write_set(self) -> frozenset[str]:
        """The resources written: registers, `acc` (accumulator), `sar` (shift amount), `memory`."""
        resources = set(self._registers[:2]) if self.opcode.endswith("ldinc") else set()
        if self.loaded_register and self.opcode == "wsr":
            resources.add(self.loaded_register)
        elif self.is_mac16_multiply or self.opcode == "wsr":
            resources.add("acc")
        elif self.opcode in _STORE_OPCODES:
            resources.add("memory")
        elif self.opcode == "ssai":
            resources.add("sar")
        elif self.opcode not in _BRANCH_OPCODES:
            resources.update(self._registers[:1])
        return frozenset(resources)

    @cached_property
    def read_set(self) -> frozenset[str]:
        reads_first = self.opcode in (*_STORE_OPCODES, *_BRANCH_OPCODES, "wsr", "moveqz", "movnez")
        reads_first |= self.is_mac16_multiply and not self.loaded_register
        resources = set(self._registers[0 if reads_first else 1 :])
        if self.opcode == "rsr" or self.opcode.startswith("mula."):
            resources.add("acc")
        if self.opcode == "src":
            resources.add("sar")
        if self.depends_on_stores:
            resources.add("memory")
        return frozenset(resources)

    @property
    def stalling_read_set(self) -> frozenset[str]:
        """The reads that can stall. Consecutive multiply-accumulates do not wait for `acc`."""
        return self.read_set - {"acc"} if self.is_mac16_multiply else self.read_set

    @cached_property
    def _registers(self) -> list[str]:
        return [str(name) for name in self.operands if name in _REGISTERS]


@dataclass(frozen=True)
class Loop:
    """Executes `body` `iteration_count` times. `counter_register` must hold that count."""

    counter_register: str
    iteration_count: int
    body: Code
    is_hardware: bool = True
    """Otherwise it ends in a branch, which is slower but allows a long body or a nested loop."""

    @property
    def setup(self) -> list[Instruction]:
        return [Instruction("loop", (self.counter_register,))] if self.is_hardware else []

    @property
    def latch(self) -> list[Instruction]:
        """The decrement and the backward branch that end each iteration."""
        counter = self.counter_register
        decrement = Instruction("addi", (counter, counter, -1))
        return [] if self.is_hardware else [decrement, Instruction("bnez", (counter,))]

    @property
    def byte_count(self) -> int:
        return count_code_bytes([*self.setup, *self.body, *self.latch])


def count_code_bytes(code: Code) -> int:
    return sum(item.byte_count for item in code)


def contains_hardware_loop(code: Code) -> bool:
    loops = (item for item in code if isinstance(item, Loop))
    return any(loop.is_hardware or contains_hardware_loop(loop.body) for loop in loops)


class OutOfRegistersError(Exception):
    """The code needs more registers than are free."""


class AssemblyEmitter:
    """Appends instructions, allocates registers, and reuses values that registers still hold."""

    def __init__(self, free_registers: list[str]):
        self.code: list[Instruction | Loop] = []
        self.literals: dict[Constant, str] = {}
        self.free_registers = free_registers
        """Least recently used first, to preserve cached values and avoid false dependencies."""
        self.next_comment = ""
        self._allocated: list[str] = []
        self._cache: dict[str, Hashable] = {}
        """For each register with known contents, the key of its value."""

    def emit(self, opcode: str, *operands: str | int, depends_on_stores: bool = False) -> None:
        instruction = Instruction(opcode, operands, depends_on_stores, comment=self.next_comment)
        self.code.append(instruction)
        self.next_comment = ""
        for resource in instruction.write_set:
            self._cache.pop(resource, None)

    def emit_loop(self, loop: Loop) -> None:
        self.code.append(loop)
        self._invalidate_free_registers()
        self._cache.pop(loop.counter_register, None)

    @contextmanager
    def register_scope(self) -> Iterator[None]:
        """On exit, free the registers that were allocated inside the block."""
        outer_count = len(self._allocated)
        yield
        self.free_registers += self._allocated[outer_count:]
        del self._allocated[outer_count:]

    @contextmanager
    def capture_loop_body(self) -> Iterator[list[Instruction | Loop]]:
        """Emit into a separate list. Only allocated registers keep their values in a loop."""
        outer_code, self.code = self.code, []
        self._invalidate_free_registers()
        yield self.code
        self.code = outer_code

    def allocate_register(self) -> str:
        """Return a register that is freed at the end of the current `register_scope`."""
        self._allocated.append(self.reserve_register())
        return self._allocated[-1]

    def reserve_register(self, register: str = "") -> str:
        """Return `register`, or any free one. It stays in use until `release_registers`."""
        if not self.free_registers:
            raise OutOfRegistersError
        register = register or self.free_registers[0]
        self.free_registers.remove(register)
        self._cache.pop(register, None)
        return register

    def release_registers(self, *registers: str) -> None:
        self.free_registers += registers

    def cache_value(self, register: str, key: Hashable) -> str:
        self._cache[register] = key
        return register

    def find_cached_value(self, key: Hashable) -> str | None:
        """Allocate and return the register that holds `key`, if any. It must not be written."""
        register = next((name for name, cached in self._cache.items() if cached == key), None)
        if register in self.free_registers:
            self.free_registers.remove(register)
            self._allocated.append(register)
        return register

    def get_constant_register(self, value: Constant) -> str:
        """Return a read-only register that holds `value`, loading one if it is not cached."""
        return self.find_cached_value(value) or self.load_constant(self.allocate_register(), value)

    def load_constant(self, register: str, value: Constant) -> str:
        if isinstance(value, int) and -2048 <= value < 2048:
            self.emit("movi", register, value)
        else:
            label = self.literals.setdefault(value, f".Lword{len(self.literals)}")
            self.emit("l32r", register, label)
        return self.cache_value(register, value)

    def add_constant(self, target: str, source: str, addend: int) -> str:
        """Return the register of the sum: `target`, or `source` if `addend` is 0."""
        high, biased_low = divmod(addend + 128, 256)
        if not -128 <= high < 128:
            with self.register_scope():
                self.emit("add", target, source, self.get_constant_register(addend))
            return target
        for opcode, immediate in (("addmi", 256 * high), ("addi", biased_low - 128)):
            if immediate:
                self.emit(opcode, target, source, immediate)
                source = target
        return source

    def load_address(self, register: str, base: str, offset: int) -> None:
        if self.add_constant(register, base, offset) != register:
            self.emit("mov", register, base)

    def _invalidate_free_registers(self) -> None:
        self._cache = {name: key for name, key in self._cache.items() if name in self._allocated}


@dataclass
class AddressGenerator:
    """Addresses bytes from `base`, through the register `pointer` if an immediate is too small."""

    asm: AssemblyEmitter
    base: str
    pointer: str
    pointer_offset: int | None = None

    def move_pointer(self, offset: int) -> None:
        self.asm.load_address(self.pointer, self.base, offset)
        self.pointer_offset = offset

    def get_operands(self, offset: int, access_bytes: int = 4) -> tuple[str, int]:
        """Return the register and immediate of a load or store, moving the pointer if needed."""
        if not 0 <= offset - (self.pointer_offset or 0) < 256 * access_bytes:
            self.move_pointer(offset // 256 * 256)
        if self.pointer_offset is None:
            return self.base, offset
        return self.pointer, offset - self.pointer_offset


@dataclass
class PipelineModel:
    """The ESP32's seven-stage pipeline: one instruction per cycle, in order, with interlocks."""

    instruction_count: int = 0
    cycle_count: int = 0
    _ready_cycles: dict[str, int] = field(default_factory=dict)

    def count_stall_cycles(self, instruction: Instruction) -> int:
        ready_cycles = (self._ready_cycles.get(name, 0) for name in instruction.stalling_read_set)
        return max([self.cycle_count, *ready_cycles]) - self.cycle_count

    def issue_instruction(self, instruction: Instruction, is_taken_branch: bool = False) -> None:
        self.cycle_count += self.count_stall_cycles(instruction)
        for resource in instruction.write_set:
            self._ready_cycles[resource] = self.cycle_count + _get_latency(instruction, resource)
        changes_flow = is_taken_branch or instruction.opcode == "retw"
        self.cycle_count += 1 + TAKEN_BRANCH_PENALTY * changes_flow
        self.cycle_count += LOOP_SETUP_PENALTY * (instruction.opcode == "loop")
        self.instruction_count += 1


def simulate_pipeline(code: Code) -> PipelineModel:
    pipeline = PipelineModel()
    for instruction, is_taken_branch in _trace_execution(code):
        pipeline.issue_instruction(instruction, is_taken_branch)
    return pipeline


def count_instructions(code: Code) -> int:
    """Return how many instructions are executed, which scheduling does not change."""
    return sum(
        len(item.setup) + item.iteration_count * count_instructions([*item.body, *item.latch])
        if isinstance(item, Loop)
        else 1
        for item in code
    )


def _trace_execution(code: Code) -> Iterator[tuple[Instruction, bool]]:
    """Yield each instruction in execution order, and whether it is a taken branch."""
    for item in code:
        if isinstance(item, Instruction):
            yield item, False
            continue
        yield from _trace_execution(item.setup)
        latch = item.latch
        for remaining in reversed(range(item.iteration_count)):
            yield from _trace_execution(item.body)
            yield from ((entry, entry.opcode == "bnez" and remaining > 0) for entry in latch)


def _get_latency(instruction: Instruction, resource: str) -> int:
    if resource == instruction.loaded_register:
        return LOAD_LATENCY
    if resource == "acc":
        return ACCUMULATOR_LATENCY
    latencies = {"rsr": SPECIAL_REGISTER_READ_LATENCY, "mul16s": MULTIPLY_LATENCY}
    return latencies.get(instruction.opcode, 1)


def schedule_instructions(code: Code) -> list[Instruction | Loop]:
    """Reorder each basic block by list scheduling, to fill stalls with independent instructions."""
    scheduled: list[Instruction | Loop] = []
    for _, items in groupby(code, type):
        block = list(items)
        loops = [item for item in block if isinstance(item, Loop)]
        scheduled += [replace(loop, body=schedule_instructions(loop.body)) for loop in loops]
        scheduled += _schedule_block([item for item in block if isinstance(item, Instruction)])
    return scheduled


def _schedule_block(pending: list[Instruction]) -> list[Instruction]:
    pipeline, scheduled, priorities = PipelineModel(), [], _compute_priorities(pending)
    while pending:
        ready = _find_ready_indices(pending[:_SCHEDULER_LOOKAHEAD])
        index = min(ready, key=lambda i: (pipeline.count_stall_cycles(pending[i]), -priorities[i]))
        del priorities[index]
        scheduled.append(pending.pop(index))
        pipeline.issue_instruction(scheduled[-1])
    return scheduled


def _compute_priorities(block: list[Instruction]) -> list[int]:
    """Return the critical path length, in cycles, from each instruction to the block's end."""
    reader_priorities: dict[str, int] = {}
    writer_priorities: dict[str, int] = {}
    priorities = []
    for instruction in reversed(block):
        written = instruction.write_set
        paths = [writer_priorities.get(name, 0) + 1 for name in instruction.read_set | written]
        for name in written & reader_priorities.keys():
            paths.append(reader_priorities.pop(name) + _get_latency(instruction, name))
        priorities.append(priority := max(paths, default=1))
        writer_priorities |= dict.fromkeys(written, priority)
        for name in instruction.stalling_read_set:
            reader_priorities[name] = max(reader_priorities.get(name, 0), priority)
    return priorities[::-1]


def _find_ready_indices(window: list[Instruction]) -> Iterator[int]:
    """Yield the index of each instruction that has no data hazard with an earlier one."""
    read: set[str] = set()
    written: set[str] = set()
    for index, instruction in enumerate(window):
        if not (instruction.write_set & (read | written) or instruction.read_set & written):
            yield index
        read |= instruction.read_set
        written |= instruction.write_set


def align_loops(code: Code, address: int = 0) -> list[Instruction | Loop]:
    """Keep the first instruction of each hardware loop in one 4-byte fetch, as the core requires.

    Earlier instructions get their two-byte encoding. If too few have one, a `nop` is inserted.
    """
    aligned: list[Instruction | Loop] = []
    candidates: list[tuple[int, Instruction]] = []
    for item in code:
        if isinstance(item, Loop):
            setup_bytes = count_code_bytes(item.setup)
            misalignment = (address + setup_bytes) % 4 - 1 if item.is_hardware else 0
            if misalignment > len(candidates):
                aligned.append(Instruction("nop", is_narrow=True))
                address += 2
            elif misalignment > 0:
                for index, instruction in candidates[-misalignment:]:
                    aligned[index] = replace(instruction, is_narrow=True)
                address -= misalignment
            item = replace(item, body=align_loops(item.body, address + setup_bytes))
            candidates = []
        elif _has_narrow_encoding(item):
            candidates.append((len(aligned), item))
        aligned.append(item)
        address += item.byte_count
    return aligned


def _has_narrow_encoding(instruction: Instruction) -> bool:
    ranges = {"movi": range(-32, 96), "addi": range(1, 16), "l32i": range(61), "s32i": range(61)}
    opcode, operands = instruction.opcode, instruction.operands
    return opcode in ("add", "mov") or (opcode in ranges and operands[-1] in ranges[opcode])


def format_assembly(
    code: Code, label_numbers: Iterator[int] | None = None, depth: int = 1
) -> Iterator[str]:
    """Yield the lines of assembly source, with loop bodies indented."""
    label_numbers, indent = label_numbers or count(1), "    " * depth
    for item in code:
        if isinstance(item, Instruction):
            yield from ["", f"{indent}/* {item.comment} */"] if item.comment else []
            yield f"{indent}{item}"
            continue
        label = f".Lloop{next(label_numbers)}"
        yield f"{indent}{item.setup[0]}, {label}" if item.is_hardware else f"{label}:"
        yield from format_assembly([*item.body, *item.latch[:-1]], label_numbers, depth + 1)
        yield f"{label}:" if item.is_hardware else f"{indent}{item.latch[-1]}, {label}"
