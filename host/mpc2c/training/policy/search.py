"""Architecture search: grow a policy until it meets the closed-loop targets, then prune it."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np

from mpc2c.loop.criteria import Cases, ConvergenceCriteria
from mpc2c.loop.rollout import simulate
from mpc2c.network.dense import Activation, Network
from mpc2c.parallel import ProgressCallback
from mpc2c.sampling.sample import Samples
from mpc2c.signals import Array, make_rng
from mpc2c.training.options import Checkpoint, TrainingResult, TrainOptions
from mpc2c.training.policy.evaluation import TARGETS, CandidateEvaluation, CandidateEvaluator
from mpc2c.training.policy.imitation import Labels, collect_labels
from mpc2c.training.policy.minimizers import (
    EvolutionMinimizer,
    GradientMinimizer,
    Minimizer,
    ProgressMonitor,
)
from mpc2c.training.policy.network import (
    PolicyFamily,
    TrainablePolicy,
    build_template_network,
    prune_dead_units,
)
from mpc2c.training.policy.objective import Assessment, ClosedLoopObjective
from mpc2c.training.policy.shapes import Shape, get_size_key, list_shapes


@dataclass(frozen=True)
class SearchConfig:
    shapes: tuple[Shape, ...]
    """Hidden layer widths in the order of growth, for a plant with few signals."""
    fit_count: int
    """The imitation fits, from the best of which an optimization starts."""
    goal_cost_ratio: float
    """Optimization and pruning aim at this, while growth stops at the target's looser one."""
    restart_cost_ratio: float
    """Above this, a second optimization starts from other fits."""
    fit_steps: int = 1_500
    counterexample_label_fraction: float = 0.3
    max_rounds: int = 30
    max_pruning_rounds: int = 4
    max_pruning_cost: float = 0.002
    """What pruning may add to a cost ratio that is above the goal, up to the next value."""
    max_pruned_cost_ratio: float = 1.02
    max_retries: int = 3
    """Of an optimization, with what the integer controller's evaluation has found."""
    max_futile_shapes: int = 3
    """In a row, while no candidate is likely to pass validation."""
    max_drifting_shapes: int = 2
    pruned_fraction: float = 0.15
    step_sizes: tuple[float, float] = (0.2, 0.05)
    """Of CMA-ES: from an imitation fit, and from a policy that was optimized before."""
    calibration_count: int = 8_192


_UNIMODAL_CONFIG = SearchConfig(
    shapes=((), (4,), (7,), (12,), (20,), (16, 12), (24, 20), (32, 32)),
    fit_count=1,
    goal_cost_ratio=1.02,
    restart_cost_ratio=1.02,
)
_MULTIMODAL_CONFIG = SearchConfig(
    shapes=((14,), (20,), (28,), (14, 12), (16, 16, 16)),
    fit_count=3,
    goal_cost_ratio=0.99,
    restart_cost_ratio=1.016,
)


def train_policy(
    criteria: ConvergenceCriteria,
    samples: Samples,
    options: TrainOptions,
    *,
    seed: int,
    progress: ProgressCallback,
    note: Callable[[str], None],
    initial_network: Network | None = None,
    checkpoint: Checkpoint | None = None,
) -> TrainingResult:
    """Return the cheapest network that meets the targets, or else the one nearest to them."""
    search = PolicySearch(criteria, samples, options, seed, progress, note, checkpoint)
    search.run(search.find_initial_policy(initial_network))
    if search.is_overdue:
        note("Training ends at its time limit, which --time-limit changes.")
    evaluations = sorted(search.evaluations.values(), key=lambda e: e.candidate.instructions)
    chosen = min(evaluations, key=lambda evaluation: evaluation.sort_key)
    candidates = tuple(replace(e.candidate, chosen=e is chosen) for e in evaluations)
    return TrainingResult(
        chosen.network,
        search.evaluator.calibration,
        candidates,
        chosen.tolerance,
        search.get_counterexamples(),
    )


def _get_sort_key(entry: tuple[TrainablePolicy, Assessment]) -> tuple[float, float]:
    return entry[1].compute_deficit(), entry[1].cost_ratio


