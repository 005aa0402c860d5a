"""When a rollout counts as settled or diverged, and how long rollouts must be.

Tolerances are fixed fractions of the ranges that the user declared. Only the lengths and the
divergence threshold come from the MPC's behavior. A *signal* is a state, a run-time parameter or a
control, in that order.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mpc2c.loop.feedback import Controller, close_loop
from mpc2c.loop.receding_horizon import RecedingHorizonController, compute_plan_excursions
from mpc2c.loop.rollout import (
    Rollouts,
    get_nominal_constants,
    get_plant_simulator,
    get_reference_mask,
    get_region_bounds,
    sample_constants,
    sample_region,
    simulate,
)
from mpc2c.loop.steady_state import (
    SteadyStates,
    compute_growth_rates,
    find_steady_states,
    get_state_scales,
)
from mpc2c.network.dense import Equilibrium, sample_box
from mpc2c.problem.mpc import MPC
from mpc2c.signals import Array, get_half_widths, wrap_angle
from mpc2c.solve.batch import ArrayBatch
from mpc2c.solve.mpc import MpcSolver

STATE_TOLERANCE = 0.02
"""Of a state's scale: half its region."""
CONTROL_TOLERANCE = 0.1
"""Of half a control's range."""
MAX_SETPOINT_OFFSET = 0.05
"""Of a state's scale. An MPC that rests this near a declared set point is taken to mean it."""
MPC_VIOLATION_TOLERANCE = 2e-4
"""Of a constraint's range: allows for the difference between the plant and the MPC's model."""
MAX_ROLLOUT_STEPS = 60_000

_CALIBRATION_ROLLOUTS = 48
_PARAMETER_SAMPLES, _CONSTANT_SAMPLES = 128, 256
_USUAL_BASELINE_STEPS, _MAX_BASELINE_STEPS = 3_200, 12_800
_NEUTRAL_MODE_STEPS = 2_000  # the length of a rollout that must show that a mode does not grow
_SETTLING_MARGIN = 1.5  # times the settling time of the linearized loop
_DIVERGENCE_FACTOR = 3  # times the distance from the target that 80% of the MPC's rollouts reach


@dataclass(frozen=True, eq=False)
class Cases(ArrayBatch):
    """What defines each rollout, and where it must end."""

    initial_states: Array
    """(rollouts, states and run-time parameters)"""
    constants: Array
    """(rollouts, constants): the plant's."""
    targets: Array
    """(rollouts, signals): the MPC's steady state on that plant, or NaN."""


