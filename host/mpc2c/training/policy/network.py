"""The trainable policy network, with its domain and its features."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np

from mpc2c.loop.criteria import ConvergenceCriteria
from mpc2c.network.dense import Activation, Feature, Layer, Network
from mpc2c.signals import Array, Signal, get_bounds, get_half_widths, wrap_angle
from mpc2c.training import backprop
from mpc2c.training.policy.limiter import InputLimiter, build_input_limiter
from mpc2c.training.policy.symmetry import MirrorSymmetry

_DOMAIN_MARGIN = 0.15  # of the labeled range, added at each end: a network's rollouts differ

_LINEAR_UNIT_BIAS = 3.0  # keeps a unit active until its output is well past its lower limit


def build_template_network(
    criteria: ConvergenceCriteria, inputs: Array, *, linear: bool
) -> Network:
    """Return a network without layers, with a domain and features that cover `inputs`.

    An angle gives its sine and cosine, or its wrapped value if `linear`.
    """
    mpc, center = criteria.mpc, criteria.equilibrium.input
    covered = np.vstack([inputs, *get_bounds(mpc.inputs), center])
    margin = _DOMAIN_MARGIN * np.ptp(covered, axis=0)
    low, high = covered.min(0) - margin, covered.max(0) + margin
    # A domain that is symmetric about zero takes fewer instructions to test.
    is_symmetric = (center == 0) & (abs(low + high) < 0.2 * (high - low))
    low, high = (
        np.where(is_symmetric, np.minimum(low, -high), low),
        np.where(is_symmetric, np.maximum(high, -low), high),
    )
    # Nothing is validated for a parameter outside its region, so the C must flag that.
    state_count = len(mpc.states)
    low[state_count:], high[state_count:] = get_bounds(mpc.inputs[state_count:])
    signals, features = [], []
    for i, signal in enumerate(mpc.inputs):
        if signal.periodic:
            signals.append(replace(signal, low=-np.pi, high=np.pi))
        else:
            signals.append(replace(signal, low=float(low[i]), high=float(high[i])))
        if i < state_count and mpc.ignored_mask[i] and not mpc.ignored_mask.all():
            continue  # the MPC's solution does not depend on it, so a weight could only add drift
        if i in mpc.reference_indices:
            reference = mpc.reference_indices[i]
            errors = inputs[:, i] - inputs[:, reference]
            max_error = (1 + 2 * _DOMAIN_MARGIN) * abs(
                wrap_angle(errors) if signal.periodic else errors
            ).max()
            features.append(Feature(i, subtrahend=reference, scale=float(max_error), limit=1.0))
        elif signal.periodic and not linear:
            features += [Feature(i, "sin"), Feature(i, "cos")]
        else:
            scale = np.pi if signal.periodic else max(high[i] - center[i], center[i] - low[i])
            features.append(Feature(i, center=float(center[i]), scale=float(scale)))
    return Network(tuple(signals), mpc.outputs, tuple(features), (), criteria.equilibrium)


@dataclass(frozen=True, eq=False)
class PolicyFamily:
    """What every candidate shares: its features, its activation and the limiter on its outputs.

    The features are standardized: zero at the equilibrium, with unit RMS over the labels.
    """

    template: Network
    activation: Activation
    limiter: InputLimiter
    symmetry: MirrorSymmetry | None
    feature_origin: Array
    feature_scales: Array

    @classmethod
    def create(cls, criteria: ConvergenceCriteria, inputs: Array, activation: Activation) -> Self:
        template = build_template_network(criteria, inputs, linear=not criteria.is_multimodal)
        origin = template.compute_features(criteria.equilibrium.input)
        rms = np.sqrt(np.mean((template.compute_features(inputs) - origin) ** 2, axis=0))
        limiter = build_input_limiter(criteria.mpc, criteria.equilibrium)
        symmetry = MirrorSymmetry.detect(criteria, template) if criteria.is_multimodal else None
        return cls(template, activation, limiter, symmetry, origin, np.where(rms > 1e-9, rms, 1))

    def scale_features(self, inputs: Array) -> Array:
        return (self.template.compute_features(inputs) - self.feature_origin) / self.feature_scales

    def scale_outputs(self, outputs: Array) -> Array:
        """Return each control's distance from the equilibrium's, in half ranges."""
        assert self.template.equilibrium is not None
        return (outputs - self.template.equilibrium.output) / get_half_widths(self.template.outputs)

    def create_policy(self, hidden: tuple[int, ...], rng: np.random.Generator) -> TrainablePolicy:
        sizes = (len(self.feature_scales), *hidden, len(self.template.outputs))
        matrices = [
            rng.normal(size=(fan_out, fan_in + 1)) * np.r_[[(1.5 / fan_in) ** 0.5] * fan_in, 0.3]
            for fan_in, fan_out in pairwise(sizes)
        ]
        matrices[-1] *= 0.3
        policy = TrainablePolicy.from_matrices(self, matrices)
        return policy.with_matrices(policy.symmetrize(matrices))


@dataclass(frozen=True, eq=False)
class TrainablePolicy:
    """Maps standardized features to scaled, unclipped controls.

    The value at the equilibrium is subtracted, so no weights can give an offset there.
    """

    family: PolicyFamily
    sizes: tuple[int, ...]
    parameters: Array
    """Each layer's matrix `[weight, bias]`, row by row."""

    @classmethod
    def from_matrices(cls, family: PolicyFamily, matrices: list[Array]) -> Self:
        sizes = (matrices[0].shape[1] - 1, *map(len, matrices))
        return cls(family, sizes, np.concatenate([matrix.ravel() for matrix in matrices]))

    @classmethod
    def from_network(cls, family: PolicyFamily, network: Network) -> Self | None:
        """Invert `to_network`. Return None if `network` has other features or activations."""
        layers = network.layers[: len(network.layers) - len(family.limiter.layers)]
        ours, theirs = family.template.features, network.features
        if (
            not layers
            or [(f.source, f.kind, f.subtrahend) for f in ours]
            != [(f.source, f.kind, f.subtrahend) for f in theirs]
            or any(layer.activation != family.activation for layer in layers[:-1])
            or len(layers[-1].bias) != len(family.template.outputs)
        ):
            return None
        assert family.template.equilibrium is not None
        matrices = [np.c_[layer.weight, layer.bias].astype(float) for layer in layers]
        origin = network.compute_features(family.template.equilibrium.input)
        ratios = np.array([new.scale / old.scale for new, old in zip(ours, theirs, strict=True)])
        matrices[0][:, -1] += matrices[0][:, :-1] @ origin
        matrices[0][:, :-1] *= ratios * family.feature_scales
        matrices[-1] = np.linalg.solve(family.limiter.entry.weight, matrices[-1])
        return cls.from_matrices(family, matrices)

    @property
    def hidden(self) -> tuple[int, ...]:
        return self.sizes[1:-1]

    @property
    def symmetry(self) -> MirrorSymmetry | None:
        """The family's, if this policy's units can be paired."""
        return self.family.symmetry if len(self.hidden) == 1 and self.hidden[0] % 2 == 0 else None

    def symmetrize(self, matrices: list[Array]) -> list[Array]:
        return self.symmetry.symmetrize(matrices) if self.symmetry else matrices

    @property
    def matrices(self) -> list[Array]:
        """Views of `parameters`."""
        ends = np.cumsum([(fan_in + 1) * fan_out for fan_in, fan_out in pairwise(self.sizes)])
        parts = zip(np.split(self.parameters, ends[:-1]), self.sizes[1:], strict=True)
        return [part.reshape(row_count, -1) for part, row_count in parts]

    @property
    def layers(self) -> backprop.Layers:
        """Views of `parameters`."""
        *hidden, last = self.matrices
        layers = [Layer(matrix[:, :-1], matrix[:, -1], self.family.activation) for matrix in hidden]
        return (*layers, Layer(last[:, :-1], last[:, -1]))

    def with_parameters(self, parameters: Array) -> Self:
        return replace(self, parameters=np.array(parameters, float))

    def with_matrices(self, matrices: list[Array]) -> Self:
        return self.from_matrices(self.family, matrices)

    def embed_gain(self, gain: Array, step_sizes: Array) -> Self:
        """Return a policy near the linear law `gain`, through one ReLU for each output.

        `step_sizes` are the state perturbations that express the gain in terms of the features.
        """
        policy, template = self.with_parameters(self.parameters), self.family.template
        matrices, output_count = policy.matrices, len(gain)
        if self.hidden and (self.family.activation != "relu" or min(self.hidden) < output_count):
            return policy
        assert template.equilibrium is not None
        perturbations = np.eye(len(step_sizes), len(template.inputs)) * step_sizes[:, None]
        features = self.family.scale_features(template.equilibrium.input + perturbations)
        responses = (gain * step_sizes).T / get_half_widths(template.outputs)
        coefficients = np.linalg.lstsq(features, responses, rcond=1e-4)[0].T
        for matrix in matrices[1:]:
            matrix[:, :output_count] = 0
            matrix[:output_count] *= 0.01
            matrix[:output_count, :output_count] += np.eye(output_count)
        matrices[0][:output_count] = np.c_[coefficients, np.full(output_count, _LINEAR_UNIT_BIAS)]
        return policy

    def add_units(self, width: int, inputs: Array, rng: np.random.Generator) -> Self:
        """Widen the only hidden layer, with breakpoints at some of `inputs` and the same output."""
        features, count = self.family.scale_features(inputs), width - self.hidden[0]
        weights = rng.normal(size=(count, features.shape[1]))
        weights /= (features @ weights.T).std(0)[:, None] + 1e-3
        sums = (rng.choice(features, count) * weights).sum(1, keepdims=True)
        # Each new unit is inactive at the equilibrium, where the policy is already exact.
        units = np.c_[weights, -sums] * np.where(sums < 0, -1, 1)
        if self.symmetry and count % 2 == 0:
            units[1::2] = units[::2] * np.r_[self.symmetry.parity, 1]
        first, last = self.matrices
        return self.with_matrices(
            [np.vstack([first, units]), np.insert(last, [-1] * count, 0, axis=1)]
        )

    def remove_units(self, width: int, inputs: Array) -> Self:
        """Narrow the only hidden layer, each time by the unit or pair that the others replace best.

        The output weights are refitted by least squares at `inputs`, mostly where none saturates.
        """
        (first, last), features = self.matrices, self.family.scale_features(inputs)
        values = self.layers[0](features) - self.layers[0](0 * features[:1])
        targets = values @ last[:, :-1].T
        weights = 1 / np.maximum(1, abs(targets).min(1, keepdims=True)) ** 2

        def fit_outputs(units: Array) -> tuple[float, Array]:
            solution = np.linalg.lstsq(weights * values[:, units], weights * targets, rcond=1e-4)[0]
            return np.linalg.norm(weights * (values[:, units] @ solution - targets)), solution.T

        units, size = np.arange(len(first)), 2 if self.symmetry else 1
        while len(units) > width:
            subsets = [np.r_[units[:i], units[i + size :]] for i in range(0, len(units), size)]
            units = min(subsets, key=lambda subset: fit_outputs(subset)[0])
        return self.from_matrices(
            self.family, [first[units], np.c_[fit_outputs(units)[1], last[:, -1]]]
        )

    def to_network(self, domain: tuple[Signal, ...] | None = None) -> Network:
        """Return the function and its limiter in physical units, by default over the labels."""
        family, policy = self.family, self.with_parameters(self.parameters)
        matrices, layers, entry = policy.matrices, policy.layers, family.limiter.entry
        matrices[0][:, :-1] /= family.feature_scales
        matrices[0][:, -1] -= matrices[0][:, :-1] @ family.feature_origin
        hidden = backprop.compute_activations(layers[:-1], family.feature_origin)[-1]
        weight = entry.weight @ layers[-1].weight
        last = replace(entry, weight=weight, bias=entry.bias - weight @ hidden)
        layers = (*layers[:-1], last, *family.limiter.layers)
        return replace(family.template, inputs=domain or family.template.inputs, layers=layers)


def prune_dead_units(network: Network, inputs: Array) -> Network:
    """Remove each ReLU that neither `inputs` nor the equilibrium activates."""
    assert network.equilibrium is not None
    layers = list(network.layers)
    values = network.compute_features(np.vstack([network.equilibrium.input, inputs]))
    for i in range(len(layers) - 1):
        values = layers[i](values)
        if layers[i].activation == "relu" and (active := values.any(0)).any():
            layers[i] = replace(
                layers[i], weight=layers[i].weight[active], bias=layers[i].bias[active]
            )
            layers[i + 1] = replace(layers[i + 1], weight=layers[i + 1].weight[:, active])
            values = values[:, active]
    return replace(network, layers=tuple(layers))
