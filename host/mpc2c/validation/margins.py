"""Robustness margins: how much rounding, noise, delay and parameter error a closed loop tolerates.

A *level* is the size of one perturbation. A *margin* is the highest level at which the loop holds
from nine in ten of the initial states from which it holds unperturbed.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from mpc2c.loop.criteria import ConvergenceCriteria
from mpc2c.loop.feedback import Controller, close_loop
from mpc2c.loop.receding_horizon import RecedingHorizonController
from mpc2c.loop.rollout import apply_reference, get_plant_simulator, get_reference_mask
from mpc2c.parallel import map_parallel
from mpc2c.signals import Array, get_half_widths, make_rng, wrap_angle
from mpc2c.solve.batch import ArrayBatch
from mpc2c.solve.ddp import Trajectories
from mpc2c.validation.acceptance import Check

MAX_LEVELS = {
    "rounding": 0.3,  # a sensor's resolution, as a fraction of each state's scale
    "noise": 0.1,  # its standard deviation, likewise
    "delay": 8.0,  # control periods
    "parameter error": 0.4,  # a fraction of each constant, and of each control's effect
}
"""The highest level that is tested, by perturbation."""


@dataclass(frozen=True)
class MarginConfig:
    required_fraction: float = 0.5  # of the MPC's margin
    max_failed_fraction: float = 0.1
    max_offset: float = 0.5  # of a state's scale: its mean distance from the steady state
    max_state_ripple: float = 0.05  # of a state's scale: its standard deviation
    max_control_ripple: float = 0.5  # likewise, of half a control's range
    level_count: int = 31
    levels_per_octave: int = 4
    min_steps: int = 100
    window_count: int = 4  # in a rollout
    rollout_count: int = 400
    mpc_rollout_count: int = 30
    max_full_count_steps: int = 500  # longer rollouts are fewer, down to half as many


MARGIN_CONFIG = MarginConfig()


@dataclass(frozen=True, eq=False)
class _Cases(ArrayBatch):
    initial_states: Array
    targets: Array
    constant_signs: Array
    """(rollouts, constants): the direction of each one's error."""
    control_signs: Array


