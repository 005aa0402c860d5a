"""Simulate a batch of closed loops on the true plant, and sample their initial states."""

from dataclasses import dataclass
from functools import lru_cache

import casadi as ca
import numpy as np

from mpc2c.loop.feedback import Controller, close_loop
from mpc2c.problem.mpc import MPC
from mpc2c.signals import Array, get_bounds
from mpc2c.solve.batch import ArrayBatch, CompiledFunction


@dataclass(frozen=True, eq=False)
class Rollouts(ArrayBatch):
    """Closed-loop trajectories. `inputs` and `outputs` are the controller's, in physical units."""

    inputs: Array
    """(rollouts, steps + 1, states and run-time parameters)"""
    outputs: Array
    """(rollouts, steps, controls)"""
    costs: Array
    """(rollouts, steps)"""
    violations: Array
    """(rollouts, steps): the largest constraint value over its range. Feasible is at most 0."""

    def get_signals(self, steps: slice = slice(None)) -> Array:
        """Return (rollouts, steps, inputs and controls)."""
        return np.concatenate([self.inputs[:, :-1][:, steps], self.outputs[:, steps]], axis=2)

    def truncate(self, step_count: int) -> Rollouts:
        series = self.outputs, self.costs, self.violations
        return Rollouts(self.inputs[:, : step_count + 1], *(s[:, :step_count] for s in series))


def build_closed_loop_step(mpc: MPC, constants: ca.SX | None = None) -> tuple[ca.SX, ...]:
    """Return symbols for the inputs and controls, then the next state, cost and scaled violations.

    An MPC with only a terminal cost is charged that at every step.
    """
    x, u, p = mpc.make_symbols()
    point = ca.vertcat(x, p)
    wrapped = ca.SX(x)
    for i, state in enumerate(mpc.states):
        if state.periodic:
            target = (
                point[mpc.reference_indices[i]] if i in mpc.reference_indices else mpc.setpoint[i]
            )
            wrapped[i] = x[i] - 2 * np.pi * ca.floor((x[i] - target) / (2 * np.pi) + 0.5)
    stage = mpc.evaluate_stage(wrapped, u, p, constants)
    next_state = mpc.advance_plant(wrapped, u, p, constants)
    cost = stage.terminal_cost if stage.cost.is_constant() else stage.cost
    violations = ca.vertcat(
        stage.input_constraints, mpc.evaluate_stage(next_state, u, p, constants).state_constraints
    )
    return point, u, next_state + (x - wrapped), cost, violations / ca.DM(mpc.constraint_ranges)


class PlantSimulator:
    """The plant over one control period, integrated accurately and compiled."""

    def __init__(self, mpc: MPC) -> None:
        self.constants = np.array(list(mpc.constants.values()))
        constants = ca.SX.sym("c", len(mpc.constants))
        point, u, next_state, cost, violations = build_closed_loop_step(mpc, constants)
        next_point = ca.vertcat(next_state, *ca.vertsplit(point)[len(mpc.states) :])
        results = [ca.densify(r) for r in (next_point, cost, ca.mmax(ca.vertcat(-1, violations)))]
        self._step = CompiledFunction(
            ca.Function("plant", [point, u, constants], results, {"cse": True})
        )

    def advance(
        self, inputs: Array, controls: Array, constants: Array | None = None
    ) -> list[Array]:
        """Return the next inputs, the cost and the violation. `constants` may differ by row."""
        return self._step(inputs, controls, self.constants if constants is None else constants)

    def step(self, inputs: Array, controls: Array, constants: Array | None = None) -> Array:
        """Return the next inputs: the states advance, and the parameters hold."""
        return self.advance(inputs, controls, constants)[0]


get_plant_simulator = lru_cache(maxsize=4)(PlantSimulator)
"""Compiles each plant once in a process."""


def get_reference_mask(mpc: MPC, initial_states: Array) -> Array:
    """Return True for each rollout that follows the reference: it starts with its first row."""
    if mpc.reference is None:
        return np.zeros(len(initial_states), bool)
    return np.asarray((initial_states[:, len(mpc.states) :] == mpc.reference[0]).all(1))


