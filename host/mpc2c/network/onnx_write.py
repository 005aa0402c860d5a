"""The format of `policy.onnx`: a graph of standard operators in physical units, and JSON metadata.

The metadata holds the signals, the features and the equilibrium. The weights are only in the graph.
"""

import json
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from mpc2c.errors import InputError
from mpc2c.network.dense import GELU_TANH_COEFFICIENTS, Equilibrium, Feature, Layer, Network
from mpc2c.signals import Array, Signal, get_bounds

FEATURES_TENSOR, UNCLIPPED_TENSOR = "features", "unclipped"
"""The names of the first layer's input and the last layer's output."""

_METADATA_KEY, _METADATA_VERSION = "mpc2c", 1
# Supported by every current runtime, and pinned so that the bytes do not depend on onnx's version.
_OPSET, _IR_VERSION = 17, 8


class _GraphBuilder:
    def __init__(self, dtype: DTypeLike) -> None:
        self.dtype = np.dtype(dtype)
        self.nodes: list[NodeProto] = []
        self.initializers: list[TensorProto] = []

    def add_node(
        self, operator: str, name: str, *operands: str | ArrayLike, **attributes: Any
    ) -> str:
        """Append a node, and return the name of its output. Arrays become initializers."""
        input_names = []
        for index, operand in enumerate(operands):
            if not isinstance(operand, str):
                array = np.asarray(operand)
                array = array if array.dtype == bool else array.astype(self.dtype)
                operand = f"{name}.{index}"
                self.initializers.append(numpy_helper.from_array(array, operand))
            input_names.append(operand)
        self.nodes.append(helper.make_node(operator, input_names, [name], name, **attributes))
        return name

    def add_clip(self, name: str, tensor: str, low: Array, high: Array) -> str:
        # ONNX's Clip accepts only scalar limits.
        return self.add_node("Min", name, self.add_node("Max", f"{name}.floor", tensor, low), high)


def to_onnx(network: Network, dtype: DTypeLike = np.float32) -> bytes:
    """Serialize a model that maps `inputs` (batch, inputs) to `outputs` (batch, outputs)."""
    builder = _GraphBuilder(dtype)
    tensor = _add_features(builder, network)
    for number, layer in enumerate(network.layers, 1):
        tensor = _add_layer(builder, f"layer{number}", tensor, layer)
    tensor = builder.add_node("Identity", UNCLIPPED_TENSOR, tensor)
    builder.add_clip("outputs", tensor, *get_bounds(network.outputs))

    inputs = [_declare_tensor("inputs", network.inputs, builder.dtype)]
    outputs = [_declare_tensor("outputs", network.outputs, builder.dtype)]
    model = helper.make_model(
        helper.make_graph(builder.nodes, "policy", inputs, outputs, builder.initializers),
        producer_name="mpc2c",
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )
    helper.set_model_props(model, {_METADATA_KEY: _serialize_metadata(network)})
    return model.SerializeToString(deterministic=True)


def _declare_tensor(name: str, signals: tuple[Signal, ...], dtype: np.dtype[Any]) -> ValueInfoProto:
    description = ", ".join(f"{s.name} [{s.unit}]" if s.unit else s.name for s in signals)
    element_type = helper.np_dtype_to_tensor_dtype(dtype)
    return helper.make_tensor_value_info(name, element_type, ["batch", len(signals)], description)


def _add_features(builder: _GraphBuilder, network: Network) -> str:
    features, add_node = network.features, builder.add_node
    is_periodic = np.array([signal.periodic for signal in network.inputs])
    low, high = get_bounds(network.inputs)
    low[is_periodic], high[is_periodic] = -np.inf, np.inf
    tensor = builder.add_clip("clamped", "inputs", low, high)

    selection = np.zeros((len(network.inputs), len(features)))
    for column, feature in enumerate(features):
        selection[feature.source, column] += 1
        if feature.subtrahend is not None:
            selection[feature.subtrahend, column] -= 1
    tensor = add_node("MatMul", "selected", tensor, selection)
    tensor = offset = add_node("Sub", "offset", tensor, [feature.center for feature in features])

    is_wrapped = np.array([f.kind == "linear" and is_periodic[f.source] for f in features])
    if is_wrapped.any():
        turns = add_node("Div", "turns", offset, 2 * np.pi)
        turns = add_node("Floor", "turns.whole", add_node("Add", "turns.raised", turns, 0.5))
        correction = add_node("Mul", "excess", turns, 2 * np.pi * is_wrapped)
        tensor = add_node("Sub", "wrapped", offset, correction)
    tensor = add_node("Div", "scaled", tensor, [feature.scale for feature in features])
    limits = np.array([feature.limit for feature in features])
    if np.isfinite(limits).any():
        tensor = builder.add_clip("limited", tensor, -limits, limits)
    for kind in ("sin", "cos"):
        mask = np.array([feature.kind == kind for feature in features])
        if mask.any():
            sinusoid = add_node(kind.title(), kind, offset)
            tensor = add_node("Where", f"with_{kind}", mask, sinusoid, tensor)
    return add_node("Identity", FEATURES_TENSOR, tensor)


