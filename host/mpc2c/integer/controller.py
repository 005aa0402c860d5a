"""The stateful integer controller and its stored format, `controller.json`.

`IntegerController.step_q` is the specification that `policy_step_q` equals bit for bit. A step is
straight-line code over int32 values, in which the network is one operation.
"""

import json
import zlib
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Self

import numpy as np

from mpc2c.errors import InputError
from mpc2c.integer.fixed_point import HALF_BITS, INT32_MAX, INT32_MIN, wrap_int32
from mpc2c.integer.layers import InputConverter, IntegerInput, IntegerOutput
from mpc2c.integer.network import NOT_FINITE, OUT_OF_DOMAIN, IntegerNetwork, encode_points, to_rows
from mpc2c.signals import Array, Signal

IMPOSSIBLE = 8
"""The flag for a measurement outside its range. With it or `NOT_FINITE`, a step is *rejected*."""
PRODUCT_BITS = 2 * HALF_BITS
INTERPOLATION_BITS = 12

_FORMAT = "mpc2c integer controller 1"

type Bounds = tuple[int, int]
type Table = tuple[int, ...]


class Operation(NamedTuple):
    """`operands` are indices of earlier operations, whose values are a, b and so on.

    kind      constants                value
    input     index                    in[index]
    load      word, low, high          state[word], which lies from low to high
    sum       c, s, m, s2, m2, ...     c + (a >> s) * m + (b >> s2) * m2 + ...
    angle     the same                 the same, modulo 2^32, which is one turn
    multiply                           a * b >> 30, without the product of the low 15 bits
    clamp     low, high                a, clamped
    check     low, high                the same, and the step is rejected if that changes a
    lookup    table, shift             entry `a >> shift` of a table, linearly interpolated
    select                             a if the step is rejected, or else b
    network   reports_flags            the network's outputs at the operands
    result    index, low, high         one output of the network operation a
    store     word                     state[word] = a
    output    index                    out[index] = a
    """

    kind: Literal[
        "input", "load", "sum", "angle", "multiply", "clamp", "check", "lookup", "select",
        "network", "result", "store", "output",
    ]  # fmt: skip
    operands: tuple[int, ...] = ()
    constants: tuple[int, ...] = ()

    @property
    def terms(self) -> list[tuple[int, int, int]]:
        """The (operand, shift, multiplier) of each term of a sum."""
        return list(zip(self.operands, self.constants[1::2], self.constants[2::2], strict=True))


def bound_operation(operation: Operation, bounds: list[Bounds], tables: list[Table]) -> Bounds:
    """Return bounds on the value, or raise `OverflowError`. `bounds` are by operation."""
    constants, operands = operation.constants, [bounds[index] for index in operation.operands]
    low, high = INT32_MIN, INT32_MAX
    match operation.kind:
        case "load" | "result":
            low, high = constants[1:]
        case "sum":
            low = high = constants[0]
            for index in set(operation.operands):
                ends = _bound_terms(
                    [t[1:] for t in operation.terms if t[0] == index], bounds[index]
                )
                low, high = low + ends[0], high + ends[1]
        case "multiply":
            products = [a * b >> PRODUCT_BITS for a in operands[0] for b in operands[1]]
            low, high = min(products) - 3, max(products)  # Three terms are rounded down.
        case "clamp" | "check":
            low, high = (min(max(bound, constants[0]), constants[1]) for bound in operands[0])
        case "lookup":
            table = tables[constants[0]]
            size = len(table) - 1 << constants[1]
            is_inside = size == 2**32 or (operands[0][0] >= 0 and operands[0][1] < size)
            if not is_inside or int(abs(np.diff(table)).max()) << INTERPOLATION_BITS > INT32_MAX:
                raise OverflowError(f"{operation} may overflow its table")
            low, high = min(table), max(table)
        case "select" | "store" | "output":
            low, high = min(pair[0] for pair in operands), max(pair[1] for pair in operands)
    if low < INT32_MIN or high > INT32_MAX:
        raise OverflowError(f"{operation} may reach {low} to {high}")
    return low, high


def _bound_terms(terms: list[tuple[int, int]], bounds: Bounds) -> Bounds:
    """Bound the sum of `(v >> shift) * multiplier` over `terms`, for one v within `bounds`.

    Several terms may cancel. Each is a multiple of v, to within its multiplier.
    """
    ends = [sum((v >> shift) * multiplier for shift, multiplier in terms) for v in bounds]
    slack = sum(abs(multiplier) for shift, multiplier in terms if shift) if len(terms) > 1 else 0
    return min(ends) - slack, max(ends) + slack


def _multiply(a: Array, b: Array) -> Array:
    (a_high, a_low), (b_high, b_low) = (np.divmod(value, 1 << HALF_BITS) for value in (a, b))
    return a_high * b_high + (a_low * b_high >> HALF_BITS) + (a_high * b_low >> HALF_BITS)


