"""Evaluate a candidate network as the integer controller that it would become."""

from dataclasses import dataclass, replace

import numpy as np

from mpc2c.codegen.compiled import CompiledPolicy
from mpc2c.codegen.cost import cost
from mpc2c.errors import CheckError
from mpc2c.estimation.synthesis import build_controller
from mpc2c.integer.network import IntegerNetwork
from mpc2c.integer.quantize import quantize
from mpc2c.loop.criteria import STATE_TOLERANCE, Cases, ConvergenceCriteria
from mpc2c.loop.feedback import Controller
from mpc2c.loop.rollout import simulate
from mpc2c.network.dense import Layer, Network
from mpc2c.signals import Array
from mpc2c.training.options import Candidate
from mpc2c.validation import acceptance
from mpc2c.validation.evaluator import ClosedLoopEvaluator, evaluate_domain, get_rollout_count
from mpc2c.validation.margins import get_margin_evaluator
from mpc2c.validation.worst_case import search_worst_cases

_VALIDATION = acceptance.AcceptanceCriteria()
TARGETS = acceptance.AcceptanceCriteria(
    max_cost_ratio=1.03,
    max_failed_fraction=0,
    max_violation=0.0008,
    max_flagged_fraction=0.005,
    max_silent_fraction=0.004,
)
"""Stricter than validation, so that a candidate that meets them passes on other samples."""
MAX_MARGIN_FAILED_FRACTION = 0.07
_BOUNDARY_FAILED_FRACTION = 0.001

_MIN_QUANTIZATION_TOLERANCE = 1e-3
_MAX_LIMIT_CYCLE = 0.4 * STATE_TOLERANCE  # of each state's scale
_LIMIT_CYCLE_STEPS = 200


@dataclass(frozen=True, eq=False)
class CandidateEvaluation:
    network: Network
    tolerance: float
    """Of its quantization."""
    candidate: Candidate
    is_acceptable: bool
    """Whether it meets the limits of validation, even if it misses the targets."""
    failed_fraction: float
    counterexamples: Cases
    silent_failures: Cases
    """These two are where it fails and the MPC succeeds: in the region, and in the domain."""
    is_fragile: bool
    """Whether it misses a margin."""
    has_drift: bool
    """Whether a free state ends away from the MPC's, which the closed-loop loss does not see."""

    @property
    def sort_key(self) -> tuple[float, ...]:
        """Lower is better."""
        candidate = self.candidate
        if candidate.passed:
            return 0, candidate.instructions
        return 2 - self.is_acceptable, candidate.quality + 10 * self.failed_fraction


