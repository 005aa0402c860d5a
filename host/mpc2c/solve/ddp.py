"""Control-limited differential dynamic programming (DDP) on a batch of trajectories.

Control limits are enforced exactly, by a box QP at each stage, and path and terminal constraints by
an augmented Lagrangian. Cost, controls and constraints are scaled to order one, so units do not
matter.
"""

from dataclasses import dataclass

import numpy as np

from mpc2c.problem.mpc import MPC
from mpc2c.signals import Array
from mpc2c.solve.batch import ArrayBatch
from mpc2c.solve.ddp_iteration import DDP_CONFIG, compile_ddp
from mpc2c.solve.solutions import Status

_MAX_CHUNK_BYTES = 4_000_000  # keeps a chunk's records in the CPU cache
_MIN_CHUNK_SIZE = 16


@dataclass(frozen=True, eq=False)
class Trajectories(ArrayBatch):
    """Open-loop trajectories over the horizon, converged or not."""

    states: Array
    """(cases, horizon + 1, states)"""
    controls: Array
    """(cases, horizon, controls)"""
    multipliers: Array
    """(cases, horizon, constraints): scaled multipliers of the path constraints."""
    terminal_multipliers: Array
    """(cases, terminal constraints), also scaled."""
    cost: Array
    """Includes the constraint penalty, which vanishes at convergence."""
    status: Array
    violation: Array
    """The largest scaled violation of feasibility or complementarity."""

    @classmethod
    def from_guess(cls, mpc: MPC, states: Array, controls: Array) -> Trajectories:
        multipliers = np.zeros((len(states), mpc.horizon, len(mpc.constraint_names)))
        status, unknown = np.full(len(states), Status.NOT_CONVERGED), np.full(len(states), np.inf)
        terminal = np.zeros((len(states), len(mpc.terminal_constraint_names)))
        return cls(states, controls, multipliers, terminal, unknown, status, unknown.copy())

    @property
    def solved(self) -> Array:
        return self.status == Status.SOLVED


class DdpSolver:
    """A local solver with exact second derivatives. One iteration is compiled to C."""

    def __init__(self, mpc: MPC) -> None:
        self.mpc = mpc
        self._iterate, self._run_backward_pass = compile_ddp(mpc)

    def optimize(
        self, inputs: Array, guess: Trajectories, max_iterations: int = 80
    ) -> Trajectories:
        """Iterate from `guess` toward a local minimum. `inputs` is (cases, states + parameters).

        `guess` may have another initial state, and need not satisfy the dynamics.
        """
        chunk_size = max(_MIN_CHUNK_SIZE, _MAX_CHUNK_BYTES // self._iterate.dtype.itemsize)
        chunks = (slice(i, i + chunk_size) for i in range(0, max(1, len(guess)), chunk_size))
        return Trajectories.join(
            [self._optimize_chunk(inputs[rows], guess[rows], max_iterations) for rows in chunks]
        )

    def compute_adjoints(self, inputs: Array, solution: Trajectories) -> tuple[Array, Array]:
        """Return the costates and the cost gradient with respect to the controls at a converged
        `solution`, each flattened over the horizon, in the user's units."""
        mpc, records = self.mpc, self._linearize(inputs, solution, penalty=1.0)
        costates = records["costates"].reshape(len(records), mpc.horizon * len(mpc.states))
        gradients = records["gradients"].reshape(len(records), mpc.horizon * len(mpc.outputs))
        return costates * mpc.cost_scale, gradients * mpc.cost_scale

    def compute_feedback_gains(self, inputs: Array, solution: Trajectories) -> Array:
        """Return d(first control)/d(state) at a converged `solution`: (cases, controls, states)."""
        gains = self._linearize(inputs, solution, DDP_CONFIG.gain_penalty)["gains"][:, 0]
        gains = gains.reshape(len(solution), len(self.mpc.states), len(self.mpc.outputs))
        return np.nan_to_num(gains.swapaxes(1, 2))

    def _linearize(self, inputs: Array, solution: Trajectories, penalty: float) -> Array:
        """Run one undamped backward pass, and return its records."""
        fields = self._get_trajectory_fields(inputs, solution)
        records = self._run_backward_pass.create_records(len(solution), penalty=penalty, **fields)
        self._run_backward_pass(records, np.arange(len(records)))
        return records

    def _get_trajectory_fields(self, inputs: Array, trajectories: Trajectories) -> dict[str, Array]:
        return {
            "parameters": inputs[:, len(self.mpc.states) :],
            "states": trajectories.states,
            "controls": trajectories.controls,
            "multipliers": trajectories.multipliers,
            "terminal_multipliers": trajectories.terminal_multipliers,
        }

    def _optimize_chunk(
        self, inputs: Array, guess: Trajectories, max_iterations: int
    ) -> Trajectories:
        records = self._iterate.create_records(
            len(guess),
            initial_state=inputs[:, : len(self.mpc.states)],
            penalty=DDP_CONFIG.initial_penalty,
            previous_violation=np.inf,
            is_first=True,
            **self._get_trajectory_fields(inputs, guess),
        )
        rows, is_done = np.arange(len(records)), records["is_done"]
        for _ in range(max_iterations):
            self._iterate(records, rows)
            rows = rows[is_done[rows] == 0]
            if not len(rows):
                break
        with np.errstate(over="ignore"):
            cost = records["merit"] * self.mpc.cost_scale
        return Trajectories(
            records["states"],
            records["controls"],
            records["next_multipliers"],
            records["next_terminal_multipliers"],
            cost,
            records["status"].astype(int),
            records["violation"],
        )
