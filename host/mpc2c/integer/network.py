"""The integer network and its stored format, `integer.json`.

`IntegerNetwork.evaluate_q` is the specification that the C and the assembly equal bit for bit.
A name that ends in `_q` holds integers; its counterpart without the suffix is in physical units.
"""

import json
import zlib
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mpc2c.errors import InputError
from mpc2c.integer.fixed_point import (
    INT32_MAX,
    INT32_MIN,
    compute_column_offsets,
    expand_to_columns,
)
from mpc2c.integer.layers import (
    InputConverter,
    IntegerFeature,
    IntegerInput,
    IntegerLayer,
    IntegerOutput,
    NeuronGroup,
    OutputConverter,
)
from mpc2c.signals import Array, Signal

NOT_FINITE, OUT_OF_DOMAIN, SATURATED = 1, 2, 4
"""The flags that `policy_eval` returns."""

_FORMAT = "mpc2c integer network 1"


@dataclass(frozen=True, eq=False)
class IntegerNetwork:
    """Clamps the inputs, computes the features, applies the layers and clamps the outputs.

    Points have shape (..., inputs), outputs (..., outputs), and flags one entry for each point.
    """

    inputs: tuple[Signal, ...]
    outputs: tuple[Signal, ...]
    integer_inputs: tuple[IntegerInput, ...]
    features: tuple[IntegerFeature, ...]
    layers: tuple[IntegerLayer, ...]
    integer_outputs: tuple[IntegerOutput, ...]

    @property
    def sizes(self) -> tuple[int, ...]:
        """The feature count, followed by the neuron count of each layer."""
        return (len(self.features), *map(len, self.layers))

    @property
    def groups(self) -> list[NeuronGroup]:
        return [group for layer in self.layers for group in layer.groups]

    @property
    def feature_offsets(self) -> list[int]:
        """The index of each feature among the first layer's inputs."""
        return compute_column_offsets((1, feature.bits) for feature in self.features)

    @property
    def input_steps(self) -> Array:
        """The physical value of one integer step of each input."""
        return np.array([entry.step for entry in self.integer_inputs])

    @property
    def output_steps(self) -> Array:
        return np.array([entry.step for entry in self.integer_outputs])

    @property
    def domain_q(self) -> tuple[Array, Array]:
        """The lowest and highest integer inputs that do not set `OUT_OF_DOMAIN`."""
        low, high = np.array([(entry.low, entry.high) for entry in self.integer_inputs]).T
        return low, high

    @cached_property
    def policy_id(self) -> int:
        """`POLICY_ID`: the CRC-32 of `to_json()`, which the host compares with the firmware's."""
        return zlib.crc32(self.to_json().encode())

    @cached_property
    def input_converters(self) -> list[InputConverter]:
        return list(map(InputConverter.from_input, self.inputs, self.integer_inputs, strict=True))

    @cached_property
    def output_converters(self) -> list[OutputConverter]:
        outputs_q = self.integer_outputs
        return list(map(OutputConverter.from_output, self.outputs, outputs_q, strict=True))

    def encode(self, points: Array) -> Array:
        """Round physical inputs to int32. Periodic inputs wrap around, and the others saturate."""
        return encode_points(points, self.inputs, self.input_steps)

    def decode(self, outputs_q: Array) -> Array:
        """Convert integer outputs to physical units."""
        return np.asarray(outputs_q) * self.output_steps

    def compute_output_sums(self, points_q: Array) -> tuple[Array, Array]:
        """Return the last layer's shifted sums, before the offset and the clamp, and the flags."""
        points_q = self.to_input_array(points_q, np.int64)
        clamped = np.clip(points_q, *self.domain_q)
        flags = OUT_OF_DOMAIN * (clamped != points_q).any(axis=-1)
        blocks = [
            expand_to_columns(feature(clamped, self.integer_inputs)[..., None], feature.bits)
            for feature in self.features
        ]
        *hidden_layers, output_layer = self.layers
        for layer in hidden_layers:
            layer_inputs, blocks = np.concatenate(blocks, axis=-1), []
            for group in layer.groups:
                sums = group.compute_shifted_sums(layer_inputs)
                flags |= SATURATED * group.detect_saturation(sums).any(axis=-1)
                blocks.append(expand_to_columns(group.apply_activation(sums), group.bits))
        return output_layer.groups[0].compute_shifted_sums(np.concatenate(blocks, axis=-1)), flags

    def evaluate_q(self, points_q: Array) -> tuple[Array, Array]:
        """Return the integer outputs and the flags of `policy_eval_q`."""
        sums, flags = self.compute_output_sums(points_q)
        offset, low, high = np.array([(o.offset, o.low, o.high) for o in self.integer_outputs]).T
        return np.clip(sums + offset, low, high).astype(np.int32), flags.astype(np.int32)

    def evaluate(self, points: Array) -> tuple[Array, Array]:
        """Return the physical outputs, which are float32 values, and the flags of `policy_eval`."""
        points = self.to_input_array(points, np.float32)
        is_finite: Array = np.asarray(np.isfinite(points).all(axis=-1))
        columns = np.moveaxis(np.where(is_finite[..., None], points, 0), -1, 0)
        pairs = list(zip(self.input_converters, columns, strict=True))
        points_q = np.stack([converter(x) for converter, x in pairs], axis=-1)
        outputs_q, flags = self.evaluate_q(points_q)
        is_outside = np.any([converter.is_out_of_domain(x) for converter, x in pairs], axis=0)
        outputs = [
            np.where(is_finite, converter(outputs_q[..., index]), converter.safe_value)
            for index, converter in enumerate(self.output_converters)
        ]
        flags = np.where(is_finite, flags | OUT_OF_DOMAIN * is_outside, NOT_FINITE)
        return np.stack(outputs, axis=-1).astype(float), flags.astype(np.int32)

    def __call__(self, points: Array) -> Array:
        return self.evaluate(points)[0]

    def to_input_array(self, points: Array, dtype: type) -> Array:
        return to_rows(points, self.inputs, dtype)

    def to_json(self) -> str:
        document = {"format": _FORMAT, **_serialize_record(self)}
        return json.dumps(document, default=_serialize_value)

    @staticmethod
    def from_json(text: str) -> IntegerNetwork:
        try:
            document = json.loads(text)
            if document["format"] != _FORMAT:
                raise ValueError(f"its format is {document['format']!r}, not {_FORMAT!r}")
            return _parse_record(IntegerNetwork, document)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"not an integer network ({error}): quantize it again") from None


