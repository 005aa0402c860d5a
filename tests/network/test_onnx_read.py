import numpy as np
import onnx
import pytest
import torch
from torch import nn

from mpc2c.errors import InputError
from mpc2c.network.onnx_read import read_onnx
from support.onnx_graphs import export_module, make_node, save_graph

RANGE = [(-2, 3)]
rng = np.random.default_rng(0)
X = rng.uniform(*RANGE[0], (200, 3))
W, B, V = (rng.normal(size=size).astype("f").astype(float) for size in [(3, 3), 3, (3, 2)])
POSITIVE = np.array([0.5, 1.0, 2.0])
CONSTANTS = {
    **{"W": W, "B": B, "V": V, "row": B[None], "positive": POSITIVE, "negative": -POSITIVE},
    **{"half": 0.5, "two": 2.0, "zero": [0], "one": [1], "rest": [-1], "columns": [2, 0]},
    **{"kernel": W[..., None], "thirds": [1, 1, 1], "twice": [1, 2]},
}
HIDDEN = make_node("MatMul", "x,W", "h")
ML = {"domain": "ai.onnx.ml"}


def relu(values):
    return np.maximum(values, 0)


def wrap_in_layers(*nodes):
    """Put `nodes`, which map `h` to `a`, between the layers h = x W and y = a V."""
    return [HIDDEN, *nodes, make_node("MatMul", "a,V", "y")]


H = X @ W
GRAPHS = {
    "gemm_attributes": (
        [make_node("Gemm", "x,W,B", "y", alpha=0.5, beta=-2.0, transB=1)],
        0.5 * X @ W.T - 2 * B,
    ),
    "gemm_scalar_bias": ([make_node("Gemm", "x,W,half", "y")], H + 0.5),
    "gemm_row_bias": ([make_node("Gemm", "x,W,row", "y")], H + B),
    "gemm_no_bias": ([make_node("Gemm", "x,W", "y")], H),
    "gemm_input_second": (
        [make_node("Gemm", "W,x", "t", transA=1, transB=1), make_node("Transpose", "t", "y")],
        H,
    ),
    "bias_first": ([HIDDEN, make_node("Add", "B,h", "y")], H + B),
    "subtracted_from_constant": ([HIDDEN, make_node("Sub", "B,h", "y")], B - H),
    "weights_through_operators": (
        [
            make_node("Identity", "W", "i"),
            make_node("Transpose", "i", "t"),
            make_node("MatMul", "x,t", "y"),
        ],
        X @ W.T,
    ),
    "reshape_by_computed_shape": (
        [
            make_node("Shape", "x", "shape"),
            make_node("Gather", "shape,zero", "batch"),
            make_node("Concat", "batch,one,rest", "target", axis=0),
            make_node("Reshape", "x,target", "deep"),
            make_node("Flatten", "deep", "flat"),
            make_node("MatMul", "flat,W", "y"),
        ],
        H,
    ),
    "scikit_pipeline": (
        [
            make_node("Scaler", "x", "s", offset=list(B), scale=list(POSITIVE), **ML),
            make_node("ArrayFeatureExtractor", "s,columns", "e", **ML),
            make_node("Cast", "e", "c", to=onnx.TensorProto.FLOAT),
            make_node("LinearRegressor", "c", "y", coefficients=[1.0, 3.0], intercepts=[2.0], **ML),
        ],
        ((X - B) * POSITIVE)[:, [2, 0]] @ [[1], [3]] + 2,
    ),
    "batch_normalization": (
        [
            make_node(
                "BatchNormalization", "x,negative,B,B,positive", "y", epsilon=0.25, momentum=0.9
            )
        ],
        (X - B) / np.sqrt(POSITIVE + 0.25) * -POSITIVE + B,
    ),
    "einsum": ([make_node("Einsum", "W,x", "y", equation="ji,nj->ni")], H),
    "pointwise_convolution": (
        [
            make_node("Unsqueeze", "x,rest", "u"),
            make_node("Conv", "u,kernel,B", "c"),
            make_node("Squeeze", "c,rest", "y"),
        ],
        X @ W.T + B,
    ),
    "split_and_summed": (
        [
            make_node("Split", "x,thirds", "a,b,c", axis=1),
            make_node("Mean", "a,b", "m"),
            make_node("Slice", "x,zero,one,one", "s"),
            make_node("ReduceSum", "x,one", "r"),
            make_node("Sum", "m,c,s,r", "y"),
        ],
        X @ [[2.5], [1.5], [2]],
    ),
    "repeated": (
        [
            make_node("Tile", "x,twice", "t"),
            make_node("Expand", "t,one", "e"),
            make_node("FeatureVectorizer", "e,x", "y", inputdimensions=[6, 3], **ML),
        ],
        np.tile(X, 3),
    ),
    "leaky_relu_default_slope": (
        wrap_in_layers(make_node("LeakyRelu", "h", "a")),
        np.maximum(H, 0.01 * H) @ V,
    ),
    "prelu_per_neuron_slopes": (
        wrap_in_layers(make_node("PRelu", "h,positive", "a")),
        np.where(H > 0, H, POSITIVE * H) @ V,
    ),
    "leaky_relu_as_maximum": (
        wrap_in_layers(make_node("Mul", "h,half", "m"), make_node("Max", "h,m", "a")),
        np.maximum(H, H / 2) @ V,
    ),
    "absolute": (wrap_in_layers(make_node("Abs", "h", "a")), np.abs(H) @ V),
    "only_upper_limit": (wrap_in_layers(make_node("Clip", "h,,half", "a")), np.minimum(H, 0.5) @ V),
    "limits_for_each_neuron": (
        wrap_in_layers(make_node("Max", "negative,h", "m"), make_node("Min", "m,positive", "a")),
        np.clip(H, -POSITIVE, POSITIVE) @ V,
    ),
    "keras_capped_leaky_relu": (
        wrap_in_layers(
            *(
                make_node("Relu", "h", "r"),
                make_node("Min", "r,two", "up"),
                make_node("Neg", "h", "n"),
            ),
            *(
                make_node("Relu", "n", "d"),
                make_node("Mul", "d,half", "down"),
                make_node("Sub", "up,down", "a"),
            ),
        ),
        (np.clip(H, 0, 2) - relu(-H) / 2) @ V,
    ),
    "parallel_tanh_and_sigmoid": (
        wrap_in_layers(
            make_node("Tanh", "h", "t"),
            make_node("Sigmoid", "x", "s"),
            make_node("Add", "t,s", "a"),
        ),
        (np.tanh(H) + 1 / (1 + np.exp(-X))) @ V,
    ),
    "skip_connection_over_relu": (
        wrap_in_layers(make_node("Relu", "h", "r"), make_node("Add", "r,x", "a")),
        (relu(H) + X) @ V,
    ),
    "skip_connection_over_clip": (
        wrap_in_layers(make_node("Clip", "h,half,two", "r"), make_node("Add", "r,x", "a")),
        (np.clip(H, 0.5, 2) + X) @ V,
    ),
}


