"""Validate an MPC's integer controller in closed loop."""

from dataclasses import asdict
from typing import Any

import numpy as np
from scipy.special import betaincinv

from mpc2c.codegen.compiled import CompiledPolicy
from mpc2c.estimation.synthesis import build_controller
from mpc2c.integer.controller import IntegerController
from mpc2c.integer.network import IntegerNetwork
from mpc2c.loop.criteria import (
    Cases,
    ConvergenceCriteria,
    compute_mpc_growth_rates,
)
from mpc2c.loop.feedback import Controller
from mpc2c.loop.receding_horizon import RecedingHorizonController
from mpc2c.loop.rollout import Rollouts, get_reference_mask, simulate
from mpc2c.parallel import ProgressCallback
from mpc2c.problem.mpc import MPC
from mpc2c.signals import Array, get_half_widths, make_rng
from mpc2c.validation import acceptance
from mpc2c.validation.accuracy import compute_error_metrics
from mpc2c.validation.evaluator import (
    MAX_VIOLATION,
    ClosedLoopEvaluator,
    Comparison,
    evaluate_domain,
    get_rollout_count,
    get_rollout_length,
)
from mpc2c.validation.margins import MARGIN_CONFIG, get_margin_evaluator
from mpc2c.validation.transient import measure_transients, simulate_step_response
from mpc2c.validation.validate import ValidationResult
from mpc2c.validation.worst_case import WorstCases, search_worst_cases

_PLOTTED_ROLLOUTS = 6
_MAX_TRANSIENT_LENGTH = 2  # times the length of the MPC's rollouts, which bounds memory


def compute_success_bound(successes: int, trials: int, confidence: float = 0.95) -> float:
    """Return the exact (Clopper-Pearson) one-sided lower bound on the probability of success."""
    if not successes:
        return 0.0
    return float(betaincinv(successes, trials - successes + 1, 1 - confidence))