def to_rows(points: Array, signals: tuple[Signal, ...], dtype: type) -> Array:
    """Return `points` as a contiguous array of `dtype`, after checking its last axis."""
    with np.errstate(over="ignore"):
        rows: Array = np.ascontiguousarray(points, dtype)
    if rows.shape[-1] != len(signals):
        names = ", ".join(signal.name for signal in signals)
        raise InputError(f"points has shape {rows.shape}, but the controller takes rows of {names}")
    return rows


def encode_points(points: Array, signals: tuple[Signal, ...], input_steps: Array) -> Array:
    points = np.nan_to_num(to_rows(points, signals, float), posinf=1e200, neginf=-1e200)
    steps = np.rint(points / input_steps)
    is_periodic = [signal.periodic for signal in signals]
    steps = np.where(is_periodic, steps % 2**32, np.clip(steps, INT32_MIN, INT32_MAX))
    return steps.astype(np.int64).astype(np.int32)


_STORED_KEYS: dict[type, str] = {
    IntegerNetwork: "inputs outputs integer_inputs features layers integer_outputs",
    Signal: "name unit low high periodic",
    IntegerInput: "step low high origin",
    IntegerFeature: "kind source minus centre shift low high lift bits",
    IntegerLayer: "groups",
    NeuronGroup: "weight bias shift activation wide bits lift slope signed result_shift",
    IntegerOutput: "step offset low high origin safe",
}
"""The JSON key of each dataclass field, by position, so that field names are not stored.

Stored files and `policy_id` depend on these keys and their order.
"""
_OPTIONAL_KEYS = ("result_shift",)
"""Stored only if nonzero, so that a network without them keeps its `policy_id`."""
_ELEMENT_TYPES: dict[str, type] = {
    "inputs": Signal,
    "outputs": Signal,
    "integer_inputs": IntegerInput,
    "features": IntegerFeature,
    "layers": IntegerLayer,
    "groups": NeuronGroup,
    "integer_outputs": IntegerOutput,
}


def _serialize_value(value: Any) -> Any:
    return _serialize_record(value) if is_dataclass(value) else value.tolist()


def _serialize_record(record: Any) -> dict[str, Any]:
    values = (getattr(record, field.name) for field in fields(record))
    entry = dict(zip(_STORED_KEYS[type(record)].split(), values, strict=True))
    if isinstance(record, Signal):  # The limits are strings, because JSON has no infinity.
        entry |= {key: repr(float(entry[key])) for key in ("low", "high")}
    return {key: value for key, value in entry.items() if key not in _OPTIONAL_KEYS or value}


def _parse_record[Record](record_type: type[Record], entry: dict[str, Any]) -> Record:
    def parse_value(key: str) -> Any:
        if key in _ELEMENT_TYPES:
            return tuple(_parse_record(_ELEMENT_TYPES[key], element) for element in entry[key])
        if key in _OPTIONAL_KEYS:
            return entry.get(key, 0)
        if key in ("weight", "bias"):
            return np.array(entry[key], np.int64)
        return float(entry[key]) if record_type is Signal and key in ("low", "high") else entry[key]

    return record_type(*map(parse_value, _STORED_KEYS[record_type].split()))
