"""Derive from the plant model what the firmware's observer and supervisor need to know."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, log
from typing import NamedTuple

import numpy as np

from mpc2c.link.session import JogResponse
from mpc2c.loop.rollout import get_plant_simulator, sample_corners
from mpc2c.loop.steady_state import compute_jacobians
from mpc2c.problem.mpc import MPC
from mpc2c.rig.hardware import (
    Rig,
    compute_measurements,
    compute_speed_sensitivity,
    find_measured_state,
    get_measurement_index,
)
from mpc2c.signals import Array, Signal, get_bounds, get_half_widths, make_rng

_MIN_VELOCITY_DECAY, _MAX_VELOCITY_DECAY = 1e-12, 0.999
_MIN_OBSERVER_DECAY = 1e-3  # At zero, the observability matrix is singular.

_CONTROL_PERTURBATION = 1e-3  # of a control's range
_MIN_DRIVE_FRACTION = 0.1  # likewise: the smallest control that the firmware counts as driving
_MAX_RESPONSE_STEPS = 1_000
_DETECTABLE_TRAVEL_COUNTS = 8
_DETECTABLE_COUNTS_PER_STEP = 3
_LIVENESS_COUNTS = 6  # twice the travel that always resets the frozen-encoder check

_SAMPLES_PER_ZONE = 16
_GAUSS_NEWTON_ITERATIONS = 8
_JACOBIAN_STEP = 1e-6
_RESIDUAL_TOLERANCE = 1e-9  # of half the region, in one step
_POSITION_WEIGHT = 1e-2  # relative to the controls, which therefore change first

_CORNER_COUNT = 256

_JOG_DURATION_S = 0.1
_JOG_FRACTION = 0.3  # of the distance from the holding control to its limit


class VelocityModel(NamedTuple):
    """First-order decay of an unforced speed over one period."""

    decay: float = 1.0
    """The fraction of the speed that remains after friction and back-EMF."""
    end_weight: float = 0.5
    """The mean speed over the period is (1 - end_weight) * initial + end_weight * final."""


def estimate_velocity_model(mpc: MPC, speed: str | None) -> VelocityModel:
    """Linearize the state named `speed`. For None or a `Measurement`, assume no damping."""
    if speed is None or mpc.plant.measurements:
        return VelocityModel()
    sensitivity = compute_speed_sensitivity(mpc, speed)[get_measurement_index(mpc, speed)]
    decay = max(float(sensitivity), _MIN_VELOCITY_DECAY)
    if decay < _MAX_VELOCITY_DECAY:
        return VelocityModel(decay, 1 / (1 - decay) + 1 / log(decay))
    return VelocityModel()


def compute_observer_gains(model: VelocityModel, smoothing: float) -> dict[str, float]:
    """Return the fields of the C `ObserverGains`, by Ackermann's formula for a current estimator.

    The observer's states are position, speed and a constant disturbance. Its poles are
    `smoothing`, twice, and `smoothing * model.decay`.
    """
    decay, weight = max(model.decay, _MIN_OBSERVER_DECAY), model.end_weight
    transition = np.array([[1, 1 - weight + weight * decay, weight], [0, decay, 1], [0, 0, 1]])
    powers = [np.linalg.matrix_power(transition, n) for n in (3, 2, 1, 0)]
    coefficients = np.poly([smoothing, smoothing, smoothing * decay])
    observability = [power[0] for power in powers[:3]]
    gains = np.tensordot(coefficients, powers, 1) @ np.linalg.solve(observability, [1, 0, 0])
    return {
        "velocity_decay": decay,
        "end_weight": weight,
        "position_gain": gains[0],
        "speed_gain": gains[1],
        "disturbance_gain": gains[2],
    }


def compute_encoder_counts(mpc: MPC, rig: Rig, before: Array, after: Array) -> Array:
    """Return the fractional counts (..., encoders) between measurements one period apart."""
    travels = []
    for encoder in rig.encoders:
        index = get_measurement_index(mpc, encoder.names[0])
        change = after[..., index] - before[..., index]
        if encoder.position:
            travels.append(change)
        else:
            end_weight = estimate_velocity_model(mpc, encoder.speed).end_weight
            travels.append((before[..., index] + end_weight * change) * mpc.dt)
    counts = np.empty((*np.broadcast_shapes(before.shape, after.shape)[:-1], len(travels)))
    for index, encoder in enumerate(rig.encoders):
        parent_travel = sum(travels[parent] for parent in rig.get_kinematic_chain(index)[1:2])
        counts[..., index] = (travels[index] - parent_travel) / encoder.travel_per_count
    return counts


def _simulate_constant_controls(mpc: MPC, starts: Array, controls: Array, step_count: int) -> Array:
    """Return measurements (step_count + 1, rows, measurements) under constant `controls`."""
    points = [np.broadcast_to(starts, (len(controls), len(mpc.inputs))).copy()]
    with np.errstate(all="ignore"):
        for _ in range(step_count):
            points.append(get_plant_simulator(mpc).step(points[-1], controls))
    return compute_measurements(mpc, np.array(points))


def _get_control_ranges(mpc: MPC) -> Array:
    low, high = get_bounds(mpc.outputs)
    return np.asarray(high - low)


@np.errstate(all="ignore")
def compute_step_responses(mpc: MPC, starts: Array, controls: Array, step_count: int) -> Array:
    """Return the response to a unit step of each control, linearized at each row's equilibrium.

    The shape is (step_count + 1, rows, controls, measurements).
    """
    jacobians = compute_jacobians(
        lambda values: _simulate_constant_controls(mpc, starts, values, step_count),
        controls,
        _CONTROL_PERTURBATION * _get_control_ranges(mpc),
    )
    return np.nan_to_num(jacobians.swapaxes(-1, -2), posinf=0, neginf=0)


def _compute_count_responses(
    mpc: MPC, rig: Rig, starts: Array, controls: Array, step_count: int
) -> Array:
    """Return absolute step responses in counts, as (step_count, rows, controls, encoders)."""
    responses = compute_step_responses(mpc, starts, controls, step_count)
    counts = compute_encoder_counts(mpc, rig, responses[:-1], responses[1:])
    return np.abs(counts.cumsum(axis=0))


@np.errstate(all="ignore")
def compute_response_delays(mpc: MPC, rig: Rig) -> Array:
    """Return the steps (encoders, controls) until a small drive moves an encoder, or infinity."""
    start, control = mpc.setpoint[None], mpc.equilibrium.output[None]
    counts = _compute_count_responses(mpc, rig, start, control, _MAX_RESPONSE_STEPS)[:, 0]
    travel = counts * _MIN_DRIVE_FRACTION * _get_control_ranges(mpc)[:, None]
    detected = travel >= _DETECTABLE_TRAVEL_COUNTS
    return np.where(detected.any(axis=0), detected.argmax(axis=0) + 1, np.inf).T


@np.errstate(all="ignore")
def compute_detection_thresholds(
    mpc: MPC, rig: Rig, starts: Array, controls: Array, step_count: int
) -> Array:
    """Return the smallest control change (encoders, controls) that moves an encoder detectably.

    It must do so within `step_count` steps, from every equilibrium (`starts`, `controls`).
    """
    step_count = min(step_count, _MAX_RESPONSE_STEPS)
    counts = np.nan_to_num(_compute_count_responses(mpc, rig, starts, controls, step_count))
    thresholds = _LIVENESS_COUNTS / counts.max(axis=0).min(axis=0).T
    return np.asarray(np.fmin(thresholds, _MIN_DRIVE_FRACTION * _get_control_ranges(mpc)))


@dataclass(frozen=True, eq=False)
class ZoneEquilibria:
    """The plant's equilibria along one position, whose domain is divided into equal zones."""

    has_equilibrium: Array
    """(zones,)"""
    points: Array
    """(zones with an equilibrium, inputs): one equilibrium in each."""
    controls: Array
    """(zones with an equilibrium, controls): the controls that hold `points`."""
    edge_controls: Array
    """(zones + 1, controls): the holding controls at each edge, or the set point's if none."""


