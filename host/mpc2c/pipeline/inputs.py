"""The problem or network that a run starts from, and how a change to it is detected."""

import random
from collections.abc import Sequence
from contextlib import chdir
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import casadi as ca
import numpy as np

from mpc2c.errors import InputError
from mpc2c.interrupts import propagate_interrupts
from mpc2c.pipeline.directory import RunDirectory, hash_file, hash_json, read_npz
from mpc2c.problem.load import load_model
from mpc2c.problem.mpc import MPC
from mpc2c.problem.program import Program
from mpc2c.signals import Array, Signal, get_bounds

if TYPE_CHECKING:
    from mpc2c.network.dense import Network

# Stored fingerprints depend on this constant and on all of the `_fingerprint_*` functions.
# A change to them retrains every user's controller.
_PROBE_COUNT = 64
_CHECKSUM_TOLERANCE = 1e-9

# For a run with no stored fingerprint: how many stored solutions are solved again, the difference
# that counts as a mismatch (a fraction of the output's range), and the mismatches that are allowed
# because a newer solver may find another local minimum.
_COMPARED_SOLUTION_COUNT = 200
_SOLUTION_TOLERANCE = 2e-3
_MAX_MISMATCH_FRACTION = 0.25


@dataclass(frozen=True)
class Fingerprint:
    """Identifies what the user declared, independently of the versions of mpc2c and CasADi."""

    structure: str
    """A digest of the names, units, flags and sizes."""
    checksums: list[list[float]]
    """A (weighted sum, magnitude) pair for each declared number and each function output."""

    def matches(self, other: Fingerprint) -> bool:
        """Return True if both describe one problem, up to floating-point rounding."""
        if self.structure != other.structure or len(self.checksums) != len(other.checksums):
            return False
        return all(
            abs(ours[0] - theirs[0]) <= _CHECKSUM_TOLERANCE * max(ours[1], theirs[1])
            for ours, theirs in zip(self.checksums, other.checksums, strict=True)
        )