def _add_layer(builder: _GraphBuilder, name: str, tensor: str, layer: Layer) -> str:
    preactivation = builder.add_node("Gemm", name, tensor, layer.weight, layer.bias, transB=1)
    name = f"{name}.{layer.activation}"
    match layer.activation:
        case "linear":
            return preactivation
        case "relu" | "tanh" | "sigmoid" | "softplus":
            return builder.add_node(layer.activation.title(), name, preactivation)
        case "leaky_relu":
            # LeakyRelu would round the slope to float32.
            return builder.add_node("PRelu", name, preactivation, [layer.slope])
        case "clip":
            return builder.add_clip(name, preactivation, *np.array(layer.limits))
        case "elu":
            return builder.add_node("Elu", name, preactivation, alpha=float(layer.slope))
    gate = _add_gate(builder, f"{name}.gate", preactivation, layer.activation)
    return builder.add_node("Mul", name, preactivation, gate)


def _add_gate(builder: _GraphBuilder, name: str, tensor: str, activation: str) -> str:
    """Add `activation(x) / x` for SiLU or GELU, which have no operator in `_OPSET`."""
    add_node = builder.add_node
    if activation == "silu":
        return add_node("Sigmoid", name, tensor)
    if activation == "gelu":
        signed = add_node("Erf", f"{name}.erf", add_node("Div", f"{name}.scaled", tensor, 2**0.5))
    else:
        gain, cubic = GELU_TANH_COEFFICIENTS
        term = add_node("Mul", f"{name}.term", add_node("Pow", f"{name}.cube", tensor, 3), cubic)
        total = add_node("Add", f"{name}.sum", tensor, term)
        signed = add_node("Tanh", f"{name}.tanh", add_node("Mul", f"{name}.scaled", total, gain))
    return add_node("Mul", name, add_node("Add", f"{name}.raised", signed, 1), 0.5)


def _serialize_metadata(network: Network) -> str:
    """The keys and their order are a stored format: they do not follow the field names."""

    def omit_defaults(entry: dict[str, Any]) -> dict[str, Any]:
        # JSON has no infinity. Every field that can be infinite is so by default.
        return {key: value for key, value in entry.items() if value not in (None, np.inf, -np.inf)}

    def serialize_signal(signal: Signal) -> dict[str, Any]:
        limits = omit_defaults({"low": signal.low, "high": signal.high})
        return {"name": signal.name, "unit": signal.unit, **limits, "periodic": signal.periodic}

    def serialize_feature(feature: Feature) -> dict[str, Any]:
        return {
            "source": feature.source,
            "kind": feature.kind,
            "centre": feature.center,
            "scale": feature.scale,
            **omit_defaults({"minus": feature.subtrahend, "limit": feature.limit}),
        }

    equilibrium = network.equilibrium
    document = {
        "version": _METADATA_VERSION,
        "inputs": list(map(serialize_signal, network.inputs)),
        "outputs": list(map(serialize_signal, network.outputs)),
        "features": list(map(serialize_feature, network.features)),
        "anchor": equilibrium and {"input": equilibrium.input, "output": equilibrium.output},
    }
    return json.dumps(document, allow_nan=False, default=lambda array: array.tolist())


def parse_metadata(model: ModelProto) -> Network | None:
    """Return the network without its layers, or None if mpc2c did not write `model`."""

    def parse_signal(entry: dict[str, Any]) -> Signal:
        low, high = entry.get("low", -np.inf), entry.get("high", np.inf)
        return Signal(entry["name"], entry["unit"], low, high, entry["periodic"])

    def parse_feature(entry: dict[str, Any]) -> Feature:
        required = entry["source"], entry["kind"], entry["centre"], entry["scale"]
        return Feature(*required, entry.get("minus"), entry.get("limit", np.inf))

    text = {entry.key: entry.value for entry in model.metadata_props}.get(_METADATA_KEY)
    if text is None:
        return None
    try:
        document = json.loads(text)
        if document["version"] != _METADATA_VERSION:
            raise InputError(f"its metadata has version {document['version']}: upgrade mpc2c")
        point = document["anchor"]
        network = Network(
            tuple(map(parse_signal, document["inputs"])),
            tuple(map(parse_signal, document["outputs"])),
            tuple(map(parse_feature, document["features"])),
            (),
            Equilibrium(np.array(point["input"], float), np.array(point["output"], float))
            if point
            else None,
        )
        # Raises if a feature has an invalid input index or a value of the wrong type.
        network.compute_features(np.zeros((1, len(network.inputs))))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"its mpc2c metadata is corrupt ({error!r}): write it again") from error
    return network
