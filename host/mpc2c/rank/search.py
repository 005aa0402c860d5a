"""Searches for what random samples miss: boundaries, isolated singularities and second optima."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mpc2c.problem.nlp import ProgramNlp
from mpc2c.rank.context import CheckContext, select_lowest_cost
from mpc2c.signals import Array
from mpc2c.solve.kkt import KktPoints
from mpc2c.solve.newton import solve_newton
from mpc2c.solve.solutions import Solutions

_BISECTION_STEPS, _TRISECTION_STEPS = 22, 14
_CONTINUITY_TOLERANCE = 1e-3  # of scaled variables and multipliers
_MIN_PROGRAM_JUMP, _MIN_MPC_JUMP = 1e-4, 1e-2  # of an output's range
_MIN_JUMP_PERSISTENCE = 0.7  # the fraction of a gap that must survive the last three trisections
_MAX_SEARCH_ROUNDS = 80
_INITIAL_RADIUS, _MAX_RADIUS, _MIN_START_DISTANCE = 0.1, 0.3, 0.15  # of the region's width
_STALL_RATIO = 0.7
_MIN_OUTPUT_CHANGE = 1e-3  # of an output's range
_MAX_FLAT_POINTS = 16
_FLAT_STEP_SIZES = (0.2, -0.2, 0.02, -0.02)
_RESTART_DEVIATIONS = (0, 1, -1, 3, -3)


@dataclass(frozen=True, eq=False)
class BoundaryPoints:
    inputs: Array
    changes: Array
    """What changes across each point: a mask of constraints, or each output's relative gap."""
    nearby_inputs: Array
    """Midpoints of other sample pairs that straddle the same boundaries."""
    sample_fraction: float
    """The samples known to have such a boundary between them and their nearest neighbor."""


def find_kinks(context: CheckContext) -> tuple[BoundaryPoints, BoundaryPoints]:
    """Bisect between samples with different active sets.

    Return the points where the solution is continuous, and the subset where the multipliers are
    not, because one constraint replaces a linearly dependent one.
    """
    (first, second), samples = context.sample_pairs, context.solutions
    masks = context.margins.is_binding
    changes = masks[first] != masks[second]
    pairs = np.flatnonzero(changes.any(axis=1))
    # Prefer one pair for each distinct change, then changes of few constraints.
    _, distinct = np.unique(changes[pairs], axis=0, return_index=True)
    is_repeat = ~np.isin(np.arange(len(pairs)), distinct)
    order = np.lexsort((changes[pairs].sum(axis=1), is_repeat))
    pairs = pairs[order[: context.config.kink_pair_count]]

    left, right = samples[first[pairs]], samples[second[pairs]]
    left_mask, right_mask = masks[first[pairs]], masks[second[pairs]]
    left_points, right_points = context.points[first[pairs]], context.points[second[pairs]]
    rows = np.arange(len(pairs))
    for _ in range(_BISECTION_STEPS):
        ends = left[rows], right[rows]
        middle = context.solve_near(context.interpolate_inputs(*ends, 1 / 2), *ends)
        rows, middle = rows[middle.solved], middle[middle.solved]
        points = context.refine(middle)
        mask = context.estimator.get_binding_mask(points)
        is_left = (mask == left_mask[rows]).all(axis=1)
        left[rows[is_left]], left_points[rows[is_left]] = middle[is_left], points[is_left]
        right[rows[~is_left]], right_points[rows[~is_left]] = middle[~is_left], points[~is_left]
        right_mask[rows[~is_left]] = mask[~is_left]

    # Across a wrapped angle the variables differ by 2 pi, so compare the outputs there.
    is_wrapped = np.abs(left.inputs - right.inputs).max(axis=1, initial=0) > np.pi
    output_gap = (np.abs(left.outputs - right.outputs) / context.output_range).max(axis=1)
    gap = np.where(is_wrapped, output_gap, np.abs(left_points.x - right_points.x).max(axis=1))
    kinks, is_switched = rows[gap[rows] < _CONTINUITY_TOLERANCE], left_mask != right_mask
    has_left_multiplier, has_right_multiplier = (
        np.any(is_switched & (side.multipliers > _CONTINUITY_TOLERANCE), axis=1)[kinks]
        for side in (left_points, right_points)
    )

    def collect_points(rows: Array) -> BoundaryPoints:
        nearest_changes = changes[: len(samples), is_switched[rows].any(axis=0)]
        adjacent = np.flatnonzero(nearest_changes.any(axis=1))
        midpoints = context.interpolate_inputs(samples[adjacent], samples[second[adjacent]], 1 / 2)
        fraction = len(adjacent) / len(samples)
        return BoundaryPoints(left.inputs[rows], is_switched[rows], midpoints, fraction)

    return collect_points(kinks), collect_points(kinks[has_left_multiplier & has_right_multiplier])


