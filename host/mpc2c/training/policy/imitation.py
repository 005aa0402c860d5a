"""Imitation of the MPC's labels, which gives closed-loop optimization its starting point."""

from dataclasses import dataclass

import numpy as np

from mpc2c.loop.criteria import ConvergenceCriteria
from mpc2c.sampling.sample import Samples
from mpc2c.signals import Array, get_bounds, get_half_widths
from mpc2c.solve.batch import ArrayBatch
from mpc2c.training import backprop
from mpc2c.training.policy.network import PolicyFamily, TrainablePolicy
from mpc2c.training.soap import minimize_soap

_MAX_LABELS = 400_000
_BATCH_SIZE = 1_024
_LEARNING_RATE = 0.02


@dataclass(frozen=True)
class ImitationConfig:
    """Both values are in half ranges of a control."""

    loss_delta: float
    """Of the pseudo-Huber loss, which does not average the two sides of a discontinuity."""
    saturation_margin: float
    """A saturated label is met by any output that is this far past its limit."""


_UNIMODAL_CONFIG = ImitationConfig(loss_delta=0.005, saturation_margin=0.0)
# Where the set point is barely reachable, a control short of its limit costs an extra swing.
_MULTIMODAL_CONFIG = ImitationConfig(loss_delta=0.3, saturation_margin=1.5)


def label_near_steady_state(
    criteria: ConvergenceCriteria, count: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return up to `count` inputs near the steady state, and the MPC's controls there.

    Rollouts give too few of them to determine the local gain, on which stability depends.
    """
    mpc, solver, state_count = criteria.mpc, criteria.solver, len(criteria.excursion)
    inputs = np.tile(criteria.nominal.inputs[0], (count, 1))
    if mpc.parameters:
        steady_states = criteria.find_targets(criteria.sample_initial_states(len(inputs[::2]), rng))
        inputs[::2] = np.where(
            np.isnan(steady_states), np.r_[inputs[0], criteria.equilibrium.output], steady_states
        )[:, : len(mpc.inputs)]
    radii = np.exp(rng.uniform(np.log(3e-3), np.log(0.5), (count, 1)))
    offsets = radii * rng.normal(size=(count, state_count)) / np.sqrt(max(1, state_count / 3))
    # Under a high gain most would saturate, so project them onto the unsaturated region.
    gain = solver.compute_feedback_gain(criteria.nominal.inputs[0]) * criteria.excursion
    gain = gain / get_half_widths(mpc.outputs)[:, None]
    controls = offsets @ gain.T
    targets = np.where(abs(controls) > 2, rng.uniform(-3, 3, controls.shape), controls)
    offsets += (targets - controls) @ np.linalg.pinv(gain, rcond=1e-2).T
    inputs[:, :state_count] += offsets * criteria.excursion
    inputs = mpc.wrap_inputs(inputs)
    trajectories = solver.solve_from_direct_guess(inputs)
    is_direct = trajectories.solved
    if criteria.is_multimodal:  # a trajectory that first moves far away may be a local minimum
        angles = [state.periodic for state in mpc.states]
        distances = abs(trajectories.states - inputs[:, None, :state_count]) / criteria.excursion
        distances = distances[:, :, angles] if any(angles) else distances
        is_direct &= distances.max((1, 2)) < 0.2 + np.linalg.norm(offsets, axis=1)
    return inputs[is_direct], trajectories.controls[is_direct, 0]


def collect_labels(
    criteria: ConvergenceCriteria, samples: Samples, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return inputs and controls in random order: the samples, and more near the steady state."""
    rows = rng.permutation(len(samples.inputs))[:_MAX_LABELS]
    near = label_near_steady_state(criteria, min(max(len(rows) // 6, 1_000), 5_000), rng)
    inputs, outputs = np.r_[samples.inputs[rows], near[0]], np.r_[samples.outputs[rows], near[1]]
    order = rng.permutation(len(inputs))
    return inputs[order], outputs[order]


@dataclass(frozen=True, eq=False)
class Labels(ArrayBatch):
    """Labels in a policy's own units."""

    features: Array
    targets: Array
    saturation_signs: Array
    """-1 or 1 where a control is at its lower or upper limit, and else 0."""
    squared_deltas: Array

    @classmethod
    def create(
        cls, criteria: ConvergenceCriteria, family: PolicyFamily, inputs: Array, outputs: Array
    ) -> Labels:
        """Shift by the MPC's steady-state offset, so that the labels agree with the equilibrium."""
        config = _MULTIMODAL_CONFIG if criteria.is_multimodal else _UNIMODAL_CONFIG
        targets = family.scale_outputs(outputs)
        low, high = map(family.scale_outputs, get_bounds(criteria.mpc.outputs))
        signs = (targets > high - 1e-5) * 1.0 - (targets < low + 1e-5)
        input_shift, output_shift = np.split(criteria.equilibrium_shift, [inputs.shape[1]])
        inputs = inputs + input_shift
        targets += (signs == 0) * output_shift / get_half_widths(criteria.mpc.outputs)
        # A smaller delta near the set point, where a small error is a large error in the gain.
        distances = np.linalg.norm(criteria.compute_distances(inputs) / criteria.excursion, axis=1)
        deltas = config.loss_delta * np.clip(2 * distances[:, None], 0.02, 1)
        arrays = family.scale_features(inputs), targets + config.saturation_margin * signs, signs
        return cls(*(array.astype(np.float32) for array in (*arrays, deltas**2)))

    def compute_loss(self, policy: TrainablePolicy) -> tuple[float, list[Array]]:
        """Return the mean pseudo-Huber loss, and its gradient by each of the policy's matrices."""
        layers = backprop.unflatten_parameters(policy.parameters.astype(np.float32), policy.layers)
        origin = np.zeros_like(self.features[:1])
        activations = backprop.compute_activations(layers, np.concatenate([origin, self.features]))
        errors = activations[-1][1:] - activations[-1][0] - self.targets
        errors *= errors * self.saturation_signs <= 0
        losses = np.sqrt(errors * errors + self.squared_deltas)
        derivatives = errors / losses / errors.size
        derivatives = np.concatenate([-derivatives.sum(0, keepdims=True), derivatives])
        return float(
            (losses - np.sqrt(self.squared_deltas)).mean(dtype=float)
        ), backprop.compute_gradients(layers, activations, derivatives)

    def fit_policy(
        self, policy: TrainablePolicy, step_count: int, rng: np.random.Generator
    ) -> TrainablePolicy:
        """Minimize the loss by SOAP, from `policy`. The labels must be in random order."""
        policy = policy.with_parameters(policy.parameters)

        def compute_gradients(_step: int) -> list[Array]:
            first = rng.integers(max(1, len(self) - _BATCH_SIZE))
            policy.parameters[:] = policy.with_matrices(
                policy.symmetrize(policy.matrices)
            ).parameters
            return policy.symmetrize(self[first : first + _BATCH_SIZE].compute_loss(policy)[1])

        minimize_soap(
            policy.matrices,
            compute_gradients,
            step_count=step_count,
            learning_rate=_LEARNING_RATE,
            cooldown_slope=2,
        )
        return policy
