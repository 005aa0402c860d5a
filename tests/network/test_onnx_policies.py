"""Policies as reinforcement-learning libraries export them. onnxruntime is the reference."""

from itertools import pairwise

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.distributions import Normal

from mpc2c.errors import InputError
from mpc2c.integer.quantize import quantize
from mpc2c.network.onnx_read import read_onnx
from mpc2c.validation.accuracy import validate_conversion
from support.onnx_graphs import export_module, make_node, save_graph

RANGE = [(-2, 3)]
rng = np.random.default_rng(0)
X = rng.uniform(*RANGE[0], (50, 3)).astype("f")
CONSTANTS = {
    **{"W": 4 * rng.normal(size=(3, 4)), "V": rng.normal(size=(4, 2)), "each": [0.5, 1, 2, 3]},
    **{"zero": 0.0, "half": 0.5, "one": 1.0, "two": 2.0, "three": 3.0, "threshold": 20.0},
    **{"rsqrt2": 0.5**0.5, "gain": (2 / np.pi) ** 0.5, "cubic": 0.044715},
}
ML = {"domain": "ai.onnx.ml"}


def run_reference(path, output_names, points=X, **other_feeds):
    session = onnxruntime.InferenceSession(path)
    name = session.get_inputs()[0].name
    rows = [session.run(output_names, {name: point[None], **other_feeds}) for point in points]
    return np.array([np.concatenate(row, axis=None) for row in rows])


def assert_matches_reference(network, path, output_names=None, **other_feeds):
    expected = run_reference(path, output_names, **other_feeds)
    np.testing.assert_allclose(network(X), expected, rtol=1e-5, atol=2e-5)


def create_mlp(sizes, activation):
    """Return linear layers, each followed by `activation`."""
    torch.manual_seed(0)
    pairs = ((nn.Linear(m, n), activation) for m, n in pairwise(sizes))
    return nn.Sequential(*(module for pair in pairs for module in pair))


def parse_nodes(text):
    """Parse statements of the form `output=Operator(input,input)`."""
    statements = (statement.rstrip(")").replace("(", "=").split("=") for statement in text.split())
    return [make_node(operator, inputs, output) for output, operator, inputs in statements]


def save_hidden_layer(path, nodes, opset=17):
    """Save `nodes`, which map `h` to `a`, between the layers h = x W and y = a V."""
    nodes = parse_nodes(nodes) if isinstance(nodes, str) else nodes
    nodes = [make_node("MatMul", "x,W", "h"), *nodes, make_node("MatMul", "a,V", "y")]
    return save_graph(path / "net.onnx", nodes, CONSTANTS, opset=opset)


@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (nn.ELU(), "elu"),
        (nn.ELU(0.3), "elu"),
        (nn.SELU(), "elu"),
        (nn.SiLU(), "silu"),
        (nn.GELU(), "gelu"),
        (nn.GELU("tanh"), "gelu_tanh"),
        (nn.Softplus(), "softplus"),
        (nn.Softplus(2.5), "softplus"),
    ],
)
def test_torch_activation_is_read_as_one_layer(tmp_path, activation, expected, opset):
    module = create_mlp((3, 5, 4, 2), activation)[:-1]
    path = export_module(tmp_path / "net.onnx", module, torch.zeros(1, 3), opset_version=opset)
    network = read_onnx(path, RANGE)
    assert network.sizes == (3, 5, 4, 2)
    assert [layer.activation for layer in network.layers] == [expected, expected, "linear"]
    assert_matches_reference(network, path)


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ([make_node("Celu", "h", "a", alpha=3.0)], "elu"),
        ("g=Greater(h,zero) e=Exp(h) m=Sub(e,one) s=Mul(m,half) a=Where(g,h,s)", "elu"),
        ("s=Sigmoid(h) a=Mul(s,h)", "silu"),
        ("b=Mul(h,three) s=Sigmoid(b) a=Mul(h,s)", "silu"),
        ("b=Add(h,each) s=Sigmoid(b) a=Mul(b,s)", "silu"),
        ("m=Mul(half,h) s=Mul(h,rsqrt2) e=Erf(s) p=Add(one,e) a=Mul(m,p)", "gelu"),
        (
            "c=Pow(h,three) k=Mul(cubic,c) s=Add(h,k) g=Mul(gain,s) t=Tanh(g) p=Add(t,one)"
            " m=Mul(half,p) a=Mul(h,m)",
            "gelu_tanh",
        ),
        ("s=Softplus(h) g=Greater(h,threshold) a=Where(g,h,s)", "softplus"),
        (
            "b=Mul(h,two) s=Softplus(b) d=Div(s,two) g=Greater(b,threshold) a=Where(g,h,d)",
            "softplus",
        ),
        ("e=Exp(h) p=Add(e,one) a=Log(p)", "softplus"),
    ],
)
def test_expanded_activation_is_read_as_one_layer(tmp_path, nodes, expected):
    path = save_hidden_layer(tmp_path, nodes)
    network = read_onnx(path, RANGE)
    assert (network.sizes, network.layers[0].activation) == ((3, 4, 2), expected)
    assert_matches_reference(network, path)


