"""Read a dense network from any ONNX file, and verify it against the file's own graph."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
from google.protobuf.message import DecodeError
from onnx import ModelProto, external_data_helper, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from mpc2c.errors import InputError
from mpc2c.network.dense import (
    Feature,
    Network,
    compute_output_ranges,
    compute_relative_errors,
    sample_box,
)
from mpc2c.network.neuron_graph import NeuronGraph, build_layers
from mpc2c.network.onnx_trace import find_required_nodes, trace_graph
from mpc2c.network.onnx_write import FEATURES_TENSOR, UNCLIPPED_TENSOR, parse_metadata
from mpc2c.signals import Array, Signal, get_bounds, get_half_widths

type Ranges = Sequence[tuple[float, float]]

CONVERSION_TOLERANCE = 0.002
"""The maximum error of a conversion, as a fraction of an output's range."""
MAX_PARAMETER_COUNT = 1_000_000
"""Checked before any weight is loaded. It is far more than fits in an ESP32's RAM."""
MAX_FILE_BYTES = 64 << 20

_VERIFICATION_POINT_COUNT = 500
_MAX_FEATURE_MAGNITUDE = 1e30
"""Replaces an infinite feature limit in interval arithmetic."""
_FLOAT_DTYPES = {
    int(helper.np_dtype_to_tensor_dtype(dtype)): dtype
    for dtype in map(np.dtype, ("float16", "float32", "float64"))
}


def read_onnx(
    path: Path | str, ranges: Ranges | None = None, outputs: Sequence[str] | None = None
) -> Network:
    """Read the float network in an ONNX file.

    `ranges` is the input domain: one (low, high) for each input, or one for all. A file that
    mpc2c wrote records its own domain, which `ranges` can only restrict. `outputs` names the
    graph outputs to read, by default all but placeholders.
    """
    try:
        model = load_onnx_model(Path(path))
        output_names = _select_output_names(model, outputs)
        if metadata := parse_metadata(model):
            network = _read_mpc2c_model(model, metadata, ranges)
        else:
            input_names = _select_unused_inputs(model, ranges)
            model = _extract_subgraph(model, output_names, input_names)
            network = _read_external_model(model, ranges)
        _verify_network(network, ReferenceModel(model), is_own=metadata is not None)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return network


def load_reference_model(
    path: Path, inputs: Sequence[Signal], outputs: Sequence[Signal]
) -> ReferenceModel:
    """Load the part of an ONNX file that `read_onnx` read as a network with these signals."""
    model = load_onnx_model(path)
    if parse_metadata(model):
        return ReferenceModel(model)

    def get_tensor_names(values: Any, signals: Sequence[Signal]) -> list[str]:
        """Invert `_name_entries`."""
        known = {value.name for value in values}
        names = (s.name if s.name in known else re.sub(r"\[\d+\]$", "", s.name) for s in signals)
        return list(dict.fromkeys(names))

    output_names = get_tensor_names(model.graph.output, outputs)
    input_names = get_tensor_names(model.graph.input, inputs)
    return ReferenceModel(_extract_subgraph(model, output_names, input_names))


def _select_output_names(model: ModelProto, requested: Sequence[str] | None) -> list[str]:
    names = [value.name for value in model.graph.output]
    if not requested:
        placeholders = _find_placeholder_outputs(model)
        return [name for name in names if name not in placeholders] or names
    for name in requested:
        if name not in names:
            raise InputError(f"it has no output {name!r}: choose from {', '.join(names)}")
    return list(dict.fromkeys(requested))


