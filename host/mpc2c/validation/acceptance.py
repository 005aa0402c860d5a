"""What an MPC and its controller must do to pass. Each failed check names a remedy."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mpc2c.codegen.compiled import CompiledPolicy
from mpc2c.estimation.design import get_estimator
from mpc2c.loop.criteria import (
    MPC_VIOLATION_TOLERANCE,
    ConvergenceCriteria,
    compute_mpc_growth_rates,
    get_max_growth_rate,
)
from mpc2c.loop.rollout import get_plant_simulator, sample_region
from mpc2c.loop.steady_state import compute_growth_rates, estimate_feedback_gain, linearize_loop
from mpc2c.problem.mpc import MPC
from mpc2c.signals import Array, Signal
from mpc2c.validation.evaluator import (
    MAX_VIOLATION,
    ClosedLoopEvaluator,
    Comparison,
    DomainCoverage,
)
from mpc2c.validation.load_step import LoadSteps, simulate_load_steps, simulate_mpc_load_steps
from mpc2c.validation.worst_case import WorstCases

MIN_MPC_SUCCESS = 0.05
"""The fraction of the region from which the MPC itself must succeed."""
MAX_FREE_STATE_OFFSET = 0.1
"""Of a state's scale: how far from the MPC a state that the cost leaves alone may end."""

_NOTABLE_PREDICTION_ERROR = 0.02  # of the state's change in one step
_MAX_NAMED_CONSTANTS = 3
_NARROW_CONSTANTS = "narrow the `region` of that constant, move its value toward that range"
_RETRAIN = "allow a larger network (drop --hidden or --budget), add --samples, or narrow `region`"


@dataclass(frozen=True)
class AcceptanceCriteria:
    """Fractions are of the eligible initial states."""

    max_cost_ratio: float = 1.10
    max_failed_fraction: float = 0.005
    max_violation: float = MAX_VIOLATION
    max_flagged_fraction: float = 0.01
    max_silent_fraction: float = 0.005
    standard_errors: float = 0.0
    """Added to the cost ratio."""


class Check(NamedTuple):
    passed: bool
    finding: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.finding}." if self.passed else f"{self.finding}: {self.remedy}."


def check_mpc(evaluator: ClosedLoopEvaluator) -> list[Check]:
    """Return the checks on the MPC itself. No controller can pass unless they all do."""
    criteria = evaluator.criteria
    checks = [check_mpc_stability(criteria)]
    if checks[0].passed:
        checks.append(check_mpc_success(criteria, evaluator.nominal_mpc_succeeded))
    if checks[-1].passed and criteria.mpc.uncertain_regions:
        checks.append(_check_mpc_robustness(evaluator))
    if checks[-1].passed and criteria.mpc.disturbance_mask.any():
        checks.append(check_load_steps(criteria, simulate_mpc_load_steps(criteria), is_mpc=True))
    return checks


def check_mpc_stability(criteria: ConvergenceCriteria) -> Check:
    """Check that no mode of the true plant under its MPC grows, at any sampled steady state."""
    mpc, rates = criteria.mpc, compute_mpc_growth_rates(criteria)
    if rates.max() <= get_max_growth_rate(mpc):
        return Check(True, "The MPC itself is stable on the plant", "")
    rate, worst = rates.max(), criteria.steady_states[[rates.argmax()]]
    values, vectors = np.linalg.eig(worst.linearize(mpc)[0])
    state = mpc.states[abs(vectors[:, abs(values).argmax()]).argmax()].name
    parameters = format_point(mpc.inputs[len(mpc.states) :], worst.inputs[0, len(mpc.states) :])
    location, remedy = parameters and f" at {parameters}", _suggest_integrator(criteria)
    constants, unstable = criteria.steady_states.constants, rates > get_max_growth_rate(mpc)
    if not unstable[(constants == constants[0]).all(1)].any():
        location = f" for {_format_constant_ranges(mpc, constants[unstable])}, and most at "
        location += _format_case(
            mpc,
            mpc.inputs[len(mpc.states) :],
            worst.inputs[0, len(mpc.states) :],
            worst.constants[0],
        )
        remedy = f"{_NARROW_CONSTANTS}, raise the weight of the inputs in `cost`, "
    return Check(
        False,
        f"The MPC itself is unstable on the plant{location}: a mode in "
        f"{state} grows at {rate:.3g}/s, so it doubles every {np.log(2) / rate:.3g} s",
        remedy
        + f"lengthen `horizon`, which spans {mpc.horizon * mpc.dt:.3g} s, add a `terminal_cost`, "
        f"or raise the weight of {state} in `cost`",
    )