class _PerturbedLoop:
    """Measures the margins of `policy`, or of the MPC if that is None."""

    def __init__(
        self,
        criteria: ConvergenceCriteria,
        policy: Controller | None,
        cases: _Cases,
        max_count: int,
    ) -> None:
        self.criteria, self.policy, self.cases = criteria, policy, cases
        self.first_plans: Trajectories | None = None
        if policy is None:
            inputs = criteria.mpc.wrap_inputs(cases.initial_states)
            self.first_plans = criteria.solver.solve_ddp(inputs)
        self.rows = np.flatnonzero(self._simulate(np.arange(len(cases)), "delay", 0)[0])[:max_count]
        """The cases in which the loop holds unperturbed."""

    def count_failures(self, perturbation: str, level: float) -> int:
        return int(self._simulate(self.rows, perturbation, level)[1].sum())

    def find_requirement(self, perturbation: str) -> tuple[float, float]:
        """Return the margin, and the fraction of the cases that fail at the required level."""
        margin, rows = self.find_margin(perturbation, MARGIN_CONFIG.max_failed_fraction)
        failed = self._simulate(rows, perturbation, MARGIN_CONFIG.required_fraction * margin)[1]
        return margin, float(failed.sum() / max(1, len(self.rows)))

    def find_margin(
        self, perturbation: str, max_failed_fraction: float, first_level: float = 0
    ) -> tuple[float, Array]:
        """Return the margin, and the cases that may fail at it, by bisection from `first_level`.

        A case is taken to hold below a level where it holds, and to fail above one where it fails.
        """
        exponents = np.arange(1 - MARGIN_CONFIG.level_count, 1) / MARGIN_CONFIG.levels_per_octave
        levels = np.unique(np.r_[0, MAX_LEVELS[perturbation] * 2**exponents, first_level])
        allowed = int(max_failed_fraction * len(self.rows))
        highest_held, lowest_failed = np.tile([[0], [len(levels)]], len(self.rows))
        low, high = 0, len(levels) if len(self.rows) else 1
        index = int(np.searchsorted(levels, first_level)) or high // 2
        while high - low > 1:
            unknown = np.flatnonzero((highest_held < index) & (index < lowest_failed))
            remaining = allowed - int((lowest_failed <= index).sum())
            held, failed = self._simulate(
                self.rows[unknown], perturbation, levels[index], remaining
            )
            highest_held[unknown[held]] = lowest_failed[unknown[failed]] = index
            low, high = (index, high) if failed.sum() <= remaining else (low, index)
            index = (low + high) // 2
        return float(levels[low]), self.rows[highest_held < low]

    def _simulate(
        self, rows: Array, perturbation: str, level: float, allowed_failures: int | None = None
    ) -> tuple[Array, Array]:
        """Return masks of the `rows` that hold, and of those that fail.

        A rollout holds if it is steady in two successive windows, or in the last. The rest are left
        undecided once the number of failures is certain to be over or within `allowed_failures`.
        """
        criteria, mpc, cases = self.criteria, self.criteria.mpc, self.cases[rows]
        plant, error = get_plant_simulator(mpc), level * (perturbation == "parameter error")
        constants = plant.constants * (1 + error * cases.constant_signs)
        mpc_controller = RecedingHorizonController(
            mpc,
            criteria.solver,
            real_time=True,
            use_fallback=False,
            first_guess=self.first_plans and self.first_plans[rows],
        )
        loop = close_loop(mpc, self.policy or mpc_controller, constants)
        controller = _perturb(criteria, loop, cases, perturbation, level)
        inputs, window_steps = cases.initial_states.copy(), _get_window_steps(criteria)
        following, input_count = get_reference_mask(mpc, inputs), len(mpc.inputs)
        window = np.empty((window_steps, *cases.targets.shape))
        held, failed, was_steady = np.zeros((3, len(rows)), bool)
        for index in range(MARGIN_CONFIG.window_count):
            undecided, failure_count = ~held & ~failed, failed.sum()
            if not undecided.any() or (
                allowed_failures is not None
                and not failure_count <= allowed_failures < failure_count + undecided.sum()
            ):
                break
            if index and self.policy is None:
                mpc_controller.abandon(~undecided)
            with np.errstate(all="ignore"):  # a diverging rollout may overflow
                for step, signals in enumerate(window, index * window_steps):
                    apply_reference(mpc, inputs, following, step)
                    controls = controller(inputs)
                    signals[:, :input_count], signals[:, input_count:] = inputs, controls
                    inputs = plant.step(inputs, controls, constants)
                failed |= undecided & criteria.get_diverged_mask(window[..., :input_count]).any(0)
                is_steady = _get_steady_mask(criteria, window, cases.targets)
            is_steady &= step >= following * mpc.reference_steps
            is_last = index == MARGIN_CONFIG.window_count - 1
            held |= ~failed & is_steady & (was_steady | is_last)
            failed |= ~held & is_last
            was_steady = is_steady
        return held, failed


def _get_window_steps(criteria: ConvergenceCriteria) -> int:
    """A rollout outlasts the MPC's transients, and any reference."""
    step_count = max(
        MARGIN_CONFIG.min_steps,
        criteria.cost_steps * 3 // 2,
        criteria.baseline_steps // 2,
        2 * criteria.mpc.reference_steps,
    )
    return step_count // MARGIN_CONFIG.window_count