@pytest.mark.parametrize("opset", [13, 21])
@pytest.mark.parametrize("name", GRAPHS)
def test_graph_matches_closed_form(tmp_path, name, opset):
    nodes, expected = GRAPHS[name]
    network = read_onnx(save_graph(tmp_path / "net.onnx", nodes, CONSTANTS, opset=opset), RANGE)
    np.testing.assert_allclose(network(X), expected, atol=1e-6)
    assert network.layers[-1].activation == "linear"


def test_input_and_output_clipping_adds_no_layer(tmp_path):
    nodes = [
        make_node("Mul", "x,negative", "scaled"),
        make_node("Clip", "scaled,half,two", "c"),
        make_node("MatMul", "c,W", "h"),
        make_node("Relu", "h", "r"),
        make_node("Min", "r,positive", "m"),
        make_node("Sub", "half,m", "y"),
    ]
    network = read_onnx(save_graph(tmp_path / "net.onnx", nodes, CONSTANTS), RANGE)
    assert network.sizes == (3, 3)
    assert [(s.low, s.high) for s in network.outputs] == [(0, 0.5), (-0.5, 0.5), (-1.5, 0.5)]
    expected = 0.5 - np.clip(np.clip(-POSITIVE * X, 0.5, 2) @ W, 0, POSITIVE)
    np.testing.assert_allclose(network(X), expected, atol=1e-12)