@np.errstate(all="ignore")
def find_zone_equilibria(mpc: MPC, rig: Rig, state_index: int, edges: Array) -> ZoneEquilibria:
    """Scan one position between evenly spaced `edges`. Controls may exceed their limits."""
    shape = (len(edges) - 1, _SAMPLES_PER_ZONE)
    points = np.tile(mpc.equilibrium.input, (shape[0] * shape[1] + 1, 1))
    points[:, state_index] = np.linspace(edges[0], edges[-1], len(points))
    positions = [find_measured_state(mpc, e.position) for e in rig.encoders if e.position]
    free_states = [p.state_index for p in positions if p and p.state_index != state_index]
    points, controls, residuals = _solve_equilibria(mpc, points, free_states)
    norms = np.linalg.norm(residuals, axis=1)
    converged = norms < _RESIDUAL_TOLERANCE
    # An isolated equilibrium, such as a hanging pendulum's, lies where the residual changes sign.
    changes_sign = (residuals[:-1] * residuals[1:]).sum(axis=1) < 0
    found = (converged[:-1] | converged[1:] | changes_sign).reshape(shape)
    best = np.where(found, norms[:-1].reshape(shape), np.inf).argmin(axis=1)
    has_equilibrium = found.any(axis=1)
    rows = (best + _SAMPLES_PER_ZONE * np.arange(len(best)))[has_equilibrium]
    edge_controls = np.where(converged[:, None], controls, mpc.equilibrium.output)[
        ::_SAMPLES_PER_ZONE
    ]
    return ZoneEquilibria(has_equilibrium, points[rows], controls[rows], edge_controls)