@dataclass(frozen=True, eq=False)
class PipelineInput:
    name: str
    kind: str
    """`mpc`, `program`, `network` or `twoscale`."""
    problem: Any
    """The `MPC`, `Program`, `Network` or `ControlProblem`."""
    argument: str = "MODEL"
    """The command-line argument that names it."""
    path: Path | None = None
    rig: Any = None
    graph_outputs: Sequence[str] | None = None
    """The outputs that were selected from an ONNX file."""

    @classmethod
    def from_model(cls, model: Any, rig: Any = None) -> Self:
        """`model` is a built-in name, the path of a model file, an `MPC` or a `Program`."""
        if isinstance(model, MPC | Program):
            return cls("problem", _get_kind(model), model, rig=rig)
        if not isinstance(model, str | Path):
            raise InputError(f"model must be a name, a path, an MPC or a Program, not {model!r}")
        # `chdir` restores the working directory if the model file changes it.
        with propagate_interrupts(), chdir(Path.cwd()):
            loaded = load_model(model)
        kind = _get_kind(loaded.problem)
        return cls(loaded.name, kind, loaded.problem, str(model), loaded.path, rig or loaded.rig)

    @classmethod
    def from_onnx(cls, path: Path, ranges: Any, outputs: Sequence[str] | None = None) -> Self:
        from mpc2c.network.onnx_read import read_onnx

        outputs = [outputs] if isinstance(outputs, str) else outputs
        network = read_onnx(path, ranges, outputs)
        return cls(path.stem, "network", network, str(path), path, graph_outputs=outputs)

    @cached_property
    def fingerprint(self) -> Fingerprint | None:
        """Computed after loading, so it covers all that a model file imports or reads.

        None for a two-scale problem, whose results are never reused.
        """
        if self.kind == "network" and self.path:
            return _fingerprint_network(self.problem, self.path)
        if self.kind == "twoscale":
            return None
        return (_fingerprint_mpc if self.kind == "mpc" else _fingerprint_program)(self.problem)

    @cached_property
    def expression_digest(self) -> str:
        """A digest of the problem's CasADi expressions and labels, which is version dependent.

        It detects a change between the fingerprint's probe points, or below its tolerance.
        """
        exact_parts: list[Any] = [self.fingerprint and vars(self.fingerprint)]
        if self.kind == "mpc":
            mpc, (x, u, p) = self.problem, self.problem.make_symbols()
            terms = [*mpc.evaluate_stage(x, u, p), mpc.evaluate_terminal_constraints(x, p)]
            terms += [mpc.evaluate_measurements(x, p)] * mpc.has_estimator
            exact_parts += [ca.Function("stage", [x, u, p], terms).serialize()]
            exact_parts += [mpc.constraint_names, mpc.terminal_constraint_names]
        elif self.kind == "program":
            nlp = self.problem.nlp
            exact_parts += [
                nlp.symbolic.serialize(),
                nlp.output_function.serialize(),
                nlp.constants,
            ]
            exact_parts += [nlp.variables, nlp.equalities, nlp.inequalities]
        return hash_json(exact_parts)

    def create_solver(self, is_multimodal: bool | None = None) -> Any:
        """Return the problem's `Solver`, or None for a network. `is_multimodal` is for an MPC."""
        from mpc2c.solve import get_solver
        from mpc2c.solve.mpc import MpcSolver

        if self.kind == "mpc":
            return MpcSolver(self.problem, is_multimodal)
        return get_solver(self.problem) if self.kind == "program" else None

    def compute_exact_outputs(self, points: Array, solver: Any) -> Array:
        """Return the solver's or the original network's outputs, with NaN rows where it fails."""
        if self.kind == "network":
            return self.problem(points)
        solutions = solver.solve(points)
        return np.where(solutions.solved[:, None], solutions.outputs, np.nan)

    def matches_stored_results(self, directory: RunDirectory) -> bool:
        """Decide whether a run that stores no `Fingerprint` was made from this problem.

        The stored network must have the same signals, and the problem must reproduce the solutions
        that validation stored. A change that passes both tests is left to validation.
        """
        from mpc2c.network.onnx_read import read_onnx

        if not directory.is_unmodified("policy.onnx"):
            return False
        network = read_onnx(directory.path / "policy.onnx")
        if self._describe_interface(network) != self._describe_interface(self.problem):
            return False
        if not directory.is_unmodified("validation.npz"):
            return True
        arrays = read_npz(directory.path / "validation.npz")
        expected = arrays["exact"][:_COMPARED_SOLUTION_COUNT]
        actual = self.compute_exact_outputs(
            arrays["inputs"][:_COMPARED_SOLUTION_COUNT], self.create_solver()
        )
        output_ranges = np.maximum(np.ptp(expected, axis=0), np.abs(expected).max(axis=0))
        is_match = (np.abs(actual - expected) <= _SOLUTION_TOLERANCE * output_ranges).all(axis=1)
        return bool(1 - is_match.mean() <= _MAX_MISMATCH_FRACTION)

    def _describe_interface(self, problem: Any) -> list[Any]:
        # The input ranges of an MPC's network are its trained domain, not the declared region.
        bounded_signals = problem.outputs if self.kind == "mpc" else problem.inputs
        return [
            _describe_signals([*problem.inputs, *problem.outputs]),
            [(signal.low, signal.high) for signal in bounded_signals],
        ]


def _get_kind(problem: MPC | Program) -> str:
    return "mpc" if isinstance(problem, MPC) else "program"


