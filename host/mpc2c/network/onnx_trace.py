"""Symbolic execution of an ONNX graph for one sample, with tensors of affine forms of neurons.

Affine operators are not reimplemented. The matrix of each is identified by running ONNX's reference
implementation on unit vectors, so attributes, broadcasting and opsets keep ONNX's semantics.

An unsupported node is an error only if an output needs its values. Its result may be read for its
shape alone, or be part of an activation that the exporter wrote as several nodes.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from mpc2c.errors import InputError
from mpc2c.network.dense import MAX_ELU_ALPHA
from mpc2c.network.neuron_graph import Neuron, NeuronGraph
from mpc2c.network.onnx_patterns import (
    RECTIFIER_OPERATORS,
    ScaledRectifier,
    fit_rectifier,
    list_elementwise_subgraphs,
    parse_rectifier,
)
from mpc2c.signals import Array

_AFFINE_IN_ALL_OPERANDS = {"Add", "Sub", "Sum", "Mean", "Concat", "FeatureVectorizer"}
_PRODUCTS = {"Mul", "MatMul", "Gemm", "Einsum"}
_AFFINE_IN_FIRST_OPERAND = {
    *("Div", "Neg", "BatchNormalization", "Conv", "ReduceSum", "ReduceMean"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"),
    *("Gather", "Slice", "Split", "Scaler", "LinearRegressor", "ArrayFeatureExtractor"),
}
_IDENTITIES = {"Identity", "Dropout", "Cast", "CastLike", "Imputer"}
_ACTIVATIONS = {
    *("Relu", "LeakyRelu", "PRelu", "Abs", "Tanh", "Sigmoid"),
    *("Clip", "Min", "Max", "HardSigmoid", *RECTIFIER_OPERATORS),
}
_SHAPE_QUERIES = {"Shape", "Size"}
_SHAPES_FROM_VALUES = {"Range", "Unique", "Resize", "Upsample"}
"""Operators for which the values of a floating-point operand set the shape of the result."""
_SUPPORTED = set.union(
    _AFFINE_IN_ALL_OPERANDS, _PRODUCTS, _AFFINE_IN_FIRST_OPERAND, _IDENTITIES, _ACTIVATIONS
)
_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")
_REMEDY = (
    "use dense layers with ReLU, leaky ReLU, ELU, SiLU, GELU, softplus, tanh, sigmoid, clipping"
    " and scaling"
)

_PROBE_MAGNITUDE = 2.0**80
"""Scales the unit vectors. The bias is then lost in rounding, so weights are recovered exactly."""
_MAX_FINITE_LIMIT = 1e38
"""Exporters write the largest float32 for an absent limit of `Clip`."""
_FLOAT32_TOLERANCE = 1e-6


@dataclass(frozen=True, eq=False)
class SymbolicTensor:
    """A tensor that depends on the graph's input."""

    forms: Array
    """Shape (*tensor shape, units)."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.forms.shape[:-1]

    @property
    def flat_forms(self) -> Array:
        return self.forms.reshape(-1, self.forms.shape[-1])


@dataclass(frozen=True, eq=False)
class _OpaqueTensor:
    """A tensor that no dense network computes."""

    reason: str
    """The error message, for the first node that failed on the way to it."""
    shape: tuple[int, ...] | None
    """None unless the tensor is floating point, and has the same shape for every input."""


type Operand = SymbolicTensor | _OpaqueTensor | Array | None


def trace_graph(
    model: ModelProto,
    input_shapes: dict[str, tuple[int, ...]],
    output_names: Sequence[str],
    domain: tuple[Array, Array],
    batch_size: int = 1,
) -> tuple[NeuronGraph, list[Array]]:
    """Return the neurons between the named tensors, and each output's forms, (entries, units).

    `domain` bounds the entries of the inputs. `batch_size` is the batch size that the exporter may
    have fixed in `Reshape` nodes.
    """
    input_sizes = [int(np.prod(shape)) for shape in input_shapes.values()]
    graph = NeuronGraph(sum(input_sizes))
    tracer = _Tracer(model, graph, domain, batch_size)
    tensors = tracer.tensors
    for initializer in model.graph.initializer:
        tensors[initializer.name] = _promote_floats(numpy_helper.to_array(initializer))
    input_forms = np.split(np.eye(len(graph))[1:], np.cumsum(input_sizes)[:-1])
    for (name, shape), forms in zip(input_shapes.items(), input_forms, strict=True):
        tensors[name] = SymbolicTensor(forms.reshape(*shape, -1))
    for node in find_required_nodes(model, set(tensors), output_names):
        tracer.trace_node(node)
    outputs = {name: tensors[name] for name in output_names}
    valid_names = [name for name in outputs if not isinstance(outputs[name], _OpaqueTensor)]
    for name, tensor in outputs.items():
        if isinstance(tensor, _OpaqueTensor):
            selection = f". Or omit that output, with --outputs {','.join(valid_names)}"
            raise InputError(
                f"for its output {name!r}, {tensor.reason}{selection if valid_names else ''}"
            )
    return graph, [graph.pad_forms(_to_symbolic(outputs[name]).flat_forms) for name in output_names]


def find_required_nodes(
    model: ModelProto, available: set[str], output_names: Sequence[str]
) -> list[NodeProto]:
    """Return the nodes that compute `output_names` from the tensors `available`, in order."""
    missing, nodes = set(output_names) - available, []
    for node in reversed(model.graph.node):
        if missing & set(node.output):
            nodes.append(node)
            missing = (missing - set(node.output)) | (set(node.input) - available)
    if missing:
        raise InputError(f"its graph lacks the tensor {min(missing)!r} or was edited after export")
    return nodes[::-1]


def _describe_node(node: NodeProto) -> str:
    operator = node.op_type if node.domain in _DOMAINS else f"{node.domain}.{node.op_type}"
    return f"the operator {operator} (node {node.name or node.output[0]!r})"


def _promote_floats(array: Any) -> Array:
    """Convert every floating-point type to float64."""
    array = np.asarray(array)
    return array if array.dtype.kind in "iubOU" else array.astype(float)


def _to_symbolic(operand: Operand) -> SymbolicTensor:
    if isinstance(operand, SymbolicTensor):
        return operand
    return SymbolicTensor(np.asarray(operand, float)[..., None])


def _replace_symbolic_with_zeros(operands: list[Any]) -> list[Any]:
    return [np.zeros(x.shape or ()) if _is_variable(x) else x for x in operands]


def _is_variable(operand: Operand) -> bool:
    return isinstance(operand, SymbolicTensor | _OpaqueTensor)


def _fold_constant(operand: Operand) -> Operand:
    """Replace a symbolic tensor that does not depend on the input, such as x - x, by its value."""
    if isinstance(operand, SymbolicTensor) and not operand.forms[..., 1:].any():
        return operand.forms[..., 0]
    return operand


def _is_evaluable(node: NodeProto) -> bool:
    return node.domain in _DOMAINS and not node.op_type.startswith(("Random", "If", "Loop"))


class _Tracer:
    def __init__(
        self, model: ModelProto, graph: NeuronGraph, domain: tuple[Array, Array], batch_size: int
    ) -> None:
        self.tensors: dict[str, Any] = {"": None}
        """The `Operand` of each name."""
        self._traced_nodes: list[NodeProto] = []
        self._graph, self._domain = graph, domain
        self._batch_size = batch_size
        self._opsets = {opset.domain: opset.version for opset in model.opset_import}
        self._opsets.setdefault("", self._opsets.get("ai.onnx", 1))

    def trace_node(self, node: NodeProto) -> None:
        """Add the results of `node` to `tensors`."""
        self._traced_nodes.append(node)
        operands = [self.tensors[name] for name in node.input]
        with np.errstate(all="ignore"):
            try:
                results = self._apply_checked_node(node, list(operands))
            except InputError as error:
                results = self._match_rectifier() or self._make_opaque(node, operands, str(error))
        named_results = zip(node.output, map(_fold_constant, results), strict=False)
        self.tensors |= {name: result for name, result in named_results if name}

    def _apply_checked_node(self, node: NodeProto, operands: list[Any]) -> Sequence[Operand]:
        try:
            results = self._apply_node(node, operands)
        except InputError:
            raise
        except Exception as error:  # The reference operators propagate any NumPy exception.
            raise InputError(f"{_describe_node(node)} cannot be evaluated ({error})") from error
        symbolic = (result for result in results if isinstance(result, SymbolicTensor))
        if not all(np.isfinite(result.forms).all() for result in symbolic):
            raise InputError(
                f"{_describe_node(node)} has weights that are not finite: train it again"
            )
        return results

    def _match_rectifier(self) -> list[SymbolicTensor]:
        """Return the last node's result, if that is a smooth rectifier of an earlier tensor."""
        variables = {name for name, tensor in self.tensors.items() if _is_variable(tensor)}
        for root, nodes in list_elementwise_subgraphs(self._traced_nodes, variables):
            if not isinstance(tensor := self.tensors[root], SymbolicTensor):
                continue
            names = {name for node in nodes for name in node.input} - variables - {""}
            constants = {name: self.tensors[name] for name in names}
            if rectifier := fit_rectifier(
                root, tensor.shape, nodes, constants, self._create_evaluator
            ):
                return [self._apply_rectifier(tensor, rectifier)]
        return []

    def _make_opaque(
        self, node: NodeProto, operands: list[Any], reason: str
    ) -> list[_OpaqueTensor]:
        """Return the results of an unsupported node, with the shapes that it gives for zeros."""
        shapes: list[tuple[int, ...] | None] = [None] * len(node.output)
        has_shapes = all(x.shape is not None for x in operands if x is not None)
        if has_shapes and _is_evaluable(node) and node.op_type not in _SHAPES_FROM_VALUES:
            with suppress(Exception):  # `reason` then stands for the shape too.
                results = self._create_evaluator(node)(_replace_symbolic_with_zeros(operands))
                shapes = [result.shape if result.dtype.kind == "f" else None for result in results]
        return [_OpaqueTensor(reason, shape) for shape in shapes]

    def _apply_node(self, node: NodeProto, operands: list[Any]) -> Sequence[Operand]:
        operator = node.op_type
        if operator in (*_SHAPE_QUERIES, "CastLike") and operands[-1].shape is not None:
            # These read only the shape or the type of their last operand.
            operands[-1:] = _replace_symbolic_with_zeros(operands[-1:])
        if opaque := next((x for x in operands if isinstance(x, _OpaqueTensor)), None):
            raise InputError(opaque.reason)
        symbolic_indices = [i for i, x in enumerate(operands) if isinstance(x, SymbolicTensor)]
        if not _is_evaluable(node) or (symbolic_indices and operator not in _SUPPORTED):
            remedy = "export the scores without the label" if operator == "ArgMax" else _REMEDY
            raise InputError(f"{_describe_node(node)} is not supported: {remedy}")
        if not symbolic_indices:
            return self._create_evaluator(node)(operands)

        attributes = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
        _check_node(node, attributes, operands, symbolic_indices)
        if operator == "Imputer":
            self._check_imputer(node, attributes, operands[0])
        if operator in RECTIFIER_OPERATORS:
            rectifier = parse_rectifier(operator, attributes)
            if not 0 <= rectifier.alpha <= MAX_ELU_ALPHA:
                raise InputError(
                    f"{_describe_node(node)} has alpha={rectifier.alpha:g}: use an alpha from 0 to"
                    f" {MAX_ELU_ALPHA:g}"
                )
            return [self._apply_rectifier(operands[0], rectifier)]
        if operator in _IDENTITIES:
            return [operands[0], np.ones(operands[0].shape, bool)]  # Dropout also returns its mask.
        if operator in ("Min", "Max") and len(symbolic_indices) > 1:
            return [reduce(partial(self._apply_min_max, operator), map(_to_symbolic, operands))]
        if operator in _ACTIVATIONS:
            return [self._apply_activation(operator, attributes, operands, symbolic_indices[0])]
        if operator == "Reshape" and operands[1].size and operands[1][0] % self._batch_size == 0:
            operands[1] = np.r_[operands[1][0] // self._batch_size, operands[1][1:]]
        return self._apply_affine(node, operands, symbolic_indices)

    def _check_imputer(
        self, node: NodeProto, attributes: dict[str, Any], tensor: SymbolicTensor
    ) -> None:
        """An `Imputer` is the identity unless an entry of `tensor` can equal its sentinel."""
        sentinel, (low, high) = attributes.get("replaced_value_float", 0.0), self._domain
        constants, weights, neuron_weights = np.split(tensor.flat_forms, [1, 1 + len(low)], axis=1)
        centers = constants[:, 0] + weights @ (low + high) / 2
        radii = np.abs(weights) @ (high - low) / 2
        radii += _FLOAT32_TOLERANCE * (np.abs(centers) + radii)
        is_reachable = (np.abs(centers - sentinel) <= radii) | neuron_weights.any(axis=1)
        replacements = np.broadcast_to(attributes["imputed_value_floats"], tensor.shape).ravel()
        indices = np.flatnonzero(is_reachable & (replacements != sentinel))
        if np.isfinite(sentinel) and len(indices):
            raise InputError(
                f"{_describe_node(node)} replaces {sentinel:g} by {replacements[indices[0]]:g} in"
                f" entry {indices[0]} of {node.input[0]!r}, and the domain includes that value:"
                " exclude it with --range, or export with NaN as the missing value"
            )

    def _apply_rectifier(
        self, tensor: SymbolicTensor, rectifier: ScaledRectifier
    ) -> SymbolicTensor:
        def add_rectifier(form: Array) -> Array:
            neuron = Neuron(rectifier.scale * form, rectifier.kind, slope=rectifier.alpha)
            result = rectifier.gain * self._graph.add_neuron(neuron)
            result[0] += rectifier.offset
            return result

        return self._map_entries(add_rectifier, tensor)

    def _create_evaluator(self, node: NodeProto) -> Callable[[list[Any]], list[Array]]:
        """Return ONNX's reference implementation of `node`, as a function of its operands."""
        opsets = self._opsets
        if node.op_type == "BatchNormalization":
            opsets = {"": 15}  # Older reference versions use training mode if momentum is set.
        names = [name and f"operand{index}" for index, name in enumerate(node.input)]
        copy = helper.make_node(node.op_type, names, node.output, domain=node.domain)
        copy.attribute.extend(a for a in node.attribute if a.name not in ("spatial", "is_test"))
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output]
        # The evaluator ignores the opsets unless the node is wrapped in a graph.
        evaluator = ReferenceEvaluator(helper.make_graph([copy], "node", [], outputs), opsets)

        def evaluate_node(operands: list[Any]) -> list[Array]:
            feeds = {name: operand for name, operand in zip(names, operands, strict=True) if name}
            return [_promote_floats(result) for result in evaluator.run(None, feeds)]

        return evaluate_node

    def _apply_affine(
        self, node: NodeProto, operands: list[Any], symbolic_indices: list[int]
    ) -> list[SymbolicTensor]:
        evaluate_node, pad_forms = self._create_evaluator(node), self._graph.pad_forms
        probes = _replace_symbolic_with_zeros(operands)
        biases = evaluate_node(probes)
        jacobians: list[list[Array]] = [[] for _ in biases]
        for operand_index in symbolic_indices:
            entries = probes[operand_index].reshape(-1)
            for index in range(len(entries)):
                entries[index] = _PROBE_MAGNITUDE
                results = evaluate_node(probes)
                for columns, result, bias in zip(jacobians, results, biases, strict=True):
                    columns.append((result - bias) / _PROBE_MAGNITUDE)
                entries[index] = 0
        forms = np.vstack([pad_forms(operands[index].flat_forms) for index in symbolic_indices])
        return [
            SymbolicTensor(np.stack(columns, axis=-1) @ forms + pad_forms(bias[..., None]))
            for columns, bias in zip(jacobians, biases, strict=True)
        ]

    def _apply_activation(
        self, operator: str, attributes: dict[str, Any], operands: list[Any], symbolic_index: int
    ) -> SymbolicTensor:
        tensor, add_neuron = operands.pop(symbolic_index), self._graph.add_neuron
        low: Any = -np.inf
        high: Any = np.inf
        match operator:
            case "Tanh":
                return self._map_entries(lambda form: add_neuron(Neuron(form, "tanh")), tensor)
            case "Sigmoid":
                return self._map_entries(lambda form: add_neuron(Neuron(form, "sigmoid")), tensor)
            case "LeakyRelu":
                return self._apply_leaky_relu(tensor, np.array(attributes.get("alpha", 0.01)))
            case "PRelu":
                return self._apply_leaky_relu(tensor, operands[0])
            case "Abs":
                return self._apply_leaky_relu(tensor, np.array(-1.0))
            case "Relu":
                low = 0.0
            case "Max":
                low = np.max(np.broadcast_arrays(low, *operands), axis=0)
            case "Min":
                high = np.min(np.broadcast_arrays(high, *operands), axis=0)
            case "HardSigmoid":
                tensor = SymbolicTensor(attributes.get("alpha", 0.2) * tensor.forms)
                tensor.forms[..., 0] += attributes.get("beta", 0.5)
                low, high = 0.0, 1.0
            case "Clip":
                min_operand, max_operand, *_ = (*operands, None, None)
                low = attributes.get("min", low) if min_operand is None else min_operand
                high = attributes.get("max", high) if max_operand is None else max_operand
        low, high = (
            np.where(np.abs(limit) > _MAX_FINITE_LIMIT, np.copysign(np.inf, limit), limit)
            for limit in (low, high)
        )
        return self._map_entries(self._graph.add_clip, tensor, low, high)

    def _apply_min_max(
        self, operator: str, first: SymbolicTensor, second: SymbolicTensor
    ) -> SymbolicTensor:
        """Use max(a, b) = b + max(a - b, 0), and likewise for min."""
        pad_forms = self._graph.pad_forms
        limits = (0, np.inf) if operator == "Max" else (-np.inf, 0)
        difference = SymbolicTensor(pad_forms(first.forms) - pad_forms(second.forms))
        rectified = self._map_entries(self._graph.add_clip, difference, *np.array(limits))
        return SymbolicTensor(pad_forms(second.forms) + rectified.forms)

    def _apply_leaky_relu(self, tensor: SymbolicTensor, slopes: Array) -> SymbolicTensor:
        graph = self._graph

        def add_leaky_relu(form: Array, slope: float) -> Array:
            return graph.add_neuron(Neuron(form, "leaky_relu", slope=slope))

        def add_relu_pair(form: Array, slope: float) -> Array:
            positive, negative = graph.add_clip(form, 0, np.inf), graph.add_clip(form, -np.inf, 0)
            return graph.pad_forms(positive) + slope * graph.pad_forms(negative)

        fits_one_layer = np.ptp(slopes) == 0 and 0 <= slopes.flat[0] <= 1
        function = add_leaky_relu if fits_one_layer else add_relu_pair
        return self._map_entries(function, tensor, slopes)

    def _map_entries(
        self, function: Callable[..., Array], tensor: SymbolicTensor, *parameters: Array
    ) -> SymbolicTensor:
        """Apply `function(form, *parameters)` elementwise, with broadcasting."""
        flat_forms = tensor.flat_forms
        entries = np.broadcast(np.arange(len(flat_forms)).reshape(tensor.shape), *parameters)
        results = [function(flat_forms[index], *map(float, values)) for index, *values in entries]
        forms = np.array([self._graph.pad_forms(form) for form in results])
        return SymbolicTensor(forms.reshape(*entries.shape, -1))


