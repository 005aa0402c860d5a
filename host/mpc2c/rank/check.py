"""Test the rank condition at the samples, search between them, and prove it where possible."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress

import numpy as np

from mpc2c.errors import InputError
from mpc2c.parallel import ProgressCallback, ignore_progress
from mpc2c.problem import checks
from mpc2c.problem.nlp import Nlp, ProgramNlp
from mpc2c.rank import search
from mpc2c.rank.context import CheckContext
from mpc2c.rank.margins import MIN_INDEPENDENCE, Margins
from mpc2c.rank.proof import prove_rank_condition
from mpc2c.rank.report import RankFinding, RankReport, create_finding, format_smoothness_advice
from mpc2c.signals import Array
from mpc2c.solve.kkt import KktPoints, KktSystem
from mpc2c.solve.solutions import Solutions, Solver, Status

_STEP_LABELS = ("Testing the rank", "Minimizing the margins", "Locating boundaries", "Proving")
_SEARCH_ZERO_TOLERANCE = 1e-7  # of a scaled multiplier that a search has driven toward zero
_MAX_PERTURBED_SAMPLES = 24
_PERTURBATION_SIZE = 1e-4  # of the region's width
_MIN_COMPONENT = 1e-4  # of a normalized null vector, for its constraint or variable to be named
_MAX_ANALYZED_FAILURES = 64
_MAX_UNSOLVED_FRACTION = 0.5


def check_rank_condition(
    nlp: Nlp,
    samples: Solutions,
    solver: Solver,
    *,
    seed: int = 0,
    symbols: Sequence[str] = (),
    progress: ProgressCallback = ignore_progress,
) -> RankReport:
    """Check that the solution of `nlp` is a Lipschitz function of its inputs.

    `samples` includes the failed solves. `symbols` names constants to keep symbolic in the proof.
    """
    checks.require_known(symbols, "constant", nlp.constants)
    if not len(samples):
        raise InputError("the rank check got 0 samples: sample the problem first")

    def report_progress(step: int) -> None:
        progress(_STEP_LABELS[min(step, len(_STEP_LABELS) - 1)], step, len(_STEP_LABELS))

    with np.errstate(all="ignore"):
        report_progress(0)
        kkt = KktSystem(nlp)
        # The theorem needs second derivatives, so a solution without them counts as unsolved.
        is_nonsmooth = samples.solved & ~kkt.evaluate(kkt.to_points(samples)).is_finite
        samples = replace(samples, status=np.where(is_nonsmooth, Status.NOT_FINITE, samples.status))
        context, findings, margins = None, list[RankFinding](), dict[str, float]()
        if samples.solved.any():
            context = CheckContext(kkt, samples[samples.solved], solver, seed)
            sampled = list(_diagnose_samples(context))
            if isinstance(nlp, ProgramNlp):
                sampled += list(_diagnose_restarts(context, nlp, sampled))
            report_progress(1)
            searched, margins = _diagnose_min_margins(context, sampled)
            report_progress(2)
            solved_fraction = float(samples.solved.mean())
            findings = [
                replace(finding, sample_fraction=finding.sample_fraction * solved_fraction)
                for finding in (*sampled, *searched, *_diagnose_boundaries(context, sampled))
            ]
        findings += _diagnose_failed_solves(kkt, samples)
    findings.sort(key=lambda finding: not finding.fails)
    report_progress(3)
    is_provable = not any(f.fails or f.kind in ("infeasible", "unsolved") for f in findings)
    proof = prove_rank_condition(nlp, symbols, context if is_provable else None)
    report_progress(4)
    has_unsolved = any(finding.kind == "unsolved" for finding in findings)
    terms = [term for term in nlp.nonsmooth_terms if has_unsolved or term.is_discontinuous]
    sample_count = len(context.points) if context else 0
    return RankReport(sample_count, findings, margins, proof, format_smoothness_advice(terms))


def _diagnose_samples(context: CheckContext) -> Iterator[RankFinding]:
    for cause, rows in _classify_margins(context, context.margins).items():
        if not rows.any():
            continue
        # Rollouts follow constraint boundaries, so samples can lie on a set of measure zero.
        fraction = rows.mean() * _estimate_persistence(context, cause, context.solutions[rows])
        if cause == "dependent" and not fraction:
            cause = "constraint_exchange"
        if cause != "constraint_exchange" or context.is_program:
            points, margins = context.points[rows], context.margins[rows]
            yield _describe_degeneracy(context, cause, points, margins, fraction)


def _diagnose_restarts(
    context: CheckContext, nlp: ProgramNlp, known: list[RankFinding]
) -> Iterator[RankFinding]:
    """Report tied minima, and saddle points that only the user's initial guess leads to."""
    points, is_tied, guess_results = search.find_tied_minima(context, nlp)
    is_tied &= ~np.isin(
        context.output_names, [name for f in known for name in f.undetermined_outputs]
    )
    rows = is_tied.any(axis=1)
    if len(np.unique(points.inputs[rows], axis=0)) > 2:  # fewer may lie on an ordinary jump
        names = _select_names(context.output_names, is_tied)
        yield create_finding(
            "tied_minima", nlp, points.inputs[rows], names, rows.mean(), undetermined_outputs=names
        )
    margins = context.estimator.compute_margins(guess_results)
    if (rows := margins.is_saddle).any() and all(finding.kind != "saddle" for finding in known):
        saddles, fraction = guess_results[rows], rows.sum() / len(points)
        yield _describe_degeneracy(context, "saddle_from_guess", saddles, margins[rows], fraction)