def _fingerprint_mpc(mpc: MPC) -> Fingerprint:
    states, parameters = mpc.plant.states.values(), mpc.parameters.values()
    setpoint_names = sorted(mpc.declared_setpoint)
    structure: list[Any] = [
        "mpc",
        _describe_signals(mpc.inputs),
        _describe_signals(mpc.outputs),
        [(parameter.tracks, parameter.nominal is None) for parameter in parameters],
        list(mpc.constants),
        setpoint_names,
        [mpc.horizon, mpc.steps, mpc.reference_steps],
    ]
    numbers = [
        mpc.dt,
        *(limit for state in states for limit in state.limits),
        *(parameter.nominal or 0 for parameter in parameters),
        *mpc.constants.values(),
        *(mpc.declared_setpoint[name] for name in setpoint_names),
    ]
    for name, region in mpc.uncertain_regions.items():
        structure.append(["uncertain", name])
        numbers += region
    for name, state in mpc.plant.states.items():
        if state.penalty is not None:  # The probes lie in the region, and may miss its limits.
            structure.append(["penalty", name])
            numbers.append(state.penalty)
    signals = [*mpc.inputs, *mpc.outputs]
    points = _make_probe_points(*get_bounds(signals))
    x, p, u = np.split(points, [len(mpc.states), len(mpc.inputs)])
    stage = mpc.evaluate_stage(x, u, p)
    outputs = stage.next_state, stage.cost, stage.terminal_cost
    constraints = [stage.input_constraints, stage.state_constraints]
    if mpc.terminal_constraint_names:
        structure.append(["terminal equalities", mpc.terminal_equality_count])
        constraints.append(mpc.evaluate_terminal_constraints(x, p))
    if mpc.has_estimator:
        structure.append(["measurements", _describe_signals(mpc.step_inputs)])
        numbers += mpc.measurement_noise.tolist()
        constraints.append(mpc.evaluate_measurements(x, p))
    rows = [row for matrix in (*outputs, *constraints) for row in ca.DM(matrix).full()]
    reference_rows = [] if mpc.reference is None else list(mpc.reference.T)
    return _make_fingerprint(structure, signals, [*numbers, *rows, *reference_rows])


def _fingerprint_program(program: Program) -> Fingerprint:
    nlp = program.nlp
    sizes = [len(nlp.variables), len(nlp.equalities), len(nlp.inequalities)]
    center = np.r_[nlp.initial_guess, np.ones(sizes[1] + sizes[2])]
    radius = np.abs(center).clip(min=1) / 2
    low, high = get_bounds(program.inputs)
    points = _make_probe_points(np.r_[low, center - radius], np.r_[high, center + radius])
    p, x, multipliers = np.split(points, [len(low), len(low) + sizes[0]])
    try:
        matrices = [*nlp.function(x, p), nlp.output_function(x, p, multipliers)]
    except RuntimeError:  # An embedded integrator or root finder failed at a probe point.
        matrices, sizes = [], [*sizes, nlp.function.serialize(), nlp.output_function.serialize()]
    structure = ["program", _describe_signals(program.inputs), _describe_signals(program.outputs)]
    rows = [row for matrix in matrices for row in matrix.full()]
    return _make_fingerprint(
        [*structure, sizes], program.inputs, [program.tolerance, nlp.initial_guess, *rows]
    )


def _fingerprint_network(network: Network, path: Path) -> Fingerprint:
    # The outputs cover weights that the file keeps in an external data file.
    outputs = network(_make_probe_points(*np.clip(get_bounds(network.inputs), -1e30, 1e30)).T)
    return _make_fingerprint(["network", hash_file(path)], network.inputs, list(outputs.T))


def _describe_signals(signals: Sequence[Signal]) -> list[tuple[str, str, bool]]:
    return [(signal.name, signal.unit, signal.periodic) for signal in signals]


def _make_fingerprint(structure: Any, signals: Sequence[Signal], rows: list[Any]) -> Fingerprint:
    """Reduce each signal bound, and each number or vector in `rows`, to a checksum."""
    checksums = []
    for row in [*np.ravel(get_bounds(signals)), *rows]:
        # The inverse hyperbolic sine keeps one large value from hiding a change in the others.
        values = np.arcsinh(np.nan_to_num(np.ravel(row).astype(float), nan=1e100))
        weights = 1 + _draw_uniform(len(values))
        checksums.append([float(weights @ values), float(np.abs(values).sum())])
    return Fingerprint(hash_json(structure), checksums)


def _make_probe_points(low: Array, high: Array) -> Array:
    """Return fixed pseudorandom points in a box, with shape (dimension, _PROBE_COUNT)."""
    fractions = _draw_uniform(len(low) * _PROBE_COUNT).reshape(len(low), _PROBE_COUNT)
    return low[:, None] + (high - low)[:, None] * fractions


def _draw_uniform(count: int) -> Array:
    """Python guarantees this sequence across versions. NumPy's `Generator` does not."""
    generator = random.Random(0)
    return np.array([generator.random() for _ in range(count)])