def find_jumps(context: CheckContext, output_mask: Array) -> BoundaryPoints:
    """Find discontinuities of the outputs in `output_mask`: gaps that trisection cannot shrink."""
    (first, second), samples, solver = context.sample_pairs, context.solutions, context.solver
    weights = output_mask / context.output_range
    min_jump = _MIN_PROGRAM_JUMP if context.is_program else _MIN_MPC_JUMP

    def compute_gap(left: Solutions, right: Solutions) -> Array:
        return np.linalg.norm((right.outputs - left.outputs) * weights, axis=1)

    displacement = context.compute_displacement(samples.inputs[first], samples.inputs[second])
    distance = np.linalg.norm(displacement / context.region_width, axis=1)
    steepness = compute_gap(samples[first], samples[second]) / np.sqrt(distance + 1e-12)
    # Half of the pairs are the steepest, and half random: a small jump need not look steep.
    order, half = np.argsort(-steepness, kind="stable"), context.config.jump_pair_count // 2
    pairs = np.concatenate([order[:half], context.rng.permutation(order[half:])[:half]])
    left, right = samples[first[pairs]], samples[second[pairs]]

    rows, gaps = np.flatnonzero(compute_gap(left, right) > min_jump), []
    for _ in range(_TRISECTION_STEPS):
        rows = rows[_trisect_segments(context, left, right, rows, weights) > min_jump]
        gaps.append(compute_gap(left, right))
    min_gap = _MIN_JUMP_PERSISTENCE * gaps[-4]
    rows = rows[gaps[-1][rows] > min_gap[rows]]
    left, right = left[rows], right[rows]
    if len(rows) and not context.is_program:  # the continued branches may not be globally optimal
        left, right = (
            select_lowest_cost(side, solver.solve(side.inputs, other), solver.solve(side.inputs))
            for side, other in ((left, right), (right, left))
        )
    is_jump: Array = compute_gap(left, right) > min_gap[rows].clip(min=min_jump)
    fraction = np.count_nonzero(pairs[rows[is_jump]] < len(samples)) / len(samples)
    sizes = np.abs((right.outputs - left.outputs) * weights)
    return BoundaryPoints(left.inputs[is_jump], sizes[is_jump], left.inputs[:0], fraction)


def _trisect_segments(
    context: CheckContext, left: Solutions, right: Solutions, rows: Array, weights: Array
) -> Array:
    """Shrink each segment, in place, to the third whose output change is furthest from the median
    of the three. Return that deviation, or 0 where a solve failed."""
    ends = left[rows], right[rows]
    inner = [
        context.solve_near(context.interpolate_inputs(*ends, t), *ends) for t in (1 / 3, 2 / 3)
    ]
    nodes = [ends[0], *inner, ends[1]]
    changes = np.diff([node.outputs for node in nodes], axis=0) * weights
    deviation = np.linalg.norm(changes - np.median(changes, axis=0), axis=2)
    for third in range(3):
        chosen = deviation.argmax(axis=0) == third
        left[rows[chosen]], right[rows[chosen]] = nodes[third][chosen], nodes[third + 1][chosen]
    return np.where(inner[0].solved & inner[1].solved, deviation.max(axis=0), 0)