def _diagnose_min_margins(
    context: CheckContext, known: list[RankFinding]
) -> tuple[list[RankFinding], dict[str, float]]:
    """Search for failures that no sample showed. Return them, and the smallest margins found."""
    estimator, sampled, min_curvature = context.estimator, context.margins, context.min_curvature
    measure = partial(estimator.compute_margins, tolerance=0, find_saddles=False)
    # (kind, margin function, its values at the samples, threshold, zero tolerance)
    searches = [("flat", lambda p: measure(p).curvature, sampled.curvature, min_curvature, 0.0)]
    # An MPC loses LICQ at the edge of its feasible set, and a bang-bang MPC has no curvature at
    # a switch. Rollouts only cross such points, so they are searched for in a `Program` alone.
    if context.is_program and context.kkt.constraint_count:
        penalized = estimator.compute_penalized_curvature
        searches += [
            (
                "flat",
                penalized,
                penalized(context.points),
                min_curvature / 10,
                _SEARCH_ZERO_TOLERANCE,
            ),
            (
                "dependent",
                lambda p: measure(p).independence,
                sampled.independence,
                MIN_INDEPENDENCE,
                0,
            ),
        ]
    findings, visited = list[RankFinding](), [sampled]
    for kind, compute_margin, values, threshold, tolerance in searches:
        if np.ptp(values) > 0 and not any(f.kind == kind and f.fails for f in known + findings):
            points = search.minimize_margin(context, compute_margin, values, threshold)
            margins = estimator.compute_margins(points, tolerance)
            if (rows := _classify_margins(context, margins)[kind]).any():
                findings.append(_describe_degeneracy(context, kind, points[rows], margins[rows], 0))
            visited.append(margins[rows] if tolerance else margins)
    margins = Margins.join(visited)
    return findings, {  # the keys are part of check.json
        "independence": float(np.nanmin(margins.independence, initial=1)),
        "curvature": float(np.nanmin(margins.curvature, initial=1)),
    }


def _diagnose_boundaries(context: CheckContext, known: list[RankFinding]) -> Iterator[RankFinding]:
    nlp, margins, constraint_names = context.nlp, context.margins, context.kkt.constraint_names
    kinks, exchanges = search.find_kinks(context)
    is_weak = margins.is_weakly_active & (margins.independence >= MIN_INDEPENDENCE)[:, None]
    is_on_kink = is_weak.any(axis=1)
    if len(kinks.inputs) or is_on_kink.any():
        inputs = np.vstack([kinks.inputs, context.points.inputs[is_on_kink], kinks.nearby_inputs])
        names = _select_names(constraint_names, np.vstack([kinks.changes, is_weak]))
        fraction = max(kinks.sample_fraction, is_on_kink.mean())
        is_boundary = bool(fraction > is_on_kink.mean())
        yield create_finding("kink", nlp, inputs, names, fraction, is_measure_zero=is_boundary)
    if len(exchanges.inputs) and context.is_program and all(f.kind != "dependent" for f in known):
        names, fraction = (
            _select_names(constraint_names, exchanges.changes),
            exchanges.sample_fraction,
        )
        yield create_finding(
            "constraint_exchange", nlp, exchanges.inputs, names, fraction, is_measure_zero=True
        )

    # An undetermined output is discontinuous everywhere, and has been reported already.
    reported = [name for f in known if not f.is_measure_zero for name in f.undetermined_outputs]
    jumps = search.find_jumps(context, ~np.isin(context.output_names, reported))
    if len(jumps.inputs):
        sizes = jumps.changes.max(axis=1)
        yield create_finding(
            "program_jump" if context.is_program else "mpc_jump",
            nlp,
            jumps.inputs[np.argsort(-sizes, kind="stable")],
            _select_names(context.output_names, jumps.changes > 0.01 * sizes[:, None]),
            jumps.sample_fraction,
            is_measure_zero=True,
            jump_size=sizes.max(),
        )