def check_mpc_success(criteria: ConvergenceCriteria, succeeded: Array) -> Check:
    """Check the fraction of the compared initial states from which the MPC succeeds."""
    return Check(
        bool(succeeded.mean() >= MIN_MPC_SUCCESS),
        f"The MPC itself fails to settle within its constraints from {1 - succeeded.mean():.1%} of "
        f"the region ({(~succeeded).sum():,} of {len(succeeded):,} initial states)",
        _suggest_integrator(criteria)
        + "narrow `region`, lengthen `horizon`, add a `terminal_cost`, or widen the input `limits`"
        + (
            "; a state that drifts for ever must be periodic"
            * bool(criteria.mpc.ignored_mask.any())
        ),
    )


def _check_mpc_robustness(evaluator: ClosedLoopEvaluator) -> Check:
    """Check that the uncertain constants add no failures to those on the nominal plant."""
    mpc, succeeded = evaluator.criteria.mpc, evaluator.nominal_mpc_succeeded
    rows = np.flatnonzero(succeeded & ~evaluator.mpc_succeeded)
    allowed = AcceptanceCriteria().max_failed_fraction
    passed = bool(len(rows) <= allowed * succeeded.sum())
    finding = (
        f"Over the regions of the uncertain constants, the MPC itself fails from {len(rows):,} of "
        f"the {succeeded.sum():,} initial states where it otherwise succeeds "
        f"(allowed: {allowed:.1%})"
    )
    remedy = f"{_NARROW_CONSTANTS}, narrow the states' `region`, or widen the input `limits`"
    if not passed:
        violating = evaluator.baseline.violations[rows].max(1) >= MPC_VIOLATION_TOLERANCE
        failure = "violates a constraint" if violating.mean() > 0.5 else "does not settle"
        ranges = _format_constant_ranges(mpc, evaluator.cases.constants[rows])
        finding += f". It {failure} for {ranges}"
    return Check(passed, finding, remedy)


def _suggest_integrator(criteria: ConvergenceCriteria) -> str:
    """Return the start of a remedy if the MPC's integrator mispredicts the plant, or else ""."""
    mpc, rng, state_count = criteria.mpc, np.random.default_rng(0), len(criteria.scale)
    points = mpc.wrap_inputs(sample_region(mpc, 64, rng))
    states, parameters = np.split(points, [state_count], axis=1)
    controls = np.tile(criteria.equilibrium.output, (len(points), 1))
    actual = get_plant_simulator(mpc).step(points, controls)[:, :state_count]
    predicted = mpc.evaluate_stage(states.T, controls.T, parameters.T).next_state.full().T
    error, change = (np.nanmean(abs(actual - x) / criteria.scale) for x in (predicted, states))
    if not error > _NOTABLE_PREDICTION_ERROR * change:
        return ""
    better = 'integrator="rk4"' if mpc.integrator != "rk4" else "more `substeps`"
    return (
        f'its integrator ("{mpc.integrator}", substeps={mpc.substeps}) mispredicts one step by '
        f"{error / change:.0%}, so use {better} first, and then if need be "
    )


