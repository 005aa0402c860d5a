"""Small ONNX files, built node by node or by torch's exporter."""

import warnings

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def make_node(operator, inputs, outputs, **attributes):
    return helper.make_node(operator, inputs.split(","), outputs.split(","), **attributes)


def save_graph(path, nodes, constants, inputs=None, outputs=("y",), opset=17, **save_options):
    """Save a float32 graph, by default from `x` (batch, 3) to `y`."""
    arrays = {name: np.asarray(value) for name, value in constants.items()}
    tensors = [
        numpy_helper.from_array(array.astype("f") if array.dtype.kind == "f" else array, name)
        for name, array in arrays.items()
    ]
    graph = helper.make_graph(
        nodes,
        "graph",
        [_declare_tensor(name, shape) for name, shape in (inputs or {"x": ["n", 3]}).items()],
        [_declare_tensor(name, [None, None]) for name in outputs],
        tensors,
    )
    domains = {node.domain for node in nodes} - {""}
    opsets = [helper.make_opsetid("", opset), *(helper.make_opsetid(d, 1) for d in domains)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path, **save_options)
    return path


def _declare_tensor(name, shape):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def export_module(path, module, example_input, **options):
    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module, example_input, path, dynamo=False, **{"input_names": ["x"]} | options
        )
    return path