def _diagnose_failed_solves(kkt: KktSystem, samples: Solutions) -> Iterator[RankFinding]:
    """Name the constraints or variables whose residual is most often among the largest."""
    nlp, is_infeasible = kkt.nlp, samples.status == Status.INFEASIBLE
    is_unsolved = ~samples.solved & ~is_infeasible
    for cause, rows in (("infeasible", is_infeasible), ("unsolved", is_unsolved)):
        if not rows.any():
            continue
        terms = kkt.evaluate(kkt.to_points(samples[rows][:_MAX_ANALYZED_FAILURES]))
        if cause == "infeasible":
            names = kkt.constraint_names
            residuals = np.where(kkt.is_equality, np.abs(terms.constraints), terms.constraints)
        else:
            names, residuals = nlp.variables, np.abs(terms.lagrangian_gradient)
        residuals = np.nan_to_num(residuals, nan=1e300, posinf=1e300)
        counts = np.sum(residuals > 0.1 * residuals.max(axis=1, keepdims=True, initial=0), axis=0)
        yield create_finding(
            cause,
            nlp,
            samples.inputs[rows],
            [names[index] for index in np.argsort(-counts, kind="stable") if counts[index]],
            rows.mean(),
            undetermined_outputs=[] if samples.solved.any() else [s.name for s in nlp.outputs],
            fails=bool(cause == "unsolved" and rows.mean() > _MAX_UNSOLVED_FRACTION),
        )


def _classify_margins(context: CheckContext, margins: Margins) -> dict[str, Array]:
    return {
        "saddle": margins.is_saddle,
        "flat": (margins.curvature < context.min_curvature) & ~margins.is_saddle,
        "dependent": margins.independence < MIN_INDEPENDENCE,
    }


def _estimate_persistence(context: CheckContext, cause: str, samples: Solutions) -> float:
    """Return the fraction of `samples` that keep `cause` under a small +/- input perturbation."""
    samples = samples[:_MAX_PERTURBED_SAMPLES]
    step = _PERTURBATION_SIZE * context.region_width * context.rng.normal(size=samples.inputs.shape)
    is_solved, is_regular = np.zeros(len(samples), bool), np.zeros(len(samples), bool)
    for inputs in (samples.inputs + step, samples.inputs - step):
        perturbed = context.solve_near(np.clip(inputs, context.low, context.high), samples)
        margins = context.estimator.compute_margins(context.refine(perturbed[perturbed.solved]))
        is_solved |= perturbed.solved
        is_regular[perturbed.solved] |= ~_classify_margins(context, margins)[cause]
    return float(np.mean(is_solved & ~is_regular))


def _describe_degeneracy(
    context: CheckContext, cause: str, points: KktPoints, margins: Margins, sample_fraction: float
) -> RankFinding:
    """Name the constraints or variables involved, and test which outputs are undetermined."""
    nlp, is_undetermined = context.nlp, np.zeros(len(context.output_names), bool)
    if cause in ("dependent", "constraint_exchange"):
        is_involved = np.abs(margins.left_null_vector) > _MIN_COMPONENT
        names = _select_names(context.kkt.constraint_names, is_involved)
        names.sort(key=set(nlp.equalities).__contains__)  # inequalities first
        is_undetermined = search.find_dependent_outputs(context, points, margins.left_null_vector)
    else:
        names = _select_names(nlp.variables, np.abs(margins.direction) > _MIN_COMPONENT)
        if cause == "flat":
            is_undetermined = search.find_flat_outputs(context, points, margins.direction)
    if not sample_fraction and not context.is_program:  # a rollout only crosses such a set
        is_undetermined[:] = False
    return create_finding(
        cause,
        nlp,
        points.inputs,
        names,
        sample_fraction,
        is_measure_zero=not sample_fraction,
        undetermined_outputs=_select_names(context.output_names, is_undetermined[None]),
    )


def _select_names(names: Sequence[str], mask: Array) -> list[str]:
    """Return the names whose column of `mask` has a True entry."""
    return list(compress(names, mask.any(axis=0)))