def test_multiple_inputs_and_outputs_preserve_order_and_names(tmp_path):
    nodes = [make_node("Concat", "b,a", "x", axis=1), HIDDEN, make_node("MatMul", "x,V", "y")]
    inputs = {"a": ["n", 2], "b": ["n", 1]}
    path = save_graph(tmp_path / "net.onnx", nodes, CONSTANTS, inputs, ("y", "h"))
    network = read_onnx(path, [(-2, 3), (-4, 5), (-6, 7)])
    assert [(s.name, s.high) for s in network.inputs] == [("a[0]", 3), ("a[1]", 5), ("b", 7)]
    np.testing.assert_allclose(network(X), X[:, [2, 0, 1]] @ np.c_[V, W], atol=1e-12)


@pytest.mark.parametrize("shape", [[3], [3, 1], [3, "n"]])
def test_column_vector_input_is_read(tmp_path, shape):
    path = save_graph(
        tmp_path / "net.onnx", [make_node("MatMul", "W,x", "y")], CONSTANTS, {"x": shape}
    )
    np.testing.assert_allclose(read_onnx(path, RANGE)(X), X @ W.T, atol=1e-12)


class ScaledMlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Linear(3, 9), nn.BatchNorm1d(9), nn.ReLU(), nn.Dropout()),
            *(nn.Linear(9, 8), nn.LeakyReLU(0.2), nn.Linear(8, 7, bias=False), nn.Tanh()),
            *(nn.Linear(7, 6), nn.Hardtanh(-0.3, 0.2), nn.Linear(6, 2), nn.Sigmoid()),
        )

    def forward(self, x):
        return 4 * self.body((x.view(x.size(0), -1) - torch.tensor([1.0, 0, -1])) / 2) - 1


@pytest.mark.parametrize("opset", [9, 17])
@pytest.mark.parametrize("batch_size", [1, 5, "dynamic"])
def test_torch_export_matches_module(tmp_path, batch_size, opset):
    torch.manual_seed(0)
    module = ScaledMlp()
    module(torch.randn(50, 3) * 3)  # Updates the running statistics of the batch normalization.
    dynamic_options = {"dynamic_axes": {"x": {0: "n"}}} if batch_size == "dynamic" else {}
    example = torch.zeros(2 if dynamic_options else batch_size, 1, 3)
    path = export_module(
        tmp_path / "net.onnx", module.eval(), example, opset_version=opset, **dynamic_options
    )
    network = read_onnx(path, RANGE)
    assert network.sizes == (3, 9, 8, 7, 6, 2, 2)
    np.testing.assert_allclose(network(X), module(torch.tensor(X).float()).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.Softmax(1), "operator Softmax"),
        (nn.GLU(), "operator Mul .* gate"),
        (nn.LayerNorm(4), "operator LayerNormalization"),
        (nn.Dropout(), "Dropout .* training mode"),
        (nn.BatchNorm1d(4), "BatchNormalization .* training mode"),
    ],
)
def test_error_names_unsupported_operator(tmp_path, layer, message):
    module = nn.Sequential(nn.Linear(3, 4), layer, nn.LazyLinear(1))
    module(torch.rand(2, 3))
    training = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    path = export_module(tmp_path / "net.onnx", module, torch.rand(2, 3), **training)
    with pytest.raises(InputError, match=f"net.onnx: .*{message}"):
        read_onnx(path, RANGE)