def check_controller(
    criteria: ConvergenceCriteria,
    policy: CompiledPolicy,
    comparison: Comparison,
    limits: AcceptanceCriteria,
) -> list[Check]:
    """Return every check on the rollouts from the region, and on the loop at its steady state."""
    mpc, eligible_count = criteria.mpc, comparison.eligible_count
    ratio = comparison.cost_ratio + limits.standard_errors * comparison.cost_ratio_error
    rate, exact = (
        compute_controller_growth_rate(criteria, policy),
        is_equilibrium_exact(criteria, policy),
    )
    checks = [
        _check_settling(criteria, comparison, limits),
        Check(
            ratio <= limits.max_cost_ratio,
            f"Its closed-loop cost is {comparison.cost_ratio:.3f} times the MPC's "
            f"(allowed: {limits.max_cost_ratio:.2f})"
            if np.isfinite(ratio)
            else "None of its rollouts settles, so its cost cannot be compared",
            _RETRAIN,
        ),
        Check(
            exact,
            f"At the steady state {'its network' if mpc.has_estimator else 'it'} "
            f"{'gives' if exact else 'misses'} the equilibrium input, to the last bit",
            "train it again for this model",
        ),
        Check(rate <= get_max_growth_rate(mpc), _describe_stability(mpc, rate), _RETRAIN),
        Check(
            comparison.flagged_count <= limits.max_flagged_fraction * eligible_count,
            f"{comparison.flagged_count:,} of {eligible_count:,} rollouts leave the trained domain "
            f"(allowed: {limits.max_flagged_fraction:.1%})",
            "add --samples, or widen `region` to take in where they go",
        ),
        *check_free_states(criteria, comparison),
    ]
    if mpc.constraint_names:
        finding = (
            f"It violates a constraint by at most {comparison.max_violation:.3%} of its range "
            f"(allowed: {limits.max_violation:.2%})"
        )
        remedy = f"declare the limit inside the real one, {_RETRAIN}"
        checks.append(Check(comparison.max_violation <= limits.max_violation, finding, remedy))
    if mpc.disturbance_mask.any():
        checks.append(check_load_steps(criteria, simulate_load_steps(criteria, policy)))
    return checks


def check_load_steps(
    criteria: ConvergenceCriteria, steps: LoadSteps, *, is_mpc: bool = False
) -> Check:
    """Check that each rollout returns to the set point, within its constraints and domain."""
    mpc, count = criteria.mpc, criteria.mpc.plant_state_count
    names = " and ".join(mpc.inputs[i].name for i in np.flatnonzero(mpc.disturbance_mask))
    finding = f"After a step of {names} across the region, {'the MPC itself' if is_mpc else 'it'} "
    remedy, excess = (
        f"narrow the `region` of {names}, or ",
        steps.offsets / criteria.tolerances[:count],
    )
    if excess.max() > 1:
        row, index = divmod(int(excess.argmax()), count)
        state = mpc.states[index]
        finding += (
            f"leaves {state.name} {_format_value(steps.offsets[row, index], state)} from its set "
            f"point (allowed: {_format_value(criteria.tolerances[index], state)})"
        )
        remedy += "widen the input `limits`" if is_mpc else _RETRAIN
        if is_mpc and mpc.uncertain_regions:
            remedy += ", or add a Disturbance that acts as each uncertain constant does"
    elif steps.violations.max() > MAX_VIOLATION:
        row = int(steps.violations.argmax())
        finding += (
            f"violates a constraint by {steps.violations[row]:.3%} of its range "
            f"(allowed: {MAX_VIOLATION:.2%})"
        )
        remedy += "give the limit a `penalty`, which makes it soft"
    elif steps.flagged.any():
        row = int(steps.flagged.argmax())
        finding += "leaves the trained domain"
        remedy += "widen the states' `region`"
    else:
        finding += f"returns to the set point in all {len(excess)} rollouts"
        return Check(True, finding + _describe_soft_limits(mpc, steps.extremes), "")
    parameters, case = slice(len(mpc.states), len(mpc.inputs)), steps.cases[[row]]
    location = _format_case(
        mpc, mpc.inputs[parameters], case.targets[0, parameters], case.constants[0]
    )
    return Check(False, f"{finding}, at {location}", remedy)