@dataclass(frozen=True, eq=False)
class ConvergenceCriteria:
    solver: MpcSolver
    steady_states: SteadyStates
    """Of the MPC: nominal, and then at samples of the parameters and the uncertain constants."""
    holdable_fraction: float
    """The fraction of the parameters' region where the MPC rests at its references."""
    equilibrium: Equilibrium
    """Where the controller must rest at the nominal parameters."""
    settling_steps: Array
    """For each signal, the steps that the linearized loop needs to settle it, or infinity."""
    cost_steps: int
    """Closed-loop cost is summed over this many steps."""
    baseline_steps: int
    """The length of the MPC's rollouts, which cost a solve for each step."""
    excursion: Array
    """For each state, its scale or the MPC's median distance from the target, if that is more."""
    divergence_threshold: Array
    """For each state, the distance from the target past which a rollout has diverged."""
    plan_divergence_threshold: Array
    """The same for a plan, whose end may go further than the rollout that follows it."""
    visited_states: Array
    """States on the MPC's rollouts, at which a parameter may change."""
    use_fallback: bool = True
    """Whether the MPC's rollouts call IPOPT, which saves a few more of them at great cost."""

    @property
    def mpc(self) -> MPC:
        return self.solver.mpc

    @property
    def is_multimodal(self) -> bool:
        """Whether the MPC has several local minima, so that its control law is discontinuous."""
        return self.solver.is_multimodal

    @cached_property
    def scale(self) -> Array:
        return get_state_scales(self.mpc)

    @cached_property
    def tolerances(self) -> Array:
        """For each signal, the distance from its steady state within which it has settled."""
        is_past_input = np.arange(len(self.scale)) >= self.mpc.plant_state_count
        return np.r_[
            np.where(is_past_input, CONTROL_TOLERANCE, STATE_TOLERANCE) * self.scale,
            np.full(len(self.mpc.parameters), np.inf),
            CONTROL_TOLERANCE * get_half_widths(self.mpc.outputs),
        ]

    @cached_property
    def steps(self) -> int:
        """The length of a controller's rollouts, which covers the slowest mode."""
        steps = np.where(np.isfinite(self.settling_steps), self.settling_steps, _NEUTRAL_MODE_STEPS)
        return max(self.baseline_steps, self.mpc.reference_steps + int(steps.max()))

    @property
    def nominal(self) -> SteadyStates:
        return self.steady_states[:1]

    @cached_property
    def equilibrium_shift(self) -> Array:
        """For each signal, the equilibrium less the MPC's own steady state."""
        point, nominal = self.equilibrium, self.nominal
        return np.r_[point.input - nominal.inputs[0], point.output - nominal.outputs[0]]

    def create_mpc_controller(self) -> RecedingHorizonController:
        return RecedingHorizonController(
            self.mpc,
            self.solver,
            divergence_threshold=self.plan_divergence_threshold,
            use_fallback=self.use_fallback,
        )

    def sample_initial_states(self, count: int, rng: np.random.Generator) -> Array:
        """Return uniform points of the region, mixed with changes of a parameter in mid-run.

        The loop has no memory, so such a change is a start from a visited state with the new
        parameters. A third of the rollouts with constant parameters are of this kind. With a
        reference, up to half have constant parameters, by the fraction of them that can be held.
        """
        mpc = self.mpc
        initial_states = sample_region(mpc, count, rng, self.holdable_fraction / 2)
        if mpc.parameters and len(self.visited_states):
            rows = np.flatnonzero(~get_reference_mask(mpc, initial_states))[2::3]
            initial_states[rows, : len(self.scale)] = rng.choice(self.visited_states, len(rows))
        return initial_states

    def sample_cases(self, count: int, rng: np.random.Generator) -> Cases:
        """Return `sample_initial_states`, on plants from the regions of the uncertain constants."""
        initial_states = self.sample_initial_states(count, rng)
        return self.create_cases(initial_states, sample_constants(self.mpc, count, rng))

    def create_cases(self, initial_states: Array, constants: Array | None = None) -> Cases:
        """Find the targets. `constants` has a row for each rollout, and is nominal by default."""
        if constants is None:
            constants = get_nominal_constants(self.mpc, len(initial_states))
        return Cases(initial_states, constants, self.find_targets(initial_states, constants))

    def find_targets(self, initial_states: Array, constants: Array | None = None) -> Array:
        """Return the MPC's steady state for each rollout, as (rollouts, signals), or NaN."""
        mpc, steady_states = self.mpc, self.nominal[np.zeros(len(initial_states), int)]
        constants = steady_states.constants if constants is None else constants
        if len(initial_states) and (mpc.parameters or (constants != steady_states.constants).any()):
            parameters = initial_states[:, len(mpc.states) :].copy()
            if mpc.reference is not None:
                parameters[get_reference_mask(mpc, initial_states)] = mpc.reference[-1]
            distinct, indices = np.unique(
                np.hstack([parameters, constants]), axis=0, return_inverse=True
            )
            parameters, constants = np.hsplit(distinct, [len(mpc.parameters)])
            steady_states = find_steady_states(self.solver, parameters, constants)[indices]
        targets = np.hstack([steady_states.inputs, steady_states.outputs])
        # A signal that never settles is measured from the set point.
        neutral = np.isinf(self.settling_steps) & steady_states.found[:, None]
        return np.where(neutral, np.r_[mpc.setpoint, self.equilibrium.output], targets)

    def compute_resting_costs(self, targets: Array, constants: Array | None = None) -> Array:
        """Return the cost of one step at each of `targets`, which no controller can avoid."""
        inputs, controls = np.hsplit(targets, [len(self.mpc.inputs)])
        return get_plant_simulator(self.mpc).advance(inputs, controls, constants)[1][:, 0]

    def compute_errors(self, signals: Array, targets: Array) -> Array:
        """Return each signal's distance from its target, shaped as `signals`.

        `signals` is (rollouts, steps, signals). Where the equilibrium differs from the MPC's steady
        state, every value between the two is on target.
        """
        mpc, shift = self.mpc, self.equilibrium_shift
        errors = signals - (targets[:, None] + shift / 2)
        periodic = [i for i, signal in enumerate(mpc.inputs) if signal.periodic]
        with np.errstate(invalid="ignore"):
            errors[..., periodic] = wrap_angle(errors[..., periodic])
            return np.maximum(abs(errors) - abs(shift) / 2, 0)

    def get_free_mask(self, step_count: int) -> Array:
        """Return True for each signal that a mode keeps from settling within `step_count` steps."""
        return np.asarray(self.settling_steps > step_count)

    def judge_errors(self, middle_errors: Array, final_errors: Array, step_count: int) -> Array:
        """Return True for each rollout and signal that has settled, or is free and has not grown.

        The arguments are the largest errors in the two windows of `get_windows`.
        """
        periodic = [signal.periodic for signal in self.mpc.inputs + self.mpc.outputs]
        allowance = np.where(periodic, np.pi, middle_errors)
        limits = self.tolerances + np.where(self.get_free_mask(step_count), allowance, 0)
        return np.asarray(final_errors <= limits)

    def get_settled_mask(self, rollouts: Rollouts, targets: Array | None = None) -> Array:
        """Return True for each rollout that ends with every signal at the MPC's steady state."""
        targets = self.find_targets(rollouts.inputs[:, 0]) if targets is None else targets
        step_count = rollouts.costs.shape[1]
        middle, final = (
            self.compute_errors(rollouts.get_signals(window), targets).max(1)
            for window in get_windows(step_count)
        )
        return np.asarray(self.judge_errors(middle, final, step_count).all(1))

    def compute_distances(self, inputs: Array) -> Array:
        """Return each state's distance from the set point, or from the reference that it tracks."""
        with np.errstate(invalid="ignore"):
            return abs(self.mpc.wrap_inputs(inputs) - self.mpc.get_targets(inputs))[
                ..., : len(self.scale)
            ]

    def get_diverged_mask(self, inputs: Array) -> Array:
        return np.asarray(~(self.compute_distances(inputs) <= self.divergence_threshold).all(-1))

    def get_bounded_mask(self, rollouts: Rollouts) -> Array:
        """Return True for each rollout that never diverges."""
        return np.asarray(~self.get_diverged_mask(rollouts.inputs).any(1))

    def get_success_mask(self, rollouts: Rollouts, targets: Array | None = None) -> Array:
        """Return True for each rollout that settles, never diverges and violates no constraint."""
        feasible = rollouts.violations.max(1) < MPC_VIOLATION_TOLERANCE
        return self.get_settled_mask(rollouts, targets) & self.get_bounded_mask(rollouts) & feasible

    def sum_costs(self, rollouts: Rollouts) -> Array:
        return rollouts.costs[:, : self.cost_steps].sum(1)


