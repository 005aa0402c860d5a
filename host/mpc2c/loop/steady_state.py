"""Where the true plant rests under its MPC, and the loop's linearization there."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mpc2c.estimation.design import get_estimator
from mpc2c.loop.feedback import Controller, compute_targets
from mpc2c.loop.rollout import get_nominal_constants, get_plant_simulator
from mpc2c.problem.mpc import MPC
from mpc2c.signals import Array, get_bounds, get_half_widths
from mpc2c.solve.batch import ArrayBatch
from mpc2c.solve.mpc import MpcSolver

_MAX_ITERATIONS = 60
_MAX_PSEUDO_STEP = 1e7  # control periods
_MAX_STATE_STEP = 0.5  # of a state's scale
_MAX_IGNORED_STEP = 1e3  # likewise: further out, rounding spoils the finite differences
_STEP_TOLERANCE = 1e-6  # likewise
_DRIFT_TOLERANCE = 2e-9  # likewise, in one step: negligible over the longest rollout
_CHUNK_SIZE = 2_048
_ESTIMATOR_ITERATIONS = 6


@dataclass(frozen=True, eq=False)
class SteadyStates(ArrayBatch):
    """Fixed points of the closed loop, by parameters and constants. NaN marks none found."""

    inputs: Array
    """(rows, states and run-time parameters)"""
    outputs: Array
    """(rows, controls)"""
    gains: Array
    """(rows, controls, states): the MPC's feedback gain."""
    constants: Array
    """(rows, constants): the plant's."""

    @property
    def found(self) -> Array:
        return np.asarray(np.isfinite(self.outputs).all(1))

    def linearize(self, mpc: MPC) -> Array:
        """Return the matrix of the MPC's loop at each, as `linearize_loop` does."""
        return linearize_loop(mpc, self.inputs, self.outputs, self.gains, self.constants)


def get_state_scales(mpc: MPC) -> Array:
    """Return half of each state's region, or of its reference's region if that is wider."""
    widths = get_half_widths(mpc.inputs)
    return np.array(
        [max(widths[i], widths[mpc.reference_indices.get(i, i)]) for i in range(len(mpc.states))]
    )