def _describe_soft_limits(mpc: MPC, values: Array) -> str:
    """Name each soft limit that `values` exceed. Their last axis is the plant's states."""
    text = ""
    for index, state in enumerate(mpc.plant.states.values()):
        signal, column = mpc.states[index], values[..., index].ravel()
        limited = column.clip(*state.limits)
        worst = abs(column - limited).argmax()
        if state.penalty and column[worst] != limited[worst]:
            text += (
                f". On the way, {signal.name} exceeds its soft limit of {limited[worst]:g} by "
                f"{_format_value(abs(column - limited)[worst], signal)}"
            )
    return text


def check_domain(mpc: MPC, coverage: DomainCoverage, limits: AcceptanceCriteria) -> Check:
    failures = coverage.silent_failures.initial_states
    passed = len(failures) <= limits.max_silent_fraction * coverage.rollout_count
    return Check(
        passed,
        f"From anywhere in the ranges of policy.h, {len(failures):,} of "
        f"{coverage.rollout_count:,} rollouts fail with no flag where the MPC succeeds "
        f"(allowed: {limits.max_silent_fraction:.1%})"
        + ("" if passed else f", as from {format_point(mpc.inputs, failures[0])}"),
        "allow a larger network (drop --hidden or --budget), or widen `region` to take that in",
    )


def check_worst_cases(mpc: MPC, worst: WorstCases, limits: AcceptanceCriteria) -> Check:
    passed = worst.max_violation <= limits.max_violation
    finding = (
        "From the worst initial states that a search finds, it violates a constraint by "
        f"{worst.max_violation:.3%} of its range (allowed: {limits.max_violation:.2%})"
    )
    if not passed:
        case = _format_case(
            mpc, mpc.inputs, worst.cases.initial_states[0], worst.cases.constants[0]
        )
        finding += f", as from {case}, where the MPC succeeds"
    return Check(passed, finding, f"declare the limit inside the real one, {_RETRAIN}")


def _check_settling(
    criteria: ConvergenceCriteria, comparison: Comparison, limits: AcceptanceCriteria
) -> Check:
    failed, count = comparison.outcomes[comparison.failed], comparison.eligible_count
    passed = len(failed) <= limits.max_failed_fraction * count
    qualifier = "" if comparison.is_complete or not len(failed) else "up to "
    finding = (
        f"It fails to settle from {qualifier}{len(failed):,} of "
        f"the {count:,} initial states where it or the MPC succeeds "
        f"(allowed: {limits.max_failed_fraction:.1%})"
    )
    if not passed:
        if criteria.mpc.uncertain_regions:
            constants = comparison.constants[comparison.failed]
            finding += f", for {_format_constant_ranges(criteria.mpc, constants)}"
        index = (~failed.settled_signals).sum(0).argmax()
        signal = (criteria.mpc.inputs + criteria.mpc.outputs)[index]
        error = np.median(
            np.nan_to_num(failed.final_errors[~failed.settled_signals[:, index], index], nan=np.inf)
        )
        if criteria.get_free_mask(criteria.steps)[index]:
            finding += f". {signal.name}, which the cost leaves alone, keeps growing"
        else:
            finding += (
                f". {signal.name} typically ends {_format_value(error, signal)} from the MPC's "
                f"steady state (allowed: {_format_value(criteria.tolerances[index], signal)})"
            )
    return Check(passed, finding, _RETRAIN)