def _find_placeholder_outputs(model: ModelProto) -> set[str]:
    """Return the copies of each input that is only copied, such as an unused recurrent state."""
    sources = {value.name: value.name for value in model.graph.input}
    used = {tensor.name for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "Identity" and node.input[0] in sources:
            sources[node.output[0]] = sources[node.input[0]]
        else:
            used |= {sources[name] for name in node.input if name in sources}
    return {name for name, source in sources.items() if source not in used}


def _select_unused_inputs(model: ModelProto, ranges: Ranges | None) -> list[str]:
    """Return the inputs to keep even if no output needs them: all, if each has its own range."""
    with suppress(InputError):  # An unused input need not be valid.
        graph_inputs = _get_graph_inputs(model)
        if 1 < len(ranges or ()) == sum(entry.size for entry in graph_inputs):
            return [entry.name for entry in graph_inputs]
    return []


def _extract_subgraph(
    model: ModelProto, output_names: Sequence[str], input_names: Sequence[str]
) -> ModelProto:
    """Return a model of only `output_names`, what they depend on, and the inputs `input_names`."""
    graph = model.graph
    sources = {"", *(entry.name for entry in (*graph.input, *graph.initializer))}
    nodes = find_required_nodes(model, sources, output_names)
    used = {*input_names, *output_names, *(name for node in nodes for name in node.input)}
    outputs = {value.name: value for value in graph.output}
    subgraph = helper.make_graph(
        nodes,
        graph.name,
        [value for value in graph.input if value.name in used],
        [outputs[name] for name in output_names],
        [tensor for tensor in graph.initializer if tensor.name in used],
    )
    return helper.make_model(
        subgraph, opset_imports=model.opset_import, ir_version=model.ir_version
    )


def load_onnx_model(path: Path) -> ModelProto:
    """Load and check a model, with its external data read and its local functions inlined."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"it is over {MAX_FILE_BYTES >> 20} MB, far too large for the chip")
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if not model.graph.output:
            raise DecodeError("it contains no graph")
        _load_external_data(model, path.parent)
        model = onnx.inliner.inline_local_functions(model)
        onnx.checker.check_model(model)
        for tensor in model.graph.initializer:
            numpy_helper.to_array(tensor)  # Raises on surplus bytes, which the checker accepts.
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror or error}") from error
    except (DecodeError, onnx.checker.ValidationError, ValueError, KeyError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"it is corrupt, or is not ONNX ({cause}): export it again") from error
    return model


def _load_external_data(model: ModelProto, directory: Path) -> None:
    attributes = (attribute for node in model.graph.node for attribute in node.attribute)
    tensors = [*model.graph.initializer, *(a.t for a in attributes if a.HasField("t"))]
    parameter_count = sum(math.prod(tensor.dims) for tensor in tensors)
    if parameter_count > MAX_PARAMETER_COUNT:
        raise InputError(
            f"with {parameter_count:,} weights it is too large for the chip: train a smaller one"
        )
    for tensor in filter(external_data_helper.uses_external_data, tensors):
        name = external_data_helper.ExternalDataInfo(tensor).location
        if not (directory / name).is_file():
            raise InputError(
                f"its external data file {name} is missing: put it in the same directory"
            )
        try:
            external_data_helper.load_external_data_for_tensor(tensor, str(directory))
        except (ValueError, OSError, onnx.checker.ValidationError) as error:
            raise InputError(f"its external data file {name} is invalid: {error}") from error


@dataclass(frozen=True)
class _GraphInput:
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    """The shape of one sample, with 1 along the batch axis."""
    batch_size: int | None
    """None if the batch axis is dynamic."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def _get_graph_inputs(model: ModelProto) -> list[_GraphInput]:
    initializers = {tensor.name for tensor in model.graph.initializer}
    right_factors = {
        node.input[1] for node in model.graph.node if node.op_type in ("MatMul", "Gemm")
    }
    graph_inputs = [
        _parse_graph_input(value, value.name in right_factors)
        for value in model.graph.input
        if value.name not in initializers
    ]
    if not graph_inputs:
        raise InputError("its outputs do not depend on any input")
    first, *others = graph_inputs
    for other in others:
        if other.batch_size != first.batch_size:
            raise InputError(
                f"its input {other.name!r} does not share the batch size of {first.name!r}, so it"
                " is probably a weight that the exporter omitted. Keras on TensorFlow does that to"
                " a Normalization layer: export with KERAS_BACKEND=torch, or use Rescaling"
            )
    return graph_inputs


def _parse_graph_input(value: onnx.ValueInfoProto, is_right_factor: bool) -> _GraphInput:
    """An input of shape (n, 1) that is the right factor of a product is one column vector."""
    tensor_type = value.type.tensor_type
    dtype = _FLOAT_DTYPES.get(tensor_type.elem_type)
    if dtype is None:
        raise InputError(f"its input {value.name!r} is not floating point: export it with floats")
    sizes = [max(dimension.dim_value, 0) for dimension in tensor_type.shape.dim]
    if len(sizes) > 1 and not any(sizes):
        raise InputError(
            f"its input {value.name!r} has only dynamic axes: export it with a fixed feature axis"
        )
    shape = tuple(size or 1 for size in sizes)
    if sizes and not sizes[0]:
        return _GraphInput(value.name, dtype, shape, None)
    if len(sizes) > 1 and all(sizes) and not (is_right_factor and sizes[1] == 1):
        # The exporter fixed the batch size to that of its example input.
        return _GraphInput(value.name, dtype, (1, *shape[1:]), sizes[0])
    return _GraphInput(value.name, dtype, shape, 1)


class ReferenceModel:
    """Runs an ONNX model unmodified, from (points, inputs) to (points, outputs)."""

    def __init__(self, model: ModelProto) -> None:
        self._graph_inputs = _get_graph_inputs(model)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session: Any
        try:
            self._session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, providers=["CPUExecutionProvider"]
            )
        except Exception:  # onnxruntime lacks some float64 kernels, and the newest opsets.
            self._session = ReferenceEvaluator(model)

    def round_to_input_dtypes(self, points: Array) -> Array:
        """Round `points` to the floating-point types of the model's inputs."""
        return np.hstack([columns for _, columns in self._split_inputs(points)]).astype(float)

    def __call__(self, points: Array) -> Array:
        point_count, input_count = points.shape
        batch_size = self._graph_inputs[0].batch_size or point_count
        batches = np.resize(points, (math.ceil(point_count / batch_size), batch_size, input_count))
        return np.vstack([self._run_batch(batch) for batch in batches])[:point_count]

    def _split_inputs(self, points: Array) -> list[tuple[_GraphInput, Array]]:
        ends = np.cumsum([entry.size for entry in self._graph_inputs])
        pairs = zip(self._graph_inputs, np.hsplit(points, ends[:-1]), strict=True)
        return [(entry, columns.astype(entry.dtype)) for entry, columns in pairs]

    def _run_batch(self, points: Array) -> Array:
        feeds = {
            entry.name: columns.reshape(entry.shape and (-1, *entry.shape[1:]))
            for entry, columns in self._split_inputs(points)
        }
        try:
            results = self._session.run(None, feeds)
            return np.hstack([np.reshape(r, (len(points), -1)) for r in results]).astype(float)
        except Exception as error:  # The two runtimes' exceptions have no other common base.
            raise InputError(f"its graph does not run ({error}): export it again") from error