class CandidateEvaluator:
    """Quantizes candidates, and applies the checks of validation with stricter limits."""

    def __init__(
        self,
        criteria: ConvergenceCriteria,
        calibration: Array,
        budget: int | None,
        rng: np.random.Generator,
    ) -> None:
        self.criteria, self.calibration, self.budget, self.rng = criteria, calibration, budget, rng
        self.closed_loop = ClosedLoopEvaluator(
            criteria, 768 if criteria.is_multimodal else 256, rng
        )
        if not (check := acceptance.check_mpc(self.closed_loop)[-1]).passed:
            raise CheckError(str(check))
        # Where the MPC fails from some states, every network fails from some of their neighbors.
        has_boundary = not criteria.get_bounded_mask(self.closed_loop.baseline).all()
        self.targets = replace(
            TARGETS, max_failed_fraction=has_boundary * _BOUNDARY_FAILED_FRACTION
        )

    def evaluate(
        self, network: Network, counterexamples: Array | None, refinement: float
    ) -> CandidateEvaluation:
        """Run the costlier checks only while the candidate is acceptable."""
        criteria, mpc = self.criteria, self.criteria.mpc
        closed_loop, rng = self.closed_loop, self.rng
        quantized, tolerance = quantize_for_closed_loop(
            criteria, network, self.calibration, refinement
        )
        policy = CompiledPolicy(quantized, build_controller(mpc, quantized))
        instructions = cost(quantized).instructions
        both_limits = self.targets, _VALIDATION
        for count in (closed_loop.compared_count, get_rollout_count(criteria) // 2):
            closed_loop.resample(count, rng)
            result = closed_loop.compare(policy)
            checks, required = (
                acceptance.check_controller(criteria, policy, result, limits)
                for limits in both_limits
            )
            if not _have_passed(required):
                break
        is_violating = result.eligible & (result.outcomes.violation > TARGETS.max_violation)
        failures = [closed_loop.cases[(is_violating | result.failed) & result.is_complete]]
        if _have_passed(required) and mpc.constraint_names:
            worst = search_worst_cases(
                criteria, policy, rng, TARGETS.max_violation, counterexamples
            )
            checks.append(acceptance.check_worst_cases(mpc, worst, TARGETS))
            required.append(acceptance.check_worst_cases(mpc, worst, _VALIDATION))
            failures.append(worst.cases[worst.violations > TARGETS.max_violation])
        failed_fraction = (
            len(failures[0]) / max(1, result.eligible_count) if result.is_complete else 1
        )
        silent_failures = closed_loop.cases[:0]
        if _have_passed(required):
            coverage = evaluate_domain(criteria, policy, rng)
            checks.append(acceptance.check_domain(mpc, coverage, TARGETS))
            required.append(acceptance.check_domain(mpc, coverage, _VALIDATION))
            silent_failures = coverage.silent_failures[: 0 if checks[-1].passed else None]
            failed_fraction += len(coverage.silent_failures) / coverage.rollout_count
        margin_checks = []
        if _have_passed(required):
            margins = get_margin_evaluator(criteria).resample(rng)
            margin_checks = margins.check(policy, MAX_MARGIN_FAILED_FRACTION)
        if self.budget is not None and instructions > self.budget:
            required.append(acceptance.Check(False, f"It is over the budget of {self.budget}", ""))
            checks = required[-1:]
        note = " ".join(f"{check.finding}." for check in checks + margin_checks if not check.passed)
        candidate = Candidate(
            quantized.sizes,
            network.layers[0].activation,
            instructions,
            "cost ratio",
            min(result.cost_ratio, 1e3),
            TARGETS.max_cost_ratio,
            passed=not note,
            note=note,
        )
        return CandidateEvaluation(
            network,
            tolerance,
            candidate,
            _have_passed(required + margin_checks),
            failed_fraction,
            Cases.join(failures),
            silent_failures,
            not _have_passed(margin_checks),
            not _have_passed(acceptance.check_free_states(criteria, result)),
        )


def _have_passed(checks: list[acceptance.Check]) -> bool:
    return all(check.passed for check in checks)


def quantize_for_closed_loop(
    criteria: ConvergenceCriteria, network: Network, calibration: Array, refinement: float = 1
) -> tuple[IntegerNetwork, float]:
    """Return the coarsest quantization without a notable limit cycle, and its tolerance.

    `refinement` multiplies the first tolerance that is tried.
    """
    network = round_weights(network)
    # At a discontinuity, a slight shift gives a large but harmless error.
    tolerance = refinement * (0.05 if criteria.is_multimodal else 0.005)
    allowed = _MAX_LIMIT_CYCLE + 2 * _measure_limit_cycle(criteria, network)
    while True:
        quantized = quantize(network, calibration, tolerance=tolerance)
        if (
            tolerance < _MIN_QUANTIZATION_TOLERANCE
            or not _measure_limit_cycle(criteria, quantized) > allowed
        ):
            return quantized, tolerance
        tolerance *= 0.6


def round_weights(network: Network) -> Network:
    """Return `network` as `policy.onnx` loads: in float32, without units that no output uses."""
    layers: list[Layer] = []
    for layer in reversed(network.layers):
        weight, bias = (a.astype(np.float32).astype(float) for a in (layer.weight, layer.bias))
        if layers and (is_used := layers[0].weight.any(0)).any():
            layers[0] = replace(layers[0], weight=layers[0].weight[:, is_used])
            weight, bias = weight[is_used], bias[is_used]
        layers.insert(0, replace(layer, weight=weight, bias=bias))
    return replace(network, layers=tuple(layers))


def _measure_limit_cycle(criteria: ConvergenceCriteria, controller: Controller) -> float:
    """Return the limit-cycle amplitude at the set point, as a fraction of the state scale."""
    mpc, state_count = criteria.mpc, criteria.mpc.plant_state_count
    scale = criteria.scale[:state_count]
    initial_states = np.tile(criteria.equilibrium.input, (16, 1))
    initial_states[:, :state_count] += (
        1e-3 * scale * np.random.default_rng(0).uniform(-1, 1, (16, state_count))
    )
    rollouts = simulate(mpc, controller, initial_states, _LIMIT_CYCLE_STEPS, follow_reference=False)
    errors = (
        rollouts.inputs[:, _LIMIT_CYCLE_STEPS // 2 :, :state_count]
        - criteria.equilibrium.input[:state_count]
    )
    return float(abs(errors / scale).max())