def get_windows(step_count: int) -> tuple[slice, slice]:
    """Return the steps of a rollout's second quarter and of its last tenth."""
    final_length = max(2, step_count // 10)
    return slice(step_count // 4, step_count // 2 + 1), slice(step_count - final_length, step_count)


def get_max_growth_rate(mpc: MPC) -> float:
    """Return the rate in 1/s up to which a mode is neutral: it doubles in over an hour."""
    return min(np.log(2) / 3_600, 2e-6 / mpc.dt)


def estimate_convergence_criteria(mpc: MPC, solver: MpcSolver | None = None) -> ConvergenceCriteria:
    """Find the MPC's steady states and modes, and measure its transients in a few rollouts."""
    rng, scale = np.random.default_rng(0), get_state_scales(mpc)
    solver = solver or MpcSolver(mpc)
    steady_states = _sample_steady_states(solver, rng)
    equilibrium = _choose_equilibrium(mpc, steady_states[:1])
    min_steps = max(mpc.steps or max(round(2.5 * mpc.horizon), 50), mpc.reference_steps)
    threshold = _DIVERGENCE_FACTOR * scale
    criteria = ConvergenceCriteria(
        solver,
        SteadyStates.join([steady_states, _perturb_steady_states(solver, steady_states, rng)]),
        (len(steady_states) - 1) / _PARAMETER_SAMPLES,
        equilibrium,
        settling_steps=np.zeros(len(mpc.inputs) + len(mpc.outputs)),
        cost_steps=min_steps,
        baseline_steps=2 * min_steps,
        excursion=scale,
        divergence_threshold=threshold,
        plan_divergence_threshold=threshold,
        visited_states=np.empty((0, len(scale))),
    )
    if compute_mpc_growth_rates(criteria).max() > get_max_growth_rate(mpc):
        return criteria
    return _calibrate(replace(criteria, settling_steps=_compute_settling_steps(criteria)), rng)


def compute_mpc_growth_rates(criteria: ConvergenceCriteria) -> Array:
    """Return the growth rate in 1/s of the MPC's loop at each of `criteria.steady_states`."""
    return compute_growth_rates(criteria.mpc, criteria.steady_states.linearize(criteria.mpc))


def _sample_steady_states(solver: MpcSolver, rng: np.random.Generator) -> SteadyStates:
    """Return the nominal steady state, and those over the parameters that hold their references."""
    mpc, state_count = solver.mpc, len(solver.mpc.states)
    nominal = find_steady_states(solver, mpc.setpoint[None, state_count:])
    if not nominal.found[0]:  # the rollouts will show that the MPC does not settle
        gain = solver.compute_feedback_gain(mpc.equilibrium.input)
        nominal = SteadyStates(
            mpc.equilibrium.input[None], mpc.equilibrium.output[None], gain[None], nominal.constants
        )
    if not mpc.parameters:
        return nominal
    others = find_steady_states(
        solver, sample_box(mpc.inputs[state_count:], _PARAMETER_SAMPLES, rng)
    )
    errors = (mpc.wrap_inputs(others.inputs) - mpc.get_targets(others.inputs))[:, :state_count]
    errors = abs(errors / get_state_scales(mpc))[:, list(mpc.reference_indices)]
    return SteadyStates.join(
        [nominal, others[others.found & (errors < MAX_SETPOINT_OFFSET).all(1)]]
    )


def _perturb_steady_states(
    solver: MpcSolver, nominal: SteadyStates, rng: np.random.Generator
) -> SteadyStates:
    """Return the steady states over the uncertain constants, at the parameters of `nominal`."""
    mpc = solver.mpc
    if not mpc.uncertain_regions:
        return nominal[:0]
    parameters = rng.choice(nominal.inputs, _CONSTANT_SAMPLES)[:, len(mpc.states) :]
    perturbed = find_steady_states(solver, parameters, sample_constants(mpc, len(parameters), rng))
    return perturbed[perturbed.found]


def _choose_equilibrium(mpc: MPC, nominal: SteadyStates) -> Equilibrium:
    """Return the MPC's steady state, or the declared set point if that is near it."""
    steady_state = Equilibrium(mpc.wrap_inputs(nominal.inputs[0]), nominal.outputs[0])
    state_count = len(mpc.states)
    offsets = abs(steady_state.input - mpc.equilibrium.input)[:state_count] / get_state_scales(mpc)
    control_offsets = abs(steady_state.output - mpc.equilibrium.output) / get_half_widths(
        mpc.outputs
    )
    tolerance = MAX_SETPOINT_OFFSET if mpc.declared_mask[:state_count].any() else 1e-6
    is_near = offsets.max() < tolerance and control_offsets.max() < 2 * tolerance
    return mpc.equilibrium if is_near else steady_state


def _compute_settling_steps(criteria: ConvergenceCriteria) -> Array:
    """Return the steps that bring each signal of the linearized loops within half its tolerance.

    The worst case is over the whole region of initial states, and over `criteria.steady_states`.
    """
    mpc, found, scale = criteria.mpc, criteria.steady_states, criteria.scale
    loops = found.linearize(mpc)
    identity = np.broadcast_to(
        np.eye(len(mpc.inputs), len(scale)), (len(found), len(mpc.inputs), len(scale))
    )
    readout = np.concatenate([identity, found.gains], axis=1) * scale / criteria.tolerances[:, None]
    settling_steps = np.zeros(len(criteria.tolerances))
    lengths = np.unique(np.geomspace(1, MAX_ROLLOUT_STEPS / _SETTLING_MARGIN, 80).astype(int))
    for length, next_length in zip(lengths, [*lengths[1:], np.inf], strict=True):
        worst = abs(readout @ np.linalg.matrix_power(loops, length)).sum(2).max(0)
        settling_steps[worst > 0.5] = _SETTLING_MARGIN * next_length
    return settling_steps


def _calibrate(criteria: ConvergenceCriteria, rng: np.random.Generator) -> ConvergenceCriteria:
    """Double the length of the MPC's rollouts until they settle or stop approaching the target."""
    mpc, solver, min_steps = criteria.mpc, criteria.solver, criteria.cost_steps
    state_count = len(criteria.scale)
    rollout_count = _CALIBRATION_ROLLOUTS // (1 if solver.is_ddp_reliable else 8)
    cases = criteria.sample_cases(rollout_count, rng)
    initial_states, constants, targets = cases.initial_states, cases.constants, cases.targets
    controller = RecedingHorizonController(mpc, solver)
    affordable = criteria.settling_steps[criteria.settling_steps <= _USUAL_BASELINE_STEPS]
    linear_steps = mpc.reference_steps + int(affordable.max(initial=0))
    loop = close_loop(mpc, controller, constants)
    rollouts = simulate(
        mpc, loop, initial_states, max(2 * min_steps, linear_steps), constants=constants
    )
    while True:
        step_count = rollouts.costs.shape[1]
        errors = criteria.compute_errors(rollouts.get_signals(), targets) / criteria.tolerances
        errors = np.nan_to_num(errors[..., ~criteria.get_free_mask(step_count)].max(2), nan=np.inf)
        remaining = np.maximum.accumulate(errors[:, ::-1], axis=1)[:, ::-1]
        midway, late, final = remaining[
            :, [step_count // 2, step_count * 2 // 3, -step_count // 10]
        ].T
        feasible = rollouts.violations.max(1) < MPC_VIOLATION_TOLERANCE
        approaching = feasible & (late > 1) & (final < 0.98 * midway)
        settled = feasible & (final <= 1)
        if step_count <= _USUAL_BASELINE_STEPS // 2:  # a free signal may still be in its transient
            approaching |= settled & ~criteria.get_settled_mask(rollouts, targets)
        if approaching.sum() <= 0.05 * settled.sum() or 2 * step_count > _MAX_BASELINE_STEPS:
            break
        controller.abandon(~settled & ~approaching)
        rollouts = _double_length(mpc, loop, rollouts, constants)
    if not settled.any():
        return criteria

    distances = criteria.compute_distances(rollouts.inputs[settled])
    peaks = distances.max(1)
    excursion = np.maximum(criteria.scale, np.median(peaks, axis=0))
    threshold = _DIVERGENCE_FACTOR * np.maximum(excursion, np.quantile(peaks, 0.8, axis=0))
    usual = np.flatnonzero(settled)[(peaks <= threshold).all(1)]
    slow_steps = np.quantile(np.r_[(remaining[usual] > 1).sum(1), 0], 0.95)
    # A shorter sum would favor a controller that postpones the costly part of a maneuver.
    cost_steps = mpc.steps or max(min_steps, round(slow_steps))
    baseline_steps = max(2 * max(cost_steps, round(slow_steps)), linear_steps)
    if criteria.get_free_mask(baseline_steps).any():
        baseline_steps = max(baseline_steps, step_count)
    first = mpc.wrap_inputs(initial_states[usual])
    planned = np.quantile(compute_plan_excursions(mpc, first, solver.solve_ddp(first)), 0.9, axis=0)
    visited = np.concatenate(
        [
            mpc.wrap_inputs(rollouts.inputs[usual, :cost_steps]).reshape(-1, len(mpc.inputs)),
            mpc.wrap_inputs(criteria.steady_states.inputs).repeat(max(1, cost_steps // 8), axis=0),
        ]
    )[:, :state_count]
    low, high = (bound[:state_count] for bound in get_region_bounds(mpc))
    return replace(
        criteria,
        cost_steps=cost_steps,
        baseline_steps=baseline_steps,
        excursion=excursion,
        divergence_threshold=threshold,
        plan_divergence_threshold=np.fmax(threshold, 2 * planned),
        visited_states=np.where(mpc.ignored_mask, visited.clip(low, high), visited)[
            rng.permutation(len(visited))[:2_000]
        ],
    )


def _double_length(
    mpc: MPC, controller: Controller, rollouts: Rollouts, constants: Array
) -> Rollouts:
    step_count = rollouts.costs.shape[1]
    later = simulate(
        mpc,
        controller,
        rollouts.inputs[:, -1],
        step_count,
        constants=constants,
        follow_reference=False,
    )
    earlier = replace(rollouts, inputs=rollouts.inputs[:, :-1]).get_arrays()
    return Rollouts(
        **{name: np.hstack([earlier[name], later.get_arrays()[name]]) for name in earlier}
    )