def _verify_network(network: Network, reference: ReferenceModel, *, is_own: bool) -> None:
    points = sample_box(network.inputs, _VERIFICATION_POINT_COUNT, np.random.default_rng(0))
    points = reference.round_to_input_dtypes(points)
    expected = reference(points)
    # A controller may use a tiny part of its limits, which float32 does not resolve any better.
    limit_ranges = np.nan_to_num(2 * get_half_widths(network.outputs), posinf=0) * is_own
    ranges = np.maximum(compute_output_ranges(expected), limit_ranges)
    errors = compute_relative_errors(network(points), expected, ranges).max(axis=1)
    if errors.max() > CONVERSION_TOLERANCE:
        raise InputError(
            f"read as a dense network, it differs from its own graph by {100 * errors.max():.3g}%"
            f" of an output's range at the input {points[errors.argmax()]}: export it again in"
            " float32 or float64, and do not edit it afterwards"
        )


def _read_mpc2c_model(model: ModelProto, metadata: Network, ranges: Ranges | None) -> Network:
    """Complete `metadata`, a network without layers, with the layers in the graph."""
    feature_count = len(metadata.features)
    feature_forms = dict(enumerate(np.eye(1 + feature_count)[1:], 1))
    limits = np.array([min(feature.limit, _MAX_FEATURE_MAGNITUDE) for feature in metadata.features])
    shapes: dict[str, tuple[int, ...]] = {FEATURES_TENSOR: (1, feature_count)}
    graph, (forms,) = trace_graph(model, shapes, [UNCLIPPED_TENSOR], (-limits, limits))
    network = replace(metadata, layers=build_layers(graph, forms, feature_forms, -limits, limits))
    graph_counts = sum(entry.size for entry in _get_graph_inputs(model)), len(forms)
    metadata_counts = len(network.inputs), len(network.outputs)
    if graph_counts != metadata_counts:
        raise InputError(
            f"its graph has {graph_counts} inputs and outputs, but its mpc2c metadata has"
            f" {metadata_counts}: write it again"
        )
    if not ranges:
        return network
    requested = _create_input_signals([signal.name for signal in network.inputs], ranges)
    inputs = tuple(map(_intersect_ranges, network.inputs, requested, strict=True))
    return replace(network, inputs=inputs)


def _intersect_ranges(signal: Signal, requested: Signal) -> Signal:
    low, high = max(signal.low, requested.low), min(signal.high, requested.high)
    if low >= high:
        raise InputError(
            f"the range {requested.low:g}:{requested.high:g} of {signal.name} lies outside the"
            f" network's domain, {signal.low:g}:{signal.high:g}"
        )
    return signal if signal.periodic else replace(signal, low=low, high=high)