def validate_closed_loop(
    criteria: ConvergenceCriteria,
    network: IntegerNetwork,
    *,
    seed: int,
    progress: ProgressCallback,
    controller: IntegerController | None = None,
    counterexamples: Array | None = None,
) -> ValidationResult:
    mpc = criteria.mpc
    policy = CompiledPolicy(network, controller or build_controller(mpc, network))
    rng, limits = make_rng(seed, "validate"), acceptance.AcceptanceCriteria()
    progress("Running the MPC from fresh initial states", 0, 3)
    evaluator = ClosedLoopEvaluator(criteria, 1_000 if criteria.is_multimodal else 500, rng)
    succeeded = evaluator.mpc_succeeded
    checks = acceptance.check_mpc(evaluator)
    baseline_passed = checks[-1].passed

    progress("Running the controller", 1, 3)
    if baseline_passed:
        evaluator.resample(get_rollout_count(criteria), rng)
    comparison, coverage = evaluator.compare(policy), None
    if baseline_passed:
        checks += acceptance.check_controller(criteria, policy, comparison, limits)
    worst_cases = None
    if mpc.constraint_names and all(check.passed for check in checks):
        worst_cases = search_worst_cases(criteria, policy, rng, known_points=counterexamples)
        checks.append(acceptance.check_worst_cases(mpc, worst_cases, limits))
    if all(check.passed for check in checks):
        coverage = evaluate_domain(criteria, policy, rng)
        checks.append(acceptance.check_domain(mpc, coverage, limits))

    progress("Finding margins", 2, 3)
    margins = []
    if baseline_passed:
        margin_evaluator = get_margin_evaluator(criteria).resample(rng)
        checks += margin_evaluator.check(policy)
        margins = margin_evaluator.measure(policy)
    passed = all(check.passed for check in checks)

    compared_states = evaluator.initial_states[: evaluator.compared_count]
    outcomes = comparison.outcomes[: evaluator.compared_count]
    both, transient_cost = succeeded & outcomes.settled, evaluator.transient_cost
    min_transient_cost = 0.01 * (_compute_mean(transient_cost[succeeded]) or 1)
    regrets = outcomes.cost[both] - evaluator.mpc_cost[both]
    ratios = 1 + regrets / np.maximum(transient_cost[both], min_transient_cost)
    rate = acceptance.compute_controller_growth_rate(criteria, policy)
    mpc_rate = float(compute_mpc_growth_rates(criteria)[0])
    failed_count, eligible_count = int(comparison.failed.sum()), comparison.eligible_count
    errors, arrays = _measure_imitation_error(evaluator, network)
    state_names = [state.name for state in mpc.states]
    metrics = {
        "kind": "closed_loop",
        "checks": [check._asdict() | {"passed": bool(check.passed)} for check in checks],
        "thresholds": _list_thresholds(limits),
        "rms_error": errors["rms_error"],
        "worst_error": errors["worst_error"],
        "starts": len(evaluator.initial_states),
        "eligible": eligible_count,
        "steps": get_rollout_length(criteria),
        "cost_steps": criteria.cost_steps,
        "settled": int(comparison.outcomes.settled.sum()),
        "lost": failed_count,
        "success_bound": compute_success_bound(eligible_count - failed_count, eligible_count),
        "compared": evaluator.compared_count,
        "mpc_kept": int(succeeded.sum()),
        "mpc_failed_fraction": float(1 - succeeded.mean()),
        "cost": _compute_mean(outcomes.cost[both]),
        "mpc_cost": _compute_mean(evaluator.mpc_cost[both]),
        "cost_ratio": comparison.cost_ratio if both.any() else None,
        "worst_cost_ratio": float(ratios.max()) if both.any() else None,
        "worst_excess": comparison.max_violation,
        "searched_violation": worst_cases and worst_cases.max_violation,
        "uncertain": {
            name: {"value": mpc.constants[name], "low": low, "high": high}
            for name, (low, high) in mpc.uncertain_regions.items()
        },
        "steady_state": dict(zip(state_names, criteria.equilibrium.input.tolist(), strict=False)),
        "offset": dict(zip(state_names, comparison.offset.tolist(), strict=True)),
        "tolerances": dict(zip(state_names, criteria.tolerances.tolist(), strict=False)),
        "free_states": [
            name
            for name, is_free in zip(
                state_names, criteria.get_free_mask(criteria.steps), strict=False
            )
            if is_free
        ],
        "anchor_exact": acceptance.is_equilibrium_exact(criteria, policy),
        "growth_rate": rate,
        "mpc_growth_rate": mpc_rate,
        "spectral_radius": float(np.exp(rate * mpc.dt)),
        "mpc_spectral_radius": float(np.exp(mpc_rate * mpc.dt)),
        "left_domain": comparison.flagged_count / max(1, eligible_count),
        "domain_starts": coverage and coverage.rollout_count,
        "domain_silent_failures": coverage and len(coverage.silent_failures),
        "margins": margins,
        "dt": mpc.dt,
        "units": {signal.name: signal.unit for signal in (*mpc.inputs, *mpc.outputs)},
        **_compare_transients(evaluator, policy, both),
    }
    arrays |= simulate_step_response(criteria, policy)
    worst = _find_worst_rollout(evaluator, comparison, worst_cases, both, ratios)
    arrays |= _simulate_plotted_rollouts(evaluator, policy, worst) | {
        "starts": compared_states,
        "costs": outcomes.cost,
        "mpc_costs": evaluator.mpc_cost,
        "settled": outcomes.settled,
        "mpc_kept": succeeded,
        "nominal_mpc_kept": evaluator.nominal_mpc_succeeded,
        "succeeded": outcomes.settled & (outcomes.violation <= limits.max_violation),
        "constants": _select_uncertain(mpc, evaluator.cases.constants[: len(succeeded)]),
    }
    reasons = tuple(str(check) for check in checks if passed or not check.passed)
    return ValidationResult(passed, reasons, metrics, arrays)


def _compute_mean(values: Array) -> float | None:
    return float(values.mean()) if len(values) else None


def _select_uncertain(mpc: MPC, constants: Array) -> Array:
    return constants[:, [name in mpc.uncertain_regions for name in mpc.constants]]


def _list_thresholds(limits: acceptance.AcceptanceCriteria) -> dict[str, float]:
    thresholds = asdict(limits)
    del thresholds["standard_errors"]
    return thresholds | {
        "min_mpc_success": acceptance.MIN_MPC_SUCCESS,
        "max_free_state_offset": acceptance.MAX_FREE_STATE_OFFSET,
        "min_margin_ratio": MARGIN_CONFIG.required_fraction,
        "max_margin_failed_fraction": MARGIN_CONFIG.max_failed_fraction,
    }