def _get_steady_mask(criteria: ConvergenceCriteria, window: Array, targets: Array) -> Array:
    """Return True for each rollout with a small offset and a small ripple in every signal.

    `window` is (steps, rollouts, signals). Free states and past inputs are exempt.
    """
    mpc, scale = criteria.mpc, criteria.scale
    errors = window - targets
    periodic = [i for i, state in enumerate(mpc.states) if state.periodic]
    errors[..., periodic] = wrap_angle(errors[..., periodic])
    states, _, controls = np.split(errors, [len(scale), len(mpc.inputs)], axis=2)
    is_near = abs(states.mean(0)) <= MARGIN_CONFIG.max_offset * scale
    is_near &= states.std(0) <= MARGIN_CONFIG.max_state_ripple * scale
    is_near |= criteria.get_free_mask(criteria.baseline_steps)[: len(scale)]
    is_near[:, mpc.history.indices] = True
    is_quiet = controls.std(0) <= MARGIN_CONFIG.max_control_ripple * get_half_widths(mpc.outputs)
    return np.asarray(is_near.all(1) & is_quiet.all(1))


def _perturb(
    criteria: ConvergenceCriteria,
    controller: Controller,
    cases: _Cases,
    perturbation: str,
    level: float,
) -> Controller:
    """Return `controller` behind imperfect sensors or actuators, for one batch of rollouts."""
    equilibrium, state_count = criteria.equilibrium, criteria.mpc.plant_state_count
    rng, size = np.random.default_rng(0), level * criteria.scale[:state_count]
    history = [np.tile(equilibrium.output, (len(cases), 1))] * (int(level) + 2)

    def round_states(inputs: Array) -> Array:
        measured, center = inputs.copy(), equilibrium.input[:state_count]
        counts = np.round((inputs[:, :state_count] - center) / size)
        measured[:, :state_count] = center + size * counts
        return controller(measured)

    def add_noise(inputs: Array) -> Array:
        measured = inputs.copy()
        measured[:, :state_count] += size * rng.normal(size=(len(inputs), state_count))
        return controller(measured)

    def delay_controls(inputs: Array) -> Array:
        history[:] = *history[1:], controller(inputs)
        return np.asarray(history[1] + level % 1 * (history[0] - history[1]))

    def scale_controls(inputs: Array) -> Array:
        factors = 1 + level * cases.control_signs
        return np.asarray(equilibrium.output + factors * (controller(inputs) - equilibrium.output))

    functions: dict[str, Callable[[Array], Array]] = {
        "rounding": round_states,
        "noise": add_noise,
        "delay": delay_controls,
        "parameter error": scale_controls,
    }
    return functions[perturbation]