def _read_external_model(model: ModelProto, ranges: Ranges | None) -> Network:
    graph_inputs = _get_graph_inputs(model)
    shapes = {entry.name: entry.shape for entry in graph_inputs}
    tensor_names = [value.name for value in model.graph.output]
    input_names = _name_entries([(entry.name, entry.size) for entry in graph_inputs])
    inputs, batch_size = _create_input_signals(input_names, ranges), graph_inputs[0].batch_size or 1
    graph, forms = trace_graph(model, shapes, tensor_names, get_bounds(inputs), batch_size)
    output_names = _name_entries(list(zip(tensor_names, map(len, forms), strict=True)))

    # A final clip becomes the output's limits, and needs no layer.
    outputs, rows = [], []
    for name, form in zip(output_names, np.vstack(forms), strict=True):
        clip = graph.match_clip(form)
        outputs.append(
            Signal(name, "", float(clip.low), float(clip.high)) if clip else Signal(name)
        )
        rows.append(graph.pad_forms(clip.form if clip else form))
    unclipped_forms = np.array(rows)
    if not unclipped_forms[:, 1:].any():
        raise InputError("its outputs do not depend on its inputs: train it again")

    features, feature_forms = _extract_features(graph, unclipped_forms, inputs)
    ones = np.ones(len(features))
    layers = build_layers(graph, unclipped_forms, feature_forms, -ones, ones)
    return Network(inputs, tuple(outputs), features, layers)


def _name_entries(tensor_sizes: list[tuple[str, int]]) -> list[str]:
    return [
        name if size == 1 else f"{name}[{index}]"
        for name, size in tensor_sizes
        for index in range(size)
    ]


def _create_input_signals(names: list[str], ranges: Ranges | None) -> tuple[Signal, ...]:
    if not ranges or len(ranges) not in (1, len(names)):
        raise InputError(
            f"it has {len(names)} inputs, and {len(ranges or ())} ranges were given:"
            " give one --range=LO:HI for each input, or one for all"
        )
    signals = []
    for name, (low, high) in zip(names, np.broadcast_to(ranges, (len(names), 2)), strict=True):
        if not -np.inf < low < high < np.inf:
            raise InputError(f"the range {low:g}:{high:g} of {name} must be finite, with LO < HI")
        signals.append(Signal(name, "", float(low), float(high)))
    return tuple(signals)


def _extract_features(
    graph: NeuronGraph, output_forms: Array, inputs: tuple[Signal, ...]
) -> tuple[tuple[Feature, ...], dict[int, Array]]:
    """Return features normalized to [-1, 1], and the units that they replace, as forms over them.

    Those units are the inputs, and the clips of a single input: a clip takes fewer instructions
    as a feature limit than as a layer.
    """
    clips = {}
    for unit, neuron in graph.find_dependencies(output_forms, set()).items():
        sources = np.flatnonzero(neuron.form[1:])
        if neuron.kind == "clip" and len(sources) == 1 and sources[0] < len(inputs):
            clips[unit] = int(sources[0]), neuron
    if len(clips) > len({source for source, _ in clips.values()}):
        clips = {}  # Several clips of one input are a hidden layer.

    hidden = graph.find_dependencies(output_forms, set(clips)).values()
    is_used = np.vstack([output_forms, *(graph.pad_forms(n.form) for n in hidden)]).any(axis=0)
    # Each unit equals gain * clip(x[source], low, high) + shift.
    units = [(1 + i, i, 1.0, 0.0, s.low, s.high) for i, s in enumerate(inputs) if is_used[1 + i]]
    for unit, (source, neuron) in clips.items():
        gain, shift = neuron.form[1 + source], neuron.form[0]
        extremes = gain * np.array([inputs[source].low, inputs[source].high]) + shift
        low, high = sorted((np.clip(extremes, neuron.low, neuron.high) - shift) / gain)
        units.append((unit, source, gain, shift, low, high))

    features, feature_forms = [], {}
    for row, (unit, source, gain, shift, low, high) in zip(np.eye(len(units)), units, strict=True):
        center, half_range = float(low + high) / 2, float(high - low) / 2
        limit = 1.0 if unit in clips else np.inf
        features.append(Feature(source, "linear", center, half_range or 1.0, limit=limit))
        feature_forms[unit] = np.r_[gain * center + shift, gain * half_range * row]
    return tuple(features), feature_forms