def minimize_margin(
    context: CheckContext,
    compute_margin: Callable[[KktPoints], Array],
    sample_margins: Array,
    threshold: float,
) -> KktPoints:
    """Minimize a margin over the inputs by adaptive random search from the worst samples.

    A search ends when it stalls, or when its margin is well below `threshold`.
    """
    trial_count, window = context.config.trial_count, context.config.max_stalled_rounds
    starts = _select_starts(context, sample_margins, threshold)
    best, best_margin, rng = context.solutions[starts], sample_margins[starts], context.rng
    radius, history = np.full(len(starts), _INITIAL_RADIUS), [best_margin.copy()]
    rows = np.arange(len(starts))
    for _ in range(_MAX_SEARCH_ROUNDS):
        if not len(rows):
            break
        parents = np.repeat(rows, trial_count)
        # Step lengths are log-uniform, since the order of the margin's zero is unknown.
        lengths = radius[parents] * 10 ** rng.uniform(-1, 0.3, len(parents))
        steps = rng.normal(size=(len(parents) // 2, len(context.region_width)))
        steps = np.stack([steps, -steps], axis=1).reshape(len(parents), -1) * lengths[:, None]
        inputs = best.inputs[parents] + steps * context.region_width
        trials = context.solve_near(np.clip(inputs, context.low, context.high), best[parents])
        margins, points = np.full(len(parents), np.inf), context.refine(trials[trials.solved])
        margins[trials.solved] = np.nan_to_num(compute_margin(points), nan=np.inf)

        winners = margins.reshape(-1, trial_count).argmin(axis=1) + trial_count * np.arange(
            len(rows)
        )
        is_better = margins[winners] < best_margin[rows]
        best[rows[is_better]] = trials[winners[is_better]]
        best_margin[rows[is_better]] = margins[winners[is_better]]
        radius[rows] = np.where(is_better, lengths[winners].clip(max=_MAX_RADIUS), radius[rows] / 5)
        history.append(best_margin.copy())
        if len(history) > window:
            rows = rows[(best_margin < _STALL_RATIO * history[-1 - window])[rows]]
        rows = rows[best_margin[rows] >= threshold / 10]

    if len(best) and not context.is_program:  # a suboptimal branch may end in a singular fold
        best = select_lowest_cost(best, context.solver.solve(best.inputs))
    return context.refine(best)


def _select_starts(context: CheckContext, margins: Array, threshold: float) -> Array:
    """Return indices of well-separated samples with the smallest `margins` above `threshold`."""
    candidates, starts = np.flatnonzero(margins >= threshold), list[int]()
    candidates = candidates[np.argsort(margins[candidates], kind="stable")]
    while len(candidates) and len(starts) < context.config.start_count:
        starts.append(int(candidates[0]))
        inputs = context.points.inputs[candidates]
        displacement = context.compute_displacement(inputs[0], inputs) / context.region_width
        candidates = candidates[np.abs(displacement).max(axis=1) > _MIN_START_DISTANCE]
    return np.array(starts, int)


def find_flat_outputs(context: CheckContext, points: KktPoints, directions: Array) -> Array:
    """Mark the outputs that change at no cost along the flat `directions`.

    Each step is followed by a solve, which returns to a degenerate minimum such as that of x^4.
    """
    kkt, points, directions = context.kkt, points[:_MAX_FLAT_POINTS], directions[:_MAX_FLAT_POINTS]
    is_changed = np.zeros(len(context.output_names), bool)
    for step_size in _FLAT_STEP_SIZES:
        starts = KktPoints(points.inputs, points.x + step_size * directions, points.multipliers)
        regularization = 1e-9 * context.estimator.curvature_scale + 1e-12
        ends, is_converged = solve_newton(kkt, starts, regularization)
        cost_change = np.abs(kkt.evaluate(ends).cost - kkt.evaluate(points).cost)[:, 0]
        distance = np.abs(ends.x - points.x).max(axis=1)
        is_optimal = is_converged & (cost_change < 1e-7) & (distance > 0.01)
        is_changed |= _compare_outputs(context, points[is_optimal], ends[is_optimal]).any(axis=0)
    return is_changed


def find_dependent_outputs(context: CheckContext, points: KktPoints, null_vectors: Array) -> Array:
    """Mark the outputs that change when the multipliers move along the left `null_vectors` of the
    Jacobian, as far as dual feasibility allows."""
    is_changed, multipliers = np.zeros(len(context.output_names), bool), points.multipliers
    for step in (null_vectors, -null_vectors):
        is_limiting = ~context.kkt.is_equality & (step < -1e-6)
        ratios = np.where(is_limiting, multipliers / np.where(is_limiting, -step, 1), 1)
        shifted = multipliers + ratios.min(axis=1, keepdims=True) * step
        shifted_points = KktPoints(points.inputs, points.x, shifted)
        is_changed |= _compare_outputs(context, points, shifted_points).any(axis=0)
    return is_changed


def find_tied_minima(context: CheckContext, nlp: ProgramNlp) -> tuple[KktPoints, Array, KktPoints]:
    """Solve a few samples again from perturbations of the user's initial guess.

    Return those samples, a (samples, outputs) mask of the outputs that differ at another minimum
    of equal cost, and the KKT points reached from the unperturbed guess.
    """
    kkt, points = context.kkt, context.points[: context.config.restart_sample_count]
    cost, is_tied = kkt.evaluate(points).cost[:, 0], np.zeros((len(points), len(nlp.outputs)), bool)
    noise, x_guess = context.rng.normal(size=points.x.shape), nlp.initial_guess / kkt.x_scale
    for deviation in _RESTART_DEVIATIONS:
        x = x_guess + deviation * np.abs(points.x - x_guess).clip(min=1) * noise
        guess = kkt.to_solutions(KktPoints(points.inputs, x, 0 * points.multipliers))
        restarts = context.solver.solve(points.inputs, guess)
        rows, others = restarts.solved, context.refine(restarts[restarts.solved])
        cost_change = np.abs(kkt.evaluate(others).cost[:, 0] - cost[rows])
        is_optimal = cost_change < 1e-11 + 1e-14 * np.abs(cost[rows])
        is_optimal &= np.abs(others.x - points.x[rows]).max(axis=1) > 0.02
        is_tied[rows] |= _compare_outputs(context, points[rows], others) & is_optimal[:, None]
        if not deviation:
            unperturbed_results = others
    return points, is_tied, unperturbed_results


def _compare_outputs(context: CheckContext, first: KktPoints, second: KktPoints) -> Array:
    """Return a (cases, outputs) mask of significant differences."""
    difference = context.kkt.to_solutions(first).outputs - context.kkt.to_solutions(second).outputs
    return np.abs(difference) > _MIN_OUTPUT_CHANGE * context.output_range