def check_free_states(criteria: ConvergenceCriteria, comparison: Comparison) -> list[Check]:
    """Name the states that no mode returns to the set point, and compare them with the MPC's.

    Where they end cannot be compared if nothing depends on them, or if the MPC is multimodal.
    """
    mpc, state_count = criteria.mpc, len(criteria.scale)
    free = criteria.get_free_mask(criteria.baseline_steps)[:state_count]
    neutral = criteria.get_free_mask(criteria.steps)[:state_count]
    checks = []
    for i in np.flatnonzero(free):
        state, limit = mpc.states[i], MAX_FREE_STATE_OFFSET * criteria.scale[i]
        finding = (
            f"The cost leaves a mode in {state.name} alone, which may rest anywhere but not grow"
            if neutral[i]
            else f"{state.name} takes {criteria.settling_steps[i] * mpc.dt:.3g} s to settle"
        )
        compared = not (mpc.ignored_mask[i] or criteria.is_multimodal)
        if compared:
            finding += (
                f". It stays within {_format_value(comparison.offset[i], state)} of the MPC's "
                f"(allowed: {_format_value(limit, state)})"
            )
        remedy = f"give {state.name} a set point and a weight in `cost`"
        checks.append(Check(not compared or comparison.offset[i] <= limit, finding, remedy))
    return checks


def compute_controller_growth_rate(criteria: ConvergenceCriteria, policy: CompiledPolicy) -> float:
    """Return the growth rate in 1/s of the least stable mode of the loop at its steady state.

    By the separation principle, its modes are those of state feedback and those of the estimator.
    """
    mpc, point, control = (
        criteria.mpc,
        criteria.equilibrium.input[None],
        criteria.equilibrium.output[None],
    )
    gain = estimate_feedback_gain(mpc, policy, point, criteria.nominal.gains[0])
    rate = float(compute_growth_rates(mpc, linearize_loop(mpc, point, control, gain))[0])
    radius = get_estimator(mpc).spectral_radius if mpc.has_estimator else 0
    return max(rate, np.log(radius) / mpc.dt) if radius else rate


def is_equilibrium_exact(criteria: ConvergenceCriteria, policy: CompiledPolicy) -> bool:
    output = policy(criteria.equilibrium.input[None])[0]
    return bool((output == criteria.equilibrium.output.astype(np.float32)).all())


def _describe_stability(mpc: MPC, rate: float) -> str:
    neutral_rate = get_max_growth_rate(mpc)
    if rate > neutral_rate:
        return f"The loop is not stable at the steady state: a mode grows at {rate:.3g}/s"
    if rate >= -neutral_rate:
        return "No mode of the loop grows at the steady state"
    return (
        f"The loop is stable at the steady state, with a slowest time constant of {-1 / rate:.3g} s"
    )


def _format_value(value: float, signal: Signal) -> str:
    return f"{value:.2g} {signal.unit}".rstrip()


def _format_constant_ranges(mpc: MPC, constants: Array) -> str:
    """Describe the extent of the rows of `constants`, in the uncertain ones that bound it most."""
    (low, high), names = mpc.constant_bounds, list(mpc.constants)
    indices = np.flatnonzero(low < high)
    fractions = np.ptp(constants, axis=0)[indices] / (high - low)[indices]
    count = np.clip((fractions < 0.9).sum(), 1, _MAX_NAMED_CONSTANTS)
    return " and ".join(
        f"{names[i]} from {constants[:, i].min():.4g} to {constants[:, i].max():.4g}"
        for i in indices[np.argsort(fractions)[:count]]
    )


def _format_case(mpc: MPC, signals: tuple[Signal, ...], values: Array, constants: Array) -> str:
    """Return `format_point`, followed by the values of the uncertain constants."""
    parts = [format_point(signals, values)] + [
        f"{name} = {value:.4g}"
        for name, value in zip(mpc.constants, constants, strict=True)
        if name in mpc.uncertain_regions
    ]
    return ", ".join(filter(None, parts))


def format_point(signals: tuple[Signal, ...], values: Array) -> str:
    return ", ".join(f"{s.name} = {value:.4g}" for s, value in zip(signals, values, strict=True))
