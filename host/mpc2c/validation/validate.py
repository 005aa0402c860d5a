"""Validate an integer network against the problem whose solver it replaces."""

from dataclasses import dataclass
from typing import Any

from mpc2c.integer.controller import IntegerController
from mpc2c.integer.network import IntegerNetwork
from mpc2c.loop.criteria import ConvergenceCriteria, estimate_convergence_criteria
from mpc2c.parallel import ProgressCallback, ignore_progress
from mpc2c.problem.mpc import MPC
from mpc2c.problem.program import Program
from mpc2c.signals import Array


@dataclass(frozen=True, eq=False)
class ValidationResult:
    """The keys are those of `summary.json` and `validation.npz`. Errors are fractions of a range.

    metrics  kind ("closed_loop" or "accuracy"), rms_error, worst_error
    arrays   inputs, exact, integer: test inputs, with the solver's and the controller's outputs

    An MPC also has these. An initial state is eligible unless the MPC fails from it too.

    metrics  starts, eligible: the number of rollouts, and of eligible ones
             steps, cost_steps: their length, and the steps over which cost is summed
             settled, lost: the number that settle, and of eligible ones that do not
             success_bound: the one-sided 95% lower bound on the fraction that settles
             compared, mpc_kept, mpc_failed_fraction: the MPC's rollouts, successes and failures
             cost, mpc_cost, cost_ratio, worst_cost_ratio: over the rollouts where both succeed
             worst_excess: the largest constraint violation, as a fraction of its range
             searched_violation: the same from `search_worst_cases`. None without constraints, or if
                 an earlier check failed.
             uncertain: {value, low, high} for each `Uncertain` constant, by name
             steady_state, offset, tolerances: by state, in its unit: the equilibrium, the largest
                 steady-state difference from the MPC, and the settling tolerance
             free_states: the names of the states that the loop does not return to the set point
             anchor_exact: whether the output at the equilibrium is bit-exact
             growth_rate, mpc_growth_rate (1/s), spectral_radius, mpc_spectral_radius: of the loop
                 linearized at the equilibrium
             left_domain: the fraction of eligible rollouts that raise a flag
             domain_starts, domain_silent_failures: eligible rollouts from the whole domain, and
                 those that fail with no flag. None if an earlier check failed.
             margins: a list of {name, unit, controller, mpc, required, tested, states}: the largest
                 level of each perturbation that each loop tolerates, the least that passes, and the
                 largest that was tested. For noise and rounding, `states` lists the same keys for
                 each state, in its unit. The list is empty if the MPC itself fails.
             checks: a list of {passed, finding, remedy}, with every check that was made
             thresholds: max_cost_ratio, min_margin_ratio, and as fractions max_failed_fraction,
                 max_violation, max_flagged_fraction, max_silent_fraction, min_mpc_success,
                 max_free_state_offset, max_margin_failed_fraction
             settling_time {median, p95} (s), overshoot by state, control_effort by control, and
                 each with the prefix mpc_: see `measure_transients`
             dt (s), units: the control period, and the unit of each input and then each output
    arrays   run_inputs, run_outputs, mpc_run_inputs, mpc_run_outputs: a few `Rollouts` of each
             run_labels: for each of those, "center" (of the region) or "typical", and for the last
                 "worst violation", "not settled" or "worst cost ratio"
             starts, costs, mpc_costs, settled, mpc_kept: one row for each compared initial state
             succeeded, nominal_mpc_kept: likewise: whether the controller settles within the
                 limits, and whether the MPC succeeds on that plant or else on the nominal one
             constants, run_constants: the plant's for each row of `starts` and `run_inputs`, with
                 a column for each of `uncertain`
             response_inputs, response_outputs: (steps, signals), see `simulate_step_response`
    """

    passed: bool
    reasons: tuple[str, ...]
    """One sentence for each check: those that failed, or all of them if none did."""
    metrics: dict[str, Any]
    arrays: dict[str, Array]


def validate_network(
    problem: MPC | ConvergenceCriteria | Program,
    network: IntegerNetwork,
    *,
    seed: int = 0,
    progress: ProgressCallback = ignore_progress,
    controller: IntegerController | None = None,
    counterexamples: Array | None = None,
) -> ValidationResult:
    """Test an MPC, or its criteria, in closed loop, and a program by its worst error.

    `controller` is the one around an MPC's `network`, and by default is built anew.
    `counterexamples` are training's, from which the search for violations starts too.
    """
    # Both modules import `ValidationResult`.
    from mpc2c.validation.accuracy import validate_accuracy
    from mpc2c.validation.closed_loop import validate_closed_loop

    if isinstance(problem, Program):
        return validate_accuracy(problem, network, seed=seed, progress=progress)
    criteria = estimate_convergence_criteria(problem) if isinstance(problem, MPC) else problem
    return validate_closed_loop(
        criteria,
        network,
        seed=seed,
        progress=progress,
        controller=controller,
        counterexamples=counterexamples,
    )
