"""Generate labels by solving a problem, in shards that are independent of each other."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from mpc2c.loop.baseline import simulate_mpc
from mpc2c.loop.criteria import ConvergenceCriteria, estimate_convergence_criteria
from mpc2c.loop.receding_horizon import RecedingHorizonController
from mpc2c.parallel import map_parallel
from mpc2c.problem import checks
from mpc2c.problem.mpc import MPC
from mpc2c.problem.program import Program
from mpc2c.signals import Array, get_bounds, get_half_widths, make_rng
from mpc2c.solve import get_solver
from mpc2c.solve.solutions import Solutions, Status

MAX_STORED_SOLUTIONS = 2_000

SHARD_SIZE = 2_500
MAX_SAMPLES = 50_000_000
_FIRST_SHARD_SOLUTIONS = 1_000

LabelSource = ConvergenceCriteria | Program
"""A program, or the criteria of an MPC, which carry its solver."""

_ROLLOUTS_PER_SHARD = 96
_MAX_INITIAL_SOLUTIONS = 96  # initial states whose full solutions are stored
_NOISE_AMPLITUDE = 0.5  # of an input's half range
_NOISE_HOLD_STEPS = 5


@dataclass(frozen=True, eq=False)
class Samples:
    inputs: Array
    outputs: Array
    """With `inputs`, the labels: one row for each converged, finite solution."""
    solutions: Solutions
    """A subset of all solves, failed ones too, with their variables and multipliers."""
    counts: Array
    """The number of solves that ended with each `Status`."""

    @classmethod
    def from_solves(
        cls, inputs: Array, outputs: Array, status: Array, solutions: Solutions
    ) -> Self:
        status = np.where(
            (status == Status.SOLVED) & ~np.isfinite(outputs).all(1), Status.NOT_FINITE, status
        )
        solved = status == Status.SOLVED
        return cls(
            inputs[solved], outputs[solved], solutions, np.bincount(status, minlength=len(Status))
        )

    @property
    def rejected(self) -> dict[str, int]:
        failures = (status for status in Status if status and self.counts[status])
        return {status.name.lower(): int(self.counts[status]) for status in failures}

    def to_arrays(self) -> dict[str, Array]:
        stored = {f"solution_{name}": array for name, array in self.solutions.to_arrays().items()}
        return {"inputs": self.inputs, "outputs": self.outputs, "counts": self.counts, **stored}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        prefix = "solution_"
        stored = {k.removeprefix(prefix): arrays[k] for k in arrays if k.startswith(prefix)}
        solutions = Solutions.from_arrays(stored)
        return cls(arrays["inputs"], arrays["outputs"], solutions, arrays["counts"])

    @classmethod
    def join(cls, shards: Sequence[Self]) -> Self:
        count_per_shard = -(-MAX_STORED_SOLUTIONS // len(shards))
        return cls(
            np.concatenate([shard.inputs for shard in shards]),
            np.concatenate([shard.outputs for shard in shards]),
            Solutions.join([shard.solutions[:count_per_shard] for shard in shards]),
            np.sum([shard.counts for shard in shards], axis=0),
        )


def count_shards(source: LabelSource, count: int | None = None) -> int:
    """Return the shards for `count` solves. The default grows with the number of inputs."""
    if count is None:
        inputs = source.inputs if isinstance(source, Program) else source.mpc.inputs
        count = SHARD_SIZE * min(2 + 2 * (len(inputs) // 3), 8)
    return -(-checks.require_count(count, "the number of samples", MAX_SAMPLES) // SHARD_SIZE)


def sample_shards(
    source: LabelSource, shards: Iterable[int], *, seed: int, scheduler: str | None = None
) -> Iterator[tuple[int, Samples]]:
    """Yield each index in `shards` with its samples, which depend only on it and on `seed`."""
    indices = list(shards)
    tasks = [(source, seed, index) for index in indices]
    return zip(indices, map_parallel(_sample_shard, tasks, scheduler), strict=True)


def generate_samples(
    problem: MPC | LabelSource,
    count: int | None = None,
    *,
    seed: int = 0,
    scheduler: str | None = None,
) -> Samples:
    """Solve `count` times, rounded up to whole shards."""
    source = estimate_convergence_criteria(problem) if isinstance(problem, MPC) else problem
    indices = range(count_shards(source, count))
    shards = sample_shards(source, indices, seed=seed, scheduler=scheduler)
    return Samples.join([shard for _, shard in shards])


def _sample_shard(source: LabelSource, seed: int, index: int) -> Samples:
    rng = make_rng(seed, "sample", index)
    # Full solutions are most of a shard's size, and the rank check needs only a few thousand.
    solution_count = max(4, _FIRST_SHARD_SOLUTIONS // (1 + index))
    if isinstance(source, ConvergenceCriteria):
        return _label_rollouts(source, SHARD_SIZE, solution_count, rng)
    points = rng.uniform(*get_bounds(source.inputs), (SHARD_SIZE, len(source.inputs)))
    solutions = get_solver(source).solve(points)
    return Samples.from_solves(
        solutions.inputs, solutions.outputs, solutions.status, solutions[np.arange(solution_count)]
    )


class _RolloutRecorder:
    """Records every solve, and adds exploration noise to half of the rollouts."""

    def __init__(
        self, criteria: ConvergenceCriteria, rollout_count: int, rng: np.random.Generator
    ) -> None:
        self.mpc, self.solver, self.rng = criteria.mpc, criteria.solver, rng
        self.amplitudes = _NOISE_AMPLITUDE * np.maximum(rng.uniform(-1, 1, (rollout_count, 1)), 0)
        self.noise_end_step = 0.7 * criteria.cost_steps
        self.solution_steps = rng.integers(1, max(2, criteria.cost_steps // 2), rollout_count)
        self.controls: list[Array] = []
        self.status: list[Array] = []
        self.full_solutions: list[tuple[Array, Solutions]] = []

    def __call__(
        self, step: int, inputs: Array, controller: RecedingHorizonController, controls: Array
    ) -> Array:
        self.controls.append(controls)
        is_label = controller.attempted & controller.get_label_mask(inputs)
        self.status.append(np.where(is_label, controller.plans.status, -1))
        rows = np.flatnonzero((self.solution_steps == step) & controller.plans.solved)
        if len(rows):
            point = self.mpc.wrap_inputs(inputs[rows])
            self.full_solutions.append(
                (rows, self.solver.to_solutions(point, controller.plans[rows]))
            )
        if step % _NOISE_HOLD_STEPS == 0:
            is_noisy = step < self.noise_end_step
            self.noise = self.amplitudes * self.rng.normal(size=controls.shape) * is_noisy
        # Noise must not push a rollout across a constraint, where the MPC is infeasible.
        is_clear = (
            controller.plans.multipliers[:, : 2 * _NOISE_HOLD_STEPS].sum((1, 2))[:, None] == 0
        )
        perturbed = controls + is_clear * self.noise * get_half_widths(self.mpc.outputs)
        return perturbed.clip(*get_bounds(self.mpc.outputs))


def _label_rollouts(
    criteria: ConvergenceCriteria, count: int, solution_count: int, rng: np.random.Generator
) -> Samples:
    """Label up to `count` states with the MPC's control: initial states, and along its rollouts."""
    mpc, solver = criteria.mpc, criteria.solver
    count, rollout_count = (
        (count, _ROLLOUTS_PER_SHARD)
        if solver.is_ddp_reliable
        else (count // 10, _ROLLOUTS_PER_SHARD // 16)
    )
    initial_count = count // 10 if criteria.is_multimodal else count // 3  # these need multi-start
    if mpc.reference is not None:  # the region is then only where rollouts begin
        initial_count = round(initial_count * max(0.06, criteria.holdable_fraction))
    initial_states = mpc.wrap_inputs(criteria.sample_initial_states(initial_count, rng))
    controller = criteria.create_mpc_controller()
    controls = controller(initial_states)
    stored_states = initial_states[: min(solution_count, _MAX_INITIAL_SOLUTIONS)]
    plans = controller.plans[: len(stored_states)].copy()
    plans = solver.solve_with_fallback(stored_states, plans, plans.status != Status.INFEASIBLE)
    full_solutions = [solver.to_solutions(stored_states, plans)]
    is_label = controller.get_label_mask(initial_states)
    inputs, outputs = [initial_states[is_label]], [controls[is_label]]
    status = [controller.plans.status[is_label]]

    recorder = _RolloutRecorder(criteria, rollout_count, rng)
    rollouts, _ = simulate_mpc(
        criteria, criteria.sample_initial_states(rollout_count, rng), recorder
    )
    statuses, is_bounded = np.stack(recorder.status, axis=1), criteria.get_bounded_mask(rollouts)
    # Weighting by step length spreads labels along the rollouts, not around the set point.
    step_lengths = np.linalg.norm(
        np.diff(rollouts.inputs, axis=1)[..., : len(mpc.states)] / criteria.excursion, axis=2
    )
    eligible = np.flatnonzero((statuses >= 0) & is_bounded[:, None])
    weights = np.sqrt(step_lengths.ravel()[eligible]) + 1e-6
    remaining = min(count - is_label.sum(), len(eligible))
    chosen = eligible[np.argsort(rng.exponential(size=len(eligible)) / weights)[:remaining]]
    rollout, step = np.unravel_index(chosen, statuses.shape)
    inputs.append(mpc.wrap_inputs(rollouts.inputs[rollout, step]))
    outputs.append(np.stack(recorder.controls, axis=1)[rollout, step])
    status.append(statuses[rollout, step])
    full_solutions += [solutions[is_bounded[rows]] for rows, solutions in recorder.full_solutions]

    stored = Solutions.join(full_solutions)
    return Samples.from_solves(
        np.concatenate(inputs),
        np.concatenate(outputs),
        np.concatenate(status),
        stored[rng.permutation(len(stored))[:solution_count]],
    )
