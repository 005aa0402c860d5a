"""Closed-loop tests in lockstep: the host simulates the plant, and the target controls it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mpc2c.hil.verify import HilResult, compare_evaluations, compare_steps
from mpc2c.integer.controller import IntegerController
from mpc2c.integer.network import IntegerNetwork
from mpc2c.link.live import describe_fault, get_fault_name
from mpc2c.link.protocol import DriveState, Fault
from mpc2c.link.session import Session
from mpc2c.loop.criteria import STATE_TOLERANCE, ConvergenceCriteria
from mpc2c.loop.feedback import FeedbackLoop
from mpc2c.loop.receding_horizon import RecedingHorizonController
from mpc2c.loop.rollout import Rollouts, sample_region, simulate
from mpc2c.parallel import ProgressCallback, ignore_progress
from mpc2c.rig.hardware import Rig, find_measured_state
from mpc2c.rig.simulation import SimulatedRig, choose_initial_point
from mpc2c.signals import Array

_RANDOM_ROLLOUT_COUNT = 3
_RIG_TOLERANCE_FACTOR = 5
"""Multiplies the settling tolerance or one count, since quantization causes a limit cycle."""
_MAX_SETTLING_FRACTION = 0.9  # of the rollout's length
_TUNING_HINT = "try another `smoothing`, finer encoders or a less aggressive cost"
_FAULT_HINTS: dict[int, str] = {  # In simulation, the cause cannot be the wiring.
    Fault.IMPOSSIBLE_ENCODER: f"raise `top_speed` if that speed is intended, or {_TUNING_HINT}",
    Fault.FROZEN_ENCODER: "an axis did not move while driven: raise its encoder's `frozen_after`",
    Fault.SENSOR_OUT_OF_RANGE: "the plant left the range of a sensor: widen that sensor's `limits`",
    Fault.OUT_OF_DOMAIN: f"widen each `region` to include the rig at standstill, or {_TUNING_HINT}",
}


@dataclass(frozen=True, eq=False)
class ClosedLoopResult(HilResult):
    rollouts: Rollouts


class _TargetController:
    """A `StatefulController` for one rollout at a time, whose state stays on the target."""

    def __init__(self, session: Session, controller: IntegerController) -> None:
        self._session, self._controller = session, controller
        self._steps: list[tuple[Array, Array, Array]] = []

    def init(self, points: Array) -> tuple[Array, Array]:
        """The host's state only says whether the next step resets the target's."""
        return np.ones(1, bool), np.zeros(1, np.int32)

    def step(self, state: Array, points: Array) -> tuple[Array, Array, Array]:
        inputs = self._controller.encode(points)
        results = self._session.advance(inputs, state)
        self._steps.append((inputs, state, results))
        outputs = self._controller.decode(results["outputs"])
        return np.zeros(1, bool), outputs, results["flags"].astype(np.int32)

    def replace_past_outputs(self, state: Array, past_outputs: Array) -> Array:
        """Each rollout starts with the past outputs that `policy_init` assumes."""
        return state

    def compare(self) -> tuple[int, list[str]]:
        return compare_steps(self._controller, *map(np.concatenate, zip(*self._steps, strict=True)))


def run_closed_loop(
    session: Session,
    criteria: ConvergenceCriteria,
    network: IntegerNetwork,
    rig: Rig | None = None,
    seed: int = 0,
    progress: ProgressCallback = ignore_progress,
    controller: IntegerController | None = None,
) -> ClosedLoopResult:
    """Test with the model's measurements, and then with raw readings if there is a `rig`.

    `controller` is required if the MPC has state.
    """
    exact = run_with_state_feedback(session, criteria, network, seed, progress, controller)
    if rig is None:
        return exact
    raw = run_with_encoder_feedback(session, criteria, network, rig, progress, controller)
    return ClosedLoopResult(
        exact.metrics | raw.metrics,
        f"{exact.text}; {raw.text}",
        exact.reasons + raw.reasons,
        exact.rollouts,
    )


def run_with_state_feedback(
    session: Session,
    criteria: ConvergenceCriteria,
    network: IntegerNetwork,
    seed: int = 0,
    progress: ProgressCallback = ignore_progress,
    controller: IntegerController | None = None,
) -> ClosedLoopResult:
    """Every output must be bit-exact, and the first rollout must settle if the MPC's does."""
    mpc, rng, step_count = criteria.mpc, np.random.default_rng(seed), criteria.baseline_steps
    starts = np.vstack([choose_initial_point(mpc), sample_region(mpc, _RANDOM_ROLLOUT_COUNT, rng)])
    inputs, evaluations = [], []

    def evaluate(points: Array) -> Array:
        inputs.append(network.encode(points))
        evaluations.append(session.evaluate(inputs[-1]))
        progress("closed loop", len(inputs), step_count)
        return network.decode(evaluations[-1]["outputs"])

    if controller is not None and controller.has_state:
        target, batches = _TargetController(session, controller), []
        for start in starts:
            batches.append(simulate(mpc, FeedbackLoop(mpc, target), start[None], step_count))
            progress("closed loop", len(batches), len(starts))
        rollouts, (mismatch_count, failures) = Rollouts.join(batches), target.compare()
    else:
        rollouts = simulate(mpc, evaluate, starts, step_count)
        mismatch_count, failures = compare_evaluations(
            network, np.concatenate(inputs), np.concatenate(evaluations)
        )
    settled = criteria.get_settled_mask(rollouts)
    if not settled[0] and _does_mpc_settle(criteria, starts[0]):
        failures.append(f"on the {session.target} target, the first rollout did not settle")
    metrics = {
        "runs": len(starts),
        "steps": step_count,
        "settled": int(settled.sum()),
        "mismatches": mismatch_count,
        "first_cost": _get_first_cost(criteria, rollouts),
    }
    text = f"{settled.sum()} of {len(starts)} rollouts settled on the {session.target} target"
    return ClosedLoopResult(
        {"target": session.target, "closed_loop": metrics}, text, failures, rollouts
    )