@pytest.mark.parametrize(
    ("nodes", "changes", "message"),
    [
        ([make_node("Relu", "x", "y", domain="custom")], {}, "operator custom.Relu"),
        ([make_node("Div", "half,x", "y")], {}, "operator Div"),
        (
            [make_node("Cast", "x", "i", to=7), make_node("Cast", "i", "y", to=1)],
            {},
            "casts to int64",
        ),
        (
            wrap_in_layers(make_node("Tanh", "h", "t"), make_node("Add", "t,x", "a")),
            {},
            "skip connection bypasses a tanh",
        ),
        (wrap_in_layers(make_node("Relu", "h", "a")), {"W": W * np.nan}, "MatMul .* not finite"),
        (wrap_in_layers(make_node("Relu", "h", "a")), {"W": V.T}, "MatMul .* cannot be evaluated"),
        (wrap_in_layers(make_node("Relu", "h", "a")), {"W": W * 0}, "do not depend on its inputs"),
        (
            wrap_in_layers(make_node("Relu", "h", "a")),
            {"W": np.ones((3, 400_000))},
            "too large for the chip",
        ),
        (
            wrap_in_layers(make_node("Relu", "h", "a")),
            {"W": np.ones((3, 20_000))},
            "too large for the chip",
        ),
        ([make_node("Relu", "missing", "y")], {}, "corrupt"),
        # Tracing one sample succeeds, but the samples of a batch are not independent.
        (
            [make_node("ReduceMean", "x", "m", axes=[0]), make_node("Add", "x,m", "y")],
            {},
            "differs from",
        ),
    ],
)
def test_unrepresentable_graph_is_rejected(tmp_path, nodes, changes, message):
    path = save_graph(tmp_path / "net.onnx", nodes, CONSTANTS | changes)
    with pytest.raises(InputError, match=message):
        read_onnx(path, RANGE)


def test_local_function_with_newest_opset_is_read(tmp_path):
    text = f"""
    <ir_version: {onnx.IR_VERSION}, opset_import: ["": {onnx.defs.onnx_opset_version()}, "own": 1]>
    net (double[n, 3] x) => (double[n, 3] y) {{ y = own.halved(x) }}
    <domain: "own", opset_import: ["": {onnx.defs.onnx_opset_version()}]>
    halved (a) => (b) {{
        half = Constant<value_float = 0.5>()
        like = CastLike(half, a)
        b = Mul(a, like)
    }}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "net.onnx")
    np.testing.assert_allclose(read_onnx(tmp_path / "net.onnx", RANGE)(X), X / 2)


def test_weight_exported_as_graph_input_is_rejected(tmp_path):
    inputs = {"x": ["n", 3], "normalization/Sub/y:0": [1, 3]}
    nodes = [make_node("Sub", "x,normalization/Sub/y:0", "y")]
    with pytest.raises(InputError, match=r"Sub/y:0.* weight that the exporter omitted"):
        read_onnx(save_graph(tmp_path / "net.onnx", nodes, {}, inputs), RANGE)


def test_external_data_is_read_and_rejected_if_truncated_or_missing(tmp_path):
    options = {"save_as_external_data": True, "location": "net.data", "size_threshold": 0}
    path = save_graph(tmp_path / "net.onnx", [make_node("MatMul", "x,W", "y")], {"W": W}, **options)
    np.testing.assert_allclose(read_onnx(path, RANGE)(X), H, atol=1e-12)
    (tmp_path / "net.data").write_bytes(bytes(8))
    with pytest.raises(InputError, match=r"external data file net\.data"):
        read_onnx(path, RANGE)
    (tmp_path / "net.data").unlink()
    with pytest.raises(InputError, match=r"external data file net\.data"):
        read_onnx(path, RANGE)


def test_corrupt_file_raises_only_input_error(tmp_path):
    path = save_graph(tmp_path / "net.onnx", GRAPHS["skip_connection_over_clip"][0], CONSTANTS)
    content, rng = path.read_bytes(), np.random.default_rng(1)
    for end in range(0, len(content) - 10, 23):
        path.write_bytes(content[:end])
        with pytest.raises(InputError, match="corrupt"):
            read_onnx(path, RANGE)
    rejected_count = 0
    for _ in range(300):
        flipped = bytearray(content)
        flipped[rng.integers(len(content))] ^= 1 << rng.integers(8)
        path.write_bytes(flipped)
        try:
            read_onnx(path, RANGE)
        except InputError:
            rejected_count += 1
    assert rejected_count > 100


def test_error_names_missing_file(tmp_path):
    with pytest.raises(InputError, match=r"absent\.onnx: cannot read"):
        read_onnx(tmp_path / "absent.onnx", RANGE)


@pytest.mark.parametrize(
    ("ranges", "message"),
    [(None, "has 3 inputs"), (RANGE * 2, "has 3 inputs"), ([(1, 1)], "finite, with LO < HI")],
)
def test_invalid_ranges_are_rejected(tmp_path, ranges, message):
    path = save_graph(tmp_path / "net.onnx", GRAPHS["bias_first"][0], CONSTANTS)
    with pytest.raises(InputError, match=message):
        read_onnx(path, ranges)