class PolicySearch:
    """Holds the best evaluation of each shape in `evaluations`."""

    def __init__(
        self,
        criteria: ConvergenceCriteria,
        samples: Samples,
        options: TrainOptions,
        seed: int,
        progress: ProgressCallback,
        note: Callable[[str], None],
        checkpoint: Checkpoint | None,
    ) -> None:
        self.deadline, self.options = options.compute_deadline(), options
        self.criteria, self.checkpoint = criteria, checkpoint
        self.progress, self.note = progress, note
        self.config = _MULTIMODAL_CONFIG if criteria.is_multimodal else _UNIMODAL_CONFIG
        self.rng = make_rng(seed, "train")
        self.inputs, outputs = collect_labels(criteria, samples, self.rng)
        activation = cast(Activation, options.activation or "relu")
        self.family = PolicyFamily.create(criteria, self.inputs, activation)
        self.labels = Labels.create(criteria, self.family, self.inputs, outputs)
        self._sampled_labels = self.labels
        self.shapes = list_shapes(self.family, self.config.shapes, options)
        progress("Running the MPC for comparison", 0, 0)
        calibration = self.inputs[: self.config.calibration_count]
        self.evaluator = CandidateEvaluator(
            criteria, calibration, options.budget, make_rng(seed, "choose")
        )
        self.evaluations: dict[Shape, CandidateEvaluation] = {}

    @cached_property
    def objective(self) -> ClosedLoopObjective:
        self.progress("Finding the MPC's margins", 0, 0)
        return ClosedLoopObjective(self.evaluator.closed_loop, self.family, self.rng)

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() > self.deadline

    def get_counterexamples(self) -> Array | None:
        """Return the region's counterexamples as initial states and constants, if there are any."""
        if "objective" not in vars(self):
            return None
        cases = self.objective.counterexamples.region
        return np.hstack([cases.initial_states, cases.constants])

    def find_initial_policy(self, initial_network: Network | None) -> TrainablePolicy | None:
        """Return the policy of the checkpoint, or else that of a warm start, or None."""
        if stored := self.checkpoint and self.checkpoint.load():
            self.objective.counterexamples.add_cases(
                Cases(*(stored[n] for n in Cases.__annotations__))
            )
            return TrainablePolicy(
                self.family, tuple(stored["sizes"].tolist()), stored["parameters"]
            )
        if initial_network is None:
            return None
        policy = TrainablePolicy.from_network(self.family, initial_network)
        if policy is None or self.options.hidden not in (None, policy.hidden):
            self.note("The last network has other features or layers, so training starts afresh.")
            return None
        return policy

    def run(self, initial_policy: TrainablePolicy | None) -> None:
        """Try each shape until one passes, or until growth no longer helps."""
        shapes, policy, failed_width = self.shapes, initial_policy, 0
        if policy:
            shapes = [
                policy.hidden,
                *(s for s in shapes if get_size_key(s) > get_size_key(policy.hidden)),
            ]
        best_deficit, futile_count = np.inf, 0
        goal, round_counts = self.config.goal_cost_ratio, range(self.config.max_rounds)
        for shape in shapes:
            is_fresh = False
            if not (policy and policy.hidden == shape):
                policy, is_fresh = self._start_policy(shape, policy)
            # A clipped linear gain often passes as it is, and then needs no engine.
            if (
                not shape
                and is_fresh
                and (self._evaluate(policy).candidate.passed or self.is_overdue)
            ):
                return
            policy, assessment = self._optimize(policy, is_fresh, goal, round_counts)
            deficit = assessment.compute_deficit()
            # The cause of a cost that is only a little high may be a local minimum, and not size.
            if (
                shape
                and is_fresh
                and not deficit
                and assessment.cost_ratio > self.config.restart_cost_ratio
                and not self.is_overdue
            ):
                restarted = self._optimize(*self._start_policy(shape, None), goal, round_counts)
                policy, assessment = min((policy, assessment), restarted, key=_get_sort_key)
            is_prunable = self._is_prunable(policy) and not initial_policy
            pruned = list(self._prune(policy, assessment, failed_width)) if is_prunable else []
            verdicts = (self._verify(p, may_retry=not deficit) for p in [*reversed(pruned), policy])
            if any(verdicts) or self.is_overdue:
                return
            if (
                sum(e.has_drift for e in self.evaluations.values())
                >= self.config.max_drifting_shapes
            ):
                self.note("A free state drifts from the MPC's at each size, so the search ends.")
                return
            failed_width = max(shape, default=0)
            futile_count = 0 if deficit < 0.8 * best_deficit else futile_count + 1
            best_deficit = min(best_deficit, deficit)
            has_answer = any(e.is_acceptable for e in self.evaluations.values())
            if futile_count >= (1 if has_answer else self.config.max_futile_shapes):
                self.note("A larger network does no better, so the search ends.")
                return

    def _start_policy(
        self, shape: Shape, previous: TrainablePolicy | None
    ) -> tuple[TrainablePolicy, bool]:
        """Return the best of a few imitation fits or `previous` widened, and if it is a fit."""
        criteria, config, rng, starts = self.criteria, self.config, self.rng, []
        self.progress(f"Fitting {self._format_shape(shape)} to the labels", 0, 0)
        if previous and not criteria.is_multimodal:
            self._add_counterexample_labels()
        for _ in range(config.fit_count):
            policy = self.family.create_policy(shape, rng)
            if not criteria.is_multimodal:
                policy = policy.embed_gain(criteria.nominal.gains[0], 1e-4 * criteria.excursion)
            starts.append(
                self.labels.fit_policy(policy, config.fit_steps // (1 if shape else 4), rng)
            )
        if previous:
            self.objective.reset_weights()
            # BFGS does better from a fresh fit, in which every unit has a use.
            if criteria.is_multimodal and len(previous.hidden) == len(shape) == 1:
                starts.append(previous.add_units(shape[0], self.inputs, rng))
        best = min(starts, key=self.objective.compute_mean_loss) if len(starts) > 1 else starts[0]
        return best, any(best is start for start in starts[: config.fit_count])

    def _add_counterexample_labels(self) -> None:
        """The samples seldom reach the states that the MPC can only just recover from."""
        buffer, mpc = self.objective.counterexamples, self.criteria.mpc
        count = round(self.config.counterexample_label_fraction * len(self.inputs))
        inputs, outputs = np.hsplit(self.rng.permutation(buffer.labels)[:count], [len(mpc.inputs)])
        added = Labels.create(self.criteria, self.family, mpc.wrap_inputs(inputs), outputs)
        labels = Labels.join([self._sampled_labels, added])
        self.labels = labels[self.rng.permutation(len(labels))]

    def _optimize(
        self, policy: TrainablePolicy, is_fresh: bool, goal: float, round_counts: range
    ) -> tuple[TrainablePolicy, Assessment]:
        """Run rounds until the policy meets the cost ratio `goal` and the other targets, or stalls.

        Return the best policy after any of the `round_counts`.
        """
        minimizer: Minimizer = GradientMinimizer(policy, self.objective, self.labels)
        if self.criteria.is_multimodal:
            step_size = self.config.step_sizes[not is_fresh]
            minimizer = EvolutionMinimizer(policy, self.objective, step_size)
        history, monitor, name = [], ProgressMonitor(), self._format_shape(policy.hidden)
        for round_index in range(round_counts.stop):
            policy = minimizer.run_round() if round_index else policy
            assessment = self.objective.update(policy)
            history.append((policy, assessment))
            self.progress(f"Optimizing {name}: {assessment.describe()}", 0, 0)
            self._save_checkpoint(policy)
            has_met_goal = round_index in round_counts and not assessment.compute_deficit(goal)
            if has_met_goal or self.is_overdue:
                break
            has_stalled = round_index and monitor.record(assessment) >= minimizer.max_stalled_rounds
            if (has_stalled or not assessment.compute_deficit()) and minimizer.refine():
                monitor.stalled_rounds = 0
            elif has_stalled:
                break
        return min(history[round_counts.start :] or history, key=_get_sort_key)

    def _is_prunable(self, policy: TrainablePolicy) -> bool:
        return len(policy.hidden) == 1 and policy.hidden[0] > 2 and self.options.hidden is None

    def _prune(
        self, policy: TrainablePolicy, assessment: Assessment, failed_width: int
    ) -> Iterator[TrainablePolicy]:
        """Yield ever narrower policies, down to above `failed_width`, that cost little more."""
        config, inputs = self.config, self.evaluator.calibration
        goal = max(config.goal_cost_ratio, assessment.cost_ratio + config.max_pruning_cost)
        while goal <= config.max_pruned_cost_ratio and not assessment.compute_deficit(goal):
            width = policy.hidden[0] - max(1, round(config.pruned_fraction * policy.hidden[0]))
            if width <= max(failed_width, policy.sizes[-1]) or self.is_overdue:
                return
            policy, assessment = self._optimize(
                policy.remove_units(width, inputs),
                False,
                goal,
                range(config.max_pruning_rounds + 1),
            )
            if assessment.compute_deficit(goal):
                self.note(
                    f"{self._format_shape(policy.hidden)} is too small: {assessment.describe()}."
                )
            else:
                yield policy

    def _verify(self, policy: TrainablePolicy, may_retry: bool) -> bool:
        """Evaluate the integer controller, and correct the causes of failure other than size."""
        objective, refinement, budget = self.objective, 1.0, self.options.budget or np.inf
        for remaining in range(may_retry * self.config.max_retries, -1, -1):
            evaluation = self._evaluate(policy, refinement)
            # Trained weights can need more instructions than those that the shape was sized with.
            while evaluation.candidate.instructions > budget and self._is_prunable(policy):
                narrower = policy.remove_units(policy.hidden[0] - 1, self.evaluator.calibration)
                round_counts = range(self.config.max_pruning_rounds + 1)
                policy = self._optimize(narrower, False, TARGETS.max_cost_ratio, round_counts)[0]
                evaluation = self._evaluate(policy, refinement)
            if evaluation.candidate.passed:
                return True
            if not remaining or self.is_overdue or evaluation.has_drift:
                break
            buffer, failed = objective.counterexamples, evaluation.counterexamples
            buffer.add_cases(failed[: buffer.config.max_mpc_rollouts])
            buffer.add_cases(evaluation.silent_failures, is_in_region=False)
            objective.robustness_weight *= 3 if evaluation.is_fragile else 1
            if (
                len(evaluation.silent_failures)
                or evaluation.is_fragile
                or buffer.has_failures(policy, failed)
            ):
                policy, assessment = self._optimize(
                    policy, False, TARGETS.max_cost_ratio, range(1, self.config.max_rounds)
                )
                if assessment.compute_deficit():
                    break
            else:  # the real-valued policy does not fail there, so the cause is rounding
                refinement *= 0.4
        return False

    def _evaluate(self, policy: TrainablePolicy, refinement: float = 1) -> CandidateEvaluation:
        self.progress(f"Testing {self._format_shape(policy.hidden)} in integers", 0, 0)
        visited = self._find_visited_inputs(policy)
        domain = build_template_network(self.criteria, visited, linear=True).inputs
        network = prune_dead_units(policy.to_network(domain), visited)
        evaluation = self.evaluator.evaluate(network, self.get_counterexamples(), refinement)
        candidate = evaluation.candidate
        self.note(
            f"{'-'.join(map(str, candidate.sizes))}: {candidate.instructions:,} instructions, cost "
            f"ratio {candidate.quality:.3f}. {candidate.note or 'It meets every target.'}"
        )
        previous = self.evaluations.get(policy.hidden, evaluation)
        self.evaluations[policy.hidden] = min(evaluation, previous, key=lambda e: e.sort_key)
        return evaluation

    def _find_visited_inputs(self, policy: TrainablePolicy) -> Array:
        """Return the labels' inputs and the policy's own, which the domain must cover."""
        criteria, baseline = self.criteria, self.evaluator.closed_loop
        unbounded = tuple(replace(s, low=-np.inf, high=np.inf) for s in criteria.mpc.inputs)
        cases = baseline.cases[np.flatnonzero(baseline.mpc_succeeded)]
        rollouts = simulate(
            criteria.mpc,
            policy.to_network(unbounded),
            cases.initial_states,
            criteria.cost_steps,
            constants=cases.constants,
        )
        visited = criteria.mpc.wrap_inputs(rollouts.inputs[criteria.get_bounded_mask(rollouts)])
        return np.vstack([self.inputs, visited.reshape(-1, self.inputs.shape[1])])

    def _save_checkpoint(self, policy: TrainablePolicy) -> None:
        if self.checkpoint:
            cases = self.objective.counterexamples.region.get_arrays()
            arrays = {name: cases[name] for name in Cases.__annotations__}
            self.checkpoint.save(
                arrays | {"sizes": np.array(policy.sizes), "parameters": policy.parameters}
            )

    def _format_shape(self, shape: Shape) -> str:
        sizes = len(self.family.feature_scales), *shape, len(self.criteria.mpc.outputs)
        return "-".join(map(str, sizes))