def test_swish_operator_is_read(tmp_path):
    path = save_hidden_layer(tmp_path, [make_node("Swish", "h", "a", alpha=1.5)], opset=24)
    assert_matches_reference(read_onnx(path, RANGE), path)


@pytest.mark.parametrize("operator", ["Elu", "Softplus"])
def test_skip_connection_passes_through_smooth_rectifier(tmp_path, operator):
    path = save_hidden_layer(tmp_path, f"s={operator}(h) a=Add(s,h)")
    assert_matches_reference(read_onnx(path, RANGE), path)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("s=Softplus(h) g=Greater(h,three) a=Where(g,h,s)", "Greater .* not supported"),
        ("b=Mul(h,each) s=Sigmoid(b) a=Mul(h,s)", "Mul .* not supported"),
        ("b=Add(h,half) s=Sigmoid(b) a=Mul(h,s)", "Mul .* not supported"),
        ("e=Erf(h) p=Add(e,half) a=Mul(h,p)", "Erf .* not supported"),
        ([make_node("Elu", "h", "a", alpha=3.0)], "Elu .* alpha=3"),
    ],
)
def test_function_that_only_resembles_a_rectifier_is_rejected(tmp_path, nodes, message):
    with pytest.raises(InputError, match=f"output 'y', the operator {message}"):
        read_onnx(save_hidden_layer(tmp_path, nodes), RANGE)


class PpoPolicy(nn.Module):
    """Returns the deterministic action, the value and the log probability, as SB3's PPO does."""

    def __init__(self):
        super().__init__()
        self.actor = create_mlp((3, 8, 8, 2), nn.Tanh())[:-1]
        self.critic = create_mlp((3, 6, 6, 1), nn.Tanh())[:-1]
        self.log_std = nn.Parameter(torch.tensor([-0.5, 0.2]))

    def forward(self, observation):
        features = observation.float().flatten(1)
        mean = self.actor(features)
        distribution = Normal(mean, torch.ones_like(mean) * self.log_std.exp())
        log_probability = distribution.log_prob(distribution.mean).sum(dim=1)
        return distribution.mean.reshape(-1, 2), self.critic(features), log_probability


class SacActor(nn.Module):
    """Its standard deviation depends on the input, and only its shape reaches the action."""

    def __init__(self):
        super().__init__()
        self.body = create_mlp((3, 8, 8), nn.ReLU())
        self.mean, self.log_std = nn.Linear(8, 2), nn.Linear(8, 2)

    def forward(self, observation):
        latent = self.body(observation.float().flatten(1))
        mean, std = self.mean(latent), self.log_std(latent).clamp(-20, 2).exp()
        return torch.tanh(Normal(mean, torch.ones_like(mean) * std).mean)


class GodotPolicy(nn.Module):
    def __init__(self, actor):
        super().__init__()
        self.actor = actor

    def forward(self, observation, state):
        return self.actor(observation), state