def _interpolate(table: Array, argument: Array, shift: int) -> Array:
    index, fraction = np.divmod(
        argument % 2**32 >> shift - INTERPOLATION_BITS, 1 << INTERPOLATION_BITS
    )
    return table[index] + ((table[index + 1] - table[index]) * fraction >> INTERPOLATION_BITS)


@dataclass(frozen=True, eq=False)
class IntegerController:
    """Points have shape (rows, inputs), and states (rows, `state_size`).

    A state has the words of `policy_state_t`: the network's last inputs, the past outputs, newest
    first, and then the estimator's prediction.
    """

    network: IntegerNetwork
    inputs: tuple[Signal, ...]
    """The measurements, then the run-time parameters."""
    integer_inputs: tuple[IntegerInput, ...]
    init_operations: tuple[Operation, ...]
    step_operations: tuple[Operation, ...]
    tables: tuple[Table, ...] = ()

    @classmethod
    def from_network(cls, network: IntegerNetwork) -> Self:
        """Return the controller with no memory, whose step evaluates the network."""
        indices = tuple(range(len(network.inputs)))
        init = [Operation("input", (), (index,)) for index in indices]
        init += [Operation("store", (index,), (index,)) for index in indices]
        step = [*init, Operation("network", indices, (1,))]
        for index, output in enumerate(network.integer_outputs):
            step += [
                Operation("sum", (), (output.safe_q,)),
                Operation("result", (len(init),), (index, output.low, output.high)),
                Operation("select", (len(step), len(step) + 1)),
                Operation("output", (len(step) + 2,), (index,)),
            ]
        return cls(network, network.inputs, network.integer_inputs, tuple(init), tuple(step))

    @property
    def outputs(self) -> tuple[Signal, ...]:
        return self.network.outputs

    @property
    def integer_outputs(self) -> tuple[IntegerOutput, ...]:
        return self.network.integer_outputs

    @property
    def input_steps(self) -> Array:
        return np.array([entry.step for entry in self.integer_inputs])

    @property
    def output_steps(self) -> Array:
        return self.network.output_steps

    @cached_property
    def input_converters(self) -> list[InputConverter]:
        return list(map(InputConverter.from_input, self.inputs, self.integer_inputs, strict=True))

    @cached_property
    def state_size(self) -> int:
        return sum(operation.kind == "store" for operation in self.init_operations)

    @property
    def has_state(self) -> bool:
        return self.state_size > len(self.network.inputs)

    @cached_property
    def policy_id(self) -> int:
        """`POLICY_ID`: the network's, continued over `to_json()` if there is state."""
        text = self.to_json() if self.has_state else ""
        return zlib.crc32(text.encode(), self.network.policy_id)

    def encode(self, points: Array) -> Array:
        """Round physical inputs to int32. Periodic inputs wrap around, and the others saturate."""
        return encode_points(points, self.inputs, self.input_steps)

    def decode(self, outputs_q: Array) -> Array:
        return self.network.decode(outputs_q)

    def prove_no_overflow(self) -> None:
        """Raise `OverflowError` unless no value overflows, in any sequence of steps on any inputs.

        The proof is by induction: each stored word lies within the bounds that its load assumes.
        """
        assumed = {
            o.constants[0]: o.constants[1:] for o in self.step_operations if o.kind == "load"
        }
        for operations in (self.init_operations, self.step_operations):
            bounds: list[Bounds] = []
            for operation in operations:
                low, high = bound_operation(operation, bounds, list(self.tables))
                bounds.append((low, high))
                if operation.kind == "store":
                    limits = assumed.get(operation.constants[0], (low, high))
                    if low < limits[0] or high > limits[1]:
                        raise OverflowError(f"{operation} may leave the range {limits}")

    def init_q(self, points_q: Array, rejected: Array | int = 0) -> tuple[Array, Array]:
        """Return the state and the flags of `policy_init_q`."""
        state = np.zeros((len(points_q), self.state_size), np.int32)
        return self._execute(self.init_operations, state, points_q, rejected)[::2]

    def step_q(
        self, state: Array, points_q: Array, rejected: Array | int = 0
    ) -> tuple[Array, Array, Array]:
        """Return the next state, the outputs and the flags of `policy_step_q`."""
        return self._execute(self.step_operations, state, points_q, rejected)

    def init(self, points: Array) -> tuple[Array, Array]:
        """Return the state and the flags of `policy_init`."""
        points_q, rejected, is_clamped = self._convert_inputs(points)
        state, flags = self.init_q(points_q, rejected)
        return state, _flag_clamped_inputs(flags, is_clamped)

    def step(self, state: Array, points: Array) -> tuple[Array, Array, Array]:
        """Return the next state, the physical outputs and the flags of `policy_step`."""
        points_q, rejected, is_clamped = self._convert_inputs(points)
        state, outputs_q, flags = self.step_q(state, points_q, rejected)
        pairs = zip(self.network.output_converters, outputs_q.T, strict=True)
        outputs = np.column_stack([converter(column) for converter, column in pairs])
        return state, outputs.astype(float), _flag_clamped_inputs(flags, is_clamped)

    def replace_past_outputs(self, state: Array, past_outputs: Array) -> Array:
        """Return `state` with these physical past outputs, to simulate from mid-operation."""
        depth, first = past_outputs.shape[1] // len(self.outputs), len(self.network.inputs)
        step, low, high = (
            np.array([(o.step, o.low, o.high) for o in self.integer_outputs * depth])
            .reshape(-1, 3)
            .T
        )
        state = state.copy()
        state[:, first : first + len(step)] = np.rint(past_outputs / step).clip(low, high)
        return state

    def _convert_inputs(self, points: Array) -> tuple[Array, Array, Array]:
        """A non-finite input is replaced by its value at the set point."""
        points = to_rows(points, self.inputs, np.float32)
        is_finite = np.isfinite(points)
        points = np.where(is_finite, points, [c.origin for c in self.input_converters])
        pairs = list(zip(self.input_converters, points.T, strict=True))
        is_clamped = np.any([converter.is_out_of_domain(x) for converter, x in pairs], axis=0)
        points_q = np.column_stack([converter(x) for converter, x in pairs])
        return points_q, NOT_FINITE * ~is_finite.all(1), is_clamped

    def _execute(
        self,
        operations: tuple[Operation, ...],
        state: Array,
        points_q: Array,
        rejected: Array | int,
    ) -> tuple[Array, Array, Array]:
        points_q = to_rows(points_q, self.inputs, np.int64)
        zeros = np.zeros(len(points_q), np.int64)
        state, outputs = (
            np.array(state, np.int32),
            np.zeros((len(zeros), len(self.outputs)), np.int32),
        )
        rejected, flags, values = zeros | rejected, zeros, list[Array]()
        for operation in operations:
            constants, operands = operation.constants, [values[i] for i in operation.operands]
            value: Array = zeros
            match operation.kind:
                case "input":
                    value = points_q[:, constants[0]]
                case "load":
                    value = state[:, constants[0]].astype(np.int64)
                case "sum" | "angle":
                    terms = ((values[i] >> shift) * m for i, shift, m in operation.terms)
                    value = wrap_int32(sum(terms, zeros + constants[0]))
                case "multiply":
                    value = _multiply(*operands)
                case "clamp":
                    value = operands[0].clip(constants[0], constants[1])
                case "check":
                    value = operands[0].clip(constants[0], constants[1])
                    rejected = rejected | IMPOSSIBLE * (value != operands[0])
                case "lookup":
                    value = _interpolate(
                        np.array(self.tables[constants[0]]), operands[0], constants[1]
                    )
                case "select":
                    value = np.where(rejected, operands[0], operands[1])
                case "network":
                    value, network_flags = self.network.evaluate_q(np.column_stack(operands))
                    flags = flags | network_flags * constants[0]
                case "result":
                    value = operands[0][:, constants[0]].astype(np.int64)
                case "store":
                    state[:, constants[0]] = operands[0]
                case "output":
                    outputs[:, constants[0]] = operands[0]
            values.append(value)
        return state, outputs, np.where(rejected, rejected, flags).astype(np.int32)

    def to_json(self) -> str:
        """The network is stored apart, and identified by its `policy_id`."""
        document = {
            "format": _FORMAT,
            "network": self.network.policy_id,
            "inputs": [(s.name, s.unit, s.low, s.high, s.periodic) for s in self.inputs],
            "integer_inputs": list(map(astuple, self.integer_inputs)),
            "init": self.init_operations,
            "step": self.step_operations,
            "tables": self.tables,
        }
        return json.dumps(document)

    @classmethod
    def from_json(cls, text: str, network: IntegerNetwork) -> Self:
        try:
            document = json.loads(text)
            if (document["format"], document["network"]) != (_FORMAT, network.policy_id):
                raise ValueError(f"it is not a {_FORMAT!r} for this integer.json")
            init, step = (
                tuple(Operation(kind, tuple(a), tuple(b)) for kind, a, b in document[key])
                for key in ("init", "step")
            )
            inputs = tuple(Signal(*entry) for entry in document["inputs"])
            formats = tuple(IntegerInput(*entry) for entry in document["integer_inputs"])
            return cls(network, inputs, formats, init, step, tuple(map(tuple, document["tables"])))
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"not an integer controller ({error}): quantize it again") from None


def _flag_clamped_inputs(flags: Array, is_clamped: Array) -> Array:
    is_accepted = flags & (NOT_FINITE | IMPOSSIBLE) == 0
    return (flags | OUT_OF_DOMAIN * (is_clamped & is_accepted)).astype(np.int32)