def _check_node(
    node: NodeProto, attributes: dict[str, Any], operands: list[Any], symbolic_indices: list[int]
) -> None:
    """Reject the uses of a supported operator that no dense network can represent."""
    operator, description = node.op_type, _describe_node(node)
    if operator in _PRODUCTS:
        is_supported = len(symbolic_indices) == 1 or (
            operator == "Gemm" and symbolic_indices[:2] != [0, 1]
        )
    else:
        is_supported = symbolic_indices == [0] or operator in (
            _AFFINE_IN_ALL_OPERANDS | {"Min", "Max"}
        )
    if not is_supported:
        raise InputError(
            f"{description} is not supported when its operands {symbolic_indices} depend on the"
            f" input, as in a gate or in layer normalization: {_REMEDY}"
        )
    is_training = (
        operator == "Dropout" and len(operands) > 2 and operands[2]
    ) or (operator == "BatchNormalization" and len(node.output) > 1)  # fmt: skip
    if is_training:
        raise InputError(f"{description} is in training mode: export after model.eval()")
    target_dtype = None
    if operator == "Cast":
        target_dtype = helper.tensor_dtype_to_np_dtype(attributes["to"])
    elif operator == "CastLike":
        target_dtype = operands[1].dtype
    if target_dtype is not None and target_dtype.kind != "f":
        raise InputError(f"{description} casts to {target_dtype}: export the float network")
    if attributes.get("post_transform", b"NONE") != b"NONE":
        raise InputError(f"{description} is not supported with a post_transform")