def find_steady_states(
    solver: MpcSolver, parameters: Array, constants: Array | None = None
) -> SteadyStates:
    """Solve x = plant(x, mpc(x, p)) for each row p of `parameters`, starting from the set point.

    The method is pseudo-transient continuation: implicit Euler steps of the closed loop that grow
    until they are Newton steps. It follows the loop to the fixed point that a rollout would reach.
    `constants` has the plant's for each row, and the MPC predicts with the nominal ones.
    """
    mpc = solver.mpc
    constants = get_nominal_constants(mpc, len(parameters)) if constants is None else constants
    if mpc.has_estimator and (constants != get_plant_simulator(mpc).constants).any():
        return _settle_estimator(mpc, find_steady_states(solver, parameters), constants)
    guesses = np.tile(mpc.equilibrium.input, (len(parameters), 1))
    guesses[:, len(mpc.states) :] = parameters
    for state, reference in mpc.reference_indices.items():
        guesses[:, state] += guesses[:, reference] - mpc.equilibrium.input[reference]
    with np.errstate(all="ignore"):
        chunks = np.array_split(np.arange(len(guesses)), -(-len(guesses) // _CHUNK_SIZE))
        return SteadyStates.join(
            [_iterate_to_fixed_points(solver, guesses[rows], constants[rows]) for rows in chunks]
        )


@np.errstate(all="ignore")
def _settle_estimator(mpc: MPC, nominal: SteadyStates, constants: Array) -> SteadyStates:
    """Return the fixed points of the plants with `constants`, together with the estimator.

    The method is Newton's, with the MPC linearized about its target. An unknown is the change of a
    state from `nominal`, or the error of a prediction, divided by its scale.
    """
    estimator, plant, count = get_estimator(mpc), get_plant_simulator(mpc), len(mpc.states)
    scale, (target, holding) = estimator.scale, compute_targets(mpc, nominal.inputs)
    is_unknown = np.r_[
        ~mpc.ignored_mask, np.zeros(len(mpc.parameters), bool), estimator.is_estimated
    ]
    is_unknown[mpc.history.indices] = True

    def advance(unknowns: Array) -> tuple[Array, Array, Array]:
        """Return the change of the unknowns, the true inputs and the controls."""
        changes, errors = np.hsplit(unknowns * is_unknown * np.tile(scale, 2), 2)
        points = nominal.inputs + changes
        readings = estimator.measure_batch(points, constants)
        estimates = estimator.correct_batch(points + errors, readings)
        new_target, new_holding = compute_targets(mpc, estimates)
        deviations = (estimates - nominal.inputs - new_target + target)[:, :count, None]
        controls = nominal.outputs + new_holding - holding + (nominal.gains @ deviations)[..., 0]
        next_points = plant.step(points, controls, constants)
        next_errors = estimator.predict_batch(estimates, controls) - next_points
        drift = np.hstack([next_points - points, next_errors - errors]) / np.tile(scale, 2)
        return np.nan_to_num(drift * is_unknown, posinf=0, neginf=0), points, controls

    unknowns, steps = np.zeros((len(nominal), len(is_unknown))), np.full(len(is_unknown), 1e-5)
    for _ in range(_ESTIMATOR_ITERATIONS):
        jacobians = compute_jacobians(lambda values: advance(values)[0], unknowns, steps)
        unknowns -= (np.linalg.pinv(jacobians, rcond=1e-9) @ advance(unknowns)[0][..., None])[
            ..., 0
        ]
    drift, points, controls = advance(unknowns)
    low, high = get_bounds(mpc.outputs)
    is_found = (abs(drift).max(1) < _STEP_TOLERANCE) & ((low <= controls) & (controls <= high)).all(
        1
    )
    points[~is_found], controls[~is_found] = np.nan, np.nan
    return SteadyStates(points, controls, nominal.gains, constants)


def _iterate_to_fixed_points(
    solver: MpcSolver, points: Array, all_constants: Array
) -> SteadyStates:
    mpc = solver.mpc
    plant, scale = get_plant_simulator(mpc), get_state_scales(mpc)
    state_count, control_count = len(scale), len(mpc.outputs)
    shapes = (points.shape[1],), (control_count,), (control_count, state_count)
    inputs, outputs, gains = (np.full((len(points), *shape), np.nan) for shape in shapes)
    result = SteadyStates(inputs, outputs, gains, all_constants)
    rows, plans = np.arange(len(points)), solver.solve_from_direct_guess(points)
    pseudo_steps, last_changes = np.ones(len(points)), np.zeros(points[:, :state_count].shape)
    for _ in range(_MAX_ITERATIONS):
        if len(rows) == 1 or not solver.is_ddp_reliable:
            plans = solver.solve_with_fallback(points, plans)
        controls, gains = plans.controls[:, 0], solver.ddp.compute_feedback_gains(points, plans)
        constants = all_constants[rows]
        drift = plant.step(points, controls, constants) - points
        drift = drift[:, :state_count, None] / scale[:, None]
        loop = linearize_loop(mpc, points, controls, gains, constants)
        loop = np.nan_to_num(loop, posinf=0, neginf=0)

        def solve_implicit_step(lengths: Array, loop: Array = loop, drift: Array = drift) -> Array:
            matrices = np.eye(state_count) * (1 + 1 / lengths[:, None, None]) - loop
            return (np.linalg.pinv(matrices) @ drift)[..., 0]

        # A state that nothing depends on may drift for ever, as the angle of a speed loop does.
        newton_changes = solve_implicit_step(np.full(len(rows), _MAX_PSEUDO_STEP))
        converged = plans.solved & (
            (abs(newton_changes * ~mpc.ignored_mask).max(1) < _STEP_TOLERANCE)
            | (abs(drift).max((1, 2)) < _DRIFT_TOLERANCE)
        )
        final_points = points.copy()
        ignored_changes = newton_changes.clip(-_MAX_IGNORED_STEP, _MAX_IGNORED_STEP)
        final_points[:, :state_count] += scale * ignored_changes * mpc.ignored_mask
        result[rows[converged]] = SteadyStates(final_points, controls, gains, constants)[converged]

        # At a rate limit the loop is open, and a long step would seek an unstable fixed point.
        pseudo_steps[mpc.history.get_rate_limited_mask(points, controls)] = 1
        changes = solve_implicit_step(pseudo_steps) * ~mpc.ignored_mask
        changes /= np.maximum(1, abs(changes).max(1, keepdims=True) / _MAX_STATE_STEP)
        # A step that reverses the last one has crossed a kink of the control law.
        reversed_mask = (changes * last_changes).sum(1) < -0.5 * (last_changes**2).sum(1)
        pseudo_steps = (pseudo_steps * np.where(reversed_mask, 0.1, 5)).clip(max=_MAX_PSEUDO_STEP)
        changes[reversed_mask] /= 2
        points[:, :state_count] += scale * changes
        active = ~converged & np.isfinite(points).all(1)
        rows, points, pseudo_steps = rows[active], points[active], pseudo_steps[active]
        if not len(rows):
            break
        last_changes, plans = changes[active], solver.solve_ddp(points, plans[active])
    return result


def compute_jacobians(function: Callable[[Array], Array], points: Array, steps: Array) -> Array:
    """Differentiate a batched function by its first `len(steps)` inputs, by central differences.

    `points` is (rows, inputs), and the result is (rows, outputs, len(steps)).
    """
    offsets = np.eye(len(steps), points.shape[1]) * steps[:, None]
    columns = [function(points + offset) - function(points - offset) for offset in offsets]
    return np.stack(columns, axis=-1) / (2 * steps)


def linearize_plant(
    mpc: MPC, points: Array, controls: Array, constants: Array | None = None
) -> tuple[Array, Array]:
    """Return the discrete-time matrices A and B for each row, in physical units."""
    plant, scale = get_plant_simulator(mpc), get_state_scales(mpc)
    control_steps = 1e-4 * get_half_widths(mpc.outputs)
    a = compute_jacobians(lambda x: plant.step(x, controls, constants), points, 1e-4 * scale)
    b = compute_jacobians(lambda u: plant.step(points, u, constants), controls, control_steps)
    return a[:, : len(scale)], b[:, : len(scale)]


def linearize_loop(
    mpc: MPC, points: Array, controls: Array, gains: Array, constants: Array | None = None
) -> Array:
    """Return A + B K for each row, with every state divided by its scale."""
    (a, b), scale = linearize_plant(mpc, points, controls, constants), get_state_scales(mpc)
    return (a + b @ gains) * scale / scale[:, None]


def compute_growth_rates(mpc: MPC, loops: Array) -> Array:
    """Return the growth rate in 1/s of each linearized loop's least stable mode."""
    radii = abs(np.linalg.eigvals(np.nan_to_num(loops))).max(-1)
    return np.log(radii.clip(min=1e-12)) / mpc.dt


def estimate_feedback_gain(
    mpc: MPC, controller: Controller, point: Array, mpc_gain: Array
) -> Array:
    """Return a controller's gain at `point`, as (1, controls, states).

    The differences span many steps of an integer controller without saturating it, and are averaged
    over nearby points, which removes its rounding.
    """
    scale, (low, high) = get_state_scales(mpc), get_bounds(mpc.outputs)
    sensitivity = abs(mpc_gain.T / ((high - low) / 2)).max(1)
    sizes = 0.02 / np.maximum(sensitivity, 1 / scale)
    dither = np.random.default_rng(0).uniform(-0.5, 0.5, (1_024, len(scale))) * sizes
    points = point + np.pad(dither, ((0, 0), (0, len(mpc.parameters))))
    return compute_jacobians(controller, points, sizes / 2).mean(0, keepdims=True)