class NormalizedActor(nn.Module):
    """An ELU actor behind an observation normalizer, as Isaac Lab exports rsl_rl's."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([[0.5, -1, 0]]))
        self.register_buffer("std", torch.tensor([[0.3, 2, 1]]))
        self.actor = create_mlp((3, 16, 16, 16, 2), nn.ELU())[:-1]

    def forward(self, observation):
        return self.actor((observation - self.mean) / (self.std + 0.01))


@pytest.mark.parametrize(
    ("outputs", "sizes"),
    [(None, (3, 14, 14, 4)), (["actions"], (3, 8, 8, 2)), (["values", "actions"], (3, 14, 14, 3))],
)
def test_ppo_export_is_read_with_selected_outputs(tmp_path, outputs, sizes):
    options = {"opset_version": 17, "output_names": ["actions", "values", "log_prob"]}
    path = export_module(tmp_path / "ppo.onnx", PpoPolicy(), torch.zeros(1, 3), **options)
    network = read_onnx(path, RANGE, outputs)
    assert network.sizes == sizes
    assert_matches_reference(network, path, outputs)


def test_sac_export_is_read_without_its_standard_deviation(tmp_path):
    options = {"opset_version": 17, "dynamic_axes": {"x": {0: "n"}}}
    path = export_module(tmp_path / "sac.onnx", SacActor(), torch.zeros(1, 3), **options)
    assert b"Exp" in path.read_bytes().replace(b"Expand", b"")
    network = read_onnx(path, RANGE)
    assert network.sizes == (3, 8, 8, 2, 2)
    assert_matches_reference(network, path)


def export_godot_policy(directory, actor):
    inputs, outputs = ["obs", "state_ins"], ["output", "state_outs"]
    return export_module(
        directory / "godot.onnx",
        GodotPolicy(actor),
        (torch.zeros(1, 3), torch.zeros(1)),
        opset_version=17,
        input_names=inputs,
        output_names=outputs,
        dynamic_axes={name: {0: "batch_size"} for name in inputs + outputs},
    )


@pytest.mark.parametrize("create_actor", [lambda: PpoPolicy().actor, SacActor])
def test_godot_export_converts_without_its_placeholder_state(tmp_path, create_actor):
    path = export_godot_policy(tmp_path, create_actor())
    network = read_onnx(path, RANGE * 3)
    assert [signal.name for signal in network.inputs] == ["obs[0]", "obs[1]", "obs[2]"]
    assert [signal.name for signal in network.outputs] == ["output[0]", "output[1]"]
    assert_matches_reference(network, path, ["output"], state_ins=np.zeros(1, "f"))
    assert validate_conversion(path, quantize(network)).passed


def test_unused_input_is_kept_if_it_has_its_own_range(tmp_path):
    path = export_godot_policy(tmp_path, PpoPolicy().actor)
    network = read_onnx(path, RANGE * 4)
    assert network.inputs[-1].name == "state_ins"
    assert validate_conversion(path, quantize(network)).passed


def test_isaac_lab_export_converts_within_tolerance(tmp_path):
    path = export_module(
        tmp_path / "policy.onnx", NormalizedActor(), torch.zeros(1, 3), opset_version=11
    )
    network = read_onnx(path, RANGE)
    assert network.sizes == (3, 16, 16, 16, 2)
    expected = run_reference(path, None)
    assert (abs(quantize(network)(X) - expected) < 0.002 * np.ptp(expected, axis=0)).all()


def test_error_names_node_and_output_and_other_outputs_convert(tmp_path):
    nodes = parse_nodes("h=MatMul(x,W) e=Exp(h) spread=Add(e,noise) y=MatMul(h,V)")
    nodes.append(make_node("Custom", "h", "extra", domain="custom"))
    inputs = {"x": ["n", 3], "noise": ["n", 4]}
    path = save_graph(tmp_path / "net.onnx", nodes, CONSTANTS, inputs, ("spread", "y", "extra"))
    with pytest.raises(InputError, match=r"output 'spread', .* Exp \(node 'e'\).* --outputs y$"):
        read_onnx(path, RANGE)
    with pytest.raises(InputError, match="no output 'z': choose from spread, y, extra"):
        read_onnx(path, RANGE, ["z"])
    expected = X @ CONSTANTS["W"] @ CONSTANTS["V"]
    np.testing.assert_allclose(read_onnx(path, RANGE, ["y"])(X), expected, atol=1e-5)


def test_shape_that_depends_on_values_is_rejected(tmp_path):
    nodes = parse_nodes("r=Relu(h) i=NonZero(r) n=Size(i) c=CastLike(n,h) a=Add(h,c)")
    with pytest.raises(InputError, match="operator NonZero"):
        read_onnx(save_hidden_layer(tmp_path, nodes), RANGE)


def save_imputer(directory, replacements=(0.7, 0.7, 0.7), **attributes):
    imputer = make_node("Imputer", "x", "i", imputed_value_floats=replacements, **attributes, **ML)
    return save_graph(directory / "net.onnx", [imputer, make_node("MatMul", "i,W", "y")], CONSTANTS)


@pytest.mark.parametrize(
    ("attributes", "ranges", "message"),
    [
        ({}, RANGE, "replaces 0 by 0.7 in entry 0"),
        ({}, [(1, 2), (1, 2), (0, 2)], "replaces 0 by 0.7 in entry 2"),
        ({"replaced_value_float": -1.0}, RANGE, "replaces -1 by 0.7"),
    ],
)
def test_imputer_with_sentinel_in_domain_is_rejected(tmp_path, attributes, ranges, message):
    with pytest.raises(InputError, match=f"output 'y', the operator Imputer .* {message}"):
        read_onnx(save_imputer(tmp_path, **attributes), ranges)


@pytest.mark.parametrize(
    "attributes",
    [{"replaced_value_float": np.nan}, {"replaced_value_float": -999.0}, {"replacements": [0.0]}],
)
def test_imputer_that_changes_no_input_in_domain_is_read(tmp_path, attributes):
    path, points = save_imputer(tmp_path, **attributes), np.vstack([X, np.zeros(3, "f")])
    expected = run_reference(path, None, points)
    np.testing.assert_allclose(read_onnx(path, RANGE)(points), expected, atol=1e-5)