class MarginEvaluator:
    """Requires of a controller half of each of its MPC's margins.

    A controller runs from all `initial_states`, and the MPC from the first few dozen. Levels are in
    the units of `MAX_LEVELS`.
    """

    def __init__(
        self, criteria: ConvergenceCriteria, initial_states: Array, rng: np.random.Generator
    ) -> None:
        self.criteria, self._cases = criteria, _draw_cases(criteria, initial_states, rng)
        count = _scale_count(criteria, MARGIN_CONFIG.mpc_rollout_count)
        # Try more initial states than needed, since the MPC may fail from some.
        loop = _PerturbedLoop(criteria, None, self._cases[: count * 3 // 2], count)
        if len(loop.rows) < count // 2:
            loop = _PerturbedLoop(criteria, None, self._cases, count)
        tasks = [(loop, name) for name in MAX_LEVELS]
        levels, fractions = zip(*map_parallel(_PerturbedLoop.find_requirement, tasks), strict=True)
        self.mpc_levels: dict[str, float] = dict(zip(MAX_LEVELS, levels, strict=True))
        self.mpc_failed_fractions: dict[str, float] = dict(zip(MAX_LEVELS, fractions, strict=True))
        """At the required levels. A controller is allowed this many more failures, since any
        perturbation defeats both loops from the states that they can only just recover from."""

    @cached_property
    def required_levels(self) -> dict[str, float]:
        return {
            name: MARGIN_CONFIG.required_fraction * level for name, level in self.mpc_levels.items()
        }

    def resample(self, rng: np.random.Generator) -> MarginEvaluator:
        """Return an evaluator with the same required levels, and fresh initial states."""
        evaluator, criteria = copy(self), self.criteria
        initial_states = criteria.sample_initial_states(len(self._cases), rng)
        evaluator._cases = _draw_cases(criteria, initial_states, rng)
        return evaluator

    def check(
        self, policy: Controller, max_failed_fraction: float = MARGIN_CONFIG.max_failed_fraction
    ) -> list[Check]:
        """Return one check for each perturbation, at its required level."""
        loop, checks = _PerturbedLoop(self.criteria, policy, self._cases, len(self._cases)), []
        for name, level in self.required_levels.items():
            failure_count, count = loop.count_failures(name, level) if level else 0, len(loop.rows)
            allowed = max_failed_fraction + self.mpc_failed_fractions[name]
            factor, unit = self._get_unit(name)
            unit = unit if unit.startswith("%") else f" {unit}"
            finding = (
                f"With {name} of {factor * level:.3g}{unit}, half the MPC's margin, it fails to "
                f"hold from {failure_count:,} of {count:,} initial states "
                f"(allowed: {allowed:.0%})"
            )
            if not level:
                finding = f"The MPC has no {name} margin, so none is required of the controller"
            elif not count:
                finding = f"It has no {name} margin, since it does not hold even unperturbed"
            passed = not level or (count > 0 and failure_count <= allowed * count)
            remedy = "allow a larger network (drop --hidden or --budget), or try another --seed"
            checks.append(Check(passed, finding, remedy))
        return checks

    def measure(self, policy: Controller) -> list[dict[str, Any]]:
        """Return the rows of the summary's `margins`, which `ValidationResult` describes."""
        criteria, rows = self.criteria, []
        loop = _PerturbedLoop(criteria, policy, self._cases, len(self._cases))
        for name, required in self.required_levels.items():
            allowed = MARGIN_CONFIG.max_failed_fraction + self.mpc_failed_fractions[name]
            levels = {
                "controller": loop.find_margin(name, allowed, required)[0],
                "mpc": self.mpc_levels[name],
                "required": required,
                "tested": MAX_LEVELS[name],
            }
            factor, unit = self._get_unit(name)
            states = [
                {"name": state.name, "unit": state.unit, **_convert_levels(levels, scale)}
                for state, scale in zip(criteria.mpc.states, criteria.scale, strict=True)
                if name in ("rounding", "noise") and state.name in criteria.mpc.plant.states
            ]
            rows.append(
                {"name": name, "unit": unit, **_convert_levels(levels, factor), "states": states}
            )
        return rows

    def _get_unit(self, perturbation: str) -> tuple[float, str]:
        """Return the factor from a level to its displayed value, and that value's unit."""
        if perturbation == "delay":
            return 1e3 * self.criteria.mpc.dt, "ms"
        return 100, "%" if perturbation == "parameter error" else "% of each state's scale"


@lru_cache(maxsize=4)
def get_margin_evaluator(criteria: ConvergenceCriteria) -> MarginEvaluator:
    """Return the evaluator that training and validation share. It does not depend on --seed."""
    rng, count = make_rng(0, "margins"), _scale_count(criteria, MARGIN_CONFIG.rollout_count)
    return MarginEvaluator(criteria, criteria.sample_initial_states(count, rng), rng)


def _scale_count(criteria: ConvergenceCriteria, count: int) -> int:
    step_count = MARGIN_CONFIG.window_count * _get_window_steps(criteria)
    return round(count * np.clip(MARGIN_CONFIG.max_full_count_steps / step_count, 0.5, 1))


def _draw_cases(
    criteria: ConvergenceCriteria, initial_states: Array, rng: np.random.Generator
) -> _Cases:
    constant_signs, control_signs = (
        rng.choice([-1, 1], (len(initial_states), len(items)))
        for items in (criteria.mpc.constants, criteria.mpc.outputs)
    )
    targets = criteria.find_targets(initial_states)
    return _Cases(initial_states, targets, constant_signs, control_signs)


def _convert_levels(levels: dict[str, float], factor: float) -> dict[str, float]:
    return {key: float(f"{factor * level:.9g}") for key, level in levels.items()}
