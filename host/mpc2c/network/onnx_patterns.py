"""Recognize a smooth rectifier in an ONNX graph: as one operator, or as several elementwise nodes.

Exporters expand SiLU, GELU and softplus in many ways. Instead of matching each node order, the
nodes are evaluated on a grid, and the result is compared with each rectifier.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from onnx import NodeProto

from mpc2c.network.dense import (
    MAX_ELU_ALPHA,
    SMOOTH_RECTIFIERS,
    SmoothRectifier,
    compute_rectifier_remainder,
)
from mpc2c.signals import Array

RECTIFIER_OPERATORS = ("Elu", "Selu", "Celu", "Gelu", "Softplus", "Swish")
_ELEMENTWISE_OPERATORS = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Pow", "Reciprocal", "Identity", "Cast"),
    *("Exp", "Log", "Erf", "Tanh", "Sigmoid", "Relu", "Abs", "Min", "Max", "Clip"),
    *("Where", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Not", *RECTIFIER_OPERATORS),
}
_MAX_NODE_COUNT = 16
_SELU_ALPHA, _SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875
"""The defaults of ONNX's `Selu`."""

_TAIL = np.geomspace(8, 1e6, 200)
_GRID = np.r_[-_TAIL[::-1], np.linspace(-8, 8, 1601), _TAIL]
_MIN_FINITE_RANGE = 8.0
"""Beyond this argument a sample may overflow, as that of log(1 + exp(x)) does, and is ignored."""
_FIT_TOLERANCE = 2e-6
"""It allows for float32 constants, and is far below the 5e-4 between the two forms of GELU."""

type NodeEvaluator = Callable[[list[Any]], list[Array]]


@dataclass(frozen=True)
class ScaledRectifier:
    """The function `gain * rectifier(scale * x) + offset`."""

    kind: SmoothRectifier
    alpha: float = 0.0
    """Only for ELU."""
    scale: float = 1.0
    gain: float = 1.0
    offset: float = 0.0


def parse_rectifier(operator: str, attributes: dict[str, Any]) -> ScaledRectifier:
    """Return the function of one of `RECTIFIER_OPERATORS`."""
    alpha = attributes.get("alpha", _SELU_ALPHA if operator == "Selu" else 1.0)
    match operator:
        case "Elu":
            return ScaledRectifier("elu", alpha)
        case "Selu":
            return ScaledRectifier("elu", alpha, gain=attributes.get("gamma", _SELU_GAMMA))
        case "Celu" if alpha > 0:
            return ScaledRectifier("elu", 1.0, scale=1 / alpha, gain=alpha)
        case "Swish" if alpha:
            return ScaledRectifier("silu", scale=alpha, gain=1 / alpha)
        case "Gelu":
            is_approximate = attributes.get("approximate") == b"tanh"
            return ScaledRectifier("gelu_tanh" if is_approximate else "gelu")
        case "Softplus":
            return ScaledRectifier("softplus")
    raise ValueError(f"alpha={alpha:g} must be positive")


def list_elementwise_subgraphs(
    nodes: Sequence[NodeProto], variables: set[str]
) -> Iterator[tuple[str, list[NodeProto]]]:
    """Yield each tensor of which the last node's result is an elementwise function, nearest first.

    With it come the nodes in between, in order. `variables` names the non-constant tensors.
    """
    subgraph: list[NodeProto] = []
    frontier = set(nodes[-1].output)
    for node in reversed(nodes):
        if frontier.isdisjoint(node.output):
            continue
        is_elementwise = node.op_type in _ELEMENTWISE_OPERATORS and node.domain in ("", "ai.onnx")
        if not is_elementwise or len(subgraph) == _MAX_NODE_COUNT:
            return
        subgraph = [node, *subgraph]
        frontier = frontier - set(node.output) | variables.intersection(node.input)
        if len(frontier) == 1:
            yield next(iter(frontier)), subgraph


def fit_rectifier(
    root: str,
    shape: tuple[int, ...],
    nodes: Sequence[NodeProto],
    constants: dict[str, Array],
    create_evaluator: Callable[[NodeProto], NodeEvaluator],
) -> ScaledRectifier | None:
    """Return the rectifier that `nodes` compute from the tensor `root` of `shape`, if any."""
    try:
        # Each constant must be one number for all entries, and must not enlarge the result.
        scalars = {
            name: np.unique(np.broadcast_to(constant, shape)).reshape(())
            for name, constant in constants.items()
        }
        tensors: dict[str, Any] = {"": None, root: _GRID, **scalars}
        for node in nodes:
            (tensors[node.output[0]],) = create_evaluator(node)([tensors[x] for x in node.input])
    except Exception:  # The reference operators propagate any NumPy exception.
        return None
    values = tensors[nodes[-1].output[0]]
    is_finite = np.isfinite(values)
    if values.dtype.kind != "f" or not is_finite[np.abs(_GRID) <= _MIN_FINITE_RANGE].all():
        return None
    # A factor on the argument, such as softplus's beta, is one of the constants or its reciprocal.
    factors = sorted({abs(float(x)) for x in scalars.values() if 1e-6 < abs(x) < 1e6})
    for scale, kind in product([1.0, *factors, *(1 / x for x in factors)], SMOOTH_RECTIFIERS):
        if rectifier := _fit_gain(kind, scale, _GRID[is_finite], values[is_finite]):
            return rectifier
    return None


def _fit_gain(
    kind: SmoothRectifier, scale: float, grid: Array, values: Array
) -> ScaledRectifier | None:
    """Fit the gains of the ReLU and of the remainder, whose ratio is ELU's alpha or else 1."""
    arguments = scale * grid
    remainders = compute_rectifier_remainder(kind, arguments, 1.0)
    basis = np.stack([arguments.clip(min=0), remainders, np.ones_like(grid)], axis=1)
    weights = 1 / (1 + np.abs(arguments))
    gain, remainder_gain, offset = np.linalg.lstsq(basis * weights[:, None], values * weights)[0]
    alpha = float(np.float32(remainder_gain / gain)) if kind == "elu" else 1.0
    errors = (basis @ [gain, gain * alpha, offset] - values) * weights
    if not (np.abs(errors).max() < _FIT_TOLERANCE * abs(gain) and 0 < alpha <= MAX_ELU_ALPHA):
        return None
    return ScaledRectifier(kind, alpha * (kind == "elu"), scale, gain, offset)