def run_with_encoder_feedback(
    session: Session,
    criteria: ConvergenceCriteria,
    network: IntegerNetwork,
    rig: Rig,
    progress: ProgressCallback = ignore_progress,
    controller: IntegerController | None = None,
) -> ClosedLoopResult:
    """Test the firmware's sensor decoding, estimator, supervisor and duty, armed by the button."""
    mpc, step_count = criteria.mpc, criteria.baseline_steps
    simulation = SimulatedRig(session, mpc, rig)
    simulation.move_to(choose_initial_point(mpc))
    start, telemetry = simulation.point, list[Array]()

    def step_rig(points: Array) -> Array:
        if telemetry:
            simulation.update_state(points[0])
        telemetry.append(simulation.step_firmware() if telemetry else simulation.press_button())
        progress("closed loop from raw counts", len(telemetry), step_count)
        return simulation.decode_controls(telemetry[-1])

    rollouts = simulate(mpc, step_rig, start[None], step_count, observed=False)
    records = np.array(telemetry)
    running = records[records["drive"] == DriveState.RUNNING]
    controller = controller or IntegerController.from_network(network)
    differs = _replay_outputs(controller, running["inputs"]) != running["outputs"]
    mismatch_count, fault = int(differs.any(axis=1).sum()), int(records["fault"][-1])
    errors = criteria.compute_errors(rollouts.get_signals(), criteria.find_targets(start[None]))[0]
    in_tolerance = (errors[:, : len(mpc.states)] <= _compute_rig_tolerances(criteria, rig)).all(1)
    settling_step = len(in_tolerance) - int(np.argmin(np.r_[in_tolerance[::-1], False]))
    is_settled = settling_step <= _MAX_SETTLING_FRACTION * step_count
    mpc_also_fails = not is_settled and not _does_mpc_settle(criteria, start)

    failures = []
    if mismatch_count:
        failures.append(f"{mismatch_count:,} outputs differ from the evaluator's")
    if fault:
        fault_time_s = int(np.argmax(records["fault"] > 0)) * mpc.dt
        failures.append(
            f"the supervisor stopped the rig after {fault_time_s:.3g} s with "
            f"{get_fault_name(fault)}: {_FAULT_HINTS.get(fault) or describe_fault(fault)}"
        )
    elif not is_settled and not mpc_also_fails:
        failures.append(f"the rig did not hold its set point: {_TUNING_HINT}")
    settling_time_s = settling_step * mpc.dt
    metrics: dict[str, Any] = {
        "steps": step_count,
        "held": bool(is_settled),
        "held_from_s": settling_time_s if is_settled else None,
        "counter_wraps": simulation.wrap_count,
        "mismatches": mismatch_count,
        "fault": get_fault_name(fault) or None,
        "first_cost": _get_first_cost(criteria, rollouts),
    }
    outcome = f"held its set point from {settling_time_s:.3g} s" if is_settled else "did not settle"
    if mpc_also_fails:
        outcome += ", nor does the MPC from that initial state"
    return ClosedLoopResult(
        {"target": session.target, "rig": metrics},
        f"from raw counts the rig {outcome}",
        [f"from raw counts, {failure}" for failure in failures],
        rollouts,
    )


def _replay_outputs(controller: IntegerController, inputs: Array) -> Array:
    """Return the evaluator's outputs for the consecutive steps after arming."""
    if not controller.has_state:
        return controller.network.evaluate_q(inputs)[0]
    outputs = np.empty((len(inputs), len(controller.outputs)), np.int32)
    for index, row in enumerate(inputs[:, None]):
        if index == 0:
            state = controller.init_q(row)[0]
        state, (outputs[index],), _ = controller.step_q(state, row)
    return outputs


def _compute_rig_tolerances(criteria: ConvergenceCriteria, rig: Rig) -> Array:
    """Return each state's tolerance: infinite if free, a past input or a position's speed."""
    mpc, tolerances = criteria.mpc, STATE_TOLERANCE * criteria.scale
    tolerances[mpc.plant_state_count :] = np.inf
    for encoder in rig.encoders:
        resolution = abs(encoder.travel_per_count) / (1 if encoder.position else mpc.dt)
        for name, minimum in zip(encoder.names, (resolution, np.inf), strict=False):
            if state := find_measured_state(mpc, name):
                index = state.state_index
                tolerances[index] = max(tolerances[index], minimum / abs(state.slope))
    is_free = criteria.get_free_mask(criteria.baseline_steps)[: len(tolerances)]
    return np.where(is_free, np.inf, _RIG_TOLERANCE_FACTOR * tolerances)


def _does_mpc_settle(criteria: ConvergenceCriteria, start: Array) -> bool:
    controller = RecedingHorizonController(criteria.mpc, criteria.solver)
    rollouts = simulate(criteria.mpc, controller, start[None], criteria.baseline_steps)
    return bool(criteria.get_success_mask(rollouts)[0])


def _get_first_cost(criteria: ConvergenceCriteria, rollouts: Rollouts) -> float | None:
    cost = criteria.sum_costs(rollouts)[0]
    return float(cost) if np.isfinite(cost) else None
