"""Close the loop through the sensors, and through a controller that has state."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

import numpy as np

from mpc2c.estimation.design import get_estimator
from mpc2c.network.dense import Network
from mpc2c.problem.mpc import MPC
from mpc2c.signals import Array, get_bounds, make_rng

Controller = Callable[[Array], Array]
"""A control law: from a batch of `mpc.inputs` to a batch of controls."""


@runtime_checkable
class StatefulController(Protocol):
    """`policy_init` and `policy_step`, on a batch. `points` are rows of `mpc.step_inputs`."""

    def init(self, points: Array) -> tuple[Array, Array]:
        """Return the state and the flags."""

    def step(self, state: Array, points: Array) -> tuple[Array, Array, Array]:
        """Return the next state, the controls and the flags."""

    def replace_past_outputs(self, state: Array, past_outputs: Array) -> Array:
        """Return `state` with these past outputs, in the order of `mpc.history.signals`."""


def compute_targets(mpc: MPC, points: Array) -> tuple[Array, Array]:
    """Return `points` with each state at its steady-state target, and the holding controls."""
    parameters = points[:, len(mpc.states) :]
    states, controls = (part.full().T for part in mpc.target_function(parameters.T))
    return np.hstack(
        [np.broadcast_to(states, (len(points), len(mpc.states))), parameters]
    ), controls


class RealValuedController:
    """The exported controller's structure in floating point, around any control law.

    Its state is the predicted row of `mpc.inputs`.
    """

    def __init__(self, mpc: MPC, law: Controller) -> None:
        self.mpc, self.law = mpc, law
        self._estimator = get_estimator(mpc) if mpc.has_estimator else None
        self._past = mpc.history.indices

    def _read_points(self, state: Array, points: Array) -> tuple[Array, Array]:
        measurements, parameters = np.hsplit(points, [len(self.mpc.measurements)])
        state = state.copy()
        state[:, self.mpc.supplied_indices] = parameters
        if not self._estimator:
            state[:, : self._past.start] = measurements
        return state, measurements

    def init(self, points: Array) -> tuple[Array, Array]:
        state = np.tile(self.mpc.equilibrium.input, (len(points), 1))
        state, measurements = self._read_points(state, points)
        if self._estimator:
            state = self._estimator.initialize_batch(state, measurements)
        return state, np.zeros(len(points), np.int32)

    def step(self, state: Array, points: Array) -> tuple[Array, Array, Array]:
        mpc, estimator = self.mpc, self._estimator
        state, measurements = self._read_points(state, points)
        if estimator:
            state = estimator.correct_batch(state, measurements)
        controls = self.law(state)
        if mpc.disturbance_mask.any() and isinstance(self.law, Network):
            targets, holding = compute_targets(mpc, state)
            controls = np.clip(controls + holding - self.law(targets), *get_bounds(mpc.outputs))
        controls = mpc.history.limit_rates(state, controls)
        if estimator:
            state = estimator.predict_batch(state, controls)
        else:
            past = np.hstack([controls, state[:, self._past]])[:, : len(mpc.history.signals)]
            state = self.replace_past_outputs(state, past)
        return state, controls, np.zeros(len(points), np.int32)

    def replace_past_outputs(self, state: Array, past_outputs: Array) -> Array:
        state = state.copy()
        state[:, self._past] = past_outputs
        return state


class FeedbackLoop:
    """The sensors and the controller of one batch of rollouts: from true `mpc.inputs` to controls.

    The controller sees only noisy measurements and the run-time parameters. Its past outputs are
    those of the first call's inputs, and after that its own. `constants` are the plant's.
    """

    def __init__(
        self,
        mpc: MPC,
        controller: Controller | StatefulController,
        constants: Array | None = None,
    ) -> None:
        if not isinstance(controller, StatefulController):
            controller = RealValuedController(mpc, controller)
        self.mpc, self.controller, self._rng = mpc, controller, make_rng(0, "sensors")
        self._constants = np.array([*mpc.constants.values()]) if constants is None else constants
        self._estimator = get_estimator(mpc) if mpc.has_estimator else None
        self._state: Array | None = None
        self.flags: Array = np.zeros(1, np.int32)
        """For each rollout, every flag that the controller has returned."""

    def __call__(self, inputs: Array) -> Array:
        mpc, controller = self.mpc, self.controller
        measurements = inputs[:, : mpc.plant_state_count]
        if self._estimator:
            measurements = self._estimator.measure_batch(inputs, self._constants)
            measurements += mpc.measurement_noise * self._rng.standard_normal(measurements.shape)
        points = np.hstack([measurements, inputs[:, mpc.supplied_indices]])
        if self._state is None:
            past_outputs = inputs[:, mpc.history.indices]
            self._state = controller.replace_past_outputs(controller.init(points)[0], past_outputs)
        self._state, controls, flags = controller.step(self._state, points)
        self.flags = self.flags | flags
        return controls


def close_loop(mpc: MPC, controller: Controller, constants: Array | None = None) -> Controller:
    """Return `controller` in a new `FeedbackLoop`, if the MPC has state and it is not in one."""
    if mpc.has_state and not isinstance(controller, FeedbackLoop):
        return FeedbackLoop(mpc, controller, constants)
    return controller