@np.errstate(all="ignore")
def _solve_equilibria(
    mpc: MPC, points: Array, free_states: list[int]
) -> tuple[Array, Array, Array]:
    """Minimize each row's change of state by Gauss-Newton over the controls and `free_states`.

    Returns the points, the controls, and the residuals divided by half of each state's region.
    """
    state_count, input_count = len(mpc.states), len(mpc.inputs)
    scale = get_half_widths(mpc.inputs + mpc.outputs)
    weights = np.where(np.arange(len(scale)) < mpc.plant_state_count, _POSITION_WEIGHT, 1)
    past_controls = range(mpc.plant_state_count, state_count)
    free_indices = [*free_states, *past_controls, *range(input_count, len(scale))]
    basis = np.diag(weights * scale)[free_indices]
    values = np.hstack([points, np.tile(mpc.equilibrium.output, (len(points), 1))])

    def compute_residuals(values: Array) -> Array:
        inputs, controls = np.hsplit(values, [input_count])
        changes = get_plant_simulator(mpc).step(inputs, controls) - inputs
        return np.asarray(changes[:, :state_count] / scale[:state_count])

    for _ in range(_GAUSS_NEWTON_ITERATIONS):
        residuals = compute_residuals(values)
        # Forward differences. Central ones change the tables, and so the rig checksum that flashed
        # boards report, for a plant whose actuator saturates.
        columns = [compute_residuals(values + _JACOBIAN_STEP * row) - residuals for row in basis]
        jacobians = np.nan_to_num(np.stack(columns, -1) / _JACOBIAN_STEP, posinf=0, neginf=0)
        step = (np.linalg.pinv(jacobians, rcond=1e-6) @ residuals[..., None])[..., 0] @ basis
        step_sizes = abs(step / scale).max(axis=1, keepdims=True)
        values -= step / np.maximum(1, step_sizes)
    return values[:, :input_count], values[:, input_count:], compute_residuals(values)


def _sample_corners(signals: Sequence[Signal]) -> Array:
    count = min(2 ** len(signals), _CORNER_COUNT)
    return sample_corners(*get_bounds(signals), count, make_rng(0, "rig corners"))


def compute_load_controls(mpc: MPC) -> Array:
    """Return the least and the most (2, controls) that disturbances add to a holding control."""
    changes = np.zeros((1, len(mpc.outputs)))
    if indices := np.flatnonzero(mpc.disturbance_mask).tolist():
        corners = _sample_corners([mpc.inputs[index] for index in indices])
        points = np.tile(mpc.equilibrium.input, (len(corners), 1))
        points[:, indices] = corners
        controls = _solve_equilibria(mpc, points, list(range(mpc.plant_state_count)))[1]
        changes = np.vstack([changes, np.nan_to_num(controls - mpc.equilibrium.output)])
    return np.array([changes.min(axis=0), changes.max(axis=0)])


@np.errstate(all="ignore")
def compute_peak_counts(mpc: MPC, rig: Rig, domain: Sequence[Signal]) -> Array:
    """Return each encoder's largest counts in one period, from the corners of `domain`."""
    points, controls = np.hsplit(_sample_corners([*domain, *mpc.outputs]), [len(domain)])
    before, after = _simulate_constant_controls(mpc, points, controls, 1)
    counts = np.nan_to_num(compute_encoder_counts(mpc, rig, before, after), posinf=0, neginf=0)
    return np.asarray(abs(counts).max(axis=0))


def get_jog_step_count(mpc: MPC) -> int:
    return ceil(_JOG_DURATION_S / mpc.dt - 1e-9)


def compute_jog_controls(mpc: MPC, rig: Rig) -> Array:
    """Return each motor's jog: past its holding control at power-up, or toward its wider limit."""
    _, (holding,), residuals = _solve_equilibria(mpc, rig.get_power_up_point(mpc)[None], [])
    is_loaded = abs(holding) > 1e-6 * get_half_widths(mpc.outputs)
    load = np.where(is_loaded & (np.linalg.norm(residuals) < _RESIDUAL_TOLERANCE), holding, 0)
    low, high = get_bounds(mpc.outputs)
    is_positive = np.where(load == 0, high >= -low, load > 0)
    limit = np.where(is_positive, high, low)
    return np.asarray(np.clip(load + _JOG_FRACTION * (limit - load), low, high))


def predict_jog_responses(mpc: MPC, rig: Rig, controls: Array) -> tuple[JogResponse, ...]:
    """Return each jog's detectable change of each encoder's speed, or else of its position."""
    start, responses = rig.get_power_up_point(mpc), []
    values = _simulate_constant_controls(mpc, start, np.diag(controls), get_jog_step_count(mpc))
    for motor_index, changes in enumerate(values[-1] - values[0]):
        for encoder in rig.encoders:
            for name, threshold in (
                (encoder.speed, _DETECTABLE_COUNTS_PER_STEP / mpc.dt),
                (encoder.position, _DETECTABLE_TRAVEL_COUNTS),
            ):
                if name is None:
                    continue
                index = get_measurement_index(mpc, name)
                if abs(changes[index] / encoder.travel_per_count) >= threshold:
                    change = float(f"{changes[index]:.3g}")
                    responses.append(JogResponse(motor_index, index, change, name == encoder.speed))
                    break
    return tuple(responses)