def apply_reference(mpc: MPC, inputs: Array, following: Array, step: int) -> None:
    """Set the parameters of the `following` rows to the reference's at `step`, in place."""
    if mpc.reference is not None and step < len(mpc.reference):
        inputs[following, len(mpc.states) :] = mpc.reference[step]


def simulate(
    mpc: MPC,
    controller: Controller,
    initial_states: Array,
    step_count: int,
    *,
    constants: Array | None = None,
    follow_reference: bool = True,
    observed: bool = True,
) -> Rollouts:
    """Run the loop from each row of `initial_states`: states, then run-time parameters.

    Parameters that start at the first row of the MPC's reference follow it. Others hold.
    If the MPC has state, `controller` runs in a `FeedbackLoop`, unless not `observed`.
    """
    controller = close_loop(mpc, controller, constants) if observed else controller
    plant, rollout_count = get_plant_simulator(mpc), len(initial_states)
    inputs = np.empty((step_count + 1, rollout_count, len(mpc.inputs)))
    outputs = np.empty((step_count, rollout_count, len(mpc.outputs)))
    costs, violations = np.empty((2, step_count, rollout_count, 1))
    inputs[0] = initial_states
    following = get_reference_mask(mpc, initial_states) & follow_reference
    with np.errstate(all="ignore"):  # a diverging rollout may overflow
        for k in range(step_count):
            apply_reference(mpc, inputs[k], following, k)
            outputs[k] = controller(inputs[k])
            inputs[k + 1], costs[k], violations[k] = plant.advance(inputs[k], outputs[k], constants)
    return Rollouts(
        inputs.swapaxes(0, 1), outputs.swapaxes(0, 1), costs[..., 0].T, violations[..., 0].T
    )


def get_region_bounds(mpc: MPC) -> tuple[Array, Array]:
    """Return the declared region of the controller's inputs, cut to the state limits.

    The past inputs are the equilibrium's, as they are after `policy_init`.
    """
    low, high = get_bounds(mpc.inputs)
    for i, state in enumerate(mpc.plant.states.values()):
        low[i], high[i] = max(low[i], state.limits[0]), min(high[i], state.limits[1])
    past = mpc.history.indices
    low[past] = high[past] = mpc.equilibrium.input[past]
    return low, high


def sample_region(
    mpc: MPC, count: int, rng: np.random.Generator, held_fraction: float = 0.0
) -> Array:
    """Return uniform initial states. All but `held_fraction` follow the reference, if any."""
    initial_states = rng.uniform(*get_region_bounds(mpc), (count, len(mpc.inputs)))
    if mpc.reference is not None:
        initial_states[rng.random(count) >= held_fraction, len(mpc.states) :] = mpc.reference[0]
    return initial_states


def sample_corners(low: Array, high: Array, count: int, rng: np.random.Generator) -> Array:
    """Return `count` corners of a box: each in turn, or random ones if it has more than that."""
    is_high, axes = np.zeros((count, len(low)), bool), np.flatnonzero(low < high)
    if 2 ** len(axes) <= count:
        is_high[:, axes] = np.arange(count)[:, None] >> np.arange(len(axes)) & 1
    else:
        is_high[:, axes] = rng.random((count, len(axes))) < 0.5
    return np.where(is_high, high, low)


def sample_constants(mpc: MPC, count: int, rng: np.random.Generator) -> Array:
    """Return (count, constants): alternately uniform in their regions, and at a corner of those."""
    low, high = mpc.constant_bounds
    constants, uncertain = np.tile(low, (count, 1)), low < high
    constants[:, uncertain] = rng.uniform(low[uncertain], high[uncertain], (count, uncertain.sum()))
    constants[1::2] = sample_corners(low, high, count // 2, rng)
    return constants


def get_nominal_constants(mpc: MPC, count: int) -> Array:
    """Return (count, constants), with the values that the MPC predicts with."""
    return np.tile(get_plant_simulator(mpc).constants, (count, 1))


def get_region_center(mpc: MPC) -> Array:
    """Return the middle of the region, as a batch of one. For a swing-up it is hanging at rest."""
    center = np.mean(get_bounds(mpc.inputs), axis=0)
    center[mpc.history.indices] = mpc.equilibrium.input[mpc.history.indices]
    if mpc.reference is not None:
        center[len(mpc.states) :] = mpc.reference[0]
    return center[None]