def _compare_transients(
    evaluator: ClosedLoopEvaluator, policy: CompiledPolicy, mask: Array
) -> dict[str, Any]:
    """Measure both loops from the compared initial states in `mask`, with no new MPC solve."""
    criteria, baseline = evaluator.criteria, evaluator.baseline
    step_count = min(get_rollout_length(criteria), _MAX_TRANSIENT_LENGTH * criteria.baseline_steps)
    cases = evaluator.cases[: len(mask)]
    rollouts = simulate(
        criteria.mpc, policy, cases.initial_states, step_count, constants=cases.constants
    )
    return {
        prefix + key: value
        for prefix, batch in (("", rollouts), ("mpc_", baseline))
        for key, value in measure_transients(criteria, batch[mask], cases.targets[mask]).items()
    }


def _measure_imitation_error(
    evaluator: ClosedLoopEvaluator, network: IntegerNetwork
) -> tuple[dict[str, Any], dict[str, Array]]:
    """Measure the error over the region, or along the rollouts that follow a reference."""
    mpc, rollouts = evaluator.criteria.mpc, evaluator.baseline
    rollouts = rollouts[evaluator.mpc_succeeded] if evaluator.mpc_succeeded.any() else rollouts
    rows, following = np.arange(len(rollouts)), get_reference_mask(mpc, rollouts.inputs[:, 0])
    indices = rows, following * rows % max(1, mpc.reference_steps)
    inputs, span = mpc.wrap_inputs(rollouts.inputs[indices]), 2 * get_half_widths(mpc.outputs)
    return compute_error_metrics(network, inputs, rollouts.outputs[indices], span, len(rollouts))


def _find_worst_rollout(
    evaluator: ClosedLoopEvaluator,
    comparison: Comparison,
    searched: WorstCases | None,
    compared: Array,
    ratios: Array,
) -> dict[str, Cases]:
    """Return the worst eligible case by its label. `ratios` are for the mask `compared`."""
    if searched and searched.max_violation > MAX_VIOLATION:
        return {"worst violation": searched.cases[:1]}
    if comparison.max_violation > MAX_VIOLATION:
        violations = np.where(comparison.eligible, comparison.outcomes.violation, 0)
        return {"worst violation": evaluator.cases[[violations.argmax()]]}
    if comparison.failed.any():
        return {"not settled": evaluator.cases[[comparison.failed.argmax()]]}
    if compared.any():
        return {"worst cost ratio": evaluator.cases[np.flatnonzero(compared)[[ratios.argmax()]]]}
    return {}


def _simulate_plotted_rollouts(
    evaluator: ClosedLoopEvaluator, policy: CompiledPolicy, worst: dict[str, Cases]
) -> dict[str, Array]:
    """Start from the region's center unless that is the set point, a few others, and the worst."""
    criteria, mpc = evaluator.criteria, evaluator.criteria.mpc
    initial_states = evaluator.initial_states[: evaluator.compared_count]
    usable = evaluator.mpc_succeeded & (
        get_reference_mask(mpc, initial_states) | (mpc.reference is None)
    )
    rows = np.flatnonzero(usable) if usable.any() else np.arange(len(usable))
    order = rows[np.argsort(-evaluator.transient_cost[rows])]
    positions = np.linspace(0.02 * len(order), 0.8 * len(order), _PLOTTED_ROLLOUTS - len(worst))
    rows, labels = order[positions.astype(int)], ["typical"] * len(positions) + list(worst)
    if usable[0] and (criteria.compute_distances(initial_states[0]) > criteria.excursion / 2).any():
        rows[0], labels[0] = 0, "center"
    cases = Cases.join([evaluator.cases[rows], *worst.values()])
    step_count = min(criteria.steps, round(4 / 3 * criteria.cost_steps))

    def simulate_cases(controller: Controller) -> Rollouts:
        return simulate(
            mpc, controller, cases.initial_states, step_count, constants=cases.constants
        )

    rollouts = simulate_cases(policy)
    # The baseline has only the compared cases, and stops a rollout as soon as it fails.
    compared = evaluator.cases[: evaluator.compared_count]
    matches = (cases.initial_states[:, None] == compared.initial_states).all(2)
    matches &= (cases.constants[:, None] == compared.constants).all(2) & evaluator.mpc_succeeded
    if matches.any(1).all():
        mpc_rollouts = evaluator.baseline[matches.argmax(1)].truncate(step_count)
    else:
        mpc_rollouts = simulate_cases(RecedingHorizonController(mpc, criteria.solver))
    return {
        "run_labels": np.array(labels),
        "run_constants": _select_uncertain(mpc, cases.constants),
        "run_inputs": rollouts.inputs,
        "run_outputs": rollouts.outputs,
        "mpc_run_inputs": mpc_rollouts.inputs,
        "mpc_run_outputs": mpc_rollouts.outputs,
    }
